//! A CQ that grows with the work queues that complete on it, so that it cannot overflow.

use crate::transport::{Adapter, CompletionQueue, Observer, Result, Wake};
use std::sync::Arc;

pub struct GrowingCq {
    pub queue: Arc<dyn CompletionQueue>,
    pub wake: Wake,
    adapter: Arc<dyn Adapter>,
    depth: u32,
    /// The total depth of the work queues that complete on this CQ.
    reserved: u64,
    users: usize,
}

impl GrowingCq {
    /// Creates a CQ of `depth` entries, or of as many as the device allows.
    pub fn new(
        adapter: &Arc<dyn Adapter>,
        depth: u64,
        wake: Wake,
        on_overflow: Observer<()>,
    ) -> Result<Self> {
        let depth = depth.min(adapter.info().limits.completion_depth.into()) as u32;
        let queue = adapter.create_completion_queue(depth, wake, on_overflow)?;
        Ok(Self { queue, wake, adapter: adapter.clone(), depth, reserved: 0, users: 0 })
    }

    pub fn is_on(&self, adapter: &Arc<dyn Adapter>) -> bool {
        Arc::ptr_eq(&self.adapter, adapter)
    }

    pub fn has_failed_device(&self) -> bool {
        self.adapter.has_failed()
    }

    pub fn depth(&self) -> u32 {
        self.depth
    }

    pub fn reserved(&self) -> u64 {
        self.reserved
    }

    pub fn is_used(&self) -> bool {
        self.users > 0
    }

    /// Grows the CQ to `needed` entries if it can, and returns whether the CQ is now large enough.
    pub fn grow_to(&mut self, needed: u64) -> bool {
        let limit = u64::from(self.adapter.info().limits.completion_depth);
        if needed.min(limit) > self.depth.into() {
            let depth = needed.next_power_of_two().min(limit) as u32;
            if let Err(error) = self.queue.grow(depth) {
                log::debug!("{error}");
                return false;
            }
            self.depth = depth;
        }
        // A work queue that is deeper than any CQ can be gets an unused CQ of the greatest depth.
        needed <= limit || !self.is_used()
    }

    /// Counts a work queue of `depth`, for which `grow_to` has made room.
    pub fn reserve(&mut self, depth: u32) {
        self.users += 1;
        self.reserved += u64::from(depth);
    }

    pub fn release(&mut self, depth: u32) {
        self.users -= 1;
        self.reserved -= u64::from(depth);
    }
}
