//! The exports for programs that were written for DAT 1.2: one for the header `datrail_dat1.h`, and
//! the private interface of `libdat.so.1`.

use super::{
    Caller, call, foreign,
    ia::{list_providers, open},
    provider::{add_provider, get_ia_handle, remove_provider},
    provider_table,
    strerror::dat_strerror,
};
use crate::{
    config::{Api, DAT_1_2, DAT_2_0, Version},
    spec::{
        private::{Dat1Interface, Opened},
        *,
    },
};
use std::{
    ffi::{CStr, c_char, c_void},
    ptr,
};

/// As dat_ia_openv, but it also takes version 1.2, and opens that version's adapters too. The
/// structures stay 2.0's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn datrail_dat1_ia_openv(
    name: DAT_NAME_PTR,
    async_evd_qlen: DAT_COUNT,
    async_evd: *mut DAT_EVD_HANDLE,
    ia: *mut DAT_IA_HANDLE,
    major: DAT_UINT32,
    minor: DAT_UINT32,
    thread_safe: DAT_BOOLEAN,
) -> DAT_RETURN {
    let version = Some(Version { major, minor }).filter(|it| *it != DAT_1_2).unwrap_or(DAT_2_0);
    // SAFETY: the arguments are as for `dat_ia_openv`.
    unsafe { open(Caller::Dat1OnDat2, name, async_evd_qlen, async_evd, ia, version, thread_safe) }
        .code
}

#[unsafe(export_name = "datrail_dat1_interface")]
static INTERFACE: Dat1Interface = Dat1Interface {
    functions: provider_table::table(ptr::null()),
    ia_open,
    list_providers: list,
    add_provider: add,
    remove_provider: remove,
    get_ia_handle: check_ia,
    strerror: dat_strerror,
    refuse_length,
    has_foreign_providers: &foreign::HAS_ANY,
    foreign_table,
    foreign_ia_closed,
};

unsafe extern "C" fn ia_open(
    name: DAT_NAME_PTR,
    async_evd_qlen: DAT_COUNT,
    async_evd: *mut DAT_EVD_HANDLE,
    ia: *mut DAT_IA_HANDLE,
    major: DAT_UINT32,
    minor: DAT_UINT32,
    thread_safe: DAT_BOOLEAN,
    table: &'static private::Dat1Table,
) -> Opened {
    let version = Version { major, minor };
    // SAFETY: the arguments are as for `dat_ia_openv`.
    unsafe { open(Caller::Dat1(table), name, async_evd_qlen, async_evd, ia, version, thread_safe) }
}

unsafe extern "C" fn list(
    capacity: DAT_COUNT,
    listed: *mut DAT_COUNT,
    list: *mut *mut DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    // SAFETY: the arguments are as for `dat_registry_list_providers`.
    unsafe { list_providers(Api::Dat1, capacity, listed, list) }
}

unsafe extern "C" fn add(table: *const c_void, info: *const DAT_PROVIDER_INFO) -> DAT_RETURN {
    // SAFETY: the arguments are as for `dat_registry_add_provider`, with a table of 1.2.
    unsafe { add_provider(DAT_1_2, table, info) }
}

unsafe extern "C" fn remove(table: *const c_void, info: *const DAT_PROVIDER_INFO) -> DAT_RETURN {
    // SAFETY: `info` is null or readable.
    unsafe { remove_provider(DAT_1_2, table, info) }
}

unsafe extern "C" fn check_ia(ia: DAT_IA_HANDLE, copy: *mut DAT_IA_HANDLE) -> DAT_RETURN {
    // SAFETY: `copy` is null or writable.
    unsafe { get_ia_handle(DAT_1_2, ia, copy) }
}

unsafe extern "C" fn refuse_length(
    function: *const c_char,
    length: DAT_VLEN,
    code: DAT_RETURN,
) -> DAT_RETURN {
    // SAFETY: `function` is a static C string.
    let function = unsafe { CStr::from_ptr(function) }.to_str().unwrap_or_default();
    call(function, || {
        Err(error!(
            code & DAT_TYPE_MASK,
            code & DAT_SUBTYPE_MASK,
            "a length of {length} bytes does not fit the 32 bits of DAT 2.0; keep it below 4 GiB"
        ))
    })
}

extern "C" fn foreign_table(handle: DAT_HANDLE) -> *const c_void {
    foreign::registered_table_of(handle, DAT_1_2).unwrap_or(ptr::null())
}

extern "C" fn foreign_ia_closed(table: *const c_void) {
    foreign::release(table.addr());
}
