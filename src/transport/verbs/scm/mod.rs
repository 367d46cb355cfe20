//! The `scm` connection manager: it connects QPs by exchanging their addresses over a TCP socket,
//! compatibly with stock's provider of that name.
//!
//! The RDMA port needs no IP address, since the socket can use any netdev.

mod addressing;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod gid;
mod handshake;
mod message;
mod request;

pub use addressing::Addressing;
pub use handshake::Handshake;
pub use request::listen;

use crate::transport::PrivateDataLimits;

pub const LIMITS: PrivateDataLimits =
    PrivateDataLimits { request: 68, accept: 68, accept_with_offer: usize::MAX, reject: 68 };
/// Those of DAT 1.2's provider. Only datrail takes a message that exceeds `LIMITS`.
pub const LONG_LIMITS: PrivateDataLimits = PrivateDataLimits { request: 92, accept: 196, ..LIMITS };

/// The TCP port for a connection qualifier. The offset of 1000 is stock's, and must match.
fn tcp_port(qualifier: u64) -> u16 {
    (qualifier as u16).wrapping_add(1000)
}
