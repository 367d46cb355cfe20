//! The library's locks: parking_lot's `lock_api` over bare futexes.
//!
//! parking_lot's own locks queue their sleepers in one table for the whole process. A forked child
//! inherits that table with pointers into the stacks of threads that it does not have.

use lock_api::GetThreadId;
use rustix_futex_sync::RawMutex;
use std::{
    num::NonZeroUsize,
    thread,
    time::{Duration, Instant},
};

pub use rustix_futex_sync::{
    Condvar, MappedMutexGuard, Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard,
};

pub type ReentrantMutex<T> = lock_api::ReentrantMutex<RawMutex, ThisThread, T>;

/// Identifies the owner of a `ReentrantMutex` by its `pthread_t`.
pub struct ThisThread;

// SAFETY: no two living threads have one `pthread_t`, and it is an address, so it is not 0.
unsafe impl GetThreadId for ThisThread {
    const INIT: Self = Self;

    fn nonzero_thread_id(&self) -> NonZeroUsize {
        NonZeroUsize::new(nix::sys::pthread::pthread_self() as usize).unwrap_or(NonZeroUsize::MAX)
    }
}

/// Repeats `lock` until it succeeds or `timeout` has passed. It is for a wait that may never end, as
/// when a signal handler calls `exit` or `fork` while its own thread holds the lock.
pub fn try_for<T>(timeout: Duration, mut lock: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match lock() {
            None if start.elapsed() < timeout => thread::sleep(Duration::from_micros(50)),
            outcome => return outcome,
        }
    }
}
