//! `datrail bench`: measures latency and bandwidth between two hosts, on one rail and on all.
//!
//! The private data of the server's accept holds `PROTOCOL` and the address and rkey of its buffer.
//! The server answers each send with a send of the same length.

mod client;
mod connection;
mod server;

pub use {connection::Connection, server::echo};

use crate::session::Session;
use anyhow::{Context, Result};
use std::env;

/// The name and the version of the protocol.
const PROTOCOL: &[u8] = b"datrail bench 1";
const LARGEST: u32 = 1 << 20;
pub const BUFFER_BYTES: u32 = 2 * LARGEST;

#[derive(clap::Args)]
pub struct Options {
    /// The server, by the address that it has printed. Without it, be the server
    host: Option<String>,
    /// The adapter; by default, the first that works. Both ends need the same kind
    #[arg(long, value_name = "NAME")]
    ia: Option<String>,
    /// The qualifier on which the server listens
    #[arg(long, default_value_t = 18600, value_parser = clap::value_parser!(u64).range(1..))]
    qualifier: u64,
    /// The sizes of the messages in bytes, up to 1048576
    #[arg(long, value_delimiter = ',', default_value = "8,512,4096,65536,262144,1048576",
        value_parser = clap::value_parser!(u32).range(1..=i64::from(LARGEST)))]
    sizes: Vec<u32>,
    /// How long each measurement takes
    #[arg(long, default_value = "0.5", value_parser = crate::output::parse_seconds)]
    seconds: std::time::Duration,
    /// Print JSON
    #[arg(long, requires = "host")]
    json: bool,
}

pub fn bench(options: &Options) -> Result<()> {
    let name = crate::list::choose_adapter(options.ia.clone())?;
    // The client compares a plain connection with a multipath one, so the connect flag must decide.
    // SAFETY: no adapter has been opened, so there is no other thread.
    unsafe { env::set_var("DATRAIL_MULTIPATH", "flag") };
    let session =
        Session::open(&name, BUFFER_BYTES).with_context(|| format!("cannot open {name}"))?;
    match &options.host {
        Some(host) => client::measure(&session, &name, host, options),
        None => server::serve(&session, &name, options.qualifier),
    }
}
