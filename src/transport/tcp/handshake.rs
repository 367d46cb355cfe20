//! The handshake that opens a connection: connect, accept or reject, and ready, like the REQ, REP
//! or REJ, and RTU of InfiniBand. This has the frame reader and the active side; `request` has the
//! passive side.

use super::{
    adapter_core::AdapterCore,
    frame::{HEADER_BYTES, Header, Kind},
};
pub use crate::transport::socket::Progress;
use crate::transport::{
    ConnectParams, ConnectionEvent, Offer, Paths, Result, port_of,
    socket::{self, Reader},
};
use socket2::Socket;
use std::io::{self, ErrorKind};

/// The TCP port for a connection qualifier. Qualifiers below 1024 are folded to high ports as large
/// ones are, so that listening on them needs no privilege, unlike with rdma_cm.
pub fn tcp_port(qualifier: u64) -> u16 {
    const FOLDS_ALIKE: u64 = 3 * 32001;
    port_of(if qualifier < 1024 { qualifier + FOLDS_ALIKE } else { qualifier })
}

/// Collects one handshake frame from a non-blocking socket, and reads nothing beyond its end.
#[derive(Default)]
pub struct HandshakeReader(Reader);

impl HandshakeReader {
    /// Returns the header and the private data, or `None` until the whole frame has arrived.
    pub fn read(&mut self, socket: &Socket) -> io::Result<Option<(Header, Vec<u8>)>> {
        read_frame(&mut self.0, socket)
    }
}

fn read_frame(reader: &mut Reader, socket: &Socket) -> io::Result<Option<(Header, Vec<u8>)>> {
    let Some(bytes) = reader.bytes(socket, HEADER_BYTES)? else { return Ok(None) };
    let header = Header::parse(bytes).map_err(io::Error::other)?;
    if header.kind as u8 > Kind::Ready as u8 {
        return Err(io::Error::other("data before the handshake"));
    }
    let frame = reader.bytes(socket, HEADER_BYTES + header.length.get() as usize)?;
    Ok(frame.map(|frame| (header, frame[HEADER_BYTES..].to_vec())))
}

/// The active side of a handshake: a `socket::Connector` that speaks this transport's frames.
pub struct Connector {
    connector: socket::Connector,
    params: ConnectParams,
    tos: u8,
    /// The multipath offer in the peer's accept, if there was one.
    pub offer: Option<Offer>,
}

impl Connector {
    pub fn new(params: ConnectParams, tos: u8, adapter: &AdapterCore) -> Self {
        let port = tcp_port(params.qualifier);
        let mut connector =
            socket::Connector::new(adapter.info.address, &params, port, tos, &adapter.settings);
        connector.netdev =
            adapter.netdev_for(params.paths, Some(params.address.ip())).map(Into::into);
        Self { connector, params, tos, offer: None }
    }

    /// Starts an attempt, on a new socket.
    pub fn start(&mut self, adapter: &AdapterCore) -> Result<Socket> {
        self.connector.start(&adapter.settings)
    }

    /// Whether the connect frame is still unsent, so that the socket must be watched for writing.
    pub fn is_connecting(&self) -> bool {
        self.connector.is_connecting()
    }

    pub fn is_retrying(&self) -> bool {
        self.connector.is_retrying()
    }

    pub fn advance(&mut self, socket: &Socket) -> Progress {
        let Self { connector, params, tos, offer } = self;
        let request = || {
            let header = Header::connect(params.qualifier, params.paths, *tos);
            Ok(header.handshake_frame(&params.private_data, None))
        };
        connector.advance(socket, request, |reader| {
            let Some((reply, private_data)) = read_frame(reader, socket)? else { return Ok(None) };
            match reply.kind {
                Kind::Accept if params.paths == Paths::Required && reply.offer().is_none() => {
                    Ok(Some(ConnectionEvent::Refused))
                }
                Kind::Accept => {
                    *offer = reply.offer();
                    let ready = Header::new(Kind::Ready, 0, 0).handshake_frame(&[], None);
                    socket::send_whole(socket, &ready)?;
                    Ok(Some(ConnectionEvent::Established(private_data)))
                }
                Kind::Reject => Ok(Some(ConnectionEvent::Rejected(private_data))),
                // Anything else counts as a refusal. With no listener, a socket whose ephemeral
                // port equals its destination port connects to itself, and reads its own connect
                // frame.
                _ => Err(ErrorKind::ConnectionRefused.into()),
            }
        })
    }
}
