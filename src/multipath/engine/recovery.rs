//! Failover: quiesces a lost path, exchanges reports with the peer, replays the work requests that
//! were not executed, and chooses a new primary path. See "Failover" in `docs/protocol.md`.

use super::{
    Cause, Engine, Guard, Io, Phase, Primary, QpId, Role,
    path::{Part, Path, PathState, PeerClose, WorkRequest},
};
use crate::{
    multipath::wire::{Message, PathId, Report},
    transport::{ConnectionEvent, Operation, PostedRequest, Progress, Status},
};
use std::time::Duration;

impl Engine {
    /// Handles the failure of a control QP, which loses its path. The exception is the first path
    /// before its control QP has connected: its data QP works without one, so the join is only
    /// retried.
    pub(super) fn lose_control_qp(&mut self, io: &mut impl Io, index: usize, why: &str) {
        let path = &mut self.paths[index];
        if path.id == PathId::FIRST && !path.has_control {
            self.rail_pairs[0].back_off(io.now(), path);
            path.close_control(io);
        } else {
            // The join proves that the peer has connected the data QP, even if that QP's
            // established event has not arrived yet.
            if path.id == PathId::FIRST && path.state == PathState::Live && !path.has_data {
                self.on_data_established(io, index);
            }
            self.lose_path(io, index, why);
        }
    }

    /// Declares a path lost and starts to quiesce it. A false alarm is harmless: both sides quiesce
    /// the path, and it is joined again.
    pub(super) fn lose_path(&mut self, io: &mut impl Io, index: usize, why: &str) {
        self.adopt_direct();
        self.close_receive_cursor();
        let path = &mut self.paths[index];
        if path.state != PathState::Live {
            return;
        }
        if self.role == Role::Plain {
            return self.end(io, ConnectionEvent::Broken, Cause::OnlyPathLost);
        }
        let pair = &mut self.rail_pairs[usize::from(path.id.rail_pair)];
        if path.is_usable() && path.peer_close.is_none() {
            pair.note_failover(why);
        } else {
            log::debug!("no path to {}: {why}", pair.join_address.address);
        }
        pair.traffic.errors += 1;
        pair.back_off(io.now(), path);
        path.quiesce(io);
        self.primary.take_if(|primary| primary.path == path.id);
        self.notify_path_count(io);
        self.check_peer_close(io);
    }

    /// Handles a data QP that was closed from outside. A peer that disconnects or dies closes every
    /// data QP, but a firewall or a removed adapter closes only one. So the connection ends only if
    /// no usable path is left before the peer has reported this one lost.
    pub(super) fn take_peer_close(
        &mut self,
        io: &mut impl Io,
        index: usize,
        event: ConnectionEvent,
    ) {
        let path = &mut self.paths[index];
        path.peer_close = Some(PeerClose { event, was_usable: path.is_usable() });
        self.lose_path(io, index, "its connection has ended");
        self.check_peer_close(io);
    }

    fn check_peer_close(&mut self, io: &mut impl Io) {
        if (!self.paths.iter().any(Path::is_usable) || Guard::OneCloseIsNoDisconnect.is_off())
            && let Some(close) = self.paths.iter_mut().find_map(|path| path.peer_close.take())
        {
            self.end(io, close.event, Cause::Event);
        }
    }

    /// Handles the peer's `PathLost`. That also shows that a closed data QP was not a disconnect.
    pub(super) fn take_report(&mut self, io: &mut impl Io, index: usize, report: Report) {
        let path = &mut self.paths[index];
        path.peer_report.get_or_insert(report);
        if let Some(close) = path.peer_close.take() {
            if close.was_usable {
                self.rail_pairs[usize::from(path.id.rail_pair)]
                    .note_failover("its connection has ended");
            }
            self.notify_path_count(io);
        }
        self.lose_path(io, index, "the peer has lost it");
    }

    /// When the quiesce of `path` is given up. A device that dies meanwhile never completes the
    /// drain WRs.
    pub(super) fn quiesce_expiry(&self, path: &Path) -> Option<Duration> {
        let is_draining = matches!(path.state, PathState::Quiescing { .. }) && !path.awaits_driver;
        (is_draining && Guard::QuiescesExpire.is_on())
            .then(|| path.step_started + self.config.reconnect_timeout)
    }

    pub(super) fn expire_quiesces(&mut self, io: &mut impl Io) {
        for index in 0..self.paths.len() {
            let path = &self.paths[index];
            if let Some(qp_id) = path.data
                && self.quiesce_expiry(path).is_some_and(|expiry| expiry <= io.now())
            {
                self.handle_quiesce_failure(io, qp_id);
            }
        }
    }

    /// Takes the news that the QP of `Io::quiesce` is in the error state, and has its drain WRs.
    pub fn handle_drain_started(&mut self, io: &impl Io, qp_id: QpId) {
        if let Some(path) = self.path_with_qp(qp_id).map(|index| &mut self.paths[index]) {
            path.awaits_driver = false;
            path.step_started = io.now();
        }
    }

    /// Takes the news that a QP's drain WRs will never complete. That breaks the connection if the
    /// QP held the receives: it may have filled some whose completions are lost.
    pub fn handle_quiesce_failure(&mut self, io: &mut impl Io, qp_id: QpId) {
        let Some(index) = self.path_with_qp(qp_id) else { return };
        let path = &mut self.paths[index];
        if matches!(path.state, PathState::Quiescing { .. }) {
            path.state = PathState::Quiesced { report: None };
            if path.holds_receives
                && self.phase != Phase::Ending
                && Guard::UnquiescedPrimaryBreaks.is_on()
            {
                self.fail_oldest(io, Status::Transport, Cause::DeviceFailed);
            }
        }
    }

    pub(super) fn finish_drain_wr(&mut self, index: usize) {
        let path = &mut self.paths[index];
        path.state = match path.state {
            PathState::Quiescing { drain_wrs: 1 } => PathState::Quiesced { report: None },
            PathState::Quiescing { drain_wrs } => PathState::Quiescing { drain_wrs: drain_wrs - 1 },
            state => state,
        };
        path.is_drained = matches!(path.state, PathState::Quiesced { .. });
        // A work request that failed would have completed in error before the drain WRs. None did,
        // so those that are left were unsignalled and have succeeded.
        if path.is_drained && !path.has_failed_wr {
            let count = path.wrs.len().saturating_sub(path.lacks_placement_read.into());
            self.retire(index, count);
        }
    }

    /// For each quiesced path: sends this side's report, replays once the peer's has arrived, and
    /// closes the path when both sides have both reports.
    pub(super) fn reap_paths(&mut self, io: &mut impl Io) {
        for index in (0..self.paths.len()).rev() {
            let PathState::Quiesced { report } = self.paths[index].state else { continue };
            let is_superseded = self.is_superseded(self.paths[index].id);
            let path = &mut self.paths[index];
            // The active side may have used a path whose `PathUp` has yet to arrive.
            let may_be_used = path.is_announced
                || (self.role == Role::Passive && Guard::UnannouncedPathIsReported.is_on());
            let is_finished = match (path.data.filter(|_| may_be_used), report) {
                (None, _) => true,
                (Some(qp_id), None) => {
                    // The PSN of a device that has died also counts writes that it never placed.
                    let position = io
                        .report(qp_id)
                        .filter(|_| path.is_drained || Guard::NoPsnWithoutDrain.is_off());
                    let own = Report { position, receives: path.receives_filled };
                    let report = Some(self.channel.send(Message::PathLost(path.id, own)));
                    path.state = PathState::Quiesced { report };
                    false
                }
                // The data QP stays open until the peer has acknowledged the report. Before that,
                // the peer could take its closing for a disconnect.
                (Some(_), Some(report)) => {
                    let is_settled =
                        path.peer_report.is_some() || (is_superseded && !path.is_announced);
                    (self.channel.is_acknowledged(report) || Guard::CloseAwaitsReports.is_off())
                        && is_settled
                }
            };
            if let Some(report) = path.peer_report.filter(|_| !path.wrs.is_empty()) {
                self.settle_or_replay(io, index, report);
                self.schedule(io);
                self.complete_ops();
            }
            if is_finished && self.phase != Phase::Ending {
                let path = self.paths.remove(index);
                if let Some(qp_id) = path.data {
                    io.close(qp_id);
                }
            }
        }
    }

    /// Settles a lost path's outstanding work requests by the peer's report: each has either
    /// succeeded or is queued for replay. See "What is replayed" in `docs/protocol.md`.
    fn settle_or_replay(&mut self, io: &mut impl Io, index: usize, report: Report) {
        let Some(progress) = progress(io, &self.paths[index], report) else {
            return self.fail_oldest(io, Status::Transport, Cause::InDoubt);
        };
        let path = &mut self.paths[index];
        let pair_index = usize::from(path.id.rail_pair);
        path.bytes_outstanding = 0;
        // The first work request that the peer saw nothing of may be what failed the QP. Its error
        // goes unseen if a flushed receive started the quiesce, so it is counted below.
        let suspect =
            path.wrs.get(progress.whole).filter(|_| progress.bytes == 0).and_then(|wr| wr.op);
        for (position, wr) in std::mem::take(&mut path.wrs).into_iter().enumerate() {
            let Some(op) =
                wr.op.and_then(|number| self.ops.get_mut((number - self.first_op) as usize))
            else {
                continue;
            };
            op.wrs -= 1;
            let has_run = position < progress.whole;
            let landed = match wr.operation {
                _ if wr.part == Part::PlacementRead => continue,
                Operation::FetchAdd(_) | Operation::CompareSwap { .. }
                    if has_run && Guard::LostAtomicBreaks.is_on() =>
                {
                    op.failure = Some(Status::Transport);
                    return self.end(io, ConnectionEvent::Broken, Cause::AtomicResponseLost);
                }
                // The read may have been executed, but its response may be lost.
                Operation::Read if Guard::ReadIsReplayed.is_on() => 0,
                // Only its placement read proves that a chunk was placed, and repeating a chunk
                // does no harm. A peer of release 0.2.0 reports a PSN even for a device that has
                // died.
                _ if wr.part == Part::Chunk && Guard::ChunkIsReplayed.is_on() => 0,
                _ if has_run => continue,
                Operation::Write if position == progress.whole => progress.bytes,
                _ => 0,
            };
            let rest = wr.range.start.saturating_add(landed).min(wr.range.end)..wr.range.end;
            self.rail_pairs[pair_index].traffic.replayed_bytes += rest.len() as u64;
            op.redo(wr.part, rest);
        }
        if Guard::ReplayStartsAtOldest.is_on() {
            self.cursor = 0;
        }
        if let Some(number) = suspect {
            self.count_retry(io, (number - self.first_op) as usize, Status::Transport);
        }
    }

    /// Moves the receives to the new primary path, and tells the peer. If there is none, the active
    /// side first chooses one.
    pub(super) fn settle_primary(&mut self, io: &mut impl Io) {
        // Until the old primary path is quiesced, it may still fill a receive.
        let may_fill = |path: &Path| match path.state {
            PathState::Live => true,
            PathState::Quiescing { .. } => Guard::ReceivesAwaitDrain.is_on(),
            PathState::Quiesced { .. } => false,
        };
        if self.paths.iter().any(|path| path.holds_receives && may_fill(path)) {
            return;
        }
        if self.primary.is_none() && matches!(self.role, Role::Active(_)) {
            // Queues `PathLost` for the old primary path, which the passive side must get before
            // `SetPrimary`.
            self.reap_paths(io);
            let best = self
                .paths
                .iter()
                .filter(|path| path.is_fully_up())
                .min_by_key(|path| path.id.rail_pair);
            self.primary = best.map(|path| Primary { path: path.id, is_agreed: false });
        }
        let Some(index) = self.primary.and_then(|primary| self.path_with_id(primary.path)) else {
            return;
        };
        let path = &mut self.paths[index];
        // The peer may choose a path before this side's worker has returned from accepting it.
        if path.state != PathState::Live || path.awaits_driver {
            return;
        }
        path.holds_receives = true;
        self.channel.send(if self.role == Role::Passive {
            Message::PrimaryReady(path.id)
        } else {
            Message::SetPrimary(path.id)
        });
        if !self
            .receives
            .iter()
            .all(|receive| path.post_receive(io, receive.id, receive.segments.as_slice()))
        {
            self.lose_path(io, index, "a receive was refused");
        }
    }
}

/// How much of the path's outstanding work the peer has executed. `None` if the report leaves that
/// in doubt, or contradicts itself.
fn progress(io: &impl Io, path: &Path, report: Report) -> Option<Progress> {
    let receives = report.receives.wrapping_sub(path.peer_receives_filled) as usize;
    // The indices of the work requests that consume a receive at the peer.
    let fillers = || (0..path.wrs.len()).filter(|&index| path.wrs[index].fills_a_receive());
    if let Some(position) = report.position {
        let describe = |wr: &WorkRequest| PostedRequest {
            operation: wr.operation,
            length: wr.range.len() as u32,
        };
        let progress =
            io.resolve(path.data?, position, &path.wrs.iter().map(describe).collect::<Vec<_>>())?;
        let agrees = fillers().filter(|&index| index < progress.whole).count() == receives;
        return agrees.then_some(progress);
    }
    // With no PSN, only the count of receives is known. Everything up to the last message received
    // was executed, and nothing from the next message on. The work requests between the two must be
    // safe to repeat.
    let whole = match receives.checked_sub(1) {
        Some(last) => fillers().nth(last)? + 1,
        None => 0,
    };
    let mut doubtful = path.wrs.range(whole..).take_while(|wr| !wr.fills_a_receive());
    let can_repeat = |wr: &WorkRequest| match wr.operation {
        Operation::Write => wr.part == Part::Chunk || wr.range.is_empty(),
        operation => operation == Operation::Read,
    };
    (doubtful.all(can_repeat) || Guard::DoubtBreaks.is_off())
        .then_some(Progress { whole, bytes: 0 })
}
