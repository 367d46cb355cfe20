//! Handles, and the tables of the objects that they name.
//!
//! A handle is a cell of the `arena`, which points to the object's slot.
//! A slot is never freed, and its lock is the object's lock. So one lock both proves a
//! handle live and keeps it so: no race between a free and a use can reach freed memory.

use super::{Error, Result};
use crate::{
    runtime::{
        arena::{self, Kind, Tagged},
        fork::PerProcess,
        rank,
        slot::{self, Occupied},
        sync::Mutex,
    },
    spec::*,
};
use std::{
    marker::PhantomData,
    num::NonZeroUsize,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

pub type Locked<T> = Occupied<'static, <T as Object>::Rank, T>;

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

struct Slot<T: Object> {
    /// The key is the handle.
    object: slot::Slot<T::Rank, T>,
    /// The consumer context. It changes under the object's lock.
    context: AtomicU64,
    /// The address of the `Owner` of the slot's latest object, so that `all_of` need not lock the
    /// objects of other IAs.
    owner: AtomicUsize,
}

/// Aligned so that threads on neighbouring objects share no cache line.
#[repr(align(64))]
struct Aligned<T>(T);

pub struct Table<T: Object> {
    kind: Kind<Slot<T>>,
    slots: PerProcess<Mutex<rank::Leaf, Slots<T>>>,
}

struct Slots<T: Object> {
    all: Vec<&'static Tagged<Slot<T>>>,
    empty: Vec<&'static Tagged<Slot<T>>>,
}

impl<T: Object> Default for Slots<T> {
    fn default() -> Self {
        Self { all: Vec::new(), empty: Vec::new() }
    }
}

impl<T: Object> Table<T> {
    pub const fn new() -> Self {
        Self { kind: Kind::new(T::KIND), slots: PerProcess::new() }
    }

    /// Returns a new handle that names an empty slot.
    fn reserve(&'static self, provider_table: usize) -> Option<usize> {
        let mut slots = self.slots.get().lock();
        let slot = slots.empty.pop().unwrap_or_else(|| {
            let slot = Slot {
                object: slot::Slot::new(),
                context: AtomicU64::new(0),
                owner: AtomicUsize::new(0),
            };
            let slot = &Box::leak(Box::new(Aligned(self.kind.tag(slot)))).0;
            slots.all.push(slot);
            slot
        });
        drop(slots);
        let handle = arena::allocate(provider_table, slot);
        if handle.is_none() {
            self.slots.get().lock().empty.push(slot);
        }
        handle
    }

    /// Undoes `reserve`.
    fn release(&'static self, handle: usize) {
        let slot = self.kind.find(handle);
        arena::free(handle);
        self.slots.get().lock().empty.extend(slot);
    }
}

/// The kind of object that a handle names. This does not prove that the object is live.
pub fn claimed_kind(handle: DAT_HANDLE) -> DAT_HANDLE_TYPE {
    arena::kind_of(handle as usize)
}

/// A handle without its type, for a module that lies below the object's own.
#[derive(Clone, Copy, PartialEq)]
pub struct UntypedHandle(usize);

impl UntypedHandle {
    pub const NULL: Self = Self(0);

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
        let handle = Self(table.reserve(provider_table).unwrap_or(0), PhantomData);
        let (slot, key) = handle.slot().ok_or_else(|| {
            error!(DAT_INSUFFICIENT_RESOURCES, DAT_RESOURCE_MEMORY, "too many {}s", T::NAME)
        })?;
        slot.object.fill(key, || -> Result<T> {
            let object = build(handle).inspect_err(|_| table.release(handle.0))?;
            object.ia().note(T::KIND, false);
            slot.owner.store(Arc::as_ptr(object.ia()) as usize, Relaxed);
            slot.context.store(0, Relaxed);
            Ok(object)
        })?;
        Ok(handle)
    }

    /// The slot that the handle names, and the key under which its object must be there.
    #[inline(always)]
    fn slot(self) -> Option<(&'static Slot<T>, NonZeroUsize)> {
        let key = NonZeroUsize::new(self.0)?;
        Some((&T::table().kind.find(self.0)?.value, key))
    }

    /// Locks the object, or returns `None` if the handle is not live.
    #[inline]
    pub fn find(self) -> Option<Locked<T>> {
        let (slot, key) = self.slot()?;
        slot.object.lock(key)
    }

    /// The lookup of the data path, which makes no call unless it returns an error. If it returns
    /// `None`, the handle is not live or another thread has the lock, and `lock` must decide.
    #[inline(always)]
    pub fn try_lock(self) -> Option<Result<Locked<T>>> {
        #[cold]
        #[inline(never)]
        fn just_freed<T: Object>() -> Error {
            error!(DAT_INVALID_HANDLE, T::INVALID, "the {} has just been freed", T::NAME)
        }
        let (slot, key) = self.slot()?;
        Some(slot.object.try_lock(key)?.ok_or_else(just_freed::<T>))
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
        let locked = self.slot().and_then(|(slot, key)| Some((slot, slot.object.lock(key)?)));
        let (slot, _object) = locked.ok_or_else(|| self.invalid(DAT_NO_SUBTYPE))?;
        let mut context = slot.context.load(Relaxed);
        let outcome = act(&mut context);
        slot.context.store(context, Relaxed);
        Ok(outcome)
    }

    /// Removes the object from its table if `prepare` succeeds. The object is returned so that the
    /// caller drops it after its lock has been released.
    pub fn remove_if(self, prepare: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
        let mut object = self.lock()?;
        prepare(&mut object)?;
        object.ia().note(T::KIND, true);
        T::table().release(self.0);
        Ok(Occupied::take(object))
    }

    pub fn remove(self) -> Option<T> {
        self.remove_if(|_| Ok(())).ok()
    }

    /// The objects of this kind that belong to `ia`.
    pub fn all_of(ia: &Arc<T::Owner>) -> Vec<Self> {
        let owner = Arc::as_ptr(ia) as usize;
        let slots = T::table().slots.get().lock();
        let all = slots.all.iter().map(|&slot| &slot.value);
        let candidates: Vec<_> = all.filter(|slot| slot.owner.load(Relaxed) == owner).collect();
        drop(slots);
        let belonging = |slot: &Slot<T>| {
            let (key, object) = slot.object.lock_any()?;
            Arc::ptr_eq(object.ia(), ia).then_some(Self(key.get(), PhantomData))
        };
        candidates.into_iter().filter_map(belonging).collect()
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

/// A `Use` without its handle, for a module that lies below the object's own.
pub struct UntypedUse {
    _count: Arc<()>,
}

impl<T: Object> Use<T> {
    pub fn untyped(self) -> UntypedUse {
        UntypedUse { _count: self._count }
    }

    pub fn raw_or_null(of: Option<&Self>) -> DAT_HANDLE {
        of.map_or(Handle::NULL, |used| used.handle).raw()
    }
}
