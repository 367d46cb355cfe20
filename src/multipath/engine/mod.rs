//! The multipath protocol of `docs/protocol.md`, as a state machine with no I/O and no clock.
//!
//! The caller reports what has happened through `add_request`, `post_receive` and `handle_*`, and
//! then calls `advance`, which does all that has become possible. `take_completions` and
//! `poll_timeout` then give the results. The engine acts only through the `Io` trait.
//!
//! Most requests are `direct`, and the engine only keeps a record of them. An *op* is a request
//! that the engine carries out itself. `schedule` turns ops into work requests, `completion` retires
//! them, `recovery` replays those of a lost path, and `joining` connects paths.

mod cause;
mod completion;
mod control;
mod direct;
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
mod timers;

pub use cause::Cause;
pub(super) use guard::Guard;
pub use io::{Io, QpId, Tag};

use super::wire::{JoinAddress, PathId, Token};
use crate::{
    queue::{Cursor, Direction, PerQueue},
    transport::{
        Completion, ConnectionEvent, PathStatistics, Request, Sge, Status, netdev::Interface,
    },
};
use control::Channel;
use direct::Direct;
use joining::RailPair;
use op::Op;
use path::{Path, PathState};
use peer_keys::PeerKeys;
use rmrs::Rmrs;
use std::{collections::VecDeque, net::IpAddr, sync::Arc, time::Duration};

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
    pub heartbeat_interval: Duration,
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
    segments: Segments,
}

/// The SGEs of a receive. Nearly all have one, and an endpoint may hold thousands.
enum Segments {
    One(Sge),
    Several(Box<[Sge]>),
}

impl Segments {
    #[inline(always)]
    fn new(segments: &[Sge]) -> Self {
        match *segments {
            [only] => Self::One(only),
            _ => Self::Several(segments.into()),
        }
    }

    fn as_slice(&self) -> &[Sge] {
        match self {
            Self::One(only) => std::slice::from_ref(only),
            Self::Several(all) => all,
        }
    }
}

/// One side of one connection.
pub struct Engine {
    config: Config,
    role: Role,
    phase: Phase,
    /// When the offer was made or received.
    started: Duration,
    /// Large ops wait for the first join, so that they can be striped.
    awaits_first_join: bool,
    last_heartbeat: Duration,
    /// The sequence number of the oldest request that was outstanding at the last heartbeat.
    oldest_at_heartbeat: Option<u32>,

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
    direct: Direct,
    /// Whether the op at the cursor waits for a path that is down.
    awaits_path: bool,
    /// The program's unfilled receives, oldest first, kept to be posted again after a failover.
    receives: VecDeque<Receive>,
    /// Completions for the program, until `take_completions`.
    completed: PerQueue<Vec<Completion>>,
    /// The completions of receives wait, because the program has yet to learn of the connection.
    withholds_receives: bool,
    peer_keys: PeerKeys,
    rmrs: Rmrs,
    /// Why the engine has ended the connection, if it has.
    #[cfg(test)]
    pub cause: Option<Cause>,
}

impl Engine {
    /// `first` is the data QP of the first path: the ordinary connection on rail 0, which has yet
    /// to be established. The work queues number their requests and receives from 0.
    pub fn new(config: Config, first: QpId, cursors: PerQueue<Arc<Cursor>>) -> Self {
        let mut path = Path::new(PathId::FIRST, 0, 0, Duration::ZERO);
        path.data = Some(first);
        path.is_announced = true;
        path.holds_receives = true;
        Self {
            config,
            role: Role::Plain,
            phase: Phase::Starting,
            started: Duration::ZERO,
            awaits_first_join: true,
            last_heartbeat: Duration::ZERO,
            oldest_at_heartbeat: None,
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
            direct: Direct::new(cursors),
            awaits_path: false,
            receives: VecDeque::new(),
            completed: PerQueue::default(),
            withholds_receives: false,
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

    /// Whether completions can come from this data QP.
    pub fn is_busy(&self, qp_id: QpId) -> bool {
        self.path_with_qp(qp_id).map(|index| &self.paths[index]).is_some_and(|path| {
            match path.state {
                PathState::Live => path.holds_receives || !path.wrs.is_empty(),
                PathState::Quiescing { .. } => true,
                PathState::Quiesced { .. } => false,
            }
        })
    }

    /// Whether ops or a quiesce are waiting for a completion. The CQs must then be polled even if
    /// the program does not poll.
    pub fn awaits_completions(&self) -> bool {
        self.cursor < self.ops.len()
            || self.paths.iter().any(|path| matches!(path.state, PathState::Quiescing { .. }))
    }

    /// Queues an op, which the next `advance` schedules.
    pub fn add_request(&mut self, io: &mut impl Io, request: &Request<'_>, is_inline: bool) {
        self.adopt_direct();
        self.direct.skip(request.id);
        let mut op = Op::new(request);
        if is_inline {
            op.copy_payload(|bytes| io.load_inline(request.segments, bytes));
        }
        self.ops.push_back(op);
        if self.is_multipath() {
            self.translate_rmr_op();
        }
    }

    /// The index of the live path that holds the program's receives.
    #[inline]
    fn receive_holder(&self) -> Option<usize> {
        self.paths.iter().position(|path| path.holds_receives && path.state == PathState::Live)
    }

    /// Queues a receive, and posts it if a live path holds the receives. Returns whether it was
    /// posted; if not, the caller must call `advance`.
    #[inline(always)]
    pub fn post_receive(&mut self, io: &mut impl Io, id: u64, segments: &[Sge]) -> bool {
        if self.receives.len() == self.receives.capacity() {
            self.account();
            self.receives.reserve(self.receives.len().max(16));
        }
        self.receives.push_back(Receive { id, segments: Segments::new(segments) });
        let Some(index) = self.receive_holder() else { return false };
        let is_posted = self.paths[index].post_receive(io, id, segments);
        if !is_posted {
            self.lose_path(io, index, "a receive was refused");
        }
        is_posted
    }

    /// Takes a work completion that has a `Tag`, from any of the connection's QPs.
    pub fn handle_completion(&mut self, io: &mut impl Io, completion: &Completion) {
        let Some((qp_id, tag)) = Tag::of(completion.id) else { return };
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
            Tag::WorkRequest(number) => self.finish_wrs(io, index, number, status),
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

    /// Posts the work requests, completes the ops and sends the control messages that are now due.
    pub fn advance(&mut self, io: &mut impl Io) {
        if self.phase == Phase::Ending {
            return self.flush_when_quiesced();
        }
        self.settle_primary(io);
        self.schedule(io);
        self.complete_ops();
        if self.role != Role::Plain {
            self.reap_paths(io);
            self.send_messages(io);
            let is_stuck = self.primary_index().is_none() || self.awaits_path;
            self.stuck_since = is_stuck.then(|| self.stuck_since.unwrap_or_else(|| io.now()));
        }
        if self.phase == Phase::Ending {
            self.flush_when_quiesced();
        }
        self.resume_direct();
    }

    /// Whether `take_completions` has anything for each direction.
    pub fn has_completions(&self) -> PerQueue<bool> {
        PerQueue {
            requests: !self.completed.requests.is_empty(),
            receives: !self.completed.receives.is_empty() && !self.withholds_receives,
        }
    }

    /// Keeps the completions of receives from the program, or no longer. On the side that connects,
    /// the established event must come before the peer's first message.
    pub fn withhold_receives(&mut self, withholds: bool) {
        self.withholds_receives = withholds;
        self.close_receive_cursor();
    }

    /// Moves the completions that the engine has for the program to the end of `out`. The EVD must
    /// deliver them before any that it claims afterwards.
    pub fn take_completions(&mut self, direction: Direction, out: &mut Vec<Completion>) {
        if direction == Direction::Requests || !self.withholds_receives {
            out.append(self.completed.get_mut(direction));
        }
        self.open_cursors();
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
        self.adopt_direct();
        self.close_receive_cursor();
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
    fn flush_when_quiesced(&mut self) {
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

    /// Direct work is counted up to the last `account`.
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
