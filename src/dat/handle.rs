//! Handles, and the tables that they index.
//!
//! A handle is a cell of the `arena`, which holds its object's kind and the index of its slot.
//! A slot is never freed, and its lock is the object's lock. So one lock both proves a
//! handle live and keeps it so: no race between a free and a use can reach freed memory.

use super::{Error, Result};
use crate::{
    runtime::{
        arena,
        fork::LeakedOnce,
        rank,
        sync::{MappedMutexGuard, Mutex, MutexGuard},
    },
    spec::*,
};
use std::{
    marker::PhantomData,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

/// An object's number is its kind, above this many bits of its slot's index.
const INDEX_BITS: u32 = 22;
const CAPACITY: usize = 1 << INDEX_BITS;
const CHUNK: usize = 256;

/// A locked object, or a part of one.
pub type Locked<T, Part = T> = MappedMutexGuard<'static, <T as Object>::Rank, Part>;

/// The IA that an object belongs to, as far as the tables need to know it.
pub trait Owner {
    /// Counts the creation or the freeing of an object.
    fn note(&self, kind: DAT_HANDLE_TYPE, is_freed: bool);
}

pub trait Object: Send + Sized + 'static {
    type Owner: Owner;
    type Rank: rank::Rank;

    const KIND: DAT_HANDLE_TYPE;
    const NAME: &'static str;
    /// The error subtype for a bad handle of this kind, unless the call has a more specific one.
    const INVALID: DAT_RETURN_SUBTYPE;

    fn table() -> &'static Table<Self>;
    fn ia(&self) -> &Arc<Self::Owner>;
}

struct Entry<T> {
    handle: usize,
    context: u64,
    object: T,
}

/// Aligned so that threads on neighbouring objects share no cache line.
#[repr(align(64))]
struct Slot<T: Object> {
    entry: Mutex<T::Rank, Option<Entry<T>>>,
    /// The address of the `Owner` of the slot's latest object, so that `all_of` need not lock the
    /// objects of other IAs.
    owner: AtomicUsize,
}

pub struct Table<T: Object> {
    chunks: [LeakedOnce<[Slot<T>; CHUNK]>; CAPACITY / CHUNK],
    free_list: LeakedOnce<Mutex<rank::Leaf, FreeList>>,
}

#[derive(Default)]
struct FreeList {
    /// The indices of the slots that are empty again.
    freed: Vec<usize>,
    slots_used: usize,
}

impl<T: Object> Table<T> {
    pub const fn new() -> Self {
        Self {
            chunks: [const { LeakedOnce::new() }; CAPACITY / CHUNK],
            free_list: LeakedOnce::new(),
        }
    }

    /// The number of the object in the first slot.
    const FIRST_NUMBER: u32 = {
        assert!(T::KIND < arena::NO_OBJECT >> INDEX_BITS, "a freed handle must match no kind");
        T::KIND << INDEX_BITS
    };

    /// The index of a handle's slot. It is beyond the table if the handle is not of this kind.
    #[inline]
    fn index_of(handle: usize) -> usize {
        arena::object_of(handle).wrapping_sub(Self::FIRST_NUMBER) as usize
    }

    #[inline]
    fn slot(&self, handle: usize) -> Option<&Slot<T>> {
        let index = Self::index_of(handle);
        Some(&self.chunks.get(index / CHUNK)?.get()?[index % CHUNK])
    }

    fn free_list(&self) -> MutexGuard<'static, rank::Leaf, FreeList> {
        self.free_list.get_or_init(Box::default).lock()
    }

    /// Empties the table in a forked child, so that all of the parent's handles become invalid.
    pub fn forget(&self) {
        self.free_list.forget();
        _ = self.chunks.iter().all(LeakedOnce::forget);
    }

    /// Returns a new handle that names an empty slot.
    fn reserve(&self, provider_table: usize) -> Option<usize> {
        let index = self.reserve_slot()?;
        let handle = arena::allocate(provider_table, Self::FIRST_NUMBER + index as u32);
        if handle.is_none() {
            self.free_list().freed.push(index);
        }
        handle
    }

    /// Undoes `reserve`.
    fn release(&self, handle: usize) {
        let index = Self::index_of(handle);
        arena::free(handle);
        self.free_list().freed.push(index);
    }

    fn reserve_slot(&self) -> Option<usize> {
        let mut free_list = self.free_list();
        if let Some(index) = free_list.freed.pop() {
            return Some(index);
        }
        let index = free_list.slots_used;
        let chunk = self.chunks.get(index / CHUNK)?;
        if chunk.get().is_none() {
            // Built on the heap: the caller's stack may be small.
            let slots: Box<[_]> = (0..CHUNK)
                .map(|_| Slot { entry: Mutex::new(None), owner: AtomicUsize::new(0) })
                .collect();
            let slots = slots.try_into().ok()?;
            chunk.get_or_init(|| slots);
        }
        free_list.slots_used += 1;
        Some(index)
    }
}

/// The kind of object that a handle names. This does not prove that the object is live.
pub fn claimed_kind(handle: DAT_HANDLE) -> DAT_HANDLE_TYPE {
    arena::object_of(handle as usize) >> INDEX_BITS
}

/// A handle without its type, for a module that lies below the object's own.
#[derive(Clone, Copy, PartialEq)]
pub struct UntypedHandle(usize);

impl UntypedHandle {
    pub fn raw(self) -> DAT_HANDLE {
        self.0 as DAT_HANDLE
    }

    pub fn typed<T>(self) -> Handle<T> {
        Handle(self.0, PhantomData)
    }
}

/// A handle to a `T`. It may be stale or arbitrary, and is validated each time it is locked.
pub struct Handle<T>(usize, PhantomData<fn() -> T>);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> PartialEq for Handle<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T: Object> Handle<T> {
    pub const NULL: Self = Self(0, PhantomData);

    #[inline]
    pub fn from_raw(raw: DAT_HANDLE) -> Self {
        Self(raw as usize, PhantomData)
    }

    /// `None` for a null handle.
    pub fn optional(raw: DAT_HANDLE) -> Option<Self> {
        (!raw.is_null()).then(|| Self::from_raw(raw))
    }

    #[inline]
    pub fn raw(self) -> DAT_HANDLE {
        self.0 as DAT_HANDLE
    }

    pub fn untyped(self) -> UntypedHandle {
        UntypedHandle(self.0)
    }

    /// Creates an object. Its slot is locked while `build` runs, so a thread that learns the handle
    /// early blocks until the object is in place.
    pub fn create(provider_table: usize, build: impl FnOnce(Self) -> Result<T>) -> Result<Self> {
        let table = T::table();
        let (handle, slot) = table
            .reserve(provider_table)
            .and_then(|handle| Some((handle, table.slot(handle)?)))
            .ok_or_else(|| {
                error!(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY, "too many {}s", T::NAME)
            })?;
        let mut entry = slot.entry.lock();
        let object = build(Self(handle, PhantomData)).inspect_err(|_| table.release(handle))?;
        object.ia().note(T::KIND, false);
        slot.owner.store(Arc::as_ptr(object.ia()) as usize, Relaxed);
        *entry = Some(Entry { handle, context: 0, object });
        Ok(Self(handle, PhantomData))
    }

    #[inline]
    fn entry(self) -> Option<Locked<T, Entry<T>>> {
        let slot = T::table().slot(self.0)?.entry.lock();
        MutexGuard::try_map(slot, |slot| slot.as_mut().filter(|entry| entry.handle == self.0)).ok()
    }

    /// Locks the object, or returns `None` if the handle is not live.
    #[inline]
    pub fn find(self) -> Option<Locked<T>> {
        Some(MappedMutexGuard::map(self.entry()?, |entry| &mut entry.object))
    }

    #[inline]
    pub fn lock(self) -> Result<Locked<T>> {
        self.lock_as(T::INVALID)
    }

    #[inline]
    pub fn lock_as(self, subtype: DAT_RETURN_SUBTYPE) -> Result<Locked<T>> {
        self.find().ok_or_else(|| self.invalid(subtype))
    }

    /// Calls `act` on the consumer context, as in `dat_set_consumer_context`.
    pub fn with_context<R>(self, act: impl FnOnce(&mut u64) -> R) -> Result<R> {
        let mut entry = self.entry().ok_or_else(|| self.invalid(DAT_NO_SUBTYPE))?;
        Ok(act(&mut entry.context))
    }

    /// Removes the object from its table if `prepare` succeeds. The object is returned so that the
    /// caller drops it after its lock has been released.
    pub fn remove_if(self, prepare: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
        let invalid = || self.invalid(T::INVALID);
        let mut slot = T::table().slot(self.0).ok_or_else(invalid)?.entry.lock();
        let entry = slot.as_mut().filter(|entry| entry.handle == self.0).ok_or_else(invalid)?;
        prepare(&mut entry.object)?;
        entry.object.ia().note(T::KIND, true);
        T::table().release(self.0);
        slot.take().map(|entry| entry.object).ok_or_else(invalid)
    }

    pub fn remove(self) -> Option<T> {
        self.remove_if(|_| Ok(())).ok()
    }

    /// The objects of this kind that belong to `ia`.
    pub fn all_of(ia: &Arc<T::Owner>) -> Vec<Self> {
        let slots = T::table().chunks.iter().map_while(LeakedOnce::get).flatten();
        let belonging = |slot: &Slot<T>| {
            let slot = slot.entry.lock();
            let entry = slot.as_ref().filter(|entry| Arc::ptr_eq(entry.object.ia(), ia))?;
            Some(Self(entry.handle, PhantomData))
        };
        slots
            .filter(|slot| slot.owner.load(Relaxed) == Arc::as_ptr(ia) as usize)
            .filter_map(belonging)
            .collect()
    }

    #[cold]
    fn invalid(self, subtype: DAT_RETURN_SUBTYPE) -> Error {
        error!(DAT_INVALID_HANDLE, subtype, "{:#x} is not a live {} handle", self.0, T::NAME)
    }
}

/// Counts the objects that depend on one, and so keep it from being freed.
#[derive(Default)]
pub struct Users(Arc<()>);

impl Users {
    pub fn add<T>(&self, handle: Handle<T>) -> Use<T> {
        Use { handle, _count: self.0.clone() }
    }

    pub fn count(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}

/// One of an object's `Users`.
pub struct Use<T> {
    pub handle: Handle<T>,
    _count: Arc<()>,
}

impl<T: Object> Use<T> {
    pub fn raw_or_null(of: Option<&Self>) -> DAT_HANDLE {
        of.map_or(Handle::NULL, |used| used.handle).raw()
    }
}
