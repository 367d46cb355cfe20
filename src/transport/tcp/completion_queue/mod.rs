//! A software CQ. Polling it reads and writes the sockets of the QPs that complete on it.
//!
//! Its descriptor is an epoll set of those sockets and an eventfd, so a waiting thread wakes for
//! incoming data directly. While a thread polls often, the reactor hands the sockets over to the CQ
//! and stops watching them; it would otherwise wake for every message only to find it already read.
//! A periodic review returns them to the reactor once the polling stops.

mod exit;
mod members;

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
use members::{Members, Search};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollTimeout};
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

/// What the program may do after a poll that finds the CQ empty.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Poll {
    Busy,
    /// The CQ has just been armed, so no further poll may come for a long time.
    BeforeSleep,
}

/// A QP whose socket is served by the threads that poll its CQs. No CQ's lock is held in a call.
pub trait PolledStream: Send + Sync {
    /// Reads and writes the socket, for a thread that polls `queue`. Returns whether it had input.
    fn poll(&self, queue: &CompletionQueue, poll: Poll) -> bool;
    /// Sends the delayed frames that are due after `poll`. It is called once for each
    /// `PollRegistration::ask_for_next_poll`.
    fn send_delayed(&self, queue: &CompletionQueue, poll: Poll);
    /// Sends all delayed frames while the process exits, when this very thread may hold the lock.
    fn send_at_exit(&self);
    /// Has the reactor serve the socket again, because its CQ is no longer polled.
    fn return_to_reactor(&self);
}

#[derive(Default)]
struct State {
    completions: VecDeque<Completion>,
    members: Members,
    is_armed: bool,
    is_signalled: bool,
    /// A poll is serving the sockets and will return the completions added meanwhile, so `push`
    /// need not signal the eventfd.
    is_driven: bool,
    /// The streams that the reactor has handed over to this CQ's poller.
    polled_streams: VecDeque<Weak<dyn PolledStream>>,
    is_under_review: bool,
    /// The tokens of the streams that delay frames, and have asked to hear of the next poll.
    delaying: VecDeque<usize>,
    /// The CQ has not been found empty since it was armed.
    is_before_sleep: bool,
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
        let token = self.state.lock().members.insert(stream, socket.clone());
        let registration =
            PollRegistration { queue: self.clone(), token, drives_seen: 0, has_asked: false };
        let watched = self.state.lock().members.watch(&self.epoll, token);
        watched.map_err(|errno| Error::os("watch a socket", errno))?;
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

    /// Tells the streams that delay frames of a poll. Those that go on delaying ask again.
    fn send_delayed(&self, state: &mut MutexGuard<'_, rank::TcpCq, State>, poll: Poll) {
        for _ in 0..state.delaying.len() {
            let Some(token) = state.delaying.pop_front() else { return };
            if let Some(stream) = state.members.get(token) {
                MutexGuard::unlocked(state, move || stream.send_delayed(self, poll));
            }
        }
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
        let polled_streams = mem::take(&mut state.polled_streams);
        drop(state);
        for stream in polled_streams.iter().filter_map(Weak::upgrade) {
            stream.return_to_reactor();
        }
    }

    /// Serves the sockets that are ready.
    fn drive(&self, state: &mut MutexGuard<'_, rank::TcpCq, State>, poll: Poll) {
        // Every change of `drives` is made under the lock, so it needs no atomic addition.
        self.drives.store(self.drives.load(Relaxed).wrapping_add(1), Relaxed);
        match state.members.next_search() {
            Search::Only(stream) => {
                MutexGuard::unlocked(state, move || stream.poll(self, poll));
                return;
            }
            Search::Favoured(stream) => {
                if MutexGuard::unlocked(state, move || stream.poll(self, poll)) {
                    return state.members.note_favoured_input();
                }
            }
            Search::Epoll => {}
        }
        let mut events = [EpollEvent::empty(); READY_BATCH];
        let count = MutexGuard::unlocked(state, || {
            self.epoll.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0)
        });
        for event in &events[..count] {
            let token = event.data() as usize;
            if let Some(stream) = state.members.get(token) {
                state.members.note_ready(token);
                MutexGuard::unlocked(state, move || stream.poll(self, poll));
            }
        }
    }
}

impl transport::CompletionQueue for CompletionQueue {
    fn poll(&self, batch: &mut Batch) -> usize {
        let mut state = self.state.lock();
        if state.completions.is_empty() && !state.members.is_empty() {
            let _postponed = cancellation::postpone();
            let poll = if state.is_before_sleep { Poll::BeforeSleep } else { Poll::Busy };
            self.send_delayed(&mut state, poll);
            state.is_driven = true;
            self.drive(&mut state, poll);
            state.is_driven = false;
        }
        let count = batch.len().min(state.completions.len());
        for slot in &mut batch[..count] {
            *slot = state.completions.pop_front().unwrap_or_default().into();
        }
        // `push` did not signal during `drive`, so signal now for completions that did not fit.
        if !state.completions.is_empty() {
            self.notify(&mut state);
        }
        state.is_before_sleep &= count == batch.len();
        count
    }

    fn arm(&self) -> bool {
        let mut state = self.state.lock();
        if !state.delaying.is_empty() {
            let _postponed = cancellation::postpone();
            self.send_delayed(&mut state, Poll::BeforeSleep);
        }
        if let Err(errno) = state.members.start_epoll(&self.epoll) {
            // The reactor takes the socket back once the polls stop, and then signals the eventfd.
            log::warn!("cannot watch a socket, so waits may end late: {errno}");
        }
        state.is_before_sleep = true;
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

/// Keeps a stream among those that a CQ serves, until it is dropped.
pub struct PollRegistration {
    pub queue: Arc<CompletionQueue>,
    token: usize,
    drives_seen: u32,
    /// Whether `token` is in the CQ's `delaying`.
    has_asked: bool,
}

impl PollRegistration {
    pub fn set_interest(&self, interest: Interest) {
        self.queue.state.lock().members.set_interest(&self.queue.epoll, self.token, interest);
    }

    /// Has `PolledStream::send_delayed` called when the CQ is next armed, or polled while empty.
    pub fn ask_for_next_poll(&mut self) {
        if !mem::replace(&mut self.has_asked, true) {
            self.queue.state.lock().delaying.push_back(self.token);
        }
    }

    /// Records that `queue` has made that call.
    pub fn note_poll(&mut self, queue: &CompletionQueue) {
        self.has_asked &= !std::ptr::eq(queue, &*self.queue);
    }

    /// Whether the CQ has been polled `MIN_POLLS_PER_REVIEW` times or more since the last call.
    pub fn is_polled_often(&mut self) -> bool {
        let drives = self.queue.drives.load(Relaxed);
        drives.wrapping_sub(mem::replace(&mut self.drives_seen, drives)) >= MIN_POLLS_PER_REVIEW
    }
}

impl Drop for PollRegistration {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        if self.has_asked {
            state.delaying.retain(|token| *token != self.token);
        }
        let stream = state.members.remove(&self.queue.epoll, self.token);
        drop(state);
        drop(stream);
    }
}
