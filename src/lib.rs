//! A drop-in `libdat2.so.2`: the DAT 2.0 (uDAPL) C ABI.
//!
//! Imports point down only: `abi`, `dat`, `multipath`, `transport`, `config`.
//! `docs/architecture.md` explains the layers, the threads and the lock order.

#[forbid(unsafe_code)]
#[macro_use]
mod dat;

pub mod abi;
mod allocator;
mod arena;
mod cancellation;
#[forbid(unsafe_code)]
mod config;
#[forbid(unsafe_code)]
mod diagnostics;
mod fork;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
pub mod inspect;
#[forbid(unsafe_code)]
mod multipath;
pub mod spec;
mod sync;
mod transport;

const _: () = assert!(usize::BITS == 64, "the layouts are those of 64-bit Linux");
