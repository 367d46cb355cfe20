//! Lists this host's RDMA ports. It reads sysfs, because libibverbs prints warnings on a host that
//! was never set up for RDMA.

use crate::transport::PortName;
use std::fs;

const DEVICES: &str = "/sys/class/infiniband";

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

pub fn is_active(PortName { device, number }: &PortName) -> bool {
    let state = fs::read_to_string(format!("{DEVICES}/{device}/ports/{number}/state"));
    state.is_ok_and(|state| state.trim_end().ends_with("ACTIVE"))
}
