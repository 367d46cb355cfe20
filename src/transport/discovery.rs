//! Finds this host's adapters and rails, and opens the transport that a name or a dat.conf entry
//! selects.

use super::{
    Adapter, AdapterEvent, Error, Fault, Observer, PortName, Result,
    netdev::{self, Interface},
    tcp, verbs,
};
use crate::{
    config::{self, Entry, IpVersion, Provider, Settings},
    runtime::reactor::Reactor,
};
use std::sync::Arc;

const RDMA_PREFIX: &str = "ofa-v2-";
const TCP_PREFIX: &str = "tcp-";
/// An adapter name made of one of these prefixes and a netdev needs no dat.conf line.
const PREFIXES: [(&str, Provider); 3] = [
    (RDMA_PREFIX, Provider::RdmaCm),
    ("ofa-v2-cma-roe-", Provider::RdmaCm),
    (TCP_PREFIX, Provider::Tcp),
];

/// The entry that `name` implies, if it spells out a netdev or an RDMA port of this host.
pub fn locate(name: &str) -> Option<Entry> {
    let by_netdev = PREFIXES.into_iter().find_map(|(prefix, provider)| {
        let netdev = name.strip_prefix(prefix)?;
        nix::net::if_::if_nametoindex(netdev).ok().map(|_| (provider, netdev.to_owned(), 0))
    });
    let (provider, device, port) = by_netdev.or_else(|| {
        // Stock's own dat.conf ends the names of ucm lines with u, and of some scm lines with s.
        let without_suffix = name.strip_suffix(['u', 's']).unwrap_or(name);
        let port = verbs::ports().into_iter().find(|port| port.adapter_name() == without_suffix)?;
        Some((Provider::Sockets, port.device, port.number))
    })?;
    Some(Entry {
        name: name.to_owned(),
        thread_safe: false,
        provider,
        device,
        port,
        settings: String::new(),
    })
}

impl PortName {
    /// The adapter name that opens this port with the socket connection manager.
    pub fn adapter_name(&self) -> String {
        format!("{RDMA_PREFIX}{}-{}", self.device, self.number)
    }
}

/// Lists the `configured` entries and the adapters that need no dat.conf line, each name once.
/// Those that work come first, because some programs look at the first few only.
pub fn discover(configured: Vec<Entry>) -> Vec<Entry> {
    // Programs take the first that opens, and on a host with RDMA that must not be TCP.
    let prefix = if verbs::has_devices() { RDMA_PREFIX } else { TCP_PREFIX };
    let mut interfaces = netdev::interfaces().unwrap_or_default();
    // Peers on other hosts cannot reach a loopback address.
    interfaces.sort_by_key(|interface| interface.address.ip().is_loopback());
    let names = interfaces.iter().map(|interface| format!("{prefix}{}", interface.name));
    let names = names
        .chain(verbs::ports().into_iter().filter(verbs::is_active).map(|port| port.adapter_name()));
    let implied =
        config::forced_adapter().into_iter().chain(names).filter_map(|name| locate(&name));
    let (working, absent): (Vec<_>, Vec<_>) = configured.into_iter().partition(works);
    let mut entries: Vec<Entry> = Vec::new();
    for entry in working.into_iter().chain(implied.filter(works)).chain(absent) {
        if entries.iter().all(|listed| listed.name != entry.name) {
            entries.push(entry);
        }
    }
    entries
}

/// What `discover` finds, without a `tcp-lo` that nobody has asked for while another adapter works.
/// Open MPI opens every adapter that is listed, and over loopback each rank would reach itself.
pub fn discover_for_programs(configured: Vec<Entry>) -> Vec<Entry> {
    const LOOPBACK: &str = "tcp-lo";
    let is_asked_for = config::forced_adapter().as_deref() == Some(LOOPBACK)
        || configured.iter().any(|entry| entry.name == LOOPBACK);
    let mut entries = discover(configured);
    if !is_asked_for && entries.iter().any(|entry| entry.name != LOOPBACK && works(entry)) {
        entries.retain(|entry| entry.name != LOOPBACK);
    }
    entries
}

fn works(entry: &Entry) -> bool {
    find_home(entry, &Settings::of(entry)).is_ok_and(|home| match entry.provider {
        Provider::RdmaCm => verbs::port_behind(&home).is_some(),
        Provider::Sockets => home.serves.as_ref().is_some_and(verbs::is_active),
        Provider::Tcp => netdev::is_running(&home.name),
        Provider::Foreign(_) => false,
    })
}

/// The interface that an entry's adapter is opened on, which is also the IA's own rail.
pub fn find_home(entry: &Entry, settings: &Settings) -> Result<Interface> {
    if entry.provider != Provider::Sockets {
        return netdev::resolve(&entry.device, settings.ip_version);
    }
    let port = PortName { device: entry.device.clone(), number: entry.port };
    let known = verbs::ports();
    if !known.contains(&port) {
        let known: Vec<_> = known.iter().map(PortName::to_string).collect();
        let why =
            format_args!("{port} is not an RDMA port of this host (it has [{}])", known.join(", "));
        return Err(Error::new(Fault::BadAddress, why));
    }
    Ok(Interface { serves: Some(port), ..netdev::for_sockets(&settings.socket_netdev)? })
}

pub fn open(
    entry: &Entry,
    settings: &Arc<Settings>,
    reactor: &Arc<Reactor>,
    observer: Observer<AdapterEvent>,
) -> Result<Arc<dyn Adapter>> {
    open_interface(&entry.provider, &find_home(entry, settings)?, settings, reactor, observer)
}

pub fn open_interface(
    provider: &Provider,
    interface: &Interface,
    settings: &Arc<Settings>,
    reactor: &Arc<Reactor>,
    observer: Observer<AdapterEvent>,
) -> Result<Arc<dyn Adapter>> {
    Ok(match provider {
        Provider::Tcp => Arc::new(tcp::TcpAdapter::open(interface, settings, reactor)),
        _ => Arc::new(verbs::Port::open(interface, settings, reactor, observer)?),
    })
}

/// The rails for multipath: first `home`, the IA's own interface, and then the other ports that the
/// setting `rails` names or, by default, that are active.
pub fn find_rails(provider: &Provider, home: &Interface, settings: &Settings) -> Vec<Interface> {
    if *provider == Provider::Sockets {
        return rails_for_sockets(home, settings);
    }
    let port_of = |interface: &Interface| match provider {
        Provider::Tcp => Some(interface.name.clone()),
        _ => verbs::port_behind(interface).map(|port| port.to_string()),
    };
    let mut known = netdev::interfaces().unwrap_or_default();
    known.retain(|other| other.address.is_ipv4() == home.address.is_ipv4());
    let mut rails = vec![home.clone()];
    if settings.rails.is_empty() {
        let mut ports = vec![port_of(home)];
        known.retain(|other| other.address.ip().is_loopback() == home.address.ip().is_loopback());
        for other in known.into_iter().filter(|other| netdev::is_running(&other.name)) {
            let port = port_of(&other);
            if port.is_some() && !ports.contains(&port) {
                ports.push(port);
                rails.push(other);
            }
        }
        return rails;
    }
    let version = if home.address.is_ipv4() { IpVersion::V4 } else { IpVersion::V6 };
    for name in &settings.rails {
        let found = netdev::resolve(name, version).or_else(|error| {
            known.iter().find(|other| port_of(other).as_ref() == Some(name)).cloned().ok_or(error)
        });
        match found {
            Ok(rail) if rails.iter().any(|known| known.address == rail.address) => {}
            Ok(rail) if rail.address.is_ipv4() == home.address.is_ipv4() => rails.push(rail),
            Ok(_) => log::warn!("rail {name} is left out: its address is of another family"),
            Err(error) => log::warn!("rail {name} is left out: {error}"),
        }
    }
    rails
}

/// `find_rails` for the socket connection manager. An RDMA port's handshakes use its own IPv4
/// address if it has one, and otherwise that of `home`.
fn rails_for_sockets(home: &Interface, settings: &Settings) -> Vec<Interface> {
    let mut addressed = netdev::interfaces().unwrap_or_default();
    addressed.retain(|known| known.address.is_ipv4() && !known.address.ip().is_loopback());
    for known in &mut addressed {
        known.serves = verbs::port_behind(known);
    }
    let ports = verbs::ports();
    let named = |name: &String| {
        let by_address = || verbs::port_behind(&netdev::resolve(name, IpVersion::V4).ok()?);
        let port = ports.iter().find(|port| port.to_string() == *name).cloned().or_else(by_address);
        if port.is_none() {
            log::warn!("rail {name} is left out: it names no RDMA port");
        }
        port
    };
    let wanted: Vec<_> = match settings.rails.is_empty() {
        true => ports.iter().filter(|port| verbs::is_active(port)).cloned().collect(),
        false => settings.rails.iter().filter_map(named).collect(),
    };
    let mut rails = vec![home.clone()];
    for serves in wanted.into_iter().map(Some) {
        if rails.iter().all(|rail| rail.serves != serves) {
            let own = addressed.iter().find(|known| known.serves == serves);
            rails.push(Interface { serves, ..own.unwrap_or(home).clone() });
        }
    }
    rails
}
