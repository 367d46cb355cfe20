//! The `dat_ep_post_*` exports. Each posts a data transfer operation (DTO), DAT's work request.

use super::{
    arguments::{self, context_bits},
    call,
    foreign::forward,
    hot_entry,
};
use crate::{
    dat::{
        Result,
        ep::{Ep, Post},
        handle::Handle,
    },
    runtime::cancellation,
    spec::*,
    transport::{Operation, Remote, Sge},
};

#[inline(always)]
fn post(
    ep: DAT_EP_HANDLE,
    operation: Operation,
    segments: &[Sge],
    remote: Remote,
    cookie: DAT_DTO_COOKIE,
    flags: DAT_COMPLETION_FLAGS,
) -> Result<DAT_RETURN> {
    let post = Post { operation, segments, remote, cookie: context_bits(cookie), flags };
    let mut ep = Handle::<Ep>::from_raw(ep).lock()?;
    if !ep.post_express(post) {
        let _postponed = cancellation::postpone();
        Ep::post_request(ep, post)?;
    }
    Ok(DAT_SUCCESS)
}

/// Posts a receive for the peer's next send. The EP may be in any state. In this and every other
/// post, the segment list can be reused on return, but the memory that it describes must stay valid
/// until the operation completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ep_post_recv(
    ep: DAT_EP_HANDLE,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
    flags: DAT_COMPLETION_FLAGS,
) -> DAT_RETURN {
    forward!(ep_post_recv_func(ep, count, local, cookie, flags));
    hot_entry("dat_ep_post_recv", || {
        // SAFETY: `local` is null or holds `count` triplets, whose memory stays valid until the
        // operation completes.
        let segments = unsafe { arguments::segments(count, local) }?;
        Handle::<Ep>::from_raw(ep).lock()?.post_receive(segments, context_bits(cookie), flags)?;
        Ok(DAT_SUCCESS)
    })
}

/// Posts a send. If the peer has no receive posted, the send waits for one (RNR retry).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ep_post_send(
    ep: DAT_EP_HANDLE,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
    flags: DAT_COMPLETION_FLAGS,
) -> DAT_RETURN {
    forward!(ep_post_send_func(ep, count, local, cookie, flags));
    hot_entry("dat_ep_post_send", || {
        // SAFETY: `local` is null or holds `count` triplets, whose memory stays valid until the
        // operation completes.
        let segments = unsafe { arguments::segments(count, local) }?;
        post(ep, Operation::Send, segments, Remote::default(), cookie, flags)
    })
}

/// As dat_ep_post_send. If `invalidate` is true, the send also unbinds the peer's RMR whose rkey is
/// `rmr_context`. The peer must have created that RMR with dat_rmr_create_for_ep, and bound it on
/// this connection.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ep_post_send_with_invalidate(
    ep: DAT_EP_HANDLE,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
    flags: DAT_COMPLETION_FLAGS,
    invalidate: DAT_BOOLEAN,
    rmr_context: DAT_RMR_CONTEXT,
) -> DAT_RETURN {
    forward!(ep_post_send_with_invalidate_func(
        ep,
        count,
        local,
        cookie,
        flags,
        invalidate,
        rmr_context
    ));
    call("dat_ep_post_send_with_invalidate", || {
        // SAFETY: `local` is null or holds `count` triplets, whose memory stays valid until the
        // operation completes.
        let segments = unsafe { arguments::segments(count, local) }?;
        let cookie = context_bits(cookie);
        let ep = Handle::<Ep>::from_raw(ep).lock()?;
        let mut operation = Operation::Send;
        if invalidate != DAT_FALSE {
            operation = Operation::SendInvalidate(rmr_context);
            ep.check_offered(operation)?;
        }
        Ep::post_request(ep, Post { operation, segments, remote: Remote::default(), cookie, flags })
    })
}

/// Posts an RDMA write. Its length is that of the local segments; the length in `remote` is
/// ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ep_post_rdma_write(
    ep: DAT_EP_HANDLE,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
    remote: *const DAT_RMR_TRIPLET,
    flags: DAT_COMPLETION_FLAGS,
) -> DAT_RETURN {
    forward!(ep_post_rdma_write_func(ep, count, local, cookie, remote, flags));
    hot_entry("dat_ep_post_rdma_write", || {
        // SAFETY: `local` is null or holds `count` triplets, whose memory stays valid until the
        // operation completes.
        let segments = unsafe { arguments::segments(count, local) }?;
        // SAFETY: `remote` is null or readable.
        let remote = unsafe { arguments::remote(segments, remote) }?;
        post(ep, Operation::Write, segments, remote, cookie, flags)
    })
}

/// Posts an RDMA read. Its length is that of the local segments; the length in `remote` is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ep_post_rdma_read(
    ep: DAT_EP_HANDLE,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
    remote: *const DAT_RMR_TRIPLET,
    flags: DAT_COMPLETION_FLAGS,
) -> DAT_RETURN {
    forward!(ep_post_rdma_read_func(ep, count, local, cookie, remote, flags));
    hot_entry("dat_ep_post_rdma_read", || {
        // SAFETY: `local` is null or holds `count` triplets, whose memory stays valid until the
        // operation completes.
        let segments = unsafe { arguments::segments(count, local) }?;
        // SAFETY: `remote` is null or readable.
        let remote = unsafe { arguments::remote(segments, remote) }?;
        post(ep, Operation::Read, segments, remote, cookie, flags)
    })
}

/// As dat_ep_post_rdma_read, but the local buffer is named by its rkey instead of its lkey, and
/// must allow remote writes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ep_post_rdma_read_to_rmr(
    ep: DAT_EP_HANDLE,
    local: *const DAT_RMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
    remote: *const DAT_RMR_TRIPLET,
    flags: DAT_COMPLETION_FLAGS,
) -> DAT_RETURN {
    forward!(ep_post_rdma_read_to_rmr_func(ep, local, cookie, remote, flags));
    call("dat_ep_post_rdma_read_to_rmr", || {
        let ep = Handle::<Ep>::from_raw(ep).lock()?;
        // SAFETY: `local` is null or readable, and its memory stays valid until the read completes.
        let target = unsafe { arguments::read_target(local) }?;
        let segments = &[ep.read_target(target)?];
        // SAFETY: `remote` is null or readable.
        let remote = unsafe { arguments::input(remote, DAT_INVALID_ARG4) }?;
        let remote = Remote { address: remote.virtual_address, key: remote.rmr_context };
        let cookie = context_bits(cookie);
        Ep::post_request(ep, Post { operation: Operation::Read, segments, remote, cookie, flags })
    })
}
