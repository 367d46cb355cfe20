//! What every layer needs in order to run inside another program: its heap, locks, threads and
//! log, and safety across `fork` and `pthread_cancel`. Nothing here knows of DAT or RDMA.

pub mod allocator;
pub mod arena;
pub mod cancellation;
#[forbid(unsafe_code)]
pub mod diagnostics;
pub mod error;
pub mod event_fd;
mod fatal;
pub mod fork;
mod log_sink;
pub mod logger;
mod pages;
pub mod rank;
pub mod reactor;
pub mod slot;
pub mod sync;
pub mod threads;
mod workers;

/// Tells the compiler that the branch which calls this is seldom taken.
#[cold]
#[inline(always)]
pub fn rare() {}
