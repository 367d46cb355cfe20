//! What one direction of an endpoint has posted and not yet seen complete.
//!
//! The endpoint writes records under its lock and the dispatcher retires them under its own,
//! so posting and polling share no lock.

use super::event::{Event, Transfer, dto_status};
use crate::{
    dat::{counters::EpCounters, ep::Ep, handle::Handle, window::Windows},
    spec::*,
    transport::{Arrival, Completion, Status},
};
use std::sync::Arc;
use std::sync::atomic::{
    AtomicBool, AtomicU32, AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
};

/// A record's operation may carry these. The library has signalled it though the program did not.
pub const HIDDEN: DAT_DTOS = 1 << 31;
/// Its success wakes no waiter.
pub const QUIET: DAT_DTOS = 1 << 30;
/// The operation of a request that the library posted for itself.
pub const MARKER: DAT_DTOS = 1 << 29;

#[derive(Default)]
struct Record {
    cookie: AtomicU64,
    length: AtomicU32,
    operation: AtomicU32,
}

pub struct Ledger {
    pub ep: Handle<Ep>,
    pub counters: Arc<EpCounters>,
    /// A power of two of them, indexed by sequence number.
    records: Box<[Record]>,
    mask: u32,
    posted: AtomicU32,
    retired: AtomicU32,
    /// Whether anything has ended otherwise than well or flushed.
    pub has_failed: AtomicBool,
    pub has_flushed: AtomicBool,
    /// Whether the endpoint is to hear of its next shared receive.
    pub is_watched: AtomicBool,
    pub windows: Arc<Windows>,
    pub is_datagram: bool,
}

impl Ledger {
    pub fn new(
        ep: Handle<Ep>,
        counters: &Arc<EpCounters>,
        windows: &Arc<Windows>,
        depth: u32,
    ) -> Self {
        Self {
            ep,
            counters: counters.clone(),
            records: (0..depth.next_power_of_two()).map(|_| Record::default()).collect(),
            mask: depth.next_power_of_two() - 1,
            posted: AtomicU32::new(0),
            retired: AtomicU32::new(0),
            has_failed: AtomicBool::new(false),
            has_flushed: AtomicBool::new(false),
            is_watched: AtomicBool::new(false),
            windows: windows.clone(),
            is_datagram: false,
        }
    }

    #[inline]
    fn record(&self, sequence: u32) -> &Record {
        &self.records[(sequence & self.mask) as usize]
    }

    pub fn posted(&self) -> u32 {
        self.posted.load(Relaxed)
    }

    #[inline]
    pub fn outstanding(&self) -> u32 {
        self.posted.load(Relaxed).wrapping_sub(self.retired.load(Acquire))
    }

    /// Records an operation that is about to be posted, and returns its sequence number.
    #[inline]
    pub fn add(&self, cookie: u64, operation: DAT_DTOS, length: u32) -> u32 {
        let sequence = self.posted.load(Relaxed);
        let record = self.record(sequence);
        record.cookie.store(cookie, Relaxed);
        record.length.store(length, Relaxed);
        record.operation.store(operation, Relaxed);
        self.posted.store(sequence.wrapping_add(1), Release);
        sequence
    }

    /// Takes back the last `add`, whose post was refused.
    pub fn retract(&self) {
        self.posted.fetch_sub(1, Relaxed);
    }

    /// `retire`, for a send, write, read or receive that has succeeded and has no marks. It
    /// does nothing for any other.
    #[inline(always)]
    pub fn retire_usual(&self, completion: &Completion) -> Option<Transfer> {
        if completion.status != Status::Success {
            return None;
        }
        self.posted.load(Acquire);
        let sequence = completion.id as u32;
        let record = self.record(sequence);
        let operation = record.operation.load(Relaxed);
        let length = match operation {
            ..DAT_DTO_RECEIVE => record.length.load(Relaxed),
            DAT_DTO_RECEIVE if completion.arrival == Arrival::Send && !completion.is_quiet => {
                self.counters.add_transfer(DCNT_EP_RECV, completion.length);
                completion.length
            }
            _ => return None,
        };
        let cookie = record.cookie.load(Relaxed);
        self.retired.store(sequence.wrapping_add(1), Release);
        Some(Transfer {
            ep: self.ep,
            cookie,
            status: DAT_DTO_SUCCESS,
            length,
            operation,
            immediate: 0,
        })
    }

    /// Retires the completion's record, and the suppressed ones before it, which succeeded.
    /// The operation still has its marks.
    #[inline]
    pub fn retire(&self, completion: &Completion) -> Transfer {
        // The completion came by way of the device; this load makes the record visible too.
        self.posted.load(Acquire);
        let sequence = completion.id as u32;
        let record = self.record(sequence);
        let (cookie, operation) = (record.cookie.load(Relaxed), record.operation.load(Relaxed));
        let transfer = if matches!(operation & !QUIET, DAT_DTO_RECEIVE | DAT_IB_DTO_RECV_UD) {
            let mut transfer = Transfer::received(self.ep, cookie, completion);
            if operation & !QUIET == DAT_IB_DTO_RECV_UD && completion.status == Status::Success {
                transfer.operation = DAT_IB_DTO_RECV_UD | transfer.operation & QUIET;
            }
            transfer.operation |= operation & QUIET;
            transfer
        } else {
            let (status, length) = (dto_status(completion.status), record.length.load(Relaxed));
            Transfer { ep: self.ep, cookie, status, length, operation, immediate: 0 }
        };
        self.retired.store(sequence.wrapping_add(1), Release);
        transfer
    }

    /// False for a post that the driver refused, and has flushed all the same.
    pub fn awaits(&self, completion: &Completion) -> bool {
        let retired = self.retired.load(Relaxed);
        (completion.id as u32).wrapping_sub(retired)
            < self.posted.load(Acquire).wrapping_sub(retired)
    }

    /// The event for a transfer that has been retired, once windows have been seen to.
    pub fn conclude(&self, transfer: Transfer) -> Event {
        let Transfer { cookie, status, .. } = transfer;
        match transfer.operation {
            DAT_DTO_BIND_MW => {
                return Event::Bind { rmr: self.windows.finish_bind(), cookie, status };
            }
            DAT_DTO_RECEIVE_WITH_INVALIDATE => self.windows.invalidate(transfer.immediate),
            _ => {}
        }
        Event::Transfer(transfer)
    }

    /// Retires the oldest record as flushed, for when the transport will not.
    pub fn flush_one(&self) -> Option<Transfer> {
        let id = self.retired.load(Relaxed).into();
        let completion = Completion { id, status: Status::Flushed, ..Completion::default() };
        (self.outstanding() > 0).then(|| self.retire(&completion).unmarked())
    }
}
