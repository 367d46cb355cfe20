//! Asking processes for their connections. `src/dat/monitor.rs` is the other end.

use crate::host;
use anyhow::{Context, Result, bail};
use datrail::inspect::{MONITOR_HEADING, MONITOR_PREFIX};
use nix::{
    errno::Errno,
    sys::{socket::*, time::TimeVal},
};
use serde::Serialize;
use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, IoSliceMut},
    os::fd::{AsRawFd, FromRawFd, RawFd},
};

const PATIENCE: TimeVal = TimeVal::new(5, 0);

#[derive(Serialize)]
pub struct Process {
    pub pid: u32,
    pub command: String,
    pub connections: Vec<Connection>,
}

#[derive(Serialize)]
pub struct Connection {
    pub adapter: String,
    pub endpoint: String,
    pub state: String,
    pub peer: String,
    pub qualifier: u64,
    pub paths: Vec<Path>,
}

#[derive(Default, Serialize)]
pub struct Path {
    pub rail: String,
    pub local: String,
    pub remote: String,
    pub is_up: bool,
    pub is_lead: bool,
    pub bytes_out: u64,
    pub bytes_in: u64,
    pub failovers: u64,
    pub replayed_bytes: u64,
    /// These three are from the sample before.
    pub bytes_out_per_second: f64,
    pub bytes_in_per_second: f64,
    pub share: f64,
}

/// The names of the sockets, one for each open adapter, by process.
pub fn find_sockets(pid: Option<u32>) -> BTreeMap<u32, Vec<String>> {
    let mut sockets = BTreeMap::<_, Vec<_>>::new();
    let table = fs::read("/proc/net/unix").unwrap_or_default();
    for name in String::from_utf8_lossy(&table).lines().filter_map(|line| line.split_once(" @")) {
        let owner = name
            .1
            .strip_prefix(MONITOR_PREFIX)
            .and_then(|rest| rest.split('/').next()?.parse().ok());
        if let Some(owner) = owner.filter(|owner| pid.is_none_or(|pid| pid == *owner)) {
            let names = sockets.entry(owner).or_default();
            if !names.iter().any(|known| known == name.1) {
                names.push(name.1.to_owned());
            }
        }
    }
    sockets.retain(|pid, _| exists(*pid));
    sockets
}

pub fn exists(pid: u32) -> bool {
    fs::exists(format!("/proc/{pid}")).unwrap_or(false)
}

/// `None` if the adapter has been closed meanwhile.
fn fetch(pid: u32, name: &str) -> Result<Option<String>> {
    let stream = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    setsockopt(&stream, sockopt::SendTimeout, &PATIENCE)?;
    setsockopt(&stream, sockopt::ReceiveTimeout, &PATIENCE)?;
    let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
    let mut data = [IoSliceMut::new(&mut byte)];
    let answer =
        connect(stream.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?).and_then(|()| {
            // Anybody can take such a name.
            if getsockopt(&stream, sockopt::PeerCredentials)?.pid() as u32 != pid {
                return Err(Errno::ECONNREFUSED);
            }
            recvmsg::<()>(
                stream.as_raw_fd(),
                &mut data,
                Some(&mut space),
                MsgFlags::MSG_CMSG_CLOEXEC,
            )
        });
    let answer = match answer {
        Err(Errno::ECONNREFUSED | Errno::ECONNRESET) | Ok(RecvMsg { bytes: 0, .. }) => {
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
    Ok(Some(io::read_to_string(file.context("the answer is no file")?)?))
}

/// Later versions may add kinds of line, and fields at the ends.
fn parse(text: &str) -> Option<Vec<Connection>> {
    let mut connections = Vec::<Connection>::new();
    for line in text.strip_prefix(MONITOR_HEADING)?.lines() {
        // The text is another user's, when root reads it.
        let printable = |field: &str| field.replace(char::is_control, "?");
        match line.split('\t').collect::<Vec<_>>()[..] {
            ["connection", adapter, endpoint, state, peer, qualifier, ..] => {
                connections.push(Connection {
                    adapter: printable(adapter),
                    endpoint: printable(endpoint),
                    state: printable(state),
                    peer: printable(peer),
                    qualifier: qualifier.parse().ok()?,
                    paths: Vec::new(),
                })
            }
            ["path", rail, local, remote, is_up, is_lead, out, inward, failovers, replayed, ..] => {
                connections.last_mut()?.paths.push(Path {
                    rail: printable(rail),
                    local: printable(local),
                    remote: printable(remote),
                    is_up: is_up.parse().ok()?,
                    is_lead: is_lead.parse().ok()?,
                    bytes_out: out.parse().ok()?,
                    bytes_in: inward.parse().ok()?,
                    failovers: failovers.parse().ok()?,
                    replayed_bytes: replayed.parse().ok()?,
                    ..Path::default()
                });
            }
            _ => {}
        }
    }
    Some(connections)
}

pub fn take(pid: u32, sockets: &[String]) -> Result<Process> {
    let mut connections = Vec::new();
    for name in sockets {
        if let Some(text) = fetch(pid, name)? {
            connections.extend(
                parse(&text).with_context(|| {
                    format!("process {pid} has a newer library than this command")
                })?,
            );
        }
    }
    let command = host::read(&format!("/proc/{pid}/comm")).unwrap_or_default();
    Ok(Process { pid, command: command.replace(char::is_control, "?"), connections })
}
