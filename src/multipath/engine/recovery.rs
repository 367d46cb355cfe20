//! Failover: quiesces a lost path, exchanges reports with the peer, and replays the work requests
//! that were not executed. See "Failover" in `docs/protocol.md`.

use super::{
    Cause, Engine, Guard, Io, QpId, Role,
    path::{Part, Path, PathState, WorkRequest},
};
use crate::{
    multipath::wire::{Features, Message, PathId, Report},
    transport::{ConnectionEvent, Operation, PostedRequest, Progress, Status},
};
use std::time::Duration;

impl Engine {
    /// Handles the failure of a control QP, which makes its path suspect. The exceptions are a
    /// suspended path, and the first path before its control QP has connected. Their data QPs work
    /// without one, so the join is only retried.
    pub(super) fn lose_control_qp(&mut self, io: &mut impl Io, index: usize, why: &'static str) {
        let path = &mut self.paths[index];
        if path.is_suspended || (path.id == PathId::FIRST && !path.has_control) {
            self.rail_pairs[usize::from(path.id.rail_pair)].back_off(
                io.now(),
                path.step_started,
                false,
            );
            path.close_control(io);
        } else {
            self.suspect_path(io, index, why);
        }
    }

    /// Starts to quiesce a path, because its data QP has failed or has been drained. Both sides
    /// quiesce the path, and it is joined again.
    pub(super) fn lose_path(&mut self, io: &mut impl Io, index: usize, why: &'static str) {
        self.adopt_direct();
        self.close_receive_cursor();
        if self.paths[index].state != PathState::Live {
            return;
        }
        if self.role == Role::Plain {
            return self.end(io, ConnectionEvent::Broken, Cause::OnlyPathLost);
        }
        self.note_loss(io, index, why);
        let is_wanted = !self.is_withdrawn(&self.paths[index]) && !self.wants_one_path();
        let path = &mut self.paths[index];
        if path.loss.is_none() {
            let pair = &mut self.rail_pairs[usize::from(path.id.rail_pair)];
            pair.pause = Duration::ZERO;
            pair.is_rejoining = is_wanted && self.role != Role::Passive;
        }
        path.quiesce(io);
        if self.primary.take_if(|primary| primary.path == path.id).is_some() {
            self.decline_primary(index);
        }
        self.notify_path_count(io);
        self.check_peer_close(io);
    }

    /// Handles a data QP that was closed from outside. A peer that disconnects or dies closes every
    /// data QP, but a firewall or a removed adapter closes only one. So the connection ends only if
    /// no working path is left before the peer has reported this one lost.
    pub(super) fn take_peer_close(
        &mut self,
        io: &mut impl Io,
        index: usize,
        event: ConnectionEvent,
    ) {
        let path = &mut self.paths[index];
        // A socket that has long been silent is reset when the peer's end times out.
        let has_timed_out =
            path.loss.is_some_and(|loss| io.now() - loss.since > self.config.path_timeout())
                && self.peer_features.contains(Features::DRAINS);
        if event != ConnectionEvent::Broken || !has_timed_out {
            path.peer_close = Some(event);
        }
        self.lose_path(io, index, "its connection has ended");
        self.check_peer_close(io);
    }

    pub(super) fn check_peer_close(&mut self, io: &mut impl Io) {
        // A peer that dies resets every data QP at once. A firewall takes one rail after another.
        let is_recent = |since| io.now() - since < self.config.reconnect_timeout;
        let may_live = self.paths.iter().any(Path::is_in_use)
            || self.rail_pairs.iter().any(|pair| pair.lost_since.is_some_and(is_recent));
        let may_live = may_live && Guard::OneCloseIsNoDisconnect.is_on();
        let is_final = |event: &mut _| *event != ConnectionEvent::Broken || !may_live;
        if (!self.has_working_path() || Guard::OneCloseIsNoDisconnect.is_off())
            && let Some(event) =
                self.paths.iter_mut().find_map(|path| path.peer_close.take_if(is_final))
        {
            self.follow_peer(io, event, Cause::Event);
        }
    }

    pub(super) fn has_working_path(&self) -> bool {
        self.paths.iter().any(|path| path.is_in_use() && path.loss.is_none())
    }

    /// Ends the connection because the peer has. After a long outage it has probably given up, and
    /// had no way to say so.
    pub(super) fn follow_peer(&mut self, io: &mut impl Io, event: ConnectionEvent, cause: Cause) {
        let is_long = |since| io.now() - since > self.config.reconnect_timeout / 2;
        let has_given_up = self.unreachable_since.is_some_and(is_long);
        let event = match event {
            // A peer whose request was refused ends the connection.
            _ if self.paths.iter().any(Path::may_have_refused_request) => ConnectionEvent::QpFatal,
            _ if has_given_up => ConnectionEvent::Broken,
            event => event,
        };
        self.end(io, event, cause);
    }

    /// Handles the peer's `PathLost`. That also shows that a closed data QP was not a disconnect.
    pub(super) fn take_report(&mut self, io: &mut impl Io, index: usize, report: Report) {
        let path = &mut self.paths[index];
        path.peer_report.get_or_insert(report);
        path.peer_close = None;
        self.lose_path(io, index, "the peer has lost it");
        self.confirm_loss(io, index);
        self.notify_path_count(io);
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
            if path.holds_receives && !self.is_ending() && Guard::UnquiescedPrimaryBreaks.is_on() {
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
                    // The PSN of a device that has died also counts writes that it never placed,
                    // and verbs does not say whether it counts a packet that was refused.
                    let position = io
                        .report(qp_id)
                        .filter(|_| !path.may_have_refused_request())
                        .filter(|_| path.is_drained || Guard::NoPsnWithoutDrain.is_off());
                    if self.peer_features.contains(Features::DRAINS) {
                        for value in io.answers(qp_id) {
                            self.channel.send(Message::AtomicAnswer(path.id, value));
                        }
                    }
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
            if is_finished && !self.is_ending() {
                self.confirm_loss(io, index);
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
        // The atomics that have run are the last that the peer has executed.
        let atomics =
            path.wrs.range(..progress.whole).filter(|wr| wr.operation.is_atomic()).count();
        let first_answer = path.peer_answers.len().checked_sub(atomics);
        let mut answers =
            first_answer.map(|first| path.peer_answers.split_off(first)).unwrap_or_default();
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
                    if answers
                        .pop_front()
                        .is_some_and(|it| io.store(&op.segments, &it.to_ne_bytes()))
                    {
                        continue;
                    }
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
    (doubtful.all(WorkRequest::can_repeat) || Guard::DoubtBreaks.is_off())
        .then_some(Progress { whole, bytes: 0 })
}
