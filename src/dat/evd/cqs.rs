//! The CQs behind an EVD: creating and sizing them, and binding work queues to them.

use super::{
    Evd,
    wr_log::{Origin, WrLog},
};
use crate::{
    dat::{Result, srq_cookies::SrqCookies},
    multipath::QpId,
    queue::{Direction, GrowingCq},
    runtime::reactor::Watch,
    transport::{self, Adapter, CompletionQueue, Wake},
};
use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

/// One CQ. It grows with the work queues that are bound to it, so that it does not overflow,
/// whatever length the program gave the EVD.
pub(super) struct Cq {
    pub watch: Option<Watch>,
    pub sized: GrowingCq,
    /// How many of the CQ's work queues can have completions. Those of plain connections always
    /// count. Multipath changes the number without the EVD's lock.
    pub busy: Arc<AtomicUsize>,
    /// The SRQs whose receives complete on this CQ.
    srqs: Vec<BoundSrq>,
    /// The receive queues of the EPs that use an SRQ, by QP number. The `wr_id` of an SRQ receive cannot name its EP.
    pub srq_consumers: HashMap<u32, SrqConsumer>,
}

/// A QP on an SRQ.
#[derive(Clone)]
pub(super) struct SrqConsumer {
    pub wr_log: Arc<WrLog>,
    /// Tells the QPs of a multipath connection apart.
    pub qp_id: Option<QpId>,
}

struct BoundSrq {
    cookies: SrqCookies,
    /// How many of the CQ's work queues take their receives from this SRQ.
    users: usize,
}

impl Cq {
    /// How many completions could be outstanding at once, if the SRQ `joining` used this CQ too.
    fn demand(&self, joining: Option<&SrqCookies>) -> u64 {
        let new = joining.filter(|new| !self.srqs.iter().any(|srq| srq.cookies.is(new)));
        let srqs = self.srqs.iter().map(|srq| &srq.cookies).chain(new);
        self.sized.reserved() + srqs.map(|srq_cookies| srq_cookies.capacity() as u64).sum::<u64>()
    }
}

/// What a work queue needs of a CQ.
pub struct CqSpec<'a> {
    pub adapter: &'a Arc<dyn Adapter>,
    pub wake: Wake,
    pub depth: u32,
    pub srq_cookies: Option<&'a SrqCookies>,
}

/// What an EVD needs to know to take a work queue's completions.
pub struct BindingSpec<'a> {
    pub origin: Origin,
    pub direction: Direction,
    pub cq: CqSpec<'a>,
    /// The work queue is a multipath connection's, which leases its CQs itself.
    pub is_supervised: bool,
    /// The program chooses which of the work queue's completions wake a waiter.
    pub filters_wakeups: bool,
}

/// A work queue's binding to an EVD.
pub struct Binding {
    pub wr_log: Arc<WrLog>,
    /// `None` for a multipath connection.
    pub cq: Option<Arc<dyn CompletionQueue>>,
    depth: u32,
    qp_number: Option<u32>,
    filters_wakeups: bool,
    is_draining: bool,
}

impl Evd {
    pub(super) fn add_cq(
        &mut self,
        adapter: &Arc<dyn Adapter>,
        depth: u64,
        wake: Wake,
    ) -> transport::Result<usize> {
        let handle = self.handle;
        let on_overflow = Arc::new(move |()| Self::report_overflow(handle));
        self.cqs.push(Cq {
            watch: None,
            sized: GrowingCq::new(adapter, depth, wake, on_overflow)?,
            busy: Arc::default(),
            srqs: Vec::new(),
            srq_consumers: HashMap::new(),
        });
        if let Err(error) = self.watch_cqs(self.cno.is_some()) {
            self.cqs.pop();
            return Err(error);
        }
        // A waiter must sleep on the new CQ too, and only an armed CQ reports a solicited message.
        let index = self.cqs.len() - 1;
        if self.has_waiter {
            self.cqs[index].sized.queue.arm();
            self.wake_waiter();
        }
        Ok(index)
    }

    /// The CQ that was created with the EVD, if that is on `adapter`.
    pub fn own_cq(&self, adapter: &Arc<dyn Adapter>) -> Option<Arc<dyn CompletionQueue>> {
        let own = self.cqs.first().filter(|cq| cq.sized.is_on(adapter));
        own.map(|cq| cq.sized.queue.clone())
    }

    fn position(&self, queue: &Arc<dyn CompletionQueue>) -> Option<usize> {
        self.cqs.iter().position(|cq| Arc::ptr_eq(&cq.sized.queue, queue))
    }

    /// Grows each CQ to fit its work queues and SRQs. If one cannot grow, the next work queue to be
    /// bound gets a new, larger CQ.
    pub fn grow_cqs(&mut self, at_least: u64) {
        for cq in &mut self.cqs {
            cq.sized.grow_to(cq.demand(None).max(at_least));
        }
    }

    /// Makes room for a work queue's completions, on a CQ that is grown or created for it.
    pub(super) fn reserve_cq(&mut self, spec: &CqSpec<'_>) -> transport::Result<&mut Cq> {
        let &CqSpec { adapter, wake, depth, srq_cookies } = spec;
        let mut needed = u64::from(depth) + srq_cookies.map_or(0, |it| it.capacity() as u64);
        let fitting = self.cqs.iter_mut().position(|cq| {
            cq.sized.is_on(adapter) && cq.sized.wake == wake && {
                needed = cq.demand(srq_cookies) + u64::from(depth);
                cq.sized.grow_to(needed)
            }
        });
        let index = match fitting {
            Some(index) => index,
            None => self.add_cq(adapter, (2 * needed).max(self.length as u64), wake)?,
        };
        let cq = &mut self.cqs[index];
        cq.sized.reserve(depth);
        if let Some(srq_cookies) = srq_cookies {
            match cq.srqs.iter_mut().find(|srq| srq.cookies.is(srq_cookies)) {
                Some(srq) => srq.users += 1,
                None => cq.srqs.push(BoundSrq { cookies: srq_cookies.clone(), users: 1 }),
            }
        }
        Ok(cq)
    }

    /// Undoes `reserve_cq`, for a work queue whose completions have been collected. The caller's
    /// `queue` keeps the CQ from being destroyed under the EVD's lock.
    pub(super) fn release_cq(&mut self, queue: &Arc<dyn CompletionQueue>, depth: u32) {
        let Some(index) = self.position(queue) else { return };
        self.cqs[index].sized.release(depth);
        // An unused CQ goes, since it may keep another IA's device open. The first stays: it is the
        // EVD's own.
        if index > 0 && !self.cqs[index].sized.is_used() {
            self.cqs.remove(index);
            self.wake_waiter();
        }
        self.list_busy_cqs();
    }

    pub fn bind(&mut self, spec: BindingSpec<'_>) -> Result<Binding> {
        let BindingSpec { origin, direction, cq: wanted, is_supervised, filters_wakeups } = spec;
        let mut queue = None;
        if !is_supervised {
            let cq = self.reserve_cq(&wanted)?;
            queue = Some(cq.sized.queue.clone());
            if cq.busy.fetch_add(1, Relaxed) == 0 {
                self.list_busy_cqs();
            }
        }
        self.filtering_queues += usize::from(filters_wakeups);
        Ok(Binding {
            wr_log: self.wr_logs.add(|name| {
                WrLog::new(name, wanted.depth, direction, origin, wanted.srq_cookies.cloned())
            }),
            cq: queue,
            depth: wanted.depth,
            qp_number: None,
            filters_wakeups,
            is_draining: false,
        })
    }

    /// Attributes the SRQ receives that the QP numbered `qp_number` consumes to the binding's EP.
    pub fn bind_shared_receives(&mut self, binding: &mut Binding, qp_number: u32) {
        if let Some(queue) = binding.cq.as_ref().filter(|_| binding.wr_log.srq_cookies.is_some()) {
            self.add_srq_consumer(
                queue,
                qp_number,
                SrqConsumer { wr_log: binding.wr_log.clone(), qp_id: None },
            );
            binding.qp_number = Some(qp_number);
        }
    }

    pub(super) fn add_srq_consumer(
        &mut self,
        queue: &Arc<dyn CompletionQueue>,
        qp_number: u32,
        consumer: SrqConsumer,
    ) {
        if let Some(index) = self.position(queue) {
            self.cqs[index].srq_consumers.insert(qp_number, consumer);
        }
    }

    /// Undoes what `reserve_cq` and `add_srq_consumer` have done for a QP on an SRQ.
    pub(super) fn remove_srq_consumer(
        &mut self,
        queue: &Arc<dyn CompletionQueue>,
        qp_number: Option<u32>,
        SrqConsumer { wr_log, qp_id }: &SrqConsumer,
    ) {
        let (Some(index), Some(own)) = (self.position(queue), &wr_log.srq_cookies) else { return };
        let cq = &mut self.cqs[index];
        cq.srqs.retain_mut(|srq| {
            srq.users -= usize::from(own.is(&srq.cookies));
            srq.users > 0
        });
        // The QP number may have been reused for a new QP already.
        if let Some(number) = qp_number
            && cq
                .srq_consumers
                .get(&number)
                .is_some_and(|it| Arc::ptr_eq(&it.wr_log, wr_log) && it.qp_id == *qp_id)
        {
            cq.srq_consumers.remove(&number);
        }
    }

    /// Has the reactor poll the CQs until `unbind`, for a graceful disconnect.
    pub fn drain_binding(&mut self, binding: &mut Binding) -> Result<()> {
        binding.is_draining = true;
        self.watching.drains += 1;
        self.watch_cqs(self.cno.is_some())?;
        self.collect();
        Ok(())
    }

    /// Forgets a work queue's outstanding work requests, with no event.
    pub fn discard_records(&mut self, binding: &Binding) {
        while binding.wr_log.flush_one().is_some() {}
    }

    /// Unbinds a work queue whose QP is gone, and flushes its outstanding work requests in
    /// software.
    pub fn unbind(&mut self, binding: &Binding) {
        self.collect();
        let wr_log = &binding.wr_log;
        self.wr_logs.remove(wr_log);
        while let Some(retired) = wr_log.flush_one() {
            if let Some(event) = wr_log.conclude(retired) {
                self.push(event);
            }
        }
        self.filtering_queues -= usize::from(binding.filters_wakeups);
        if let Some(queue) = &binding.cq
            && let Some(index) = self.position(queue)
        {
            self.cqs[index].busy.fetch_sub(1, Relaxed);
            self.remove_srq_consumer(
                queue,
                binding.qp_number,
                &SrqConsumer { wr_log: wr_log.clone(), qp_id: None },
            );
            self.release_cq(queue, binding.depth);
        }
        if binding.is_draining {
            self.watching.drains -= 1;
            self.watch_cqs(self.cno.is_some()).ok();
        }
    }

    /// Runs `collect`, if receives of that SRQ complete on this EVD.
    pub fn collect_shared(&mut self, srq_cookies: &SrqCookies) {
        if self.cqs.iter().flat_map(|cq| &cq.srqs).any(|srq| srq.cookies.is(srq_cookies)) {
            self.collect();
        }
    }
}
