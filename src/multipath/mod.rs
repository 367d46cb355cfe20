//! One connection over several paths. `docs/multipath.md` has the promises and the protocol.
//!
//! `engine` is the protocol, with no I/O and no clock. The rest joins it to the transport.
//! Locks are taken in this order: a hub's drive, a connection, a zone or a hub's
//! sources, its output, the transport's.

mod connection;
mod engine;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod hub;
mod network;
#[cfg(any(test, feature = "fuzzing"))]
mod null_io;
mod rails;
#[cfg(test)]
mod simulation;
mod wire;

pub use crate::memory::MAX_RAILS;
pub use connection::{Connection, Spec};
pub use engine::{EXTRA_REQUESTS, FLUSH_EXPLANATION_WAIT};
pub use hub::Hub;
pub use rails::Rails;
