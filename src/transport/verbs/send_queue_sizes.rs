//! Finds out which send queues a device grants. `max_qp_wr` does not tell: mlx5 counts it in blocks
//! of 64 bytes, of which a work request takes four or more, depending on its SGEs and inline data.

use super::{device::Device, queue_pair::QueuePair, test_bed::TestBed};
use crate::{
    runtime::{rank, sync::Mutex},
    transport::{QueueSize, Result},
};
use rdma_sys::ibv_qp_type;
use std::{collections::HashMap, sync::Arc};

/// No work request takes more blocks than this, so a queue that is this many times shallower than
/// `max_qp_wr` needs no trial.
const MOST_BLOCKS: u32 = 20;

pub struct SendQueueSizes {
    device: Arc<Device>,
    certain_depth: u32,
    max_inline: u32,
    /// The inline data that was granted with each size. A refusal is not kept, since it may have
    /// come from a shortage.
    granted: Mutex<rank::Leaf, HashMap<QueueSize, u32>>,
}

impl SendQueueSizes {
    pub fn new(device: &Arc<Device>, max_qp_wr: u32, max_inline: u32) -> Self {
        Self {
            device: device.clone(),
            certain_depth: max_qp_wr / MOST_BLOCKS,
            max_inline,
            granted: Mutex::default(),
        }
    }

    /// As `Adapter::choose_send_queue`.
    pub fn choose(&self, preferred: &[QueueSize], least: QueueSize) -> Result<QueueSize> {
        if let Some(&best) = preferred.first().filter(|best| best.depth <= self.certain_depth) {
            return Ok(best);
        }
        let inline = self.inline_data(least)?;
        let is_as_good = |size: &QueueSize| self.inline_data(*size).is_ok_and(|it| it >= inline);
        Ok(preferred.iter().copied().find(is_as_good).unwrap_or(least))
    }

    fn inline_data(&self, size: QueueSize) -> Result<u32> {
        if let Some(&known) = self.granted.lock().get(&size) {
            return Ok(known);
        }
        let bed = TestBed::new(&self.device, 1)?;
        let inline = QueuePair::create(&bed.spec(size), ibv_qp_type::IBV_QPT_RC, self.max_inline)?
            .max_inline;
        if inline < self.max_inline {
            let (name, depth) = (self.device.name(), size.depth);
            log::info!("{name} gives a send queue of {depth} only {inline} bytes of inline data");
        }
        self.granted.lock().insert(size, inline);
        Ok(inline)
    }
}
