//! The registry of IA names: which there are, and which provider and device each one means.

use super::Result;
use crate::{
    config::{self, Entry, Multipath, Provider, Settings},
    spec::*,
    transport::{self, netdev::Interface},
};

/// The entry for `name`, or for the adapter that `DATRAIL_IA` puts in its place.
pub fn look_up(name: &str) -> Result<Entry> {
    crate::runtime::event_fd::check_spare_descriptors(3)?;
    let name = config::forced_adapter().unwrap_or_else(|| name.to_owned());
    let not_found = |why: &str| error!(DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED, "{why}");
    let configured = config::read_dat_conf().map_err(|why| not_found(&why))?;
    let lines: Vec<_> = configured.iter().filter(|entry| entry.name == name).collect();
    let supported = lines.iter().find(|entry| !matches!(entry.provider, Provider::Foreign(_)));
    match (supported, lines.first().map(|entry| &entry.provider)) {
        (Some(&entry), _) => Ok(entry.clone()),
        (None, Some(Provider::Foreign(library))) => Err(not_found(&format!(
            "the dat.conf line for {name} names {library}, which datrail does not replace; \
             set DATRAIL_IA to another adapter"
        ))),
        _ => transport::locate(&name).ok_or_else(|| {
            not_found(&format!(
                "{name} is neither in dat.conf nor the name of a netdev's or a port's adapter; \
                 set DATRAIL_IA to one such as ofa-v2-ib0 or tcp-lo"
            ))
        }),
    }
}

/// The first line for `name`, if all its lines name libraries that this one does not replace.
pub fn foreign_line(name: &str) -> Option<Entry> {
    let mut lines = config::read_dat_conf().ok()?;
    lines.retain(|entry| entry.name == name);
    let are_foreign = lines.iter().all(|entry| matches!(entry.provider, Provider::Foreign(_)));
    lines.into_iter().next().filter(|_| are_foreign)
}

/// The adapters that `dat_registry_list_providers` reports, with those that work first.
pub fn list() -> Vec<Entry> {
    match config::read_dat_conf() {
        Ok(configured) => transport::discover_for_programs(configured),
        Err(why) => {
            log::error!("{why}");
            Vec::new()
        }
    }
}

/// An adapter's provider, its own interface, and the interfaces that it would use as rails.
struct AdapterRails {
    provider: Provider,
    own: Interface,
    rails: Vec<Interface>,
}

/// Whether each of two adapters counts the other among its rails.
pub fn relationship(first: &str, second: &str) -> Result<DAT_HA_RELATIONSHIP> {
    let rails_of = |name| -> Result<_> {
        let entry = look_up(name)?;
        let settings = Settings::of(&entry);
        let own = transport::find_interface(&entry, &settings)?;
        let mut rails = transport::find_rails(&entry.provider, &own, &settings);
        rails.retain(|_| settings.multipath != Multipath::Off);
        Ok(AdapterRails { provider: entry.provider, own, rails })
    };
    let first = rails_of(first)?;
    let second = rails_of(second)?;
    let has = |rails: &[Interface], other: &Interface| {
        rails
            .iter()
            .any(|rail| rail == other || (rail.serves.is_some() && rail.serves == other.serves))
    };
    let is_same_provider = first.provider == second.provider;
    Ok(match (is_same_provider, has(&first.rails, &second.own), has(&second.rails, &first.own)) {
        (true, true, true) => DAT_HA_TRUE,
        (false, ..) | (_, false, false) => DAT_HA_FALSE,
        _ => DAT_HA_CONFLICTING,
    })
}

pub fn check_version(major: u32, minor: u32) -> Result<()> {
    ensure!(
        (major, minor) == (2, 0),
        DAT_PROVIDER_NOT_FOUND,
        DAT_NAME_NOT_REGISTERED,
        "the program was built for DAT {major}.{minor}, whose structures differ from 2.0's; \
         rebuild it with <dat2/udat.h>"
    );
    Ok(())
}
