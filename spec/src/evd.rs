//! The flags and parameters of event dispatchers (EVDs) and consumer notification objects (CNOs).

use super::*;

c_enum! {
    /// The kinds of event that an EVD accepts.
    pub enum DAT_EVD_FLAGS {
        DAT_EVD_SOFTWARE_FLAG = 0x1,
        DAT_EVD_CR_FLAG = 0x10,
        DAT_EVD_DTO_FLAG = 0x20,
        DAT_EVD_CONNECTION_FLAG = 0x40,
        DAT_EVD_RMR_BIND_FLAG = 0x80,
        DAT_EVD_ASYNC_FLAG = 0x100,
        DAT_EVD_DEFAULT_FLAG = 0x1F0,
        DAT_EVD_EXTENSION_BASE = 0x200,
    }
}

c_enum! {
    /// Whether an EVD triggers its CNO and can be waited on, as ORed bits.
    pub enum DAT_EVD_STATE {
        DAT_EVD_STATE_ENABLED = 0x1,
        DAT_EVD_STATE_DISABLED = 0x2,
        DAT_EVD_STATE_WAITABLE = 0x4,
        DAT_EVD_STATE_UNWAITABLE = 0x8,
        DAT_EVD_STATE_CONFIG_NOTIFY = 0x10,
        DAT_EVD_STATE_CONFIG_SOLICITED = 0x20,
        DAT_EVD_STATE_CONFIG_THRESHOLD = 0x30,
    }
}

/// What dat_evd_query reports about an event dispatcher.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_EVD_PARAM {
    pub ia_handle: DAT_IA_HANDLE,
    pub evd_qlen: DAT_COUNT,
    pub evd_state: DAT_EVD_STATE,
    pub cno_handle: DAT_CNO_HANDLE,
    pub evd_flags: DAT_EVD_FLAGS,
}

c_enum! {
    /// Selects fields of DAT_EVD_PARAM.
    pub enum DAT_EVD_PARAM_MASK {
        DAT_EVD_FIELD_IA_HANDLE = 0x1,
        DAT_EVD_FIELD_EVD_QLEN = 0x2,
        DAT_EVD_FIELD_EVD_STATE = 0x4,
        DAT_EVD_FIELD_CNO = 0x8,
        DAT_EVD_FIELD_EVD_FLAGS = 0x10,
        DAT_EVD_FIELD_ALL = 0x1F,
    }
}

/// A CNO's agent. It is called with its instance data and the EVD that has an event.
pub type DAT_AGENT_FUNC = Option<unsafe extern "C" fn(DAT_PVOID, DAT_EVD_HANDLE)>;

/// An agent and its instance data. A CNO calls the agent once, on a library thread.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_OS_WAIT_PROXY_AGENT {
    pub instance_data: DAT_PVOID,
    pub proxy_agent_func: DAT_AGENT_FUNC,
}

c_enum! {
    /// Which member of DAT_CNO_PROXY is meant.
    pub enum DAT_PROXY_TYPE {
        DAT_PROXY_TYPE_NONE = 0,
        DAT_PROXY_TYPE_AGENT = 1,
        DAT_PROXY_TYPE_FD = 2,
    }
}

/// How a CNO notifies the program besides dat_cno_wait: by an agent or by a file descriptor.
#[repr(C)]
#[derive(Clone, Copy)]
pub union DAT_CNO_PROXY {
    pub agent: DAT_OS_WAIT_PROXY_AGENT,
    pub fd: DAT_FD,
    pub none: DAT_PVOID,
}

/// What dat_cno_query reports about a notification object.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DAT_CNO_PARAM {
    pub ia_handle: DAT_IA_HANDLE,
    pub proxy_type: DAT_PROXY_TYPE,
    pub proxy: DAT_CNO_PROXY,
}

c_enum! {
    /// Selects fields of DAT_CNO_PARAM.
    pub enum DAT_CNO_PARAM_MASK {
        DAT_CNO_FIELD_IA_HANDLE = 0x1,
        DAT_CNO_FIELD_PROXY_TYPE = 0x2,
        DAT_CNO_FIELD_PROXY = 0x3,
        DAT_CNO_FIELD_ALL = 0x4,
    }
}
