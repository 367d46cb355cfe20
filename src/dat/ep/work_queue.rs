//! The posting side of an EP's send queue or receive queue: its free slots, which work requests are
//! signalled, and its binding to an EVD.

use crate::{
    dat::{
        Error, Result,
        evd::{Binding, BindingSpec, CqSpec, Evd, Event, Origin, WrLog},
        handle::{Handle, Use},
        ia_core::IaCore,
        srq_cookies::SrqCookies,
    },
    multipath::CqOwner,
    queue::{Direction, Marks, Record, Ring},
    runtime::rare,
    spec::*,
    transport::{self, CompletionQueue, Paths, SendFlags, Wake},
};
use std::{array, mem, sync::Arc};

/// At least one in this many requests is signalled, so that the slots of suppressed ones can be
/// reclaimed.
const SIGNAL_EVERY: u32 = 64;
/// The `DAT_COMPLETION_FLAGS` that a post heeds are all below this.
const FLAG_COMBINATIONS: usize = 2 * DAT_COMPLETION_BARRIER_FENCE_FLAG as usize;

/// What a post's `DAT_COMPLETION_FLAGS` mean on one work queue.
#[derive(Clone, Copy)]
pub(super) struct Treatment {
    pub flags: SendFlags,
    pub marks: Marks,
}

/// A send queue or a receive queue. One without an EVD has a depth of 0.
pub(super) struct WorkQueue {
    pub wr_log: Arc<WrLog>,
    /// With this many work requests outstanding, a post needs further checks. It is at most the
    /// depth.
    limit: u32,
    depth: u32,
    /// A request is signalled if its sequence number has none of these bits.
    signal_mask: u32,
    treatments: [Treatment; FLAG_COMBINATIONS],
    /// The count of posts when one was last refused because the queue was full.
    stalled_at: Option<u32>,
    binding: Option<(Handle<Evd>, Binding)>,
    /// The flushed completions of requests that were posted during a graceful disconnect. They are
    /// delivered after all others.
    late_flushes: Vec<Event>,
}

/// The sizes and options of a send queue or a receive queue.
pub(super) struct QueueCaps<'a> {
    pub direction: Direction,
    pub evd: Option<&'a Use<Evd>>,
    pub depth: u32,
    /// Slots beyond `depth`, for the library's own work requests.
    pub reserved: u32,
    pub segments: u32,
    pub srq_cookies: Option<&'a SrqCookies>,
    pub flags: DAT_COMPLETION_FLAGS,
}

/// The place of the next work request in its queue.
pub(super) struct FreeSlot<'a> {
    work_queue: &'a WorkQueue,
    ring: &'a Ring,
    sequence: u32,
}

impl FreeSlot<'_> {
    #[inline(always)]
    pub fn treatment(&self, flags: DAT_COMPLETION_FLAGS) -> Treatment {
        let mut treatment = self.work_queue.treatments[flags as usize % FLAG_COMBINATIONS];
        if self.sequence & self.work_queue.signal_mask == 0 {
            rare();
            treatment.flags |= SendFlags::SIGNALLED;
        }
        treatment
    }

    /// Records a work request, and has `post` hand it to the QP with the given `wr_id`.
    #[inline(always)]
    pub fn post(
        self,
        record: Record,
        post: impl FnOnce(u64) -> transport::Result<()>,
    ) -> Result<()> {
        #[cold]
        #[inline(never)]
        fn retract(work_queue: &WorkQueue, error: transport::Error) -> Error {
            work_queue.wr_log.ring.retract();
            error.into()
        }
        let id = self.ring.add(self.sequence, record);
        post(id).map_err(|error| retract(self.work_queue, error))
    }
}

impl Treatment {
    /// `honoured` is the EP's attribute that says which ways of not waking a waiter are in force.
    fn of(flags: DAT_COMPLETION_FLAGS, honoured: DAT_COMPLETION_FLAGS, mut marks: Marks) -> Self {
        let has = |flag| flags & flag != 0;
        let is_suppressed = has(DAT_COMPLETION_SUPPRESS_FLAG) && !marks.contains(Marks::RECEIVE);
        marks.set(Marks::SUPPRESSED, is_suppressed);
        marks.set(Marks::NO_NOTIFY, has(honoured & DAT_COMPLETION_UNSIGNALLED_FLAG));
        let mut send_flags = SendFlags::empty();
        send_flags.set(SendFlags::SIGNALLED, !is_suppressed);
        send_flags.set(SendFlags::SOLICITED, has(DAT_COMPLETION_SOLICITED_WAIT_FLAG));
        send_flags.set(SendFlags::FENCED, has(DAT_COMPLETION_BARRIER_FENCE_FLAG));
        Self { flags: send_flags, marks }
    }
}

impl WorkQueue {
    /// Its limit is 0 until `set_limit`.
    pub fn open(ia: &IaCore, origin: &Origin, caps: QueueCaps<'_>, paths: Paths) -> Result<Self> {
        let QueueCaps { direction, evd, depth, reserved, srq_cookies, flags, .. } = caps;
        // Stock wakes for every completion, so programs set these flags and still expect to wake.
        let honoured = if ia.settings.selective_wake { flags } else { DAT_COMPLETION_DEFAULT_FLAG };
        let is_solicited_only = honoured & DAT_COMPLETION_SOLICITED_WAIT_FLAG != 0;
        let wake = if is_solicited_only { Wake::Solicited } else { Wake::Any };
        let is_supervised = paths != Paths::One;
        let spec = BindingSpec {
            origin: origin.clone(),
            direction,
            cq: CqSpec { adapter: &ia.adapter, wake, depth: depth + reserved, srq_cookies },
            is_supervised,
            filters_wakeups: is_solicited_only || honoured & DAT_COMPLETION_UNSIGNALLED_FLAG != 0,
        };
        let binding = match evd {
            Some(evd) => Some((evd.handle, evd.handle.lock()?.bind(spec)?)),
            None => None,
        };
        let wr_log = match &binding {
            Some((_, binding)) => binding.wr_log.clone(),
            None => Arc::new(WrLog::new(0, 0, direction, origin.clone(), None)),
        };
        let mut marks = Marks::empty();
        marks.set(Marks::RECEIVE, direction == Direction::Receives);
        marks.set(Marks::SUPERVISED, is_supervised);
        marks.set(Marks::OTHER_EVENT, origin.is_datagram);
        Ok(Self {
            wr_log,
            limit: 0,
            depth,
            // The interval is at most half the depth, so that half of the slots can be in flight
            // while the others are reclaimed.
            signal_mask: (1 << (depth / 2).clamp(1, SIGNAL_EVERY).ilog2()) - 1,
            treatments: array::from_fn(|flags| Treatment::of(flags as _, honoured, marks)),
            stalled_at: None,
            binding,
            late_flushes: Vec::new(),
        })
    }

    /// The CQ of a plain connection.
    pub fn cq(&self) -> Option<Arc<dyn CompletionQueue>> {
        self.binding.as_ref()?.1.cq.clone()
    }

    /// What a multipath connection gets its CQs from.
    pub fn cq_owner(&self) -> Option<Arc<dyn CqOwner>> {
        Some(self.binding.as_ref()?.0.find()?.cq_owner(&self.wr_log))
    }

    pub fn is_full(&self) -> bool {
        self.free_slot().is_none()
    }

    /// The slot for the next work request, unless the queue is full.
    pub fn free_slot(&self) -> Option<FreeSlot<'_>> {
        self.slot_below(self.depth)
    }

    /// The slot for the next work request, if its post needs no further checks.
    #[inline(always)]
    pub fn slot_below_limit(&self) -> Option<FreeSlot<'_>> {
        self.slot_below(self.limit)
    }

    /// The slot for the next work request, for a caller that knows there to be room.
    pub fn next_slot(&self) -> FreeSlot<'_> {
        let ring = &self.wr_log.ring;
        FreeSlot { work_queue: self, ring, sequence: ring.posted() }
    }

    #[inline(always)]
    fn slot_below(&self, limit: u32) -> Option<FreeSlot<'_>> {
        let ring = &self.wr_log.ring;
        Some(FreeSlot { work_queue: self, ring, sequence: ring.next_below(limit)? })
    }

    /// `None` sets the limit to the depth.
    pub fn set_limit(&mut self, limit: Option<u32>) {
        self.limit = limit.unwrap_or(u32::MAX).min(self.depth);
    }

    /// Whether the latest run of suppressed requests is so long that the library has signalled one.
    /// If so, a full queue will get room without the program dequeuing anything.
    pub fn has_internal_signal(&self) -> bool {
        self.wr_log.ring.latest_have(self.signal_mask + 1, Marks::SUPPRESSED)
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

    /// Keeps `flush` until the connection has ended. False if a queue's depth of them is kept
    /// already.
    pub fn flush_at_end(&mut self, flush: Event) -> bool {
        let has_slot = self.late_flushes.len() < self.depth as usize;
        self.late_flushes.extend(has_slot.then_some(flush));
        has_slot
    }

    pub fn with_evd<T>(&mut self, act: impl FnOnce(&mut Evd, &mut Binding) -> T) -> Option<T> {
        let (evd, binding) = self.binding.as_mut()?;
        Some(act(&mut *evd.find()?, binding))
    }

    /// Polls the EVD's CQs, and returns whether this queue still has work requests outstanding.
    pub fn collect(&mut self) -> bool {
        self.with_evd(|evd, _| evd.collect()).is_some() && self.wr_log.ring.outstanding() > 0
    }
}

impl Drop for WorkQueue {
    fn drop(&mut self) {
        let late_flushes = mem::take(&mut self.late_flushes);
        self.with_evd(|evd, binding| {
            evd.unbind(binding);
            for flush in late_flushes {
                evd.push(flush);
            }
        });
    }
}
