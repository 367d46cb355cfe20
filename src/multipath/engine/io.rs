//! The engine's interface to QPs, memory regions, the clock and the program. `Network` implements
//! it on real devices, and the simulation on modelled ones.

use crate::{
    memory::RailKeys,
    multipath::wire::{Join, JoinAddress, MESSAGE_BYTES},
    transport::{Completion, ConnectionEvent, Operation, Progress, Remote, Request, Sge, Status},
};
use std::time::Duration;

/// Identifies a data QP or a control QP. It is the library's own number, not the device's QPN.
pub type QpId = u32;

/// What a work request is for. It is the lower half of the `wr_id`, and the `QpId` is the upper.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// An entry of `Path::wrs`, with the low bits of its number.
    WorkRequest(u32),
    Receive,
    DrainWr,
    /// A control message or a heartbeat that was sent.
    ControlSend,
    /// The receive for a control message, with the index of its buffer.
    ControlRecv(u32),
}

impl Tag {
    pub const NUMBER_MASK: u32 = (1 << 29) - 1;

    /// Encodes the `wr_id`.
    pub fn id(self, qp_id: QpId) -> u64 {
        let (kind, number) = match self {
            Self::WorkRequest(number) => (0, number),
            Self::Receive => (1, 0),
            Self::DrainWr => (2, 0),
            Self::ControlSend => (3, 0),
            Self::ControlRecv(slot) => (4, slot),
        };
        u64::from(qp_id) << 32 | u64::from(kind << 29 | number & Self::NUMBER_MASK)
    }

    #[inline]
    pub fn qp_id_of(id: u64) -> QpId {
        (id >> 32) as QpId
    }

    /// Decodes a `wr_id`.
    pub fn of(id: u64) -> (QpId, Self) {
        let number = id as u32 & Self::NUMBER_MASK;
        let tag = match id as u32 >> 29 {
            0 => Self::WorkRequest(number),
            1 => Self::Receive,
            2 => Self::DrainWr,
            3 => Self::ControlSend,
            _ => Self::ControlRecv(number),
        };
        (Self::qp_id_of(id), tag)
    }
}

/// The `post*` methods and `quiesce` return whether the QP accepted the work request.
pub trait Io {
    fn now(&self) -> Duration;
    /// Creates a QP and starts to connect it with `join`, whose `probe_address` this fills in.
    fn start_join(&mut self, join_address: JoinAddress, join: Join) -> Option<QpId>;
    /// Disconnects the QP and destroys it.
    fn close(&mut self, qp_id: QpId);
    /// Disconnects the QP but keeps it, so that its flushed completions still arrive.
    fn disconnect(&mut self, qp_id: QpId);

    /// Posts to the send queue. If `bytes` is given, it is sent inline in place of the segments.
    /// Nothing else may be sent inline, since the device must check the lkeys.
    fn post(&mut self, qp_id: QpId, request: &Request<'_>, bytes: Option<&[u8]>) -> bool;
    /// Posts a read of the byte at `probe_address`, whose completion proves that the QP's earlier
    /// writes have been placed.
    fn post_placement_read(&mut self, qp_id: QpId, id: u64, probe_address: Remote) -> bool;
    fn post_receive(&mut self, qp_id: QpId, segments: &[Sge]) -> bool;
    fn post_message(&mut self, qp_id: QpId, message: &[u8; MESSAGE_BYTES]) -> bool;

    /// Moves the QP to the error state and posts a drain WR on each of its two queues.
    fn quiesce(&mut self, qp_id: QpId) -> bool;
    /// The position of a quiesced QP, which on verbs is its `rq_psn`. `None` if the device cannot
    /// tell.
    fn report(&self, qp_id: QpId) -> Option<u64>;
    /// How much of `requests`, the QP's outstanding work, the peer has executed, given the position
    /// that it has reported.
    fn resolve(&self, qp_id: QpId, report: u64, requests: &[(Operation, u32)]) -> Option<Progress>;

    /// Whether the segment's lkey names a region that contains it, and that allows local writes if
    /// `is_written`.
    fn is_registered(&self, segment: Sge, is_written: bool) -> bool;
    /// Translates an lkey of rail 0 into that of the same region on `rail`.
    fn local_key(&self, key: u32, rail: u8) -> Option<u32>;
    /// A region's rkey on each rail, for the peer. `Engine::revoke` is called when the region is
    /// freed.
    fn export_rkeys(&mut self, key: u32) -> RailKeys;

    fn complete_request(&mut self, id: u64, status: Status);
    fn complete_receive(&mut self, completion: Completion);
    fn notify(&mut self, event: ConnectionEvent);
}
