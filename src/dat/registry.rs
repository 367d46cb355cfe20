//! The registry of IA names: which there are, and which provider and device each one means.

use super::Result;
use crate::{
    config::{self, Api, DAT_1_2, DAT_2_0, Entry, Multipath, Provider, Settings, Version},
    spec::*,
    transport::{self, netdev::Interface},
};

/// Finding an adapter's device takes this many descriptors. A lack of them would look like absent hardware.
pub const SPARE_DESCRIPTORS: usize = 3;

/// The entry for `name`, or for the adapter that `DATRAIL_IA` puts in its place.
pub fn look_up(name: &str, api: Api) -> Result<Entry> {
    crate::runtime::event_fd::check_spare_descriptors(SPARE_DESCRIPTORS)?;
    let forced = config::forced_adapter();
    // `DATRAIL_IA` may name any adapter of `datrail list`, whatever the program was built for.
    let api = if forced.is_some() { api.with_dat1_names() } else { api };
    let name = forced.as_deref().unwrap_or(name);
    let not_found = |why: &str| error!(DAT_PROVIDER_NOT_FOUND, DAT_NAME_NOT_REGISTERED, "{why}");
    let mut entry = match line_for(name, api).map_err(|why| not_found(&why))? {
        Some(Entry { provider: Provider::Foreign(library), .. }) => Err(not_found(&format!(
            "the dat.conf line for {name} names {library}, which datrail does not replace; \
             set DATRAIL_IA to another adapter"
        ))),
        Some(entry) => Ok(entry),
        None => transport::locate(name, api).ok_or_else(|| {
            not_found(&format!(
                "{name} is neither in dat.conf nor the name of a netdev's or a port's adapter; \
                 set DATRAIL_IA to one such as {} or tcp-lo",
                Provider::RdmaCm.adapter_name(api.abi(), "ib0")
            ))
        }),
    }?;
    // A 1.2 binary relies on the defaults of 1.2's providers, whichever name it is given.
    if api == Api::Dat1 {
        entry.version = DAT_1_2;
    }
    Ok(entry)
}

/// The line that counts for `name`. Lines of the program's own version come first, and among those
/// of one version, the lines for providers that this library replaces.
fn line_for(name: &str, api: Api) -> std::result::Result<Option<Entry>, String> {
    let lines = config::read_dat_conf(api)?.into_iter().filter(|entry| entry.name == name);
    let is_foreign = |entry: &Entry| matches!(entry.provider, Provider::Foreign(_));
    Ok(lines.min_by_key(|entry| (entry.version != api.abi(), is_foreign(entry))))
}

/// The line for `name`, if it names a library that this one does not replace, and that the program
/// can use.
pub fn foreign_line(name: &str, api: Api) -> Option<Entry> {
    let line = line_for(name, api).ok()??;
    (matches!(line.provider, Provider::Foreign(_)) && line.version == api.abi()).then_some(line)
}

/// The adapters that `dat_registry_list_providers` reports, with those that work first.
///
/// As in stock, libdat2 also lists the lines for 1.2, with that version: Intel MPI loads libdat.so.1 only
/// for a name that it finds so. A 1.2 binary gets its own version's only, since it may open them all.
pub fn list(api: Api) -> Vec<Entry> {
    match config::read_dat_conf(api.with_dat1_names()) {
        Ok(configured) => {
            let mut listed = transport::discover_for_programs(configured, api);
            listed.retain(|entry| api != Api::Dat1 || entry.version == DAT_1_2);
            listed
        }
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
pub fn relationship(first: &str, second: &str, api: Api) -> Result<DAT_HA_RELATIONSHIP> {
    let rails_of = |name| -> Result<_> {
        let entry = look_up(name, api)?;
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

/// Refuses a program whose structures are not those of the library that it has called.
pub fn check_version(version: Version, api: Api) -> Result<()> {
    let advice = match version {
        DAT_1_2 => "link it with -ldat, and load libdat.so.1 before libdat2.so.2",
        DAT_2_0 => "link it with -ldat2, ahead of any -ldat",
        _ => "rebuild it for 1.2 or 2.0",
    };
    ensure!(
        version == api.abi(),
        DAT_PROVIDER_NOT_FOUND,
        DAT_NAME_NOT_REGISTERED,
        "the program was built for DAT {version}, whose structures differ from {}'s; {advice}",
        api.abi()
    );
    Ok(())
}
