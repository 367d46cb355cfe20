//! The transport for InfiniBand, RoCE and iWARP, on libibverbs and librdmacm.
//!
//! Work requests are posted in `queue_pair`, and work completions are polled and translated in
//! `completion_queue`. A QP is connected by one of two connection managers: `cma` uses rdma_cm, and
//! `scm` exchanges the QP's address over a TCP socket. "Stock" is the original libdat2 with its
//! providers, with which both must interoperate.
//!
//! Each wrapper of a verbs object holds a reference to the objects that it was created from, so a
//! QP is destroyed before its CQs and PD, and those before the device is closed.

mod bounce;
mod cma;
mod completion_queue;
mod connection;
mod datagram;
mod device;
mod domain;
mod handshake;
mod inventory;
mod last_wqe;
mod manager;
mod path;
mod port;
mod port_core;
mod poster;
mod psn_test;
mod queue_pair;
mod scm;
mod send_queue_sizes;
pub mod sequence;
mod test_bed;
mod window;

pub use cma::port_behind;
pub use completion_queue::Poller;
pub use inventory::{GidEntry, PortDetails, PortState, has_devices, is_active, ports};
pub use port::Port;
pub use poster::Poster;
#[cfg(any(test, feature = "fuzzing"))]
pub use {cma::fuzz::CMA_ANSWERS, scm::fuzz::SOCKET_HANDSHAKE};

use super::{Error, Result};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rdma_sys::{
    ibv_ah, ibv_comp_channel, ibv_context, ibv_cq, ibv_mr, ibv_mw, ibv_pd, ibv_qp, ibv_srq,
    rdma_cm_id, rdma_event_channel,
};
use std::{ffi::c_int, io, os::fd::BorrowedFd, ptr::NonNull};

/// A pointer to an object of rdma-core. The wrapper that holds it is the only one to destroy it.
///
/// It is `Send` or `Sync` only for the types below. Where a reason relies on the driver's locks,
/// the program must not have turned those off: with `MLX5_SINGLE_THREADED=1` it promises mlx5 that
/// one thread makes all verbs calls, and this library's reactor and workers break that promise.
pub struct Raw<T>(NonNull<T>);

impl<T> Clone for Raw<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Raw<T> {}

// SAFETY: any thread may use or close a device context.
unsafe impl Send for Raw<ibv_context> {}
// SAFETY: verbs calls on a context are thread-safe, and the fields that we read are constant.
unsafe impl Sync for Raw<ibv_context> {}

// SAFETY: any thread may use or deallocate a PD.
unsafe impl Send for Raw<ibv_pd> {}
// SAFETY: a shared PD is only passed to the verbs that create objects, which are thread-safe.
unsafe impl Sync for Raw<ibv_pd> {}

// SAFETY: any thread may deregister an MR.
unsafe impl Send for Raw<ibv_mr> {}
// SAFETY: a shared MR is only read, and never changes: we do not call `ibv_rereg_mr`.
unsafe impl Sync for Raw<ibv_mr> {}

// SAFETY: any thread may deallocate an MW.
unsafe impl Send for Raw<ibv_mw> {}
// SAFETY: a shared MW is only read: posting a type 2 bind does not write to the `ibv_mw`.
unsafe impl Sync for Raw<ibv_mw> {}

// SAFETY: any thread may destroy an AH.
unsafe impl Send for Raw<ibv_ah> {}
// SAFETY: an AH never changes after its creation, and the driver only reads it.
unsafe impl Sync for Raw<ibv_ah> {}

// SAFETY: any thread may read or destroy a completion channel.
unsafe impl Send for Raw<ibv_comp_channel> {}
// SAFETY: its descriptor is constant, and the kernel gives each event to one reader.
unsafe impl Sync for Raw<ibv_comp_channel> {}

// SAFETY: any thread may use or destroy a CQ.
unsafe impl Send for Raw<ibv_cq> {}
// SAFETY: verbs calls on a CQ are thread-safe: the driver locks it to poll or resize it.
unsafe impl Sync for Raw<ibv_cq> {}

// SAFETY: any thread may use or destroy an SRQ.
unsafe impl Send for Raw<ibv_srq> {}
// SAFETY: verbs calls on an SRQ are thread-safe: the driver locks it to post.
unsafe impl Sync for Raw<ibv_srq> {}

// SAFETY: any thread may use or destroy a QP.
unsafe impl Send for Raw<ibv_qp> {}
// SAFETY: verbs calls on a QP are thread-safe: the driver locks each work queue to post, and the
// kernel serialises changes of state. The one field that we read, `qp_num`, is constant.
unsafe impl Sync for Raw<ibv_qp> {}

// SAFETY: any thread may read or destroy an rdma_cm event channel.
unsafe impl Send for Raw<rdma_event_channel> {}
// SAFETY: its descriptor is constant, and the kernel gives each event to one reader.
unsafe impl Sync for Raw<rdma_event_channel> {}

// SAFETY: any thread may use or destroy an id. `rdma_destroy_id` waits until the events that the
// reactor has taken for the id are acknowledged. An id is not `Sync`, since librdmacm does not
// serialise calls on it. See `cma::Id` for the fields that `rdma_get_cm_event` writes.
unsafe impl Send for Raw<rdma_cm_id> {}

impl<T> Raw<T> {
    /// Wraps the result of a call that returns null and sets `errno` when it fails. `attempt` names
    /// the call in the error.
    fn created(pointer: *mut T, attempt: impl std::fmt::Display) -> Result<Self> {
        NonNull::new(pointer).map(Self).ok_or_else(|| Error::last_os(attempt))
    }

    #[inline]
    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Converts the return code of a verbs or rdma_cm call. Drivers differ in how they report failure:
/// as an error number, as its negative, or as -1 with `errno`.
#[inline]
fn check(code: c_int, attempt: &str) -> Result<()> {
    #[cold]
    fn failure(code: c_int, attempt: &str) -> Error {
        match code {
            -1 => Error::last_os(attempt),
            _ => Error::os(attempt, io::Error::from_raw_os_error(code.wrapping_abs())),
        }
    }
    if code == 0 { Ok(()) } else { Err(failure(code, attempt)) }
}

/// Logs a failed call whose caller, such as a destructor, cannot return an error.
fn log_failure(code: c_int, attempt: &str) {
    if let Err(error) = check(code, attempt) {
        log::warn!("{error}");
    }
}

fn set_nonblocking(descriptor: BorrowedFd<'_>) -> Result<()> {
    fcntl(descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))
        .map(drop)
        .map_err(|errno| Error::os("make a descriptor non-blocking", errno))
}
