//! The exit handler, which sends what the streams of every CQ have delayed.

use super::CompletionQueue;
use crate::runtime::{
    allocator, cancellation,
    fork::{self, PerProcess},
    rank,
    sync::{self, Mutex},
};
use std::{
    collections::BTreeMap,
    sync::{Once, Weak},
    time::Duration,
};

/// How long the exit handler waits for each lock.
pub const EXIT_TIMEOUT: Duration = Duration::from_millis(10);

/// Every CQ of this process, by address, for `send_at_exit`.
static LIVE: PerProcess<Mutex<rank::Leaf, BTreeMap<usize, Weak<CompletionQueue>>>> =
    PerProcess::new();

pub fn register(queue: &CompletionQueue) {
    static AT_EXIT: Once = Once::new();
    // SAFETY: the library is never unloaded, so the handler is still mapped at exit.
    fork::call_once(&AT_EXIT, || _ = unsafe { libc::atexit(send_at_exit) });
    LIVE.get().lock().insert(queue.this.as_ptr() as usize, queue.this.clone());
}

pub fn unregister(queue: &CompletionQueue) {
    LIVE.get().lock().remove(&(queue.this.as_ptr() as usize));
}

/// Sends the delayed frames when the process exits. A program may exit as soon as it has received
/// or posted its last message, which an RDMA adapter would already have acknowledged or sent.
extern "C" fn send_at_exit() {
    let _postponed = cancellation::postpone();
    // A signal handler may have called `exit` while this thread held any of these locks.
    let Some(()) = sync::try_for(EXIT_TIMEOUT, || allocator::is_idle().then_some(())) else {
        return;
    };
    let Some(live) = sync::try_for(EXIT_TIMEOUT, || LIVE.get().try_lock()) else { return };
    let queues: Vec<_> = live.values().filter_map(Weak::upgrade).collect();
    drop(live);
    for queue in &queues {
        // Visit every stream, and not only `delaying`: another thread may have taken a stream
        // off that list and not yet sent its frames.
        let streams = sync::try_for(EXIT_TIMEOUT, || queue.state.try_lock())
            .map(|state| state.members.streams());
        for stream in streams.iter().flatten() {
            stream.send_at_exit();
        }
    }
}
