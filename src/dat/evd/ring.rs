//! A lock-free ring with one record for each outstanding work request. The holder of the EP's lock
//! adds records, and the holder of the EVD's lock retires them. `tests/ring.rs` checks it with
//! loom.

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
    /// Indexed by sequence number, modulo their count, which is a power of two.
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

    /// The sequence number of the oldest outstanding record.
    pub fn retired(&self) -> u32 {
        self.retired.load(Relaxed)
    }

    #[inline]
    pub fn outstanding(&self) -> u32 {
        self.posted.load(Relaxed).wrapping_sub(self.retired.load(Acquire))
    }

    /// Adds a record, and returns its sequence number. The ring must not be full.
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

    /// Whether that record is outstanding. It is not if the driver refused the post, and then
    /// flushed the work request all the same.
    pub fn holds(&self, sequence: u32) -> bool {
        sequence.wrapping_sub(self.retired()) < self.posted().wrapping_sub(self.retired())
    }

    #[inline(always)]
    pub fn read(&self, sequence: u32) -> Record {
        // The sequence number came through the device in a `wr_id`, which orders no memory. This
        // load pairs with the store in `add`, and so makes the record visible.
        self.posted.load(Acquire);
        let slot = &self.slots[(sequence & self.mask) as usize];
        Record {
            cookie: slot.cookie.load(Relaxed),
            length: slot.length.load(Relaxed),
            operation: slot.operation.load(Relaxed),
        }
    }

    /// Frees the slots up to and including that of `sequence`.
    #[inline(always)]
    pub fn retire(&self, sequence: u32) {
        self.retired.store(sequence.wrapping_add(1), Release);
    }
}
