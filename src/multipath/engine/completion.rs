//! Handles the completions of work requests on data QPs, and completes ops in the order of posting.

use super::{
    Cause, Engine, Guard, Io, Op, Role, Tag,
    op::Failures,
    path::{Part, PathState},
};
use crate::transport::{Arrival, Completion, ConnectionEvent, Status, Traffic};

/// An op whose work requests have failed more often than this, and for longer than
/// `reconnect_timeout`, is itself taken to be at fault and is not replayed again.
const MAX_REPLAYS: usize = 3;

impl Engine {
    /// Handles the completion of work request `number` on `paths[index]`. A QP completes in order,
    /// so all earlier work requests on it have succeeded.
    pub(super) fn finish_wrs(
        &mut self,
        io: &mut impl Io,
        index: usize,
        number: u32,
        status: Status,
    ) {
        let path = &self.paths[index];
        let before = (number.wrapping_sub(path.wrs_retired) & Tag::NUMBER_MASK) as usize;
        if status != Status::Success {
            self.adopt_direct();
        }
        let path = &mut self.paths[index];
        path.is_out_of_retries |= status == Status::Transport;
        if path.has_failed_wr || before >= path.wrs.len() {
            return;
        }
        if status == Status::Success {
            self.measure(io, index, before + 1);
            return self.retire(index, before + 1);
        }
        path.has_failed_wr = Guard::FailureIsFinal.is_on();
        // A flush on a QP that this side is quiescing is expected, and counts against no op.
        let is_unexpected = status != Status::Flushed || path.state == PathState::Live;
        let op = path.wrs[before].op.map(|number| (number - self.first_op) as usize);
        // A write off the primary path is done only once its placement read has succeeded: a device
        // can acknowledge a write and die before placing it. If the primary path's device dies, the
        // peer breaks the connection, so there the ACK is enough.
        let is_unplaced = before > 0
            && path.wrs[before].part == Part::PlacementRead
            && op.is_some_and(|op| !self.ops[op].is_on_primary)
            && Guard::UnplacedWriteStays.is_on();
        self.retire(index, before - usize::from(is_unplaced));
        // These statuses blame the path and not the op. Soft-RoCE reports a local QP operation
        // error when a packet has no route.
        let is_path_error =
            matches!(status, Status::Flushed | Status::Transport | Status::LocalOperation);
        match op {
            _ if !is_unexpected => {}
            // On a plain connection a flush comes from a disconnect, whose event will follow, or
            // from a wrong lkey, which `count_retry` detects.
            Some(op) if status == Status::Flushed && self.role == Role::Plain => {
                return self.count_retry(io, op, status);
            }
            Some(op) if is_path_error && self.role != Role::Plain => {
                self.count_retry(io, op, status)
            }
            Some(op) => {
                self.ops[op].failure = Some(status);
                self.end(io, ConnectionEvent::Broken, Cause::WorkFailed);
            }
            None => {}
        }
        self.lose_path(io, index, "a work request failed");
    }

    /// Handles the completion of the oldest receive, on `paths[index]`.
    pub(super) fn finish_receive(
        &mut self,
        io: &mut impl Io,
        index: usize,
        completion: &Completion,
    ) {
        self.close_receive_cursor();
        // A message that was cut short is replayed, and takes another receive of the SRQ.
        if completion.status == Status::Flushed
            && self.config.shares_receives
            && Guard::CutReceiveIsReturned.is_on()
            && (self.is_ending() || !self.is_multipath() || !io.return_receive(completion.id))
        {
            self.completed.receives.push(*completion);
        }
        match completion.status {
            // A connection event will follow and explain the flush; see `FLUSH_EXPLANATION_WAIT`.
            Status::Flushed if self.role == Role::Plain => {
                self.stuck_since.get_or_insert(io.now());
            }
            Status::Flushed => self.lose_path(io, index, "a receive was flushed"),
            status => {
                let arrival = match completion.arrival {
                    // A send with invalidate travels as a send with immediate data. The DAT layer
                    // invalidates the RMR.
                    Arrival::SendImmediate if self.is_multipath() => Arrival::SendInvalidate,
                    arrival => arrival,
                };
                self.note_receives_filled(index, 1, completion.length.into());
                self.completed.receives.push(Completion { arrival, ..*completion });
                if status != Status::Success {
                    self.end(io, ConnectionEvent::Broken, Cause::WorkFailed);
                }
            }
        }
    }

    /// Forgets the oldest `count` receives, which `paths[index]` has filled with `bytes`.
    pub(super) fn note_receives_filled(&mut self, index: usize, count: u32, bytes: u64) {
        self.receives.drain(..self.receives.len().min(count as usize));
        self.direct.first_receive = self.direct.first_receive.wrapping_add(count);
        let path = &mut self.paths[index];
        path.receives_filled = path.receives_filled.wrapping_add(count);
        let traffic =
            Traffic { operations_in: count.into(), bytes_in: bytes, ..Traffic::default() };
        self.count_traffic(index, traffic);
    }

    pub(super) fn count_traffic(&mut self, index: usize, traffic: Traffic) {
        if let Some(pair) = self.rail_pairs.get_mut(usize::from(self.paths[index].id.rail_pair)) {
            pair.traffic = pair.traffic + traffic;
        }
    }

    /// Counts a failure of one of an op's work requests. Breaks the connection if a replay cannot
    /// help: the op keeps failing, or has a segment that no LMR allows.
    pub(super) fn count_retry(&mut self, io: &mut impl Io, index: usize, status: Status) {
        let op = &mut self.ops[index];
        let failures = op.failures.get_or_insert(Failures { count: 0, since: io.now() });
        failures.count += 1;
        let is_hopeless = failures.count > MAX_REPLAYS
            && io.now() - failures.since > self.config.reconnect_timeout;
        // Soft-RoCE reports a wrong lkey or local range as a flush, so check the segments here.
        op.is_denied = !op.is_registered(io);
        let status = if op.is_denied { Status::LocalProtection } else { status };
        // Earlier ops may have been lost with the same path, and are replayed first.
        let is_first = self.ops.range(..index).all(Op::is_done) || Guard::DeniedInTurn.is_off();
        if is_hopeless || (self.ops[index].is_denied && is_first) {
            let op = &mut self.ops[index];
            op.failure = Some(status);
            let cause = if op.is_denied { Cause::WorkFailed } else { Cause::NoOtherPath };
            self.end(io, ConnectionEvent::Broken, cause);
        }
    }

    /// Removes the oldest `count` work requests of `paths[index]`, which have succeeded.
    pub(super) fn retire(&mut self, index: usize, count: usize) {
        let path = &mut self.paths[index];
        path.wrs_retired = path.wrs_retired.wrapping_add(count as u32);
        for wr in path.wrs.drain(..count) {
            path.bytes_outstanding -= wr.range.len() as u64;
            path.peer_receives_filled =
                path.peer_receives_filled.wrapping_add(wr.fills_a_receive().into());
            if let Some(op) =
                wr.op.and_then(|number| self.ops.get_mut((number - self.first_op) as usize))
            {
                op.wrs -= 1;
                op.failures = None;
            }
        }
    }

    /// As the connection ends, lets writes succeed whose tails were acknowledged on the primary
    /// path.
    ///
    /// A peer may disconnect as soon as it sees a tail, before it has answered the placement read.
    /// That read serves only later chunks, and on a plain connection the ACK would be enough.
    pub(super) fn retire_reads_after_tails(&mut self) {
        for index in 0..self.paths.len() {
            let oldest = self.paths[index].wrs.front().filter(|wr| wr.part == Part::PlacementRead);
            let owner = oldest.and_then(|wr| wr.op);
            let owner = owner.and_then(|number| self.ops.get((number - self.first_op) as usize));
            if owner.is_some_and(|op| op.is_on_primary) && Guard::AcknowledgedTailSucceeds.is_on() {
                self.retire(index, 1);
            }
        }
    }

    /// Removes finished ops from the front of the queue, and gives the program a completion for
    /// each that is signalled.
    pub(super) fn complete_ops(&mut self) {
        while let Some(op) = self.ops.front().filter(|op| op.is_done()) {
            if op.is_signalled() {
                self.completed.requests.push(Completion { id: op.id, ..Completion::default() });
            }
            if op.is_striped {
                let number = self.first_op;
                let operation = op.operation;
                let target = op.target();
                if let Some(region) = self.peer_region(0) {
                    region.note_success(number, operation, target);
                }
            }
            self.ops.pop_front();
            self.first_op += 1;
            self.cursor = self.cursor.saturating_sub(1);
        }
    }

    /// Fails an op that no path can carry, once those before it have ended.
    pub(super) fn fail_in_turn(&mut self, io: &mut impl Io, index: usize, status: Status) {
        if self.ops.range(..index).all(Op::is_done) || Guard::FailsInTurn.is_off() {
            self.fail_oldest(io, status, Cause::WorkFailed);
        } else if let Some(primary) = self.primary_index().filter(|&primary| {
            self.paths[primary].has_unplaced_writes && self.paths[primary].is_fully_up()
        }) {
            // The earlier ops may be unsignalled. The completion of a barrier retires them.
            self.post_placement_read(io, primary, None);
        }
    }

    /// Breaks the connection. The oldest unfinished op gets `status`, and the others are flushed.
    pub(super) fn fail_oldest(&mut self, io: &mut impl Io, status: Status, cause: Cause) {
        self.adopt_direct();
        if let Some(op) = self.ops.iter_mut().find(|op| !op.is_done()) {
            op.failure.get_or_insert(status);
        }
        self.end(io, ConnectionEvent::Broken, cause);
    }
}
