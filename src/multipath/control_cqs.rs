//! The CQs of an IA's control QPs, and of data QPs whose endpoint has no EVD. The reactor polls
//! them.

use super::{
    cq_owner::{CqLease, CqOwner, LeaseSpec, Polled, Supervisor},
    engine::{QpId, Tag},
};
use crate::{
    queue::GrowingCq,
    runtime::{
        rank,
        reactor::{Reactor, Watch},
        sync::Mutex,
    },
    transport::{Adapter, Batch, CompletionQueue, Result, Wake},
};
use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

/// How many batches one CQ gets before the reactor turns to its other work.
const BATCHES_PER_TURN: usize = 64;

struct WatchedCq {
    _watch: Watch,
    cq: GrowingCq,
}

pub struct ControlCqs {
    /// Held while a CQ is created or grown, so the reactor never takes it.
    cqs: Mutex<rank::ControlCqs, Vec<WatchedCq>>,
    routes: Mutex<rank::Leaf, HashMap<QpId, Weak<dyn Supervisor>>>,
    reactor: Arc<Reactor>,
}

impl ControlCqs {
    pub fn new(reactor: &Arc<Reactor>) -> Arc<Self> {
        Arc::new(Self { cqs: Mutex::default(), routes: Mutex::default(), reactor: reactor.clone() })
    }

    fn create(self: &Arc<Self>, adapter: &Arc<dyn Adapter>, depth: u64) -> Result<WatchedCq> {
        let on_overflow = Arc::new(|()| log::error!("the CQ of a rail's control QPs has failed"));
        let cq = GrowingCq::new(adapter, depth, Wake::Any, on_overflow)?;
        let this = Arc::downgrade(self);
        let queue = cq.queue.clone();
        let _watch = self.reactor.watch(cq.queue.clone(), move || Self::poll(&this, &queue))?;
        cq.queue.arm();
        Ok(WatchedCq { _watch, cq })
    }

    fn poll(this: &Weak<Self>, queue: &Arc<dyn CompletionQueue>) {
        let Some(cqs) = this.upgrade() else { return };
        queue.arm();
        let mut batch = Batch::default();
        for _ in 0..BATCHES_PER_TURN {
            let count = queue.poll(&mut batch);
            if count == 0 {
                return;
            }
            for cqe in &batch[..count] {
                let route = |(qp_id, _)| cqs.routes.lock().get(&qp_id)?.upgrade();
                if let Some(supervisor) = Tag::of(cqe.id).and_then(route) {
                    let polled = Polled { completion: &cqe.decode(), cq: queue };
                    supervisor.exchange(Some(polled), None, &mut Vec::new());
                }
            }
        }
        let this = this.clone();
        let queue = queue.clone();
        cqs.reactor.defer(move || Self::poll(&this, &queue));
    }
}

impl CqOwner for ControlCqs {
    fn lease(self: Arc<Self>, spec: LeaseSpec<'_>) -> Result<Box<dyn CqLease>> {
        let LeaseSpec { adapter, qp_id, depth, supervisor, .. } = spec;
        // Twice the depth, since a QP that is closed may leave completions behind.
        let depth = 2 * depth;
        let mut cqs = self.cqs.lock();
        cqs.retain(|WatchedCq { cq, .. }| cq.is_used() || !cq.has_failed_device());
        let mut needed = u64::from(depth);
        let fitting = cqs.iter_mut().position(|WatchedCq { cq, .. }| {
            cq.is_on(adapter) && {
                needed = cq.reserved() + u64::from(depth);
                cq.grow_to(needed)
            }
        });
        let index = match fitting {
            Some(index) => index,
            None => {
                cqs.push(self.create(adapter, 2 * needed)?);
                cqs.len() - 1
            }
        };
        cqs[index].cq.reserve(depth);
        let queue = cqs[index].cq.queue.clone();
        drop(cqs);
        self.routes.lock().insert(qp_id, supervisor.clone());
        Ok(Box::new(Lease { owner: self, queue, qp_id, depth }))
    }

    /// Only the reactor polls these CQs, which keeps their completions in order.
    fn poll_now(self: Arc<Self>) {
        for WatchedCq { cq, .. } in &*self.cqs.lock() {
            let (this, queue) = (Arc::downgrade(&self), cq.queue.clone());
            self.reactor.defer(move || Self::poll(&this, &queue));
        }
    }
}

struct Lease {
    owner: Arc<ControlCqs>,
    queue: Arc<dyn CompletionQueue>,
    qp_id: QpId,
    depth: u32,
}

impl CqLease for Lease {
    fn queue(&self) -> &Arc<dyn CompletionQueue> {
        &self.queue
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.owner.routes.lock().remove(&self.qp_id);
        let mut cqs = self.owner.cqs.lock();
        if let Some(own) = cqs.iter_mut().find(|it| Arc::ptr_eq(&it.cq.queue, &self.queue)) {
            own.cq.release(self.depth);
        }
    }
}
