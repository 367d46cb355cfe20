//! The passive side of scm before the accept: the listening socket, and the requests read from it.

use super::{
    message::{self, Extension, Header, REJECT, REQUEST},
    tcp_port,
};
use crate::transport::{
    self, Error, Fault, Observer, Paths, Result,
    socket::{self, Listener, Reader, RequestParser},
    verbs::port_core::PortCore,
};
use rdma_sys::ibv_qp_type::{IBV_QPT_RC, IBV_QPT_UD};
use socket2::Socket;
use std::{io, net::SocketAddr, sync::Arc};

/// A peer's request, with the socket on which it is to be accepted or rejected.
pub struct ConnectRequest {
    pub socket: Arc<Socket>,
    pub peer: SocketAddr,
    pub header: Header,
    pub private_data: Vec<u8>,
}

impl transport::ConnectRequest for ConnectRequest {
    fn peer(&self) -> SocketAddr {
        self.peer
    }

    fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    fn paths(&self) -> Paths {
        let asked = self.header.extension().map(Extension::paths);
        asked.filter(|paths| *paths != Paths::Join).unwrap_or_default()
    }

    fn is_datagram(&self) -> bool {
        u32::from(self.header.service) == IBV_QPT_UD
    }

    fn reject(mut self: Box<Self>, private_data: &[u8]) {
        self.header.kind = REJECT.into();
        socket::send_whole(&self.socket, &self.header.encode(private_data, Some(&self.header)))
            .ok();
    }
}

pub fn listen(
    port: &PortCore,
    qualifier: u64,
    on_request: Observer<Box<dyn transport::ConnectRequest>>,
) -> Result<transport::Listener> {
    let address = SocketAddr::new(port.info.address.ip(), tcp_port(qualifier));
    if address.port() == 0 {
        return Err(Error::new(Fault::InUse, "that would be TCP port 0; choose another qualifier"));
    }
    let new_parser = move || -> RequestParser {
        let mut reader = Reader::default();
        Box::new(move |socket, peer| {
            let Some((header, private_data)) = message::read(&mut reader, socket)? else {
                return Ok(None);
            };
            if header.kind.get() != REQUEST
                || !matches!(header.service.into(), IBV_QPT_RC | IBV_QPT_UD)
            {
                return Err(io::Error::other("it did not ask for a connection"));
            }
            Ok(Some(Box::new(ConnectRequest {
                socket: socket.clone(),
                peer,
                header,
                private_data,
            })))
        })
    };
    let settings = &port.settings;
    let reactor = &port.device.reactor;
    Ok(Box::new(Listener::open(address, None, settings, reactor, new_parser, on_request)?))
}
