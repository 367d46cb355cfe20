//! The fast path: posting to a QP and polling a CQ without dynamic dispatch.
//!
//! These functions are inlined into the exported DAT calls, where the opcode is a constant, so the
//! compiler can drop the code for all other opcodes.

use super::{
    completion_queue::{CompletionQueue, translate},
    queue_pair::RcQueuePair,
};
use crate::{
    runtime::cancellation,
    transport::{BATCH, Completion, Request, Result, Sge},
};
use rdma_sys::{ibv_poll_cq, ibv_wc};
use std::{mem::MaybeUninit, sync::Arc};

/// Posts directly to a connection's QP. It must be dropped no later than the `Connection`, since it
/// keeps the QP alive.
pub struct ExpressConnection {
    queue_pair: RcQueuePair,
    /// Whether `ibv_post_send` may make a system call, at which the thread could be cancelled.
    may_enter_the_kernel: bool,
}

impl ExpressConnection {
    pub(super) fn new(queue_pair: &RcQueuePair) -> Self {
        let may_enter_the_kernel = !queue_pair.domain.device.posts_in_user_space;
        Self { queue_pair: queue_pair.clone(), may_enter_the_kernel }
    }

    #[inline(always)]
    pub fn post_request(&self, request: &Request<'_>) -> Result<()> {
        let _postponed = self.may_enter_the_kernel.then(cancellation::postpone);
        self.queue_pair.post_request(request)
    }

    #[inline(always)]
    pub fn post_receive(&self, id: u64, segments: &[Sge]) -> Result<()> {
        self.queue_pair.post_receive(id, segments)
    }
}

/// Polls a CQ into its own array of `ibv_wc`, with no copy to a `Batch`.
pub struct ExpressQueue {
    queue: Arc<CompletionQueue>,
    entries: Box<[MaybeUninit<ibv_wc>; BATCH]>,
    /// How many of `entries` the driver has written and `completions` has not yet handed out.
    count: usize,
}

impl ExpressQueue {
    /// `None` if `queue` is not a verbs CQ.
    pub fn of(queue: &Arc<dyn crate::transport::CompletionQueue>) -> Option<Self> {
        let queue = (queue.clone() as Arc<dyn std::any::Any + Send + Sync>).downcast().ok()?;
        Some(Self { queue, entries: Box::new([const { MaybeUninit::uninit() }; BATCH]), count: 0 })
    }

    /// Polls the CQ once, and returns whether there were any work completions.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        let entries = self.entries.as_mut_ptr().cast();
        // SAFETY: `self.queue` keeps the CQ alive, and `entries` has room for `BATCH` completions.
        let count = unsafe { ibv_poll_cq(self.queue.raw.get(), BATCH as _, entries) };
        if count > 0 {
            self.count = count as usize;
        }
        count > 0
    }

    /// Takes the work completions of the last successful `poll`.
    #[inline(always)]
    pub fn completions(&mut self) -> impl ExactSizeIterator<Item = Entry<'_>> {
        let is_quiet = self.queue.is_solicited_only;
        self.entries[..std::mem::take(&mut self.count)]
            .iter()
            .map(move |raw| Entry { raw, is_quiet })
    }
}

/// An untranslated `ibv_wc`. Its conversion is inlined, so that unused fields cost nothing.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    raw: &'a MaybeUninit<ibv_wc>,
    is_quiet: bool,
}

impl From<Entry<'_>> for Completion {
    #[inline(always)]
    fn from(entry: Entry<'_>) -> Self {
        // SAFETY: `completions` makes an `Entry` only for an `ibv_wc` that the driver has written.
        unsafe { translate(entry.raw.as_ptr(), entry.is_quiet) }
    }
}
