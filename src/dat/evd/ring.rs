//! Records that one lock's holder adds and another's retires. `tests/ring.rs` checks it with loom.

use super::atomic::{
    AtomicU32, AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};

#[derive(Default)]
struct Slot {
    cookie: AtomicU64,
    length: AtomicU32,
    operation: AtomicU32,
}

#[derive(Clone, Copy)]
pub struct Record {
    pub cookie: u64,
    pub length: u32,
    pub operation: u32,
}

pub struct Ring {
    /// A power of two of them, indexed by sequence number.
    slots: Box<[Slot]>,
    mask: u32,
    posted: AtomicU32,
    retired: AtomicU32,
}

impl Ring {
    pub fn new(depth: u32) -> Self {
        Self {
            slots: (0..depth.next_power_of_two()).map(|_| Slot::default()).collect(),
            mask: depth.next_power_of_two() - 1,
            posted: AtomicU32::new(0),
            retired: AtomicU32::new(0),
        }
    }

    /// The sequence number of the next record.
    pub fn posted(&self) -> u32 {
        self.posted.load(Relaxed)
    }

    /// That of the oldest one.
    pub fn retired(&self) -> u32 {
        self.retired.load(Relaxed)
    }

    #[inline]
    pub fn outstanding(&self) -> u32 {
        self.posted.load(Relaxed).wrapping_sub(self.retired.load(Acquire))
    }

    /// Fewer than the depth must be outstanding. Returns the record's sequence number.
    #[inline]
    pub fn add(&self, Record { cookie, length, operation }: Record) -> u32 {
        let sequence = self.posted.load(Relaxed);
        let slot = &self.slots[(sequence & self.mask) as usize];
        slot.cookie.store(cookie, Relaxed);
        slot.length.store(length, Relaxed);
        slot.operation.store(operation, Relaxed);
        self.posted.store(sequence.wrapping_add(1), Release);
        sequence
    }

    /// Takes back the last `add`, whose post was refused.
    pub fn retract(&self) {
        self.posted.fetch_sub(1, Relaxed);
    }

    /// False for a post that the driver refused, and has flushed all the same.
    pub fn holds(&self, sequence: u32) -> bool {
        sequence.wrapping_sub(self.retired()) < self.posted().wrapping_sub(self.retired())
    }

    #[inline(always)]
    pub fn read(&self, sequence: u32) -> Record {
        // Its number has come by way of the device; this load makes the record visible too.
        self.posted.load(Acquire);
        let slot = &self.slots[(sequence & self.mask) as usize];
        Record {
            cookie: slot.cookie.load(Relaxed),
            length: slot.length.load(Relaxed),
            operation: slot.operation.load(Relaxed),
        }
    }

    /// Frees the slots up to and including that one.
    #[inline(always)]
    pub fn retire(&self, sequence: u32) {
        self.retired.store(sequence.wrapping_add(1), Release);
    }
}
