//! The types of the collective extension, declared so that programs that use them compile. Its
//! operations are not implemented.

use super::*;

pub type DAT_IB_COLLECTIVE_HANDLE = DAT_HANDLE;
pub type DAT_IB_COLLECTIVE_RANK = c_uint;
pub type DAT_IB_COLLECTIVE_ID = c_uint;
pub type DAT_IB_COLLECTIVE_MEMBER = *mut c_void;

/// A collective operation has ended.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_IB_COLLECTIVE_EVENT_DATA {
    pub handle: DAT_HANDLE,
    pub context: DAT_CONTEXT,
}

c_enum! {
    /// The element type of a reduction.
    pub enum DAT_IB_COLLECTIVE_DATA_TYPE {
        DAT_IB_COLLECTIVE_TYPE_INT8 = 0,
        DAT_IB_COLLECTIVE_TYPE_UINT8 = 1,
        DAT_IB_COLLECTIVE_TYPE_INT16 = 2,
        DAT_IB_COLLECTIVE_TYPE_UINT16 = 3,
        DAT_IB_COLLECTIVE_TYPE_INT32 = 4,
        DAT_IB_COLLECTIVE_TYPE_UINT32 = 5,
        DAT_IB_COLLECTIVE_TYPE_INT64 = 6,
        DAT_IB_COLLECTIVE_TYPE_UINT64 = 7,
        DAT_IB_COLLECTIVE_TYPE_FLOAT = 8,
        DAT_IB_COLLECTIVE_TYPE_DOUBLE = 9,
        DAT_IB_COLLECTIVE_TYPE_LONG_DOUBLE = 10,
        DAT_IB_COLLECTIVE_TYPE_SHORT_INT = 11,
        DAT_IB_COLLECTIVE_TYPE_2INT = 12,
        DAT_IB_COLLECTIVE_TYPE_FLOAT_INT = 13,
        DAT_IB_COLLECTIVE_TYPE_LONG_INT = 14,
        DAT_IB_COLLECTIVE_TYPE_DOUBLE_INT = 15,
    }
}

c_enum! {
    /// The operator of a reduction.
    pub enum DAT_IB_COLLECTIVE_REDUCE_DATA_OP {
        DAT_IB_COLLECTIVE_REDUCE_OP_MAX = 0,
        DAT_IB_COLLECTIVE_REDUCE_OP_MIN = 1,
        DAT_IB_COLLECTIVE_REDUCE_OP_SUM = 2,
        DAT_IB_COLLECTIVE_REDUCE_OP_PROD = 3,
        DAT_IB_COLLECTIVE_REDUCE_OP_LAND = 4,
        DAT_IB_COLLECTIVE_REDUCE_OP_BAND = 5,
        DAT_IB_COLLECTIVE_REDUCE_OP_LOR = 6,
        DAT_IB_COLLECTIVE_REDUCE_OP_BOR = 7,
        DAT_IB_COLLECTIVE_REDUCE_OP_LXOR = 8,
        DAT_IB_COLLECTIVE_REDUCE_OP_BXOR = 9,
        DAT_IB_COLLECTIVE_REDUCE_OP_MAXLOC = 10,
        DAT_IB_COLLECTIVE_REDUCE_OP_MINLOC = 11,
    }
}

/// How the members of a group are spread over hosts.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_IB_COLLECTIVE_GROUP {
    pub local_size: c_int,
    pub local_rank: c_int,
    pub local_ranks: *mut c_int,
    pub external_size: c_int,
    pub external_rank: c_int,
    pub external_ranks: *mut c_int,
    pub intranode_table: *mut c_int,
    pub internode_table: *mut c_int,
    pub is_comm_world: c_int,
}
