//! A PD and a CQ for the QPs with which the library finds out what a device really does.

use super::{completion_queue::CompletionQueue, device::Device, domain::Domain};
use crate::transport::{self, ConnectionSpec, QueueSize, QueueSpec, Result};
use std::sync::Arc;

pub struct TestBed {
    pub domain: Arc<dyn transport::Domain>,
    pub queue: Arc<dyn transport::CompletionQueue>,
}

impl TestBed {
    pub fn new(device: &Arc<Device>, completions: u32) -> Result<Self> {
        Ok(Self {
            domain: Arc::new(Domain::new(device)?),
            queue: Arc::new(CompletionQueue::unwatched(device, completions)?),
        })
    }

    /// A QP with this send queue and room for one receive, whose events go to nobody.
    pub fn spec(&self, QueueSize { depth, segments }: QueueSize) -> ConnectionSpec<'_> {
        let completions = Some(&self.queue);
        ConnectionSpec {
            domain: &self.domain,
            requests: QueueSpec { completions, depth, segments },
            receives: QueueSpec { completions, depth: 1, segments: 1 },
            shared_receives: None,
            qos: Default::default(),
            observer: Arc::new(drop),
        }
    }
}
