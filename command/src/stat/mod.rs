//! `datrail stat`: samples the connections of running processes twice, and shows each path's rates.

mod snapshot;

use crate::output::{self, bytes};
use anyhow::{Result, bail, ensure};
use snapshot::{Connection, Path, Process};
use std::{
    collections::HashMap,
    io::{self, IsTerminal},
    thread,
    time::{Duration, Instant},
};

#[derive(clap::Args)]
pub struct Options {
    /// The process; by default, all that this user may see
    pid: Option<u32>,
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
        let processes = snapshot::take(pid)?;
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

    fn print(&self) -> Result<()> {
        if self.connections().next().is_none() {
            let pids: Vec<_> =
                self.processes.iter().map(|process| process.pid.to_string()).collect();
            return output::table([match pids.is_empty() {
                true => "No process has an adapter open.".to_owned(),
                false => format!("There is no connection in process {}.", pids.join(", ")),
            }]);
        }
        let heading = "PROCESS\tADAPTER\tCONNECTION\tRAIL\tPEER\tSTATE\tOUT/S\tIN/S\tSHARE\tOUT\tIN\tFAILOVERS";
        let rows = self.connections().flat_map(|(process, connection)| {
            connection.paths.iter().enumerate().map(move |(index, path)| {
                let Connection { adapter, peer, qualifier, .. } = connection;
                let owner =
                    format!("{} {}\t{adapter}\t{peer}:{qualifier}", process.pid, process.command);
                format!("{}\t{}", if index == 0 { &owner } else { "\t\t" }, row(connection, path))
            })
        });
        output::table([heading.to_owned()].into_iter().chain(rows))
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

fn row(connection: &Connection, path: &Path) -> String {
    let state = match (connection.state.as_str(), path.is_up) {
        ("connected", true) if path.is_lead && connection.paths.len() > 1 => "up, lead",
        ("connected", true) => "up",
        ("connected", false) => "down",
        (other, _) => other,
    };
    let [out_rate, in_rate, out, inward] = [
        path.bytes_out_per_second,
        path.bytes_in_per_second,
        path.bytes_out as f64,
        path.bytes_in as f64,
    ]
    .map(bytes);
    let Path { rail, remote, failovers, .. } = path;
    let share = 100.0 * path.share;
    format!(
        "{rail}\t{remote}\t{state}\t{out_rate}\t{in_rate}\t{share:.0}%\t{out}\t{inward}\t{failovers}"
    )
}

pub fn show(options: &Options) -> Result<()> {
    let mut last = Sample::take(options.pid)?;
    if let Some(pid) = options.pid {
        ensure!(snapshot::exists(pid), "there is no process {pid}");
        if last.processes.is_empty() && !options.watch {
            bail!("process {pid} {}", snapshot::explain_absence(pid));
        }
    }
    loop {
        if options.watch || !last.processes.is_empty() {
            thread::sleep(options.interval);
        }
        let mut sample = Sample::take(options.pid)?;
        if options.watch && options.pid.is_some_and(|pid| !snapshot::exists(pid)) {
            return Ok(());
        }
        sample.add_rates(&last);
        if options.json {
            output::json(&sample.processes)?;
        } else {
            if options.watch {
                print!("{}", if io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "\n" });
            }
            sample.print()?;
        }
        if !options.watch {
            return Ok(());
        }
        last = sample;
    }
}
