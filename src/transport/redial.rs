//! When to try a connect again while nothing listens.

use std::time::Duration;

/// Pauses that double, and add up to the time allowed.
pub struct Redial {
    remaining: Duration,
    next: Duration,
}

impl Redial {
    pub fn new(allowed: Duration) -> Self {
        Self { remaining: allowed, next: Duration::from_millis(2) }
    }

    pub fn next_pause(&mut self) -> Option<Duration> {
        let pause = self.next.min(self.remaining);
        self.remaining -= pause;
        self.next = (self.next * 2).min(Duration::from_millis(250));
        (!pause.is_zero()).then_some(pause)
    }
}
