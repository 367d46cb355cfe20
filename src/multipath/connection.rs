//! A multipath connection, which the DAT layer uses like any other `transport::Connection`.
//!
//! It keeps an `Engine` and its `Network` under one lock, and passes the engine the program's
//! posts, work completions, connection events, joins and timer ticks.

use super::{
    Hub, Rails,
    engine::{Config, Engine, Io, QpId, Tag},
    network::{Direction, Network, READ_DEPTH},
    rails::random,
    wire::{self, Join, JoinAddress, JoinReply, QpRole, Token},
};
use crate::{
    memory::{MultiPd, Quarantine, RkeyHolder},
    runtime::{
        rank,
        reactor::{Reactor, Timer},
        sync::Mutex,
    },
    transport::{
        self, Access, Completion, ConnectParams, ConnectRequest, ConnectionEvent, ConnectionSpec,
        Error, Fault, Memory, PathStatistics, QueueSpec, Region, Request, Result, Sge, Status,
        downcast_shared,
    },
};
use std::{
    net::IpAddr,
    sync::{Arc, Weak},
};

/// How many ticks, and so heartbeats, there are in one `path_timeout`.
const TICKS_PER_TIMEOUT: u32 = 6;

pub struct Spec<'a> {
    /// The CQs in this must be `Hub`s.
    pub connection: ConnectionSpec<'a>,
    pub rails: &'a Arc<Rails>,
    pub multi_pd: &'a Arc<MultiPd>,
    pub is_required: bool,
}

struct State {
    engine: Engine,
    network: Network,
    /// The data QP of the first path.
    first: QpId,
    /// The peer's address, on the active side only.
    peer: Option<IpAddr>,
    ticker: Option<Timer>,
}

/// The part of a connection that CQs, timers, join listeners and the PZ call back into.
pub(super) struct Shared {
    /// `None` once the connection has been dropped.
    state: Mutex<rank::MultipathConnection, Option<State>>,
    token: Token,
    reactor: Arc<Reactor>,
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
        state.network.pass_completions_on();
        state.network.demand_completions(state.engine.awaits_completions());
        if state.ticker.is_none() && state.engine.needs_ticks() {
            let this = self.this.clone();
            let rails = &state.network.rails;
            let tick = move || {
                if let Some(this) = this.upgrade() {
                    this.tick();
                }
            };
            state.ticker =
                Some(rails.reactor.after(rails.settings.path_timeout / TICKS_PER_TIMEOUT, tick));
        }
    }

    fn tick(&self) {
        let hubs: Vec<_> =
            self.state.lock().iter().flat_map(|state| state.network.hubs()).cloned().collect();
        for hub in &hubs {
            hub.check();
        }
        self.with(|state| {
            state.ticker = None;
            state.engine.tick(&mut state.network);
        });
    }

    /// Takes work completions that a hub has polled from this connection's QPs.
    pub fn on_completions(&self, mut completions: &[Completion]) {
        if let Some(State { engine, network, .. }) = &mut *self.state.lock() {
            while let [first, rest @ ..] = completions
                && engine.complete_express(network, first)
            {
                completions = rest;
            }
            network.pass_completions_on();
        }
        if !completions.is_empty() {
            self.on_other_completions(completions);
        }
    }

    #[inline(never)]
    fn on_other_completions(&self, completions: &[Completion]) {
        self.with(|State { engine, network, .. }| {
            for completion in completions {
                let control_message = match Tag::of(completion.id) {
                    (qp_id, Tag::ControlRecv(slot)) if completion.status == Status::Success => {
                        network.take_control_message(qp_id, slot).map(|message| (qp_id, message))
                    }
                    _ => None,
                };
                match control_message {
                    Some((qp_id, message)) => engine.handle_message(network, qp_id, &message),
                    None => engine.handle_completion(network, completion),
                }
            }
        });
    }

    /// Takes a connection event. The active side learns from the first QP's established event
    /// whether the peer offers multipath.
    pub fn on_event(&self, qp_id: QpId, mut event: ConnectionEvent) {
        self.with(|State { engine, network, first, peer, .. }| {
            if qp_id == *first
                && let Some(address) = *peer
                && let ConnectionEvent::Established(data) = &mut event
            {
                network.private_data = std::mem::take(data);
                match network
                    .path(qp_id)
                    .and_then(|path| path.offer())
                    .map(|offer| wire::decode_offer(&offer))
                {
                    Some(Some((token, qualifier))) => {
                        network.multi_pd.register_on_rails(network.rails.adapters());
                        engine.become_active(network, token, JoinAddress { address, qualifier });
                    }
                    Some(None) => event = ConnectionEvent::Refused,
                    None => log::info!("{address} offers one path only"),
                }
            }
            engine.handle_event(network, qp_id, event);
        });
    }

    pub fn on_rail_down(&self, rail: u8) {
        self.with(|state| state.engine.handle_rail_down(&mut state.network, rail));
    }

    pub fn on_join(&self, rail: u8, join: &Join, request: Box<dyn ConnectRequest>) {
        self.with(|State { engine, network, .. }| {
            if !engine.admits(network, join, rail, request.peer().ip()) {
                return request.reject(&[]);
            }
            match accept_join(network, rail, join.qp_role, request) {
                Ok(qp_id) => engine.add_qp(network, join, qp_id),
                Err(error) => log::warn!("a join failed: {error}"),
            }
        });
    }
}

fn accept_join(
    network: &mut Network,
    rail: u8,
    qp_role: QpRole,
    request: Box<dyn ConnectRequest>,
) -> Result<QpId> {
    let join_reply = JoinReply {
        probe_address: network.probe_address(rail)?,
        join_addresses: network.rails.join_addresses(),
    };
    let qp_id = network.open_qp(rail, qp_role)?;
    let accepted =
        network.path(qp_id).map_or(Ok(()), |path| path.accept(request, &join_reply.encode()));
    accepted.inspect_err(|_| network.close(qp_id)).map(|()| qp_id)
}

impl RkeyHolder for Shared {
    /// Defers the work to the reactor: the connection's lock is held across driver calls, so
    /// `dat_lmr_free` must not wait for it. The quarantine keeps the rkeys from being reused
    /// meanwhile.
    fn revoke(&self, key: u32, quarantine: Arc<Quarantine>) {
        let this = self.this.clone();
        self.reactor.defer(move || {
            if let Some(this) = this.upgrade() {
                this.with(|state| state.engine.revoke(key, quarantine));
            }
        });
    }
}

pub struct Connection {
    shared: Arc<Shared>,
    rails: Arc<Rails>,
    multi_pd: Arc<MultiPd>,
    max_length: u32,
}

impl Connection {
    pub fn new(Spec { connection, rails, multi_pd, is_required }: Spec<'_>) -> Result<Self> {
        let most_segments =
            rails.adapters().iter().map(|adapter| adapter.info().limits.segments).min();
        let direction = |queue: &QueueSpec<'_>| -> Result<_> {
            let hub =
                queue.completions.map(|hub| downcast_shared::<Hub>(hub.clone())).transpose()?;
            // Drivers round a QP's SGE limit up, and programs rely on that.
            Ok(Direction {
                hub,
                outbox: Vec::new(),
                depth: queue.depth,
                segments: queue.segments.max(most_segments.unwrap_or(1).min(4)),
            })
        };
        let directions = [direction(&connection.requests)?, direction(&connection.receives)?];
        let token = random()?;
        let shared = Arc::new_cyclic(|this| Shared {
            state: Mutex::new(None),
            token,
            reactor: rails.reactor.clone(),
            this: this.clone(),
        });
        let mut network = Network::new(
            rails,
            multi_pd,
            directions,
            connection.qos,
            connection.observer,
            Arc::downgrade(&shared),
        );
        let first = network.open_qp(0, QpRole::Data)?;
        let config = Config {
            rails: rails
                .adapters()
                .iter()
                .map(|adapter| adapter.info().interface.clone())
                .collect(),
            request_depth: connection.requests.depth,
            reconnect_timeout: rails.settings.reconnect_timeout,
            is_required,
        };
        let engine = Engine::new(config, first);
        *shared.state.lock() = Some(State { engine, network, first, peer: None, ticker: None });
        rails.add_connection(token, &shared);
        let max_length = rails.adapters()[0].info().limits.message_bytes;
        Ok(Self { shared, rails: rails.clone(), multi_pd: multi_pd.clone(), max_length })
    }

    fn with(&self, act: impl FnOnce(&mut State) -> Result<()>) -> Result<()> {
        self.shared.with(act).unwrap_or(Ok(()))
    }
}

fn check_segments(segments: &[Sge], direction: &Direction) -> Result<()> {
    match segments.len() <= direction.segments as usize {
        true => Ok(()),
        false => Err(Error::new(
            Fault::BadArgument,
            "more segments than the endpoint's attributes allow",
        )),
    }
}

impl transport::Connection for Connection {
    fn number(&self) -> u32 {
        0
    }

    fn local_port(&self) -> u16 {
        self.shared
            .with(|state| state.network.path(state.first).map(|path| path.local_port()))
            .flatten()
            .unwrap_or(0)
    }

    fn connect(&mut self, mut params: ConnectParams) -> Result<()> {
        let limits = self.rails.adapters()[0].info().limits;
        params.responder_resources =
            params.responder_resources.max(READ_DEPTH.min(limits.responder_resources));
        params.initiator_depth = params.initiator_depth.max(READ_DEPTH.min(limits.initiator_depth));
        self.with(|state| {
            state.peer = Some(params.address.ip());
            state.network.path(state.first).map_or(Ok(()), |path| path.connect(params))
        })
    }

    fn accept(&mut self, request: Box<dyn ConnectRequest>, private_data: &[u8]) -> Result<()> {
        let offer = wire::encode_offer(self.shared.token, self.rails.join_addresses()[0].qualifier);
        self.with(|State { engine, network, first, .. }| {
            network.multi_pd.register_on_rails(network.rails.adapters());
            engine.become_passive(network, request.peer().ip());
            network
                .path(*first)
                .map_or(Ok(()), |path| path.accept_with_offer(request, private_data, offer))
        })
    }

    fn post_request(&mut self, request: &Request<'_>) -> Result<()> {
        if request.length > self.max_length {
            return Err(Error::new(Fault::BadArgument, "the message is above max_message_size"));
        }
        let mut guard = self.shared.state.lock();
        let Some(state) = &mut *guard else { return Ok(()) };
        let State { engine, network, .. } = state;
        check_segments(request.segments, &network.requests)?;
        let is_inline =
            !request.operation.has_answer() && request.length.wrapping_sub(1) < network.max_inline;
        let load = |bytes: &mut [u8]| self.multi_pd.ia_rail().load_inline(request.segments, bytes);
        if !engine.post_express(network, request, load, is_inline) {
            let op = engine.add_request(request);
            if is_inline {
                op.copy_payload(load);
            }
            self.shared.advance(state);
        }
        Ok(())
    }

    fn post_receive(&mut self, id: u64, segments: &[Sge]) -> Result<()> {
        let mut guard = self.shared.state.lock();
        let Some(state) = &mut *guard else { return Ok(()) };
        check_segments(segments, &state.network.receives)?;
        if !state.engine.post_receive(&mut state.network, id, segments) {
            self.shared.advance(state);
        }
        Ok(())
    }

    fn open_window(&mut self, memory: Memory, access: Access) -> Result<Box<dyn Region>> {
        let plain = self.shared.with(|State { engine, network, first, .. }| {
            let path = network.path(*first).filter(|_| !engine.is_multipath())?;
            Some(path.open_window(memory, access))
        });
        if let Some(window) = plain.flatten() {
            return window;
        }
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

    fn stop(&mut self) -> Result<()> {
        self.shared.with(|state| state.engine.stop(&mut state.network));
        Ok(())
    }

    fn path_statistics(&self) -> Vec<PathStatistics> {
        self.shared.with(|state| state.engine.statistics()).unwrap_or_default()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.rails.remove_connection(&self.shared.token);
        // The state is dropped under the lock, so that no other thread is left holding a QP.
        *self.shared.state.lock() = None;
    }
}
