//! The order in which locks are taken, and the check of it in debug builds.
//!
//! Every lock has one of the ranks below in its type. A thread may wait for a lock only if that
//! lock's rank comes after the ranks of all that it holds. Work that would go against the order is
//! deferred to the reactor. A `try_lock` cannot wait, so it is allowed at any time.

use super::fatal::abort;
use std::cell::Cell;

/// A type that stands for one `Level`.
pub trait Rank: 'static {
    const LEVEL: Level;
}

macro_rules! ranks {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// The ranks as values, which compare in the lock order.
        #[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
        pub enum Level {
            $($name,)*
        }

        const LEVELS: &[Level] = &[$(Level::$name,)*];

        $(
            $(#[$doc])*
            pub enum $name {}

            impl Rank for $name {
                const LEVEL: Level = Level::$name;
            }
        )*
    };
}

ranks! {
    /// Keeps forks out of calls to other libraries. It is only ever tried.
    ForkGate,
    /// Held while a CNO's proxy agent runs, which may call any export.
    CnoAgent,
    /// Held while another provider's library is loaded, which calls the registry.
    ProviderLoading,
    ConnectSequencer,
    PrebuiltQp,

    // DAT's objects. The lock of each is that of its slot in the handle table.
    Ia,
    Query,
    Psp,
    Rsp,
    Csp,
    Cr,
    Rmr,
    Ep,
    /// Held while an EP's connection is stopped, flushed and destroyed.
    Teardown,
    /// Held by the thread that creates, changes or destroys a multipath connection's QPs.
    QpFactory,
    Srq,
    Lmr,
    Pz,
    EventOrder,
    Evd,
    Cno,
    /// What a CNO shares with its EVDs and its waiters.
    CnoState,

    // Multipath, and a PZ's memory on every rail.
    MultipathConnection,
    SrqCookies,
    /// Held while an IA's rails and their listeners are opened or closed.
    RailUpkeep,
    /// Held while a PZ is extended to further rails.
    AddingRails,
    RegionTable,
    ControlCqs,

    // The transports.
    /// A listening socket's connections that have not yet sent a whole request.
    Listener,
    /// The state of a connection manager, rdma_cm or the socket manager, for one connection.
    Handshake,
    /// The rdma_cm events that wait while a worker moves the QP to RTS.
    CmBacklog,
    /// Held for each round of the test of whether a device reports the receive PSN.
    SelfTest,
    /// A verbs SRQ's subscription to its limit event.
    SrqLimit,
    OpenDevices,
    TcpAdapter,
    TcpStream,
    /// Shared from reading a socket until its data is placed.
    TcpReaders,
    TcpSrq,
    TcpKeys,
    TcpCq,
    /// A socket that is being drained before it is closed.
    ClosingSocket,

    // The runtime.
    ReactorLease,
    Workers,
    Reactor,
    /// Any lock under which no other is taken, except the heap's.
    Leaf,
    Heap,
}

impl Level {
    /// Whether `dat_lmr_create` and `dat_lmr_free` may have to wait for a lock of this rank. They
    /// also lock IAs, PZs and LMRs, but never one that is still being created, as those are under
    /// which the driver is called.
    fn is_needed_by_malloc_hooks(self) -> bool {
        use Level::*;
        matches!(
            self,
            RegionTable
                | TcpStream
                | TcpReaders
                | TcpSrq
                | TcpKeys
                | TcpCq
                | Workers
                | Reactor
                | Heap
        )
    }
}

thread_local! {
    /// How many locks of each rank this thread holds.
    static HELD: [Cell<u32>; LEVELS.len()] = const { [const { Cell::new(0) }; LEVELS.len()] };
}

fn held() -> impl Iterator<Item = Level> {
    LEVELS.iter().copied().filter(|&level| HELD.with(|held| held[level as usize].get() > 0))
}

/// Aborts a debug build if this thread may not wait for a lock of rank `wanted`.
#[inline(always)]
pub(super) fn check_may_wait(wanted: Level) {
    // One agent may dismiss another. Only the reactor runs agents, so no two threads can do that.
    let may_nest = wanted == Level::CnoAgent;
    if cfg!(debug_assertions)
        && let Some(last) = held().last()
        && (last > wanted || last == wanted && !may_nest)
    {
        abort(format_args!("lock order: {wanted:?} is taken under {last:?}"));
    }
}

#[inline(always)]
pub(super) fn note_locked(level: Level) {
    if cfg!(debug_assertions) {
        HELD.with(|held| held[level as usize].update(|count| count + 1));
    }
}

#[inline(always)]
pub(super) fn note_unlocked(level: Level) {
    if cfg!(debug_assertions) {
        HELD.with(|held| held[level as usize].update(|count| count - 1));
    }
}

/// Runs the body of an export that the program may call from a hook on `malloc`, and so from inside
/// a driver call that the library makes under its own locks. Those locks are left out of the order
/// meanwhile. A debug build aborts if the export may need one of them.
#[inline(always)]
pub fn allow_from_malloc_hook<T>(body: impl FnOnce() -> T) -> T {
    struct Restore([Cell<u32>; LEVELS.len()]);

    impl Drop for Restore {
        fn drop(&mut self) {
            HELD.with(|held| held.iter().zip(&self.0).for_each(|(held, saved)| held.swap(saved)));
        }
    }

    if !cfg!(debug_assertions) {
        return body();
    }
    if let Some(level) = held().find(|level| level.is_needed_by_malloc_hooks()) {
        abort(format_args!("lock order: the program's malloc was called under {level:?}"));
    }
    let _restore = Restore(HELD.with(|held| held.each_ref().map(|count| Cell::new(count.take()))));
    body()
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use super::*;
    use crate::runtime::{
        fatal::assert_aborts,
        sync::{Mutex, MutexGuard, RwLock},
    };

    #[test]
    fn locks_may_be_taken_in_order_released_in_any_and_tried_in_any() {
        let ep = Mutex::<Ep, ()>::new(());
        let evd = Mutex::<Evd, ()>::new(());
        let first = ep.lock();
        let mut second = evd.lock();
        drop(first);
        assert!(ep.try_lock().is_some());
        MutexGuard::unlocked(&mut second, || drop(ep.lock()));
        assert!(held().eq([Level::Evd]));
    }

    #[test]
    fn an_inversion_aborts() {
        assert_aborts("Ep is taken under RegionTable", || {
            let regions = RwLock::<RegionTable, ()>::new(());
            let _regions = regions.read();
            drop(Mutex::<Ep, ()>::new(()).lock());
        });
    }

    #[test]
    fn two_locks_of_one_rank_abort() {
        assert_aborts("Ep is taken under Ep", || {
            let eps = [const { Mutex::<Ep, ()>::new(()) }; 2];
            drop(eps.each_ref().map(Mutex::lock));
        });
    }

    #[test]
    fn a_malloc_hook_starts_the_order_afresh() {
        let evd = Mutex::<Evd, ()>::new(());
        let _evd = evd.lock();
        allow_from_malloc_hook(|| drop(Mutex::<Ia, ()>::new(()).lock()));
        assert!(held().eq([Level::Evd]));
    }

    #[test]
    fn a_malloc_hook_under_a_lock_that_it_needs_aborts() {
        assert_aborts("malloc was called under TcpStream", || {
            let stream = Mutex::<TcpStream, ()>::new(());
            let _stream = stream.lock();
            allow_from_malloc_hook(|| ());
        });
    }
}
