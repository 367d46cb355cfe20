//! The state machine that connects and disconnects one QP through rdma_cm.
//!
//! The active side resolves the address and the route, sends a REQ, moves its QP to RTS on the REP,
//! and sends the RTU. The passive side moves its QP to RTS, sends the REP, and waits for the RTU.
//! Either side ends the connection with a DREQ.

use super::{
    id::{Channel, Event, Id, Parameters},
    private_data,
};
use crate::{
    config::TrafficClass,
    runtime::{rank, reactor::Timer, sync::Mutex},
    transport::{
        self, ConnectParams, ConnectionEvent, Fault, Offer, Paths, Result,
        backoff::ConnectBackoff,
        destination, downcast_box, netdev, port_of,
        verbs::{
            handshake::{self, CmContext, stopped},
            port_core::PortCore,
            queue_pair::{QpTransition, QpTransitions, QueuePair},
        },
    },
};
use rdma_sys::{ibv_qp_state::*, rdma_cm_event_type::*};
use std::{
    collections::VecDeque,
    mem,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
    time::Duration,
};

/// REJ reason codes, from the InfiniBand specification.
const INVALID_SERVICE_ID: i32 = 8;
const CONSUMER_REJECT: i32 = 28;
/// The largest retry count that verbs allows. As an RNR retry count it means infinite.
const RETRIES: u8 = 7;
/// A REQ's private data has no spare byte, so multipath is signalled in its other fields.
/// `flow_control` = 0, which stock never sends, asks for multipath. This retry count in addition
/// means that multipath is required.
const RETRIES_IF_REQUIRED: u8 = 6;

/// The delay that an RNR NAK asks of the sender: 12 encodes 0.64 ms. rdma_cm's default is 655 ms.
const MIN_RNR_TIMER: u8 = 12;
/// How often a postponed disconnect checks whether the port is up again.
const PORT_RECHECK: Duration = Duration::from_secs(1);

/// A REQ that a listener has received, with the id that rdma_cm created for it.
pub struct ConnectRequest {
    pub id: Id,
    pub peer: SocketAddr,
    pub request: Parameters,
}

impl transport::ConnectRequest for ConnectRequest {
    fn paths(&self) -> Paths {
        match (self.request.flow_control, self.request.retries) {
            (0, RETRIES_IF_REQUIRED) => Paths::Required,
            (0, RETRIES) => Paths::Requested,
            _ => Paths::One,
        }
    }

    fn peer(&self) -> SocketAddr {
        self.peer
    }

    fn private_data(&self) -> &[u8] {
        &self.request.private_data
    }

    fn reject(self: Box<Self>, private_data: &[u8]) {
        if let Err(error) = self.id.reject(&private_data::encode_rejection(private_data)) {
            log::debug!("{} has given up already: {error}", self.peer);
        }
    }
}

struct Connecting {
    params: ConnectParams,
    /// How often address or route resolution has failed.
    timeouts: u32,
    backoff: ConnectBackoff,
    /// The timer for the next attempt, after a REJ that says that nothing listens.
    pause: Option<Timer>,
    /// On iWARP, whether an MPA request has been sent and is unanswered.
    awaits_mpa_reply: bool,
}

enum Phase {
    Idle,
    Connecting(Box<Connecting>),
    /// The REP has been sent, and the RTU has not arrived yet.
    Accepting,
    Connected,
    /// The peer has sent a DREQ, or the handshake has failed.
    Ended,
    /// `stop` has been called. After a DREQ the id is kept until the DREP or a timeout, so that the
    /// kernel retransmits a lost DREQ.
    Stopped,
    /// `stop` has been called while an MPA request was unanswered. iWARP cannot withdraw one, and
    /// destroying its id or its QP blocks until the reply or the driver's timeout. So both are kept
    /// until then, with the QP in the error state.
    Abandoned(Arc<QueuePair>),
}

struct State {
    phase: Phase,
    id: Option<Id>,
    queue_pair: Option<Arc<QueuePair>>,
    offer: Option<Offer>,
}

pub struct Handshake {
    port: Arc<PortCore>,
    channel: Arc<Channel>,
    context: CmContext,
    local_port: AtomicU16,
    state: Mutex<rank::Handshake, State>,
    /// `Some` while a worker is handling the REP. Later events wait here, to keep their order.
    backlog: Mutex<rank::CmBacklog, Option<VecDeque<Event>>>,
}

impl handshake::Handshake for Handshake {
    fn local_port(&self) -> u16 {
        self.local_port.load(Relaxed)
    }

    fn is_retrying(&self) -> bool {
        self.state.try_lock().is_some_and(
            |state| matches!(&state.phase, Phase::Connecting(it) if it.backoff.has_paused()),
        )
    }

    fn ignore_answer(&self) -> bool {
        let state = self.state.try_lock().filter(|it| matches!(it.phase, Phase::Connecting(_)));
        state.map(|mut state| state.phase = Phase::Ended).is_some()
    }

    fn offer(&self) -> Option<Offer> {
        self.state.lock().offer
    }

    fn connect(self: Arc<Self>, params: ConnectParams) -> Result<()> {
        let mut state = self.state.lock();
        state.id = Some(self.resolve(&params)?);
        let backoff = ConnectBackoff::new(&params, &self.port.settings);
        let connecting =
            Connecting { params, timeouts: 0, backoff, pause: None, awaits_mpa_reply: false };
        state.phase = Phase::Connecting(Box::new(connecting));
        Ok(())
    }

    fn accept(
        self: Arc<Self>,
        request: Box<dyn transport::ConnectRequest>,
        data: &[u8],
        offer: Option<Offer>,
    ) -> Result<()> {
        let mut state = self.state.lock();
        let queue_pair = state.queue_pair.as_ref().ok_or_else(stopped)?;
        let ConnectRequest { mut id, request, .. } = downcast_box(request)?;
        // Move the id to our own event channel. The listener may belong to another IA, which may be
        // closed before this connection ends.
        id.move_to(&self.channel)?;
        self.local_port.store(id.local_port, Relaxed);
        let limits = &self.port.info.limits;
        let reply = Parameters {
            // iWARP carries the length of private data, so the reply needs no trailer.
            private_data: match self.port.is_iwarp {
                true => data.to_vec(),
                false => private_data::encode_reply(data, offer),
            },
            responder_resources: request.responder_resources.min(limits.responder_resources as u8),
            initiator_depth: request.initiator_depth.min(limits.initiator_depth as u8),
            ..request
        };
        self.handle_events_of(&id);
        let traffic_class =
            |asked| self.port.settings.traffic_class_to_answer(asked, self.context.qos);
        self.context.make_ready(
            queue_pair,
            transitions(&id, Some(&reply), traffic_class)?,
            true,
        )?;
        id.accept(&reply, queue_pair.identity())?;
        state.id = Some(id);
        state.phase = Phase::Accepting;
        Ok(())
    }

    fn notify_comm_est(&self) {
        if let State { phase: Phase::Accepting, id: Some(id), .. } = &*self.state.lock() {
            id.notify_comm_est();
        }
    }

    fn stop(self: Arc<Self>) {
        let mut state = self.state.lock();
        let Some(queue_pair) = state.queue_pair.take() else { return };
        if matches!(&state.phase, Phase::Connecting(it) if it.awaits_mpa_reply)
            && queue_pair.enter_error_state().is_ok()
        {
            state.phase = Phase::Abandoned(queue_pair);
            return;
        }
        let phase = mem::replace(&mut state.phase, Phase::Stopped);
        self.disconnect(&mut state, phase, queue_pair.port(), queue_pair.path_params().is_some());
    }
}

impl Handshake {
    pub fn new(
        port: &Arc<PortCore>,
        channel: &Arc<Channel>,
        queue_pair: &Arc<QueuePair>,
        context: CmContext,
    ) -> Arc<Self> {
        let queue_pair = Some(queue_pair.clone());
        let state = Mutex::new(State { phase: Phase::Idle, id: None, queue_pair, offer: None });
        let port = port.clone();
        let channel = channel.clone();
        Arc::new(Self {
            port,
            channel,
            context,
            local_port: AtomicU16::new(0),
            state,
            backlog: Mutex::default(),
        })
    }

    /// Sends the DREQ or DREP that `phase` calls for, and destroys the id unless a DREP is awaited.
    ///
    /// While the QP's `port` is down this is postponed. The message could not be sent, and on Soft-RoCE
    /// the attempt would stop the port's connection manager permanently.
    fn disconnect(self: &Arc<Self>, state: &mut State, phase: Phase, port: u8, is_path: bool) {
        let Some(id) = &state.id else { return };
        // Multipath can give up a path before `IBV_EVENT_PORT_ERR` arrives, so for a path the
        // netdev is checked too.
        if self.port.device.down_since(port).is_some()
            || (is_path && !netdev::is_running(&self.port.info.interface.name))
        {
            let handshake = Arc::downgrade(self);
            return self.port.device.reactor.defer_by(PORT_RECHECK, move || {
                if let Some(handshake) = handshake.upgrade() {
                    handshake.disconnect(&mut handshake.state.lock(), phase, port, is_path);
                }
            });
        }
        let has_sent_dreq =
            matches!(phase, Phase::Connected | Phase::Ended) && id.disconnect().is_ok();
        if !(has_sent_dreq && matches!(phase, Phase::Connected)) {
            state.id = None;
        }
    }

    fn handle_events_of(self: &Arc<Self>, id: &Id) {
        let handshake = self.clone();
        id.on_event(move |event| handshake.dispatch(event));
    }

    /// Handles an rdma_cm event, on the reactor thread.
    ///
    /// A REP needs the QP moved to RTS, which is too slow for the reactor, so a worker does that.
    /// The reactor then sends the RTU and reports `Established`, so that it cannot deliver a work
    /// completion ahead of that event.
    fn dispatch(self: &Arc<Self>, event: Event) {
        let mut backlog = self.backlog.lock();
        if let Some(backlog) = &mut *backlog {
            return backlog.push_back(event);
        } else if event.kind != RDMA_CM_EVENT_CONNECT_RESPONSE {
            drop(backlog);
            return self.step(|state| self.handle(state, event));
        }
        *backlog = Some(VecDeque::new());
        let handshake = self.clone();
        self.port.device.reactor.offload(move || {
            let (data, offer) = private_data::decode_reply(event.parameters.private_data);
            let is_ready = handshake.handle_reply(offer);
            handshake.port.device.reactor.clone().defer(move || {
                handshake.step(|state| match (&state.phase, &state.id) {
                    (Phase::Connecting(_), Some(id)) => Ok(Some(match is_ready? {
                        true => id.establish().map(|()| ConnectionEvent::Established(data))?,
                        false => ConnectionEvent::Refused,
                    })),
                    _ => Ok(None),
                });
                while let Some(event) = handshake.next_in_backlog() {
                    handshake.step(|state| handshake.handle(state, event));
                }
            });
        });
    }

    /// Moves the QP to RTS after a REP. Returns false if the handshake has ended meanwhile, or if
    /// multipath is required and the peer has not offered it.
    fn handle_reply(&self, offer: Option<Offer>) -> Result<bool> {
        let state = &mut *self.state.lock();
        let State {
            phase: Phase::Connecting(connecting),
            id: Some(id),
            queue_pair: Some(queue_pair),
            ..
        } = state
        else {
            return Ok(false);
        };
        let paths = connecting.params.paths;
        if paths == Paths::Required && offer.is_none() {
            return Ok(false);
        }
        let is_path = paths == Paths::Join || offer.is_some();
        let traffic_class =
            |tos| TrafficClass { tos, ..self.port.settings.traffic_class(self.context.qos) };
        self.context.make_ready(queue_pair, transitions(id, None, traffic_class)?, is_path)?;
        state.offer = offer;
        Ok(true)
    }

    /// Takes the next postponed event. When none is left, events are handled directly again.
    fn next_in_backlog(&self) -> Option<Event> {
        let mut backlog = self.backlog.lock();
        let event = backlog.as_mut()?.pop_front();
        backlog.take_if(|_| event.is_none());
        event
    }

    /// Runs `step` under the state lock. If it yields an event, updates the phase and tells the
    /// observer after releasing the lock.
    fn step(&self, step: impl FnOnce(&mut State) -> Result<Option<ConnectionEvent>>) {
        let mut state = self.state.lock();
        let outcome = step(&mut state).unwrap_or_else(|error| {
            log::warn!("a handshake on {} failed: {error}", self.port.info.device);
            Some(match error.fault() {
                Fault::BadAddress => ConnectionEvent::Unreachable,
                _ => ConnectionEvent::Broken,
            })
        });
        let Some(outcome) = outcome else { return };
        state.phase = match outcome {
            ConnectionEvent::Established(_) => Phase::Connected,
            _ => Phase::Ended,
        };
        drop(state);
        (self.context.observer)(outcome);
    }

    /// Starts a connection attempt by resolving the peer's address. Each attempt needs a new id,
    /// because rdma_cm cannot reuse one that has failed.
    fn resolve(self: &Arc<Self>, params: &ConnectParams) -> Result<Id> {
        let local = self.port.info.address;
        let settings = &self.port.settings;
        let id = self.channel.create_id()?;
        if let tos @ 1.. = settings.traffic_class(self.context.qos).tos {
            id.set_type_of_service(tos)?;
        }
        self.handle_events_of(&id);
        let peer = destination(local, params.address.ip(), port_of(params.qualifier));
        id.resolve_address(local, peer, settings.address_timeout)?;
        Ok(id)
    }

    fn handle(
        self: &Arc<Self>,
        state: &mut State,
        event: Event,
    ) -> Result<Option<ConnectionEvent>> {
        Ok(match (&state.phase, event.kind) {
            (Phase::Stopped, _) => {
                state.id = None;
                None
            }
            (Phase::Idle | Phase::Ended, _) => None,
            (_, RDMA_CM_EVENT_ADDR_CHANGE | RDMA_CM_EVENT_TIMEWAIT_EXIT) => None,
            (Phase::Abandoned(queue_pair), _) => {
                // Destroying a QP is too slow for the reactor.
                let unused = (state.id.take(), queue_pair.clone());
                state.phase = Phase::Stopped;
                self.port.device.reactor.offload(move || drop(unused));
                None
            }
            (Phase::Connecting(_), _) => return self.handle_connecting(state, event),
            (Phase::Accepting, RDMA_CM_EVENT_ESTABLISHED) => {
                Some(ConnectionEvent::Established(Vec::new()))
            }
            (Phase::Connected, RDMA_CM_EVENT_ESTABLISHED) => None,
            (_, RDMA_CM_EVENT_DISCONNECTED) => Some(ConnectionEvent::Disconnected),
            _ => Some(ConnectionEvent::Unreachable),
        })
    }

    fn handle_connecting(
        self: &Arc<Self>,
        state: &mut State,
        event: Event,
    ) -> Result<Option<ConnectionEvent>> {
        let State {
            phase: Phase::Connecting(connecting),
            id: Some(id),
            queue_pair: Some(queue_pair),
            ..
        } = state
        else {
            return Ok(None);
        };
        connecting.awaits_mpa_reply = false;
        let settings = &self.port.settings;
        let mut try_again = |attempts| {
            connecting.timeouts += 1;
            event.status == -libc::ETIMEDOUT && connecting.timeouts < attempts
        };
        let data = event.parameters.private_data;
        match event.kind {
            RDMA_CM_EVENT_ADDR_RESOLVED => {
                self.local_port.store(event.local_port, Relaxed);
                id.resolve_route(settings.route_timeout)?;
            }
            RDMA_CM_EVENT_ROUTE_RESOLVED => {
                match self.send_request(id, queue_pair, &connecting.params) {
                    // Soft-iWARP connects its TCP socket inside `rdma_connect`, so a refusal is an
                    // error of that call and not an event.
                    Err(error) if error.fault() == Fault::Refused => {
                        return Ok(self.rejected(connecting, -libc::ECONNREFUSED, &[]));
                    }
                    sent => sent?,
                }
                connecting.awaits_mpa_reply = self.port.is_iwarp;
            }
            RDMA_CM_EVENT_ADDR_ERROR if try_again(settings.address_attempts) => {
                *id = self.resolve(&connecting.params)?;
            }
            RDMA_CM_EVENT_ROUTE_ERROR if try_again(settings.route_attempts) => {
                id.resolve_route(settings.route_timeout)?;
            }
            // Only iWARP has this event on the active side. The kernel has moved the QP to RTS.
            RDMA_CM_EVENT_ESTABLISHED => return Ok(Some(ConnectionEvent::Established(data))),
            RDMA_CM_EVENT_REJECTED => return Ok(self.rejected(connecting, event.status, &data)),
            RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR | RDMA_CM_EVENT_UNREACHABLE => {
                let cause = std::io::Error::from_raw_os_error(event.status.wrapping_abs());
                let params = &connecting.params;
                log::log!(
                    params.log_level(),
                    "rdma_cm cannot reach {}: {cause}",
                    params.address.ip()
                );
                return Ok(Some(ConnectionEvent::Unreachable));
            }
            _ => return Ok(Some(ConnectionEvent::Broken)),
        }
        Ok(None)
    }

    fn send_request(&self, id: &Id, queue_pair: &QueuePair, params: &ConnectParams) -> Result<()> {
        if self.port.is_iwarp {
            let QpTransition { attributes, mask } = id.attributes_for(IBV_QPS_INIT)?;
            queue_pair.modify(attributes, mask)?;
        }
        let request = Parameters {
            private_data: params.private_data.clone(),
            responder_resources: params.responder_resources as u8,
            initiator_depth: params.initiator_depth as u8,
            flow_control: matches!(params.paths, Paths::One | Paths::Join).into(),
            retries: if params.paths == Paths::Required { RETRIES_IF_REQUIRED } else { RETRIES },
            rnr_retries: RETRIES,
        };
        id.connect(&request, queue_pair.identity())
    }

    /// Handles a REJ. Returns the event to report, or `None` if nothing listens yet and another
    /// attempt has been scheduled.
    fn rejected(
        self: &Arc<Self>,
        connecting: &mut Connecting,
        reason: i32,
        data: &[u8],
    ) -> Option<ConnectionEvent> {
        // On iWARP the reason is a negative errno, which does not say who rejected. There, private
        // data shows that it was the peer's program.
        let is_errno = reason < 0;
        if let Some(data) = private_data::decode_rejection(data)
            && (reason == CONSUMER_REJECT || is_errno)
        {
            return Some(ConnectionEvent::Rejected(data));
        }
        // The programs of stock 1.2 reject with no data.
        if reason == CONSUMER_REJECT
            && self.port.settings.empty_rejects
            && !connecting.params.is_to_datrail
        {
            return Some(ConnectionEvent::Rejected(Vec::new()));
        }
        let nothing_listens = reason == INVALID_SERVICE_ID || is_errno;
        let Some(pause) = connecting.backoff.next_pause().filter(|_| nothing_listens) else {
            return Some(ConnectionEvent::Refused);
        };
        let handshake = self.clone();
        connecting.pause = Some(self.port.device.reactor.after(pause, move || {
            handshake.step(|state| {
                if let Phase::Connecting(connecting) = &state.phase {
                    state.id = Some(handshake.resolve(&connecting.params)?);
                }
                Ok(None)
            });
        }));
        None
    }
}

/// Asks rdma_cm for the QP's transitions, and applies our RNR timer and traffic class to them.
///
/// The passive side passes its `reply` for the RDMA read limits, which rdma_cm does not know before
/// `rdma_accept`. `traffic_class` maps the class of rdma_cm's route to the one to use.
fn transitions(
    id: &Id,
    reply: Option<&Parameters>,
    traffic_class: impl Fn(u8) -> TrafficClass,
) -> Result<QpTransitions> {
    let step = |state| {
        let QpTransition { mut attributes, mask } = id.attributes_for(state)?;
        let address = &mut attributes.ah_attr;
        let TrafficClass { tos, service_level } = traffic_class(address.grh.traffic_class);
        address.grh.traffic_class = tos;
        address.sl = service_level.unwrap_or(address.sl);
        attributes.min_rnr_timer = MIN_RNR_TIMER;
        if let Some(reply) = reply {
            attributes.max_dest_rd_atomic = reply.responder_resources;
            attributes.max_rd_atomic = reply.initiator_depth;
        }
        Ok(QpTransition { attributes, mask })
    };
    Ok(QpTransitions {
        init: step(IBV_QPS_INIT)?,
        rtr: step(IBV_QPS_RTR)?,
        rts: step(IBV_QPS_RTS)?,
    })
}
