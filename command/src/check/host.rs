//! What `datrail check` knows of a host: its rails, and the versions of what drives them.

use crate::{output::printable, procfs};
use anyhow::Result;
use datrail::inspect::{self, Entry, Interface, Provider, RailUse, Settings, topology};
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::{Deserialize, Serialize};
use std::{
    env,
    fs::{self, File},
    io::Write,
    net::IpAddr,
    os::fd::AsRawFd,
};

/// Longer text from sysfs is cut, so that a `Rail` fits a message.
const MAX_CHARACTERS: usize = 64;

#[derive(Deserialize, Serialize)]
pub struct Host {
    pub name: String,
    pub adapter: String,
    datrail: String,
    kernel: Option<String>,
    architecture: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub rails: Vec<Rail>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Rail {
    pub name: String,
    pub address: IpAddr,
    /// `up`, `down`, `standby` or `drained`.
    pub state: String,
    device: Option<String>,
    /// The PCI vendor and device, such as `0x15b3:0x101b`.
    model: Option<String>,
    board: Option<String>,
    firmware: Option<String>,
    driver: Option<String>,
    /// Only a driver that is not the kernel's own has one.
    driver_version: Option<String>,
}

fn short(text: &str) -> String {
    printable(text.trim()).chars().take(MAX_CHARACTERS).collect()
}

fn read(path: impl AsRef<str>) -> Option<String> {
    procfs::read(path.as_ref()).map(|text| short(&text)).filter(|text| !text.is_empty())
}

impl Rail {
    fn examine(entry: &Entry, settings: &Settings, interface: &Interface) -> Self {
        let port = inspect::find_rdma_port(&entry.provider, interface);
        let folder = match &port {
            Some(port) => format!("/sys/class/infiniband/{}", port.device),
            None => format!("/sys/class/net/{}", interface.netdev()),
        };
        let driver = fs::read_link(format!("{folder}/device/driver")).ok();
        let driver = driver.and_then(|link| Some(short(&link.file_name()?.to_string_lossy())));
        let ids = ["vendor", "device"].map(|id| read(format!("{folder}/device/{id}")));
        let is_running = port.as_ref().is_none_or(inspect::is_active)
            && (interface.serves.is_some() || inspect::running().contains(&interface.name));
        let address = interface.address.ip();
        let names = interface.rail_names(port.as_ref());
        let rail_use = RailUse::of(&names, address, settings, &inspect::drained_rails());
        Self {
            name: short(&interface.label()),
            address,
            state: rail_use.state(is_running).to_owned(),
            device: port.map(|port| short(&port.to_string())),
            model: ids[0]
                .as_ref()
                .zip(ids[1].as_ref())
                .map(|(vendor, id)| format!("{vendor}:{id}")),
            board: read(format!("{folder}/board_id")),
            firmware: read(format!("{folder}/fw_ver")),
            driver_version: driver
                .as_ref()
                .and_then(|it| read(format!("/sys/module/{it}/version"))),
            driver,
        }
    }
}

impl Host {
    /// Also returns the interface of each rail.
    pub fn examine(entry: &Entry) -> Result<(Self, Vec<Interface>)> {
        let settings = Settings::of(entry);
        let mut interfaces =
            inspect::rails(entry, &settings).map_err(|it| anyhow::anyhow!("{it}"))?.rails;
        interfaces.extend(without_carrier(entry, &settings, &interfaces));
        interfaces.truncate(inspect::MAX_RAILS);
        let host = Self {
            name: read("/proc/sys/kernel/hostname").unwrap_or_default(),
            adapter: short(&entry.name),
            datrail: env!("CARGO_PKG_VERSION").to_owned(),
            kernel: read("/proc/sys/kernel/osrelease"),
            architecture: env::consts::ARCH.to_owned(),
            rails: interfaces.iter().map(|it| Rail::examine(entry, &settings, it)).collect(),
        };
        Ok((host, interfaces))
    }
}

/// The netdevs that would be rails by default if they were up. A dead cable must not go unnoticed.
fn without_carrier(entry: &Entry, settings: &Settings, rails: &[Interface]) -> Vec<Interface> {
    let (own, running) = (&rails[0], inspect::running());
    let mut found = inspect::interfaces().unwrap_or_default();
    found.retain_mut(|other| {
        let is_candidate = settings.rails.wanted.is_empty()
            && !own.address.ip().is_loopback()
            && !running.contains(&other.name)
            && other.address.is_ipv4() == own.address.is_ipv4()
            && !other.is_link_local()
            && topology::of(other).kind != topology::Kind::ContainerBridge;
        if !is_candidate {
            return false;
        }
        let is_verbs = entry.provider != Provider::Tcp;
        let port = is_verbs.then(|| inspect::find_rdma_port(&Provider::RdmaCm, other)).flatten();
        let names = other.rail_names(port.as_ref());
        other.serves = port.clone().filter(|_| own.serves.is_some());
        port.is_some() == is_verbs
            && rails.iter().all(|rail| rail.label() != other.label())
            && !settings
                .rails
                .excluded
                .iter()
                .any(|it| it.matches(&names, Some(other.address.ip())))
    });
    found
}

/// The name that `name_adapters` gives the adapter on one rail, or else the user's adapter.
pub fn adapter_of(rail: Option<usize>) -> String {
    rail.map_or("check".to_owned(), |index| format!("check-{index}"))
}

/// Puts a dat.conf in place that has `entry`, and an adapter with its settings on each rail. It lasts as
/// long as the result.
pub fn name_adapters(entry: &Entry, interfaces: &[Interface]) -> Result<File> {
    let mut file = File::from(memfd_create("dat.conf", MFdFlags::MFD_CLOEXEC)?);
    let library = entry.provider.variant(entry.version).libraries.first().map_or("", |it| it.file);
    let version = entry.version;
    let rails = interfaces.iter().enumerate().map(|(index, interface)| (Some(index), interface));
    for (rail, interface) in [(None, &interfaces[0])].into_iter().chain(rails) {
        let address = interface.address.ip();
        let device = match &interface.serves {
            Some(port) => format!("{} {}", port.device, port.number),
            None => address.to_string(),
        };
        let settings = entry.settings.replace('\\', "\\\\").replace('"', "\\\"");
        let name = adapter_of(rail);
        writeln!(
            file,
            r#"{name} u{version} threadsafe default {library} - "{device}" "{settings} socket_netdev={address}""#
        )?;
    }
    // SAFETY: no adapter has been opened, so there is no other thread.
    unsafe {
        env::set_var("DAT_OVERRIDE", format!("/proc/self/fd/{}", file.as_raw_fd()));
        env::remove_var("DAPL_SCM_NETDEV");
        env::remove_var("DATRAIL_SOCKET_NETDEV");
    }
    Ok(file)
}
