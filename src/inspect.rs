//! What the `datrail` command needs beyond the C functions: this host's adapters and ports, the
//! mistakes in its configuration, and the reasons for failed calls. It is no stable interface.

use crate::{
    config::{self, Api},
    dat::{self, ep::Ep, handle::Handle, registry},
    multipath,
    spec::DAT_EP_HANDLE,
    transport,
};
pub use crate::{
    config::{
        CLASSES, DAT_1_2, DAT_2_0, DRAINED_FOLDER, Entry, Mistake, Multipath, Origin, Provider,
        SETTINGS, Settings, drained_rails, forced_adapter,
    },
    dat::monitor::{MONITOR_HEADING, MONITOR_PREFIX},
    multipath::{MAX_RAILS, RailUse},
    runtime::{
        diagnostics::start as start_log,
        error::{Cause, Error, FailedCall, observe_failed_calls},
        logger::printable,
    },
    transport::{
        GidEntry, LeftOutRail, LeftOutReason, PortDetails, PortName, PortState, RailChoice,
        find_rdma_port, is_active,
        netdev::{Interface, interfaces, running, socket_address},
        ports, topology,
    },
};
use std::{fs, net::IpAddr};

/// The command sees the adapters of both versions of DAT.
const API: Api = Api::Dat1OnDat2;

pub fn read_dat_conf() -> Result<Vec<Entry>, String> {
    config::read_dat_conf(API)
}

pub fn check_dat_conf(complain: impl FnMut(Mistake)) -> Result<Vec<Entry>, String> {
    config::check_dat_conf(API, complain)
}

pub fn list() -> Vec<Entry> {
    registry::list(API)
}

pub fn look_up(name: &str) -> dat::Result<Entry> {
    registry::look_up(name, API)
}

pub fn locate(name: &str) -> Option<Entry> {
    transport::locate(name, API)
}

pub fn discover(configured: Vec<Entry>) -> Vec<Entry> {
    transport::discover(configured, API)
}

/// What opening an adapter would use.
pub struct Placement {
    pub interface: Interface,
    /// `None` on TCP, or if no RDMA port has the interface's address.
    pub rdma_port: Option<PortName>,
    /// The speed of the RDMA port in Gb/s, or else that of the netdev.
    pub gigabits: Option<f64>,
    /// The MTU in bytes of the netdev that has the address.
    pub netdev_mtu: Option<u32>,
    pub numa_node: Option<u32>,
}

pub fn place(entry: &Entry, settings: &Settings) -> Result<Placement, Error> {
    let interface = transport::find_interface(entry, settings)?;
    let rdma_port = transport::find_rdma_port(&entry.provider, &interface);
    let gigabits = match &rdma_port {
        Some(port) => port.details().gigabits,
        None => transport::netdev::gigabits(interface.netdev()),
    };
    let number = |path| fs::read_to_string(path).ok()?.trim().parse().ok();
    let netdev = format!("/sys/class/net/{}", interface.netdev());
    let netdev_mtu = number(format!("{netdev}/mtu"));
    let device =
        rdma_port.as_ref().map_or(netdev, |port| format!("/sys/class/infiniband/{}", port.device));
    // The kernel writes -1 for a device on no node.
    let numa_node = number(format!("{device}/device/numa_node"));
    Ok(Placement { interface, rdma_port, gigabits, netdev_mtu, numa_node })
}

/// The rails that an adapter would have, and the names in the setting `rails` that give none.
pub fn rails(entry: &Entry, settings: &Settings) -> Result<RailChoice, Error> {
    Ok(transport::choose_rails(
        &entry.provider,
        &transport::find_interface(entry, settings)?,
        settings,
    ))
}

/// The indices of the rails that a connection would pair, given the addresses of the peer's.
pub fn pair_rails(own: &[Interface], peer: &[IpAddr]) -> Vec<(usize, usize)> {
    let listener = |&address| multipath::JoinAddress { address, qualifier: 0 };
    multipath::pair_rails(
        own,
        &peer.iter().map(listener).collect::<Vec<_>>(),
        transport::netdev::is_own,
    )
}

/// Fails one path of a connection that is not lazy and that this side has made. `index` is as for
/// `datrail_query_paths`.
pub fn fail_path(ep: DAT_EP_HANDLE, index: usize) {
    if let Some(mut ep) = Handle::<Ep>::from_raw(ep).find() {
        ep.fail_path(index);
    }
}

/// The IP addresses of an RDMA port, other than link-local ones.
pub fn addresses(port: &PortName) -> Vec<Interface> {
    let netdev = port.details().netdev;
    let mut all = interfaces().unwrap_or_default();
    all.retain(|known| {
        !known.is_link_local()
            && (netdev.as_ref() == Some(&known.name)
                || transport::port_behind(known).as_ref() == Some(port))
    });
    all
}
