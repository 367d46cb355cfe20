//! `datrail stat --prometheus`: metrics for node_exporter's textfile collector.
//!
//! Each series belongs to one process, so that a counter never falls. It ends with its process.

use super::snapshot::Process;
use anyhow::Result;
use datrail::inspect;
use prometheus::{
    Encoder, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry, TextEncoder, core::Collector,
};
use std::io;

const LABELS: [&str; 4] = ["pid", "command", "rank", "rail"];

pub fn print(processes: &[Process]) -> Result<()> {
    let registry = Registry::new_custom(Some("datrail".to_owned()), None)?;
    fn add<T: Collector + Clone + 'static>(registry: &Registry, metric: T) -> Result<T> {
        registry.register(Box::new(metric.clone()))?;
        Ok(metric)
    }
    let counter = |name, help| add(&registry, IntCounterVec::new(Opts::new(name, help), &LABELS)?);
    let gauge =
        |name, help, labels| add(&registry, IntGaugeVec::new(Opts::new(name, help), labels)?);
    let counters = [
        counter(
            "transmit_bytes_total",
            "Bytes of the sends and RDMA writes that the process has posted.",
        )?,
        counter("receive_bytes_total", "Bytes of the process's receives and RDMA reads.")?,
        counter("failovers_total", "Paths that were lost while they were up.")?,
        counter("replayed_bytes_total", "Bytes that were sent again after the loss of a path.")?,
    ];
    let up = gauge("paths_up", "Paths that are in use.", &LABELS)?;
    let degraded = gauge("paths_degraded", "Paths that a fault keeps down.", &LABELS)?;
    let drained = gauge(
        "rail_drained",
        "1 for each rail that `datrail drain` has taken out of use.",
        &["rail"],
    )?;
    let count =
        add(&registry, IntGauge::new("processes", "Processes that have an adapter open.")?)?;

    count.set(processes.len() as i64);
    for rail in inspect::drained_rails() {
        drained.with_label_values(&[crate::output::printable(rail)]).set(1);
    }
    for process in processes {
        let pid = process.pid.to_string();
        let rank = process.rank.map(|rank| rank.to_string()).unwrap_or_default();
        for rail in &process.rails {
            let labels = [&pid, &process.command, &rank, &rail.name];
            let totals = [rail.bytes_out, rail.bytes_in, rail.failovers, rail.replayed_bytes];
            for (counter, total) in counters.iter().zip(totals) {
                counter.with_label_values(&labels).inc_by(total);
            }
            let paths = || process.paths().filter(|path| path.rail == rail.name);
            up.with_label_values(&labels).set(paths().filter(|it| it.is_up).count() as i64);
            degraded
                .with_label_values(&labels)
                .set(paths().filter(|it| it.is_degraded()).count() as i64);
        }
    }
    Ok(TextEncoder::new().encode(&registry.gather(), &mut io::stdout())?)
}
