//! Measures paths: by the program's large transfers as they complete, and by *trials*, which are
//! transfers of the library's own between the two sides' probe buffers. See "Measuring paths" in
//! `docs/protocol.md`.

use super::{
    Engine, Flow, Guard, Io, PROBE_BYTES, Phase, Tag,
    path::{Part, Path, Trial, WorkRequest},
    rail_pair::{RailPair, Trust},
    speed::{Rate, Speed},
};
use crate::{multipath::wire::Features, transport::Operation};
use std::time::Duration;

/// A trial's first burst is one probe buffer, and each further one twice the last, up to this many.
const LONGEST_BURST: u32 = 16;
/// A trial ends once it has taken this long. It has at least two bursts, since a shaper's token
/// bucket may let the first through at any speed.
const TRIAL_TIME: Duration = Duration::from_millis(8);
/// A trial is short, and may find up to this many times a path's true rate. Only a greater gain over
/// its chunks shows that the paths share a bottleneck.
const TRIAL_ERROR: f64 = 1.5;
/// Work that takes this much longer than its path's rate predicts has waited for a retransmission.
const LATE: Duration = Duration::from_millis(100);
/// The heartbeats at which a connection must be busy before a round of trials. The count doubles
/// with each round that changes nothing.
const FIRST_ROUND: u32 = 5;
const LATEST_ROUND: u32 = 160;
/// How long a connection waits before it asks again for its turn at a trial.
const TURN_WAIT: Duration = Duration::from_millis(300);
/// The rate, in bytes a second, of a path of which nothing is known.
const NOMINAL_RATE: f64 = 1.25e9;

/// When a busy connection next measures its paths.
pub struct Rounds {
    busy_beats: u32,
    interval: u32,
    is_running: bool,
    /// A trial of this round has differed much from the estimate before it.
    has_news: bool,
    /// The bytes out and in at the last round, which tell the `Flow` that matters.
    bytes: [u64; 2],
    /// The sequence numbers of the next request and the oldest receive at the last heartbeat.
    work: (u32, u32),
}

impl Default for Rounds {
    fn default() -> Self {
        Self {
            busy_beats: 0,
            interval: FIRST_ROUND,
            is_running: false,
            has_news: false,
            bytes: [0; 2],
            work: (0, 0),
        }
    }
}

impl Flow {
    pub(super) fn of(operation: Operation) -> Self {
        if operation == Operation::Read { Self::In } else { Self::Out }
    }
}

impl Engine {
    pub(super) fn pair_of(&self, path: &Path) -> &RailPair {
        &self.rail_pairs[usize::from(path.id.rail_pair)]
    }

    /// Whether a path may carry chunks, and become the primary path, while there are others.
    pub(super) fn is_trusted(&self, path: &Path) -> bool {
        path.is_healthy()
            && path.drain.is_none()
            && !self.is_withdrawn(path)
            && self.pair_of(path).is_trusted()
    }

    /// The rate at which a path carries chunks, in bytes a second. Until it has been measured, that
    /// is its link speed, scaled by how much of its own link the primary path has reached.
    pub(super) fn striped_rate(&self, path: &Path, flow: Flow) -> f64 {
        if !self.config.measures {
            return NOMINAL_RATE;
        }
        let link = |pair: &RailPair| pair.link_rate().unwrap_or(NOMINAL_RATE);
        let pair = self.pair_of(path);
        pair.speed(flow).striped.get().unwrap_or_else(|| {
            let primary = self.primary.map(|it| &self.rail_pairs[usize::from(it.path.rail_pair)]);
            let reached = primary.and_then(|it| Some(it.speed(flow).striped.get()? / link(it)));
            link(pair) * reached.unwrap_or(1.0)
        })
    }

    /// Takes over what the IA's other connections have found out about the pairs that this one has
    /// not measured.
    pub(super) fn recall_findings(&mut self, io: &impl Io, flow: Flow) {
        for pair in &mut self.rail_pairs {
            if pair.speed(flow).striped.get().is_none()
                && pair.findings.failed.is_none()
                && let Some(findings) = io.recall(pair.rail, pair.join_address.address)
            {
                pair.findings.speeds[flow as usize] = findings.speeds[flow as usize];
                if findings.failed > findings.passed {
                    pair.demote(io.now(), self.config.longest_demotion);
                }
            }
        }
    }

    /// Measures the oldest `count` work requests of `paths[index]`, which have just succeeded.
    pub(super) fn measure(&mut self, io: &mut impl Io, index: usize, count: usize) {
        if !self.is_multipath() {
            return;
        }
        let now = io.now();
        let path = &mut self.paths[index];
        let last = &path.wrs[count - 1];
        let mut timed = path.wrs.range(..count).filter(|wr| wr.is_timed());
        let Some(first) = timed.next() else {
            if last.part == Part::PlacementRead && last.posted > Duration::ZERO {
                self.round_trip.add(now - last.posted);
            }
            // A tail takes no time worth counting, but may be polled along with the next chunk.
            if last.op.is_none() || last.part != Part::PlacementRead {
                path.last_completion = now;
            }
            return;
        };
        let bytes = timed.chain([first]).map(|wr| wr.range.len() as u64).sum();
        let (part, flow, posted) = (first.part, Flow::of(first.operation), first.posted);
        let time = now - posted.max(path.last_completion);
        path.last_completion = now;
        let sample = Rate::of(bytes, time);
        let number = usize::from(path.id.rail_pair);
        match part {
            Part::Trial => {
                if let Some(trial) = &mut path.trial {
                    trial.time += time;
                    // The last burst counts, unless an earlier one has waited for a retransmission.
                    if !trial.is_late {
                        // Completions that are polled together would make the burst look instant.
                        let pair = &self.rail_pairs[number];
                        let on_link = pair.link_rate().map_or(0.0, |rate| bytes as f64 / rate);
                        let least = self.round_trip.least.max(Duration::from_secs_f64(on_link));
                        trial.rate = Rate::of(bytes, time.max(least));
                    }
                    trial.is_late |= time > LATE;
                }
            }
            Part::Chunk => {
                path.adapt_cwnd((now - posted).saturating_sub(self.round_trip.least));
                self.demote_if_late(io, index, flow, bytes, time);
                let pair = &mut self.rail_pairs[number];
                let was_measured = pair.speed(flow).striped.get().is_some();
                pair.findings.speeds[flow as usize].striped.add(sample);
                pair.is_fresh[flow as usize] = true;
                if !was_measured && pair.is_trusted() {
                    pair.findings.passed = Some(now);
                    io.remember(pair.rail, pair.join_address.address, pair.findings);
                }
            }
            _ => {
                let pair = &mut self.rail_pairs[number];
                pair.findings.speeds[flow as usize].whole.add(sample);
                pair.is_whole_fresh[flow as usize] = true;
            }
        }
    }

    /// Demotes a path for whose chunk the primary path has long stood idle, as on a lossy rail.
    fn demote_if_late(
        &mut self,
        io: &mut impl Io,
        index: usize,
        flow: Flow,
        bytes: u64,
        time: Duration,
    ) {
        let now = io.now();
        let path = &self.paths[index];
        let has_waited =
            |primary: &Path| primary.wrs.is_empty() && now > primary.last_completion + LATE;
        if self.config.measures
            && time > LATE
            && time.as_secs_f64() > 4.0 * bytes as f64 / self.striped_rate(path, flow)
            && self.is_trusted(path)
            && self.primary_index().is_some_and(|primary| has_waited(&self.paths[primary]))
        {
            let pair = &mut self.rail_pairs[usize::from(path.id.rail_pair)];
            pair.demote(now, self.config.longest_demotion);
            let (address, wait) = (pair.join_address.address, pair.demotion);
            let why = "it is far slower than it was measured to be";
            log::debug!("the path to {address} took {time:?} for {bytes} bytes");
            pair.why_down = Some(why);
            io.log_news(pair.rail, address, super::PathNews::Demoted { wait, why });
            io.remember(pair.rail, address, pair.findings);
            self.notify_path_count(io);
        }
    }

    /// At each heartbeat, decides whether a round of trials is due, and whether the primary path
    /// should move.
    pub(super) fn plan_trials(&mut self, io: &mut impl Io) {
        self.account();
        let work = (self.direct.end(), self.direct.first_receive);
        let has_requests = self.direct.outstanding() > 0 || !self.ops.is_empty();
        let before = std::mem::replace(&mut self.rounds.work, work);
        let is_in_use = before != work || has_requests;
        if self.phase != Phase::Running {
            return;
        }
        if is_in_use {
            self.review_primary(io);
        }
        let rounds = &mut self.rounds;
        rounds.busy_beats += u32::from(before.0 != work.0 || has_requests);
        if rounds.busy_beats >= rounds.interval
            && self.config.measures
            && self.paths.iter().filter(|path| self.is_trusted(path)).count() > 1
            && io.may_start_trials()
        {
            self.start_round(io);
        }
    }

    /// When a demoted path that has been joined again may have its trial.
    pub(super) fn demotion_expiry(&self, path: &Path) -> Option<Duration> {
        let pair = self.pair_of(path);
        let Trust::Demoted(until) = pair.trust else { return None };
        (path.is_healthy() && !pair.needs_trial.contains(&true)).then_some(until)
    }

    pub(super) fn expire_demotions(&mut self, io: &mut impl Io) {
        for index in 0..self.paths.len() {
            if self.demotion_expiry(&self.paths[index]).is_some_and(|expiry| expiry <= io.now()) {
                self.end_demotion(io, index);
            }
        }
    }

    fn end_demotion(&mut self, io: &mut impl Io, index: usize) {
        let now = io.now();
        let path = &mut self.paths[index];
        let pair = &mut self.rail_pairs[usize::from(path.id.rail_pair)];
        let passed_elsewhere = io
            .recall(pair.rail, pair.join_address.address)
            .filter(|other| other.passed > other.failed.max(pair.findings.failed));
        // An earlier release has no buffer for a trial, so there the next chunks are the trial.
        if passed_elsewhere.is_some() || !self.peer_features.contains(Features::TRIALS) {
            pair.findings.speeds = passed_elsewhere.unwrap_or_default().speeds;
            pair.trust = Trust::Trusted(now);
            path.reset_cwnd();
            self.notify_path_count(io);
        } else if io.may_start_trials() {
            pair.needs_trial = [true; 2];
        } else {
            pair.trust = Trust::Demoted(now + TURN_WAIT);
        }
    }

    fn start_round(&mut self, io: &mut impl Io) {
        let total = self.rail_pairs.iter().map(|pair| pair.traffic).reduce(|a, b| a + b);
        let bytes = total.map_or([0; 2], |total| [total.bytes_out, total.bytes_in]);
        let before = std::mem::replace(&mut self.rounds.bytes, bytes);
        // Inbound bytes include messages, whose path the peer measures.
        let has_read = self.rail_pairs.iter().any(|pair| {
            pair.is_fresh[Flow::In as usize] || pair.speed(Flow::In).whole.get().is_some()
        });
        let is_wanted = [true, has_read && bytes[1] > before[1]];
        let has_trials = self.peer_features.contains(Features::TRIALS);
        self.rounds.busy_beats = 0;
        self.rounds.is_running = true;
        for path in self.paths.iter_mut().filter(|path| path.is_healthy()) {
            let pair = &mut self.rail_pairs[usize::from(path.id.rail_pair)];
            let is_trusted = pair.is_trusted();
            for flow in (0..2).filter(|&flow| is_wanted[flow] && is_trusted) {
                // Only a trial tells what the primary path can do while the others are idle.
                let is_due = !pair.is_fresh[flow] || path.holds_receives;
                pair.needs_trial[flow] = is_due && has_trials;
                if is_due && !has_trials && !path.holds_receives {
                    pair.findings.speeds[flow] = Speed::default();
                    io.remember(pair.rail, pair.join_address.address, pair.findings);
                    path.reset_cwnd();
                }
            }
        }
    }

    /// Whether large ops wait for the primary path's trial.
    pub(super) fn is_primary_on_trial(&self) -> bool {
        self.primary_index().is_some_and(|index| self.paths[index].trial.is_some())
    }

    /// Posts the next burst of each trial whose last has completed, and ends or starts trials.
    pub(super) fn advance_trials(&mut self, io: &mut impl Io) {
        for index in 0..self.paths.len() {
            let path = &self.paths[index];
            if path.is_healthy() && path.drain.is_none() && self.phase == Phase::Running {
                self.advance_trial(io, index);
            }
        }
        let is_due =
            |path: &Path| self.is_trusted(path) && self.pair_of(path).needs_trial.contains(&true);
        if self.rounds.is_running && !self.paths.iter().any(is_due) {
            let needs_another = self.review_speeds(io) | std::mem::take(&mut self.rounds.has_news);
            let longer = LATEST_ROUND.min(2 * self.rounds.interval);
            self.rounds.interval = if needs_another { FIRST_ROUND } else { longer };
            self.rounds.is_running = false;
            for pair in &mut self.rail_pairs {
                pair.is_fresh = [false; 2];
                pair.is_whole_fresh = [false; 2];
            }
        }
    }

    fn advance_trial(&mut self, io: &mut impl Io, index: usize) {
        let path = &self.paths[index];
        if let Some(trial) = path.trial {
            if trial.heartbeats_due > 0 || path.wrs.iter().any(|wr| wr.op.is_none()) {
                return;
            }
            let is_long = trial.time >= TRIAL_TIME && trial.burst > 2;
            if !is_long && trial.burst <= LONGEST_BURST {
                return self.post_burst(io, index, trial);
            }
            self.finish_trial(io, index, trial);
        }
        let path = &self.paths[index];
        let pair = self.pair_of(path);
        let Some(flow) =
            [Flow::Out, Flow::In].into_iter().find(|&it| pair.needs_trial[it as usize])
        else {
            return;
        };
        // The primary path is measured first and alone, in case the paths share a bottleneck.
        let is_waiting = |primary: &Path| self.pair_of(primary).needs_trial.contains(&true);
        let primary = self.primary_index().filter(|&primary| primary != index && pair.is_trusted());
        let may_post = !path.holds_receives || self.open_primary() == Some(index);
        // A burst that a rail drops would hold up the program's work behind it, which may be unable to
        // move. So large heartbeats go first.
        if may_post
            && !primary.is_some_and(|primary| is_waiting(&self.paths[primary]))
            && self.send_large_heartbeats(io, index)
        {
            let trial = Trial {
                flow,
                heartbeats_due: self.paths[index].control_sends,
                burst: 1,
                time: Duration::ZERO,
                rate: Rate::default(),
                is_late: false,
            };
            self.paths[index].trial = Some(trial);
            // On an idle path, this read measures the round trip.
            self.elicit_completion(io, index);
        }
    }

    /// Posts `trial.burst` transfers of the probe buffer, and a placement read behind them.
    fn post_burst(&mut self, io: &mut impl Io, index: usize, trial: Trial) {
        if self.paths[index].data == Some(self.direct.qp_id) {
            self.adopt_direct();
        }
        // The burst's time starts when the work before it has completed.
        if !self.paths[index].wrs.is_empty() {
            self.elicit_completion(io, index);
        }
        let room = self.send_queue_room(&self.paths[index]) as u32;
        let path = &mut self.paths[index];
        let Some(qp_id) = path.data.filter(|_| path.is_in_use() && room > 0) else { return };
        let operation = if trial.flow == Flow::In { Operation::Read } else { Operation::Write };
        let posted = io.now();
        path.trial = Some(Trial { burst: 2 * trial.burst, ..trial });
        for _ in 0..trial.burst.min(room) {
            let id = Tag::WorkRequest(path.next_wr()).id(qp_id);
            if !io.post_probe(qp_id, id, operation, PROBE_BYTES, path.peer_probe_address, false) {
                return self.lose_path(io, index, "a work request was refused");
            }
            path.add_wr(WorkRequest {
                op: None,
                part: Part::Trial,
                operation,
                range: 0..PROBE_BYTES,
                posted,
            });
        }
        self.post_placement_read(io, index, None);
    }

    fn finish_trial(&mut self, io: &mut impl Io, index: usize, Trial { flow, rate, .. }: Trial) {
        let path = &mut self.paths[index];
        path.trial = None;
        let pair = &mut self.rail_pairs[usize::from(path.id.rail_pair)];
        let was_due = std::mem::take(&mut pair.needs_trial[flow as usize]);
        let speed = &mut pair.findings.speeds[flow as usize];
        log::debug!(
            "the path to {} carries {:.0?} B/s {flow:?}",
            pair.join_address.address,
            rate.get()
        );
        // A trial is short and may meet other traffic, so the program's own transfers overrule a
        // lower result.
        let is_overruled = pair.is_whole_fresh[flow as usize] && speed.whole.get() > rate.get();
        let rate = if is_overruled { speed.whole } else { rate };
        speed.whole = rate;
        if !pair.is_fresh[flow as usize] || !matches!(pair.trust, Trust::Trusted(_)) {
            let change = speed.striped.get().zip(rate.get()).map(|(old, new)| new / old);
            self.rounds.has_news |= change.is_some_and(|change| !(0.5..2.0).contains(&change));
            speed.striped = rate;
        } else if rate.get() < speed.striped.get().map(|striped| striped * TRIAL_ERROR) {
            speed.whole = speed.striped;
        }
        let has_passed = was_due && !pair.needs_trial.contains(&true);
        if has_passed && Guard::TrialsRestoreTrust.is_on() {
            pair.findings.passed = Some(io.now());
            io.remember(pair.rail, pair.join_address.address, pair.findings);
            if !pair.is_trusted() {
                pair.trust = Trust::Trusted(io.now());
                self.notify_path_count(io);
            }
        }
    }
}
