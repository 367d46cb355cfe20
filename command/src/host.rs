//! What sysfs says of this host's ports and netdevs.

use datrail::inspect::{self, Interface, PortName};
use std::{fs, net::Ipv6Addr};

pub fn read(path: &str) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

fn folder(port: &PortName) -> String {
    format!("/sys/class/infiniband/{}/ports/{}", port.device, port.number)
}

/// Such as `ACTIVE` or `DOWN`.
pub fn state(port: &PortName) -> Option<String> {
    Some(read(&format!("{}/state", folder(port)))?.rsplit(' ').next()?.to_owned())
}

pub fn is_roce(port: &PortName) -> bool {
    read(&format!("{}/gid_attrs/types/0", folder(port))).is_some_and(|kind| kind.contains("RoCE"))
        && read(&format!("{}/link_layer", folder(port))).as_deref() == Some("Ethernet")
}

pub fn port_gigabits(port: &PortName) -> Option<f64> {
    read(&format!("{}/rate", folder(port)))?.split(' ').next()?.parse().ok()
}

pub fn netdev_gigabits(netdev: &str) -> Option<f64> {
    let megabits: u32 = read(&format!("/sys/class/net/{netdev}/speed"))?.parse().ok()?;
    Some(f64::from(megabits) / 1000.0)
}

/// The Ethernet netdev that it is on, or else the first for IP over InfiniBand.
pub fn netdev(port: &PortName) -> Option<String> {
    read(&format!("{}/gid_attrs/ndevs/0", folder(port))).or_else(|| {
        let siblings = fs::read_dir(format!("/sys/class/infiniband/{}/device/net", port.device));
        let names =
            siblings.ok()?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        let index = Some((port.number - 1).to_string());
        names.filter(|name| read(&format!("/sys/class/net/{name}/dev_port")) == index).min()
    })
}

/// Its addresses that are not link-local.
pub fn addresses(port: &PortName) -> Vec<Interface> {
    let (mut all, own) = (inspect::interfaces().unwrap_or_default(), netdev(port));
    all.retain(|known| {
        !known.is_link_local()
            && (own.as_ref() == Some(&known.name)
                || inspect::port_behind(known).as_ref() == Some(port))
    });
    all
}

pub fn gid(port: &PortName, index: u32) -> Option<Ipv6Addr> {
    read(&format!("{}/gids/{index}", folder(port)))?.parse().ok()
}

/// Such as `RoCE v2`.
pub fn gid_kind(port: &PortName, index: u32) -> Option<String> {
    read(&format!("{}/gid_attrs/types/{index}", folder(port)))
}
