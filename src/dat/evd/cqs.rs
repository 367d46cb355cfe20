//! The CQs behind an EVD: sizing them, binding work queues to them, arming and polling them.
//! `queue_events` is where a work completion becomes an event.

use super::{DRAIN_WR, Evd, Event, INTERNAL_SIGNAL, NO_NOTIFY, Transfer, WrLog};
use crate::{
    dat::{
        Result,
        counter_table::EP_ERRORS,
        ep::Ep,
        ia_core::IaCore,
        srq::{SRQ_WR_ID, SrqCookies},
    },
    multipath::Hub,
    runtime::reactor::Watch,
    spec::*,
    transport::{Arrival, BATCH, Batch, Completion, CompletionQueue, ExpressQueue, Wake},
};
use slab::Slab;
use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CqKind {
    Direct(Wake),
    /// A software CQ for multipath connections, which merges the CQs of their rails.
    Hub,
}

/// One CQ. It grows with the work queues that are bound to it, so that it does not overflow,
/// whatever length the program gave the EVD.
struct Cq {
    watch: Option<Watch>,
    queue: Arc<dyn CompletionQueue>,
    kind: CqKind,
    depth: u32,
    cq_bindings: usize,
    /// The total depth of the work queues that are bound to this CQ.
    reserved: u64,
    /// The SRQs whose receives complete on this CQ.
    srqs: Vec<BoundSrq>,
    /// The EPs that use an SRQ, by QP number. The `wr_id` of an SRQ receive cannot name its EP.
    srq_consumers: HashMap<u32, SrqConsumer>,
    ia: Arc<IaCore>,
}

struct BoundSrq {
    cookies: SrqCookies,
    /// How many of the CQ's work queues take their receives from this SRQ.
    users: usize,
}

/// The receive side of an EP that uses an SRQ.
struct SrqConsumer {
    wr_log: Arc<WrLog>,
    cookies: SrqCookies,
}

impl Cq {
    /// How many completions could be outstanding at once, if the SRQ `joining` used this CQ too.
    fn demand(&self, joining: Option<&SrqCookies>) -> u64 {
        let new = joining.filter(|new| !self.srqs.iter().any(|srq| srq.cookies.is(new)));
        let srqs = self.srqs.iter().map(|srq| &srq.cookies).chain(new);
        self.reserved + srqs.map(|srq_cookies| srq_cookies.capacity() as u64).sum::<u64>()
    }

    /// Grows the CQ to `needed` entries if it can, and returns whether the CQ is now large enough.
    fn grow_to(&mut self, needed: u64) -> bool {
        let limit = u64::from(self.ia.limits().completion_depth);
        if needed.min(limit) > self.depth.into() {
            let depth = needed.next_power_of_two().min(limit) as u32;
            if let Err(error) = self.queue.grow(depth) {
                log::debug!("{error}");
                return false;
            }
            self.depth = depth;
        }
        // A work queue that is deeper than any CQ can be gets an unused CQ of the greatest depth.
        needed <= limit || self.cq_bindings == 0
    }
}

#[derive(Default)]
pub(super) struct Cqs {
    cqs: Vec<Cq>,
    /// The log of each bound work queue. The upper half of a `wr_id` is its key here.
    wr_logs: Slab<Arc<WrLog>>,
    batch: Box<Batch>,
    /// The fast path for polling, if only one CQ is in use and its transport has one.
    express: Option<(ExpressQueue, usize)>,
    /// How many graceful disconnects wait for a drain WR, which the program may never poll for.
    draining: usize,
    /// How many bound work queues let the program choose which completions wake a waiter.
    pub filtering_queues: usize,
}

impl Cqs {
    pub fn queues(&self) -> impl Iterator<Item = &Arc<dyn CompletionQueue>> {
        self.cqs.iter().map(|cq| &cq.queue)
    }

    fn choose_express(&mut self) {
        let mut used = self.cqs.iter().enumerate().filter(|(_, cq)| cq.cq_bindings > 0);
        let only = used.next().filter(|_| used.next().is_none());
        self.express = only.and_then(|(index, cq)| Some((ExpressQueue::of(&cq.queue)?, index)));
    }

    fn position(&self, cq_binding: &CqBinding) -> Option<usize> {
        self.queues().position(|queue| Arc::ptr_eq(queue, &cq_binding.queue))
    }
}

/// What an EVD needs to know to bind a work queue to one of its CQs.
pub struct CqBindingSpec<'a> {
    pub ia: &'a Arc<IaCore>,
    pub wr_log: &'a Arc<WrLog>,
    pub depth: u32,
    pub kind: CqKind,
    pub filters_wakeups: bool,
    pub srq_cookies: Option<&'a SrqCookies>,
}

/// A work queue's binding to one of an EVD's CQs.
pub struct CqBinding {
    pub queue: Arc<dyn CompletionQueue>,
    /// The upper half of the work queue's `wr_id`s, to be ORed with a sequence number.
    pub wr_id_base: u64,
    depth: u32,
    srq_cookies: Option<SrqCookies>,
    qp_number: Option<u32>,
    filters_wakeups: bool,
    is_draining: bool,
}

impl Evd {
    pub(super) fn add_cq(&mut self, ia: &Arc<IaCore>, depth: u32, kind: CqKind) -> Result<usize> {
        let handle = self.handle;
        let on_overflow = Arc::new(move |()| Self::report_overflow(handle));
        self.cqs.cqs.push(Cq {
            watch: None,
            queue: match kind {
                CqKind::Hub => Hub::new(&ia.reactor)?,
                CqKind::Direct(wake) => {
                    ia.adapter.create_completion_queue(depth, wake, on_overflow)?
                }
            },
            kind,
            depth,
            reserved: 0,
            cq_bindings: 0,
            srqs: Vec::new(),
            srq_consumers: HashMap::new(),
            ia: ia.clone(),
        });
        if let Err(error) = self.watch_cqs(self.cno.is_some()) {
            self.cqs.cqs.pop();
            return Err(error);
        }
        // A waiter must sleep on the new CQ too, and only an armed CQ reports a solicited message.
        let index = self.cqs.cqs.len() - 1;
        if self.has_waiter {
            self.cqs.cqs[index].queue.arm();
            self.wake_waiter();
        }
        Ok(index)
    }

    /// The CQ that was created with the EVD, if that belongs to `ia`.
    pub fn own_cq(&self, ia: &Arc<IaCore>) -> Option<Arc<dyn CompletionQueue>> {
        let own = self.cqs.cqs.first().filter(|cq| Arc::ptr_eq(&cq.ia, ia));
        own.map(|cq| cq.queue.clone())
    }

    /// Grows each CQ to fit its work queues and SRQs. If one cannot grow, the next work queue to be
    /// bound gets a new, larger CQ.
    pub fn grow_cqs(&mut self, at_least: u64) {
        for cq in &mut self.cqs.cqs {
            cq.grow_to(cq.demand(None).max(at_least));
        }
    }

    pub fn open_cq_binding(&mut self, spec: &CqBindingSpec<'_>) -> Result<CqBinding> {
        let own = u64::from(spec.depth);
        let mut needed =
            own + spec.srq_cookies.map_or(0, |srq_cookies| srq_cookies.capacity() as u64);
        let fitting = self.cqs.cqs.iter_mut().position(|cq| {
            Arc::ptr_eq(&cq.ia, spec.ia) && cq.kind == spec.kind && {
                needed = cq.demand(spec.srq_cookies) + own;
                cq.grow_to(needed)
            }
        });
        let index = match fitting {
            Some(index) => index,
            None => {
                let depth = (2 * needed).max(self.length as u64);
                let limit = spec.ia.limits().completion_depth;
                self.add_cq(spec.ia, depth.min(limit.into()) as u32, spec.kind)?
            }
        };
        let cq = &mut self.cqs.cqs[index];
        cq.cq_bindings += 1;
        self.cqs.filtering_queues += usize::from(spec.filters_wakeups);
        cq.reserved += own;
        if let Some(srq_cookies) = spec.srq_cookies {
            match cq.srqs.iter_mut().find(|srq| srq.cookies.is(srq_cookies)) {
                Some(srq) => srq.users += 1,
                None => cq.srqs.push(BoundSrq { cookies: srq_cookies.clone(), users: 1 }),
            }
        }
        let queue = cq.queue.clone();
        if cq.cq_bindings == 1 {
            self.cqs.choose_express();
        }
        Ok(CqBinding {
            queue,
            wr_id_base: (self.cqs.wr_logs.insert(spec.wr_log.clone()) as u64) << 32,
            srq_cookies: spec.srq_cookies.cloned(),
            depth: spec.depth,
            qp_number: None,
            filters_wakeups: spec.filters_wakeups,
            is_draining: false,
        })
    }

    /// Attributes the SRQ receives that the QP numbered `connection` consumes to the binding's EP.
    pub fn bind_shared_receives(&mut self, cq_binding: &mut CqBinding, connection: u32) {
        if let (Some(index), Some(srq_cookies)) =
            (self.cqs.position(cq_binding), &cq_binding.srq_cookies)
        {
            let wr_log = self.cqs.wr_logs[(cq_binding.wr_id_base >> 32) as usize].clone();
            self.cqs.cqs[index]
                .srq_consumers
                .insert(connection, SrqConsumer { wr_log, cookies: srq_cookies.clone() });
            cq_binding.qp_number = Some(connection);
        }
    }

    /// Has the reactor poll the CQs until the binding is closed, for a graceful disconnect.
    pub fn drain_cq_binding(&mut self, cq_binding: &mut CqBinding) -> Result<()> {
        cq_binding.is_draining = true;
        self.cqs.draining += 1;
        self.watch_cqs(self.cno.is_some())?;
        self.collect();
        Ok(())
    }

    /// Unbinds a work queue whose QP is gone, and flushes its outstanding work requests in
    /// software.
    pub fn close_cq_binding(&mut self, cq_binding: &CqBinding) {
        self.collect();
        let wr_log = self.cqs.wr_logs.remove((cq_binding.wr_id_base >> 32) as usize);
        while let Some(transfer) = wr_log.flush_one() {
            if transfer.operation != DRAIN_WR {
                self.push(wr_log.conclude(transfer));
            }
        }
        let Some(index) = self.cqs.position(cq_binding) else { return };
        let cq = &mut self.cqs.cqs[index];
        cq.cq_bindings -= 1;
        self.cqs.filtering_queues -= usize::from(cq_binding.filters_wakeups);
        cq.reserved -= u64::from(cq_binding.depth);
        cq.srqs.retain_mut(|srq| {
            if cq_binding.srq_cookies.as_ref().is_some_and(|own| own.is(&srq.cookies)) {
                srq.users -= 1;
            }
            srq.users > 0
        });
        // The QP number may have been reused for a new connection already.
        if let Some(number) = cq_binding.qp_number
            && cq
                .srq_consumers
                .get(&number)
                .is_some_and(|owner| Arc::ptr_eq(&owner.wr_log, &wr_log))
        {
            cq.srq_consumers.remove(&number);
        }
        // An unused CQ is destroyed, since it may keep another IA from closing. The first stays: it
        // is the EVD's own.
        if cq.cq_bindings == 0 {
            if index > 0 {
                self.cqs.cqs.remove(index);
                self.wake_waiter();
            }
            self.cqs.choose_express();
        }
        if cq_binding.is_draining {
            self.cqs.draining -= 1;
            self.watch_cqs(self.cno.is_some()).ok();
        }
    }

    /// Starts or stops the reactor's polling of the CQs. It polls them while the EVD has a CNO or a
    /// graceful disconnect, since no thread of the program may be polling then.
    pub(super) fn watch_cqs(&mut self, has_cno: bool) -> Result<()> {
        let handle = self.handle;
        let is_wanted = has_cno || self.cqs.draining > 0;
        let mut has_armed = false;
        let mut is_solicited = false;
        for cq in &mut self.cqs.cqs {
            if !is_wanted {
                cq.watch = None;
            } else if cq.watch.is_none() {
                let on_completion = move || {
                    if let Some(mut evd) = handle.find() {
                        evd.refresh();
                    }
                };
                cq.watch = Some(cq.ia.reactor.watch(cq.queue.clone(), on_completion)?);
                is_solicited |= cq.queue.arm();
                has_armed = true;
            }
        }
        // Arming consumes a CQ's pending notification, which a sleeping waiter may have needed.
        if is_solicited || (has_armed && self.has_waiter) {
            self.collect();
        }
        if is_solicited {
            self.announce();
        }
        Ok(())
    }

    /// Arms every CQ, as `ibv_req_notify_cq` does. Returns whether a solicited message has arrived.
    pub(super) fn arm(&self) -> bool {
        self.cqs.queues().fold(false, |has_come, queue| queue.arm() | has_come)
    }

    /// Runs on the reactor when a CQ's completion channel is readable: rearms the CQs and polls
    /// them.
    fn refresh(&mut self) {
        let is_solicited = self.arm();
        // Any number of completions that wake nobody may come before one that does, so poll all.
        if self.cqs.draining > 0 || (self.cqs.filtering_queues > 0 && !self.is_overrun()) {
            self.collect();
        } else {
            self.fill(self.length);
        }
        if is_solicited && !self.queue.is_empty() {
            self.announce();
        }
    }

    /// Turns all the completions that are in the CQs now into events.
    pub fn collect(&mut self) {
        // The rounds are bounded, since other EPs may add completions as fast as they are polled.
        let capacity = self.cqs.cqs.iter().map(|cq| u64::from(cq.depth));
        let rounds = capacity.max().unwrap_or(0) / BATCH as u64 + 1;
        for _ in 0..rounds {
            if !self.poll() {
                break;
            }
        }
    }

    /// Runs `collect`, if receives of that SRQ complete on this EVD.
    pub fn collect_shared(&mut self, srq_cookies: &SrqCookies) {
        if self.cqs.cqs.iter().flat_map(|cq| &cq.srqs).any(|srq| srq.cookies.is(srq_cookies)) {
            self.collect();
        }
    }

    /// Polls until `wanted` events are queued, or no completion is left.
    #[inline]
    pub(super) fn fill(&mut self, wanted: usize) {
        while self.queue.len() < wanted && self.poll() {}
    }

    /// Polls one batch from each CQ, and returns whether more completions may be waiting.
    #[inline(always)]
    pub(super) fn poll(&mut self) -> bool {
        match &mut self.cqs.express {
            Some((express, _)) => express.poll() && self.take_express_batch(),
            None => self.poll_each(),
        }
    }

    #[inline(never)]
    fn take_express_batch(&mut self) -> bool {
        let Cqs { cqs, wr_logs, express: Some((express, index)), .. } = &mut self.cqs else {
            return false;
        };
        let completions = express.completions();
        let count = completions.len();
        let wakes_waiter = queue_events(completions, &cqs[*index], wr_logs, self.queue.back());
        self.note_batch(count, wakes_waiter)
    }

    #[inline(never)]
    fn poll_each(&mut self) -> bool {
        let mut has_more = false;
        let mut index = 0;
        while let Some(cq) = self.cqs.cqs.get(index) {
            if cq.cq_bindings > 0
                && let count @ 1.. = cq.queue.poll(&mut self.cqs.batch)
            {
                has_more |= self.take_batch(index, count);
            }
            index += 1;
        }
        has_more
    }

    #[inline(never)]
    fn take_batch(&mut self, index: usize, count: usize) -> bool {
        let Cqs { cqs, wr_logs, batch, .. } = &self.cqs;
        let wakes_waiter =
            queue_events(batch[..count].iter(), &cqs[index], wr_logs, self.queue.back());
        self.note_batch(count, wakes_waiter)
    }

    /// Counts and announces a batch. Returns whether the batch was full, so that more may be
    /// waiting.
    fn note_batch(&mut self, count: usize, wakes_waiter: bool) -> bool {
        self.counters.add_locked(DCNT_EVD_DEQUEUE_POLL_FOUND, count as u64);
        if wakes_waiter {
            self.announce();
        }
        count == BATCH
    }
}

/// Queues the events for `completions`, and says whether any is to wake a waiter.
#[inline(always)]
fn queue_events(
    completions: impl Iterator<Item: Copy + Into<Completion>>,
    cq: &Cq,
    wr_logs: &Slab<Arc<WrLog>>,
    queue: &mut Vec<Event>,
) -> bool {
    let mut wakes_waiter = false;
    for entry in completions {
        let completion = entry.into();
        let wr_log = wr_logs.get((completion.id >> 32) as usize);
        match wr_log.and_then(|wr_log| wr_log.retire_usual(&completion)) {
            Some(transfer) => {
                queue.push(Event::Transfer(transfer));
                wakes_waiter = true;
            }
            None => wakes_waiter |= queue_event_slowly(cq, wr_log, entry, queue),
        }
    }
    wakes_waiter
}

/// The slow path of `queue_events`, for errors, flushes, records with flag bits, SRQ receives, binds
/// and extension operations. Returns whether the completion is to wake a waiter.
#[inline(never)]
fn queue_event_slowly(
    cq: &Cq,
    wr_log: Option<&Arc<WrLog>>,
    entry: impl Into<Completion>,
    queue: &mut Vec<Event>,
) -> bool {
    let completion = entry.into();
    let own = wr_log
        .filter(|wr_log| wr_log.ring.holds(completion.id as u32))
        .map(|wr_log| (wr_log, wr_log.retire(&completion)));
    let Some((wr_log, flagged)) = own.or_else(|| shared_receive(cq, &completion)) else {
        return false;
    };
    let transfer = flagged.without_flags();
    let has_failed = flagged.status != DAT_DTO_SUCCESS;
    if has_failed || transfer.operation == DRAIN_WR {
        alert_endpoint(&cq.ia, wr_log, &transfer);
    } else {
        wr_log.counters.note_completion(transfer.operation, transfer.length);
    }
    let is_shown =
        transfer.operation != DRAIN_WR && (has_failed || flagged.operation & INTERNAL_SIGNAL == 0);
    queue.extend(is_shown.then_some(wr_log.conclude(transfer)));
    is_shown && (has_failed || flagged.operation & NO_NOTIFY == 0)
}

fn shared_receive<'a>(cq: &'a Cq, completion: &Completion) -> Option<(&'a Arc<WrLog>, Transfer)> {
    let SrqConsumer { wr_log, cookies } =
        cq.srq_consumers.get(&completion.connection).filter(|_| completion.id & SRQ_WR_ID != 0)?;
    if wr_log.is_watched.load(Relaxed) && wr_log.is_watched.swap(false, Relaxed) {
        let ep = wr_log.ep;
        cq.ia.reactor.defer(move || {
            if let Some(mut ep) = ep.find() {
                ep.note_receives_held(1);
            }
        });
    }
    let plain = Completion { arrival: Arrival::Send, immediate: 0, ..*completion };
    let completion = if wr_log.is_datagram { &plain } else { completion };
    Some((
        wr_log,
        Transfer::received(wr_log.srq_event_handle, cookies.take(completion.id)?, completion),
    ))
}

/// Notes an error, a flush or a drain WR's completion, and has the reactor run `Ep::on_cq_error`.
/// That takes the EP's lock, which must not be taken here, under the EVD's.
#[cold]
fn alert_endpoint(ia: &IaCore, wr_log: &WrLog, transfer: &Transfer) {
    let must_alert = match (transfer.operation, transfer.status) {
        (DRAIN_WR, _) => true,
        (_, DAT_DTO_ERR_FLUSHED) => !wr_log.has_flushed.swap(true, Relaxed),
        (operation, status) => {
            log::warn!(
                "operation {operation} with cookie {:#x} on EP {:p} ended with DTO status {status}",
                transfer.cookie,
                wr_log.ep.raw()
            );
            wr_log.counters.increment(EP_ERRORS);
            // Any peer can send too long a datagram, so a failed UD receive does not end the EP. If
            // the QP itself has failed, a flush will show that.
            let is_harmless = wr_log.is_datagram && operation == DAT_DTO_RECEIVE;
            !is_harmless && !wr_log.has_failed.swap(true, Relaxed)
        }
    };
    if must_alert {
        let ep = wr_log.ep;
        ia.reactor.defer(move || Ep::on_cq_error(ep));
    }
}
