//! Posting to an RC QP without dynamic dispatch.
//!
//! These functions are inlined into the exported DAT calls, where the opcode is a constant, so the
//! compiler drops the code for all other opcodes.

use super::{
    Raw,
    queue_pair::{
        RcQueuePair, check_posted_request, empty_send_wr, fill_send_wr, post_recv, post_send,
    },
};
use crate::{
    runtime::cancellation,
    transport::{Request, Result, Sge},
};
use rdma_sys::{ibv_qp, ibv_send_wr};

/// Posts to one QP, and keeps it alive. It reuses one `ibv_send_wr`, so that a post writes only the
/// fields that change.
pub struct Poster {
    work: ibv_send_wr,
    raw: Raw<ibv_qp>,
    max_inline: u32,
    /// Whether `ibv_post_send` may make a system call, at which the thread could be cancelled.
    may_enter_the_kernel: bool,
    queue_pair: RcQueuePair,
}

// SAFETY: the only pointer in `work` is to an SGE list, and each post sets it before it is read.
unsafe impl Send for Poster {}

impl Poster {
    pub(super) fn new(queue_pair: &RcQueuePair) -> Self {
        Self {
            work: empty_send_wr(),
            raw: queue_pair.raw,
            max_inline: queue_pair.max_inline,
            may_enter_the_kernel: !queue_pair.domain.device.posts_in_user_space,
            queue_pair: queue_pair.clone(),
        }
    }

    /// Posts `request`, inline if it is short enough. It must not bind a memory window.
    #[inline(always)]
    pub fn post_request(&mut self, request: &Request<'_>) -> Result<()> {
        self.post(request, request.fits_inline(self.max_inline))
    }

    /// Posts `request` to a QP that is a multipath connection's path, and counts its PSNs.
    #[inline(always)]
    pub fn post_on_path(&mut self, request: &Request<'_>, is_inline: bool) -> Result<()> {
        self.post(request, is_inline)?;
        self.queue_pair.count_packets(request.operation, request.length);
        Ok(())
    }

    #[inline(always)]
    fn post(&mut self, request: &Request<'_>, is_inline: bool) -> Result<()> {
        fill_send_wr(&mut self.work, request, is_inline);
        // SAFETY: `queue_pair` keeps the QP alive. The work request is from `fill_send_wr`, which
        // binds no MW, and the QP is RC.
        let post = |this: &mut Self| unsafe { post_send(this.raw, &mut this.work) };
        check_posted_request(if self.may_enter_the_kernel {
            let _postponed = cancellation::postpone();
            post(self)
        } else {
            post(self)
        })
    }

    #[inline(always)]
    pub fn post_receive(&self, id: u64, segments: &[Sge]) -> Result<()> {
        // SAFETY: `queue_pair` keeps the QP alive.
        unsafe { post_recv(self.raw, id, segments) }
    }

    /// As `Domain::load_inline`.
    #[inline(always)]
    pub fn load_inline(&self, segments: &[Sge], out: &mut [u8]) {
        super::domain::gather(segments, out);
    }
}
