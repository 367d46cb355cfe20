//! The transport on TCP: what an RDMA adapter does, done in software. `docs/tcp.md` has the
//! protocol.
//!
//! Locks are taken in this order: a link's, those of `Arrivals`, a domain's keys or a shared
//! queue's, a completion queue's.

mod adapter;
mod adapter_core;
mod arrivals;
mod completion_queue;
mod connection;
mod flow_control;
mod frame;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod handshake;
mod inbound;
mod memory;
mod outbound;
mod receives;
mod request;
mod session;
mod stream;
mod watchdog;

pub use adapter::TcpAdapter;

use super::{Error, Fault, Result, Sge, SgeList};

const MAX_SEGMENTS: usize = 32;
const MAX_MESSAGE_BYTES: u32 = 1 << 31;
/// Reads and atomics that may await their answers. It bounds what a peer can make us hold.
const MAX_READS: usize = 64;

fn copy_segments(segments: &[Sge]) -> Result<SgeList> {
    if segments.len() > MAX_SEGMENTS {
        return Err(Error::new(Fault::BadArgument, format_args!("over {MAX_SEGMENTS} segments")));
    }
    Ok(SgeList::from_slice(segments))
}
