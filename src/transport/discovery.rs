//! Finds this host's adapters and rails, and opens the transport that a name or a dat.conf entry
//! selects.

use super::{
    Adapter, AdapterEvent, Observer, PortName, Result,
    names::locate,
    netdev::{self, Interface},
    provider::{Operations, operations},
    rails::RailChoice,
    verbs,
};
use crate::{
    config::{self, Api, Entry, Multipath, Provider, Settings},
    runtime::reactor::Reactor,
};
use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

/// This host's adapters, each probed once and each name listed once.
struct Survey {
    working: Vec<Entry>,
    /// The dat.conf entries that do not work. Other names that do not work are left out.
    not_working: Vec<Entry>,
}

impl Survey {
    fn take(configured: Vec<Entry>, api: Api) -> Self {
        let works_in_any_way = |entry: &Entry| works(entry) || has_another_rail(entry);
        let (own, of_other_version): (Vec<_>, Vec<_>) =
            configured.into_iter().partition(|entry| entry.version == api.abi());
        let (working, not_working): (Vec<_>, Vec<_>) = own.into_iter().partition(works_in_any_way);
        let mut survey = Self { working, not_working };
        let mut listed = BTreeSet::new();
        survey.working.retain(|entry| listed.insert(entry.name.clone()));
        let mut probed = listed.clone();
        let first_implied = survey.working.len();
        for name in implied_names(api) {
            if probed.insert(name.clone())
                && let Some(entry) = locate(&name, api).filter(works)
            {
                listed.insert(name);
                survey.working.push(entry);
            }
        }
        rank_by_rate(&mut survey.working[first_implied..]);
        survey.not_working.retain(|entry| listed.insert(entry.name.clone()));
        // Lines of the other version come after all that they could displace as a program's first.
        for entry in of_other_version.into_iter().filter(|entry| listed.insert(entry.name.clone()))
        {
            match works_in_any_way(&entry) {
                true => survey.working.push(entry),
                false => survey.not_working.push(entry),
            }
        }
        survey
    }

    /// Those that work come first, because some programs look at the first few only.
    fn into_entries(mut self) -> Vec<Entry> {
        self.working.append(&mut self.not_working);
        self.working
    }
}

/// Puts the adapters of faster RDMA ports first. A host may have an RDMA-capable management card, and
/// programs take the first adapter that opens.
fn rank_by_rate(entries: &mut [Entry]) {
    let rate = |port: &PortName| port.details().megabits();
    // Finding an adapter's port opens its device, which most hosts can be spared.
    if verbs::ports().iter().map(rate).collect::<BTreeSet<_>>().len() > 1 {
        entries.sort_by_cached_key(|entry| {
            let interface = find_interface(entry, &Settings::of(entry)).ok();
            let port = interface.and_then(|it| find_rdma_port(&entry.provider, &it));
            let is_forced = config::forced_adapter().as_ref() == Some(&entry.name);
            (!is_forced, Reverse(port.as_ref().map(rate)))
        });
    }
}

/// The names to list although dat.conf lacks them, best first. A name may occur more than once.
fn implied_names(api: Api) -> Vec<String> {
    // Programs take the first that opens, and on a host with RDMA that must not be TCP.
    let provider = if verbs::has_devices() { Provider::RdmaCm } else { Provider::Tcp };
    let mut interfaces = netdev::interfaces().unwrap_or_default();
    // Peers on other hosts cannot reach a loopback address.
    interfaces.sort_by_key(|interface| interface.address.ip().is_loopback());
    let of_netdevs =
        interfaces.iter().map(|interface| provider.adapter_name(api.abi(), &interface.name));
    let of_ports = verbs::ports()
        .into_iter()
        .filter(verbs::is_active)
        .map(|port| port.adapter_name(api.abi()));
    config::forced_adapter().into_iter().chain(of_netdevs).chain(of_ports).collect()
}

/// Lists the `configured` entries and the adapters that need no dat.conf line, each name once, with
/// those that work first.
pub fn discover(configured: Vec<Entry>, api: Api) -> Vec<Entry> {
    Survey::take(configured, api).into_entries()
}

/// What `discover` finds, without a `tcp-lo` that nobody has asked for while another adapter works.
/// Open MPI opens every adapter that is listed, and over loopback each rank would reach itself.
pub fn discover_for_programs(configured: Vec<Entry>, api: Api) -> Vec<Entry> {
    const LOOPBACK: &str = "tcp-lo";
    let is_asked_for = config::forced_adapter().as_deref() == Some(LOOPBACK)
        || configured.iter().any(|entry| entry.name == LOOPBACK);
    let mut survey = Survey::take(configured, api);
    let is_alternative = |entry: &Entry| entry.name != LOOPBACK && entry.version == api.abi();
    if !is_asked_for && survey.working.iter().any(is_alternative) {
        survey.working.retain(|entry| entry.name != LOOPBACK);
    }
    survey.into_entries()
}

fn works(entry: &Entry) -> bool {
    find_interface(entry, &Settings::of(entry))
        .is_ok_and(|interface| (operations(&entry.provider).works)(&interface))
}

/// Whether every connection of the adapter would use multipath, and a rail besides its own works.
/// Its line of dat.conf then keeps its place, so that all hosts of a job choose the same.
fn has_another_rail(entry: &Entry) -> bool {
    let settings = Settings::of(entry);
    let Operations { works, find_rails, rdma_port, .. } = operations(&entry.provider);
    settings.multipath == Multipath::Always
        && find_interface(entry, &settings).is_ok_and(|own| {
            let is_port = entry.provider == Provider::Tcp
                || rdma_port(&own).is_some_and(|port| !port.is_iwarp());
            is_port && find_rails(&own, &settings).rails[1..].iter().any(works)
        })
}

/// The interface that an entry's adapter is opened on, which is also the IA's own rail.
pub fn find_interface(entry: &Entry, settings: &Settings) -> Result<Interface> {
    (operations(&entry.provider).find_interface)(entry, settings)
}

/// The RDMA port that an adapter of `provider` on `interface` would use, if any.
pub fn find_rdma_port(provider: &Provider, interface: &Interface) -> Option<PortName> {
    (operations(provider).rdma_port)(interface)
}

/// The rails for multipath of an adapter on the interface `own`, which is the first of them.
pub fn choose_rails(provider: &Provider, own: &Interface, settings: &Settings) -> RailChoice {
    let find = operations(provider).find_rails;
    let mut choice = find(own, settings);
    if !settings.standby_rails.wanted.is_empty() {
        let RailChoice { mut rails, left_out } =
            find(own, &Settings { rails: settings.standby_rails.clone(), ..settings.clone() });
        rails.retain(|rail| !choice.rails.contains(rail));
        choice.rails.extend(rails);
        choice.left_out.extend(left_out);
    }
    choice
}

/// As `choose_rails`, but logs the names that are left out.
pub fn find_rails(provider: &Provider, own: &Interface, settings: &Settings) -> Vec<Interface> {
    let choice = choose_rails(provider, own, settings);
    for rail in choice.left_out {
        log::warn!("{rail}");
    }
    choice.rails
}

pub fn open(
    entry: &Entry,
    settings: &Arc<Settings>,
    reactor: &Arc<Reactor>,
    observer: Observer<AdapterEvent>,
) -> Result<Arc<dyn Adapter>> {
    open_interface(&entry.provider, &find_interface(entry, settings)?, settings, reactor, observer)
}

pub fn open_interface(
    provider: &Provider,
    interface: &Interface,
    settings: &Arc<Settings>,
    reactor: &Arc<Reactor>,
    observer: Observer<AdapterEvent>,
) -> Result<Arc<dyn Adapter>> {
    (operations(provider).open)(interface, settings, reactor, observer)
}
