//! The software CQ that an EVD polls for its multipath connections.
//!
//! Behind it is a real CQ on each rail. Polling drains those, hands each completion to its
//! connection's engine, and returns what the engines complete for the program. The reactor polls
//! only while the program sleeps, or while a connection cannot go on without a completion.

use super::{
    connection::Shared,
    engine::{QpId, Tag},
};
use crate::{
    runtime::{
        cancellation,
        event_fd::EventFd,
        rank,
        reactor::{Interest, Reactor, Watch},
        sync::Mutex,
    },
    transport::{self, Adapter, BATCH, Batch, Completion, Result, Wake},
};
use std::{
    collections::{HashMap, VecDeque},
    mem,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

/// How often it is checked that the program still polls.
const REVIEW: Duration = Duration::from_millis(1);
/// Polls between two reviews that keep the reactor aside, and polls without a sleep that send it.
const DENSE: u32 = 16;
const ROUNDS_PER_WAKE: usize = 64;

struct Source {
    watch: Watch,
    queue: Arc<dyn transport::CompletionQueue>,
    rail: u8,
    depth: u32,
    reserved: u32,
    /// Nothing has ever been posted to a rail that only stands by, and polling it costs time.
    is_used: bool,
}

/// Whether the reactor listens to the sources, and what decides that.
#[derive(Default)]
struct Sources {
    all: Vec<Source>,
    is_watched: bool,
    is_polled: bool,
    demands: usize,
}

#[derive(Default)]
struct Output {
    completions: VecDeque<Completion>,
    is_armed: bool,
    is_signalled: bool,
}

/// Held while completions are polled and routed, which keeps them in order.
#[derive(Default)]
struct Drive {
    batch: Batch,
    used: Vec<Arc<dyn transport::CompletionQueue>>,
    /// The last route that was looked up.
    route: Option<(QpId, Weak<Shared>)>,
    polls: u32,
    polls_when_armed: u32,
    is_under_review: bool,
}

pub struct Hub {
    drive: Mutex<rank::HubPolling, Drive>,
    sources: Mutex<rank::HubCqs, Sources>,
    has_new_use: AtomicBool,
    routes: Mutex<rank::Leaf, HashMap<QpId, Weak<Shared>>>,
    output: Mutex<rank::HubOutput, Output>,
    /// How many completions the output holds.
    ready: AtomicU32,
    event_fd: EventFd,
    reactor: Arc<Reactor>,
    this: Weak<Self>,
}

/// A lane's share of a rail's queue.
pub(super) struct Berth {
    pub queue: Arc<dyn transport::CompletionQueue>,
    hub: Arc<Hub>,
    qp_id: QpId,
    source: usize,
    depth: u32,
}

/// Has the reactor drain a hub for as long as this is kept.
pub(super) struct Demand(Arc<Hub>);

impl Hub {
    pub fn new(reactor: &Arc<Reactor>) -> Result<Arc<Self>> {
        let event_fd = EventFd::new()?;
        Ok(Arc::new_cyclic(|this| Self {
            drive: Mutex::default(),
            sources: Mutex::default(),
            routes: Mutex::default(),
            output: Mutex::default(),
            has_new_use: AtomicBool::new(false),
            ready: AtomicU32::new(0),
            event_fd,
            reactor: reactor.clone(),
            this: this.clone(),
        }))
    }

    /// Makes room for `depth` completions of `qp_id`, and has them routed to `connection`.
    pub(super) fn berth(
        self: &Arc<Self>,
        (rail, adapter): (u8, &dyn Adapter),
        qp_id: QpId,
        depth: u32,
        connection: &Weak<Shared>,
    ) -> Result<Berth> {
        let Sources { all: sources, is_watched, .. } = &mut *self.sources.lock();
        let limit = adapter.info().limits.completion_depth;
        // Twice the need, since a lane that is closed may leave completions behind.
        let size = |reserved: u32| reserved.saturating_mul(2).next_power_of_two().min(limit);
        let roomy = sources.iter_mut().position(|source| {
            let needed = source.reserved + depth;
            source.rail == rail
                && needed <= limit
                && (size(needed) <= source.depth
                    || source
                        .queue
                        .grow(size(needed))
                        .map(|()| source.depth = size(needed))
                        .is_ok())
        });
        let source = match roomy {
            Some(source) => source,
            None => {
                let on_overflow =
                    Arc::new(|()| log::error!("a completion queue of a rail has failed"));
                let queue = adapter.create_completion_queue(size(depth), Wake::Any, on_overflow)?;
                let (hub, source) = (self.this.clone(), sources.len());
                let watch = self.reactor.watch(queue.clone(), move || {
                    hub.upgrade().iter().for_each(|hub| hub.drain(source))
                })?;
                watch.set_interest(interest(*is_watched));
                queue.arm();
                sources.push(Source {
                    watch,
                    queue,
                    rail,
                    depth: size(depth),
                    reserved: 0,
                    is_used: false,
                });
                source
            }
        };
        sources[source].reserved += depth;
        self.routes.lock().insert(qp_id, connection.clone());
        Ok(Berth { queue: sources[source].queue.clone(), hub: self.clone(), qp_id, source, depth })
    }

    pub(super) fn demand(self: &Arc<Self>) -> Demand {
        let sources = &mut self.sources.lock();
        sources.demands += 1;
        sources.watch_unless_polled();
        Demand(self.clone())
    }

    pub(super) fn push(&self, completions: &[Completion]) {
        let mut output = self.output.lock();
        output.completions.extend(completions);
        self.ready.store(output.completions.len() as u32, Relaxed);
        if mem::take(&mut output.is_armed) {
            output.is_signalled = true;
            self.event_fd.signal();
        }
    }

    /// Hands each of the batch's first `count` completions to its connection.
    #[inline(never)]
    fn route(&self, Drive { batch, route, .. }: &mut Drive, count: usize) {
        let _postponed = cancellation::postpone();
        let qp_id = |completion: &Completion| Tag::qp_id_of(completion.id);
        for run in batch[..count].chunk_by(|a, b| qp_id(a) == qp_id(b)) {
            let wanted = qp_id(&run[0]);
            if route.as_ref().is_none_or(|(last, _)| *last != wanted) {
                *route =
                    self.routes.lock().get(&wanted).map(|connection| (wanted, connection.clone()));
            }
            if let Some(connection) =
                route.as_ref().and_then(|(_, connection)| connection.upgrade())
            {
                connection.on_completions(run);
            }
        }
    }

    /// Takes one batch from each source. Was one of them full?
    #[inline]
    fn sweep(&self, drive: &mut Drive) -> bool {
        if self.has_new_use.load(Relaxed) {
            self.list_used(drive);
        }
        let (mut index, mut has_more) = (0, false);
        while let Some(queue) = drive.used.get(index) {
            let count = queue.poll(&mut drive.batch);
            if count > 0 {
                self.route(drive, count);
                has_more |= count == BATCH;
            }
            index += 1;
        }
        has_more
    }

    #[cold]
    fn list_used(&self, drive: &mut Drive) {
        let sources = self.sources.lock();
        self.has_new_use.store(false, Relaxed);
        drive.used = sources
            .all
            .iter()
            .filter(|source| source.is_used)
            .map(|source| source.queue.clone())
            .collect();
    }

    /// Finds the failures that nobody is polling for.
    pub(super) fn check(&self) {
        if let Some(mut drive) = self.drive.try_lock() {
            _ = (0..ROUNDS_PER_WAKE).all(|_| self.sweep(&mut drive));
        }
    }

    fn drain(&self, source: usize) {
        let mut drive = self.drive.lock();
        let mut sources = self.sources.lock();
        // A notification stays pending, so nothing is missed when the reactor listens again.
        if sources.demands == 0 && !self.output.lock().is_armed {
            return sources.set_watched(false);
        }
        let queue = sources.all[source].queue.clone();
        drop(sources);
        queue.arm();
        let mut route_batch = |_| {
            let count = queue.poll(&mut drive.batch);
            self.route(&mut drive, count);
            count > 0
        };
        if (0..ROUNDS_PER_WAKE).all(&mut route_batch) {
            let hub = self.this.clone();
            self.reactor.defer(move || hub.upgrade().iter().for_each(|hub| hub.drain(source)));
        }
    }

    /// The program polls densely, and the reactor would wake only to find the work done.
    #[cold]
    fn step_aside(&self, drive: &mut Drive) {
        drive.polls_when_armed = drive.polls;
        let mut sources = self.sources.lock();
        if sources.is_watched {
            sources.is_polled = true;
            sources.set_watched(false);
            if !mem::replace(&mut drive.is_under_review, true) {
                self.review_later(drive.polls);
            }
        }
    }

    fn review_later(&self, polls: u32) {
        let hub = self.this.clone();
        self.reactor.defer_by(REVIEW, move || {
            let Some(hub) = hub.upgrade() else { return };
            let (mut drive, mut sources) = (hub.drive.lock(), hub.sources.lock());
            let is_needed = sources.demands > 0 || hub.output.lock().is_armed;
            if is_needed && sources.is_polled && drive.polls.wrapping_sub(polls) >= DENSE {
                return hub.review_later(drive.polls);
            }
            (drive.is_under_review, sources.is_polled) = (false, false);
            if is_needed {
                sources.watch_unless_polled();
            }
        });
    }

    fn take(&self, batch: &mut Batch) -> usize {
        let completions = &mut self.output.lock().completions;
        let count = completions.len().min(BATCH);
        let (front, back) = completions.as_slices();
        let (first, second) = batch[..count].split_at_mut(front.len().min(count));
        first.copy_from_slice(&front[..first.len()]);
        second.copy_from_slice(&back[..second.len()]);
        completions.drain(..count);
        self.ready.store(completions.len() as u32, Relaxed);
        count
    }
}

fn interest(is_watched: bool) -> Interest {
    if is_watched { Interest::EPOLLIN } else { Interest::empty() }
}

impl Sources {
    fn watch_unless_polled(&mut self) {
        self.set_watched(!self.is_polled);
    }

    fn set_watched(&mut self, is_watched: bool) {
        if mem::replace(&mut self.is_watched, is_watched) != is_watched {
            self.all.iter().for_each(|source| source.watch.set_interest(interest(is_watched)));
        }
    }
}

impl transport::CompletionQueue for Hub {
    fn poll(&self, batch: &mut Batch) -> usize {
        if (self.ready.load(Relaxed) as usize) < BATCH {
            let drive = &mut *self.drive.lock();
            drive.polls = drive.polls.wrapping_add(1);
            if drive.polls.wrapping_sub(drive.polls_when_armed) > 4 * DENSE {
                self.step_aside(drive);
            }
            // Hidden and library work yields nothing, and a short batch must mean an empty queue.
            while self.sweep(drive) && (self.ready.load(Relaxed) as usize) < BATCH {}
        }
        if self.ready.load(Relaxed) == 0 { 0 } else { self.take(batch) }
    }

    fn arm(&self) -> bool {
        let (mut drive, mut sources) = (self.drive.lock(), self.sources.lock());
        let mut output = self.output.lock();
        (drive.polls_when_armed, sources.is_polled, output.is_armed) = (drive.polls, false, true);
        sources.set_watched(true);
        if mem::take(&mut output.is_signalled) {
            self.event_fd.clear();
        }
        false
    }

    fn grow(&self, _depth: u32) -> Result<()> {
        Ok(())
    }
}

impl AsFd for Hub {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event_fd.as_fd()
    }
}

impl Berth {
    /// To be called before the lane's first post.
    pub fn note_use(&self) {
        let mut sources = self.hub.sources.lock();
        if !mem::replace(&mut sources.all[self.source].is_used, true) {
            self.hub.has_new_use.store(true, Relaxed);
        }
    }
}

impl Drop for Demand {
    fn drop(&mut self) {
        self.0.sources.lock().demands -= 1;
    }
}

impl Drop for Berth {
    fn drop(&mut self) {
        self.hub.routes.lock().remove(&self.qp_id);
        self.hub.sources.lock().all[self.source].reserved -= self.depth;
    }
}
