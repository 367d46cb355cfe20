//! The export `dat_strerror`, which turns a return code into text.

use super::{arguments::store, call_for_code};
use crate::spec::*;
use std::ffi::c_char;

/// Names the type and the subtype of a return code. The strings are static, and either
/// pointer may be null. An unknown code gives DAT_INVALID_PARAMETER, and strings that say so.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_strerror(
    code: DAT_RETURN,
    type_name: *mut *const c_char,
    subtype_name: *mut *const c_char,
) -> DAT_RETURN {
    call_for_code("dat_strerror", || {
        let major = RETURN_TYPE_NAMES.c_name(code & DAT_TYPE_MASK);
        let minor = match code & DAT_SUBTYPE_MASK {
            DAT_NO_SUBTYPE => Some(c""),
            subtype => RETURN_SUBTYPE_NAMES.c_name(subtype),
        };
        let major_text = major.unwrap_or(c"unknown error").as_ptr();
        let minor_text = minor.unwrap_or(c"unknown minor error").as_ptr();
        // SAFETY: each of the two outputs is null or writable.
        unsafe {
            store(type_name, major_text);
            store(subtype_name, minor_text);
        }
        let is_known = major.is_some() && (minor.is_some() || subtype_name.is_null());
        Ok(if is_known { DAT_SUCCESS } else { DAT_INVALID_PARAMETER })
    })
}
