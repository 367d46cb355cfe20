//! The traffic of each rail since the process began, which never falls: `datrail stat` exports it, and
//! the setting `log_summary` logs it at the exit.

use super::{ep::Ep, handle::Handle, ia_core::IaCore};
use crate::{
    runtime::{
        diagnostics,
        fork::{self, PerProcess},
        rank,
        sync::Mutex,
        threads,
    },
    transport::Traffic,
};
use std::{
    collections::BTreeMap,
    sync::{Arc, Once, Weak, mpsc},
    time::Duration,
};

/// How long the exit waits for the counts of the connections that are still open. The thread that
/// exits may hold a lock that they need.
const EXIT_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
struct Totals {
    by_rail: BTreeMap<String, Traffic>,
    /// Kept only for the summary.
    adapters: Vec<Weak<IaCore>>,
}

static TOTALS: PerProcess<Mutex<rank::Leaf, Totals>> = PerProcess::new();

pub fn add(rail: String, traffic: Traffic) {
    let mut totals = TOTALS.get().lock();
    let total = totals.by_rail.entry(rail).or_default();
    *total = *total + traffic;
}

/// By the rail's name. It lacks what open connections have moved since their last `Ep::add_to_totals`.
pub fn all() -> BTreeMap<String, Traffic> {
    TOTALS.get().lock().by_rail.clone()
}

/// Has the summary at the exit include the IA's open connections, if one is wanted.
pub fn include_in_summary(ia: &Arc<IaCore>) {
    static REGISTERED: Once = Once::new();
    if !log::log_enabled!(target: diagnostics::SUMMARY, log::Level::Info)
        || !ia.settings.log_summary
    {
        return;
    }
    fork::call_once(&REGISTERED, || threads::at_exit(log_summary));
    let adapters = &mut TOTALS.get().lock().adapters;
    adapters.retain(|ia| ia.strong_count() > 0);
    adapters.push(Arc::downgrade(ia));
}

extern "C" fn log_summary() {
    threads::survive(|| {
        let adapters = TOTALS.get().lock().adapters.clone();
        for ia in adapters.iter().filter_map(Weak::upgrade) {
            let (done, is_done) = mpsc::sync_channel(1);
            ia.reactor.clone().defer(move || {
                for mut ep in Handle::<Ep>::all_of(&ia).into_iter().filter_map(Handle::find) {
                    ep.add_to_totals();
                }
                done.send(()).ok();
            });
            is_done.recv_timeout(EXIT_WAIT).ok();
        }
        for (rail, Traffic { bytes_out, bytes_in, failovers, replayed_bytes, .. }) in all() {
            log::info!(
                target: diagnostics::SUMMARY,
                "rail {rail}: {bytes_out} bytes out, {bytes_in} bytes in, {failovers} failovers, \
                 {replayed_bytes} bytes replayed"
            );
        }
    });
}
