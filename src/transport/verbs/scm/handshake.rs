//! The state machine that connects and disconnects one QP over a TCP socket.
//!
//! The active side sends a request. The passive side moves its QP to RTS and replies. The active
//! side moves its own QP to RTS and sends the RTU. The socket then stays open, and a disconnect
//! request (DREQ) or its closing ends the connection.
//!
//! For a UD QP the same exchange only looks up the peer's address, and the socket is then closed.

use super::{
    Addressing,
    addressing::NegotiatedParams,
    gid::Gid,
    message::{self, DISCONNECT_REQUEST, Extension, Header, REJECT, REPLY, REQUEST, RTU_BYTES},
    request::ConnectRequest,
    tcp_port,
};
use crate::{
    runtime::{
        rank,
        reactor::{Interest, Timer, Watch},
        sync::Mutex,
    },
    transport::{
        self, ConnectParams, ConnectionEvent, Error, Fault, Offer, Paths, Resolution, Result,
        downcast_box,
        socket::{self, Connector, Progress, Reader},
        verbs::{
            handshake::{self, CmContext, stopped},
            port_core::{PortCore, mtu},
            queue_pair::QueuePair,
            sequence::PSN_MASK,
        },
    },
};
use socket2::Socket;
use std::{
    io::ErrorKind,
    mem,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering::Relaxed},
    },
    time::Duration,
};

/// The initial PSN that stock always uses.
const STOCK_PSN: u32 = 1;
/// How long a peer's DREQ is held back. It travels over TCP, and can overtake the RC ACK of the
/// very message that prompted it. Flushing the QP at once would fail that send.
const LAST_ACK_WAIT: Duration = Duration::from_millis(10);

struct Connecting {
    params: ConnectParams,
    connector: Connector,
    request: Header,
    plain_gid: Gid,
    routable_gid: Option<Gid>,
}

/// How the wait for the peer's reply has ended.
enum Answer {
    Message { header: Header, private_data: Vec<u8> },
    Failure(ConnectionEvent),
}

impl From<ConnectionEvent> for Answer {
    fn from(event: ConnectionEvent) -> Self {
        Self::Failure(event)
    }
}

enum Phase {
    Idle,
    Connecting(Box<Connecting>),
    /// A worker is moving the QP to RTS, or creating the AH for a UD peer.
    Preparing,
    /// The reply has been sent. The event is reported when the peer's RTU arrives.
    Accepting(ConnectionEvent),
    Connected,
    Ended,
}

struct State {
    phase: Phase,
    socket: Option<Arc<Socket>>,
    watch: Option<Watch>,
    timer: Option<Timer>,
    /// Collects the RTU, and later the DREQ.
    reader: Reader,
    queue_pair: Option<Arc<QueuePair>>,
    offer: Option<Offer>,
}

pub struct Handshake {
    port: Arc<PortCore>,
    addressing: Arc<Addressing>,
    context: CmContext,
    local_port: AtomicU16,
    state: Mutex<rank::Handshake, State>,
}

type Outcome = Result<Option<ConnectionEvent>>;

impl Handshake {
    pub fn new(
        port: &Arc<PortCore>,
        addressing: &Arc<Addressing>,
        queue_pair: &Arc<QueuePair>,
        context: CmContext,
    ) -> Arc<Self> {
        let state = Mutex::new(State {
            phase: Phase::Idle,
            socket: None,
            watch: None,
            timer: None,
            reader: Reader::default(),
            queue_pair: Some(queue_pair.clone()),
            offer: None,
        });
        Arc::new(Self {
            port: port.clone(),
            addressing: addressing.clone(),
            context,
            local_port: AtomicU16::new(0),
            state,
        })
    }

    /// Whether the handshake is over. It never blocks, and says false if the lock is taken.
    pub fn has_ended(&self) -> bool {
        self.state.try_lock().is_some_and(|state| matches!(state.phase, Phase::Ended))
    }

    /// Builds the header that describes our port and QP to the peer.
    fn header(
        &self,
        kind: u16,
        queue_pair: &QueuePair,
        gid: Gid,
        extension: Extension,
    ) -> Result<Header> {
        let PortCore { device, number, info, .. } = &*self.port;
        let port = device.port_attributes(*number)?;
        // Refuse a multipath QP on a port that is not active. The socket may work all the same, and
        // each attempt would then block a worker in `ibv_modify_qp`.
        if self.context.path.is_some() && !self.port.is_active() {
            return Err(Error::new(Fault::BadAddress, self.port.condition()));
        }
        let mtu = (mtu(&port, &self.port.settings).ilog2() - 7) as u8;
        let mut header = Header::new(kind, info.limits.responder_resources as u8, mtu, extension);
        header.lid = port.lid.into();
        header.gid = gid.value;
        header.qpn = queue_pair.number().into();
        header.service = queue_pair.kind as u8;
        Ok(header)
    }

    /// Derives the QP attributes from both headers. The destination is the GID in the peer's
    /// header, which `accept` may replace with the peer's routable GID.
    fn negotiated(&self, own: &Header, peer: &Header, own_gid: Gid) -> NegotiatedParams {
        let limits = &self.port.info.limits;
        NegotiatedParams {
            own_gid,
            peer_gid: peer.gid,
            peer_lid: peer.lid.get(),
            peer_qpn: peer.qpn.get(),
            first_psn: peer
                .extension()
                .map_or(STOCK_PSN, |extension| extension.first_psn.get() & PSN_MASK),
            mtu: own.mtu().min(peer.mtu()),
            responder_resources: limits.responder_resources as u8,
            initiator_depth: peer
                .responder_resources()
                .unwrap_or(u8::MAX)
                .min(limits.initiator_depth as u8),
            traffic_class: self.port.settings.traffic_class(self.context.qos),
        }
    }

    /// Moves an RC QP to RTS, or creates the peer's AH for a UD QP. Returns the event to report
    /// when the handshake is complete.
    fn make_ready(
        &self,
        queue_pair: &QueuePair,
        negotiated: &NegotiatedParams,
        is_path: bool,
        mut resolution: Resolution,
    ) -> Result<ConnectionEvent> {
        if queue_pair.is_datagram() {
            resolution.destination.address =
                queue_pair.domain.address_handle(self.addressing.destination(negotiated))?;
            resolution.destination.key = negotiated.peer_qpn;
            return Ok(ConnectionEvent::Resolved(Box::new(resolution)));
        }
        self.context
            .make_ready(queue_pair, self.addressing.transitions(negotiated), is_path)
            .map_err(|error| {
                error.with_advice(Fault::BadAddress, "check that the ports meet, and see gid_index")
            })?;
        let answer = if resolution.is_passive { Vec::new() } else { resolution.private_data };
        Ok(ConnectionEvent::Established(answer))
    }

    /// Has the reactor call `on_socket_ready` whenever the socket is ready for `interest`.
    fn watch(self: &Arc<Self>, state: &mut State, interest: Interest) -> Result<()> {
        let socket = state.socket.clone().ok_or_else(stopped)?;
        let this = Arc::downgrade(self);
        let on_ready = move || {
            if let Some(this) = this.upgrade() {
                this.step(Self::on_socket_ready);
            }
        };
        state
            .watch
            .insert(self.port.device.reactor.watch(socket, on_ready)?)
            .set_interest(interest);
        Ok(())
    }

    /// Runs `step` after `delay`, unless the returned timer is dropped first.
    fn after(
        self: &Arc<Self>,
        delay: Duration,
        step: fn(&Arc<Self>, &mut State) -> Outcome,
    ) -> Option<Timer> {
        let this = Arc::downgrade(self);
        let task = move || {
            if let Some(this) = this.upgrade() {
                this.step(step);
            }
        };
        Some(self.port.device.reactor.after(delay, task))
    }

    /// Runs `step` under the state lock. If it yields an event, updates the phase and tells the
    /// observer after releasing the lock.
    fn step(self: &Arc<Self>, step: impl FnOnce(&Arc<Self>, &mut State) -> Outcome) {
        let mut state = self.state.lock();
        if matches!(state.phase, Phase::Ended) {
            return;
        }
        let outcome = step(self, &mut state).unwrap_or_else(|error| {
            log::warn!("a handshake on {} failed: {error}", self.port.info.device);
            Some(match error.fault() {
                Fault::BadAddress => ConnectionEvent::Unreachable,
                _ => ConnectionEvent::Broken,
            })
        });
        let Some(outcome) = outcome else { return };
        state.timer = None;
        match outcome {
            ConnectionEvent::Established(_) => {
                state.phase = Phase::Connected;
                state.reader = Reader::default();
                // Turn TCP keepalive off for a multipath QP. Heartbeats watch its host, and it must
                // survive a failure of the network that carries the socket. A lazy connection turns
                // keepalive on again.
                if state.queue_pair.as_ref().is_some_and(|pair| pair.path_params().is_some())
                    && let Some(socket) = &state.socket
                {
                    socket.set_keepalive(false).ok();
                }
            }
            ConnectionEvent::Resolved(_) => self.close(&mut state, &[]),
            ConnectionEvent::Disconnected => self.close(&mut state, &DISCONNECT_REQUEST),
            _ => {
                state.phase = Phase::Ended;
                state.watch = None;
                state.socket = None;
            }
        }
        drop(state);
        (self.context.observer)(outcome);
    }

    /// Ends the handshake, and closes the socket after sending `final_message`.
    fn close(&self, state: &mut State, final_message: &[u8]) {
        state.phase = Phase::Ended;
        state.watch = None;
        state.timer = None;
        if let Some(socket) = state.socket.take() {
            socket::send_whole(&socket, final_message).ok();
            socket::close_in_order(socket, &self.port.device.reactor);
        }
    }

    /// Starts a non-blocking TCP connect to the peer's listener.
    fn start_attempt(self: &Arc<Self>, state: &mut State) -> Outcome {
        let Phase::Connecting(connecting) = &mut state.phase else { return Ok(None) };
        let socket = connecting.connector.start(&self.port.settings)?;
        self.local_port.store(socket::local_port(&socket), Relaxed);
        state.socket = Some(Arc::new(socket));
        self.watch(state, Interest::EPOLLOUT).map(|()| None)
    }

    /// Sends or reads the message that the current phase expects.
    fn on_socket_ready(self: &Arc<Self>, state: &mut State) -> Outcome {
        let (Some(socket), Some(watch)) = (&state.socket, &state.watch) else { return Ok(None) };
        match &mut state.phase {
            Phase::Connecting(connecting) => match connecting.advance(socket, watch) {
                Progress::Pending => Ok(None),
                Progress::TryAgain(pause) => {
                    state.watch = None;
                    state.socket = None;
                    state.timer = self.after(pause, Self::start_attempt);
                    Ok(None)
                }
                Progress::Done(Answer::Message { header, private_data }) => {
                    self.handle_reply(state, header, private_data)
                }
                Progress::Done(Answer::Failure(event)) => Ok(Some(event)),
            },
            Phase::Accepting(event) => Ok(match state.reader.bytes(socket, RTU_BYTES) {
                Ok(None) => None,
                Ok(Some(bytes)) if message::is_rtu(bytes) => {
                    Some(mem::replace(event, ConnectionEvent::Broken))
                }
                _ => Some(ConnectionEvent::Refused),
            }),
            // Any byte counts as a DREQ. So does a closed socket: programs exit without
            // disconnecting, and their peers expect `Disconnected`, as stock reports it.
            Phase::Connected => Ok(match state.reader.bytes(socket, 1) {
                Ok(None) => None,
                Err(cause)
                    if !matches!(
                        cause.kind(),
                        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset
                    ) =>
                {
                    log::warn!("a peer cannot be reached: {cause}");
                    Some(socket::failure(&cause, ConnectionEvent::Broken))
                }
                _ => {
                    let report = |_: &_, _: &mut _| Ok(Some(ConnectionEvent::Disconnected));
                    state.watch = None;
                    state.timer = self.after(LAST_ACK_WAIT, report);
                    None
                }
            }),
            Phase::Idle | Phase::Preparing | Phase::Ended => Ok(None),
        }
    }

    fn handle_reply(self: &Arc<Self>, state: &mut State, answer: Header, data: Vec<u8>) -> Outcome {
        let Phase::Connecting(connecting) = &state.phase else { return Ok(None) };
        let extension = answer.extension();
        let paths = connecting.params.paths;
        state.offer = extension.and_then(Extension::offer);
        let is_acceptable = answer.service == connecting.request.service
            && (state.offer.is_some() || paths != Paths::Required);
        match answer.kind.get() {
            REJECT => return Ok(Some(ConnectionEvent::Rejected(data))),
            REPLY if is_acceptable => {}
            _ => return Ok(Some(ConnectionEvent::Refused)),
        }
        let is_routable = extension.is_some_and(|extension| extension.is_routable == 1);
        let gid = connecting.routable_gid.filter(|_| is_routable).unwrap_or(connecting.plain_gid);
        let negotiated = self.negotiated(&connecting.request, &answer, gid);
        let resolution = Resolution::of(connecting.params.address, data, false);
        let is_path = paths == Paths::Join || state.offer.is_some();
        self.prepare(state, negotiated, is_path, resolution, answer.rtu()).map(|()| None)
    }

    /// Runs `make_ready` on a worker, since on RoCE it can wait a second for neighbour resolution.
    /// The reactor then sends `message`, the reply or the RTU, so that it cannot deliver a work
    /// completion ahead of the connection event.
    fn prepare(
        self: &Arc<Self>,
        state: &mut State,
        negotiated: NegotiatedParams,
        is_path: bool,
        resolution: Resolution,
        message: Vec<u8>,
    ) -> Result<()> {
        let this = self.clone();
        let queue_pair = state.queue_pair.clone().ok_or_else(stopped)?;
        let is_passive = resolution.is_passive;
        state.phase = Phase::Preparing;
        state.watch = None;
        self.port.device.reactor.offload(move || {
            let event = this.make_ready(&queue_pair, &negotiated, is_path, resolution);
            // If `stop` was called meanwhile, the QP must not be left in RTS.
            if this.state.lock().queue_pair.is_none() {
                return drop(queue_pair.enter_error_state());
            }
            drop(queue_pair);
            let step = move |this: &Arc<Self>, state: &mut State| {
                let event = event?;
                let socket = state.socket.as_ref().ok_or_else(stopped)?;
                socket::send_whole(socket, &message)
                    .map_err(|cause| Error::os("answer the peer", cause))?;
                this.watch(state, Interest::EPOLLIN)?;
                if !is_passive {
                    return Ok(Some(event));
                }
                state.phase = Phase::Accepting(event);
                state.timer = this.after(this.port.settings.peer_timeout, |_, state| {
                    Ok(matches!(state.phase, Phase::Accepting(_))
                        .then_some(ConnectionEvent::Refused))
                });
                Ok(None)
            };
            this.port.device.reactor.clone().defer(move || this.step(step));
        });
        Ok(())
    }
}

impl Connecting {
    /// Sends the request the first time that the socket is ready, and then waits for the reply.
    fn advance(&mut self, socket: &Socket, watch: &Watch) -> Progress<Answer> {
        let was_connecting = self.connector.is_connecting();
        let request = || {
            if let Some(own) = socket.local_addr()?.as_socket() {
                self.request.set_socket(own);
            }
            Ok(self.request.encode(&self.params.private_data, None))
        };
        let progress = self.connector.advance(socket, request, |reader| {
            let reply = message::read(reader, socket)?;
            Ok(reply.map(|(header, private_data)| Answer::Message { header, private_data }))
        });
        if was_connecting && !self.connector.is_connecting() {
            watch.set_interest(Interest::EPOLLIN);
        }
        progress
    }
}

impl handshake::Handshake for Handshake {
    fn local_port(&self) -> u16 {
        self.local_port.load(Relaxed)
    }

    fn is_retrying(&self) -> bool {
        self.state.try_lock().is_some_and(
            |state| matches!(&state.phase, Phase::Connecting(it) if it.connector.is_retrying()),
        )
    }

    fn ignore_answer(&self) -> bool {
        let state = self.state.try_lock().filter(|it| matches!(it.phase, Phase::Connecting(_)));
        let Some(mut state) = state else { return false };
        state.phase = Phase::Ended;
        state.watch = None;
        state.timer = None;
        true
    }

    fn enable_keepalive(&self) -> bool {
        let Some(state) = self.state.try_lock() else { return false };
        if let Some(socket) = &state.socket {
            socket.set_keepalive(true).ok();
        }
        true
    }

    fn offer(&self) -> Option<Offer> {
        self.state.lock().offer
    }

    fn connect(self: Arc<Self>, params: ConnectParams) -> Result<()> {
        let state = &mut *self.state.lock();
        let queue_pair = state.queue_pair.as_ref().ok_or_else(stopped)?;
        let plain_gid = self.addressing.plain_gid(None)?;
        let routable_gid = self.addressing.routable_gid(None);
        let mut extension = Extension::new(params.paths, None);
        extension.tos = self.port.settings.traffic_class(self.context.qos).tos;
        extension.qualifier = (params.qualifier as u32).into();
        // A random PSN keeps the QP from accepting a late packet for an earlier QP with its QPN.
        extension.first_psn = getrandom::u32().unwrap_or(STOCK_PSN).into();
        extension.routable_gid = routable_gid.map(|gid| gid.value).unwrap_or_default();
        let PortCore { info, settings, .. } = &*self.port;
        let mut connector =
            Connector::new(info.address, &params, tcp_port(params.qualifier), 0, settings);
        connector.unreachable_peer = Some(message::DAT1_PEER);
        state.phase = Phase::Connecting(Box::new(Connecting {
            request: self.header(REQUEST, queue_pair, plain_gid, extension)?,
            connector,
            params,
            plain_gid,
            routable_gid,
        }));
        self.start_attempt(state).map(drop)
    }

    fn accept(
        self: Arc<Self>,
        request: Box<dyn transport::ConnectRequest>,
        answer: &[u8],
        offer: Option<Offer>,
    ) -> Result<()> {
        let ConnectRequest { socket, peer, header: request, private_data } = downcast_box(request)?;
        let state = &mut *self.state.lock();
        let queue_pair = state.queue_pair.as_ref().ok_or_else(stopped)?;
        let peer_extension = request.extension();
        let offered =
            peer_extension.map(|extension| extension.routable_gid).filter(|gid| *gid != [0; 16]);
        let routable = offered.and_then(|peer| self.addressing.routable_gid(Some(peer)));
        let gid = routable.map_or_else(|| self.addressing.plain_gid(Some(request.gid)), Ok)?;

        let mut extension = Extension::new(Paths::One, offer);
        extension.is_routable = routable.is_some().into();
        extension.first_psn =
            peer_extension.map_or(STOCK_PSN.into(), |extension| extension.first_psn);
        let mut reply = self.header(REPLY, queue_pair, gid, extension)?;
        let mut negotiated = self.negotiated(&reply, &request, gid);
        negotiated.peer_gid = routable.and(offered).unwrap_or(request.gid);
        negotiated.traffic_class = self.port.settings.traffic_class_to_answer(
            peer_extension.map_or(0, |extension| extension.tos),
            self.context.qos,
        );
        reply.mtu = negotiated.mtu;
        let local_port = socket::local_port(&socket);
        self.local_port.store(local_port, Relaxed);
        reply.set_socket(SocketAddr::new(self.port.info.address.ip(), local_port));

        state.socket = Some(socket);
        let reply = reply.encode(answer, Some(&request));
        self.prepare(state, negotiated, true, Resolution::of(peer, private_data, true), reply)
    }

    fn stop(self: Arc<Self>) {
        let state = &mut *self.state.lock();
        state.queue_pair = None;
        if !matches!(state.phase, Phase::Connected | Phase::Accepting(_)) {
            state.watch = None;
            state.socket = None;
        }
        self.close(state, &DISCONNECT_REQUEST);
    }
}
