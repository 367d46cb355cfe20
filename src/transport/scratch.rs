//! A buffer that the library allocates and registers as an MR for its own use.

use super::{Access, Domain, Error, Fault, Memory, Region, Remote, Result, Sge};
use std::{
    alloc::{self, Layout},
    ops::Deref,
    ptr::NonNull,
    slice,
    sync::atomic::{
        AtomicU8,
        Ordering::{Acquire, Release},
    },
};

pub struct Scratch {
    // Declared first, so that the MR is deregistered before `bytes` is freed.
    region: Box<dyn Region>,
    bytes: AlignedBytes,
}

impl Scratch {
    pub fn new(domain: &dyn Domain, length: u32, access: Access) -> Result<Self> {
        let bytes = AlignedBytes::zeroed(length, domain.pinning_unit())?;
        // SAFETY: the bytes are atomics, so they may change at any time. They outlive the one MR
        // that is made from them, because `region` is dropped first.
        let memory = unsafe { Memory::new(bytes.as_ptr() as u64, bytes.len() as u64) };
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

    pub fn write(&self, offset: u32, bytes: &[u8]) {
        for (target, &byte) in self.bytes[offset as usize..][..bytes.len()].iter().zip(bytes) {
            target.store(byte, Release);
        }
    }
}

/// A block of the heap whose address and length are multiples of a unit chosen at run time.
struct AlignedBytes {
    start: NonNull<AtomicU8>,
    layout: Layout,
}

// SAFETY: it owns its block, which holds only atomics.
unsafe impl Send for AlignedBytes {}
// SAFETY: as for `Send`.
unsafe impl Sync for AlignedBytes {}

impl AlignedBytes {
    fn zeroed(length: u32, unit: usize) -> Result<Self> {
        let allocate = || {
            let layout = Layout::from_size_align(length.max(1) as usize, unit).ok()?.pad_to_align();
            // SAFETY: the size is at least 1.
            let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?.cast();
            Some(Self { start, layout })
        };
        allocate().ok_or_else(|| {
            Error::new(Fault::NoResources, format_args!("no memory for {length} bytes"))
        })
    }
}

impl Deref for AlignedBytes {
    type Target = [AtomicU8];

    fn deref(&self) -> &[AtomicU8] {
        // SAFETY: the block has this size, was zeroed, and lives as long as `self`.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.layout.size()) }
    }
}

impl Drop for AlignedBytes {
    fn drop(&mut self) {
        // SAFETY: the block was allocated with this layout, and `self` is its only owner.
        unsafe { alloc::dealloc(self.start.as_ptr().cast(), self.layout) };
    }
}
