//! Completion queues: creating, polling and arming a CQ.
//!
//! Every CQ has its own completion channel, so the channel's descriptor stands for that CQ alone.

use super::{
    Raw, check,
    device::{Device, Subject, Subscription},
    domain::locked_memory_advice,
    log_failure, set_nonblocking,
};
use crate::transport::{self, BATCH, Batch, Fault, Observer, Result, Wake, downcast};
use rdma_sys::*;
use std::{
    os::fd::{AsFd, BorrowedFd},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

struct Channel {
    raw: Raw<ibv_comp_channel>,
    device: Arc<Device>,
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the channel's only CQ has been destroyed, or was never created.
        let code = unsafe { ibv_destroy_comp_channel(self.raw.get()) };
        if code == libc::EBUSY && self.device.has_failed() {
            // SAFETY: the channel still exists and owns the descriptor, but is never used again.
            // libibverbs cannot destroy a CQ of a removed device, and so would keep this for ever.
            unsafe { libc::close((*self.raw.get()).fd) };
        } else {
            log_failure(code, "destroy a completion channel");
        }
    }
}

pub struct CompletionQueue {
    pub raw: Raw<ibv_cq>,
    /// Set by `IBV_EVENT_CQ_ERR`.
    pub has_overflowed: Arc<AtomicBool>,
    /// Whether the CQ is armed for solicited completions only.
    pub is_solicited_only: bool,
    overflow: Option<Subscription>,
    channel: Channel,
}

impl CompletionQueue {
    /// Creates a CQ that is only polled, and whose overflow is reported to nobody.
    pub fn unwatched(device: &Arc<Device>, depth: u32) -> Result<Self> {
        Self::new(device, depth, 0, Wake::Any, Arc::new(drop))
    }

    pub fn new(
        device: &Arc<Device>,
        depth: u32,
        vector: u32,
        wake: Wake,
        on_overflow: Observer<()>,
    ) -> Result<Self> {
        // SAFETY: the context is open.
        let raw = unsafe { ibv_create_comp_channel(device.context()) };
        let raw = Raw::created(raw, "create a completion channel")?;
        let channel = Channel { raw, device: device.clone() };
        // SAFETY: the context and the channel are open.
        let raw = unsafe {
            ibv_create_cq(
                device.context(),
                depth as _,
                ptr::null_mut(),
                channel.raw.get(),
                vector as _,
            )
        };
        let raw = Raw::created(raw, format_args!("create a completion queue of {depth}"))
            .map_err(|error| error.with_advice(Fault::NoResources, locked_memory_advice()))?;
        let has_overflowed = Arc::new(AtomicBool::new(false));
        let reactor = device.reactor.clone();
        let flag = has_overflowed.clone();
        let overflow = device.subscribe(Subject::Object(raw.get() as usize), move |_| {
            flag.store(true, Relaxed);
            let on_overflow = on_overflow.clone();
            reactor.defer(move || on_overflow(()));
        });
        let is_solicited_only = wake == Wake::Solicited;
        let queue =
            Self { raw, has_overflowed, is_solicited_only, overflow: Some(overflow), channel };
        set_nonblocking(queue.as_fd())?;
        Ok(queue)
    }
}

impl transport::CompletionQueue for CompletionQueue {
    fn poll(&self, batch: &mut Batch) -> usize {
        // SAFETY: `self` owns the CQ.
        let count = unsafe { poll(self.raw.get(), batch) }.unwrap_or(0);
        if self.is_solicited_only {
            for cqe in batch.iter_mut().take(count) {
                cqe.mark_quiet();
            }
        }
        count
    }

    fn arm(&self) -> bool {
        let mut queue = ptr::null_mut();
        let mut context = ptr::null_mut();
        // SAFETY: the completion channel is open, and both outputs are writable.
        let code = unsafe { ibv_get_cq_event(self.channel.raw.get(), &mut queue, &mut context) };
        let has_fired = code == 0;
        if has_fired {
            // SAFETY: `queue` is this CQ, the only one on the channel. Acknowledging each event at
            // once means that `ibv_destroy_cq` never waits.
            unsafe { ibv_ack_cq_events(queue, 1) };
        }
        // SAFETY: `self` owns the CQ.
        let code = unsafe { ibv_req_notify_cq(self.raw.get(), self.is_solicited_only.into()) };
        log_failure(code, "arm a completion queue");
        has_fired && self.is_solicited_only
    }

    fn grow(&self, depth: u32) -> Result<()> {
        // SAFETY: `self` owns the CQ.
        check(unsafe { ibv_resize_cq(self.raw.get(), depth as _) }, "enlarge a completion queue")
    }
}

/// The number of completions, if there are any. A polling error counts as none: a failed CQ is
/// reported by an asynchronous event.
///
/// # Safety
/// The CQ must be alive.
#[inline(always)]
unsafe fn poll(queue: *mut ibv_cq, batch: &mut Batch) -> Option<usize> {
    // SAFETY: the CQ keeps its context open, and libibverbs leaves none of its operations null.
    // This is `ibv_poll_cq`, without the test for null that the bindings add.
    let poll_cq = unsafe { (*(*queue).context).ops.poll_cq.unwrap_unchecked() };
    // SAFETY: `batch` has room for `BATCH` entries in the layout of `ibv_wc`, and any bits are a
    // valid `Cqe`.
    let count = unsafe { poll_cq(queue, BATCH as _, batch.as_mut_ptr().cast()) };
    (count > 0).then_some(count as usize)
}

/// Polls a verbs CQ without dynamic dispatch.
pub struct Poller {
    raw: Raw<ibv_cq>,
    _queue: Arc<dyn transport::CompletionQueue>,
}

impl Poller {
    /// `None` for another transport's CQ, and for one whose completions must be marked as quiet.
    pub fn new(queue: &Arc<dyn transport::CompletionQueue>) -> Option<Self> {
        let plain = downcast::<CompletionQueue>(&**queue).ok().filter(|cq| !cq.is_solicited_only);
        Some(Self { raw: plain?.raw, _queue: queue.clone() })
    }

    #[inline(always)]
    pub fn poll(&self, batch: &mut Batch) -> Option<usize> {
        // SAFETY: `self._queue` keeps the CQ alive.
        unsafe { poll(self.raw.get(), batch) }
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw.get()).fd) }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // Unsubscribe first: the subscription is keyed by the CQ's address, which a new CQ may
        // reuse.
        self.overflow = None;
        // SAFETY: every QP that used the CQ held a reference to it, so all are destroyed.
        log_failure(unsafe { ibv_destroy_cq(self.raw.get()) }, "destroy a completion queue");
    }
}
