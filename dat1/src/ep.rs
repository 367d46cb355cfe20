//! Converts the attributes, masks and states of EPs and SRQs.

use super::{convert, dat2, narrow, output};
use datrail_spec::*;
use std::ptr;

/// Converts `DAT_EP_ATTR` either way, given its two sizes.
macro_rules! attributes {
    ($from:ident => $($type:ident)::+, $message:expr, $rdma:expr) => {
        convert!($from => $($type)::+ {
            max_message_size: $message, max_rdma_size: $rdma,
            service_type, qos, recv_completion_flags, request_completion_flags, max_recv_dtos,
            max_request_dtos, max_recv_iov, max_request_iov, max_rdma_read_in, max_rdma_read_out,
            srq_soft_hw, max_rdma_read_iov, max_rdma_write_iov, ep_transport_specific_count,
            ep_transport_specific, ep_provider_specific_count, ep_provider_specific,
        })
    };
}

/// Converts `DAT_EP_PARAM` either way, given the members that differ.
macro_rules! parameters {
    ($from:ident => $($type:ident)::+ { $($member:ident: $value:expr),* }) => {
        convert!($from => $($type)::+ {
            $($member: $value,)*
            ia_handle, ep_state, local_ia_address_ptr, local_port_qual, remote_ia_address_ptr,
            remote_port_qual, pz_handle, recv_evd_handle, request_evd_handle, connect_evd_handle,
            srq_handle,
        })
    };
}

/// A size that `mask` does not select may be uninitialised, so it is not checked.
fn attributes_to_dat2(
    given: &dat1::DAT_EP_ATTR,
    mask: DAT_EP_PARAM_MASK,
    function: &std::ffi::CStr,
    argument: DAT_RETURN_SUBTYPE,
) -> Result<DAT_EP_ATTR, DAT_RETURN> {
    let size = |size, bit| match mask & bit {
        0 => Ok(0),
        _ => narrow(size, function, DAT_CLASS_ERROR | DAT_INVALID_PARAMETER | argument),
    };
    let message = size(given.max_message_size, DAT_EP_FIELD_EP_ATTR_MAX_MESSAGE_SIZE)?;
    let rdma = size(given.max_rdma_size, DAT_EP_FIELD_EP_ATTR_MAX_RDMA_SIZE)?;
    Ok(attributes!(given => DAT_EP_ATTR, message, rdma))
}

/// Calls `create` with the attributes of a new EP as 2.0's.
///
/// # Safety
/// `attr` is null or readable.
unsafe fn with_attributes(
    attr: *const dat1::DAT_EP_ATTR,
    request_evd: DAT_EVD_HANDLE,
    function: &std::ffi::CStr,
    argument: DAT_RETURN_SUBTYPE,
    create: impl FnOnce(*const DAT_EP_ATTR) -> DAT_RETURN,
) -> DAT_RETURN {
    // SAFETY: `attr` is null or readable.
    let Some(given) = (unsafe { attr.as_ref() }) else { return create(ptr::null()) };
    match attributes_to_dat2(given, DAT_EP_FIELD_EP_ATTR_ALL, function, argument) {
        // Stock 1.2 wants `max_request_iov` above 0 even with no request EVD, and 2.0 then wants 0.
        Ok(wanted) if request_evd.is_null() => {
            create(&DAT_EP_ATTR { max_request_iov: 0, ..wanted })
        }
        Ok(wanted) => create(&wanted),
        Err(code) => code,
    }
}

pub unsafe fn create(
    ia: DAT_IA_HANDLE,
    pz: DAT_PZ_HANDLE,
    recv_evd: DAT_EVD_HANDLE,
    request_evd: DAT_EVD_HANDLE,
    connect_evd: DAT_EVD_HANDLE,
    attr: *const dat1::DAT_EP_ATTR,
    ep: *mut DAT_EP_HANDLE,
) -> DAT_RETURN {
    // SAFETY: `attr` is null or readable, and `ep` null or writable.
    unsafe {
        with_attributes(attr, request_evd, c"dat_ep_create", DAT_INVALID_ARG6, |attr| {
            dat2!(ep_create_func(ia, pz, recv_evd, request_evd, connect_evd, attr, ep))
        })
    }
}

#[expect(clippy::too_many_arguments, reason = "they are DAT's")]
pub unsafe fn create_with_srq(
    ia: DAT_IA_HANDLE,
    pz: DAT_PZ_HANDLE,
    recv_evd: DAT_EVD_HANDLE,
    request_evd: DAT_EVD_HANDLE,
    connect_evd: DAT_EVD_HANDLE,
    srq: DAT_SRQ_HANDLE,
    attr: *const dat1::DAT_EP_ATTR,
    ep: *mut DAT_EP_HANDLE,
) -> DAT_RETURN {
    // SAFETY: `attr` is null or readable, and `ep` null or writable.
    unsafe {
        with_attributes(attr, request_evd, c"dat_ep_create_with_srq", DAT_INVALID_ARG7, |attr| {
            dat2!(ep_create_with_srq_func(
                ia,
                pz,
                recv_evd,
                request_evd,
                connect_evd,
                srq,
                attr,
                ep
            ))
        })
    }
}

pub unsafe fn query(
    ep: DAT_EP_HANDLE,
    _: DAT_EP_PARAM_MASK,
    param: *mut dat1::DAT_EP_PARAM,
) -> DAT_RETURN {
    let to_dat1 = |found: DAT_EP_PARAM| {
        let attr = found.ep_attr;
        let (message, rdma) = (attr.max_message_size.into(), attr.max_rdma_size.into());
        let attr = attributes!(attr => dat1::DAT_EP_ATTR, message, rdma);
        parameters!(found => dat1::DAT_EP_PARAM { ep_attr: attr })
    };
    // SAFETY: `param` is null or writable, and libdat2 fills every member.
    unsafe { output(param, |out| dat2!(ep_query_func(ep, DAT_EP_FIELD_ALL, out)), to_dat1) }
}

/// 2.0 has inserted a bit for `comm` before these, and so has moved them up by one.
const MOVED_FIELDS: DAT_EP_PARAM_MASK =
    dat1::DAT_EP_FIELD_SRQ_HANDLE * 2 - dat1::DAT_EP_FIELD_LOCAL_IA_ADDRESS_PTR;

pub unsafe fn modify(
    ep: DAT_EP_HANDLE,
    mask: DAT_EP_PARAM_MASK,
    param: *const dat1::DAT_EP_PARAM,
) -> DAT_RETURN {
    let mask = mask & dat1::DAT_EP_FIELD_ALL & !MOVED_FIELDS | (mask & MOVED_FIELDS) << 1;
    let to_dat2 = |given: &dat1::DAT_EP_PARAM| {
        let attr = attributes_to_dat2(&given.ep_attr, mask, c"dat_ep_modify", DAT_INVALID_ARG3)?;
        let comm = DAT_COMM { domain: 0, r#type: 0, protocol: 0 };
        Ok(parameters!(given => DAT_EP_PARAM { ep_attr: attr, comm: comm }))
    };
    // SAFETY: `param` is null or readable.
    match unsafe { param.as_ref() }.map(to_dat2).transpose() {
        // SAFETY: the pointer is null or readable.
        Ok(wanted) => unsafe {
            dat2!(ep_modify_func(ep, mask, wanted.as_ref().map_or(ptr::null(), ptr::from_ref)))
        },
        Err(code) => code,
    }
}

pub unsafe fn query_srq(
    srq: DAT_SRQ_HANDLE,
    _: DAT_SRQ_PARAM_MASK,
    param: *mut DAT_SRQ_PARAM,
) -> DAT_RETURN {
    let to_dat1 = |found: DAT_SRQ_PARAM| DAT_SRQ_PARAM {
        srq_state: match found.srq_state {
            DAT_SRQ_STATE_OPERATIONAL => dat1::DAT_SRQ_STATE_OPERATIONAL,
            _ => dat1::DAT_SRQ_STATE_ERROR,
        },
        ..found
    };
    // SAFETY: `param` is null or writable, and libdat2 fills every member.
    unsafe { output(param, |out| dat2!(srq_query_func(srq, DAT_SRQ_FIELD_ALL, out)), to_dat1) }
}
