//! TCP sockets, for the TCP transport and for the socket connection manager of verbs.

mod listener;
pub mod socket;

pub use listener::{Hearer, Listener};
