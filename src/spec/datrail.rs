//! This library's own additions.

use super::*;

/// Room for an IP address as text, its final NUL included.
pub const DATRAIL_ADDRESS_LENGTH: usize = 48;

/// What an adapter, an endpoint or a path has carried. Sends, writes and atomics go out;
/// receives and reads come in. A peer's writes and reads are counted by the peer alone.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DATRAIL_TRAFFIC {
    pub operations_out: DAT_UINT64,
    pub bytes_out: DAT_UINT64,
    pub operations_in: DAT_UINT64,
    pub bytes_in: DAT_UINT64,
    /// Failed operations; for a path, losses and failed dials.
    pub errors: DAT_UINT64,
    /// Losses of a path that was in use.
    pub failovers: DAT_UINT64,
    /// Bytes that were posted again after such a loss.
    pub replayed_bytes: DAT_UINT64,
}

/// One pair of rails of a connection. Each chunk of a striped transfer counts as an operation.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DATRAIL_PATH {
    pub local_address: [c_char; DATRAIL_ADDRESS_LENGTH],
    pub remote_address: [c_char; DATRAIL_ADDRESS_LENGTH],
    pub is_up: DAT_BOOLEAN,
    /// It carries the messages and the small transfers.
    pub is_lead: DAT_BOOLEAN,
    pub traffic: DATRAIL_TRAFFIC,
}
