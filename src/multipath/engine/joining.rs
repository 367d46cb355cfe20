//! Sets up paths: pairs the two sides' rails, sends and retries joins on the active side, admits
//! them on the passive side, and handles connection events. See "Setting up paths" in
//! `docs/protocol.md`.

use super::{
    Cause, Engine, Io, Phase, QpId, Role,
    path::{Path, PathState},
};
use crate::{
    multipath::{
        MAX_RAILS,
        wire::{Join, JoinAddress, JoinReply, Message, PathId, QpRole},
    },
    transport::{ConnectionEvent, Remote, Traffic, netdev::Interface},
};
use std::{
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

/// How long the active side waits for one QP to connect. A lost connect request would otherwise
/// wait for the kernel's slow retries.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1200);
/// How long the passive side keeps a path whose join has not finished.
const UNFINISHED_JOIN_TIMEOUT: Duration = Duration::from_secs(30);
/// The limit on live and lost paths together. A peer that reports its losses stays far below it.
const MAX_INCARNATIONS: usize = 32 * MAX_RAILS;
/// The pause before joining again starts at this, and doubles with each failure.
const MIN_PAUSE: Duration = Duration::from_millis(50);
const MAX_PAUSE: Duration = Duration::from_millis(800);
/// A path that has lived this long is not flapping.
const STEADY: Duration = Duration::from_secs(5);

/// A local rail and one of the peer's, with what outlasts each incarnation of the path between
/// them.
pub struct RailPair {
    pub rail: u8,
    peer_rail: u8,
    pub join_address: JoinAddress,
    incarnation: u32,
    next_join: Duration,
    pause: Duration,
    /// Connects in a row that have timed out. Each gets a longer timeout, in case the host is slow.
    connect_timeouts: u32,
    has_been_up: bool,
    /// Joins in a row that were refused.
    refusals: u32,
    pub traffic: Traffic,
}

impl RailPair {
    pub fn new(rail: u8, peer_rail: u8, join_address: JoinAddress) -> Self {
        Self {
            rail,
            peer_rail,
            join_address,
            incarnation: 0,
            next_join: Duration::ZERO,
            pause: MIN_PAUSE,
            connect_timeouts: 0,
            has_been_up: false,
            refusals: 0,
            traffic: Traffic::default(),
        }
    }

    pub fn note_failover(&mut self, why: &str) {
        log::warn!("the path to {} is lost: {why}", self.join_address.address);
        self.traffic.failovers += 1;
    }

    /// Sets the time of the next join, after `path` has failed. The time that a failed connect has
    /// taken counts towards the pause.
    pub fn back_off(&mut self, now: Duration, path: &Path) {
        let is_steady = now - path.step_started > STEADY;
        self.pause = if is_steady { MIN_PAUSE } else { (self.pause * 2).min(MAX_PAUSE) };
        self.next_join = self.pause + if path.has_control { now } else { path.step_started };
    }
}

/// Pairs local rails with the peer's, and returns all pairs but that of the two rails 0.
///
/// Rails on one subnet are paired first: one to one, and then with rails that already have a
/// partner. The rest are paired in order, in case there is a route between them.
fn pair_rails(rails: &[Interface], join_addresses: &[JoinAddress]) -> Vec<(usize, usize)> {
    let mut pairs = vec![(0, 0)];
    // `most_taken` is how many of the two rails may already have a partner.
    let mut add_pairs = |on_one_subnet: bool, most_taken: usize| {
        for (rail, interface) in rails.iter().enumerate() {
            for (peer_rail, peer) in join_addresses.iter().enumerate() {
                let taken = usize::from(pairs.iter().any(|&(ours, _)| ours == rail))
                    + usize::from(pairs.iter().any(|&(_, theirs)| theirs == peer_rail));
                if peer.qualifier != 0
                    && taken <= most_taken
                    && interface.is_on_link(peer.address) == on_one_subnet
                {
                    pairs.push((rail, peer_rail));
                }
            }
        }
    };
    add_pairs(true, 0);
    add_pairs(true, 1);
    add_pairs(false, 0);
    pairs.into_iter().take(MAX_RAILS).skip(1).collect()
}

impl Engine {
    /// Takes a connection event of any of the connection's QPs.
    pub fn handle_event(&mut self, io: &mut impl Io, qp_id: QpId, event: ConnectionEvent) {
        let Some(index) = self.path_with_qp(qp_id).filter(|_| self.phase != Phase::Ending) else {
            return;
        };
        let path = &self.paths[index];
        let is_data = path.data == Some(qp_id);
        // The peer closes a data QP only after reporting its path lost, or to disconnect.
        let is_final = is_data && path.is_announced && path.peer_report.is_none();
        match event {
            ConnectionEvent::Established(_) if path.state != PathState::Live => {}
            ConnectionEvent::Established(_) if is_data => self.on_data_established(io, index),
            ConnectionEvent::Established(join_reply) => {
                self.on_control_established(io, index, &join_reply)
            }
            _ if self.role == Role::Plain
                || (path.id == PathId::FIRST && is_data && !path.has_data) =>
            {
                self.end(io, event, Cause::Event);
            }
            ConnectionEvent::QpFatal if is_data => self.end(io, event, Cause::Event),
            ConnectionEvent::Disconnected | ConnectionEvent::Broken if is_final => {
                self.take_peer_close(io, index, event)
            }
            ConnectionEvent::Rejected(_) | ConnectionEvent::Refused
                if !is_data && self.peer_forgot_us(index) =>
            {
                self.end(io, ConnectionEvent::Disconnected, Cause::PeerForgot);
            }
            ConnectionEvent::Rejected(_) => {
                self.lose_path(io, index, "the peer has rejected its join")
            }
            _ if is_data => self.lose_path(io, index, "its connection has ended"),
            _ => self.lose_control_qp(io, index, "its connection has ended"),
        }
    }

    /// Counts a refused join, and returns whether the peer must have dropped the connection.
    ///
    /// A peer that has the connection admits any new incarnation. But a single refusal may be of an
    /// old incarnation, and while another path works, the address may have passed to another host.
    fn peer_forgot_us(&mut self, refused: usize) -> bool {
        let pair = &mut self.rail_pairs[usize::from(self.paths[refused].id.rail_pair)];
        pair.refusals += 1;
        pair.has_been_up &= !self.paths.iter().any(Path::is_usable);
        pair.has_been_up && pair.refusals > 1
    }

    pub fn handle_rail_down(&mut self, io: &mut impl Io, rail: u8) {
        for index in (0..self.paths.len()).rev() {
            if self.role != Role::Plain
                && self.paths[index].rail == rail
                && self.paths[index].has_data
            {
                self.lose_path(io, index, "its port is down");
            }
        }
    }

    /// Handles the established event of a data QP.
    pub(super) fn on_data_established(&mut self, io: &mut impl Io, index: usize) {
        let path = &mut self.paths[index];
        path.has_data = true;
        if let Role::Active(_) = self.role {
            let pair = &mut self.rail_pairs[usize::from(path.id.rail_pair)];
            pair.has_been_up = true;
            pair.connect_timeouts = 0;
            if !std::mem::replace(&mut path.is_announced, true) {
                self.channel.send(Message::PathUp(path.id));
            }
            self.advance_joins(io);
        }
        self.notify_path_count(io);
    }

    /// Handles the established event of a control QP. On the active side, the first join reply
    /// supplies the peer's rails.
    fn on_control_established(&mut self, io: &mut impl Io, index: usize, join_reply: &[u8]) {
        let path = &mut self.paths[index];
        path.has_control = true;
        path.next_message = self.channel.oldest();
        if let Role::Active(_) = self.role {
            let Some(JoinReply { probe_address, join_addresses }) = JoinReply::decode(join_reply)
            else {
                return self.lose_path(io, index, "its join reply is malformed");
            };
            path.peer_probe_address = probe_address;
            self.rail_pairs[usize::from(path.id.rail_pair)].refusals = 0;
            if self.rail_pairs.len() == 1 {
                for (rail, peer_rail) in pair_rails(&self.config.rails, &join_addresses) {
                    let join_address = join_addresses[peer_rail];
                    self.rail_pairs.push(RailPair::new(rail as u8, peer_rail as u8, join_address));
                }
            }
            if self.config.is_required && self.rail_pairs.len() == 1 {
                return self.end(io, ConnectionEvent::Refused, Cause::OnlyOnePair);
            }
            self.advance_joins(io);
        }
        self.notify_path_count(io);
    }

    /// The index of the live path of `rail_pairs[number]`.
    fn current_path(&self, number: usize) -> Option<usize> {
        self.paths.iter().position(|path| {
            usize::from(path.id.rail_pair) == number && path.state == PathState::Live
        })
    }

    /// When `advance_joins` has something to do for `rail_pairs[number]`.
    fn join_step_due(&self, number: usize) -> Option<Duration> {
        let pair = &self.rail_pairs[number];
        let Some(path) = self.current_path(number).map(|index| &self.paths[index]) else {
            return Some(pair.next_join);
        };
        if path.is_fully_up() {
            None
        } else if path.control.is_none() {
            Some(pair.next_join)
        } else if path.has_control_ack && path.data.is_none() {
            Some(Duration::ZERO)
        } else {
            // A rail that has been up keeps the short timeout. Its connects time out because it is
            // down, and a longer timeout would only delay its return.
            let factor = if pair.has_been_up { 1 } else { 1 + pair.connect_timeouts.min(8) };
            (!path.awaits_driver).then(|| path.step_started + CONNECT_TIMEOUT * factor)
        }
    }

    pub(super) fn next_join_step(&self) -> Option<Duration> {
        let Role::Active(_) = self.role else { return None };
        (0..self.rail_pairs.len()).filter_map(|number| self.join_step_due(number)).min()
    }

    /// On the active side, takes the next step for each pair of rails: starts a new incarnation,
    /// connects its control QP, connects its data QP, or gives up a connect that has timed out.
    pub(super) fn advance_joins(&mut self, io: &mut impl Io) {
        let Role::Active(token) = self.role else { return };
        let now = io.now();
        for number in 0..self.rail_pairs.len() {
            if self.phase == Phase::Ending || self.join_step_due(number).is_none_or(|due| due > now)
            {
                continue;
            }
            let current = self.current_path(number);
            let pair = &mut self.rail_pairs[number];
            let index = current.unwrap_or_else(|| {
                pair.incarnation += 1;
                let id = PathId { rail_pair: number as u8, incarnation: pair.incarnation };
                self.paths.push(Path::new(id, pair.rail, pair.peer_rail, now));
                self.paths.len() - 1
            });
            let path = &mut self.paths[index];
            let (qp_role, qp_id) = if path.control.is_none() {
                (QpRole::Control, &mut path.control)
            } else if path.has_control_ack && path.data.is_none() {
                (QpRole::Data, &mut path.data)
            } else {
                pair.connect_timeouts += 1;
                self.lose_control_qp(io, index, "its QPs cannot be connected");
                continue;
            };
            let probe_address = Remote::default();
            let join = Join { token, path: path.id, qp_role, rail: path.rail, probe_address };
            *qp_id = Some(io.start_join(pair.join_address, join));
            path.step_started = now;
            path.awaits_driver = true;
        }
    }

    /// Takes the news that the QP of `Io::start_join` or `add_qp` exists, and has started to connect.
    pub fn handle_join_sent(&mut self, io: &impl Io, qp_id: QpId) {
        if let Some(path) = self.path_with_qp(qp_id).map(|index| &mut self.paths[index])
            && path.state == PathState::Live
        {
            path.awaits_driver = false;
            path.step_started = io.now();
        }
    }

    /// When the passive side drops `path` because its join has not finished. The active side gives
    /// up much sooner, but its disconnect can be lost.
    pub(super) fn join_expiry(&self, path: &Path) -> Option<Duration> {
        let is_joining =
            path.id != PathId::FIRST && path.state == PathState::Live && !path.is_fully_up();
        (self.role == Role::Passive && is_joining)
            .then(|| path.step_started + UNFINISHED_JOIN_TIMEOUT)
    }

    pub(super) fn expire_joins(&mut self, io: &mut impl Io) {
        for index in 0..self.paths.len() {
            if self.join_expiry(&self.paths[index]).is_some_and(|expiry| expiry <= io.now()) {
                self.lose_path(io, index, "its join was never finished");
            }
        }
    }

    /// Whether to accept a join that has arrived on `rail`. A join for a new incarnation adds its
    /// path, and loses the earlier incarnations.
    pub fn admits(&mut self, io: &mut impl Io, join: &Join, rail: u8, peer: IpAddr) -> bool {
        if self.role != Role::Passive || self.phase == Phase::Ending {
            return false;
        }
        if self.paths.len() >= MAX_INCARNATIONS {
            self.end(
                io,
                ConnectionEvent::Broken,
                Cause::Protocol("a peer joins path after path, and finishes with none"),
            );
            return false;
        }
        let number = usize::from(join.path.rail_pair);
        let unknown = JoinAddress { address: Ipv4Addr::UNSPECIFIED.into(), qualifier: 0 };
        self.rail_pairs
            .resize_with(self.rail_pairs.len().max(number + 1), || RailPair::new(0, 0, unknown));
        let pair = &mut self.rail_pairs[number];
        if join.qp_role == QpRole::Control && join.path.incarnation > pair.incarnation {
            pair.incarnation = join.path.incarnation;
            pair.rail = rail;
            pair.join_address.address = peer;
            for index in (0..self.paths.len()).rev() {
                if self.paths[index].id.rail_pair == join.path.rail_pair {
                    self.lose_path(io, index, "the peer has joined a later incarnation");
                }
            }
            self.paths.push(Path::new(join.path, rail, join.rail, io.now()));
        }
        self.path_with_id(join.path).map(|index| &self.paths[index]).is_some_and(|path| {
            let is_open = join.qp_role == QpRole::Control || path.data.is_none();
            path.state == PathState::Live && path.rail == rail && is_open
        })
    }

    /// Attaches `qp_id` to its path, once a join that `admits` allowed is being accepted on it.
    pub fn add_qp(&mut self, io: &mut impl Io, join: &Join, qp_id: QpId) {
        let Some(index) = self.path_with_id(join.path) else { return io.close(qp_id) };
        let path = &mut self.paths[index];
        path.awaits_driver = true;
        if join.qp_role == QpRole::Data {
            path.data = Some(qp_id);
        } else {
            path.close_control(io);
            path.control = Some(qp_id);
            path.peer_probe_address = join.probe_address;
        }
    }

    /// Gives the program the event, if any, that the number of paths now calls for: established,
    /// down to one path, or up to several.
    pub(super) fn notify_path_count(&mut self, io: &mut impl Io) {
        let has_several = self.paths.iter().filter(|path| path.is_fully_up()).count() > 1;
        let has_enough =
            has_several || (!self.config.is_required && self.paths.iter().any(Path::is_usable));
        if self.phase == Phase::Starting && has_enough {
            self.phase = Phase::Running;
            io.notify(ConnectionEvent::Established(Vec::new()));
        }
        let may_be_ending = self.paths.iter().any(|path| path.peer_close.is_some());
        let is_news = self.has_had_several && self.is_degraded == has_several;
        if is_news && self.phase == Phase::Running && !may_be_ending {
            self.is_degraded = !has_several;
            io.notify(if has_several {
                ConnectionEvent::UpToSeveralPaths
            } else {
                ConnectionEvent::DownToOnePath
            });
        }
        self.has_had_several |= has_several;
    }

    /// Whether a later incarnation of this path has begun to join.
    pub(super) fn is_superseded(&self, id: PathId) -> bool {
        self.rail_pairs
            .get(usize::from(id.rail_pair))
            .is_some_and(|pair| pair.incarnation > id.incarnation)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(ours: &[&str], theirs: &[&str]) -> Vec<(usize, usize)> {
        let rail = |ip: &&str| Interface {
            name: String::new(),
            address: (ip.parse::<IpAddr>().unwrap(), 0).into(),
            serves: None,
            netmask: "255.255.255.0".parse().unwrap(),
        };
        let join_address = |ip: &&str| JoinAddress { address: ip.parse().unwrap(), qualifier: 1 };
        pair_rails(
            &ours.iter().map(rail).collect::<Vec<_>>(),
            &theirs.iter().map(join_address).collect::<Vec<_>>(),
        )
    }

    #[test]
    fn rails_pair_by_subnet_and_then_in_order() {
        let a = "198.18.0.1";
        let b = "198.18.1.1";
        let c = "198.18.2.1";
        assert_eq!(pairs(&[a, b, c], &[a, c, b]), [(1, 2), (2, 1)]);
        assert_eq!(pairs(&[a, b, c], &[a, c]), [(2, 1)]);
        assert_eq!(pairs(&[a, a], &[a]), [(1, 0)]);
        assert_eq!(pairs(&[a], &[a, a, b]), [(0, 1)]);
        assert_eq!(pairs(&[a, b], &[a, c]), [(1, 1)]);
    }
}
