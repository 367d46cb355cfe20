//! Detects a failed path by noticing that the peer's kernel has stopped acknowledging data.
//!
//! `TCP_USER_TIMEOUT` is not enough. It counts from the first retransmission, which earlier
//! congestion can delay by more than the path's timeout.

use socket2::Socket;
use std::{
    ffi::c_int,
    mem,
    os::fd::AsRawFd,
    time::{Duration, Instant},
};

#[derive(Default)]
pub struct Watchdog {
    last_progress: Option<Progress>,
}

/// How many bytes the peer had acknowledged, and when that count was first seen.
struct Progress {
    acknowledged: u64,
    seen_at: Instant,
}

/// The result of an ioctl that counts bytes of the send queue, or 0 if it fails.
fn count(socket: &Socket, request: libc::Ioctl) -> u64 {
    let mut bytes: c_int = 0;
    // SAFETY: both requests that are passed here write one `c_int`, to a live local.
    unsafe { libc::ioctl(socket.as_raw_fd(), request, &mut bytes) };
    bytes as u64
}

/// The bytes that have been written and not acknowledged.
pub fn queued(socket: &Socket) -> u64 {
    count(socket, libc::TIOCOUTQ)
}

/// Those of the queued bytes that have been sent. There are none behind a closed window, as when
/// the peer's process is stopped.
pub fn in_flight(socket: &Socket) -> u64 {
    queued(socket).saturating_sub(count(socket, libc::SIOCOUTQNSD))
}

/// The time since any segment with an ACK arrived, to within a tick of the kernel's clock.
pub fn time_since_ack(socket: &Socket) -> Option<Duration> {
    // SAFETY: `tcp_info` holds only integers.
    let mut info: libc::tcp_info = unsafe { mem::zeroed() };
    let mut length = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes to `info`, and both are live locals.
    let result = unsafe {
        let value = (&raw mut info).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, value, &mut length)
    };
    (result == 0).then(|| Duration::from_millis(info.tcpi_last_ack_recv.into()))
}

impl Watchdog {
    /// Whether sent data has waited longer than `limit` with no TCP acknowledgement, since the call
    /// that first saw it. `written` is the total of bytes written to the socket so far.
    pub fn has_expired(&mut self, socket: &Socket, written: u64, limit: Duration) -> bool {
        let unacknowledged = queued(socket);
        let acknowledged = written.wrapping_sub(unacknowledged);
        self.last_progress.take_if(|last| unacknowledged == 0 || last.acknowledged != acknowledged);
        let last = self
            .last_progress
            .get_or_insert_with(|| Progress { acknowledged, seen_at: Instant::now() });
        last.seen_at.elapsed() > limit
    }
}
