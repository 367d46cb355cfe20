//! State that a forked child does not inherit.
//!
//! The child has the parent's memory and descriptors, but not its threads. If it used the parent's
//! objects, it would wait for locks that nobody holds, and shut the parent's sockets down.

use crate::{
    cancellation,
    sync::{self, RwLock, RwLockReadGuard, RwLockWriteGuard},
};
use std::{
    cell::Cell,
    marker::PhantomData,
    mem::ManuallyDrop,
    ptr,
    sync::{
        Once,
        atomic::{
            AtomicPtr, AtomicUsize,
            Ordering::{AcqRel, Acquire, Relaxed, Release},
        },
    },
    time::Duration,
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

/// How many forks lie between this process and the first that used the library.
static GENERATION: AtomicUsize = AtomicUsize::new(0);

/// A global that starts afresh in each child: a list with one value for each generation.
pub struct PerProcess<T>(Forgettable<(T, PerProcess<T>)>);

impl<T: Default + Send + Sync + 'static> PerProcess<T> {
    pub const fn new() -> Self {
        Self(Forgettable::new())
    }

    pub fn get(&self) -> &'static T {
        static REGISTERED: Once = Once::new();
        // SAFETY: the library is never unloaded.
        REGISTERED.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        let node = |link: &Self| link.0.get_or_init(|| Box::new((T::default(), Self::new())));
        &(0..GENERATION.load(Relaxed)).fold(node(self), |(_, next), _| node(next)).0
    }
}

static GATE: PerProcess<RwLock<()>> = PerProcess::new();
/// Then either side goes ahead: the program's own handlers and locks may make each wait for the other.
const GATE_PATIENCE: Duration = Duration::from_secs(2);

thread_local! {
    static CLOSED_GATE: Cell<Option<ManuallyDrop<RwLockWriteGuard<'static, ()>>>> =
        const { Cell::new(None) };
}

/// Makes forks wait until the result is dropped. It is for calls in which other code takes a
/// lock that a child would need. It may be nested, since a fork never queues for the gate.
pub fn hold_off() -> Option<RwLockReadGuard<'static, ()>> {
    sync::try_for(GATE_PATIENCE, || GATE.get().try_read())
}

extern "C" fn before_fork() {
    let _postponed = cancellation::postpone();
    CLOSED_GATE.set(sync::try_for(GATE_PATIENCE, || GATE.get().try_write()).map(ManuallyDrop::new));
}

extern "C" fn in_parent() {
    drop(CLOSED_GATE.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
}
