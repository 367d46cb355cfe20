//! Tests one pair of rails with a plain connection, and names the cause if it fails.

use super::{Options, host};
use crate::{
    bench::{self, Connection},
    output::{self, or_dash},
    session::Session,
};
use anyhow::Result;
use serde::Serialize;
use socket2::{Domain, Socket, Type};
use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

/// Many packets of any MTU, which the server sends back.
const LARGE_BYTES: u32 = 64 << 10;
const WRITE_BYTES: u32 = 256 << 10;
const MEASURING_TIME: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// A port is down, or nothing answers.
    Dead,
    Firewall,
    DropsLargePackets,
    NoPartner,
    Other,
}

#[derive(Serialize)]
pub struct Problem {
    pub cause: Cause,
    pub text: String,
}

/// The field names are those of the JSON.
#[derive(Default, Serialize)]
pub struct Findings {
    pub rail: String,
    pub local: Option<IpAddr>,
    pub peer_rail: String,
    pub remote: Option<IpAddr>,
    /// Why the rail is not tested, if it is drained.
    pub skipped: Option<&'static str>,
    pub is_standby: bool,
    is_reachable: Option<bool>,
    passes_large_packets: Option<bool>,
    /// Half a round trip of 8-byte sends.
    latency_us: Option<f64>,
    bytes_per_second: Option<f64>,
    pub problem: Option<Problem>,
}

pub const HEADING: [&str; 6] = ["RAIL", "PEER", "REACHABLE", "LARGE PACKETS", "LATENCY", "SPEED"];

/// Rows are printed one by one, so their columns have fixed widths.
pub fn row(cells: [&str; 6]) -> String {
    let [rail, peer, reachable, large, latency, speed] = cells.map(output::printable);
    format!("{rail:<11} {peer:<16} {reachable:<10} {large:<14} {latency:<11} {speed}")
}

impl Findings {
    pub fn of(own: Option<&host::Rail>, peer: Option<&host::Rail>) -> Self {
        let name = |rail: Option<&host::Rail>| or_dash(rail.map(|it| output::printable(&it.name)));
        let has_state = |state| own.into_iter().chain(peer).any(|rail| rail.state == state);
        let mut findings = Self {
            rail: name(own),
            local: own.map(|rail| rail.address),
            peer_rail: name(peer),
            remote: peer.map(|rail| rail.address),
            skipped: has_state("drained").then_some("drained"),
            is_standby: has_state("standby"),
            ..Self::default()
        };
        let down =
            [(own, "this host's"), (peer, "the peer's")].into_iter().find_map(|(rail, whose)| {
                Some(format!(
                    "{whose} {} is down. Check its cable",
                    name(Some(rail.filter(|it| it.state == "down")?))
                ))
            });
        match down {
            _ if findings.skipped.is_some() => {}
            Some(text) => findings.fail(Cause::Dead, text),
            None if own.is_none() || peer.is_none() => findings.fail(
                Cause::NoPartner,
                "it has no partner on the other host. Add one, or leave it out with the setting rails",
            ),
            None => {}
        }
        findings
    }

    pub fn fail(&mut self, cause: Cause, text: impl Into<String>) {
        self.problem = Some(Problem { cause, text: text.into() });
        self.is_reachable.get_or_insert(false);
    }

    pub fn works(&self) -> bool {
        self.problem.is_none() && self.skipped.is_none()
    }

    pub fn row(&self) -> String {
        let answer = |answer: Option<bool>| answer.map_or("-", |it| if it { "yes" } else { "NO" });
        row([
            &self.rail,
            &or_dash(self.remote),
            self.skipped.unwrap_or(answer(self.is_reachable)),
            answer(self.passes_large_packets),
            &or_dash(self.latency_us.map(|time| format!("{time:.1} us"))),
            &or_dash(self.bytes_per_second.map(|rate| output::bytes(rate) + "/s")),
        ])
    }

    /// Tests the pair of this host's rail `own` and the peer's rail `peer`.
    pub fn test(&mut self, own: usize, peer: usize, options: &Options) {
        if self.works()
            && let Err(error) = self.measure(own, options.qualifier_of_rail(peer), options.timeout)
        {
            self.fail(Cause::Other, format!("{error:#}"));
        }
    }

    fn measure(&mut self, own: usize, qualifier: u64, limit: Duration) -> Result<()> {
        let (Some(local), Some(remote)) = (self.local, self.remote) else { return Ok(()) };
        let session = Session::open(&host::adapter_of(Some(own)), bench::BUFFER_BYTES)?;
        let reached = Connection::connect(&session, remote, qualifier, false, limit)
            .and_then(|connection| Ok((connection.latency(8, MEASURING_TIME)?, connection)));
        let (latency, connection) = match reached {
            Ok(reached) => reached,
            Err(error) => {
                self.problem = Some(explain_silence(local, remote, qualifier, &error, limit));
                self.is_reachable = Some(false);
                return Ok(());
            }
        };
        (self.is_reachable, self.latency_us) = (Some(true), Some(latency));
        self.passes_large_packets = Some(connection.round_trip(LARGE_BYTES).is_ok());
        if self.passes_large_packets == Some(false) {
            let text = "it drops large packets. Check the MTU of both ports, and of every switch";
            self.fail(Cause::DropsLargePackets, text);
            return Ok(());
        }
        self.bytes_per_second = Some(connection.bandwidth(WRITE_BYTES, MEASURING_TIME)?);
        Ok(())
    }
}

/// Tells a dead rail from a firewall, by whether the peer's IP stack answers a TCP connect. A refusal is
/// an answer too.
pub fn explain_silence(
    local: IpAddr,
    remote: IpAddr,
    qualifier: u64,
    error: &anyhow::Error,
    limit: Duration,
) -> Problem {
    /// The discard service, which is hardly ever open.
    const PORT: u16 = 9;
    let target = SocketAddr::new(remote, PORT);
    let connect = || {
        let socket = Socket::new(Domain::for_address(target), Type::STREAM, None)?;
        socket.bind(&SocketAddr::new(local, 0).into())?;
        socket.connect_timeout(&target.into(), limit)
    };
    let (cause, text) = match connect().map_err(|error| error.kind()) {
        Ok(()) | Err(io::ErrorKind::ConnectionRefused) => (
            Cause::Firewall,
            format!(
                "{remote} answers on IP, but not at qualifier {qualifier} ({error}). A firewall may block that; RoCE needs UDP port 4791"
            ),
        ),
        Err(_) => (
            Cause::Dead,
            format!(
                "nothing answers at {remote}. The rail is dead, or a firewall drops everything"
            ),
        ),
    };
    Problem { cause, text }
}
