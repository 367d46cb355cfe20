//! From adapter names and dat.conf entries to ports.

use super::{
    Adapter, AdapterEvent, Observer, Result,
    netdev::{self, Interface},
    reactor::Reactor,
    verbs,
};
use crate::config::{Entry, Provider, Settings};
use std::sync::Arc;

/// The names that open a netdev with no dat.conf line. The first of each provider is listed.
const PREFIXES: [(&str, Provider); 2] =
    [("ofa-v2-", Provider::RdmaCm), ("ofa-v2-cma-roe-", Provider::RdmaCm)];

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
    let implied = netdev::interfaces()
        .unwrap_or_default()
        .into_iter()
        .filter_map(|interface| locate(&format!("{}{}", PREFIXES[0].0, interface.name)))
        .filter(works);
    let (working, absent): (Vec<_>, Vec<_>) = configured.into_iter().partition(works);
    let mut entries: Vec<Entry> = Vec::new();
    for entry in working.into_iter().chain(implied).chain(absent) {
        if entries.iter().all(|listed| listed.name != entry.name) {
            entries.push(entry);
        }
    }
    entries
}

fn works(entry: &Entry) -> bool {
    entry.provider == Provider::RdmaCm
        && netdev::resolve(&entry.device, Settings::load(&entry.settings).ip_version)
            .is_ok_and(|interface| verbs::serves(&interface))
}

pub fn open(
    interface: &Interface,
    settings: &Arc<Settings>,
    reactor: &Arc<Reactor>,
    observer: Observer<AdapterEvent>,
) -> Result<Arc<dyn Adapter>> {
    Ok(Arc::new(verbs::Port::open(interface, settings, reactor, observer)?))
}
