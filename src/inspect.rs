//! What the `datrail` command needs beyond the C functions: this host's adapters and ports, the
//! mistakes in its configuration, and the reasons for failed calls. It is no stable interface.

use crate::transport;
pub use crate::{
    config::{
        CLASSES, Entry, Mistake, Multipath, Provider, SETTINGS, Settings, check_dat_conf,
        forced_adapter, read_dat_conf,
    },
    dat::{
        monitor::{MONITOR_HEADING, MONITOR_PREFIX},
        registry::{list, look_up},
    },
    multipath::MAX_RAILS,
    runtime::{
        diagnostics::start as start_log,
        error::{Cause, Error, FailedCall, observe_failed_calls},
    },
    transport::{
        GidEntry, LeftOutRail, LeftOutReason, PortDetails, PortName, PortState, RailChoice,
        discover, is_active, locate,
        netdev::{Interface, interfaces, socket_address},
        ports, topology,
    },
};

/// What opening an adapter would use.
pub struct Placement {
    pub interface: Interface,
    /// `None` on TCP, or if no RDMA port has the interface's address.
    pub rdma_port: Option<PortName>,
    /// The speed of the RDMA port in Gb/s, or else that of the netdev.
    pub gigabits: Option<f64>,
}

pub fn place(entry: &Entry, settings: &Settings) -> Result<Placement, Error> {
    let interface = transport::find_interface(entry, settings)?;
    let rdma_port = transport::find_rdma_port(&entry.provider, &interface);
    let gigabits = match &rdma_port {
        Some(port) => port.details().gigabits,
        None => transport::netdev::gigabits(interface.netdev()),
    };
    Ok(Placement { interface, rdma_port, gigabits })
}

/// The rails that an adapter would have, and the names in the setting `rails` that give none.
pub fn rails(entry: &Entry, settings: &Settings) -> Result<RailChoice, Error> {
    Ok(transport::choose_rails(
        &entry.provider,
        &transport::find_interface(entry, settings)?,
        settings,
    ))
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
