//! The `dat_ep_post_*` exports. Each posts a data transfer operation (DTO), DAT's work request.

use super::{
    arguments::{self, context_bits},
    call, call_for_code, failed,
    foreign::forward,
    hot_entry,
};
use crate::{
    dat::{
        Result,
        ep::{Ep, Post, Qp, Receive, Target},
        handle::{Handle, Locked},
    },
    spec::*,
    transport::{Operation, Poster, Remote},
};
use std::ptr;

/// The body of an export that posts, around `$body`, which gets the locked EP and a `Target`.
///
/// `$body` is compiled twice. The copy in the export serves a plain EP on verbs whose lock is free.
/// With no other transport inlined beside it, it keeps its values in registers.
macro_rules! post {
    (
        $name:literal, $forwarded:ident($ep:ident $(, $argument:ident: $type:ty)*),
        <$target:ident> |$locked:ident| $body:expr
    ) => {{
        #[inline(always)]
        unsafe fn on_locked<$target: Target>($locked: Locked<Ep> $(, $argument: $type)*) -> DAT_RETURN {
            hot_entry($name, #[inline(always)] move || $body)
        }

        #[inline(never)]
        #[expect(improper_ctypes_definitions, reason = "the ABI only says that it does not unwind")]
        unsafe extern "C" fn on_any(ep: Locked<Ep> $(, $argument: $type)*) -> DAT_RETURN {
            // SAFETY: the arguments are the export's.
            unsafe { on_locked::<Qp>(ep $(, $argument)*) }
        }

        #[cold]
        #[inline(never)]
        unsafe extern "C" fn on_handle($ep: DAT_EP_HANDLE $(, $argument: $type)*) -> DAT_RETURN {
            forward!($forwarded($ep $(, $argument)*));
            call_for_code($name, || {
                let ep = Handle::from_raw($ep).lock()?;
                // SAFETY: the arguments are the export's.
                Ok(unsafe { on_any(ep $(, $argument)*) })
            })
        }

        // SAFETY: the arguments are the export's.
        unsafe {
            match Handle::<Ep>::from_raw($ep).try_lock() {
                Some(Ok(ep)) if ep.is_plain_on_verbs() => on_locked::<Poster>(ep $(, $argument)*),
                Some(Ok(ep)) => on_any(ep $(, $argument)*),
                Some(Err(error)) => failed($name, error),
                None => on_handle($ep $(, $argument)*),
            }
        }
    }};
}

/// # Safety
/// `local` is null or holds `count` triplets, whose memory stays valid until the operation
/// completes. `remote` is null or readable.
#[inline(always)]
unsafe fn post_request<T: Target>(
    ep: Locked<Ep>,
    operation: Operation,
    (count, local): (DAT_COUNT, *const DAT_LMR_TRIPLET),
    remote: *const DAT_RMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
    flags: DAT_COMPLETION_FLAGS,
) -> Result<()> {
    // SAFETY: `local` is null or holds `count` triplets, whose memory stays valid.
    let segments = unsafe { arguments::segments(count, local) }?;
    let remote = match operation {
        Operation::Send => Remote::default(),
        // SAFETY: `remote` is null or readable.
        _ => unsafe { arguments::remote(segments, remote) }?,
    };
    Ep::post_request::<T>(
        ep,
        Post { operation, segments, remote, cookie: context_bits(cookie), flags },
    )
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
    post!(
        "dat_ep_post_recv",
        ep_post_recv_func(
            ep, count: DAT_COUNT, local: *mut DAT_LMR_TRIPLET, cookie: DAT_DTO_COOKIE, flags: DAT_COMPLETION_FLAGS
        ),
        <T> |ep| {
            // SAFETY: `local` is null or holds `count` triplets, whose memory stays valid until the
            // operation completes.
            let segments = unsafe { arguments::segments(count, local) }?;
            Ep::post_receive::<T>(ep, segments, Receive { cookie: context_bits(cookie), flags })
        }
    )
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
    post!(
        "dat_ep_post_send",
        ep_post_send_func(
            ep, count: DAT_COUNT, local: *mut DAT_LMR_TRIPLET, cookie: DAT_DTO_COOKIE, flags: DAT_COMPLETION_FLAGS
        ),
        // SAFETY: `local` is null or holds `count` triplets, whose memory stays valid until the
        // operation completes.
        <T> |ep| unsafe { post_request::<T>(ep, Operation::Send, (count, local), ptr::null(), cookie, flags) }
    )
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
        Ep::post_request::<Qp>(
            ep,
            Post { operation, segments, remote: Remote::default(), cookie, flags },
        )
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
    post!(
        "dat_ep_post_rdma_write",
        ep_post_rdma_write_func(
            ep, count: DAT_COUNT, local: *mut DAT_LMR_TRIPLET, cookie: DAT_DTO_COOKIE,
            remote: *const DAT_RMR_TRIPLET, flags: DAT_COMPLETION_FLAGS
        ),
        // SAFETY: `local` is null or holds `count` triplets, whose memory stays valid until the
        // operation completes. `remote` is null or readable.
        <T> |ep| unsafe { post_request::<T>(ep, Operation::Write, (count, local), remote, cookie, flags) }
    )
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
    post!(
        "dat_ep_post_rdma_read",
        ep_post_rdma_read_func(
            ep, count: DAT_COUNT, local: *mut DAT_LMR_TRIPLET, cookie: DAT_DTO_COOKIE,
            remote: *const DAT_RMR_TRIPLET, flags: DAT_COMPLETION_FLAGS
        ),
        // SAFETY: `local` is null or holds `count` triplets, whose memory stays valid until the
        // operation completes. `remote` is null or readable.
        <T> |ep| unsafe { post_request::<T>(ep, Operation::Read, (count, local), remote, cookie, flags) }
    )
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
        Ep::post_request::<Qp>(
            ep,
            Post { operation: Operation::Read, segments, remote, cookie, flags },
        )
    })
}
