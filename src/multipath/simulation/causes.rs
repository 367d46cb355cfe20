//! Whether the cause that an engine names for ending its connection has occurred, judged by what
//! the fabric did and not by what the engine believes.

use super::{
    checker::PostedOp,
    fabric::Fabric,
    faults::Rail,
    qp::{Qp, Quiesce},
    scenario::RECONNECT_TIMEOUT,
    world::CHECK_INTERVAL,
};
use crate::{
    multipath::{engine::Cause, wire::Features},
    transport::Operation,
};
use std::time::Duration;

/// A rail that has been healthy for this long has had time for a pause, a join that times out and
/// another that works.
const REJOIN_TIME: Duration = Duration::from_secs(4);

/// The longest that the engine waits for one connect.
const LONGEST_CONNECT: Duration = Duration::from_secs(11);

/// With no fault, the first path has its control QP by this time.
const FIRST_JOIN_TIME: Duration = Duration::from_secs(1);

/// What has happened and has left no trace on a QP.
#[derive(Default)]
pub struct History {
    pub first_fault: Option<Duration>,
    /// For each side, whether its engine has told it that the connection has ended.
    pub has_ended: [bool; 2],
    /// For each side, whether one of its QPs has refused a request of the peer's.
    pub has_denied: [bool; 2],
    /// For each side, whether its engine has quiesced a QP.
    pub has_quiesced: [bool; 2],
    /// A data QP has failed that no engine had given up, as a plain connection's would have.
    pub has_failed_qp: bool,
    /// For each side, when it broke the connection while it could tell the peer.
    pub broke_at: [Option<Duration>; 2],
    /// A QP was given up that worked, but so slowly that its suppressed work had given no completion
    /// for `RECONNECT_TIMEOUT`.
    pub has_outlasted_timeout: bool,
    /// When a side last called off its peer's drain.
    pub last_hold: Option<Duration>,
    /// The checks at which a quiesced primary QP had completions that its side had yet to poll.
    pub flushing_checks: Vec<Duration>,
    pub has_lost_nak: bool,
    pub has_reset: bool,
    /// For each side, whether its engine has closed a data QP that it was using and that worked.
    pub has_closed_working_qp: [bool; 2],
    pub has_lost_primary_device: bool,
}

fn needs_rail_0(op: &PostedOp) -> bool {
    // Only the peer's own device can refuse a flawed op.
    matches!(op.operation, Operation::FetchAdd(_)) || op.is_ia_rail_only() || op.flaw.is_some()
}

impl Fabric {
    /// `ops` are those that were open just before `side` ended the connection.
    pub fn has_occurred(
        &self,
        side: usize,
        cause: Cause,
        ops: &[PostedOp],
        has_peer_ended: bool,
    ) -> bool {
        let mut lost_qps = self.qps.iter().filter(|qp| qp.side() == side && qp.is_in_error);
        let has_agreed = self.scenario.both_have(Features::DRAINS)
            && !self.history.has_failed_qp
            && !self.history.has_outlasted_timeout;
        match cause {
            // Both sides must be quiet before a QP that still retries is quiesced.
            Cause::InDoubt | Cause::AtomicResponseLost if has_agreed => false,
            Cause::Event => {
                // A reset of the last path cannot be told from a disconnect.
                let has_lost_last_path =
                    self.history.has_reset && !self.history.has_closed_working_qp[side];
                has_peer_ended
                    || has_lost_last_path
                    || (self.history.has_denied[side]
                        && self.checkers[1 - side].flawed_op().is_some())
            }
            Cause::PeerForgot | Cause::PeerBroke => has_peer_ended,
            Cause::WorkFailed => self.has_unfit_op(side, ops),
            Cause::NoOtherPath => {
                // The wait for a quiesce that hangs counts towards the time for which an op has
                // been failing.
                let has_waited = self.qps.iter().any(|qp| qp.quiesce == Quiesce::Hangs)
                    && lost_qps.filter(|qp| !qp.unconfirmed.is_empty()).count() > 1;
                self.has_had_outage(ops) || has_waited
            }
            Cause::NoPath => {
                let is_primary_stuck =
                    |qp: &Qp| qp.has_been_primary && qp.quiesce == Quiesce::Hangs;
                has_peer_ended
                    || self.has_had_outage(ops)
                    || self.qps.iter().any(is_primary_stuck)
                    || self.has_flushed_slowly()
            }
            Cause::DeviceFailed => {
                lost_qps.any(|qp| qp.quiesce != Quiesce::Works && qp.has_been_primary)
            }
            Cause::InDoubt => lost_qps.any(|qp| {
                // On verbs, a QP that has refused a request reports no PSN.
                let can_report = self.scenario.reports_psn[1 - side]
                    && (self.scenario.is_software || !self.history.has_denied[1 - side])
                    && self.qps[qp.qp_id as usize ^ 1].quiesce == Quiesce::Works;
                !can_report && qp.unconfirmed.iter().any(|work| work.is_watched)
            }),
            Cause::AtomicResponseLost => lost_qps.flat_map(|qp| &qp.unconfirmed).any(|work| {
                let landed = self.checkers[side].landed as u64;
                matches!(work.operation, Operation::FetchAdd(number) if number < landed)
            }),
            // No fault comes before both sides are established, and both keep to the protocol.
            Cause::OnlyPathLost | Cause::SlowStart | Cause::OnlyOnePair | Cause::Protocol(_) => {
                false
            }
        }
    }

    /// Whether an op is flawed, or has to go on a primary path whose devices lack one of its
    /// regions.
    fn has_unfit_op(&self, side: usize, ops: &[PostedOp]) -> bool {
        let has_primary_moved =
            self.qps.iter().any(|qp| qp.side() == side && qp.has_been_primary && qp.rail != 0);
        let is_stranded = |op: &PostedOp| op.operation.fills_a_receive() && op.is_ia_rail_only();
        ops.iter().any(|op| op.flaw.is_some() || (has_primary_moved && is_stranded(op)))
    }

    /// Whether flushed completions have taken most of the last `RECONNECT_TIMEOUT`, as they can for a
    /// side that polls slowly and has a deep queue or many failovers.
    fn has_flushed_slowly(&self) -> bool {
        let checks = self.history.flushing_checks.iter();
        let recent = checks.filter(|&&time| self.now < time + RECONNECT_TIMEOUT).count();
        CHECK_INTERVAL * recent as u32 > RECONNECT_TIMEOUT / 2
    }

    /// Whether faults began at least `RECONNECT_TIMEOUT` ago, and no suitable rail has had time to
    /// return.
    fn has_had_outage(&self, ops: &[PostedOp]) -> bool {
        let useful = if ops.iter().any(needs_rail_0) || self.scenario.is_primary_pinned() {
            &self.rails[..1]
        } else {
            &self.rails
        };
        let has_had_time = |rail: &Rail| {
            let Some(join) = rail.first_join else { return false };
            // On a rail that has never been joined, each connect gets a longer timeout than the last.
            let is_new = rail.first_reply.is_none_or(|reply| reply > rail.healthy_from);
            let back_off =
                rail.healthy_from.saturating_sub(join).min(LONGEST_CONNECT) * u32::from(is_new);
            self.now > join.max(rail.healthy_from) + back_off + REJOIN_TIME
        };
        // An op may already have been waiting for the first join when the first fault came.
        let start = |first| if first < FIRST_JOIN_TIME { Duration::ZERO } else { first };
        self.history.first_fault.is_some_and(|first| self.now - start(first) > RECONNECT_TIMEOUT)
            && !useful.iter().any(has_had_time)
    }
}
