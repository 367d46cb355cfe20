//! The TCP transport: RC QPs, CQs and MRs, implemented in software on one socket per connection.
//!
//! A work request is posted through `connection`, queued in `session` and written by
//! `session::outbound`. The peer executes it in `session::inbound`, and its acknowledgement
//! completes it. `stream` owns the socket. CQs, SRQs and `arrivals` each reach a stream through a
//! trait of their own. `docs/tcp.md` has the wire protocol, and `runtime::rank` the lock order.

mod adapter;
mod adapter_core;
mod arrivals;
mod completion_queue;
mod connection;
mod domain;
mod frame;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod handshake;
mod keys;
mod receives;
mod request;
mod session;
mod stream;
mod watchdog;

pub use adapter::TcpAdapter;

use super::{Error, Fault, Result, Sge, SgeList};
use std::{collections::VecDeque, sync::Weak};

const MAX_SEGMENTS: usize = 32;
const MAX_MESSAGE_BYTES: u32 = 1 << 31;
/// The most RDMA reads and atomics that may be outstanding in each direction (`max_rd_atomic`). It
/// bounds the replies that a peer can make this side queue.
const MAX_READS: usize = 64;

fn copy_segments(segments: &[Sge]) -> Result<SgeList> {
    if segments.len() > MAX_SEGMENTS {
        return Err(Error::new(Fault::BadArgument, format_args!("over {MAX_SEGMENTS} segments")));
    }
    Ok(SgeList::from_slice(segments))
}

/// Removes dropped streams from a list that is about to reallocate, so that they cannot pile up.
fn prune_dropped_streams<T: ?Sized>(streams: &mut VecDeque<Weak<T>>) {
    if streams.len() == streams.capacity() {
        streams.retain(|stream| stream.strong_count() > 0);
    }
}
