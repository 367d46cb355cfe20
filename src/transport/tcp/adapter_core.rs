//! The state of a TCP adapter that its connections and listeners share.

use crate::{
    config::Settings,
    runtime::{rank, reactor::Reactor, sync::Mutex},
    transport::{AdapterInfo, Paths, Pinning, netdev},
};
use std::{net::IpAddr, sync::Arc};

pub struct AdapterCore {
    pub info: AdapterInfo,
    pub settings: Arc<Settings>,
    pub reactor: Arc<Reactor>,
    pub pinning: Mutex<rank::Leaf, Pinning>,
}

impl AdapterCore {
    /// The netdev to which a socket for `paths` is bound. One for a `peer` that is behind a router,
    /// or is this host, is left to the routing table.
    pub fn netdev_for(&self, paths: Paths, peer: Option<IpAddr>) -> Option<&str> {
        let interface = &self.info.interface;
        let is_pinned = match (*self.pinning.lock(), paths) {
            (Pinning::None, _) | (_, Paths::One) => false,
            (Pinning::Joins, paths) => paths == Paths::Join,
            (Pinning::Paths, _) => true,
        };
        let is_neighbour = |peer| interface.is_on_link(peer) && !netdev::is_own(peer);
        (is_pinned && peer.is_none_or(is_neighbour)).then(|| interface.netdev())
    }
}
