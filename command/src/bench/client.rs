//! The client of `datrail bench`, which measures a plain and a multipath connection in turn.

use super::{Connection, Options};
use crate::{output, session::Session};
use anyhow::{Context, Result};
use datrail::inspect;
use serde::Serialize;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize)]
struct Figures {
    /// Half a round trip of sends.
    latency_us: f64,
    /// The bandwidth of RDMA writes.
    bytes_per_second: f64,
}

#[derive(Serialize)]
struct Row {
    bytes: u32,
    one_rail: Figures,
    multipath: Option<Figures>,
}

impl Figures {
    fn measure(connection: &Connection<'_>, bytes: u32, time: Duration) -> Result<Self> {
        Ok(Self {
            latency_us: connection.latency(bytes, time)?,
            bytes_per_second: connection.bandwidth(bytes, time)?,
        })
    }
}

fn columns(figures: Option<&Figures>) -> String {
    let latency = output::or_dash(figures.map(|it| format!("{:.1} us", it.latency_us)));
    let bandwidth = output::or_dash(figures.map(|it| output::bytes(it.bytes_per_second) + "/s"));
    format!("{latency:>14}{bandwidth:>12}")
}

pub fn measure(session: &Session, name: &str, host: &str, options: &Options) -> Result<()> {
    let peer = session.resolve(host)?;
    let connect = |is_multipath| {
        Connection::connect(session, peer, options.qualifier, is_multipath, TIMEOUT)
            .with_context(|| format!("cannot connect from {name} to `datrail bench` on {peer}"))
    };
    let plain = connect(false)?;
    let striped = connect(true)?;
    let mut addresses: Vec<_> =
        striped.await_paths()?.iter().filter_map(|path| path.local).collect();
    if addresses.is_empty() {
        addresses.push(session.address()?);
    }
    let interfaces = inspect::interfaces().unwrap_or_default();
    let name_of = |address: std::net::IpAddr| {
        let interface = interfaces.iter().find(|it| it.address.ip() == address);
        interface.map_or(address.to_string(), |it| output::printable(&it.name))
    };
    let rails: Vec<_> = addresses.into_iter().map(name_of).collect();
    let paths = rails.len();
    // With --json, the table goes to standard error, where it shows the progress.
    let show = |line: String| if options.json { eprintln!("{line}") } else { println!("{line}") };
    let title = if paths > 1 { format!("{paths} rails") } else { "no second path".to_owned() };
    show(format!("{} to {peer}, on {}", output::printable(name), rails.join(" and ")));
    if paths == 1 {
        show("There is only one rail; `datrail check` tells why.".to_owned());
    }
    show(format!("{:8}{:>26}{title:>26}", "", "one rail"));
    show(format!("{:>8}{}", "BYTES", format!("{:>14}{:>12}", "LATENCY", "BANDWIDTH").repeat(2)));
    let mut rows = Vec::new();
    for &bytes in &options.sizes {
        let one_rail = Figures::measure(&plain, bytes, options.seconds)?;
        let multipath =
            (paths > 1).then(|| Figures::measure(&striped, bytes, options.seconds)).transpose()?;
        show(format!("{bytes:>8}{}{}", columns(Some(&one_rail)), columns(multipath.as_ref())));
        rows.push(Row { bytes, one_rail, multipath });
    }
    match options.json {
        true => output::json(
            &serde_json::json!({"adapter": name, "peer": peer, "paths": paths, "rails": rails, "sizes": rows}),
        ),
        false => Ok(()),
    }
}
