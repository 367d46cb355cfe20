//! The types of this library's own exports, which report traffic and paths. They are not in DAT.

use super::*;

/// Room for an IP address as text, its final NUL included.
pub const DATRAIL_ADDRESS_LENGTH: usize = 48;

/// The traffic of an IA, an EP or a path. Sends, RDMA writes and atomics count as out; receives and
/// RDMA reads count as in. RDMA writes and reads are counted only by the side that posts them.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DATRAIL_TRAFFIC {
    pub operations_out: DAT_UINT64,
    pub bytes_out: DAT_UINT64,
    pub operations_in: DAT_UINT64,
    pub bytes_in: DAT_UINT64,
    /// Failed operations. For a path: how often it was lost or failed to connect.
    pub errors: DAT_UINT64,
    /// Losses of a path that was in use.
    pub failovers: DAT_UINT64,
    /// Bytes that were posted again after a failover.
    pub replayed_bytes: DAT_UINT64,
}

/// One path of a multipath connection: a local rail and a remote one. Each chunk of a striped
/// transfer counts as an operation.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DATRAIL_PATH {
    pub local_address: [c_char; DATRAIL_ADDRESS_LENGTH],
    pub remote_address: [c_char; DATRAIL_ADDRESS_LENGTH],
    pub is_up: DAT_BOOLEAN,
    /// Whether this is the primary path, which carries the sends and the small RDMA transfers.
    pub is_lead: DAT_BOOLEAN,
    pub traffic: DATRAIL_TRAFFIC,
}
