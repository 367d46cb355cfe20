//! Protection and registered memory, with one entry for each rail's device.
//!
//! A program knows a region by its keys on the adapter's own device. The other devices' keys
//! are lent to peers on request, and taken back when the region is freed.
//!
//! `dat_lmr_create` and `dat_lmr_free` need the zone's state, so no MR is registered or
//! deregistered under its lock: the driver would call the host's allocator, whose hooks call those.

use crate::{
    runtime::sync::{Mutex, RwLock},
    transport::{Access, Adapter, Domain, Error, Fault, Memory, Region, Result, Sge},
};
use std::{
    collections::{HashMap, VecDeque},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

/// The most rails that an adapter has, and so also the most paths of a connection.
pub const MAX_RAILS: usize = 8;

/// A region's rkey on each rail where it has one.
pub type RailKeys = [Option<u32>; MAX_RAILS];

/// How often a registration is repeated to get a key that no peer still holds.
const KEY_ATTEMPTS: usize = 256;
/// How many withdrawn keys of windows are kept from coming back. Each can cost a registration.
const RECENT_WINDOWS: usize = 8;

/// A connection whose peer has been told a region's keys.
pub trait RkeyHolder: Send + Sync {
    /// Has the peer forget `key`, and keeps `quarantine` until it has.
    fn revoke(&self, key: u32, quarantine: Arc<Quarantine>);
}

/// The remote keys of a freed region, by domain. Drivers reuse values, and these must not
/// come to mean another region while a peer still takes them for this one.
pub struct Quarantine(Vec<Option<u32>>);

struct Record {
    /// Tells the record from a later one with the same lkey and range.
    serial: u64,
    memory: Memory,
    access: Access,
    /// By domain. The first is always there.
    regions: Vec<Option<Box<dyn Region>>>,
    /// A key of another device has been handed out, so those registrations must stay.
    is_used_on_rails: AtomicBool,
    /// The MRs that are missing on other devices are to be registered when they are next needed.
    needs_registering: bool,
    rkey_holders: Vec<Weak<dyn RkeyHolder>>,
}

impl Record {
    fn missing_domains(&self) -> Vec<usize> {
        (0..self.regions.len()).filter(|&domain| self.regions[domain].is_none()).collect()
    }
}

#[derive(Default)]
struct State {
    domains: Vec<Arc<dyn Domain>>,
    /// For each rail, which of the domains serves it.
    rails: Vec<Option<usize>>,
    /// By local key, and the local key of each remote one.
    records: HashMap<u32, Record>,
    local_keys: HashMap<u32, u32>,
    last_serial: u64,
    quarantines: Vec<Weak<Quarantine>>,
    recent_windows: VecDeque<Arc<Quarantine>>,
}

pub struct MultiPd {
    ia_rail: Arc<dyn Domain>,
    /// Held while domains are added.
    adding_rails: Mutex<()>,
    state: RwLock<State>,
}

impl MultiPd {
    pub fn new(ia_rail: Arc<dyn Domain>) -> Self {
        Self {
            state: RwLock::new(State {
                domains: vec![ia_rail.clone()],
                rails: vec![Some(0)],
                ..State::default()
            }),
            adding_rails: Mutex::default(),
            ia_rail,
        }
    }

    /// The domain on the adapter's own port.
    pub fn ia_rail(&self) -> &Arc<dyn Domain> {
        &self.ia_rail
    }

    pub fn domain(&self, rail: u8) -> Option<Arc<dyn Domain>> {
        let state = self.state.read();
        Some(state.domains[(*state.rails.get(usize::from(rail))?)?].clone())
    }

    /// Extends the zone, and all its regions, to every rail. Only the first call does anything.
    pub fn register_on_rails(&self, rails: &[Arc<dyn Adapter>]) {
        let _adding_rails = self.adding_rails.lock();
        let known = self.state.read().rails.len();
        if known == rails.len() {
            return;
        }
        for rail in &rails[known..] {
            let owner = &rail.info().memory_owner;
            let twin = rails.iter().position(|other| other.info().memory_owner == *owner);
            let shared = twin.and_then(|twin| self.state.read().rails.get(twin).copied());
            let domain = shared.unwrap_or_else(|| self.add_domain(&**rail));
            self.state.write().rails.push(domain);
        }
        let local_keys: Vec<_> = self.state.read().records.keys().copied().collect();
        for key in local_keys {
            self.register_missing(key);
        }
    }

    /// Creates a domain on `rail`'s device, with no MRs yet, and returns its index.
    fn add_domain(&self, rail: &dyn Adapter) -> Option<usize> {
        let domain = rail.create_domain().inspect_err(|error| log::warn!("{error}")).ok()?;
        let mut state = self.state.write();
        for record in state.records.values_mut() {
            record.regions.push(None);
            record.needs_registering = true;
        }
        state.domains.push(domain);
        Some(state.domains.len() - 1)
    }

    pub fn register(self: &Arc<Self>, memory: Memory, access: Access) -> Result<Registration> {
        let ia_rail = self.register_in(0, memory, access).or_else(|error| {
            if error.fault() == Fault::NoResources && self.evict_idle_mrs() {
                self.register_in(0, memory, access)
            } else {
                Err(error)
            }
        })?;
        let (local_key, remote_key) = (ia_rail.local_key(), ia_rail.remote_key());
        let mut regions = vec![Some(ia_rail)];
        // Registering is slow, so it is done without the lock, and the zone may spread meanwhile.
        loop {
            let mut state = self.state.write();
            if regions.len() == state.domains.len() {
                state.last_serial += 1;
                let record = Record {
                    serial: state.last_serial,
                    memory,
                    access,
                    regions,
                    is_used_on_rails: false.into(),
                    needs_registering: false,
                    rkey_holders: Vec::new(),
                };
                state.records.insert(local_key, record);
                state.local_keys.insert(remote_key, local_key);
                return Ok(Registration {
                    multi_pd: self.clone(),
                    local_key,
                    remote_key,
                    is_window: false,
                });
            }
            drop(state);
            regions.push(spare(self.register_in(regions.len(), memory, access)));
        }
    }

    /// For a key that a peer may still try after it has been withdrawn.
    pub fn register_window(
        self: &Arc<Self>,
        memory: Memory,
        access: Access,
    ) -> Result<Registration> {
        let mut registration = self.register(memory, access)?;
        registration.is_window = true;
        Ok(registration)
    }

    fn register_in(
        &self,
        domain: usize,
        memory: Memory,
        access: Access,
    ) -> Result<Box<dyn Region>> {
        let target = self.state.read().domains[domain].clone();
        let mut held = Vec::new();
        while held.len() < KEY_ATTEMPTS {
            let region = target.register(memory, access)?;
            let forbids = |quarantine: Arc<Quarantine>| {
                quarantine.0.get(domain) == Some(&Some(region.remote_key()))
            };
            if !self.state.read().quarantines.iter().filter_map(Weak::upgrade).any(forbids) {
                return Ok(region);
            }
            held.push(region);
        }
        Err(Error::new(Fault::NoResources, "every key on offer is still held by a peer"))
    }

    /// Frees the locked memory of registrations that no path has used. Were there any?
    fn evict_idle_mrs(&self) -> bool {
        let mut state = self.state.write();
        let unused =
            state.records.values_mut().filter(|record| !record.is_used_on_rails.load(Relaxed));
        let mut evicted = Vec::new();
        for record in unused {
            record.needs_registering = true;
            evicted.extend(record.regions[1..].iter_mut().filter_map(Option::take));
        }
        drop(state);
        !evicted.is_empty()
    }

    /// Keeps a region's MRs on the other devices from being evicted, and then registers any that were.
    fn use_on_rails(&self, local_key: u32) {
        let state = self.state.read();
        let Some(record) = state.records.get(&local_key) else { return };
        record.is_used_on_rails.store(true, Relaxed);
        if record.needs_registering {
            drop(state);
            self.register_missing(local_key);
        }
    }

    /// Registers a region on the devices where it has no MR, if that has not been tried yet.
    ///
    /// The program may free the region meanwhile. The new MRs are then dropped, with their keys
    /// known to nobody.
    fn register_missing(&self, local_key: u32) {
        loop {
            let state = self.state.read();
            let record = state.records.get(&local_key);
            let Some(record) = record.filter(|record| record.needs_registering) else { return };
            let Record { serial, memory, access, .. } = *record;
            let missing = record.missing_domains();
            drop(state);

            let register = |&domain| spare(self.register_in(domain, memory, access));
            let mut regions: Vec<_> = missing.iter().map(register).collect();

            // Locked after `regions` was made, and so released before unused MRs are dropped.
            let mut state = self.state.write();
            let record = state.records.get_mut(&local_key);
            let Some(record) = record.filter(|record| record.serial == serial) else { return };
            if record.missing_domains() == missing {
                for (domain, region) in missing.into_iter().zip(&mut regions) {
                    record.regions[domain] = region.take();
                }
                record.needs_registering = false;
            }
        }
    }

    pub fn open_window(self: &Arc<Self>, memory: Memory, access: Access) -> Result<VirtualMw> {
        let byte = memory.part(memory.address(), 1).unwrap_or(memory);
        Ok(VirtualMw {
            alias: self.register_window(byte, Access::default())?,
            real: self.register(memory, access)?,
        })
    }

    /// The local key of the region that has this remote key, and what it is of.
    pub fn find(&self, remote_key: u32) -> Option<(u32, Memory, Access)> {
        let state = self.state.read();
        let local_key = *state.local_keys.get(&remote_key)?;
        state.records.get(&local_key).map(|record| (local_key, record.memory, record.access))
    }

    pub fn holds(&self, segment: Sge, is_written: bool) -> bool {
        self.state.read().records.get(&segment.key()).is_some_and(|record| {
            record.memory.holds(segment) && (!is_written || record.access.is_written())
        })
    }

    pub fn local_key(&self, key: u32, rail: u8) -> Option<u32> {
        self.use_on_rails(key);
        let state = self.state.read();
        let record = state.records.get(&key)?;
        Some(record.regions[(*state.rails.get(usize::from(rail))?)?].as_ref()?.local_key())
    }

    pub fn export_rkeys(&self, key: u32, holder: &Weak<dyn RkeyHolder>) -> RailKeys {
        let local_key = self.state.read().local_keys.get(&key).copied();
        if let Some(local_key) = local_key {
            self.use_on_rails(local_key);
        }
        let State { records, local_keys, rails, .. } = &mut *self.state.write();
        let Some(record) = local_keys.get(&key).and_then(|key| records.get_mut(key)) else {
            return RailKeys::default();
        };
        record.rkey_holders.retain(|known| known.strong_count() > 0 && !known.ptr_eq(holder));
        record.rkey_holders.push(holder.clone());
        std::array::from_fn(|rail| {
            Some(record.regions[(*rails.get(rail)?)?].as_ref()?.remote_key())
        })
    }
}

/// A failure on another device only takes that rail away from that region.
fn spare(region: Result<Box<dyn Region>>) -> Option<Box<dyn Region>> {
    region.inspect_err(|error| log::warn!("a region will not use one of the rails: {error}")).ok()
}

/// No rail admits access once this has been dropped.
pub struct Registration {
    multi_pd: Arc<MultiPd>,
    pub local_key: u32,
    pub remote_key: u32,
    is_window: bool,
}

impl Region for Registration {
    fn local_key(&self) -> u32 {
        self.local_key
    }

    fn remote_key(&self) -> u32 {
        self.remote_key
    }
}

/// A window of a multipath connection.
pub struct VirtualMw {
    /// It allows nothing, and lends the program a key that no other region has. Revoked first,
    /// so that the peer forgets the real keys before their quarantine ends.
    pub alias: Registration,
    pub real: Registration,
}

impl Region for VirtualMw {
    fn local_key(&self) -> u32 {
        self.real.local_key
    }

    fn remote_key(&self) -> u32 {
        self.alias.remote_key
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut state = self.multi_pd.state.write();
        state.local_keys.remove(&self.remote_key);
        let Some(Record { regions, rkey_holders, .. }) = state.records.remove(&self.local_key)
        else {
            return;
        };
        let keys = regions.iter().map(|region| region.as_ref().map(|region| region.remote_key()));
        let quarantine = Arc::new(Quarantine(keys.collect()));
        if self.is_window {
            state.recent_windows.push_front(quarantine.clone());
            state.recent_windows.truncate(RECENT_WINDOWS);
        }
        if self.is_window || !rkey_holders.is_empty() {
            state.quarantines.retain(|older| older.strong_count() > 0);
            state.quarantines.push(Arc::downgrade(&quarantine));
        }
        drop((state, regions));
        for holder in rkey_holders.iter().filter_map(Weak::upgrade) {
            holder.revoke(self.remote_key, quarantine.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::SharedQueue;

    /// Gives out the key that was freed last, as a driver's cache does.
    #[derive(Clone)]
    struct Stack(Arc<Mutex<Vec<u32>>>);

    struct Key(u32, Stack);

    impl Domain for Stack {
        fn register(&self, _: Memory, _: Access) -> Result<Box<dyn Region>> {
            Ok(Box::new(Key(self.0.lock().pop().unwrap(), self.clone())))
        }

        fn load_inline(&self, _: &[Sge], _: &mut [u8]) -> bool {
            false
        }

        fn create_shared_queue(&self, _: u32, _: u32) -> Result<Arc<dyn SharedQueue>> {
            unreachable!()
        }
    }

    impl Region for Key {
        fn local_key(&self) -> u32 {
            self.0
        }

        fn remote_key(&self) -> u32 {
            self.0
        }
    }

    impl Drop for Key {
        fn drop(&mut self) {
            self.1.0.lock().push(self.0);
        }
    }

    #[test]
    fn a_windows_key_does_not_come_straight_back() {
        let multi_pd =
            Arc::new(MultiPd::new(Arc::new(Stack(Arc::new(Mutex::new((1..99).collect()))))));
        let (memory, access) = (Memory::NOTHING, Access::default());
        let plain = || multi_pd.register(memory, access).unwrap().remote_key;
        assert_eq!(plain(), plain());
        let keys: Vec<_> =
            (0..40).map(|_| multi_pd.register_window(memory, access).unwrap().remote_key).collect();
        assert!(keys.windows(RECENT_WINDOWS + 1).all(|run| !run[1..].contains(&run[0])));
    }
}
