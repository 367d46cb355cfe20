//! Converts the arguments and parameters of LMRs and RMRs.

use super::{codes::without_arguments, convert, dat2, narrow, output};
use datrail_spec::*;
use std::{ffi::CStr, ptr};

#[inline(always)]
pub fn triplet_to_dat2(
    given: &dat1::DAT_LMR_TRIPLET,
    function: &CStr,
) -> Result<DAT_LMR_TRIPLET, DAT_RETURN> {
    let length = narrow(given.segment_length, function, DAT_CLASS_ERROR | DAT_LENGTH_ERROR)?;
    Ok(convert!(given => DAT_LMR_TRIPLET { virtual_address, lmr_context, segment_length: length }))
}

#[expect(clippy::too_many_arguments, reason = "they are DAT's")]
pub unsafe fn create_lmr(
    ia: DAT_IA_HANDLE,
    mem_type: DAT_MEM_TYPE,
    region: DAT_REGION_DESCRIPTION,
    length: DAT_VLEN,
    pz: DAT_PZ_HANDLE,
    privileges: DAT_MEM_PRIV_FLAGS,
    lmr: *mut DAT_LMR_HANDLE,
    lkey: *mut DAT_LMR_CONTEXT,
    rkey: *mut DAT_RMR_CONTEXT,
    size: *mut DAT_VLEN,
    address: *mut DAT_VADDR,
) -> DAT_RETURN {
    // SAFETY: the arguments are the export's.
    let code = unsafe {
        dat2!(lmr_create_func(
            ia,
            mem_type,
            region,
            length,
            pz,
            privileges,
            DAT_VA_TYPE_VA,
            lmr,
            lkey,
            rkey,
            size,
            address
        ))
    };
    without_arguments(code, &[DAT_INVALID_ARG7])
}

pub unsafe fn query_lmr(
    lmr: DAT_LMR_HANDLE,
    _: dat1::DAT_LMR_PARAM_MASK,
    param: *mut dat1::DAT_LMR_PARAM,
) -> DAT_RETURN {
    let to_dat1 = |found: DAT_LMR_PARAM| {
        convert!(found => dat1::DAT_LMR_PARAM {
            ia_handle, mem_type, region_desc, length, pz_handle, mem_priv, lmr_context, rmr_context,
            registered_size, registered_address,
        })
    };
    // SAFETY: `param` is null or writable, and libdat2 fills every member.
    unsafe { output(param, |out| dat2!(lmr_query_func(lmr, DAT_LMR_FIELD_ALL, out)), to_dat1) }
}

/// Memory is coherent with the adapter, so libdat2 reads no segment, and any length will do.
pub unsafe fn sync_for_read(
    ia: DAT_IA_HANDLE,
    _: *const dat1::DAT_LMR_TRIPLET,
    _: DAT_VLEN,
) -> DAT_RETURN {
    // SAFETY: the list is empty.
    unsafe { dat2!(lmr_sync_rdma_read_func(ia, ptr::null(), 0)) }
}

/// As `sync_for_read`.
pub unsafe fn sync_for_write(
    ia: DAT_IA_HANDLE,
    _: *const dat1::DAT_LMR_TRIPLET,
    _: DAT_VLEN,
) -> DAT_RETURN {
    // SAFETY: the list is empty.
    unsafe { dat2!(lmr_sync_rdma_write_func(ia, ptr::null(), 0)) }
}

pub unsafe fn bind_rmr(
    rmr: DAT_RMR_HANDLE,
    range: *const dat1::DAT_LMR_TRIPLET,
    privileges: DAT_MEM_PRIV_FLAGS,
    ep: DAT_EP_HANDLE,
    cookie: DAT_RMR_COOKIE,
    flags: DAT_COMPLETION_FLAGS,
    rkey: *mut DAT_RMR_CONTEXT,
) -> DAT_RETURN {
    // SAFETY: `range` is null or readable.
    let range = unsafe { range.as_ref() }.map(|range| triplet_to_dat2(range, c"dat_rmr_bind"));
    let range = match &range {
        Some(Ok(range)) => range,
        Some(Err(code)) => return *code,
        None => ptr::null(),
    };
    // With no LMR handle, libdat2 finds the LMR by its lkey.
    let lmr = ptr::null_mut();
    // SAFETY: `range` is null or readable, and `rkey` null or writable.
    let code = unsafe {
        dat2!(rmr_bind_func(rmr, lmr, range, privileges, DAT_VA_TYPE_VA, ep, cookie, flags, rkey))
    };
    without_arguments(code, &[DAT_INVALID_ARG2, DAT_INVALID_ARG5])
}

pub unsafe fn query_rmr(
    rmr: DAT_RMR_HANDLE,
    _: dat1::DAT_RMR_PARAM_MASK,
    param: *mut dat1::DAT_RMR_PARAM,
) -> DAT_RETURN {
    let to_dat1 = |found: DAT_RMR_PARAM| {
        let range = found.lmr_triplet;
        let range = convert!(range => dat1::DAT_LMR_TRIPLET {
            lmr_context, pad: 0, virtual_address, segment_length: range.segment_length.into(),
        });
        convert!(found => dat1::DAT_RMR_PARAM {
            ia_handle, pz_handle, lmr_triplet: range, mem_priv, rmr_context,
        })
    };
    // SAFETY: `param` is null or writable, and libdat2 fills every member.
    unsafe { output(param, |out| dat2!(rmr_query_func(rmr, DAT_RMR_FIELD_ALL, out)), to_dat1) }
}
