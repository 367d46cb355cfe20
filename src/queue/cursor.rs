//! Decides, with no lock, who retires a multipath work request: the EVD or the multipath engine.
//!
//! While the cursor is open, the EVD retires successful work requests as on a plain connection, and
//! moves the cursor past them. When the engine closes it, everything from the cursor on is the
//! engine's. `tests/ring.rs` checks with loom that no work request falls to both, or to neither.

use super::atomic::{
    AtomicU64,
    Ordering::{AcqRel, Acquire, Relaxed, Release},
};

const OPEN: u64 = 1 << 32;

/// A new cursor is closed.
#[derive(Default)]
pub struct Cursor {
    /// The sequence number after the last work request that the EVD has claimed, and `OPEN`.
    position: AtomicU64,
    /// The total length of the receives that the EVD has claimed.
    bytes: AtomicU64,
}

impl Cursor {
    /// For the EVD: takes the work requests up to and including `sequence`. Fails if the cursor is
    /// closed, and the completion must then go to the engine.
    #[inline(always)]
    pub fn claim(&self, sequence: u32) -> bool {
        let before = self.position.load(Relaxed) | OPEN;
        let after = u64::from(sequence.wrapping_add(1)) | OPEN;
        self.position.compare_exchange(before, after, AcqRel, Relaxed).is_ok()
    }

    /// As `claim`, for a receive of an SRQ. Those have no sequence numbers, and are only counted.
    pub fn claim_next(&self) -> bool {
        let before = self.position.load(Relaxed) | OPEN;
        let after = u64::from((before as u32).wrapping_add(1)) | OPEN;
        self.position.compare_exchange(before, after, AcqRel, Relaxed).is_ok()
    }

    /// For the EVD: counts the length of a receive that it has claimed.
    #[inline(always)]
    pub fn count_bytes(&self, length: u32) {
        self.bytes.store(self.bytes.load(Relaxed).wrapping_add(length.into()), Relaxed);
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// For the engine: lets the EVD claim work requests from `sequence` on. The cursor must be
    /// closed.
    pub fn open(&self, sequence: u32) {
        self.position.store(u64::from(sequence) | OPEN, Release);
    }

    /// For the engine: stops further claims.
    pub fn close(&self) {
        self.position.fetch_and(!OPEN, AcqRel);
    }

    /// The sequence number of the first work request that the EVD has not claimed.
    pub fn position(&self) -> u32 {
        self.position.load(Acquire) as u32
    }
}
