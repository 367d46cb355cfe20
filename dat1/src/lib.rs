//! `libdat.so.1`: the DAT 1.2 C ABI on top of `libdat2.so.2`.
//!
//! Each export converts its arguments, calls libdat2, and converts the results. The library has no
//! state, allocates nothing and cannot panic. Types under `dat1::` are 1.2's, and all others 2.0's.
//!
//! # Safety
//!
//! The exports rely on the program for what libdat2's do; its module `abi` has the list. A null
//! pointer or a wild count is passed on, for libdat2 to refuse and to log.

mod codes;
mod ep;
mod events;
mod exports;
mod ia;
mod memory;
mod posts;
mod registry;

use datrail_spec::{private::Dat1Interface, *};
use std::{ffi::CStr, mem::MaybeUninit, ptr};

unsafe extern "C" {
    #[link_name = "datrail_dat1_interface"]
    safe static DAT2: Dat1Interface;
}

/// Calls a function of libdat2's provider table. The caller supplies the `unsafe`.
macro_rules! dat2 {
    ($function:ident($($argument:expr),* $(,)?)) => {
        match $crate::DAT2.functions.$function {
            Some(function) => function($($argument),*),
            None => DAT_CLASS_ERROR | DAT_NOT_IMPLEMENTED,
        }
    };
}
use dat2;

/// Builds a 1.2 structure from a 2.0 one, or the reverse. The members that are only named are copied.
macro_rules! convert {
    ($from:ident => $($type:ident)::+ { $($member:ident $(: $value:expr)?),* $(,)? }) => {
        $($type)::+ { $($member: convert!(@value $from.$member $(, $value)?)),* }
    };
    (@value $copy:expr) => { $copy };
    (@value $copy:expr, $value:expr) => { $value };
}
use convert;

/// Has `query` fill a 2.0 structure, and if it succeeds, stores that in `out` as 1.2's. If `out` is
/// null, so is the pointer that `query` gets.
///
/// # Safety
/// `out` is null or writable. If `query` succeeds with a pointer that is not null, it has filled the
/// structure.
unsafe fn output<New, Old>(
    out: *mut Old,
    query: impl FnOnce(*mut New) -> DAT_RETURN,
    to_dat1: impl FnOnce(New) -> Old,
) -> DAT_RETURN {
    if out.is_null() {
        return query(ptr::null_mut());
    }
    let mut found = MaybeUninit::uninit();
    let code = query(found.as_mut_ptr());
    if code == DAT_SUCCESS {
        // SAFETY: `query` has succeeded, and `out` is not null.
        unsafe { out.write(to_dat1(found.assume_init())) };
    }
    code
}

/// A length in 2.0's 32 bits. One that does not fit is logged, and `function` must return the error.
#[inline(always)]
fn narrow(
    length: DAT_VLEN,
    function: &CStr,
    error: DAT_RETURN,
) -> Result<DAT_SEG_LENGTH, DAT_RETURN> {
    // SAFETY: `function` is a C string.
    length.try_into().map_err(|_| unsafe { (DAT2.refuse_length)(function.as_ptr(), length, error) })
}
