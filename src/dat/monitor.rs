//! Serves `datrail stat` with an IA's connections, from counters that are kept anyway.
//!
//! The socket has an abstract name, so that nothing outlives the process. The answer is a file
//! in memory, so that a slow reader holds nobody up. `docs/architecture.md` has its format.

use super::{
    ep::{Ep, LivePeer},
    handle::Handle,
    ia_core::IaCore,
    rail_totals,
};
use crate::{
    multipath::{RailState, RailUse},
    runtime::{
        diagnostics,
        logger::printable,
        reactor::{Interest, Watch},
    },
    spec::*,
    transport::{PathStatistics, Traffic},
};
use nix::{
    sys::{
        memfd::{MFdFlags, memfd_create},
        socket::{ControlMessage, MsgFlags, getsockopt, sendmsg, sockopt::PeerCredentials},
    },
    unistd::geteuid,
};
use std::{
    fs::{self, File},
    io::{self, BufWriter, IoSlice, Seek, Write},
    os::{
        fd::AsRawFd,
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    process,
    sync::{Arc, Weak},
};

/// The start of the socket's name. The process id and a random number follow.
pub const MONITOR_PREFIX: &str = "datrail/";
pub const MONITOR_HEADING: &str = "datrail-stat 1\n";
const ANSWERS_PER_WAKE: usize = 16;
const NOBODY: u32 = 65534;

/// Starts listening for `datrail stat`. A failure is only logged, since the IA works without it.
pub fn start(ia: &Arc<IaCore>) -> Option<Watch> {
    let open = || -> io::Result<Watch> {
        let name = format!("{MONITOR_PREFIX}{}/{:x}", process::id(), getrandom::u64().unwrap_or(0));
        let listener = Arc::new(UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?);
        listener.set_nonblocking(true)?;
        let watched = listener.clone();
        let weak = Arc::downgrade(ia);
        let on_readable = move || serve(&listener, &weak);
        let watch = ia.reactor.watch(watched, on_readable);
        let watch = watch.map_err(|error| io::Error::other(error.to_string()))?;
        // Edge-triggered, since a process that is out of descriptors cannot accept, and would spin.
        watch.set_interest(Interest::EPOLLIN | Interest::EPOLLET);
        Ok(watch)
    };
    let opened = ia.settings.monitor.then(open)?;
    opened.inspect_err(|error| log::warn!("datrail stat will not see {}: {error}", ia.name)).ok()
}

fn serve(listener: &Arc<UnixListener>, weak: &Weak<IaCore>) {
    let Some(ia) = weak.upgrade() else { return };
    for _ in 0..ANSWERS_PER_WAKE {
        let Ok((stream, _)) = listener.accept() else { return };
        if let Err(error) = answer(&ia, &stream) {
            log::debug!("datrail stat gets no answer: {error}");
        }
    }
    let listener = listener.clone();
    let weak = weak.clone();
    ia.reactor.defer(move || serve(&listener, &weak));
}

/// Whether the user `asker` may read the statistics: only root and this process's user may. In a
/// user namespace every unmapped user appears as `nobody`, so that id proves nothing there.
fn may_read(asker: u32) -> bool {
    let all_have_ids =
        || fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.contains("4294967295"));
    asker == 0 || (asker == geteuid().as_raw() && (asker != NOBODY || all_have_ids()))
}

/// Sends one byte, with the file's descriptor attached if the asker may read the statistics.
fn answer(ia: &Arc<IaCore>, stream: &UnixStream) -> io::Result<()> {
    let asker = getsockopt(stream, PeerCredentials)?.uid();
    let file = may_read(asker).then(|| write_file(ia)).transpose()?;
    let descriptor = file.as_ref().map(|file| [file.as_raw_fd()]);
    let rights = descriptor.as_ref().map(|descriptor| ControlMessage::ScmRights(descriptor));
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
    sendmsg::<()>(stream.as_raw_fd(), &[IoSlice::new(&[0])], rights.as_slice(), flags, None)?;
    Ok(())
}

fn write_file(ia: &Arc<IaCore>) -> io::Result<File> {
    let mut out = BufWriter::new(File::from(memfd_create("datrail-stat", MFdFlags::MFD_CLOEXEC)?));
    out.write_all(MONITOR_HEADING.as_bytes())?;
    writeln!(out, "process\t{}", diagnostics::rank().map(|it| it.to_string()).unwrap_or_default())?;
    let rails = ia.rails.review();
    for RailState { label, rail_use, is_running } in &rails {
        writeln!(out, "rail\t{label}\t{}", rail_use.state(*is_running))?;
    }
    for handle in Handle::<Ep>::all_of(ia) {
        let seen = handle.find().and_then(|mut ep| {
            ep.add_to_totals();
            Some((ep.live_peer()?, ep.paths(), ep.traffic()))
        });
        let Some((LivePeer { state, address: peer, qualifier }, mut paths, traffic)) = seen else {
            continue;
        };
        let name = printable(&ia.name);
        let ep = handle.raw();
        let remote = peer.ip();
        let status = match state {
            DAT_EP_STATE_CONNECTED => "connected",
            DAT_EP_STATE_DISCONNECT_PENDING => "closing",
            _ => "connecting",
        };
        let is_multipath = !paths.is_empty();
        writeln!(
            out,
            "connection\t{name}\t{ep:p}\t{status}\t{remote}\t{qualifier}\t{is_multipath}"
        )?;
        if paths.is_empty() {
            let local = ia.adapter.info().address.ip();
            let is_up = status != "connecting";
            paths.push(PathStatistics {
                rail: 0,
                local,
                remote,
                is_up,
                is_lead: true,
                is_unneeded: false,
                has_qp: true,
                is_withdrawn: false,
                failure: None,
                traffic,
            });
        }
        for path in paths {
            let PathStatistics { rail, local, remote, is_up, is_lead, has_qp, traffic, .. } = path;
            let Traffic { bytes_out, bytes_in, failovers, replayed_bytes, .. } = traffic;
            let rail_use = rails.get(usize::from(rail)).map_or(RailUse::Normal, |it| it.rail_use);
            let state = match path.failure {
                _ if is_up => "up",
                _ if rail_use != RailUse::Normal => rail_use.state(true),
                Some(_) => "down",
                None if path.is_withdrawn => "withdrawn",
                None => "joining",
            };
            let why = path.failure.filter(|_| state == "down").unwrap_or_default();
            write!(out, "path\t{}\t{local}\t{remote}\t{is_up}\t{is_lead}", ia.rails.label(rail))?;
            write!(out, "\t{bytes_out}\t{bytes_in}\t{failovers}\t{replayed_bytes}")?;
            writeln!(out, "\t{state}\t{has_qp}\t{why}")?;
        }
    }
    for (rail, Traffic { bytes_out, bytes_in, failovers, replayed_bytes, .. }) in rail_totals::all()
    {
        writeln!(out, "total\t{rail}\t{bytes_out}\t{bytes_in}\t{failovers}\t{replayed_bytes}")?;
    }
    let mut file = out.into_inner()?;
    file.rewind().map(|()| file)
}
