//! The names, numbers and layouts of DAT 2.0, and in `dat1` of DAT 1.2. The C headers are generated
//! from these files.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

/// Declares an enum for C, and an integer with constants for Rust: a caller may pass
/// any value at all, which a Rust enum must never hold.
macro_rules! c_enum {
    ($(#[$doc:meta])* pub enum $name:ident { $($variant:ident = $value:expr,)* }) => {
        $(#[$doc])*
        pub type $name = u32;
        $(pub const $variant: $name = $value;)*
    };
    (
        $(#[$doc:meta])* pub enum $name:ident { $($variant:ident = $value:expr,)* }
        pub const $names:ident: Names;
    ) => {
        c_enum! { $(#[$doc])* pub enum $name { $($variant = $value,)* } }
        pub const $names: Names = Names(&[$(($value, concat!(stringify!($variant), "\0")),)*]);
    };
}

mod collectives;
mod common;
mod counters;
pub mod dat1;
mod datrail;
mod ep;
mod error;
mod evd;
mod event;
mod ia;
mod ib;
mod memory;
mod platform;
pub mod private;
mod provider_table;
mod registry;
mod service_point;

pub use collectives::*;
pub use common::*;
pub use counters::*;
pub use datrail::*;
pub use ep::*;
pub use error::*;
pub use evd::*;
pub use event::*;
pub use ia::*;
pub use ib::*;
pub use memory::*;
pub use platform::*;
pub use provider_table::*;
pub use registry::*;
pub use service_point::*;

pub type DAT_SOCK_ADDR = libc::sockaddr;

/// The names of an enum's values, each ending in a NUL so that C can be given a pointer to it.
pub struct Names(&'static [(u32, &'static str)]);

impl Names {
    pub fn c_name(&self, value: u32) -> Option<&'static std::ffi::CStr> {
        let (_, name) = self.0.iter().find(|(known, _)| *known == value)?;
        std::ffi::CStr::from_bytes_with_nul(name.as_bytes()).ok()
    }

    pub fn name(&self, value: u32) -> &'static str {
        self.c_name(value).and_then(|name| name.to_str().ok()).unwrap_or("?")
    }
}
