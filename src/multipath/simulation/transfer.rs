//! How a work request is carried out: its packets, their placement, and its acknowledgement.
//! Each is a step of its own, and a fault can come between any two.

use super::{
    checker::{Promise, TAIL_BYTES},
    fabric::Fabric,
    faults::RailState,
    memory::{self, Extents, Run},
    mutations::Defect,
    qp::{Content, Input, WorkRequest},
    scenario::PLAIN_RETRIES,
    workload::extents_of,
};
use crate::transport::{
    Arrival, Completion, ConnectionEvent, Operation, Status, sequence::PSN_MASK,
};
use std::{ops::Range, time::Duration};

/// The longest transfer that passes a rail with a small MTU.
const SMALL_BYTES: u32 = 1000;
/// After this time without an answer, a QP in software reports a stall.
const STALL_TIME: Duration = Duration::from_millis(600);

impl WorkRequest {
    fn remote_addresses(&self, part: Range<u32>) -> Range<u64> {
        self.remote.address + u64::from(part.start)..self.remote.address + u64::from(part.end)
    }
}

impl Fabric {
    /// Lets one QP take one step, or none.
    pub fn step(&mut self) {
        if let Some(&qp_id) = self.random.choice(&self.active) {
            self.step_qp(qp_id);
        }
    }

    pub fn step_qp(&mut self, qp_id: usize) {
        let qp = &self.qps[qp_id];
        if (qp.send_queue.is_empty() && qp.unplaced.is_empty())
            || self.random.u32(0..self.scenario.slowness[qp.rail]) > 0
        {
            return;
        }
        let has_work = !qp.send_queue.is_empty();
        let awaits_acknowledgement = qp.executed > 0;
        match self.random.u8(0..64) {
            0..2 if has_work => self.check_retries(qp_id),
            2..6 if !self.scenario.places_late => self.place(qp_id, 1),
            6..32 if awaits_acknowledgement && self.is_answered(qp_id) => self.acknowledge(qp_id),
            32.. if has_work && self.is_heard(qp_id) => self.transmit(qp_id),
            _ => {}
        }
    }

    /// Fails a QP whose retries have run out.
    fn check_retries(&mut self, qp_id: usize) {
        if self.is_answered(qp_id) {
            self.qps[qp_id].unanswered_since = None;
            return;
        }
        let qp = &mut self.qps[qp_id];
        let silence = self.now - *qp.unanswered_since.get_or_insert(self.now);
        if qp.is_control || !self.scenario.has_plain_retries || silence > PLAIN_RETRIES {
            // A QP whose peer has been quiesced had been given up already.
            self.history.has_failed_qp |= !qp.is_control && !self.qps[qp_id ^ 1].is_given_up;
            // Some drivers raise an error event too, before or after the completions.
            let queued = self.qps[qp_id].inputs.len();
            self.fail(qp_id, Status::Transport);
            let inputs = &mut self.qps[qp_id].inputs;
            let place = [None, Some(queued), Some(inputs.len())][qp_id % 3];
            if let Some(place) = place.filter(|_| !self.scenario.is_software) {
                inputs.insert(place, Input::Event(ConnectionEvent::QpError));
            }
        } else if self.scenario.is_software && silence > STALL_TIME {
            qp.inputs.push_back(Input::Event(ConnectionEvent::Stalled));
        }
    }

    fn is_heard(&mut self, qp_id: usize) -> bool {
        let qp = &self.qps[qp_id];
        let is_large = qp.send_queue.get(qp.executed).is_some_and(|work| work.length > SMALL_BYTES);
        if is_large && self.rail_state(qp.rail) == RailState::SmallMtu {
            return false;
        }
        let responder = &self.qps[qp_id ^ 1];
        responder.is_connected && !responder.is_in_error && self.passes(qp_id % 2, responder.rail)
    }

    fn is_answered(&mut self, qp_id: usize) -> bool {
        let rail = self.qps[qp_id].rail;
        self.is_heard(qp_id)
            && self.passes(1 - qp_id % 2, rail)
            && self.rail_state(rail) != RailState::LosesAcknowledgements
    }

    /// Makes up to `count` of the writes that a responder has accepted visible.
    pub fn place(&mut self, qp_id: usize, count: usize) {
        let unplaced = &mut self.qps[qp_id].unplaced;
        for placement in unplaced.drain(..count.min(unplaced.len())) {
            self.checkers[1 - qp_id % 2].place(placement);
        }
    }

    /// Has the responder take some packets of the next work request, or all.
    fn transmit(&mut self, qp_id: usize) {
        let qp = &self.qps[qp_id];
        let Some(work) = qp.send_queue.get(qp.executed) else { return };
        let is_fenced = work.fenced
            && qp.send_queue.range(..qp.executed).any(|earlier| earlier.operation.has_answer());
        let takes_receive = work.operation.fills_a_receive() && !qp.is_control;
        // The requester repeats a message for ever while it gets RNR NAKs.
        if is_fenced || (takes_receive && !self.find_receive(qp_id ^ 1)) {
            return;
        }
        let qp = &self.qps[qp_id];
        let work = &qp.send_queue[qp.executed];
        if !self.admits_segments(qp_id, work) {
            let is_flush = self.scenario.flushes_local_errors;
            // Errors are reported in order, like all completions.
            if qp.executed == 0 {
                self.history.has_failed_qp = true;
                self.fail(qp_id, if is_flush { Status::Flushed } else { Status::LocalProtection });
            }
            return;
        }
        if !self.admits_target(qp_id, work) {
            return self.deny(qp_id);
        }

        let mtu = self.scenario.mtu;
        let left = work.length.div_ceil(mtu).max(1) - qp.packets_sent;
        let is_whole = work.operation.has_answer() || self.random.bool();
        let packets = if is_whole { left } else { self.random.u32(1..=left) };
        let bytes = qp.packets_sent * mtu..work.length.min((qp.packets_sent + packets) * mtu);
        if work.operation.has_answer() {
            self.fetch_answer(qp_id, qp.executed);
        } else {
            self.accept_bytes(qp_id, bytes);
        }
        let responder = &mut self.qps[qp_id ^ 1];
        responder.expected_psn = (responder.expected_psn + packets) & PSN_MASK;
        self.qps[qp_id].packets_sent += packets;
        if packets == left {
            self.finish_at_responder(qp_id);
        }
    }

    /// Whether a responder has a receive. One on the SRQ's device takes it from there.
    fn find_receive(&mut self, qp_id: usize) -> bool {
        let qp = &mut self.qps[qp_id];
        if qp.receive_queue.is_empty() && (qp.rail == 0 || self.scenario.is_software) {
            qp.receive_queue.extend(self.sides[qp_id % 2].srq.pop_front());
        }
        !qp.receive_queue.is_empty()
    }

    fn admits_segments(&self, qp_id: usize, work: &WorkRequest) -> bool {
        let Content::SgeList(segments) = &work.content else { return true };
        let regions = &self.sides[qp_id % 2].regions;
        let is_written = work.operation.has_answer();
        segments.iter().filter(|segment| segment.length() > 0).all(|segment| {
            regions.admits(segment.key(), self.qps[qp_id].rail, segment.addresses(), is_written)
        })
    }

    fn admits_target(&self, qp_id: usize, work: &WorkRequest) -> bool {
        let addresses = work.remote_addresses(0..work.length);
        let is_written = work.operation != Operation::Read;
        let regions = &self.sides[1 - qp_id % 2].regions;
        work.operation.is_send()
            || matches!(work.content, Content::Nothing)
            || regions.admits(work.remote.key, self.qps[qp_id].rail, addresses, is_written)
    }

    /// The responder fails, and its NAK acknowledges all that came before.
    fn deny(&mut self, qp_id: usize) {
        if self.is_answered(qp_id) {
            while self.qps[qp_id].executed > 0 {
                self.acknowledge(qp_id);
            }
            self.fail(qp_id, Status::RemoteAccess);
        } else {
            self.history.has_lost_nak = true;
        }
        self.history.has_denied[1 - qp_id % 2] = true;
        self.history.has_failed_qp = true;
        self.fail(qp_id ^ 1, Status::Flushed);
        let event = match self.scenario.is_software {
            true => ConnectionEvent::QpFatal,
            false => ConnectionEvent::QpError,
        };
        self.qps[qp_id ^ 1].inputs.push_back(Input::Event(event));
    }

    /// A read or an atomic runs once all earlier writes of its QP have been placed.
    fn fetch_answer(&mut self, qp_id: usize, index: usize) {
        let qp = &self.qps[qp_id];
        let is_placement_read = matches!(qp.send_queue[index].content, Content::Nothing);
        if !is_placement_read || self.defect != Some(Defect::ReadPassesWrites) {
            self.place(qp_id ^ 1, usize::MAX);
        }
        let qp = &mut self.qps[qp_id];
        let work = &mut qp.send_queue[index];
        let checker = &mut self.checkers[qp_id % 2];
        if let Operation::FetchAdd(number) = work.operation {
            checker.run_atomic(number as usize, qp.rail == 0 || self.scenario.is_software);
        }
        if !is_placement_read {
            work.answer = checker.memory.load(&[work.remote_addresses(0..work.length)]);
        }
        if work.operation.is_atomic() && self.scenario.is_software {
            self.answers.push(work.answer.clone());
            self.qps[qp_id ^ 1].answers.push(self.answers.len() as u64 - 1);
        }
    }

    /// The requester's device reads its buffers now, and the responder's places them later.
    fn accept_bytes(&mut self, qp_id: usize, bytes: Range<u32>) {
        let qp = &self.qps[qp_id];
        let work = &qp.send_queue[qp.executed];
        let checker = &mut self.checkers[qp_id % 2];
        let payload: Vec<Run> = match &work.content {
            Content::SgeList(segments) => {
                let source = memory::slice(&extents_of(segments), bytes.clone());
                checker.check_access(&source);
                checker.memory.load(&source)
            }
            // An inline payload is shorter than any MTU.
            Content::Inline(payload) => payload.clone(),
            Content::Message(_) | Content::Nothing => return,
        };
        let target: Extents = if work.operation.is_send() {
            let buffer = &self.qps[qp_id ^ 1].receive_queue[0].segments;
            let regions = &self.sides[1 - qp_id % 2].regions;
            let rail = if self.scenario.has_srq[1 - qp_id % 2] { 0 } else { qp.rail };
            let is_admitted =
                buffer.iter().all(|it| regions.admits(it.key(), rail, it.addresses(), true));
            checker.require(is_admitted, Promise::Limits, || "a receive has a wrong lkey".into());
            memory::slice(&extents_of(buffer), bytes)
        } else {
            vec![work.remote_addresses(bytes)]
        };
        self.qps[qp_id ^ 1].unplaced.extend(memory::scatter(&payload, &target));
    }

    fn finish_at_responder(&mut self, qp_id: usize) {
        let qp = &mut self.qps[qp_id];
        let work = &qp.send_queue[qp.executed];
        qp.executed += 1;
        qp.packets_sent = 0;
        let (arrival, immediate) = match (&work.content, work.operation) {
            (&Content::Message(message), _) => {
                return self.qps[qp_id ^ 1].inputs.push_back(Input::Message(message));
            }
            (_, Operation::Send) => (Arrival::Send, 0),
            (_, Operation::SendImmediate(value)) => (Arrival::SendImmediate, value),
            (_, Operation::WriteImmediate(value)) => (Arrival::WriteImmediate, value),
            _ => return,
        };
        let length = work.length;
        self.place(qp_id ^ 1, usize::MAX);
        let responder = &mut self.qps[qp_id ^ 1];
        let id = responder.receive_queue.pop_front().unwrap().id;
        responder.push_completion(Completion {
            id,
            arrival,
            immediate,
            length,
            ..Completion::default()
        });
    }

    fn acknowledge(&mut self, qp_id: usize) {
        // A responder may fetch a read's data late, after later writes that were not fenced.
        if self.qps[qp_id].send_queue[0].operation == Operation::Read && self.random.u8(0..4) == 0 {
            self.fetch_answer(qp_id, 0);
        }
        let qp = &mut self.qps[qp_id];
        let work = qp.send_queue.pop_front().unwrap();
        qp.executed -= 1;
        qp.unanswered_since = None;
        qp.last_acknowledgement = self.now;
        if let Content::SgeList(segments) = &work.content
            && work.operation.has_answer()
        {
            let target = memory::slice(&extents_of(segments), 0..work.length);
            let checker = &mut self.checkers[qp_id % 2];
            checker.check_access(&target);
            checker.memory.fill(&target, &work.answer);
        }
        let is_tail = work.operation == Operation::Write && (1..=TAIL_BYTES).contains(&work.length);
        // A side that has lost a path, as it does when the peer closes one QP after another, may
        // post a tail on a QP before that is the primary path's.
        let is_undisturbed =
            self.history.first_fault.is_none() && !self.history.has_quiesced[qp_id % 2];
        if is_tail && qp.has_been_primary && is_undisturbed {
            self.checkers[qp_id % 2].acknowledge_tail(work.remote_addresses(0..work.length).end);
        }
        if work.signalled {
            qp.complete(work.id, Status::Success);
        }
    }
}
