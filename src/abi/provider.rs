//! The calls of dat_registry.h.

use super::{
    arguments::{name, output},
    call, not_implemented,
};
use crate::{
    dat::{handle::Handle, ia::Ia, registry},
    spec::*,
};

/// Returns DAT_NOT_IMPLEMENTED.
#[unsafe(no_mangle)]
pub extern "C" fn dat_registry_add_provider(
    _provider: *const DAT_PROVIDER,
    _info: *const DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    call("dat_registry_add_provider", || Err(not_implemented("provider libraries")))
}

/// Returns DAT_NOT_IMPLEMENTED.
#[unsafe(no_mangle)]
pub extern "C" fn dat_registry_remove_provider(
    _provider: *const DAT_PROVIDER,
    _info: *const DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    call("dat_registry_remove_provider", || Err(not_implemented("provider libraries")))
}

/// Checks an adapter's handle and copies it: there is only one form of it here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dats_get_ia_handle(
    ia: DAT_IA_HANDLE,
    copy: *mut DAT_IA_HANDLE,
) -> DAT_RETURN {
    // SAFETY: the contract of every export.
    call("dats_get_ia_handle", || unsafe {
        Handle::<Ia>::from_raw(ia).lock().map(drop)?;
        output(copy, DAT_INVALID_ARG2)?.write(ia);
        Ok(())
    })
}

/// Tells whether one adapter is a rail of the other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_registry_providers_related(
    first: DAT_NAME_PTR,
    second: DAT_NAME_PTR,
    relationship: *mut DAT_HA_RELATIONSHIP,
) -> DAT_RETURN {
    // SAFETY: the contract of every export.
    call("dat_registry_providers_related", || unsafe {
        let names = [name(first, DAT_INVALID_ARG1)?, name(second, DAT_INVALID_ARG2)?];
        output(relationship, DAT_INVALID_ARG3)?
            .write(registry::relationship(&names[0], &names[1])?);
        Ok(())
    })
}
