//! An SRQ's outstanding receives, which the SRQ adds and its EPs' EVDs take.

use crate::{
    runtime::{rank, sync::Mutex},
    transport::SgeList,
};
use slab::Slab;
use std::sync::Arc;

/// Set in the `wr_id` of an SRQ receive. The other bits are its key in `SrqCookies`.
pub const SRQ_WR_ID: u64 = 1 << 63;

pub struct PostedReceive {
    pub cookie: u64,
    /// Kept for a failover, which posts the receive again if its message was cut short.
    pub segments: SgeList,
}

/// An SRQ's receives complete in any order, so this is no ring.
#[derive(Clone)]
pub struct SrqCookies(pub Arc<Mutex<rank::SrqCookies, Slab<PostedReceive>>>);

impl SrqCookies {
    /// How many completions the SRQ can have outstanding.
    pub fn capacity(&self) -> usize {
        self.0.lock().capacity()
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub fn take(&self, id: u64) -> Option<u64> {
        Some(self.0.lock().try_remove((id & !SRQ_WR_ID) as usize)?.cookie)
    }

    pub fn segments(&self, id: u64) -> Option<SgeList> {
        Some(self.0.lock().get((id & !SRQ_WR_ID) as usize)?.segments.clone())
    }
}
