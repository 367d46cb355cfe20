//! Accepts sockets, and turns those that ask properly into connection requests.

use crate::{
    config::Settings,
    runtime::{
        reactor::{Interest, Reactor, Timer, Watch},
        sync::Mutex,
    },
    transport::{Error, Incoming, Observer, Result, socket},
};
use socket2::Socket;
use std::{
    collections::BTreeMap,
    io::{self, ErrorKind},
    net::{Shutdown, SocketAddr},
    sync::{Arc, Weak},
    time::Duration,
};

/// Sockets that have not yet sent their request. One more pushes the oldest out.
const MAX_SILENT: usize = 256;
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// How long to stop accepting when the process has no descriptor left.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const ACCEPTS_PER_WAKE: usize = 32;

/// Reads what one socket has sent, and returns its request once that is whole.
pub type Hearer =
    Box<dyn FnMut(&Arc<Socket>, SocketAddr) -> io::Result<Option<Box<dyn Incoming>>> + Send>;

struct Silent {
    _alarms: (Watch, Timer),
    socket: Arc<Socket>,
    peer: SocketAddr,
    hearer: Hearer,
}

#[derive(Default)]
struct State {
    watch: Option<Watch>,
    pause: Option<Timer>,
    /// In the order of their arrival.
    silent: BTreeMap<u64, Silent>,
    accepted: u64,
}

impl State {
    /// Resets the oldest silent socket, so that a client that was only slow dials again.
    fn evict(&mut self) -> bool {
        let oldest = self.silent.pop_first();
        oldest.map(|(_, silent)| silent.socket.set_linger(Some(Duration::ZERO))).is_some()
    }
}

struct Door {
    state: Mutex<State>,
    socket: Arc<Socket>,
    new_hearer: Box<dyn Fn() -> Hearer + Send + Sync>,
    on_request: Observer<Box<dyn Incoming>>,
    reactor: Arc<Reactor>,
}

pub struct Listener(Arc<Door>);

impl Listener {
    pub fn open(
        address: SocketAddr,
        settings: &Settings,
        reactor: &Arc<Reactor>,
        new_hearer: impl Fn() -> Hearer + Send + Sync + 'static,
        on_request: Observer<Box<dyn Incoming>>,
    ) -> Result<Self> {
        let socket = Arc::new(socket::bound(address, 0, settings)?);
        socket
            .listen(i32::MAX)
            .map_err(|cause| Error::os(format_args!("listen at {address}"), cause))?;
        let door = Arc::new(Door {
            state: Mutex::default(),
            socket: socket.clone(),
            new_hearer: Box::new(new_hearer),
            on_request,
            reactor: reactor.clone(),
        });
        let watch = reactor.watch(socket, door.callback(Door::accept))?;
        door.state.lock().watch = Some(watch);
        Ok(Self(door))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // The watch goes first: a socket that is shut down stays readable, and the reactor would spin.
        *self.0.state.lock() = State::default();
        // This frees the port at once, though the reactor may hold the socket a moment longer.
        self.0.socket.shutdown(Shutdown::Both).ok();
    }
}

impl Door {
    fn callback<F: Fn(&Arc<Self>) + Send + Sync>(self: &Arc<Self>, act: F) -> impl Fn() + use<F> {
        let door: Weak<Self> = Arc::downgrade(self);
        move || door.upgrade().iter().for_each(&act)
    }

    fn accept(self: &Arc<Self>) {
        for _ in 0..ACCEPTS_PER_WAKE {
            match self.socket.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) {
                Ok((socket, peer)) => {
                    if let Some(serial) = peer.as_socket().and_then(|peer| self.admit(socket, peer))
                    {
                        self.hear(serial);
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

    /// The listener stays readable after a failed accept, and would have the reactor spin.
    fn make_room(self: &Arc<Self>, error: Error) {
        let mut state = self.state.lock();
        if !state.evict()
            && let Some(watch) = &state.watch
        {
            log::warn!("{error}");
            watch.set_interest(Interest::empty());
            let resume = self.callback(|door| {
                door.state
                    .lock()
                    .watch
                    .iter()
                    .for_each(|watch| watch.set_interest(Interest::EPOLLIN));
            });
            state.pause = Some(self.reactor.after(ACCEPT_PAUSE, resume));
        }
    }

    fn admit(self: &Arc<Self>, socket: Socket, peer: SocketAddr) -> Option<u64> {
        let (mut state, reactor) = (self.state.lock(), &self.reactor);
        // Until it is accepted, closing it is a refusal, and no reason to dial again.
        socket.set_linger(None).ok()?;
        state.accepted += 1;
        let (serial, socket) = (state.accepted, Arc::new(socket));
        let watch =
            reactor.watch(socket.clone(), self.callback(move |door| door.hear(serial))).ok()?;
        let give_up = self.callback(move |door| drop(door.state.lock().silent.remove(&serial)));
        let _alarms = (watch, reactor.after(SILENCE_LIMIT, give_up));
        state.silent.insert(serial, Silent { _alarms, socket, peer, hearer: (self.new_hearer)() });
        if state.silent.len() > MAX_SILENT {
            state.evict();
        }
        Some(serial)
    }

    fn hear(&self, serial: u64) {
        let mut state = self.state.lock();
        let Some(silent) = state.silent.get_mut(&serial) else { return };
        let Some(outcome) = (silent.hearer)(&silent.socket, silent.peer).transpose() else {
            return;
        };
        let Some(Silent { peer, .. }) = state.silent.remove(&serial) else { return };
        drop(state);
        match outcome {
            Ok(request) => (self.on_request)(request),
            Err(cause) => log::warn!("{peer} was refused: {cause}"),
        }
    }
}
