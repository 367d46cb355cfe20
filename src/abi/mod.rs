//! The exported functions. Each checks its pointers, looks its handles up, calls one method
//! and turns the result into a `DAT_RETURN`. Their doc comments go into the C headers.
//!
//! # Safety
//!
//! One contract holds for all: a pointer is null, or valid for what its type and its
//! companion count say, until the call returns. A handle may be any value, but one that is not this
//! library's must be readable while a foreign provider is registered.

#![allow(clippy::missing_safety_doc)]
// Exports that take only handles stay safe for the command, whose handles are all this library's.
#![allow(clippy::not_unsafe_ptr_arg_deref)]

mod arguments;
mod cno;
mod cr;
mod dto;
mod ep;
mod evd;
mod event;
mod extension;
mod foreign;
mod handle;
mod ia;
mod lmr;
mod load;
mod provider;
mod provider_table;
mod pz;
mod rmr;
mod service_point;
mod srq;
mod strerror;
mod traffic;
mod wait;

// For the command.
pub use {cr::*, dto::*, ep::*, evd::*, ia::*, lmr::*, pz::*, service_point::*, traffic::*};

use crate::{
    dat::{Error, Result},
    runtime::cancellation,
    spec::*,
};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs the body of the export `name`, so that no panic crosses the ABI, and no cancellation enters.
#[inline(always)]
fn call(name: &'static str, body: impl FnOnce() -> Result<()>) -> DAT_RETURN {
    call_for_code(name, || body().map(|()| DAT_SUCCESS))
}

/// As `call`, where a code such as `DAT_QUEUE_EMPTY` is an answer, and nothing to log.
#[inline(always)]
fn call_for_code(name: &'static str, body: impl FnOnce() -> Result<DAT_RETURN>) -> DAT_RETURN {
    let _postponed = cancellation::postpone();
    hot_entry(name, body)
}

/// As `call_for_code`, for a hot path, which itself postpones cancellation before a system call.
#[inline(always)]
fn hot_entry(name: &'static str, body: impl FnOnce() -> Result<DAT_RETURN>) -> DAT_RETURN {
    #[cold]
    #[inline(never)]
    fn failed(name: &str, error: Error) -> DAT_RETURN {
        log::error!("{name}: {error}");
        error.code()
    }
    catch_unwind(AssertUnwindSafe(|| body().unwrap_or_else(|error| failed(name, error))))
        .unwrap_or(DAT_CLASS_ERROR | DAT_INTERNAL_ERROR)
}

/// Runs a short cut, which gives `None` if the call is to go the long way. It is a hot path too.
#[inline(always)]
fn shielded(body: impl FnOnce() -> Option<DAT_RETURN>) -> Option<DAT_RETURN> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(Some(DAT_CLASS_ERROR | DAT_INTERNAL_ERROR))
}

fn not_implemented(what: &str) -> Error {
    error!(DAT_NOT_IMPLEMENTED, DAT_NO_SUBTYPE, "{what} are not supported")
}
