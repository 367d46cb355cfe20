//! What multipath needs of a transport: a QP that can be quiesced, and can then report how many of
//! the peer's requests it executed, so that a failover replays only the rest.

use super::{ConnectRequest, Connection, Operation, Request, Result};
use std::{net::IpAddr, time::Duration};

/// The bytes of inline data that a path asks its device for, whatever the setting `max_inline` is.
pub const MIN_INLINE: u32 = 64;

/// The bytes that the passive side adds to its accept when it agrees to multipath.
pub type Offer = [u8; 24];

/// Whether a connection request asks for multipath.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Paths {
    #[default]
    One,
    Requested,
    /// As `Requested`, but an accept without an `Offer` counts as a refusal.
    Required,
    /// A further path of an existing connection, to a listener of the library's own.
    Join,
}

/// What a QP needs beyond a `ConnectionSpec` to serve as a path.
#[derive(Clone, Copy)]
pub struct PathSpec {
    /// How long the peer may leave a request unacknowledged, once it has agreed to multipath.
    pub timeout: Duration,
    /// Whether this is a control QP. That carries only a few small messages, so a late
    /// acknowledgement means failure and not congestion.
    pub is_control: bool,
    /// The QP keeps a plain connection's retries, and does not fail at `timeout`.
    pub has_plain_retries: bool,
    /// The bytes that `Path::post_bytes` must take, even if the device cannot send them inline.
    pub min_inline: u32,
}

/// What a data QP can tell of the peer's requests once it is quiesced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PathTraits {
    /// `Path::report` has a result.
    pub can_report: bool,
    /// `Path::answers` has those of all atomics that the peer may still be waiting for.
    pub keeps_answers: bool,
    /// The QP is on an SRQ, and never completes the receive of a send that is cut short.
    pub loses_cut_receives: bool,
}

/// The state of an adapter's port.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub is_running: bool,
    /// The speed in Mbit/s, or 0 if that is unknown.
    pub megabits: u32,
}

/// Which of an adapter's sockets are bound to its netdev. Linux routes by destination, so ports
/// that share a subnet would otherwise all send through one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pinning {
    #[default]
    None,
    /// Those that the library can do without, should the host answer ARP on the wrong port.
    Joins,
    /// Those of every multipath connection.
    Paths,
}

/// What decides how many packets a work request has taken.
#[derive(Clone, Copy)]
pub struct PostedRequest {
    pub operation: Operation,
    pub length: u32,
}

/// How far the peer has executed a list of work requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// How many of the requests were executed in full.
    pub whole: usize,
    /// How many bytes of the next request were placed, if it is an RDMA write.
    pub bytes: u32,
}

/// A QP that can be one path of a multipath connection.
pub trait Path: Connection {
    fn accept_with_offer(
        &mut self,
        request: Box<dyn ConnectRequest>,
        private_data: &[u8],
        offer: Offer,
    ) -> Result<()>;
    /// The offer that came with the peer's accept, once the connection is established.
    fn offer(&self) -> Option<Offer>;
    /// Whether a connect has found nothing listening, and is being tried again.
    fn is_retrying(&self) -> bool;
    /// Has a connect ignore any answer from now on, without telling the peer. Returns false if it is
    /// too late for that, or if that would block.
    fn ignore_answer(&self) -> bool;
    /// Has the QP notice a dead host as a plain connection's would, where that takes more than its
    /// retries. Returns false if that would block.
    fn enable_keepalive(&self) -> bool {
        true
    }
    /// The time since the peer's host last acknowledged a packet of this QP's. `None` if only
    /// completions show that.
    fn time_since_ack(&self) -> Option<Duration> {
        None
    }
    /// The most bytes that `post_bytes` takes.
    fn max_inline(&self) -> u32;
    /// Posts a send or RDMA write with `bytes` as inline data, in place of the request's SGEs.
    fn post_bytes(&mut self, request: &Request<'_>, bytes: &[u8]) -> Result<()>;
    /// Stops the QP without telling the peer, and posts a drain work request to each of its queues
    /// under the given ids. Once both have been flushed, no more data is placed. An error means
    /// that no flush completions will come. A QP on an SRQ gets none for receives: when this
    /// returns, each receive that it has taken is in the CQ.
    fn quiesce(&mut self, receive_id: u64, request_id: u64) -> Result<()>;
    /// After `quiesce`: how far this QP executed the peer's requests, encoded for the peer's
    /// `resolve`. `None` if this device cannot be trusted to know.
    fn report(&self) -> Option<u64>;
    fn traits(&self) -> PathTraits;
    /// Blocks while a self-test that may change `traits` is under way.
    fn await_traits(&self) {}
    /// After `quiesce`: the old values that the latest atomics of the peer's have found, oldest
    /// first.
    fn answers(&self) -> Vec<u64> {
        Vec::new()
    }
    /// Works out from the peer's `report` how far it executed `requests`, which are the last
    /// that were posted before `quiesce`. `None` if the report does not fit them.
    fn resolve(&self, report: u64, requests: &[PostedRequest]) -> Option<Progress>;
}

/// The counters of one path. The peer's RDMA writes and reads are not counted, because they yield
/// no completion on this side.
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
    /// Counts a work request: an RDMA read as inbound traffic, and any other as outbound.
    #[inline]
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

impl Traffic {
    /// What has been counted since `earlier`.
    pub fn since(self, earlier: Self) -> Self {
        Self {
            operations_out: self.operations_out.saturating_sub(earlier.operations_out),
            bytes_out: self.bytes_out.saturating_sub(earlier.bytes_out),
            operations_in: self.operations_in.saturating_sub(earlier.operations_in),
            bytes_in: self.bytes_in.saturating_sub(earlier.bytes_in),
            errors: self.errors.saturating_sub(earlier.errors),
            failovers: self.failovers.saturating_sub(earlier.failovers),
            replayed_bytes: self.replayed_bytes.saturating_sub(earlier.replayed_bytes),
        }
    }
}

/// The addresses, state and counters of one path.
#[derive(Clone, Copy, Debug)]
pub struct PathStatistics {
    pub rail: u8,
    pub local: IpAddr,
    pub remote: IpAddr,
    pub is_up: bool,
    /// Whether this is the primary path.
    pub is_lead: bool,
    /// A lazy connection has not made the path, or has given it back.
    pub is_unneeded: bool,
    /// It has a data QP, which may carry work even if the path counts as down.
    pub has_qp: bool,
    /// Either side wants its rail used only if no other works.
    pub is_withdrawn: bool,
    /// The fault that keeps it down, or has last done so.
    pub failure: Option<&'static str>,
    pub traffic: Traffic,
}
