//! Arithmetic on packet sequence numbers (PSNs), from which a failover learns how much of its work
//! the responder has executed.

use crate::transport::{Operation, PostedRequest, Progress};

/// A PSN has 24 bits.
pub const PSN_MASK: u32 = (1 << 24) - 1;

/// How many PSNs a work request takes. An RDMA read takes one for each packet of its response.
#[inline]
pub fn packets(operation: Operation, length: u32, mtu: u32) -> u32 {
    match operation {
        Operation::FetchAdd(_) | Operation::CompareSwap { .. } => 1,
        // The shift divides by the MTU, which is a power of two.
        _ => (length.saturating_sub(1) >> mtu.trailing_zeros()) + 1,
    }
}

/// How much of `requests` a responder has executed, given the PSN that it expects next.
///
/// `requests` are the latest work requests, oldest first, and `next_psn` follows their last packet.
/// Returns `None` if `expected_psn` is outside their range.
pub fn progress(
    requests: &[PostedRequest],
    mtu: u32,
    next_psn: u32,
    expected_psn: u32,
) -> Option<Progress> {
    let sizes = requests.iter().map(|request| packets(request.operation, request.length, mtu));
    let missing = next_psn.wrapping_sub(expected_psn) & PSN_MASK;
    let mut arrived = sizes.clone().sum::<u32>().checked_sub(missing)?;
    let mut whole = 0;
    for size in sizes {
        let Some(rest) = arrived.checked_sub(size) else { break };
        arrived = rest;
        whole += 1;
    }
    Some(Progress { whole, bytes: arrived * mtu })
}
