//! The `dat_cr_*` exports, with which the passive side answers a connection request (CR).

use super::{
    arguments::{self, query},
    call,
    foreign::forward,
};
use crate::{
    dat::{cr::Cr, handle::Handle, service_point},
    spec::*,
};

/// Describes a connection request. Every field is filled, whatever the mask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_cr_query(
    cr: DAT_CR_HANDLE,
    mask: DAT_CR_PARAM_MASK,
    param: *mut DAT_CR_PARAM,
) -> DAT_RETURN {
    forward!(cr_query_func(cr, mask, param));
    // SAFETY: `param` is null or writable.
    call("dat_cr_query", || unsafe { query(cr, param, |cr: &mut Cr| cr.parameters()) })
}

/// Accepts a connection request, and frees its handle. `ep` is an unconnected EP, or null to use
/// the EP that came with the request. One event on the EP's connect EVD reports the outcome.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_cr_accept(
    cr: DAT_CR_HANDLE,
    ep: DAT_EP_HANDLE,
    private_data_size: DAT_COUNT,
    private_data: DAT_PVOID,
) -> DAT_RETURN {
    forward!(cr_accept_func(cr, ep, private_data_size, private_data));
    call("dat_cr_accept", || {
        // SAFETY: `private_data` is null or readable for `private_data_size` bytes.
        let data =
            unsafe { arguments::private_data(private_data_size, private_data, DAT_INVALID_ARG3) }?;
        Cr::accept(Handle::from_raw(cr), Handle::optional(ep), &data)
    })
}

/// Rejects a connection request, and frees its handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_cr_reject(
    cr: DAT_CR_HANDLE,
    private_data_size: DAT_COUNT,
    private_data: DAT_PVOID,
) -> DAT_RETURN {
    forward!(cr_reject_func(cr, private_data_size, private_data));
    call("dat_cr_reject", || {
        // SAFETY: `private_data` is null or readable for `private_data_size` bytes.
        let data =
            unsafe { arguments::private_data(private_data_size, private_data, DAT_INVALID_ARG2) }?;
        Cr::reject(Handle::from_raw(cr), &data)
    })
}

/// Passes a connection request to the IA's service point at `qualifier`, and frees its handle.
#[unsafe(no_mangle)]
pub extern "C" fn dat_cr_handoff(cr: DAT_CR_HANDLE, qualifier: DAT_CONN_QUAL) -> DAT_RETURN {
    forward!(cr_handoff_func(cr, qualifier));
    call("dat_cr_handoff", || service_point::hand_off(Handle::from_raw(cr), qualifier))
}
