//! Carries one DAT connection over several paths, with striping and failover.
//!
//! `docs/protocol.md` specifies the protocol and defines its terms. `docs/multipath.md` says what a
//! program can rely on, and `runtime::rank` gives the lock order.
//!
//! `engine` is the protocol, with no I/O and no clock, and `wire` encodes its messages.
//! `connection` runs an engine on real QPs, as the supervisor of one endpoint's work queues.
//! `rails` opens an adapter's other ports and listens on them, and `hosts` has what the process
//! knows of its peers' addresses. `cq_owner` is how a QP gets its CQs from an EVD, and
//! `control_cqs` has those that no EVD polls.

mod connection;
mod control_cqs;
mod cq_owner;
mod engine;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod hosts;
mod key_cache;
#[cfg(any(test, feature = "fuzzing"))]
mod null_io;
mod rails;
#[cfg(test)]
mod simulation;
mod wire;

pub use crate::memory::MAX_RAILS;
pub use connection::{Connection, QueueSpec, Spec};
pub use cq_owner::{CqLease, CqOwner, LeaseSpec, Polled, SharedReceives, Supervisor};
pub use engine::{FLUSH_EXPLANATION_WAIT, QpId, Tag};
pub use hosts::learn_from_hint;
pub use rails::{AlternateListeners, Rails, RequestGate, for_one_path};
pub use rails::{RailState, RailUse};
pub use {engine::pair_rails, wire::JoinAddress};
