//! TCP sockets, for the TCP transport and the socket connection manager: their options, and the
//! two ways in which a connection closes.
//!
//! A socket resets its connection unless it is closed in order. So the end of the stream
//! means a disconnect, even within a frame, and a reset means that the peer died.

mod connector;
mod listener;
mod reader;

pub use connector::{Connector, Progress};
pub use listener::{Listener, RequestParser};
pub use reader::Reader;

use crate::{
    config::Settings,
    runtime::{
        rank,
        reactor::{Reactor, Timer, Watch},
        sync::Mutex,
    },
    transport::{ConnectionEvent, Error, Result},
};
use nix::{
    errno::Errno,
    sys::socket::{MsgFlags, recv, setsockopt, sockopt::IpBindAddressNoPort},
};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use std::{
    io::{self, ErrorKind},
    net::{Shutdown, SocketAddr},
    os::fd::AsRawFd,
    sync::Arc,
    time::Duration,
};

/// How long `close_in_order` waits for the peer's FIN before it closes the socket anyway.
const LINGER: Duration = Duration::from_secs(2);

/// A non-blocking socket bound to `address`. Sockets that it accepts inherit its options.
pub fn bound(address: SocketAddr, tos: u8, settings: &Settings) -> Result<Socket> {
    let open = || -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        socket.set_tcp_nodelay(true)?;
        socket.set_linger(Some(Duration::ZERO))?;
        let probe = (settings.peer_timeout / 4).max(Duration::from_secs(1));
        socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(probe).with_interval(probe))?;
        socket.set_tcp_user_timeout(Some(settings.peer_timeout))?;
        mark(&socket, address, tos)?;
        if address.ip().is_loopback() {
            // Loopback has no congestion, and an algorithm that paces, such as BBR, only slows it.
            socket.set_tcp_congestion(b"reno").ok();
        }
        if address.port() == 0 {
            // Leave the choice of port to connect, when it need only be unused towards that peer.
            // Linux before 4.2 and qemu-user lack the option, and `bind` then chooses the port.
            setsockopt(&socket, IpBindAddressNoPort, &true).ok();
        }
        socket.bind(&address.into())?;
        Ok(socket)
    };
    open().map_err(|cause| Error::os(format_args!("open a socket at {address}"), cause))
}

/// Has the socket send and receive on this netdev only. Before Linux 5.7 that needs `CAP_NET_RAW`,
/// and without it the socket follows the routing table.
pub fn pin(socket: &Socket, netdev: Option<&str>) {
    if let Some(Err(cause)) = netdev.map(|name| socket.bind_device(Some(name.as_bytes()))) {
        log::debug!("a socket cannot be bound to its netdev: {cause}");
    }
}

/// The event for a socket error: `Unreachable` for a timeout or a missing route, else `otherwise`.
pub fn failure(cause: &io::Error, otherwise: ConnectionEvent) -> ConnectionEvent {
    match cause.kind() {
        ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => {
            ConnectionEvent::Unreachable
        }
        _ => otherwise,
    }
}

pub fn local_port(socket: &Socket) -> u16 {
    socket.local_addr().ok().and_then(|own| own.as_socket()).map_or(0, |own| own.port())
}

/// Sets the IPv4 type of service or the IPv6 traffic class, unless `tos` is zero.
pub fn mark(socket: &Socket, address: SocketAddr, tos: u8) -> io::Result<()> {
    match (tos, address) {
        (0, _) => Ok(()),
        (_, SocketAddr::V4(_)) => socket.set_tos_v4(tos.into()),
        (_, SocketAddr::V6(_)) => socket.set_tclass_v6(tos.into()),
    }
}

/// Sends a frame of the handshake, for which a new socket always has room.
pub fn send_whole(socket: &Socket, frame: &[u8]) -> io::Result<()> {
    let sent = socket.send_with_flags(frame, libc::MSG_NOSIGNAL)?;
    if sent == frame.len() { Ok(()) } else { Err(ErrorKind::WriteZero.into()) }
}

/// Sends a FIN after the data already written. The socket stays open until the peer's FIN or for
/// `LINGER`, since closing it with data unread would reset the connection after all.
pub fn close_in_order(socket: Arc<Socket>, reactor: &Arc<Reactor>) {
    socket.set_linger(None).ok();
    if socket.shutdown(Shutdown::Write).is_err() || discard(&socket).is_some() {
        return;
    }
    // The reactor owns both closures, and they keep the watch and the timer alive through `holders`
    // until either of them calls `release`.
    let holders = Arc::new(Mutex::<rank::ClosingSocket, Option<(Watch, Timer)>>::new(None));
    let release = {
        let holders = holders.clone();
        move || drop(holders.lock().take())
    };
    let mut slot = holders.lock();
    let timer = reactor.after(LINGER, release.clone());
    let watch = reactor.watch(socket.clone(), move || {
        if discard(&socket).is_some() {
            release();
        }
    });
    *slot = watch.ok().map(|watch| (watch, timer));
}

/// Reads and discards some input. Returns `None` while the stream is open, `Ok` at its end, and the
/// error if it has failed.
pub fn discard(socket: &Socket) -> Option<nix::Result<()>> {
    match recv(socket.as_raw_fd(), &mut [0; 16384], MsgFlags::empty()) {
        Ok(1..) | Err(Errno::EAGAIN) => None,
        ending => Some(ending.map(drop)),
    }
}
