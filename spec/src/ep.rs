//! The attributes, states and flags of endpoints (EPs) and shared receive queues (SRQs).

use super::*;

c_enum! {
    /// How an operation is ordered and reported.
    pub enum DAT_COMPLETION_FLAGS {
        DAT_COMPLETION_DEFAULT_FLAG = 0x0,
        DAT_COMPLETION_SUPPRESS_FLAG = 0x1,
        DAT_COMPLETION_SOLICITED_WAIT_FLAG = 0x2,
        DAT_COMPLETION_UNSIGNALLED_FLAG = 0x4,
        DAT_COMPLETION_BARRIER_FENCE_FLAG = 0x8,
        DAT_COMPLETION_EVD_THRESHOLD_FLAG = 0x10,
        DAT_COMPLETION_LMR_INVALIDATE_FENCE_FLAG = 0x20,
    }
}

c_enum! {
    /// The class of service of a connection.
    pub enum DAT_QOS {
        DAT_QOS_BEST_EFFORT = 0x0,
        DAT_QOS_HIGH_THROUGHPUT = 0x1,
        DAT_QOS_LOW_LATENCY = 0x2,
        DAT_QOS_ECONOMY = 0x4,
        DAT_QOS_PREMIUM = 0x8,
    }
}

c_enum! {
    /// Whether a connection should use several paths.
    pub enum DAT_CONNECT_FLAGS {
        DAT_CONNECT_DEFAULT_FLAG = 0x0,
        DAT_CONNECT_MULTIPATH_FLAG = 0x1,
        DAT_CONNECT_MULTIPATH_REQUIRED_FLAG = 0x2,
    }
}

c_enum! {
    /// The kind of endpoint; RC is a reliable connection.
    pub enum DAT_SERVICE_TYPE {
        DAT_SERVICE_TYPE_RC = 0,
        DAT_SERVICE_TYPE_EXTENSION_BASE = 1,
    }
}

/// The sizes and options of an endpoint.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_EP_ATTR {
    pub service_type: DAT_SERVICE_TYPE,
    pub max_message_size: DAT_SEG_LENGTH,
    pub max_rdma_size: DAT_SEG_LENGTH,
    pub qos: DAT_QOS,
    pub recv_completion_flags: DAT_COMPLETION_FLAGS,
    pub request_completion_flags: DAT_COMPLETION_FLAGS,
    pub max_recv_dtos: DAT_COUNT,
    pub max_request_dtos: DAT_COUNT,
    pub max_recv_iov: DAT_COUNT,
    pub max_request_iov: DAT_COUNT,
    pub max_rdma_read_in: DAT_COUNT,
    pub max_rdma_read_out: DAT_COUNT,
    pub srq_soft_hw: DAT_COUNT,
    pub max_rdma_read_iov: DAT_COUNT,
    pub max_rdma_write_iov: DAT_COUNT,
    pub ep_transport_specific_count: DAT_COUNT,
    pub ep_transport_specific: *mut DAT_NAMED_ATTR,
    pub ep_provider_specific_count: DAT_COUNT,
    pub ep_provider_specific: *mut DAT_NAMED_ATTR,
}

c_enum! {
    /// The state of an endpoint's connection.
    pub enum DAT_EP_STATE {
        DAT_EP_STATE_UNCONNECTED = 0,
        DAT_EP_STATE_UNCONFIGURED_UNCONNECTED = 1,
        DAT_EP_STATE_RESERVED = 2,
        DAT_EP_STATE_UNCONFIGURED_RESERVED = 3,
        DAT_EP_STATE_PASSIVE_CONNECTION_PENDING = 4,
        DAT_EP_STATE_UNCONFIGURED_PASSIVE = 5,
        DAT_EP_STATE_ACTIVE_CONNECTION_PENDING = 6,
        DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING = 7,
        DAT_EP_STATE_UNCONFIGURED_TENTATIVE = 8,
        DAT_EP_STATE_CONNECTED = 9,
        DAT_EP_STATE_DISCONNECT_PENDING = 10,
        DAT_EP_STATE_DISCONNECTED = 11,
        DAT_EP_STATE_COMPLETION_PENDING = 12,
        DAT_EP_STATE_CONNECTED_SINGLE_PATH = 13,
        DAT_EP_STATE_CONNECTED_MULTI_PATH = 14,
    }
    pub const EP_STATE_NAMES: Names;
}

/// What dat_ep_query reports about an endpoint.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_EP_PARAM {
    pub ia_handle: DAT_IA_HANDLE,
    pub ep_state: DAT_EP_STATE,
    pub comm: DAT_COMM,
    pub local_ia_address_ptr: DAT_IA_ADDRESS_PTR,
    pub local_port_qual: DAT_PORT_QUAL,
    pub remote_ia_address_ptr: DAT_IA_ADDRESS_PTR,
    pub remote_port_qual: DAT_PORT_QUAL,
    pub pz_handle: DAT_PZ_HANDLE,
    pub recv_evd_handle: DAT_EVD_HANDLE,
    pub request_evd_handle: DAT_EVD_HANDLE,
    pub connect_evd_handle: DAT_EVD_HANDLE,
    pub srq_handle: DAT_SRQ_HANDLE,
    pub ep_attr: DAT_EP_ATTR,
}

/// Selects fields of DAT_EP_PARAM.
pub type DAT_EP_PARAM_MASK = DAT_UINT64;

pub const DAT_EP_FIELD_IA_HANDLE: DAT_EP_PARAM_MASK = 0x1_u64;
pub const DAT_EP_FIELD_EP_STATE: DAT_EP_PARAM_MASK = 0x2_u64;
pub const DAT_EP_FIELD_COMM: DAT_EP_PARAM_MASK = 0x4_u64;
pub const DAT_EP_FIELD_LOCAL_IA_ADDRESS_PTR: DAT_EP_PARAM_MASK = 0x8_u64;
pub const DAT_EP_FIELD_LOCAL_PORT_QUAL: DAT_EP_PARAM_MASK = 0x10_u64;
pub const DAT_EP_FIELD_REMOTE_IA_ADDRESS_PTR: DAT_EP_PARAM_MASK = 0x20_u64;
pub const DAT_EP_FIELD_REMOTE_PORT_QUAL: DAT_EP_PARAM_MASK = 0x40_u64;
pub const DAT_EP_FIELD_PZ_HANDLE: DAT_EP_PARAM_MASK = 0x80_u64;
pub const DAT_EP_FIELD_RECV_EVD_HANDLE: DAT_EP_PARAM_MASK = 0x100_u64;
pub const DAT_EP_FIELD_REQUEST_EVD_HANDLE: DAT_EP_PARAM_MASK = 0x200_u64;
pub const DAT_EP_FIELD_CONNECT_EVD_HANDLE: DAT_EP_PARAM_MASK = 0x400_u64;
pub const DAT_EP_FIELD_SRQ_HANDLE: DAT_EP_PARAM_MASK = 0x800_u64;
pub const DAT_EP_FIELD_EP_ATTR_SERVICE_TYPE: DAT_EP_PARAM_MASK = 0x1000_u64;
pub const DAT_EP_FIELD_EP_ATTR_MAX_MESSAGE_SIZE: DAT_EP_PARAM_MASK = 0x2000_u64;
pub const DAT_EP_FIELD_EP_ATTR_MAX_RDMA_SIZE: DAT_EP_PARAM_MASK = 0x4000_u64;
pub const DAT_EP_FIELD_EP_ATTR_QOS: DAT_EP_PARAM_MASK = 0x8000_u64;
pub const DAT_EP_FIELD_EP_ATTR_RECV_COMPLETION_FLAGS: DAT_EP_PARAM_MASK = 0x10000_u64;
pub const DAT_EP_FIELD_EP_ATTR_REQUEST_COMPLETION_FLAGS: DAT_EP_PARAM_MASK = 0x20000_u64;
pub const DAT_EP_FIELD_EP_ATTR_MAX_RECV_DTOS: DAT_EP_PARAM_MASK = 0x40000_u64;
pub const DAT_EP_FIELD_EP_ATTR_MAX_REQUEST_DTOS: DAT_EP_PARAM_MASK = 0x80000_u64;
pub const DAT_EP_FIELD_EP_ATTR_MAX_RECV_IOV: DAT_EP_PARAM_MASK = 0x100000_u64;
pub const DAT_EP_FIELD_EP_ATTR_MAX_REQUEST_IOV: DAT_EP_PARAM_MASK = 0x200000_u64;
pub const DAT_EP_FIELD_EP_ATTR_MAX_RDMA_READ_IN: DAT_EP_PARAM_MASK = 0x400000_u64;
pub const DAT_EP_FIELD_EP_ATTR_MAX_RDMA_READ_OUT: DAT_EP_PARAM_MASK = 0x800000_u64;
pub const DAT_EP_FIELD_EP_ATTR_SRQ_SOFT_HW: DAT_EP_PARAM_MASK = 0x1000000_u64;
pub const DAT_EP_FIELD_EP_ATTR_MAX_RDMA_READ_IOV: DAT_EP_PARAM_MASK = 0x2000000_u64;
pub const DAT_EP_FIELD_EP_ATTR_MAX_RDMA_WRITE_IOV: DAT_EP_PARAM_MASK = 0x4000000_u64;
pub const DAT_EP_FIELD_EP_ATTR_NUM_TRANSPORT_ATTR: DAT_EP_PARAM_MASK = 0x8000000_u64;
pub const DAT_EP_FIELD_EP_ATTR_TRANSPORT_SPECIFIC_ATTR: DAT_EP_PARAM_MASK = 0x10000000_u64;
pub const DAT_EP_FIELD_EP_ATTR_NUM_PROVIDER_ATTR: DAT_EP_PARAM_MASK = 0x20000000_u64;
pub const DAT_EP_FIELD_EP_ATTR_PROVIDER_SPECIFIC_ATTR: DAT_EP_PARAM_MASK = 0x40000000_u64;
pub const DAT_EP_FIELD_EP_ATTR_ALL: DAT_EP_PARAM_MASK = 0x7FFFF000_u64;
pub const DAT_EP_FIELD_ALL: DAT_EP_PARAM_MASK = 0x7FFFFFFF_u64;

pub const DAT_WATERMARK_INFINITE: DAT_COUNT = -1;
pub const DAT_HW_DEFAULT: DAT_COUNT = DAT_WATERMARK_INFINITE;
pub const DAT_SRQ_LW_DEFAULT: DAT_COUNT = 0;
/// Reported in place of a count that the adapter cannot give.
pub const DAT_VALUE_UNKNOWN: DAT_COUNT = -2;

c_enum! {
    /// Whether a shared receive queue is usable.
    pub enum DAT_SRQ_STATE {
        DAT_SRQ_STATE_ERROR = 0,
        DAT_SRQ_STATE_OPERATIONAL = 1,
        DAT_SRQ_STATE_SHUTDOWN = 2,
    }
}

/// The sizes of a shared receive queue.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_SRQ_ATTR {
    pub max_recv_dtos: DAT_COUNT,
    pub max_recv_iov: DAT_COUNT,
    pub low_watermark: DAT_COUNT,
}

/// What dat_srq_query reports about a shared receive queue.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_SRQ_PARAM {
    pub ia_handle: DAT_IA_HANDLE,
    pub srq_state: DAT_SRQ_STATE,
    pub pz_handle: DAT_PZ_HANDLE,
    pub max_recv_dtos: DAT_COUNT,
    pub max_recv_iov: DAT_COUNT,
    pub low_watermark: DAT_COUNT,
    pub available_dto_count: DAT_COUNT,
    pub outstanding_dto_count: DAT_COUNT,
}

c_enum! {
    /// Selects fields of DAT_SRQ_PARAM.
    pub enum DAT_SRQ_PARAM_MASK {
        DAT_SRQ_FIELD_IA_HANDLE = 0x1,
        DAT_SRQ_FIELD_SRQ_STATE = 0x2,
        DAT_SRQ_FIELD_PZ_HANDLE = 0x4,
        DAT_SRQ_FIELD_MAX_RECV_DTO = 0x8,
        DAT_SRQ_FIELD_MAX_RECV_IOV = 0x10,
        DAT_SRQ_FIELD_LOW_WATERMARK = 0x20,
        DAT_SRQ_FIELD_AVAILABLE_DTO_COUNT = 0x40,
        DAT_SRQ_FIELD_OUTSTANDING_DTO_COUNT = 0x80,
        DAT_SRQ_FIELD_ALL = 0xFF,
    }
}
