//! Chooses an adapter's rails for multipath: first its own interface, and then the other ports that
//! the setting `rails` names or, by default, that are up.

use super::{
    Error, PortName,
    netdev::{self, Interface},
    topology::{self, Kind},
    verbs,
};
use crate::config::{IpVersion, Settings};
use std::fmt;

pub struct RailChoice {
    pub rails: Vec<Interface>,
    pub left_out: Vec<LeftOutRail>,
}

/// A name in the setting `rails` that gives no rail.
#[derive(Debug)]
pub struct LeftOutRail {
    pub name: String,
    pub reason: LeftOutReason,
}

#[derive(Debug)]
pub enum LeftOutReason {
    Unresolved(Error),
    /// One of the rail and the adapter has an IPv4 address, and the other an IPv6 address.
    OtherFamily,
    NoRdmaPort,
}

impl fmt::Display for LeftOutRail {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reason: &dyn fmt::Display = match &self.reason {
            LeftOutReason::Unresolved(error) => error,
            LeftOutReason::OtherFamily => &"its address is of another family",
            LeftOutReason::NoRdmaPort => &"it names no RDMA port",
        };
        write!(formatter, "rail {} is left out: {reason}", self.name)
    }
}

/// The port behind an interface.
#[derive(Clone, PartialEq, Eq)]
pub struct Port {
    pub name: String,
    /// Ports of different link layers cannot reach each other's peers. On TCP all have the same.
    pub link_layer: String,
}

struct Candidate {
    interface: Interface,
    kind: Kind,
    port: Port,
}

/// One rail for each port that is like `own`, physical ports first.
fn by_default(
    own: Option<Port>,
    mut candidates: Vec<Candidate>,
) -> impl Iterator<Item = Interface> {
    candidates.retain(|it| own.as_ref().is_none_or(|own| own.link_layer == it.port.link_layer));
    candidates.retain(|it| it.kind != Kind::ContainerBridge);
    candidates.sort_by_key(|it| it.kind);
    let mut ports = Vec::from_iter(own);
    candidates.into_iter().filter_map(move |Candidate { interface, port, .. }| {
        (!ports.contains(&port)).then(|| {
            ports.push(port);
            interface
        })
    })
}

/// For providers that open an IP address.
pub fn by_address(
    own: &Interface,
    settings: &Settings,
    port_of: fn(&Interface) -> Option<Port>,
) -> RailChoice {
    let mut known = netdev::interfaces().unwrap_or_default();
    known.retain(|other| other.address.is_ipv4() == own.address.is_ipv4());
    let mut rails = vec![own.clone()];
    if settings.rails.is_empty() {
        known.retain(|other| other.address.ip().is_loopback() == own.address.ip().is_loopback());
        // Every veth has a link-local address.
        known.retain(|other| own.is_link_local() || !other.is_link_local());
        let running = netdev::running();
        known.retain(|other| other.netdev() != own.netdev() && running.contains(&other.name));
        let describe = |interface| {
            Some(Candidate {
                port: port_of(&interface)?,
                kind: topology::of(&interface).kind,
                interface,
            })
        };
        let candidates: Vec<_> = known.into_iter().filter_map(describe).collect();
        if !candidates.is_empty() {
            rails.extend(by_default(port_of(own), candidates));
        }
        return RailChoice { rails, left_out: Vec::new() };
    }
    let version = if own.address.is_ipv4() { IpVersion::V4 } else { IpVersion::V6 };
    let mut left_out = Vec::new();
    for name in &settings.rails {
        let mut leave_out = |reason| left_out.push(LeftOutRail { name: name.clone(), reason });
        let found = netdev::resolve(name, version).or_else(|error| {
            known
                .iter()
                .find(|other| port_of(other).is_some_and(|port| port.name == *name))
                .cloned()
                .ok_or(error)
        });
        match found {
            Ok(rail) if rails.iter().any(|known| known.address == rail.address) => {}
            Ok(rail) if rail.address.is_ipv4() == own.address.is_ipv4() => rails.push(rail),
            Ok(_) => leave_out(LeftOutReason::OtherFamily),
            Err(error) => leave_out(LeftOutReason::Unresolved(error)),
        }
    }
    RailChoice { rails, left_out }
}

/// For the socket connection manager. An RDMA port's handshakes use its IPv4 address if it has one,
/// and otherwise that of `own`.
pub fn by_rdma_port(own: &Interface, settings: &Settings) -> RailChoice {
    let mut addressed = netdev::interfaces().unwrap_or_default();
    addressed.retain(|known| known.address.is_ipv4() && !known.address.ip().is_loopback());
    for known in &mut addressed {
        known.serves = verbs::port_behind(known);
    }
    let ports = verbs::ports();
    let mut left_out = Vec::new();
    let named = |name: &String| {
        let by_address = || verbs::port_behind(&netdev::resolve(name, IpVersion::V4).ok()?);
        let port = ports.iter().find(|port| port.to_string() == *name).cloned().or_else(by_address);
        if port.is_none() {
            left_out.push(LeftOutRail { name: name.clone(), reason: LeftOutReason::NoRdmaPort });
        }
        port
    };
    let wanted: Vec<_> = match settings.rails.is_empty() {
        true => {
            let link_layer = own.serves.as_ref().map(PortName::link_layer);
            let is_alike =
                |port: &&PortName| Some(port.link_layer()) == link_layer && !port.is_iwarp();
            ports.iter().filter(is_alike).filter(|port| verbs::is_active(port)).cloned().collect()
        }
        false => settings.rails.iter().filter_map(named).collect(),
    };
    let mut rails = vec![own.clone()];
    for serves in wanted.into_iter().map(Some) {
        if rails.iter().all(|rail| rail.serves != serves) {
            let its_own = addressed.iter().find(|known| known.serves == serves);
            rails.push(Interface { serves, ..its_own.unwrap_or(own).clone() });
        }
    }
    RailChoice { rails, left_out }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_port_of_the_own_link_layer_gives_one_rail_and_physical_ports_come_first() {
        let port = |name: &str, link_layer: &str| Port {
            name: name.into(),
            link_layer: link_layer.into(),
        };
        let candidate = |name: &str, kind, port| {
            let address = ([192, 0, 2, 1], 0).into();
            let interface =
                Interface { name: name.into(), address, netmask: address.ip(), serves: None };
            Candidate { interface, kind, port }
        };
        let candidates = vec![
            candidate("docker0", Kind::ContainerBridge, port("docker0", "Ethernet")),
            candidate("tun0", Kind::Virtual, port("tun0", "Ethernet")),
            candidate("eth0.7", Kind::Physical, port("eth0", "Ethernet")),
            candidate("ib0", Kind::Physical, port("ib0", "InfiniBand")),
            candidate("eth1", Kind::Physical, port("eth1", "Ethernet")),
            candidate("eth1:2", Kind::Physical, port("eth1", "Ethernet")),
        ];
        let rails = by_default(Some(port("eth0", "Ethernet")), candidates);
        assert_eq!(rails.map(|rail| rail.name).collect::<Vec<_>>(), ["eth1", "tun0"]);
    }
}
