//! The exports of dat_registry.h, with which other providers register themselves.

use super::{
    arguments::{input, name, null, output},
    call,
    foreign::{self, Key},
};
use crate::{
    config::{Api, DAT_2_0, Version},
    dat::{Result, handle::Handle, ia::Ia, registry},
    spec::*,
};
use std::ffi::c_void;

/// Registers another provider, whose IA dat_ia_open then opens by the name in `info`. The table
/// must stay valid until the provider is removed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_registry_add_provider(
    provider: *const DAT_PROVIDER,
    info: *const DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    // SAFETY: the arguments are the export's.
    unsafe { add_provider(DAT_2_0, provider.cast(), info) }
}

/// # Safety
/// `info` is null or readable. `table` is null, or a provider table of the version `abi`, which stays
/// valid with its functions until it is removed.
pub(super) unsafe fn add_provider(
    abi: Version,
    table: *const c_void,
    info: *const DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    // SAFETY: the caller vouches for both pointers.
    call("dat_registry_add_provider", || unsafe { foreign::add(table, key(abi, table, info)?) })
}

/// # Safety
/// `info` is null or readable.
unsafe fn key(abi: Version, table: *const c_void, info: *const DAT_PROVIDER_INFO) -> Result<Key> {
    if table.is_null() {
        return Err(null(DAT_INVALID_ARG1));
    }
    // SAFETY: `info` is null or readable.
    Key::of(unsafe { input(info, DAT_INVALID_ARG2) }?, abi)
}

/// Undoes dat_registry_add_provider, unless an IA of the provider is open.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_registry_remove_provider(
    provider: *const DAT_PROVIDER,
    info: *const DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    // SAFETY: `info` is null or readable.
    unsafe { remove_provider(DAT_2_0, provider.cast(), info) }
}

/// # Safety
/// `info` is null or readable.
pub(super) unsafe fn remove_provider(
    abi: Version,
    table: *const c_void,
    info: *const DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    // SAFETY: `info` is null or readable.
    call("dat_registry_remove_provider", || foreign::remove(&unsafe { key(abi, table, info) }?))
}

/// Checks an IA handle and copies it. Stock libdat2 translates between two forms of IA handle here;
/// this library has only one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dats_get_ia_handle(
    ia: DAT_IA_HANDLE,
    copy: *mut DAT_IA_HANDLE,
) -> DAT_RETURN {
    // SAFETY: `copy` is null or writable.
    unsafe { get_ia_handle(DAT_2_0, ia, copy) }
}

/// # Safety
/// `copy` is null or writable.
pub(super) unsafe fn get_ia_handle(
    abi: Version,
    ia: DAT_IA_HANDLE,
    copy: *mut DAT_IA_HANDLE,
) -> DAT_RETURN {
    call("dats_get_ia_handle", || {
        if foreign::registered_table_of(ia, abi).is_none() {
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
        relationship.write(registry::relationship(&first, &second, Api::Dat2)?);
        Ok(())
    })
}
