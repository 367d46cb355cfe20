//! Handles, and the types that every kind of object uses.

use super::*;

/// The size of a name, its final NUL included.
pub const DAT_NAME_MAX_LENGTH: usize = 256;

pub type DAT_NAME_PTR = *mut c_char;
/// Identifies an object. It is opaque: a program must not dereference it.
pub type DAT_HANDLE = DAT_PVOID;

pub type DAT_CNO_HANDLE = DAT_HANDLE;
pub type DAT_CR_HANDLE = DAT_HANDLE;
pub type DAT_CSP_HANDLE = DAT_HANDLE;
pub type DAT_EP_HANDLE = DAT_HANDLE;
pub type DAT_EVD_HANDLE = DAT_HANDLE;
pub type DAT_IA_HANDLE = DAT_HANDLE;
pub type DAT_LMR_HANDLE = DAT_HANDLE;
pub type DAT_PSP_HANDLE = DAT_HANDLE;
pub type DAT_PZ_HANDLE = DAT_HANDLE;
pub type DAT_RMR_HANDLE = DAT_HANDLE;
pub type DAT_RSP_HANDLE = DAT_HANDLE;
pub type DAT_SRQ_HANDLE = DAT_HANDLE;

c_enum! {
    /// The kind of object that a handle names.
    pub enum DAT_HANDLE_TYPE {
        DAT_HANDLE_TYPE_CR = 0,
        DAT_HANDLE_TYPE_EP = 1,
        DAT_HANDLE_TYPE_EVD = 2,
        DAT_HANDLE_TYPE_IA = 3,
        DAT_HANDLE_TYPE_LMR = 4,
        DAT_HANDLE_TYPE_PSP = 5,
        DAT_HANDLE_TYPE_PZ = 6,
        DAT_HANDLE_TYPE_RMR = 7,
        DAT_HANDLE_TYPE_RSP = 8,
        DAT_HANDLE_TYPE_CNO = 9,
        DAT_HANDLE_TYPE_SRQ = 10,
        DAT_HANDLE_TYPE_CSP = 11,
        DAT_HANDLE_TYPE_EXTENSION_BASE = 12,
    }
}

c_enum! {
    /// A truth value.
    pub enum DAT_BOOLEAN {
        DAT_FALSE = 0,
        DAT_TRUE = 1,
    }
}

/// An attribute as a pair of strings.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_NAMED_ATTR {
    pub name: *const c_char,
    pub value: *const c_char,
}

/// Eight bytes that belong to the program and come back unchanged.
#[repr(C)]
#[derive(Clone, Copy)]
pub union DAT_CONTEXT {
    pub as_ptr: DAT_PVOID,
    pub as_64: DAT_UINT64,
    pub as_index: DAT_UVERYLONG,
}

pub type DAT_DTO_COOKIE = DAT_CONTEXT;
pub type DAT_RMR_COOKIE = DAT_CONTEXT;

/// Microseconds, or DAT_TIMEOUT_INFINITE.
pub type DAT_TIMEOUT = DAT_UINT32;

c_enum! {
    /// Whether a close or a disconnect aborts outstanding work (abrupt), or does not (graceful).
    pub enum DAT_CLOSE_FLAGS {
        DAT_CLOSE_ABRUPT_FLAG = 0x0,
        DAT_CLOSE_GRACEFUL_FLAG = 0x1,
    }
}

/// Points to a sockaddr_in or a sockaddr_in6, whose port is ignored.
pub type DAT_IA_ADDRESS_PTR = *mut DAT_SOCK_ADDR;

/// A connection qualifier, which selects a service at an address, as a TCP port does.
pub type DAT_CONN_QUAL = DAT_UINT64;

/// The port at one end of a connection.
pub type DAT_PORT_QUAL = DAT_UINT64;

/// An operation of dat_extension_op.
pub type DAT_EXTENDED_OP = c_int;

pub const DAT_OPEN_EXTENSION_BASE: DAT_EXTENDED_OP = 0x1000;
pub const DAT_CLOSE_EXTENSION_BASE: DAT_EXTENDED_OP = 0x2000;
