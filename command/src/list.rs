//! `datrail list`: opens each of this host's adapters, and shows its state or why it will not open.

use crate::{output, session::Session};
use anyhow::{Context, Result, anyhow};
use datrail::inspect::{
    self, Cause, DAT_2_0, Entry, LeftOutRail, Multipath, PortName, Provider, RailUse, Settings,
};
use serde::Serialize;
use std::{io::Write, net::IpAddr};

#[derive(clap::Args)]
pub struct Options {
    /// Print a dat.conf for this host, for programs that read that file themselves
    #[arg(long, conflicts_with = "json")]
    dat_conf: bool,
    /// Also show the lines of dat.conf for hardware that this host lacks
    #[arg(long, conflicts_with = "dat_conf")]
    all: bool,
    /// Print JSON, with all adapters
    #[arg(long)]
    json: bool,
}

/// One row of the list. The field names are those of the JSON.
#[derive(Serialize)]
pub struct Adapter {
    pub name: String,
    /// The version of DAT that the name is meant for, such as `2.0`.
    dat_version: String,
    pub transport: &'static str,
    /// An RDMA port or a netdev.
    pub device: String,
    pub state: Option<String>,
    gigabits: Option<f64>,
    /// In bytes: that of the RDMA port, or on TCP of the netdev.
    mtu: Option<u32>,
    numa_node: Option<u32>,
    address: Option<IpAddr>,
    rails: Vec<String>,
    /// Those of `rails` that are used only if no other works.
    standby_rails: Vec<String>,
    drained_rails: Vec<String>,
    /// Why the adapter will not open.
    pub problem: Option<String>,
    #[serde(skip)]
    is_foreign_on_missing_port: bool,
}

impl Adapter {
    pub fn examine(entry: &Entry) -> Self {
        let settings = Settings::of(entry);
        let description = entry.provider.description();
        let opened = Session::open(&entry.name, 0);
        let placement = inspect::place(entry, &settings).ok();
        let mut rails = Vec::new();
        if opened.is_ok()
            && let Ok(choice) = inspect::rails(entry, &settings)
        {
            rails = choice.rails;
            rails.truncate(if settings.multipath == Multipath::Off {
                1
            } else {
                inspect::MAX_RAILS
            });
        }
        let drained = inspect::drained_rails();
        let in_use = |wanted| {
            let is_meant = |rail: &&inspect::Interface| {
                let names =
                    rail.rail_names(inspect::find_rdma_port(&entry.provider, rail).as_ref());
                RailUse::of(&names, rail.address.ip(), &settings, &drained) == wanted
            };
            rails.iter().filter(is_meant).map(inspect::Interface::label).collect()
        };
        Self {
            standby_rails: in_use(RailUse::Standby),
            drained_rails: in_use(RailUse::Drained),
            is_foreign_on_missing_port: is_foreign_on_missing_port(entry),
            name: entry.name.clone(),
            dat_version: entry.version.to_string(),
            transport: description.label,
            device: match placement.as_ref().and_then(|placement| placement.rdma_port.as_ref()) {
                Some(port) => port.to_string(),
                None if description.names_rdma_port => {
                    PortName { device: entry.device.clone(), number: entry.port }.to_string()
                }
                None => entry.device.clone(),
            },
            state: opened
                .as_ref()
                .ok()
                .and_then(|session| session.attribute(c"DAT_IB_PORT_STATUS")),
            gigabits: placement.as_ref().and_then(|placement| placement.gigabits),
            mtu: match entry.provider {
                Provider::Tcp => placement.as_ref().and_then(|placement| placement.netdev_mtu),
                _ => opened
                    .as_ref()
                    .ok()
                    .and_then(|it| it.attribute(c"DAT_IB_TRANSPORT_MTU")?.parse().ok()),
            },
            numa_node: placement.as_ref().and_then(|placement| placement.numa_node),
            address: placement.map(|placement| placement.interface.address.ip()),
            rails: rails.iter().map(inspect::Interface::label).collect(),
            problem: opened.err().map(|error| error.to_string()),
        }
    }

    pub fn works(&self) -> bool {
        self.problem.is_none() && self.state.as_deref() == Some("ACTIVE")
    }
}

/// The adapters that `discover` lists, in its order, and then those that open only when a program
/// asks for them by name.
pub fn entries() -> Result<Vec<Entry>> {
    let mut entries = inspect::discover(inspect::read_dat_conf().map_err(|why| anyhow!(why))?);
    // Of several lines with one name, that which a program would get is shown.
    for entry in &mut entries {
        if let Some(used) = inspect::look_up(&entry.name).ok().filter(|it| it.name == entry.name) {
            *entry = used;
        }
    }
    let ports = inspect::ports();
    let of_ports = ports.iter().flat_map(|port| {
        port.details()
            .netdev
            .map(|netdev| Provider::RdmaCm.adapter_name(DAT_2_0, netdev))
            .into_iter()
            .chain((!port.is_iwarp()).then(|| port.adapter_name(DAT_2_0)))
    });
    let of_netdevs = inspect::interfaces()
        .unwrap_or_default()
        .into_iter()
        .map(|known| Provider::Tcp.adapter_name(DAT_2_0, known.name));
    for entry in of_ports.chain(of_netdevs).filter_map(|name| inspect::locate(&name)) {
        if entries.iter().all(|listed| listed.name != entry.name) {
            entries.push(entry);
        }
    }
    Ok(entries)
}

/// The names in the setting `rails` that give this adapter no rail.
pub fn wrong_rails(entry: &Entry) -> Vec<LeftOutRail> {
    inspect::rails(entry, &Settings::of(entry)).map_or(Vec::new(), |choice| choice.left_out)
}

/// If the adapter `name` is on a device that this host lacks: that problem, without the list of the
/// devices that the host has.
fn missing_device(name: &str) -> Option<String> {
    let entry = inspect::look_up(name).ok()?;
    match inspect::place(&entry, &Settings::check(Some(&entry), drop)).err()?.cause() {
        Cause::NotOnHost { problem, .. } => Some(problem.clone()),
        _ => None,
    }
}

/// Whether the line is another provider's, and names an RDMA port that this host lacks.
fn is_foreign_on_missing_port(entry: &Entry) -> bool {
    let port = entry.device.split_once(' ').and_then(|(device, number)| {
        Some(PortName { device: device.to_owned(), number: number.parse().ok()? })
    });
    matches!(entry.provider, Provider::Foreign(_))
        && port.is_some_and(|port| port.number > 0 && !inspect::ports().contains(&port))
}

/// Unsets `DATRAIL_IA`, so that each name opens its own adapter, and returns the value that it had.
pub fn take_forced_adapter() -> Option<String> {
    let forced = inspect::forced_adapter();
    // SAFETY: no adapter has been opened, so there is no other thread.
    unsafe { std::env::remove_var("DATRAIL_IA") };
    forced
}

/// The adapter that an option names, or else `DATRAIL_IA`, or else the first that works.
pub fn choose_adapter(named: Option<String>) -> Result<String> {
    let first = || inspect::list().into_iter().next().map(|entry| entry.name);
    named
        .or(take_forced_adapter())
        .or_else(first)
        .context("this host has no adapter; see `datrail doctor`")
}

pub fn list(options: &Options) -> Result<()> {
    if let Some(name) = take_forced_adapter() {
        output::complain(format!(
            "DATRAIL_IA is set, so programs get {name} whatever they ask for"
        ));
    }
    if options.dat_conf {
        return print_dat_conf();
    }
    let mut adapters: Vec<_> = entries()?.iter().map(Adapter::examine).collect();
    adapters.sort_by_key(|adapter| adapter.problem.is_some());
    if options.json {
        return output::json(&adapters);
    }
    let mut rows =
        vec!["NAME\tTRANSPORT\tDEVICE\tSTATE\tSPEED\tMTU\tNUMA\tADDRESS\tRAILS".to_owned()];
    let mut hidden = 0;
    for Adapter {
        name,
        transport,
        device,
        state,
        gigabits,
        mtu,
        numa_node,
        address,
        rails,
        standby_rails,
        drained_rails,
        problem,
        is_foreign_on_missing_port,
        ..
    } in adapters
    {
        let describe = |rail: &String| match rail {
            _ if drained_rails.contains(rail) => format!("{rail}(drained)"),
            _ if standby_rails.contains(rail) => format!("{rail}(standby)"),
            _ => rail.clone(),
        };
        // The rows above show which devices the host has, so the table does not repeat them.
        let missing = problem.as_ref().and_then(|_| missing_device(&name));
        let is_lacking = missing.is_some() || (problem.is_some() && is_foreign_on_missing_port);
        if is_lacking && !options.all {
            hidden += 1;
            continue;
        }
        let rest = match missing.or(problem) {
            Some(why) => vec![format!("will not open: {why}")],
            None => vec![
                output::or_dash(state),
                output::or_dash(gigabits.map(|speed| format!("{speed} Gb/s"))),
                output::or_dash(mtu),
                output::or_dash(numa_node),
                output::or_dash(address),
                rails.iter().map(describe).collect::<Vec<_>>().join(","),
            ],
        };
        rows.push(output::row([name, transport.to_owned(), device].into_iter().chain(rest)));
    }
    if hidden > 0 {
        rows.push(format!(
            "Adapters for hardware that this host lacks: {hidden}. --all shows them."
        ));
    }
    output::table(rows)
}

/// Prints a line for each adapter that works. No dat.conf is read, so the output can be redirected
/// to that very file.
fn print_dat_conf() -> Result<()> {
    let mut text = String::from("# This host's adapters, from `datrail list --dat-conf`.\n");
    for Entry { name, provider, device, port, .. } in inspect::discover(Vec::new()) {
        for library in provider.variant(DAT_2_0).libraries {
            text += &format!(
                "{name}{} u2.0 nonthreadsafe default {} dapl.2.0 \"{device} {port}\" \"\"\n",
                library.name_suffix, library.file
            );
        }
    }
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}
