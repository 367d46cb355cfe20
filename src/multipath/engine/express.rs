//! The fast path for small unstriped ops with one SGE, while the primary path is on rail 0 of both
//! sides and nothing fails.
//!
//! Such an op is posted as it is, and kept as a short record in place of an `Op` and a
//! `WorkRequest`. The records are newer than all of `Engine::ops`. Code that touches ops or work
//! requests first calls `leave_express`, which converts the records.

use super::{
    Engine, Guard, Io, Op, Phase, QpId, Tag,
    op::Inline,
    path::{MIN_CHUNK, Part, WorkRequest},
    schedule::is_signalled_anyway,
};
use crate::transport::{Completion, MIN_INLINE, Operation, Remote, Request, Sge, Status};
use std::{collections::VecDeque, time::Duration};

/// Bounds their memory, and their bytes on the way.
const MOST_RECORDS: usize = 1024;

#[derive(Clone, Copy)]
struct Record {
    id: u64,
    operation: Operation,
    segment: Sge,
    remote: Remote,
    signalled: bool,
    fenced: bool,
    solicited: bool,
    has_payload: bool,
}

#[derive(Default)]
pub struct Express {
    /// The lead's index and data lane, while the next op may go this way.
    way: Option<(usize, QpId)>,
    /// Those of the records' path, and the number of the first record's piece.
    qp_id: QpId,
    first_wr: u32,
    records: VecDeque<Record>,
    /// How many the lead can take.
    room: usize,
    /// Indexed by the number of the piece, and a power of two long.
    payloads: Vec<[u8; MIN_INLINE as usize]>,
}

impl Express {
    fn payload(&mut self, wr: u32) -> &mut [u8; MIN_INLINE as usize] {
        let index = wr as usize & (self.payloads.len() - 1);
        &mut self.payloads[index]
    }
}

impl Engine {
    pub(super) fn find_express_way(&mut self) {
        let is_clear = self.phase == Phase::Running
            && (self.cursor == self.ops.len() || Guard::ExpressKeepsTurn.is_off())
            && (!self.rmrs.peer_has_any() || Guard::ExpressAvoidsRmrs.is_off());
        let is_ia_rail =
            |&primary: &usize| (self.paths[primary].rail, self.paths[primary].peer_rail) == (0, 0);
        let primary = self.open_primary().filter(|_| is_clear).filter(is_ia_rail);
        self.express.way = primary.and_then(|primary| Some((primary, self.paths[primary].data?)));
        if let Some((primary, qp_id)) = self.express.way {
            let (express, path, depth) =
                (&mut self.express, &self.paths[primary], self.config.request_depth as usize);
            (express.qp_id, express.first_wr) = (qp_id, path.next_wr());
            express.room = depth.min(MOST_RECORDS).saturating_sub(path.wrs.len());
            express
                .payloads
                .resize(depth.min(MOST_RECORDS).next_power_of_two(), [0; MIN_INLINE as usize]);
        }
    }

    /// If this returns false, nothing has happened. `load` copies a payload that is to be kept.
    #[inline]
    pub fn post_express(
        &mut self,
        io: &mut impl Io,
        request: &Request<'_>,
        load: impl FnOnce(&mut [u8]) -> bool,
        is_inline: bool,
    ) -> bool {
        let Request { id, operation, length, remote, signalled, fenced, solicited, .. } = *request;
        let (Some((primary, qp_id)), &[segment], ..MIN_CHUNK) =
            (self.express.way, request.segments, length)
        else {
            return false;
        };
        let express = &mut self.express;
        if express.records.len() >= express.room
            || matches!(operation, Operation::SendInvalidate(_))
            || (is_inline && length > MIN_INLINE)
        {
            return false;
        }
        let wr = express.first_wr.wrapping_add(express.records.len() as u32);
        let has_payload = is_inline && load(&mut express.payload(wr)[..length as usize]);
        let is_seen = signalled || is_signalled_anyway(length, wr);
        let posted = Request { id: Tag::WorkRequest(wr).id(qp_id), signalled: is_seen, ..*request };
        let payload = has_payload.then(|| &express.payload(wr)[..length as usize]);
        if !io.post(qp_id, &posted, payload) {
            return false;
        }
        express.records.push_back(Record {
            id,
            operation,
            segment,
            remote,
            signalled,
            fenced,
            solicited,
            has_payload,
        });
        self.paths[primary].has_unplaced_writes = true;
        if let Some(pair) = self.rail_pairs.first_mut() {
            pair.traffic.count(operation, length);
        }
        true
    }

    /// If this returns false, nothing has happened. If true, `advance` has nothing to do.
    #[inline]
    pub fn complete_express(&mut self, io: &mut impl Io, completion: &Completion) -> bool {
        let (Some((primary, qp_id)), Status::Success) = (self.express.way, completion.status)
        else {
            return false;
        };
        if completion.id == Tag::Receive.id(qp_id) {
            self.finish_receive(io, primary, completion);
            return true;
        }
        let (express, path) = (&mut self.express, &mut self.paths[primary]);
        let (from, Tag::WorkRequest(number)) = Tag::of(completion.id) else { return false };
        let before = number.wrapping_sub(express.first_wr) & Tag::NUMBER_MASK;
        let has_earlier = !self.ops.is_empty() || !path.wrs.is_empty();
        if from != qp_id
            || before as usize >= express.records.len()
            || (has_earlier && Guard::ExpressCompletesInTurn.is_on())
        {
            return false;
        }
        express.first_wr = express.first_wr.wrapping_add(before + 1);
        path.wrs_retired = express.first_wr;
        for _ in 0..=before {
            let Some(record) = express.records.pop_front() else { break };
            path.peer_receives_filled =
                path.peer_receives_filled.wrapping_add(record.operation.fills_a_receive().into());
            if record.signalled {
                io.complete_request(record.id, Status::Success);
            }
        }
        true
    }

    pub(super) fn leave_express(&mut self) {
        self.express.way = None;
        let Some(primary) = self.path_with_qp(self.express.qp_id) else { return };
        while let Some(record) = self.express.records.pop_front() {
            let Record {
                id,
                operation,
                segment,
                remote,
                signalled,
                fenced,
                solicited,
                has_payload,
            } = record;
            let (length, path) = (segment.length(), &mut self.paths[primary]);
            let mut op = Op::new(&Request {
                id,
                operation,
                segments: &[segment],
                length,
                remote,
                signalled,
                fenced,
                solicited,
            });
            let payload = (has_payload && Guard::ExpressPayload.is_on())
                .then(|| &self.express.payload(path.next_wr())[..length as usize]);
            op.inline = payload.map(Inline::from_slice);
            (op.rest, op.is_on_primary, op.wrs) = (None, true, 1);
            let number = Some(self.first_op + self.ops.len() as u64);
            path.add_wr(WorkRequest {
                op: number,
                part: Part::Ordered,
                operation,
                range: 0..length,
                posted: Duration::ZERO,
            });
            self.ops.push_back(op);
            self.cursor += 1;
        }
    }
}
