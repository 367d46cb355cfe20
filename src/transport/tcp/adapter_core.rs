//! The state of a TCP adapter that its connections and listeners share.

use crate::{config::Settings, runtime::reactor::Reactor, transport::AdapterInfo};
use std::sync::Arc;

pub struct AdapterCore {
    pub info: AdapterInfo,
    pub settings: Arc<Settings>,
    pub reactor: Arc<Reactor>,
}
