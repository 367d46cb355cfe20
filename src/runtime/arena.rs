//! The memory that handles point to.
//!
//! Binaries read a handle's first word, and call through the `DAT_PROVIDER` table that it points
//! to. So a handle is the address of a cell in an arena that is never unmapped. A stale handle
//! can still be read, and a made-up one is refused by its address alone.

use super::{fork::PerProcess, rank, sync::Mutex};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use std::{
    ptr,
    sync::atomic::{
        AtomicPtr, AtomicU32, AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
};

/// How many handles a process can have at once. Their cells take 64 MiB of address space.
const CAPACITY: usize = 1 << 22;
/// A freed cell is not reused until this many more have been freed, unless the arena is full.
const QUARANTINE: usize = 1 << 16;
/// The arena becomes writable in steps of this many cells, a multiple of every page size.
const STEP: usize = 1 << 12;
/// What a freed cell holds in place of an object's number.
pub const NO_OBJECT: u32 = u32::MAX;

#[repr(C, align(16))]
struct Cell {
    provider_table: AtomicUsize,
    object: AtomicU32,
    /// In a freed cell, the index of the cell that was freed next.
    next_freed: AtomicU32,
}

/// The queue of freed cells. A forked child starts with none and never frees its parent's, so
/// no handle that it has inherited is given out again.
#[derive(Default)]
struct Freed {
    oldest: usize,
    newest: usize,
    count: usize,
}

static BASE: AtomicPtr<Cell> = AtomicPtr::new(ptr::null_mut());
/// How many cells have ever been given out. It grows only under the lock of `FREED`.
static USED: AtomicUsize = AtomicUsize::new(0);
static FREED: PerProcess<Mutex<rank::Leaf, Freed>> = PerProcess::new();

#[inline]
fn cell(index: usize) -> Option<&'static Cell> {
    // SAFETY: the first `USED` cells stay mapped and writable, and consist of atomics.
    (index < USED.load(Acquire)).then(|| unsafe { &*BASE.load(Relaxed).add(index) })
}

/// The rotation turns a misaligned handle into an index far beyond the arena.
#[inline]
fn index_of(handle: usize) -> usize {
    handle.wrapping_sub(BASE.load(Relaxed) as usize).rotate_right(size_of::<Cell>().ilog2())
}

/// Adds a cell and returns its index. The caller holds the lock of `FREED`, which `dat_lmr_free`
/// needs, so the system calls bypass libc's wrappers and the host's hooks on them.
fn grow(_locked: &mut Freed) -> Option<usize> {
    let index = USED.load(Relaxed);
    if index == CAPACITY {
        return None;
    }
    if BASE.load(Relaxed).is_null() {
        let bytes = CAPACITY * size_of::<Cell>();
        // SAFETY: a new mapping, at an address that the kernel chooses, disturbs no other.
        let base = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), bytes, ProtFlags::empty(), MapFlags::PRIVATE)
        };
        BASE.store(base.ok()?.cast(), Relaxed);
    }
    if index.is_multiple_of(STEP) {
        let start = BASE.load(Relaxed).wrapping_add(index).cast();
        let access = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the range is inside the arena, whose capacity is a multiple of the step.
        unsafe { mm::mprotect(start, STEP * size_of::<Cell>(), access) }.ok()?;
    }
    USED.store(index + 1, Release);
    Some(index)
}

impl Freed {
    fn pop(&mut self) -> Option<usize> {
        self.count = self.count.checked_sub(1)?;
        let index = self.oldest;
        self.oldest = cell(index)?.next_freed.load(Relaxed) as usize;
        Some(index)
    }
}

/// Returns a handle for the object with this number, whose first word is `provider_table`.
pub fn allocate(provider_table: usize, object: u32) -> Option<usize> {
    let mut freed = FREED.get().lock();
    let unused = if freed.count <= QUARANTINE { grow(&mut freed) } else { None };
    let cell = cell(unused.or_else(|| freed.pop())?)?;
    cell.provider_table.store(provider_table, Relaxed);
    cell.object.store(object, Relaxed);
    Some(ptr::from_ref(cell).expose_provenance())
}

/// Frees a handle from `allocate`. Its first word stays, so that a call through it is refused
/// and does not crash.
pub fn free(handle: usize) {
    let mut freed = FREED.get().lock();
    let index = index_of(handle);
    let Some(own) = cell(index) else { return };
    own.object.store(NO_OBJECT, Relaxed);
    match cell(freed.newest) {
        Some(newest) if freed.count > 0 => newest.next_freed.store(index as u32, Relaxed),
        _ => freed.oldest = index,
    }
    freed.newest = index;
    freed.count += 1;
}

/// Whether the handle has come from `allocate`, be it in use or freed.
pub fn contains(handle: usize) -> bool {
    cell(index_of(handle)).is_some()
}

/// The object's number that was given to `allocate`, or `NO_OBJECT` if the handle is not in use.
#[inline]
pub fn object_of(handle: usize) -> u32 {
    cell(index_of(handle)).map_or(NO_OBJECT, |cell| cell.object.load(Relaxed))
}
