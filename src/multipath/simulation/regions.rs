//! One side's registered memory: LMRs and RMRs, with a key of their own on each rail.
//!
//! A region's key on rail 0 is the one that programs use, and comes back when the region is
//! registered again. Its other keys do not.

use crate::memory::RailKeys;
use std::ops::Range;

const fn key_of(index: u32) -> u32 {
    index << 4
}

/// The region of the program's own buffers.
pub const BUFFERS: u32 = key_of(0);
/// Buffers that the other devices could not register.
pub const IA_RAIL_BUFFERS: u32 = key_of(1);
/// A region that can be neither written by the peer nor filled by a read.
pub const READ_ONLY: u32 = key_of(2);
/// A target that the other devices could not register.
pub const IA_RAIL_TARGET: u32 = key_of(3);
/// The rkeys of RDMA targets that are freed and registered again.
pub const TARGETS: [u32; 2] = [key_of(4), key_of(5)];
/// The memory that RMRs are bound to.
pub const BOUND: u32 = key_of(6);
pub const WRONG_KEY: u32 = key_of(0xFFF);

/// The addresses of one of the regions above. They lie far apart.
pub fn addresses(key: u32) -> Range<u64> {
    let start = u64::from(key + 16) << 36;
    start..start + (1 << 34)
}

struct Region {
    addresses: Range<u64>,
    is_writable: bool,
    is_on_every_rail: bool,
    is_registered: bool,
    /// The peer has been told the region's rkeys, and must be told when it is freed.
    is_exported: bool,
    generation: u32,
}

pub struct Regions {
    all: Vec<Region>,
    /// How many rails the regions are registered on.
    pub rails: usize,
}

impl Regions {
    pub fn new() -> Self {
        let mut regions = Self { all: Vec::new(), rails: 0 };
        for key in (BUFFERS..=BOUND).step_by(key_of(1) as usize) {
            regions.add(addresses(key));
            let region = regions.all.last_mut().unwrap();
            region.is_writable = key != READ_ONLY;
            region.is_on_every_rail = key != IA_RAIL_BUFFERS && key != IA_RAIL_TARGET;
        }
        regions
    }

    /// Returns the new region's key.
    pub fn add(&mut self, addresses: Range<u64>) -> u32 {
        self.all.push(Region {
            addresses,
            is_writable: true,
            is_on_every_rail: true,
            is_registered: true,
            is_exported: false,
            generation: 0,
        });
        key_of(self.all.len() as u32 - 1)
    }

    fn index(key: u32) -> usize {
        (key >> 4 & 0xFFF) as usize
    }

    pub fn is_registered(&self, key: u32) -> bool {
        self.key_on(key, 0).is_some()
    }

    /// Frees a region, and returns whether the peer holds its rkeys.
    pub fn free(&mut self, key: u32) -> bool {
        let region = &mut self.all[Self::index(key)];
        region.is_registered = false;
        std::mem::take(&mut region.is_exported)
    }

    pub fn register_again(&mut self, key: u32) {
        let region = &mut self.all[Self::index(key)];
        region.is_registered = true;
        region.generation += 1;
    }

    pub fn key_on(&self, key: u32, rail: usize) -> Option<u32> {
        let region = self.all.get(Self::index(key)).filter(|region| region.is_registered)?;
        let ia_rail_key = key_of(Self::index(key) as u32);
        match rail {
            0 => Some(ia_rail_key),
            _ => (region.is_on_every_rail && rail < self.rails)
                .then_some(region.generation << 16 | ia_rail_key | rail as u32),
        }
    }

    pub fn export_rkeys(&mut self, key: u32) -> RailKeys {
        if self.is_registered(key) {
            self.all[Self::index(key)].is_exported = true;
        }
        std::array::from_fn(|rail| self.key_on(key, rail))
    }

    /// The protection check that the device on `rail` makes.
    pub fn admits(&self, key: u32, rail: usize, addresses: Range<u64>, is_written: bool) -> bool {
        self.key_on(key, rail) == Some(key) && {
            let region = &self.all[Self::index(key)];
            region.addresses.start <= addresses.start
                && addresses.end <= region.addresses.end
                && (region.is_writable || !is_written)
        }
    }
}
