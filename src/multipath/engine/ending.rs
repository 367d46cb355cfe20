//! Ends a connection: tells the peer of a break, closes the QPs, and flushes the program's work.

use super::{Cause, Engine, Guard, Io, Phase, path::PathState, receives::Receive};
use crate::{
    multipath::wire::{BROKEN_REJECT, Features, Message},
    transport::{Completion, ConnectionEvent, Status},
};

impl Engine {
    pub(super) fn is_ending(&self) -> bool {
        matches!(self.phase, Phase::Breaking(_) | Phase::Ending)
    }

    /// The private data with which to reject a join.
    pub fn reason_to_reject(&self) -> &'static [u8] {
        if self.is_broken { &BROKEN_REJECT } else { &[] }
    }

    /// Ends a connection whose first path could not be made, on any rail.
    pub fn fail_connect(&mut self, io: &mut impl Io, event: ConnectionEvent) {
        self.end(io, event, Cause::Event);
    }

    /// Stops the connection and reports `event` to the program, unless it is already ending.
    pub(super) fn end(&mut self, io: &mut impl Io, event: ConnectionEvent, cause: Cause) {
        if self.is_ending() {
            return;
        }
        if let Some(warning) = cause.warning() {
            log::warn!("{warning}");
        }
        let can_tell =
            self.phase == Phase::Running && self.paths.iter().any(|path| path.has_control);
        self.cause = Some(cause);
        // A peer that resets the last path may have done so only because that path has timed out.
        self.is_broken =
            cause.is_news_to_peer() || (cause == Cause::Event && event == ConnectionEvent::Broken);
        #[cfg(test)]
        {
            self.could_tell_peer = can_tell;
        }
        let has_notices = self.peer_features.contains(Features::BREAK_NOTICE);
        if cause.is_news_to_peer() && can_tell && has_notices && Guard::BreakIsAnnounced.is_on() {
            self.phase = Phase::Breaking(io.now());
            self.adopt_direct();
            self.channel.send(Message::Broken);
        } else {
            self.stop(io);
            io.notify(event);
        }
    }

    /// Ends a connection whose break has been announced.
    pub(super) fn finish_break(&mut self, io: &mut impl Io) {
        if let Phase::Breaking(_) = self.phase {
            self.stop(io);
            io.notify(ConnectionEvent::Broken);
        }
    }

    /// Disconnects and quiesces every data QP. Once all are quiesced, `advance` completes or
    /// flushes the remaining work.
    pub fn stop(&mut self, io: &mut impl Io) {
        if std::mem::replace(&mut self.phase, Phase::Ending) == Phase::Ending {
            return;
        }
        self.adopt_direct();
        self.close_receive_cursor();
        self.close_prompts(io);
        // The data QPs are disconnected before the control QPs are closed, so that the peer sees a
        // disconnect and not a lost path.
        for qp_id in self.paths.iter().filter_map(|path| path.data) {
            io.disconnect(qp_id);
        }
        for path in &mut self.paths {
            path.quiesce(io);
        }
    }

    /// Once no QP can touch the program's buffers, completes the ops that are done and flushes all
    /// other work.
    pub(super) fn flush_when_quiesced(&mut self) {
        if self.paths.iter().any(|path| matches!(path.state, PathState::Quiescing { .. })) {
            return;
        }
        self.retire_reads_after_tails();
        self.complete_ops();
        let failed = |id, status| Completion { id, status, ..Completion::default() };
        for op in self.ops.drain(..) {
            self.completed.requests.push(failed(op.id, op.failure.unwrap_or(Status::Flushed)));
        }
        for Receive { id, .. } in self.receives.drain(..) {
            self.completed.receives.push(failed(id, Status::Flushed));
        }
    }
}
