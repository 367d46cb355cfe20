//! The common case: small ops of one segment that go onto the home rails as they are, and succeed.
//!
//! They are kept in short records, which follow all of `ops`. Whatever else is about to touch ops
//! or pieces first turns the records into those, with `leave_express`.

use super::{
    Engine, Guard, Io, Lane, Op, Phase, Tag,
    op::Inline,
    path::{MIN_CHUNK, Part, Piece},
    schedule::is_signalled_anyway,
};
use crate::transport::{Completion, MIN_INLINE, Operation, Remote, Request, Segment, Status};
use std::{collections::VecDeque, time::Duration};

/// Bounds their memory, and their bytes on the way.
const MOST_RECORDS: usize = 1024;

#[derive(Clone, Copy)]
struct Record {
    id: u64,
    operation: Operation,
    segment: Segment,
    remote: Remote,
    signalled: bool,
    fenced: bool,
    solicited: bool,
    has_payload: bool,
}

#[derive(Default)]
pub struct Express {
    /// The lead's index and data lane, while the next op may go this way.
    way: Option<(usize, Lane)>,
    /// Those of the records' path, and the number of the first record's piece.
    lane: Lane,
    first_piece: u32,
    records: VecDeque<Record>,
    /// How many the lead can take.
    room: usize,
    /// Indexed by the number of the piece, and a power of two long.
    payloads: Vec<[u8; MIN_INLINE as usize]>,
}

impl Express {
    fn payload(&mut self, piece: u32) -> &mut [u8; MIN_INLINE as usize] {
        let index = piece as usize & (self.payloads.len() - 1);
        &mut self.payloads[index]
    }
}

impl Engine {
    pub(super) fn find_express_way(&mut self) {
        let is_clear = self.phase == Phase::Running
            && (self.cursor == self.ops.len() || Guard::ExpressKeepsTurn.is_off())
            && (!self.windows.peer_has_any() || Guard::ExpressAvoidsRmrs.is_off());
        let is_home = |&lead: &usize| (self.paths[lead].rail, self.paths[lead].peer_rail) == (0, 0);
        let lead = self.open_lead().filter(|_| is_clear).filter(is_home);
        self.express.way = lead.and_then(|lead| Some((lead, self.paths[lead].data?)));
        if let Some((lead, lane)) = self.express.way {
            let (express, path, depth) =
                (&mut self.express, &self.paths[lead], self.config.request_depth as usize);
            (express.lane, express.first_piece) = (lane, path.next_piece());
            express.room = depth.min(MOST_RECORDS).saturating_sub(path.pieces.len());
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
        let (Some((lead, lane)), &[segment], ..MIN_CHUNK) =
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
        let piece = express.first_piece.wrapping_add(express.records.len() as u32);
        let has_payload = is_inline && load(&mut express.payload(piece)[..length as usize]);
        let is_seen = signalled || is_signalled_anyway(length, piece);
        let posted = Request { id: Tag::Piece(piece).id(lane), signalled: is_seen, ..*request };
        let payload = has_payload.then(|| &express.payload(piece)[..length as usize]);
        if !io.post(lane, &posted, payload) {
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
        self.paths[lead].is_dirty = true;
        if let Some(slot) = self.slots.first_mut() {
            slot.traffic.count(operation, length);
        }
        true
    }

    /// If this returns false, nothing has happened. If true, `advance` has nothing to do.
    #[inline]
    pub fn complete_express(&mut self, io: &mut impl Io, completion: &Completion) -> bool {
        let (Some((lead, lane)), Status::Success) = (self.express.way, completion.status) else {
            return false;
        };
        if completion.id == Tag::Receive.id(lane) {
            self.finish_receive(io, lead, completion);
            return true;
        }
        let (express, path) = (&mut self.express, &mut self.paths[lead]);
        let (from, Tag::Piece(number)) = Tag::of(completion.id) else { return false };
        let before = number.wrapping_sub(express.first_piece) & Tag::NUMBER_MASK;
        let has_earlier = !self.ops.is_empty() || !path.pieces.is_empty();
        if from != lane
            || before as usize >= express.records.len()
            || (has_earlier && Guard::ExpressCompletesInTurn.is_on())
        {
            return false;
        }
        express.first_piece = express.first_piece.wrapping_add(before + 1);
        path.pieces_retired = express.first_piece;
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
        let Some(lead) = self.path_with(self.express.lane) else { return };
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
            let (length, path) = (segment.length(), &mut self.paths[lead]);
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
                .then(|| &self.express.payload(path.next_piece())[..length as usize]);
            op.inline = payload.map(Inline::from_slice);
            (op.rest, op.is_on_lead, op.pieces) = (None, true, 1);
            let number = Some(self.first_op + self.ops.len() as u64);
            path.add_piece(Piece {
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
