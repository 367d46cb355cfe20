//! What one direction of an endpoint has posted and not yet seen complete.
//!
//! The endpoint writes records under its lock and the dispatcher retires them under its own,
//! so posting and polling share no lock.

use super::{
    event::{Event, Transfer, dto_status},
    ring::{Record, Ring},
};
use crate::{
    dat::{bound_range::BoundRanges, counters::EpCounters, ep::Ep, handle::Handle},
    runtime::cancellation,
    spec::*,
    transport::{Arrival, Completion, Status},
};
use std::sync::{Arc, atomic::AtomicBool};

/// A record's operation may carry these. The library has signalled it though the program did not.
pub const INTERNAL_SIGNAL: DAT_DTOS = 1 << 31;
/// Its success wakes no waiter.
pub const NO_NOTIFY: DAT_DTOS = 1 << 30;
/// The operation of a request that the library posted for itself.
pub const DRAIN_WR: DAT_DTOS = 1 << 29;

pub struct WrLog {
    pub ep: Handle<Ep>,
    /// What the completion of a shared receive has in `ep_handle`: the EP, or its SRQ.
    pub shared_subject: Handle<Ep>,
    pub counters: Arc<EpCounters>,
    pub ring: Ring,
    /// Whether anything has ended otherwise than well or flushed.
    pub has_failed: AtomicBool,
    pub has_flushed: AtomicBool,
    /// Whether the endpoint is to hear of its next shared receive.
    pub is_watched: AtomicBool,
    pub windows: Arc<BoundRanges>,
    pub is_datagram: bool,
}

impl WrLog {
    pub fn new(
        ep: Handle<Ep>,
        counters: &Arc<EpCounters>,
        windows: &Arc<BoundRanges>,
        depth: u32,
    ) -> Self {
        Self {
            ep,
            shared_subject: ep,
            counters: counters.clone(),
            ring: Ring::new(depth),
            has_failed: AtomicBool::new(false),
            has_flushed: AtomicBool::new(false),
            is_watched: AtomicBool::new(false),
            windows: windows.clone(),
            is_datagram: false,
        }
    }

    /// `retire`, for a send, write, read or receive that has succeeded and has no marks. It
    /// does nothing for any other.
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

    /// Retires the completion's record, and the suppressed ones before it, which succeeded.
    /// The operation still has its marks.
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

    /// The event for a transfer that has been retired, once windows have been seen to.
    pub fn conclude(&self, transfer: Transfer) -> Event {
        let Transfer { cookie, status, .. } = transfer;
        if !matches!(transfer.operation, DAT_DTO_BIND_MW | DAT_DTO_RECEIVE_WITH_INVALIDATE) {
            return Event::Transfer(transfer);
        }
        // Closing a window calls the driver.
        let _postponed = cancellation::postpone();
        if transfer.operation == DAT_DTO_BIND_MW {
            return Event::Bind { rmr: self.windows.finish_bind(), cookie, status };
        }
        self.windows.invalidate(transfer.immediate);
        Event::Transfer(transfer)
    }

    /// Retires the oldest record as flushed, for when the transport will not.
    pub fn flush_one(&self) -> Option<Transfer> {
        let id = self.ring.retired().into();
        let completion = Completion { id, status: Status::Flushed, ..Completion::default() };
        (self.ring.outstanding() > 0).then(|| self.retire(&completion).unmarked())
    }
}
