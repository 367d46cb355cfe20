//! The active side of a handshake over a TCP socket, for the TCP transport and the socket
//! connection manager: connect without blocking, send a request, read the reply, and start again
//! while nothing listens.
//!
//! The caller owns the socket and the timer. It watches the socket for writing while
//! `is_connecting`, and then for reading, and calls `advance` whenever the socket is ready.

use super::{Reader, bound, failure, pin, send_whole};
use crate::runtime::error::describe;
use crate::{
    config::Settings,
    transport::{
        ConnectParams, ConnectionEvent, Error, Result, backoff::ConnectBackoff, destination,
    },
};
use socket2::Socket;
use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
    time::Duration,
};

/// The outcome of one step of a handshake.
#[derive(Debug, PartialEq, Eq)]
pub enum Progress<Outcome = ConnectionEvent> {
    Pending,
    /// Nothing listens yet: close the socket, and call `start` again after this pause.
    TryAgain(Duration),
    Done(Outcome),
}

pub struct Connector {
    local: SocketAddr,
    peer: SocketAddr,
    tos: u8,
    /// The netdev to which each socket is bound, if any.
    pub netdev: Option<String>,
    /// A kind of peer that listens on another port, to be named in the log if nothing listens.
    pub unreachable_peer: Option<&'static str>,
    log_level: log::Level,
    backoff: ConnectBackoff,
    has_sent_request: bool,
    reply: Reader,
}

impl Connector {
    /// Prepares to connect from `local` to TCP port `port` of the host that `params` names.
    pub fn new(
        local: SocketAddr,
        params: &ConnectParams,
        port: u16,
        tos: u8,
        settings: &Settings,
    ) -> Self {
        Self {
            local,
            peer: destination(local, params.address.ip(), port),
            tos,
            netdev: None,
            unreachable_peer: None,
            log_level: params.log_level(),
            backoff: ConnectBackoff::new(params, settings),
            has_sent_request: false,
            reply: Reader::default(),
        }
    }

    /// Starts an attempt, and returns its socket.
    pub fn start(&mut self, settings: &Settings) -> Result<Socket> {
        self.has_sent_request = false;
        self.reply = Reader::default();
        let socket = bound(self.local, self.tos, settings)?;
        pin(&socket, self.netdev.as_deref());
        match socket.connect(&self.peer.into()) {
            Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => {
                let attempt = format!("connect from {} to {}", self.local.ip(), self.peer);
                Err(Error::os(attempt, cause))
            }
            _ => Ok(socket),
        }
    }

    pub fn is_retrying(&self) -> bool {
        self.backoff.has_paused()
    }

    /// Whether this attempt's request is still unsent.
    pub fn is_connecting(&self) -> bool {
        !self.has_sent_request
    }

    /// Sends the bytes of `request` once the socket is connected, and then calls `read_reply`,
    /// which returns `None` until the reply is complete. A socket error that is not worth another
    /// attempt ends the handshake with `Refused` or `Unreachable`.
    pub fn advance<Outcome: From<ConnectionEvent>>(
        &mut self,
        socket: &Socket,
        request: impl FnOnce() -> io::Result<Vec<u8>>,
        read_reply: impl FnOnce(&mut Reader) -> io::Result<Option<Outcome>>,
    ) -> Progress<Outcome> {
        if !self.has_sent_request {
            match request().and_then(|request| send_whole(socket, &request)) {
                Ok(()) => self.has_sent_request = true,
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Progress::Pending,
                Err(cause) => return self.retry_or_fail(&cause),
            }
        }
        match read_reply(&mut self.reply) {
            Ok(None) => Progress::Pending,
            Ok(Some(outcome)) => Progress::Done(outcome),
            Err(cause) => self.retry_or_fail(&cause),
        }
    }

    fn retry_or_fail<Outcome: From<ConnectionEvent>>(
        &mut self,
        cause: &io::Error,
    ) -> Progress<Outcome> {
        // A reset counts too, because a listener that is closed resets the connections that it had
        // not yet accepted.
        let nothing_listens =
            matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset);
        if nothing_listens && let Some(pause) = self.backoff.next_pause() {
            return Progress::TryAgain(pause);
        }
        let hint = self.unreachable_peer.filter(|_| nothing_listens);
        let hint = hint.map(|peer| format!("; nothing listens, or the peer is {peer}"));
        log::log!(
            self.log_level,
            "cannot connect to {}, TCP port {}: {}{}",
            self.peer.ip(),
            self.peer.port(),
            describe(cause),
            hint.unwrap_or_default()
        );
        Progress::Done(failure(cause, ConnectionEvent::Refused).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::Paths;
    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
    use std::{
        io::{Read, Write},
        os::fd::AsFd,
    };

    /// A socket that holds a loopback port, and refuses connections until it listens.
    fn server() -> Socket {
        let socket = Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        socket
    }

    fn settings() -> Settings {
        Settings { listener_wait: Duration::from_millis(7), ..Settings::default() }
    }

    fn connector_to(server: &Socket, settings: &Settings) -> Connector {
        let address = server.local_addr().unwrap().as_socket().unwrap();
        let params = ConnectParams {
            address,
            qualifier: 0,
            private_data: Vec::new(),
            responder_resources: 0,
            initiator_depth: 0,
            paths: Paths::One,
            is_to_datrail: false,
            deadline: None,
        };
        Connector::new((address.ip(), 0).into(), &params, address.port(), 0, settings)
    }

    /// Waits for the socket as the reactor would, and advances a handshake with a 4-byte reply.
    fn advance(connector: &mut Connector, socket: &Socket) -> Progress {
        let wanted = if connector.is_connecting() { PollFlags::POLLOUT } else { PollFlags::POLLIN };
        poll(&mut [PollFd::new(socket.as_fd(), wanted)], PollTimeout::NONE).unwrap();
        connector.advance(
            socket,
            || Ok(b"ping".to_vec()),
            |reader| Ok(reader.bytes(socket, 4)?.map(|it| ConnectionEvent::Established(it.into()))),
        )
    }

    #[test]
    fn a_refusal_is_reported_once_the_pauses_add_up_to_listener_wait() {
        let settings = settings();
        let server = server();
        let mut connector = connector_to(&server, &settings);
        let pause = |millis| Progress::TryAgain(Duration::from_millis(millis));
        for expected in [pause(2), pause(4), pause(1), Progress::Done(ConnectionEvent::Refused)] {
            let socket = connector.start(&settings).unwrap();
            assert_eq!(advance(&mut connector, &socket), expected);
        }
    }

    #[test]
    fn an_attempt_after_a_reset_sends_the_request_again_and_forgets_half_a_reply() {
        let settings = settings();
        let server = server();
        server.listen(1).unwrap();
        let mut connector = connector_to(&server, &settings);
        let mut attempt = |start: &[u8], rest: Option<&[u8]>| {
            let socket = connector.start(&settings).unwrap();
            assert_eq!(advance(&mut connector, &socket), Progress::Pending);
            let (mut peer, _) = server.accept().unwrap();
            let mut request = [0; 4];
            peer.read_exact(&mut request).unwrap();
            assert_eq!(&request, b"ping");
            peer.write_all(start).unwrap();
            assert_eq!(advance(&mut connector, &socket), Progress::Pending);
            match rest {
                Some(rest) => peer.write_all(rest).unwrap(),
                // The close then resets the connection.
                None => peer.set_linger(Some(Duration::ZERO)).unwrap(),
            }
            drop(peer);
            advance(&mut connector, &socket)
        };
        assert_eq!(attempt(b"xx", None), Progress::TryAgain(Duration::from_millis(2)));
        assert_eq!(
            attempt(b"po", Some(b"ng")),
            Progress::Done(ConnectionEvent::Established(b"pong".into()))
        );
    }
}
