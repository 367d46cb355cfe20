//! Carries one DAT connection over several paths, with striping and failover.
//!
//! `docs/protocol.md` specifies the protocol and defines its terms. `docs/multipath.md` says what a
//! program can rely on, and `runtime::rank` gives the lock order.
//!
//! `engine` is the protocol, with no I/O and no clock, and `wire` encodes its messages.
//! `connection` drives an engine for one endpoint, and `network` gives that engine real QPs.
//! `rails` opens an adapter's other ports and listens for joins. `hub` is the CQ that an EVD polls.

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
