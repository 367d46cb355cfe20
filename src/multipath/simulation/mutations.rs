//! The proof that the checks can fail: without any one guard of the engine, or with any one defect
//! in the devices, some schedule breaks the promise that it endangers.

use super::{checker::Promise, scenario::Focus, world::World};
use crate::multipath::engine::Guard;
use std::panic;

/// Far more than any mutation needs, so that a change in the random draws loses none.
const SEEDS: u64 = 20_000;

/// A way in which the transport breaks its contract with the engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Defect {
    /// A placement read is answered before earlier writes have been placed.
    ReadPassesWrites,
    /// A short work request goes inline though the engine has not asked for that.
    InlinesShortWrs,
    QuiesceStopsNothing,
    ReportsNothingLanded,
}

#[derive(Clone, Copy, Default)]
struct Mutation<'a> {
    removed: &'a [Guard],
    defect: Option<Defect>,
}

/// `None` if the engine panics, and otherwise the promise that is broken, if any.
fn run(seed: u64, focus: Focus, mutation: Mutation<'_>) -> Option<Result<(), Promise>> {
    Guard::remove(mutation.removed);
    let result = panic::catch_unwind(|| World::new(seed, focus, mutation.defect).run());
    Guard::remove(&[]);
    Some(result.ok()?.map(drop).map_err(|violation| violation.promise))
}

/// A seed whose schedule breaks `promise` under `mutation`, and passes under `baseline`.
fn find_seed(
    mutation: Mutation<'_>,
    baseline: Mutation<'_>,
    promise: Promise,
    focus: Focus,
) -> Option<u64> {
    (0..SEEDS).find(|&seed| {
        run(seed, focus, mutation) == Some(Err(promise))
            && run(seed, focus, baseline) == Some(Ok(()))
    })
}

/// The promise that a guard keeps, and the schedules that need it most often.
fn purpose(guard: Guard) -> (Promise, Focus) {
    use {Focus::*, Guard::*, Promise::*};
    match guard {
        NoOverlap | RepeatFollows | RepeatIsCut | TailFollowsBody | TailFollowsEarlierOps => {
            (Order, Striping)
        }
        SameOperation
        | BarrierIsAwaited
        | LostWritesAreAwaited
        | FenceFlag
        | RefusedReadProvesNothing
        | DirectKeepsTurn
        | FailureIsFinal => (Order, Refusals),
        EarlierIsValid | LaterIsValid | KnownRange | KnownSegments => (Protection, FlawedStriping),
        OffPrimaryTailWaits | UnplacedWriteStays | ChunkIsReplayed | NoPsnWithoutDrain => {
            (Order, DyingDevices)
        }
        UnquiescedPrimaryBreaks => (Once, DyingDevices),
        QuiescesExpire => (Progress, DyingDevices),
        BarrierIsPosted => (Progress, Refusals),
        AcknowledgedTailSucceeds => (Ending, Anything),
        SendQueueRoom => (Limits, DeepQueue),
        BindAwaitsKeys
        | RefusalIsForgotten
        | RevokedKeysAreForgotten
        | DirectAvoidsRmrs
        | DirectForgetsKeys => (Cause, Keys),
        InvalidationCloses => (Protection, Keys),
        InlinePayload | DirectPayload | NewPrimaryAwaitsReport | ReceivesAwaitDrain => {
            (Data, Failover)
        }
        ReadIsReplayed | NewPrimaryIsAgreed => (Order, Failover),
        DoubtBreaks => (Once, Failover),
        ReplayIsSignalled => (Progress, Failover),
        CloseAwaitsReports | MessagesOnce => (Cause, Failover),
        OneCloseIsNoDisconnect => (Cause, Anything),
        UnannouncedPathIsReported | ReplayStartsAtOldest => (Progress, Failover),
        DeniedInTurn => (Protection, FlawedFailover),
        AtomicsOnRail0 => (Once, Anything),
        LostAtomicBreaks => (Order, Anything),
        FailsInTurn => (Protection, Anything),
        ClaimsFollowOps | ClaimsFollowTaking => (Order, Anything),
        ReconnectTimeout => (Progress, Anything),
        PeerIsAsked | AtomicsAreHeld | WatchedWritesAreHeld => (Cause, Hiccups),
        TrialsRestoreTrust => (Progress, Hiccups),
        MessagesResume | PassiveSidePrompts => (Progress, Laziness),
        SuspendForgetsKeys => (Cause, Laziness),
        SuspendIsNoLoss => (Ending, Laziness),
        CutReceiveIsReturned | PrimaryHasReceives => (Progress, SharedReceives),
        BreakIsAnnounced | DisconnectIsNoFailover => (Ending, Anything),
    }
}

#[test]
fn removing_any_guard_is_caught() {
    let mut missed = Vec::new();
    for &guard in Guard::ALL {
        let (promise, focus) = purpose(guard);
        // This guard matters only with a peer that reports a PSN without draining, as release 0.2.0
        // does.
        let given: &[Guard] =
            if guard == Guard::ChunkIsReplayed { &[Guard::NoPsnWithoutDrain] } else { &[] };
        let mutation = Mutation { removed: &[given, &[guard]].concat(), defect: None };
        let seed = find_seed(mutation, Mutation { removed: given, defect: None }, promise, focus);
        println!("{guard:?}: {seed:?}");
        if seed.is_none() {
            missed.push(guard);
        }
    }
    assert_eq!(missed, []);
}

#[test]
fn each_defect_of_a_transport_is_caught() {
    for (defect, promise, focus) in [
        (Defect::ReadPassesWrites, Promise::Order, Focus::Striping),
        (Defect::InlinesShortWrs, Promise::Protection, Focus::FlawedStriping),
        (Defect::QuiesceStopsNothing, Promise::Once, Focus::Failover),
        (Defect::ReportsNothingLanded, Promise::Once, Focus::Failover),
    ] {
        let mutation = Mutation { removed: &[], defect: Some(defect) };
        assert!(find_seed(mutation, Mutation::default(), promise, focus).is_some(), "{defect:?}");
    }
}
