//! A multipath connection: the supervisor of one endpoint's work queues.
//!
//! It keeps an `Engine` and its `Network` under one lock, and passes the engine the program's
//! posts, the completions that the EVDs cannot retire themselves, connection events, joins and
//! timeouts. `jobs` makes the slow driver calls outside that lock. The exception is an MR on another
//! rail that was evicted for lack of locked memory, and is registered again when it is needed.

mod diversion;
mod handshake;
mod jobs;
mod member;
mod network;
mod qp_factory;

use super::{
    cq_owner::{CqOwner, Polled, SharedReceives, Supervisor},
    engine::{Config, Engine, HEARTBEATS_PER_TIMEOUT, Io, QpId, Tag},
    rails::{MIN_SEGMENTS, Rails, random},
    wire::{Features, QpRole, Token},
};
use crate::{
    config::{Primary, Provider, Qos, Scheduling},
    memory::{MultiPd, Quarantine, RkeyHolder},
    queue::{Cursor, Direction, PerQueue},
    runtime::{
        cancellation, rank,
        reactor::Timer,
        sync::{Mutex, MutexGuard},
    },
    transport::{
        Access, Completion, ConnectionEvent, Error, Fault, Memory, Observer, PathStatistics,
        Region, Request, Result, Sge, Status,
    },
};
use diversion::Search;
use network::{Input, Network};
use qp_factory::QpFactory;
use std::{
    mem,
    net::IpAddr,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

/// One of the endpoint's work queues.
#[derive(Clone)]
pub struct QueueSpec {
    /// `None` promises that nothing is posted in this direction.
    pub evd: Option<Arc<dyn CqOwner>>,
    pub cursor: Arc<Cursor>,
    pub depth: u32,
    pub segments: u32,
}

pub struct Spec<'a> {
    pub queues: PerQueue<QueueSpec>,
    pub rails: &'a Arc<Rails>,
    pub multi_pd: &'a Arc<MultiPd>,
    pub qos: Qos,
    pub observer: Observer<ConnectionEvent>,
    pub shared_receives: Option<Arc<dyn SharedReceives>>,
    pub is_required: bool,
    /// The connection keeps to one QP until it needs more, if the peer agrees.
    pub may_be_lazy: bool,
}

struct State {
    engine: Engine,
    network: Network,
    /// The data QP of the first path.
    first: QpId,
    /// The peer's address, on the active side, until it has answered.
    peer: Option<IpAddr>,
    search: Option<Box<Search>>,
    /// On the active side, the QP of a request on rail 0 whose answer is being fetched on another
    /// rail. Closing it sooner would end the peer's accept.
    abandoned: Option<QpId>,
    /// On the passive side, the private data of an accept on rail 0, until it has reached the peer.
    unconfirmed_accept: Option<Vec<u8>>,
    /// The first path is not on the IA's own rail.
    is_diverted: bool,
    /// The reactor's timer, and its deadline on the engine's clock.
    timer: Option<(Timer, Duration)>,
    /// Whether each EVD has been told that the engine has completions for it.
    is_evd_told: PerQueue<bool>,
}

/// The part of a connection that EVDs, timers, workers, join listeners and the PZ call back into.
struct Shared {
    /// `None` once the connection has been dropped.
    state: Mutex<rank::MultipathConnection, Option<State>>,
    /// Held by the thread that runs the connection's jobs.
    factory: Mutex<rank::QpFactory, QpFactory>,
    token: Token,
    features: Features,
    shares_receives: bool,
    rails: Arc<Rails>,
    this: Weak<Self>,
}

impl Shared {
    /// Runs `act` under the lock, and then advances the engine. `None` if the connection has been
    /// dropped.
    fn with<T>(&self, act: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut state = self.state.lock();
        let state = state.as_mut()?;
        let outcome = act(state);
        self.advance(state);
        Some(outcome)
    }

    #[inline(never)]
    fn advance(&self, state: &mut State) {
        state.engine.advance(&mut state.network);
        self.publish(state);
    }

    /// Tells the EVDs, the workers and the reactor what the engine now needs of them.
    fn publish(&self, State { engine, network, timer, is_evd_told, .. }: &mut State) {
        network.follow(engine);
        let has_completions = engine.has_completions();
        let was_told = mem::replace(is_evd_told, has_completions.clone());
        let is_news = [
            has_completions.requests && !was_told.requests,
            has_completions.receives && !was_told.receives,
        ];
        for (evd, is_news) in network.evds.both().into_iter().zip(is_news) {
            if let Some(evd) = evd.as_ref().filter(|_| is_news) {
                evd.clone().poll_soon();
            }
        }
        self.schedule_jobs(network);
        if let Some(due) = engine.poll_timeout()
            && timer.as_ref().is_none_or(|(_, deadline)| due < *deadline)
        {
            let this = self.this.clone();
            let expire = move || {
                if let Some(this) = this.upgrade() {
                    this.with(|state| {
                        state.timer = None;
                        state.engine.handle_timeout(&mut state.network);
                    });
                }
            };
            *timer =
                Some((self.rails.reactor.after(due.saturating_sub(network.now()), expire), due));
        }
    }

    fn on_event(&self, qp_id: QpId, event: ConnectionEvent) {
        self.with(|state| state.take_input(qp_id, Input::Event(event)));
    }
}

impl State {
    /// Passes a QP's input to the engine, or holds it while a job has yet to make the QP ready for
    /// it.
    fn take_input(&mut self, qp_id: QpId, input: Input) {
        let Some(input) = self.network.unless_held(qp_id, input) else { return };
        let Self { engine, network, .. } = self;
        match input {
            Input::Event(event) => self.take_event(qp_id, event),
            Input::Completion(completion) => {
                let control_message = match Tag::of(completion.id) {
                    Some((_, Tag::ControlRecv(slot))) if completion.status == Status::Success => {
                        network.take_control_message(qp_id, slot)
                    }
                    _ => None,
                };
                match control_message {
                    Some(message) => engine.handle_message(network, qp_id, &message),
                    None => engine.handle_completion(network, &completion),
                }
            }
        }
    }

    fn take_event(&mut self, qp_id: QpId, event: ConnectionEvent) {
        if event == ConnectionEvent::TraitsChanged {
            return self.engine.handle_new_traits(&self.network, qp_id);
        }
        if qp_id == self.first {
            self.unconfirmed_accept = None;
            self.close_abandoned();
        }
        match self.filter_event(qp_id, event) {
            Some(ConnectionEvent::Established(data)) if qp_id == self.first => {
                self.on_first_established(data)
            }
            Some(event) => self.engine.handle_event(&mut self.network, qp_id, event),
            None => {}
        }
    }
}

impl Supervisor for Shared {
    fn exchange(
        &self,
        polled: Option<Polled<'_>>,
        direction: Option<Direction>,
        out: &mut Vec<Completion>,
    ) {
        let Some(state) = &mut *self.state.lock() else {
            // Nothing else would ever end a receive of the SRQ that a closing QP has flushed.
            let is_shared = self.shares_receives && direction == Some(Direction::Receives);
            let completion = polled.map(|polled| *polled.completion);
            return out.extend(completion.filter(|it| is_shared && Tag::of(it.id).is_none()));
        };
        if let Some(Polled { completion, cq }) = polled {
            if !matches!(completion.status, Status::Success | Status::Flushed) {
                log::info!("QP {} has reported {:?}", completion.connection, completion.status);
            }
            if let Some((qp_id, _)) = Tag::of(completion.id) {
                state.take_input(qp_id, Input::Completion(*completion));
            } else if let Some(direction) = direction {
                let State { engine, network, .. } = state;
                match network.qp_of(cq, completion.connection) {
                    Some(qp_id) => {
                        engine.handle_direct_completion(network, qp_id, direction, completion)
                    }
                    None => engine.handle_stray_completion(direction, completion),
                }
            }
            state.engine.advance(&mut state.network);
        }
        if let Some(direction) = direction {
            state.engine.take_completions(direction, out);
        }
        self.publish(state);
    }
}

impl RkeyHolder for Shared {
    /// Defers the work to the reactor: `dat_lmr_free` may be called from a hook in `malloc`, under
    /// the connection's lock. The quarantine keeps the rkeys from being reused meanwhile.
    fn revoke(&self, key: u32, quarantine: Arc<Quarantine>) {
        let this = self.this.clone();
        self.rails.reactor.defer(move || {
            if let Some(this) = this.upgrade() {
                this.with(|state| state.engine.revoke(key, quarantine));
            }
        });
    }
}

/// Once it is dropped, a connection touches no buffer and adds no completion.
pub struct Connection {
    shared: Arc<Shared>,
    multi_pd: Arc<MultiPd>,
    max_length: u32,
    max_segments: PerQueue<u32>,
}

impl Connection {
    /// Creates the first path's data QP, and so may block in the driver.
    pub fn new(spec: Spec<'_>) -> Result<Self> {
        let Spec {
            queues,
            rails,
            multi_pd,
            qos,
            observer,
            shared_receives,
            is_required,
            may_be_lazy,
        } = spec;
        let table = rails.table();
        let adapters = &table.adapters;
        let most_segments = adapters.iter().map(|adapter| adapter.info().limits.segments).min();
        let queues = queues.map(|queue| QueueSpec {
            segments: queue.segments.max(most_segments.unwrap_or(1).min(MIN_SEGMENTS)),
            ..queue.clone()
        });
        let token = random()?;
        let mut features = Features::all();
        features.set(Features::LAZY_PATHS, may_be_lazy && !is_required);
        let shares_receives = shared_receives.is_some();
        let shared = Arc::new_cyclic(|this| Shared {
            state: Mutex::new(None),
            factory: Mutex::new(QpFactory::new(
                rails,
                multi_pd,
                &queues,
                shared_receives.clone(),
                qos,
                this,
            )),
            token,
            features,
            shares_receives,
            rails: rails.clone(),
            this: this.clone(),
        });
        let evds = queues.map(|queue| queue.evd.clone());
        let mut network = Network::new(rails, multi_pd, evds, shared_receives, observer, &shared);
        network.add_rails(adapters.len());
        let first = network.add(0);
        let factory = shared.factory.lock();
        factory.note_rails(&table.rails);
        let first_qp = factory.create(first, 0, QpRole::Data, true)?;
        drop(factory);
        network.put_back(first, first_qp);
        let settings = &rails.settings;
        let config = Config {
            rails: table.rails.clone(),
            features,
            request_depth: queues.requests.depth,
            reconnect_timeout: settings.path_wait(),
            // Nothing breaks an idle plain connection of rdma_cm while its port is up.
            waits_when_idle: rails.provider == Provider::RdmaCm
                && settings.reconnect_timeout.is_none(),
            heartbeat_interval: settings.path_timeout / HEARTBEATS_PER_TIMEOUT,
            longest_demotion: settings.demotion_limit,
            measures: settings.scheduling == Scheduling::Measured,
            times_data_qps: rails.provider != Provider::Tcp,
            is_required,
            idle_timeout: settings.idle_timeout,
            spreads: settings.primary == Primary::Spread,
            shares_receives,
        };
        let engine = Engine::new(config, first, queues.map(|queue| queue.cursor.clone()));
        let is_evd_told = PerQueue::default();
        *shared.state.lock() = Some(State {
            engine,
            network,
            first,
            peer: None,
            search: None,
            abandoned: None,
            unconfirmed_accept: None,
            is_diverted: false,
            timer: None,
            is_evd_told,
        });
        rails.add_member(token, shared.this.clone());
        Ok(Self {
            shared,
            multi_pd: multi_pd.clone(),
            max_length: adapters[0].info().limits.message_bytes,
            max_segments: queues.map(|queue| queue.segments),
        })
    }

    pub fn local_port(&self) -> u16 {
        self.shared.with(|state| state.network.local_port(state.first)).unwrap_or(0)
    }

    /// As `transport::Connection::port_down_since`, for the first QP.
    pub fn port_down_since(&self) -> Option<Instant> {
        self.shared.with(|state| state.network.path(state.first)?.port_down_since())?
    }

    /// Says that the program has been given the established event.
    pub fn note_established(&mut self) {
        self.shared.with(|state| state.engine.withhold_receives(false));
    }

    /// Posts a request of the send queue. Their `wr_id`s must count up from 0 in the lower half.
    #[inline(always)]
    pub fn post_request(&mut self, request: &Request<'_>) -> Result<()> {
        check_segments(request.segments, self.max_segments.requests)?;
        let mut guard = self.shared.state.lock();
        if let Some(State { engine, network, .. }) = &mut *guard
            && engine.post_direct(network, request, request.fits_inline(network.max_inline))
        {
            return Ok(());
        }
        // The copy keeps `request` out of memory on the path above.
        self.add_request(guard, &{ *request })
    }

    #[inline(never)]
    fn add_request(
        &self,
        mut guard: MutexGuard<'_, rank::MultipathConnection, Option<State>>,
        request: &Request<'_>,
    ) -> Result<()> {
        if request.length > self.max_length {
            return Err(Error::new(Fault::BadArgument, "the message is above max_message_size"));
        }
        let _postponed = cancellation::postpone();
        if let Some(state) = &mut *guard {
            let is_inline = request.fits_inline(state.network.max_inline);
            state.engine.add_request(&mut state.network, request, is_inline);
            self.shared.advance(state);
        }
        Ok(())
    }

    /// Posts a receive. Their `wr_id`s must count up from 0 in the lower half.
    #[inline(always)]
    pub fn post_receive(&mut self, id: u64, segments: &[Sge]) -> Result<()> {
        check_segments(segments, self.max_segments.receives)?;
        if let Some(state) = &mut *self.shared.state.lock()
            && !state.engine.post_receive(&mut state.network, id, segments)
        {
            let _postponed = cancellation::postpone();
            self.shared.advance(state);
        }
        Ok(())
    }

    /// As `transport::Connection::open_window`.
    pub fn open_window(&mut self, memory: Memory, access: Access) -> Result<Box<dyn Region>> {
        let plain = self.shared.with(|State { engine, network, first, .. }| {
            let path = network.path(*first).filter(|_| !engine.is_multipath())?;
            Some(path.open_window(memory, access))
        });
        if let Some(window) = plain.flatten() {
            return window;
        }
        // The job that does this may not have run yet, and the peer is told the rkeys only once.
        self.multi_pd.register_on_rails(&self.shared.rails.table().adapters);
        let window = self.multi_pd.open_window(memory, access)?;
        self.shared.with(|State { engine, network, .. }| {
            network.export_rkeys(window.alias.remote_key);
            engine.announce_rmr(
                window.alias.remote_key,
                network.export_rkeys(window.real.remote_key),
            );
        });
        Ok(Box::new(window))
    }

    /// Disconnects, and starts to flush all work. It blocks in the driver, rather than wait for a
    /// worker: the caller may be the last one.
    pub fn stop(&mut self) {
        self.shared.with(|state| {
            state.network.has_runner = true;
            state.network.has_urgent_runner = true;
            state.engine.withhold_receives(false);
            state.engine.stop(&mut state.network);
            state.end_search();
            state.close_abandoned();
        });
        self.shared.run_jobs();
    }

    /// As `Engine::fail_on_purpose`.
    pub fn fail_path(&mut self, pair: usize) {
        self.shared.with(|state| state.engine.fail_on_purpose(&mut state.network, pair));
    }

    /// The state and counters of each path. Empty if the peer has offered one path only.
    pub fn path_statistics(&self) -> Vec<PathStatistics> {
        let statistics = |state: &mut State| {
            state.engine.account();
            state.engine.statistics()
        };
        self.shared.with(statistics).unwrap_or_default()
    }
}

#[inline(always)]
fn check_segments(segments: &[Sge], limit: u32) -> Result<()> {
    if segments.len() > limit as usize {
        return Err(Error::new(
            Fault::BadArgument,
            "more segments than the endpoint's attributes allow",
        ));
    }
    Ok(())
}

impl Drop for Connection {
    fn drop(&mut self) {
        let ending = self.shared.state.lock().as_ref().map(|State { engine, network, .. }| {
            (network.prompt_token, !engine.reason_to_reject().is_empty())
        });
        let (prompt_token, is_broken) = ending.unwrap_or_default();
        self.shared.rails.remove_member(self.shared.token, prompt_token, is_broken);
        // With this lock held, no other thread is left holding a QP.
        let factory = self.shared.factory.lock();
        let state = self.shared.state.lock().take();
        // Destroying the QPs can take seconds, for which a worker must not wait.
        drop(factory);
        drop(state);
    }
}
