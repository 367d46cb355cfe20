//! Lists and describes this host's RDMA ports. It reads sysfs, because libibverbs prints warnings
//! on a host that was never set up for RDMA.

use crate::transport::{PortName, netdev::Interface};
use std::{
    fmt, fs,
    net::Ipv6Addr,
    path::{Path, PathBuf},
};

const DEVICES: &str = "/sys/class/infiniband";
const UVERBS: &str = "/sys/class/infiniband_verbs";

fn names_in(folder: &str) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

pub fn has_devices() -> bool {
    names_in(DEVICES).next().is_some()
}

/// All ports, sorted by device name and port number.
pub fn ports() -> Vec<PortName> {
    let ports_of = |device: String| {
        let numbers = names_in(&format!("{DEVICES}/{device}/ports"));
        numbers.filter_map(move |number| {
            Some(PortName { device: device.clone(), number: number.parse().ok()? })
        })
    };
    let mut ports: Vec<_> = names_in(DEVICES).flat_map(ports_of).collect();
    ports.sort();
    ports
}

/// Whether the port is active, and this process can open its device.
pub fn is_active(port: &PortName) -> bool {
    port.state() == PortState::Active && port.missing_file().is_none()
}

/// The device file that an adapter on `interface` would need, if that does not exist.
pub fn missing_device_file(interface: &Interface) -> Option<PathBuf> {
    let is_its_port = |port: &PortName| port.netdev().as_ref() == Some(&interface.name);
    interface.serves.clone().or_else(|| ports().into_iter().find(is_its_port))?.missing_file()
}

/// `ibv_port_state`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortState {
    Nop,
    Down,
    Init,
    Armed,
    Active,
    ActiveDefer,
    Unknown,
}

impl PortState {
    const NAMES: [(Self, &str); 6] = [
        (Self::Nop, "NOP"),
        (Self::Down, "DOWN"),
        (Self::Init, "INIT"),
        (Self::Armed, "ARMED"),
        (Self::Active, "ACTIVE"),
        (Self::ActiveDefer, "ACTIVE_DEFER"),
    ];

    /// Parses sysfs's form, such as `4: ACTIVE`.
    fn parse(text: &str) -> Self {
        let known =
            Self::NAMES.into_iter().find(|&(_, name)| text.rsplit(' ').next() == Some(name));
        known.map_or(Self::Unknown, |(state, _)| state)
    }
}

impl fmt::Display for PortState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let known = Self::NAMES.into_iter().find(|(state, _)| state == self);
        formatter.write_str(known.map_or("UNKNOWN", |(_, name)| name))
    }
}

pub struct PortDetails {
    pub state: PortState,
    pub is_roce: bool,
    pub is_iwarp: bool,
    /// The link's rate in Gb/s.
    pub gigabits: Option<f64>,
    /// The Ethernet netdev that the port is on, or else its first netdev for IP over InfiniBand.
    pub netdev: Option<String>,
    /// The device's file in `/dev/infiniband`, if that does not exist.
    pub missing_file: Option<PathBuf>,
}

impl PortDetails {
    /// The link's rate in Mbit/s, or 0 if that is unknown.
    pub fn megabits(&self) -> u32 {
        (self.gigabits.unwrap_or(0.0) * 1000.0) as u32
    }
}

/// One entry of a port's GID table.
pub struct GidEntry {
    pub gid: Ipv6Addr,
    /// The kernel's name for the GID's type, such as `RoCE v2`.
    pub kind: String,
}

impl GidEntry {
    pub fn is_roce_v2(&self) -> bool {
        self.kind.contains("v2")
    }
}

fn read(path: &str) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

impl PortName {
    fn attribute(&self, name: &str) -> Option<String> {
        read(&format!("{DEVICES}/{}/ports/{}/{name}", self.device, self.number))
    }

    fn state(&self) -> PortState {
        PortState::parse(&self.attribute("state").unwrap_or_default())
    }

    pub fn details(&self) -> PortDetails {
        PortDetails {
            state: self.state(),
            // An iWARP port is Ethernet too, and sysfs gives its GID the type `IB/RoCE v1`.
            is_roce: self.attribute("gid_attrs/types/0").is_some_and(|kind| kind.contains("RoCE"))
                && self.link_layer() == "Ethernet"
                && !self.is_iwarp(),
            is_iwarp: self.is_iwarp(),
            gigabits: self.attribute("rate").and_then(|rate| rate.split(' ').next()?.parse().ok()),
            netdev: self.netdev(),
            missing_file: self.missing_file(),
        }
    }

    /// An iWARP port has neither the socket connection manager nor multipath. Both need QPs that
    /// are addressed by number and PSN, where iWARP's run over TCP connections.
    pub fn is_iwarp(&self) -> bool {
        read(&format!("{DEVICES}/{}/node_type", self.device))
            .is_some_and(|kind| kind.ends_with("RNIC"))
    }

    /// `InfiniBand` or `Ethernet`.
    pub fn link_layer(&self) -> String {
        self.attribute("link_layer").unwrap_or_default()
    }

    pub fn netdev(&self) -> Option<String> {
        self.attribute("gid_attrs/ndevs/0").or_else(|| self.ipoib_netdev())
    }

    /// A container sees all of its host's devices in sysfs, but has only the files that it was given.
    fn missing_file(&self) -> Option<PathBuf> {
        let is_its_own =
            |name: &String| read(&format!("{UVERBS}/{name}/ibdev")).as_ref() == Some(&self.device);
        let file = Path::new("/dev/infiniband").join(names_in(UVERBS).find(is_its_own)?);
        (!file.exists()).then_some(file)
    }

    /// The first netdev of the same PCI function whose `dev_port`, which counts from 0, is this
    /// port.
    fn ipoib_netdev(&self) -> Option<String> {
        let dev_port = Some(self.number.checked_sub(1)?.to_string());
        names_in(&format!("{DEVICES}/{}/device/net", self.device))
            .filter(|name| read(&format!("/sys/class/net/{name}/dev_port")) == dev_port)
            .min()
    }

    /// `None` if that entry of the GID table is empty.
    pub fn gid(&self, index: u32) -> Option<GidEntry> {
        Some(GidEntry {
            gid: self.attribute(&format!("gids/{index}"))?.parse().ok()?,
            kind: self.attribute(&format!("gid_attrs/types/{index}"))?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::PortState;

    #[test]
    fn a_state_is_read_as_sysfs_writes_it() {
        assert_eq!(PortState::parse("4: ACTIVE"), PortState::Active);
        assert_eq!(PortState::parse("5: ACTIVE_DEFER").to_string(), "ACTIVE_DEFER");
        assert_eq!(PortState::parse(""), PortState::Unknown);
    }
}
