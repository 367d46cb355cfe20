//! Asks running processes for their connections, over the abstract socket that each open adapter
//! listens on. `src/dat/monitor.rs` is the other end.

use crate::{installation, output::printable, procfs};
use anyhow::{Context, Result, bail};
use datrail::inspect::{MONITOR_HEADING, MONITOR_PREFIX};
use nix::{
    errno::Errno,
    sys::{socket::*, time::TimeVal},
};
use serde::Serialize;
use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, IoSliceMut, Read},
    os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
};

const TIMEOUT: TimeVal = TimeVal::new(5, 0);
/// Enough for a hundred thousand connections of eight paths.
const MAX_ANSWER_BYTES: u64 = 128 << 20;

#[derive(Default, Serialize)]
pub struct Process {
    pub pid: u32,
    pub command: String,
    pub rank: Option<u32>,
    pub rails: Vec<Rail>,
    pub connections: Vec<Connection>,
}

impl Process {
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.connections.iter().flat_map(|connection| &connection.paths)
    }

    pub fn title(&self) -> String {
        let rank = self.rank.map(|rank| format!(", rank {rank}")).unwrap_or_default();
        format!("{} {}{rank}", self.pid, self.command)
    }

    fn rail(&mut self, name: String) -> &mut Rail {
        let index = self.rails.iter().position(|rail| rail.name == name).unwrap_or_else(|| {
            self.rails.push(Rail { name, ..Rail::default() });
            self.rails.len() - 1
        });
        &mut self.rails[index]
    }
}

/// The counters include the connections that have ended.
#[derive(Default, Serialize)]
pub struct Rail {
    pub name: String,
    /// `up`, `down`, `standby` or `drained`. `None` if no open adapter has the rail.
    pub state: Option<String>,
    pub bytes_out: u64,
    pub bytes_in: u64,
    pub failovers: u64,
    pub replayed_bytes: u64,
}

#[derive(Serialize)]
pub struct Connection {
    pub adapter: String,
    pub endpoint: String,
    pub state: String,
    pub peer: String,
    pub qualifier: u64,
    /// `None` if the library is too old to say.
    pub is_multipath: Option<bool>,
    pub paths: Vec<Path>,
}

#[derive(Default, Serialize)]
pub struct Path {
    pub rail: String,
    pub local: String,
    pub remote: String,
    pub is_up: bool,
    /// Whether this is the primary path. The JSON keeps the released name.
    pub is_lead: bool,
    pub bytes_out: u64,
    pub bytes_in: u64,
    pub failovers: u64,
    pub replayed_bytes: u64,
    /// `up`, `down`, `joining`, `standby`, `drained`, or `withdrawn` by the peer.
    pub state: String,
    /// Why it is down.
    pub why: Option<String>,
    /// It may carry work, even if it is not up.
    #[serde(skip)]
    pub has_qp: bool,
    /// This and the next two fields are computed from the previous sample.
    pub bytes_out_per_second: f64,
    pub bytes_in_per_second: f64,
    pub share: f64,
}

impl Path {
    pub fn is_degraded(&self) -> bool {
        self.state == "down"
    }
}

/// The monitor sockets of process `pid`, or of all processes: one for each open adapter. A name
/// holds the id that the process has in its own PID namespace.
fn socket_names(pid: Option<u32>) -> BTreeSet<String> {
    let inner = pid.map(|pid| {
        let status = procfs::read(&format!("/proc/{pid}/status")).unwrap_or_default();
        let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
        format!(
            "{}/",
            ids.and_then(|ids| ids.split_whitespace().next_back()).unwrap_or(&pid.to_string())
        )
    });
    let prefix = format!("{MONITOR_PREFIX}{}", inner.unwrap_or_default());
    let table = fs::read("/proc/net/unix").unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    let names = table.lines().filter_map(|line| Some(line.split_once(" @")?.1));
    names.filter(|name| name.starts_with(&prefix)).map(String::from).collect()
}

pub fn exists(pid: u32) -> bool {
    fs::exists(format!("/proc/{pid}")).unwrap_or(false)
}

struct Monitor {
    stream: OwnedFd,
    /// From the socket's credentials, since any process could have chosen the socket's name.
    pid: u32,
}

/// Returns `None` if the socket has been closed meanwhile.
fn connect_to_monitor(name: &str) -> Result<Option<Monitor>> {
    let stream = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    setsockopt(&stream, sockopt::SendTimeout, &TIMEOUT)?;
    setsockopt(&stream, sockopt::ReceiveTimeout, &TIMEOUT)?;
    match connect(stream.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?) {
        Err(Errno::ECONNREFUSED) => return Ok(None),
        outcome => outcome.with_context(|| format!("{} does not answer", name.escape_debug()))?,
    }
    let pid = getsockopt(&stream, sockopt::PeerCredentials)?.pid() as u32;
    Ok(Some(Monitor { stream, pid }))
}

/// Receives the monitor's report, which comes as a file descriptor. `None` if the adapter has been
/// closed meanwhile.
fn fetch(stream: &OwnedFd, pid: u32) -> Result<Option<String>> {
    let mut byte = [0];
    let mut space = nix::cmsg_space!(RawFd);
    let mut data = [IoSliceMut::new(&mut byte)];
    let answer =
        recvmsg::<()>(stream.as_raw_fd(), &mut data, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC);
    let answer = match answer {
        Err(Errno::ECONNRESET) | Ok(RecvMsg { bytes: 0, .. }) => {
            return Ok(None);
        }
        Err(Errno::EAGAIN) => bail!("process {pid} does not answer; it may be stopped"),
        answer => answer?,
    };
    let Some(ControlMessageOwned::ScmRights(descriptors)) = answer.cmsgs()?.next() else {
        bail!("only root and the user of process {pid} may see its connections");
    };
    // SAFETY: the kernel has just given this process the descriptor.
    let file = descriptors.first().map(|&descriptor| unsafe { File::from_raw_fd(descriptor) });
    let file = file.filter(|file| file.metadata().is_ok_and(|kind| kind.is_file()));
    Ok(Some(io::read_to_string(file.context("the answer is no file")?.take(MAX_ANSWER_BYTES))?))
}

/// Adds a monitor's report to `process`. Unknown lines and extra last fields, which later versions may
/// add, are skipped. Release 7061f02 has only the first fields of `connection` and `path`.
fn parse(text: &str, process: &mut Process) -> Option<()> {
    for line in text.strip_prefix(MONITOR_HEADING)?.lines() {
        match line.split('\t').collect::<Vec<_>>()[..] {
            ["process", rank, ..] => process.rank = rank.parse().ok(),
            ["rail", name, state, ..] => {
                process.rail(printable(name)).state = Some(printable(state))
            }
            // Each adapter gives the whole process's totals, so the last are the latest.
            ["total", name, out, inward, failovers, replayed, ..] => {
                let rail = process.rail(printable(name));
                rail.bytes_out = out.parse().ok()?;
                rail.bytes_in = inward.parse().ok()?;
                rail.failovers = failovers.parse().ok()?;
                rail.replayed_bytes = replayed.parse().ok()?;
            }
            ["connection", adapter, endpoint, state, peer, qualifier, ref later @ ..] => {
                process.connections.push(Connection {
                    adapter: printable(adapter),
                    endpoint: printable(endpoint),
                    state: printable(state),
                    peer: printable(peer),
                    qualifier: qualifier.parse().ok()?,
                    is_multipath: later.first().and_then(|it| it.parse().ok()),
                    paths: Vec::new(),
                })
            }
            [
                "path",
                rail,
                local,
                remote,
                is_up,
                is_lead,
                out,
                inward,
                failovers,
                replayed,
                ref later @ ..,
            ] => {
                let connection = process.connections.last_mut()?;
                let is_up = is_up.parse().ok()?;
                let (state, has_qp, why) = match *later {
                    [state, has_qp, why, ..] => (state, has_qp.parse().ok()?, why),
                    _ if is_up => ("up", true, ""),
                    _ if connection.state == "connecting" => ("joining", true, ""),
                    _ => ("down", false, ""),
                };
                connection.paths.push(Path {
                    rail: printable(rail),
                    local: printable(local),
                    remote: printable(remote),
                    is_up,
                    is_lead: is_lead.parse().ok()?,
                    bytes_out: out.parse().ok()?,
                    bytes_in: inward.parse().ok()?,
                    failovers: failovers.parse().ok()?,
                    replayed_bytes: replayed.parse().ok()?,
                    state: printable(state),
                    why: (!why.is_empty()).then(|| printable(why)),
                    has_qp,
                    ..Path::default()
                });
            }
            _ => {}
        }
    }
    Some(())
}

pub struct Answers {
    pub processes: Vec<Process>,
    /// Why each of the other adapters has given no answer.
    pub silent: Vec<anyhow::Error>,
}

/// Asks the process `only`, or else all processes.
pub fn take(only: Option<u32>) -> Result<Answers> {
    let mut found = BTreeMap::<u32, Process>::new();
    let mut ask = |name: &str| -> Result<()> {
        let is_wanted =
            |&Monitor { pid, .. }: &Monitor| only.is_none_or(|only| only == pid) && exists(pid);
        if let Some(Monitor { stream, pid }) = connect_to_monitor(name)?.filter(is_wanted)
            && let Some(text) = fetch(&stream, pid)?
        {
            let command = printable(procfs::read(&format!("/proc/{pid}/comm")).unwrap_or_default());
            let process =
                found.entry(pid).or_insert(Process { pid, command, ..Process::default() });
            parse(&text, process)
                .with_context(|| format!("process {pid} has a newer library than this command"))?;
        }
        Ok(())
    };
    let mut silent = Vec::new();
    for name in socket_names(only) {
        match ask(&name) {
            Err(error) if only.is_none() => silent.push(error),
            outcome => outcome?,
        }
    }
    Ok(Answers { processes: found.into_values().collect(), silent })
}

/// Why a process that exists has no monitor socket, as the end of a sentence about the process.
pub fn explain_absence(pid: u32) -> &'static str {
    let maps = procfs::read(&format!("/proc/{pid}/maps")).unwrap_or_default();
    let library = maps
        .lines()
        .filter_map(|line| line.get(line.find('/')?..))
        .find(|path| path.contains("/libdat2.so"));
    match library {
        Some(path) if !installation::is_ours(path.as_ref()) => {
            "has loaded a libdat2 that is not datrail; see `datrail run`"
        }
        None if !maps.is_empty() => {
            "has not loaded libdat2; if it is a launcher, leave the process id out"
        }
        _ => "has no adapter open, has the setting monitor off, or is in another network namespace",
    }
}
