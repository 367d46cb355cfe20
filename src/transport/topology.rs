//! What lies beneath a netdev, as sysfs tells it, and how netdevs that share a subnet behave.

use super::netdev::Interface;
use std::{fs, path::Path};

const NETDEVS: &str = "/sys/class/net";

/// In the order in which netdevs are wanted as rails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A port of a NIC, or a bond, VLAN or bridge on one.
    Physical,
    /// Such as a veth or a tunnel, which may lead to other hosts.
    Virtual,
    /// A bridge with no physical port, which leads only to this host's containers or guests.
    ContainerBridge,
}

pub struct Topology {
    pub kind: Kind,
    /// Names the port that carries the netdev's packets. Its VLANs and aliases have the same.
    pub port: String,
}

/// The netdevs at the bottom of the stack that `name` is the top of.
fn lowest(name: &str) -> Vec<String> {
    let entries = fs::read_dir(Path::new(NETDEVS).join(name)).into_iter().flatten().flatten();
    let lower = entries
        .filter_map(|entry| Some(lowest(entry.file_name().to_str()?.strip_prefix("lower_")?)));
    let found: Vec<_> = lower.flatten().collect();
    if found.is_empty() { vec![name.to_owned()] } else { found }
}

pub fn of(interface: &Interface) -> Topology {
    let has = |name: &str, entry| Path::new(NETDEVS).join(name).join(entry).exists();
    let mut ports = lowest(interface.netdev());
    let kind = if ports.iter().any(|port| has(port, "device")) {
        ports.retain(|port| has(port, "device"));
        Kind::Physical
    } else if has(interface.netdev(), "bridge") {
        Kind::ContainerBridge
    } else {
        Kind::Virtual
    };
    ports.sort();
    Topology { kind, port: ports.join("+") }
}

/// Whether two interfaces of different netdevs are in one subnet.
pub fn share_a_subnet(first: &Interface, second: &Interface) -> bool {
    first.netdev() != second.netdev()
        && !first.is_link_local()
        && first.is_on_link(second.address.ip())
}

/// The value of an IPv4 sysctl for an interface: the greater of its own and that for `all`.
fn sysctl(interface: &Interface, name: &str) -> u32 {
    let read = |netdev| fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{netdev}/{name}"));
    let values =
        ["all", interface.netdev()].into_iter().filter_map(|it| read(it).ok()?.trim().parse().ok());
    values.max().unwrap_or(0)
}

/// Whether a netdev answers ARP only for its own addresses. By default Linux answers for all of the
/// host's, so a peer may learn one port's MAC address for two rails.
pub fn answers_for_itself(interface: &Interface) -> bool {
    interface.address.is_ipv6() || matches!(sysctl(interface, "arp_ignore"), 1 | 2)
}

/// Whether a netdev drops packets from a peer that the routing table reaches by another netdev.
pub fn filters_reverse_path(interface: &Interface) -> bool {
    interface.address.is_ipv4() && sysctl(interface, "rp_filter") == 1
}
