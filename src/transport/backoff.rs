//! When to try a connect again while nothing listens.

use super::{ConnectParams, Paths};
use crate::config::Settings;
use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_millis(2);

/// Exponential backoff between connect attempts. The pauses add up to at most `listener_wait`.
pub struct ConnectBackoff {
    remaining: Duration,
    next: Duration,
    /// The latest start of an attempt, so that its refusal is reported before the program's
    /// timeout.
    cutoff: Option<Instant>,
}

impl ConnectBackoff {
    pub fn new(params: &ConnectParams, settings: &Settings) -> Self {
        // A further path connects to a listener of the library's own, which is already open.
        let allowed =
            if params.paths == Paths::Join { Duration::ZERO } else { settings.listener_wait };
        let now = Instant::now();
        let cutoff = params.deadline.map(|end| now + end.saturating_duration_since(now) * 3 / 4);
        Self { remaining: allowed, next: FIRST_PAUSE, cutoff }
    }

    pub fn has_paused(&self) -> bool {
        self.next > FIRST_PAUSE
    }

    /// How long to wait before the next attempt, or `None` to give up.
    pub fn next_pause(&mut self) -> Option<Duration> {
        let left = self.cutoff.map(|cutoff| cutoff.saturating_duration_since(Instant::now()));
        let pause = self.next.min(self.remaining).min(left.unwrap_or(Duration::MAX));
        self.remaining -= pause;
        self.next = (self.next * 2).min(Duration::from_millis(250));
        (!pause.is_zero()).then_some(pause)
    }
}
