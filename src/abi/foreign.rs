//! Passes calls on to foreign providers: those that a program registers itself, and the libraries
//! in dat.conf that this one does not replace.
//!
//! Such a provider makes its own handles, whose first word points to its `DAT_PROVIDER` table. Each
//! export starts with `forward!`, which calls through that table. `libdat.so.1` does the same for
//! providers of DAT 1.2, which are registered here too.

use super::arguments;
use crate::{
    config::{self, Api, DAT_2_0, Entry, Provider, Version},
    dat::{Result, ia_attributes::name_field, registry},
    runtime::{
        arena,
        fork::{self, PerProcess},
        rank,
        sync::{ReentrantMutex, RwLock},
    },
    spec::*,
};
use std::{
    cell::RefCell,
    ffi::{CStr, CString, c_void},
    mem, ptr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

/// Returns from the export with the result of the foreign provider's `$function`, if the first
/// argument is a handle of such a provider.
macro_rules! forward {
    ($function:ident($handle:ident $(, $argument:ident)* $(,)?)) => {
        if let Some(table) = $crate::abi::foreign::table_of($handle) {
            let Some(function) = table.$function else {
                return DAT_CLASS_ERROR | DAT_NOT_IMPLEMENTED;
            };
            // SAFETY: the handle is this provider's, and DAT requires the same of the other arguments
            // for its function as for the export, which passes them on unchanged.
            return unsafe { function($handle $(, $argument)*) };
        }
    };
}
pub(super) use forward;

/// What a provider is registered under, and what `dat_ia_openv` looks it up by.
#[derive(Clone, PartialEq)]
pub struct Key {
    pub name: String,
    pub version: Version,
    /// The version of its table, which is that of the library with which it has registered.
    pub abi: Version,
    pub is_thread_safe: bool,
}

struct Registration {
    key: Key,
    /// The address of the provider's table.
    table: usize,
    /// How many of the provider's IAs are open, or being opened.
    open_count: usize,
}

static REGISTRATIONS: PerProcess<RwLock<rank::Leaf, Vec<Registration>>> = PerProcess::new();
/// Whether `REGISTRATIONS` has any entry, so that a process with no foreign provider never takes
/// that lock on the data path.
pub static HAS_ANY: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The IA names that this thread is opening through a foreign provider. A provider that wraps
    /// this library calls `dat_ia_open` with the same name, and that call must not be forwarded
    /// again.
    static OPENING: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

impl Key {
    pub fn of(info: &DAT_PROVIDER_INFO, abi: Version) -> Result<Self> {
        Ok(Self {
            // SAFETY: `ia_name` is readable for `DAT_NAME_MAX_LENGTH` bytes.
            name: unsafe { arguments::name(info.ia_name.as_ptr(), DAT_INVALID_ARG2) }?,
            version: Version { major: info.dapl_version_major, minor: info.dapl_version_minor },
            abi,
            is_thread_safe: info.is_thread_safe != DAT_FALSE,
        })
    }
}

/// # Safety
/// The table, and the functions in it, stay valid until it is removed.
pub unsafe fn add(table: *const c_void, key: Key) -> Result<()> {
    let mut all = REGISTRATIONS.get().write();
    let is_new = all.iter().all(|known| known.key != key);
    ensure!(is_new, DAT_PROVIDER_ALREADY_REGISTERED, DAT_NO_SUBTYPE, "{} has a provider", key.name);
    all.push(Registration { key, table: table.expose_provenance(), open_count: 0 });
    HAS_ANY.store(true, Relaxed);
    Ok(())
}

pub fn remove(key: &Key) -> Result<()> {
    let mut all = REGISTRATIONS.get().write();
    let index = all.iter().position(|known| known.key == *key).ok_or_else(|| {
        error!(DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED, "{} has no provider", key.name)
    })?;
    let is_unused = all[index].open_count == 0;
    ensure!(is_unused, DAT_PROVIDER_IN_USE, DAT_NO_SUBTYPE, "an IA of {} is open", key.name);
    all.remove(index);
    HAS_ANY.store(!all.is_empty(), Relaxed);
    Ok(())
}

/// Runs `start_afresh` in a forked child, and then restores the parent's registrations, each with
/// no IA open. They are lost only if another thread was changing them at the fork.
pub fn keep_across(start_afresh: impl FnOnce()) {
    let parents = HAS_ANY.load(Relaxed).then(|| REGISTRATIONS.get().try_read()).flatten();
    start_afresh();
    HAS_ANY.store(parents.is_some(), Relaxed);
    if let Some(parents) = parents {
        let inherit = |known: &Registration| Registration {
            key: known.key.clone(),
            table: known.table,
            open_count: 0,
        };
        let inherited = parents.iter().map(inherit).collect();
        drop(parents);
        *REGISTRATIONS.get().write() = inherited;
    }
}

/// The table of the foreign 2.0 provider that has made `handle`.
#[inline(always)]
pub fn table_of(handle: DAT_HANDLE) -> Option<&'static DAT_PROVIDER> {
    let table = HAS_ANY.load(Relaxed).then(|| registered_table_of(handle, DAT_2_0))??;
    // SAFETY: the caller of `add` keeps a table valid for as long as it is registered.
    Some(unsafe { &*table.cast() })
}

/// The table of the foreign provider that has made `handle`, if that table is of the version `abi`.
#[cold]
#[inline(never)]
pub fn registered_table_of(handle: DAT_HANDLE, abi: Version) -> Option<*const c_void> {
    const FIRST_PAGE: usize = 4096;
    let first_word = handle.cast::<*const c_void>();
    let may_be_address = handle.addr() >= FIRST_PAGE && first_word.is_aligned();
    if !HAS_ANY.load(Relaxed) || !may_be_address || arena::contains(handle.addr()) {
        return None;
    }
    // SAFETY: while a foreign provider is registered, the program must pass handles whose first word
    // is readable, as with stock libdat2. Nothing else tells which provider has made a handle.
    let table = unsafe { first_word.read() };
    let all = REGISTRATIONS.get().read();
    all.iter().any(|known| known.table == table.addr() && known.key.abi == abi).then_some(table)
}

/// `table_of` for `extension_op.c`, with null for `None`.
#[unsafe(no_mangle)]
extern "C" fn datrail_foreign_table(handle: DAT_HANDLE) -> *const DAT_PROVIDER {
    table_of(handle).map_or(ptr::null(), ptr::from_ref)
}

/// Counts one more open IA of the provider for `key`, and returns the address of its table. A
/// provider whose `is_thread_safe` matches is preferred but not required, as for our own IAs.
fn acquire(key: &Key) -> Option<usize> {
    let mut all = REGISTRATIONS.get().write();
    let found = all
        .iter_mut()
        .filter(|known| known.key.name == key.name)
        .filter(|known| (known.key.version, known.key.abi) == (key.version, key.abi))
        .min_by_key(|known| known.key != *key)?;
    found.open_count += 1;
    Some(found.table)
}

pub fn release(table: usize) {
    let mut all = REGISTRATIONS.get().write();
    if let Some(known) = all.iter_mut().find(|known| known.table == table && known.open_count > 0) {
        known.open_count -= 1;
    }
}

/// Opens an IA of the foreign provider for `key`. `None` if the name is this library's to open.
///
/// # Safety
/// Both pointers are writable.
pub unsafe fn open(
    key: Key,
    api: Api,
    async_evd_qlen: DAT_COUNT,
    async_evd: *mut DAT_EVD_HANDLE,
    ia: *mut DAT_IA_HANDLE,
) -> Result<Option<DAT_RETURN>> {
    let key = Key { name: config::forced_adapter().unwrap_or(key.name), ..key };
    if !HAS_ANY.load(Relaxed) && registry::foreign_line(&key.name, api).is_none() {
        return Ok(None);
    }
    if OPENING.with_borrow(|names| names.contains(&key.name)) {
        return Ok(None);
    }
    OPENING.with_borrow_mut(|names| names.push(key.name.clone()));
    // SAFETY: `async_evd` and `ia` are writable.
    let outcome = unsafe { open_registered(key, api, async_evd_qlen, async_evd, ia) };
    OPENING.with_borrow_mut(Vec::pop);
    outcome
}

/// # Safety
/// Both pointers are writable.
unsafe fn open_registered(
    key: Key,
    api: Api,
    async_evd_qlen: DAT_COUNT,
    async_evd: *mut DAT_EVD_HANDLE,
    ia: *mut DAT_IA_HANDLE,
) -> Result<Option<DAT_RETURN>> {
    let table = match acquire(&key) {
        Some(table) => table,
        None => match registry::foreign_line(&key.name, api).filter(|_| key.version == key.abi) {
            Some(line) => load(&line, &key)?,
            None => return Ok(None),
        },
    };
    let mut name = name_field::<DAT_NAME_MAX_LENGTH>(&key.name);
    // SAFETY: the table is registered, and `acquire` has counted an IA, so it cannot be removed.
    // Both versions have this member at one offset.
    let open = unsafe { (*ptr::with_exposed_provenance::<DAT_PROVIDER>(table)).ia_open_func };
    let code = match open {
        // SAFETY: `name` is a C string, and `async_evd` and `ia` are writable.
        Some(open) => unsafe { open(name.as_mut_ptr(), async_evd_qlen, async_evd, ia) },
        None => DAT_CLASS_ERROR | DAT_NOT_IMPLEMENTED,
    };
    // A provider that wraps this library may return one of our IAs. `close` never releases the
    // count for such a handle, so it is released here.
    // SAFETY: on success the provider has stored a handle in `ia`.
    if code != DAT_SUCCESS || registered_table_of(unsafe { ia.read() }, key.abi).is_none() {
        release(table);
    }
    Ok(Some(code))
}

/// Closes an IA of a foreign provider. Returns `None` if `ia` is not such a handle.
pub fn close(ia: DAT_IA_HANDLE, flags: DAT_CLOSE_FLAGS) -> Option<DAT_RETURN> {
    let table = table_of(ia)?;
    // SAFETY: `ia` is a handle of the provider whose function this is.
    let code = table.ia_close_func.map_or(DAT_SUCCESS, |close| unsafe { close(ia, flags) });
    if code == DAT_SUCCESS {
        release(ptr::from_ref(table).addr());
    }
    Some(code)
}

/// Loads the library of a dat.conf line, has it register its provider, and calls `acquire`. The
/// library is never unloaded, since its threads and its stale handles may outlive its last IA.
fn load(line: &Entry, key: &Key) -> Result<usize> {
    // Reentrant, because a provider's `dat_provider_init` may open an IA of another provider.
    static LOADING: PerProcess<ReentrantMutex<rank::ProviderLoading, ()>> = PerProcess::new();
    let library = match &line.provider {
        Provider::Foreign(library) => library.as_str(),
        _ => "",
    };
    let failure = |why: &str| {
        error!(
            DAT_PROVIDER_NOT_FOUND,
            DAT_NAME_NOT_REGISTERED,
            "the dat.conf line for {} names {library}, which datrail does not replace and cannot \
             load: {why}; set DATRAIL_IA to another adapter",
            line.name
        )
    };
    // SAFETY: `getauxval` has no preconditions.
    if unsafe { libc::getauxval(libc::AT_SECURE) } != 0
        && std::env::var_os("DAT_OVERRIDE").is_some()
    {
        return Err(failure("a privileged program loads no library that DAT_OVERRIDE names"));
    }
    let _loading = LOADING.get().lock();
    if let Some(table) = acquire(key) {
        return Ok(table);
    }
    let c_string = |text: &str| CString::new(text).map_err(|_| failure("the line holds a NUL"));
    let path = c_string(library)?;
    let parameters = c_string(&line.device)?;
    let info = DAT_PROVIDER_INFO {
        ia_name: name_field(&line.name),
        dapl_version_major: line.version.major,
        dapl_version_minor: line.version.minor,
        is_thread_safe: line.thread_safe.into(),
    };
    let loaded = {
        let _no_fork = fork::hold_off();
        // SAFETY: `path` is a C string, and a library that dat.conf names is trusted to run here.
        unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) }
    };
    if loaded.is_null() {
        return Err(failure(&last_dl_error()));
    }
    // SAFETY: `loaded` is a handle from `dlopen`, and is never closed.
    let symbol = unsafe { libc::dlsym(loaded, c"dat_provider_init".as_ptr()) };
    // SAFETY: DAT gives `dat_provider_init` this type, in which a null pointer is `None`.
    let init = unsafe { mem::transmute::<*mut c_void, DAT_PROVIDER_INIT_FUNC>(symbol) };
    let init = init.ok_or_else(|| failure("it has no dat_provider_init"))?;
    // SAFETY: both arguments are leaked, as in stock libdat2, because a provider may keep them.
    unsafe { init(Box::into_raw(Box::new(info)), parameters.into_raw()) };
    acquire(key).ok_or_else(|| failure("it has registered no provider"))
}

fn last_dl_error() -> String {
    // SAFETY: `dlerror` has no preconditions.
    let text = unsafe { libc::dlerror() };
    if text.is_null() {
        return String::new();
    }
    // SAFETY: `text` is a C string, and stays valid until this thread's next call into libdl.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
