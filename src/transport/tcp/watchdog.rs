//! Notices that the peer's kernel has stopped acknowledging.
//!
//! `TCP_USER_TIMEOUT` counts from the first retransmission, which a spell of congestion can put
//! off by longer than a path may be silent.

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
    /// To be called before each request, with how many bytes have been written so far.
    pub fn has_expired(&mut self, socket: &Socket, written: u64, limit: Duration) -> bool {
        let mut unacknowledged: c_int = 0;
        // SAFETY: the call writes one integer, or fails and leaves it zero.
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut unacknowledged) };
        let acknowledged = written.wrapping_sub(unacknowledged as u64);
        self.last_progress.take_if(|last| unacknowledged == 0 || last.acknowledged != acknowledged);
        let last = self
            .last_progress
            .get_or_insert_with(|| Progress { acknowledged, seen_at: Instant::now() });
        last.seen_at.elapsed() > limit
    }
}
