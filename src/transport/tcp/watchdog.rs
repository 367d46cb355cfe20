//! Detects a failed path by noticing that the peer's kernel has stopped acknowledging data.
//!
//! `TCP_USER_TIMEOUT` is not enough. It counts from the first retransmission, which earlier
//! congestion can delay by more than the path's timeout.

use socket2::Socket;
use std::{
    ffi::c_int,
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

impl Watchdog {
    /// Whether sent data has waited longer than `limit` with no TCP acknowledgement. Call it before
    /// each request, with the total of bytes `written` to the socket so far.
    pub fn has_expired(&mut self, socket: &Socket, written: u64, limit: Duration) -> bool {
        let mut unacknowledged: c_int = 0;
        // SAFETY: `TIOCOUTQ` writes one `c_int`, to a live local. On failure that stays zero.
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut unacknowledged) };
        let acknowledged = written.wrapping_sub(unacknowledged as u64);
        self.last_progress.take_if(|last| unacknowledged == 0 || last.acknowledged != acknowledged);
        let last = self
            .last_progress
            .get_or_insert_with(|| Progress { acknowledged, seen_at: Instant::now() });
        last.seen_at.elapsed() > limit
    }
}
