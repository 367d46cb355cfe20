//! Turns ops into work requests and posts them, in an order that looks like that of a single QP.
//!
//! An unstriped op goes whole on the primary path. A striped op has a body, whose chunks `striping`
//! divides among the paths. A striped write also has a tail, which follows the body and every
//! earlier op. See "Data transfer" in `docs/protocol.md`.

use super::{
    EXTRA_REQUESTS, Engine, Flow, Guard, Io, Op, Phase, Role, Tag,
    path::{MIN_CHUNK, Part, Path, PathState, WorkRequest},
    peer_region::PeerRegion,
    striping::Chunk,
};
use crate::{
    memory::RailKeys,
    multipath::wire::{Features, Message},
    transport::{Operation, Remote, Request, SendFlags, SgeList, Status},
};
use smallvec::SmallVec;
use std::{ops::Range, time::Duration};

/// RDMA writes and reads of at least this length may be striped.
const STRIPE_FROM: u32 = 2 * MIN_CHUNK;
/// Limits a QP's outstanding bytes, so that their packets stay well within the 24-bit PSN space and
/// a reported PSN is unambiguous.
const MAX_OUTSTANDING: u64 = 1 << 30;

/// Whether a path can carry an op.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fit {
    /// The path can, with this rkey.
    Yes(u32),
    /// The peer has been asked for the region's rkeys, and has yet to reply.
    Unknown,
    /// The path cannot. The op fails with this status if no other path can.
    No(Status),
}

/// The path that is to carry a work request, and the op's rkey on that path.
#[derive(Clone, Copy)]
pub(super) struct Carrier {
    pub path: usize,
    pub key: u32,
}

/// Paths by their index, each with a `Fit` other than `No`.
pub(super) type Candidates = SmallVec<[(usize, Fit); 8]>;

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

    pub(super) fn has_room(&self, path: &Path) -> bool {
        self.send_queue_room(path) > 0
    }

    /// Posts an op whole on the primary path, marks it as striped, or leaves it waiting.
    fn post_or_stripe(&mut self, io: &mut impl Io, index: usize) {
        let op = &self.ops[index];
        if op.awaited_message.is_some_and(|number| !self.channel.is_acknowledged(number)) {
            self.awaits_path |= !self.paths.iter().any(Path::may_get_messages);
            return;
        }
        let is_large =
            op.length >= STRIPE_FROM && matches!(op.operation, Operation::Write | Operation::Read);
        let Some(primary) = self.open_primary() else { return };
        if is_large
            && self.role != Role::Plain
            && self.rail_pairs.len().max(self.config.rails.len()) > 1
        {
            self.need_paths(io);
            let is_joined = self.paths[primary].is_joined;
            self.awaits_first_join = !is_joined && io.now() < self.first_join_limit();
            if self.is_primary_on_trial() || self.awaits_first_join {
                return;
            } else if is_joined && self.is_worth_striping(io, index, primary) {
                return self.ops[index].stripe();
            } else if is_joined && self.has_backlog(primary, Flow::of(self.ops[index].operation)) {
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
                if self.can_return_from(primary) && self.fits_rail_0(io, index, status) {
                    self.awaits_path = true;
                    self.return_to_own_rail(io);
                } else {
                    self.fail_in_turn(io, index, status);
                }
            }
            Fit::No(_) => {
                // Off the primary path, atomics go one at a time.
                if self.ops[index].operation.is_atomic() {
                    self.prefer_own_rail();
                }
                self.ops[index].stripe();
            }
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
        // Devices are not atomic towards each other, so every atomic goes to that of the peer's rail 0.
        let takes_atomics =
            path.peer_rail == 0 || path.peer_info.is_some_and(|it| it.takes_atomics);
        if op.operation.is_atomic() && !takes_atomics && Guard::AtomicsOnRail0.is_on() {
            return Fit::No(Status::Transport);
        }
        if let Some(keys) = rmr {
            return on_rail(keys);
        }
        let fit = self.keys_or_ask(index).map_or(Fit::Unknown, on_rail);
        self.awaits_path |= fit == Fit::Unknown && !self.paths.iter().any(Path::may_get_messages);
        fit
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
            if self.is_primary_on_trial() {
                return;
            }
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
                || (path.holds_receives
                    && path.wrs.iter().any(|wr| wr.op.is_none())
                    && Guard::BarrierIsAwaited.is_on())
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

    /// The best of the paths that can or may carry an op: those that are trusted, or else those that
    /// are healthy, or else any. Fails the op if no path can ever carry it.
    pub(super) fn candidates(&mut self, io: &mut impl Io, index: usize) -> Candidates {
        let mut candidates = Candidates::new();
        let mut refusal = None;
        for number in 0..self.paths.len() {
            if self.paths[number].is_fully_up() {
                match self.fit(io, index, number) {
                    Fit::No(status) => refusal = Some(status),
                    fit => candidates.push((number, fit)),
                }
            }
        }
        let merit = |number| {
            let path: &Path = &self.paths[number];
            (
                self.is_trusted(path),
                path.is_healthy(),
                path.holds_receives && !self.is_trusted(path),
            )
        };
        let best = candidates.iter().map(|&(number, _)| merit(number)).max();
        candidates.retain(|(number, _)| Some(merit(*number)) == best);
        match refusal.filter(|_| candidates.is_empty()) {
            Some(status) if self.fits_rail_0(io, index, status) => {
                self.awaits_path = true;
                self.has_awaited_own_rail |=
                    self.rail_pairs.iter().any(|it| it.is_own() && self.is_pair_withdrawn(it));
            }
            Some(status) => self.fail_in_turn(io, index, status),
            None => {}
        }
        candidates
    }

    /// Whether an op that another rail has refused with `status` is an atomic, or has its regions on
    /// rail 0. It can then wait for that rail.
    fn fits_rail_0(&self, io: &mut impl Io, index: usize, status: Status) -> bool {
        let op = &self.ops[index];
        match status {
            Status::RemoteAccess => {
                op.has_remote()
                    && (self.peer_keys.get(op.remote.key).is_some_and(|keys| keys[0].is_some())
                        || self.rmrs.keys(op.remote.key, self.first_op + index as u64).is_some())
            }
            Status::LocalProtection => op.has_local_keys(io, 0),
            _ => true,
        }
    }

    /// Chooses the path for a tail, or for an op that the primary path cannot carry: `primary` if
    /// that can, or else the least loaded. Returns `None` if the op has to wait.
    fn choose_path(
        &mut self,
        io: &mut impl Io,
        index: usize,
        primary: Option<usize>,
    ) -> Option<Carrier> {
        let on_primary = primary.map(|path| (path, self.fit(io, index, path)));
        let mut candidates = match on_primary {
            Some((_, Fit::No(_))) | None => self.candidates(io, index),
            Some(fitting) => Candidates::from_slice(&[fitting]),
        };
        // Until the peer has described a path, it may quiesce it without asking.
        let is_described = |path: usize| {
            self.paths[path].peer_info.is_some() || !self.peer_features.contains(Features::DRAINS)
        };
        candidates.retain(|&mut (path, _)| Some(path) == primary || is_described(path));
        let carriers = candidates.into_iter().filter_map(|(path, fit)| self.carrier(path, fit));
        carriers.min_by_key(|carrier| self.paths[carrier.path].bytes_outstanding)
    }

    /// `None` unless the path has the op's rkey, and room for it.
    pub(super) fn carrier(&self, path: usize, fit: Fit) -> Option<Carrier> {
        let Fit::Yes(key) = fit else { return None };
        self.has_room(&self.paths[path]).then_some(Carrier { path, key })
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
        let is_timed =
            part == Part::Chunk || (length >= STRIPE_FROM && !op.operation.fills_a_receive());
        let posted = if is_timed { io.now() } else { Duration::ZERO };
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
        let id = Tag::WorkRequest(path.next_wr()).id(qp_id);
        // With at most a tail before it, the read takes one round trip.
        let is_alone = path.wrs.len() <= usize::from(op.is_some())
            && !path.wrs.iter().any(WorkRequest::is_timed);
        let posted = if is_alone { io.now() } else { Duration::ZERO };
        if !io.post_probe(qp_id, id, Operation::Read, 1, path.peer_probe_address, true) {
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
            posted,
        });
    }
}
