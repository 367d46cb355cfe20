//! Posting work requests: sends, RDMA operations and receives.
//!
//! Each is recorded in the EP's `WorkQueue` and then handed to the transport. A post on a
//! disconnected EP is flushed at once, and a receive that comes before the QP exists is queued.

use super::{Attributes, Ep, active::ActiveConnection, work_queue::WorkQueue};
use crate::{
    dat::{
        Error, Result,
        counter_table::EpCounters,
        evd::{Evd, Event, Record, Transfer},
        handle::{Locked, Use},
    },
    runtime::cancellation,
    spec::*,
    transport::{self, Operation, Remote, Request, Sge, total_length},
};
use std::{
    mem, thread,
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
    /// Records the request in `work_queue`, which must have room, and has `post` hand it to the
    /// transport.
    #[inline(always)]
    pub(super) fn submit(
        self,
        length: u32,
        work_queue: &mut WorkQueue,
        counters: &EpCounters,
        post: impl FnOnce(&Request<'_>) -> transport::Result<()>,
    ) -> Result<()> {
        let Self { operation, segments, remote, cookie, flags } = self;
        let kind = dat_operation(operation);
        let (signalled, record_flags) = work_queue.signalling(flags);
        let signalled = signalled || kind == DAT_DTO_BIND_MW;
        // A send with invalidate is always fenced: an earlier RDMA read through the rkey that it
        // invalidates may have to be retransmitted.
        let fenced = flags & DAT_COMPLETION_BARRIER_FENCE_FLAG != 0
            || matches!(operation, Operation::SendInvalidate(_));
        let solicited = flags & DAT_COMPLETION_SOLICITED_WAIT_FLAG != 0;
        work_queue.post(
            Record { cookie, length, operation: kind | record_flags },
            #[inline(always)]
            |id| {
                post(&Request {
                    id,
                    operation,
                    segments,
                    length,
                    remote,
                    signalled,
                    fenced,
                    solicited,
                })
            },
        )?;
        work_queue.note_request(flags);
        counters.note_request(kind, length);
        Ok(())
    }
}

/// Receives that were posted before the EP had a QP.
#[derive(Default)]
pub(super) struct EarlyReceives {
    /// In the order of posting. Their SGEs lie end to end in `segments`.
    receives: Vec<EarlyReceive>,
    segments: Vec<Sge>,
}

pub(super) struct EarlyReceive {
    pub cookie: u64,
    pub flags: DAT_COMPLETION_FLAGS,
    segment_count: usize,
}

impl EarlyReceives {
    pub fn len(&self) -> usize {
        self.receives.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&EarlyReceive, &[Sge])> {
        self.receives.iter().scan(0, |end, receive| {
            let start = *end;
            *end += receive.segment_count;
            Some((receive, &self.segments[start..*end]))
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
    /// The fast path of `post_request`: one SGE, and default or suppress flags. If this returns
    /// false, nothing was posted, and the caller must call `post_request`, which reports any error.
    #[inline(always)]
    pub fn post_express(&mut self, post: Post<'_>) -> bool {
        let (Some(ActiveConnection { express: Some(express), requests, .. }), [only]) =
            (&mut self.active, post.segments)
        else {
            return false;
        };
        let length = only.length();
        let counters = &self.counters;
        if requests.is_full() {
            return false;
        }
        // Each arm has constant flags, so that the compiler folds away the tests on them.
        match post.flags {
            flags @ DAT_COMPLETION_DEFAULT_FLAG => Post { flags, ..post }
                .submit(
                    length,
                    requests,
                    counters,
                    #[inline(always)]
                    |request| express.post_request(request),
                )
                .is_ok(),
            flags @ DAT_COMPLETION_SUPPRESS_FLAG => Post { flags, ..post }
                .submit(
                    length,
                    requests,
                    counters,
                    #[inline(always)]
                    |request| express.post_request(request),
                )
                .is_ok(),
            _ => false,
        }
    }

    #[inline(always)]
    pub fn post_request(mut ep: Locked<Self>, post: Post<'_>) -> Result<()> {
        let length = total_length(post.segments)
            .ok_or_else(|| error!(DAT_LENGTH_ERROR, DAT_NO_SUBTYPE, "a message is below 4 GiB"))?;
        loop {
            let Self { active, state, counters, .. } = &mut *ep;
            let is_datagram = matches!(post.operation, Operation::Datagram) && active.is_some();
            if *state != DAT_EP_STATE_CONNECTED && !is_datagram {
                return ep.post_request_unconnected(
                    post.cookie,
                    dat_operation(post.operation),
                    length,
                );
            } else if let Some(ActiveConnection { connection: Some(connection), requests, .. }) =
                active
                && !requests.is_full()
            {
                return post.submit(length, requests, counters, |request| {
                    connection.post_request(request)
                });
            }
            ep = Self::make_room(ep, post.flags)?;
        }
    }

    /// Waits for a free send queue slot. If the EP is connected when this succeeds, it has one.
    pub fn await_slot(ep: Locked<Self>, flags: DAT_COMPLETION_FLAGS) -> Result<Locked<Self>> {
        let is_full = ep.active.as_ref().is_some_and(|active| active.requests.is_full());
        if is_full { Self::make_room(ep, flags) } else { Ok(ep) }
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
            if requests.has_internal_signal() || flags & DAT_COMPLETION_SUPPRESS_FLAG != 0 {
                requests.reclaim();
            }
            if !requests.is_full() {
                break;
            } else if !requests.has_internal_signal()
                || start.elapsed() >= timeout
                || requests.is_stalled()
            {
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
        let flush = Event::Transfer(Transfer::flushed(self.handle, cookie, operation, length));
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

    #[inline]
    pub fn post_receive(
        &mut self,
        segments: &[Sge],
        cookie: u64,
        flags: DAT_COMPLETION_FLAGS,
    ) -> Result<()> {
        match &mut self.active {
            Some(ActiveConnection { express: Some(express), receives, .. })
                if receives.is_below_watermarks() =>
            {
                let record = receives.receive_record(cookie, flags);
                receives.post(record, |id| express.post_receive(id, segments))
            }
            _ => self.post_receive_in_general(segments, cookie, flags),
        }?;
        self.counters.add_transfer(DCNT_EP_POST_RECV, total_length(segments).unwrap_or(u32::MAX));
        Ok(())
    }

    #[inline(never)]
    fn post_receive_in_general(
        &mut self,
        segments: &[Sge],
        cookie: u64,
        flags: DAT_COMPLETION_FLAGS,
    ) -> Result<()> {
        let _postponed = cancellation::postpone();
        let is_watched =
            self.active.as_ref().is_none_or(|active| !active.receives.is_below_watermarks());
        match &mut self.active {
            Some(ActiveConnection { connection: Some(connection), receives, .. })
                if !receives.is_full() =>
            {
                receives.post(receives.receive_record(cookie, flags), |id| {
                    connection.post_receive(id, segments)
                })
            }
            _ => self.post_receive_unconnected(segments, cookie, flags),
        }?;
        if is_watched {
            self.check_watermarks();
        }
        Ok(())
    }

    fn post_receive_unconnected(
        &mut self,
        segments: &[Sge],
        cookie: u64,
        flags: DAT_COMPLETION_FLAGS,
    ) -> Result<()> {
        ensure!(
            self.srq_ref.is_none(),
            DAT_INVALID_STATE,
            DAT_INVALID_STATE_SRQ_IN_USE,
            "the EP takes its receives from an SRQ; use dat_srq_post_recv"
        );
        let evd = required(self.resources.receive_evd.as_ref(), DAT_INVALID_STATE_EP_EVD_RECV)?;
        if self.state == DAT_EP_STATE_DISCONNECTED {
            let transfer = Transfer::flushed(self.handle, cookie, DAT_DTO_RECEIVE, 0);
            return flush_at_once(evd, Event::Transfer(transfer));
        }
        let Attributes { max_recv_dtos, max_recv_iov, .. } = self.attributes;
        if self.active.as_ref().is_some_and(|active| active.connection.is_some())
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
        self.early_receives.receives.push(EarlyReceive {
            cookie,
            flags,
            segment_count: segments.len(),
        });
        self.early_receives.segments.extend(segments);
        Ok(())
    }

    pub(super) fn flush_early_receives(&mut self) {
        let early = mem::take(&mut self.early_receives);
        if let Some(mut evd) = self.resources.receive_evd.as_ref().and_then(|evd| evd.handle.find())
        {
            for receive in &early.receives {
                let transfer = Transfer::flushed(self.handle, receive.cookie, DAT_DTO_RECEIVE, 0);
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
