//! Sets up paths: pairs the two sides' rails, sends and retries joins on the active side, admits
//! them on the passive side, and handles connection events. See "Setting up paths" in
//! `docs/protocol.md`.

use super::{
    Cause, Engine, Io, Phase, QpId, Role,
    path::{Path, PathState},
    rail_pair::{LocalRail, MAX_PAUSE, RailPair},
};
use crate::{
    multipath::{
        MAX_RAILS,
        wire::{
            BROKEN_REJECT, Features, Join, JoinAddress, JoinReply, Message, PathId, PathInfo,
            QpRole,
        },
    },
    transport::{ConnectionEvent, Remote},
};
use std::{
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

/// How long the active side waits for one QP to connect. A lost connect request would otherwise
/// wait for the kernel's slow retries.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_millis(1200);
/// How long the passive side keeps a path whose join has not finished.
const UNFINISHED_JOIN_TIMEOUT: Duration = Duration::from_secs(30);
/// The limit on live and lost paths together. A peer that reports its losses stays far below it.
const MAX_INCARNATIONS: usize = 32 * MAX_RAILS;
/// So many failed joins, on rails that have never been joined, are worth a warning.
const SUSPICIOUS_FAILURES: u32 = 2;
/// Stands for a rail of the peer's that this side has not heard of.
pub(super) const UNKNOWN: JoinAddress =
    JoinAddress { address: IpAddr::V4(Ipv4Addr::UNSPECIFIED), qualifier: 0 };

impl Engine {
    /// Takes a connection event of any of the connection's QPs.
    pub fn handle_event(&mut self, io: &mut impl Io, qp_id: QpId, event: ConnectionEvent) {
        let Some(index) = self.path_with_qp(qp_id).filter(|_| self.phase != Phase::Ending) else {
            return self.take_prompt_event(io, qp_id, event);
        };
        let path = &self.paths[index];
        let is_data = path.data == Some(qp_id);
        // The peer closes a data QP only after reporting its path lost, or to disconnect.
        let is_final = is_data && path.is_announced && path.peer_report.is_none();
        match event {
            ConnectionEvent::Stalled if self.is_ending() || self.role == Role::Plain => {}
            ConnectionEvent::Stalled => self.handle_stall(io, index),
            // The peer answers `Broken` by closing its data QPs.
            ConnectionEvent::Disconnected if is_final && self.is_ending() => self.finish_break(io),
            _ if self.is_ending() => {}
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
            ConnectionEvent::QpError if is_data => {
                self.paths[index].has_error_event = true;
                self.lose_path(io, index, "its QP has failed")
            }
            ConnectionEvent::Disconnected | ConnectionEvent::Broken if is_final => {
                self.take_peer_close(io, index, event)
            }
            ConnectionEvent::Rejected(reason) if reason == BROKEN_REJECT => {
                self.end(io, ConnectionEvent::Broken, Cause::PeerBroke)
            }
            ConnectionEvent::Rejected(_) | ConnectionEvent::Refused
                if !is_data && self.peer_forgot_us(index, event == ConnectionEvent::Refused) =>
            {
                self.follow_peer(io, ConnectionEvent::Disconnected, Cause::PeerForgot);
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
    /// If the host and not the library has refused, that may also be a firewall's doing.
    fn peer_forgot_us(&mut self, refused: usize, is_by_host: bool) -> bool {
        let has_working_path = self.has_working_path();
        let is_open_or_reset = |path: &Path| path.is_in_use() || path.peer_close.is_some();
        if is_by_host && !has_working_path && self.paths.iter().any(is_open_or_reset) {
            return false;
        }
        let pair = &mut self.rail_pairs[usize::from(self.paths[refused].id.rail_pair)];
        pair.refusals += 1;
        pair.may_be_another_host |= has_working_path;
        pair.has_been_up && !pair.may_be_another_host && pair.refusals > 1
    }

    /// Takes the news that a rail's port is down. If `is_dead`, its QPs will never work again.
    pub fn handle_rail_down(&mut self, io: &mut impl Io, rail: u8, is_dead: bool) {
        // The port may be back before there is work, and thousands of others may have some now.
        if !is_dead && self.wants_one_path() && !self.watch.is_working {
            return;
        }
        for index in (0..self.paths.len()).rev() {
            let path = &self.paths[index];
            if self.role != Role::Plain && path.rail == rail && path.has_data {
                match is_dead {
                    true => self.lose_path(io, index, "its device has failed"),
                    // Only a join would end the suspicion, and a peer that is stopped accepts none.
                    false if path.is_suspended => self.need_paths(io),
                    false => self.suspect_path(io, index, "its port is down"),
                }
            }
        }
    }

    /// Handles the established event of a data QP.
    pub(super) fn on_data_established(&mut self, io: &mut impl Io, index: usize) {
        let info = self.path_info(io, index);
        let path = &mut self.paths[index];
        path.has_data = true;
        path.untold_info = Some(info);
        if let Some(pair) = self.rail_pairs.get_mut(usize::from(path.id.rail_pair)) {
            pair.note_up(info.megabits);
        }
        if let Role::Active(_) = self.role {
            if !std::mem::replace(&mut path.is_announced, true) {
                self.channel.send(Message::PathUp(path.id));
            }
            self.advance_joins(io);
        }
        self.notify_path_count(io);
    }

    fn path_info(&self, io: &impl Io, index: usize) -> PathInfo {
        let path = &self.paths[index];
        let LocalRail { is_on_own_device, megabits, .. } =
            self.config.rails[usize::from(path.rail)];
        PathInfo {
            traits: path.data.map(|qp_id| io.traits(qp_id)).unwrap_or_default(),
            takes_atomics: is_on_own_device,
            megabits,
            lacks_receives: !self.config.has_receives_on(path.rail),
        }
    }

    /// Takes the news that `Io::traits` has changed for a QP, whose device has passed its self-test.
    pub fn handle_new_traits(&mut self, io: &impl Io, qp_id: QpId) {
        let is_meant = |path: &Path| path.data == Some(qp_id) && path.has_data;
        if let Some(index) = self.paths.iter().position(is_meant) {
            self.paths[index].untold_info = Some(self.path_info(io, index));
        }
    }

    /// Tells the peer what this end of each path can do. The peer then relies on being asked before
    /// the path is quiesced. An update waits until a lazy connection needs its paths, since a message
    /// would make it join them.
    pub(super) fn tell_path_infos(&mut self) {
        for index in 0..self.paths.len() {
            let path = &self.paths[index];
            if path.untold_info.is_none()
                || !self.peer_features.contains(Features::DRAINS)
                || !path.is_in_use()
                || (path.has_told_info && self.wants_one_path())
            {
                continue;
            }
            let path = &mut self.paths[index];
            path.has_told_info = true;
            if let Some(info) = path.untold_info.take() {
                self.channel.send(Message::PathInfo(path.id, info));
            }
        }
    }

    pub(super) fn take_path_info(&mut self, id: PathId, info: PathInfo) {
        let Some(path) = self.path_with_id(id).map(|index| &mut self.paths[index]) else { return };
        path.peer_info = Some(info);
        let links = [self.config.rails[usize::from(path.rail)].megabits, info.megabits];
        self.rail_pairs[usize::from(id.rail_pair)].megabits =
            links.into_iter().filter(|&megabits| megabits > 0).min().unwrap_or(0);
        if info.lacks_receives {
            self.preference.forget(id.rail_pair);
        }
    }

    /// Handles the established event of a control QP. On the active side, the first join reply
    /// supplies the peer's rails.
    fn on_control_established(&mut self, io: &mut impl Io, index: usize, join_reply: &[u8]) {
        let path = &mut self.paths[index];
        path.is_suspended &= std::mem::replace(&mut path.has_control, true);
        path.loss = None;
        path.next_message = self.channel.oldest();
        if let Role::Active(_) = self.role {
            let Some(JoinReply { probe_address, join_addresses }) = JoinReply::decode(join_reply)
            else {
                return self.lose_path(io, index, "its join reply is malformed");
            };
            path.peer_probe_address = probe_address;
            let pair = &mut self.rail_pairs[usize::from(path.id.rail_pair)];
            pair.refusals = 0;
            pair.has_been_up |= path.has_data;
            if path.has_data {
                pair.slow_connects = 0;
            }
            if !self.has_had_control {
                // A message about a rail may have overtaken this event, and is the later news.
                let count = join_addresses.len().max(self.peer_rails.len());
                self.peer_rails.resize(count, UNKNOWN);
                for (known, listed) in self.peer_rails.iter_mut().zip(join_addresses) {
                    if *known == UNKNOWN {
                        *known = listed;
                    }
                }
                // The first path is there already, even if the peer has withdrawn its rail.
                for pair in &mut self.rail_pairs {
                    let listener = self.peer_rails.get(usize::from(pair.peer_rail));
                    pair.is_withdrawn_by_peer |= listener.is_some_and(|it| it.qualifier == 0);
                }
                self.add_pairs(io);
                self.spread(io);
                // The passive side needs these for its prompts.
                for (number, rail) in (0..).zip(&self.config.rails) {
                    if self.is_lazy() {
                        self.channel.send(Message::Rail(number, rail.join_address()));
                    }
                }
            }
            // A rail that the peer lists as withdrawn may yet be offered as a standby rail.
            let may_get_standby = self.peer_features.contains(Features::STANDBY_RAILS)
                && self.peer_rails.iter().any(|rail| rail.qualifier == 0);
            if self.config.is_required && self.rail_pairs.len() == 1 && !may_get_standby {
                return self.end(io, ConnectionEvent::Refused, Cause::OnlyOnePair);
            }
            self.advance_joins(io);
        }
        if !std::mem::replace(&mut self.has_had_control, true) {
            (0..self.config.rails.len()).for_each(|rail| self.tell_if_standby(rail));
        }
        self.paths[index].is_joined = true;
        // The next beat finds out whether this connection watches the peer's host.
        if !self.is_lazy() {
            self.start_watching(io);
        }
        self.notify_path_count(io);
    }

    /// The index of the live path of `rail_pairs[number]`, unless that is suspect.
    fn current_path(&self, number: usize) -> Option<usize> {
        self.paths.iter().position(|path| {
            usize::from(path.id.rail_pair) == number
                && path.state == PathState::Live
                && path.loss.is_none()
        })
    }

    /// Long pauses, withdrawals and suspension are for a connection that can do without a pair.
    fn needs_any_path(&self) -> bool {
        let is_resuming =
            |path: &Path| path.is_suspended && path.is_in_use() && !self.wants_one_path();
        let can_serve = |path: &Path| {
            path.is_in_use()
                && path.loss.is_none()
                && (path.holds_receives || self.can_be_primary(path))
        };
        self.stuck_since.is_some()
            || self.phase == Phase::Starting
            || !self.paths.iter().any(can_serve)
            || self.paths.iter().any(is_resuming)
    }

    /// Whether an idle connection leaves it to others to find out when a failed pair works again.
    fn defers_join(&self, io: &impl Io, pair: &RailPair) -> bool {
        let answer = io.liveness(pair.rail, pair.join_address.address).answer;
        self.watch.next_check.is_none()
            && !pair.pause.is_zero()
            && !self.needs_any_path()
            && answer.is_none_or(|time| io.now() > time + self.config.path_timeout())
    }

    /// When `advance_joins` has something to do for `rail_pairs[number]`.
    fn join_step_due(&self, number: usize) -> Option<Duration> {
        let pair = &self.rail_pairs[number];
        let next_join = || {
            let is_needed = self.needs_any_path();
            let pause = if is_needed { pair.pause.min(MAX_PAUSE) } else { pair.pause };
            // A lazy connection too joins its first control QP, to learn the peer's rails.
            let is_wanted = match self.current_path(number) {
                Some(index) => !self.paths[index].is_suspended || !self.wants_one_path(),
                None => is_needed || (!self.is_pair_withdrawn(pair) && !self.wants_one_path()),
            };
            (pair.join_address.qualifier != 0 && is_wanted).then(|| pair.last_attempt + pause)
        };
        let Some(path) = self.current_path(number).map(|index| &self.paths[index]) else {
            return next_join();
        };
        if path.is_healthy() || path.drain.is_some() {
            None
        } else if path.control.is_none() {
            next_join()
        } else if path.has_control_ack && path.data.is_none() {
            Some(Duration::ZERO)
        } else {
            // A rail that has been up keeps the short timeout. Its connects time out because it is
            // down, and a longer timeout would only delay its return. But if it answers other
            // connections, the peer is only busy.
            let timeouts =
                if pair.has_been_up { pair.slow_connects } else { pair.connect_timeouts };
            let factor = 1 + timeouts.min(8);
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
            if self.is_ending() || self.join_step_due(number).is_none_or(|due| due > now) {
                continue;
            }
            let current = self.current_path(number);
            let is_deferred = current.is_none() && self.defers_join(io, &self.rail_pairs[number]);
            let pair = &mut self.rail_pairs[number];
            if is_deferred {
                (pair.last_attempt, pair.pause) = (now, pair.pause.max(MAX_PAUSE));
                continue;
            }
            if pair.failed_joins == SUSPICIOUS_FAILURES && !pair.has_been_up {
                io.warn_of_failed_joins(pair.join_address);
            }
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
                let answer = io.liveness(pair.rail, pair.join_address.address).answer;
                let is_alive = answer.is_some_and(|time| now < time + CONNECT_TIMEOUT / 4);
                pair.slow_connects = if is_alive { pair.slow_connects + 1 } else { 0 };
                self.lose_control_qp(io, index, "its QPs cannot be connected");
                continue;
            };
            let join = Join {
                token,
                path: path.id,
                qp_role,
                rail: path.rail,
                probe_address: Remote::default(),
                features: self.config.features,
            };
            *qp_id = Some(io.start_join(pair.join_address, join, self.peer_features));
            path.step_started = now;
            path.awaits_driver = true;
        }
    }

    /// Takes the news that the QP of `Io::start_join`, `Io::start_prompt` or `add_qp` exists, and has
    /// started to connect.
    pub fn handle_join_sent(&mut self, io: &impl Io, qp_id: QpId) {
        self.note_prompt_sent(io, qp_id);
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
            path.id != PathId::FIRST && path.state == PathState::Live && !path.is_in_use();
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
    /// path, and makes the earlier incarnations suspect.
    pub fn admits(&mut self, io: &mut impl Io, join: &Join, rail: u8, peer: IpAddr) -> bool {
        // A withdrawn rail is admitted too, since a refusal says that the connection is gone.
        if self.role != Role::Passive
            || self.is_ending()
            || !matches!(join.qp_role, QpRole::Data | QpRole::Control)
            || usize::from(rail) >= self.config.rails.len()
        {
            return false;
        }
        self.peer_features = join.features & self.config.features;
        if self.paths.len() >= MAX_INCARNATIONS {
            self.end(
                io,
                ConnectionEvent::Broken,
                Cause::Protocol("a peer joins path after path, and finishes with none"),
            );
            return false;
        }
        let number = usize::from(join.path.rail_pair);
        self.make_room_for_pair(number);
        let pair = &mut self.rail_pairs[number];
        if join.qp_role == QpRole::Control && join.path.incarnation > pair.incarnation {
            pair.incarnation = join.path.incarnation;
            pair.rail = rail;
            pair.peer_rail = join.rail;
            pair.join_address.address = peer;
            self.share_addresses(io);
            for index in (0..self.paths.len()).rev() {
                if self.paths[index].id.rail_pair == join.path.rail_pair {
                    self.suspect_path(io, index, "the peer has joined a later incarnation");
                }
            }
            self.paths.push(Path::new(join.path, rail, join.rail, io.now()));
        }
        self.path_with_id(join.path).map(|index| &self.paths[index]).is_some_and(|path| {
            let is_open = join.qp_role == QpRole::Control || path.data.is_none();
            path.state == PathState::Live && path.rail == rail && is_open
        })
    }

    /// The passive side hears of pairs in any order.
    pub(super) fn make_room_for_pair(&mut self, number: usize) {
        self.rail_pairs
            .resize_with(self.rail_pairs.len().max(number + 1), || RailPair::new(0, 0, UNKNOWN));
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
            // Only its join tells from which rail the first path has come.
            path.peer_rail = join.rail;
            self.rail_pairs[usize::from(path.id.rail_pair)].peer_rail = join.rail;
        }
    }

    /// Gives the program the event, if any, that the number of paths now calls for: established,
    /// down to one path, or up to several.
    pub(super) fn notify_path_count(&mut self, io: &mut impl Io) {
        self.report_returns(io);
        let joined = self.paths.iter().filter(|path| path.is_fully_up()).count();
        // Off rail 0, a path needs its control QP for the peer's rkeys.
        let needs_no_join = |path: &Path| path.is_usable() && path.rail == 0 && path.peer_rail == 0;
        // The active side drains a standby rail's path as soon as it is up, which may be before its RTU arrives.
        let has_come_and_gone = |path: &Path| {
            self.role == Role::Passive && path.is_announced && path.state != PathState::Live
        };
        let has_enough = match self.config.is_required {
            true => joined > 1 || (joined > 0 && self.paths.iter().any(has_come_and_gone)),
            false => joined > 0 || self.paths.iter().any(needs_no_join),
        };
        if self.phase == Phase::Starting && has_enough {
            self.phase = Phase::Running;
            io.notify(ConnectionEvent::Established(Vec::new()));
        }
        if self.wants_one_path() {
            return;
        }
        let counts =
            |(number, pair): &(usize, &RailPair)| pair.is_rejoining || self.is_pair_up(*number);
        let has_several = self.rail_pairs.iter().enumerate().filter(counts).count() > 1;
        let is_unexplained =
            |path: &Path| path.peer_close.is_some() || Self::loss_expiry(path).is_some();
        let may_be_ending = self.paths.iter().any(is_unexplained);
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
