//! Checks each adapter by an RDMA write to itself. The connection asks for multipath, which also
//! runs the device's self-test for exact failover.

use super::Report;
use crate::{
    list::{self, Adapter},
    session::{Event, Session, Target},
};
use anyhow::{Result, ensure};
use datrail::inspect::{self, Provider};
use std::{
    sync::atomic::Ordering::Relaxed,
    thread,
    time::{Duration, Instant},
};

const BYTES: u32 = 256 << 10;
const TIMEOUT: Duration = Duration::from_secs(15);

pub fn check(report: &mut Report, only: Option<String>) {
    let names = match only {
        Some(name) => vec![name],
        None if inspect::ports().is_empty() => {
            vec![Provider::Tcp.adapter_name(inspect::DAT_2_0, "lo")]
        }
        None => working_rdma_adapters(report),
    };
    if names.is_empty() {
        report.problem("transfer", "no RDMA adapter works".to_owned(), "`datrail list` says why");
    }
    let mut devices = Vec::new();
    for name in names {
        for rail in inspect::look_up(&name).iter().flat_map(list::wrong_rails) {
            report.problem("settings", format!("for {name}, {rail}"), "correct the setting rails");
        }
        let Transfer { session, was_multipath } = match transfer(&name) {
            Ok(outcome) => outcome,
            Err(error) => {
                let advice = "mend what is above; `DATRAIL_LOG=debug datrail doctor` tells more";
                report.problem("transfer", format!("{name}: {error}"), advice);
                continue;
            }
        };
        let verdict = session.attribute(c"DATRAIL_EXACT_FAILOVER").filter(|_| was_multipath);
        let device = session.attribute(c"DAT_IB_DEVICE_NAME").unwrap_or_default();
        if !devices.contains(&device) {
            report_failover(report, &device, verdict.as_deref());
            devices.push(device);
        }
        report.ok("transfer", format!("{name} has moved {BYTES} bytes to itself"));
    }
}

/// The name of one working adapter for each pair of RDMA port and connection manager. Adapters on
/// an active port that will not open are reported. That is a problem only for a line of dat.conf.
fn working_rdma_adapters(report: &mut Report) -> Vec<String> {
    let mut adapters: Vec<_> =
        list::entries().unwrap_or_default().iter().map(Adapter::examine).collect();
    let lines = inspect::read_dat_conf().unwrap_or_default();
    let active = inspect::ports().into_iter().filter(inspect::is_active);
    let active: Vec<_> = active.map(|port| port.to_string()).collect();
    for Adapter { name, problem, .. } in
        adapters.iter().filter(|adapter| active.contains(&adapter.device))
    {
        let Some(why) = problem else { continue };
        let text = format!("{name} will not open: {why}");
        match lines.iter().any(|line| line.name == *name) {
            true => report.problem("transfer", text, "mend that, or remove its line"),
            false => report.warning("transfer", text, "mend that, if a program is to use it"),
        }
    }
    adapters.retain(|adapter| {
        adapter.works() && adapter.transport != Provider::Tcp.description().label
    });
    adapters.sort_by_key(|adapter| (adapter.device.clone(), adapter.transport));
    adapters.dedup_by_key(|adapter| (adapter.device.clone(), adapter.transport));
    adapters.into_iter().map(|adapter| adapter.name).collect()
}

fn report_failover(report: &mut Report, device: &str, verdict: Option<&str>) {
    let is_iwarp = inspect::ports().iter().any(|port| port.device == device && port.is_iwarp());
    match verdict {
        _ if is_iwarp => {
            report.ok("failover", format!("{device} is iWARP, so each connection has one path"))
        }
        Some("TRUE") => report.ok("failover", format!("{device} can fail over exactly")),
        Some("FALSE") => report.warning(
            "failover",
            format!("{device} cannot tell which writes have landed, so a lost rail may break a connection"),
            "striping is safe; for failover, try newer firmware and drivers",
        ),
        _ => report.warning(
            "failover",
            format!("{device} has not been tried: multipath is off, or the trial failed"),
            "see the setting multipath, and DATRAIL_LOG=warn",
        ),
    }
}

struct Transfer {
    session: Session,
    was_multipath: bool,
}

/// Connects the adapter to itself, and writes the first half of a buffer to the second.
fn transfer(name: &str) -> Result<Transfer> {
    let session = Session::open(name, 2 * BYTES)?;
    let (source, copy) = session.buffer.split_at(BYTES as usize);
    for (index, byte) in source.iter().enumerate() {
        byte.store((index % 251 + 1) as u8, Relaxed);
    }
    let ep = session.connect(session.address()?, session.listen(None)?, true, TIMEOUT)?;
    let mut established = 0;
    while established < 2 {
        match session.expect(TIMEOUT)? {
            Event::Request(request) => session.accept(request, &[], |_| Ok(()))?,
            _ => established += 1,
        }
    }
    let whole = session.target();
    session.write_from(
        ep,
        0,
        BYTES,
        Target { address: whole.address + u64::from(BYTES), ..whole },
    )?;
    session.expect(TIMEOUT)?;
    // On iWARP a write completes when TCP has taken its data, which may not have arrived yet.
    let deadline = Instant::now() + TIMEOUT;
    while !source.iter().zip(copy).all(|(a, b)| a.load(Relaxed) == b.load(Relaxed)) {
        ensure!(Instant::now() < deadline, "the data has changed on its way");
        thread::sleep(Duration::from_millis(1));
    }
    let was_multipath = !session.paths(ep)?.is_empty();
    Ok(Transfer { session, was_multipath })
}
