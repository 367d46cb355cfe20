//! The messages as they are on the wire. No field is aligned, and each flag is a byte that is 0 or
//! 1.

use super::{MAX_RAILS, Token};
use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    little_endian::{U16, U32, U64},
};

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Path {
    pub rail_pair: u8,
    pub incarnation: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Remote {
    pub address: U64,
    pub rkey: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Offer {
    pub version: u8,
    pub token: Token,
    pub qualifier: U16,
    pub features: U16,
}

/// Followed by the feature bits, which an earlier release leaves out.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Join {
    pub version: u8,
    pub token: Token,
    pub path: Path,
    pub qp_role: u8,
    pub rail: u8,
    pub probe_address: Remote,
}

/// Followed by one `JoinAddress` for each of the `rails`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct JoinReply {
    pub version: u8,
    pub probe_address: Remote,
    pub rails: u8,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct JoinAddress {
    /// An IPv6 address, or an IPv4 address mapped to one.
    pub address: [u8; 16],
    pub qualifier: U16,
}

/// The start of each send on a control QP. `kind` says which body follows.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Envelope {
    pub version: u8,
    pub acknowledged: U32,
    pub kind: u8,
    pub number: U32,
}

/// The values of `Envelope::kind`.
pub mod kind {
    pub const ACKNOWLEDGEMENT_ONLY: u8 = 0;
    pub const PATH_UP: u8 = 1;
    pub const PATH_LOST: u8 = 2;
    pub const SET_PRIMARY: u8 = 3;
    pub const PRIMARY_READY: u8 = 4;
    pub const RKEY_QUERY: u8 = 5;
    pub const RKEY_REPLY: u8 = 6;
    pub const RKEY_REVOKE: u8 = 7;
    pub const RMR_RKEYS: u8 = 8;
    pub const PATH_INFO: u8 = 9;
    pub const QUIET: u8 = 10;
    pub const HOLD: u8 = 11;
    pub const PREFER: u8 = 12;
    pub const ATOMIC_ANSWER: u8 = 13;
    pub const BROKEN: u8 = 14;
    pub const RAIL: u8 = 15;
    pub const SUSPECT: u8 = 16;
    pub const NEED_PATHS: u8 = 17;
    pub const RELEASE_PATHS: u8 = 18;
    pub const SUSPEND: u8 = 19;
    pub const SPREAD: u8 = 20;
    pub const RAIL_REOPENED: u8 = 21;
    pub const STANDBY: u8 = 22;
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PathInfo {
    pub path: Path,
    pub can_report: u8,
    pub keeps_answers: u8,
    pub takes_atomics: u8,
    pub megabits: U32,
    pub lacks_receives: u8,
    pub loses_cut_receives: u8,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Quiet {
    pub path: Path,
    pub is_planned: u8,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Prefer {
    pub rail_pair: u8,
    pub is_needed: u8,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AtomicAnswer {
    pub path: Path,
    pub value: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Rail {
    pub rail: u8,
    pub join_address: JoinAddress,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Locate {
    pub version: u8,
    pub address: [u8; 16],
    pub qualifier: U64,
    /// The address and port from which the active side has sent its first request.
    pub source: JoinAddress,
    pub age_in_ms: U32,
    pub wants_answer: u8,
    pub sender: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Located {
    pub version: u8,
    pub rail: u8,
    pub status: u8,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct PathLost {
    pub path: Path,
    pub receives: U32,
    pub has_position: u8,
    pub position: U64,
}

/// The body of `RKEY_REPLY` and `RMR_RKEYS`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Rkeys {
    /// The rkey by which the program knows the region.
    pub rkey: U32,
    pub on_rails: [RailKey; MAX_RAILS],
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct RailKey {
    pub is_present: u8,
    pub rkey: U32,
}

/// The body of `RKEY_QUERY` and `RKEY_REVOKE`.
pub type Rkey = U32;
