//! The exports that are not in the provider table, and the opening of an IA.

use super::{
    DAT2, codes,
    exports::{Provider, table},
};
use datrail_spec::*;
use std::ffi::c_char;

#[unsafe(no_mangle)]
unsafe extern "C" fn dat_ia_openv(
    name: DAT_NAME_PTR,
    async_evd_qlen: DAT_COUNT,
    async_evd: *mut DAT_EVD_HANDLE,
    ia: *mut DAT_IA_HANDLE,
    major: DAT_UINT32,
    minor: DAT_UINT32,
    thread_safe: DAT_BOOLEAN,
) -> DAT_RETURN {
    // SAFETY: the arguments are the export's.
    let opened = unsafe {
        (DAT2.ia_open)(name, async_evd_qlen, async_evd, ia, major, minor, thread_safe, table())
    };
    if opened.is_foreign { opened.code } else { codes::to_dat1(opened.code) }
}

/// The provider table's `ia_open_func`, which does what the macro `dat_ia_open` does.
pub unsafe extern "C" fn ia_open(
    name: DAT_NAME_PTR,
    async_evd_qlen: DAT_COUNT,
    async_evd: *mut DAT_EVD_HANDLE,
    ia: *mut DAT_IA_HANDLE,
) -> DAT_RETURN {
    // SAFETY: the arguments are as for `dat_ia_openv`.
    unsafe { dat_ia_openv(name, async_evd_qlen, async_evd, ia, 1, 2, DAT_FALSE) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dat_registry_list_providers(
    capacity: DAT_COUNT,
    listed: *mut DAT_COUNT,
    list: *mut *mut DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    // SAFETY: the arguments are the export's.
    codes::to_dat1(unsafe { (DAT2.list_providers)(capacity, listed, list) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dat_registry_add_provider(
    provider: *const Provider,
    info: *const DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    // SAFETY: the arguments are the export's.
    codes::to_dat1(unsafe { (DAT2.add_provider)(provider.cast(), info) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dat_registry_remove_provider(
    provider: *const Provider,
    info: *const DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    // SAFETY: `info` is null or readable, and libdat2 does not read the table.
    codes::to_dat1(unsafe { (DAT2.remove_provider)(provider.cast(), info) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dats_get_ia_handle(ia: DAT_IA_HANDLE, copy: *mut DAT_IA_HANDLE) -> DAT_RETURN {
    // SAFETY: `copy` is null or writable.
    codes::to_dat1(unsafe { (DAT2.get_ia_handle)(ia, copy) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dat_strerror(
    code: DAT_RETURN,
    type_name: *mut *const c_char,
    subtype_name: *mut *const c_char,
) -> DAT_RETURN {
    // SAFETY: each of the two outputs is null or writable.
    codes::to_dat1(unsafe { (DAT2.strerror)(codes::to_dat2(code), type_name, subtype_name) })
}
