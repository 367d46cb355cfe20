//! Receive work requests, and the SRQ from which several QPs can take them.

use super::{SgeList, copy_segments, keys::Keys, prune_dropped_streams};
use crate::{
    runtime::{rank, sync::Mutex},
    transport::{self, Observer, Result, Sge, total_length},
};
use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

pub struct Receive {
    pub id: u64,
    pub segments: SgeList,
    pub capacity: u32,
}

impl Receive {
    pub fn new(id: u64, segments: &[Sge]) -> Result<Self> {
        let capacity = total_length(segments).unwrap_or(u32::MAX);
        Ok(Self { id, segments: copy_segments(segments)?, capacity })
    }
}

/// A QP that takes its receives from an SRQ, and can wait for one.
pub trait RnrWaiter: Send + Sync {
    /// Adds a receive, and tells the peer to resume if it was paused by RNR. A QP that has stopped
    /// returns the receive, so that the SRQ can give it to another.
    fn add_receive(&self, receive: Receive) -> Option<Receive>;
}

#[derive(Default)]
struct Pool {
    receives: VecDeque<Receive>,
    /// The streams that found the SRQ empty (RNR), oldest first. New receives go to them.
    rnr_waiters: VecDeque<Weak<dyn RnrWaiter>>,
    low_watermark: Option<LowWatermark>,
}

/// An armed SRQ limit: `on_low` is called once, when fewer than `limit` receives are left.
struct LowWatermark {
    limit: u32,
    on_low: Observer<()>,
}

pub struct SharedQueue {
    pub keys: Arc<Keys>,
    pool: Mutex<rank::TcpSrq, Pool>,
}

impl SharedQueue {
    pub fn new(keys: Arc<Keys>) -> Self {
        Self { keys, pool: Mutex::default() }
    }

    /// Takes the next receive. If the SRQ is empty, queues `stream` to be given one that is posted
    /// later, through `RnrWaiter::add_receive`.
    pub fn take(&self, stream: &Weak<dyn RnrWaiter>) -> Option<Receive> {
        let mut pool = self.pool.lock();
        let receive = pool.receives.pop_front();
        if receive.is_none() {
            prune_dropped_streams(&mut pool.rnr_waiters);
            pool.rnr_waiters.push_back(stream.clone());
        }
        let left = pool.receives.len();
        if let Some(mark) = pool.low_watermark.take_if(|mark| left < mark.limit as usize) {
            (mark.on_low)(());
        }
        receive
    }
}

impl transport::SharedQueue for SharedQueue {
    fn post_receive(&self, id: u64, segments: &[Sge]) -> Result<()> {
        let mut receive = Receive::new(id, segments)?;
        loop {
            let mut pool = self.pool.lock();
            let Some(stream) = pool.rnr_waiters.pop_front() else {
                pool.receives.push_back(receive);
                return Ok(());
            };
            drop(pool);
            if let Some(stream) = stream.upgrade() {
                let Some(refused) = stream.add_receive(receive) else { return Ok(()) };
                receive = refused;
            }
        }
    }

    fn watch(&self, low_watermark: u32, on_low: Observer<()>) -> Result<()> {
        self.pool.lock().low_watermark = Some(LowWatermark { limit: low_watermark, on_low });
        Ok(())
    }

    fn grow(&self, _depth: u32) -> Result<()> {
        Ok(())
    }
}
