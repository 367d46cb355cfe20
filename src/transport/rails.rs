//! Chooses an adapter's rails for multipath: first its own interface, and then the other ports that
//! the setting `rails` names or, by default, that are up.

use super::{
    Error, PortName,
    netdev::{self, Interface},
    topology::{self, Kind},
    verbs,
};
use crate::config::{IpVersion, RailList, Selector, Settings};
use std::{cell::LazyCell, fmt};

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
    NoMatch,
}

impl fmt::Display for LeftOutRail {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let reason: &dyn fmt::Display = match &self.reason {
            LeftOutReason::Unresolved(error) => error,
            LeftOutReason::OtherFamily => &"its address is of another family",
            LeftOutReason::NoRdmaPort => &"it names no RDMA port",
            LeftOutReason::NoMatch => &"no port of this host matches it",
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

impl Candidate {
    fn matches(&self, selector: &Selector) -> bool {
        selector
            .matches(&names_of(&self.interface, &self.port.name), Some(self.interface.address.ip()))
    }
}

/// The names by which the setting `rails` can mean a rail: its netdev, its port and that port's device.
fn names_of<'a>(interface: &'a Interface, port: &'a str) -> [&'a str; 4] {
    [&interface.name, interface.netdev(), port, device_of(port)]
}

fn device_of(port: &str) -> &str {
    port.split_once(':').map_or(port, |(device, _)| device)
}

/// For providers that open an IP address.
pub fn by_address(
    own: &Interface,
    settings: &Settings,
    port_of: fn(&Interface) -> Option<Port>,
) -> RailChoice {
    let list = &settings.rails;
    let mut known = netdev::interfaces().unwrap_or_default();
    known.retain(|other| other.address.is_ipv4() == own.address.is_ipv4());
    // A pattern or a subnet chooses among the rails that there would be by default.
    let running = LazyCell::new(netdev::running);
    let choose = |selector: Option<&Selector>| {
        let is_usual = |other: &&Interface| {
            other.address.ip().is_loopback() == own.address.ip().is_loopback()
                // Every veth has a link-local address.
                && (own.is_link_local() || !other.is_link_local())
                && other.netdev() != own.netdev()
                && running.contains(&other.name)
        };
        let describe = |interface: &Interface| {
            Some(Candidate {
                port: port_of(interface)?,
                kind: topology::of(interface).kind,
                interface: interface.clone(),
            })
        };
        let mut candidates: Vec<_> = known.iter().filter(is_usual).filter_map(describe).collect();
        candidates.retain(|it| {
            selector.is_none_or(|selector| it.matches(selector))
                && !list.excluded.iter().any(|selector| it.matches(selector))
        });
        match candidates.is_empty() {
            true => Vec::new(),
            false => by_default(port_of(own), candidates).collect(),
        }
    };
    let is_meant = |selector: &Selector, rail: &Interface| {
        let port = port_of(rail).map(|port| port.name).unwrap_or_default();
        selector.matches(&names_of(rail, &port), Some(rail.address.ip()))
    };
    let version = if own.address.is_ipv4() { IpVersion::V4 } else { IpVersion::V6 };
    let resolve = |selector: &Selector| {
        if !selector.is_name() {
            let has_match = known.iter().any(|other| is_meant(selector, other));
            return if has_match {
                Ok(choose(Some(selector)))
            } else {
                Err(LeftOutReason::NoMatch)
            };
        }
        let of_port = |error| known.iter().find(|it| is_meant(selector, it)).cloned().ok_or(error);
        let rail = netdev::resolve(&selector.text, version).or_else(of_port);
        match rail.map_err(LeftOutReason::Unresolved)? {
            rail if rail.address.is_ipv4() != own.address.is_ipv4() => {
                Err(LeftOutReason::OtherFamily)
            }
            rail if list.excluded.iter().any(|it| is_meant(it, &rail)) => Ok(Vec::new()),
            rail => Ok(vec![rail]),
        }
    };
    let (found, left_out) = gather(list, || choose(None), resolve);
    let mut rails = vec![own.clone()];
    for rail in found {
        if rails.iter().all(|known| known.address != rail.address) {
            rails.push(rail);
        }
    }
    RailChoice { rails, left_out }
}

/// What `resolve` gives for each item that `list` wants, or `by_default` if it wants none.
fn gather<T>(
    list: &RailList,
    by_default: impl FnOnce() -> Vec<T>,
    resolve: impl Fn(&Selector) -> Result<Vec<T>, LeftOutReason>,
) -> (Vec<T>, Vec<LeftOutRail>) {
    let mut found = if list.wanted.is_empty() { by_default() } else { Vec::new() };
    let mut left_out = Vec::new();
    for selector in &list.wanted {
        match resolve(selector) {
            Ok(rails) => found.extend(rails),
            Err(reason) => left_out.push(LeftOutRail { name: selector.text.clone(), reason }),
        }
    }
    (found, left_out)
}

/// For the socket connection manager. An RDMA port's handshakes use its IPv4 address if it has one,
/// and otherwise that of `own`.
pub fn by_rdma_port(own: &Interface, settings: &Settings) -> RailChoice {
    let list = &settings.rails;
    let mut addressed = netdev::interfaces().unwrap_or_default();
    addressed.retain(|known| known.address.is_ipv4() && !known.address.ip().is_loopback());
    for known in &mut addressed {
        known.serves = verbs::port_behind(known);
    }
    let ports = verbs::ports();
    let is_meant = |selector: &Selector, port: &PortName| {
        let name = port.to_string();
        let mut own_addresses = addressed.iter().filter(|it| it.serves.as_ref() == Some(port));
        selector.matches(&[&name, &port.device], None)
            || own_addresses.any(|it| selector.matches(&names_of(it, &name), Some(it.address.ip())))
    };
    let link_layer = own.serves.as_ref().map(PortName::link_layer);
    let is_usual = |port: &&PortName| {
        Some(port.link_layer()) == link_layer && !port.is_iwarp() && verbs::is_active(port)
    };
    let resolve = |selector: &Selector| {
        let meant: Vec<_> = ports.iter().filter(|port| is_meant(selector, port)).collect();
        match (meant.is_empty(), selector.is_name()) {
            (true, true) => Err(LeftOutReason::NoRdmaPort),
            (true, false) => Err(LeftOutReason::NoMatch),
            (false, true) => Ok(meant),
            (false, false) => Ok(meant.into_iter().filter(is_usual).collect()),
        }
    };
    let (mut wanted, left_out) = gather(list, || ports.iter().filter(is_usual).collect(), resolve);
    wanted.retain(|port| !list.excluded.iter().any(|selector| is_meant(selector, port)));
    let mut rails = vec![own.clone()];
    for serves in wanted.into_iter().cloned().map(Some) {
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
