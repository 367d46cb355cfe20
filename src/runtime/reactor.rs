//! The thread that watches descriptors and runs timers.

use super::{
    error::{Error, Result},
    event_fd::EventFd,
    fatal,
    fork::PerProcess,
    rank,
    sync::Mutex,
    threads::{Task, join_unless_current, spawn_without_signals, survive},
    workers::Workers,
};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::pthread::{Pthread, pthread_self};
use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap},
    mem,
    os::fd::AsFd,
    panic::Location,
    sync::{Arc, OnceLock, Weak},
    thread::JoinHandle,
    time::{Duration, Instant},
};

pub type Interest = EpollFlags;

const EVENT_FD_TOKEN: u64 = 0;
/// The workers that set up QPs mostly sleep in calls to firmware, so there can be more than CPUs.
const SETUP_THREADS: usize = 8;
const FAILOVER_THREADS: usize = 4;

thread_local! {
    static IS_REACTOR: Cell<bool> = const { Cell::new(false) };
}

/// Aborts a debug build on the reactor thread. It goes before a call that may sleep, which would
/// hold up every connection's events and heartbeats.
#[inline]
#[track_caller]
pub fn assert_may_block() {
    if cfg!(debug_assertions) && IS_REACTOR.get() {
        fatal::abort(format_args!("the reactor would block at {}", Location::caller()));
    }
}

/// Runs the program's own code, which may make any DAT call even on the reactor.
pub fn allow_blocking(body: impl FnOnce()) {
    let was_reactor = cfg!(debug_assertions) && IS_REACTOR.replace(false);
    body();
    if was_reactor {
        IS_REACTOR.set(true);
    }
}

struct Handler {
    source: Arc<dyn AsFd + Send + Sync>,
    call: Box<dyn Fn() + Send + Sync>,
}

/// Keeps the thread running. Dropping the last lease waits for the thread to end, so no
/// lock may be held then.
pub struct Lease {
    reactor: Arc<Reactor>,
    thread: Option<JoinHandle<()>>,
}

impl Lease {
    pub fn take() -> Result<Arc<Self>> {
        static CURRENT: PerProcess<Mutex<rank::ReactorLease, Weak<Lease>>> = PerProcess::new();
        let mut current = CURRENT.get().lock();
        if let Some(lease) = current.upgrade() {
            return Ok(lease);
        }
        let reactor = Arc::new(Reactor::new()?);
        let thread = spawn_without_signals("datrail", {
            let reactor = reactor.clone();
            move || reactor.run()
        })?;
        let lease = Arc::new(Self { reactor, thread: Some(thread) });
        *current = Arc::downgrade(&lease);
        Ok(lease)
    }

    pub fn reactor(&self) -> &Arc<Reactor> {
        &self.reactor
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        self.reactor.setup.stop();
        self.reactor.failover.stop();
        self.reactor.disposal.stop();
        self.reactor.state.lock().stopped = true;
        self.reactor.event_fd.signal();
        join_unless_current(thread);
    }
}

pub struct Reactor {
    epoll: Epoll,
    event_fd: EventFd,
    state: Mutex<rank::Reactor, State>,
    thread: OnceLock<Pthread>,
    setup: Arc<Workers>,
    failover: Arc<Workers>,
    disposal: Arc<Workers>,
}

/// Closures are dropped outside the lock: what they own may cancel timers of its own.
#[derive(Default)]
struct State {
    last_token: u64,
    handlers: HashMap<u64, Arc<Handler>>,
    timers: BTreeMap<(Instant, u64), Task>,
    asleep: bool,
    stopped: bool,
}

impl State {
    fn next_token(&mut self) -> u64 {
        self.last_token += 1;
        self.last_token
    }
}

impl Reactor {
    fn new() -> Result<Self> {
        let failed = |errno| Error::os("create an epoll set", errno);
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(failed)?;
        let event_fd = EventFd::new()?;
        epoll
            .add(&event_fd, EpollEvent::new(EpollFlags::EPOLLIN, EVENT_FD_TOKEN))
            .map_err(failed)?;
        Ok(Self {
            epoll,
            event_fd,
            state: Mutex::default(),
            thread: OnceLock::new(),
            setup: Workers::new("datrail-setup", SETUP_THREADS),
            failover: Workers::new("datrail-urgent", FAILOVER_THREADS),
            disposal: Workers::new("datrail-dispose", 1),
        })
    }

    /// Calls `handler` for as long as `source` is readable. One call may still be under way
    /// when the watch has been dropped.
    pub fn watch(
        self: &Arc<Self>,
        source: Arc<dyn AsFd + Send + Sync>,
        handler: impl Fn() + Send + Sync + 'static,
    ) -> Result<Watch> {
        let mut state = self.state.lock();
        let token = state.next_token();
        self.epoll
            .add(&*source, EpollEvent::new(EpollFlags::EPOLLIN, token))
            .map_err(|errno| Error::os("watch a descriptor", errno))?;
        state
            .handlers
            .insert(token, Arc::new(Handler { source: source.clone(), call: Box::new(handler) }));
        Ok(Watch { reactor: self.clone(), source, token })
    }

    /// Runs `task` after `delay`, unless the timer is dropped before the task is picked up.
    pub fn after(self: &Arc<Self>, delay: Duration, task: impl FnOnce() + Send + 'static) -> Timer {
        Timer { reactor: self.clone(), key: self.schedule(delay, Box::new(task)) }
    }

    /// Runs `task` soon, after those deferred before it, with none of the caller's locks.
    pub fn defer(&self, task: impl FnOnce() + Send + 'static) {
        self.defer_by(Duration::ZERO, task);
    }

    pub fn defer_by(&self, delay: Duration, task: impl FnOnce() + Send + 'static) {
        self.schedule(delay, Box::new(task));
    }

    /// Runs `task` beside others, on a worker if the process can have one.
    pub fn offload(&self, task: impl FnOnce() + Send + 'static) {
        self.submit(&self.setup, Box::new(task));
    }

    /// As `offload`, for a step of a failover, which must not queue behind the setup of connections.
    pub fn offload_urgent(&self, task: impl FnOnce() + Send + 'static) {
        self.submit(&self.failover, Box::new(task));
    }

    fn submit(&self, workers: &Arc<Workers>, task: Task) {
        for task in workers.submit(task) {
            self.schedule(Duration::ZERO, task);
        }
    }

    /// Drops `object` on a thread of its own, where that may take seconds.
    pub fn dispose(&self, object: impl Send + 'static) {
        drop(self.disposal.submit(Box::new(move || drop(object))));
    }

    fn schedule(&self, delay: Duration, task: Task) -> (Instant, u64) {
        let mut state = self.state.lock();
        let key = (Instant::now() + delay, state.next_token());
        if !state.stopped {
            let is_first = state.timers.first_key_value().is_none_or(|(first, _)| key < *first);
            state.timers.insert(key, task);
            if is_first && mem::take(&mut state.asleep) {
                self.event_fd.signal();
            }
        }
        key
    }

    pub fn is_this_thread(&self) -> bool {
        self.thread.get() == Some(&pthread_self())
    }

    fn run(&self) {
        self.thread.get_or_init(pthread_self);
        if cfg!(debug_assertions) {
            IS_REACTOR.set(true);
        }
        let mut events = [EpollEvent::empty(); 64];
        while let Some(timeout) = self.prepare_to_sleep() {
            let count = self.epoll.wait(&mut events, timeout).unwrap_or(0);
            self.state.lock().asleep = false;
            for event in &events[..count] {
                let handler = self.state.lock().handlers.get(&event.data()).cloned();
                match handler {
                    Some(handler) => {
                        // The descriptor of a removed device reports EPOLLERR for ever.
                        if event.events() == EpollFlags::EPOLLERR {
                            self.epoll.delete(&*handler.source).ok();
                        }
                        survive(&handler.call);
                    }
                    None if event.data() == EVENT_FD_TOKEN => self.event_fd.clear(),
                    None => {}
                }
            }
            let now = Instant::now();
            while let Some(task) = self.take_due(now) {
                survive(task);
            }
        }
        let mut state = self.state.lock();
        let leftovers = (mem::take(&mut state.handlers), mem::take(&mut state.timers));
        drop(state);
        drop(leftovers);
    }

    /// How long to sleep, or `None` when it is time to stop.
    fn prepare_to_sleep(&self) -> Option<EpollTimeout> {
        let mut state = self.state.lock();
        state.asleep = true;
        let timeout = state.timers.first_key_value().map_or(EpollTimeout::NONE, |((due, _), _)| {
            let millis = due.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000);
            EpollTimeout::try_from(millis).unwrap_or(EpollTimeout::MAX)
        });
        (!state.stopped).then_some(timeout)
    }

    fn take_due(&self, now: Instant) -> Option<Task> {
        let mut state = self.state.lock();
        state.timers.first_entry().filter(|first| first.key().0 <= now).map(|due| due.remove())
    }
}

/// Keeps a descriptor in the reactor's epoll set until it is dropped.
#[must_use]
pub struct Watch {
    reactor: Arc<Reactor>,
    source: Arc<dyn AsFd + Send + Sync>,
    token: u64,
}

impl Watch {
    /// Chooses the events that call the handler. Errors and hang-ups always do.
    pub fn set_interest(&self, interest: Interest) {
        self.reactor.epoll.modify(&*self.source, &mut EpollEvent::new(interest, self.token)).ok();
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.reactor.epoll.delete(&*self.source).ok();
        let handler = self.reactor.state.lock().handlers.remove(&self.token);
        drop(handler);
    }
}

/// Cancels its task when it is dropped.
#[must_use]
pub struct Timer {
    reactor: Arc<Reactor>,
    key: (Instant, u64),
}

impl Drop for Timer {
    fn drop(&mut self) {
        let task = self.reactor.state.lock().timers.remove(&self.key);
        drop(task);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc;

    #[test]
    fn tasks_run_in_order_past_a_panic_and_a_cancelled_timer() {
        let lease = Lease::take().unwrap();
        let (sender, receiver) = mpsc::channel();
        let report = |number| {
            let sender = sender.clone();
            move || sender.send(number).unwrap()
        };
        drop(lease.reactor().after(Duration::from_secs(3600), report(0)));
        lease.reactor().defer(report(1));
        lease.reactor().defer(|| panic!("on purpose"));
        lease.reactor().defer(report(2));
        let _timer = lease.reactor().after(Duration::from_millis(2), report(3));
        drop(sender);
        assert_eq!(receiver.iter().collect::<Vec<_>>(), [1, 2, 3]);
    }

    /// Waits until `assert_may_block` has passed wherever `run` sends it.
    fn block_through(run: impl FnOnce(&Reactor, Task)) {
        let lease = Lease::take().unwrap();
        let (sender, receiver) = mpsc::channel();
        let block = move || {
            assert_may_block();
            sender.send(()).unwrap();
        };
        run(lease.reactor(), Box::new(block));
        receiver.recv().unwrap();
    }

    #[test]
    fn the_program_and_the_workers_may_block() {
        block_through(|_, task| task());
        block_through(|reactor, task| reactor.offload(task));
    }

    #[test]
    #[cfg(debug_assertions)]
    fn the_reactor_may_not_block() {
        fatal::assert_aborts("the reactor would block at src/runtime/reactor.rs", || {
            block_through(|reactor, task| reactor.defer(task));
        });
    }
}
