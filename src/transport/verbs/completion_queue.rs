//! Completion queues: polling and arming a CQ, and translating each `ibv_wc` to a `Completion`.
//!
//! Every CQ has its own completion channel, so the channel's descriptor stands for that CQ alone.

use super::{
    Raw, check,
    device::{Device, Subject, Subscription},
    domain::locked_memory_advice,
    log_failure, set_nonblocking,
};
use crate::transport::{
    self, Arrival, BATCH, Batch, Completion, Fault, Observer, Result, Status, Wake,
};
use rdma_sys::{ibv_wc_status::*, *};
use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

/// The `wc_flags` that mark a send with invalidate. Software drivers pass on the kernel's
/// `IB_WC_WITH_INVALIDATE` unchanged, and in libibverbs that bit is `IBV_WC_IP_CSUM_OK`. An RC QP
/// never reports a checksum, so the bit is unambiguous.
const INVALIDATED: u32 = ibv_wc_flags::IBV_WC_WITH_INV.0 | ibv_wc_flags::IBV_WC_IP_CSUM_OK.0;

struct Channel {
    raw: Raw<ibv_comp_channel>,
    _device: Arc<Device>,
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the channel's only CQ has been destroyed, or was never created.
        let code = unsafe { ibv_destroy_comp_channel(self.raw.get()) };
        log_failure(code, "destroy a completion channel");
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
        let channel = Channel { raw, _device: device.clone() };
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
        let mut entries = [const { MaybeUninit::<ibv_wc>::uninit() }; BATCH];
        // SAFETY: `self` owns the CQ, and `entries` has room for `BATCH` completions.
        let count = unsafe { ibv_poll_cq(self.raw.get(), BATCH as _, entries.as_mut_ptr().cast()) };
        // A polling error is ignored here: a failed CQ is reported by an asynchronous event.
        let Ok(count @ 1..) = usize::try_from(count) else { return 0 };
        for (completion, entry) in batch.iter_mut().zip(&entries).take(count) {
            // SAFETY: `ibv_poll_cq` has written the first `count` entries.
            *completion = unsafe { translate(entry.as_ptr(), self.is_solicited_only) };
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

/// Translates a work completion. `is_quiet` is copied to the result of a successful receive.
///
/// # Safety
/// `ibv_poll_cq` must have written `entry`. Fields that verbs leaves undefined for its status and
/// opcode may be uninitialised: they are not read.
#[inline(always)]
pub unsafe fn translate(entry: *const ibv_wc, is_quiet: bool) -> Completion {
    // SAFETY: every work completion has `wr_id`.
    let id = unsafe { (*entry).wr_id };
    // SAFETY: every work completion has `qp_num`.
    let connection = unsafe { (*entry).qp_num };
    let mut completion = Completion { id, connection, ..Default::default() };
    // SAFETY: every work completion has `status`.
    let status = unsafe { (*entry).status };
    if status != IBV_WC_SUCCESS {
        completion.status = failure(status);
        return completion;
    }
    // SAFETY: a successful work completion has `opcode`.
    let opcode = unsafe { (*entry).opcode };
    if opcode & ibv_wc_opcode::IBV_WC_RECV != 0 {
        // SAFETY: a successful receive has `byte_len`.
        completion.length = unsafe { (*entry).byte_len };
        completion.is_quiet = is_quiet;
        // SAFETY: a successful receive has `wc_flags`.
        let flags = unsafe { (*entry).wc_flags } & (ibv_wc_flags::IBV_WC_WITH_IMM.0 | INVALIDATED);
        if flags != 0 {
            // SAFETY: the flags say that the union holds immediate data or an invalidated rkey.
            completion.immediate = unsafe { (*entry).imm_data_invalidated_rkey_union.imm_data };
            completion.arrival = match opcode {
                _ if flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 == 0 => Arrival::SendInvalidate,
                ibv_wc_opcode::IBV_WC_RECV => Arrival::SendImmediate,
                _ => Arrival::WriteImmediate,
            };
        }
    }
    completion
}

#[inline]
fn failure(status: ibv_wc_status::Type) -> Status {
    match status {
        IBV_WC_WR_FLUSH_ERR => Status::Flushed,
        IBV_WC_LOC_LEN_ERR => Status::LocalLength,
        IBV_WC_LOC_QP_OP_ERR => Status::LocalOperation,
        IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR | IBV_WC_LOC_RDD_VIOL_ERR => {
            Status::LocalProtection
        }
        IBV_WC_MW_BIND_ERR => Status::BindFailed,
        IBV_WC_BAD_RESP_ERR => Status::BadResponse,
        IBV_WC_REM_ACCESS_ERR => Status::RemoteAccess,
        IBV_WC_REM_INV_REQ_ERR
        | IBV_WC_REM_OP_ERR
        | IBV_WC_REM_INV_RD_REQ_ERR
        | IBV_WC_REM_ABORT_ERR => Status::RemoteOperation,
        IBV_WC_RNR_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR => Status::ReceiverNotReady,
        _ => Status::Transport,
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
