//! Takes a stream through the handshake, on the active or the passive side, until it is open.

use super::{Driver, Phase, State, Stream, WatchedSocket};
use crate::{
    runtime::reactor::Interest,
    transport::{
        ConnectParams, ConnectionEvent, Error, Result, socket,
        tcp::{
            frame::{Header, Kind},
            handshake::{Connector, HandshakeReader, Progress},
            session::{End, SessionConfig, violation},
        },
    },
};
use socket2::Socket;
use std::sync::Arc;

impl Stream {
    pub fn connect(&self, params: ConnectParams, tos: u8) -> Result<()> {
        // This may call the program's `malloc`, whose hooks may need the stream's lock.
        let connector = Box::new(Connector::new(params, tos, &self.adapter));
        let state = &mut *self.state.lock();
        state.phase = Phase::Connecting(connector);
        self.start_connect(state)
    }

    pub fn is_retrying(&self) -> bool {
        matches!(&self.state.lock().phase, Phase::Connecting(connector) if connector.is_retrying())
    }

    pub fn ignore_answer(&self) -> bool {
        let state = &mut *self.state.lock();
        let is_connecting = matches!(state.phase, Phase::Connecting(_));
        if is_connecting {
            state.phase = Phase::Quiesced;
            state.ignores_answer = true;
            state.timer = None;
            state.interest = Interest::EPOLLIN;
            state.update_watch();
        }
        is_connecting
    }

    /// Takes over a socket on which an accept has been sent.
    pub fn accept(&self, socket: Arc<Socket>) -> Result<()> {
        let state = &mut *self.state.lock();
        state.phase = Phase::AwaitingReady(HandshakeReader::default());
        self.set_timer(state, self.adapter.settings.peer_timeout, |stream, state| {
            if matches!(state.phase, Phase::AwaitingReady(_)) {
                stream.end(state, violation("no answer to an accept"));
            }
        });
        self.attach(state, socket, Interest::EPOLLIN)
    }

    /// Makes `socket` the stream's socket, and has the reactor watch it.
    fn attach(&self, state: &mut State, socket: Arc<Socket>, interest: Interest) -> Result<()> {
        let stream = self.this.clone();
        let on_ready = move || {
            if let Some(stream) = stream.upgrade() {
                stream.service(Driver::Reactor);
            }
        };
        let watch = self.adapter.reactor.watch(socket.clone(), on_ready)?;
        state.local_port = socket::local_port(&socket);
        state.socket = Some(WatchedSocket { socket, watch });
        state.interest = interest;
        state.update_watch();
        Ok(())
    }

    fn start_connect(&self, state: &mut State) -> Result<()> {
        let Phase::Connecting(connector) = &mut state.phase else { return Ok(()) };
        let socket = Arc::new(connector.start(&self.adapter)?);
        self.attach(state, socket, Interest::EPOLLOUT)?;
        // On loopback the TCP connect has already finished, so do not wait for the reactor.
        self.advance_handshake(state);
        Ok(())
    }

    pub(super) fn advance_handshake(&self, state: &mut State) {
        let Some(WatchedSocket { socket, .. }) = &state.socket else { return };
        let progress = match &mut state.phase {
            Phase::Connecting(connector) => {
                let progress = connector.advance(socket);
                state.offer = connector.offer;
                if !connector.is_connecting() && state.interest != Interest::EPOLLIN {
                    state.interest = Interest::EPOLLIN;
                    state.update_watch();
                }
                progress
            }
            Phase::AwaitingReady(ready) => match ready.read(socket) {
                Ok(None) => Progress::Pending,
                Ok(Some((Header { kind: Kind::Ready, .. }, _))) => {
                    Progress::Done(ConnectionEvent::Established(Vec::new()))
                }
                _ => Progress::Done(ConnectionEvent::Refused),
            },
            Phase::Idle | Phase::Open | Phase::Quiesced | Phase::Ended => Progress::Pending,
        };
        match progress {
            Progress::Pending => {}
            Progress::TryAgain(pause) => {
                state.socket = None;
                self.set_timer(state, pause, |stream, state| {
                    if let Err(error) = stream.start_connect(state) {
                        stream.fail(state, &error);
                    }
                });
            }
            Progress::Done(event @ ConnectionEvent::Established(_)) => match self.open(state) {
                Ok(()) => self.report(event),
                Err(error) => self.fail(state, &error),
            },
            Progress::Done(event) => self.end(state, End::Orderly(event)),
        }
    }

    /// Finishes the handshake: registers the socket with the QP's CQs and with `Arrivals`.
    fn open(&self, state: &mut State) -> Result<()> {
        let (Some(WatchedSocket { socket, .. }), Some(this)) = (&state.socket, self.this.upgrade())
        else {
            return Ok(());
        };
        let SessionConfig { request_completions, receive_completions, .. } = &state.session.config;
        if let Some(timeout) = state.session.config.control_timeout() {
            // Half, because `TCP_USER_TIMEOUT` only starts to count at the first retransmission.
            socket
                .set_tcp_user_timeout(Some(timeout / 2))
                .map_err(|cause| Error::os("set a timeout", cause))?;
        }
        for queue in [receive_completions, request_completions].into_iter().flatten() {
            if !state
                .poll_registrations
                .iter()
                .any(|registration| Arc::ptr_eq(&registration.queue, queue))
            {
                state.poll_registrations.push(queue.register(this.clone(), socket)?);
            }
        }
        state.arrival_watch = Some(self.arrivals.watch(self.this.clone(), socket)?);
        state.phase = Phase::Open;
        state.timer = None;
        Ok(())
    }

    fn fail(&self, state: &mut State, error: &Error) {
        log::warn!("a handshake failed: {error}");
        self.end(state, End::Reset);
    }
}
