//! The active side of a handshake over a TCP socket, for the TCP transport and the socket connection
//! manager: connect without blocking, send a request, read the reply, and start again while nothing
//! listens.
//!
//! The caller owns the socket and the timer. It watches the socket for writing while
//! `is_connecting`, and then for reading, and calls `advance` whenever the socket is ready.

use super::{Reader, bound, failure, send_whole};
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
        match socket.connect(&self.peer.into()) {
            Err(cause) if cause.raw_os_error() != Some(libc::EINPROGRESS) => {
                let attempt = format!("connect from {} to {}", self.local.ip(), self.peer);
                Err(Error::os(attempt, cause))
            }
            _ => Ok(socket),
        }
    }

    /// Whether this attempt's request is still unsent.
    pub fn is_connecting(&self) -> bool {
        !self.has_sent_request
    }

    /// Sends the bytes of `request` once the socket is connected, and then calls `read_reply`, which
    /// returns `None` until the reply is complete. A socket error that is not worth another attempt
    /// ends the handshake with `Refused` or `Unreachable`.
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
        log::warn!("cannot connect to {}, TCP port {}: {cause}", self.peer.ip(), self.peer.port());
        Progress::Done(failure(cause, ConnectionEvent::Refused).into())
    }
}
