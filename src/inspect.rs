//! What the `datrail` command needs beyond the C functions. It is no stable interface.

pub use crate::{
    config::{
        CLASSES, Entry, Multipath, Provider, SETTINGS, Settings, forced_adapter, read_dat_conf,
    },
    dat::{
        monitor::{MONITOR_HEADING, MONITOR_PREFIX},
        registry::{list, look_up},
    },
    multipath::MAX_RAILS,
    runtime::diagnostics::start as start_log,
    transport::{
        PortName, discover, find_home, find_rails, find_rdma_port, locate,
        netdev::{Interface, interfaces, socket_address},
        port_behind, ports,
    },
};
