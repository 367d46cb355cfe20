//! Events as an EVD queues them. Pointers are kept as addresses, so that events are `Send`.

use crate::{
    dat::handle::UntypedHandle,
    spec::*,
    transport::{Arrival, Completion, Status},
};
use std::net::Ipv4Addr;

#[repr(u32)]
#[derive(Clone, Copy)]
pub enum Event {
    Transfer(Transfer),
    Bind {
        rmr: UntypedHandle,
        cookie: u64,
        status: DAT_DTO_COMPLETION_STATUS,
    },
    Resolved {
        queue_pair: u32,
        peer: Peer,
    },
    Request {
        is_datagram: bool,
        service_point: usize,
        local_address: usize,
        qualifier: u64,
        cr: UntypedHandle,
    },
    Connection {
        number: DAT_EVENT_NUMBER,
        ep: UntypedHandle,
        data: usize,
        data_size: DAT_COUNT,
    },
    Async {
        number: DAT_EVENT_NUMBER,
        subject: usize,
        reason: u32,
    },
    Software {
        pointer: usize,
    },
}

// Every completion is copied in and out of the queue as an `Event`, so no other variant may be
// larger than `Transfer`.
const _: () = assert!(size_of::<Event>() == 8 + size_of::<Transfer>());

impl Event {
    /// Whether this event reports an error, other than a flush, that may belong to one of
    /// `subjects`: an EP and its SRQ. A bind's event names no EP, so any failed bind counts.
    pub fn is_failure_on(&self, subjects: [DAT_HANDLE; 2]) -> bool {
        let status = match *self {
            Self::Transfer(transfer) if subjects.contains(&transfer.ep.raw()) => transfer.status,
            Self::Bind { status, .. } => status,
            _ => return false,
        };
        !matches!(status, DAT_DTO_SUCCESS | DAT_DTO_ERR_FLUSHED)
    }
}

/// The resolved peer of a UD EP.
#[derive(Clone, Copy)]
pub struct Peer {
    pub ep: UntypedHandle,
    pub address_handle: u64,
    pub data: usize,
    pub data_size: u8,
    pub ip: Ipv4Addr,
    pub is_passive: bool,
}

/// A completed send, receive, read, write or atomic. The fields are in the order of
/// `DAT_DTO_COMPLETION_EVENT_DATA`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Transfer {
    pub ep: UntypedHandle,
    pub cookie: u64,
    pub status: DAT_DTO_COMPLETION_STATUS,
    pub length: u32,
    pub operation: DAT_DTOS,
    pub immediate: u32,
}

impl From<Transfer> for Event {
    #[inline]
    fn from(transfer: Transfer) -> Self {
        Self::Transfer(transfer)
    }
}

impl Transfer {
    pub fn flushed(ep: UntypedHandle, cookie: u64, operation: DAT_DTOS, length: u32) -> Self {
        Self { ep, cookie, status: DAT_DTO_ERR_FLUSHED, length, operation, immediate: 0 }
    }

    #[inline]
    pub fn received(ep: UntypedHandle, cookie: u64, completion: &Completion) -> Self {
        Self {
            ep,
            cookie,
            status: dto_status(completion.status),
            length: completion.length,
            operation: match completion.arrival {
                Arrival::Send => DAT_DTO_RECEIVE,
                Arrival::SendImmediate => DAT_IB_DTO_RECV_MSG_IMMED,
                Arrival::SendInvalidate => DAT_DTO_RECEIVE_WITH_INVALIDATE,
                Arrival::WriteImmediate => DAT_IB_DTO_RECV_IMMED,
            },
            immediate: completion.immediate,
        }
    }
}

#[inline]
pub fn dto_status(status: Status) -> DAT_DTO_COMPLETION_STATUS {
    match status {
        Status::Success => DAT_DTO_SUCCESS,
        Status::Flushed => DAT_DTO_ERR_FLUSHED,
        Status::LocalLength => DAT_DTO_ERR_LOCAL_LENGTH,
        Status::LocalOperation => DAT_DTO_ERR_LOCAL_EP,
        Status::LocalProtection => DAT_DTO_ERR_LOCAL_PROTECTION,
        Status::BindFailed => DAT_RMR_OPERATION_FAILED,
        Status::BadResponse => DAT_DTO_ERR_BAD_RESPONSE,
        Status::RemoteAccess => DAT_DTO_ERR_REMOTE_ACCESS,
        Status::RemoteOperation => DAT_DTO_ERR_REMOTE_RESPONDER,
        Status::Transport => DAT_DTO_ERR_TRANSPORT,
        Status::ReceiverNotReady => DAT_DTO_ERR_RECEIVER_NOT_READY,
    }
}
