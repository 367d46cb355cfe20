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
    /// Striped ops whose targets overlap are not on their way together, unless one repeats the other.
    NoOverlap,
    /// Nor are a read and a write.
    SameOperation,
    /// Nor are two ops of which the earlier may be denied.
    EarlierIsValid,
    /// Nor two of which the later may be.
    LaterIsValid,
    /// An op is valid only inside the range that its rkey is known to open.
    KnownRange,
    /// And only if its segments are inside their LMRs.
    KnownSegments,
    /// A repeated chunk follows the earlier one on its QP.
    RepeatFollows,
    /// A chunk ends where one that it repeats begins on another QP.
    RepeatIsCut,
    /// A placement read follows ordered work before any chunk starts.
    BarrierIsPosted,
    /// Chunks wait for that read.
    BarrierIsAwaited,
    /// If the lead is lost before that read, they wait for the peer's report.
    LostWritesAreAwaited,
    TailFollowsBody,
    TailFollowsEarlierOps,
    /// A tail off the lead also waits for earlier ops that are still on the lead.
    OffPrimaryTailWaits,
    /// A work request keeps its op's fence flag.
    FenceFlag,
    SendQueueRoom,
    /// Some suppressed work requests are signalled, so that the send queue empties.
    SomeAreSignalled,
    AtomicsOnRail0,
    /// A bind waits until the peer has the RMR's rkeys.
    BindAwaitsKeys,
    /// An RMR's rkeys serve no op after the one that invalidates it.
    InvalidationCloses,
    RevokedKeysAreForgotten,
    /// So is the answer that a key names no region, for ops that came after the question.
    RefusalIsForgotten,
    /// A replay takes an inline payload from the engine's copy.
    InlinePayload,
    ExpressPayload,
    /// The express way is shut while any op waits to be posted.
    ExpressKeepsTurn,
    /// And while the peer has RMRs, whose keys need translating.
    ExpressAvoidsRmrs,
    /// An express completion waits for earlier ops.
    ExpressCompletesInTurn,
    /// A write off the lead is not retired if its placement read fails.
    UnplacedWriteStays,
    /// Nor if that read is refused.
    RefusedReadProvesNothing,
    /// When the connection ends, a write whose tail was acknowledged on the lead has succeeded.
    AcknowledgedTailSucceeds,
    /// A chunk is replayed whole, whatever the peer reports.
    ChunkIsReplayed,
    /// A QP that has not been drained reports no PSN.
    NoPsnWithoutDrain,
    /// Flushes after a failed work request do not retire it.
    FailureIsFinal,
    /// An op that cannot succeed fails only after those before it.
    FailsInTurn,
    /// So does one with a bad segment that is lost with its path.
    DeniedInTurn,
    /// A read is replayed even if it has run.
    ReadIsReplayed,
    /// An atomic that has run is not taken for answered.
    LostAtomicBreaks,
    /// Without a PSN, a write that may be watched is not replayed.
    DoubtBreaks,
    /// Losing a lead that cannot be fenced breaks the connection.
    UnquiescedPrimaryBreaks,
    /// A replayed op is signalled.
    ReplayIsSignalled,
    /// A new lead carries nothing while work on the old one is in doubt.
    NewPrimaryAwaitsReport,
    /// Nor before the peer has agreed to it.
    NewPrimaryIsAgreed,
    /// Receives move only once the old lead has been drained.
    ReceivesAwaitDrain,
    /// A lost path is closed only once both reports have arrived.
    CloseAwaitsReports,
    /// The acceptor reports a lost path even if it has not heard that the connector uses it.
    UnannouncedPathIsReported,
    /// A data QP that the peer closes ends the connection only if no path is left.
    OneCloseIsNoDisconnect,
    /// After a report, scheduling starts again at the oldest op.
    ReplayStartsAtOldest,
    /// A control message is acted on once, though it comes on every path.
    MessagesOnce,
    /// A fence that never completes is given up after `reconnect_timeout`.
    QuiescesExpire,
    /// So is a connection with no path.
    ReconnectTimeout,
}

#[cfg(test)]
thread_local! {
    /// A bit for each guard that the engines on this thread go without.
    static REMOVED: std::cell::Cell<u64> = const { std::cell::Cell::new(0) };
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

    /// Has the engines on this thread go without `guards`, and with all others.
    #[cfg(test)]
    pub fn remove(guards: &[Self]) {
        REMOVED.set(guards.iter().fold(0, |bits, &guard| bits | 1 << guard as u32));
    }

    #[inline(always)]
    pub(super) fn is_off(self) -> bool {
        !self.is_on()
    }
}
