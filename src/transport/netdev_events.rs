//! The kernel's notifications that a netdev or one of its addresses has changed.

use super::{Error, Result};
use crate::runtime::reactor::{Reactor, Watch};
use nix::{
    errno::Errno,
    sys::socket::{
        AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType, bind, recv, socket,
    },
};
use std::{os::fd::AsRawFd, sync::Arc};

const GROUPS: i32 = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;

/// Has the reactor call `on_change` after any change. The messages are not read, since the caller
/// must look at all netdevs anyway when the kernel has dropped some.
pub fn watch(
    reactor: &Arc<Reactor>,
    on_change: impl Fn() + Send + Sync + 'static,
) -> Result<Watch> {
    let failed = |errno| Error::os("listen for changes of netdevs", errno);
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let socket = socket(AddressFamily::Netlink, SockType::Raw, flags, SockProtocol::NetlinkRoute);
    let socket = Arc::new(socket.map_err(failed)?);
    bind(socket.as_raw_fd(), &NetlinkAddr::new(0, GROUPS as u32)).map_err(failed)?;
    reactor.watch(socket.clone(), move || {
        while let Ok(_) | Err(Errno::ENOBUFS) =
            recv(socket.as_raw_fd(), &mut [0], MsgFlags::empty())
        {}
        on_change();
    })
}
