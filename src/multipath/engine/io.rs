//! The engine's interface to QPs, memory regions, the clock and the program. `Network` implements
//! it on real devices, and the simulation on modelled ones.

use super::{rail_pair::Findings, watch::Liveness};
use crate::{
    memory::RailKeys,
    multipath::wire::{Features, Join, JoinAddress, MESSAGE_BYTES, QpRole},
    transport::{
        ConnectionEvent, Operation, PathTraits, PostedRequest, Progress, Remote, Request, Sge,
    },
};
use std::{net::IpAddr, time::Duration};

/// Identifies a data QP or a control QP. It is the library's own number, not the device's QPN,
/// and is at most `Tag::MAX_QP_ID`.
pub type QpId = u32;

/// What a work request of the engine's own is for. It is the lower half of the `wr_id`, and the
/// `QpId` is in the upper. Direct requests and receives keep the `wr_id` of their work queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// An entry of `Path::wrs`, with the low bits of its number.
    WorkRequest(u32),
    DrainWr,
    /// A control message or a heartbeat that was sent.
    ControlSend,
    /// The receive for a control message, with the index of its buffer.
    ControlRecv(u32),
}

impl Tag {
    pub const NUMBER_MASK: u32 = (1 << 29) - 1;

    pub const MAX_QP_ID: QpId = (1 << 30) - 1;
    /// Set in every `wr_id` that has a tag, and in no other.
    const MARK: u64 = 1 << 62;

    /// Encodes the `wr_id`.
    pub fn id(self, qp_id: QpId) -> u64 {
        let (kind, number) = match self {
            Self::WorkRequest(number) => (0, number),
            Self::DrainWr => (2, 0),
            Self::ControlSend => (3, 0),
            Self::ControlRecv(slot) => (4, slot),
        };
        Self::MARK | u64::from(qp_id) << 32 | u64::from(kind << 29 | number & Self::NUMBER_MASK)
    }

    /// Decodes a `wr_id`. `None` if it has no tag.
    pub fn of(id: u64) -> Option<(QpId, Self)> {
        let number = id as u32 & Self::NUMBER_MASK;
        let tag = match id as u32 >> 29 {
            0 => Self::WorkRequest(number),
            2 => Self::DrainWr,
            3 => Self::ControlSend,
            _ => Self::ControlRecv(number),
        };
        (id & Self::MARK != 0).then_some(((id >> 32) as QpId & Self::MAX_QP_ID, tag))
    }
}

/// No method blocks. Those that create, change or destroy a QP only start to, in the order of the
/// calls. The `post*` methods return whether the QP accepted the work request.
pub trait Io {
    fn now(&self) -> Duration;
    /// Creates a QP and connects it with `join`, whose `probe_address` this fills in.
    /// `Engine::handle_join_sent` follows, and then a connection event.
    fn start_join(&mut self, join_address: JoinAddress, join: Join, peer: Features) -> QpId;
    /// As `start_join`, for a prompt from `rail`.
    fn start_prompt(&mut self, rail: u8, to: JoinAddress, role: QpRole) -> QpId;
    /// Disconnects the QP and destroys it.
    fn close(&mut self, qp_id: QpId);
    /// Disconnects the QP but keeps it, so that its flushed completions still arrive.
    fn disconnect(&mut self, qp_id: QpId);

    /// Posts to the send queue. If `bytes` is given, it is sent inline in place of the segments.
    /// Nothing else may be sent inline, since the device must check the lkeys.
    fn post(&mut self, qp_id: QpId, request: &Request<'_>, bytes: Option<&[u8]>) -> bool;
    /// As `post`, for a direct request. If `bytes` is given, the segments hold the same bytes.
    fn post_direct(&mut self, qp_id: QpId, request: &Request<'_>, bytes: Option<&[u8]>) -> bool {
        self.post(qp_id, request, bytes)
    }
    /// Posts a read or write between this side's probe buffer and the peer's.
    fn post_probe(
        &mut self,
        qp_id: QpId,
        id: u64,
        operation: Operation,
        length: u32,
        peer_buffer: Remote,
        is_signalled: bool,
    ) -> bool;
    fn post_receive(&mut self, qp_id: QpId, id: u64, segments: &[Sge]) -> bool;
    /// Posts a receive of the SRQ again, after a QP has taken and flushed it. Returns false if the
    /// SRQ refuses it.
    fn return_receive(&mut self, id: u64) -> bool;
    fn post_message(&mut self, qp_id: QpId, message: &[u8; MESSAGE_BYTES]) -> bool;

    /// Moves the QP to the error state and posts a drain WR on each of its two queues. Either
    /// `Engine::handle_drain_started` or `Engine::handle_quiesce_failure` follows.
    fn quiesce(&mut self, qp_id: QpId);
    /// The position of a quiesced QP, which on verbs is its `rq_psn`. `None` if the device cannot
    /// tell.
    fn report(&self, qp_id: QpId) -> Option<u64>;
    /// How much of `requests`, the QP's outstanding work, the peer has executed, given the position
    /// that it has reported.
    fn resolve(&self, qp_id: QpId, report: u64, requests: &[PostedRequest]) -> Option<Progress>;

    /// What a connected data QP can tell once it is quiesced.
    fn traits(&self, qp_id: QpId) -> PathTraits;
    /// As `transport::Path::enable_keepalive`.
    fn enable_keepalive(&self, _qp_id: QpId) -> bool {
        true
    }
    /// As `transport::Path::time_since_ack`.
    fn time_since_ack(&self, _qp_id: QpId) -> Option<Duration> {
        None
    }
    /// As `transport::Path::answers`.
    fn answers(&self, qp_id: QpId) -> Vec<u64>;
    /// As `Domain::store`.
    fn store(&mut self, segments: &[Sge], bytes: &[u8]) -> bool;

    /// Whether the segment's lkey names a region that contains it, and that allows local writes if
    /// `is_written`.
    fn is_registered(&self, segment: Sge, is_written: bool) -> bool;
    /// As `Domain::load_inline`.
    fn load_inline(&mut self, segments: &[Sge], out: &mut [u8]) -> bool;
    /// Translates an lkey of rail 0 into that of the same region on `rail`.
    fn local_key(&mut self, key: u32, rail: u8) -> Option<u32>;
    /// A region's rkey on each rail, for the peer. `Engine::revoke` is called when the region is
    /// freed.
    fn export_rkeys(&mut self, key: u32) -> RailKeys;

    /// Keeps what this connection has found out about a rail and a peer's address, for the IA's
    /// other connections to `recall`.
    fn remember(&mut self, rail: u8, peer: IpAddr, findings: Findings);
    fn recall(&self, rail: u8, peer: IpAddr) -> Option<Findings>;
    /// Whether it is this connection's turn for trials that can wait. The IA limits their rate.
    fn may_start_trials(&mut self) -> bool;
    /// Records an answer from `peer` on `rail` at this time, for `liveness`.
    fn note_answer(&mut self, rail: u8, peer: IpAddr, is_progress: bool);
    fn liveness(&self, rail: u8, peer: IpAddr) -> Liveness;
    /// How many of the IA's connections are `Engine::is_working`.
    fn working_connections(&self) -> u32;
    /// Whether this is the one connection of the IA's that sends heartbeats to `host` while idle.
    fn is_watcher(&mut self, host: IpAddr) -> bool;
    /// Logs a change of the path from `rail` to `peer`, unless another connection has.
    fn log_news(&mut self, rail: u8, peer: IpAddr, news: super::PathNews);
    /// Has the IA's other connections to the peer's host run `Engine::check_paths`.
    fn report_loss(&mut self, rail: u8, host: IpAddr);
    /// A number that goes up by one with each call by any of the IA's connections.
    fn next_turn(&mut self) -> u32;
    /// Whether a prompt of this IA's has been answered at `peer`.
    fn takes_prompts(&self, peer: IpAddr) -> bool;
    fn note_prompt_answered(&mut self, peer: IpAddr);
    fn is_own_address(&self, address: IpAddr) -> bool;
    /// Takes the addresses of the peer's host, for later connections to it.
    fn learn_addresses(&mut self, addresses: &[IpAddr]);
    /// Takes the news that join after join has failed, and none has ever worked.
    fn warn_of_failed_joins(&mut self, join_address: JoinAddress);

    /// Has the CQs of the send queues polled soon.
    fn poll_requests(&mut self);
    fn notify(&mut self, event: ConnectionEvent);
}
