//! Polling an EVD's CQs. This is where a work completion becomes an event.
//!
//! A poll fills the EVD's batch of CQEs. `dequeue_completion` then goes from a CQE, through its
//! record in the `WrLog`, straight to the program's event. Everything else converts the CQEs to
//! queued events first, and those are older than any CQE that is left.

use super::{
    Evd,
    cqs::Cq,
    event::Transfer,
    wr_log::{Retired, WrLog},
};
use crate::{
    dat::srq_cookies::SRQ_WR_ID,
    multipath::Polled,
    queue::Marks,
    spec::*,
    transport::{BATCH, Batch, Completion, CompletionQueue, Cqe, Poller},
};
use std::sync::{
    Arc,
    atomic::Ordering::{Relaxed, SeqCst},
};

/// A CQ that can have completions, and its index among the EVD's.
struct Source {
    queue: Arc<dyn CompletionQueue>,
    index: usize,
}

#[derive(Default)]
pub(super) struct Polling {
    batch: Batch,
    /// The CQEs from `next` to `end` have yet to become events.
    next: usize,
    end: usize,
    /// The index of the CQ that the batch has come from.
    batch_cq: usize,
    /// The busy CQs, in the order of their next turns.
    busy: Vec<Source>,
    /// Polls the busy CQ without dynamic dispatch, if there is only one and that is on verbs.
    only: Option<Poller>,
    only_index: usize,
}

impl Polling {
    #[inline(always)]
    fn pending(&self) -> Option<&Cqe> {
        (self.next < self.end).then(|| &self.batch[self.next % BATCH])
    }

    /// Polls for a new batch, and returns whether it has any CQE. The old batch must be used up.
    #[inline(always)]
    fn refill(&mut self) -> bool {
        let Some(only) = &self.only else { return self.refill_in_turn() };
        let Some(count) = only.poll(&mut self.batch) else { return false };
        self.start_batch(self.only_index, count);
        true
    }

    #[inline(never)]
    fn refill_in_turn(&mut self) -> bool {
        for position in 0..self.busy.len() {
            let Source { queue, index } = &self.busy[position];
            if let count @ 1.. = queue.poll(&mut self.batch) {
                self.start_batch(*index, count);
                self.busy.rotate_left(position + 1);
                return true;
            }
        }
        false
    }

    #[inline(always)]
    fn start_batch(&mut self, index: usize, count: usize) {
        self.batch_cq = index;
        self.next = 0;
        self.end = count;
    }
}

impl Evd {
    /// The fast path of `dequeue`, for an empty EVD or a plain DTO completion. If this returns
    /// `None`, the caller must call `dequeue`.
    #[inline(always)]
    pub fn dequeue_completion(
        &mut self,
        deliver: impl FnOnce(&Transfer, DAT_EVD_HANDLE),
    ) -> Option<DAT_RETURN> {
        if !self.delivers_directly {
            return None;
        }
        debug_assert!(self.can_deliver_directly());
        let polling = &mut self.polling;
        if polling.pending().is_none() {
            if self.notices.has_any.load(Relaxed) {
                return None;
            } else if !polling.refill() {
                self.counters.add_locked(DCNT_EVD_DEQUEUE_NOT_FOUND, 1);
                return Some(self.empty_code);
            }
            self.counters.add_locked(DCNT_EVD_DEQUEUE_POLL_FOUND, polling.end as u64);
        }
        deliver(
            &self.wr_logs.retire_plain(&polling.batch[polling.next % BATCH])?,
            self.handle.raw(),
        );
        polling.next += 1;
        self.counters.add_locked(DCNT_EVD_DEQUEUE_FOUND, 1);
        Some(DAT_SUCCESS)
    }

    pub(super) fn can_deliver_directly(&self) -> bool {
        self.queue.is_empty() && !self.has_waiter && !self.is_watched()
    }

    /// Notes which CQs have to be polled.
    pub(super) fn list_busy_cqs(&mut self) {
        let busy = self.cqs.iter().enumerate().filter(|(_, cq)| cq.busy.load(SeqCst) > 0);
        let source = |(index, cq): (usize, &Cq)| Source { queue: cq.sized.queue.clone(), index };
        self.polling.busy.clear();
        self.polling.busy.extend(busy.map(source));
        self.polling.only = match &*self.polling.busy {
            [only] => {
                self.polling.only_index = only.index;
                Poller::new(&only.queue)
            }
            _ => None,
        };
    }

    /// Polls until an event is queued, or no completion is left. The rest of the batch is kept for
    /// `dequeue_completion`.
    pub(super) fn fill_one(&mut self) {
        // No notification would bring the reactor to a CQE that is left in the batch.
        if self.is_watched() {
            return self.fill(1);
        }
        self.take_notices();
        while self.queue.is_empty() && self.has_batch() {
            self.convert(self.polling.next + 1);
        }
    }

    /// Polls until `wanted` events are queued, or no completion is left.
    #[inline]
    pub(super) fn fill(&mut self, wanted: usize) {
        while self.queue.len() < wanted && self.poll() {}
    }

    /// Converts one batch, and returns whether more completions may be waiting.
    #[inline]
    pub(super) fn poll(&mut self) -> bool {
        self.take_notices();
        let is_old = self.polling.pending().is_some();
        self.has_batch() && {
            self.convert(self.polling.end);
            is_old || self.polling.end == BATCH || self.polling.busy.len() > 1
        }
    }

    /// Whether a CQE is pending, after a poll if none was.
    #[inline(always)]
    fn has_batch(&mut self) -> bool {
        self.polling.pending().is_some()
            || self.polling.refill() && {
                self.counters.add_locked(DCNT_EVD_DEQUEUE_POLL_FOUND, self.polling.end as u64);
                true
            }
    }

    /// Turns all the completions that are in the CQs now into events.
    pub fn collect(&mut self) {
        self.convert(self.polling.end);
        for index in 0..self.cqs.len() {
            self.empty_cq(index);
        }
        self.take_notices();
    }

    /// Converts the completions of one CQ, be it busy or not.
    fn empty_cq(&mut self, index: usize) {
        let cq = &self.cqs[index].sized;
        if !cq.is_used() {
            return;
        }
        // The rounds are bounded, since other EPs may add completions as fast as they are polled.
        for _ in 0..=cq.depth() as usize / BATCH {
            self.convert(self.polling.end);
            let count = self.cqs[index].sized.queue.poll(&mut self.polling.batch);
            self.counters.add_locked(DCNT_EVD_DEQUEUE_POLL_FOUND, count as u64);
            self.polling.start_batch(index, count);
            if count < BATCH {
                break;
            }
        }
        self.convert(self.polling.end);
    }

    /// Arms every CQ, as `ibv_req_notify_cq` does. Returns whether a solicited message has arrived.
    pub(super) fn arm(&mut self) -> bool {
        let mut is_solicited = false;
        for cq in &self.cqs {
            is_solicited |= cq.sized.queue.arm();
        }
        // Multipath marks a CQ as busy only after the post, by when the completion may have come,
        // and its notification have been consumed above. The reactor may have needed any of those.
        let empties_all = self.watching.needs_all() && !self.is_overrun();
        self.take_notices();
        for index in 0..self.cqs.len() {
            if empties_all || self.polling.busy.iter().all(|source| source.index != index) {
                self.empty_cq(index);
            }
        }
        is_solicited
    }

    /// Queues the events of the pending CQEs before `end`.
    #[inline(never)]
    fn convert(&mut self, end: usize) {
        let mut wakes_waiter = false;
        while self.polling.next < end {
            let cqe = &self.polling.batch[self.polling.next % BATCH];
            self.polling.next += 1;
            wakes_waiter |= match self.wr_logs.retire_plain(cqe) {
                Some(transfer) => {
                    self.enqueue(transfer.into());
                    true
                }
                None => self.convert_any(&cqe.decode()),
            };
        }
        if wakes_waiter {
            self.announce();
        }
    }

    /// Converts what `retire_plain` leaves: errors, flushes, suppressed requests, SRQ receives,
    /// binds, extension operations and multipath's own work requests. Returns whether a waiter is
    /// to wake.
    #[inline(never)]
    fn convert_any(&mut self, completion: &Completion) -> bool {
        let is_shared = completion.id & SRQ_WR_ID != 0;
        let own = match is_shared {
            true => self.cqs[self.polling.batch_cq]
                .srq_consumers
                .get(&completion.connection)
                .map(|it| &it.wr_log),
            false => self.wr_logs.named(completion.id),
        };
        let wr_log = match own.cloned() {
            Some(wr_log) if !is_shared && wr_log.ring.find_outstanding(completion.id).is_none() => {
                return false;
            }
            Some(wr_log) if wr_log.claim(completion) => return self.retire(&wr_log, completion),
            own => own.or_else(|| self.route(completion.id)),
        };
        let cq = self.cqs[self.polling.batch_cq].sized.queue.clone();
        wr_log.is_some_and(|wr_log| self.exchange(&wr_log, Some(Polled { completion, cq: &cq })))
    }

    /// Retires a completion's work request, and returns whether a waiter is to wake.
    pub(super) fn retire(&mut self, wr_log: &Arc<WrLog>, completion: &Completion) -> bool {
        let retired = match completion.id & SRQ_WR_ID {
            0 => wr_log.retire(completion),
            _ => wr_log.retire_shared(completion, &self.ia.reactor),
        };
        retired.is_some_and(|retired| self.queue_event(wr_log, retired, completion))
    }

    fn queue_event(&mut self, wr_log: &WrLog, retired: Retired, completion: &Completion) -> bool {
        wr_log.note(&retired, &self.ia.reactor);
        let is_quiet = retired.transfer.status == DAT_DTO_SUCCESS
            && (completion.is_quiet || retired.marks.contains(Marks::NO_NOTIFY));
        let Some(event) = wr_log.conclude(retired) else { return false };
        self.enqueue(event);
        !is_quiet
    }
}
