//! The log of a work queue's outstanding work requests. It supplies what a work completion lacks
//! for a DAT event: the EP, the cookie, the operation and a request's length.
//!
//! The EP adds records under its lock and the EVD retires them under its own, so posting and
//! polling share no lock.

use super::{
    event::{Event, Transfer, dto_status},
    ring::{Record, Ring},
};
use crate::{
    dat::{bound_range::BoundRanges, counter_table::EpCounters, ep::Ep, handle::Handle},
    runtime::cancellation,
    spec::*,
    transport::{Arrival, Completion, Status},
};
use std::sync::{Arc, atomic::AtomicBool};

/// A flag in a record's operation: the program suppressed the completion, so a success gives no
/// event even if the library signalled the work request to reclaim slots.
pub const INTERNAL_SIGNAL: DAT_DTOS = 1 << 31;
/// A flag in a record's operation: a success gives an event, but wakes no waiter.
pub const NO_NOTIFY: DAT_DTOS = 1 << 30;
/// The recorded operation of the drain WR that a disconnect posts. It never gives an event.
pub const DRAIN_WR: DAT_DTOS = 1 << 29;

pub struct WrLog {
    pub ep: Handle<Ep>,
    /// The `ep_handle` in the event of an SRQ receive: the EP, or its SRQ if `srq_in_events` is
    /// set.
    pub srq_event_handle: Handle<Ep>,
    pub counters: Arc<EpCounters>,
    pub ring: Ring,
    /// Whether a work request has completed with an error other than a flush.
    pub has_failed: AtomicBool,
    pub has_flushed: AtomicBool,
    /// Whether the EP must be told of its next SRQ receive, because it has a watermark of 0.
    pub is_watched: AtomicBool,
    pub bound_ranges: Arc<BoundRanges>,
    pub is_datagram: bool,
}

impl WrLog {
    pub fn new(
        ep: Handle<Ep>,
        counters: &Arc<EpCounters>,
        bound_ranges: &Arc<BoundRanges>,
        depth: u32,
    ) -> Self {
        Self {
            ep,
            srq_event_handle: ep,
            counters: counters.clone(),
            ring: Ring::new(depth),
            has_failed: AtomicBool::new(false),
            has_flushed: AtomicBool::new(false),
            is_watched: AtomicBool::new(false),
            bound_ranges: bound_ranges.clone(),
            is_datagram: false,
        }
    }

    /// The fast path of `retire`, for a successful send, write, read or plain receive with no flag
    /// bits. For any other completion it does nothing, and returns `None`.
    #[inline(always)]
    pub fn retire_usual(&self, completion: &Completion) -> Option<Transfer> {
        if completion.status != Status::Success {
            return None;
        }
        let Record { cookie, length, operation } = self.ring.read(completion.id as u32);
        let length = match operation {
            ..DAT_DTO_RECEIVE => length,
            DAT_DTO_RECEIVE if completion.arrival == Arrival::Send && !completion.is_quiet => {
                self.counters.add_transfer(DCNT_EP_RECV, completion.length);
                completion.length
            }
            _ => return None,
        };
        self.ring.retire(completion.id as u32);
        Some(Transfer {
            ep: self.ep,
            cookie,
            status: DAT_DTO_SUCCESS,
            length,
            operation,
            immediate: 0,
        })
    }

    /// Retires the completion's record, and the unsignalled ones before it, which have succeeded.
    /// The operation in the result still has its flag bits.
    #[inline]
    pub fn retire(&self, completion: &Completion) -> Transfer {
        let Record { cookie, length, operation } = self.ring.read(completion.id as u32);
        let transfer = if matches!(operation & !NO_NOTIFY, DAT_DTO_RECEIVE | DAT_IB_DTO_RECV_UD) {
            let mut transfer = Transfer::received(self.ep, cookie, completion);
            if operation & !NO_NOTIFY == DAT_IB_DTO_RECV_UD && completion.status == Status::Success
            {
                transfer.operation = DAT_IB_DTO_RECV_UD | transfer.operation & NO_NOTIFY;
            }
            transfer.operation |= operation & NO_NOTIFY;
            transfer
        } else {
            let status = dto_status(completion.status);
            Transfer { ep: self.ep, cookie, status, length, operation, immediate: 0 }
        };
        self.ring.retire(completion.id as u32);
        transfer
    }

    /// Returns the event for a retired transfer. A bind also releases the ranges that it held, and
    /// a receive with invalidate closes the range of that rkey.
    pub fn conclude(&self, transfer: Transfer) -> Event {
        let Transfer { cookie, status, .. } = transfer;
        if !matches!(transfer.operation, DAT_DTO_BIND_MW | DAT_DTO_RECEIVE_WITH_INVALIDATE) {
            return Event::Transfer(transfer);
        }
        // Closing a window calls the driver.
        let _postponed = cancellation::postpone();
        if transfer.operation == DAT_DTO_BIND_MW {
            return Event::Bind { rmr: self.bound_ranges.finish_bind(), cookie, status };
        }
        self.bound_ranges.invalidate(transfer.immediate);
        Event::Transfer(transfer)
    }

    /// Retires the oldest record as flushed, for when the transport will give no completion for it.
    pub fn flush_one(&self) -> Option<Transfer> {
        let id = self.ring.retired().into();
        let completion = Completion { id, status: Status::Flushed, ..Completion::default() };
        (self.ring.outstanding() > 0).then(|| self.retire(&completion).without_flags())
    }
}
