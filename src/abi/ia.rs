//! The exports that list, open, query and close interface adapters. An open interface adapter (IA)
//! is DAT's counterpart of a device context.

use super::{
    Caller,
    arguments::{self, output, store},
    call, call_for_code,
    foreign::{self, Key, forward},
    provider_table,
};
use crate::{
    config::{Api, Version},
    dat::{
        Result, count,
        handle::Handle,
        ia::{Ia, IaCore, Target},
        ia_attributes::name_field,
        ia_open::AsyncTarget,
        registry,
    },
    runtime::diagnostics,
    spec::{private::Opened, *},
};

/// Describes up to `capacity` IAs, working ones first, in the structures that `list` points to.
/// With a capacity of 0, it stores the number of IAs and returns DAT_INVALID_PARAMETER.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_registry_list_providers(
    capacity: DAT_COUNT,
    listed: *mut DAT_COUNT,
    list: *mut *mut DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    // SAFETY: the arguments are the export's.
    unsafe { list_providers(Api::Dat2, capacity, listed, list) }
}

/// # Safety
/// `listed` is null or writable. `list` is null, or holds `capacity` pointers that are.
pub(super) unsafe fn list_providers(
    api: Api,
    capacity: DAT_COUNT,
    listed: *mut DAT_COUNT,
    list: *mut *mut DAT_PROVIDER_INFO,
) -> DAT_RETURN {
    call_for_code("dat_registry_list_providers", || {
        diagnostics::start();
        // SAFETY: `listed` is null or writable.
        let listed = unsafe { output(listed, DAT_INVALID_ARG2) }?;
        let mut entries = registry::list(api);
        if capacity <= 0 {
            listed.write(count(entries.len()));
            return Ok(DAT_CLASS_ERROR | DAT_INVALID_PARAMETER | DAT_INVALID_ARG1);
        }
        entries.truncate(capacity as usize);
        ensure!(!list.is_null(), DAT_INVALID_PARAMETER, DAT_INVALID_ARG3, "the list is null");
        // SAFETY: `list` is not null, so it holds `capacity` pointers, and `entries` was truncated
        // to `capacity`.
        let slots = unsafe { std::slice::from_raw_parts(list, entries.len()) };
        let has_null = slots.iter().any(|slot| slot.is_null());
        ensure!(
            !has_null,
            DAT_INVALID_PARAMETER,
            DAT_INVALID_ARG3,
            "a pointer in the list is null"
        );
        for (&slot, entry) in slots.iter().zip(&entries) {
            let info = DAT_PROVIDER_INFO {
                ia_name: name_field(&entry.name),
                dapl_version_major: entry.version.major,
                dapl_version_minor: entry.version.minor,
                is_thread_safe: entry.thread_safe.into(),
            };
            // SAFETY: each pointer in the list is writable.
            unsafe { store(slot, info) };
        }
        listed.write(count(entries.len()));
        Ok(DAT_SUCCESS)
    })
}

/// Opens an IA; programs call this through the macro dat_ia_open. If `*async_evd` is null, it gets
/// a new async EVD, which the IA owns. Otherwise it names another IA's async EVD, to share.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ia_openv(
    name: DAT_NAME_PTR,
    async_evd_qlen: DAT_COUNT,
    async_evd: *mut DAT_EVD_HANDLE,
    ia: *mut DAT_IA_HANDLE,
    major: DAT_UINT32,
    minor: DAT_UINT32,
    thread_safe: DAT_BOOLEAN,
) -> DAT_RETURN {
    let version = Version { major, minor };
    // SAFETY: the arguments are the export's.
    unsafe { open(Caller::Dat2, name, async_evd_qlen, async_evd, ia, version, thread_safe) }.code
}

/// # Safety
/// `name` is null or a C string, and `async_evd` and `ia` are each null or writable.
pub(super) unsafe fn open(
    caller: Caller,
    name: DAT_NAME_PTR,
    async_evd_qlen: DAT_COUNT,
    async_evd: *mut DAT_EVD_HANDLE,
    ia: *mut DAT_IA_HANDLE,
    version: Version,
    thread_safe: DAT_BOOLEAN,
) -> Opened {
    let api = caller.api();
    let mut is_foreign = false;
    let code = call_for_code("dat_ia_openv", || {
        diagnostics::start();
        ensure!(!ia.is_null(), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_IA, "the IA pointer is null");
        // SAFETY: `name` is null or a C string.
        let name = unsafe { arguments::name(name, DAT_INVALID_ARG1) }?;
        // SAFETY: `async_evd` is null or readable.
        let given = *unsafe { arguments::input(async_evd, DAT_INVALID_ARG3) }?;
        let key = Key {
            name: name.clone(),
            version,
            abi: api.abi(),
            is_thread_safe: thread_safe != DAT_FALSE,
        };
        // SAFETY: `async_evd` and `ia` were found not to be null, so they are writable.
        if let Some(code) = unsafe { foreign::open(key, api, async_evd_qlen, async_evd, ia) }? {
            is_foreign = true;
            return Ok(code);
        }
        registry::check_version(version, api)?;
        let target = Handle::optional(given)
            .map_or(AsyncTarget::New { length: async_evd_qlen }, AsyncTarget::Shared);
        let (opened, evd) = Ia::open(look_up(&name, caller)?, target)?;
        // SAFETY: `async_evd` and `ia` are writable.
        unsafe {
            store(async_evd, evd.raw());
            store(ia, opened.raw());
        }
        Ok(DAT_SUCCESS)
    });
    Opened { code, is_foreign }
}

pub(super) fn look_up(name: &str, caller: Caller) -> Result<Target> {
    let api = caller.api();
    let entry = registry::look_up(name, api)?;
    Ok(Target { provider_table: provider_table::address_for(&entry.name, caller), entry, api })
}

/// Describes an IA. Each structure is filled whole unless its mask is 0, and the pointers in it are
/// valid until the IA is closed. `async_evd` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ia_query(
    ia: DAT_IA_HANDLE,
    async_evd: *mut DAT_EVD_HANDLE,
    ia_mask: DAT_IA_ATTR_MASK,
    ia_attr: *mut DAT_IA_ATTR,
    provider_mask: DAT_PROVIDER_ATTR_MASK,
    provider_attr: *mut DAT_PROVIDER_ATTR,
) -> DAT_RETURN {
    forward!(ia_query_func(ia, async_evd, ia_mask, ia_attr, provider_mask, provider_attr));
    call("dat_ia_query", || {
        let ia = Ia::core(Handle::from_raw(ia))?;
        // SAFETY: `ia_attr` and `provider_attr` are each null or writable.
        unsafe { describe(&ia, ia_mask, ia_attr, provider_mask, provider_attr) }?;
        let evd = ia.async_evd.get().map_or(std::ptr::null_mut(), |evd| evd.raw());
        // SAFETY: `async_evd` is null or writable.
        unsafe { store(async_evd, evd) };
        Ok(())
    })
}

/// Fills each attribute structure whose mask is not 0.
///
/// # Safety
/// Both pointers are null or writable.
pub(super) unsafe fn describe(
    ia: &IaCore,
    ia_mask: DAT_IA_ATTR_MASK,
    ia_attr: *mut DAT_IA_ATTR,
    provider_mask: DAT_PROVIDER_ATTR_MASK,
    provider_attr: *mut DAT_PROVIDER_ATTR,
) -> Result<()> {
    ensure!(ia_mask <= DAT_IA_FIELD_ALL, DAT_INVALID_PARAMETER, DAT_INVALID_ARG3, "unknown bits");
    // SAFETY: `ia_attr` is null or writable.
    let ia_attr =
        (ia_mask != 0).then(|| unsafe { output(ia_attr, DAT_INVALID_ARG4) }).transpose()?;
    let provider_attr = (provider_mask != 0)
        // SAFETY: `provider_attr` is null or writable.
        .then(|| unsafe { output(provider_attr, DAT_INVALID_ARG6) })
        .transpose()?;
    if let Some(out) = ia_attr {
        out.write(ia.attributes());
    }
    if let Some(out) = provider_attr {
        out.write(ia.provider_attributes());
    }
    Ok(())
}

/// Closes an IA. An abrupt close frees all its objects, and aborts the waits on them. A graceful
/// close fails while the IA has any objects.
#[unsafe(no_mangle)]
pub extern "C" fn dat_ia_close(ia: DAT_IA_HANDLE, flags: DAT_CLOSE_FLAGS) -> DAT_RETURN {
    if let Some(code) = foreign::close(ia, flags) {
        return code;
    }
    call("dat_ia_close", || {
        ensure!(
            flags <= DAT_CLOSE_GRACEFUL_FLAG,
            DAT_INVALID_PARAMETER,
            DAT_INVALID_ARG2,
            "unknown flags"
        );
        Ia::close(Handle::from_raw(ia), flags == DAT_CLOSE_GRACEFUL_FLAG)
    })
}
