//! The completion queues behind a dispatcher, and how their completions become events.

use super::{Evd, Event, HIDDEN, Ledger, MARKER, QUIET, Transfer};
use crate::{
    dat::{
        Result,
        counters::EP_ERRORS,
        ep::Ep,
        ia::IaCore,
        srq::{Cookies, SHARED_ID},
    },
    multipath::Hub,
    runtime::reactor::Watch,
    spec::*,
    transport::{Arrival, BATCH, Batch, Completion, CompletionQueue, ExpressQueue, Wake},
};
use slab::Slab;
use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering::Relaxed},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Direct(Wake),
    /// It serves connections that may have several paths.
    Hub,
}

/// One completion queue. It grows with the endpoints that use it, so that it does not
/// overflow, whatever length the program gave the dispatcher.
struct Source {
    watch: Option<Watch>,
    queue: Arc<dyn CompletionQueue>,
    kind: Kind,
    depth: u32,
    taps: usize,
    /// The slots of the endpoints on it.
    reserved: u64,
    /// The SRQs of those endpoints, each with how many use it.
    feeds: Vec<(Cookies, usize)>,
    /// The endpoints with an SRQ, by the number of their connection.
    shared: HashMap<u32, (Arc<Ledger>, Cookies)>,
    ia: Arc<IaCore>,
}

impl Source {
    /// How many completions could be outstanding at once, with one more SRQ perhaps.
    fn demand(&self, joining: Option<&Cookies>) -> u64 {
        let new = joining.filter(|new| !self.feeds.iter().any(|(known, _)| known.is(new)));
        let feeds = self.feeds.iter().map(|(feed, _)| feed).chain(new);
        self.reserved + feeds.map(|feed| feed.capacity() as u64).sum::<u64>()
    }

    /// Whether it holds `needed` now.
    fn grow_to(&mut self, needed: u64) -> bool {
        let limit = u64::from(self.ia.limits().completion_depth);
        if needed.min(limit) > self.depth.into() {
            let depth = needed.next_power_of_two().min(limit) as u32;
            if let Err(error) = self.queue.grow(depth) {
                log::debug!("{error}");
                return false;
            }
            self.depth = depth;
        }
        // One endpoint that is deeper than any queue can be gets the deepest.
        needed <= limit || self.taps == 0
    }
}

#[derive(Default)]
pub(super) struct Sources {
    sources: Vec<Source>,
    /// A completion's id is a key here, above a sequence number.
    ledgers: Slab<Arc<Ledger>>,
    batch: Box<Batch>,
    /// For the only source that is in use, if it offers that.
    express: Option<(ExpressQueue, usize)>,
    /// Graceful disconnects that wait for a completion, which the program may never poll for.
    draining: usize,
    /// The streams in which the program decides which completions wake a waiter.
    pub selective: usize,
}

impl Sources {
    pub fn queues(&self) -> impl Iterator<Item = &Arc<dyn CompletionQueue>> {
        self.sources.iter().map(|source| &source.queue)
    }

    fn choose_express(&mut self) {
        let mut used = self.sources.iter().enumerate().filter(|(_, source)| source.taps > 0);
        let only = used.next().filter(|_| used.next().is_none());
        self.express =
            only.and_then(|(index, source)| Some((ExpressQueue::of(&source.queue)?, index)));
    }

    fn position(&self, tap: &Tap) -> Option<usize> {
        self.queues().position(|queue| Arc::ptr_eq(queue, &tap.queue))
    }
}

/// One direction of an endpoint, as it asks to be connected to a dispatcher.
pub struct Stream<'a> {
    pub ia: &'a Arc<IaCore>,
    pub ledger: &'a Arc<Ledger>,
    pub depth: u32,
    pub kind: Kind,
    pub is_selective: bool,
    pub feed: Option<&'a Cookies>,
}

/// A stream's place in a dispatcher.
pub struct Tap {
    pub queue: Arc<dyn CompletionQueue>,
    /// To be ORed with a sequence number.
    pub id_base: u64,
    depth: u32,
    feed: Option<Cookies>,
    shared_connection: Option<u32>,
    is_selective: bool,
    is_draining: bool,
}

impl Evd {
    pub(super) fn add_source(&mut self, ia: &Arc<IaCore>, depth: u32, kind: Kind) -> Result<usize> {
        let handle = self.handle;
        let on_overflow = Arc::new(move |()| Self::report_overflow(handle));
        self.sources.sources.push(Source {
            watch: None,
            queue: match kind {
                Kind::Hub => Hub::new(&ia.reactor)?,
                Kind::Direct(wake) => {
                    ia.adapter.create_completion_queue(depth, wake, on_overflow)?
                }
            },
            kind,
            depth,
            reserved: 0,
            taps: 0,
            feeds: Vec::new(),
            shared: HashMap::new(),
            ia: ia.clone(),
        });
        if let Err(error) = self.watch_sources(self.cno.is_some()) {
            self.sources.sources.pop();
            return Err(error);
        }
        // It has to sleep on the new queue too, where a solicited message shows only if it is armed.
        let index = self.sources.sources.len() - 1;
        if self.has_waiter {
            self.sources.sources[index].queue.arm();
            self.wake_waiter();
        }
        Ok(index)
    }

    /// The one that was made with it, if it is on `ia`.
    pub fn own_queue(&self, ia: &Arc<IaCore>) -> Option<Arc<dyn CompletionQueue>> {
        let own = self.sources.sources.first().filter(|source| Arc::ptr_eq(&source.ia, ia));
        own.map(|source| source.queue.clone())
    }

    /// A queue that cannot grow gets a larger successor when the next endpoint joins.
    pub fn grow_sources(&mut self, at_least: u64) {
        for source in &mut self.sources.sources {
            source.grow_to(source.demand(None).max(at_least));
        }
    }

    pub fn open_tap(&mut self, stream: &Stream<'_>) -> Result<Tap> {
        let own = u64::from(stream.depth);
        let mut needed = own + stream.feed.map_or(0, |feed| feed.capacity() as u64);
        let roomy = self.sources.sources.iter_mut().position(|source| {
            Arc::ptr_eq(&source.ia, stream.ia) && source.kind == stream.kind && {
                needed = source.demand(stream.feed) + own;
                source.grow_to(needed)
            }
        });
        let index = match roomy {
            Some(index) => index,
            None => {
                let depth = (2 * needed).max(self.length as u64);
                let limit = stream.ia.limits().completion_depth;
                self.add_source(stream.ia, depth.min(limit.into()) as u32, stream.kind)?
            }
        };
        let source = &mut self.sources.sources[index];
        source.taps += 1;
        self.sources.selective += usize::from(stream.is_selective);
        source.reserved += own;
        if let Some(feed) = stream.feed {
            match source.feeds.iter_mut().find(|(known, _)| known.is(feed)) {
                Some((_, users)) => *users += 1,
                None => source.feeds.push((feed.clone(), 1)),
            }
        }
        let queue = source.queue.clone();
        if source.taps == 1 {
            self.sources.choose_express();
        }
        Ok(Tap {
            queue,
            id_base: (self.sources.ledgers.insert(stream.ledger.clone()) as u64) << 32,
            feed: stream.feed.cloned(),
            depth: stream.depth,
            shared_connection: None,
            is_selective: stream.is_selective,
            is_draining: false,
        })
    }

    /// Credits the shared receives that `connection` consumes to the tap's endpoint.
    pub fn tap_shared_receives(&mut self, tap: &mut Tap, connection: u32) {
        if let (Some(index), Some(feed)) = (self.sources.position(tap), &tap.feed) {
            let ledger = self.sources.ledgers[(tap.id_base >> 32) as usize].clone();
            self.sources.sources[index].shared.insert(connection, (ledger, feed.clone()));
            tap.shared_connection = Some(connection);
        }
    }

    /// Has completions collected in the background until the tap is closed.
    pub fn drain_tap(&mut self, tap: &mut Tap) -> Result<()> {
        tap.is_draining = true;
        self.sources.draining += 1;
        self.watch_sources(self.cno.is_some())?;
        self.collect();
        Ok(())
    }

    /// Ends a stream whose connection is gone. Whatever is still outstanding is flushed.
    pub fn close_tap(&mut self, tap: &Tap) {
        self.collect();
        let ledger = self.sources.ledgers.remove((tap.id_base >> 32) as usize);
        while let Some(transfer) = ledger.flush_one() {
            if transfer.operation != MARKER {
                self.push(ledger.conclude(transfer));
            }
        }
        let Some(index) = self.sources.position(tap) else { return };
        let source = &mut self.sources.sources[index];
        source.taps -= 1;
        self.sources.selective -= usize::from(tap.is_selective);
        source.reserved -= u64::from(tap.depth);
        source.feeds.retain_mut(|(known, users)| {
            *users -= usize::from(tap.feed.as_ref().is_some_and(|feed| feed.is(known)));
            *users > 0
        });
        // A new connection may have been given the number already.
        if let Some(number) = tap.shared_connection
            && source.shared.get(&number).is_some_and(|(owner, _)| Arc::ptr_eq(owner, &ledger))
        {
            source.shared.remove(&number);
        }
        // The first is the dispatcher's own. Another may hold an adapter that is to be closed.
        if source.taps == 0 {
            if index > 0 {
                self.sources.sources.remove(index);
                self.wake_waiter();
            }
            self.sources.choose_express();
        }
        if tap.is_draining {
            self.sources.draining -= 1;
            self.watch_sources(self.cno.is_some()).ok();
        }
    }

    /// Has the reactor collect completions if anything but a waiter depends on them.
    pub(super) fn watch_sources(&mut self, has_cno: bool) -> Result<()> {
        let (handle, is_wanted) = (self.handle, has_cno || self.sources.draining > 0);
        let (mut has_armed, mut is_solicited) = (false, false);
        for source in &mut self.sources.sources {
            if !is_wanted {
                source.watch = None;
            } else if source.watch.is_none() {
                let on_completion = move || handle.find().iter_mut().for_each(|evd| evd.refresh());
                source.watch = Some(source.ia.reactor.watch(source.queue.clone(), on_completion)?);
                is_solicited |= source.queue.arm();
                has_armed = true;
            }
        }
        // Arming has taken the notification that a sleeper may have been about to get.
        if is_solicited || (has_armed && self.has_waiter) {
            self.collect();
        }
        if is_solicited {
            self.announce();
        }
        Ok(())
    }

    /// True if a solicited message has come.
    pub(super) fn arm(&self) -> bool {
        self.sources.queues().fold(false, |has_come, queue| queue.arm() | has_come)
    }

    fn refresh(&mut self) {
        let is_solicited = self.arm();
        // Any number of quiet completions may stand before one that is not.
        if self.sources.draining > 0 || (self.sources.selective > 0 && !self.is_neglected()) {
            self.collect();
        } else {
            self.fill(self.length);
        }
        if is_solicited && !self.queue.is_empty() {
            self.announce();
        }
    }

    /// Turns into events all completions that are there now.
    pub fn collect(&mut self) {
        // Other endpoints may add completions as fast as they are taken.
        let capacity = self.sources.sources.iter().map(|source| u64::from(source.depth));
        let rounds = capacity.max().unwrap_or(0) / BATCH as u64 + 1;
        for _ in 0..rounds {
            if !self.poll() {
                break;
            }
        }
    }

    /// As `collect`, if that SRQ feeds it.
    pub fn collect_shared(&mut self, feed: &Cookies) {
        if self
            .sources
            .sources
            .iter()
            .flat_map(|source| &source.feeds)
            .any(|(known, _)| known.is(feed))
        {
            self.collect();
        }
    }

    /// Polls until `wanted` events are queued, or no completion is left.
    #[inline]
    pub(super) fn fill(&mut self, wanted: usize) {
        while self.queue.len() < wanted && self.poll() {}
    }

    /// Takes one batch from each source, and says whether more may be waiting.
    #[inline(always)]
    pub(super) fn poll(&mut self) -> bool {
        match &mut self.sources.express {
            Some((express, _)) => express.poll() && self.take_express_batch(),
            None => self.poll_each(),
        }
    }

    #[inline(never)]
    fn take_express_batch(&mut self) -> bool {
        let Sources { sources, ledgers, express: Some((express, index)), .. } = &mut self.sources
        else {
            return false;
        };
        let completions = express.completions();
        let count = completions.len();
        let is_news = translate(completions, &sources[*index], ledgers, self.queue.back());
        self.note_batch(count, is_news)
    }

    #[inline(never)]
    fn poll_each(&mut self) -> bool {
        let (mut has_more, mut index) = (false, 0);
        while let Some(source) = self.sources.sources.get(index) {
            if source.taps > 0
                && let count @ 1.. = source.queue.poll(&mut self.sources.batch)
            {
                has_more |= self.take_batch(index, count);
            }
            index += 1;
        }
        has_more
    }

    #[inline(never)]
    fn take_batch(&mut self, index: usize, count: usize) -> bool {
        let Sources { sources, ledgers, batch, .. } = &self.sources;
        let is_news = translate(batch[..count].iter(), &sources[index], ledgers, self.queue.back());
        self.note_batch(count, is_news)
    }

    /// Was it full?
    fn note_batch(&mut self, count: usize, is_news: bool) -> bool {
        self.counters.add_locked(DCNT_EVD_DEQUEUE_POLL_FOUND, count as u64);
        if is_news {
            self.announce();
        }
        count == BATCH
    }
}

/// Queues the events for `completions`, and says whether any is to wake a waiter.
#[inline(always)]
fn translate(
    completions: impl Iterator<Item: Copy + Into<Completion>>,
    source: &Source,
    ledgers: &Slab<Arc<Ledger>>,
    queue: &mut Vec<Event>,
) -> bool {
    let mut is_news = false;
    for entry in completions {
        let completion = entry.into();
        let ledger = ledgers.get((completion.id >> 32) as usize);
        match ledger.and_then(|ledger| ledger.retire_usual(&completion)) {
            Some(transfer) => {
                queue.push(Event::Transfer(transfer));
                is_news = true;
            }
            None => is_news |= take_unusual(source, ledger, entry, queue),
        }
    }
    is_news
}

/// A completion that has failed, is marked, or is a shared receive's or an extension's. Says
/// whether it is to wake a waiter.
#[inline(never)]
fn take_unusual(
    source: &Source,
    ledger: Option<&Arc<Ledger>>,
    entry: impl Into<Completion>,
    queue: &mut Vec<Event>,
) -> bool {
    let completion = entry.into();
    let own = ledger
        .filter(|ledger| ledger.ring.holds(completion.id as u32))
        .map(|ledger| (ledger, ledger.retire(&completion)));
    let Some((ledger, marked)) = own.or_else(|| shared_receive(source, &completion)) else {
        return false;
    };
    let (transfer, has_failed) = (marked.unmarked(), marked.status != DAT_DTO_SUCCESS);
    if has_failed || transfer.operation == MARKER {
        alert_endpoint(&source.ia, ledger, &transfer);
    } else {
        ledger.counters.note_completion(transfer.operation, transfer.length);
    }
    let is_shown = transfer.operation != MARKER && (has_failed || marked.operation & HIDDEN == 0);
    queue.extend(is_shown.then_some(ledger.conclude(transfer)));
    is_shown && (has_failed || marked.operation & QUIET == 0)
}

fn shared_receive<'a>(
    source: &'a Source,
    completion: &Completion,
) -> Option<(&'a Arc<Ledger>, Transfer)> {
    let (ledger, cookies) =
        source.shared.get(&completion.connection).filter(|_| completion.id & SHARED_ID != 0)?;
    if ledger.is_watched.load(Relaxed) && ledger.is_watched.swap(false, Relaxed) {
        let ep = ledger.ep;
        source
            .ia
            .reactor
            .defer(move || ep.find().iter_mut().for_each(|ep| ep.note_receives_held(1)));
    }
    let plain = Completion { arrival: Arrival::Send, immediate: 0, ..*completion };
    let completion = if ledger.is_datagram { &plain } else { completion };
    Some((
        ledger,
        Transfer::received(ledger.shared_subject, cookies.take(completion.id)?, completion),
    ))
}

/// Has the endpoint look at its connection. It cannot be done here, under the EVD's lock.
#[cold]
fn alert_endpoint(ia: &IaCore, ledger: &Ledger, transfer: &Transfer) {
    let is_news = match (transfer.operation, transfer.status) {
        (MARKER, _) => true,
        (_, DAT_DTO_ERR_FLUSHED) => !ledger.has_flushed.swap(true, Relaxed),
        (operation, status) => {
            log::warn!(
                "operation {operation} with cookie {:#x} on EP {:p} ended with DTO status {status}",
                transfer.cookie,
                ledger.ep.raw()
            );
            ledger.counters.increment(EP_ERRORS);
            // Any peer can send too long a datagram. If the queue pair has failed, a flush says so.
            let is_harmless = ledger.is_datagram && operation == DAT_DTO_RECEIVE;
            !is_harmless && !ledger.has_failed.swap(true, Relaxed)
        }
    };
    if is_news {
        let ep = ledger.ep;
        ia.reactor.defer(move || Ep::inspect(ep));
    }
}
