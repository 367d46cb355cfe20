//! Estimates of how fast a path is, and the division of a transfer among paths so that all finish
//! together.

use smallvec::SmallVec;
use std::time::Duration;

/// The smallest chunk that is worth a work request and a placement read.
pub const MIN_PIECE: u32 = 16 * 1024;
/// A path that is this many times slower than the fastest can add little, and costs much if its rate
/// is overestimated, as behind a shaper's token bucket.
const MUCH_SLOWER: f64 = 8.0;
/// Such a path takes part only while it would have time for this many bytes.
const SLOW_PATH_MARGIN: u32 = 1 << 20;
/// A rate is that of about this much of the latest time for which its path was busy.
const WINDOW: Duration = Duration::from_millis(100);

/// The way in which a transfer's bytes flow. A rail can be slow in one direction only.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Out,
    In,
}

/// Bytes over the time that they took. Long stalls therefore weigh much, and a burst through a
/// shaper's token bucket little.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rate {
    bytes: f64,
    seconds: f64,
}

impl Rate {
    pub fn of(bytes: u64, time: Duration) -> Self {
        Self { bytes: bytes as f64, seconds: time.as_secs_f64() }
    }

    pub fn add(&mut self, sample: Self) {
        let kept = (WINDOW.as_secs_f64() / (self.seconds + sample.seconds)).min(1.0);
        self.bytes = self.bytes * kept + sample.bytes;
        self.seconds = self.seconds * kept + sample.seconds;
    }

    /// In bytes a second. `None` if nothing has been measured.
    pub fn get(self) -> Option<f64> {
        (self.seconds > 0.0 && self.bytes > 0.0).then(|| self.bytes / self.seconds)
    }
}

/// What is known of one direction of a pair of rails.
#[derive(Clone, Copy, Debug, Default)]
pub struct Speed {
    /// The rate of chunks, which other paths work beside.
    pub striped: Rate,
    /// The rate of whole transfers. It is the higher of the two where paths share a bottleneck,
    /// such as a CPU or a PCIe slot.
    pub whole: Rate,
}

/// The time for a placement read on an idle path, with the delay until it is polled. Both are zero
/// until one has been measured.
#[derive(Clone, Copy, Default)]
pub struct RoundTrip {
    /// The lowest recent value, which is the network's share.
    pub least: Duration,
    /// The moving average, which includes the time that threads take to wake.
    pub mean: Duration,
}

impl RoundTrip {
    pub fn add(&mut self, sample: Duration) {
        *self = match self.least.is_zero() {
            true => Self { least: sample, mean: sample },
            false => {
                let least = sample.min(self.least * 5 / 4);
                // One long pause must not keep transfers from being striped.
                let mean = (self.mean * 7 + sample.min(self.mean * 4)) / 8;
                Self { least, mean: mean.min(least * 8) }
            }
        };
    }
}

/// A path that could take a part of a transfer.
#[derive(Clone, Copy, Debug)]
pub struct Share {
    /// The index in `Engine::paths`.
    pub path: usize,
    /// In bytes a second.
    pub rate: f64,
    /// The seconds until the path has finished the work that it has.
    pub backlog: f64,
}

impl Share {
    pub fn finish(&self, bytes: u32) -> f64 {
        self.backlog + f64::from(bytes) / self.rate
    }
}

pub type Shares = SmallVec<[Share; 8]>;

/// The paths that make a transfer finish soonest, and when that is.
pub struct Plan {
    pub shares: Shares,
    /// In seconds from now.
    pub finish: f64,
}

impl Plan {
    /// Starts from the path that would finish `bytes` first, and adds each that would finish a
    /// piece of the smallest size sooner than those before it finish the whole. `None` if there is
    /// no candidate.
    pub fn new(mut candidates: Shares, bytes: u32) -> Option<Self> {
        let fastest = *candidates.iter().max_by(|a, b| a.rate.total_cmp(&b.rate))?;
        candidates.retain(|share| {
            share.rate * MUCH_SLOWER >= fastest.rate
                || share.finish(SLOW_PATH_MARGIN) < fastest.finish(bytes)
        });
        let order = |bytes| move |a: &Share, b: &Share| a.finish(bytes).total_cmp(&b.finish(bytes));
        candidates.sort_by(order(bytes));
        let (first, others) = candidates.split_first_mut()?;
        others.sort_by(order(MIN_PIECE));
        let mut rate = first.rate;
        let mut finish = first.finish(bytes);
        let mut count = 1;
        for share in others.iter().take((bytes / MIN_PIECE).saturating_sub(1) as usize) {
            let sooner = (finish * rate + share.backlog * share.rate) / (rate + share.rate);
            if share.finish(MIN_PIECE) > sooner {
                break;
            }
            rate += share.rate;
            finish = sooner;
            count += 1;
        }
        candidates.truncate(count);
        Some(Self { shares: candidates, finish })
    }

    /// How many bytes one of the plan's paths should take.
    pub fn quota(&self, share: &Share) -> u32 {
        ((self.finish - share.backlog) * share.rate).round() as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The KiB of each path, for rates in KiB/s and backlogs in seconds.
    fn quotas(paths: &[(u32, f64)], kib: u32) -> Vec<u32> {
        let share = |(path, &(rate, backlog))| Share { path, rate: f64::from(rate << 10), backlog };
        let plan = Plan::new(paths.iter().enumerate().map(share).collect(), kib << 10).unwrap();
        let mut quotas = vec![0; paths.len()];
        for share in &plan.shares {
            quotas[share.path] = plan.quota(share) >> 10;
        }
        quotas
    }

    #[test]
    fn paths_finish_together() {
        assert_eq!(quotas(&[(100, 0.0), (100, 0.0)], 128), [64, 64]);
        assert_eq!(quotas(&[(25, 0.0), (100, 0.0)], 1000), [200, 800]);
        assert_eq!(quotas(&[(100, 1.0), (100, 0.0)], 300), [100, 200]);
    }

    #[test]
    fn a_path_that_would_delay_the_end_gets_nothing() {
        assert_eq!(quotas(&[(1000, 0.0), (100, 0.0)], 128), [128, 0]);
        assert_eq!(quotas(&[(100, 0.0), (4, 0.0), (100, 0.0)], 192), [96, 0, 96]);
        assert_eq!(quotas(&[(100, 5.0), (100, 0.0)], 128), [0, 128]);
    }

    #[test]
    fn a_much_slower_path_helps_only_with_a_long_transfer() {
        assert_eq!(quotas(&[(1000, 0.0), (100, 0.0)], 4400), [4400, 0]);
        assert_eq!(quotas(&[(1000, 0.0), (100, 0.0)], 11000), [10000, 1000]);
    }

    #[test]
    fn a_rate_forgets_what_is_old() {
        let mut rate = Rate::of(1_000_000, WINDOW);
        for _ in 0..100 {
            rate.add(Rate::of(1000, WINDOW / 10));
        }
        assert!((100_000.0..102_000.0).contains(&rate.get().unwrap()));
        assert_eq!(Rate::of(1000, Duration::ZERO).get(), None);
    }
}
