//! A lock-free ring with one record for each outstanding work request. The holder of the EP's lock
//! adds records, and the holder of the EVD's lock retires them. `tests/ring.rs` checks it with
//! loom.
//!
//! The lower half of a `wr_id` is its record's sequence number, and the upper half names the ring.

use super::atomic::{
    AtomicU16, AtomicU32, AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};

bitflags::bitflags! {
    /// What a work request's successful completion needs besides an event.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Marks: u16 {
        /// The length and the kind of message are in the CQE.
        const RECEIVE = 1;
        /// The work queue is a multipath connection's, so its `Cursor` must be claimed.
        const SUPERVISED = 1 << 1;
        /// The event wakes no waiter.
        const NO_NOTIFY = 1 << 2;
        /// The program wants no event, even if the library has signalled the work request to
        /// reclaim slots.
        const SUPPRESSED = 1 << 3;
        /// This is the drain WR of a disconnect, which gives no event even if it fails.
        const DRAIN_WR = 1 << 4;
        /// The event is not a plain DTO completion: it is a bind's, or an extension's.
        const OTHER_EVENT = 1 << 5;
    }
}

struct Slot {
    /// The `wr_id` of the record, which is written last. It tells the record from an earlier one in
    /// this slot, and from one of an earlier ring with the same name.
    id: AtomicU64,
    cookie: AtomicU64,
    length: AtomicU32,
    operation: AtomicU16,
    marks: AtomicU16,
}

impl Slot {
    #[inline(always)]
    fn read(&self, id: u64) -> Option<Record> {
        // The `wr_id` came through the device, which orders no memory. This load pairs with the
        // store in `add`, and so makes the record visible.
        (self.id.load(Acquire) == id).then(|| Record {
            cookie: self.cookie.load(Relaxed),
            length: self.length.load(Relaxed),
            operation: self.operation.load(Relaxed),
            marks: Marks::from_bits_retain(self.marks.load(Relaxed)),
        })
    }
}

/// No work request has this `wr_id`.
const NO_ID: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub struct Record {
    pub cookie: u64,
    pub length: u32,
    /// A `DAT_DTOS`.
    pub operation: u16,
    pub marks: Marks,
}

pub struct Ring {
    /// Indexed by sequence number, modulo their count, which is `mask + 1`.
    slots: Box<[Slot]>,
    mask: u32,
    /// The upper half of every `wr_id`.
    base: u64,
    posted: AtomicU32,
    retired: AtomicU32,
}

impl Ring {
    pub fn new(name: u32, depth: u32) -> Self {
        let slot = |_| Slot {
            id: AtomicU64::new(NO_ID),
            cookie: AtomicU64::default(),
            length: AtomicU32::default(),
            operation: AtomicU16::default(),
            marks: AtomicU16::default(),
        };
        let mask = depth.next_power_of_two() - 1;
        Self {
            slots: (0..=mask).map(slot).collect(),
            mask,
            base: u64::from(name) << 32,
            posted: AtomicU32::new(0),
            retired: AtomicU32::new(0),
        }
    }

    #[inline(always)]
    fn slot(&self, sequence: u32) -> &Slot {
        // SAFETY: there are `mask + 1` slots.
        unsafe { self.slots.get_unchecked((sequence & self.mask) as usize) }
    }

    /// Whether the latest `count` records all have `marks`. `count` must not exceed the depth.
    pub fn latest_have(&self, count: u32, marks: Marks) -> bool {
        let marks_of = |back| self.slot(self.posted().wrapping_sub(back)).marks.load(Relaxed);
        (1..=count).all(|back| Marks::from_bits_retain(marks_of(back)).contains(marks))
    }

    /// The `wr_id` of the record with this sequence number.
    #[inline(always)]
    pub fn id(&self, sequence: u32) -> u64 {
        self.base | u64::from(sequence)
    }

    /// The sequence number of the next record.
    #[inline(always)]
    pub fn posted(&self) -> u32 {
        self.posted.load(Relaxed)
    }

    /// The sequence number of the oldest outstanding record.
    #[inline(always)]
    pub fn retired(&self) -> u32 {
        self.retired.load(Acquire)
    }

    #[inline(always)]
    pub fn outstanding(&self) -> u32 {
        self.posted().wrapping_sub(self.retired())
    }

    /// The sequence number of the next record, if fewer than `limit` are outstanding.
    #[inline(always)]
    pub fn next_below(&self, limit: u32) -> Option<u32> {
        let posted = self.posted();
        (posted.wrapping_sub(self.retired()) < limit).then_some(posted)
    }

    /// Adds a record under `sequence`, which is `posted()`, and returns its `wr_id`. The ring must
    /// not be full.
    #[inline(always)]
    pub fn add(&self, sequence: u32, record: Record) -> u64 {
        let id = self.id(sequence);
        let slot = self.slot(sequence);
        slot.cookie.store(record.cookie, Relaxed);
        slot.length.store(record.length, Relaxed);
        slot.operation.store(record.operation, Relaxed);
        slot.marks.store(record.marks.bits(), Relaxed);
        slot.id.store(id, Release);
        self.posted.store(sequence.wrapping_add(1), Release);
        id
    }

    /// Takes back the last `add`, whose post was refused.
    #[cold]
    pub fn retract(&self) {
        let sequence = self.posted().wrapping_sub(1);
        self.slot(sequence).id.store(NO_ID, Relaxed);
        self.posted.store(sequence, Relaxed);
    }

    /// The record with this `wr_id`. An unsignalled one is found until its slot is reused.
    #[inline(always)]
    pub fn find(&self, id: u64) -> Option<Record> {
        self.slot(id as u32).read(id)
    }

    /// As `find`, but only while the record is outstanding.
    pub fn find_outstanding(&self, id: u64) -> Option<Record> {
        let is_outstanding = (id as u32).wrapping_sub(self.retired()) < self.outstanding();
        self.find(id).filter(|_| is_outstanding)
    }

    /// Frees the slots up to and including that of `id`, which is not found again.
    #[inline(always)]
    pub fn retire(&self, id: u64) {
        self.retire_in(self.slot(id as u32), id);
    }

    /// Retires the record with this `wr_id` if `convert` returns something for it.
    #[inline(always)]
    pub fn retire_if<T>(&self, id: u64, convert: impl FnOnce(Record) -> Option<T>) -> Option<T> {
        let slot = self.slot(id as u32);
        let converted = convert(slot.read(id)?)?;
        self.retire_in(slot, id);
        Some(converted)
    }

    #[inline(always)]
    fn retire_in(&self, slot: &Slot, id: u64) {
        slot.id.store(NO_ID, Relaxed);
        self.retired.store((id as u32).wrapping_add(1), Release);
    }
}
