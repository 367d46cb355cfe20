//! DAT's objects, rules and state machines, the same for every transport.
//!
//! Objects refer to each other by handle, so a late event for a freed object finds nothing.
//! Locks are taken in this order: IA, service point, CR, RMR, EP, SRQ, LMR, PZ, EVD, CNO, and
//! then the transport's.

#[macro_use]
mod error;

mod abi_buffer;
mod bound_range;
pub mod cno;
pub mod counters;
pub mod cr;
mod creations;
pub mod ep;
pub mod evd;
pub mod handle;
pub mod ia;
pub mod ia_attributes;
pub mod lmr;
pub mod monitor;
pub mod objects;
pub mod pz;
pub mod registry;
pub mod rmr;
pub mod service_point;
pub mod sleep;
pub mod srq;

pub use error::{Error, Result};

use crate::spec::{DAT_COUNT, DAT_TIMEOUT};
use std::time::Duration;

/// `None` is for ever.
pub fn duration(timeout: DAT_TIMEOUT) -> Option<Duration> {
    (timeout != DAT_TIMEOUT::MAX).then(|| Duration::from_micros(timeout.into()))
}

/// A number as the program sees it, saturated.
pub fn count(number: impl TryInto<DAT_COUNT>) -> DAT_COUNT {
    number.try_into().unwrap_or(DAT_COUNT::MAX)
}
