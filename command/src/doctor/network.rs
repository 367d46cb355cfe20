//! Checks the RDMA ports: their states, addresses, GIDs and subnets.

use super::Report;
use crate::procfs;
use datrail::inspect::{self, GidEntry, Interface, PortDetails, PortName, PortState, Settings};

pub fn check(report: &mut Report) {
    let ports = inspect::ports();
    if ports.is_empty() {
        let advice = "if it should have one, load its driver and see `rdma link`";
        return report.warning(
            "ports",
            "this host has no RDMA device, so only tcp- adapters open".to_owned(),
            advice,
        );
    }
    let mut rails = Vec::new();
    for port in &ports {
        let PortDetails { state, is_roce, netdev, .. } = port.details();
        let addresses = inspect::addresses(port);
        let netdev = netdev.unwrap_or("<netdev>".to_owned());
        if state != PortState::Active {
            let advice = match state {
                PortState::Init | PortState::Armed => {
                    "start a subnet manager, such as opensm".to_owned()
                }
                _ => format!("check its cable, and `ip link set {netdev} up`"),
            };
            report.warning("ports", format!("{port} is {state}"), advice);
            continue;
        }
        match addresses.first() {
            Some(first) => report.ok(
                "ports",
                format!("{port} is active, on {} at {}", first.name, first.address.ip()),
            ),
            None => report.warning(
                "ports",
                format!("{port} has no IP address, which rdma_cm needs"),
                format!("`ip address add <address> dev {netdev}`, or use {}", port.adapter_name()),
            ),
        }
        if is_roce {
            check_gid(report, port, &netdev);
        }
        rails.extend(addresses.into_iter().next());
    }
    check_subnets(report, &rails);
}

/// Reports which source GID the socket connection manager would use on a RoCE port. rdma_cm needs
/// no such check, since it derives the GID from the IP address.
fn check_gid(report: &mut Report, port: &PortName, netdev: &str) {
    let chosen = Settings::check(None, drop).gid_index;
    let index = chosen.unwrap_or(0);
    let Some(entry) = port.gid(index) else {
        let advice = format!(
            "`ibv_devinfo -v -d {}` lists them; correct or unset DATRAIL_GID_INDEX",
            port.device
        );
        return report.problem("gid", format!("{port} has no GID {index}"), advice);
    };
    let GidEntry { gid, kind } = &entry;
    let is_routable = |&index: &u32| {
        port.gid(index)
            .is_some_and(|entry| entry.is_roce_v2() && !entry.gid.is_unicast_link_local())
    };
    let routable = chosen.map_or(0..=32, |index| index..=index).find(is_routable);
    let text = format!("the socket manager on {port} uses GID {index}, {gid} ({kind})");
    let interfaces = inspect::interfaces().unwrap_or_default();
    let is_on_netdev = interfaces.iter().any(|known| known.address.ip() == gid.to_canonical());
    match routable {
        _ if entry.is_roce_v2() && !is_on_netdev => report.warning(
            "gid",
            format!(
                "{text}{}, but {netdev} lacks that address",
                if routable.is_some() { " with stock peers" } else { "" }
            ),
            format!("enable IPv6 on {netdev} with `addrgenmode eui64`, or set gid_index"),
        ),
        Some(other) if other != index => {
            report.ok("gid", format!("{text} with stock peers, and GID {other} with datrail"))
        }
        Some(_) => report.ok("gid", text),
        None => report.warning(
            "gid",
            format!("{text}, which crosses no router"),
            format!(
                "if peers are on other subnets, give {netdev} an address and leave gid_index unset"
            ),
        ),
    }
}

/// Warns of rails that share a subnet. By default Linux answers ARP for any of its addresses on any
/// netdev, so a peer may learn one port's MAC address for both rails.
fn check_subnets(report: &mut Report, rails: &[Interface]) {
    let answers_for_itself = |rail: &Interface| {
        let setting =
            |name: &str| procfs::read(&format!("/proc/sys/net/ipv4/conf/{name}/arp_ignore"));
        [setting("all"), setting(&rail.name)].into_iter().flatten().any(|value| value != "0")
    };
    for (index, first) in rails.iter().enumerate() {
        for second in rails[index + 1..].iter().filter(|other| first.is_on_link(other.address.ip()))
        {
            let text = format!("{} and {} share a subnet", first.name, second.name);
            if first.address.is_ipv6() || (answers_for_itself(first) && answers_for_itself(second))
            {
                report.ok("subnets", format!("{text}, and each answers for its own address"));
            } else {
                let advice = "give each rail its own subnet, or set net.ipv4.conf.all.arp_ignore=1 and \
                              arp_announce=2, and route by source address";
                report.warning(
                    "subnets",
                    format!("{text}, so peers may send both rails' traffic to one"),
                    advice,
                );
            }
        }
    }
}
