//! The memory that handles point to.
//!
//! Binaries read a handle's first word, and call through the `DAT_PROVIDER` table that it points
//! to. So a handle is the address of a cell in an arena that is never unmapped. A stale handle
//! can still be read, and a made-up one is refused by its address alone.

use super::{
    fork::PerProcess,
    pages::{self, MapFlags, MprotectFlags, ProtFlags},
    rank,
    sync::Mutex,
};
use std::{
    marker::PhantomData,
    ptr,
    sync::atomic::{
        AtomicPtr, AtomicU32, AtomicUsize,
        Ordering::{Acquire, Relaxed, Release},
    },
};

/// How many handles a process can have at once. Their cells take 128 MiB of address space.
const CAPACITY: usize = 1 << 22;
/// A freed cell is not reused until this many more have been freed, unless the arena is full.
const QUARANTINE: usize = 1 << 16;
/// The arena becomes writable in steps of this many cells, a multiple of every page size.
const STEP: usize = 1 << 12;

#[repr(C, align(32))]
struct Cell {
    provider_table: AtomicUsize,
    /// Points to a `Tagged` value that is never freed, and so to its first field.
    value: AtomicPtr<&'static Number>,
    /// In a freed cell, the address of the cell that was freed next.
    next_freed: AtomicUsize,
}

/// The queue of freed cells. A forked child starts with none and never frees its parent's, so
/// no handle that it has inherited is given out again.
#[derive(Default)]
struct Freed {
    oldest: usize,
    newest: usize,
    count: usize,
}

impl Freed {
    fn push(&mut self, handle: usize) {
        match own_cell(self.newest) {
            Some(newest) if self.count > 0 => newest.next_freed.store(handle, Relaxed),
            _ => self.oldest = handle,
        }
        self.newest = handle;
        self.count += 1;
    }

    fn pop(&mut self) -> Option<&'static Cell> {
        self.count = self.count.checked_sub(1)?;
        let cell = own_cell(self.oldest)?;
        self.oldest = cell.next_freed.load(Relaxed);
        Some(cell)
    }
}

/// A kind's number. It is atomic only so that no two of them can share an address.
struct Number(AtomicU32);

/// A kind of value that handles can name. Its address identifies the type `T`.
pub struct Kind<T>(Number, PhantomData<fn(T) -> T>);

/// A value with a record of its type.
#[repr(C)]
pub struct Tagged<T> {
    kind: &'static Number,
    pub value: T,
}

/// The number that `kind_of` returns for a handle that is not in use.
const NO_KIND: u32 = u32::MAX;
static NO_NUMBER: Number = Number(AtomicU32::new(NO_KIND));
/// What a freed cell points to.
static NOTHING: Tagged<()> = Tagged { kind: &NO_NUMBER, value: () };

static BASE: AtomicPtr<Cell> = AtomicPtr::new(ptr::null_mut());
/// How many cells have ever been given out. It grows only under the lock of `FREED`.
static USED: AtomicUsize = AtomicUsize::new(0);
/// The first cell of this process, and how many it has. The cells before are its ancestors'.
static OWN_START: AtomicPtr<Cell> = AtomicPtr::new(ptr::null_mut());
static OWN_COUNT: AtomicUsize = AtomicUsize::new(0);
static FREED: PerProcess<Mutex<rank::Leaf, Freed>> = PerProcess::new();

/// The rotation turns a misaligned handle into an index far beyond the arena.
#[inline(always)]
fn index_of(handle: usize, first: *mut Cell) -> usize {
    handle.wrapping_sub(first.addr()).rotate_right(size_of::<Cell>().ilog2())
}

/// The cell of a handle that this process has given out, be it in use or freed.
#[inline(always)]
fn own_cell(handle: usize) -> Option<&'static Cell> {
    let count = OWN_COUNT.load(Acquire);
    let start = OWN_START.load(Relaxed);
    // SAFETY: the handle is the address of one of the `count` cells from `start`, which stay mapped
    // and writable, and consist of atomics.
    (index_of(handle, start) < count).then(|| unsafe { &*ptr::with_exposed_provenance(handle) })
}

impl Cell {
    fn point_to<T>(&self, tagged: &'static Tagged<T>) {
        self.value.store(ptr::from_ref(tagged).cast_mut().cast(), Release);
    }

    /// The address of the cell's `Tagged` value, and the kind in it.
    #[inline(always)]
    fn tagged(&self) -> (*const &'static Number, &'static Number) {
        let tagged = self.value.load(Acquire);
        // SAFETY: `grow` calls `point_to` before any handle finds the cell. So this points to a
        // static `Tagged`, whose first field never changes.
        (tagged, unsafe { *tagged })
    }
}

/// Adds a cell. The caller holds the lock of `FREED`, which `dat_lmr_free` needs, so the system
/// calls bypass libc's wrappers and the host's hooks on them.
fn grow(_locked: &mut Freed) -> Option<&'static Cell> {
    let index = USED.load(Relaxed);
    if index == CAPACITY {
        return None;
    }
    if BASE.load(Relaxed).is_null() {
        let bytes = CAPACITY * size_of::<Cell>();
        // SAFETY: a new mapping, at an address that the kernel chooses, disturbs no other.
        let base = unsafe {
            pages::mmap_anonymous(ptr::null_mut(), bytes, ProtFlags::empty(), MapFlags::PRIVATE)
        };
        BASE.store(base.ok()?.cast(), Relaxed);
    }
    let added = BASE.load(Relaxed).wrapping_add(index);
    if index.is_multiple_of(STEP) {
        let access = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the range is inside the arena, whose capacity is a multiple of the step.
        unsafe { pages::mprotect(added.cast(), STEP * size_of::<Cell>(), access) }.ok()?;
    }
    // SAFETY: the cell is mapped and writable for good, and zeros are valid for its atomics.
    let cell = unsafe { &*added };
    cell.point_to(&NOTHING);
    added.expose_provenance();
    USED.store(index + 1, Release);
    let own_count = OWN_COUNT.load(Relaxed);
    if own_count == 0 {
        OWN_START.store(added, Relaxed);
    }
    OWN_COUNT.store(own_count + 1, Release);
    Some(cell)
}

impl<T: Sync + 'static> Kind<T> {
    pub const fn new(number: u32) -> Self {
        Self(Number(AtomicU32::new(number)), PhantomData)
    }

    pub fn tag(&'static self, value: T) -> Tagged<T> {
        Tagged { kind: &self.0, value }
    }

    /// The value that was given to `allocate`, if the handle is in use and of this kind.
    #[inline(always)]
    pub fn find(&'static self, handle: usize) -> Option<&'static Tagged<T>> {
        let (tagged, kind) = own_cell(handle)?.tagged();
        // SAFETY: only `self.tag` puts this address in a `Tagged`, and that one holds a `T`.
        ptr::eq(kind, &self.0).then(|| unsafe { &*tagged.cast() })
    }
}

/// Returns a handle for `tagged`, whose first word is `provider_table`.
pub fn allocate<T: Sync>(provider_table: usize, tagged: &'static Tagged<T>) -> Option<usize> {
    let mut freed = FREED.get().lock();
    let unused = if freed.count <= QUARANTINE { grow(&mut freed) } else { None };
    let cell = unused.or_else(|| freed.pop())?;
    cell.provider_table.store(provider_table, Relaxed);
    cell.point_to(tagged);
    Some(ptr::from_ref(cell).addr())
}

/// Frees a handle from `allocate`. Its first word stays, so that a call through it is refused
/// and does not crash.
pub fn free(handle: usize) {
    if let Some(cell) = own_cell(handle) {
        cell.point_to(&NOTHING);
        FREED.get().lock().push(handle);
    }
}

/// Makes all handles invalid in a forked child, which has no other thread yet.
pub fn disown_inherited() {
    OWN_COUNT.store(0, Relaxed);
}

/// Whether the handle has come from `allocate`, be it in use, freed or inherited.
pub fn contains(handle: usize) -> bool {
    let used = USED.load(Acquire);
    index_of(handle, BASE.load(Relaxed)) < used
}

/// The number of the handle's `Kind`.
pub fn kind_of(handle: usize) -> u32 {
    own_cell(handle).map_or(NO_KIND, |cell| cell.tagged().1.0.load(Relaxed))
}
