//! Direct requests: those that go from the EP's work queue straight to the primary QP, and whose
//! completions the EVD turns into events without the engine.
//!
//! The engine keeps only what a replay would need, in a record at the request's sequence number.
//! The records are newer than all of `Engine::ops`. Code that touches ops or work requests first
//! calls `adopt_direct`, which closes the `Cursor` and turns the outstanding records into ops.
//! Receives are always posted directly, and have a cursor of their own.

use super::{
    Engine, Guard, Io, Op, Phase, QpId, Tag,
    op::Inline,
    path::{MIN_CHUNK, Part, PathState, WorkRequest},
};
use crate::{
    multipath::key_cache::KeyCache,
    queue::{Cursor, Direction, PerQueue},
    transport::{Completion, MIN_INLINE, Operation, Remote, Request, SendFlags, Sge, Traffic},
};
use std::{mem, sync::Arc, time::Duration};

/// Bounds the records' memory, and their requests' bytes on the way.
const MAX_RECORDS: usize = 4096;
const MAX_SEGMENTS: usize = 4;

/// What a replay needs of a direct request.
#[derive(Clone, Copy)]
struct Record {
    id: u64,
    operation: Operation,
    remote: Remote,
    length: u32,
    flags: SendFlags,
    /// How many of `segments` are used. `None` if the request is inline, and is in `payload`.
    segment_count: Option<u8>,
    segments: [Sge; MAX_SEGMENTS],
    payload: [u8; MIN_INLINE as usize],
}

impl Default for Record {
    fn default() -> Self {
        Self {
            id: 0,
            operation: Operation::Send,
            remote: Remote::default(),
            length: 0,
            flags: SendFlags::empty(),
            segment_count: None,
            segments: Default::default(),
            payload: [0; MIN_INLINE as usize],
        }
    }
}

impl Record {
    fn to_op(self) -> Op {
        let Self { id, operation, remote, length, flags, .. } = self;
        let segments = &self.segments[..self.segment_count.unwrap_or(0).into()];
        let mut op = Op::new(&Request { id, operation, segments, length, remote, flags });
        if self.segment_count.is_none() && Guard::DirectPayload.is_on() {
            op.inline = Some(Inline::from_slice(&self.payload[..length as usize]));
        }
        op.rest = None;
        op.is_on_primary = true;
        op.wrs = 1;
        op
    }
}

#[derive(Default)]
pub struct Direct {
    cursors: PerQueue<Arc<Cursor>>,
    is_open: PerQueue<bool>,

    /// The QP that has taken the latest direct request, or will take the next.
    pub(super) qp_id: QpId,
    rail: u8,
    peer_rail: u8,
    /// How many records the QP has room for. It is 0 while requests must go through the engine.
    limit: u32,
    /// How many records may follow `first` before `make_room` is needed.
    room: u32,
    /// Indexed by sequence number, modulo their count, which is a power of two.
    records: Vec<Record>,
    /// The sequence number of the oldest record. The EVD may have claimed it since.
    first: u32,
    /// The sequence number of the next request.
    end: u32,
    /// The peer's rkeys on `peer_rail`, by those that the program knows.
    pub(super) rkeys: KeyCache,
    /// The SGEs of the request that is being posted, with their lkeys on `rail`.
    translated: [Sge; MAX_SEGMENTS],

    /// The requests that `account` has not yet added to their path's counters.
    traffic: Traffic,
    /// How many of the requests since the last `adopt_direct` fill a receive at the peer.
    messages: u32,
    /// The sequence number of `Engine::receives[0]`.
    pub(super) first_receive: u32,
    /// The `Cursor::bytes` of the receives at the last `account`.
    receive_bytes: u64,
}

impl Direct {
    pub fn new(cursors: PerQueue<Arc<Cursor>>) -> Self {
        Self { cursors, ..Self::default() }
    }

    fn record(&self, sequence: u32) -> &Record {
        &self.records[sequence as usize & (self.records.len() - 1)]
    }

    /// How many records there are, once those that the EVD has claimed are dropped.
    pub(super) fn outstanding(&mut self) -> u32 {
        if self.is_open.requests {
            self.first = self.cursors.requests.position();
        }
        self.end.wrapping_sub(self.first)
    }

    /// The bytes of the records up to the first that is signalled.
    pub(super) fn bytes_until_completion(&self) -> usize {
        let mut bytes = 0;
        for index in 0..self.end.wrapping_sub(self.first) {
            let record = self.record(self.first.wrapping_add(index));
            bytes += record.length as usize;
            if record.flags.contains(SendFlags::SIGNALLED) {
                break;
            }
        }
        bytes
    }

    /// Returns whether another record fits. The array is kept half empty, so this is seldom needed.
    #[cold]
    fn make_room(&mut self) -> bool {
        let outstanding = self.outstanding();
        if outstanding >= self.limit {
            return false;
        }
        let wanted = (2 * outstanding as usize).next_power_of_two().clamp(16, MAX_RECORDS);
        if wanted > self.records.len() {
            let mut records = vec![Record::default(); wanted];
            for sequence in (0..outstanding).map(|index| self.first.wrapping_add(index)) {
                records[sequence as usize & (wanted - 1)] = *self.record(sequence);
            }
            self.records = records;
        }
        self.room = self.limit.min(self.records.len() as u32);
        true
    }

    pub(super) fn release_memory(&mut self) {
        if self.outstanding() == 0 {
            self.records = Vec::new();
            self.room = 0;
        }
    }

    /// Notes that the request with this `wr_id` has become an op, and so has no record.
    pub(super) fn skip(&mut self, id: u64) {
        self.end = (id as u32).wrapping_add(1);
        self.first = self.end;
    }

    /// The sequence number of the next request.
    pub(super) fn end(&self) -> u32 {
        self.end
    }
}

impl Engine {
    /// Decides whether the next request may be direct, and whether the EVDs may retire work.
    pub(super) fn resume_direct(&mut self) {
        let is_clear = self.phase == Phase::Running
            && (self.cursor == self.ops.len() || Guard::DirectKeepsTurn.is_off())
            && (!self.rmrs.peer_has_any() || Guard::DirectAvoidsRmrs.is_off());
        let primary = self.open_primary().filter(|_| is_clear).map(|index| &self.paths[index]);
        // The first request after an idle time has to start the checks.
        let limit = primary
            .filter(|_| self.watch.is_working || !self.is_multipath())
            .map_or(0, |path| self.send_queue_room(path).min(MAX_RECORDS));
        let direct = &mut self.direct;
        if let Some(path) = primary
            && let Some(qp_id) = path.data
        {
            if mem::replace(&mut direct.qp_id, qp_id) != qp_id {
                direct.rkeys.clear();
            }
            direct.rail = path.rail;
            direct.peer_rail = path.peer_rail;
        }
        direct.limit = limit as u32;
        direct.room = limit.min(direct.records.len()) as u32;
        self.open_cursors();
    }

    /// Opens each cursor unless the engine has yet to complete earlier work, or the EVD to take it.
    pub(super) fn open_cursors(&mut self) {
        if self.is_ending() {
            return;
        }
        let is_taken =
            self.completed.map(|waiting| waiting.is_empty() || Guard::ClaimsFollowTaking.is_off());
        let takes_receives = self.receive_holder().is_some() && !self.withholds_receives;
        let direct = &mut self.direct;
        if !direct.is_open.requests
            && is_taken.requests
            && (self.ops.is_empty() || Guard::ClaimsFollowOps.is_off())
        {
            direct.is_open.requests = true;
            direct.cursors.requests.open(direct.first);
        }
        if !direct.is_open.receives && is_taken.receives && takes_receives {
            direct.is_open.receives = true;
            direct.cursors.receives.open(direct.first_receive);
        }
    }

    /// Posts `request` to the primary QP, if it can be direct. If this returns false, nothing has
    /// happened, and the caller must use `add_request`.
    #[inline(always)]
    pub fn post_direct(
        &mut self,
        io: &mut impl Io,
        request: &Request<'_>,
        is_inline: bool,
    ) -> bool {
        // Each call is compiled for its own constant.
        match is_inline {
            true => request.length <= MIN_INLINE && self.post_small(io, request, true),
            false => {
                request.length < MIN_CHUNK
                    && request.segments.len() <= MAX_SEGMENTS
                    && self.post_small(io, request, false)
            }
        }
    }

    #[inline(always)]
    fn post_small(&mut self, io: &mut impl Io, request: &Request<'_>, is_inline: bool) -> bool {
        let Request { id, operation, segments, length, remote, flags } = *request;
        let direct = &mut self.direct;
        let sequence = id as u32;
        if matches!(operation, Operation::SendInvalidate(_) | Operation::Bind(_))
            || (sequence.wrapping_sub(direct.first) >= direct.room && !direct.make_room())
        {
            return false;
        }
        let mut posted = *request;
        if direct.peer_rail != 0 && !operation.is_send() && length > 0 {
            let peer_rail = usize::from(direct.peer_rail);
            let look_up = || self.peer_keys.get(remote.key)?[peer_rail];
            match direct.rkeys.get_or_insert(remote.key, look_up) {
                Some(key) if !operation.is_atomic() || Guard::AtomicsOnRail0.is_off() => {
                    posted.remote.key = key
                }
                _ => return false,
            }
        }

        let index = sequence as usize & direct.records.len().wrapping_sub(1);
        let Some(record) = direct.records.get_mut(index) else { return false };
        record.id = id;
        record.operation = operation;
        record.remote = remote;
        record.length = length;
        record.flags = flags;
        let mut payload = None;
        if is_inline {
            record.segment_count = None;
            let bytes = &mut record.payload[..length as usize];
            if !io.load_inline(segments, bytes) {
                return false;
            }
            payload = Some(&*bytes);
        } else {
            record.segment_count = Some(segments.len() as u8);
            match segments {
                [only] => record.segments[0] = *only,
                _ => record.segments[..segments.len()].copy_from_slice(segments),
            }
            if direct.rail != 0 {
                for (translated, segment) in direct.translated.iter_mut().zip(segments) {
                    let Some(key) = io.local_key(segment.key(), direct.rail) else { return false };
                    *translated = segment.with_key(key);
                }
                posted.segments = &direct.translated[..segments.len()];
            }
        }
        if !io.post_direct(direct.qp_id, &posted, payload) {
            return false;
        }
        direct.end = sequence.wrapping_add(1);
        direct.messages = direct.messages.wrapping_add(operation.fills_a_receive().into());
        direct.traffic.count(operation, length);
        true
    }

    /// The QP to which `post_direct` posts.
    pub fn direct_qp(&self) -> QpId {
        self.direct.qp_id
    }

    /// Takes the completion of a direct request or a receive that the EVD has not claimed.
    pub fn handle_direct_completion(
        &mut self,
        io: &mut impl Io,
        qp_id: QpId,
        direction: Direction,
        completion: &Completion,
    ) {
        // Completions come from a quiesced QP only if it could not be drained. Its work requests
        // are settled by the peer's report instead.
        let is_current =
            |&index: &usize| !matches!(self.paths[index].state, PathState::Quiesced { .. });
        let Some(index) = self.path_with_qp(qp_id).filter(is_current) else {
            return self.handle_stray_completion(direction, completion);
        };
        if direction == Direction::Receives {
            return self.finish_receive(io, index, completion);
        }
        // Records behind this request stay as they are. Otherwise the cursor of a busy endpoint
        // would never open again.
        let sequence = completion.id as u32;
        let records = self.direct.outstanding();
        if sequence.wrapping_sub(self.direct.first) < records {
            self.adopt_direct();
        }
        let path = &self.paths[index];
        let oldest = self.ops.front().map_or(sequence, |op| op.id as u32);
        let op = Some(self.first_op + u64::from(sequence.wrapping_sub(oldest)));
        let position = path.wrs.iter().position(|wr| path.has_failed_wr || wr.op == op);
        let number = path.wrs_retired.wrapping_add(position.unwrap_or(path.wrs.len()) as u32);
        let id = Tag::WorkRequest(number).id(qp_id);
        self.handle_completion(io, &Completion { id, ..*completion });
    }

    /// Takes a completion of a QP that has been given up. Only a receive of an SRQ matters, since
    /// nothing else would ever end it.
    pub fn handle_stray_completion(&mut self, direction: Direction, completion: &Completion) {
        if direction == Direction::Receives && self.config.shares_receives {
            self.completed.receives.push(*completion);
        }
    }

    /// Adds the direct requests, and the receives that the EVD has claimed, to their path's
    /// counters, and forgets those receives.
    pub fn account(&mut self) {
        let traffic = mem::take(&mut self.direct.traffic);
        if traffic.operations_out + traffic.operations_in > 0
            && let Some(index) = self.path_with_qp(self.direct.qp_id)
        {
            self.paths[index].has_unplaced_writes |= Guard::BarrierIsPosted.is_on();
            self.count_traffic(index, traffic);
        }
        if self.direct.is_open.receives
            && let Some(index) = self.receive_holder()
        {
            let direct = &mut self.direct;
            let count = direct.cursors.receives.position().wrapping_sub(direct.first_receive);
            let bytes = direct.cursors.receives.bytes();
            let new_bytes = bytes.wrapping_sub(mem::replace(&mut direct.receive_bytes, bytes));
            self.note_receives_filled(index, count, new_bytes);
        }
    }

    /// Has every further completion of a receive come to the engine.
    pub(super) fn close_receive_cursor(&mut self) {
        if self.direct.is_open.receives {
            self.direct.cursors.receives.close();
            self.account();
            self.direct.is_open.receives = false;
        }
    }

    /// Stops direct requests until the next `advance`, and makes ops of the outstanding ones.
    pub(super) fn adopt_direct(&mut self) {
        self.account();
        let direct = &mut self.direct;
        direct.limit = 0;
        direct.room = 0;
        if direct.is_open.requests {
            direct.cursors.requests.close();
        }
        let outstanding = direct.outstanding();
        direct.is_open.requests = false;
        let first = mem::replace(&mut direct.first, direct.end);
        let mut claimed_messages = mem::take(&mut direct.messages);
        let Some(primary) = self.path_with_qp(self.direct.qp_id) else { return };
        let path = &mut self.paths[primary];
        debug_assert!(outstanding == 0 || path.state == PathState::Live);
        for index in 0..outstanding {
            let op = self.direct.record(first.wrapping_add(index)).to_op();
            claimed_messages = claimed_messages.wrapping_sub(op.operation.fills_a_receive().into());
            path.add_wr(WorkRequest {
                op: Some(self.first_op + self.ops.len() as u64),
                part: Part::Ordered,
                operation: op.operation,
                range: 0..op.length,
                posted: Duration::ZERO,
            });
            self.ops.push_back(op);
            self.cursor += 1;
        }
        path.peer_receives_filled = path.peer_receives_filled.wrapping_add(claimed_messages);
    }
}
