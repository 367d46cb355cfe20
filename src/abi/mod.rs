//! The exported functions. Each checks its pointers, looks its handles up, calls one method
//! and turns the result into a `DAT_RETURN`. Their doc comments go into the C headers.
//!
//! # Safety
//!
//! Every export relies on the C program for the following. Each `unsafe` block names the part that
//! it needs.
//!
//! - **Pointer arguments** are null, or valid for their type and their count until the call
//!   returns. That includes a list of segments, but not the memory that the list describes.
//! - **Registered memory** stays valid from `dat_lmr_create` until `dat_lmr_free` succeeds, or the
//!   IA is closed. Until then the device, a peer or a library thread may read or write it at any
//!   time, as far as the LMR's privileges allow.
//! - **Posted memory** stays valid until the program has dequeued the operation's completion, or has
//!   freed the EP (for `dat_srq_post_recv`, the SRQ) or closed the IA. If the completion is
//!   suppressed, that of a later request on the same EP counts. Until then the program does not
//!   change a buffer that is being sent, nor use one that is being filled. The exception is an
//!   inline payload: the post copies it without checking its lkey, so it must be readable during
//!   the call, registered or not, and is not needed afterwards.
//! - **A CNO's agent** can be called with its instance data from any thread, until it is replaced
//!   or the CNO is freed.
//! - **A provider table** stays valid from `dat_registry_add_provider` until
//!   `dat_registry_remove_provider` succeeds.
//! - **A handle** may have any value. But while a foreign provider is registered, the first word of
//!   a handle that is not this library's must be readable.

#![allow(clippy::missing_safety_doc)]
// Exports that take only handles are safe functions, for the `datrail` command to call. It
// registers no foreign provider, so none of its handles is dereferenced.
#![allow(clippy::not_unsafe_ptr_arg_deref)]

mod arguments;
mod cno;
mod cr;
mod dat1;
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

// The `datrail` command calls these directly.
pub use {
    cr::*, dat1::*, dto::*, ep::*, evd::*, ia::*, lmr::*, pz::*, service_point::*, traffic::*,
};

use crate::{
    config::Api,
    dat::{Error, Result},
    runtime::cancellation,
    spec::*,
};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// The kind of program that opens an IA.
#[derive(Clone, Copy)]
enum Caller {
    Dat2,
    Dat1OnDat2,
    /// With the provider table of `libdat.so.1`.
    Dat1(&'static private::Dat1Table),
}

impl Caller {
    fn api(self) -> Api {
        match self {
            Self::Dat2 => Api::Dat2,
            Self::Dat1OnDat2 => Api::Dat1OnDat2,
            Self::Dat1(_) => Api::Dat1,
        }
    }
}

/// Runs the body of the export `name`. A panic becomes `DAT_INTERNAL_ERROR`, an error is logged,
/// and `pthread_cancel` is held off until the body returns.
#[inline(always)]
fn call(name: &'static str, body: impl FnOnce() -> Result<()>) -> DAT_RETURN {
    let _postponed = cancellation::postpone();
    hot_entry(name, body)
}

/// As `call`, for a body that chooses its return code. A code such as `DAT_QUEUE_EMPTY` is a normal
/// result, and is not logged.
#[inline(always)]
fn call_for_code(name: &'static str, body: impl FnOnce() -> Result<DAT_RETURN>) -> DAT_RETURN {
    let mut code = DAT_SUCCESS;
    let failure = call(name, || body().map(|chosen| code = chosen));
    if failure == DAT_SUCCESS { code } else { failure }
}

/// As `call`, for the posting calls. To save instructions it does not hold off `pthread_cancel`:
/// the body must do that before any system call.
#[inline(always)]
fn hot_entry(name: &'static str, body: impl FnOnce() -> Result<()>) -> DAT_RETURN {
    without_panic(
        #[inline(always)]
        || body().map_or_else(|error| failed(name, error), |()| DAT_SUCCESS),
    )
}

/// Logs the error of the export `name`, and returns its code.
#[cold]
#[inline(never)]
fn failed(name: &str, error: Error) -> DAT_RETURN {
    without_panic(|| {
        log::error!("{name}: {error}");
        crate::runtime::error::report_failed_call(error.code(), error.reason());
        error.code()
    })
}

#[inline(always)]
fn without_panic(body: impl FnOnce() -> DAT_RETURN) -> DAT_RETURN {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or(DAT_CLASS_ERROR | DAT_INTERNAL_ERROR)
}

fn not_implemented(what: &str) -> Error {
    error!(DAT_NOT_IMPLEMENTED, DAT_NO_SUBTYPE, "{what} are not supported")
}
