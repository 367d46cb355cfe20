//! What spans an adapter's rails. An adapter has one rail, its own port, which comes first.

mod zone;

pub use zone::{Registration, Zone};
