//! Posting work requests: sends, RDMA operations and receives.
//!
//! Each is recorded in the EP's `WorkQueue` and then handed to the QP. A post on a
//! disconnected EP is flushed at once, and a receive that comes before the QP exists is queued.

use super::{
    Attributes, Ep,
    active::ActiveConnection,
    qp::{Qp, Target},
    work_queue::FreeSlot,
};
use crate::{
    dat::{
        Error, Result,
        counter_table::EpCounters,
        evd::{Evd, Event, Transfer},
        handle::{Locked, Use},
    },
    queue::{Marks, Record},
    runtime::cancellation,
    spec::*,
    transport::{Operation, Remote, Request, SendFlags, Sge, total_length},
};
use std::{
    mem,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

/// How long a wait for a send queue slot yields before it sleeps. No sleep is shorter than this.
const YIELDING: Duration = Duration::from_micros(100);

/// A request as the program gives it.
#[derive(Clone, Copy)]
pub struct Post<'a> {
    pub operation: Operation,
    pub segments: &'a [Sge],
    pub remote: Remote,
    pub cookie: u64,
    pub flags: DAT_COMPLETION_FLAGS,
}

impl Post<'_> {
    /// Records the request in `slot`, and posts it. Every request of
    /// the program's comes through here. It is inlined into the exports, where the opcode is a
    /// constant, so the compiler drops the code for all others.
    #[inline(always)]
    pub(super) fn submit(
        self,
        length: u32,
        slot: FreeSlot<'_>,
        qp: &mut impl Target,
        counters: &Arc<EpCounters>,
    ) -> Result<()> {
        let Self { operation, segments, remote, cookie, .. } = self;
        let kind = dat_operation(operation);
        let treatment = slot.treatment(self.flags);
        let mut marks = treatment.marks;
        let mut flags = treatment.flags;
        match operation {
            Operation::Send | Operation::SendImmediate(_) | Operation::Write | Operation::Read => {}
            // An earlier RDMA read through the rkey that it invalidates may be retransmitted.
            Operation::SendInvalidate(_) => flags |= SendFlags::FENCED,
            // The completion releases the ranges that the bind holds.
            Operation::Bind(_) => {
                flags |= SendFlags::SIGNALLED;
                marks |= Marks::OTHER_EVENT;
            }
            _ => marks |= Marks::OTHER_EVENT,
        }
        slot.post(
            Record { cookie, length, operation: kind as u16, marks },
            #[inline(always)]
            |id| qp.post_request(&Request { id, operation, segments, length, remote, flags }),
        )?;
        counters.note_request(kind, length);
        Ok(())
    }
}

/// A receive as the program gives it, apart from its SGEs.
#[derive(Clone, Copy)]
pub struct Receive {
    pub cookie: u64,
    pub flags: DAT_COMPLETION_FLAGS,
}

impl Receive {
    /// Records the receive in `slot`, and posts it.
    #[inline(always)]
    pub(super) fn submit(
        self,
        segments: &[Sge],
        slot: FreeSlot<'_>,
        qp: &mut impl Target,
    ) -> Result<()> {
        let marks = slot.treatment(self.flags).marks;
        let operation = DAT_DTO_RECEIVE as u16;
        slot.post(
            Record { cookie: self.cookie, length: 0, operation, marks },
            #[inline(always)]
            |id| qp.post_receive(id, segments),
        )
    }
}

/// Receives that were posted before the EP had a QP.
#[derive(Default)]
pub(super) struct EarlyReceives {
    /// In the order of posting. Their SGEs lie end to end in `segments`.
    receives: Vec<EarlyReceive>,
    segments: Vec<Sge>,
}

struct EarlyReceive {
    receive: Receive,
    segment_count: usize,
}

impl EarlyReceives {
    pub fn len(&self) -> usize {
        self.receives.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (Receive, &[Sge])> {
        self.receives.iter().scan(0, |end, early| {
            let start = *end;
            *end += early.segment_count;
            Some((early.receive, &self.segments[start..*end]))
        })
    }

    pub fn fit(&self, attributes: &Attributes) -> bool {
        self.len() <= attributes.max_recv_dtos as usize
            && self
                .receives
                .iter()
                .all(|receive| receive.segment_count <= attributes.max_recv_iov as usize)
    }
}

#[inline]
fn dat_operation(operation: Operation) -> DAT_DTOS {
    match operation {
        Operation::Send | Operation::SendImmediate(_) | Operation::SendInvalidate(_) => {
            DAT_DTO_SEND
        }
        Operation::Datagram => DAT_IB_DTO_SEND_UD,
        Operation::Bind(_) => DAT_DTO_BIND_MW,
        Operation::Write => DAT_DTO_RDMA_WRITE,
        Operation::Read => DAT_DTO_RDMA_READ,
        Operation::WriteImmediate(_) => DAT_IB_DTO_RDMA_WRITE_IMMED,
        Operation::FetchAdd(_) => DAT_IB_DTO_FETCH_ADD,
        Operation::CompareSwap { .. } => DAT_IB_DTO_CMP_SWAP,
    }
}

#[cold]
fn queue_full(attribute: &str, depth: DAT_COUNT) -> Error {
    error!(
        DAT_INSUFFICIENT_RESOURCES,
        DAT_RESOURCE_MEMORY,
        "all {depth} slots are taken; dequeue completions, or raise {attribute}"
    )
}

/// Returns a direction's EVD, without which nothing can be posted in that direction.
fn required(evd: Option<&Use<Evd>>, subtype: DAT_RETURN_SUBTYPE) -> Result<&Use<Evd>> {
    evd.ok_or_else(|| error!(DAT_INVALID_STATE, subtype, "the EP has no EVD for this direction"))
}

impl Ep {
    /// Whether the EP has an RC QP on verbs, and no multipath.
    #[inline(always)]
    pub fn is_plain_on_verbs(&self) -> bool {
        matches!(self.active, Some(ActiveConnection { qp: Some(Qp::Verbs(..)), .. }))
    }

    /// Posts to the send queue. It holds off `pthread_cancel` where it has to.
    #[inline(always)]
    pub fn post_request<T: Target>(mut ep: Locked<Self>, post: Post<'_>) -> Result<()> {
        let Self { active, counters, .. } = &mut *ep;
        if let Some(ActiveConnection { qp: Some(qp), requests, .. }) = active
            && let Some(qp) = T::of(qp)
            && let Some(slot) = requests.slot_below_limit()
            && let Some(length) = total_length(post.segments)
        {
            return post.submit(length, slot, qp, counters);
        }
        // The copy keeps `post` out of memory on the path above.
        Self::post_request_with_checks(ep, &{ post })
    }

    /// Posts on an EP that is not connected, or whose send queue is full.
    #[cold]
    #[inline(never)]
    fn post_request_with_checks(ep: Locked<Self>, post: &Post<'_>) -> Result<()> {
        let _postponed = cancellation::postpone();
        let length = total_length(post.segments)
            .ok_or_else(|| error!(DAT_LENGTH_ERROR, DAT_NO_SUBTYPE, "a message is below 4 GiB"))?;
        let is_datagram = post.operation == Operation::Datagram;
        let mut ep =
            if is_datagram || !ep.is_datagram() { Self::await_slot(ep, post.flags)? } else { ep };
        let Self { active, state, counters, .. } = &mut *ep;
        if let Some(ActiveConnection { qp: Some(qp), requests, .. }) = active
            && (*state == DAT_EP_STATE_CONNECTED || is_datagram)
            && let Some(slot) = requests.free_slot()
        {
            return post.submit(length, slot, qp, counters);
        }
        ep.post_request_unconnected(post.cookie, dat_operation(post.operation), length)
    }

    /// Waits for a free send queue slot. If the EP is connected when this succeeds, it has one.
    pub fn await_slot(mut ep: Locked<Self>, flags: DAT_COMPLETION_FLAGS) -> Result<Locked<Self>> {
        // Each step may unlock the EP, and so undo the other.
        loop {
            ep = Self::settle(ep)?;
            let takes_posts = ep.state == DAT_EP_STATE_CONNECTED || ep.is_datagram();
            if !takes_posts || ep.active.as_ref().is_none_or(|active| !active.requests.is_full()) {
                return Ok(ep);
            }
            ep = Self::make_room(ep, flags)?;
        }
    }

    /// Waits up to `slot_wait` for a send queue slot, because a program that suppresses its
    /// completions cannot know when slots are free. After one wait in vain, posts fail at once
    /// until one succeeds: the peer may be waiting for this very thread.
    #[cold]
    fn make_room(mut ep: Locked<Self>, flags: DAT_COMPLETION_FLAGS) -> Result<Locked<Self>> {
        required(ep.resources.request_evd.as_ref(), DAT_INVALID_STATE_EP_EVD_REQUEST)?;
        // A proxy agent runs on the reactor, which may be what the slots are waiting for.
        let timeout =
            if ep.ia.reactor.is_this_thread() { Duration::ZERO } else { ep.ia.settings.slot_wait };
        let start = Instant::now();
        let handle = ep.handle;
        while (ep.state == DAT_EP_STATE_CONNECTED || ep.is_datagram())
            && let Some(ActiveConnection { requests, .. }) = &mut ep.active
        {
            let has_internal_signal = requests.has_internal_signal();
            if has_internal_signal || flags & DAT_COMPLETION_SUPPRESS_FLAG != 0 {
                requests.reclaim();
            }
            if !requests.is_full() {
                break;
            } else if !has_internal_signal || start.elapsed() >= timeout || requests.is_stalled() {
                requests.note_stall();
                return Err(queue_full("max_request_dtos", ep.attributes.max_request_dtos));
            }
            drop(ep);
            match start.elapsed() {
                waited if waited < YIELDING => thread::yield_now(),
                waited => thread::sleep(waited / 8),
            }
            ep = handle.lock()?;
        }
        Ok(ep)
    }

    #[cold]
    fn post_request_unconnected(
        &mut self,
        cookie: u64,
        operation: DAT_DTOS,
        length: u32,
    ) -> Result<()> {
        let flush =
            Event::Transfer(Transfer::flushed(self.handle.untyped(), cookie, operation, length));
        match &mut self.active {
            // Stock's EP would be disconnected by now, and would accept the post and flush it.
            Some(active) if self.state == DAT_EP_STATE_DISCONNECT_PENDING => {
                if !active.requests.flush_at_end(flush) {
                    return Err(queue_full("max_request_dtos", self.attributes.max_request_dtos));
                }
            }
            _ => flush_at_once(self.evd_for_flush()?, flush)?,
        }
        self.counters.note_request(operation, length);
        Ok(())
    }

    /// The EVD on which to flush a request of a disconnected EP. Any other state is an error.
    pub(super) fn evd_for_flush(&self) -> Result<&Use<Evd>> {
        let evd = required(self.resources.request_evd.as_ref(), DAT_INVALID_STATE_EP_EVD_REQUEST)?;
        ensure!(
            self.state == DAT_EP_STATE_DISCONNECTED,
            DAT_INVALID_STATE,
            DAT_INVALID_STATE_EP_UNCONNECTED,
            "the EP is in {}; post between its ESTABLISHED event and its disconnect",
            EP_STATE_NAMES.name(self.state)
        );
        Ok(evd)
    }

    /// Posts to the receive queue. It holds off `pthread_cancel` where it has to.
    #[inline(always)]
    pub fn post_receive<T: Target>(
        mut ep: Locked<Self>,
        segments: &[Sge],
        receive: Receive,
    ) -> Result<()> {
        if let Some(ActiveConnection { qp: Some(qp), receives, .. }) = &mut ep.active
            && let Some(qp) = T::of(qp)
            && let Some(slot) = receives.slot_below_limit()
        {
            receive.submit(segments, slot, qp)?;
            ep.count_receive(segments);
            return Ok(());
        }
        Self::post_receive_with_checks(ep, segments, receive)
    }

    #[inline(always)]
    fn count_receive(&self, segments: &[Sge]) {
        self.counters.add_transfer(DCNT_EP_POST_RECV, total_length(segments).unwrap_or(u32::MAX));
    }

    /// Posts on an EP that has no QP, or whose receive queue is full or has reached a watermark.
    #[cold]
    #[inline(never)]
    fn post_receive_with_checks(
        ep: Locked<Self>,
        segments: &[Sge],
        receive: Receive,
    ) -> Result<()> {
        let _postponed = cancellation::postpone();
        let mut ep = Self::settle(ep)?;
        if let Some(ActiveConnection { qp: Some(qp), receives, .. }) = &mut ep.active
            && let Some(slot) = receives.free_slot()
        {
            receive.submit(segments, slot, qp)?;
        } else {
            ep.post_receive_unconnected(segments, receive)?;
        }
        ep.count_receive(segments);
        ep.check_watermarks();
        Ok(())
    }

    fn post_receive_unconnected(&mut self, segments: &[Sge], receive: Receive) -> Result<()> {
        ensure!(
            self.srq_ref.is_none(),
            DAT_INVALID_STATE,
            DAT_INVALID_STATE_SRQ_IN_USE,
            "the EP takes its receives from an SRQ; use dat_srq_post_recv"
        );
        let evd = required(self.resources.receive_evd.as_ref(), DAT_INVALID_STATE_EP_EVD_RECV)?;
        if self.state == DAT_EP_STATE_DISCONNECTED {
            let transfer =
                Transfer::flushed(self.handle.untyped(), receive.cookie, DAT_DTO_RECEIVE, 0);
            return flush_at_once(evd, Event::Transfer(transfer));
        }
        let Attributes { max_recv_dtos, max_recv_iov, .. } = self.attributes;
        if self.active.as_ref().is_some_and(|active| active.qp.is_some())
            || self.early_receives.len() >= max_recv_dtos as usize
        {
            return Err(queue_full("max_recv_dtos", max_recv_dtos));
        }
        if segments.len() > max_recv_iov as usize {
            let cause = format_args!("max_recv_iov allows {max_recv_iov} segments");
            return Err(
                Error::new(DAT_INVALID_PARAMETER, DAT_NO_SUBTYPE, cause).without_class_bit()
            );
        }
        self.early_receives.receives.push(EarlyReceive { receive, segment_count: segments.len() });
        self.early_receives.segments.extend(segments);
        Ok(())
    }

    pub(super) fn flush_early_receives(&mut self) {
        let early = mem::take(&mut self.early_receives);
        if let Some(mut evd) = self.resources.receive_evd.as_ref().and_then(|evd| evd.handle.find())
        {
            for (receive, _) in early.iter() {
                let transfer =
                    Transfer::flushed(self.handle.untyped(), receive.cookie, DAT_DTO_RECEIVE, 0);
                evd.push(Event::Transfer(transfer));
            }
        }
    }

    /// Refuses an operation that the adapter lacks.
    pub fn check_offered(&self, operation: Operation) -> Result<()> {
        let info = self.ia.adapter.info();
        let is_offered = match operation {
            Operation::WriteImmediate(_) => info.has_immediate,
            Operation::SendInvalidate(_) => info.can_invalidate,
            _ => info.has_atomics,
        };
        ensure!(
            is_offered,
            DAT_MODEL_NOT_SUPPORTED,
            DAT_NO_SUBTYPE,
            "{} cannot do {operation:?}",
            info.device
        );
        Ok(())
    }
}

/// Queues the flushed completion of a post on a disconnected EP. The post itself succeeds.
pub(super) fn flush_at_once(evd: &Use<Evd>, event: Event) -> Result<()> {
    let mut evd = evd.handle.lock()?;
    ensure!(
        !evd.is_overrun(),
        DAT_INSUFFICIENT_RESOURCES,
        DAT_RESOURCE_MEMORY,
        "the EP is disconnected, and its flushed completions are not being dequeued"
    );
    evd.push(event);
    Ok(())
}
