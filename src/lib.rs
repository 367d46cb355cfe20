//! A drop-in `libdat2.so.2`: the DAT 2.0 (uDAPL) C ABI.
//!
//! Imports point down only: `abi`, `dat`, `multipath`, `memory`, `queue`, `transport`, `runtime`,
//! `config`. `docs/architecture.md` explains the layers and the threads, and `runtime::rank` the
//! lock order.

#[forbid(unsafe_code)]
#[macro_use]
mod dat;

pub mod abi;
#[forbid(unsafe_code)]
mod config;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
pub mod inspect;
#[forbid(unsafe_code)]
mod memory;
#[forbid(unsafe_code)]
mod multipath;
mod queue;
mod runtime;
mod transport;

pub use datrail_spec as spec;
// For the crate in `cdylib`.
pub use runtime::logger::{Destructor, adopt_destructor};

const _: () = assert!(usize::BITS == 64, "the layouts are those of 64-bit Linux");
