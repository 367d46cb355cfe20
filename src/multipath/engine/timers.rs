//! The engine's timers. Each deadline follows from the engine's state, so none needs to be set or
//! cancelled.

use super::{Cause, Engine, FLUSH_EXPLANATION_WAIT, Guard, Io, Phase, Role};
use crate::transport::{ConnectionEvent, Status};
use std::time::Duration;

/// How long a large op waits for the first join, which a firewall may never let through.
const FIRST_JOIN_WAIT: Duration = Duration::from_secs(1);
/// How much longer than `reconnect_timeout` a connection waits for the reports of held paths.
const REPORT_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
enum Timer {
    /// Checks the data QPs for progress, and at each beat sends heartbeats and plans trials.
    Check,
    /// The active side of a lazy connection proposes to give its further paths back.
    Release,
    /// The passive side prompts the active one, or gives up a test prompt.
    Prompt,
    /// The active side starts a join, or gives up one that has timed out.
    Join,
    /// The passive side drops a path whose join has not finished.
    UnfinishedJoin,
    /// Large ops stop waiting for the first join, and go whole on the primary path.
    FirstJoin,
    /// A quiesce whose drain WRs have not completed is given up.
    Quiesce,
    /// A connection that has not been established is refused.
    Start,
    /// A connection whose work has had no path for `reconnect_timeout` breaks.
    NoPath,
    /// A plain connection breaks if no event has explained a flushed completion.
    FlushExplanation,
    /// A path's loss that no disconnect has followed is counted.
    Loss,
    /// A demoted path gets its trial.
    Demotion,
    /// A drain stops waiting for its work.
    Drain,
    /// A side that has announced a break stops waiting for the peer to close the connection.
    BreakNotice,
}

const TIMERS: [Timer; 14] = [
    Timer::Check,
    Timer::Release,
    Timer::Prompt,
    Timer::Join,
    Timer::UnfinishedJoin,
    Timer::FirstJoin,
    Timer::Quiesce,
    Timer::Start,
    Timer::NoPath,
    Timer::FlushExplanation,
    Timer::Loss,
    Timer::Demotion,
    Timer::Drain,
    Timer::BreakNotice,
];

impl Engine {
    /// When `handle_timeout` is next due, on the clock of `Io::now`. Ask again after each `advance`.
    pub fn poll_timeout(&self) -> Option<Duration> {
        TIMERS.into_iter().filter_map(|timer| self.deadline(timer)).min()
    }

    pub(super) fn first_join_limit(&self) -> Duration {
        self.started + FIRST_JOIN_WAIT
    }

    /// Acts on every timer that has expired.
    pub fn handle_timeout(&mut self, io: &mut impl Io) {
        let now = io.now();
        for timer in TIMERS {
            if self.deadline(timer).is_some_and(|deadline| deadline <= now) {
                self.expire(io, timer);
            }
        }
    }

    fn deadline(&self, timer: Timer) -> Option<Duration> {
        let limit = self.config.reconnect_timeout;
        match timer {
            Timer::BreakNotice => match self.phase {
                Phase::Breaking(since) => Some(since + self.config.path_timeout()),
                _ => None,
            },
            _ if self.is_ending() => None,
            Timer::FlushExplanation => {
                Some(self.stuck_since.filter(|_| !self.is_multipath())? + FLUSH_EXPLANATION_WAIT)
            }
            _ if self.role == Role::Plain => None,
            Timer::Check => self.watch.next_check,
            Timer::Release => self.release_due(),
            Timer::Prompt => self.prompts_due(),
            Timer::Join => self.next_join_step(),
            Timer::UnfinishedJoin => self.paths.iter().filter_map(|it| self.join_expiry(it)).min(),
            Timer::FirstJoin => self.awaits_first_join.then(|| self.first_join_limit()),
            Timer::Quiesce => self.paths.iter().filter_map(|path| self.quiesce_expiry(path)).min(),
            Timer::Loss => self.paths.iter().filter_map(Self::loss_expiry).min(),
            Timer::Demotion => self.paths.iter().filter_map(|it| self.demotion_expiry(it)).min(),
            Timer::Drain => self.paths.iter().filter_map(|path| self.drain_deadline(path)).min(),
            Timer::Start => (self.phase == Phase::Starting).then(|| self.started + limit),
            Timer::NoPath => {
                Some(self.stuck_since.filter(|_| Guard::ReconnectTimeout.is_on())? + limit)
            }
        }
    }

    fn expire(&mut self, io: &mut impl Io, timer: Timer) {
        match timer {
            Timer::Check => self.check(io),
            Timer::Release => self.propose_release(io),
            Timer::Prompt => self.expire_prompts(io),
            Timer::Join => self.advance_joins(io),
            Timer::UnfinishedJoin => self.expire_joins(io),
            Timer::FirstJoin => self.awaits_first_join = false,
            Timer::Quiesce => self.expire_quiesces(io),
            Timer::Loss => self.confirm_losses(io),
            Timer::Demotion => self.expire_demotions(io),
            Timer::Drain => self.settle_drains(io),
            Timer::BreakNotice => self.finish_break(io),
            Timer::Start => self.end(io, ConnectionEvent::Refused, Cause::SlowStart),
            Timer::NoPath if self.give_up_held_paths(io) => {
                let limit = self.config.reconnect_timeout;
                self.stuck_since = Some(io.now().saturating_sub(limit.saturating_sub(REPORT_WAIT)));
            }
            Timer::NoPath => self.fail_oldest(io, Status::Transport, Cause::NoPath),
            Timer::FlushExplanation => self.end(io, ConnectionEvent::Broken, Cause::OnlyPathLost),
        }
    }
}
