//! A lock around a place for one value, which is found only under the key that it was put there
//! with. The guard is one word, so it is passed in a register.

use super::{
    rank::Rank,
    sync::{Mutex, MutexGuard},
};
use std::{
    num::NonZeroUsize,
    ops::{Deref, DerefMut},
};

pub struct Slot<R: Rank, T>(Mutex<R, Content<T>>);

/// `value` is `Some` exactly if `key` is.
struct Content<T> {
    key: Option<NonZeroUsize>,
    value: Option<T>,
}

/// A locked slot that has a value.
#[repr(transparent)]
pub struct Occupied<'a, R: Rank, T>(MutexGuard<'a, R, Content<T>>);

impl<R: Rank, T> Slot<R, T> {
    pub fn new() -> Self {
        Self(Mutex::new(Content { key: None, value: None }))
    }

    /// Fills the slot with what `make` returns. The slot is locked while that runs.
    pub fn fill<E>(&self, key: NonZeroUsize, make: impl FnOnce() -> Result<T, E>) -> Result<(), E> {
        let mut content = self.0.lock();
        *content = Content { key: Some(key), value: Some(make()?) };
        Ok(())
    }

    #[inline]
    pub fn lock(&self, key: NonZeroUsize) -> Option<Occupied<'_, R, T>> {
        let content = self.0.lock();
        (content.key == Some(key)).then(|| Occupied(content))
    }

    /// What `lock` would return, or `None` if another thread has the lock.
    #[inline(always)]
    pub fn try_lock(&self, key: NonZeroUsize) -> Option<Option<Occupied<'_, R, T>>> {
        let content = self.0.try_lock()?;
        Some((content.key == Some(key)).then(|| Occupied(content)))
    }

    /// Locks the slot, whatever its key.
    pub fn lock_any(&self) -> Option<(NonZeroUsize, Occupied<'_, R, T>)> {
        let content = self.0.lock();
        Some((content.key?, Occupied(content)))
    }
}

impl<R: Rank, T> Occupied<'_, R, T> {
    /// Empties and unlocks the slot.
    pub fn take(mut this: Self) -> T {
        this.0.key = None;
        // SAFETY: an `Occupied` is made only of a slot that has a key, and so a value.
        unsafe { this.0.value.take().unwrap_unchecked() }
    }
}

impl<R: Rank, T> Deref for Occupied<'_, R, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: an `Occupied` is made only of a slot that has a key, and so a value.
        unsafe { self.0.value.as_ref().unwrap_unchecked() }
    }
}

impl<R: Rank, T> DerefMut for Occupied<'_, R, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: an `Occupied` is made only of a slot that has a key, and so a value.
        unsafe { self.0.value.as_mut().unwrap_unchecked() }
    }
}
