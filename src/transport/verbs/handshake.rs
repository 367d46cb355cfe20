//! The interface that both connection managers, `cma` and `scm`, offer to the owner of a QP.

use super::{
    queue_pair::{QpTransitions, QueuePair},
    self_test,
};
use crate::{
    config::Qos,
    transport::{
        ConnectParams, ConnectRequest, ConnectionEvent, Error, Fault, Observer, Offer, Result,
    },
};
use std::{sync::Arc, time::Duration};

/// What a handshake needs to know about the connection that it sets up.
#[derive(Clone)]
pub struct CmContext {
    pub observer: Observer<ConnectionEvent>,
    /// Set if the QP may become a path of a multipath connection: how long the peer may be silent
    /// before the QP fails.
    pub path_timeout: Option<Duration>,
    pub qos: Qos,
}

/// Connects one QP and later disconnects it. Outcomes go to `CmContext::observer`.
pub trait Handshake: Send + Sync {
    fn local_port(&self) -> u16;
    /// The multipath offer in the peer's reply, if there was one.
    fn offer(&self) -> Option<Offer>;
    fn connect(self: Arc<Self>, params: ConnectParams) -> Result<()>;
    fn accept(
        self: Arc<Self>,
        request: Box<dyn ConnectRequest>,
        private_data: &[u8],
        offer: Option<Offer>,
    ) -> Result<()>;
    /// Reports `IBV_EVENT_COMM_EST`: a packet has reached the QP before the RTU.
    fn notify_comm_est(&self) {}
    /// Disconnects, or abandons an unfinished handshake, and drops the reference to the QP.
    fn stop(self: Arc<Self>);
}

/// Moves an RC QP to RTS. For a multipath QP, which has a `path_timeout`, it then runs the device's
/// self-test if that is still due.
pub fn make_ready(
    queue_pair: &QueuePair,
    transitions: QpTransitions,
    path_timeout: Option<Duration>,
) -> Result<()> {
    queue_pair.make_ready(transitions, path_timeout)?;
    if let Some(params) = queue_pair.path_params() {
        self_test::run(&queue_pair.domain.device, params);
    }
    Ok(())
}

pub fn stopped() -> Error {
    Error::new(Fault::Internal, "the connection has been stopped")
}
