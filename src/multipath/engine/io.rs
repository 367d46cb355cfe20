//! All that the protocol asks of the world. The transport implements it, and the simulation.

use crate::{
    memory::RailKeys,
    multipath::wire::{Join, JoinAddress, MESSAGE_BYTES},
    transport::{Completion, ConnectionEvent, Operation, Progress, Remote, Request, Sge, Status},
};
use std::time::Duration;

/// One connection of a path.
pub type QpId = u32;

/// What a completion is for. It travels in the lower half of the completion's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// With the low bits of its number on the path.
    WorkRequest(u32),
    Receive,
    DrainWr,
    /// A control message or a heartbeat that was sent.
    ControlSend,
    /// A control message that has arrived in this slot.
    ControlRecv(u32),
}

impl Tag {
    pub const NUMBER_MASK: u32 = (1 << 29) - 1;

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

/// The methods that return `bool` say whether the transport took the work.
pub trait Io {
    fn now(&self) -> Duration;
    /// Fills in the join's word.
    fn dial(&mut self, join_address: JoinAddress, join: Join) -> Option<QpId>;
    /// Tells the peer, and releases the lane.
    fn close(&mut self, qp_id: QpId);
    /// Tells the peer. The lane's work is still flushed.
    fn disconnect(&mut self, qp_id: QpId);

    /// With `bytes`, those are the payload in place of the segments. Nothing else goes inline.
    fn post(&mut self, qp_id: QpId, request: &Request<'_>, bytes: Option<&[u8]>) -> bool;
    /// Reads a byte at `probe_address`, which proves that the lane's earlier writes have been placed.
    fn post_placement_read(&mut self, qp_id: QpId, id: u64, probe_address: Remote) -> bool;
    fn post_receive(&mut self, qp_id: QpId, segments: &[Sge]) -> bool;
    fn post_message(&mut self, qp_id: QpId, message: &[u8; MESSAGE_BYTES]) -> bool;

    /// If this succeeds, two markers will complete.
    fn quiesce(&mut self, qp_id: QpId) -> bool;
    fn report(&self, qp_id: QpId) -> Option<u64>;
    fn resolve(&self, qp_id: QpId, report: u64, requests: &[(Operation, u32)]) -> Option<Progress>;

    /// Whether its key names a region that holds all of it, and may be written if it is to be.
    fn is_registered(&self, segment: Sge, is_written: bool) -> bool;
    /// A region's local key on another rail.
    fn local_key(&self, key: u32, rail: u8) -> Option<u32>;
    /// A region's remote keys. When it is freed, `Engine::revoke` will be called.
    fn export_rkeys(&mut self, key: u32) -> RailKeys;

    fn complete_request(&mut self, id: u64, status: Status);
    fn complete_receive(&mut self, completion: Completion);
    fn notify(&mut self, event: ConnectionEvent);
}
