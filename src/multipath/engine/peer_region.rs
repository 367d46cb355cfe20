//! A region or window of the peer's: its rkeys, and what it is known to allow.
//!
//! The peer tells neither bounds nor access rights. But a region is contiguous, so all that lies
//! between two transfers that have succeeded lies inside it.

use crate::{memory::RailKeys, transport::Operation};
use std::ops::Range;

pub struct PeerRegion {
    pub keys: RailKeys,
    /// Ops before this one were posted before the peer told of the region, and may have reached
    /// an earlier one with the same rkey.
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

    /// The op with this number has succeeded.
    pub fn note_success(&mut self, number: u64, operation: Operation, addresses: Range<u64>) {
        let known = match operation {
            // With no rkey it will never be revoked, so nothing may be remembered of it.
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
