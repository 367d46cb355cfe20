//! The engine's timers. Each deadline follows from the engine's state, so none needs to be set or
//! cancelled.

use super::{Cause, Engine, FLUSH_EXPLANATION_WAIT, Guard, Io, Phase, Role};
use crate::transport::{ConnectionEvent, Status};
use std::time::Duration;

/// How long a large op waits for the first join, which a firewall may never let through.
const FIRST_JOIN_WAIT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
enum Timer {
    /// Sends a heartbeat on each control QP.
    Heartbeat,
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
}

const TIMERS: [Timer; 8] = [
    Timer::Heartbeat,
    Timer::Join,
    Timer::UnfinishedJoin,
    Timer::FirstJoin,
    Timer::Quiesce,
    Timer::Start,
    Timer::NoPath,
    Timer::FlushExplanation,
];

impl Engine {
    /// When `handle_timeout` is next due, on the clock of `Io::now`. Ask again after each `advance`.
    pub fn poll_timeout(&self) -> Option<Duration> {
        TIMERS.into_iter().filter_map(|timer| self.deadline(timer)).min()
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
            _ if self.phase == Phase::Ending => None,
            Timer::FlushExplanation => {
                Some(self.stuck_since.filter(|_| !self.is_multipath())? + FLUSH_EXPLANATION_WAIT)
            }
            _ if self.role == Role::Plain => None,
            Timer::Heartbeat => Some(self.last_heartbeat + self.config.heartbeat_interval),
            Timer::Join => self.next_join_step(),
            Timer::UnfinishedJoin => self.paths.iter().filter_map(|it| self.join_expiry(it)).min(),
            Timer::FirstJoin => self.awaits_first_join.then(|| self.started + FIRST_JOIN_WAIT),
            Timer::Quiesce => self.paths.iter().filter_map(|path| self.quiesce_expiry(path)).min(),
            Timer::Start => (self.phase == Phase::Starting).then(|| self.started + limit),
            Timer::NoPath => {
                Some(self.stuck_since.filter(|_| Guard::ReconnectTimeout.is_on())? + limit)
            }
        }
    }

    fn expire(&mut self, io: &mut impl Io, timer: Timer) {
        match timer {
            Timer::Heartbeat => {
                self.last_heartbeat = io.now();
                self.send_heartbeats(io);
                self.look_for_failed_requests(io);
            }
            Timer::Join => self.advance_joins(io),
            Timer::UnfinishedJoin => self.expire_joins(io),
            Timer::FirstJoin => self.awaits_first_join = false,
            Timer::Quiesce => self.expire_quiesces(io),
            Timer::Start => self.end(io, ConnectionEvent::Refused, Cause::SlowStart),
            Timer::NoPath => self.fail_oldest(io, Status::Transport, Cause::NoPath),
            Timer::FlushExplanation => self.end(io, ConnectionEvent::Broken, Cause::OnlyPathLost),
        }
    }

    /// Has the request CQs polled if the oldest request was outstanding at the last heartbeat too.
    /// It may have failed while the program polls only memory, or another EVD.
    fn look_for_failed_requests(&mut self, io: &mut impl Io) {
        let outstanding = self.direct.outstanding() + self.ops.len() as u32;
        let oldest = (outstanding > 0).then(|| self.direct.end().wrapping_sub(outstanding));
        if std::mem::replace(&mut self.oldest_at_heartbeat, oldest) == oldest && oldest.is_some() {
            io.poll_requests();
        }
    }
}
