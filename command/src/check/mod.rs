//! `datrail check`: proves each rail between two hosts, and the failover between them.
//!
//! The client makes three kinds of connection to the server:
//!
//! 1. One to `--qualifier`, on which it asks for the server's `Host`, a part in each message.
//! 2. A plain one on each pair of rails, to the qualifiers that follow. The server answers there as
//!    `datrail bench` does.
//! 3. A multipath one to `--qualifier`, for the verified traffic.

mod client;
mod host;
mod rail;
mod server;
mod traffic;

use crate::{bench, list, session::Session};
use anyhow::{Context, Result};
use datrail::inspect;
use host::Host;
use std::env;

/// The name and the version of the protocol.
const PROTOCOL: &[u8] = b"datrail check 1";
/// The most bytes of a message about a host. It must pass a rail that drops large packets.
const MESSAGE_BYTES: u32 = 800;

#[derive(clap::Args)]
pub struct Options {
    /// The server, by the address that it has printed. Without it, be the server
    host: Option<String>,
    /// The adapter; by default, the first that works. Both ends need the same kind
    #[arg(long, value_name = "NAME")]
    ia: Option<String>,
    /// The qualifier on which the server listens. It also takes one after it for each rail
    #[arg(long, default_value_t = 18700, value_parser = clap::value_parser!(u64).range(1..=64000))]
    qualifier: u64,
    /// The seconds to wait for an answer before a rail counts as dead
    #[arg(long, default_value = "5", value_parser = crate::output::parse_seconds)]
    timeout: std::time::Duration,
    /// Print a report in JSON, with the versions of both hosts' devices, firmware and drivers
    #[arg(long, requires = "host")]
    json: bool,
}

impl Options {
    fn qualifier_of_rail(&self, index: usize) -> u64 {
        self.qualifier + 1 + index as u64
    }
}

/// Returns whether all has passed.
pub fn check(options: &Options) -> Result<bool> {
    let name = list::choose_adapter(options.ia.clone())?;
    // The connect flag must decide which connections have multipath, and those need all their paths.
    // SAFETY: no adapter has been opened, so there is no other thread.
    unsafe {
        env::set_var("DATRAIL_MULTIPATH", "flag");
        env::set_var("DATRAIL_EXTRA_PATHS", "eager");
    }
    let entry = inspect::look_up(&name).map_err(|error| anyhow::anyhow!("{error}"))?;
    let (host, interfaces) = Host::examine(&entry)?;
    let _dat_conf = host::name_adapters(&entry, &interfaces)?;
    let session =
        Session::open(&host::adapter_of(None), traffic::BUFFER_BYTES.max(bench::BUFFER_BYTES))
            .with_context(|| format!("cannot open {name}"))?;
    match &options.host {
        Some(peer) => client::check(&session, host, &interfaces, peer, options),
        None => server::serve(&session, &host, options).map(|()| true),
    }
}
