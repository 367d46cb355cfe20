//! An EVD's side of multipath: lending its CQs to a connection's QPs on every rail, and exchanging
//! completions with the connection.
//!
//! A connection's lock comes after the EVD's. So what a connection has to tell the EVD goes through
//! `Notices`, and the EVD acts on it when it next polls.

use super::{
    Evd,
    cqs::{CqSpec, SrqConsumer},
    wr_log::WrLog,
};
use crate::{
    dat::handle::Handle,
    multipath::{CqLease, CqOwner, LeaseSpec, Polled, QpId, Tag},
    queue::Direction,
    runtime::{rank, reactor::Reactor, sync::Mutex},
    transport::{self, CompletionQueue, Fault, Wake},
};
use std::{
    mem,
    sync::{
        Arc, Weak,
        atomic::{
            AtomicBool, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
};

#[derive(Default)]
pub(super) struct Notices {
    /// A CQ has become busy or idle, or `completed` has an entry.
    pub has_any: AtomicBool,
    /// A `wr_id` of each work queue for which its connection has completions.
    completed: Mutex<rank::Leaf, Vec<u64>>,
    /// The reactor has been asked to poll, and has yet to.
    is_poll_due: AtomicBool,
    /// How many work queues need completions whether or not the program polls.
    pub demands: AtomicUsize,
    /// There has been a new demand since the reactor last looked.
    pub has_new_demand: AtomicBool,
    /// The reactor will look at `demands` again without being asked.
    pub is_reviewed: AtomicBool,
}

impl Notices {
    pub fn review_if_demanded(&self, evd: Handle<Evd>, reactor: &Reactor) {
        if self.demands.load(SeqCst) > 0 && !self.is_reviewed.swap(true, SeqCst) {
            reactor.defer(move || {
                if let Some(mut evd) = evd.find() {
                    evd.on_demand();
                }
            });
        }
    }
}

/// The EVD of one of a multipath connection's work queues.
struct SupervisedQueue {
    evd: Handle<Evd>,
    /// A `wr_id` of the work queue.
    wr_id: u64,
    notices: Arc<Notices>,
    reactor: Arc<Reactor>,
}

impl CqOwner for SupervisedQueue {
    fn lease(self: Arc<Self>, spec: LeaseSpec<'_>) -> transport::Result<Box<dyn CqLease>> {
        let LeaseSpec { adapter, qp_id, depth, is_on_srq, supervisor } = spec;
        let gone = || transport::Error::new(Fault::Internal, "the EP has been closed");
        let mut evd = self.evd.find().ok_or_else(gone)?;
        let wr_log = evd.wr_logs.named(self.wr_id).ok_or_else(gone)?.clone();
        let srq_cookies = wr_log.srq_cookies.as_ref().filter(|_| is_on_srq);
        let cq = evd.reserve_cq(&CqSpec { adapter, wake: Wake::Any, depth, srq_cookies })?;
        let queue = cq.sized.queue.clone();
        let busy = cq.busy.clone();
        wr_log.supervisor.get_or_init(|| supervisor.clone());
        // If both work queues complete here, the send queue is the one with tagged work requests.
        if wr_log.direction == Direction::Requests || !evd.routes.contains_key(&qp_id) {
            evd.routes.insert(qp_id, self.wr_id);
        }
        let on_srq = is_on_srq.then_some(SrqConsumer { wr_log, qp_id: Some(qp_id) });
        Ok(Box::new(Lease {
            owner: self,
            queue,
            busy,
            is_busy: false,
            qp_id,
            depth,
            on_srq,
            qp_number: None,
        }))
    }

    fn poll_now(self: Arc<Self>) {
        if let Some(mut evd) = self.evd.find() {
            evd.collect();
        }
    }

    fn poll_soon(self: Arc<Self>) {
        let mut completed = self.notices.completed.lock();
        if completed.last() != Some(&self.wr_id) {
            completed.push(self.wr_id);
        }
        drop(completed);
        self.notices.has_any.store(true, SeqCst);
        if !self.notices.is_poll_due.swap(true, SeqCst) {
            let evd = self.evd;
            self.reactor.defer(move || {
                let Some(mut evd) = evd.find() else { return };
                // A `poll_soon` that has found this set relies on the poll below. Unlike a store, the
                // swap synchronises with it, so the relaxed load of `has_any` sees its notice.
                evd.notices.is_poll_due.swap(false, SeqCst);
                if evd.is_overrun() {
                    evd.take_notices();
                } else {
                    evd.collect();
                }
            });
        }
    }

    fn set_demand(&self, is_demanded: bool) {
        if is_demanded {
            self.notices.demands.fetch_add(1, SeqCst);
            self.notices.has_new_demand.store(true, Relaxed);
            self.notices.review_if_demanded(self.evd, &self.reactor);
        } else {
            self.notices.demands.fetch_sub(1, SeqCst);
        }
    }
}

struct Lease {
    owner: Arc<SupervisedQueue>,
    queue: Arc<dyn CompletionQueue>,
    /// The CQ's count of busy work queues.
    busy: Arc<AtomicUsize>,
    is_busy: bool,
    qp_id: QpId,
    depth: u32,
    on_srq: Option<SrqConsumer>,
    qp_number: Option<u32>,
}

impl CqLease for Lease {
    fn queue(&self) -> &Arc<dyn CompletionQueue> {
        &self.queue
    }

    fn set_qp_number(&mut self, number: u32) {
        if let Some(consumer) = &self.on_srq
            && let Some(mut evd) = self.owner.evd.find()
        {
            evd.add_srq_consumer(&self.queue, number, consumer.clone());
            self.qp_number = Some(number);
        }
    }

    fn set_busy(&mut self, is_busy: bool) {
        let has_changed_cq = match (mem::replace(&mut self.is_busy, is_busy), is_busy) {
            (false, true) => self.busy.fetch_add(1, SeqCst) == 0,
            (true, false) => self.busy.fetch_sub(1, SeqCst) == 1,
            _ => false,
        };
        if has_changed_cq {
            self.owner.notices.has_any.store(true, SeqCst);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.set_busy(false);
        if let Some(mut evd) = self.owner.evd.find() {
            evd.routes.remove(&self.qp_id);
            // The QP may have left completions behind, which would take up the room of the next.
            evd.collect();
            if let Some(consumer) = &self.on_srq {
                evd.remove_srq_consumer(&self.queue, self.qp_number, consumer);
            }
            evd.release_cq(&self.queue, self.depth);
        }
    }
}

impl Evd {
    /// What a multipath connection gets the CQs of this work queue from.
    pub fn cq_owner(&self, wr_log: &WrLog) -> Arc<dyn CqOwner> {
        Arc::new(SupervisedQueue {
            evd: self.handle,
            wr_id: wr_log.ring.id(0),
            notices: self.notices.clone(),
            reactor: self.ia.reactor.clone(),
        })
    }

    /// The work queue whose connection has posted the work request with this tagged `wr_id`.
    pub(super) fn route(&self, id: u64) -> Option<Arc<WrLog>> {
        let (qp_id, _) = Tag::of(id)?;
        self.wr_logs.named(*self.routes.get(&qp_id)?).cloned()
    }

    /// Passes a completion, if any, to the work queue's connection, and queues the events for what
    /// that has completed. Returns whether a waiter is to wake.
    pub(super) fn exchange(&mut self, wr_log: &Arc<WrLog>, polled: Option<Polled<'_>>) -> bool {
        let Some(supervisor) = wr_log.supervisor.get().and_then(Weak::upgrade) else {
            return false;
        };
        let mut completed = mem::take(&mut self.exchanged);
        supervisor.exchange(polled, Some(wr_log.direction), &mut completed);
        let mut wakes_waiter = false;
        for completion in completed.drain(..) {
            wakes_waiter |= self.retire(wr_log, &completion);
        }
        self.exchanged = completed;
        wakes_waiter
    }

    #[inline(always)]
    pub(super) fn take_notices(&mut self) {
        if self.notices.has_any.load(Relaxed) {
            self.act_on_notices();
        }
    }

    #[inline(never)]
    fn act_on_notices(&mut self) {
        self.notices.has_any.swap(false, SeqCst);
        self.list_busy_cqs();
        let completed = mem::take(&mut *self.notices.completed.lock());
        let mut wakes_waiter = false;
        for wr_id in completed {
            if let Some(wr_log) = self.wr_logs.named(wr_id).cloned() {
                wakes_waiter |= self.exchange(&wr_log, None);
            }
        }
        if wakes_waiter {
            self.announce();
        }
    }
}
