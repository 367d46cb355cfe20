//! Decides whether `dat_evd_wait` busy-polls the CQs before it sleeps.
//!
//! Busy-polling helps only if the event arrives within `wait_spin`. It does not when traffic is
//! sparse, or when the sender needs this very CPU, so each miss doubles the waits that skip it.

/// The most waits in a row that skip polling, so that a change in the traffic is still noticed.
const MOST_SKIPPED: u32 = 255;

#[derive(Default)]
pub struct Spin {
    /// How many waits will skip polling after the next miss.
    penalty: u32,
    /// How many more waits skip polling because of the last miss.
    to_skip: u32,
}

impl Spin {
    pub fn is_due(&mut self) -> bool {
        let is_due = self.to_skip == 0;
        self.to_skip = self.to_skip.saturating_sub(1);
        is_due
    }

    pub fn note(&mut self, is_hit: bool) {
        if is_hit {
            self.penalty /= 2;
        } else {
            self.to_skip = self.penalty;
            self.penalty = (2 * self.penalty + 1).min(MOST_SKIPPED);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spins_in(waits: usize, spin: &mut Spin, is_hit: bool) -> usize {
        (0..waits).filter(|_| spin.is_due().then(|| spin.note(is_hit)).is_some()).count()
    }

    #[test]
    fn polling_backs_off_after_misses_and_resumes_after_hits() {
        let spin = &mut Spin::default();
        assert_eq!(spins_in(1000, spin, true), 1000);
        assert_eq!(spins_in(511, spin, false), 9);
        assert_eq!(spins_in(2560, spin, false), 10);
        assert_eq!(spins_in(1000, spin, true), 1000);
        assert_eq!(spins_in(1, spin, false) + spins_in(1, spin, true), 2);
    }
}
