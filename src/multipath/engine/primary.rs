//! Chooses the primary path: after a failover, and whenever a better one than the current is up.
//! See "Moving the primary path" in `docs/protocol.md`.

use super::{
    Config, Engine, Flow, Guard, Io, Primary, Role,
    path::{Path, PathState},
    rail_pair::{RailPair, Trust},
};
use crate::multipath::wire::{Features, Message, PathId};
use std::time::Duration;

/// A pair must be measured this many times as fast as the primary path's to replace it.
const MEASURED_MARGIN: f64 = 1.5;
/// The same for link speeds, which are exact.
const LINK_MARGIN: f64 = 1.1;
/// The IAs' own rails get the primary path back if they are measured at this share of its rate.
const OWN_RAIL_SHARE: f64 = 0.8;
/// The pause after a move. It doubles with each move that soon follows another.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// How long one connection's choice holds for the others to that host.
const CHOICE_MEMORY: Duration = Duration::from_secs(60);

/// Where this side wants the primary path.
#[derive(Default)]
pub struct Preference {
    /// The number of the pair. `None` stands for that of the IAs' own rails.
    pair: Option<u8>,
    /// This side, and not the peer, has chosen `pair`.
    is_own_choice: bool,
    /// The pair that the last round of trials has found better. Two rounds in a row must agree.
    candidate: Option<u8>,
    /// The sequence number of a `Prefer` of this side's. The move begins once it is acknowledged,
    /// so that a stopped peer never leaves this side without a primary path.
    asked: Option<u32>,
    last_move: Duration,
    pause: Duration,
    /// The program has posted an atomic, a send or a receive that only rail 0 can carry.
    pub needs_own_rail: bool,
    /// The IA's connections are to differ in their choice.
    is_spread: bool,
}

impl Preference {
    /// Takes the news that a pair can never hold the primary path.
    pub fn forget(&mut self, pair: u8) {
        self.pair.take_if(|preferred| *preferred == pair);
    }
}

impl Engine {
    fn preferred_pair(&self) -> Option<u8> {
        let own = || self.rail_pairs.iter().position(|pair| pair.is_own()).map(|pair| pair as u8);
        self.preference.pair.or_else(own)
    }

    /// Whether the primary path is on another pair than the preferred one.
    pub(super) fn is_displaced(&self) -> bool {
        let current = self.primary.map(|primary| primary.path.rail_pair);
        self.preferred_pair().is_some_and(|pair| Some(pair) != current)
    }

    /// Whether both ends of `path` can reach their receives. An SRQ serves one device only.
    pub(super) fn can_be_primary(&self, path: &Path) -> bool {
        let may_lack = self.peer_features.contains(Features::SHARED_RECEIVES | Features::DRAINS);
        Guard::PrimaryHasReceives.is_off()
            || (self.config.has_receives_on(path.rail)
                && path.peer_info.map_or(!may_lack, |info| !info.lacks_receives))
    }

    /// The index of the pair's path, if that could become the primary path of its own merit.
    fn trusted_path_of(&self, pair: u8) -> Option<usize> {
        let is_fit = |path: &Path| self.is_trusted(path) && self.can_be_primary(path);
        self.paths.iter().position(|path| path.id.rail_pair == pair && is_fit(path))
    }

    /// With `primary=spread`, the active side prefers the next in turn of the pairs whose link is as
    /// fast as that of rail 0.
    pub(super) fn spread(&mut self, io: &mut impl Io) {
        let Config { rails, spreads: true, .. } = &self.config else { return };
        let is_fit = |pair: &RailPair| {
            let rail = &rails[usize::from(pair.rail)];
            rail.is_running
                && self.config.has_receives_on(pair.rail)
                && f64::from(rail.megabits) * LINK_MARGIN >= f64::from(rails[0].megabits)
        };
        let fit: Vec<u8> =
            (0..).zip(&self.rail_pairs).filter(|(_, pair)| is_fit(pair)).map(|it| it.0).collect();
        if self.peer_features.contains(Features::SPREADING | Features::DRAINS) && !fit.is_empty() {
            let pair = fit[io.next_turn() as usize % fit.len()];
            self.take_spread(pair);
            self.channel.send(Message::Spread(pair));
        }
    }

    pub(super) fn take_spread(&mut self, pair: u8) {
        if self.role == Role::Passive {
            self.make_room_for_pair(pair.into());
        }
        if usize::from(pair) < self.rail_pairs.len() && !self.preference.needs_own_rail {
            self.preference.is_spread = true;
            self.preference.pair = Some(pair);
        }
    }

    /// How many times as fast as the primary path's pair another was measured, outbound.
    fn measured_gain(&self, primary: &Path, pair: u8) -> Option<f64> {
        let rate = self.rail_pairs[usize::from(pair)].speed(Flow::Out).striped.get()?;
        Some(rate / self.pair_of(primary).speed(Flow::Out).striped.get()?)
    }

    /// At a heartbeat of a connection that is in use, asks for the primary path to move if the
    /// preferred pair is back, or if a pair that has not been measured has a faster link.
    pub(super) fn review_primary(&mut self, io: &mut impl Io) {
        let Some(primary) = self.primary_index().map(|index| &self.paths[index]) else { return };
        let current = primary.id.rail_pair;
        let has_faster_link = |&pair: &u8| {
            let [ours, theirs] =
                [current, pair].map(|it| self.rail_pairs[usize::from(it)].megabits);
            self.config.measures
                && ours > 0
                && f64::from(theirs) > f64::from(ours) * LINK_MARGIN
                && self.measured_gain(primary, pair).is_none_or(|gain| gain > LINK_MARGIN)
        };
        let is_fit = |&pair: &u8| {
            let gain = self.measured_gain(primary, pair);
            pair != current
                && self.trusted_path_of(pair).is_some()
                && (self.preference.needs_own_rail
                    || gain.is_none_or(|it| it * MEASURED_MARGIN > 1.0))
        };
        let trusted =
            (0..self.rail_pairs.len() as u8).filter(|&it| self.trusted_path_of(it).is_some());
        let fastest = trusted.max_by_key(|&pair| self.rail_pairs[usize::from(pair)].megabits);
        if let Some(pair) = self.preferred_pair().filter(is_fit) {
            self.ask_for_move(io, pair);
        } else if let Some(pair) = fastest.filter(has_faster_link) {
            self.choose_pair(io, pair);
        } else if let Some(pair) = self.chosen_elsewhere(io).filter(|&pair| pair != current) {
            self.choose_pair(io, pair);
        }
    }

    /// The pair that another connection to the peer's host has lately measured to be the best.
    /// Thousands of connections could not each have their turn at trials.
    fn chosen_elsewhere(&self, io: &impl Io) -> Option<u8> {
        let chosen = |(pair, number): (&RailPair, u8)| {
            Some((io.recall(pair.rail, pair.join_address.address)?.chosen?, number))
        };
        let (time, pair) = self.rail_pairs.iter().zip(0..).filter_map(chosen).max()?;
        let is_news = !self.preference.is_spread
            && time > self.preference.last_move
            && io.now() < time + CHOICE_MEMORY;
        (is_news && self.trusted_path_of(pair).is_some()).then_some(pair)
    }

    /// After a round of trials, chooses a pair that has proved better than the primary path's.
    /// Returns whether another round is needed to confirm one.
    pub(super) fn review_speeds(&mut self, io: &mut impl Io) -> bool {
        let Some(primary) = self.primary_index().map(|index| &self.paths[index]) else {
            return false;
        };
        let others = (0..self.rail_pairs.len() as u8)
            .filter(|&pair| pair != primary.id.rail_pair && self.trusted_path_of(pair).is_some());
        let gains = others.filter_map(|pair| Some((pair, self.measured_gain(primary, pair)?)));
        let is_better = |&(pair, gain): &(u8, f64)| {
            let other = &self.rail_pairs[usize::from(pair)];
            let may_return = self.preference.is_own_choice
                && other.is_own()
                && other.megabits >= self.pair_of(primary).megabits;
            gain > if may_return { OWN_RAIL_SHARE } else { MEASURED_MARGIN }
        };
        let best = gains.filter(is_better).max_by(|a, b| a.1.total_cmp(&b.1)).map(|(pair, _)| pair);
        let before = std::mem::replace(&mut self.preference.candidate, best);
        if let Some(pair) = best.filter(|_| best == before) {
            let chosen = &mut self.rail_pairs[usize::from(pair)];
            chosen.findings.chosen = Some(io.now());
            io.remember(chosen.rail, chosen.join_address.address, chosen.findings);
            self.choose_pair(io, pair);
        }
        best.is_some()
    }

    fn choose_pair(&mut self, io: &mut impl Io, pair: u8) {
        if self.primary_index().is_some_and(|primary| !self.must_stay_on(io, primary))
            && self.ask_for_move(io, pair)
        {
            self.preference.is_own_choice = true;
        }
    }

    /// Returns whether it has asked. An earlier release would not wait for its atomics, so with one
    /// the primary path moves only when it fails.
    fn ask_for_move(&mut self, io: &impl Io, pair: u8) -> bool {
        let now = io.now();
        let preference = &mut self.preference;
        let is_due = self.peer_features.contains(Features::DRAINS)
            && preference.asked.is_none()
            && now >= preference.last_move + preference.pause;
        if is_due {
            let is_restless = now < preference.last_move + 4 * preference.pause + 10 * FIRST_PAUSE;
            let pause = if is_restless { 2 * preference.pause } else { Duration::ZERO };
            preference.pause = pause.max(FIRST_PAUSE).min(self.config.longest_demotion);
            preference.last_move = now;
            preference.pair = Some(pair);
            preference.candidate = None;
            let message = Message::Prefer { rail_pair: pair, is_needed: false };
            preference.asked = Some(self.channel.send(message));
            self.need_paths(io);
        }
        is_due
    }

    /// If both sides ask at once, the active side's choice holds.
    pub(super) fn take_preference(&mut self, io: &impl Io, pair: u8, is_needed: bool) {
        if is_needed {
            self.insist_on_own_rail(io);
        }
        let is_overruled = self.role != Role::Passive && self.preference.asked.is_some();
        if usize::from(pair) < self.rail_pairs.len()
            && !is_overruled
            && !self.preference.needs_own_rail
        {
            self.preference.is_own_choice &= self.preferred_pair() == Some(pair);
            self.preference.pair = Some(pair);
        }
    }

    /// Starts to drain the primary path, once the peer has acknowledged the request to move it.
    pub(super) fn start_move(&mut self, io: &impl Io) {
        if self.preference.asked.take_if(|number| self.channel.is_acknowledged(*number)).is_none() {
            return;
        }
        let is_wanted = |path: &Path| {
            let is_needed = self.preference.needs_own_rail && path.is_healthy();
            Some(path.id.rail_pair) == self.preferred_pair()
                && self.can_be_primary(path)
                && (is_needed || self.is_trusted(path))
        };
        if let Some(primary) = self.primary_index()
            && let Some(next) = self.paths.iter().position(is_wanted)
            && next != primary
            && self.paths[primary].is_in_use()
        {
            log::info!(
                "the primary path moves to {}",
                self.pair_of(&self.paths[next]).join_address.address
            );
            self.start_drain(io, primary, self.paths[primary].loss.is_none());
        }
    }

    /// Whether `paths[index]` holds receives or sends that no other rail's device could carry.
    pub(super) fn must_stay_on(&mut self, io: &mut impl Io, index: usize) -> bool {
        let path = &self.paths[index];
        if path.rail != 0 || !path.holds_receives {
            return false;
        }
        self.account();
        let mut others = self.paths.iter().filter(|other| other.is_healthy() && other.rail != 0);
        self.preference.needs_own_rail
            || others.any(|other| !self.receives.iter().all(|it| it.has_keys(io, other.rail)))
    }

    /// Whether a drain of `paths[index]` would move the primary path to no purpose, because this side
    /// chooses the next and does not trust the pair that the peer prefers.
    pub(super) fn is_move_futile(&self, index: usize) -> bool {
        let path = &self.paths[index];
        self.role != Role::Passive
            && path.holds_receives
            && self.is_trusted(path)
            && self.preferred_pair().and_then(|pair| self.trusted_path_of(pair)).is_none()
    }

    /// Has the primary path return to the IAs' own rails once they are trusted, and stay there.
    pub(super) fn prefer_own_rail(&mut self) {
        self.preference.needs_own_rail = true;
        self.preference.pair = None;
    }

    /// As `prefer_own_rail`, but ends their demotion. Returns their pair, if its path is up.
    fn insist_on_own_rail(&mut self, io: &impl Io) -> Option<u8> {
        self.prefer_own_rail();
        let is_own = |path: &&Path| path.is_healthy() && self.pair_of(path).is_own();
        let own = self.paths.iter().find(is_own)?.id.rail_pair;
        let pair = &mut self.rail_pairs[usize::from(own)];
        if !pair.is_trusted() {
            pair.trust = Trust::Trusted(io.now());
        }
        Some(own)
    }

    /// Asks for the primary path to return to the IAs' own rails, demoted or not, for a send or
    /// receive whose region no other device has.
    pub(super) fn return_to_own_rail(&mut self, io: &impl Io) {
        if let Some(rail_pair) = self.insist_on_own_rail(io)
            && self.primary_index().is_some_and(|it| self.paths[it].next_drain <= io.now())
        {
            self.need_paths(io);
            let message = Message::Prefer { rail_pair, is_needed: true };
            self.preference.asked.get_or_insert_with(|| self.channel.send(message));
        }
    }

    /// The active side's choice among the paths that are up.
    fn best_path(&self) -> Option<&Path> {
        let preferred = self.preferred_pair();
        let merit = |path: &Path| {
            let pair = self.pair_of(path);
            (
                pair.is_trusted(),
                !self.is_withdrawn(path) || (pair.is_own() && self.preference.needs_own_rail),
                // Among demoted pairs, that which has failed least often.
                std::cmp::Reverse(if pair.is_trusted() { Duration::ZERO } else { pair.demotion }),
                Some(path.id.rail_pair) == preferred,
                self.striped_rate(path, Flow::Out) as u64,
                std::cmp::Reverse(path.id.rail_pair),
            )
        };
        let is_fit =
            |path: &&Path| path.is_healthy() && path.drain.is_none() && self.can_be_primary(path);
        self.paths.iter().filter(is_fit).max_by_key(|path| merit(path))
    }

    /// Takes the active side's choice. If that path has been lost on this side, the active side will
    /// hear of it and choose again.
    pub(super) fn take_primary(&mut self, id: PathId) {
        self.primary = None;
        let Some(index) = self.path_with_id(id) else { return };
        match self.paths[index].state {
            PathState::Live => self.primary = Some(Primary { path: id, is_agreed: true }),
            _ => self.decline_primary(index),
        }
    }

    /// Lets the active side give up a chosen path that was lost before it had this side's receives.
    /// The report would do that too, but a device that has died may hold it up for `reconnect_timeout`.
    pub(super) fn decline_primary(&mut self, index: usize) {
        let path = &self.paths[index];
        if self.role == Role::Passive
            && self.peer_features.contains(Features::DRAINS)
            && matches!(path.state, PathState::Quiescing { .. })
            && path.loss.is_some()
            && !path.holds_receives
        {
            self.channel.send(Message::Quiet { path: path.id, is_planned: false });
        }
    }

    /// Moves the receives to the new primary path, and tells the peer. If there is none, the active
    /// side first chooses one.
    pub(super) fn settle_primary(&mut self, io: &mut impl Io) {
        // Until the old primary path is quiesced, it may still fill a receive.
        let may_fill = |path: &Path| match path.state {
            PathState::Live => true,
            PathState::Quiescing { .. } => Guard::ReceivesAwaitDrain.is_on(),
            PathState::Quiesced { .. } => false,
        };
        if !self.is_multipath() || self.paths.iter().any(|it| it.holds_receives && may_fill(it)) {
            return;
        }
        if self.primary.is_none() && matches!(self.role, Role::Active(_)) {
            // Queues `PathLost` for the old primary path, which the passive side must get before
            // `SetPrimary`.
            self.reap_paths(io);
            self.primary = self.best_path().map(|path| Primary { path: path.id, is_agreed: false });
        }
        let Some(index) = self.primary.and_then(|primary| self.path_with_id(primary.path)) else {
            return;
        };
        let path = &mut self.paths[index];
        // The peer may choose a path before this side's worker has returned from accepting it.
        if path.state != PathState::Live || path.awaits_driver {
            return;
        }
        path.holds_receives = true;
        self.channel.send(if self.role == Role::Passive {
            Message::PrimaryReady(path.id)
        } else {
            Message::SetPrimary(path.id)
        });
        self.post_receives(io, index);
    }
}
