//! The `dat_pz_*` exports. A protection zone (PZ) is DAT's counterpart of a PD.

use super::{
    arguments::{output, query},
    call,
    foreign::forward,
};
use crate::{
    dat::{handle::Handle, pz::Pz},
    spec::*,
};

/// Creates a PZ. An EP can use only the memory that is registered in its own PZ.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_pz_create(ia: DAT_IA_HANDLE, pz: *mut DAT_PZ_HANDLE) -> DAT_RETURN {
    forward!(pz_create_func(ia, pz));
    call("dat_pz_create", || {
        // SAFETY: `pz` is null or writable.
        let pz = unsafe { output(pz, DAT_INVALID_ARG2) }?;
        pz.write(Pz::create(Handle::from_raw(ia))?.raw());
        Ok(())
    })
}

/// Describes a PZ. Every field is filled, whatever the mask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_pz_query(
    pz: DAT_PZ_HANDLE,
    mask: DAT_PZ_PARAM_MASK,
    param: *mut DAT_PZ_PARAM,
) -> DAT_RETURN {
    forward!(pz_query_func(pz, mask, param));
    // SAFETY: `param` is null or writable.
    call("dat_pz_query", || unsafe { query(pz, param, |pz: &mut Pz| pz.parameters()) })
}

/// Frees a PZ that holds no EP, LMR, RMR or SRQ.
#[unsafe(no_mangle)]
pub extern "C" fn dat_pz_free(pz: DAT_PZ_HANDLE) -> DAT_RETURN {
    forward!(pz_free_func(pz));
    call("dat_pz_free", || Pz::free(Handle::from_raw(pz)))
}
