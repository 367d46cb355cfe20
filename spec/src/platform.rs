//! The scalar and address types that DAT leaves to each platform to define.

use super::*;

pub type DAT_UINT32 = u32;
pub type DAT_UINT64 = u64;
pub type DAT_UVERYLONG = c_ulonglong;
pub type DAT_PVOID = *mut c_void;
pub type DAT_COUNT = c_int;
pub type DAT_PADDR = DAT_UINT64;
pub type DAT_FD = c_int;

/// The three arguments of socket(2) that describe a connection.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_COMM {
    pub domain: c_int,
    pub r#type: c_int,
    pub protocol: c_int,
}
