//! Protection zones (PZs). A PZ is a PD on the IA's own device, and on its other rails if need be.

use super::{
    Result,
    handle::{Handle, Use, Users},
    ia::Ia,
    ia_core::{IaCore, object},
    lmr::Lmr,
};
use crate::{
    memory::MultiPd,
    runtime::{rank, sync::Mutex},
    spec::*,
};
use std::{collections::HashMap, sync::Arc};

/// A PZ's LMRs, by lkey.
type Lmrs = Arc<Mutex<rank::Leaf, HashMap<u32, Handle<Lmr>>>>;

pub struct Pz {
    ia: Arc<IaCore>,
    multi_pd: Arc<MultiPd>,
    lmrs: Lmrs,
    users: Users,
}

object!(Pz, "PZ", DAT_HANDLE_TYPE_PZ, DAT_INVALID_HANDLE_PZ);

/// An object's reference to its PZ, which keeps the PZ from being freed.
pub struct PzRef {
    pub pz: Use<Pz>,
    pub multi_pd: Arc<MultiPd>,
    pub lmrs: Lmrs,
    /// Whether the PZ and the object belong to the same IA. Multipath needs that, because a PZ
    /// extends only to the rails of its own IA.
    pub is_own: bool,
}

impl Pz {
    pub fn create(ia: Handle<Ia>) -> Result<Handle<Self>> {
        Ia::create(ia, |ia, _| {
            let multi_pd = Arc::new(MultiPd::new(
                ia.adapter.create_domain()?,
                &ia.adapter.info().memory_owner,
            ));
            Ok(Self { ia: ia.clone(), multi_pd, lmrs: Lmrs::default(), users: Users::default() })
        })
    }

    pub fn join(handle: Handle<Self>, ia: &Arc<IaCore>) -> Result<PzRef> {
        let pz = handle.lock()?;
        ia.check_can_use(&*pz, DAT_INVALID_HANDLE_PZ)?;
        Ok(PzRef {
            pz: pz.users.add(handle),
            multi_pd: pz.multi_pd.clone(),
            lmrs: pz.lmrs.clone(),
            is_own: Arc::ptr_eq(ia, &pz.ia),
        })
    }

    pub fn parameters(&self) -> DAT_PZ_PARAM {
        DAT_PZ_PARAM { ia_handle: self.ia.handle.raw() }
    }

    pub fn free(handle: Handle<Self>) -> Result<()> {
        let unused = |pz: &mut Self| {
            let users = pz.users.count();
            ensure!(
                users == 0,
                DAT_INVALID_STATE,
                DAT_INVALID_STATE_PZ_IN_USE,
                "free the {users} EPs, LMRs, RMRs or SRQs in the PZ first"
            );
            Ok(())
        };
        handle.remove_if(unused).map(drop)
    }
}
