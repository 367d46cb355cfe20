//! The multipath protocol of `docs/protocol.md`, as a state machine with no I/O and no clock.
//!
//! The caller reports what has happened through `add_request`, `post_receive` and `handle_*`, and
//! then calls `advance`, which does all that has become possible. It also calls `tick` at a steady
//! rate. The engine acts only through the `Io` trait.
//!
//! An *op* is one operation that the program has posted. `schedule` turns ops into work requests,
//! `completion` retires them, `recovery` replays those of a lost path, and `joining` connects
//! paths.

mod cause;
mod completion;
mod control;
mod express;
mod guard;
mod io;
mod joining;
mod op;
mod path;
mod peer_keys;
mod peer_region;
mod recovery;
mod rmrs;
mod schedule;
#[cfg(test)]
mod tests;

pub use cause::Cause;
pub(super) use guard::Guard;
pub use io::{Io, QpId, Tag};

use super::wire::{JoinAddress, PathId, Token};
use crate::transport::{
    Arrival, Completion, ConnectionEvent, PathStatistics, Request, Sge, SgeList, Status, copy_of,
    netdev::Interface,
};
use control::Channel;
use express::Express;
use joining::RailPair;
use op::Op;
use path::{Path, PathState};
use peer_keys::PeerKeys;
use rmrs::Rmrs;
use std::{collections::VecDeque, net::IpAddr, time::Duration};

/// Send queue entries that a data QP has beyond the program's depth, for chunks, placement reads
/// and the drain WR.
pub const EXTRA_REQUESTS: u32 = 64;
/// Control messages and heartbeats that may be outstanding on one control QP.
pub const CONTROL_SENDS: u32 = 16;

/// How long a flushed completion waits for the connection event that explains it, such as a
/// disconnect. If none comes, the path has failed.
pub const FLUSH_EXPLANATION_WAIT: Duration = Duration::from_millis(500);

pub struct Config {
    pub rails: Vec<Interface>,
    pub request_depth: u32,
    pub reconnect_timeout: Duration,
    /// Multipath is required: the connection is not established before two paths are up.
    pub is_required: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// Multipath has not been negotiated, or not yet. There is one data QP and no control QP.
    Plain,
    /// The side that connects. It joins further paths with the token from the peer's offer.
    Active(Token),
    /// The side that accepts.
    Passive,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Starting,
    Running,
    /// The data QPs are being quiesced. Until then they may still touch the program's buffers.
    Ending,
}

/// The primary path, which holds the posted receives and carries all ordered work.
#[derive(Clone, Copy)]
struct Primary {
    path: PathId,
    /// Whether the peer has posted its receives on this path too.
    is_agreed: bool,
}

/// A receive that the program has posted.
struct Receive {
    id: u64,
    segments: SgeList,
}

/// One side of one connection.
pub struct Engine {
    config: Config,
    role: Role,
    phase: Phase,
    /// When the offer was made or received.
    started: Duration,

    /// Live paths, and lost paths whose reports have yet to be exchanged.
    paths: Vec<Path>,
    rail_pairs: Vec<RailPair>,
    primary: Option<Primary>,
    channel: Channel,
    /// Since when work has been waiting for a path. On a plain connection, when the first flushed
    /// completion came.
    stuck_since: Option<Duration>,
    /// Two or more paths have been up at once.
    has_had_several: bool,
    /// The program has been told `DownToOnePath`, and not yet `UpToSeveralPaths`.
    is_degraded: bool,

    /// The ops that have not completed, oldest first.
    ops: VecDeque<Op>,
    /// The number of `ops[0]`. Ops are numbered in the order of posting.
    first_op: u64,
    /// The index in `ops` at which scheduling resumes. The ops before it hold up no later op.
    cursor: usize,
    express: Express,
    /// Whether the op at the cursor waits for a path that is down.
    awaits_path: bool,
    /// The program's unfilled receives, oldest first, kept to be posted again after a failover.
    receives: VecDeque<Receive>,
    peer_keys: PeerKeys,
    rmrs: Rmrs,
    /// Why the engine has ended the connection, if it has.
    #[cfg(test)]
    pub cause: Option<Cause>,
}

impl Engine {
    /// `first` is the data QP of the first path: the ordinary connection on rail 0, which has yet
    /// to be established.
    pub fn new(config: Config, first: QpId) -> Self {
        let mut path = Path::new(PathId::FIRST, 0, 0, Duration::ZERO);
        path.data = Some(first);
        path.is_announced = true;
        path.holds_receives = true;
        Self {
            config,
            role: Role::Plain,
            phase: Phase::Starting,
            started: Duration::ZERO,
            paths: vec![path],
            rail_pairs: Vec::new(),
            primary: Some(Primary { path: PathId::FIRST, is_agreed: true }),
            channel: Channel::default(),
            stuck_since: None,
            has_had_several: false,
            is_degraded: false,
            ops: VecDeque::new(),
            first_op: 0,
            cursor: 0,
            express: Express::default(),
            awaits_path: false,
            receives: VecDeque::new(),
            peer_keys: PeerKeys::default(),
            rmrs: Rmrs::default(),
            #[cfg(test)]
            cause: None,
        }
    }

    /// Takes the active role, because the peer has accepted with an offer.
    pub fn become_active(&mut self, io: &impl Io, token: Token, join_address: JoinAddress) {
        self.role = Role::Active(token);
        self.started = io.now();
        self.rail_pairs = vec![RailPair::new(0, 0, join_address)];
    }

    /// Takes the passive role, because this side is accepting `peer` with an offer.
    pub fn become_passive(&mut self, io: &impl Io, peer: IpAddr) {
        self.role = Role::Passive;
        self.started = io.now();
        self.rail_pairs = vec![RailPair::new(0, 0, JoinAddress { address: peer, qualifier: 0 })];
    }

    pub fn needs_ticks(&self) -> bool {
        (self.role != Role::Plain || self.stuck_since.is_some()) && self.phase != Phase::Ending
    }

    /// Whether ops or a quiesce are waiting for a completion. The CQs must then be polled even if
    /// the program does not poll.
    pub fn awaits_completions(&self) -> bool {
        self.cursor < self.ops.len()
            || self.paths.iter().any(|path| matches!(path.state, PathState::Quiescing { .. }))
    }

    /// Queues an op, which the next `advance` schedules.
    pub fn add_request(&mut self, request: &Request<'_>) -> &mut Op {
        self.leave_express();
        let index = self.ops.len();
        self.ops.push_back(Op::new(request));
        if self.is_multipath() {
            self.translate_rmr_op();
        }
        &mut self.ops[index]
    }

    /// Queues a receive, and posts it if a live path holds the receives. Returns whether it was
    /// posted; if not, the caller must call `advance`.
    #[inline]
    pub fn post_receive(&mut self, io: &mut impl Io, id: u64, segments: &[Sge]) -> bool {
        let holder =
            self.paths.iter().position(|path| path.holds_receives && path.state == PathState::Live);
        self.receives.push_back(Receive { id, segments: copy_of(segments) });
        let Some(index) = holder else { return false };
        let is_posted = self.paths[index].post_receive(io, segments);
        if !is_posted {
            self.lose_path(io, index, "a receive was refused");
        }
        is_posted
    }

    /// Takes a work completion from any of the connection's QPs.
    pub fn handle_completion(&mut self, io: &mut impl Io, completion: &Completion) {
        let (qp_id, tag) = Tag::of(completion.id);
        let Some(index) = self.path_with_qp(qp_id) else { return };
        let path = &mut self.paths[index];
        let status = completion.status;
        if status == Status::Flushed && self.role == Role::Plain {
            self.stuck_since.get_or_insert(io.now());
        }
        match tag {
            // Completions come this late only if the QP could not be drained. Its work requests are
            // settled by the peer's report instead.
            _ if matches!(path.state, PathState::Quiesced { .. }) => {}
            // A connection event will follow and explain the flush; see `FLUSH_EXPLANATION_WAIT`.
            Tag::Receive if status == Status::Flushed && self.role == Role::Plain => {}
            Tag::WorkRequest(number) => self.finish_wrs(io, index, number, status),
            Tag::Receive if status == Status::Flushed => {
                self.lose_path(io, index, "a receive was flushed")
            }
            Tag::Receive => {
                self.finish_receive(io, index, completion);
                if status != Status::Success {
                    self.end(io, ConnectionEvent::Broken, Cause::WorkFailed);
                }
            }
            Tag::DrainWr => self.finish_drain_wr(index),
            Tag::ControlSend if status == Status::Success => {
                path.control_sends = path.control_sends.saturating_sub(1);
                if !std::mem::replace(&mut path.has_control_ack, true) {
                    self.advance_joins(io);
                }
            }
            Tag::ControlSend | Tag::ControlRecv(_) => {
                self.lose_control_qp(io, index, "its control QP has failed")
            }
        }
    }

    #[inline]
    fn finish_receive(&mut self, io: &mut impl Io, index: usize, completion: &Completion) {
        let path = &mut self.paths[index];
        path.receives_filled = path.receives_filled.wrapping_add(1);
        if let Some(pair) = self.rail_pairs.get_mut(usize::from(path.id.rail_pair)) {
            pair.traffic.operations_in += 1;
            pair.traffic.bytes_in += u64::from(completion.length);
        }
        if let Some(Receive { id, .. }) = self.receives.pop_front() {
            let arrival = match completion.arrival {
                // A send with invalidate travels as a send with immediate data. The DAT layer
                // invalidates the RMR.
                Arrival::SendImmediate if self.is_multipath() => Arrival::SendInvalidate,
                arrival => arrival,
            };
            io.complete_receive(Completion { id, arrival, ..*completion });
        }
    }

    /// Posts the work requests, completes the ops and sends the control messages that are now due.
    pub fn advance(&mut self, io: &mut impl Io) {
        if self.phase == Phase::Ending {
            return self.flush_when_quiesced(io);
        }
        self.settle_primary(io);
        self.schedule(io);
        self.complete_ops(io);
        if self.role != Role::Plain {
            self.reap_paths(io);
            self.send_messages(io);
        }
        if self.phase == Phase::Ending {
            self.flush_when_quiesced(io);
        }
        self.find_express_way();
    }

    /// Sends heartbeats, retries joins and checks the timeouts.
    pub fn tick(&mut self, io: &mut impl Io) {
        if !self.needs_ticks() {
            return;
        }
        let now = io.now();
        let limit = self.config.reconnect_timeout;
        if self.role == Role::Plain {
            if self.stuck_since.is_some_and(|since| now - since > FLUSH_EXPLANATION_WAIT) {
                self.end(io, ConnectionEvent::Broken, Cause::OnlyPathLost);
            }
            return;
        }
        self.send_heartbeats(io);
        self.advance_joins(io);
        self.expire_joins(io);
        self.expire_quiesces(io);
        let has_primary = self.primary_index().is_some() && !self.awaits_path;
        self.stuck_since = if has_primary { None } else { self.stuck_since.or(Some(now)) };
        if self.phase == Phase::Starting && now - self.started > limit {
            self.end(io, ConnectionEvent::Refused, Cause::SlowStart);
        } else if self.stuck_since.is_some_and(|since| now - since > limit)
            && Guard::ReconnectTimeout.is_on()
        {
            self.fail_oldest(io, Status::Transport, Cause::NoPath);
        }
    }

    /// Stops the connection and reports `event` to the program, unless it is already ending.
    fn end(&mut self, io: &mut impl Io, event: ConnectionEvent, cause: Cause) {
        if self.phase != Phase::Ending {
            if let Some(warning) = cause.warning() {
                log::warn!("{warning}");
            }
            #[cfg(test)]
            self.cause.replace(cause);
            self.stop(io);
            io.notify(event);
        }
    }

    /// Disconnects and quiesces every data QP. Once all are quiesced, `advance` completes or
    /// flushes the remaining work.
    pub fn stop(&mut self, io: &mut impl Io) {
        if std::mem::replace(&mut self.phase, Phase::Ending) == Phase::Ending {
            return;
        }
        self.leave_express();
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
    fn flush_when_quiesced(&mut self, io: &mut impl Io) {
        if self.paths.iter().any(|path| matches!(path.state, PathState::Quiescing { .. })) {
            return;
        }
        self.retire_reads_after_tails();
        self.complete_ops(io);
        for op in self.ops.drain(..) {
            io.complete_request(op.id, op.failure.unwrap_or(Status::Flushed));
        }
        for Receive { id, .. } in self.receives.drain(..) {
            io.complete_receive(Completion {
                id,
                status: Status::Flushed,
                ..Completion::default()
            });
        }
    }

    fn path_with_qp(&self, qp_id: QpId) -> Option<usize> {
        self.paths.iter().position(|path| path.data == Some(qp_id) || path.control == Some(qp_id))
    }

    fn path_with_id(&self, id: PathId) -> Option<usize> {
        self.paths.iter().position(|path| path.id == id)
    }

    /// The index in `paths` of the primary path, if ordered work can be posted to it.
    fn primary_index(&self) -> Option<usize> {
        let primary = self
            .primary
            .filter(|primary| primary.is_agreed || Guard::NewPrimaryIsAgreed.is_off())?;
        let index = self.path_with_id(primary.path)?;
        let path = &self.paths[index];
        (path.is_usable() && path.holds_receives).then_some(index)
    }

    pub fn statistics(&self) -> Vec<PathStatistics> {
        let primary = self.primary_index().map(|index| usize::from(self.paths[index].id.rail_pair));
        let describe = |(index, pair): (usize, &RailPair)| PathStatistics {
            rail: pair.rail,
            local: self.config.rails[usize::from(pair.rail)].address.ip(),
            remote: pair.join_address.address,
            is_up: self
                .paths
                .iter()
                .any(|path| usize::from(path.id.rail_pair) == index && path.is_fully_up()),
            is_lead: primary == Some(index),
            traffic: pair.traffic,
        };
        self.rail_pairs
            .iter()
            .enumerate()
            .filter(|(_, pair)| !pair.join_address.address.is_unspecified())
            .map(describe)
            .collect()
    }
}
