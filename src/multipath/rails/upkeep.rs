//! Opens an IA's rails and their listeners, and keeps them current as the host's netdevs change.
//! All of this blocks in the driver.

use super::{OWN_QUALIFIERS, RailUse, Rails, Table, alternate::Service, random};
use crate::{
    config::{self, IpVersion},
    memory::MAX_RAILS,
    multipath::engine::LocalRail,
    runtime::reactor::Watch,
    transport::{
        self, Adapter, ConnectRequest, Fault, Link, Listener, Observer, Pinning, Result,
        netdev::{self, Interface},
        netdev_events, topology,
    },
};
use std::{
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

/// One look at the host serves all notifications of this time, which come in bursts.
const SETTLING_TIME: Duration = Duration::from_millis(20);
/// An RDMA port becomes active, and gets its GIDs, some time after its netdev has come up.
const SECOND_LOOK: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Refreshes {
    /// Counts the notifications.
    changes: u64,
    /// Counts the calls of `look_again`.
    later_looks: u64,
    is_pending: bool,
}

#[derive(Default)]
pub(super) struct Upkeep {
    /// For each rail, its listener for joins.
    join_listeners: [Option<Listener>; MAX_RAILS],
    /// The IA has accepted a multipath connection, and so takes joins.
    takes_joins: bool,
    pub services: Vec<Service>,
    /// The interfaces that could not be opened, so that each is logged once.
    left_out: Vec<Interface>,
    _netdev_watch: Option<Watch>,
}

impl Rails {
    pub(super) fn open(self: &Arc<Self>) -> Arc<Table> {
        let mut upkeep = self.upkeep.lock();
        if let Some(table) = self.current_table() {
            return table;
        }
        if !self.ia_rail.info().address.ip().is_loopback() {
            let rails = Arc::downgrade(self);
            let watch = netdev_events::watch(&self.reactor, move || {
                if let Some(rails) = rails.upgrade() {
                    rails.note_change();
                }
            });
            upkeep._netdev_watch = watch.inspect_err(|error| log::warn!("{error}")).ok();
        }
        let mut table = Table::default();
        self.add_rail(&mut table, self.ia_rail.clone());
        self.survey(&mut upkeep, &mut table, self.interfaces());
        self.publish(&mut upkeep, table)
    }

    /// Starts the listeners for joins that are missing, even those that have failed before.
    pub(in crate::multipath) fn take_joins(self: &Arc<Self>) -> Arc<Table> {
        let table = self.table();
        if table.rails.iter().all(|rail| rail.qualifier != 0 || rail.is_absent()) {
            return table;
        }
        let mut upkeep = self.upkeep.lock();
        upkeep.takes_joins = true;
        self.publish(&mut upkeep, Table::clone(&self.table()))
    }

    /// Has a worker look at the host's netdevs and ports soon, and once more later.
    pub(super) fn note_change(self: &Arc<Self>) {
        let mut refreshes = self.refreshes.lock();
        refreshes.changes += 1;
        let is_idle = !mem::replace(&mut refreshes.is_pending, true);
        drop(refreshes);
        if is_idle {
            self.refresh_after(SETTLING_TIME);
        }
        self.look_again();
    }

    /// Refreshes after `SECOND_LOOK`, unless this is called again meanwhile.
    fn look_again(self: &Arc<Self>) {
        let mut refreshes = self.refreshes.lock();
        refreshes.later_looks += 1;
        let number = refreshes.later_looks;
        drop(refreshes);
        let rails = Arc::downgrade(self);
        self.reactor.defer_by(SECOND_LOOK, move || {
            let Some(rails) = rails.upgrade() else { return };
            let mut refreshes = rails.refreshes.lock();
            if refreshes.later_looks == number && !mem::replace(&mut refreshes.is_pending, true) {
                drop(refreshes);
                rails.refresh_after(Duration::ZERO);
            }
        });
    }

    /// Only one refresh is ever pending, so that a host whose netdevs keep changing takes only one
    /// worker.
    fn refresh_after(self: &Arc<Self>, delay: Duration) {
        let rails = Arc::downgrade(self);
        let refresh = move || {
            let Some(rails) = rails.upgrade() else { return };
            let (started, before) = (Instant::now(), rails.refreshes.lock().changes);
            rails.refresh();
            let mut refreshes = rails.refreshes.lock();
            refreshes.is_pending = refreshes.changes != before;
            if refreshes.is_pending {
                drop(refreshes);
                return rails.refresh_after(SETTLING_TIME.max(10 * started.elapsed()));
            }
            drop(refreshes);
            // Before Linux 6.12, no notification tells that an RDMA device has been added.
            let table = rails.current_table().unwrap_or_default();
            if (0..table.rails.len()).any(|number| table.awaits_device(number)) {
                rails.look_again();
            }
        };
        let reactor = Arc::downgrade(&self.reactor);
        self.reactor.defer_by(delay, move || {
            if let Some(reactor) = reactor.upgrade() {
                reactor.offload(refresh);
            }
        });
    }

    fn refresh(self: &Arc<Self>) {
        let mut upkeep = self.upkeep.lock();
        let Some(before) = self.current_table() else { return };
        let mut own = before.rails[0].interface.clone();
        if own.serves.is_none() && !netdev::is_own(own.address.ip()) {
            let version = if own.address.is_ipv4() { IpVersion::V4 } else { IpVersion::V6 };
            own = netdev::resolve(own.netdev(), version).unwrap_or(own);
        }
        let mut table = Table::clone(&before);
        let found = transport::choose_rails(&self.provider, &own, &self.settings).rails;
        self.survey(&mut upkeep, &mut table, found);
        let table = self.publish(&mut upkeep, table);
        drop(upkeep);
        if table.rails == before.rails {
            return;
        }
        let rails = (0..).zip(before.rails.iter().zip(&table.rails));
        let down: Vec<u8> = rails
            .filter(|(_, (old, new))| old.is_running && !new.is_running)
            .map(|it| it.0)
            .collect();
        self.tell_in_turn(self.members(), move |connection| {
            for &rail in &down {
                connection.on_rail_down(rail, false);
            }
            connection.on_rails_changed();
        });
    }

    /// Opens those of `found` that `table` lacks, and brings the state of every rail up to date.
    fn survey(self: &Arc<Self>, upkeep: &mut Upkeep, table: &mut Table, found: Vec<Interface>) {
        let all = netdev::interfaces().unwrap_or_default();
        table.own_addresses = all.iter().map(|known| known.address.ip()).collect();
        let is_gone = |interface: &Interface| {
            let address = interface.address.ip();
            !address.is_loopback() && all.iter().all(|known| known.address.ip() != address)
        };
        for interface in found {
            let is_same = |rail: &LocalRail| match interface.serves {
                Some(_) => rail.interface.serves == interface.serves && !is_gone(&rail.interface),
                None => rail.interface.address == interface.address,
            };
            let is_replaced = |number: &usize| {
                let rail = &table.rails[*number];
                let has_its_name = rail.interface.label() == interface.label();
                match table.awaits_device(*number) {
                    true => has_its_name || is_same(rail),
                    false => has_its_name && is_gone(&rail.interface),
                }
            };
            let is_open = |number| is_same(&table.rails[number]) && !table.awaits_device(number);
            let numbers = 0..table.rails.len();
            if numbers.clone().any(is_open) || is_gone(&interface) {
                continue;
            }
            let number = numbers.clone().find(is_replaced).unwrap_or(numbers.end);
            match self.open_rail(number as u8, &interface) {
                Ok(adapter) if number == table.rails.len() => self.add_rail(table, adapter),
                Ok(adapter) => {
                    let is_new_device =
                        adapter.info().memory_owner != table.adapters[number].info().memory_owner;
                    // The program's keys are posted on rail 0 as they are, and fit no other device.
                    if number == 0 && is_new_device {
                        continue;
                    }
                    log::info!("rail {} is now at {}", interface.label(), interface.address.ip());
                    let before = &table.rails[number];
                    table.rails[number] = LocalRail {
                        megabits: before.megabits,
                        generation: before.generation + u32::from(is_new_device),
                        ..self.describe(&*adapter)
                    };
                    table.adapters[number] = adapter;
                    upkeep.join_listeners[number] = None;
                    for service in &mut upkeep.services {
                        service.listeners[number] = None;
                    }
                }
                Err(_) if upkeep.left_out.contains(&interface) => {}
                Err(error) => {
                    log::warn!("rail {} is left out: {error}", interface.name);
                    upkeep.left_out.push(interface);
                }
            }
        }
        let drained = config::drained_rails();
        for (number, (rail, adapter)) in table.rails.iter_mut().zip(&table.adapters).enumerate() {
            let Link { is_running, megabits } = adapter.link();
            let is_absent = is_gone(&rail.interface) || adapter.has_failed();
            let names = &adapter.info().rail_names;
            let use_among =
                |drained| RailUse::of(names, rail.interface.address.ip(), &self.settings, drained);
            let rail_use = use_among(&drained);
            match (use_among(&table.drained) == RailUse::Drained, rail_use == RailUse::Drained) {
                (false, true) => log::warn!("rail {} is drained", rail.interface.label()),
                (true, false) => log::warn!("rail {} is no longer drained", rail.interface.label()),
                _ => {}
            }
            rail.is_withdrawn = is_absent || rail_use != RailUse::Normal;
            rail.is_running = is_running && !is_absent;
            if is_running {
                rail.megabits = megabits;
            }
            let mut neighbours =
                all.iter().filter(|it| topology::share_a_subnet(&rail.interface, it));
            adapter.set_pinning(if neighbours.clone().next().is_none() {
                Pinning::None
            } else if number == 0 && !neighbours.all(topology::answers_for_itself) {
                // The first path must work wherever a plain connection would.
                Pinning::Joins
            } else {
                Pinning::Paths
            });
        }
        table.drained = drained;
    }

    fn open_rail(self: &Arc<Self>, number: u8, interface: &Interface) -> Result<Arc<dyn Adapter>> {
        if usize::from(number) == MAX_RAILS {
            return Err(transport::Error::new(
                Fault::NoResources,
                "there are eight already; see the setting rails",
            ));
        }
        let rails = Arc::downgrade(self);
        let observer = Arc::new(move |event| {
            if let Some(rails) = rails.upgrade() {
                rails.on_event(number, event);
            }
        });
        let Self { provider, settings, reactor, .. } = &**self;
        let adapter = transport::open_interface(provider, interface, settings, reactor, observer)?;
        match adapter.info().has_paths {
            true => Ok(adapter),
            false => Err(transport::Error::new(Fault::BadAddress, "it is iWARP")),
        }
    }

    fn add_rail(&self, table: &mut Table, adapter: Arc<dyn Adapter>) {
        table.rails.push(self.describe(&*adapter));
        table.adapters.push(adapter);
    }

    /// A rail that has just been opened, before `survey` has looked at its link.
    fn describe(&self, adapter: &dyn Adapter) -> LocalRail {
        let info = adapter.info();
        LocalRail {
            interface: info.interface.clone(),
            qualifier: 0,
            megabits: 0,
            is_on_own_device: info.memory_owner == self.ia_rail.info().memory_owner,
            is_running: false,
            is_withdrawn: false,
            generation: 0,
        }
    }

    /// Starts the listeners that `table` calls for, and makes it the current one.
    fn publish(self: &Arc<Self>, upkeep: &mut Upkeep, mut table: Table) -> Arc<Table> {
        for (number, (rail, adapter)) in table.rails.iter_mut().zip(&table.adapters).enumerate() {
            if upkeep.takes_joins && rail.qualifier == 0 && !rail.is_absent() {
                match self.listen_for_joins(&**adapter, number as u8) {
                    Ok((qualifier, listener)) => {
                        rail.qualifier = qualifier;
                        upkeep.join_listeners[number] = Some(listener);
                    }
                    Err(error) => log::warn!("{error}"),
                }
            }
        }
        for service in &mut upkeep.services {
            service.listen(&table);
        }
        let table = Arc::new(table);
        // The old table is dropped after the lock, since it may close an adapter.
        let _old = self.table.lock().replace(table.clone());
        table
    }

    fn listen_for_joins(
        self: &Arc<Self>,
        adapter: &dyn Adapter,
        rail: u8,
    ) -> Result<(u16, Listener)> {
        let rails = Arc::downgrade(self);
        let on_join: Observer<Box<dyn ConnectRequest>> = Arc::new(move |request| {
            if let Some(rails) = rails.upgrade() {
                rails.on_join(rail, request);
            }
        });
        let mut attempts = 0;
        loop {
            let qualifier =
                OWN_QUALIFIERS.start + u16::from_ne_bytes(random()?) % OWN_QUALIFIERS.len() as u16;
            match adapter.listen_for_paths(qualifier.into(), on_join.clone()) {
                Err(error) if error.fault() == Fault::InUse && attempts < 100 => attempts += 1,
                outcome => return outcome.map(|listener| (qualifier, listener)),
            }
        }
    }
}
