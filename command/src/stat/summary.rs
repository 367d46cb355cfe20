//! The tables of `datrail stat`, which fit 80 columns.

use super::snapshot::{Connection, Path, Process};
use crate::output::{self, bytes, or_dash, row};
use anyhow::Result;
use std::collections::{BTreeMap, BTreeSet};

const COLUMNS: usize = 80;

#[derive(Default)]
struct RailSum<'a> {
    states: BTreeSet<&'a str>,
    paths_up: usize,
    paths_down: usize,
    rates: [f64; 2],
    totals: [u64; 2],
    failovers: u64,
}

/// Prints the totals of each rail over all processes.
pub fn print_rails(processes: &[Process]) -> Result<()> {
    let mut sums = BTreeMap::<&str, RailSum<'_>>::new();
    for process in processes {
        for rail in &process.rails {
            let sum = sums.entry(&rail.name).or_default();
            sum.states.extend(rail.state.as_deref());
            sum.totals[0] = sum.totals[0].saturating_add(rail.bytes_out);
            sum.totals[1] = sum.totals[1].saturating_add(rail.bytes_in);
            sum.failovers = sum.failovers.saturating_add(rail.failovers);
        }
        for path in process.paths() {
            let sum = sums.entry(&path.rail).or_default();
            sum.paths_up += usize::from(path.is_up);
            sum.paths_down += usize::from(path.is_degraded());
            sum.rates[0] += path.bytes_out_per_second;
            sum.rates[1] += path.bytes_in_per_second;
        }
    }
    let heading = "RAIL\tSTATE\tUP\tDOWN\tOUT/S\tIN/S\tOUT\tIN\tFAILOVERS".to_owned();
    let rows = sums.into_iter().map(|(name, sum)| {
        // Processes can differ, as in their standby rails. The most notable state is shown.
        let state =
            ["drained", "down", "up", "standby"].into_iter().find(|it| sum.states.contains(it));
        let counts = [sum.paths_up, sum.paths_down].map(|count| count.to_string());
        let amounts = sum.rates.into_iter().chain(sum.totals.map(|total| total as f64)).map(bytes);
        let start = [name.to_owned(), or_dash(state)].into_iter().chain(counts);
        row(start.chain(amounts).chain([sum.failovers.to_string()]))
    });
    output::table([heading].into_iter().chain(rows))
}

/// Prints the paths that are down, grouped by the reason, with one row for each process and peer.
pub fn print_degraded(processes: &[Process]) -> Result<()> {
    let mut reasons = BTreeMap::<&str, BTreeMap<_, usize>>::new();
    for process in processes {
        for path in process.paths().filter(|path| path.is_degraded()) {
            let key = (process.pid, process.rank, &path.rail, &path.remote);
            let why = path.why.as_deref().unwrap_or("its library does not say why");
            *reasons.entry(why).or_default().entry(key).or_default() += 1;
        }
    }
    if reasons.is_empty() {
        let connections: usize = processes.iter().map(|it| it.connections.len()).sum();
        let processes = processes.len();
        return output::table([format!(
            "\nNo path is degraded. Processes: {processes}, connections: {connections}; --all shows them."
        )]);
    }
    for (why, paths) in reasons {
        let title = format!("\n{}", textwrap::fill(&format!("Down: {why}"), COLUMNS));
        let rows = paths.into_iter().map(|((pid, rank, rail, peer), count)| {
            row([&pid.to_string(), &or_dash(rank), rail, peer, &count.to_string()])
        });
        output::table([title, "PID\tRANK\tRAIL\tPEER\tPATHS".to_owned()].into_iter().chain(rows))?;
    }
    Ok(())
}

/// Prints every path, under the name of its process and connection.
pub fn print_paths(processes: &[Process]) -> Result<()> {
    for process in processes {
        for connection in &process.connections {
            let Connection { adapter, peer, qualifier, paths, .. } = connection;
            let title = format!("{}: {adapter} to {peer}:{qualifier}", process.title());
            let heading = "RAIL\tPEER\tSTATE\tOUT/S\tIN/S\tSHARE\tFAILOVERS".to_owned();
            let start = [format!("\n{}", textwrap::fill(&title, COLUMNS)), heading];
            output::table(
                start.into_iter().chain(paths.iter().map(|it| path_row(connection, it))),
            )?;
        }
    }
    Ok(())
}

fn path_row(connection: &Connection, path: &Path) -> String {
    let state = match connection.state.as_str() {
        "connected" if path.is_up && path.is_lead && connection.paths.len() > 1 => "up, lead",
        "connected" => &path.state,
        other => other,
    };
    let [out, inward] = [path.bytes_out_per_second, path.bytes_in_per_second].map(bytes);
    let share = format!("{:.0}%", 100.0 * path.share);
    row([&path.rail, &path.remote, state, &out, &inward, &share, &path.failovers.to_string()])
}
