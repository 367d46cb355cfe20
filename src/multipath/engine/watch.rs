//! Watches a connection's paths while it has work, and lets an idle one send nothing. See
//! "Detecting a failure" in `docs/protocol.md`.
//!
//! A *check* looks at the progress of each data QP. A *beat* is the first check of each heartbeat
//! interval. Between beats, checks run only while a second path could take over.

use super::{Engine, Io, path::Path};
use crate::multipath::wire::Features;
use std::{mem, time::Duration};

const CHECKS_PER_BEAT: u32 = 10;
/// Each working connection of the IA adds this to the interval of checks, which bounds their rate.
const CHECK_SPACING: Duration = Duration::from_micros(200);
/// The fewest checks at which a path must be silent while another answers.
const SILENT_CHECKS: u32 = 2;
/// A completion is not missed until this many times the time that its path's rate predicts.
const COMPLETION_MARGIN: f64 = 1.5;

const QUIET: &str = "it is silent while another path answers";

/// When any of the IA's connections last heard from a peer's address on a rail.
#[derive(Clone, Copy, Debug, Default)]
pub struct Liveness {
    /// A control QP or a data QP got an answer.
    pub answer: Option<Duration>,
    /// A data QP completed work.
    pub progress: Option<Duration>,
}

#[derive(Default)]
pub(super) struct Watch {
    /// `None` while nothing needs watching.
    pub next_check: Option<Duration>,
    /// The time that the next check stands for, however late it runs.
    interval: Duration,
    /// The number of the heartbeat interval of the last beat.
    beat: u128,
    /// The program has requests outstanding, or has posted one since the beat before the last.
    pub is_working: bool,
    /// The sequence number of the next request, at the last check and at the last beat.
    posted_at_check: u32,
    posted_at_beat: u32,
    /// The checks since the program last posted, or a data QP last completed work.
    uneventful_checks: u32,
}

impl Engine {
    pub fn is_working(&self) -> bool {
        self.watch.is_working
    }

    /// Takes the news that the program is posting a request.
    pub(super) fn note_work(&mut self, io: &mut impl Io) {
        if self.is_multipath() && !mem::replace(&mut self.watch.is_working, true) {
            self.plan_check(io);
            self.resume_work(io);
        }
    }

    /// Sends a heartbeat on every path, because another connection to the peer's host has lost one
    /// or has stopped watching them.
    pub fn check_paths(&mut self, io: &mut impl Io) {
        if self.is_multipath() && !self.is_ending() {
            self.send_heartbeats(io, |_, _, _| true);
            self.start_watching(io);
        }
    }

    pub(super) fn start_watching(&mut self, io: &impl Io) {
        if self.watch.next_check.is_none() {
            self.plan_check(io);
        }
    }

    /// Whether something is outstanding that a silent rail could hold up.
    pub(super) fn needs_watching(&self) -> bool {
        // An earlier release gets the heartbeats that it has always had.
        let is_earlier = !self.peer_features.contains(Features::DRAINS);
        let is_unsettled = |path: &Path| {
            let is_in_doubt = path.loss.is_some()
                || path.drain.is_some()
                || !path.wrs.is_empty()
                || (path.is_suspended && !self.wants_one_path());
            (path.is_in_use() && is_in_doubt)
                || path.has_refused_message
                || (is_earlier && path.has_control)
        };
        let has_news = self.has_news_for_peer() && self.paths.iter().any(|path| path.is_joined);
        self.watch.is_working || has_news || self.paths.iter().any(is_unsettled)
    }

    /// Checks fall on multiples of their interval, so that one wake-up serves many connections.
    fn plan_check(&mut self, io: &impl Io) {
        let beat = self.config.heartbeat_interval;
        let has_spare = self.peer_features.contains(Features::DRAINS)
            && self.paths.iter().filter(|path| path.is_in_use()).count() > 1;
        let shortest = beat / CHECKS_PER_BEAT;
        let steps = match self.watch.is_working && has_spare {
            true => (CHECK_SPACING * io.working_connections()).div_duration_f32(shortest) as u32,
            false => CHECKS_PER_BEAT,
        };
        let interval = if steps < CHECKS_PER_BEAT { shortest * steps.max(1) } else { beat };
        let now = io.now();
        let elapsed = Duration::from_nanos((now.as_nanos() % interval.as_nanos()) as u64);
        self.watch.interval = interval;
        self.watch.next_check = Some(now + interval - elapsed);
    }

    pub(super) fn check(&mut self, io: &mut impl Io) {
        let end = self.direct.end();
        let has_posted = mem::replace(&mut self.watch.posted_at_check, end) != end;
        let mut has_moved = false;
        for index in 0..self.paths.len() {
            if self.paths[index].is_in_use() {
                has_moved |= self.note_progress(io, index, has_posted);
            }
        }
        let watch = &mut self.watch;
        watch.uneventful_checks =
            if has_posted || has_moved { 0 } else { watch.uneventful_checks.saturating_add(1) };
        self.leave_silent_paths(io);
        let beat = io.now().as_nanos() / self.config.heartbeat_interval.as_nanos();
        let is_beat = mem::replace(&mut self.watch.beat, beat) != beat;
        if is_beat && !self.beat(io) {
            self.watch.next_check = None;
            return self.release_memory();
        }
        if self.is_probe_due(io) {
            self.send_heartbeats(io, |_, _, _| true);
        } else if is_beat {
            // A rail that carries other work needs no heartbeat, and a full queue might drop one.
            let is_shared = io.working_connections() > 1
                && !self.has_news_for_peer()
                && self.peer_features.contains(Features::DRAINS);
            let interval = self.config.heartbeat_interval;
            self.send_heartbeats(io, |engine, io, path| {
                !is_shared
                    || path.has_refused_message
                    || !engine.has_progress_within(io, path, interval)
            });
        }
        self.plan_check(io);
    }

    /// Returns whether the connection is still to be watched.
    fn beat(&mut self, io: &mut impl Io) -> bool {
        let end = self.direct.end();
        self.watch.is_working = mem::replace(&mut self.watch.posted_at_beat, end) != end
            || self.direct.outstanding() > 0
            || !self.ops.is_empty();
        for index in 0..self.paths.len() {
            if self.paths[index].is_in_use() {
                self.review_path(io, index);
            }
        }
        self.plan_trials(io);
        self.review_load(io);
        let has_standing_paths = !self.is_lazy() && self.paths.iter().any(|path| path.is_joined);
        self.needs_watching() || (has_standing_paths && io.is_watcher(self.peer_host()))
    }

    /// Returns whether the path's data QP has completed work since the last check.
    fn note_progress(&mut self, io: &mut impl Io, index: usize, has_posted: bool) -> bool {
        let path = &mut self.paths[index];
        let is_direct = path.data == Some(self.direct.qp_id);
        let records = if is_direct { self.direct.outstanding() } else { 0 };
        let is_waiting = records > 0 || !path.wrs.is_empty();
        // Records become work requests when they are adopted, which is no progress.
        let oldest_record = path.wrs.is_empty().then(|| self.direct.end().wrapping_sub(records));
        let before = mem::replace(&mut path.record_at_check, oldest_record.filter(|_| records > 0));
        let has_moved = mem::replace(&mut path.retired_at_check, path.wrs_retired)
            != path.wrs_retired
            || (before.is_some() && oldest_record.is_some_and(|it| Some(it) != before))
            || (is_direct && has_posted && !is_waiting && self.ops.is_empty());
        path.silence = match path.silence {
            Some(silence) if is_waiting && !has_moved => Some(silence + self.watch.interval),
            _ => is_waiting.then_some(Duration::ZERO),
        };
        path.has_answered |= has_moved;
        if path.loss.is_some() && has_moved {
            self.unreachable_since = None;
            self.stuck_since = self.stuck_since.filter(|_| self.awaits_path);
        }
        if path.has_answered {
            let address = self.rail_pairs[usize::from(path.id.rail_pair)].join_address.address;
            io.note_answer(path.rail, address, has_moved);
        }
        has_moved
    }

    /// Whether any connection's data has lately moved between the rails of `path`.
    pub(super) fn has_progress_within(&self, io: &impl Io, path: &Path, time: Duration) -> bool {
        let progress = io.liveness(path.rail, self.pair_of(path).join_address.address).progress;
        progress.is_some_and(|progress| io.now() < progress + time)
    }

    /// Whether to send heartbeats ahead of the next beat. A data QP that stays silent on a path that
    /// answers has only suppressed work or an RNR, so those become rarer.
    fn is_probe_due(&self, io: &impl Io) -> bool {
        let checks = self.watch.uneventful_checks;
        let has_reason = |path: &Path| {
            path.is_in_use()
                && path.loss.is_none()
                && path.is_silent_for(self.watch.interval)
                && (checks == 0 || checks.is_power_of_two() || path.lacks_answer())
                && (io.working_connections() <= 1
                    || !self.has_progress_within(io, path, self.watch.interval / 2))
        };
        self.paths.iter().any(has_reason)
    }

    /// Suspects each path on which neither QP has had an answer, for a time in which another path
    /// has. A peer that is stopped, or a pause of this process, silences all paths alike.
    fn leave_silent_paths(&mut self, io: &mut impl Io) {
        if !self.peer_features.contains(Features::DRAINS) {
            return;
        }
        for index in 0..self.paths.len() {
            let path = &self.paths[index];
            // A demoted path has none of the program's work, unless no other can take that.
            let is_silent = path.is_in_use()
                && self.is_up(index)
                && path.loss.is_none()
                && path.is_silent_for(self.watch.interval)
                && path.lacks_answer()
                && !path.has_answered;
            let answers = |other: &&Path| other.is_healthy() && other.has_answered;
            let answering = self.paths.iter().filter(answers).max_by_key(|it| self.is_trusted(it));
            if !is_silent {
                self.paths[index].unanswered = Duration::ZERO;
            } else if let Some(answering) = answering {
                let limit = self.silence_limit(io, index, answering);
                let path = &mut self.paths[index];
                path.unanswered += self.watch.interval;
                if path.unanswered >= limit {
                    #[cfg(test)]
                    {
                        self.has_left_silent_path = true;
                    }
                    // If the rail is only slow, its next answer must not come too late again.
                    self.rail_pairs[usize::from(self.paths[index].id.rail_pair)]
                        .note_answer_time(limit.min(self.config.path_timeout()));
                    self.suspect_path(io, index, QUIET);
                }
            }
        }
        for path in &mut self.paths {
            path.has_answered = false;
        }
    }

    /// How long `paths[index]` may leave its heartbeats unanswered while `answering` answers.
    fn silence_limit(&self, io: &impl Io, index: usize, answering: &Path) -> Duration {
        let path = &self.paths[index];
        if !self.config.rails[usize::from(path.rail)].is_running {
            return Duration::ZERO;
        }
        let least = match path.has_control {
            true => self.config.heartbeat_interval / CHECKS_PER_BEAT * SILENT_CHECKS,
            // A control QP that is being connected takes longer to answer.
            false => self.config.heartbeat_interval,
        };
        let limit = least.max(self.watch.interval * SILENT_CHECKS);
        let limit = limit.max(2 * self.pair_of(path).answer_time);
        let is_in_time = path.silence.unwrap_or_default().as_secs_f64()
            < COMPLETION_MARGIN * self.time_to_completion(path, 1.0);
        // Heartbeats wait in the same queues as the data of this connection, and of others.
        let may_be_queued = is_in_time
            || self.has_progress_within(io, path, limit)
            || path.data.and_then(|qp_id| io.time_since_ack(qp_id)).is_some_and(|it| it < limit);
        match may_be_queued || !self.is_trusted(answering) {
            true => limit.max(self.config.path_timeout()),
            false => limit,
        }
    }
}
