//! The adapter names that need no dat.conf line, because they spell out a netdev or an RDMA port.

use super::{PortName, netdev, verbs};
use crate::config::{Api, DAT_1_2, DAT_2_0, Entry, Provider, Version};
use std::cmp::Reverse;

/// The entry that `name` implies, if it is that of a netdev or an RDMA port of this host.
pub fn locate(name: &str, api: Api) -> Option<Entry> {
    let versions = [api.abi(), DAT_1_2, DAT_2_0].into_iter();
    versions.filter(|&version| api.opens(version)).find_map(|version| {
        let (provider, device, port) = device_named(name, version)?;
        let (name, settings) = (name.to_owned(), String::new());
        Some(Entry { name, version, thread_safe: false, provider, device, port, settings })
    })
}

/// The provider, the device and its port number.
fn device_named(name: &str, version: Version) -> Option<(Provider, String, u8)> {
    let devices = |provider: &Provider| {
        provider.variant(version).prefixes.iter().filter_map(|prefix| name.strip_prefix(prefix))
    };
    for provider in Provider::BUILT_IN {
        if !provider.description().names_rdma_port
            && let Some(netdev) = devices(&provider).find(|netdev| is_netdev(netdev))
        {
            return Some((provider, netdev.to_owned(), 0));
        }
    }
    if version == DAT_1_2
        && let Some(netdev) = netdev_of_stock_dat1_name(name)
    {
        return Some((Provider::RdmaCm, netdev, 0));
    }
    let port = devices(&Provider::Sockets).find_map(|device| {
        // Stock's own dat.conf ends the names of ucm lines with u, and of some scm lines with s.
        let device = device.strip_suffix(['u', 's']).unwrap_or(device);
        verbs::ports().into_iter().find(|port| port.in_adapter_names() == device)
    })?;
    Some((Provider::Sockets, port.device, port.number))
}

fn is_netdev(name: &str) -> bool {
    nix::net::if_::if_nametoindex(name).is_ok()
}

/// The names in the dat.conf of stock 1.2 that do not spell out their netdev. Programs have the first
/// built in, so it also opens on a host with no `ib0`.
fn netdev_of_stock_dat1_name(name: &str) -> Option<String> {
    let present = |netdev: String| is_netdev(&netdev).then_some(netdev);
    match name.strip_prefix("OpenIB-")? {
        "cma" => present("ib0".into()).or_else(|| fastest_netdev(|_| true)),
        "iwarp" => fastest_netdev(PortName::is_iwarp),
        "bond" => present("bond0".into()),
        other => present(format!("ib{}", other.strip_prefix("cma-")?.parse::<u32>().ok()?)),
    }
}

/// The netdev with an address that is on the fastest of these RDMA ports.
fn fastest_netdev(is_wanted: impl Fn(&PortName) -> bool) -> Option<String> {
    let candidates = netdev::interfaces().ok()?.into_iter().filter_map(|interface| {
        let port = verbs::port_behind(&interface).filter(&is_wanted)?;
        let is_loopback = interface.address.ip().is_loopback();
        Some((
            (!verbs::is_active(&port), is_loopback, Reverse(port.details().megabits())),
            interface,
        ))
    });
    candidates.min_by_key(|(rank, _)| *rank).map(|(_, interface)| interface.name)
}

impl PortName {
    /// The adapter name that opens this port with the socket connection manager.
    pub fn adapter_name(&self, version: Version) -> String {
        Provider::Sockets.adapter_name(version, self.in_adapter_names())
    }

    fn in_adapter_names(&self) -> String {
        format!("{}-{}", self.device, self.number)
    }
}
