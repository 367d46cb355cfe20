//! The client of `datrail check`, which runs the tests and gives the verdict.

use super::{
    MESSAGE_BYTES, Options, PROTOCOL,
    host::Host,
    rail::{self, Cause, Findings},
    traffic::{self, Inexact, Source},
};
use crate::{
    output::{self, printable},
    session::{Endpoint, Event, Session, Target},
};
use anyhow::{Context, Result, anyhow, bail, ensure};
use datrail::inspect::{self, Interface};
use serde::{Serialize, de::DeserializeOwned};
use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

/// A failover, or a path's return, may take so many times `--timeout`.
const PATIENCE: u32 = 6;

#[derive(Serialize)]
struct Failover {
    rail: String,
    was_primary: bool,
    /// `None` if the connection broke, or stalled for good.
    is_exact: Option<bool>,
    /// The longest time in which no round was verified.
    stall_ms: Option<f64>,
    has_returned: bool,
}

#[derive(Serialize)]
struct Report {
    ok: bool,
    problems: Vec<String>,
    host: Host,
    peer: Host,
    rails: Vec<Findings>,
    /// The result of the PSN self-test of this host's adapter.
    reports_psn: Option<bool>,
    failovers: Vec<Failover>,
    verified_bytes: u64,
}

struct Client<'a> {
    session: &'a Session,
    peer: IpAddr,
    options: &'a Options,
}

impl Client<'_> {
    /// With --json, the progress goes to standard error.
    fn show(&self, line: impl AsRef<str>) {
        let line = textwrap::fill(line.as_ref(), 80);
        if self.options.json { eprintln!("{line}") } else { println!("{line}") }
    }

    fn connect(&self, is_multipath: bool) -> Result<(Endpoint, Target)> {
        let Options { qualifier, timeout, .. } = *self.options;
        self.session.connect_to_server(PROTOCOL, self.peer, qualifier, is_multipath, timeout)
    }

    fn ask<T: DeserializeOwned>(&self, ep: Endpoint) -> Result<T> {
        self.session.receive(ep, traffic::END, MESSAGE_BYTES)?;
        self.session.send_from(ep, traffic::END + MESSAGE_BYTES, 1)?;
        let Event::Received { length, .. } = self.session.expect(self.options.timeout)? else {
            bail!("the server has broken the protocol");
        };
        Ok(serde_json::from_slice(&self.session.load(traffic::END, length))?)
    }

    fn fetch_peer(&self) -> Result<Host> {
        let (ep, _) = self.connect(false)?;
        let mut peer: Host = self.ask(ep)?;
        while let Some(rail) = self.ask(ep)? {
            peer.rails.push(rail);
            ensure!(peer.rails.len() <= inspect::MAX_RAILS, "the server names too many rails");
        }
        ensure!(!peer.rails.is_empty(), "the server names no rail");
        Ok(peer)
    }

    fn test_rails(&self, report: &mut Report, interfaces: &[Interface]) {
        let addresses: Vec<_> = report.peer.rails.iter().map(|rail| rail.address).collect();
        let paired = inspect::pair_rails(interfaces, &addresses);
        let own_alone = (0..interfaces.len()).filter(|&it| paired.iter().all(|pair| pair.0 != it));
        let peers_alone = (0..addresses.len()).filter(|&it| paired.iter().all(|pair| pair.1 != it));
        let pairs = (paired.iter().map(|&(own, peer)| (Some(own), Some(peer))))
            .chain(own_alone.map(|own| (Some(own), None)))
            .chain(peers_alone.map(|peer| (None, Some(peer))));
        self.show(rail::row(rail::HEADING));
        for (own, peer) in pairs {
            let mut findings = Findings::of(
                own.map(|it| &report.host.rails[it]),
                peer.map(|it| &report.peer.rails[it]),
            );
            if let Some((own, peer)) = own.zip(peer) {
                findings.test(own, peer, self.options);
            }
            self.show(findings.row());
            report.rails.push(findings);
        }
    }

    /// The index of the path on the rails of `findings`, if it is up, and whether it is the primary one.
    fn path_of(&self, ep: Endpoint, findings: &Findings) -> Result<Option<(usize, bool)>> {
        let paths = self.session.paths(ep)?.into_iter().enumerate();
        let mut up = paths.filter(|(_, it)| {
            it.is_up && it.local == findings.local && it.remote == findings.remote
        });
        Ok(up.next().map(|(index, path)| (index, path.is_primary)))
    }

    /// Keeps the traffic going until `is_done`. Returns false if that takes longer than `limit`.
    fn run_until(
        &self,
        source: &mut Source<'_>,
        limit: Duration,
        is_done: impl Fn() -> Result<bool>,
    ) -> Result<bool> {
        let start = Instant::now();
        while !is_done()? {
            if start.elapsed() > limit {
                return Ok(false);
            }
            source.step(self.options.timeout * PATIENCE)?;
        }
        Ok(true)
    }

    fn test_failovers(&self, report: &mut Report) -> Result<()> {
        let (ep, target) = self.connect(true)?;
        let patience = self.options.timeout * PATIENCE;
        let mut rails: Vec<_> =
            report.rails.iter_mut().filter(|it| it.works() && !it.is_standby).collect();
        // The joins get a quiet network, on which only a fault can fail them.
        let start = Instant::now();
        let has_path = |rail: &Findings| self.path_of(ep, rail).is_ok_and(|path| path.is_some());
        while !rails.iter().all(|rail| has_path(rail)) && start.elapsed() < 2 * self.options.timeout
        {
            std::thread::sleep(Duration::from_millis(20));
        }
        report.reports_psn = match self.session.attribute(c"DATRAIL_EXACT_FAILOVER").as_deref() {
            Some("TRUE") => Some(true),
            Some("FALSE") => Some(false),
            _ => None,
        };
        if self.session.paths(ep)?.is_empty() {
            rails.clear();
        }
        for rail in rails.extract_if(.., |rail| !has_path(rail)) {
            let text = "it carries plain connections, but no path can join. A firewall may block ports 20000 to 32999";
            rail.fail(Cause::Firewall, text);
        }
        let mut source = Source::new(self.session, ep, target);
        let mut run = || {
            source.flush(patience)?;
            if rails.len() < 2 {
                self.show("\nNo path is failed, since the connection has no second one.");
                return Ok(());
            }
            self.show("\nFailing each path under verified traffic:");
            for rail in &rails {
                let all_are_up = || Ok(rails.iter().all(|rail| has_path(rail)));
                self.run_until(&mut source, patience, all_are_up)?;
                let (index, was_primary) = self
                    .path_of(ep, rail)?
                    .with_context(|| format!("{} has failed by itself", rail.rail))?;
                let name = rail.rail.clone();
                report.failovers.push(Failover {
                    rail: name,
                    was_primary,
                    is_exact: None,
                    stall_ms: None,
                    has_returned: false,
                });
                let Some(failover) = report.failovers.last_mut() else { continue };
                self.fail_path(&mut source, ep, index, failover).inspect_err(|error| {
                    failover.is_exact = error.is::<Inexact>().then_some(false);
                })?;
                self.show(format!(
                    "{:<11} the data stayed exact; it stalled for {:.0} ms; the path has returned",
                    rail.rail,
                    failover.stall_ms.unwrap_or_default()
                ));
            }
            Ok(())
        };
        let outcome = run();
        report.verified_bytes = source.bytes;
        outcome
    }

    fn fail_path(
        &self,
        source: &mut Source<'_>,
        ep: Endpoint,
        index: usize,
        failover: &mut Failover,
    ) -> Result<()> {
        let patience = self.options.timeout * PATIENCE;
        let path =
            || self.session.paths(ep)?.into_iter().nth(index).context("the connection has ended");
        let before = path()?.failovers;
        source.flush(patience)?;
        source.post()?;
        source.take_stall();
        // A path that is just being drained, as for a move of the primary path, counts no failover.
        let has_failed = || {
            let is_counted = path()?.failovers > before;
            if !is_counted {
                ep.fail_path(index);
            }
            Ok(is_counted)
        };
        ensure!(
            self.run_until(source, patience, has_failed)?,
            "{} could not be failed",
            failover.rail
        );
        source.flush(patience)?;
        failover.stall_ms = Some(source.take_stall().as_secs_f64() * 1e3);
        failover.is_exact = Some(true);
        failover.has_returned = self.run_until(source, patience, || Ok(path()?.is_up))?;
        ensure!(failover.has_returned, "the path on {} has not returned", failover.rail);
        source.flush(patience)
    }
}

/// Returns whether all has passed.
pub fn check(
    session: &Session,
    host: Host,
    interfaces: &[Interface],
    peer: &str,
    options: &Options,
) -> Result<bool> {
    let client = Client { session, peer: session.resolve(peer)?, options };
    let local = session.address()?;
    let peer = client.fetch_peer().map_err(|error| {
        let why =
            rail::explain_silence(local, client.peer, options.qualifier, &error, options.timeout);
        anyhow!("cannot reach `datrail check`; has it been started there? {}", why.text)
    })?;
    client.show(format!(
        "{} on {} to {} on {}\n",
        host.adapter,
        host.name,
        printable(&peer.adapter),
        printable(&peer.name)
    ));
    let mut report = Report {
        ok: false,
        problems: Vec::new(),
        host,
        peer,
        rails: Vec::new(),
        reports_psn: None,
        failovers: Vec::new(),
        verified_bytes: 0,
    };
    client.test_rails(&mut report, interfaces);
    // The multipath connection starts on the first rail.
    let failure = report.rails[0]
        .problem
        .is_none()
        .then(|| client.test_failovers(&mut report).err())
        .flatten();
    for findings in &report.rails {
        let name = if findings.local.is_some() {
            findings.rail.clone()
        } else {
            format!("the peer's {}", findings.peer_rail)
        };
        report.problems.extend(findings.problem.as_ref().map(|it| format!("{name}: {}", it.text)));
    }
    report.problems.extend(failure.map(|error| format!("the verified traffic: {error:#}")));
    report.ok = report.problems.is_empty();
    if report.reports_psn == Some(false) {
        client.show("\nThis device cannot tell which writes have landed. When a cable fails, a write that is in doubt waits for it.");
    }
    client.show("");
    for problem in &report.problems {
        client.show(format!("FAILED: {}.", printable(problem)));
    }
    if report.ok {
        let rails = report.rails.iter().filter(|rail| rail.works()).count();
        let bytes = output::bytes(report.verified_bytes as f64);
        client.show(format!(
            "PASSED. Rails: {rails}, failovers: {}, verified: {bytes}.",
            report.failovers.len()
        ));
    }
    if options.json {
        output::json(&report)?;
    }
    Ok(report.ok)
}
