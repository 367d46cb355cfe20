//! Local memory regions.

use super::{
    arguments::{free, output, query, store},
    call, not_implemented,
};
use crate::{
    dat::{Result, handle::Handle, ia::Ia, lmr::Lmr},
    spec::*,
    transport::Memory,
};

/// Registers virtual memory. The last four outputs may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_lmr_create(
    ia: DAT_IA_HANDLE,
    mem_type: DAT_MEM_TYPE,
    region: DAT_REGION_DESCRIPTION,
    length: DAT_VLEN,
    pz: DAT_PZ_HANDLE,
    privileges: DAT_MEM_PRIV_FLAGS,
    va_type: DAT_VA_TYPE,
    lmr: *mut DAT_LMR_HANDLE,
    lmr_context: *mut DAT_LMR_CONTEXT,
    rmr_context: *mut DAT_RMR_CONTEXT,
    registered_size: *mut DAT_VLEN,
    registered_address: *mut DAT_VADDR,
) -> DAT_RETURN {
    call("dat_lmr_create", || {
        check_kind(mem_type, va_type)?;
        // SAFETY: the contract of every export. To register memory is to lend it until it is freed.
        unsafe {
            let lmr = output(lmr, DAT_INVALID_ARG8)?;
            let memory = Memory::new(region.for_va as u64, length);
            let handle =
                Lmr::create(Handle::from_raw(ia), Handle::from_raw(pz), memory, privileges)?;
            let made = handle.lock()?.parameters();
            lmr.write(handle.raw());
            store(lmr_context, made.lmr_context);
            store(rmr_context, made.rmr_context);
            store(registered_size, made.registered_size);
            store(registered_address, made.registered_address);
        }
        Ok(())
    })
}

fn check_kind(mem_type: DAT_MEM_TYPE, va_type: DAT_VA_TYPE) -> Result<()> {
    match (mem_type, va_type) {
        (DAT_MEM_TYPE_VIRTUAL, DAT_VA_TYPE_VA) => Ok(()),
        (DAT_MEM_TYPE_VIRTUAL, DAT_VA_TYPE_ZB) => Err(not_implemented("zero-based regions")),
        (DAT_MEM_TYPE_VIRTUAL, _) => {
            Err(error!(DAT_INVALID_PARAMETER, DAT_INVALID_ARG7, "unknown address type"))
        }
        (DAT_MEM_TYPE_LMR, _) => Err(not_implemented("LMRs made from an LMR")),
        (DAT_MEM_TYPE_SHARED_VIRTUAL, _) => Err(not_implemented("shared LMRs")),
        _ => Err(error!(DAT_INVALID_PARAMETER, DAT_INVALID_ARG2, "unknown memory type")),
    }
}

/// Describes a region. Every field is filled, whatever the mask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_lmr_query(
    lmr: DAT_LMR_HANDLE,
    _mask: DAT_LMR_PARAM_MASK,
    param: *mut DAT_LMR_PARAM,
) -> DAT_RETURN {
    // SAFETY: the contract of every export.
    call("dat_lmr_query", || unsafe { query(lmr, param, |lmr: &mut Lmr| lmr.parameters()) })
}

/// Deregisters memory. Operations that still name it fail; none touches it afterwards.
#[unsafe(no_mangle)]
pub extern "C" fn dat_lmr_free(lmr: DAT_LMR_HANDLE) -> DAT_RETURN {
    call("dat_lmr_free", || free::<Lmr>(lmr))
}

/// Does nothing, as memory is coherent with the adapter.
#[unsafe(no_mangle)]
pub extern "C" fn dat_lmr_sync_rdma_read(
    ia: DAT_IA_HANDLE,
    _segments: *const DAT_LMR_TRIPLET,
    _count: DAT_VLEN,
) -> DAT_RETURN {
    call("dat_lmr_sync_rdma_read", || Handle::<Ia>::from_raw(ia).lock().map(drop))
}

/// Does nothing, as memory is coherent with the adapter.
#[unsafe(no_mangle)]
pub extern "C" fn dat_lmr_sync_rdma_write(
    ia: DAT_IA_HANDLE,
    _segments: *const DAT_LMR_TRIPLET,
    _count: DAT_VLEN,
) -> DAT_RETURN {
    call("dat_lmr_sync_rdma_write", || Handle::<Ia>::from_raw(ia).lock().map(drop))
}
