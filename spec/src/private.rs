//! The one symbol that `libdat.so.1` imports from `libdat2.so.2`, `datrail_dat1_interface`. The two
//! libraries export functions of the same names, so neither can call the other's by name.
//!
//! This is no stable interface. A change to it needs a new number in the symbol version
//! `DATRAIL_PRIVATE_1`, so that the loader refuses libraries of different releases.

use super::*;
use std::sync::atomic::AtomicBool;

/// More SGEs than any device accepts, so that a garbage count is refused before the list is read.
pub const MAX_SEGMENTS: usize = 1024;

/// The words of a 1.2 provider table, which is 2.0's up to the functions that 2.0 has added. The first
/// word is the adapter's name.
pub type Dat1Table =
    [*const c_void; std::mem::offset_of!(DAT_PROVIDER, csp_create_func) / size_of::<usize>()];

/// The outcome of opening an IA.
#[repr(C)]
pub struct Opened {
    pub code: DAT_RETURN,
    /// Whether the code is a foreign provider's, and so is of that provider's version.
    pub is_foreign: bool,
}

/// The functions take and return 2.0's structures and codes.
#[repr(C)]
pub struct Dat1Interface {
    pub functions: DAT_PROVIDER,
    /// `dat_ia_openv` for a 1.2 binary. Its last argument is the 1.2 provider table, of which the IA's
    /// handles get a copy.
    pub ia_open: unsafe extern "C" fn(
        DAT_NAME_PTR,
        DAT_COUNT,
        *mut DAT_EVD_HANDLE,
        *mut DAT_IA_HANDLE,
        DAT_UINT32,
        DAT_UINT32,
        DAT_BOOLEAN,
        &'static Dat1Table,
    ) -> Opened,
    pub list_providers:
        unsafe extern "C" fn(DAT_COUNT, *mut DAT_COUNT, *mut *mut DAT_PROVIDER_INFO) -> DAT_RETURN,
    pub add_provider: unsafe extern "C" fn(*const c_void, *const DAT_PROVIDER_INFO) -> DAT_RETURN,
    pub remove_provider:
        unsafe extern "C" fn(*const c_void, *const DAT_PROVIDER_INFO) -> DAT_RETURN,
    pub get_ia_handle: unsafe extern "C" fn(DAT_IA_HANDLE, *mut DAT_IA_HANDLE) -> DAT_RETURN,
    pub strerror:
        unsafe extern "C" fn(DAT_RETURN, *mut *const c_char, *mut *const c_char) -> DAT_RETURN,
    /// Logs that the function named has been given a length beyond 32 bits, and returns the code.
    pub refuse_length: unsafe extern "C" fn(*const c_char, DAT_VLEN, DAT_RETURN) -> DAT_RETURN,
    /// Whether any provider besides datrail is registered.
    pub has_foreign_providers: &'static AtomicBool,
    /// The table of the foreign 1.2 provider that has made a handle, or null.
    pub foreign_table: extern "C" fn(DAT_HANDLE) -> *const c_void,
    /// Counts one open IA fewer for the foreign provider with this table.
    pub foreign_ia_closed: extern "C" fn(*const c_void),
}

// SAFETY: the only pointers to data are two in `functions`, which are null and never written.
unsafe impl Sync for Dat1Interface {}
