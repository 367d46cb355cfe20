//! Checks the RDMA ports' states, addresses and GIDs, and the netdevs that share a subnet.

use super::Report;
use datrail::inspect::{
    self, GidEntry, PortDetails, PortName, PortState, Settings,
    topology::{self, Kind},
};

pub fn check(report: &mut Report) {
    check_ports(report);
    check_subnets(report);
    for rail in inspect::drained_rails() {
        let advice = format!(
            "when it has been serviced, run `datrail drain --undo {}`",
            crate::output::printable(&rail)
        );
        report.warning("ports", format!("{rail} is drained"), advice);
    }
}

fn check_ports(report: &mut Report) {
    let ports = inspect::ports();
    if ports.is_empty() {
        let advice = "if it should have one, load its driver and see `rdma link`";
        return report.warning(
            "ports",
            "this host has no RDMA device, so only tcp- adapters open".to_owned(),
            advice,
        );
    }
    for port in &ports {
        let PortDetails { state, is_roce, is_iwarp, netdev, missing_file, .. } = port.details();
        if let Some(file) = missing_file {
            let text = format!("{port} is left out: {} is missing", file.display());
            report.warning(
                "ports",
                text,
                "if programs should use it, pass that file into the container",
            );
            continue;
        }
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
            None => {
                let mut advice = format!("`ip address add <address> dev {netdev}`");
                if !is_iwarp {
                    advice += &format!(", or use {}", port.adapter_name(inspect::DAT_2_0));
                }
                let text = format!("{port} has no IP address, which rdma_cm needs");
                report.warning("ports", text, advice);
            }
        }
        if is_roce {
            check_gid(report, port, &netdev);
        }
    }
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

/// Reports the ports that share a subnet, and what the host must set for each to carry its own path.
fn check_subnets(report: &mut Report) {
    let mut rails = inspect::interfaces().unwrap_or_default();
    rails.retain(|rail| topology::of(rail).kind != Kind::ContainerBridge);
    for (index, first) in rails.iter().enumerate() {
        for second in
            rails[index + 1..].iter().filter(|other| topology::share_a_subnet(first, other))
        {
            let text = format!("{} and {} share a subnet", first.name, second.name);
            let both = [first, second];
            if !both.into_iter().all(topology::answers_for_itself) {
                let advice = "give each rail its own subnet, or set net.ipv4.conf.all.arp_ignore=1 and arp_announce=2";
                report.warning(
                    "subnets",
                    format!("{text}, so peers may send both rails' traffic to one"),
                    advice,
                );
            } else if both.into_iter().any(topology::filters_reverse_path) {
                let advice =
                    "set net.ipv4.conf.all.rp_filter=2, unless the host routes by source address";
                report.warning(
                    "subnets",
                    format!("{text}, and rp_filter drops what arrives on the second"),
                    advice,
                );
            } else {
                report.ok("subnets", format!("{text}, and each answers for its own address"));
            }
        }
    }
}
