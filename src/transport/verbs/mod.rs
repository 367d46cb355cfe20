//! The transport on libibverbs and librdmacm.
//!
//! Each wrapper holds its parents, so that objects are destroyed in a legal order.

mod cma;
mod completion_queue;
mod connection;
mod datagram;
mod device;
mod domain;
mod express;
mod handshake;
mod inventory;
mod manager;
mod path;
mod port;
mod port_core;
mod queue_pair;
mod scm;
pub mod sequence;
mod window;

pub use cma::port_behind;
pub use express::{ExpressConnection, ExpressQueue};
pub use inventory::{has_devices, is_active, ports};
pub use port::Port;
#[cfg(any(test, feature = "fuzzing"))]
pub use {cma::fuzz::CMA_ANSWERS, scm::fuzz::SOCKET_HANDSHAKE};

use super::{Error, Result};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use std::{ffi::c_int, io, os::fd::BorrowedFd, ptr::NonNull};

/// A pointer to an object of rdma-core.
pub struct Raw<T>(NonNull<T>);

// SAFETY: rdma-core's objects belong to no thread, and the owning wrapper alone destroys one.
unsafe impl<T> Send for Raw<T> {}
// SAFETY: libibverbs locks its objects itself. Calls on an rdma_cm id are serialised by
// the lock of whatever owns the id.
unsafe impl<T> Sync for Raw<T> {}

impl<T> Raw<T> {
    /// The result of a call that returns null and sets `errno` when it fails.
    fn created(pointer: *mut T, attempt: impl std::fmt::Display) -> Result<Self> {
        NonNull::new(pointer).map(Self).ok_or_else(|| Error::last_os(attempt))
    }

    #[inline]
    fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// The result of a call that returns an error number, its negative, or -1 with `errno`:
/// drivers differ.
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

/// For destructors, which have nobody to tell.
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
