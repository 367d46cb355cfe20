//! The exports of dat_registry.h, with which other providers register themselves.

use super::{
    arguments::{input, name, output},
    call,
    foreign::{self, Key},
};
use crate::{
    dat::{handle::Handle, ia::Ia, registry},
    spec::*,
};

/// Registers another provider, whose IA dat_ia_open then opens by the name in `info`. The table
/// must stay valid until the provider is removed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_registry_add_provider(
    provider: *const DAT_PROVIDER,
    info: *const DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    call("dat_registry_add_provider", || {
        // SAFETY: `provider` is null or readable.
        let provider = unsafe { input(provider, DAT_INVALID_ARG1) }?;
        // SAFETY: `info` is null or readable.
        let info = unsafe { input(info, DAT_INVALID_ARG2) }?;
        let key = Key::of(info)?;
        // SAFETY: the program keeps the table and its functions valid until it removes the provider.
        unsafe { foreign::add(provider, key) }
    })
}

/// Undoes dat_registry_add_provider, unless an IA of the provider is open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_registry_remove_provider(
    provider: *const DAT_PROVIDER,
    info: *const DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    call("dat_registry_remove_provider", || {
        // SAFETY: `provider` is null or readable.
        unsafe { input(provider, DAT_INVALID_ARG1) }?;
        // SAFETY: `info` is null or readable.
        let info = unsafe { input(info, DAT_INVALID_ARG2) }?;
        foreign::remove(&Key::of(info)?)
    })
}

/// Checks an IA handle and copies it. Stock libdat2 translates between two forms of IA handle here;
/// this library has only one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dats_get_ia_handle(
    ia: DAT_IA_HANDLE,
    copy: *mut DAT_IA_HANDLE,
) -> DAT_RETURN {
    call("dats_get_ia_handle", || {
        if foreign::table_of(ia).is_none() {
            Handle::<Ia>::from_raw(ia).lock().map(drop)?;
        }
        // SAFETY: `copy` is null or writable.
        let copy = unsafe { output(copy, DAT_INVALID_ARG2) }?;
        copy.write(ia);
        Ok(())
    })
}

/// Returns whether two IAs are rails of each other, so that multipath can use them together.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_registry_providers_related(
    first: DAT_NAME_PTR,
    second: DAT_NAME_PTR,
    relationship: *mut DAT_HA_RELATIONSHIP,
) -> DAT_RETURN {
    call("dat_registry_providers_related", || {
        // SAFETY: `first` is null or a C string.
        let first = unsafe { name(first, DAT_INVALID_ARG1) }?;
        // SAFETY: `second` is null or a C string.
        let second = unsafe { name(second, DAT_INVALID_ARG2) }?;
        // SAFETY: `relationship` is null or writable.
        let relationship = unsafe { output(relationship, DAT_INVALID_ARG3) }?;
        relationship.write(registry::relationship(&first, &second)?);
        Ok(())
    })
}
