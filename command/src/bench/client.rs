//! The client of `datrail bench`, which measures a plain and a multipath connection in turn.

use super::{LARGEST, Options, decode_target};
use crate::{
    output,
    session::{DEPTH, Endpoint, Event, PathCount, Session, Target},
};
use anyhow::{Context, Result, bail};
use serde::Serialize;
use std::{
    net::{IpAddr, ToSocketAddrs},
    thread,
    time::{Duration, Instant},
};

const TIMEOUT: Duration = Duration::from_secs(30);
const JOIN_TIMEOUT: Duration = Duration::from_secs(5);
/// The most bytes of outstanding writes: enough to keep fast rails busy, and not too many for slow
/// ones to drain.
const BYTES_IN_FLIGHT: u32 = 8 << 20;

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

struct Connection<'a> {
    session: &'a Session,
    ep: Endpoint,
    target: Target,
}

impl<'a> Connection<'a> {
    fn connect(
        session: &'a Session,
        peer: IpAddr,
        qualifier: u64,
        is_multipath: bool,
    ) -> Result<Self> {
        let ep = session.connect(peer, qualifier, is_multipath, TIMEOUT / 2)?;
        let Event::Established(answer) = session.expect(TIMEOUT)? else { bail!("it spoke first") };
        let target = decode_target(&answer).context("that is not this version of datrail bench")?;
        Ok(Self { session, ep, target })
    }

    /// How many paths are up, once the joins have settled.
    fn await_paths(&self) -> Result<usize> {
        let start = Instant::now();
        loop {
            thread::sleep(Duration::from_millis(20));
            let PathCount { up, known } = self.session.paths(self.ep)?;
            // A single known path may mean that the peer has not yet named its other rails.
            let limit = if up == known { JOIN_TIMEOUT / 5 } else { JOIN_TIMEOUT };
            if (up == known && up != 1) || start.elapsed() > limit {
                return Ok(up);
            }
        }
    }

    fn round_trip(&self, bytes: u32) -> Result<()> {
        self.session.receive(self.ep, LARGEST, LARGEST)?;
        self.session.send(self.ep, bytes)?;
        self.session.expect(TIMEOUT).map(drop)
    }

    fn latency(&self, bytes: u32, time: Duration) -> Result<f64> {
        self.round_trip(bytes)?;
        let start = Instant::now();
        let mut trips = 0;
        while trips == 0 || start.elapsed() < time {
            self.round_trip(bytes)?;
            trips += 1;
        }
        Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(2 * trips))
    }

    fn bandwidth(&self, bytes: u32, time: Duration) -> Result<f64> {
        // Use only half of the send queue, since suppressed sends may still hold the rest.
        let window = u64::from((BYTES_IN_FLIGHT / bytes).min(DEPTH / 2));
        let start = Instant::now();
        let mut posted = 0_u64;
        let mut done = 0;
        loop {
            while posted - done < window && (posted == 0 || start.elapsed() < time) {
                self.session.write(self.ep, bytes, self.target)?;
                posted += 1;
            }
            if done == posted {
                return Ok((done * u64::from(bytes)) as f64 / start.elapsed().as_secs_f64());
            }
            self.session.expect(TIMEOUT)?;
            done += 1;
        }
    }

    fn measure(&self, bytes: u32, time: Duration) -> Result<Figures> {
        Ok(Figures {
            latency_us: self.latency(bytes, time)?,
            bytes_per_second: self.bandwidth(bytes, time)?,
        })
    }
}

fn columns(figures: Option<&Figures>) -> String {
    let latency = output::or_dash(figures.map(|it| format!("{:.1} us", it.latency_us)));
    let bandwidth = output::or_dash(figures.map(|it| output::bytes(it.bytes_per_second) + "/s"));
    format!("{latency:>14}{bandwidth:>12}")
}

pub fn measure(session: &Session, name: &str, host: &str, options: &Options) -> Result<()> {
    let is_v4 = session.address()?.is_ipv4();
    let mut addresses =
        (host, 0).to_socket_addrs().with_context(|| format!("cannot find {host}"))?;
    let peer = addresses.find(|address| address.is_ipv4() == is_v4);
    let peer =
        peer.with_context(|| format!("{host} has no address of the family of {name}'s"))?.ip();
    let connect = |is_multipath| {
        Connection::connect(session, peer, options.qualifier, is_multipath)
            .with_context(|| format!("cannot connect from {name} to `datrail bench` on {peer}"))
    };
    let plain = connect(false)?;
    let striped = connect(true)?;
    let paths = striped.await_paths()?.max(1);
    // With --json, the table goes to standard error, where it shows the progress.
    let show = |line: String| if options.json { eprintln!("{line}") } else { println!("{line}") };
    let title = if paths > 1 { format!("{paths} rails") } else { "no second path".to_owned() };
    show(format!("{name} to {peer}\n{:8}{:>26}{title:>26}", "", "one rail"));
    show(format!("{:>8}{}", "BYTES", format!("{:>14}{:>12}", "LATENCY", "BANDWIDTH").repeat(2)));
    let mut rows = Vec::new();
    for &bytes in &options.sizes {
        let one_rail = plain.measure(bytes, options.seconds)?;
        let multipath = (paths > 1).then(|| striped.measure(bytes, options.seconds)).transpose()?;
        show(format!("{bytes:>8}{}{}", columns(Some(&one_rail)), columns(multipath.as_ref())));
        rows.push(Row { bytes, one_rail, multipath });
    }
    match options.json {
        true => output::json(
            &serde_json::json!({"adapter": name, "peer": peer, "paths": paths, "sizes": rows}),
        ),
        false => Ok(()),
    }
}
