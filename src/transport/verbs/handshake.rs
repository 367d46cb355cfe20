//! The interface that both connection managers, `cma` and `scm`, offer to the owner of a QP.

use super::{
    psn_test,
    queue_pair::{QpTransitions, QueuePair},
};
use crate::{
    config::Qos,
    transport::{
        ConnectParams, ConnectRequest, ConnectionEvent, Error, Fault, Observer, Offer, PathSpec,
        Result,
    },
};
use std::sync::Arc;

/// What a handshake needs to know about the connection that it sets up.
#[derive(Clone)]
pub struct CmContext {
    pub observer: Observer<ConnectionEvent>,
    /// Set if the QP may become a path of a multipath connection.
    pub path: Option<PathSpec>,
    pub qos: Qos,
}

/// Connects one QP and later disconnects it. Outcomes go to `CmContext::observer`.
pub trait Handshake: Send + Sync {
    /// That of the latest attempt, even if it has ended. It never blocks.
    fn local_port(&self) -> u16;
    /// The multipath offer in the peer's reply, if there was one.
    fn offer(&self) -> Option<Offer>;
    /// As `Path::is_retrying`. It never blocks, and says false while a worker has the handshake.
    fn is_retrying(&self) -> bool;
    /// As `Path::ignore_answer`.
    fn ignore_answer(&self) -> bool;
    /// As `Path::enable_keepalive`.
    fn enable_keepalive(&self) -> bool {
        true
    }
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

impl CmContext {
    /// Moves an RC QP to RTS. If it `is_path` of a multipath connection, this also starts the
    /// device's self-test.
    pub fn make_ready(
        &self,
        queue_pair: &QueuePair,
        transitions: QpTransitions,
        is_path: bool,
    ) -> Result<()> {
        queue_pair.make_ready(transitions, self.path.filter(|_| is_path))?;
        if let Some(params) = queue_pair.path_params() {
            psn_test::start(&queue_pair.domain.device, params, &self.observer);
        }
        Ok(())
    }
}

pub fn stopped() -> Error {
    Error::new(Fault::Internal, "the connection has been stopped")
}
