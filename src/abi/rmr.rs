//! Remote memory regions, which cannot be made.

use super::call;
use crate::{
    dat::{Result, handle::Handle, pz::Pz},
    spec::*,
};

fn no_such_rmr() -> Result<()> {
    Err(error!(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_RMR, "there are no RMRs"))
}

/// Returns DAT_INSUFFICIENT_RESOURCES: max_rmrs is 0.
#[unsafe(no_mangle)]
pub extern "C" fn dat_rmr_create(pz: DAT_PZ_HANDLE, _rmr: *mut DAT_RMR_HANDLE) -> DAT_RETURN {
    call("dat_rmr_create", || {
        Handle::<Pz>::from_raw(pz).lock().map(drop)?;
        Err(error!(
            DAT_INSUFFICIENT_RESOURCES,
            DAT_RESOURCE_MEMORY_REGION,
            "RMRs are not supported; give the peer an LMR's rmr_context"
        ))
    })
}

/// Returns DAT_INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn dat_rmr_query(
    _rmr: DAT_RMR_HANDLE,
    _mask: DAT_RMR_PARAM_MASK,
    _param: *mut DAT_RMR_PARAM,
) -> DAT_RETURN {
    call("dat_rmr_query", no_such_rmr)
}

/// Returns DAT_INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn dat_rmr_bind(
    _rmr: DAT_RMR_HANDLE,
    _lmr: DAT_LMR_HANDLE,
    _range: *const DAT_LMR_TRIPLET,
    _privileges: DAT_MEM_PRIV_FLAGS,
    _va_type: DAT_VA_TYPE,
    _ep: DAT_EP_HANDLE,
    _cookie: DAT_RMR_COOKIE,
    _flags: DAT_COMPLETION_FLAGS,
    _rmr_context: *mut DAT_RMR_CONTEXT,
) -> DAT_RETURN {
    call("dat_rmr_bind", no_such_rmr)
}

/// Returns DAT_INVALID_HANDLE.
#[unsafe(no_mangle)]
pub extern "C" fn dat_rmr_free(_rmr: DAT_RMR_HANDLE) -> DAT_RETURN {
    call("dat_rmr_free", no_such_rmr)
}
