//! From adapter names and dat.conf entries to ports.

use super::{
    Adapter, AdapterEvent, Observer, Result,
    netdev::{self, Interface},
    reactor::Reactor,
    tcp, verbs,
};
use crate::config::{self, Entry, IpVersion, Provider, Settings};
use std::sync::Arc;

const RDMA_PREFIX: &str = "ofa-v2-";
const TCP_PREFIX: &str = "tcp-";
/// The names that open a netdev with no dat.conf line.
const PREFIXES: [(&str, Provider); 3] = [
    (RDMA_PREFIX, Provider::RdmaCm),
    ("ofa-v2-cma-roe-", Provider::RdmaCm),
    (TCP_PREFIX, Provider::Tcp),
];

/// The entry that `name` implies, if it spells out a netdev of this host.
pub fn locate(name: &str) -> Option<Entry> {
    PREFIXES.into_iter().find_map(|(prefix, provider)| {
        let device = name.strip_prefix(prefix)?;
        nix::net::if_::if_nametoindex(device).ok()?;
        Some(Entry {
            name: name.to_owned(),
            thread_safe: false,
            provider,
            device: device.to_owned(),
            settings: String::new(),
        })
    })
}

/// `configured` and the adapters that need no line, each name once. Those that work come
/// first, because some programs look at the first few only.
pub fn discover(configured: Vec<Entry>) -> Vec<Entry> {
    // Programs take the first that opens, and on a host with RDMA that must not be TCP.
    let prefix = if verbs::has_devices() { RDMA_PREFIX } else { TCP_PREFIX };
    let mut interfaces = netdev::interfaces().unwrap_or_default();
    // Peers on other hosts cannot reach a loopback address.
    interfaces.sort_by_key(|interface| interface.address.ip().is_loopback());
    let names = interfaces.iter().map(|interface| format!("{prefix}{}", interface.name));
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

fn works(entry: &Entry) -> bool {
    let interface = || netdev::resolve(&entry.device, Settings::load(&entry.settings).ip_version);
    match entry.provider {
        Provider::RdmaCm => {
            interface().is_ok_and(|interface| verbs::port_behind(&interface).is_some())
        }
        Provider::Tcp => interface().is_ok_and(|interface| netdev::is_running(&interface.name)),
        Provider::Unsupported(_) => false,
    }
}

pub fn open(
    entry: &Entry,
    settings: &Arc<Settings>,
    reactor: &Arc<Reactor>,
    observer: Observer<AdapterEvent>,
) -> Result<Arc<dyn Adapter>> {
    let interface = netdev::resolve(&entry.device, settings.ip_version)?;
    open_interface(&entry.provider, &interface, settings, reactor, observer)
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

/// `home`, and the other ports that the setting `rails` names or, by default, that are active.
pub fn find_rails(provider: &Provider, home: &Interface, settings: &Settings) -> Vec<Interface> {
    let port_of = |interface: &Interface| match provider {
        Provider::Tcp => Some(interface.name.clone()),
        _ => verbs::port_behind(interface),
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
