//! This host's network interfaces and their addresses.

use super::{
    Error, Fault, Result,
    topology::{self, Kind},
};
use crate::config::IpVersion;
use nix::{
    ifaddrs::getifaddrs,
    net::if_::{InterfaceFlags, if_nametoindex},
    sys::socket::SockaddrStorage,
    unistd,
};
use std::{
    collections::HashSet,
    fmt,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
};

/// One address of one netdev.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub address: SocketAddr,
    pub netmask: IpAddr,
    /// With the socket connection manager (scm): the RDMA port whose handshakes use this address.
    pub serves: Option<PortName>,
}

/// An RDMA device and one of its ports, written as `mlx5_0:1`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortName {
    pub device: String,
    pub number: u8,
}

impl fmt::Display for PortName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.device, self.number)
    }
}

impl AsRef<Self> for Interface {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl Interface {
    /// Every name by which a setting or `datrail drain` can mean the rail of this interface and `port`.
    /// The socket manager's interface may belong to another port than its own.
    pub fn rail_names(&self, port: Option<&PortName>) -> Vec<String> {
        let own = [self.name.clone(), self.netdev().to_owned()];
        let of_port =
            |port: &PortName| [Some(port.to_string()), Some(port.device.clone()), port.netdev()];
        let of_port = port.into_iter().flat_map(of_port).flatten();
        own.into_iter().filter(|_| self.serves.is_none()).chain(of_port).collect()
    }

    /// The name of this interface in the setting `rails`: its RDMA port if set, or else its netdev.
    pub fn label(&self) -> String {
        self.serves.as_ref().map_or(self.name.clone(), PortName::to_string)
    }

    /// The name of the netdev, without the suffix of an alias such as `eth0:1`.
    pub fn netdev(&self) -> &str {
        self.name.split_once(':').map_or(&self.name, |(netdev, _)| netdev)
    }

    pub fn is_link_local(&self) -> bool {
        matches!(self.address.ip(), IpAddr::V6(address) if address.is_unicast_link_local())
    }

    /// Whether `other` is in this interface's subnet.
    pub fn is_on_link(&self, other: IpAddr) -> bool {
        let bits = |ip| match ip {
            IpAddr::V4(ip) => u128::from(ip.to_bits()),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        other.is_ipv4() == self.address.is_ipv4()
            && (bits(other) ^ bits(self.address.ip())) & bits(self.netmask) == 0
    }
}

pub fn socket_address(storage: &SockaddrStorage) -> Option<SocketAddr> {
    let v4 = storage.as_sockaddr_in().map(|&address| SocketAddr::V4(address.into()));
    v4.or_else(|| storage.as_sockaddr_in6().map(|&address| SocketAddr::V6(address.into())))
}

/// Every IP address of this host: IPv4 first, and link-local IPv6 last.
pub fn interfaces() -> Result<Vec<Interface>> {
    let mut interfaces: Vec<_> = getifaddrs()
        .map_err(|errno| Error::os("list the network interfaces", errno))?
        .filter_map(|entry| {
            let address = socket_address(&entry.address?)?;
            let netmask = socket_address(&entry.netmask?)?.ip();
            Some(Interface { name: entry.interface_name, address, netmask, serves: None })
        })
        .collect();
    interfaces.sort_by_key(|interface| (interface.address.is_ipv6(), interface.is_link_local()));
    Ok(interfaces)
}

/// Whether `address` is one of this host's.
pub fn is_own(address: IpAddr) -> bool {
    address.is_loopback()
        || interfaces().is_ok_and(|all| all.iter().any(|it| it.address.ip() == address))
}

/// The speed of a netdev's link in Gb/s, if it has one.
pub fn gigabits(name: &str) -> Option<f64> {
    let speed = std::fs::read_to_string(format!("/sys/class/net/{name}/speed")).ok()?;
    Some(f64::from(speed.trim().parse::<u32>().ok()?) / 1000.0)
}

/// The netdevs and aliases that are up and have a carrier.
pub fn running() -> HashSet<String> {
    let entries = getifaddrs().into_iter().flatten();
    entries
        .filter(|entry| entry.flags.contains(InterfaceFlags::IFF_RUNNING))
        .map(|it| it.interface_name)
        .collect()
}

pub fn is_running(name: &str) -> bool {
    running().contains(name)
}

/// The address for the socket connection manager's handshakes: that of `named`, or the best of this
/// host's if `named` is empty. It is IPv4, because stock uDAPL peers expect that.
pub fn for_sockets(named: &str) -> Result<Interface> {
    let mut candidates = match named {
        "" => interfaces()?.into_iter().filter(|known| !known.address.ip().is_loopback()).collect(),
        _ => vec![resolve(named, IpVersion::V4)?],
    };
    candidates.retain(|known| known.address.is_ipv4());
    // As in stock, IP over InfiniBand comes after Ethernet. No peer can reach a container bridge.
    let best = candidates.into_iter().min_by_key(|known| {
        let is_bridge = topology::of(known).kind == Kind::ContainerBridge;
        (is_bridge, !is_running(&known.name), known.name.contains("ib"))
    });
    best.ok_or_else(|| {
        Error::new(
            Fault::BadAddress,
            "no netdev has an IPv4 address for sockets; see socket_netdev",
        )
    })
}

/// The address that `device` means: a netdev's, a literal one, or that of this host's name.
pub fn resolve(device: &str, version: IpVersion) -> Result<Interface> {
    let all = interfaces()?;
    let admits = |address: &SocketAddr| match version {
        IpVersion::Any => true,
        IpVersion::V4 => address.is_ipv4(),
        IpVersion::V6 => address.is_ipv6(),
    };
    let owner = |ip: IpAddr| all.iter().find(|interface| interface.address.ip() == ip);
    // All of the loopback network is this host's, though only one address is listed.
    if let Ok(ip) = device.parse::<IpAddr>()
        && let Some(own) = all.iter().find(|own| ip.is_loopback() && own.is_on_link(ip))
    {
        return Ok(Interface { address: (ip, 0).into(), ..own.clone() });
    }
    let (found, cause) = if let Ok(ip) = device.parse() {
        (owner(ip), "is not an address of this host")
    } else if if_nametoindex(device).is_ok() {
        let found = all.iter().find(|known| known.name == device && admits(&known.address));
        (found, "has no IP address that ip_version admits; add one with `ip address add`")
    } else if unistd::gethostname().is_ok_and(|own| own == device) {
        let addresses = (device, 0).to_socket_addrs().into_iter().flatten().filter(admits);
        let found = addresses.filter_map(|address| owner(address.ip())).next();
        (found, "does not resolve to an address of this host")
    } else {
        (None, "is not a netdev of this host")
    };
    found.cloned().ok_or_else(|| {
        let known: Vec<_> =
            all.iter().map(|known| format!("{} {}", known.name, known.address.ip())).collect();
        Error::not_on_host(format!("{device} {cause}"), known.join(", "))
    })
}
