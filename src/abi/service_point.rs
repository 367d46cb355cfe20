//! Public and reserved service points.

use super::{
    arguments::{create, free, output, query},
    call,
};
use crate::{
    dat::{
        handle::Handle,
        service_point::{Psp, Rsp},
    },
    spec::*,
};

/// Listens on a qualifier, at the adapter's address only.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_psp_create(
    ia: DAT_IA_HANDLE,
    qualifier: DAT_CONN_QUAL,
    evd: DAT_EVD_HANDLE,
    flags: DAT_PSP_FLAGS,
    psp: *mut DAT_PSP_HANDLE,
) -> DAT_RETURN {
    // SAFETY: the contract of every export.
    call("dat_psp_create", || unsafe {
        create(psp, DAT_INVALID_ARG5, || {
            Psp::create(Handle::from_raw(ia), Some(qualifier), Handle::from_raw(evd), flags)
        })
    })
}

/// Listens on a free qualifier below 65536, and tells which.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_psp_create_any(
    ia: DAT_IA_HANDLE,
    qualifier: *mut DAT_CONN_QUAL,
    evd: DAT_EVD_HANDLE,
    flags: DAT_PSP_FLAGS,
    psp: *mut DAT_PSP_HANDLE,
) -> DAT_RETURN {
    // SAFETY: the contract of every export.
    call("dat_psp_create_any", || unsafe {
        let qualifier = output(qualifier, DAT_INVALID_ARG2)?;
        create(psp, DAT_INVALID_ARG5, || {
            let handle = Psp::create(Handle::from_raw(ia), None, Handle::from_raw(evd), flags)?;
            qualifier.write(handle.lock()?.parameters().conn_qual);
            Ok(handle)
        })
    })
}

/// Describes a public service point. Every field is filled, whatever the mask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_psp_query(
    psp: DAT_PSP_HANDLE,
    _mask: DAT_PSP_PARAM_MASK,
    param: *mut DAT_PSP_PARAM,
) -> DAT_RETURN {
    // SAFETY: the contract of every export.
    call("dat_psp_query", || unsafe { query(psp, param, |psp: &mut Psp| psp.parameters()) })
}

/// Stops listening. Connections, and requests that have arrived, are not affected.
#[unsafe(no_mangle)]
pub extern "C" fn dat_psp_free(psp: DAT_PSP_HANDLE) -> DAT_RETURN {
    call("dat_psp_free", || free::<Psp>(psp))
}

/// Listens for one request, and reserves an unconnected endpoint for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_rsp_create(
    ia: DAT_IA_HANDLE,
    qualifier: DAT_CONN_QUAL,
    ep: DAT_EP_HANDLE,
    evd: DAT_EVD_HANDLE,
    rsp: *mut DAT_RSP_HANDLE,
) -> DAT_RETURN {
    // SAFETY: the contract of every export.
    call("dat_rsp_create", || unsafe {
        create(rsp, DAT_INVALID_ARG5, || {
            Rsp::create(
                Handle::from_raw(ia),
                qualifier,
                Handle::from_raw(ep),
                Handle::from_raw(evd),
            )
        })
    })
}

/// Describes a reserved service point. Every field is filled, whatever the mask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_rsp_query(
    rsp: DAT_RSP_HANDLE,
    _mask: DAT_RSP_PARAM_MASK,
    param: *mut DAT_RSP_PARAM,
) -> DAT_RETURN {
    // SAFETY: the contract of every export.
    call("dat_rsp_query", || unsafe { query(rsp, param, |rsp: &mut Rsp| rsp.parameters()) })
}

/// Stops listening. If no request has come, the endpoint is unconnected again.
#[unsafe(no_mangle)]
pub extern "C" fn dat_rsp_free(rsp: DAT_RSP_HANDLE) -> DAT_RETURN {
    call("dat_rsp_free", || free::<Rsp>(rsp))
}
