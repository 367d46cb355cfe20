//! The log of a work queue's outstanding work requests. It supplies what a work completion lacks
//! for a DAT event: the EP, the cookie, the operation and a request's length.
//!
//! The EP adds records under its lock and the EVD retires them under its own, so posting and
//! polling share no lock.

use super::event::{Event, Transfer, dto_status};
use crate::{
    dat::{
        bound_range::BoundRanges,
        counter_table::{EP_ERRORS, EpCounters},
        handle::UntypedHandle,
        srq_cookies::SrqCookies,
    },
    multipath::Supervisor,
    queue::{Cursor, Direction, Marks, Record, Ring},
    runtime::{cancellation, reactor::Reactor},
    spec::*,
    transport::{Arrival, Completion, Cqe, Status},
};
use std::sync::{
    Arc, OnceLock, Weak,
    atomic::{AtomicBool, Ordering::Relaxed},
};

/// What an EP has to learn of its completions, whether or not the program dequeues them.
#[derive(Clone, Copy)]
pub enum Alert {
    /// The first error, the first flush, or the completion of the drain WR.
    MayHaveEnded,
    /// The EP has a watermark of 0, and has taken a receive from its SRQ.
    SrqReceiveTaken,
}

/// The EP that a work queue belongs to.
#[derive(Clone)]
pub struct Origin {
    pub ep: UntypedHandle,
    /// The `ep_handle` in the event of an SRQ receive: the EP, or its SRQ if `srq_in_events` is
    /// set.
    pub srq_event_handle: UntypedHandle,
    pub counters: Arc<EpCounters>,
    pub bound_ranges: Arc<BoundRanges>,
    pub is_datagram: bool,
    /// Runs on the reactor, since it takes the EP's lock, which comes before the EVD's.
    pub on_alert: fn(UntypedHandle, Alert),
}

pub struct WrLog {
    pub ring: Ring,
    pub origin: Origin,
    pub direction: Direction,
    /// The receives of the SRQ, if the work queue takes those in place of any in `ring`.
    pub srq_cookies: Option<SrqCookies>,
    /// Used only if the work queue has a `supervisor`.
    pub cursor: Arc<Cursor>,
    /// The multipath connection, from when it has leased a CQ for the work queue.
    pub(super) supervisor: OnceLock<Weak<dyn Supervisor>>,
    /// Whether a work request has completed with an error other than a flush.
    pub has_failed: AtomicBool,
    pub has_flushed: AtomicBool,
    /// Whether the EP must be told of its next SRQ receive, because it has a watermark of 0.
    pub is_watched: AtomicBool,
}

/// A retired work request.
pub(super) struct Retired {
    pub transfer: Transfer,
    pub marks: Marks,
}

impl WrLog {
    /// `name` is the upper half of the work queue's `wr_id`s.
    pub fn new(
        name: u32,
        depth: u32,
        direction: Direction,
        origin: Origin,
        srq_cookies: Option<SrqCookies>,
    ) -> Self {
        Self {
            ring: Ring::new(name, depth),
            origin,
            direction,
            srq_cookies,
            cursor: Arc::default(),
            supervisor: OnceLock::new(),
            has_failed: AtomicBool::new(false),
            has_flushed: AtomicBool::new(false),
            is_watched: AtomicBool::new(false),
        }
    }

    /// Retires a successful send, write, read or receive whose completion needs nothing but a DTO
    /// event. For any other it does nothing, and returns `None`.
    #[inline(always)]
    fn retire_plain(&self, cqe: &Cqe) -> Option<Transfer> {
        self.ring.retire_if(
            cqe.id,
            #[inline(always)]
            |Record { cookie, mut length, operation, marks }| {
                if marks.is_empty() {
                } else if marks == Marks::SUPERVISED {
                    self.cursor.claim(cqe.id as u32).then_some(())?;
                } else {
                    length = self.claim_plain_receive(cqe, marks)?;
                }
                let ep = self.origin.ep;
                let operation = operation.into();
                Some(Transfer {
                    ep,
                    cookie,
                    status: DAT_DTO_SUCCESS,
                    length,
                    operation,
                    immediate: 0,
                })
            },
        )
    }

    /// Counts a receive that needs nothing but a DTO event, and returns its length.
    #[inline(always)]
    fn claim_plain_receive(&self, cqe: &Cqe, marks: Marks) -> Option<u32> {
        if marks.difference(Marks::SUPERVISED) != Marks::RECEIVE || !cqe.is_plain_receive() {
            return None;
        }
        if marks.contains(Marks::SUPERVISED) {
            self.cursor.claim(cqe.id as u32).then_some(())?;
            self.cursor.count_bytes(cqe.length);
        }
        self.origin.counters.add_transfer(DCNT_EP_RECV, cqe.length);
        Some(cqe.length)
    }

    /// Whether the EVD may retire this completion, or must pass it to the work queue's supervisor.
    pub(super) fn claim(&self, completion: &Completion) -> bool {
        if self.supervisor.get().is_none() {
            return true;
        }
        // On multipath, a send with immediate data stands for one with invalidate.
        let is_claimed = completion.status == Status::Success
            && completion.arrival != Arrival::SendImmediate
            && match self.srq_cookies {
                Some(_) => self.cursor.claim_next(),
                None => self.cursor.claim(completion.id as u32),
            };
        if is_claimed && self.direction == Direction::Receives {
            self.cursor.count_bytes(completion.length);
        }
        is_claimed
    }

    /// Retires the completion's record, and the unsignalled ones before it, which have succeeded.
    /// `None` if the record is not outstanding.
    pub(super) fn retire(&self, completion: &Completion) -> Option<Retired> {
        let Record { cookie, length, operation, marks } =
            self.ring.find_outstanding(completion.id)?;
        let ep = self.origin.ep;
        let operation = operation.into();
        let status = dto_status(completion.status);
        let mut transfer = Transfer { ep, cookie, status, length, operation, immediate: 0 };
        if marks.contains(Marks::RECEIVE) {
            transfer = Transfer::received(ep, cookie, completion);
            if self.origin.is_datagram && status == DAT_DTO_SUCCESS {
                transfer.operation = DAT_IB_DTO_RECV_UD;
            }
        }
        self.ring.retire(completion.id);
        Some(Retired { transfer, marks })
    }

    /// As `retire`, for a receive of the SRQ.
    pub(super) fn retire_shared(
        &self,
        completion: &Completion,
        reactor: &Reactor,
    ) -> Option<Retired> {
        let cookie = self.srq_cookies.as_ref()?.take(completion.id)?;
        if self.is_watched.load(Relaxed) && self.is_watched.swap(false, Relaxed) {
            self.alert(Alert::SrqReceiveTaken, reactor);
        }
        let plain = Completion { arrival: Arrival::Send, immediate: 0, ..*completion };
        let seen = if self.origin.is_datagram { &plain } else { completion };
        let transfer = Transfer::received(self.origin.srq_event_handle, cookie, seen);
        Some(Retired { transfer, marks: Marks::RECEIVE })
    }

    /// Retires the oldest record as flushed, for when the transport will give no completion for it.
    pub(super) fn flush_one(&self) -> Option<Retired> {
        let id = self.ring.id(self.ring.retired());
        self.retire(&Completion { id, status: Status::Flushed, ..Completion::default() })
    }

    /// Retires the oldest records for as long as they are suppressed sends, writes or reads, as a
    /// later completion would. The caller holds the EVD's lock.
    pub fn retire_suppressed(&self) {
        let is_silent = |Record { marks, .. }| {
            marks.contains(Marks::SUPPRESSED) && !marks.contains(Marks::OTHER_EVENT)
        };
        loop {
            let id = self.ring.id(self.ring.retired());
            if !self.ring.find_outstanding(id).is_some_and(is_silent) {
                return;
            }
            self.ring.retire(id);
        }
    }

    /// Counts a completion, and alerts the EP if the connection may have ended.
    pub(super) fn note(&self, Retired { transfer, marks }: &Retired, reactor: &Reactor) {
        let Origin { ep, counters, is_datagram, .. } = &self.origin;
        let Transfer { operation, cookie, length, .. } = *transfer;
        let must_alert = match transfer.status {
            _ if marks.contains(Marks::DRAIN_WR) => true,
            DAT_DTO_SUCCESS => return counters.note_completion(operation, length),
            DAT_DTO_ERR_FLUSHED => !self.has_flushed.swap(true, Relaxed),
            status => {
                log::warn!(
                    "operation {operation} with cookie {cookie:#x} on EP {:p} ended with DTO \
                     status {status}",
                    ep.raw()
                );
                counters.increment(EP_ERRORS);
                // Any peer can send too long a datagram, so a failed UD receive does not end the
                // EP. If the QP itself has failed, a flush will show that.
                let is_harmless = *is_datagram && operation == DAT_DTO_RECEIVE;
                !is_harmless && !self.has_failed.swap(true, Relaxed)
            }
        };
        if must_alert {
            self.alert(Alert::MayHaveEnded, reactor);
        }
    }

    pub(super) fn alert(&self, alert: Alert, reactor: &Reactor) {
        let Origin { ep, on_alert, .. } = self.origin;
        reactor.defer(move || on_alert(ep, alert));
    }

    /// The event for a retired work request, if the program is to get one. A bind also releases the
    /// ranges that it held, and a receive with invalidate closes the range of that rkey.
    pub(super) fn conclude(&self, Retired { transfer, marks }: Retired) -> Option<Event> {
        let Transfer { cookie, status, .. } = transfer;
        let mut event = Event::Transfer(transfer);
        if matches!(transfer.operation, DAT_DTO_BIND_MW | DAT_DTO_RECEIVE_WITH_INVALIDATE) {
            // Closing a window calls the driver.
            let _postponed = cancellation::postpone();
            let bound_ranges = &self.origin.bound_ranges;
            match transfer.operation {
                DAT_DTO_BIND_MW => {
                    event = Event::Bind { rmr: bound_ranges.finish_bind(), cookie, status }
                }
                _ => bound_ranges.invalidate(transfer.immediate),
            }
        }
        let is_suppressed = marks.contains(Marks::SUPPRESSED) && status == DAT_DTO_SUCCESS;
        (!is_suppressed && !marks.contains(Marks::DRAIN_WR)).then_some(event)
    }
}

/// A log's name is its index in `WrLogs`, above this many bits that count the uses of that index.
/// They keep a late completion of a closed work queue from retiring a record of the next.
const GENERATION_BITS: u32 = 7;

/// The logs of an EVD's work queues. A `wr_id` of an SRQ or with a multipath `Tag` names none.
#[derive(Default)]
pub(super) struct WrLogs {
    logs: Vec<Option<Arc<WrLog>>>,
    /// The last name of each index whose log has been removed.
    unused: Vec<u32>,
}

impl WrLogs {
    /// Adds the log that `make` returns for a new name.
    pub fn add(&mut self, make: impl FnOnce(u32) -> WrLog) -> Arc<WrLog> {
        const GENERATION: u32 = (1 << GENERATION_BITS) - 1;
        let name = match self.unused.pop() {
            Some(last) => last & !GENERATION | (last + 1) & GENERATION,
            None => {
                self.logs.push(None);
                (self.logs.len() as u32 - 1) << GENERATION_BITS
            }
        };
        self.logs[(name >> GENERATION_BITS) as usize].insert(Arc::new(make(name))).clone()
    }

    pub fn remove(&mut self, wr_log: &WrLog) {
        let id = wr_log.ring.id(0);
        self.logs[index_of(id)] = None;
        self.unused.push((id >> 32) as u32);
    }

    /// The log of the work queue that has this `wr_id`, if it is still bound.
    pub fn named(&self, id: u64) -> Option<&Arc<WrLog>> {
        self.logs.get(index_of(id))?.as_ref().filter(|wr_log| wr_log.ring.id(id as u32) == id)
    }

    /// As `WrLog::retire_plain`, for a CQE of any work queue.
    #[inline(always)]
    pub fn retire_plain(&self, cqe: &Cqe) -> Option<Transfer> {
        cqe.is_success().then_some(())?;
        self.logs.get(index_of(cqe.id))?.as_ref()?.retire_plain(cqe)
    }
}

#[inline(always)]
fn index_of(id: u64) -> usize {
    (id >> (32 + GENERATION_BITS)) as usize
}
