//! The handshake that opens a connection: connect, accept or reject, and ready, like the REQ, REP
//! or REJ, and RTU of InfiniBand. This has the frame reader and the active side; `request` has the
//! passive side.

use super::{
    adapter_core::AdapterCore,
    frame::{HEADER_BYTES, Header, Kind},
};
use crate::runtime::error::describe;
use crate::transport::{
    ConnectParams, ConnectionEvent, Offer, Paths, Result, backoff::ConnectBackoff, destination,
    port_of, socket,
};
use socket2::Socket;
use std::{
    io::{self, ErrorKind, Read},
    time::Duration,
};

/// The TCP port for a connection qualifier. Qualifiers below 1024 are folded to high ports as large
/// ones are, so that listening on them needs no privilege, unlike with rdma_cm.
pub fn tcp_port(qualifier: u64) -> u16 {
    const FOLDS_ALIKE: u64 = 3 * 32001;
    port_of(if qualifier < 1024 { qualifier + FOLDS_ALIKE } else { qualifier })
}

/// Collects one handshake frame from a non-blocking socket, and reads nothing beyond its end.
#[derive(Default)]
pub struct HandshakeReader(Vec<u8>);

impl HandshakeReader {
    /// Returns the header and the private data, or `None` until the whole frame has arrived.
    pub fn read(&mut self, socket: &Socket) -> io::Result<Option<(Header, Vec<u8>)>> {
        loop {
            let header = (self.0.len() >= HEADER_BYTES).then(|| Header::parse(&self.0));
            let header = header.transpose().map_err(io::Error::other)?;
            let length = match header {
                None => HEADER_BYTES,
                Some(header) if header.kind as u8 > Kind::Ready as u8 => {
                    return Err(io::Error::other("data before the handshake"));
                }
                Some(header) => HEADER_BYTES + header.length.get() as usize,
            };
            if let Some(header) = header.filter(|_| self.0.len() == length) {
                return Ok(Some((header, self.0.split_off(HEADER_BYTES))));
            }
            match socket.take((length - self.0.len()) as u64).read_to_end(&mut self.0) {
                Ok(_) if self.0.len() < length => return Err(ErrorKind::UnexpectedEof.into()),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
                outcome => outcome.map(drop)?,
            }
        }
    }
}

/// The outcome of one step of a handshake.
pub enum Progress {
    Pending,
    /// Nothing listens yet: start again, with a new socket, after this pause.
    TryAgain(Duration),
    Done(ConnectionEvent),
}

/// The active side of a handshake.
pub struct Connector {
    params: ConnectParams,
    tos: u8,
    backoff: ConnectBackoff,
    has_sent_request: bool,
    reader: HandshakeReader,
    pub offer: Option<Offer>,
}

impl Connector {
    pub fn new(params: ConnectParams, tos: u8, adapter: &AdapterCore) -> Self {
        let backoff = ConnectBackoff::new(&params, &adapter.settings);
        Self {
            params,
            tos,
            backoff,
            has_sent_request: false,
            reader: HandshakeReader::default(),
            offer: None,
        }
    }

    /// Starts an attempt, on a new socket.
    pub fn start(&mut self, adapter: &AdapterCore) -> Result<Socket> {
        self.has_sent_request = false;
        self.reader = HandshakeReader::default();
        let local = adapter.info.address;
        let peer = destination(local, self.params.address.ip(), tcp_port(self.params.qualifier));
        socket::connecting(local, peer, self.tos, &adapter.settings)
    }

    /// Whether the connect frame is still unsent, so that the socket must be watched for writing.
    pub fn is_connecting(&self) -> bool {
        !self.has_sent_request
    }

    pub fn advance(&mut self, socket: &Socket) -> Progress {
        let cause = match self.exchange_frames(socket) {
            Ok(None) => return Progress::Pending,
            Ok(Some(outcome)) => return Progress::Done(outcome),
            Err(cause) => cause,
        };
        if let Some(pause) = self.backoff.next_pause().filter(|_| socket::nothing_listens(&cause)) {
            return Progress::TryAgain(pause);
        }
        let ConnectParams { address, qualifier, .. } = &self.params;
        log::warn!(
            "cannot connect to {}, TCP port {}: {}",
            address.ip(),
            tcp_port(*qualifier),
            describe(&cause)
        );
        Progress::Done(socket::failure(&cause, ConnectionEvent::Refused))
    }

    fn exchange_frames(&mut self, socket: &Socket) -> io::Result<Option<ConnectionEvent>> {
        if !self.has_sent_request {
            let request = Header::connect(self.params.qualifier, self.params.paths, self.tos)
                .handshake_frame(&self.params.private_data, None);
            match socket::send_whole(socket, &request) {
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Ok(None),
                outcome => outcome?,
            }
            self.has_sent_request = true;
        }
        let Some((reply, private_data)) = self.reader.read(socket)? else { return Ok(None) };
        match reply.kind {
            Kind::Accept if self.params.paths == Paths::Required && reply.offer().is_none() => {
                Ok(Some(ConnectionEvent::Refused))
            }
            Kind::Accept => {
                self.offer = reply.offer();
                socket::send_whole(
                    socket,
                    &Header::new(Kind::Ready, 0, 0).handshake_frame(&[], None),
                )?;
                Ok(Some(ConnectionEvent::Established(private_data)))
            }
            Kind::Reject => Ok(Some(ConnectionEvent::Rejected(private_data))),
            // Anything else counts as a refusal. With no listener, a socket whose ephemeral port
            // equals its destination port connects to itself, and reads its own connect frame.
            _ => Err(ErrorKind::ConnectionRefused.into()),
        }
    }
}
