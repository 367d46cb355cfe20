//! Closing an IA: checking that it has no objects left, or freeing them, users first.

use super::{
    Result,
    cr::Cr,
    ep::Ep,
    evd::{Evd, cno::Cno},
    handle::{Handle, Object},
    ia::Ia,
    ia_core::{IaCore, IaObject},
    lmr::Lmr,
    pz::Pz,
    rmr::Rmr,
    service_point::{Csp, Psp, Rsp},
    srq::Srq,
};
use crate::spec::*;
use std::sync::Arc;

impl Ia {
    pub fn close(handle: Handle<Self>, is_graceful: bool) -> Result<()> {
        let core = Self::core(handle)?;
        if is_graceful {
            core.creations.close_if(|| check_unused(&core))?;
        } else {
            core.creations.close();
        }
        // The core must be gone before the reactor's lease, which the IA drops last.
        drop(core);
        let closed = handle.remove_if(|_| Ok(()))?;
        let ia = &closed.ia;
        remove_all::<Psp>(ia);
        remove_all::<Rsp>(ia);
        remove_all::<Csp>(ia);
        remove_all::<Cr>(ia);
        remove_all::<Ep>(ia);
        remove_all::<Rmr>(ia);
        remove_all::<Srq>(ia);
        remove_all::<Lmr>(ia);
        remove_all::<Pz>(ia);
        for evd in program_evds(ia) {
            evd.remove();
        }
        remove_all::<Cno>(ia);
        Ok(())
    }
}

fn remove_all<T: IaObject>(ia: &Arc<IaCore>) {
    for object in Handle::<T>::all_of(ia) {
        object.remove();
    }
}

fn program_evds(ia: &Arc<IaCore>) -> impl Iterator<Item = Handle<Evd>> {
    Handle::<Evd>::all_of(ia).into_iter().filter(|evd| evd.find().is_some_and(|e| !e.is_async()))
}

fn check_unused(ia: &Arc<IaCore>) -> Result<()> {
    fn count<T: IaObject>(ia: &Arc<IaCore>) -> (usize, &'static str) {
        (Handle::<T>::all_of(ia).len(), T::NAME)
    }
    let evds = (program_evds(ia).count(), Evd::NAME);
    let kinds = [
        count::<Ep>,
        count::<Psp>,
        count::<Rsp>,
        count::<Csp>,
        count::<Srq>,
        count::<Rmr>,
        count::<Lmr>,
        count::<Pz>,
    ];
    for (left, kind) in kinds.into_iter().map(|count| count(ia)).chain([evds, count::<Cno>(ia)]) {
        ensure!(
            left == 0,
            DAT_INVALID_STATE,
            DAT_INVALID_STATE_IA_IN_USE,
            "{left} {kind}(s) remain; free them, or close with DAT_CLOSE_ABRUPT_FLAG"
        );
    }
    Ok(())
}
