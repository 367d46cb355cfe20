//! Connections made over a TCP socket, as stock's `scm` provider makes them. The RDMA port
//! needs no IP address: any netdev will do for the socket.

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

pub const LIMITS: PrivateDataLimits = PrivateDataLimits { request: 68, accept: 68, reject: 68 };

/// Stock's choice, which a stock peer needs.
fn tcp_port(qualifier: u64) -> u16 {
    (qualifier as u16).wrapping_add(1000)
}
