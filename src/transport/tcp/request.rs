//! The passive side of the handshake: listens for connect frames, and accepts or rejects them.

use super::{
    adapter_core::AdapterCore,
    frame::{Header, Kind},
    handshake::{HandshakeReader, tcp_port},
};
use crate::transport::{
    self, Error, Observer, Offer, Paths, Result,
    socket::{self, Listener, RequestParser},
};
use socket2::Socket;
use std::{io, net::SocketAddr, sync::Arc, time::Duration};

pub struct ConnectRequest {
    socket: Arc<Socket>,
    peer: SocketAddr,
    private_data: Vec<u8>,
    paths: Paths,
    pub tos: u8,
}

impl ConnectRequest {
    /// Binds the socket of a multipath request to the adapter's netdev, if that is called for.
    pub fn pin(&self, adapter: &AdapterCore) {
        socket::pin(&self.socket, adapter.netdev_for(self.paths, Some(self.peer.ip())));
    }

    /// Sends the accept frame, and gives up the socket. From now on a plain close resets it.
    pub fn accept(self, private_data: &[u8], offer: Option<Offer>, tos: u8) -> Result<Arc<Socket>> {
        let answer = Header::new(Kind::Accept, 0, 0).handshake_frame(private_data, offer);
        let sent = self
            .socket
            .set_linger(Some(Duration::ZERO))
            .and_then(|()| socket::mark(&self.socket, self.peer, tos))
            .and_then(|()| socket::send_whole(&self.socket, &answer));
        sent.map(|()| self.socket).map_err(|cause| Error::os("accept", cause))
    }
}

impl transport::ConnectRequest for ConnectRequest {
    fn paths(&self) -> Paths {
        self.paths
    }

    fn peer(&self) -> SocketAddr {
        self.peer
    }

    fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    fn reject(self: Box<Self>, private_data: &[u8]) {
        socket::send_whole(
            &self.socket,
            &Header::new(Kind::Reject, 0, 0).handshake_frame(private_data, None),
        )
        .ok();
    }
}

pub fn listen(
    adapter: &AdapterCore,
    qualifier: u64,
    netdev: Option<&str>,
    on_request: Observer<Box<dyn transport::ConnectRequest>>,
) -> Result<Listener> {
    let mut address = adapter.info.address;
    address.set_port(tcp_port(qualifier));
    let new_parser = move || -> RequestParser {
        let mut reader = HandshakeReader::default();
        Box::new(move |socket, peer| {
            let Some((request, private_data)) = reader.read(socket)? else {
                return Ok(None);
            };
            if request.kind != Kind::Connect || request.address.get() != qualifier {
                return Err(io::Error::other(format!("it did not ask for qualifier {qualifier}")));
            }
            Ok(Some(Box::new(ConnectRequest {
                socket: socket.clone(),
                peer,
                private_data,
                paths: request.paths(),
                tos: request.tos(),
            })))
        })
    };
    Listener::open(address, netdev, &adapter.settings, &adapter.reactor, new_parser, on_request)
}
