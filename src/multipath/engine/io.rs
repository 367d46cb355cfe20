//! All that the protocol asks of the world. The transport implements it, and the simulation.

use crate::{
    memory::RailKeys,
    multipath::wire::{Door, Join, MESSAGE_BYTES},
    transport::{
        Completion, ConnectionEvent, Operation, Progress, Remote, Request, Segment, Status,
    },
};
use std::time::Duration;

/// One connection of a path.
pub type Lane = u32;

/// What a completion is for. It travels in the lower half of the completion's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// With the low bits of its number on the path.
    Piece(u32),
    Receive,
    Marker,
    /// A control message or a heartbeat that was sent.
    Signal,
    /// A control message that has arrived in this slot.
    Mail(u32),
}

impl Tag {
    pub const NUMBER_MASK: u32 = (1 << 29) - 1;

    pub fn id(self, lane: Lane) -> u64 {
        let (kind, number) = match self {
            Self::Piece(number) => (0, number),
            Self::Receive => (1, 0),
            Self::Marker => (2, 0),
            Self::Signal => (3, 0),
            Self::Mail(slot) => (4, slot),
        };
        u64::from(lane) << 32 | u64::from(kind << 29 | number & Self::NUMBER_MASK)
    }

    #[inline]
    pub fn lane_of(id: u64) -> Lane {
        (id >> 32) as Lane
    }

    pub fn of(id: u64) -> (Lane, Self) {
        let number = id as u32 & Self::NUMBER_MASK;
        let tag = match id as u32 >> 29 {
            0 => Self::Piece(number),
            1 => Self::Receive,
            2 => Self::Marker,
            3 => Self::Signal,
            _ => Self::Mail(number),
        };
        (Self::lane_of(id), tag)
    }
}

/// The methods that return `bool` say whether the transport took the work.
pub trait Io {
    fn now(&self) -> Duration;
    /// Fills in the join's word.
    fn dial(&mut self, door: Door, join: Join) -> Option<Lane>;
    /// Tells the peer, and releases the lane.
    fn close(&mut self, lane: Lane);
    /// Tells the peer. The lane's work is still flushed.
    fn disconnect(&mut self, lane: Lane);

    /// With `bytes`, those are the payload in place of the segments. Nothing else goes inline.
    fn post(&mut self, lane: Lane, request: &Request<'_>, bytes: Option<&[u8]>) -> bool;
    /// Reads a byte at `word`, which proves that the lane's earlier writes have been placed.
    fn post_flush(&mut self, lane: Lane, id: u64, word: Remote) -> bool;
    fn post_receive(&mut self, lane: Lane, segments: &[Segment]) -> bool;
    fn post_message(&mut self, lane: Lane, message: &[u8; MESSAGE_BYTES]) -> bool;

    /// If this succeeds, two markers will complete.
    fn fence(&mut self, lane: Lane) -> bool;
    fn report(&self, lane: Lane) -> Option<u64>;
    fn resolve(&self, lane: Lane, report: u64, requests: &[(Operation, u32)]) -> Option<Progress>;

    /// Whether its key names a region that holds all of it, and may be written if it is to be.
    fn is_registered(&self, segment: Segment, is_written: bool) -> bool;
    /// A region's local key on another rail.
    fn local_key(&self, key: u32, rail: u8) -> Option<u32>;
    /// A region's remote keys. When it is freed, `Engine::revoke` will be called.
    fn lend_keys(&mut self, key: u32) -> RailKeys;

    fn complete_request(&mut self, id: u64, status: Status);
    fn complete_receive(&mut self, completion: Completion);
    fn notify(&mut self, event: ConnectionEvent);
}
