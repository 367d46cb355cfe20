//! Unreliable datagram (UD) EPs. Such an EP stays unconnected: a connect or accept only resolves a
//! peer's address handle and QP number.

use super::{Ep, Post, qp::Qp};
use crate::{
    dat::{
        Result,
        abi_buffer::AbiBuffer,
        evd::{Event, Peer},
        handle::Locked,
    },
    spec::*,
    transport::{ConnectionEvent, Paths, Resolution, total_length},
};
use std::net::{IpAddr, Ipv4Addr};

impl Ep {
    pub(super) fn is_datagram(&self) -> bool {
        self.attributes.service_type == DAT_IB_SERVICE_TYPE_UD
    }

    /// Returns the UD QP, which is created on first use so that the EP can be modified until then.
    pub(super) fn datagram_qp(&mut self, qos: DAT_QOS) -> Result<&mut Qp> {
        if self.closing.is_some() {
            return Err(self.wrong_state("its QP has failed"));
        } else if self.active.is_none() {
            let (mut active, qp_builder) =
                self.open_connection(Paths::One, DAT_CONNECT_DEFAULT_FLAG, qos)?;
            active.install(qp_builder.make()?, &mut self.early_receives)?;
            self.active = Some(active);
            self.check_watermarks();
        }
        let qp = self.active.as_mut().and_then(|active| active.qp.as_mut());
        qp.ok_or_else(|| error!(DAT_INTERNAL_ERROR, DAT_NO_SUBTYPE, "the EP has no queue pair"))
    }

    pub fn post_datagram(ep: Locked<Self>, post: Post<'_>) -> Result<()> {
        let mut ep = Self::settle(ep)?;
        let limit = ep.ia.adapter.info().datagram_bytes.filter(|_| ep.is_datagram());
        let limit = limit.ok_or_else(|| {
            error!(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EP, "the EP is not one for datagrams")
        })?;
        ensure!(
            total_length(post.segments).is_some_and(|length| length <= limit),
            DAT_LENGTH_ERROR,
            DAT_NO_SUBTYPE,
            "a datagram has up to {limit} bytes"
        );
        if ep.state != DAT_EP_STATE_DISCONNECTED {
            ep.datagram_qp(DAT_QOS_BEST_EFFORT)?;
        }
        Self::post_request::<Qp>(ep, post)
    }

    pub(super) fn on_resolution(&mut self, event: ConnectionEvent) {
        let ep = self.handle.untyped();
        let event = match event {
            ConnectionEvent::Resolved(found) => {
                let Resolution { destination, peer, private_data, is_passive } = *found;
                let ip = if let IpAddr::V4(ip) = peer.ip() { ip } else { Ipv4Addr::UNSPECIFIED };
                let data = self.store_peer_data(&private_data);
                let data_size = private_data.len() as u8;
                let peer = Peer {
                    ep,
                    data,
                    data_size,
                    address_handle: destination.address,
                    ip,
                    is_passive,
                };
                Event::Resolved { queue_pair: destination.key, peer }
            }
            ConnectionEvent::Rejected(bytes) => {
                let data = self.store_peer_data(&bytes);
                let data_size = bytes.len() as DAT_COUNT;
                Event::Connection { number: DAT_IB_UD_CONNECTION_REJECT_EVENT, ep, data, data_size }
            }
            _ => Event::Connection {
                number: DAT_IB_UD_CONNECTION_ERROR_EVENT,
                ep,
                data: 0,
                data_size: 0,
            },
        };
        self.push_connection_event(event);
    }

    /// Copies a peer's private data, and returns its address. Many such events can be unread at
    /// once, so each has its own buffer until `free_answer`.
    fn store_peer_data(&mut self, bytes: &[u8]) -> usize {
        let buffer = AbiBuffer::private_data(bytes);
        let address = buffer.address();
        self.peer_data.insert(address, buffer);
        address
    }

    /// Frees a buffer of `store_peer_data`. `context` is its address, which the program got in an
    /// event.
    pub fn free_answer(&mut self, context: usize) -> Result<()> {
        let is_known = self.peer_data.remove(&context).is_some();
        ensure!(
            is_known,
            DAT_INVALID_PARAMETER,
            DAT_INVALID_ARG3,
            "no event of the EP had that context"
        );
        Ok(())
    }
}
