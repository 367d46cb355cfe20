//! The `dat_rmr_*` exports. A remote memory region (RMR) is DAT's counterpart of a memory window.

use super::{
    arguments::{check_va_type, context_bits, free, input, output, query, store},
    call,
    foreign::forward,
};
use crate::{
    dat::{
        handle::Handle,
        rmr::{BindOptions, Rmr},
    },
    spec::*,
};

/// Creates an unbound RMR. Once bound, it can be accessed through any EP of the PZ.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_rmr_create(pz: DAT_PZ_HANDLE, rmr: *mut DAT_RMR_HANDLE) -> DAT_RETURN {
    forward!(rmr_create_func(pz, rmr));
    call("dat_rmr_create", || {
        // SAFETY: `rmr` is null or writable.
        let rmr = unsafe { output(rmr, DAT_INVALID_ARG2) }?;
        rmr.write(Rmr::create(Handle::from_raw(pz), DAT_RMR_SCOPE_PZ)?.raw());
        Ok(())
    })
}

/// Creates an unbound RMR. Once bound, it can be accessed only through the connection on which it
/// was bound, and that connection's peer can invalidate it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_rmr_create_for_ep(
    pz: DAT_PZ_HANDLE,
    rmr: *mut DAT_RMR_HANDLE,
) -> DAT_RETURN {
    forward!(rmr_create_for_ep_func(pz, rmr));
    call("dat_rmr_create_for_ep", || {
        // SAFETY: `rmr` is null or writable.
        let rmr = unsafe { output(rmr, DAT_INVALID_ARG2) }?;
        rmr.write(Rmr::create(Handle::from_raw(pz), DAT_RMR_SCOPE_EP)?.raw());
        Ok(())
    })
}

/// Describes an RMR. Every field is filled, whatever the mask. An unbound one has length 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_rmr_query(
    rmr: DAT_RMR_HANDLE,
    mask: DAT_RMR_PARAM_MASK,
    param: *mut DAT_RMR_PARAM,
) -> DAT_RETURN {
    forward!(rmr_query_func(rmr, mask, param));
    // SAFETY: `param` is null or writable.
    call("dat_rmr_query", || unsafe { query(rmr, param, Rmr::parameters) })
}

/// Binds an RMR to a range of an LMR under a new rkey, and invalidates its old rkey. A length of 0
/// only unbinds it. The bind completes among the EP's requests. If `lmr` is null, the lkey in
/// `range` identifies the LMR. `rmr_context`, which gets the rkey, may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_rmr_bind(
    rmr: DAT_RMR_HANDLE,
    lmr: DAT_LMR_HANDLE,
    range: *const DAT_LMR_TRIPLET,
    privileges: DAT_MEM_PRIV_FLAGS,
    va_type: DAT_VA_TYPE,
    ep: DAT_EP_HANDLE,
    cookie: DAT_RMR_COOKIE,
    flags: DAT_COMPLETION_FLAGS,
    rmr_context: *mut DAT_RMR_CONTEXT,
) -> DAT_RETURN {
    forward!(rmr_bind_func(rmr, lmr, range, privileges, va_type, ep, cookie, flags, rmr_context));
    call("dat_rmr_bind", || {
        let rmr = Handle::<Rmr>::from_raw(rmr);
        drop(rmr.lock()?);
        check_va_type(va_type)?;
        let lmr = Handle::optional(lmr);
        // SAFETY: `range` is null or readable.
        let range = *unsafe { input(range, DAT_INVALID_ARG3) }?;
        let options = BindOptions { lmr, range, privileges, cookie: context_bits(cookie), flags };
        let rkey = Rmr::bind(rmr, Handle::from_raw(ep), &options)?;
        // SAFETY: `rmr_context` is null or writable.
        unsafe { store(rmr_context, rkey) };
        Ok(())
    })
}

/// Invalidates an RMR's rkey, and frees the RMR.
#[unsafe(no_mangle)]
pub extern "C" fn dat_rmr_free(rmr: DAT_RMR_HANDLE) -> DAT_RETURN {
    forward!(rmr_free_func(rmr));
    call("dat_rmr_free", || free::<Rmr>(rmr))
}
