//! DAT's objects, rules and state machines, the same for every transport.
//!
//! Objects refer to each other by handle, so a late event for a freed object finds nothing.
//! `runtime::rank` gives the order in which their locks are taken.
//!
//! In terms of verbs, an IA is an open port, a PZ is a PD, an LMR is an MR, an RMR is a memory
//! window, an EP owns a QP, and an EVD owns CQs. Work requests are posted in `ep/post.rs`, and
//! completions become events in `evd/polling.rs`. "Stock" is the original uDAPL library.

#[macro_use]
mod error;

mod abi_buffer;
mod bound_range;
mod connect_sequencer;
mod counter_table;
pub mod counters;
pub mod cr;
mod creations;
pub mod ep;
pub mod evd;
mod event_order;
pub mod handle;
pub mod ia;
pub mod ia_attributes;
mod ia_close;
mod ia_core;
pub mod ia_open;
pub mod lmr;
pub mod monitor;
pub mod objects;
pub mod pz;
mod rail_totals;
pub mod registry;
pub mod rmr;
pub mod service_point;
pub mod sleep;
pub mod srq;
mod srq_cookies;

pub use error::{Error, Result};

use crate::spec::{DAT_COUNT, DAT_TIMEOUT};
use std::time::Duration;

/// Converts a DAT timeout, which is in microseconds. `None` is `DAT_TIMEOUT_INFINITE`.
pub fn duration(timeout: DAT_TIMEOUT) -> Option<Duration> {
    (timeout != DAT_TIMEOUT::MAX).then(|| Duration::from_micros(timeout.into()))
}

/// Converts a number to a `DAT_COUNT`, saturating if it does not fit.
pub fn count(number: impl TryInto<DAT_COUNT>) -> DAT_COUNT {
    number.try_into().unwrap_or(DAT_COUNT::MAX)
}
