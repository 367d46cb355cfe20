//! The `Connection` for a UD QP.
//!
//! A UD QP is never connected. Each `connect` or `accept` on it only looks up one peer's address
//! and QPN, and any number of them may run. Each send names its destination in `Request::remote`.

use super::{
    connection::LAST_WQE_WAIT,
    device::{Subject, Subscription},
    handshake::{CmContext, Handshake as _},
    last_wqe::LastWqe,
    port_core::PortCore,
    queue_pair::{QueuePair, in_state, send_wr},
    scm::{Addressing, Handshake},
};
use crate::transport::{
    self, ConnectParams, ConnectionSpec, Error, Fault, Operation, Remote, Request, Result,
    SendFlags, Sge,
};
use rdma_sys::{ibv_qp_attr_mask as Mask, ibv_qp_state::*, *};
use std::sync::Arc;

/// The Q_Key that stock uses for every UD QP.
const QKEY: u32 = 0x7865_4321;

pub struct Datagrams {
    _events: Subscription,
    queue_pair: Arc<QueuePair>,
    /// The handshakes that have been started to look up peers.
    lookups: Vec<Arc<Handshake>>,
    /// The destination of the latest send, for the drain work request.
    last_destination: Remote,
    last_wqe: LastWqe,
    context: CmContext,
    addressing: Arc<Addressing>,
    port: Arc<PortCore>,
}

impl Datagrams {
    pub fn new(
        port: &Arc<PortCore>,
        addressing: &Arc<Addressing>,
        spec: ConnectionSpec<'_>,
    ) -> Result<Self> {
        let queue_pair =
            QueuePair::create(&spec, ibv_qp_type::IBV_QPT_UD, port.settings.max_inline)?;
        for (state, mask) in [
            (IBV_QPS_INIT, Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_QKEY),
            (IBV_QPS_RTR, Mask(0)),
            (IBV_QPS_RTS, Mask::IBV_QP_SQ_PSN),
        ] {
            let port_num = port.number;
            let pkey_index = addressing.pkey_index;
            let attributes = ibv_qp_attr { port_num, pkey_index, qkey: QKEY, ..in_state(state) };
            queue_pair.modify(attributes, (mask | Mask::IBV_QP_STATE).0 as _)?;
        }
        let last_wqe = LastWqe::default();
        let on_event = {
            let last_wqe = last_wqe.clone();
            move |event| last_wqe.note(event)
        };
        Ok(Self {
            _events: port.device.subscribe(Subject::Object(queue_pair.address()), on_event),
            queue_pair: Arc::new(queue_pair),
            lookups: Vec::new(),
            last_destination: Remote::default(),
            last_wqe,
            context: CmContext { observer: spec.observer, path: None, qos: spec.qos },
            addressing: addressing.clone(),
            port: port.clone(),
        })
    }

    fn stop_lookups(&mut self) {
        for lookup in self.lookups.drain(..) {
            lookup.stop();
        }
    }

    /// Starts a handshake with `start`, and keeps it so that `stop` can end it.
    fn look_up(&mut self, start: impl FnOnce(Arc<Handshake>) -> Result<()>) -> Result<()> {
        if self.lookups.len() == self.lookups.capacity() {
            self.lookups.retain(|lookup| !lookup.has_ended());
        }
        let lookup =
            Handshake::new(&self.port, &self.addressing, &self.queue_pair, self.context.clone());
        start(lookup.clone()).map(|()| self.lookups.push(lookup))
    }
}

impl transport::Connection for Datagrams {
    fn number(&self) -> u32 {
        self.queue_pair.number()
    }

    fn local_port(&self) -> u16 {
        0
    }

    fn connect(&mut self, params: ConnectParams) -> Result<()> {
        self.look_up(|lookup| lookup.connect(params))
    }

    fn accept(&mut self, request: Box<dyn transport::ConnectRequest>, data: &[u8]) -> Result<()> {
        self.look_up(|lookup| lookup.accept(request, data, None))
    }

    /// Posts a UD send. The only other request that arrives here is the drain work request after
    /// `stop`. It is flushed and never sent, but the driver still needs a valid AH for it.
    fn post_request(&mut self, request: &Request<'_>) -> Result<()> {
        let is_datagram = request.operation == Operation::Datagram;
        let destination = if is_datagram { request.remote } else { self.last_destination };
        if !self.queue_pair.domain.has_address_handle(destination.address) {
            let why = "the address handle has not come from an endpoint of this PZ";
            return Err(Error::new(Fault::BadArgument, why));
        }
        let flags = request.flags - SendFlags::FENCED;
        let send = Request { operation: Operation::Send, flags, ..*request };
        let mut work = send_wr(&send, send.fits_inline(self.queue_pair.max_inline));
        let ah = destination.address as *mut ibv_ah;
        let remote_qpn = destination.key;
        work.wr.ud = ud_t { ah, remote_qpn, remote_qkey: QKEY };
        self.last_destination = destination;
        // SAFETY: `wr.ud.ah` has been checked to be an AH of this PD, and so outlives the QP.
        unsafe { self.queue_pair.post_send(&mut work) }
    }

    fn post_receive(&mut self, id: u64, segments: &[Sge]) -> Result<()> {
        self.queue_pair.post_receive(id, segments)
    }

    fn stop(&mut self) -> Result<()> {
        self.stop_lookups();
        self.queue_pair.start_flush()?;
        if self.queue_pair.shares_receives() {
            self.last_wqe.wait(&self.port.device, LAST_WQE_WAIT);
        }
        Ok(())
    }
}

impl Drop for Datagrams {
    fn drop(&mut self) {
        self.stop_lookups();
    }
}
