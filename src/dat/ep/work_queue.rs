//! The posting side of an EP's send queue or receive queue: its free slots, which work requests are
//! signalled, and its binding to a CQ of an EVD.

use super::Ep;
use crate::{
    dat::{
        Error, Result,
        bound_range::BoundRanges,
        evd::{
            CqBinding, CqBindingSpec, CqKind, Evd, Event, INTERNAL_SIGNAL, NO_NOTIFY, Record, WrLog,
        },
        handle::{Handle, Use},
        srq::SrqCookies,
    },
    spec::*,
    transport::{self, CompletionQueue, Paths, Wake},
};
use std::sync::Arc;

/// At least one in this many suppressed requests is signalled, so that their slots can be
/// reclaimed.
const SIGNAL_EVERY: u32 = 64;

/// One value for an EP's send queue, and one for its receive queue.
#[derive(Default)]
pub(super) struct PerQueue<T> {
    pub requests: T,
    pub receives: T,
}

/// A send queue or a receive queue. One without an EVD has a depth of 0.
pub(super) struct WorkQueue {
    pub wr_log: Arc<WrLog>,
    depth: u32,
    /// With this many receives outstanding, a post leaves the fast path. It is the depth, or the
    /// lowest watermark if that is less.
    watched_from: u32,
    /// The operation that is recorded for a receive: plain or UD.
    receive: DAT_DTOS,
    /// The upper half of every `wr_id`. The lower half is the record's sequence number.
    wr_id_base: u64,
    /// `NO_NOTIFY` if this queue honours `DAT_COMPLETION_UNSIGNALLED_FLAG`, and otherwise 0.
    no_notify: DAT_DTOS,
    /// How many requests in a row have been suppressed.
    suppressed: u64,
    /// The count of posts when one was last refused because the queue was full.
    stalled_at: Option<u32>,
    cq_of_evd: Option<(Handle<Evd>, CqBinding)>,
    /// The flushed completions of requests that were posted during a graceful disconnect. They are
    /// delivered after all others.
    late_flushes: Vec<Event>,
}

/// The sizes and options of a send queue or a receive queue.
pub(super) struct QueueCaps<'a> {
    pub evd: Option<&'a Use<Evd>>,
    pub depth: u32,
    /// Slots beyond `depth`, for the library's own work requests.
    pub reserved: u32,
    pub segments: u32,
    pub srq_cookies: Option<&'a SrqCookies>,
    pub flags: DAT_COMPLETION_FLAGS,
}

impl WorkQueue {
    pub fn open(
        ep: &Ep,
        caps: QueueCaps<'_>,
        paths: Paths,
        bound_ranges: &Arc<BoundRanges>,
    ) -> Result<Self> {
        let QueueCaps { evd, depth, reserved, srq_cookies, flags, .. } = caps;
        // Stock wakes for every completion, so programs set these flags and still expect to wake.
        let flags = if ep.ia.settings.selective_wake { flags } else { DAT_COMPLETION_DEFAULT_FLAG };
        let no_notify = if flags & DAT_COMPLETION_UNSIGNALLED_FLAG == 0 { 0 } else { NO_NOTIFY };
        let wake = if flags & DAT_COMPLETION_SOLICITED_WAIT_FLAG == 0 {
            Wake::Any
        } else {
            Wake::Solicited
        };
        let mut wr_log = WrLog::new(ep.handle, &ep.counters, bound_ranges, depth + reserved);
        wr_log.is_datagram = ep.is_datagram();
        if let Some(srq) = ep.srq().filter(|_| ep.ia.settings.srq_in_events) {
            wr_log.srq_event_handle = Handle::from_raw(srq.raw());
        }
        let wr_log = Arc::new(wr_log);
        let spec = CqBindingSpec {
            ia: &ep.ia,
            wr_log: &wr_log,
            depth: depth + reserved,
            kind: if paths == Paths::One { CqKind::Direct(wake) } else { CqKind::Hub },
            filters_wakeups: no_notify != 0 || wake != Wake::Any,
            srq_cookies,
        };
        let cq_of_evd = match evd {
            Some(evd) => Some((evd.handle, evd.handle.lock()?.open_cq_binding(&spec)?)),
            None => None,
        };
        let wr_id_base = cq_of_evd.as_ref().map_or(0, |(_, cq_binding)| cq_binding.wr_id_base);
        let receive = if ep.is_datagram() { DAT_IB_DTO_RECV_UD } else { DAT_DTO_RECEIVE };
        Ok(Self {
            wr_log,
            depth,
            watched_from: depth,
            receive,
            wr_id_base,
            no_notify,
            suppressed: 0,
            stalled_at: None,
            cq_of_evd,
            late_flushes: Vec::new(),
        })
    }

    pub fn completions(&self) -> Option<Arc<dyn CompletionQueue>> {
        self.cq_of_evd.as_ref().map(|(_, cq_binding)| cq_binding.queue.clone())
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.wr_log.ring.outstanding() >= self.depth
    }

    #[inline]
    pub fn is_below_watermarks(&self) -> bool {
        self.wr_log.ring.outstanding() < self.watched_from
    }

    pub fn watch_from(&mut self, watermark: Option<u32>) {
        self.watched_from = watermark.unwrap_or(u32::MAX).min(self.depth);
    }

    #[inline]
    pub fn receive_record(&self, cookie: u64, flags: DAT_COMPLETION_FLAGS) -> Record {
        Record { cookie, length: 0, operation: self.receive | self.record_flags(flags) }
    }

    /// The flag bits to OR into the recorded operation of a post with these completion flags.
    #[inline]
    fn record_flags(&self, flags: DAT_COMPLETION_FLAGS) -> DAT_DTOS {
        if flags & DAT_COMPLETION_UNSIGNALLED_FLAG == 0 { 0 } else { self.no_notify }
    }

    /// The interval at which suppressed requests are signalled. It is a power of two, and at most
    /// half the depth, so that half of the slots can be in flight while the others are reclaimed.
    fn signal_every(&self) -> u64 {
        1 << (self.depth / 2).clamp(1, SIGNAL_EVERY).ilog2()
    }

    /// Whether a request gets `IBV_SEND_SIGNALED`, and the flag bits for its recorded operation.
    #[inline]
    pub fn signalling(&self, flags: DAT_COMPLETION_FLAGS) -> (bool, DAT_DTOS) {
        if flags & DAT_COMPLETION_SUPPRESS_FLAG == 0 {
            return (true, self.record_flags(flags));
        }
        ((self.suppressed + 1) & (self.signal_every() - 1) == 0, INTERNAL_SIGNAL)
    }

    #[inline]
    pub fn note_request(&mut self, flags: DAT_COMPLETION_FLAGS) {
        self.suppressed =
            if flags & DAT_COMPLETION_SUPPRESS_FLAG == 0 { 0 } else { self.suppressed + 1 };
    }

    /// Whether the library has signalled one of the latest run of suppressed requests. If so, a
    /// full queue will get room without the program dequeuing anything.
    pub fn has_internal_signal(&self) -> bool {
        self.suppressed >= self.signal_every()
    }

    pub fn note_stall(&mut self) {
        self.stalled_at = Some(self.wr_log.ring.posted());
    }

    pub fn is_stalled(&self) -> bool {
        self.stalled_at == Some(self.wr_log.ring.posted())
    }

    /// Polls the CQ to free slots, unless the program has stopped dequeuing from the EVD.
    pub fn reclaim(&mut self) {
        self.with_evd(|evd, _| {
            if !evd.is_overrun() {
                evd.collect();
            }
        });
    }

    /// Records a work request, and has `post` hand it to the transport with the given `wr_id`.
    #[inline(always)]
    pub fn post(
        &self,
        record: Record,
        post: impl FnOnce(u64) -> transport::Result<()>,
    ) -> Result<()> {
        let sequence = self.wr_log.ring.add(record);
        post(self.wr_id_base | u64::from(sequence)).map_err(|error| {
            self.wr_log.ring.retract();
            Error::from(error)
        })
    }

    /// Keeps `flush` until the connection has ended. False if a queue's depth of them is kept
    /// already.
    pub fn flush_at_end(&mut self, flush: Event) -> bool {
        let has_slot = self.late_flushes.len() < self.depth as usize;
        self.late_flushes.extend(has_slot.then_some(flush));
        has_slot
    }

    pub fn with_evd<T>(&mut self, act: impl FnOnce(&mut Evd, &mut CqBinding) -> T) -> Option<T> {
        let (evd, cq_binding) = self.cq_of_evd.as_mut()?;
        Some(act(&mut *evd.find()?, cq_binding))
    }

    /// Polls the EVD's CQs, and returns whether this queue still has work requests outstanding.
    pub fn collect(&mut self) -> bool {
        self.with_evd(|evd, _| evd.collect()).is_some() && self.wr_log.ring.outstanding() > 0
    }
}

impl Drop for WorkQueue {
    fn drop(&mut self) {
        let late_flushes = std::mem::take(&mut self.late_flushes);
        self.with_evd(|evd, cq_binding| {
            evd.close_cq_binding(cq_binding);
            for flush in late_flushes {
                evd.push(flush);
            }
        });
    }
}
