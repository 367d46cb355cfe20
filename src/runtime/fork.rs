//! What a forked child must not inherit: the parent's state, and locks that are held.
//!
//! The child has the parent's memory and descriptors, but not its threads. If it used the parent's
//! objects, it would wait for locks that nobody holds, and shut the parent's sockets down.

use super::{
    cancellation, rank,
    sync::{self, RwLock, RwLockReadGuard, RwLockWriteGuard},
};
use once_cell::race::OnceBox;
use std::{
    cell::Cell,
    mem::ManuallyDrop,
    sync::{
        Once,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

/// How many forks lie between this process and the one that loaded the library.
static GENERATION: AtomicUsize = AtomicUsize::new(0);

/// A global that starts afresh in each child: a list with one value for each generation.
pub struct PerProcess<T>(OnceBox<(T, PerProcess<T>)>);

impl<T: Default + Send + Sync + 'static> PerProcess<T> {
    pub const fn new() -> Self {
        Self(OnceBox::new())
    }

    pub fn get(&'static self) -> &'static T {
        let mut node = self.node();
        for _ in 0..GENERATION.load(Relaxed) {
            node = node.1.node();
        }
        &node.0
    }

    /// A `OnceBox` takes no lock, so a fork cannot interrupt its initialisation for good.
    fn node(&self) -> &(T, Self) {
        self.0.get_or_init(|| Box::new((T::default(), Self::new())))
    }
}

/// Keeps a fork and certain calls into other libraries apart. Such a call holds the lock for
/// reading, and a fork for writing.
#[derive(Default)]
struct Gate {
    lock: RwLock<rank::ForkGate, ()>,
    /// The fork that holds the lock has exceeded `GATE_TIMEOUT`, so further calls do not wait for it.
    is_overdue: AtomicBool,
}

static GATE: PerProcess<Gate> = PerProcess::new();
/// How long a fork and a call wait for each other before going ahead. The program's own fork handlers
/// and locks can otherwise deadlock the two.
const GATE_TIMEOUT: Duration = Duration::from_secs(2);

thread_local! {
    static CLOSED_GATE: Cell<Option<ManuallyDrop<RwLockWriteGuard<'static, rank::ForkGate, ()>>>> =
        const { Cell::new(None) };
}

/// Makes forks wait until the result is dropped. It is for calls in which other code takes a
/// lock that a child would need. It may be nested, since a fork never queues for the gate.
pub fn hold_off() -> Option<RwLockReadGuard<'static, rank::ForkGate, ()>> {
    let gate = GATE.get();
    let timeout = if gate.is_overdue.load(Relaxed) { Duration::ZERO } else { GATE_TIMEOUT };
    let held = sync::try_for(timeout, || gate.lock.try_read());
    gate.is_overdue.store(held.is_none(), Relaxed);
    held
}

/// `Once::call_once` with forks held off: a child would wait for ever for an initialisation that was
/// under way in its parent.
pub fn call_once(once: &Once, act: impl FnOnce()) {
    if !once.is_completed() {
        let _postponed = cancellation::postpone();
        let _no_fork = hold_off();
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
