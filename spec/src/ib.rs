//! The InfiniBand extensions: immediate data, atomics and datagrams.

use super::*;

pub const DAT_IB_EXTENSION_VERSION: DAT_COUNT = 209;

c_enum! {
    /// The second argument of dat_extension_op.
    pub enum DAT_IB_OP {
        DAT_IB_FETCH_AND_ADD_OP = 0x0,
        DAT_IB_CMP_AND_SWAP_OP = 0x1,
        DAT_IB_RDMA_WRITE_IMMED_OP = 0x2,
        DAT_IB_UD_SEND_OP = 0x3,
        DAT_IB_QUERY_COUNTERS_OP = 0x4,
        DAT_IB_PRINT_COUNTERS_OP = 0x5,
        DAT_IB_COLLECTIVE_CREATE_MEMBER_OP = 0x6,
        DAT_IB_COLLECTIVE_FREE_MEMBER_OP = 0x7,
        DAT_IB_COLLECTIVE_CREATE_GROUP_OP = 0x8,
        DAT_IB_COLLECTIVE_FREE_GROUP_OP = 0x9,
        DAT_IB_COLLECTIVE_SET_CLOCK_OP = 0xA,
        DAT_IB_COLLECTIVE_READ_CLOCK_OP = 0xB,
        DAT_IB_COLLECTIVE_SCATTER_OP = 0xC,
        DAT_IB_COLLECTIVE_SCATTERV_OP = 0xD,
        DAT_IB_COLLECTIVE_GATHER_OP = 0xE,
        DAT_IB_COLLECTIVE_GATHERV_OP = 0xF,
        DAT_IB_COLLECTIVE_ALLGATHER_OP = 0x10,
        DAT_IB_COLLECTIVE_ALLGATHERV_OP = 0x11,
        DAT_IB_COLLECTIVE_ALLTOALL_OP = 0x12,
        DAT_IB_COLLECTIVE_ALLTOALLV_OP = 0x13,
        DAT_IB_COLLECTIVE_REDUCE_OP = 0x14,
        DAT_IB_COLLECTIVE_ALLREDUCE_OP = 0x15,
        DAT_IB_COLLECTIVE_REDUCE_SCATTER_OP = 0x16,
        DAT_IB_COLLECTIVE_SCAN_OP = 0x17,
        DAT_IB_COLLECTIVE_BROADCAST_OP = 0x18,
        DAT_IB_COLLECTIVE_BARRIER_OP = 0x19,
        DAT_IB_START_COUNTERS_OP = 0x1A,
        DAT_IB_STOP_COUNTERS_OP = 0x1B,
        DAT_IB_UD_CM_FREE_OP = 0x1C,
        DAT_IB_UD_AH_FREE_OP = 0x1D,
        DAT_IB_OPEN_QUERY_OP = 0x1000,
        DAT_IB_CLOSE_QUERY_OP = 0x2000,
    }
}

c_enum! {
    /// Further values of DAT_EVENT_NUMBER.
    pub enum DAT_IB_EVENT_NUMBER {
        DAT_IB_DTO_EVENT = 0x40000,
        DAT_IB_UD_CONNECTION_REQUEST_EVENT = 0x40001,
        DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED = 0x40002,
        DAT_IB_UD_CONNECTION_REJECT_EVENT = 0x40003,
        DAT_IB_UD_CONNECTION_ERROR_EVENT = 0x40004,
        DAT_IB_COLLECTIVE_EVENT = 0x40005,
    }
}

c_enum! {
    /// What an extension event reports.
    pub enum DAT_IB_EXT_TYPE {
        DAT_IB_FETCH_AND_ADD = 0,
        DAT_IB_CMP_AND_SWAP = 1,
        DAT_IB_RDMA_WRITE_IMMED = 2,
        DAT_IB_RDMA_WRITE_IMMED_DATA = 3,
        DAT_IB_RECV_IMMED_DATA = 4,
        DAT_IB_UD_CONNECT_REQUEST = 5,
        DAT_IB_UD_REMOTE_AH = 6,
        DAT_IB_UD_PASSIVE_REMOTE_AH = 7,
        DAT_IB_UD_SEND = 8,
        DAT_IB_UD_RECV = 9,
        DAT_IB_UD_CONNECT_REJECT = 10,
        DAT_IB_UD_CONNECT_ERROR = 11,
        DAT_IB_COLLECTIVE_CREATE_STATUS = 12,
        DAT_IB_COLLECTIVE_CREATE_DATA = 13,
        DAT_IB_COLLECTIVE_CLOCK_SET_STATUS = 14,
        DAT_IB_COLLECTIVE_SCATTER_STATUS = 15,
        DAT_IB_COLLECTIVE_SCATTERV_STATUS = 16,
        DAT_IB_COLLECTIVE_GATHER_STATUS = 17,
        DAT_IB_COLLECTIVE_GATHERV_STATUS = 18,
        DAT_IB_COLLECTIVE_ALLGATHER_STATUS = 19,
        DAT_IB_COLLECTIVE_ALLGATHERV_STATUS = 20,
        DAT_IB_COLLECTIVE_ALLTOALL_STATUS = 21,
        DAT_IB_COLLECTIVE_ALLTOALLV_STATUS = 22,
        DAT_IB_COLLECTIVE_REDUCE_STATUS = 23,
        DAT_IB_COLLECTIVE_ALLREDUCE_STATUS = 24,
        DAT_IB_COLLECTIVE_REDUCE_SCATTER_STATUS = 25,
        DAT_IB_COLLECTIVE_SCAN_STATUS = 26,
        DAT_IB_COLLECTIVE_BROADCAST_STATUS = 27,
        DAT_IB_COLLECTIVE_BARRIER_STATUS = 28,
    }
}

c_enum! {
    /// How an extension operation ended. Completions carry their DTO status here.
    pub enum DAT_IB_STATUS {
        DAT_OP_SUCCESS = 0,
        DAT_IB_OP_ERR = 1,
        DAT_IB_COLL_COMP_ERR = 2,
    }
}

c_enum! {
    /// Further values of DAT_RETURN_TYPE.
    pub enum DAT_IB_RETURN {
        DAT_IB_ERR = 0x10000000,
        DAT_IB_COLLECTIVE_ERR = 0x10000001,
    }
}

c_enum! {
    /// Further values of DAT_DTOS.
    pub enum DAT_IB_DTOS {
        DAT_IB_DTO_RDMA_WRITE_IMMED = 8,
        DAT_IB_DTO_RECV_IMMED = 9,
        DAT_IB_DTO_FETCH_ADD = 10,
        DAT_IB_DTO_CMP_SWAP = 11,
        DAT_IB_DTO_RECV_MSG_IMMED = 12,
        DAT_IB_DTO_SEND_UD = 13,
        DAT_IB_DTO_RECV_UD = 14,
        DAT_IB_DTO_RECV_UD_IMMED = 15,
        DAT_IB_DTO_COLLECTIVES = 16,
    }
}

c_enum! {
    /// Further values of DAT_HANDLE_TYPE.
    pub enum DAT_IB_HANDLE_TYPE {
        DAT_IB_HANDLE_TYPE_EXT = 12,
        DAT_IB_HANDLE_TYPE_COLLECTIVE = 13,
    }
}

c_enum! {
    /// Further values of DAT_EVD_FLAGS.
    pub enum DAT_IB_EVD_EXTENSION_FLAGS {
        DAT_IB_EVD_EXTENSION_FLAG = 0x200,
    }
}

c_enum! {
    /// Further privileges, which DAT_MEM_PRIV_ALL_FLAG does not include.
    pub enum DAT_IB_MEM_PRIV_FLAGS {
        DAT_IB_MEM_PRIV_REMOTE_ATOMIC = 0x40,
    }
}

c_enum! {
    /// Further values of DAT_SERVICE_TYPE.
    pub enum DAT_IB_SERVICE_TYPE {
        DAT_IB_SERVICE_TYPE_UD = 1,
    }
}

/// cbindgen:ignore
pub type ibv_ah = c_void;
/// cbindgen:ignore
pub type DAT_SOCK_ADDR6 = libc::sockaddr_in6;

/// The destination of a UD send: an address handle and a QP number.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_IB_ADDR_HANDLE {
    pub ah: *mut ibv_ah,
    pub qpn: DAT_UINT32,
    pub ia_addr: DAT_SOCK_ADDR6,
}

/// The immediate data of an RDMA write, in the sender's byte order.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_IB_IMMED_DATA {
    pub data: DAT_UINT32,
}
