//! A region or RMR of the peer's: its rkeys, and the range that it is known to allow.
//!
//! The peer discloses neither bounds nor access rights. But a region is contiguous, so all that
//! lies between two transfers that have succeeded lies inside it.

use crate::{memory::RailKeys, transport::Operation};
use std::ops::Range;

pub struct PeerRegion {
    pub keys: RailKeys,
    /// Ops with lower numbers were posted before the rkeys arrived, and may have reached an earlier
    /// region with the same rkey.
    first_op: u64,
    writable: Range<u64>,
    readable: Range<u64>,
}

impl PeerRegion {
    pub fn new(keys: RailKeys, first_op: u64) -> Self {
        Self { keys, first_op, writable: 0..0, readable: 0..0 }
    }

    /// Whether a read or write of these addresses is certain to be admitted.
    pub fn admits(&self, operation: Operation, addresses: Range<u64>) -> bool {
        let known = if operation == Operation::Read { &self.readable } else { &self.writable };
        known.start <= addresses.start && addresses.end <= known.end
    }

    /// Extends the known range by `addresses`, which op `number` has read or written successfully.
    pub fn note_success(&mut self, number: u64, operation: Operation, addresses: Range<u64>) {
        let known = match operation {
            // The peer had no such region and will send no revocation, so a known range could go
            // stale.
            _ if self.keys[0].is_none() => return,
            _ if number < self.first_op => return,
            Operation::Read => &mut self.readable,
            Operation::Write => &mut self.writable,
            _ => return,
        };
        *known = if known.is_empty() {
            addresses
        } else {
            known.start.min(addresses.start)..known.end.max(addresses.end)
        };
    }
}
