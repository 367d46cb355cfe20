//! The multipath protocol of `docs/protocol.md`, as a state machine with no I/O and no clock.
//!
//! The caller reports what has happened through `add_request`, `post_receive` and `handle_*`, and
//! then calls `advance`, which does all that has become possible. `take_completions` and
//! `poll_timeout` then give the results. The engine acts only through the `Io` trait.
//!
//! Most requests are `direct`, and the engine only keeps a record of them. An *op* is a request
//! that the engine carries out itself.
//!
//! | Module | Job |
//! |---|---|
//! | `schedule`, `striping`, `completion` | Turn ops into work requests, and retire those |
//! | `receives` | Keeps the program's receives on the primary path |
//! | `joining`, `rail_pair` | Connect paths |
//! | `lazy`, `prompts` | Keep a lazy connection to one QP until it needs more |
//! | `trials`, `speed`, `primary` | Measure paths, and choose the primary one |
//! | `watch`, `suspicion`, `drain`, `recovery` | Notice a failure, agree to give a path up, and replay its work |
//! | `ending` | Ends the connection |

mod cause;
mod completion;
mod control;
mod direct;
mod drain;
mod ending;
mod guard;
mod io;
mod joining;
mod lazy;
mod op;
mod path;
mod peer_keys;
mod peer_region;
mod primary;
mod prompts;
mod rail_pair;
mod rails;
mod receives;
mod recovery;
mod rmrs;
mod schedule;
mod speed;
mod striping;
mod suspicion;
#[cfg(test)]
mod tests;
mod timers;
mod trials;
mod watch;

pub use cause::Cause;
pub(super) use guard::Guard;
pub use io::{Io, QpId, Tag};
pub use rail_pair::{Findings, LocalRail, PathNews, pair_rails};
pub use watch::Liveness;

use super::wire::{Features, JoinAddress, PathId, Terms, Token};
use crate::{
    queue::{Cursor, Direction, PerQueue},
    transport::{Completion, PathStatistics, Request, Status},
};
use control::Channel;
use direct::Direct;
use lazy::Laziness;
use op::Op;
use path::{Path, PathState};
use peer_keys::PeerKeys;
use primary::Preference;
use prompts::Prompts;
use rail_pair::RailPair;
use receives::Receive;
use rmrs::Rmrs;
use speed::{Flow, RoundTrip};
use std::{collections::VecDeque, net::IpAddr, sync::Arc, time::Duration};
use trials::Rounds;
use watch::Watch;

pub const HEARTBEATS_PER_TIMEOUT: u32 = 6;
/// The size of the buffer that a side offers for placement reads and trials.
pub const PROBE_BYTES: u32 = 64 * 1024;
/// Send queue entries that a data QP has beyond the program's depth, for chunks, placement reads
/// and the drain WR.
pub const EXTRA_REQUESTS: u32 = 64;
/// Control messages and heartbeats that may be outstanding on one control QP.
pub const CONTROL_SENDS: u32 = 16;

/// How long a flushed completion waits for the connection event that explains it, such as a
/// disconnect. If none comes, the path has failed.
pub const FLUSH_EXPLANATION_WAIT: Duration = Duration::from_millis(500);

pub struct Config {
    pub rails: Vec<LocalRail>,
    pub features: Features,
    pub request_depth: u32,
    pub reconnect_timeout: Duration,
    /// With no work outstanding, the connection waits for a path without limit.
    pub waits_when_idle: bool,
    pub heartbeat_interval: Duration,
    pub longest_demotion: Duration,
    /// Work is scheduled by the paths' speeds. If not, all count as equally fast.
    pub measures: bool,
    /// The engine has to notice a data QP that makes no progress, since the transport reports no
    /// `ConnectionEvent::Stalled`.
    pub times_data_qps: bool,
    /// Multipath is required: the connection is not established before two paths are up.
    pub is_required: bool,
    /// How long a lazy connection keeps further paths that it does not need.
    pub idle_timeout: Duration,
    /// The primary paths of the IA's connections take the rails in turn.
    pub spreads: bool,
    /// The endpoint takes its receives from an SRQ, which is on the device of rail 0.
    pub shares_receives: bool,
}

impl Config {
    fn path_timeout(&self) -> Duration {
        self.heartbeat_interval * HEARTBEATS_PER_TIMEOUT
    }

    fn has_receives_on(&self, rail: u8) -> bool {
        self.rails[usize::from(rail)].has_receives(self.shares_receives)
    }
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
    /// This side has given up at this time, and has told the peer. Its data QPs stay open until the
    /// peer has closed them, since it would take a DREQ for a disconnect.
    Breaking(Duration),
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

/// One side of one connection.
pub struct Engine {
    config: Config,
    role: Role,
    phase: Phase,
    /// When the offer was made or received.
    started: Duration,
    /// A large op waits for the first join, so that it can be striped.
    awaits_first_join: bool,
    watch: Watch,
    laziness: Laziness,
    prompts: Prompts,
    /// The extensions that both sides have. The passive side learns them from the first join.
    peer_features: Features,
    /// Where each of the peer's rails listens for joins or prompts. The passive side knows that only
    /// on a lazy connection.
    peer_rails: Vec<JoinAddress>,
    /// Which of those the peer has said to use only if no other works.
    peer_standby_rails: [bool; super::MAX_RAILS],
    /// A control QP has been connected at some time.
    has_had_control: bool,

    /// Live paths, and lost paths whose reports have yet to be exchanged.
    paths: Vec<Path>,
    rail_pairs: Vec<RailPair>,
    primary: Option<Primary>,
    preference: Preference,
    rounds: Rounds,
    round_trip: RoundTrip,
    channel: Channel,
    /// Since when a connection that has had a control QP has had none.
    unreachable_since: Option<Duration>,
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
    /// An op has had to wait for the IAs' own rails, so those are kept even if they are withdrawn.
    has_awaited_own_rail: bool,
    /// The program's unfilled receives, oldest first, kept to be posted again after a failover.
    receives: VecDeque<Receive>,
    /// Completions for the program, until `take_completions`.
    completed: PerQueue<Vec<Completion>>,
    /// The completions of receives wait, because the program has yet to learn of the connection.
    withholds_receives: bool,
    peer_keys: PeerKeys,
    rmrs: Rmrs,
    /// Why the engine has ended the connection, if it has.
    pub cause: Option<Cause>,
    /// A peer that still joins paths is to be told that the connection has broken.
    is_broken: bool,
    /// Whether it was running, and had a control QP, at that moment.
    #[cfg(test)]
    pub could_tell_peer: bool,
    /// A path has been suspected only for a short silence, which may be a false alarm.
    #[cfg(test)]
    pub has_left_silent_path: bool,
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
            awaits_first_join: false,
            watch: Watch::default(),
            laziness: Laziness::default(),
            prompts: Prompts::default(),
            peer_features: Features::empty(),
            peer_rails: Vec::new(),
            peer_standby_rails: [false; super::MAX_RAILS],
            has_had_control: false,
            paths: vec![path],
            rail_pairs: Vec::new(),
            primary: Some(Primary { path: PathId::FIRST, is_agreed: true }),
            preference: Preference::default(),
            rounds: Rounds::default(),
            round_trip: RoundTrip::default(),
            channel: Channel::default(),
            unreachable_since: None,
            stuck_since: None,
            has_had_several: false,
            is_degraded: false,
            ops: VecDeque::new(),
            first_op: 0,
            cursor: 0,
            direct: Direct::new(cursors),
            awaits_path: false,
            has_awaited_own_rail: false,
            receives: VecDeque::new(),
            completed: PerQueue::default(),
            withholds_receives: false,
            peer_keys: PeerKeys::default(),
            rmrs: Rmrs::default(),
            cause: None,
            is_broken: false,
            #[cfg(test)]
            could_tell_peer: false,
            #[cfg(test)]
            has_left_silent_path: false,
        }
    }

    /// Whether the first path's data QP has yet to be established, and still may be.
    pub fn awaits_first_path(&self) -> bool {
        self.phase == Phase::Starting
            && matches!(&self.paths[..], [only] if only.state == PathState::Live && !only.has_data)
    }

    /// Gives up the first path's data QP, which has not been established and is to be replaced.
    /// The caller has to close it. An offer that was made on it no longer counts.
    #[must_use]
    pub fn detach_first(&mut self) -> Option<QpId> {
        self.close_receive_cursor();
        self.stuck_since = None;
        self.role = Role::Plain;
        let path = &mut self.paths[0];
        path.holds_receives = false;
        path.data.take()
    }

    /// Gives the first path a data QP on other rails, and posts the receives there. The passive
    /// side learns the peer's rail only from the first join, and passes 0.
    pub fn attach_first(&mut self, io: &mut impl Io, qp_id: QpId, rail: u8, peer_rail: u8) {
        if self.is_ending() {
            return io.close(qp_id);
        }
        let path = &mut self.paths[0];
        (path.data, path.rail, path.peer_rail) = (Some(qp_id), rail, peer_rail);
        path.holds_receives = true;
        self.post_receives(io, 0);
    }

    /// Takes the active role, because `peer` has accepted with an offer.
    pub fn become_active(&mut self, io: &impl Io, terms: Terms, peer: IpAddr) {
        self.peer_features = terms.features & self.config.features;
        let join_address = JoinAddress { address: peer, qualifier: terms.qualifier };
        self.take_role(io, Role::Active(terms.token), join_address);
    }

    /// Takes the passive role, because this side is accepting `peer` with an offer.
    pub fn become_passive(&mut self, io: &impl Io, peer: IpAddr) {
        self.take_role(io, Role::Passive, JoinAddress { address: peer, qualifier: 0 });
    }

    fn take_role(&mut self, io: &impl Io, role: Role, join_address: JoinAddress) {
        self.role = role;
        self.started = io.now();
        let path = &mut self.paths[0];
        path.step_started = self.started;
        self.rail_pairs = vec![RailPair::new(path.rail, path.peer_rail, join_address)];
        if !self.rail_pairs[0].is_own() {
            self.need_paths(io);
        }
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

    /// Whether ops, a trial, a drain or a quiesce are waiting for a completion. The CQs must then be
    /// polled even if the program does not poll.
    pub fn awaits_completions(&self) -> bool {
        let awaits = |path: &Path| match path.state {
            PathState::Live => path.trial.is_some() || path.drain.is_some(),
            PathState::Quiescing { .. } => true,
            PathState::Quiesced { .. } => false,
        };
        self.cursor < self.ops.len() || self.paths.iter().any(awaits)
    }

    /// Queues an op, which the next `advance` schedules.
    pub fn add_request(&mut self, io: &mut impl Io, request: &Request<'_>, is_inline: bool) {
        self.note_work(io);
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
                path.has_answered = true;
                if let Some(sent) = path.control_posted.take() {
                    let time = self.config.path_timeout().min(io.now() - sent);
                    self.rail_pairs[usize::from(path.id.rail_pair)].note_answer_time(time);
                }
                if let Some(trial) = &mut path.trial {
                    trial.heartbeats_due = trial.heartbeats_due.saturating_sub(1);
                }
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
        if !self.is_ending() {
            self.advance_work(io);
        }
        match self.phase {
            Phase::Ending => self.flush_when_quiesced(),
            _ => self.send_messages(io),
        }
        self.resume_direct();
    }

    fn advance_work(&mut self, io: &mut impl Io) {
        if self.is_multipath() {
            self.tell_path_infos();
            self.start_move(io);
            self.settle_drains(io);
            self.settle_primary(io);
            self.advance_trials(io);
        }
        self.schedule(io);
        self.complete_ops();
        if self.is_multipath() && !self.is_ending() {
            self.reap_paths(io);
            if self.primary_index().is_some_and(|index| self.paths[index].holds_back_receives) {
                self.return_to_own_rail(io);
            }
            self.settle_prompts(io);
            self.settle_laziness(io);
            if self.watch.next_check.is_none() && self.needs_watching() {
                self.start_watching(io);
            }
            let since = |known: Option<_>| known.unwrap_or_else(|| io.now());
            self.stuck_since = self.is_stuck().then(|| since(self.stuck_since));
            let is_reachable =
                |path: &Path| path.may_get_messages() || (path.is_in_use() && !path.is_joined);
            self.unreachable_since =
                (!self.paths.iter().any(is_reachable)).then(|| since(self.unreachable_since));
        }
    }

    /// Whether the connection waits for a path that works, for which it has `reconnect_timeout`.
    fn is_stuck(&mut self) -> bool {
        let is_held =
            |path: &Path| path.is_in_use() && path.loss.is_some() && !self.is_recoverable(path);
        let primary = self.primary_index().map(|index| &self.paths[index]);
        let waits = primary.is_none_or(|path| path.loss.is_some() || path.holds_back_receives)
            || self.awaits_path
            || self.paths.iter().any(is_held);
        // A peer whose host answers heartbeats is only stopped, which a plain connection waits out.
        let awaits_peer =
            |path: &Path| path.suspicion.is_some_and(|it| !self.channel.is_acknowledged(it));
        let is_peer_stopped =
            self.paths.iter().any(awaits_peer) && self.paths.iter().any(Path::is_healthy);
        waits
            && !is_peer_stopped
            && (!self.config.waits_when_idle
                || !self.ops.is_empty()
                || self.direct.outstanding() > 0)
    }

    /// Frees the room that work and further paths have needed, since most connections are idle.
    fn release_memory(&mut self) {
        self.paths.shrink_to_fit();
        self.rail_pairs.shrink_to_fit();
        self.ops.shrink_to_fit();
        self.channel.release_memory();
        self.direct.release_memory();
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

    /// The address that stands for the peer's host: that of the first path. There is one only on a
    /// multipath connection.
    fn peer_host(&self) -> IpAddr {
        self.rail_pairs[0].join_address.address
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

    /// Whether `paths[index]` works and gets its share of the work.
    fn is_up(&self, index: usize) -> bool {
        let path = &self.paths[index];
        path.is_in_use()
            && path.loss.is_none()
            && (path.holds_receives || self.pair_of(path).is_trusted())
    }

    fn is_pair_up(&self, number: usize) -> bool {
        let is_its_own = |&index: &usize| usize::from(self.paths[index].id.rail_pair) == number;
        (0..self.paths.len()).filter(is_its_own).any(|index| self.is_up(index))
    }

    /// Direct work is counted up to the last `account`.
    pub fn statistics(&self) -> Vec<PathStatistics> {
        let primary = self.primary_index().map(|index| &self.paths[index]);
        let primary = primary.filter(|it| it.loss.is_none()).map(|it| usize::from(it.id.rail_pair));
        let describe = |(index, pair): (usize, &RailPair)| PathStatistics {
            rail: pair.rail,
            local: self.config.rails[usize::from(pair.rail)].interface.address.ip(),
            remote: pair.join_address.address,
            is_up: self.is_pair_up(index),
            is_lead: primary == Some(index),
            is_unneeded: self.wants_one_path() && primary != Some(index) && !self.is_pair_up(index),
            has_qp: self
                .paths
                .iter()
                .any(|it| usize::from(it.id.rail_pair) == index && it.is_in_use()),
            is_withdrawn: self.is_pair_withdrawn(pair),
            failure: pair.failure(),
            traffic: pair.traffic,
        };
        self.rail_pairs
            .iter()
            .enumerate()
            .filter(|(_, pair)| pair.is_known())
            .map(describe)
            .collect()
    }
}
