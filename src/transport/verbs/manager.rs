//! The choice between the two connection managers: rdma_cm, or an exchange over a TCP socket.

use super::{
    cma::{self, Channel},
    handshake::{CmContext, Handshake},
    port_core::PortCore,
    queue_pair::QueuePair,
    scm::{self, Addressing},
};
use std::sync::Arc;

pub enum Manager {
    RdmaCm(Arc<Channel>),
    Sockets(Arc<Addressing>),
}

impl Manager {
    /// Creates an idle handshake that will connect `queue_pair`.
    pub fn handshake(
        &self,
        port: &Arc<PortCore>,
        queue_pair: &Arc<QueuePair>,
        context: CmContext,
    ) -> Arc<dyn Handshake> {
        match self {
            Self::RdmaCm(channel) => cma::Handshake::new(port, channel, queue_pair, context),
            Self::Sockets(addressing) => scm::Handshake::new(port, addressing, queue_pair, context),
        }
    }
}
