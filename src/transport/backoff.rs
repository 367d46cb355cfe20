//! When to try a connect again while nothing listens.

use super::{ConnectParams, Paths};
use crate::config::Settings;
use std::time::{Duration, Instant};

/// Pauses that double, and add up to the time allowed.
pub struct ConnectBackoff {
    remaining: Duration,
    next: Duration,
    /// The last attempt starts by then, so that its refusal comes before the program's timeout.
    cutoff: Option<Instant>,
}

impl ConnectBackoff {
    pub fn new(params: &ConnectParams, settings: &Settings) -> Self {
        // The library's own listeners are never late.
        let allowed =
            if params.paths == Paths::Join { Duration::ZERO } else { settings.listener_wait };
        let now = Instant::now();
        let cutoff = params.deadline.map(|end| now + end.saturating_duration_since(now) * 3 / 4);
        Self { remaining: allowed, next: Duration::from_millis(2), cutoff }
    }

    pub fn next_pause(&mut self) -> Option<Duration> {
        let left = self.cutoff.map(|cutoff| cutoff.saturating_duration_since(Instant::now()));
        let pause = self.next.min(self.remaining).min(left.unwrap_or(Duration::MAX));
        self.remaining -= pause;
        self.next = (self.next * 2).min(Duration::from_millis(250));
        (!pause.is_zero()).then_some(pause)
    }
}
