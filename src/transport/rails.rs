//! Chooses an adapter's rails for multipath: first its own interface, and then the other ports that
//! the setting `rails` names or, by default, that are active.

use super::{
    Error,
    netdev::{self, Interface},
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

/// For providers that open an IP address. `port_of` names the port behind an interface; by default
/// each port gives one rail.
pub fn by_address(
    own: &Interface,
    settings: &Settings,
    port_of: fn(&Interface) -> Option<String>,
) -> RailChoice {
    let mut known = netdev::interfaces().unwrap_or_default();
    known.retain(|other| other.address.is_ipv4() == own.address.is_ipv4());
    let mut rails = vec![own.clone()];
    if settings.rails.is_empty() {
        let mut ports = vec![port_of(own)];
        known.retain(|other| other.address.ip().is_loopback() == own.address.ip().is_loopback());
        for other in known.into_iter().filter(|other| netdev::is_running(&other.name)) {
            let port = port_of(&other);
            if port.is_some() && !ports.contains(&port) {
                ports.push(port);
                rails.push(other);
            }
        }
        return RailChoice { rails, left_out: Vec::new() };
    }
    let version = if own.address.is_ipv4() { IpVersion::V4 } else { IpVersion::V6 };
    let mut left_out = Vec::new();
    for name in &settings.rails {
        let mut leave_out = |reason| left_out.push(LeftOutRail { name: name.clone(), reason });
        let found = netdev::resolve(name, version).or_else(|error| {
            known.iter().find(|other| port_of(other).as_ref() == Some(name)).cloned().ok_or(error)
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
        true => ports.iter().filter(|port| verbs::is_active(port)).cloned().collect(),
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
