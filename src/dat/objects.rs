//! Operations on a handle of any kind.

use super::{
    Result,
    cr::Cr,
    ep::Ep,
    evd::{Evd, cno::Cno},
    handle::{Handle, claimed_kind},
    ia::Ia,
    lmr::Lmr,
    pz::Pz,
    rmr::Rmr,
    service_point::{Csp, Psp, Rsp},
    srq::Srq,
};
use crate::spec::*;

/// Calls `act` on the consumer context, as in `dat_set_consumer_context`.
pub fn with_context<R>(handle: DAT_HANDLE, act: impl FnOnce(&mut u64) -> R) -> Result<R> {
    match claimed_kind(handle) {
        DAT_HANDLE_TYPE_CNO => Handle::<Cno>::from_raw(handle).with_context(act),
        DAT_HANDLE_TYPE_CR => Handle::<Cr>::from_raw(handle).with_context(act),
        DAT_HANDLE_TYPE_CSP => Handle::<Csp>::from_raw(handle).with_context(act),
        DAT_HANDLE_TYPE_EP => Handle::<Ep>::from_raw(handle).with_context(act),
        DAT_HANDLE_TYPE_EVD => Handle::<Evd>::from_raw(handle).with_context(act),
        DAT_HANDLE_TYPE_LMR => Handle::<Lmr>::from_raw(handle).with_context(act),
        DAT_HANDLE_TYPE_PSP => Handle::<Psp>::from_raw(handle).with_context(act),
        DAT_HANDLE_TYPE_PZ => Handle::<Pz>::from_raw(handle).with_context(act),
        DAT_HANDLE_TYPE_RMR => Handle::<Rmr>::from_raw(handle).with_context(act),
        DAT_HANDLE_TYPE_RSP => Handle::<Rsp>::from_raw(handle).with_context(act),
        DAT_HANDLE_TYPE_SRQ => Handle::<Srq>::from_raw(handle).with_context(act),
        _ => Handle::<Ia>::from_raw(handle).with_context(act),
    }
}

pub fn kind(handle: DAT_HANDLE) -> Result<DAT_HANDLE_TYPE> {
    with_context(handle, |_| claimed_kind(handle))
}
