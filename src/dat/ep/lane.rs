//! One direction of an endpoint's connection: its slots, and its place in a dispatcher.

use super::Ep;
use crate::{
    dat::{
        Error, Result,
        evd::{Evd, Event, HIDDEN, Kind, Ledger, QUIET, Record, Stream, Tap},
        handle::{Handle, Use},
        srq::Cookies,
        window::Windows,
    },
    spec::*,
    transport::{self, CompletionQueue, Paths, Wake},
};
use std::sync::Arc;

/// The longest run of suppressed requests that goes unsignalled.
const SIGNAL_EVERY: u32 = 64;

/// With no dispatcher it has no slots.
pub(super) struct Lane {
    pub ledger: Arc<Ledger>,
    depth: u32,
    /// From this many on, a post goes the long way: the depth, or a watermark.
    watched_from: u32,
    /// What a receive is recorded as.
    receive: DAT_DTOS,
    id_base: u64,
    /// The mark for a post with the unsignalled flag.
    quiet: DAT_DTOS,
    /// How many requests in a row have been suppressed.
    suppressed: u64,
    /// How many had been posted when one was last refused for want of a slot.
    stalled_at: Option<u32>,
    outlet: Option<(Handle<Evd>, Tap)>,
    /// The flushed completions of requests posted during a graceful disconnect. They follow all others.
    late: Vec<Event>,
}

/// What differs between the two directions.
pub(super) struct Shape<'a> {
    pub evd: Option<&'a Use<Evd>>,
    pub depth: u32,
    /// Slots beyond the program's own.
    pub reserved: u32,
    pub segments: u32,
    pub feed: Option<&'a Cookies>,
    pub flags: DAT_COMPLETION_FLAGS,
}

impl Lane {
    pub fn open(ep: &Ep, shape: Shape<'_>, paths: Paths, windows: &Arc<Windows>) -> Result<Self> {
        let Shape { evd, depth, reserved, feed, flags, .. } = shape;
        // Stock wakes for every completion, so programs set these flags and still expect to wake.
        let flags = if ep.ia.settings.selective_wake { flags } else { DAT_COMPLETION_DEFAULT_FLAG };
        let quiet = if flags & DAT_COMPLETION_UNSIGNALLED_FLAG == 0 { 0 } else { QUIET };
        let wake = if flags & DAT_COMPLETION_SOLICITED_WAIT_FLAG == 0 {
            Wake::Any
        } else {
            Wake::Solicited
        };
        let mut ledger = Ledger::new(ep.handle, &ep.counters, windows, depth + reserved);
        ledger.is_datagram = ep.is_datagram();
        if let Some(srq) = ep.srq().filter(|_| ep.ia.settings.srq_in_events) {
            ledger.shared_subject = Handle::from_raw(srq.raw());
        }
        let ledger = Arc::new(ledger);
        let stream = Stream {
            ia: &ep.ia,
            ledger: &ledger,
            depth: depth + reserved,
            kind: if paths == Paths::One { Kind::Direct(wake) } else { Kind::Hub },
            is_selective: quiet != 0 || wake != Wake::Any,
            feed,
        };
        let outlet = match evd {
            Some(evd) => Some((evd.handle, evd.handle.lock()?.open_tap(&stream)?)),
            None => None,
        };
        let id_base = outlet.as_ref().map_or(0, |(_, tap)| tap.id_base);
        let receive = if ep.is_datagram() { DAT_IB_DTO_RECV_UD } else { DAT_DTO_RECEIVE };
        Ok(Self {
            ledger,
            depth,
            watched_from: depth,
            receive,
            id_base,
            quiet,
            suppressed: 0,
            stalled_at: None,
            outlet,
            late: Vec::new(),
        })
    }

    pub fn completions(&self) -> Option<Arc<dyn CompletionQueue>> {
        self.outlet.as_ref().map(|(_, tap)| tap.queue.clone())
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.ledger.ring.outstanding() >= self.depth
    }

    #[inline]
    pub fn is_below_watermarks(&self) -> bool {
        self.ledger.ring.outstanding() < self.watched_from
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
        if flags & DAT_COMPLETION_UNSIGNALLED_FLAG == 0 { 0 } else { self.quiet }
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
        ((self.suppressed + 1) & (self.signal_every() - 1) == 0, HIDDEN)
    }

    #[inline]
    pub fn note_request(&mut self, flags: DAT_COMPLETION_FLAGS) {
        self.suppressed =
            if flags & DAT_COMPLETION_SUPPRESS_FLAG == 0 { 0 } else { self.suppressed + 1 };
    }

    /// Whether a full lane will get room without the program's doing.
    pub fn has_hidden_request(&self) -> bool {
        self.suppressed >= self.signal_every()
    }

    pub fn note_stall(&mut self) {
        self.stalled_at = Some(self.ledger.ring.posted());
    }

    pub fn is_stalled(&self) -> bool {
        self.stalled_at == Some(self.ledger.ring.posted())
    }

    /// Takes in the completions that have come, unless the program has stopped reading them.
    pub fn reclaim(&mut self) {
        self.with_evd(|evd, _| {
            if !evd.is_neglected() {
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
        let sequence = self.ledger.ring.add(Record { cookie, length, operation });
        post(self.id_base | u64::from(sequence)).map_err(|error| {
            self.ledger.ring.retract();
            Error::from(error)
        })
    }

    /// Keeps `flush` until the connection has ended. False if there is no slot for its request.
    pub fn flush_at_end(&mut self, flush: Event) -> bool {
        let has_slot = self.late.len() < self.depth as usize;
        self.late.extend(has_slot.then_some(flush));
        has_slot
    }

    pub fn with_evd<T>(&mut self, act: impl FnOnce(&mut Evd, &mut Tap) -> T) -> Option<T> {
        let (evd, tap) = self.outlet.as_mut()?;
        Some(act(&mut *evd.find()?, tap))
    }

    /// Collects completions, and says whether it is worth waiting for more.
    pub fn collect(&mut self) -> bool {
        self.with_evd(|evd, _| evd.collect()).is_some() && self.ledger.ring.outstanding() > 0
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let late = std::mem::take(&mut self.late);
        self.with_evd(|evd, tap| {
            evd.close_tap(tap);
            late.into_iter().for_each(|flush| evd.push(flush));
        });
    }
}
