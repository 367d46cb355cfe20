//! A completion queue whose poller does the work.
//!
//! Its descriptor is an epoll set of its links' sockets, so a waiter wakes for them itself.
//! While a thread polls densely the queue borrows those sockets from the reactor, which would
//! otherwise wake for every message only to find it gone.

use super::stream::{Driver, EXIT_TIMEOUT, Stream, prune_dropped_streams};
use crate::{
    runtime::{
        allocator, cancellation,
        event_fd::EventFd,
        fork::{self, PerProcess},
        reactor::{Interest, Reactor},
        sync::{self, Mutex, MutexGuard},
    },
    transport::{self, Batch, Completion, Error, Result, Wake},
};
use arrayvec::ArrayVec;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout};
use slab::Slab;
use socket2::Socket;
use std::{
    collections::{BTreeMap, VecDeque},
    mem,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc, Once, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

const EVENT_FD_TOKEN: u64 = u64::MAX;
const READY_BATCH: usize = 16;
/// How often a loan is reviewed, and so how long work can lie undone after the last poll.
const REVIEW_INTERVAL: Duration = Duration::from_millis(1);
/// Polls between two reviews that make a loan worth keeping.
const MIN_POLLS_PER_REVIEW: u32 = 4;

#[derive(Default)]
struct State {
    completions: VecDeque<Completion>,
    streams: Slab<Arc<Stream>>,
    is_armed: bool,
    is_signalled: bool,
    /// A poll is under way, and will return what is added meanwhile.
    is_driven: bool,
    polled_streams: VecDeque<Weak<Stream>>,
    is_under_review: bool,
    /// Borrowed links that hold back an acknowledgement, for an answer to carry it.
    acks_pending: Vec<Weak<Stream>>,
}

pub struct CompletionQueue {
    state: Mutex<State>,
    wake: Wake,
    drives: AtomicU32,
    epoll: Epoll,
    event_fd: EventFd,
    reactor: Arc<Reactor>,
    this: Weak<Self>,
}

/// Every queue, by address.
static LIVE: PerProcess<Mutex<BTreeMap<usize, Weak<CompletionQueue>>>> = PerProcess::new();

/// A program may take its last message and exit at once. An adapter would have acknowledged it.
extern "C" fn send_acks_at_exit() {
    let _postponed = cancellation::postpone();
    // A signal handler may have called `exit` while this thread held any of these locks.
    let Some(()) = sync::try_for(EXIT_TIMEOUT, || allocator::is_idle().then_some(())) else {
        return;
    };
    let Some(live) = sync::try_for(EXIT_TIMEOUT, || LIVE.get().try_lock()) else { return };
    let queues: Vec<_> = live.values().filter_map(Weak::upgrade).collect();
    drop(live);
    for queue in &queues {
        // All of them: one that is just being paid has left `acks_pending`.
        let streams = sync::try_for(EXIT_TIMEOUT, || queue.state.try_lock())
            .map(|state| state.streams.clone());
        for (_, stream) in streams.iter().flatten() {
            stream.send_acks_at_exit();
        }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        LIVE.get().lock().remove(&(self.this.as_ptr() as usize));
    }
}

impl CompletionQueue {
    pub fn new(reactor: &Arc<Reactor>, wake: Wake) -> Result<Arc<Self>> {
        let failed = |errno| Error::os("create an epoll set", errno);
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed)?;
        let event_fd = EventFd::new()?;
        epoll.add(&event_fd, EpollEvent::new(Interest::EPOLLIN, EVENT_FD_TOKEN)).map_err(failed)?;
        let queue = Arc::new_cyclic(|this| Self {
            state: Mutex::default(),
            wake,
            drives: AtomicU32::new(0),
            epoll,
            event_fd,
            reactor: reactor.clone(),
            this: this.clone(),
        });
        static AT_EXIT: Once = Once::new();
        // SAFETY: the library is never unloaded, so the function outlives the process's exit.
        fork::call_once(&AT_EXIT, || _ = unsafe { libc::atexit(send_acks_at_exit) });
        LIVE.get().lock().insert(Arc::as_ptr(&queue) as usize, queue.this.clone());
        Ok(queue)
    }

    pub fn push(&self, mut completion: Completion) {
        completion.is_quiet &= self.wake == Wake::Solicited;
        let mut state = self.state.lock();
        state.completions.push_back(completion);
        if !state.is_driven {
            self.notify(&mut state);
        }
    }

    fn notify(&self, state: &mut State) {
        if mem::take(&mut state.is_armed) {
            state.is_signalled = true;
            self.event_fd.signal();
        }
    }

    pub fn register(
        self: &Arc<Self>,
        stream: Arc<Stream>,
        socket: &Arc<Socket>,
    ) -> Result<PollRegistration> {
        let token = self.state.lock().streams.insert(stream);
        let registration =
            PollRegistration { queue: self.clone(), socket: socket.clone(), token, drives_seen: 0 };
        self.epoll
            .add(socket, EpollEvent::new(Interest::EPOLLIN, token as u64))
            .map_err(|errno| Error::os("watch a socket", errno))?;
        Ok(registration)
    }

    /// Takes over from the reactor, until `Stream::return_to_reactor`.
    pub fn hand_to_poller(&self, stream: Weak<Stream>) {
        let mut state = self.state.lock();
        prune_dropped_streams(&mut state.polled_streams);
        state.polled_streams.push_back(stream);
        if !mem::replace(&mut state.is_under_review, true) {
            self.review_later();
        }
    }

    /// The next poll, or else the next review, has `stream` send what it owes.
    pub fn note_ack_pending(&self, stream: Weak<Stream>) {
        self.state.lock().acks_pending.push(stream);
    }

    fn review_later(&self) {
        let queue = self.this.clone();
        let drives = self.drives.load(Relaxed);
        self.reactor.defer_by(REVIEW_INTERVAL, move || {
            if let Some(queue) = queue.upgrade() {
                queue.review(drives);
            }
        });
    }

    fn review(&self, drives_before: u32) {
        let mut state = self.state.lock();
        if self.drives.load(Relaxed).wrapping_sub(drives_before) >= MIN_POLLS_PER_REVIEW {
            return self.review_later();
        }
        state.is_under_review = false;
        state.acks_pending.clear();
        let polled_streams = mem::take(&mut state.polled_streams);
        drop(state);
        for stream in polled_streams.iter().filter_map(Weak::upgrade) {
            stream.return_to_reactor();
        }
    }

    fn drive(&self, only_stream: Option<Arc<Stream>>) {
        self.drives.fetch_add(1, Relaxed);
        // Asking epoll first would cost a system call on the way to every message.
        if let Some(stream) = only_stream {
            return stream.service(Driver::Poller(self));
        }
        let mut events = [EpollEvent::empty(); READY_BATCH];
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        let state = self.state.lock();
        let ready =
            events[..count].iter().filter_map(|event| state.streams.get(event.data() as usize));
        let ready: ArrayVec<_, READY_BATCH> = ready.cloned().collect();
        drop(state);
        for stream in &ready {
            stream.service(Driver::Poller(self));
        }
    }
}

impl transport::CompletionQueue for CompletionQueue {
    fn poll(&self, batch: &mut Batch) -> usize {
        let mut state = self.state.lock();
        if state.completions.is_empty() && !state.streams.is_empty() {
            let _postponed = cancellation::postpone();
            while let Some(stream) = state.acks_pending.pop() {
                MutexGuard::unlocked(&mut state, || {
                    if let Some(stream) = stream.upgrade() {
                        stream.send_delayed_ack();
                    }
                });
            }
            state.is_driven = true;
            let only_stream = state.streams.get(0).filter(|_| state.streams.len() == 1).cloned();
            MutexGuard::unlocked(&mut state, || self.drive(only_stream));
            state.is_driven = false;
        }
        let count = batch.len().min(state.completions.len());
        for (slot, next) in batch.iter_mut().zip(state.completions.drain(..count)) {
            *slot = next;
        }
        // What a drive adds is silent, on the promise that this call returns it.
        if !state.completions.is_empty() {
            self.notify(&mut state);
        }
        count
    }

    fn arm(&self) -> bool {
        let mut state = self.state.lock();
        state.is_armed = true;
        if mem::take(&mut state.is_signalled) {
            self.event_fd.clear();
        }
        false
    }

    fn grow(&self, _depth: u32) -> Result<()> {
        Ok(())
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.0.as_fd()
    }
}

/// A link's place among those that a queue's poller drives.
pub struct PollRegistration {
    pub queue: Arc<CompletionQueue>,
    socket: Arc<Socket>,
    token: usize,
    drives_seen: u32,
}

impl PollRegistration {
    pub fn set_interest(&self, interest: Interest) {
        self.queue
            .epoll
            .modify(&self.socket, &mut EpollEvent::new(interest, self.token as u64))
            .ok();
    }

    /// Whether the queue has been polled densely since this was last asked.
    pub fn is_polled_often(&mut self) -> bool {
        let drives = self.queue.drives.load(Relaxed);
        drives.wrapping_sub(mem::replace(&mut self.drives_seen, drives)) >= MIN_POLLS_PER_REVIEW
    }
}

impl Drop for PollRegistration {
    fn drop(&mut self) {
        self.queue.epoll.delete(&self.socket).ok();
        let stream = self.queue.state.lock().streams.remove(self.token);
        drop(stream);
    }
}
