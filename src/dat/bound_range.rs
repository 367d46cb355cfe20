//! The memory ranges that RMRs are bound to, and the binds that have not completed yet.

use super::handle::{UntypedHandle, UntypedUse};
use crate::{
    runtime::{rank, sync::Mutex},
    transport::{Access, Memory, Region},
};
use std::{
    collections::{HashMap, VecDeque},
    mem,
    sync::Arc,
};

/// The range of one RMR bind. Its rkey is valid until this is dropped.
pub struct BoundRange {
    pub region: Box<dyn Region>,
    pub memory: Memory,
    pub access: Access,
    pub _lmr: UntypedUse,
}

/// A bind that has been posted and has not completed.
struct PendingBind {
    rmr: UntypedHandle,
    /// The ranges that must stay open until the bind has completed.
    held: Vec<Arc<BoundRange>>,
}

/// The bound ranges of one connection, by rkey, and its pending binds, oldest first. Dropping a
/// range calls the driver, so none is dropped under these locks.
#[derive(Default)]
pub struct BoundRanges {
    open: Mutex<rank::Leaf, HashMap<u32, Arc<BoundRange>>>,
    binds: Mutex<rank::Leaf, VecDeque<PendingBind>>,
}

impl BoundRanges {
    pub fn insert(&self, bound: &Arc<BoundRange>) {
        let replaced = self.open.lock().insert(bound.region.remote_key(), bound.clone());
        drop(replaced);
    }

    pub fn find(&self, key: u32) -> Option<Arc<BoundRange>> {
        self.open.lock().get(&key).cloned()
    }

    pub fn has(&self, bound: &Arc<BoundRange>) -> bool {
        self.find(bound.region.remote_key()).is_some_and(|kept| Arc::ptr_eq(&kept, bound))
    }

    pub fn withdraw(&self, bound: &Arc<BoundRange>) {
        if self.has(bound) {
            self.invalidate(bound.region.remote_key());
        }
    }

    pub fn invalidate(&self, key: u32) {
        let bound = self.open.lock().remove(&key);
        drop(bound);
    }

    /// Releases every range, which must happen before the QP is destroyed. Pending binds stay
    /// queued, without their ranges, so that each still gets its flushed completion.
    pub fn close_all(&self) {
        let open = mem::take(&mut *self.open.lock());
        let held: Vec<_> =
            self.binds.lock().iter_mut().map(|bind| mem::take(&mut bind.held)).collect();
        drop((open, held));
    }

    pub fn begin_bind(&self, rmr: UntypedHandle, held: Vec<Arc<BoundRange>>) {
        self.binds.lock().push_back(PendingBind { rmr, held });
    }

    /// Undoes `begin_bind`, when the transport has refused the bind's work request.
    pub fn cancel_bind(&self) {
        let bind = self.binds.lock().pop_back();
        drop(bind);
    }

    /// Ends the oldest pending bind, and returns its RMR. Binds are always signalled, so there is
    /// one completion for each, in the order of posting.
    pub fn finish_bind(&self) -> UntypedHandle {
        let bind = self.binds.lock().pop_front();
        bind.map_or(UntypedHandle::NULL, |bind| bind.rmr)
    }
}
