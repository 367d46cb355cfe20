//! Queries of the counters and the traffic of an IA, an EP or an EVD.

use super::{
    Result,
    ep::Ep,
    evd::Evd,
    handle::{Handle, claimed_kind},
    ia::Ia,
};
use crate::{spec::*, transport::Traffic};

/// One counter of an IA, EP or EVD, or all of them, with their names.
pub fn query(handle: DAT_HANDLE, counter: u32, resets: bool) -> Result<Vec<(&'static str, u64)>> {
    let select = |all: u32| {
        ensure!(
            counter <= all,
            DAT_INVALID_PARAMETER,
            DAT_INVALID_ARG2,
            "there is no counter {counter}"
        );
        Ok(if counter == all { 0..all } else { counter..counter + 1 })
    };
    let (names, counters, values) = match claimed_kind(handle) {
        DAT_HANDLE_TYPE_EP => {
            let counters = select(DCNT_EP_ALL_COUNTERS)?;
            (
                EP_COUNTER_NAMES,
                counters.clone(),
                Handle::<Ep>::from_raw(handle).lock()?.counters.read(counters, resets),
            )
        }
        DAT_HANDLE_TYPE_EVD => {
            let counters = select(DCNT_EVD_ALL_COUNTERS)?;
            let evd = Handle::<Evd>::from_raw(handle).lock()?;
            evd.counters.total_dequeues();
            (EVD_COUNTER_NAMES, counters.clone(), evd.counters.read(counters, resets))
        }
        _ => {
            let counters = select(DCNT_IA_ALL_COUNTERS)?;
            (
                IA_COUNTER_NAMES,
                counters.clone(),
                Handle::<Ia>::from_raw(handle).lock()?.ia.counters.read(counters, resets),
            )
        }
    };
    Ok(counters.map(|counter| names.name(counter)).zip(values).collect())
}

/// The traffic of an EP, or of all of an IA's EPs, including those that have been freed.
pub fn traffic(handle: DAT_HANDLE) -> Result<Traffic> {
    if claimed_kind(handle) == DAT_HANDLE_TYPE_EP {
        return Ok(Handle::<Ep>::from_raw(handle).lock()?.traffic());
    }
    let ia = Ia::core(Handle::from_raw(handle))?;
    let past = *ia.past_traffic.lock();
    Ok(Handle::<Ep>::all_of(&ia)
        .into_iter()
        .filter_map(Handle::find)
        .fold(past, |sum, ep| sum + ep.traffic()))
}
