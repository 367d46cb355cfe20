//! When to try a connect again while nothing listens.

use super::{Dial, Paths};
use crate::config::Settings;
use std::time::Duration;

/// Pauses that double, and add up to the time allowed.
pub struct Redial {
    remaining: Duration,
    next: Duration,
}

impl Redial {
    pub fn new(dial: &Dial, settings: &Settings) -> Self {
        // The library's own listeners are never late.
        let allowed =
            if dial.paths == Paths::Join { Duration::ZERO } else { settings.listener_wait };
        Self { remaining: allowed, next: Duration::from_millis(2) }
    }

    pub fn next_pause(&mut self) -> Option<Duration> {
        let pause = self.next.min(self.remaining);
        self.remaining -= pause;
        self.next = (self.next * 2).min(Duration::from_millis(250));
        (!pause.is_zero()).then_some(pause)
    }
}
