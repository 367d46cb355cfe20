//! Remote memory regions (RMRs): a separate rkey for part of an LMR.
//!
//! Each bind of a PZ-scoped RMR registers its range afresh, which works on every device and on
//! every rail. An EP-scoped RMR is a memory window that the EP's connection opens.

use super::{
    Result,
    bound_range::{BoundRange, BoundRanges},
    ep::{Bind, Ep},
    handle::{Handle, Object, Use},
    ia::Ia,
    ia_core::{IaCore, object},
    lmr::{self, Lmr},
    pz::{Pz, PzRef},
};
use crate::{
    spec::*,
    transport::{Access, Memory},
};
use std::sync::{Arc, Weak};

const REMOTE_PRIVILEGES: DAT_MEM_PRIV_FLAGS =
    DAT_MEM_PRIV_REMOTE_READ_FLAG | DAT_MEM_PRIV_REMOTE_WRITE_FLAG | DAT_IB_MEM_PRIV_REMOTE_ATOMIC;

pub struct Rmr {
    binding: Option<Binding>,
    scope: DAT_RMR_SCOPE,
    pz_ref: PzRef,
    ia: Arc<IaCore>,
}

object!(Rmr, "RMR", DAT_HANDLE_TYPE_RMR, DAT_INVALID_HANDLE_RMR);

/// What an RMR is bound to. `bound` is weak because the range ends when the peer invalidates its
/// rkey, or when its connection ends.
struct Binding {
    bound: Weak<BoundRange>,
    table: Arc<BoundRanges>,
    ep: Handle<Ep>,
    range: DAT_LMR_TRIPLET,
    privileges: DAT_MEM_PRIV_FLAGS,
}

/// Dropping a binding may lock its EP, so the caller must not hold an EP's lock.
impl Drop for Binding {
    fn drop(&mut self) {
        // A pending bind keeps the range open until its completion is polled, so poll for it now.
        let bound = self.bound.upgrade().inspect(|bound| self.table.withdraw(bound));
        if bound.is_some_and(|bound| Arc::strong_count(&bound) > 1)
            && let Some(mut ep) = self.ep.find()
        {
            ep.collect();
        }
    }
}

/// The arguments of `dat_rmr_bind`.
pub struct BindOptions {
    /// If `None`, the LMR is found by the lkey in `range`.
    pub lmr: Option<Handle<Lmr>>,
    /// A length of 0 unbinds.
    pub range: DAT_LMR_TRIPLET,
    pub privileges: DAT_MEM_PRIV_FLAGS,
    pub cookie: u64,
    pub flags: DAT_COMPLETION_FLAGS,
}

impl Rmr {
    pub fn create(pz: Handle<Pz>, scope: DAT_RMR_SCOPE) -> Result<Handle<Self>> {
        let ia = pz.lock()?.ia().handle.typed();
        Ia::create(ia, |ia, _| {
            let info = ia.adapter.info();
            ensure!(
                scope == DAT_RMR_SCOPE_PZ || info.has_windows,
                DAT_MODEL_NOT_SUPPORTED,
                DAT_NO_SUBTYPE,
                "{} has no memory windows of type 2; use dat_rmr_create",
                info.device
            );
            Ok(Self { binding: None, scope, pz_ref: Pz::join(pz, ia)?, ia: ia.clone() })
        })
    }

    /// Binds or unbinds the RMR. Returns the new rkey, or 0 if the RMR is now unbound.
    pub fn bind(handle: Handle<Self>, ep: Handle<Ep>, options: &BindOptions) -> Result<u32> {
        let mut rmr = handle.lock()?;
        let &BindOptions { range, privileges, cookie, flags, .. } = options;
        let target = (range.segment_length > 0).then(|| rmr.check_target(options)).transpose()?;
        let mut endpoint = Ep::await_slot(ep.lock()?, flags)?;
        ensure!(
            endpoint.is_in(&rmr.pz_ref),
            DAT_PROTECTION_VIOLATION,
            DAT_NO_SUBTYPE,
            "the EP is in another PZ than the RMR"
        );
        let mut bind = Bind { rmr: handle.untyped(), key: None, held: Vec::new(), cookie, flags };
        let Some(bound_ranges) = endpoint.bound_ranges() else {
            endpoint.flush_bind(&bind)?;
            drop(endpoint);
            rmr.binding = None;
            return Ok(0);
        };

        let mut binding = None;
        let mut key = 0;
        if let Some((lmr, memory, access)) = target {
            let (region, table) = match rmr.scope {
                DAT_RMR_SCOPE_EP => (endpoint.open_window(memory, access)?, bound_ranges),
                _ => (
                    Box::new(rmr.pz_ref.multi_pd.register_window(memory, access)?) as _,
                    Arc::default(),
                ),
            };
            let bound = Arc::new(BoundRange { region, memory, access, _lmr: lmr.untyped() });
            key = bound.region.remote_key();
            table.insert(&bound);
            binding = Some(Binding { bound: Arc::downgrade(&bound), table, ep, range, privileges });
            if rmr.scope == DAT_RMR_SCOPE_EP {
                bind.key = Some(key);
                bind.held = vec![bound];
            }
        }
        // Earlier RDMA reads may still be filling the old range, so a fenced bind keeps that range
        // open until the bind completes.
        let is_fenced = flags & DAT_COMPLETION_BARRIER_FENCE_FLAG != 0;
        let old = rmr.binding.as_ref().filter(|old| is_fenced && old.ep == ep);
        bind.held.extend(old.and_then(|old| old.bound.upgrade()));
        let posted = endpoint.post_bind(bind);
        drop(endpoint);
        posted?;
        rmr.binding = binding;
        Ok(key)
    }

    fn check_target(&self, options: &BindOptions) -> Result<(Use<Lmr>, Memory, Access)> {
        let range = &options.range;
        let privileges = options.privileges;
        let access = lmr::access(privileges);
        let by_key = || self.pz_ref.lmrs.lock().get(&range.lmr_context).copied();
        let lmr = options.lmr.or_else(by_key).unwrap_or(Handle::NULL);
        let (user, memory) =
            Lmr::reserve_range(lmr, &self.pz_ref, range, privileges & REMOTE_PRIVILEGES)?;
        Ok((user, memory, Access { local_write: false, ..access }))
    }

    pub fn parameters(&mut self) -> DAT_RMR_PARAM {
        let current = self.binding.as_ref().and_then(|binding| {
            let bound = binding.bound.upgrade().filter(|bound| binding.table.has(bound))?;
            Some((binding.range, binding.privileges, bound.region.remote_key()))
        });
        let nothing = DAT_LMR_TRIPLET { virtual_address: 0, segment_length: 0, lmr_context: 0 };
        let (lmr_triplet, mem_priv, rmr_context) =
            current.unwrap_or((nothing, DAT_MEM_PRIV_NONE_FLAG, 0));
        DAT_RMR_PARAM {
            ia_handle: self.ia.handle.raw(),
            pz_handle: self.pz_ref.pz.handle.raw(),
            lmr_triplet,
            mem_priv,
            rmr_context,
            rmr_scope: self.scope,
            va_type: DAT_VA_TYPE_VA,
        }
    }
}
