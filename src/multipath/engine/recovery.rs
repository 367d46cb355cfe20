//! Losing a path: fence it, exchange reports, work out what landed, and choose a new lead.

use super::{
    Cause, Engine, Guard, Io, Lead, Phase, Role,
    path::{Part, Path, PathState, Piece},
};
use crate::{
    multipath::wire::{Message, PathId, Report},
    transport::{ConnectionEvent, Operation, Progress, Status},
};

impl Engine {
    /// The first path is the program's connection, and does not depend on being joined.
    pub(super) fn lose_control(&mut self, io: &mut impl Io, index: usize, why: &str) {
        let path = &mut self.paths[index];
        if path.id == PathId::FIRST && !path.has_control {
            self.slots[0].back_off(io.now(), path);
            path.close_control(io);
        } else {
            // Its join has shown that the peer is connected, though that news may not have come.
            if path.id == PathId::FIRST && path.state == PathState::Live && !path.has_data {
                self.open_data(io, index);
            }
            self.lose(io, index, why);
        }
    }

    /// A false alarm is harmless: both ends fence the path, and it is dialled again.
    pub(super) fn lose(&mut self, io: &mut impl Io, index: usize, why: &str) {
        self.leave_express();
        let path = &mut self.paths[index];
        if path.state != PathState::Live {
            return;
        }
        if self.role == Role::Plain {
            return self.end(io, ConnectionEvent::Broken, Cause::OnlyPathLost);
        }
        let slot = &mut self.slots[usize::from(path.id.slot)];
        if path.is_usable() && path.farewell.is_none() {
            slot.note_failover(why);
        } else {
            log::debug!("no path to {}: {why}", slot.door.address);
        }
        slot.traffic.errors += 1;
        slot.back_off(io.now(), path);
        path.fence(io);
        path.born = io.now();
        self.lead.take_if(|lead| lead.path == path.id);
        self.count_paths(io);
        self.check_unfenced(io, index);
        self.check_farewell(io);
    }

    /// A disconnect or a death closes every data lane, and a firewall or an unplugged adapter
    /// only one. So the connection ends if no path is left before the peer has reported.
    pub(super) fn take_farewell(&mut self, io: &mut impl Io, index: usize, event: ConnectionEvent) {
        let path = &mut self.paths[index];
        path.farewell = Some((event, path.is_usable()));
        self.lose(io, index, "its connection has ended");
        self.check_farewell(io);
    }

    fn check_farewell(&mut self, io: &mut impl Io) {
        if (!self.paths.iter().any(Path::is_usable) || Guard::OneCloseIsNoDisconnect.is_off())
            && let Some((event, _)) = self.paths.iter_mut().find_map(|path| path.farewell.take())
        {
            self.end(io, event, Cause::Event);
        }
    }

    pub(super) fn take_report(&mut self, io: &mut impl Io, index: usize, report: Report) {
        let path = &mut self.paths[index];
        path.peer_report.get_or_insert(report);
        if let Some((_, was_usable)) = path.farewell.take() {
            if was_usable {
                self.slots[usize::from(path.id.slot)].note_failover("its connection has ended");
            }
            self.count_paths(io);
        }
        self.lose(io, index, "the peer has lost it");
    }

    /// A device that dies during a fence never flushes its markers.
    pub(super) fn expire_fences(&mut self, io: &mut impl Io) {
        for index in 0..self.paths.len() {
            let path = &mut self.paths[index];
            if matches!(path.state, PathState::Fencing { .. })
                && io.now() - path.born > self.config.reconnect_timeout
                && Guard::FencesExpire.is_on()
            {
                path.state = PathState::Fenced { report: None };
                self.check_unfenced(io, index);
            }
        }
    }

    /// Without its markers, a path may have filled receives whose completions are lost.
    fn check_unfenced(&mut self, io: &mut impl Io, index: usize) {
        let path = &self.paths[index];
        if matches!(path.state, PathState::Fenced { .. })
            && path.holds_receives
            && Guard::UnfencedLeadBreaks.is_on()
        {
            self.fail_oldest(io, Status::Transport, Cause::DeviceFailed);
        }
    }

    pub(super) fn finish_marker(&mut self, index: usize) {
        let path = &mut self.paths[index];
        path.state = match path.state {
            PathState::Fencing { markers: 1 } => PathState::Fenced { report: None },
            PathState::Fencing { markers } => PathState::Fencing { markers: markers - 1 },
            state => state,
        };
        path.is_drained = matches!(path.state, PathState::Fenced { .. });
        // Every piece that had not succeeded would have been flushed before the markers.
        if path.is_drained && !path.has_failed_piece {
            let count = path.pieces.len().saturating_sub(path.lacks_placement_read.into());
            self.retire(index, count);
        }
    }

    /// Takes fenced paths through reporting and resolving, and drops those that are done with.
    pub(super) fn bury_paths(&mut self, io: &mut impl Io) {
        for index in (0..self.paths.len()).rev() {
            let PathState::Fenced { report } = self.paths[index].state else { continue };
            let is_superseded = self.is_superseded(self.paths[index].id);
            let path = &mut self.paths[index];
            // The connector may have used a path whose announcement has yet to arrive.
            let may_be_used = path.is_announced
                || (self.role == Role::Acceptor && Guard::UnannouncedPathIsReported.is_on());
            let is_finished = match (path.data.filter(|_| may_be_used), report) {
                (None, _) => true,
                (Some(lane), None) => {
                    // The PSN of a device that has died also counts writes that it never placed.
                    let position = io
                        .report(lane)
                        .filter(|_| path.is_drained || Guard::NoPsnWithoutDrain.is_off());
                    let own = Report { position, receives: path.receives_filled };
                    let report = Some(self.channel.send(Message::Lost(path.id, own)));
                    path.state = PathState::Fenced { report };
                    false
                }
                // Only now will the peer not take the lane's closing for a disconnect.
                (Some(_), Some(report)) => {
                    let is_settled =
                        path.peer_report.is_some() || (is_superseded && !path.is_announced);
                    (self.channel.is_acknowledged(report) || Guard::CloseAwaitsReports.is_off())
                        && is_settled
                }
            };
            if let Some(report) = path.peer_report.filter(|_| !path.pieces.is_empty()) {
                self.resolve(io, index, report);
                self.schedule(io);
                self.complete_ops(io);
            }
            if is_finished && self.phase != Phase::Ending {
                self.paths.remove(index).data.into_iter().for_each(|lane| io.close(lane));
            }
        }
    }

    fn resolve(&mut self, io: &mut impl Io, index: usize, report: Report) {
        let Some(progress) = progress(io, &self.paths[index], report) else {
            return self.fail_oldest(io, Status::Transport, Cause::InDoubt);
        };
        let path = &mut self.paths[index];
        let slot = usize::from(path.id.slot);
        path.bytes_outstanding = 0;
        // Its own failure goes unseen if a flushed receive has had the path fenced first.
        let suspect = path
            .pieces
            .get(progress.whole)
            .filter(|_| progress.bytes == 0)
            .and_then(|piece| piece.op);
        for (position, piece) in std::mem::take(&mut path.pieces).into_iter().enumerate() {
            let Some(op) =
                piece.op.and_then(|number| self.ops.get_mut((number - self.first_op) as usize))
            else {
                continue;
            };
            op.pieces -= 1;
            let has_run = position < progress.whole;
            let landed = match piece.operation {
                _ if piece.part == Part::Flush => continue,
                Operation::FetchAdd(_) | Operation::CompareSwap { .. }
                    if has_run && Guard::LostAtomicBreaks.is_on() =>
                {
                    op.failure = Some(Status::Transport);
                    return self.end(io, ConnectionEvent::Broken, Cause::AtomicAnswerLost);
                }
                // Its data may not have come back.
                Operation::Read if Guard::ReadIsReplayed.is_on() => 0,
                // Only its placement read proves a chunk, and repeating one does no harm. A peer
                // of release 0.2.0 reports a PSN even for a device that has died.
                _ if piece.part == Part::Chunk && Guard::ChunkIsReplayed.is_on() => 0,
                _ if has_run => continue,
                Operation::Write if position == progress.whole => progress.bytes,
                _ => 0,
            };
            let rest =
                piece.range.start.saturating_add(landed).min(piece.range.end)..piece.range.end;
            self.slots[slot].traffic.replayed_bytes += rest.len() as u64;
            op.redo(piece.part, rest);
        }
        if Guard::ReplayStartsAtOldest.is_on() {
            self.cursor = 0;
        }
        if let Some(number) = suspect {
            self.blame(io, (number - self.first_op) as usize, Status::Transport);
        }
    }

    /// Has the connector choose a lead if there is none, and moves the receives to the lead.
    pub(super) fn settle_lead(&mut self, io: &mut impl Io) {
        // Until the old holder is fenced, it may still fill a receive.
        let may_fill = |path: &Path| match path.state {
            PathState::Live => true,
            PathState::Fencing { .. } => Guard::ReceivesAwaitDrain.is_on(),
            PathState::Fenced { .. } => false,
        };
        if self.paths.iter().any(|path| path.holds_receives && may_fill(path)) {
            return;
        }
        if self.lead.is_none() && matches!(self.role, Role::Connector(_)) {
            // The acceptor must have heard of the old lead's loss before it hears of the new.
            self.bury_paths(io);
            let best =
                self.paths.iter().filter(|path| path.is_whole()).min_by_key(|path| path.id.slot);
            self.lead = best.map(|path| Lead { path: path.id, is_agreed: false });
        }
        let Some(index) = self.lead.and_then(|lead| self.path_named(lead.path)) else { return };
        let path = &mut self.paths[index];
        if path.state != PathState::Live {
            return;
        }
        path.holds_receives = true;
        self.channel.send(if self.role == Role::Acceptor {
            Message::LeadReady(path.id)
        } else {
            Message::Lead(path.id)
        });
        if !self.receives.iter().all(|(_, segments)| path.post_receive(io, segments)) {
            self.lose(io, index, "a receive was refused");
        }
    }
}

/// How far the path's pieces got. `None` if it cannot be known, for this never guesses.
fn progress(io: &impl Io, path: &Path, report: Report) -> Option<Progress> {
    let receives = report.receives.wrapping_sub(path.peer_receives_filled) as usize;
    let fillers = || path.pieces.iter().enumerate().filter(|(_, piece)| piece.fills_a_receive());
    if let Some(position) = report.position {
        let describe = |piece: &Piece| (piece.operation, piece.range.len() as u32);
        let progress = io.resolve(
            path.data?,
            position,
            &path.pieces.iter().map(describe).collect::<Vec<_>>(),
        )?;
        let agrees = fillers().filter(|(index, _)| *index < progress.whole).count() == receives;
        return agrees.then_some(progress);
    }
    // All up to the last message that arrived has run, and nothing from the next one on.
    let whole = match receives.checked_sub(1) {
        Some(last) => fillers().nth(last)?.0 + 1,
        None => 0,
    };
    let mut doubtful = path.pieces.range(whole..).take_while(|piece| !piece.fills_a_receive());
    let can_repeat = |piece: &Piece| match piece.operation {
        Operation::Write => piece.part == Part::Chunk || piece.range.is_empty(),
        operation => operation == Operation::Read,
    };
    (doubtful.all(can_repeat) || Guard::DoubtBreaks.is_off())
        .then_some(Progress { whole, bytes: 0 })
}
