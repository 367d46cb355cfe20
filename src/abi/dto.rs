//! Data transfer.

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

/// Posts a buffer for the peer's next send, in any state. The list of segments, here and in
/// every post, can be reused on return.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ep_post_recv(
    ep: DAT_EP_HANDLE,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
    flags: DAT_COMPLETION_FLAGS,
) -> DAT_RETURN {
    forward!(ep_post_recv_func(ep, count, local, cookie, flags));
    // SAFETY: the contract of every export.
    hot_entry("dat_ep_post_recv", || unsafe {
        let segments = arguments::segments(count, local)?;
        Handle::<Ep>::from_raw(ep).lock()?.post_receive(segments, context_bits(cookie), flags)?;
        Ok(DAT_SUCCESS)
    })
}

/// Sends a message, which waits until the peer has a receive for it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ep_post_send(
    ep: DAT_EP_HANDLE,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
    flags: DAT_COMPLETION_FLAGS,
) -> DAT_RETURN {
    forward!(ep_post_send_func(ep, count, local, cookie, flags));
    // SAFETY: the contract of every export.
    hot_entry("dat_ep_post_send", || unsafe {
        post(
            ep,
            Operation::Send,
            arguments::segments(count, local)?,
            Remote::default(),
            cookie,
            flags,
        )
    })
}

/// As dat_ep_post_send. If `invalidate` is true, the message also unbinds the RMR that the
/// peer has made with dat_rmr_create_for_ep, and bound on this connection under that key.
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
    // SAFETY: the contract of every export.
    call("dat_ep_post_send_with_invalidate", || unsafe {
        let (segments, cookie) = (arguments::segments(count, local)?, context_bits(cookie));
        let (ep, mut operation) = (Handle::<Ep>::from_raw(ep).lock()?, Operation::Send);
        if invalidate != DAT_FALSE {
            operation = Operation::SendInvalidate(rmr_context);
            ep.check_offered(operation)?;
        }
        Ep::post_request(ep, Post { operation, segments, remote: Remote::default(), cookie, flags })
    })
}

/// Writes the local segments to the peer's memory. Their lengths count, not the remote one.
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
    // SAFETY: the contract of every export.
    hot_entry("dat_ep_post_rdma_write", || unsafe {
        let segments = arguments::segments(count, local)?;
        post(ep, Operation::Write, segments, arguments::remote(segments, remote)?, cookie, flags)
    })
}

/// Fills the local segments from the peer's memory. Their lengths count, not the remote one.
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
    // SAFETY: the contract of every export.
    hot_entry("dat_ep_post_rdma_read", || unsafe {
        let segments = arguments::segments(count, local)?;
        post(ep, Operation::Read, segments, arguments::remote(segments, remote)?, cookie, flags)
    })
}

/// As dat_ep_post_rdma_read, into a range that is named by its remote key, and that allows
/// remote writes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ep_post_rdma_read_to_rmr(
    ep: DAT_EP_HANDLE,
    local: *const DAT_RMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
    remote: *const DAT_RMR_TRIPLET,
    flags: DAT_COMPLETION_FLAGS,
) -> DAT_RETURN {
    forward!(ep_post_rdma_read_to_rmr_func(ep, local, cookie, remote, flags));
    // SAFETY: the contract of every export. The two kinds of triplet have one layout.
    call("dat_ep_post_rdma_read_to_rmr", || unsafe {
        let ep = Handle::<Ep>::from_raw(ep).lock()?;
        let segments = &[ep.read_target(*arguments::input(local.cast(), DAT_INVALID_ARG2)?)?];
        let remote = arguments::remote(segments, arguments::input(remote, DAT_INVALID_ARG4)?)?;
        Ep::post_request(
            ep,
            Post {
                operation: Operation::Read,
                segments,
                remote,
                cookie: context_bits(cookie),
                flags,
            },
        )
    })
}
