//! State that a forked child does not inherit.
//!
//! The child has the parent's memory and descriptors, but not its threads. If it used the parent's
//! objects, it would wait for locks that nobody holds, and shut the parent's sockets down.

use std::{
    marker::PhantomData,
    ptr,
    sync::{
        Once,
        atomic::{
            AtomicPtr,
            Ordering::{AcqRel, Acquire, Release},
        },
    },
};

/// A box that is made once and never freed, and that can be abandoned.
pub struct Forgettable<T>(AtomicPtr<T>, PhantomData<Box<T>>);

impl<T: Send + Sync + 'static> Forgettable<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    #[inline]
    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: it is null, or a box that has been leaked.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    pub fn get_or_init(&self, make: impl FnOnce() -> Box<T>) -> &'static T {
        self.get().unwrap_or_else(|| {
            let made = Box::into_raw(make());
            // SAFETY: whichever box is kept is leaked, and nobody has seen the other.
            unsafe {
                match self.0.compare_exchange(ptr::null_mut(), made, AcqRel, Acquire) {
                    Ok(_) => &*made,
                    Err(earlier) => {
                        drop(Box::from_raw(made));
                        &*earlier
                    }
                }
            }
        })
    }

    /// Whether there was anything to forget.
    pub fn forget(&self) -> bool {
        self.get().inspect(|_| self.0.store(ptr::null_mut(), Release)).is_some()
    }
}

/// Has `forget` called in every child, however often this is called.
pub fn in_each_child(forget: extern "C" fn()) {
    static REGISTERED: Once = Once::new();
    // SAFETY: the library is never unloaded.
    REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forget)) });
}
