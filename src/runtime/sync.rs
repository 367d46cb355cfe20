//! The library's locks: parking_lot's `lock_api` over bare futexes. The first parameter of each
//! type is the lock's place in the order that `rank` lists.
//!
//! parking_lot's own locks queue their sleepers in one table for the whole process. A forked child
//! inherits that table with pointers into the stacks of threads that it does not have.

use super::{
    logger,
    rank::{self, Level, Rank},
};
use lock_api::{GetThreadId, GuardNoSend};
use rustix_futex_sync::{RawCondvar, RawMutex, RawRwLock};
use std::{
    marker::PhantomData,
    num::NonZeroUsize,
    thread,
    time::{Duration, Instant},
};

pub type Mutex<R, T> = lock_api::Mutex<Ranked<R, RawMutex>, T>;
pub type MutexGuard<'a, R, T> = lock_api::MutexGuard<'a, Ranked<R, RawMutex>, T>;
pub type ReentrantMutex<R, T> = lock_api::ReentrantMutex<Ranked<R, RawMutex>, ThisThread, T>;
pub type RwLock<R, T> = lock_api::RwLock<Ranked<R, RawRwLock>, T>;
pub type RwLockReadGuard<'a, R, T> = lock_api::RwLockReadGuard<'a, Ranked<R, RawRwLock>, T>;
pub type RwLockWriteGuard<'a, R, T> = lock_api::RwLockWriteGuard<'a, Ranked<R, RawRwLock>, T>;

/// A futex lock with the rank `R` in the lock order. A release build keeps no record of ranks.
pub struct Ranked<R, Raw>(Raw, PhantomData<fn() -> R>);

impl<R: Rank, Raw> Ranked<R, Raw> {
    #[inline(always)]
    fn acquire(&self, lock: impl FnOnce(&Raw)) {
        // Of the locks that a hook on `malloc` needs, lines are logged only under this one.
        if R::LEVEL == Level::TcpStream {
            logger::prepare_thread();
        }
        rank::check_may_wait(R::LEVEL);
        lock(&self.0);
        rank::note_locked(R::LEVEL);
    }

    #[inline(always)]
    fn try_acquire(&self, try_lock: impl FnOnce(&Raw) -> bool) -> bool {
        let is_locked = try_lock(&self.0);
        if is_locked {
            rank::note_locked(R::LEVEL);
        }
        is_locked
    }
}

// SAFETY: every method forwards to the futex lock.
unsafe impl<R: Rank> lock_api::RawMutex for Ranked<R, RawMutex> {
    const INIT: Self = Self(RawMutex::INIT, PhantomData);
    type GuardMarker = GuardNoSend;

    #[inline]
    fn lock(&self) {
        self.acquire(RawMutex::lock);
    }

    #[inline]
    fn try_lock(&self) -> bool {
        self.try_acquire(RawMutex::try_lock)
    }

    #[inline]
    unsafe fn unlock(&self) {
        rank::note_unlocked(R::LEVEL);
        // SAFETY: the caller holds the lock.
        unsafe { self.0.unlock() }
    }
}

// SAFETY: every method forwards to the futex lock.
unsafe impl<R: Rank> lock_api::RawRwLock for Ranked<R, RawRwLock> {
    const INIT: Self = Self(RawRwLock::INIT, PhantomData);
    type GuardMarker = GuardNoSend;

    #[inline]
    fn lock_shared(&self) {
        self.acquire(RawRwLock::lock_shared);
    }

    #[inline]
    fn try_lock_shared(&self) -> bool {
        self.try_acquire(RawRwLock::try_lock_shared)
    }

    #[inline]
    unsafe fn unlock_shared(&self) {
        rank::note_unlocked(R::LEVEL);
        // SAFETY: the caller holds the lock for reading.
        unsafe { self.0.unlock_shared() }
    }

    #[inline]
    fn lock_exclusive(&self) {
        self.acquire(RawRwLock::lock_exclusive);
    }

    #[inline]
    fn try_lock_exclusive(&self) -> bool {
        self.try_acquire(RawRwLock::try_lock_exclusive)
    }

    #[inline]
    unsafe fn unlock_exclusive(&self) {
        rank::note_unlocked(R::LEVEL);
        // SAFETY: the caller holds the lock for writing.
        unsafe { self.0.unlock_exclusive() }
    }
}

/// A condition variable for a `Mutex` of any rank.
pub struct Condvar(RawCondvar);

impl Default for Condvar {
    fn default() -> Self {
        Self(RawCondvar::new())
    }
}

impl Condvar {
    pub fn wait<'a, R: Rank, T>(&self, guard: MutexGuard<'a, R, T>) -> MutexGuard<'a, R, T> {
        // SAFETY: the guard holds the mutex, which `wait` locks again before it returns.
        unsafe { self.0.wait(&MutexGuard::mutex(&guard).raw().0) };
        guard
    }

    pub fn notify_one(&self) {
        self.0.notify_one();
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}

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
