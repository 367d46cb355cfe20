//! The library's locks. Each is a bare futex.
//!
//! parking_lot's would not do: they queue their sleepers in one table for the whole process, which a
//! forked child inherits with links into the stacks of threads that it does not have.

use rustix_futex_sync::{
    RawMutex,
    lock_api::{self, GetThreadId},
};
use std::{
    num::NonZeroUsize,
    thread,
    time::{Duration, Instant},
};

pub use rustix_futex_sync::{
    Condvar, MappedMutexGuard, Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard,
};

pub type ReentrantMutex<T> = lock_api::ReentrantMutex<RawMutex, ThisThread, T>;

pub struct ThisThread;

// SAFETY: no two living threads have one `pthread_t`, and it is an address, so it is not 0.
unsafe impl GetThreadId for ThisThread {
    const INIT: Self = Self;

    fn nonzero_thread_id(&self) -> NonZeroUsize {
        NonZeroUsize::new(nix::sys::pthread::pthread_self() as usize).unwrap_or(NonZeroUsize::MAX)
    }
}

/// For a lock that this very thread may hold, as when a signal handler exits or forks.
pub fn try_for<T>(timeout: Duration, mut lock: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match lock() {
            None if start.elapsed() < timeout => thread::sleep(Duration::from_micros(50)),
            outcome => return outcome,
        }
    }
}
