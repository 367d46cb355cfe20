//! A connection that can be one path of several: it can be cut, and tell how far it got.

use super::{ConnectRequest, Connection, Operation, Request, Result};
use std::{net::IpAddr, time::Duration};

/// `Path::post_bytes` takes this much on every adapter.
pub const MIN_INLINE: u32 = 64;

/// What a listener that agrees to several paths adds to its accept.
pub type Offer = [u8; 24];

/// What a request to connect asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Paths {
    #[default]
    One,
    Requested,
    /// An accept without an offer is taken for a refusal.
    Required,
    /// A further path, to a listener of the library's own.
    Join,
}

#[derive(Clone, Copy)]
pub struct PathSpec {
    /// How long the peer may be silent, once it has agreed to several paths.
    pub timeout: Duration,
    /// It carries only a few small messages, so that silence cannot mean congestion.
    pub is_control: bool,
}

/// How far the peer has carried out a list of requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub whole: usize,
    /// What has landed of the next one, if that is a write.
    pub bytes: u32,
}

pub trait Path: Connection {
    fn accept_with_offer(
        &mut self,
        request: Box<dyn ConnectRequest>,
        private_data: &[u8],
        offer: Offer,
    ) -> Result<()>;
    /// What came with the accept, once the connection is established.
    fn offer(&self) -> Option<Offer>;
    /// The most that `post_bytes` takes.
    fn max_inline(&self) -> u32;
    /// Posts a send or write of `bytes`, in place of the request's segments.
    fn post_bytes(&mut self, request: &Request<'_>, bytes: &[u8]) -> Result<()>;
    /// Cuts the path without telling the peer. Once a receive and a request have been
    /// flushed under the two ids, nothing more lands. An error means that no flush will come.
    fn quiesce(&mut self, receive_id: u64, request_id: u64) -> Result<()>;
    /// After the fence: how far the peer's requests got, for the peer's `resolve`. `None` if
    /// this device cannot be trusted to know.
    fn report(&self) -> Option<u64>;
    /// Applies the peer's report to the last requests that were posted before the fence,
    /// given with their lengths. `None` if the report does not fit them.
    fn resolve(&self, report: u64, requests: &[(Operation, u32)]) -> Option<Progress>;
}

/// Counted where the library sees them: a peer's writes and reads pass unseen.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub operations_out: u64,
    pub bytes_out: u64,
    pub operations_in: u64,
    pub bytes_in: u64,
    pub errors: u64,
    pub failovers: u64,
    pub replayed_bytes: u64,
}

impl Traffic {
    /// A read brings bytes in, and everything else takes them out.
    pub fn count(&mut self, operation: Operation, length: u32) {
        let (operations, bytes) = match operation {
            Operation::Read => (&mut self.operations_in, &mut self.bytes_in),
            _ => (&mut self.operations_out, &mut self.bytes_out),
        };
        *operations += 1;
        *bytes += u64::from(length);
    }
}

impl std::ops::Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            operations_out: self.operations_out + other.operations_out,
            bytes_out: self.bytes_out + other.bytes_out,
            operations_in: self.operations_in + other.operations_in,
            bytes_in: self.bytes_in + other.bytes_in,
            errors: self.errors + other.errors,
            failovers: self.failovers + other.failovers,
            replayed_bytes: self.replayed_bytes + other.replayed_bytes,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PathStatistics {
    pub rail: u8,
    pub local: IpAddr,
    pub remote: IpAddr,
    pub is_up: bool,
    pub is_lead: bool,
    pub traffic: Traffic,
}
