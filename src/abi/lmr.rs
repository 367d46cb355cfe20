//! The `dat_lmr_*` exports. A local memory region (LMR) is DAT's counterpart of an MR.

use super::{
    arguments::{check_va_type, input, output, query, store},
    call,
    foreign::forward,
};
use crate::{
    dat::{
        Result,
        handle::Handle,
        ia::Ia,
        lmr::{Lmr, Source},
    },
    runtime::rank,
    spec::*,
    transport::Memory,
};

/// Registers memory, which must stay valid until the LMR is freed. With DAT_MEM_TYPE_LMR, all of
/// the other LMR's memory is registered, and `length` is ignored. `*lmr_context` gets the lkey and
/// `*rmr_context` the rkey. The last four outputs may be null.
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
    forward!(lmr_create_func(
        ia,
        mem_type,
        region,
        length,
        pz,
        privileges,
        va_type,
        lmr,
        lmr_context,
        rmr_context,
        registered_size,
        registered_address
    ));
    call_from_malloc_hook("dat_lmr_create", || {
        // SAFETY: the program has set the member of `region` that `mem_type` selects, and keeps
        // the memory valid until it frees the LMR.
        let source = unsafe { source(mem_type, region, length) }?;
        check_va_type(va_type)?;
        // SAFETY: `lmr` is null or writable.
        let lmr = unsafe { output(lmr, DAT_INVALID_ARG8) }?;
        let handle = Lmr::create(Handle::from_raw(ia), Handle::from_raw(pz), source, privileges)?;
        let made = handle.lock()?.parameters();
        lmr.write(handle.raw());
        // SAFETY: each of the four outputs is null or writable.
        unsafe {
            store(lmr_context, made.lmr_context);
            store(rmr_context, made.rmr_context);
            store(registered_size, made.registered_size);
            store(registered_address, made.registered_address);
        }
        Ok(())
    })
}

/// As `call`, for the exports that MPI's registration caches call from their hooks on `malloc`.
fn call_from_malloc_hook(name: &'static str, body: impl FnOnce() -> Result<()>) -> DAT_RETURN {
    rank::allow_from_malloc_hook(|| call(name, body))
}

/// # Safety
/// The member that `mem_type` selects is set, and the memory that it names stays valid until the
/// LMR is freed.
unsafe fn source(
    mem_type: DAT_MEM_TYPE,
    region: DAT_REGION_DESCRIPTION,
    length: DAT_VLEN,
) -> Result<Source> {
    match mem_type {
        DAT_MEM_TYPE_VIRTUAL => {
            // SAFETY: `mem_type` selects this member.
            let address = unsafe { region.for_va };
            // SAFETY: the range stays valid until the LMR is freed.
            Ok(Source::Virtual(unsafe { Memory::new(address as u64, length) }))
        }
        // SAFETY: `mem_type` selects this member.
        DAT_MEM_TYPE_LMR => Ok(Source::Lmr(Handle::from_raw(unsafe { region.for_lmr_handle }))),
        DAT_MEM_TYPE_SHARED_VIRTUAL => {
            // SAFETY: `mem_type` selects this member.
            let shared = unsafe { region.for_shared_memory };
            let id = shared.shared_memory_id.cast_const().cast();
            // SAFETY: `id` is null or readable for `DAT_LMR_COOKIE_SIZE` bytes.
            let id = *unsafe { input(id, DAT_INVALID_ARG3) }?;
            // SAFETY: the range stays valid until the LMR is freed.
            let memory = unsafe { Memory::new(shared.virtual_address as u64, length) };
            Ok(Source::Shared(memory, id))
        }
        _ => Err(error!(DAT_INVALID_PARAMETER, DAT_INVALID_ARG2, "unknown memory type")),
    }
}

/// Describes an LMR. Every field is filled, whatever the mask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_lmr_query(
    lmr: DAT_LMR_HANDLE,
    mask: DAT_LMR_PARAM_MASK,
    param: *mut DAT_LMR_PARAM,
) -> DAT_RETURN {
    forward!(lmr_query_func(lmr, mask, param));
    // SAFETY: `param` is null or writable.
    call("dat_lmr_query", || unsafe { query(lmr, param, |lmr: &mut Lmr| lmr.parameters()) })
}

/// Deregisters an LMR that has no RMR bound to it. Operations that still use its keys fail, and
/// none touches the memory after this call returns.
#[unsafe(no_mangle)]
pub extern "C" fn dat_lmr_free(lmr: DAT_LMR_HANDLE) -> DAT_RETURN {
    forward!(lmr_free_func(lmr));
    call_from_malloc_hook("dat_lmr_free", || Lmr::free(Handle::from_raw(lmr)))
}

/// Does nothing, as memory is coherent with the adapter.
#[unsafe(no_mangle)]
pub extern "C" fn dat_lmr_sync_rdma_read(
    ia: DAT_IA_HANDLE,
    segments: *const DAT_LMR_TRIPLET,
    count: DAT_VLEN,
) -> DAT_RETURN {
    forward!(lmr_sync_rdma_read_func(ia, segments, count));
    call("dat_lmr_sync_rdma_read", || Handle::<Ia>::from_raw(ia).lock().map(drop))
}

/// Does nothing, as memory is coherent with the adapter.
#[unsafe(no_mangle)]
pub extern "C" fn dat_lmr_sync_rdma_write(
    ia: DAT_IA_HANDLE,
    segments: *const DAT_LMR_TRIPLET,
    count: DAT_VLEN,
) -> DAT_RETURN {
    forward!(lmr_sync_rdma_write_func(ia, segments, count));
    call("dat_lmr_sync_rdma_write", || Handle::<Ia>::from_raw(ia).lock().map(drop))
}
