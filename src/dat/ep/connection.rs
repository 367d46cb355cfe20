//! An endpoint's state machine, from connect or accept to reset.
//!
//! Every attempt ends in exactly one event, which `closing` queues after the state has changed and
//! after all completions.

use super::{Ep, PeerAddress, active::ActiveConnection, qp_builder::QpBuilder};
use crate::{
    config::Api,
    config::{ExtraPaths, Multipath, Qos},
    dat::{
        Result,
        abi_buffer::AbiBuffer,
        count,
        cr::Cr,
        evd::{Alert, Evd, Event},
        handle::{Handle, UntypedHandle, Use},
    },
    multipath::{self, FLUSH_EXPLANATION_WAIT},
    queue::PerQueue,
    spec::*,
    transport::{ConnectParams, ConnectionEvent, Paths},
};
use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

/// A peer's DREQ is held back for up to `DREQ_WAITS` steps of this length. Between steps the
/// reactor reads its descriptors again, and so finds the events that the DREQ overtook.
const DREQ_WAIT: Duration = Duration::from_millis(1);
const DREQ_WAITS: u32 = 8;

pub struct ConnectOptions {
    pub timeout: Option<Duration>,
    /// The spare bytes of the peer's address, which may name another of its rails.
    pub hint: Option<[u8; 8]>,
    pub private_data: Vec<u8>,
    pub qos: DAT_QOS,
    pub flags: DAT_CONNECT_FLAGS,
    /// The error subtype that names the call's private data size argument.
    pub size_argument: DAT_RETURN_SUBTYPE,
}

/// Where a connected EP has connected to, and with which flags.
pub struct Destination {
    pub address: SocketAddr,
    pub qualifier: u64,
    pub flags: DAT_CONNECT_FLAGS,
}

pub const ALL_QOS: DAT_QOS = 2 * DAT_QOS_PREMIUM - 1;

/// The class for a `DAT_QOS`. `None` for best effort, and for an uninitialised value.
fn class_of(qos: DAT_QOS) -> Option<Qos> {
    match qos {
        _ if qos == DAT_QOS_BEST_EFFORT || qos > ALL_QOS => None,
        DAT_QOS_HIGH_THROUGHPUT => Some(Qos::HighThroughput),
        DAT_QOS_LOW_LATENCY => Some(Qos::LowLatency),
        DAT_QOS_ECONOMY => Some(Qos::Economy),
        // Any mixture counts as premium, which means low latency and high throughput together.
        _ => Some(Qos::Premium),
    }
}

impl Ep {
    pub fn connect(
        &mut self,
        address: SocketAddr,
        qualifier: u64,
        options: ConnectOptions,
    ) -> Result<()> {
        if self.state != DAT_EP_STATE_UNCONNECTED {
            return Err(self.wrong_state("only an unconnected EP connects; see dat_ep_reset"));
        }
        self.check_connect(address, &options)?;
        let paths = self.paths_to_ask_for(options.flags)?;
        if paths != Paths::One
            && let Some(hint) = options.hint
        {
            multipath::learn_from_hint(address.ip(), hint);
        }
        let params = ConnectParams {
            address,
            qualifier,
            private_data: options.private_data,
            responder_resources: self.attributes.max_rdma_read_in as u32,
            initiator_depth: self.attributes.max_rdma_read_out as u32,
            paths,
            is_to_datrail: false,
            deadline: options.timeout.map(|timeout| Instant::now() + timeout),
        };
        if self.is_datagram() {
            self.datagram_qp(options.qos)?.connect(params)?;
            self.counters.increment(DCNT_EP_CONNECT);
            return Ok(());
        }
        let (active, qp_builder) = self.open_connection(paths, options.flags, options.qos)?;
        qp_builder.connect(params);
        self.begin(active, DAT_EP_STATE_ACTIVE_CONNECTION_PENDING, address, qualifier);
        self.connect_flags = options.flags;
        self.counters.increment(DCNT_EP_CONNECT);
        if let Some(timeout) = options.timeout {
            self.set_timer(timeout, Self::on_connect_timeout);
        }
        Ok(())
    }

    fn check_connect(&self, address: SocketAddr, options: &ConnectOptions) -> Result<()> {
        let info = self.ia.adapter.info();
        let size = options.private_data.len();
        let limit = info.private_data.request;
        ensure!(
            size <= limit,
            DAT_INVALID_PARAMETER,
            options.size_argument,
            "a request carries up to {limit} bytes of private data, not {size}"
        );
        ensure!(
            address.is_ipv4() || info.interface.serves.is_none(),
            DAT_INVALID_ADDRESS,
            DAT_INVALID_ADDRESS_UNSUPPORTED,
            "the socket manager takes IPv4 only. This may be the address of stock's ucm provider, \
             whose handshake datrail lacks: give both ends datrail, or an scm line"
        );
        ensure!(
            address.is_ipv4() == info.address.is_ipv4(),
            DAT_INVALID_ADDRESS,
            DAT_INVALID_ADDRESS_UNSUPPORTED,
            "an IA at {} cannot reach {}; see the setting ip_version",
            info.address.ip(),
            address.ip()
        );
        ensure!(
            options.qos & !ALL_QOS == 0,
            DAT_MODEL_NOT_SUPPORTED,
            DAT_NO_SUBTYPE,
            "{:#x} is no DAT_QOS",
            options.qos
        );
        Ok(())
    }

    /// For how long the port of a plain connection's QP has been down.
    pub fn port_down_for(&self) -> Option<Duration> {
        Some(self.active.as_ref()?.qp.as_ref()?.port_down_since()?.elapsed())
    }

    fn can_have_paths(&self) -> bool {
        let has_room = |sends| self.ia.rails.has_room_for(sends, self.queue_caps().receives.depth);
        self.ia.rails.is_enabled()
            && (self.srq_ref.is_none()
                || (self.resources.receive_evd.is_some() && self.ia.adapter.has_paths_on_srqs()))
            && self.resources.pz_ref.as_ref().is_none_or(|pz_ref| pz_ref.is_own)
            && !self.is_datagram()
            && self.attributes.send_queue(&self.ia).is_ok_and(has_room)
    }

    fn paths_to_ask_for(&self, flags: DAT_CONNECT_FLAGS) -> Result<Paths> {
        ensure!(
            flags <= DAT_CONNECT_MULTIPATH_FLAG | DAT_CONNECT_MULTIPATH_REQUIRED_FLAG,
            DAT_INVALID_PARAMETER,
            DAT_INVALID_ARG8,
            "unknown flags"
        );
        if flags & DAT_CONNECT_MULTIPATH_REQUIRED_FLAG != 0 {
            ensure!(
                self.can_have_paths() && self.ia.rails.count() > 1,
                DAT_MODEL_NOT_SUPPORTED,
                DAT_NO_SUBTYPE,
                "two paths need two rails and a reliable EP; see the settings rails and multipath"
            );
            return Ok(Paths::Required);
        }
        let is_wanted = flags != 0 || self.ia.settings.multipath == Multipath::Always;
        Ok(if is_wanted && self.can_have_paths() { Paths::Requested } else { Paths::One })
    }

    /// What `dat_ep_dup_connect` copies from a connected endpoint.
    pub fn destination(&self) -> Result<Destination> {
        let flags = self.connect_flags;
        self.peer
            .filter(|_| self.state == DAT_EP_STATE_CONNECTED)
            .map(|PeerAddress { address, qualifier }| Destination { address, qualifier, flags })
            .ok_or_else(|| self.wrong_state("only a connected EP can be duplicated"))
    }

    /// Accepts the connection request, and takes it out of `cr`. After an error it is still in
    /// `cr`.
    pub fn accept(&mut self, cr: &mut Cr, private_data: &[u8]) -> Result<()> {
        cr.ia.check_can_use(self, DAT_INVALID_HANDLE_EP)?;
        let expected = cr.reservation.as_ref().map_or(DAT_EP_STATE_UNCONNECTED, |set| set.state);
        if self.state != expected {
            let state = EP_STATE_NAMES.name(self.state);
            return Err(error!(DAT_INVALID_STATE, DAT_NO_SUBTYPE, "the EP is in {state}")
                .without_class_bit());
        }
        ensure!(
            cr.request.as_ref().is_some_and(|request| request.is_datagram()) == self.is_datagram(),
            DAT_INVALID_PARAMETER,
            DAT_INVALID_ARG2,
            "the request is for another service type than the EP has"
        );
        if self.is_datagram() {
            let datagram_qp = self.datagram_qp(DAT_QOS_BEST_EFFORT)?;
            let accepted = cr
                .request
                .take()
                .map_or(Ok(()), |request| datagram_qp.accept(request, private_data));
            self.state = DAT_EP_STATE_UNCONNECTED;
            self.accepted_request = cr.buffers.take();
            if let Err(error) = accepted {
                log::warn!("{} cannot be answered: {error}", cr.peer);
                self.on_resolution(ConnectionEvent::Broken);
            }
            return Ok(());
        }
        let asked = cr.request.as_ref().map(|request| request.paths());
        let has_room_for_offer =
            private_data.len() <= self.ia.adapter.info().private_data.accept_with_offer;
        if !has_room_for_offer && asked.is_some_and(|paths| paths != Paths::One) {
            log::warn!(
                "{} gets one path: the accept's private data leaves no room for more",
                cr.peer
            );
        }
        let paths = asked
            .filter(|&paths| paths != Paths::One && has_room_for_offer && self.can_have_paths())
            .unwrap_or_default();
        let (mut active, qp_builder) =
            self.open_connection(paths, DAT_CONNECT_DEFAULT_FLAG, DAT_QOS_BEST_EFFORT)?;
        active.accepting = Some(self.ia.accepting.clone());
        if let Some(request) = cr.request.take() {
            qp_builder.accept(request, private_data.to_vec());
        }
        self.connect_flags = DAT_CONNECT_DEFAULT_FLAG;
        self.accepted_request = cr.buffers.take();
        self.begin(active, DAT_EP_STATE_COMPLETION_PENDING, cr.peer, cr.peer.port().into());
        Ok(())
    }

    pub(super) fn open_connection(
        &mut self,
        paths: Paths,
        flags: DAT_CONNECT_FLAGS,
        qos: DAT_QOS,
    ) -> Result<(ActiveConnection, QpBuilder)> {
        ensure!(
            self.resources.connect_evd.is_some(),
            DAT_INVALID_HANDLE,
            DAT_INVALID_HANDLE_EVD_CONN,
            "the EP has no connect EVD"
        );
        let Some(pz_ref) = &self.resources.pz_ref else {
            return Err(error!(
                DAT_INVALID_STATE,
                DAT_INVALID_STATE_EP_NOTREADY, "the EP has no PZ"
            ));
        };
        let active = ActiveConnection::open(self, paths)?;
        let queues = PerQueue { requests: &active.requests, receives: &active.receives };
        let class = self.class(qos);
        let mut qp_builder =
            QpBuilder::new(self, &pz_ref.multi_pd, queues.map(|queue| queue.cq()), class);
        if paths != Paths::One {
            // A program that passes a flag is owed the events of paths that stand.
            let may_be_lazy = match self.ia.settings.extra_paths {
                ExtraPaths::Auto => flags == DAT_CONNECT_DEFAULT_FLAG,
                choice => choice == ExtraPaths::Lazy,
            };
            qp_builder.ask_for_paths(paths, may_be_lazy, queues);
        }
        qp_builder.prebuilt = self.prebuilt.take();
        self.connection_serial += 1;
        Ok((active, qp_builder))
    }

    fn class(&self, asked: DAT_QOS) -> Qos {
        class_of(asked).or(class_of(self.attributes.qos)).unwrap_or(self.ia.settings.qos)
    }

    /// Has a worker create a single-path QP now, if the EP's connect or accept is likely to need
    /// one.
    pub(super) fn prebuild_qp(&mut self) {
        let (Some(pz_ref), Some(_)) = (&self.resources.pz_ref, &self.resources.connect_evd) else {
            return;
        };
        if self.ia.settings.multipath != Multipath::Always
            && self.ia.adapter.info().is_slow_to_connect
            && !self.is_datagram()
        {
            let cq_of =
                |evd: &Option<Use<Evd>>| evd.as_ref()?.handle.find()?.own_cq(&self.ia.adapter);
            let queues = PerQueue {
                requests: cq_of(&self.resources.request_evd),
                receives: cq_of(&self.resources.receive_evd),
            };
            let qos = self.class(DAT_QOS_BEST_EFFORT);
            self.prebuilt = Some(QpBuilder::new(self, &pz_ref.multi_pd, queues, qos).prebuild());
        }
    }

    fn begin(
        &mut self,
        active: ActiveConnection,
        state: DAT_EP_STATE,
        peer: SocketAddr,
        qualifier: u64,
    ) {
        self.active = Some(active);
        self.state = state;
        self.peer = Some(PeerAddress { address: peer, qualifier });
        self.peer_address.store_socket_address(peer);
    }

    pub fn disconnect(handle: Handle<Self>, is_graceful: bool) -> Result<()> {
        let mut ep = Self::settle(handle.lock()?)?;
        if !ep.is_datagram() && !ep.has_dequeued_failure() {
            ep.end_as_disconnected();
        }
        let ends_now = match ep.state {
            _ if ep.is_datagram() => false,
            DAT_EP_STATE_DISCONNECTED => false,
            DAT_EP_STATE_DISCONNECT_PENDING if is_graceful => false,
            DAT_EP_STATE_CONNECTED if is_graceful => !ep.start_draining(),
            _ if ep.active.is_some() => true,
            _ => return Err(ep.wrong_state("it has no connection")),
        };
        ep.counters.increment(DCNT_EP_DISCONNECT);
        if ends_now {
            ep.start_closing(DAT_CONNECTION_EVENT_DISCONNECTED);
            // The disconnect stands even if another thread frees the EP meanwhile.
            Self::settle(ep).ok();
        }
        Ok(())
    }

    /// Whether the program has dequeued the completion of an operation that failed on the
    /// current connection, or else on the last.
    fn has_dequeued_failure(&self) -> bool {
        let srq = Use::raw_or_null(self.srq_ref.as_ref().map(|srq_ref| &srq_ref.srq));
        let is_queued = |evd: &Use<Evd>| {
            evd.handle.find().is_some_and(|mut evd| {
                evd.queued_events()
                    .iter()
                    .any(|event| event.is_failure_on([self.handle.raw(), srq]))
            })
        };
        let evds = [&self.resources.request_evd, &self.resources.receive_evd];
        self.active.as_ref().map_or(self.last_connection_failed, ActiveConnection::has_failed)
            && !evds.into_iter().flatten().any(is_queued)
    }

    /// Has the connection end in `DISCONNECTED` whatever fails, even if `BROKEN` is queued already.
    ///
    /// Stock notices a failure only when the program dequeues it. So MPI libraries free their
    /// buffers under a peer's last message, disconnect, and wait for `DISCONNECTED` alone.
    fn end_as_disconnected(&mut self) {
        if let Some(active) = &mut self.active {
            active.ends_as_disconnected = true;
        } else if self.state == DAT_EP_STATE_DISCONNECTED
            && let Some(mut evd) = self.connect_evd()
        {
            let own = self.handle.untyped();
            let last = evd.queued_events().iter_mut().rev().find_map(|event| match event {
                Event::Connection { number, ep, .. } if *ep == own => Some(number),
                _ => None,
            });
            if let Some(number @ &mut DAT_CONNECTION_EVENT_BROKEN) = last {
                *number = DAT_CONNECTION_EVENT_DISCONNECTED;
            }
        }
    }

    /// Returns false if there is nothing to wait for.
    fn start_draining(&mut self) -> bool {
        let Some(active) = &mut self.active else { return false };
        let started =
            active.start_draining().inspect_err(|error| log::warn!("cannot drain: {error}"));
        let is_draining = started.unwrap_or(false);
        if is_draining {
            self.state = DAT_EP_STATE_DISCONNECT_PENDING;
            self.watch_draining(usize::MAX);
        }
        is_draining
    }

    /// Checks a graceful disconnect every `drain_timeout`, and gives up if no request has completed
    /// since `before` were outstanding: a send to a peer that posts no receive gets RNR NAKs for
    /// ever.
    fn watch_draining(&mut self, before: usize) {
        let left = self.active.as_ref().map_or(0, |active| active.outstanding().requests);
        if left == before {
            log::warn!("a graceful disconnect gives up on its requests; see drain_timeout");
            return self.end(DAT_CONNECTION_EVENT_DISCONNECTED);
        }
        self.set_timer(self.ia.settings.drain_timeout, move |ep| ep.watch_draining(left));
    }

    pub fn reset(handle: Handle<Self>) -> Result<()> {
        let mut ep = Self::lock_current(handle)?;
        // Stock's graceful disconnect is over when it returns, so programs reset straight after it.
        if ep.state == DAT_EP_STATE_DISCONNECT_PENDING {
            ep.start_closing(DAT_CONNECTION_EVENT_DISCONNECTED);
            ep = Self::settle(ep)?;
        }
        if !matches!(ep.state, DAT_EP_STATE_UNCONNECTED | DAT_EP_STATE_DISCONNECTED) {
            return Err(ep.wrong_state("disconnect it first"));
        }
        ep.state = DAT_EP_STATE_UNCONNECTED;
        Ok(())
    }

    /// Moves between the states that a reserved service point owns.
    pub fn change_state(&mut self, from: DAT_EP_STATE, to: DAT_EP_STATE) -> Result<()> {
        if self.state != from {
            return Err(self.wrong_state("an RSP needs an unconnected EP"));
        }
        self.state = to;
        Ok(())
    }

    /// Locks the EP and runs `act`, if the EP still has the connection that `serial` names.
    pub(super) fn on_connection(
        handle: Handle<Self>,
        serial: u64,
        act: impl FnOnce(&mut Self),
    ) -> Option<()> {
        let ep = handle.find().filter(|ep| ep.connection_serial == serial && ep.active.is_some());
        ep.map(|mut ep| act(&mut ep))
    }

    /// Runs `act` after `delay`. A connection has one timer, so this cancels any earlier one.
    fn set_timer(&mut self, delay: Duration, act: impl FnOnce(&mut Self) + Send + 'static) {
        let handle = self.handle;
        let serial = self.connection_serial;
        if let Some(active) = &mut self.active {
            active.timer = Some(
                self.ia.reactor.after(delay, move || _ = Self::on_connection(handle, serial, act)),
            );
        }
    }

    fn on_connect_timeout(&mut self) {
        if self.state == DAT_EP_STATE_ACTIVE_CONNECTION_PENDING {
            self.end(DAT_CONNECTION_EVENT_TIMED_OUT);
        }
    }

    pub(super) fn on_event(&mut self, event: ConnectionEvent) {
        log::debug!(
            "EP {:p}, to {:?}: {event:?}",
            self.handle.raw(),
            self.peer.map(|peer| (peer.address, peer.qualifier))
        );
        let is_active = self.state == DAT_EP_STATE_ACTIVE_CONNECTION_PENDING;
        let is_passive = self.state == DAT_EP_STATE_COMPLETION_PENDING;
        match event {
            _ if self.is_datagram() => self.on_resolution(event),
            ConnectionEvent::Resolved(_)
            | ConnectionEvent::Stalled
            | ConnectionEvent::TraitsChanged => {}
            ConnectionEvent::Established(data) => {
                self.state = DAT_EP_STATE_CONNECTED;
                self.ia.counters.increment(if is_active {
                    DCNT_IA_CM_ACTIVE_EST
                } else {
                    DCNT_IA_CM_PASSIVE_EST
                });
                let data = is_active.then_some(&*data);
                let event = self.connection_event(DAT_CONNECTION_EVENT_ESTABLISHED, data);
                self.push_connection_event(event);
                if let Some(active) = &mut self.active {
                    active.note_established();
                }
                self.check_watermarks();
            }
            ConnectionEvent::Rejected(data) => {
                self.end_with_data(DAT_CONNECTION_EVENT_PEER_REJECTED, Some(data));
            }
            // For an EP on an SRQ, `closing` reports `DAT_ASYNC_ERROR_EP_BROKEN` itself.
            ConnectionEvent::QpFatal | ConnectionEvent::QpError if self.srq_ref.is_none() => {
                self.report_broken();
                self.end(DAT_CONNECTION_EVENT_BROKEN);
            }
            // Only a program that asked for several paths expects to hear of them, and DAT 1.2 has
            // no such events.
            ConnectionEvent::DownToOnePath | ConnectionEvent::UpToSeveralPaths
                if self.connect_flags == 0 || self.ia.api == Api::Dat1 => {}
            ConnectionEvent::DownToOnePath => {
                self.ia.report(DAT_HA_DOWN_TO_1, self.handle.raw(), 0)
            }
            ConnectionEvent::UpToSeveralPaths => {
                self.ia.report(DAT_HA_UP_TO_MULTI_PATH, self.handle.raw(), 0)
            }
            _ if is_passive => self.end(DAT_CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR),
            ConnectionEvent::Refused => self.end(DAT_CONNECTION_EVENT_NON_PEER_REJECTED),
            ConnectionEvent::Unreachable if is_active => self.end(DAT_CONNECTION_EVENT_UNREACHABLE),
            ConnectionEvent::Disconnected => self.end_after_earlier_events(DREQ_WAITS),
            ConnectionEvent::Broken
            | ConnectionEvent::QpFatal
            | ConnectionEvent::QpError
            | ConnectionEvent::Unreachable => self.end(DAT_CONNECTION_EVENT_BROKEN),
        }
    }

    /// Handles the peer's DREQ, after a short wait if it may have overtaken what the peer sent
    /// first: the RTU of another connection, or the ACK of a request. Programs such as dtestcm and
    /// dapltest count on the order.
    fn end_after_earlier_events(&mut self, waits_left: u32) {
        let is_early = Arc::strong_count(&self.ia.accepting) > 1
            || self.active.as_mut().is_some_and(|active| active.requests.collect());
        if waits_left == 0 || !is_early {
            return self.end(DAT_CONNECTION_EVENT_DISCONNECTED);
        }
        let handle = self.handle;
        let serial = self.connection_serial;
        self.ia.reactor.defer_by(DREQ_WAIT, move || {
            Self::on_connection(handle, serial, |ep| ep.end_after_earlier_events(waits_left - 1));
        });
    }

    /// Runs on the reactor for what an EVD has seen among the EP's completions.
    pub(super) fn on_alert(handle: UntypedHandle, alert: Alert) {
        let Some(mut ep) = handle.typed::<Self>().find() else { return };
        match alert {
            Alert::MayHaveEnded => ep.end_if_over(),
            Alert::SrqReceiveTaken => ep.note_receives_held(1),
        }
    }

    fn end_if_over(&mut self) {
        let Some(active) = &mut self.active else { return };
        // The error that caused a flush may be in a CQ that the program is not polling.
        active.collect();
        if active.outstanding().requests == 0 && self.state == DAT_EP_STATE_DISCONNECT_PENDING {
            self.end(DAT_CONNECTION_EVENT_DISCONNECTED);
        } else if active.has_failed() {
            self.end(DAT_CONNECTION_EVENT_BROKEN);
        } else if active.has_flushed() {
            self.set_timer(FLUSH_EXPLANATION_WAIT, |ep| ep.end(DAT_CONNECTION_EVENT_BROKEN));
        }
    }

    pub(super) fn report_broken(&self) {
        self.ia.report(DAT_ASYNC_ERROR_EP_BROKEN, self.handle.raw(), DAT_EP_OTHER_ERROR);
    }

    /// Keeps the private data, to which the event points.
    pub(super) fn connection_event(
        &mut self,
        number: DAT_EVENT_NUMBER,
        private_data: Option<&[u8]>,
    ) -> Event {
        let (data, data_size) = private_data.map_or((0, 0), |bytes| {
            (self.private_data.insert(AbiBuffer::private_data(bytes)).address(), count(bytes.len()))
        });
        Event::Connection { number, ep: self.handle.untyped(), data, data_size }
    }

    pub(super) fn push_connection_event(&self, event: Event) {
        if let Some(mut evd) = self.connect_evd() {
            evd.push(event);
        }
    }
}
