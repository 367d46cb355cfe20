//! Registered memory of the library's own.

use super::{Access, Domain, Memory, Region, Remote, Result, Sge};
use std::sync::atomic::{AtomicU8, Ordering::Acquire};

pub struct Scratch {
    // Deregistered before the bytes are freed.
    region: Box<dyn Region>,
    bytes: Box<[AtomicU8]>,
}

impl Scratch {
    pub fn new(domain: &dyn Domain, length: u32, access: Access) -> Result<Self> {
        let bytes: Box<[_]> = (0..length).map(|_| AtomicU8::new(0)).collect();
        // SAFETY: the bytes may change at any time, and outlive the region.
        let memory = unsafe { Memory::new(bytes.as_ptr() as u64, length.into()) };
        Ok(Self { region: domain.register(memory, access)?, bytes })
    }

    pub fn segment(&self, offset: u32, length: u32) -> Sge {
        let address = self.bytes.as_ptr() as u64;
        let key = self.region.local_key();
        Sge { address, length: self.bytes.len() as u32, key }.part(offset, length)
    }

    pub fn remote(&self) -> Remote {
        Remote { address: self.bytes.as_ptr() as u64, key: self.region.remote_key() }
    }

    pub fn read<const N: usize>(&self, offset: u32) -> [u8; N] {
        std::array::from_fn(|index| self.bytes[offset as usize + index].load(Acquire))
    }
}
