//! What a connection asks of its connection manager.

use crate::{
    config::Qos,
    transport::{
        ConnectParams, ConnectRequest, ConnectionEvent, Error, Fault, Observer, Offer, Result,
    },
};
use std::{sync::Arc, time::Duration};

/// What a handshake is for.
#[derive(Clone)]
pub struct CmContext {
    pub observer: Observer<ConnectionEvent>,
    /// Set for a path.
    pub path_timeout: Option<Duration>,
    pub qos: Qos,
}

pub trait Handshake: Send + Sync {
    fn local_port(&self) -> u16;
    fn offer(&self) -> Option<Offer>;
    fn connect(self: Arc<Self>, params: ConnectParams) -> Result<()>;
    fn accept(
        self: Arc<Self>,
        request: Box<dyn ConnectRequest>,
        private_data: &[u8],
        offer: Option<Offer>,
    ) -> Result<()>;
    /// Data has come before the last message of the handshake.
    fn notify_comm_est(&self) {}
    /// Disconnects, or abandons the handshake, and lets go of the queue pair.
    fn stop(self: Arc<Self>);
}

pub fn stopped() -> Error {
    Error::new(Fault::Internal, "the connection has been stopped")
}
