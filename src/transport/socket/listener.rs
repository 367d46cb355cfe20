//! A listening socket, for the TCP transport and the socket connection manager. It accepts sockets,
//! and reports each one that sends a valid connection request.

use crate::{
    config::Settings,
    runtime::{
        rank,
        reactor::{Interest, Reactor, Timer, Watch},
        sync::Mutex,
    },
    transport::{ConnectRequest, Error, Observer, Result, socket},
};
use socket2::Socket;
use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
    net::{Shutdown, SocketAddr},
    sync::{Arc, Weak},
    time::Duration,
};

/// The most accepted sockets that may have yet to send their request. One more evicts the oldest.
const MAX_EMBRYONIC: usize = 256;
const EMBRYONIC_TIMEOUT: Duration = Duration::from_secs(10);
/// How long to stop accepting when the process has no descriptor left.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const ACCEPTS_PER_WAKE: usize = 32;

/// Reads what one socket has sent, and returns its connection request once that is complete.
pub type RequestParser =
    Box<dyn FnMut(&Arc<Socket>, SocketAddr) -> io::Result<Option<Box<dyn ConnectRequest>>> + Send>;

/// An accepted socket whose connection request has not yet arrived in full.
struct Embryonic {
    _watch: Watch,
    _timeout: Timer,
    socket: Arc<Socket>,
    peer: SocketAddr,
    parser: RequestParser,
}

#[derive(Default)]
struct State {
    watch: Option<Watch>,
    pause: Option<Timer>,
    /// Keyed by serial number, so the first is the oldest.
    embryonic: BTreeMap<u64, Embryonic>,
    accepted: u64,
}

impl State {
    /// Closes the oldest embryonic socket, or returns false if there is none. The close is a reset,
    /// which makes a client that was only slow connect again.
    fn evict(&mut self) -> bool {
        let Some((_, oldest)) = self.embryonic.pop_first() else { return false };
        oldest.socket.set_linger(Some(Duration::ZERO)).ok();
        true
    }
}

struct Acceptor {
    state: Mutex<rank::Listener, State>,
    socket: Arc<Socket>,
    new_parser: Box<dyn Fn() -> RequestParser + Send + Sync>,
    on_request: Observer<Box<dyn ConnectRequest>>,
    reactor: Arc<Reactor>,
}

pub struct Listener(Arc<Acceptor>);

impl Listener {
    pub fn open(
        address: SocketAddr,
        netdev: Option<&str>,
        settings: &Settings,
        reactor: &Arc<Reactor>,
        new_parser: impl Fn() -> RequestParser + Send + Sync + 'static,
        on_request: Observer<Box<dyn ConnectRequest>>,
    ) -> Result<Self> {
        let socket = Arc::new(socket::bound(address, 0, settings)?);
        socket::pin(&socket, netdev);
        socket
            .listen(i32::MAX)
            .map_err(|cause| Error::os(format_args!("listen at {address}"), cause))?;
        let acceptor = Arc::new(Acceptor {
            state: Mutex::default(),
            socket: socket.clone(),
            new_parser: Box::new(new_parser),
            on_request,
            reactor: reactor.clone(),
        });
        let watch = reactor.watch(socket, acceptor.callback(Acceptor::accept))?;
        acceptor.state.lock().watch = Some(watch);
        Ok(Self(acceptor))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // Drop the reactor's watch first: a socket that is shut down stays readable, so the reactor
        // would spin on it.
        *self.0.state.lock() = State::default();
        // This frees the port at once, though the reactor may hold the socket a moment longer.
        self.0.socket.shutdown(Shutdown::Both).ok();
    }
}

impl Acceptor {
    /// Wraps `act` as a reactor callback that does not keep the acceptor alive.
    fn callback<F: Fn(&Arc<Self>) + Send + Sync>(self: &Arc<Self>, act: F) -> impl Fn() + use<F> {
        let acceptor: Weak<Self> = Arc::downgrade(self);
        move || {
            if let Some(acceptor) = acceptor.upgrade() {
                act(&acceptor);
            }
        }
    }

    fn accept(self: &Arc<Self>) {
        for _ in 0..ACCEPTS_PER_WAKE {
            match self.socket.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
                Ok((socket, peer)) => {
                    if let Some(serial) = peer.as_socket().and_then(|peer| self.admit(socket, peer))
                    {
                        self.read_request(serial);
                    }
                }
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return,
                // The listener has been dropped, and its socket shut down.
                Err(cause) if cause.kind() == ErrorKind::InvalidInput => return,
                Err(cause) if cause.kind() == ErrorKind::ConnectionAborted => {}
                Err(cause) => return self.make_room(Error::os("accept a connection", cause)),
            }
        }
    }

    /// Handles a failed accept, usually for lack of descriptors, by evicting an embryonic socket or
    /// else pausing. The listening socket stays readable, so the reactor would otherwise spin.
    fn make_room(self: &Arc<Self>, error: Error) {
        let mut state = self.state.lock();
        if !state.evict()
            && let Some(watch) = &state.watch
        {
            log::warn!("{error}");
            watch.set_interest(Interest::empty());
            let resume = self.callback(|acceptor| {
                if let Some(watch) = &acceptor.state.lock().watch {
                    watch.set_interest(Interest::EPOLLIN);
                }
            });
            state.pause = Some(self.reactor.after(ACCEPT_PAUSE, resume));
        }
    }

    /// Starts to wait for a new socket's connection request, and returns its serial number.
    fn admit(self: &Arc<Self>, socket: Socket, peer: SocketAddr) -> Option<u64> {
        let mut state = self.state.lock();
        let reactor = &self.reactor;
        // Until the program accepts the request, closing the socket must send a FIN. The client
        // takes that for a refusal, whereas a reset would make it connect again.
        socket.set_linger(None).ok()?;
        state.accepted += 1;
        let serial = state.accepted;
        let socket = Arc::new(socket);
        let watch = reactor
            .watch(socket.clone(), self.callback(move |acceptor| acceptor.read_request(serial)))
            .ok()?;
        let give_up =
            self.callback(move |acceptor| drop(acceptor.state.lock().embryonic.remove(&serial)));
        let timeout = reactor.after(EMBRYONIC_TIMEOUT, give_up);
        let parser = (self.new_parser)();
        let embryonic = Embryonic { _watch: watch, _timeout: timeout, socket, peer, parser };
        state.embryonic.insert(serial, embryonic);
        if state.embryonic.len() > MAX_EMBRYONIC {
            state.evict();
        }
        Some(serial)
    }

    fn read_request(&self, serial: u64) {
        let mut state = self.state.lock();
        let Some(embryonic) = state.embryonic.get_mut(&serial) else { return };
        let Some(outcome) = (embryonic.parser)(&embryonic.socket, embryonic.peer).transpose()
        else {
            return;
        };
        let Some(Embryonic { peer, .. }) = state.embryonic.remove(&serial) else { return };
        drop(state);
        match outcome {
            Ok(request) => (self.on_request)(request),
            Err(cause) => log::warn!("{peer} was refused: {cause}"),
        }
    }
}
