//! The completion queue that a dispatcher sees of its multipath connections.
//!
//! Behind it is a real queue on each rail. The reactor drains those, so that everything goes
//! on while the program makes no call, and steps aside while the program polls.

use super::{
    connection::Shared,
    engine::{Lane, Tag},
};
use crate::transport::{
    self, Adapter, BATCH, Batch, Completion, Doorbell, Result,
    reactor::{Interest, Reactor, Watch},
};
use parking_lot::Mutex;
use std::{
    collections::{HashMap, VecDeque},
    mem,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

/// How often it is checked that the program still polls.
const REVIEW: Duration = Duration::from_millis(1);
/// Polls between two reviews that keep the reactor aside, and polls without a sleep that send it.
const DENSE: u32 = 16;
/// A rail that brought nothing last time is polled once in this many.
const QUIET_EVERY: u32 = 8;
const ROUNDS_PER_WAKE: usize = 64;

struct Source {
    watch: Watch,
    queue: Arc<dyn transport::CompletionQueue>,
    rail: u8,
    depth: u32,
    reserved: u32,
}

#[derive(Default)]
struct Output {
    completions: VecDeque<Completion>,
    is_armed: bool,
    is_ringing: bool,
}

/// Held while completions are polled and routed, which keeps them in order.
#[derive(Default)]
struct Drive {
    batch: Batch,
    /// The source that last had a completion.
    busy: usize,
    is_polled: bool,
    is_under_review: bool,
}

pub struct Hub {
    drive: Mutex<Drive>,
    sources: Mutex<Vec<Source>>,
    routes: Mutex<HashMap<Lane, Weak<Shared>>>,
    output: Mutex<Output>,
    polls: AtomicU32,
    polls_when_armed: AtomicU32,
    doorbell: Doorbell,
    reactor: Arc<Reactor>,
    this: Weak<Self>,
}

/// A lane's share of a rail's queue.
pub(super) struct Berth {
    pub queue: Arc<dyn transport::CompletionQueue>,
    hub: Arc<Hub>,
    lane: Lane,
    source: usize,
    depth: u32,
}

impl Hub {
    pub fn new(reactor: &Arc<Reactor>) -> Result<Arc<Self>> {
        let doorbell = Doorbell::new()?;
        Ok(Arc::new_cyclic(|this| Self {
            drive: Mutex::default(),
            sources: Mutex::default(),
            routes: Mutex::default(),
            output: Mutex::default(),
            polls: AtomicU32::new(0),
            polls_when_armed: AtomicU32::new(0),
            doorbell,
            reactor: reactor.clone(),
            this: this.clone(),
        }))
    }

    /// Makes room for `depth` completions of `lane`, and has them routed to `connection`.
    pub(super) fn berth(
        self: &Arc<Self>,
        (rail, adapter): (u8, &dyn Adapter),
        lane: Lane,
        depth: u32,
        connection: &Weak<Shared>,
    ) -> Result<Berth> {
        let (mut sources, limit) = (self.sources.lock(), adapter.info().limits.completion_depth);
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
                let queue = adapter.create_completion_queue(size(depth), on_overflow)?;
                let (hub, source) = (self.this.clone(), sources.len());
                let watch = self.reactor.watch(queue.clone(), move || {
                    hub.upgrade().iter().for_each(|hub| hub.drain(source))
                })?;
                queue.arm();
                sources.push(Source { watch, queue, rail, depth: size(depth), reserved: 0 });
                source
            }
        };
        sources[source].reserved += depth;
        self.routes.lock().insert(lane, connection.clone());
        Ok(Berth { queue: sources[source].queue.clone(), hub: self.clone(), lane, source, depth })
    }

    pub(super) fn push(&self, completion: Completion) {
        let mut output = self.output.lock();
        output.completions.push_back(completion);
        if mem::take(&mut output.is_armed) {
            output.is_ringing = true;
            self.doorbell.ring();
        }
    }

    fn queue(&self, source: usize) -> Option<Arc<dyn transport::CompletionQueue>> {
        self.sources.lock().get(source).map(|source| source.queue.clone())
    }

    /// Polls one batch, and hands each completion to its connection.
    fn route(
        &self,
        drive: &mut Drive,
        source: usize,
        queue: &dyn transport::CompletionQueue,
    ) -> usize {
        let count = queue.poll(&mut drive.batch);
        let lane = |completion: &Completion| Tag::of(completion.id).0;
        for run in drive.batch[..count].chunk_by(|a, b| lane(a) == lane(b)) {
            let connection = self.routes.lock().get(&lane(&run[0])).and_then(Weak::upgrade);
            connection.iter().for_each(|connection| connection.on_completions(run));
            drive.busy = source;
        }
        count
    }

    fn drain(&self, source: usize) {
        let (mut drive, Some(queue)) = (self.drive.lock(), self.queue(source)) else { return };
        queue.arm();
        if (0..ROUNDS_PER_WAKE).all(|_| self.route(&mut drive, source, &*queue) > 0) {
            let hub = self.this.clone();
            self.reactor.defer(move || hub.upgrade().iter().for_each(|hub| hub.drain(source)));
        }
    }

    /// While it is aside, a notification stays pending, so nothing is missed when it returns.
    fn set_polled(&self, drive: &mut Drive, is_polled: bool) {
        if mem::replace(&mut drive.is_polled, is_polled) != is_polled {
            let interest = if is_polled { Interest::empty() } else { Interest::EPOLLIN };
            self.sources.lock().iter().for_each(|source| source.watch.set_interest(interest));
            if is_polled && !mem::replace(&mut drive.is_under_review, true) {
                self.review_later();
            }
        }
    }

    fn review_later(&self) {
        let (hub, polls) = (self.this.clone(), self.polls.load(Relaxed));
        self.reactor.defer_by(REVIEW, move || {
            let Some(hub) = hub.upgrade() else { return };
            if hub.polls.load(Relaxed).wrapping_sub(polls) >= DENSE {
                hub.review_later();
            } else {
                hub.polls_when_armed.store(hub.polls.load(Relaxed), Relaxed);
                let drive = &mut hub.drive.lock();
                drive.is_under_review = false;
                hub.set_polled(drive, false);
            }
        });
    }

    fn take(&self, batch: &mut Batch) -> usize {
        let completions = &mut self.output.lock().completions;
        let count = completions.len().min(BATCH);
        batch.iter_mut().zip(completions.drain(..count)).for_each(|(slot, next)| *slot = next);
        count
    }
}

impl transport::CompletionQueue for Hub {
    fn poll(&self, batch: &mut Batch) -> usize {
        let ready = self.take(batch);
        if ready > 0 {
            return ready;
        }
        let (mut drive, polls) = (self.drive.lock(), self.polls.fetch_add(1, Relaxed));
        if polls.wrapping_sub(self.polls_when_armed.load(Relaxed)) > DENSE {
            self.set_polled(&mut drive, true);
        }
        let is_sweep = !drive.is_polled || polls.is_multiple_of(QUIET_EVERY);
        let sources = if is_sweep { 0..usize::MAX } else { drive.busy..drive.busy + 1 };
        for source in sources {
            let Some(queue) = self.queue(source) else { break };
            self.route(&mut drive, source, &*queue);
        }
        self.take(batch)
    }

    fn arm(&self) {
        self.polls_when_armed.store(self.polls.load(Relaxed), Relaxed);
        self.set_polled(&mut self.drive.lock(), false);
        let mut output = self.output.lock();
        output.is_armed = true;
        if mem::take(&mut output.is_ringing) {
            self.doorbell.silence();
        }
    }

    fn grow(&self, _depth: u32) -> Result<()> {
        Ok(())
    }
}

impl AsFd for Hub {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }
}

impl Drop for Berth {
    fn drop(&mut self) {
        self.hub.routes.lock().remove(&self.lane);
        self.hub.sources.lock()[self.source].reserved -= self.depth;
    }
}
