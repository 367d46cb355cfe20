//! The protocol, as a state machine with no I/O and no clock.
//!
//! Tell it what has happened through `post_*` and `handle_*`, then call `advance`, which does
//! all that has become possible. Call `tick` at a steady rate.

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
mod schedule;
#[cfg(test)]
mod tests;
mod windows;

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
use std::{collections::VecDeque, net::IpAddr, time::Duration};
use windows::Windows;

/// Requests that a path takes beyond the program's own, for chunks and their flushes.
pub const EXTRA_REQUESTS: u32 = 64;
/// Control messages and heartbeats that may be on their way on one path.
pub const CONTROL_SENDS: u32 = 16;

/// A flush may come just before the event that explains it. With none, the path has failed.
pub const FLUSH_EXPLANATION_WAIT: Duration = Duration::from_millis(500);

pub struct Config {
    pub rails: Vec<Interface>,
    pub request_depth: u32,
    pub reconnect_timeout: Duration,
    /// The connection is not established before it has two paths.
    pub is_required: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// The peer has not agreed to several paths, or not yet.
    Plain,
    Connector(Token),
    Acceptor,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Starting,
    Running,
    /// Waiting for the paths to let go of the program's buffers.
    Ending,
}

/// The path that holds the receives and keeps the order.
#[derive(Clone, Copy)]
struct Primary {
    path: PathId,
    /// Whether the peer has its receives there too.
    is_agreed: bool,
}

pub struct Engine {
    config: Config,
    role: Role,
    phase: Phase,
    started: Duration,

    /// Live ones, and lost ones that the two ends have not finished with.
    paths: Vec<Path>,
    rail_pairs: Vec<RailPair>,
    primary: Option<Primary>,
    channel: Channel,
    /// Since when nothing can be done for want of a path, or a plain one has been flushing.
    stuck_since: Option<Duration>,
    has_had_several: bool,
    is_degraded: bool,

    /// The first has the number `first_op`. Those before `cursor` hold up no later one.
    ops: VecDeque<Op>,
    first_op: u64,
    cursor: usize,
    express: Express,
    /// Whether the op at the cursor waits for a path that is down.
    awaits_path: bool,
    receives: VecDeque<(u64, SgeList)>,
    peer_keys: PeerKeys,
    windows: Windows,
    /// Why it has ended the connection, if it has.
    #[cfg(test)]
    pub cause: Option<Cause>,
}

impl Engine {
    /// `first` is the ordinary connection, on rail 0, which has yet to be established.
    pub fn new(config: Config, first: QpId) -> Self {
        let mut path = Path::new(PathId::FIRST, 0, 0, Duration::ZERO);
        (path.data, path.is_announced, path.holds_receives) = (Some(first), true, true);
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
            windows: Windows::default(),
            #[cfg(test)]
            cause: None,
        }
    }

    /// The peer has made an offer.
    pub fn become_connector(&mut self, io: &impl Io, token: Token, join_address: JoinAddress) {
        (self.role, self.started) = (Role::Connector(token), io.now());
        self.rail_pairs = vec![RailPair::new(0, 0, join_address)];
    }

    /// An offer has been made to `peer`.
    pub fn become_acceptor(&mut self, io: &impl Io, peer: IpAddr) {
        (self.role, self.started) = (Role::Acceptor, io.now());
        self.rail_pairs = vec![RailPair::new(0, 0, JoinAddress { address: peer, qualifier: 0 })];
    }

    pub fn needs_ticks(&self) -> bool {
        (self.role != Role::Plain || self.stuck_since.is_some()) && self.phase != Phase::Ending
    }

    /// Whether nothing would move before the next completion, be the program polling or not.
    pub fn awaits_completions(&self) -> bool {
        self.cursor < self.ops.len()
            || self.paths.iter().any(|path| matches!(path.state, PathState::Fencing { .. }))
    }

    pub fn add_request(&mut self, request: &Request<'_>) -> &mut Op {
        self.leave_express();
        let index = self.ops.len();
        self.ops.push_back(Op::new(request));
        if self.is_agreed() {
            self.translate_window_op();
        }
        &mut self.ops[index]
    }

    /// If this returns true, `advance` has nothing to do.
    #[inline]
    pub fn post_receive(&mut self, io: &mut impl Io, id: u64, segments: &[Sge]) -> bool {
        let holder =
            self.paths.iter().position(|path| path.holds_receives && path.state == PathState::Live);
        self.receives.push_back((id, copy_of(segments)));
        let Some(index) = holder else { return false };
        let is_posted = self.paths[index].post_receive(io, segments);
        if !is_posted {
            self.lose(io, index, "a receive was refused");
        }
        is_posted
    }

    pub fn handle_completion(&mut self, io: &mut impl Io, completion: &Completion) {
        let (qp_id, tag) = Tag::of(completion.id);
        let Some(index) = self.path_with(qp_id) else { return };
        let (path, status) = (&mut self.paths[index], completion.status);
        if status == Status::Flushed && self.role == Role::Plain {
            self.stuck_since.get_or_insert(io.now());
        }
        match tag {
            // Only a path that could not be fenced has any, and it has been accounted for.
            _ if matches!(path.state, PathState::Quiesced { .. }) => {}
            // The event that explains it will follow.
            Tag::Receive if status == Status::Flushed && self.role == Role::Plain => {}
            Tag::WorkRequest(number) => self.finish_wrs(io, index, number, status),
            Tag::Receive if status == Status::Flushed => self.lose(io, index, "it was flushed"),
            Tag::Receive => {
                self.finish_receive(io, index, completion);
                if status != Status::Success {
                    self.end(io, ConnectionEvent::Broken, Cause::WorkFailed);
                }
            }
            Tag::DrainWr => self.finish_drain_wr(index),
            Tag::ControlSend if status == Status::Success => {
                path.control_sends = path.control_sends.saturating_sub(1);
                if !std::mem::replace(&mut path.has_answered, true) {
                    self.dial(io);
                }
            }
            Tag::ControlSend | Tag::ControlRecv(_) => {
                self.lose_control(io, index, "it does not answer")
            }
        }
    }

    #[inline]
    fn finish_receive(&mut self, io: &mut impl Io, index: usize, completion: &Completion) {
        let path = &mut self.paths[index];
        path.receives_filled = path.receives_filled.wrapping_add(1);
        if let Some(slot) = self.rail_pairs.get_mut(usize::from(path.id.slot)) {
            slot.traffic.operations_in += 1;
            slot.traffic.bytes_in += u64::from(completion.length);
        }
        if let Some((id, _)) = self.receives.pop_front() {
            let arrival = match completion.arrival {
                // That is how an invalidation travels. The layer above closes the window.
                Arrival::SendImmediate if self.is_agreed() => Arrival::SendInvalidate,
                arrival => arrival,
            };
            io.complete_receive(Completion { id, arrival, ..*completion });
        }
    }

    pub fn advance(&mut self, io: &mut impl Io) {
        if self.phase == Phase::Ending {
            return self.flush_when_let_go(io);
        }
        self.settle_primary(io);
        self.schedule(io);
        self.complete_ops(io);
        if self.role != Role::Plain {
            self.reap_paths(io);
            self.send_messages(io);
        }
        if self.phase == Phase::Ending {
            self.flush_when_let_go(io);
        }
        self.find_express_way();
    }

    pub fn tick(&mut self, io: &mut impl Io) {
        if !self.needs_ticks() {
            return;
        }
        let (now, limit) = (io.now(), self.config.reconnect_timeout);
        if self.role == Role::Plain {
            if self.stuck_since.is_some_and(|since| now - since > FLUSH_EXPLANATION_WAIT) {
                self.end(io, ConnectionEvent::Broken, Cause::OnlyPathLost);
            }
            return;
        }
        self.send_heartbeats(io);
        self.dial(io);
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

    /// Ends the connection for the program, which will then call `stop`.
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

    /// Disconnects every path. All work is completed or flushed once they have let go.
    pub fn stop(&mut self, io: &mut impl Io) {
        if std::mem::replace(&mut self.phase, Phase::Ending) == Phase::Ending {
            return;
        }
        self.leave_express();
        // The data lanes go first: their disconnect is what tells the peer.
        self.paths.iter().filter_map(|path| path.data).for_each(|qp_id| io.disconnect(qp_id));
        self.paths.iter_mut().for_each(|path| path.quiesce(io));
    }

    fn flush_when_let_go(&mut self, io: &mut impl Io) {
        if self.paths.iter().any(|path| matches!(path.state, PathState::Fencing { .. })) {
            return;
        }
        self.retire_reads_after_tails();
        self.complete_ops(io);
        for op in self.ops.drain(..) {
            io.complete_request(op.id, op.failure.unwrap_or(Status::Flushed));
        }
        for (id, _) in self.receives.drain(..) {
            io.complete_receive(Completion {
                id,
                status: Status::Flushed,
                ..Completion::default()
            });
        }
    }

    fn path_with(&self, qp_id: QpId) -> Option<usize> {
        self.paths.iter().position(|path| path.data == Some(qp_id) || path.control == Some(qp_id))
    }

    fn path_named(&self, id: PathId) -> Option<usize> {
        self.paths.iter().position(|path| path.id == id)
    }

    /// The lead, if ordered work can be posted to it.
    fn primary_index(&self) -> Option<usize> {
        let primary = self
            .primary
            .filter(|primary| primary.is_agreed || Guard::NewPrimaryIsAgreed.is_off())?;
        let index = self.path_named(primary.path)?;
        Some(index)
            .filter(|&index| self.paths[index].is_usable() && self.paths[index].holds_receives)
    }

    pub fn statistics(&self) -> Vec<PathStatistics> {
        let primary = self.primary_index().map(|index| usize::from(self.paths[index].id.slot));
        let describe = |(index, slot): (usize, &RailPair)| PathStatistics {
            rail: slot.rail,
            local: self.config.rails[usize::from(slot.rail)].address.ip(),
            remote: slot.join_address.address,
            is_up: self
                .paths
                .iter()
                .any(|path| usize::from(path.id.slot) == index && path.is_fully_up()),
            is_lead: primary == Some(index),
            traffic: slot.traffic,
        };
        self.rail_pairs
            .iter()
            .enumerate()
            .filter(|(_, slot)| !slot.join_address.address.is_unspecified())
            .map(describe)
            .collect()
    }
}
