//! A buffer that the library allocates and registers as an MR for its own use.

use super::{Access, Domain, Memory, Region, Remote, Result, Sge};
use std::sync::atomic::{AtomicU8, Ordering::Acquire};

pub struct Scratch {
    // Declared first, so that the MR is deregistered before `bytes` is freed.
    region: Box<dyn Region>,
    bytes: Box<[AtomicU8]>,
}

impl Scratch {
    pub fn new(domain: &dyn Domain, length: u32, access: Access) -> Result<Self> {
        let bytes: Box<[_]> = (0..length).map(|_| AtomicU8::new(0)).collect();
        // SAFETY: the bytes are atomics, so they may change at any time. They outlive the one MR
        // that is made from them, because `region` is dropped first.
        let memory = unsafe { Memory::new(bytes.as_ptr() as u64, length.into()) };
        Ok(Self { region: domain.register(memory, access)?, bytes })
    }

    /// An SGE for part of the buffer. It does not borrow `self`, and must not be used after `self`
    /// is dropped.
    pub fn segment(&self, offset: u32, length: u32) -> Sge {
        let address = self.bytes.as_ptr() as u64;
        let key = self.region.local_key();
        Sge { address, length: self.bytes.len() as u32, key }.part(offset, length)
    }

    /// The address and rkey by which a peer reaches the buffer.
    pub fn remote(&self) -> Remote {
        Remote { address: self.bytes.as_ptr() as u64, key: self.region.remote_key() }
    }

    pub fn read<const N: usize>(&self, offset: u32) -> [u8; N] {
        std::array::from_fn(|index| self.bytes[offset as usize + index].load(Acquire))
    }
}
