//! `datrail stat`: samples the connections of running processes twice, and shows each rail's traffic.

mod metrics;
pub mod snapshot;
mod summary;

use crate::output;
use anyhow::{Result, bail, ensure};
use datrail::inspect;
use snapshot::{Connection, Path, Process};
use std::{
    collections::HashMap,
    io::{self, IsTerminal},
    thread,
    time::{Duration, Instant},
};

#[derive(clap::Args)]
pub struct Options {
    /// The process, with all its paths; by default, all that this user may see
    pid: Option<u32>,
    /// Show every path, and not only those that are degraded
    #[arg(long, short)]
    all: bool,
    /// Exit with status 1 if a path is degraded
    #[arg(long, conflicts_with = "watch")]
    check: bool,
    /// Print metrics for node_exporter's textfile collector
    #[arg(long, conflicts_with_all = ["watch", "json", "all"])]
    prometheus: bool,
    /// Go on until the process ends
    #[arg(long, short)]
    watch: bool,
    /// The seconds between the two samples that give a rate
    #[arg(long, default_value = "1", value_parser = output::parse_seconds)]
    interval: Duration,
    /// Print JSON, one line for each sample
    #[arg(long)]
    json: bool,
}

struct Sample {
    time: Instant,
    processes: Vec<Process>,
}

impl Sample {
    fn take(pid: Option<u32>) -> Result<Self> {
        let snapshot::Answers { processes, silent } = snapshot::take(pid)?;
        silent.iter().for_each(output::complain);
        Ok(Self { time: Instant::now(), processes })
    }

    fn add_rates(&mut self, earlier: &Self) {
        let seconds = (self.time - earlier.time).as_secs_f64();
        let before: HashMap<_, _> =
            earlier.connections().map(|(process, it)| ((process.pid, &it.endpoint), it)).collect();
        for Process { pid, connections, .. } in &mut self.processes {
            for connection in connections {
                let old =
                    before.get(&(*pid, &connection.endpoint)).map_or(&[][..], |old| &old.paths);
                add_rates(&mut connection.paths, old, seconds);
            }
        }
    }

    fn connections(&self) -> impl Iterator<Item = (&Process, &Connection)> {
        self.processes
            .iter()
            .flat_map(|process| process.connections.iter().map(move |it| (process, it)))
    }

    fn print(&self, shows_all: bool) -> Result<()> {
        let drained = Vec::from_iter(inspect::drained_rails());
        if !drained.is_empty() {
            println!("Drained on this host: {}\n", output::printable(drained.join(", ")));
        }
        if self.processes.is_empty() {
            return output::table(["No process has an adapter open.".to_owned()]);
        }
        summary::print_rails(&self.processes)?;
        if shows_all {
            summary::print_paths(&self.processes)?;
        }
        match shows_all && !self.has_degraded_path() {
            true => Ok(()),
            false => summary::print_degraded(&self.processes),
        }
    }

    fn has_degraded_path(&self) -> bool {
        self.processes.iter().flat_map(Process::paths).any(Path::is_degraded)
    }
}

/// Fills in each path's rates since the sample `old`, and its share of the connection's rate. On an
/// idle connection, the share is that of the bytes so far.
fn add_rates(paths: &mut [Path], old: &[Path], seconds: f64) {
    for (index, path) in paths.iter_mut().enumerate() {
        let old = old.get(index).filter(|old| old.rail == path.rail);
        let out = old.map_or(0, |old| old.bytes_out);
        let inward = old.map_or(0, |old| old.bytes_in);
        path.bytes_out_per_second = path.bytes_out.saturating_sub(out) as f64 / seconds;
        path.bytes_in_per_second = path.bytes_in.saturating_sub(inward) as f64 / seconds;
    }
    let rate = |path: &Path| path.bytes_out_per_second + path.bytes_in_per_second;
    let is_busy = paths.iter().any(|path| rate(path) > 0.0);
    let weight = |path: &Path| {
        if is_busy { rate(path) } else { path.bytes_out as f64 + path.bytes_in as f64 }
    };
    let total: f64 = paths.iter().map(weight).sum();
    for path in paths {
        path.share = if total > 0.0 { weight(path) / total } else { 0.0 };
    }
}

/// Returns false if `--check` has found a degraded path.
pub fn show(options: &Options) -> Result<bool> {
    let mut last = Sample::take(options.pid)?;
    if let Some(pid) = options.pid {
        ensure!(snapshot::exists(pid), "there is no process {pid}");
        if last.processes.is_empty() && !options.watch {
            bail!("process {pid} {}", snapshot::explain_absence(pid));
        }
    }
    if options.prometheus {
        metrics::print(&last.processes)?;
        return Ok(!(options.check && last.has_degraded_path()));
    }
    loop {
        if options.watch || !last.processes.is_empty() {
            thread::sleep(options.interval);
        }
        let mut sample = Sample::take(options.pid)?;
        if options.watch && options.pid.is_some_and(|pid| !snapshot::exists(pid)) {
            return Ok(true);
        }
        sample.add_rates(&last);
        if options.json {
            output::json(&sample.processes)?;
        } else {
            if options.watch {
                print!("{}", if io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "\n" });
            }
            sample.print(options.all || options.pid.is_some())?;
        }
        if !options.watch {
            return Ok(!(options.check && sample.has_degraded_path()));
        }
        last = sample;
    }
}
