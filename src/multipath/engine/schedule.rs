//! Turns ops into work requests and posts them, in an order that looks like that of a single QP.
//!
//! An unstriped op goes whole on the primary path. A striped op has a body, whose chunks go on
//! whichever path has room. A striped write also has a tail, which follows the body and every
//! earlier op. See "Data transfer" in `docs/protocol.md`.

use super::{
    EXTRA_REQUESTS, Engine, Guard, Io, Op, Phase, Role, Tag,
    path::{MIN_CHUNK, Part, Path, PathState, WorkRequest},
    peer_region::PeerRegion,
};
use crate::{
    memory::RailKeys,
    multipath::wire::Message,
    transport::{Operation, Remote, Request, SendFlags, SgeList, Status},
};
use std::ops::Range;

/// RDMA writes and reads of at least this length are striped.
const STRIPE_FROM: u32 = 2 * MIN_CHUNK;
/// Limits a QP's outstanding bytes, so that their packets stay well within the 24-bit PSN space and
/// a reported PSN is unambiguous.
const MAX_OUTSTANDING: u64 = 1 << 30;

/// Whether a path can carry an op.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fit {
    /// The path can, with this rkey.
    Yes(u32),
    /// The peer has been asked for the region's rkeys, and has yet to reply.
    Unknown,
    /// The path cannot. The op fails with this status if no other path can.
    No(Status),
}

/// The path that is to carry a work request, and the op's rkey on that path.
#[derive(Clone, Copy)]
struct Carrier {
    path: usize,
    key: u32,
}

/// A part of an op's body that is ready to be posted.
struct Chunk {
    carrier: Carrier,
    range: Range<u32>,
}

impl Engine {
    /// Posts as much of the waiting ops as ordering, the send queues and the congestion windows
    /// allow.
    pub(super) fn schedule(&mut self, io: &mut impl Io) {
        self.awaits_path = false;
        let mut index = self.cursor;
        while index < self.ops.len() && self.phase == Phase::Running {
            let op = &self.ops[index];
            if op.is_denied {
                return self.fail_in_turn(io, index, Status::LocalProtection);
            }
            if !op.is_posted() && !op.is_striped {
                self.post_or_stripe(io, index);
            }
            if !self.ops[index].is_posted() && self.ops[index].is_striped {
                self.post_stripes(io, index);
            }
            let op = &self.ops[index];
            if index == self.cursor && op.is_posted() && (op.wrs == 0 || op.is_on_primary) {
                self.cursor += 1;
            } else if !op.is_striped || !op.body.is_empty() {
                break;
            }
            index += 1;
        }
    }

    /// The index of the primary path, unless work on an earlier primary path still awaits the
    /// peer's report.
    pub(super) fn open_primary(&self) -> Option<usize> {
        let is_in_doubt = |path: &Path| {
            path.state != PathState::Live && path.holds_receives && !path.wrs.is_empty()
        };
        self.primary_index().filter(|_| {
            !self.paths.iter().any(is_in_doubt) || Guard::NewPrimaryAwaitsReport.is_off()
        })
    }

    /// How many more work requests the send queue can take, each with room left for a placement
    /// read and a drain WR.
    pub(super) fn send_queue_room(&self, path: &Path) -> usize {
        let depth = (self.config.request_depth + EXTRA_REQUESTS) as usize;
        match path.bytes_outstanding {
            MAX_OUTSTANDING.. => 0,
            _ if Guard::SendQueueRoom.is_off() => usize::MAX,
            _ => depth.saturating_sub(path.wrs.len() + 2),
        }
    }

    fn has_room(&self, path: &Path) -> bool {
        self.send_queue_room(path) > 0
    }

    /// Posts an op whole on the primary path, marks it as striped, or leaves it waiting.
    fn post_or_stripe(&mut self, io: &mut impl Io, index: usize) {
        let op = &self.ops[index];
        if op.awaited_message.is_some_and(|number| !self.channel.is_acknowledged(number)) {
            self.awaits_path |= !self.paths.iter().any(|path| path.has_control);
            return;
        }
        let is_large =
            op.length >= STRIPE_FROM && matches!(op.operation, Operation::Write | Operation::Read);
        let Some(primary) = self.open_primary() else { return };
        // A large op is striped even while only one path is up, so that a path that joins later
        // takes some of its chunks.
        if is_large
            && self.role != Role::Plain
            && self.rail_pairs.len().max(self.config.rails.len()) > 1
        {
            if self.paths[primary].is_fully_up() {
                return self.ops[index].stripe();
            } else if self.awaits_first_join {
                return;
            }
        }
        if index != self.cursor || !self.has_room(&self.paths[primary]) {
            return;
        }
        match self.fit(io, index, primary) {
            Fit::Yes(key) => self.post_rest(io, index, Carrier { path: primary, key }),
            Fit::Unknown => {}
            // The peer's receives are on the primary path, so no other path can carry this op.
            Fit::No(status) if self.ops[index].operation.fills_a_receive() => {
                self.fail_in_turn(io, index, status);
            }
            Fit::No(_) => self.ops[index].stripe(),
        }
    }

    /// Whether `paths[path]` can carry `ops[index]`, and with which rkey.
    fn fit(&mut self, io: &mut impl Io, index: usize, path: usize) -> Fit {
        let op = &self.ops[index];
        let path = &self.paths[path];
        if path.rail != 0 && !op.has_local_keys(io, path.rail) {
            return Fit::No(Status::LocalProtection);
        }
        if matches!(op.operation, Operation::SendInvalidate(_)) && self.is_multipath() {
            return Fit::No(Status::RemoteAccess);
        }
        let peer_rail = usize::from(path.peer_rail);
        let on_rail =
            |keys: &RailKeys| keys[peer_rail].map_or(Fit::No(Status::RemoteAccess), Fit::Yes);
        let rmr = self.rmrs.keys(op.remote.key, self.first_op + index as u64);
        if !op.has_remote() || (path.peer_rail == 0 && rmr.is_none()) {
            return Fit::Yes(op.remote.key);
        }
        // Devices are not atomic towards each other, so every atomic goes to the peer's rail 0.
        if op.operation.is_atomic() && path.peer_rail != 0 && Guard::AtomicsOnRail0.is_on() {
            return Fit::No(Status::Transport);
        }
        if let Some(keys) = rmr {
            return on_rail(keys);
        }
        self.keys_or_ask(index).map_or(Fit::Unknown, on_rail)
    }

    /// The rkeys of the region that an op names. Returns `None` until the peer has replied, and
    /// sends the query if that has not been done.
    fn keys_or_ask(&mut self, index: usize) -> Option<&RailKeys> {
        let key = self.ops[index].remote.key;
        let ops = self.first_op + index as u64..self.first_op + self.ops.len() as u64;
        self.peer_keys.get_or_ask(key, ops, || {
            self.channel.send(Message::RkeyQuery(key));
        })
    }

    /// Posts the chunks of a striped op for which there is room, and its tail once that is due.
    fn post_stripes(&mut self, io: &mut impl Io, index: usize) {
        if !self.is_clear_to_stripe(io, index) {
            return;
        }
        while let Some(range) = self.ops[index].body.last().cloned() {
            let Some(Chunk { carrier, range: chunk }) = self.next_chunk(io, index, &range) else {
                return;
            };
            if !self.post_wr(io, index, carrier, Part::Chunk, chunk.clone()) {
                return;
            }
            let body = &mut self.ops[index].body;
            body.pop();
            if chunk.end < range.end {
                body.push(chunk.end..range.end);
            }
            if self.ops[index].operation == Operation::Write {
                self.post_placement_read(io, carrier.path, Some(index));
            }
        }
        let is_body_placed = self.ops[index].wrs == 0 || Guard::TailFollowsBody.is_off();
        let is_next = index == self.cursor || Guard::TailFollowsEarlierOps.is_off();
        if self.ops[index].rest.is_some() && is_body_placed && is_next {
            let primary = self.open_primary();
            // On the primary path, the QP keeps the tail behind earlier ops. On any other path, the
            // tail has to wait until they are done.
            let is_first =
                self.ops.range(..index).all(Op::is_done) || Guard::OffPrimaryTailWaits.is_off();
            if let Some(carrier) = self.choose_path(io, index, primary)
                && (is_first || Some(carrier.path) == primary)
            {
                self.post_rest(io, index, carrier);
                self.ops[index].is_on_primary = Some(carrier.path) == primary;
                if self.ops[index].rest.is_none() && self.ops[index].operation == Operation::Write {
                    self.post_placement_read(io, carrier.path, Some(index));
                }
            }
        }
    }

    /// Whether an op's chunks may start: all earlier work has been placed, or may overlap with
    /// them. Posts a barrier if unstriped work is not yet known to be placed.
    fn is_clear_to_stripe(&mut self, io: &mut impl Io, index: usize) -> bool {
        if let Some(primary) = self
            .paths
            .iter()
            .position(|path| path.has_unplaced_writes && path.state == PathState::Live)
        {
            if self.paths[primary].is_fully_up() && self.has_room(&self.paths[primary]) {
                self.post_placement_read(io, primary, None);
            }
            return false;
        }
        let is_unplaced = |path: &Path| {
            (path.has_unplaced_writes
                && path.peer_report.is_none()
                && Guard::LostWritesAreAwaited.is_on())
                || (path.wrs.iter().any(|wr| wr.op.is_none()) && Guard::BarrierIsAwaited.is_on())
        };
        !self.paths.iter().any(is_unplaced)
            && (0..index)
                .all(|earlier| self.ops[earlier].is_done() || self.may_overlap(io, earlier, index))
    }

    /// Whether two ops may be outstanding together. Both must be known to be valid: a protection
    /// error ends the connection at once, so it must neither cut an earlier op short nor come after
    /// a later one has been placed.
    fn may_overlap(&mut self, io: &impl Io, earlier: usize, later: usize) -> bool {
        self.ops[later].may_overtake(&self.ops[earlier])
            && (self.is_valid(io, earlier) || Guard::EarlierIsValid.is_off())
            && (self.is_valid(io, later) || Guard::LaterIsValid.is_off())
    }

    /// Whether an op is certain not to cause a local or remote protection error.
    fn is_valid(&mut self, io: &impl Io, index: usize) -> bool {
        let op = &self.ops[index];
        if op.is_valid {
            return true;
        }
        let operation = op.operation;
        let target = op.target();
        let Some(region) = self.peer_region(index).filter(|region| region.keys[0].is_some()) else {
            // Rail 0 needs no translated rkey. But the peer revokes only rkeys that it was asked
            // for, and without that the known range could outlive the region.
            self.keys_or_ask(index);
            return false;
        };
        let is_valid = (region.admits(operation, target) || Guard::KnownRange.is_off())
            && (self.ops[index].is_registered(io) || Guard::KnownSegments.is_off());
        self.ops[index].is_valid = is_valid;
        is_valid
    }

    /// Makes the record of a region whose rkeys have just arrived. They name that region until the
    /// peer revokes them, so only ops that are not yet fully posted are sure to reach it.
    pub(super) fn new_peer_region(&self, keys: RailKeys) -> PeerRegion {
        let posted = self.ops.iter().rposition(Op::is_posted).map_or(0, |last| last + 1);
        PeerRegion::new(keys, self.first_op + posted as u64)
    }

    /// The peer's RMR or region that an op's rkey names, if its rkeys are known.
    pub(super) fn peer_region(&mut self, index: usize) -> Option<&mut PeerRegion> {
        let key = self.ops[index].remote.key;
        let rmr = self.rmrs.region(key, self.first_op + index as u64);
        rmr.or_else(|| self.peer_keys.region(key))
    }

    /// Cuts the next chunk from the front of `range` and chooses its path. `None` if it has to
    /// wait.
    ///
    /// Only a QP orders two transfers of the same bytes. So while a chunk of an earlier op to the
    /// same range is outstanding, the same bytes either follow it on its QP or wait for it.
    fn next_chunk(&mut self, io: &mut impl Io, index: usize, range: &Range<u32>) -> Option<Chunk> {
        let mut carrier = self.choose_path(io, index, None)?;
        let ahead = self.repeated_chunks(index).find(|(_, bytes)| bytes.contains(&range.start));
        if let Some(ahead) = ahead.map(|(path, _)| path)
            && ahead != carrier.path
        {
            // The best path is idle. Wait for the earlier chunk, or these bytes would stay on their
            // old path for ever.
            if self.paths[carrier.path].bytes_outstanding == 0 {
                return None;
            }
            carrier = self.choose_path(io, index, Some(ahead))?;
            let path = &self.paths[carrier.path];
            if carrier.path != ahead || path.bytes_outstanding >= path.cwnd {
                return None;
            }
        }
        let share = self.ops[index].length.div_ceil(self.rail_pairs.len().max(1) as u32);
        let size = self.paths[carrier.path].chunk_size(share);
        let wanted = range.end.min(range.start.saturating_add(size));
        let end = self
            .repeated_chunks(index)
            .filter(|(other, bytes)| {
                *other != carrier.path && bytes.end > range.start && Guard::RepeatIsCut.is_on()
            })
            .fold(wanted, |end, (_, bytes)| end.min(bytes.start));
        // Each repeat inherits the chunk boundaries of the one before, so without a lower limit
        // chunks would become ever smaller.
        let is_worthwhile = end == wanted || end.saturating_sub(range.start) >= MIN_CHUNK / 2;
        is_worthwhile.then_some(Chunk { carrier, range: range.start..end })
    }

    /// The path and the bytes of each unfinished chunk of the ops that this one repeats.
    fn repeated_chunks(&self, index: usize) -> impl Iterator<Item = (usize, &Range<u32>)> {
        let is_repeated = move |wr: &&WorkRequest| {
            let owner = wr.op.map_or(index, |number| (number - self.first_op) as usize);
            Guard::RepeatFollows.is_on()
                && wr.part == Part::Chunk
                && owner < index
                && self.ops[index].repeats(&self.ops[owner])
        };
        self.paths.iter().enumerate().flat_map(move |(number, path)| {
            path.wrs.iter().filter(is_repeated).map(move |wr| (number, &wr.range))
        })
    }

    /// Chooses `preferred` if that can carry the op, or else the path whose congestion window is
    /// least full. Returns `None` if the op has to wait, and fails the op if no path can ever carry
    /// it.
    fn choose_path(
        &mut self,
        io: &mut impl Io,
        index: usize,
        preferred: Option<usize>,
    ) -> Option<Carrier> {
        let mut best = None;
        let mut least_load = u64::MAX;
        let mut refusal = None;
        let mut may_fit = false;
        for number in 0..self.paths.len() {
            if !self.paths[number].is_fully_up() {
                continue;
            }
            let fit = self.fit(io, index, number);
            let path = &self.paths[number];
            may_fit |= !matches!(fit, Fit::No(_));
            match fit {
                Fit::Yes(key) if preferred == Some(number) => {
                    return self.has_room(path).then_some(Carrier { path: number, key });
                }
                Fit::Unknown if preferred == Some(number) => return None,
                Fit::Yes(key) if self.has_room(path) && path.bytes_outstanding < path.cwnd => {
                    let load = path.bytes_outstanding * 1024 / path.cwnd;
                    if load < least_load {
                        least_load = load;
                        best = Some(Carrier { path: number, key });
                    }
                }
                Fit::No(status) => refusal = Some(status),
                _ => {}
            }
        }
        if let Some(status) = refusal.filter(|_| !may_fit) {
            // No path that is up can carry the op. If it is an atomic, or its regions exist on rail
            // 0, it can wait for that rail to return.
            let op = &self.ops[index];
            let is_known = |keys: &RailKeys| keys[0].is_some();
            let can_wait = match status {
                Status::RemoteAccess => {
                    self.peer_keys.get(op.remote.key).is_some_and(is_known)
                        || self.rmrs.keys(op.remote.key, self.first_op + index as u64).is_some()
                }
                Status::LocalProtection => op.has_local_keys(io, 0),
                _ => true,
            };
            if can_wait { self.awaits_path = true } else { self.fail_in_turn(io, index, status) }
        }
        best
    }

    /// Posts a whole unstriped op, or the tail of a striped one.
    fn post_rest(&mut self, io: &mut impl Io, index: usize, carrier: Carrier) {
        if let Some(range) = self.ops[index].rest.clone()
            && self.post_wr(io, index, carrier, Part::Ordered, range)
        {
            let op = &mut self.ops[index];
            op.rest = None;
            op.is_on_primary = true;
            self.paths[carrier.path].has_unplaced_writes |=
                !op.is_striped && Guard::BarrierIsPosted.is_on();
        }
    }

    /// Posts the bytes `range` of an op as one work request, and returns whether that worked. If
    /// the QP refuses it, the path is lost.
    fn post_wr(
        &mut self,
        io: &mut impl Io,
        index: usize,
        Carrier { path: number, key }: Carrier,
        part: Part,
        range: Range<u32>,
    ) -> bool {
        let op = &mut self.ops[index];
        let path = &mut self.paths[number];
        let Some(qp_id) = path.data.filter(|_| path.state == PathState::Live) else { return false };
        let sequence = path.next_wr();
        let length = range.len() as u32;
        let is_as_given = path.rail == 0 && length == op.length;
        let segments = if is_as_given || op.inline.is_some() {
            SgeList::new()
        } else {
            op.cut(io, &range, path.rail)
        };
        let mut flags = op.flags;
        // A striped write is unsignalled, because the placement read behind it is signalled. A long
        // unstriped op is signalled, so that its bytes leave `bytes_outstanding` soon.
        let is_signalled = match op.is_striped {
            true => op.operation != Operation::Write,
            false => op.is_signalled() || op.is_replay || length >= MIN_CHUNK,
        };
        flags.set(SendFlags::SIGNALLED, is_signalled);
        if Guard::FenceFlag.is_off() {
            flags.remove(SendFlags::FENCED);
        }
        let request = Request {
            id: Tag::WorkRequest(sequence).id(qp_id),
            operation: op.operation,
            segments: if is_as_given { &op.segments } else { &segments },
            length,
            remote: Remote { address: op.remote.address.wrapping_add(range.start.into()), key },
            flags,
        };
        if !io.post(qp_id, &request, op.inline.as_ref().map(|bytes| &bytes[range.start as usize..]))
        {
            self.count_retry(io, index, Status::LocalOperation);
            self.lose_path(io, number, "a work request was refused");
            return false;
        }
        let posted = if part == Part::Chunk { io.now() } else { Default::default() };
        path.add_wr(WorkRequest {
            op: Some(self.first_op + index as u64),
            part,
            operation: op.operation,
            range,
            posted,
        });
        op.wrs += 1;
        if let Some(pair) = self.rail_pairs.get_mut(usize::from(path.id.rail_pair)) {
            pair.traffic.count(op.operation, length);
        }
        true
    }

    /// Posts a placement read for the op with index `op`, or as a barrier if there is none. An ACK
    /// does not prove that a write is visible to another device. A read response does.
    pub(super) fn post_placement_read(
        &mut self,
        io: &mut impl Io,
        number: usize,
        op: Option<usize>,
    ) {
        let path = &mut self.paths[number];
        let Some(qp_id) = path.data.filter(|_| path.state == PathState::Live) else { return };
        let sequence = path.next_wr();
        if !io.post_placement_read(
            qp_id,
            Tag::WorkRequest(sequence).id(qp_id),
            path.peer_probe_address,
        ) {
            path.lacks_placement_read = op.is_some() && Guard::RefusedReadProvesNothing.is_on();
            return self.lose_path(io, number, "a placement read was refused");
        }
        match op {
            Some(index) => self.ops[index].wrs += 1,
            None => path.has_unplaced_writes = false,
        }
        path.add_wr(WorkRequest {
            op: op.map(|index| self.first_op + index as u64),
            part: Part::PlacementRead,
            operation: Operation::Read,
            range: 0..1,
            posted: Default::default(),
        });
    }
}
