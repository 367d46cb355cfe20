//! The calls of dat_registry.h.

use super::{
    arguments::{input, name, output},
    call,
    foreign::{self, Key},
};
use crate::{
    dat::{handle::Handle, ia::Ia, registry},
    spec::*,
};

/// Registers another provider, whose adapter dat_ia_open then opens by the name in `info`. The
/// table must stay valid until it is removed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_registry_add_provider(
    provider: *const DAT_PROVIDER,
    info: *const DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    // SAFETY: the contract of every export, and the one above.
    call("dat_registry_add_provider", || unsafe {
        foreign::add(input(provider, DAT_INVALID_ARG1)?, Key::of(input(info, DAT_INVALID_ARG2)?)?)
    })
}

/// Undoes dat_registry_add_provider, unless an adapter of the provider is open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_registry_remove_provider(
    provider: *const DAT_PROVIDER,
    info: *const DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    // SAFETY: the contract of every export.
    call("dat_registry_remove_provider", || unsafe {
        input(provider, DAT_INVALID_ARG1)?;
        foreign::remove(&Key::of(input(info, DAT_INVALID_ARG2)?)?)
    })
}

/// Checks an adapter's handle and copies it: there is only one form of it here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dats_get_ia_handle(
    ia: DAT_IA_HANDLE,
    copy: *mut DAT_IA_HANDLE,
) -> DAT_RETURN {
    // SAFETY: the contract of every export.
    call("dats_get_ia_handle", || unsafe {
        if foreign::table_of(ia).is_none() {
            Handle::<Ia>::from_raw(ia).lock().map(drop)?;
        }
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
