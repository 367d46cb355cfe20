//! One connection's socket, from the handshake to the close.
//!
//! A `Stream` puts the socket and its `Session` under one lock. `setup` connects it, and `polling`
//! decides which thread reads and writes it: the reactor, or one that polls a CQ of the QP.
//! `coalescing` decides which frames wait for others.

mod coalescing;
mod polling;
mod setup;

use super::{
    adapter_core::AdapterCore,
    arrivals::{ArrivalWatch, Arrivals, SocketReader},
    completion_queue::{CompletionQueue, Poll, PollRegistration},
    handshake::{Connector, HandshakeReader},
    receives::{Receive, RnrWaiter},
    session::{Activity, End, Session, SessionConfig, violation},
    watchdog::{self, Watchdog},
};
use crate::{
    runtime::{
        rank,
        reactor::{Interest, Timer, Watch},
        sync::Mutex,
    },
    transport::{ConnectionEvent, Observer, Offer, Request, Result, socket},
};
use coalescing::{BATCH_TIMEOUT, Batching, DelayedAck};
use rustix::io::ioctl_fionread;
use socket2::Socket;
use std::{
    mem,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

/// How often in each `path_timeout` a data QP that has sent something is checked for a stall.
const STALL_CHECKS: u32 = 4;

/// The thread that is serving a socket: the reactor, or one that polls this CQ.
#[derive(Clone, Copy)]
enum Driver<'a> {
    Reactor,
    Poller(&'a CompletionQueue, Poll),
}

enum Phase {
    Idle,
    Connecting(Box<Connector>),
    /// The accept has been sent.
    AwaitingReady(HandshakeReader),
    Open,
    /// Stopped by `quiesce`. Input is discarded until the peer closes the socket.
    Quiesced,
    Ended,
}

/// A socket, and its registration with the reactor.
struct WatchedSocket {
    socket: Arc<Socket>,
    watch: Watch,
}

/// How far each direction of a stream had got when it was quiesced.
#[derive(Clone, Copy)]
pub struct Position {
    /// How many work requests this side had posted, modulo 2^32.
    pub posted: u32,
    /// The sequence number of the peer's first request that was not executed in full.
    pub expected: u32,
    /// How many bytes of that request were placed, if it is an RDMA write.
    pub landed: u32,
}

struct State {
    phase: Phase,
    session: Session,
    socket: Option<WatchedSocket>,
    /// Times the next connect attempt, the wait for the ready frame, or the wait for the rest of a
    /// message that holds a receive of the SRQ.
    timer: Option<Timer>,
    /// That of the latest socket.
    local_port: u16,
    /// The connect is being made anew elsewhere, so its request must not arrive any more.
    ignores_answer: bool,
    watchdog: Watchdog,
    /// On a data QP of multipath, the next check of `watchdog`, while the socket holds data.
    stall_timer: Option<Timer>,
    /// Counts the times that data was read, so that a timer can tell whether the peer has stalled.
    reads: u64,
    offer: Option<Offer>,
    poll_registrations: Vec<PollRegistration>,
    /// Set while the phase is `Open`.
    arrival_watch: Option<ArrivalWatch>,
    interest: Interest,
    /// The CQ whose poller serves the socket. While this is set, the reactor does not watch it.
    poller: Option<Arc<CompletionQueue>>,
    keep_on_reactor_until: Option<Instant>,
    ack: DelayedAck,
    batching: Batching,
    /// Whether the reactor is going to send the batch, within `BATCH_TIMEOUT`.
    has_batch_timer: bool,
    /// The exit handler has run, so nothing would send a frame that is delayed from now on.
    is_exiting: bool,
}

pub struct Stream {
    state: Mutex<rank::TcpStream, State>,
    this: Weak<Self>,
    observer: Observer<ConnectionEvent>,
    adapter: Arc<AdapterCore>,
    arrivals: Arc<Arrivals>,
}

impl Stream {
    pub fn new(
        adapter: &Arc<AdapterCore>,
        arrivals: &Arc<Arrivals>,
        observer: Observer<ConnectionEvent>,
        config: impl FnOnce(Weak<Self>) -> SessionConfig,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            state: Mutex::new(State {
                phase: Phase::Idle,
                session: Session::new(config(this.clone())),
                socket: None,
                timer: None,
                local_port: 0,
                ignores_answer: false,
                watchdog: Watchdog::default(),
                stall_timer: None,
                reads: 0,
                offer: None,
                poll_registrations: Vec::new(),
                arrival_watch: None,
                interest: Interest::EPOLLIN,
                poller: None,
                keep_on_reactor_until: None,
                ack: DelayedAck::default(),
                batching: Batching::default(),
                has_batch_timer: false,
                is_exiting: false,
            }),
            this: this.clone(),
            observer,
            adapter: adapter.clone(),
            arrivals: arrivals.clone(),
        })
    }

    pub fn local_port(&self) -> u16 {
        self.state.lock().local_port
    }

    pub fn time_since_ack(&self) -> Option<Duration> {
        watchdog::time_since_ack(&self.state.lock().socket.as_ref()?.socket)
    }

    /// Queues a work request, with `bytes` as inline data if given, and writes it or adds it to a
    /// batch. On a stream that has stopped, the request is flushed.
    pub fn post_request(&self, request: &Request<'_>, bytes: Option<&[u8]>) -> Result<()> {
        let state = &mut *self.state.lock();
        state.session.add_request(request, bytes)?;
        if let (Some(timeout), Phase::Open, Some(WatchedSocket { socket, .. })) =
            (state.session.config.control_timeout(), &state.phase, &state.socket)
            && state.watchdog.has_expired(socket, state.session.outbound.written, timeout * 3 / 4)
        {
            let end = state.session.lose_socket(Some(nix::Error::ETIMEDOUT));
            self.end(state, end);
        }
        match state.phase {
            Phase::Quiesced | Phase::Ended => state.session.flush(),
            _ => self.send_posted(state),
        }
        Ok(())
    }

    fn send_posted(&self, state: &mut State) {
        state.ack.on_post();
        if state.session.outbound.is_blocked() {
            return;
        }
        // A control QP's messages are few, and its watchdog times them from the post.
        let may_batch = matches!(state.phase, Phase::Open)
            && state.session.config.control_timeout().is_none()
            && !state.is_exiting;
        if may_batch && state.batching.admits(state.session.unsent) {
            match state.session.stage_requests() {
                Ok(true) if state.batching.add(Instant::now) => return self.delay_batch(state),
                Ok(_) => {}
                Err(end) => return self.end(state, end),
            }
        }
        self.write(state);
    }

    /// Leaves the staged requests unsent, and makes sure that a poll or the reactor sends them.
    fn delay_batch(&self, state: &mut State) {
        state.ask_for_next_poll();
        // The timer is never cancelled, so a stream of batches sets one for each `BATCH_TIMEOUT`.
        if !mem::replace(&mut state.has_batch_timer, true) {
            let stream = self.this.clone();
            self.adapter.reactor.defer_by(BATCH_TIMEOUT, move || {
                let Some(stream) = stream.upgrade() else { return };
                let state = &mut *stream.state.lock();
                state.has_batch_timer = false;
                if state.batching.is_waiting() {
                    stream.write(state);
                }
            });
        }
    }

    /// Posts a receive. On a stream that has stopped, it is flushed.
    pub fn post_receive(&self, receive: Receive) {
        if let Some(refused) = self.add_receive(receive) {
            let session = &mut self.state.lock().session;
            session.add_receive(refused);
            session.flush();
        }
    }

    pub fn offer(&self) -> Option<Offer> {
        self.state.lock().offer
    }

    pub fn answers(&self) -> Vec<u64> {
        self.state.lock().session.answers.iter().copied().collect()
    }

    /// Stops the QP without telling the peer, flushes its work requests, and returns how far each
    /// direction had got.
    pub fn quiesce(&self) -> Position {
        let state = &mut *self.state.lock();
        // Read first: a fault frame may be waiting, with the status for a failed request.
        if let (Phase::Open, Some(WatchedSocket { socket, .. })) = (&state.phase, &state.socket)
            && let Err(end) = self.read(&mut state.session, socket, &mut Activity::default())
        {
            self.end(state, end);
        }
        if !matches!(state.phase, Phase::Ended) {
            state.phase = Phase::Quiesced;
            state.timer = None;
            state.poller = None;
            state.poll_registrations.clear();
            state.arrival_watch = None;
            state.interest = Interest::EPOLLIN;
            state.update_watch();
        }
        state.session.flush();
        Position {
            posted: state.session.oldest,
            expected: state.session.expected,
            landed: state.session.inbound.landed(),
        }
    }

    /// Disconnects. Frames that have already arrived are executed and acknowledged, but no further
    /// request is sent.
    pub fn stop(&self) {
        let state = &mut *self.state.lock();
        if let (Phase::Open, Some(WatchedSocket { socket, .. })) = (&state.phase, &state.socket) {
            let read = self.read(&mut state.session, socket, &mut Activity::default());
            state.session.is_paused = true;
            // After a fault, the request whose payload was being written is gone.
            if read.is_ok() {
                state.session.write(socket, true).ok();
            }
        }
        self.close(state, true);
    }

    /// Closes the stream, and discards its posted work requests with no completions.
    pub fn abandon(&self) {
        let state = &mut *self.state.lock();
        state.session.requests.clear();
        state.session.receives.clear();
        self.close(state, true);
    }

    fn set_timer(
        &self,
        state: &mut State,
        delay: Duration,
        act: impl FnOnce(&Self, &mut State) + Send + 'static,
    ) {
        let stream = self.this.clone();
        state.timer = Some(self.adapter.reactor.after(delay, move || {
            if let Some(stream) = stream.upgrade() {
                act(&stream, &mut stream.state.lock());
            }
        }));
    }

    /// While the stream holds a receive of the SRQ, ends the connection if nothing arrives for
    /// `peer_timeout`. A peer that stalls within a message must not keep that receive for ever.
    fn watch_shared_receive(&self, state: &mut State) {
        let session = &state.session;
        if state.timer.is_none() && session.config.shared.is_some() && !session.receives.is_empty()
        {
            let reads = state.reads;
            self.set_timer(state, self.adapter.settings.peer_timeout, move |stream, state| {
                state.timer = None;
                if state.reads == reads && !state.session.receives.is_empty() {
                    stream.end(state, violation("only part of a message"));
                }
                stream.watch_shared_receive(state);
            });
        }
    }

    /// Has a data QP report `Stalled` when the peer's kernel stops acknowledging what it has sent,
    /// be that requests or replies.
    #[cold]
    fn watch_for_stall(&self, state: &mut State) {
        let Some(path) = state.session.config.path.filter(|path| !path.is_control) else { return };
        let stream = self.this.clone();
        state.stall_timer =
            Some(self.adapter.reactor.after(path.timeout / STALL_CHECKS, move || {
                let Some(stream) = stream.upgrade() else { return };
                let state = &mut *stream.state.lock();
                state.stall_timer = None;
                let (Phase::Open, Some(WatchedSocket { socket, .. })) =
                    (&state.phase, &state.socket)
                else {
                    return;
                };
                if watchdog::in_flight(socket) == 0 {
                    state.watchdog = Watchdog::default();
                } else if state.watchdog.has_expired(
                    socket,
                    state.session.outbound.written,
                    path.timeout * 3 / 4,
                ) {
                    stream.report(ConnectionEvent::Stalled);
                }
                if watchdog::queued(socket) > 0 {
                    stream.watch_for_stall(state);
                }
            }));
    }

    /// Serves the socket as the phase requires: moves frames, discards input, or advances the
    /// handshake. Returns whether frames were read.
    fn service(&self, driver: Driver<'_>) -> bool {
        let state = &mut *self.state.lock();
        match state.phase {
            Phase::Open => return self.exchange(state, driver).has_read,
            Phase::Quiesced => {
                if let Some(ending) =
                    state.socket.as_ref().and_then(|watched| socket::discard(&watched.socket))
                {
                    let end = state.session.lose_socket(ending.err());
                    self.end(state, end);
                }
            }
            _ => self.advance_handshake(state),
        }
        false
    }

    fn read(
        &self,
        session: &mut Session,
        socket: &Socket,
        activity: &mut Activity,
    ) -> std::result::Result<(), End> {
        let _reading = self.arrivals.reading();
        session.read(socket, activity)
    }

    /// Reads and executes the frames that have arrived, and then writes what is due.
    fn exchange(&self, state: &mut State, driver: Driver<'_>) -> Activity {
        let mut activity = Activity::default();
        let (Phase::Open, Some(WatchedSocket { socket, .. })) = (&state.phase, &state.socket)
        else {
            return activity;
        };
        if let Err(end) = self.read(&mut state.session, socket, &mut activity) {
            self.end(state, end);
            return activity;
        }
        if activity.has_read {
            state.reads += 1;
            self.watch_shared_receive(state);
            if state.poller.is_none() {
                self.offer_to_poller(state, driver);
            }
        }
        let Driver::Poller(_, poll) = driver else {
            state.ack.give_up();
            self.write(state);
            return activity;
        };
        // Only while a poller has the socket does a review follow, to send an acknowledgement that
        // is never answered.
        if activity.has_read
            && state.session.has_unsent_ack()
            && state.poller.is_some()
            && !state.is_exiting
            && (poll == Poll::Busy || activity.has_filled_receive)
        {
            state.ack.on_message(activity.has_filled_receive);
            state.ask_for_next_poll();
        }
        if state.must_write() {
            self.write(state);
        }
        activity
    }

    /// Writes every frame that can go, with the batch. Only a delayed acknowledgement stays back.
    fn write(&self, state: &mut State) {
        state.batching.on_write(Instant::now);
        let (Phase::Open, Some(WatchedSocket { socket, .. })) = (&state.phase, &state.socket)
        else {
            return;
        };
        if let Err(end) = state.session.write(socket, !state.ack.is_delayed()) {
            return self.end(state, end);
        }
        if state.stall_timer.is_none() && state.session.config.path.is_some() {
            self.watch_for_stall(state);
        }
        let mut interest = Interest::EPOLLIN;
        interest.set(Interest::EPOLLOUT, state.session.outbound.is_blocked());
        if mem::replace(&mut state.interest, interest) != interest {
            for registration in &state.poll_registrations {
                registration.set_interest(interest);
            }
            if state.poller.is_none() {
                state.update_watch();
            }
        }
    }

    fn end(&self, state: &mut State, end: End) {
        let (event, is_orderly) = match end {
            End::Orderly(event) => (event, true),
            End::Unreachable => (ConnectionEvent::Unreachable, false),
            End::Reset => (ConnectionEvent::Broken, false),
        };
        self.close(state, is_orderly);
        self.report(event);
    }

    fn close(&self, state: &mut State, is_orderly: bool) {
        state.phase = Phase::Ended;
        state.timer = None;
        state.stall_timer = None;
        state.poller = None;
        state.poll_registrations.clear();
        state.arrival_watch = None;
        let socket = state.socket.take().map(|watched| watched.socket);
        if let Some(socket) = socket.filter(|_| is_orderly && !state.ignores_answer) {
            state.session.write_last(&socket);
            socket::close_in_order(socket, &self.adapter.reactor);
        }
        state.session.flush();
    }

    /// Reports `event` from the reactor, since the calling thread may hold locks of the layer
    /// above.
    fn report(&self, event: ConnectionEvent) {
        let observer = self.observer.clone();
        self.adapter.reactor.defer(move || observer(event));
    }
}

impl RnrWaiter for Stream {
    fn add_receive(&self, receive: Receive) -> Option<Receive> {
        let state = &mut *self.state.lock();
        if matches!(state.phase, Phase::Quiesced | Phase::Ended) {
            return Some(receive);
        }
        state.session.add_receive(receive);
        if state.session.is_rnr_notice_pending {
            state.timer = None;
            self.watch_shared_receive(state);
            self.write(state);
        }
        None
    }
}

impl SocketReader for Stream {
    fn read_arrived(&self) {
        let state = &mut *self.state.lock();
        let Some(WatchedSocket { socket, .. }) = &state.socket else { return };
        let end = state.session.inbound.received + ioctl_fionread(socket).unwrap_or(0);
        while state.session.inbound.received < end && self.exchange(state, Driver::Reactor).has_read
        {
        }
    }
}

impl State {
    /// Whether something must be written now. A batch and a delayed acknowledgement need not.
    fn must_write(&self) -> bool {
        self.session.has_frames_due() || (self.session.has_unsent_ack() && !self.ack.is_delayed())
    }

    /// Asks both CQs, since the program may poll only one of them from now on.
    fn ask_for_next_poll(&mut self) {
        for registration in &mut self.poll_registrations {
            registration.ask_for_next_poll();
        }
    }

    fn update_watch(&self) {
        let interest = if self.poller.is_some() { Interest::empty() } else { self.interest };
        if let Some(WatchedSocket { watch, .. }) = &self.socket {
            watch.set_interest(interest);
        }
    }
}
