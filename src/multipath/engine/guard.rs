//! The engine's rules, by name, so that tests can take each one out and see the simulation fail.
//!
//! Outside tests `is_on` is the constant `true`. A new rule gets a name here, and
//! `simulation/mutations.rs` then has to say which promise it keeps.

macro_rules! guards {
    ($($(#[$comment:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Guard {
            $($(#[$comment])* $name,)*
        }

        #[cfg(test)]
        impl Guard {
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

guards! {
    /// Striped ops whose destinations overlap are not outstanding together, unless one repeats the
    /// other.
    NoOverlap,
    /// A striped read and a striped write are not outstanding together.
    SameOperation,
    /// No op overlaps in time with an earlier one that may cause a protection error.
    EarlierIsValid,
    /// An op that may cause a protection error does not overlap in time with an earlier one.
    LaterIsValid,
    /// An op counts as valid only inside the range that its rkey is known to allow.
    KnownRange,
    /// An op counts as valid only if its local segments are inside their LMRs.
    KnownSegments,
    /// A repeated chunk follows the earlier one on its QP.
    RepeatFollows,
    /// A chunk ends where one that it repeats begins on another QP.
    RepeatIsCut,
    /// A placement read, the barrier, follows unstriped work before any chunk starts.
    BarrierIsPosted,
    /// Chunks wait for the barrier to complete.
    BarrierIsAwaited,
    /// If the primary path is lost before the barrier, chunks wait for the peer's report.
    LostWritesAreAwaited,
    /// A tail is posted only after its op's chunks have been placed.
    TailFollowsBody,
    /// A tail is posted only after all earlier ops have been.
    TailFollowsEarlierOps,
    /// A tail off the primary path also waits for earlier ops to complete.
    OffPrimaryTailWaits,
    /// A work request keeps its op's fence flag.
    FenceFlag,
    /// No work request is posted to a full send queue.
    SendQueueRoom,
    /// Atomics go only to the peer's rail 0.
    AtomicsOnRail0,
    /// A bind waits until the peer has the RMR's rkeys.
    BindAwaitsKeys,
    /// An RMR's rkeys serve no op after the one that invalidates it.
    InvalidationCloses,
    /// A revoked rkey is not used again.
    RevokedKeysAreForgotten,
    /// A reply that an rkey names no region does not hold for ops posted after the query.
    RefusalIsForgotten,
    /// A replay takes an inline payload from the engine's copy.
    InlinePayload,
    /// The record of a direct request keeps a copy of an inline payload too.
    DirectPayload,
    /// No request is direct while any op waits to be posted.
    DirectKeepsTurn,
    /// No request is direct while the peer has RMRs, whose rkeys need translating.
    DirectAvoidsRmrs,
    /// Direct requests stop using the translation of an rkey when that is revoked.
    DirectForgetsKeys,
    /// The EVD claims no direct request while an earlier op is unfinished.
    ClaimsFollowOps,
    /// The EVD claims nothing until it has taken what the engine completed earlier.
    ClaimsFollowTaking,
    /// A write off the primary path is not retired if its placement read fails.
    UnplacedWriteStays,
    /// A write is not retired if its placement read could not be posted.
    RefusedReadProvesNothing,
    /// When the connection ends, a write whose tail was acknowledged on the primary path has
    /// succeeded.
    AcknowledgedTailSucceeds,
    /// A chunk is replayed whole, whatever the peer reports.
    ChunkIsReplayed,
    /// A QP that has not been drained reports no PSN.
    NoPsnWithoutDrain,
    /// Flushed completions that follow a failed work request do not retire it.
    FailureIsFinal,
    /// An op that cannot succeed fails only after those before it.
    FailsInTurn,
    /// An op with a bad segment that is lost with its path also fails only after those before it.
    DeniedInTurn,
    /// A read is replayed even if the peer has executed it.
    ReadIsReplayed,
    /// An atomic that was executed, and whose response is lost, breaks the connection.
    LostAtomicBreaks,
    /// Without a PSN, a write that the peer's program may have seen breaks the connection, and is
    /// not replayed.
    DoubtBreaks,
    /// Losing a primary path that cannot be quiesced breaks the connection.
    UnquiescedPrimaryBreaks,
    /// A replayed op is signalled.
    ReplayIsSignalled,
    /// A new primary path carries nothing while work on the old one is in doubt.
    NewPrimaryAwaitsReport,
    /// A new primary path carries nothing until the peer's receives are on it.
    NewPrimaryIsAgreed,
    /// Receives move only once the old primary path has been drained.
    ReceivesAwaitDrain,
    /// A lost path is closed only once both reports have arrived.
    CloseAwaitsReports,
    /// The passive side reports a lost path even if its `PathUp` has not arrived.
    UnannouncedPathIsReported,
    /// A data QP that the peer closes ends the connection only if no path is left.
    OneCloseIsNoDisconnect,
    /// After a report, scheduling starts again at the oldest op.
    ReplayStartsAtOldest,
    /// A control message is acted on once, though it comes on every path.
    MessagesOnce,
    /// A quiesce that never completes is given up after `reconnect_timeout`.
    QuiescesExpire,
    /// A connection with no path is given up after `reconnect_timeout`.
    ReconnectTimeout,
    /// A data QP that may still work is quiesced only once the peer is quiet too.
    PeerIsAsked,
    /// A path is kept while an atomic on it could lose its answer.
    AtomicsAreHeld,
    /// A path is kept while a write on it could be left in doubt.
    WatchedWritesAreHeld,
    /// A demoted path that passes its trial is trusted again.
    TrialsRestoreTrust,
    /// A side that gives up the connection says so before it closes its data QPs.
    BreakIsAnnounced,
    /// A path's loss is counted only once the connection has outlived it.
    DisconnectIsNoFailover,
    /// A suspended connection joins its paths when it has a control message to send.
    MessagesResume,
    /// The passive side of a lazy connection prompts when it needs a control QP.
    PassiveSidePrompts,
    /// A side forgets the peer's rkeys before the control QP is closed, since no revocation follows.
    SuspendForgetsKeys,
    /// The close of a suspended path's control QP is no failover.
    SuspendIsNoLoss,
    /// A receive that a quiesced QP had taken from the SRQ goes back there.
    CutReceiveIsReturned,
    /// A path with an end off its SRQ's device never becomes the primary one.
    PrimaryHasReceives,
}

#[cfg(test)]
thread_local! {
    /// A bit for each guard that is disabled for the engines on this thread.
    static REMOVED: std::cell::Cell<u128> = const { std::cell::Cell::new(0) };
}

impl Guard {
    #[cfg(not(test))]
    #[inline(always)]
    pub(super) const fn is_on(self) -> bool {
        true
    }

    #[cfg(test)]
    pub(super) fn is_on(self) -> bool {
        REMOVED.get() & 1 << self as u32 == 0
    }

    /// Disables `guards` for the engines on this thread, and enables all others.
    #[cfg(test)]
    pub fn remove(guards: &[Self]) {
        REMOVED.set(guards.iter().fold(0, |bits, &guard| bits | 1 << guard as u32));
    }

    #[inline(always)]
    pub(super) fn is_off(self) -> bool {
        !self.is_on()
    }
}
