//! The `cma` connection manager: it connects QPs through rdma_cm, compatibly with stock's provider
//! of that name.

#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod handshake;
mod id;
mod private_data;

pub use handshake::Handshake;
pub use id::Channel;
pub use private_data::{LIMITS, LONG_LIMITS};

use super::has_devices;
use crate::transport::{
    self, Error, Fault, Listener, Observer, Result, netdev::Interface, port_of,
};
use handshake::ConnectRequest;
use id::Id;
use std::{net::SocketAddr, sync::Arc};

/// An id that is bound to a device and never used again. While it exists, librdmacm keeps the
/// device open, and need not set it up again for each connection.
pub struct Anchor {
    _id: Id,
}

// SAFETY: a shared reference to an `Anchor` gives no access to its id.
unsafe impl Sync for Anchor {}

/// Binds an id to the address of `interface`, which also tells which RDMA port has that address.
pub fn anchor(
    channel: &Arc<Channel>,
    interface: &Interface,
) -> Result<(Anchor, transport::PortName)> {
    let id = channel.create_id()?;
    let no_device = || format!("no RDMA device serves {}; see `rdma link`", interface.name);
    match id.bind(interface.address) {
        Err(error) if error.fault() == Fault::NoResources => Err(error),
        Err(error) => Err(error.with_advice(Fault::BadAddress, no_device())),
        Ok(()) => {
            let device =
                id.device_name().ok_or_else(|| Error::new(Fault::BadAddress, no_device()))?;
            let number = id.port_number();
            Ok((Anchor { _id: id }, transport::PortName { device, number }))
        }
    }
}

/// The RDMA port that has the IP address of `interface`, if any.
pub fn port_behind(interface: &Interface) -> Option<transport::PortName> {
    anchor(&has_devices().then(Channel::new)?.ok()?, interface).ok().map(|(_, port)| port)
}

pub fn listen(
    channel: &Arc<Channel>,
    mut address: SocketAddr,
    qualifier: u64,
    on_request: Observer<Box<dyn transport::ConnectRequest>>,
) -> Result<Listener> {
    address.set_port(port_of(qualifier));
    let id = channel.create_id()?;
    id.on_event(move |event| {
        if let Some(id) = event.new_id
            && let Some(peer) = id.peer()
        {
            on_request(Box::new(ConnectRequest { id, peer, request: event.parameters }));
        }
    });
    id.bind(address)?;
    id.listen()?;
    Ok(Box::new(id))
}
