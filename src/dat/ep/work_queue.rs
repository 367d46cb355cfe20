//! One direction of an endpoint's connection: its slots, and its place in a dispatcher.

use super::Ep;
use crate::{
    dat::{
        Error, Result,
        bound_range::BoundRanges,
        evd::{
            CqBinding, CqBindingSpec, Evd, Event, INTERNAL_SIGNAL, Kind, NO_NOTIFY, Record, WrLog,
        },
        handle::{Handle, Use},
        srq::SrqCookies,
    },
    spec::*,
    transport::{self, CompletionQueue, Paths, Wake},
};
use std::sync::Arc;

/// The longest run of suppressed requests that goes unsignalled.
const SIGNAL_EVERY: u32 = 64;

/// With no dispatcher it has no slots.
pub(super) struct WorkQueue {
    pub wr_log: Arc<WrLog>,
    depth: u32,
    /// From this many on, a post goes the long way: the depth, or a watermark.
    watched_from: u32,
    /// What a receive is recorded as.
    receive: DAT_DTOS,
    id_base: u64,
    /// The mark for a post with the unsignalled flag.
    no_notify: DAT_DTOS,
    /// How many requests in a row have been suppressed.
    suppressed: u64,
    /// How many had been posted when one was last refused for want of a slot.
    stalled_at: Option<u32>,
    cq_of_evd: Option<(Handle<Evd>, CqBinding)>,
    /// The flushed completions of requests posted during a graceful disconnect. They follow all others.
    late: Vec<Event>,
}

/// What differs between the two directions.
pub(super) struct QueueCaps<'a> {
    pub evd: Option<&'a Use<Evd>>,
    pub depth: u32,
    /// Slots beyond the program's own.
    pub reserved: u32,
    pub segments: u32,
    pub srq_ref: Option<&'a SrqCookies>,
    pub flags: DAT_COMPLETION_FLAGS,
}

impl WorkQueue {
    pub fn open(
        ep: &Ep,
        caps: QueueCaps<'_>,
        paths: Paths,
        windows: &Arc<BoundRanges>,
    ) -> Result<Self> {
        let QueueCaps { evd, depth, reserved, srq_ref, flags, .. } = caps;
        // Stock wakes for every completion, so programs set these flags and still expect to wake.
        let flags = if ep.ia.settings.selective_wake { flags } else { DAT_COMPLETION_DEFAULT_FLAG };
        let no_notify = if flags & DAT_COMPLETION_UNSIGNALLED_FLAG == 0 { 0 } else { NO_NOTIFY };
        let wake = if flags & DAT_COMPLETION_SOLICITED_WAIT_FLAG == 0 {
            Wake::Any
        } else {
            Wake::Solicited
        };
        let mut wr_log = WrLog::new(ep.handle, &ep.counters, windows, depth + reserved);
        wr_log.is_datagram = ep.is_datagram();
        if let Some(srq) = ep.srq().filter(|_| ep.ia.settings.srq_in_events) {
            wr_log.shared_subject = Handle::from_raw(srq.raw());
        }
        let wr_log = Arc::new(wr_log);
        let stream = CqBindingSpec {
            ia: &ep.ia,
            wr_log: &wr_log,
            depth: depth + reserved,
            kind: if paths == Paths::One { Kind::Direct(wake) } else { Kind::Hub },
            filters_wakeups: no_notify != 0 || wake != Wake::Any,
            srq_ref,
        };
        let cq_of_evd = match evd {
            Some(evd) => Some((evd.handle, evd.handle.lock()?.open_cq_binding(&stream)?)),
            None => None,
        };
        let id_base = cq_of_evd.as_ref().map_or(0, |(_, cq_binding)| cq_binding.id_base);
        let receive = if ep.is_datagram() { DAT_IB_DTO_RECV_UD } else { DAT_DTO_RECEIVE };
        Ok(Self {
            wr_log,
            depth,
            watched_from: depth,
            receive,
            id_base,
            no_notify,
            suppressed: 0,
            stalled_at: None,
            cq_of_evd,
            late: Vec::new(),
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
    pub fn receive_record(&self, cookie: u64, flags: DAT_COMPLETION_FLAGS) -> (u64, DAT_DTOS, u32) {
        (cookie, self.receive | self.marks(flags), 0)
    }

    /// The marks for the record of a post with these flags.
    #[inline]
    fn marks(&self, flags: DAT_COMPLETION_FLAGS) -> DAT_DTOS {
        if flags & DAT_COMPLETION_UNSIGNALLED_FLAG == 0 { 0 } else { self.no_notify }
    }

    /// A power of two. Half of the slots can be on their way while the others are reclaimed.
    fn signal_every(&self) -> u64 {
        1 << (self.depth / 2).clamp(1, SIGNAL_EVERY).ilog2()
    }

    /// Whether a request is to be signalled, and the marks for its record.
    #[inline]
    pub fn signalling(&self, flags: DAT_COMPLETION_FLAGS) -> (bool, DAT_DTOS) {
        if flags & DAT_COMPLETION_SUPPRESS_FLAG == 0 {
            return (true, self.marks(flags));
        }
        ((self.suppressed + 1) & (self.signal_every() - 1) == 0, INTERNAL_SIGNAL)
    }

    #[inline]
    pub fn note_request(&mut self, flags: DAT_COMPLETION_FLAGS) {
        self.suppressed =
            if flags & DAT_COMPLETION_SUPPRESS_FLAG == 0 { 0 } else { self.suppressed + 1 };
    }

    /// Whether a full lane will get room without the program's doing.
    pub fn has_internal_signal(&self) -> bool {
        self.suppressed >= self.signal_every()
    }

    pub fn note_stall(&mut self) {
        self.stalled_at = Some(self.wr_log.ring.posted());
    }

    pub fn is_stalled(&self) -> bool {
        self.stalled_at == Some(self.wr_log.ring.posted())
    }

    /// Takes in the completions that have come, unless the program has stopped reading them.
    pub fn reclaim(&mut self) {
        self.with_evd(|evd, _| {
            if !evd.is_overrun() {
                evd.collect();
            }
        });
    }

    /// Records an operation, and has `post` hand it to the transport under the id given.
    #[inline(always)]
    pub fn post(
        &self,
        (cookie, operation, length): (u64, DAT_DTOS, u32),
        post: impl FnOnce(u64) -> transport::Result<()>,
    ) -> Result<()> {
        let sequence = self.wr_log.ring.add(Record { cookie, length, operation });
        post(self.id_base | u64::from(sequence)).map_err(|error| {
            self.wr_log.ring.retract();
            Error::from(error)
        })
    }

    /// Keeps `flush` until the connection has ended. False if there is no slot for its request.
    pub fn flush_at_end(&mut self, flush: Event) -> bool {
        let has_slot = self.late.len() < self.depth as usize;
        self.late.extend(has_slot.then_some(flush));
        has_slot
    }

    pub fn with_evd<T>(&mut self, act: impl FnOnce(&mut Evd, &mut CqBinding) -> T) -> Option<T> {
        let (evd, cq_binding) = self.cq_of_evd.as_mut()?;
        Some(act(&mut *evd.find()?, cq_binding))
    }

    /// Collects completions, and says whether it is worth waiting for more.
    pub fn collect(&mut self) -> bool {
        self.with_evd(|evd, _| evd.collect()).is_some() && self.wr_log.ring.outstanding() > 0
    }
}

impl Drop for WorkQueue {
    fn drop(&mut self) {
        let late = std::mem::take(&mut self.late);
        self.with_evd(|evd, cq_binding| {
            evd.close_cq_binding(cq_binding);
            late.into_iter().for_each(|flush| evd.push(flush));
        });
    }
}
