//! The exports for service points, which listen for connection requests: public (PSP), reserved for
//! one EP (RSP), and common (CSP), which is named by a socket address.

use super::{
    arguments::{self, free, input, output, query},
    call,
    foreign::forward,
};
use crate::{
    dat::{
        handle::Handle,
        service_point::{Csp, Psp, Rsp},
    },
    spec::*,
};

/// Listens on a connection qualifier, at the IA's address only. With DAT_PSP_PROVIDER_FLAG each
/// request comes with a new EP, whose PZ and EVDs the program sets with dat_ep_modify.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_psp_create(
    ia: DAT_IA_HANDLE,
    qualifier: DAT_CONN_QUAL,
    evd: DAT_EVD_HANDLE,
    flags: DAT_PSP_FLAGS,
    psp: *mut DAT_PSP_HANDLE,
) -> DAT_RETURN {
    forward!(psp_create_func(ia, qualifier, evd, flags, psp));
    call("dat_psp_create", || {
        // SAFETY: `psp` is null or writable.
        let psp = unsafe { output(psp, DAT_INVALID_ARG5) }?;
        let handle =
            Psp::create(Handle::from_raw(ia), Some(qualifier), Handle::from_raw(evd), flags)?;
        psp.write(handle.raw());
        Ok(())
    })
}

/// Listens on a free connection qualifier below 65536, and stores it in `*qualifier`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_psp_create_any(
    ia: DAT_IA_HANDLE,
    qualifier: *mut DAT_CONN_QUAL,
    evd: DAT_EVD_HANDLE,
    flags: DAT_PSP_FLAGS,
    psp: *mut DAT_PSP_HANDLE,
) -> DAT_RETURN {
    forward!(psp_create_any_func(ia, qualifier, evd, flags, psp));
    call("dat_psp_create_any", || {
        // SAFETY: `qualifier` is null or writable.
        let qualifier = unsafe { output(qualifier, DAT_INVALID_ARG2) }?;
        // SAFETY: `psp` is null or writable.
        let psp = unsafe { output(psp, DAT_INVALID_ARG5) }?;
        let handle = Psp::create(Handle::from_raw(ia), None, Handle::from_raw(evd), flags)?;
        qualifier.write(handle.lock()?.parameters().conn_qual);
        psp.write(handle.raw());
        Ok(())
    })
}

/// Describes a public service point. Every field is filled, whatever the mask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_psp_query(
    psp: DAT_PSP_HANDLE,
    mask: DAT_PSP_PARAM_MASK,
    param: *mut DAT_PSP_PARAM,
) -> DAT_RETURN {
    forward!(psp_query_func(psp, mask, param));
    // SAFETY: `param` is null or writable.
    call("dat_psp_query", || unsafe { query(psp, param, |psp: &mut Psp| psp.parameters()) })
}

/// Stops listening. Connections, and requests that have arrived, are not affected.
#[unsafe(no_mangle)]
pub extern "C" fn dat_psp_free(psp: DAT_PSP_HANDLE) -> DAT_RETURN {
    forward!(psp_free_func(psp));
    call("dat_psp_free", || free::<Psp>(psp))
}

/// Listens for one connection request, and reserves an unconnected EP for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_rsp_create(
    ia: DAT_IA_HANDLE,
    qualifier: DAT_CONN_QUAL,
    ep: DAT_EP_HANDLE,
    evd: DAT_EVD_HANDLE,
    rsp: *mut DAT_RSP_HANDLE,
) -> DAT_RETURN {
    forward!(rsp_create_func(ia, qualifier, ep, evd, rsp));
    call("dat_rsp_create", || {
        // SAFETY: `rsp` is null or writable.
        let rsp = unsafe { output(rsp, DAT_INVALID_ARG5) }?;
        let ep = Handle::from_raw(ep);
        let handle = Rsp::create(Handle::from_raw(ia), qualifier, ep, Handle::from_raw(evd))?;
        rsp.write(handle.raw());
        Ok(())
    })
}

/// Describes a reserved service point. Every field is filled, whatever the mask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_rsp_query(
    rsp: DAT_RSP_HANDLE,
    mask: DAT_RSP_PARAM_MASK,
    param: *mut DAT_RSP_PARAM,
) -> DAT_RETURN {
    forward!(rsp_query_func(rsp, mask, param));
    // SAFETY: `param` is null or writable.
    call("dat_rsp_query", || unsafe { query(rsp, param, |rsp: &mut Rsp| rsp.parameters()) })
}

/// Stops listening. If no request has arrived, the reserved EP becomes unconnected again.
#[unsafe(no_mangle)]
pub extern "C" fn dat_rsp_free(rsp: DAT_RSP_HANDLE) -> DAT_RETURN {
    forward!(rsp_free_func(rsp));
    call("dat_rsp_free", || free::<Rsp>(rsp))
}

/// Listens on the port of `address`, or on a free port if that is 0. The IP address must be the
/// IA's own or the wildcard.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_csp_create(
    ia: DAT_IA_HANDLE,
    comm: *mut DAT_COMM,
    address: DAT_IA_ADDRESS_PTR,
    evd: DAT_EVD_HANDLE,
    csp: *mut DAT_CSP_HANDLE,
) -> DAT_RETURN {
    forward!(csp_create_func(ia, comm, address, evd, csp));
    call("dat_csp_create", || {
        // SAFETY: `comm` is null or readable.
        let comm = unsafe { input(comm, DAT_INVALID_ARG2) }?;
        // SAFETY: `address` is null or points to a whole socket address.
        let address = unsafe { arguments::address(address, DAT_INVALID_ARG3) }?;
        // SAFETY: `csp` is null or writable.
        let csp = unsafe { output(csp, DAT_INVALID_ARG5) }?;
        let handle = Csp::create(Handle::from_raw(ia), comm, address, Handle::from_raw(evd))?;
        csp.write(handle.raw());
        Ok(())
    })
}

/// Describes a common service point. Every field is filled, whatever the mask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_csp_query(
    csp: DAT_CSP_HANDLE,
    mask: DAT_CSP_PARAM_MASK,
    param: *mut DAT_CSP_PARAM,
) -> DAT_RETURN {
    forward!(csp_query_func(csp, mask, param));
    // SAFETY: `param` is null or writable.
    call("dat_csp_query", || unsafe { query(csp, param, |csp: &mut Csp| csp.parameters()) })
}

/// Stops listening. Connections, and requests that have arrived, are not affected.
#[unsafe(no_mangle)]
pub extern "C" fn dat_csp_free(csp: DAT_CSP_HANDLE) -> DAT_RETURN {
    forward!(csp_free_func(csp));
    call("dat_csp_free", || free::<Csp>(csp))
}
