//! A protection zone across devices: one PD on each rail's device, and for each region one MR in
//! each PD. Every PZ is a `MultiPd`; until a multipath connection needs more, it has a single PD.
//!
//! A program knows a region by its lkey and rkey on the IA's own device. The rkeys on the other
//! devices are exported to peers on request, and revoked when the region is freed.
//!
//! No MR is registered or deregistered while `MultiPd::state` is locked. The driver would call the
//! process's allocator, whose hooks may call `dat_lmr_create` or `dat_lmr_free`, which need that
//! lock.

mod quarantine;

pub use quarantine::Quarantine;

use crate::{
    runtime::{
        rank,
        sync::{Mutex, RwLock},
    },
    transport::{Access, Adapter, Domain, Error, Fault, Memory, Region, Result, Scratch, Sge},
};
use quarantine::QuarantinedKeys;
use std::{
    collections::{HashMap, VecDeque},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

/// The most rails that an adapter has, and so also the most paths of a connection.
pub const MAX_RAILS: usize = 8;

/// A region's rkey on each rail where it has one.
pub type RailKeys = [Option<u32>; MAX_RAILS];

/// How often a registration is repeated to get an rkey that is not in quarantine.
const KEY_ATTEMPTS: usize = 256;
/// How many freed RMRs keep their rkeys in quarantine. Each can cost an extra registration.
const RECENT_WINDOWS: usize = 8;

/// A connection whose peer has been told a region's rkeys.
pub trait RkeyHolder: Send + Sync {
    /// Tells the peer to forget `key`, and keeps `quarantine` alive until the peer has
    /// acknowledged.
    fn revoke(&self, key: u32, quarantine: Arc<Quarantine>);
}

/// What an rkey names on the IA's own device.
pub struct KeyedRange {
    pub local_key: u32,
    pub memory: Memory,
    pub access: Access,
}

/// One region of the PZ.
struct Record {
    /// Tells the record from a later one with the same lkey and range.
    serial: u64,
    memory: Memory,
    access: Access,
    /// The region's MR in each of `State::domains`. The first is always there.
    regions: Vec<Option<Box<dyn Region>>>,
    /// An lkey or rkey of another device has been handed out, so the MRs there must not be evicted.
    is_used_on_rails: AtomicBool,
    /// Registering the MRs that are missing on other devices has not been tried yet.
    needs_registering: bool,
    /// They were evicted, and so are registered when they are next needed. Those on a new device are
    /// left to the worker that has added it.
    is_evicted: bool,
    rkey_holders: Vec<Weak<dyn RkeyHolder>>,
}

impl Record {
    fn missing_domains(&self) -> Vec<usize> {
        (0..self.regions.len()).filter(|&domain| self.regions[domain].is_none()).collect()
    }
}

/// The PZ's PD on one device.
struct DevicePd {
    /// The device's `AdapterInfo::memory_owner`.
    owner: String,
    /// `None` if it could not be created, and once the device has failed.
    domain: Option<Arc<dyn Domain>>,
}

#[derive(Default)]
struct State {
    /// One for each device that a rail has been on, beginning with the IA's own. A device that
    /// returns gets a new entry, since another thread may still be registering an MR for the old.
    domains: Vec<DevicePd>,
    /// For each rail, the index of its PD in `domains`.
    rails: Vec<usize>,
    /// The regions, by their lkey on rail 0.
    records: HashMap<u32, Record>,
    /// The lkey for each rkey, both on rail 0.
    local_keys: HashMap<u32, u32>,
    last_serial: u64,
    recent_windows: VecDeque<Arc<Quarantine>>,
}

pub struct MultiPd {
    ia_rail: Arc<dyn Domain>,
    /// The probe buffer of each rail, while a connection uses it. The lock is also held while PDs
    /// are added, so that only one thread does that.
    probe_buffers: Mutex<rank::AddingRails, [Weak<Scratch>; MAX_RAILS]>,
    quarantined: QuarantinedKeys,
    state: RwLock<rank::RegionTable, State>,
    regions_freed: AtomicU64,
}

impl MultiPd {
    /// `ia_rail` is a PD of the adapter whose `AdapterInfo::memory_owner` is `owner`.
    pub fn new(ia_rail: Arc<dyn Domain>, owner: &str) -> Self {
        Self {
            state: RwLock::new(State {
                domains: vec![DevicePd { owner: owner.to_owned(), domain: Some(ia_rail.clone()) }],
                rails: vec![0],
                ..State::default()
            }),
            probe_buffers: Mutex::default(),
            quarantined: QuarantinedKeys::default(),
            regions_freed: AtomicU64::new(0),
            ia_rail,
        }
    }

    /// The PD on the IA's own device.
    pub fn ia_rail(&self) -> &Arc<dyn Domain> {
        &self.ia_rail
    }

    /// The PD for QPs of `adapter`, which is that of `rail`.
    pub fn domain(&self, rail: u8, adapter: &dyn Adapter) -> Result<Arc<dyn Domain>> {
        self.domain_if(rail, |pd| pd.owner == adapter.info().memory_owner)
    }

    fn domain_if(&self, rail: u8, fits: impl Fn(&DevicePd) -> bool) -> Result<Arc<dyn Domain>> {
        let state = self.state.read();
        let pd = state.rails.get(usize::from(rail)).map(|&index| &state.domains[index]);
        pd.filter(|pd| fits(pd)).and_then(|pd| pd.domain.clone()).ok_or_else(not_on_rail)
    }

    /// The buffer on `rail` that the PZ's connections share for placement reads and trials. Its
    /// contents mean nothing.
    pub fn probe_buffer(&self, rail: u8, length: u32) -> Result<Arc<Scratch>> {
        let mut buffers = self.probe_buffers.lock();
        if let Some(buffer) = buffers[usize::from(rail)].upgrade() {
            return Ok(buffer);
        }
        let access = Access {
            local_write: true,
            remote_read: true,
            remote_write: true,
            remote_atomic: false,
        };
        let buffer = Arc::new(Scratch::new(&*self.domain_if(rail, |_| true)?, length, access)?);
        buffers[usize::from(rail)] = Arc::downgrade(&buffer);
        Ok(buffer)
    }

    /// Creates a PD on every device of `rails` that is new, and registers every region there. What
    /// the PZ has on a device that has failed is freed.
    pub fn register_on_rails(&self, rails: &[Arc<dyn Adapter>]) {
        let mut probe_buffers = self.probe_buffers.lock();
        let mut has_new_device = false;
        for (number, rail) in rails.iter().enumerate() {
            let state = self.state.read();
            let known = state.domains.iter().position(|pd| pd.owner == rail.info().memory_owner);
            let current = state.rails.get(number).copied();
            let is_freed = known.is_some_and(|index| state.domains[index].domain.is_none());
            drop(state);
            if rail.has_failed() {
                known.into_iter().for_each(|index| self.free_domain(index));
            }
            // The caller's list may be older than one that has already replaced this device.
            if current.is_some() && (current == known || is_freed || rail.has_failed()) {
                continue;
            }
            has_new_device |= known.is_none();
            let index = known.unwrap_or_else(|| self.add_domain(&**rail));
            let mut state = self.state.write();
            match state.rails.get_mut(number) {
                Some(slot) => *slot = index,
                None => state.rails.push(index),
            }
            self.regions_freed.fetch_add(1, Relaxed);
            let is_unused = |index: &usize| !state.rails.contains(index);
            let replaced = current.filter(is_unused);
            drop(state);
            probe_buffers[number] = Weak::new();
            replaced.into_iter().for_each(|index| self.free_domain(index));
        }
        if has_new_device {
            let local_keys: Vec<_> = self.state.read().records.keys().copied().collect();
            for key in local_keys {
                self.register_missing(key);
            }
        }
    }

    /// Creates a PD on `rail`'s device, with no MRs yet, and returns its index.
    fn add_domain(&self, rail: &dyn Adapter) -> usize {
        let domain = rail.create_domain().inspect_err(|error| log::warn!("{error}")).ok();
        let owner = rail.info().memory_owner.clone();
        let mut state = self.state.write();
        for record in state.records.values_mut() {
            record.regions.push(None);
            record.needs_registering = true;
        }
        state.domains.push(DevicePd { owner, domain });
        state.domains.len() - 1
    }

    /// Frees a PD and its MRs, unless it is that on the IA's own device.
    fn free_domain(&self, index: usize) {
        let mut state = self.state.write();
        let Some(domain) = state.domains[index].domain.take_if(|_| index > 0) else { return };
        let regions: Vec<_> =
            state.records.values_mut().filter_map(|it| it.regions[index].take()).collect();
        drop(state);
        drop((regions, domain));
    }

    /// Registers a region in every PD. Only a failure on the IA's own device is an error.
    pub fn register(self: &Arc<Self>, memory: Memory, access: Access) -> Result<Registration> {
        let first_mr = self.register_in(0, memory, access).or_else(|error| {
            if error.fault() == Fault::NoResources && self.evict_idle_mrs() {
                self.register_in(0, memory, access)
            } else {
                Err(error)
            }
        })?;
        let local_key = first_mr.local_key();
        let remote_key = first_mr.remote_key();
        let mut regions = vec![Some(first_mr)];
        // MRs are registered without the lock, so another thread may add PDs meanwhile. Go on until
        // there is an entry for each.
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
                    is_evicted: false,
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
            regions.push(self.register_on_other_device(regions.len(), memory, access));
        }
    }

    /// Registers a region for an RMR. A peer may still try its rkey after the RMR is unbound, so
    /// the rkey is not reused soon.
    pub fn register_window(
        self: &Arc<Self>,
        memory: Memory,
        access: Access,
    ) -> Result<Registration> {
        let mut registration = self.register(memory, access)?;
        registration.is_window = true;
        Ok(registration)
    }

    /// Registers one MR whose rkey is not in quarantine. Unsuitable MRs are held until then, so
    /// that the driver does not hand out their rkeys again.
    fn register_in(
        &self,
        domain: usize,
        memory: Memory,
        access: Access,
    ) -> Result<Box<dyn Region>> {
        let target = self.state.read().domains[domain].domain.clone().ok_or_else(not_on_rail)?;
        let mut held = Vec::new();
        while held.len() < KEY_ATTEMPTS {
            let region = target.register(memory, access)?;
            if !self.quarantined.contains(domain, region.remote_key()) {
                return Ok(region);
            }
            held.push(region);
        }
        Err(Error::new(Fault::NoResources, "every rkey that the driver offers is in quarantine"))
    }

    /// A failure is only logged, and the region then goes without that device's rails.
    fn register_on_other_device(
        &self,
        domain: usize,
        memory: Memory,
        access: Access,
    ) -> Option<Box<dyn Region>> {
        self.state.read().domains[domain].domain.as_ref()?;
        let region = self.register_in(domain, memory, access);
        region
            .inspect_err(|error| log::warn!("a region will not use one of the rails: {error}"))
            .ok()
    }

    /// Deregisters the MRs on other devices that no path has used, to free locked memory. Returns
    /// whether there were any.
    fn evict_idle_mrs(&self) -> bool {
        let mut state = self.state.write();
        let unused =
            state.records.values_mut().filter(|record| !record.is_used_on_rails.load(Relaxed));
        let mut evicted = Vec::new();
        for record in unused {
            record.needs_registering = true;
            record.is_evicted = true;
            evicted.extend(record.regions[1..].iter_mut().filter_map(Option::take));
        }
        drop(state);
        !evicted.is_empty()
    }

    /// Keeps a region's MRs on the other devices from being evicted, and then registers any that
    /// were.
    fn use_on_rails(&self, local_key: u32) {
        let state = self.state.read();
        let Some(record) = state.records.get(&local_key) else { return };
        record.is_used_on_rails.store(true, Relaxed);
        if record.is_evicted {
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

            let register = |&domain| self.register_on_other_device(domain, memory, access);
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
                record.is_evicted = false;
            }
        }
    }

    /// Registers the two regions that stand in for a memory window on a multipath connection.
    pub fn open_window(self: &Arc<Self>, memory: Memory, access: Access) -> Result<VirtualMw> {
        let byte = memory.part(memory.address(), 1).unwrap_or(memory);
        Ok(VirtualMw {
            alias: self.register_window(byte, Access::default())?,
            real: self.register(memory, access)?,
        })
    }

    /// The region that has this rkey.
    pub fn find(&self, remote_key: u32) -> Option<KeyedRange> {
        let state = self.state.read();
        let local_key = *state.local_keys.get(&remote_key)?;
        state.records.get(&local_key).map(|&Record { memory, access, .. }| KeyedRange {
            local_key,
            memory,
            access,
        })
    }

    /// Whether the segment's lkey names a region that contains it, and that allows local writes if
    /// `is_written`.
    pub fn holds(&self, segment: Sge, is_written: bool) -> bool {
        self.state.read().records.get(&segment.key()).is_some_and(|record| {
            record.memory.holds(segment) && (!is_written || record.access.is_written())
        })
    }

    /// A count that changes whenever an earlier result of `local_key` may have become wrong.
    #[inline]
    pub fn regions_freed(&self) -> u64 {
        self.regions_freed.load(Relaxed)
    }

    /// Translates an lkey of rail 0 into that of the same region on `rail`.
    pub fn local_key(&self, key: u32, rail: u8) -> Option<u32> {
        self.use_on_rails(key);
        let state = self.state.read();
        let record = state.records.get(&key)?;
        Some(record.regions[*state.rails.get(usize::from(rail))?].as_ref()?.local_key())
    }

    /// A region's rkey on each rail, given that on rail 0. `holder` is told when the region is
    /// freed.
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
        std::array::from_fn(|rail| Some(record.regions[*rails.get(rail)?].as_ref()?.remote_key()))
    }
}

fn not_on_rail() -> Error {
    Error::new(Fault::NoResources, "the PZ is not on that rail")
}

/// A registered region, with its keys on rail 0. Dropping it deregisters its MR on every device,
/// and revokes the rkeys that were exported.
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

/// What stands in for a memory window on a multipath connection; see `multipath/engine/rmrs.rs`.
pub struct VirtualMw {
    /// An MR with no access rights, which gives the program an rkey that no other region has. It is
    /// dropped first, so that the peer forgets the real rkeys before their quarantine ends.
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
        self.multi_pd.regions_freed.fetch_add(1, Relaxed);
        let Some(Record { regions, rkey_holders, .. }) = state.records.remove(&self.local_key)
        else {
            return;
        };
        let keys = regions.iter().enumerate();
        let keys =
            keys.filter_map(|(domain, region)| Some((domain, region.as_ref()?.remote_key())));
        let is_known = self.is_window || !rkey_holders.is_empty();
        let quarantine = is_known.then(|| self.multi_pd.quarantined.add(keys.collect()));
        if self.is_window {
            state.recent_windows.extend(quarantine.clone());
            let excess = state.recent_windows.len().saturating_sub(RECENT_WINDOWS);
            state.recent_windows.drain(..excess);
        }
        // The lock goes first: no MR is deregistered under it.
        drop(state);
        drop(regions);
        let Some(quarantine) = quarantine else { return };
        for holder in rkey_holders.iter().filter_map(Weak::upgrade) {
            holder.revoke(self.remote_key, quarantine.clone());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::SharedQueue;

    /// A PD that gives out the key that was freed last, as a driver's cache does.
    #[derive(Clone)]
    struct Stack(Arc<Mutex<rank::Leaf, Vec<u32>>>);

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
    fn an_rmr_rkey_is_not_reused_soon() {
        let multi_pd = Arc::new(MultiPd::new(
            Arc::new(Stack(Arc::new(Mutex::new((1..99).collect())))),
            "stack",
        ));
        let memory = Memory::NOTHING;
        let access = Access::default();
        let plain = || multi_pd.register(memory, access).unwrap().remote_key;
        assert_eq!(plain(), plain());
        let keys: Vec<_> =
            (0..40).map(|_| multi_pd.register_window(memory, access).unwrap().remote_key).collect();
        assert!(keys.windows(RECENT_WINDOWS + 1).all(|run| !run[1..].contains(&run[0])));
    }
}
