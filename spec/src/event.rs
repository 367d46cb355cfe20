//! `DAT_EVENT`, which a program dequeues from an EVD, and the data of each kind of event.

use super::*;

c_enum! {
    /// What happened, and so which member of DAT_EVENT_DATA is meant.
    pub enum DAT_EVENT_NUMBER {
        DAT_DTO_COMPLETION_EVENT = 0x1,
        DAT_RMR_BIND_COMPLETION_EVENT = 0x1001,
        DAT_CONNECTION_REQUEST_EVENT = 0x2001,
        DAT_CONNECTION_EVENT_ESTABLISHED = 0x4001,
        DAT_CONNECTION_EVENT_PEER_REJECTED = 0x4002,
        DAT_CONNECTION_EVENT_NON_PEER_REJECTED = 0x4003,
        DAT_CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR = 0x4004,
        DAT_CONNECTION_EVENT_DISCONNECTED = 0x4005,
        DAT_CONNECTION_EVENT_BROKEN = 0x4006,
        DAT_CONNECTION_EVENT_TIMED_OUT = 0x4007,
        DAT_CONNECTION_EVENT_UNREACHABLE = 0x4008,
        DAT_ASYNC_ERROR_EVD_OVERFLOW = 0x8001,
        DAT_ASYNC_ERROR_IA_CATASTROPHIC = 0x8002,
        DAT_ASYNC_ERROR_EP_BROKEN = 0x8003,
        DAT_ASYNC_ERROR_TIMED_OUT = 0x8004,
        DAT_ASYNC_ERROR_PROVIDER_INTERNAL_ERROR = 0x8005,
        DAT_HA_DOWN_TO_1 = 0x8101,
        DAT_HA_UP_TO_MULTI_PATH = 0x8102,
        DAT_SOFTWARE_EVENT = 0x10001,
        DAT_EXTENSION_EVENT = 0x20000,
        DAT_IB_EXTENSION_RANGE_BASE = 0x40000,
        DAT_IW_EXTENSION_RANGE_BASE = 0x80000,
    }
}

c_enum! {
    /// The kind of operation that completed.
    pub enum DAT_DTOS {
        DAT_DTO_SEND = 0,
        DAT_DTO_RDMA_WRITE = 1,
        DAT_DTO_RDMA_READ = 2,
        DAT_DTO_RECEIVE = 3,
        DAT_DTO_RECEIVE_WITH_INVALIDATE = 4,
        DAT_DTO_BIND_MW = 5,
        DAT_DTO_LMR_FMR = 6,
        DAT_DTO_LMR_INVALIDATE = 7,
        DAT_DTO_EXTENSION_BASE = 8,
    }
}

c_enum! {
    /// The status of a completion, DAT's counterpart of ibv_wc_status.
    pub enum DAT_DTO_COMPLETION_STATUS {
        DAT_DTO_SUCCESS = 0,
        DAT_DTO_ERR_FLUSHED = 1,
        DAT_DTO_ERR_LOCAL_LENGTH = 2,
        DAT_DTO_ERR_LOCAL_EP = 3,
        DAT_DTO_ERR_LOCAL_PROTECTION = 4,
        DAT_DTO_ERR_BAD_RESPONSE = 5,
        DAT_DTO_ERR_REMOTE_ACCESS = 6,
        DAT_DTO_ERR_REMOTE_RESPONDER = 7,
        DAT_DTO_ERR_TRANSPORT = 8,
        DAT_DTO_ERR_RECEIVER_NOT_READY = 9,
        DAT_DTO_ERR_PARTIAL_PACKET = 10,
        DAT_RMR_OPERATION_FAILED = 11,
        DAT_DTO_ERR_LOCAL_MM_ERROR = 12,
    }
}

/// The completion of a send, a receive, an RDMA read or an RDMA write.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_DTO_COMPLETION_EVENT_DATA {
    pub ep_handle: DAT_EP_HANDLE,
    pub user_cookie: DAT_DTO_COOKIE,
    pub status: DAT_DTO_COMPLETION_STATUS,
    pub transfered_length: DAT_SEG_LENGTH,
    pub operation: DAT_DTOS,
    pub rmr_context: DAT_RMR_CONTEXT,
}

/// The completion of dat_rmr_bind.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_RMR_BIND_COMPLETION_EVENT_DATA {
    pub rmr_handle: DAT_RMR_HANDLE,
    pub user_cookie: DAT_RMR_COOKIE,
    pub status: DAT_DTO_COMPLETION_STATUS,
}

/// A peer asks to connect.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_CR_ARRIVAL_EVENT_DATA {
    pub sp_handle: DAT_SP_HANDLE,
    pub local_ia_address_ptr: DAT_IA_ADDRESS_PTR,
    pub conn_qual: DAT_CONN_QUAL,
    pub cr_handle: DAT_CR_HANDLE,
    pub truncate_flag: DAT_BOOLEAN,
}

/// A connection began, ended or failed. The private data is valid until the
/// endpoint is reset or freed.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_CONNECTION_EVENT_DATA {
    pub ep_handle: DAT_EP_HANDLE,
    pub private_data_size: DAT_COUNT,
    pub private_data: DAT_PVOID,
}

/// An asynchronous event. The kind of object in dat_handle decides which DAT_*_ASYNC_ERROR_REASON
/// the reason is.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_ASYNCH_ERROR_EVENT_DATA {
    pub dat_handle: DAT_HANDLE,
    pub reason: DAT_COUNT,
}

c_enum! {
    /// Why an asynchronous event names an adapter.
    pub enum DAT_IA_ASYNC_ERROR_REASON {
        DAT_IA_CATASTROPHIC_ERROR = 0,
        DAT_IA_OTHER_ERROR = 1,
    }
}

c_enum! {
    /// Why an asynchronous event names an endpoint.
    pub enum DAT_EP_ASYNC_ERROR_REASON {
        DAT_EP_TRANSFER_TO_ERROR = 0,
        DAT_EP_OTHER_ERROR = 1,
        DAT_SRQ_SOFT_HIGH_WATERMARK_EVENT = 2,
    }
}

c_enum! {
    /// Why an asynchronous event names a dispatcher.
    pub enum DAT_EVD_ASYNC_ERROR_REASON {
        DAT_EVD_OVERFLOW_ERROR = 0,
        DAT_EVD_OTHER_ERROR = 1,
    }
}

c_enum! {
    /// Why an asynchronous event names a shared receive queue.
    pub enum DAT_SRQ_ASYNC_ERROR_REASON {
        DAT_SRQ_TRANSFER_TO_ERROR = 0,
        DAT_SRQ_OTHER_ERROR = 1,
        DAT_SRQ_LOW_WATERMARK_EVENT = 2,
    }
}

c_enum! {
    /// Why an asynchronous event names a local region.
    pub enum DAT_LMR_ASYNC_ERROR_REASON {
        DAT_LMR_OTHER_ERROR = 0,
    }
}

c_enum! {
    /// Why an asynchronous event names a remote region.
    pub enum DAT_RMR_ASYNC_ERROR_REASON {
        DAT_RMR_OTHER_ERROR = 0,
    }
}

c_enum! {
    /// Why an asynchronous event names a protection zone.
    pub enum DAT_PZ_ASYNC_ERROR_REASON {
        DAT_PZ_OTHER_ERROR = 0,
    }
}

/// What the program gave to dat_evd_post_se.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_SOFTWARE_EVENT_DATA {
    pub pointer: DAT_PVOID,
}

/// The details of an event.
#[repr(C)]
#[derive(Clone, Copy)]
pub union DAT_EVENT_DATA {
    pub dto_completion_event_data: DAT_DTO_COMPLETION_EVENT_DATA,
    pub rmr_completion_event_data: DAT_RMR_BIND_COMPLETION_EVENT_DATA,
    pub cr_arrival_event_data: DAT_CR_ARRIVAL_EVENT_DATA,
    pub connect_event_data: DAT_CONNECTION_EVENT_DATA,
    pub asynch_error_event_data: DAT_ASYNCH_ERROR_EVENT_DATA,
    pub software_event_data: DAT_SOFTWARE_EVENT_DATA,
}

/// One entry of an event dispatcher.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_EVENT {
    pub event_number: DAT_EVENT_NUMBER,
    pub evd_handle: DAT_EVD_HANDLE,
    pub event_data: DAT_EVENT_DATA,
    pub event_extension_data: [DAT_UINT64; 8],
}
