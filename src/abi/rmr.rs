//! Remote memory regions.

use super::{
    arguments::{check_va_type, context_bits, create, free, input, query, store},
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

/// Makes an unbound RMR that will admit every endpoint of the zone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_rmr_create(pz: DAT_PZ_HANDLE, rmr: *mut DAT_RMR_HANDLE) -> DAT_RETURN {
    forward!(rmr_create_func(pz, rmr));
    // SAFETY: the contract of every export.
    call("dat_rmr_create", || unsafe {
        create(rmr, DAT_INVALID_ARG2, || Rmr::create(Handle::from_raw(pz), DAT_RMR_SCOPE_PZ))
    })
}

/// Makes an unbound RMR that will admit only the connection on which it is bound, and whose
/// peer can invalidate it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_rmr_create_for_ep(
    pz: DAT_PZ_HANDLE,
    rmr: *mut DAT_RMR_HANDLE,
) -> DAT_RETURN {
    forward!(rmr_create_for_ep_func(pz, rmr));
    // SAFETY: the contract of every export.
    call("dat_rmr_create_for_ep", || unsafe {
        create(rmr, DAT_INVALID_ARG2, || Rmr::create(Handle::from_raw(pz), DAT_RMR_SCOPE_EP))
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
    // SAFETY: the contract of every export.
    call("dat_rmr_query", || unsafe { query(rmr, param, Rmr::parameters) })
}

/// Opens a range of an LMR under a new key, and withdraws the old one. A length of 0 only
/// withdraws. It completes among the endpoint's requests. If `lmr` is null, the range's key
/// names it. `rmr_context` may be null.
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
    // SAFETY: the contract of every export.
    call("dat_rmr_bind", || unsafe {
        let rmr = Handle::<Rmr>::from_raw(rmr);
        drop(rmr.lock()?);
        check_va_type(va_type)?;
        let (lmr, range) = (Handle::optional(lmr), *input(range, DAT_INVALID_ARG3)?);
        let options = BindOptions { lmr, range, privileges, cookie: context_bits(cookie), flags };
        store(rmr_context, Rmr::bind(rmr, Handle::from_raw(ep), &options)?);
        Ok(())
    })
}

/// Withdraws an RMR's key, and frees it.
#[unsafe(no_mangle)]
pub extern "C" fn dat_rmr_free(rmr: DAT_RMR_HANDLE) -> DAT_RETURN {
    forward!(rmr_free_func(rmr));
    call("dat_rmr_free", || free::<Rmr>(rmr))
}
