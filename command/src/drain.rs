//! `datrail drain`: takes a rail out of use on this host, and brings it back.
//!
//! The state is a file in `DRAINED_FOLDER`. A process reads that folder when it opens its rails, and
//! whenever it answers `datrail stat`. So the samples that this command waits with also tell it.

use crate::{
    output,
    stat::snapshot::{self, Process},
};
use anyhow::{Context, Result, ensure};
use datrail::inspect::{self, DRAINED_FOLDER};
use nix::{
    net::if_::{if_indextoname, if_nametoindex},
    sys::stat::{Mode, umask},
};
use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::Path,
    thread,
    time::{Duration, Instant},
};

const SAMPLE_PAUSE: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Options {
    /// A netdev, or an RDMA port such as mlx5_0:1
    rail: String,
    /// Bring the rail back
    #[arg(long)]
    undo: bool,
    /// The seconds to wait for the connections to leave
    #[arg(long, default_value = "30", value_parser = output::parse_seconds)]
    timeout: Duration,
}

/// The name under which a rail is drained. For an RDMA port that is its netdev's, if it has one, so that
/// TCP leaves the cable too.
fn canonical_name(rail: &str) -> Option<String> {
    match inspect::ports().into_iter().find(|port| port.to_string() == rail) {
        Some(port) => port.details().netdev.or(Some(rail.to_owned())),
        // The kernel also takes a netdev's alternative names, by which no process knows it.
        None => if_nametoindex(rail).and_then(if_indextoname).ok()?.into_string().ok(),
    }
}

/// Returns false if a connection is still on the rail.
pub fn drain(options: &Options) -> Result<bool> {
    ensure!(nix::unistd::geteuid().is_root(), "only root may drain a rail, or undo that");
    // A rail that is being replaced may be absent when its drain is undone.
    let known = inspect::drained_rails().take(&options.rail);
    let name = known.or_else(|| canonical_name(&options.rail)).with_context(|| {
        format!("{} is no netdev or RDMA port of this host; see `datrail list`", options.rail)
    })?;
    let marker = Path::new(DRAINED_FOLDER).join(&name);
    if options.undo {
        if marker.exists() {
            fs::remove_file(&marker)
                .with_context(|| format!("cannot remove {}", marker.display()))?;
        }
        snapshot::take(None)?;
        println!("{} is in use again.", output::printable(name));
        return Ok(true);
    }
    // Every user's processes must be able to read the folder.
    umask(Mode::from_bits_truncate(0o022));
    fs::create_dir_all(DRAINED_FOLDER)
        .and_then(|()| File::create(&marker))
        .with_context(|| format!("cannot create {}", marker.display()))?;
    await_unused(&name, options.timeout)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Obstacle {
    Plain,
    EarlierRelease,
    LastPath,
    Held,
}

impl Obstacle {
    fn text(self) -> &'static str {
        match self {
            Self::Plain => "a plain connection",
            Self::EarlierRelease => "its library cannot drain",
            Self::LastPath => "it has no other path",
            Self::Held => "its work, or its peer, cannot move",
        }
    }
}

/// For each process and obstacle, how many connections are on the rail `name`.
fn remaining(processes: &[Process], name: &str) -> BTreeMap<(String, Obstacle), usize> {
    let on_it = |port: &inspect::PortName| port.details().netdev.as_deref() == Some(name);
    let mut labels: Vec<_> =
        inspect::ports().into_iter().filter(on_it).map(|it| it.to_string()).collect();
    labels.push(name.to_owned());
    // A process may know the rail by yet another name, such as that of a VLAN on its port.
    let is_only_drain = inspect::drained_rails().len() == 1;
    let mut found = BTreeMap::new();
    for process in processes {
        let is_meant = |rail: &String| {
            let is_drained =
                |it: &snapshot::Rail| it.name == *rail && it.state.as_deref() == Some("drained");
            labels.contains(rail) || (is_only_drain && process.rails.iter().any(is_drained))
        };
        for connection in &process.connections {
            let (on_rail, others): (Vec<_>, Vec<_>) =
                connection.paths.iter().filter(|it| it.has_qp).partition(|it| is_meant(&it.rail));
            let obstacle = match connection.is_multipath {
                _ if on_rail.is_empty() => continue,
                None => Obstacle::EarlierRelease,
                Some(false) => Obstacle::Plain,
                Some(true) if others.iter().any(|path| path.is_up) => Obstacle::Held,
                Some(true) => Obstacle::LastPath,
            };
            *found.entry((process.title(), obstacle)).or_default() += 1;
        }
    }
    found
}

fn await_unused(name: &str, timeout: Duration) -> Result<bool> {
    let start = Instant::now();
    let (left, silent) = loop {
        let snapshot::Answers { processes, silent } = snapshot::take(None)?;
        let left = remaining(&processes, name);
        // A connection looks plain until its handshake has ended.
        let is_connecting =
            processes.iter().flat_map(|it| &it.connections).any(|it| it.state == "connecting");
        let may_leave =
            |(_, obstacle): &(_, Obstacle)| is_connecting || *obstacle >= Obstacle::LastPath;
        if !left.keys().any(may_leave) || start.elapsed() > timeout {
            break (left, silent);
        }
        thread::sleep(SAMPLE_PAUSE);
    };
    let name = output::printable(name);
    silent.iter().for_each(output::complain);
    if left.is_empty() && silent.is_empty() {
        println!("{name} is drained: no connection uses it.");
        return Ok(true);
    }
    println!("{name} is drained for connections that can leave it, but may still be in use.");
    let rows = left
        .iter()
        .map(|((process, why), count)| output::row([process, &count.to_string(), why.text()]));
    if !left.is_empty() {
        output::table(["PROCESS\tCONNECTIONS\tWHY IT STAYS".to_owned()].into_iter().chain(rows))?;
    }
    Ok(false)
}
