//! A software CQ. Polling it reads and writes the sockets of the QPs that complete on it.
//!
//! Its descriptor is an epoll set of those sockets and an eventfd, so a waiting thread wakes for
//! incoming data directly. While a thread polls often, the reactor hands the sockets over to the CQ
//! and stops watching them; it would otherwise wake for every message only to find it already read.
//! A periodic review returns them to the reactor once the polling stops.

mod exit;

pub use exit::EXIT_TIMEOUT;

use super::prune_dropped_streams;
use crate::{
    runtime::{
        cancellation,
        event_fd::EventFd,
        rank,
        reactor::{Interest, Reactor},
        sync::{Mutex, MutexGuard},
    },
    transport::{self, Batch, Completion, Error, Result, Wake},
};
use arrayvec::ArrayVec;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout};
use slab::Slab;
use socket2::Socket;
use std::{
    collections::VecDeque,
    mem,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

const EVENT_FD_TOKEN: u64 = u64::MAX;
const READY_BATCH: usize = 16;
/// How often the CQ checks that it is still being polled. This bounds how long its sockets go
/// unserved after the last poll.
const REVIEW_INTERVAL: Duration = Duration::from_millis(1);
/// The fewest polls between two reviews for which the CQ keeps its sockets from the reactor.
const MIN_POLLS_PER_REVIEW: u32 = 4;

/// A QP whose socket is served by the threads that poll its CQs. No CQ's lock is held in a call.
pub trait PolledStream: Send + Sync {
    /// Reads and writes the socket, for a thread that polls `queue`.
    fn poll(&self, queue: &CompletionQueue);
    /// Sends the delayed acknowledgement, unless another frame has already carried it.
    fn send_delayed_ack(&self);
    /// As `send_delayed_ack`, while the process exits, when this very thread may hold the lock.
    fn send_acks_at_exit(&self);
    /// Has the reactor serve the socket again, because its CQ is no longer polled.
    fn return_to_reactor(&self);
}

#[derive(Default)]
struct State {
    completions: VecDeque<Completion>,
    streams: Slab<Arc<dyn PolledStream>>,
    is_armed: bool,
    is_signalled: bool,
    /// A poll is serving the sockets and will return the completions added meanwhile, so `push`
    /// need not signal the eventfd.
    is_driven: bool,
    /// The streams that the reactor has handed over to this CQ's poller.
    polled_streams: VecDeque<Weak<dyn PolledStream>>,
    is_under_review: bool,
    /// Streams that are delaying an acknowledgement, in case the program's next request can carry
    /// it.
    acks_pending: Vec<Weak<dyn PolledStream>>,
}

pub struct CompletionQueue {
    state: Mutex<rank::TcpCq, State>,
    wake: Wake,
    /// Counts the polls that served the sockets.
    drives: AtomicU32,
    epoll: Epoll,
    event_fd: EventFd,
    reactor: Arc<Reactor>,
    this: Weak<Self>,
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        exit::unregister(self);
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
        exit::register(&queue);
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

    /// Adds a stream's socket to those that a poll of this CQ serves.
    pub fn register(
        self: &Arc<Self>,
        stream: Arc<dyn PolledStream>,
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

    /// Records that this CQ's poller serves `stream` in place of the reactor, until a review calls
    /// `PolledStream::return_to_reactor`.
    pub fn hand_to_poller(&self, stream: Weak<dyn PolledStream>) {
        let mut state = self.state.lock();
        prune_dropped_streams(&mut state.polled_streams);
        state.polled_streams.push_back(stream);
        if !mem::replace(&mut state.is_under_review, true) {
            self.review_later();
        }
    }

    /// Has `stream` send its delayed acknowledgement at the next poll that finds the CQ empty, or
    /// else when it returns to the reactor.
    pub fn note_ack_pending(&self, stream: Weak<dyn PolledStream>) {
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

    /// Returns the streams to the reactor, unless the CQ is still being polled often.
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

    /// Serves the sockets that are ready. `only_stream` is the CQ's stream if it has just one.
    fn drive(&self, only_stream: Option<Arc<dyn PolledStream>>) {
        self.drives.fetch_add(1, Relaxed);
        // With one socket, read it directly: asking epoll first would add a system call per
        // message.
        if let Some(stream) = only_stream {
            return stream.poll(self);
        }
        let mut events = [EpollEvent::empty(); READY_BATCH];
        let count = self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        let state = self.state.lock();
        let ready =
            events[..count].iter().filter_map(|event| state.streams.get(event.data() as usize));
        let ready: ArrayVec<_, READY_BATCH> = ready.cloned().collect();
        drop(state);
        for stream in &ready {
            stream.poll(self);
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
        // `push` did not signal during `drive`, so signal now for completions that did not fit.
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

/// Keeps a stream's socket in a CQ's epoll set until it is dropped.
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

    /// Whether the CQ has been polled `MIN_POLLS_PER_REVIEW` times or more since the last call.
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
