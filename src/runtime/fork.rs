//! What a forked child must not inherit: the parent's state, and locks that are held.
//!
//! The child has the parent's memory and descriptors, but not its threads. If it used the parent's
//! objects, it would wait for locks that nobody holds, and shut the parent's sockets down.

use super::{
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
            AtomicBool, AtomicPtr, AtomicUsize,
            Ordering::{AcqRel, Acquire, Relaxed, Release},
        },
    },
    time::Duration,
};

/// A box that is made once and never freed, and that can be abandoned.
pub struct LeakedOnce<T>(AtomicPtr<T>, PhantomData<Box<T>>);

impl<T: Send + Sync + 'static> LeakedOnce<T> {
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

/// How many forks lie between this process and the one that loaded the library.
static GENERATION: AtomicUsize = AtomicUsize::new(0);

/// A global that starts afresh in each child: a list with one value for each generation.
pub struct PerProcess<T>(LeakedOnce<(T, PerProcess<T>)>);

impl<T: Default + Send + Sync + 'static> PerProcess<T> {
    pub const fn new() -> Self {
        Self(LeakedOnce::new())
    }

    pub fn get(&self) -> &'static T {
        let node = |link: &Self| link.0.get_or_init(|| Box::new((T::default(), Self::new())));
        &(0..GENERATION.load(Relaxed)).fold(node(self), |(_, next), _| node(next)).0
    }
}

#[derive(Default)]
struct Gate {
    lock: RwLock<()>,
    /// The fork that has closed it is taking too long to wait for.
    is_overdue: AtomicBool,
}

static GATE: PerProcess<Gate> = PerProcess::new();
/// Then either side goes ahead: the program's own handlers and locks may make each wait for the other.
const GATE_TIMEOUT: Duration = Duration::from_secs(2);

thread_local! {
    static CLOSED_GATE: Cell<Option<ManuallyDrop<RwLockWriteGuard<'static, ()>>>> =
        const { Cell::new(None) };
}

/// Makes forks wait until the result is dropped. It is for calls in which other code takes a
/// lock that a child would need. It may be nested, since a fork never queues for the gate.
pub fn hold_off() -> Option<RwLockReadGuard<'static, ()>> {
    let gate = GATE.get();
    let timeout = if gate.is_overdue.load(Relaxed) { Duration::ZERO } else { GATE_TIMEOUT };
    let held = sync::try_for(timeout, || gate.lock.try_read());
    gate.is_overdue.store(held.is_none(), Relaxed);
    held
}

/// A child would wait for ever for one that was under way.
pub fn call_once(once: &Once, act: impl FnOnce()) {
    if !once.is_completed() {
        let (_postponed, _no_fork) = (cancellation::postpone(), hold_off());
        once.call_once(act);
    }
}

pub extern "C" fn before() {
    let _postponed = cancellation::postpone();
    let closed = sync::try_for(GATE_TIMEOUT, || GATE.get().lock.try_write());
    CLOSED_GATE.set(closed.map(ManuallyDrop::new));
}

pub extern "C" fn in_parent() {
    drop(CLOSED_GATE.take().map(ManuallyDrop::into_inner));
}

pub fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
}
