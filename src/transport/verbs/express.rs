//! Posting and polling with no call through the transport's traits. These are inlined into the
//! exports, where the kind of operation is a constant.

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

/// Does what its connection's methods of the same names do. It must not outlive the connection.
pub struct ExpressConnection {
    queue_pair: RcQueuePair,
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

pub struct ExpressQueue {
    queue: Arc<CompletionQueue>,
    entries: Box<[MaybeUninit<ibv_wc>; BATCH]>,
    count: usize,
}

impl ExpressQueue {
    pub fn of(queue: &Arc<dyn crate::transport::CompletionQueue>) -> Option<Self> {
        let queue = (queue.clone() as Arc<dyn std::any::Any + Send + Sync>).downcast().ok()?;
        Some(Self { queue, entries: Box::new([const { MaybeUninit::uninit() }; BATCH]), count: 0 })
    }

    /// Takes a batch from the queue, and says whether there was any.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        let entries = self.entries.as_mut_ptr().cast();
        // SAFETY: the queue is alive, and there is room for `BATCH` entries.
        let count = unsafe { ibv_poll_cq(self.queue.raw.get(), BATCH as _, entries) };
        if count > 0 {
            self.count = count as usize;
        }
        count > 0
    }

    /// The batch that the last poll has brought.
    #[inline(always)]
    pub fn completions(&mut self) -> impl ExactSizeIterator<Item = Entry<'_>> {
        let is_quiet = self.queue.is_solicited_only;
        self.entries[..std::mem::take(&mut self.count)]
            .iter()
            .map(move |raw| Entry { raw, is_quiet })
    }
}

/// A completion whose fields are translated only where they are used.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    raw: &'a MaybeUninit<ibv_wc>,
    is_quiet: bool,
}

impl From<Entry<'_>> for Completion {
    #[inline(always)]
    fn from(entry: Entry<'_>) -> Self {
        // SAFETY: only entries that the driver has written are handed out.
        unsafe { translate(entry.raw.as_ptr(), entry.is_quiet) }
    }
}
