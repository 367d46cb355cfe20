//! Notices that a path has stopped working, and accounts for its loss. See "Detecting a failure" in
//! `docs/protocol.md`.
//!
//! A *suspect* path has lost its control QP, but its data QP is left to retry as a plain
//! connection's would, until `drain` has agreed with the peer to give it up.

use super::{
    Engine, FLUSH_EXPLANATION_WAIT, Flow, Guard, Io, PathNews, Role,
    path::{Loss, MIN_CHUNK, Part, Path, PathState, WorkRequest},
};
use crate::multipath::wire::{Features, PathId};
use std::time::Duration;

/// The rate, in bytes a second, below which a path that has not been measured counts as stalled.
const SLOWEST_RATE: f64 = 1e6;
/// How many times slower than it was measured a path may be before it counts as stalled.
const SLOWDOWN: f64 = 4.0;
/// How many times `path_timeout` a path may stall while other connections' data moves on its rails.
const CONGESTED_TIMEOUTS: u32 = 8;
/// How often `path_timeout` is doubled for an op that is lost with one path after another.
const MAX_DOUBLINGS: usize = 4;
/// The beats of silence after which a lazy connection joins its other paths. By then even suppressed
/// work has given a completion.
const JOINING_BEATS: u32 = 4;

const STALLED: &str = "its data is not acknowledged, though heartbeats are. Does a switch drop large \
                       packets? Check the MTU";
const NO_LARGE_PACKETS: &str =
    "large heartbeats are not acknowledged. Is the rail up? Check the MTU of every switch";

impl Engine {
    /// Takes a sign that a path has failed, which its data QP may yet outlive.
    pub(super) fn suspect_path(&mut self, io: &mut impl Io, index: usize, why: &'static str) {
        let path = &self.paths[index];
        // With no control QP, the first path is all that the connection has and can get.
        let is_only = path.id == PathId::FIRST && !path.is_joined;
        if path.state != PathState::Live || self.role == Role::Plain || is_only {
            return;
        }
        // The join proves that the peer has connected the data QP, even if that QP's established
        // event has not arrived yet.
        if path.id == PathId::FIRST && !path.has_data {
            self.on_data_established(io, index);
        }
        if !self.paths[index].is_in_use() || !self.peer_features.contains(Features::DRAINS) {
            return self.lose_path(io, index, why);
        }
        self.note_loss(io, index, why);
        self.paths[index].close_control(io);
        self.check_peer_close(io);
    }

    /// Takes the news that a path's data has not been acknowledged for `path_timeout`. A full queue
    /// looks the same, so the path is kept unless a trusted one is not waiting too.
    pub(super) fn handle_stall(&mut self, io: &mut impl Io, index: usize) {
        self.need_paths(io);
        let is_better = |(other, path): (usize, &Path)| {
            other != index
                && self.is_trusted(path)
                && !path.is_silent_for(self.config.heartbeat_interval)
        };
        let path = &self.paths[index];
        let timeout = self.config.path_timeout();
        let is_congested =
            path.silence.is_some_and(|silence| silence < CONGESTED_TIMEOUTS * timeout)
                && self.has_progress_within(io, path, timeout / 2)
                && self.peer_features.contains(Features::DRAINS);
        if !is_congested && self.paths.iter().enumerate().any(is_better) {
            self.suspect_path(io, index, STALLED);
        }
    }

    /// Records the first sign of a path's failure. It is not counted yet, because a disconnect
    /// begins with the same signs.
    pub(super) fn note_loss(&mut self, io: &mut impl Io, index: usize, why: &'static str) {
        let now = io.now();
        let was_up = self.is_up(index);
        let path = &mut self.paths[index];
        if path.loss.is_some() || path.drain.is_some_and(|drain| drain.is_planned) {
            return;
        }
        let pair = &mut self.rail_pairs[usize::from(path.id.rail_pair)];
        pair.back_off(now, path.step_started, path.is_joined);
        let why = if path.trial.is_some_and(|trial| trial.heartbeats_due > 0) {
            NO_LARGE_PACKETS
        } else {
            why
        };
        let is_news = was_up || path.trial.is_some();
        path.loss = Some(Loss { since: now, why, was_up, is_confirmed: !is_news });
        if is_news {
            path.trial = None;
            pair.demote(now, self.config.longest_demotion);
            if Guard::DisconnectIsNoFailover.is_off() {
                self.confirm_loss(io, index);
            }
        } else {
            log::debug!("no path to {}: {why}", pair.join_address.address);
            pair.traffic.errors += 1;
        }
    }

    /// Counts and logs a path's loss, now that the connection has outlived it.
    pub(super) fn confirm_loss(&mut self, io: &mut impl Io, index: usize) {
        let host = self.peer_host();
        let path = &mut self.paths[index];
        let Some(loss) = path.loss.as_mut().filter(|loss| !loss.is_confirmed) else { return };
        loss.is_confirmed = true;
        let pair = &mut self.rail_pairs[usize::from(path.id.rail_pair)];
        let address = pair.join_address.address;
        let Loss { since, why, .. } = *loss;
        pair.why_down = Some(why);
        if loss.was_up {
            io.log_news(pair.rail, address, PathNews::Lost { since, why });
            pair.traffic.failovers += 1;
            io.report_loss(pair.rail, host);
        } else {
            io.log_news(pair.rail, address, PathNews::Demoted { wait: pair.demotion, why });
        }
        pair.lost_since = Some(loss.since);
        pair.traffic.errors += 1;
        io.remember(pair.rail, address, pair.findings);
        self.notify_path_count(io);
    }

    /// Logs the return of each pair that had failed, and is up again.
    pub(super) fn report_returns(&mut self, io: &mut impl Io) {
        for number in 0..self.rail_pairs.len() {
            if self.rail_pairs[number].why_down.is_some() && self.is_pair_up(number) {
                let pair = &mut self.rail_pairs[number];
                pair.why_down = None;
                io.log_news(pair.rail, pair.join_address.address, PathNews::Returned);
            }
        }
    }

    /// Fails the path of a pair of rails on purpose, to test the failover. Where both devices can
    /// report what has landed, its QP is stopped with no warning to the peer.
    pub fn fail_on_purpose(&mut self, io: &mut impl Io, pair: usize) {
        const WHY: &str = "`datrail check` has failed it";
        let is_meant = |path: &Path| usize::from(path.id.rail_pair) == pair && path.is_healthy();
        let Some(index) = self.paths.iter().position(is_meant) else { return };
        let path = &self.paths[index];
        let is_exact = path.peer_info.is_some_and(|info| info.traits.can_report)
            && path.data.is_some_and(|qp_id| io.traits(qp_id).can_report);
        if is_exact { self.lose_path(io, index, WHY) } else { self.suspect_path(io, index, WHY) }
    }

    /// When the loss of `path` is confirmed without a word from the peer.
    pub(super) fn loss_expiry(path: &Path) -> Option<Duration> {
        path.loss.filter(|loss| !loss.is_confirmed).map(|loss| loss.since + FLUSH_EXPLANATION_WAIT)
    }

    pub(super) fn confirm_losses(&mut self, io: &mut impl Io) {
        for index in 0..self.paths.len() {
            if Self::loss_expiry(&self.paths[index]).is_some_and(|expiry| expiry <= io.now()) {
                self.confirm_loss(io, index);
            }
        }
    }

    /// At each beat, acts on the silence of a path that is in use.
    pub(super) fn review_path(&mut self, io: &mut impl Io, index: usize) {
        // A planned drain loses its control QP when the peer quiesces, but a report then follows on
        // another path.
        if !self.paths.iter().any(Path::is_healthy)
            && let Some(drain) = self.paths[index].drain.as_mut().filter(|drain| drain.is_planned)
        {
            drain.is_planned = false;
            self.suspect_path(io, index, "its control QP has failed");
        }
        let beat = self.config.heartbeat_interval;
        if self.paths[index].is_silent_for(JOINING_BEATS * beat) {
            self.need_paths(io);
        }
        let path = &self.paths[index];
        // A path with no control QP has no heartbeats, so its data QP has to show that it works.
        let is_doubted = path.holds_receives
            && match path.loss {
                Some(_) => !self.config.waits_when_idle,
                None => path.is_suspended && !self.wants_one_path(),
            };
        // The request may have ended while the program polls only memory, or another EVD.
        if path.is_silent_for(beat) || is_doubted {
            io.poll_requests();
        }
        if path.is_silent_for(2 * beat) || (is_doubted && path.silence.is_none()) {
            self.elicit_completion(io, index);
        }
        if self.is_overdue(index) {
            // A message may only be waiting for a receive. The control QP then tries large packets.
            let may_be_rnr = self.paths[index].wrs.iter().any(|wr| wr.fills_a_receive());
            match may_be_rnr {
                true => _ = self.send_large_heartbeats(io, index),
                false => self.handle_stall(io, index),
            }
        }
    }

    /// Whether a path has been silent for `path_timeout` beyond the time that its next completion
    /// could take. Each failure of its oldest op doubles the timeout, in case the rail is only slow
    /// and no other can carry that op.
    fn is_overdue(&self, index: usize) -> bool {
        let path = &self.paths[index];
        let oldest = path.wrs.iter().find_map(|wr| wr.op);
        let oldest = oldest.and_then(|number| self.ops.get((number - self.first_op) as usize));
        let failures = oldest.and_then(|op| op.failures.as_ref()).map_or(0, |it| it.count);
        let timeout = self.config.path_timeout() * (1 << failures.min(MAX_DOUBLINGS));
        let excess = path.silence.unwrap_or_default().saturating_sub(timeout);
        self.config.times_data_qps
            && path.is_healthy()
            && excess.as_secs_f64() > self.time_to_completion(path, SLOWDOWN)
    }

    /// The seconds that the work up to a path's next completion takes, if the path is `slowdown`
    /// times slower than it was measured.
    pub(super) fn time_to_completion(&self, path: &Path, slowdown: f64) -> f64 {
        let pair = self.pair_of(path);
        let rates =
            [Flow::Out, Flow::In].into_iter().filter_map(|flow| pair.speed(flow).striped.get());
        let rate = rates.reduce(f64::min).map_or(SLOWEST_RATE, |rate| rate / slowdown);
        let is_silent = |wr: &&WorkRequest| {
            let op = wr.op.and_then(|number| self.ops.get((number - self.first_op) as usize));
            wr.part != Part::PlacementRead
                && op.is_none_or(|op| !op.is_signalled() && op.length < MIN_CHUNK)
        };
        let silent = path.wrs.iter().take_while(is_silent).count();
        let mut bytes: usize = path.wrs.iter().take(silent + 1).map(|wr| wr.range.len()).sum();
        if silent == path.wrs.len() && path.data == Some(self.direct.qp_id) {
            bytes += self.direct.bytes_until_completion();
        }
        bytes as f64 / rate
    }

    /// Makes sure that a completion will come once a path's work is done, since that may be
    /// unsignalled.
    pub(super) fn elicit_completion(&mut self, io: &mut impl Io, index: usize) {
        if self.paths[index].data == Some(self.direct.qp_id) {
            self.adopt_direct();
        }
        let path = &self.paths[index];
        if path.is_joined && !path.ends_with_placement_read() && self.has_room(path) {
            self.post_placement_read(io, index, None);
        }
    }
}
