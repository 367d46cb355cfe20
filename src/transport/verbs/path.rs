//! One path of a multipath connection: an RC QP that counts the PSNs of its work requests.
//!
//! After a failure, the peer reports the PSN that its responder expected next. The count turns that
//! PSN into the work requests that were executed, so that only the others are replayed.

use super::{
    bounce::BounceBuffers, connection::Connection, manager::Manager, port_core::PortCore,
    poster::Poster, psn_test, queue_pair::RcQueuePair, sequence,
};
use crate::transport::{
    self, Access, ConnectParams, Connection as _, ConnectionSpec, Error, Fault, MIN_INLINE, Memory,
    Offer, Operation, PathSpec, PathTraits, PostedRequest, Progress, Region, Request, Result, Sge,
};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// How long a failover waits for `IBV_EVENT_QP_LAST_WQE_REACHED`. Without that event, a receive
/// could complete after the count of them has been reported.
const LAST_WQE_LIMIT: Duration = Duration::from_secs(2);

pub struct Path {
    connection: Connection,
    /// Only if the QP has less inline data than `PathSpec::min_inline`.
    bounce_buffers: Option<BounceBuffers>,
    /// How many PSNs the work requests posted before `quiesce` take up, once that is called.
    packets: Option<u32>,
    /// The connection is ending, and `stop` has waited for the last receive of the SRQ.
    is_stopped: bool,
}

impl Path {
    pub fn new(
        port: &Arc<PortCore>,
        manager: &Manager,
        spec: ConnectionSpec<'_>,
        path: PathSpec,
    ) -> Result<Self> {
        let wanted = if path.is_control { 0 } else { port.settings.max_inline };
        let (domain, depth) = (spec.domain, spec.requests.depth);
        let connection = Connection::new(port, manager, spec, wanted.max(MIN_INLINE), Some(path))?;
        let bounce_buffers = (connection.queue_pair.max_inline < path.min_inline)
            .then(|| BounceBuffers::new(&**domain, depth, path.min_inline))
            .transpose()?;
        Ok(Self { connection, bounce_buffers, packets: None, is_stopped: false })
    }

    fn queue_pair(&self) -> &RcQueuePair {
        &self.connection.queue_pair
    }
}

impl transport::Connection for Path {
    fn number(&self) -> u32 {
        self.connection.number()
    }

    fn local_port(&self) -> u16 {
        self.connection.local_port()
    }

    fn port_down_since(&self) -> Option<Instant> {
        self.connection.port_down_since()
    }

    fn connect(&mut self, params: ConnectParams) -> Result<()> {
        self.connection.connect(params)
    }

    fn accept(
        &mut self,
        request: Box<dyn transport::ConnectRequest>,
        private_data: &[u8],
    ) -> Result<()> {
        self.connection.accept(request, private_data)
    }

    /// Never posts inline. A short work request may be one stripe of a long transfer, whose lkey
    /// and bounds the device must check. Inline data is posted through `post_bytes`.
    fn post_request(&mut self, request: &Request<'_>) -> Result<()> {
        match request.operation {
            Operation::Bind(Some(_)) => self.connection.post_request(request)?,
            _ => self.queue_pair().post(request, false)?,
        }
        self.queue_pair().count_packets(request.operation, request.length);
        Ok(())
    }

    fn post_receive(&mut self, id: u64, segments: &[Sge]) -> Result<()> {
        self.connection.post_receive(id, segments)
    }

    fn open_window(&mut self, memory: Memory, access: Access) -> Result<Box<dyn Region>> {
        self.connection.open_window(memory, access)
    }

    fn stop(&mut self) -> Result<()> {
        self.is_stopped = true;
        self.connection.stop()
    }

    /// A `Poster` knows nothing of the bounce buffers.
    fn poster(&self) -> Option<Poster> {
        self.connection.poster().filter(|_| self.bounce_buffers.is_none())
    }
}

impl transport::Path for Path {
    fn accept_with_offer(
        &mut self,
        request: Box<dyn transport::ConnectRequest>,
        private_data: &[u8],
        offer: Offer,
    ) -> Result<()> {
        self.connection.handshake.clone().accept(request, private_data, Some(offer))
    }

    fn offer(&self) -> Option<Offer> {
        self.connection.handshake.offer()
    }

    fn ignore_answer(&self) -> bool {
        self.connection.handshake.ignore_answer()
    }

    fn is_retrying(&self) -> bool {
        self.connection.handshake.is_retrying()
    }

    fn enable_keepalive(&self) -> bool {
        self.connection.handshake.enable_keepalive()
    }

    fn max_inline(&self) -> u32 {
        self.bounce_buffers.as_ref().map_or(self.queue_pair().max_inline, |buffers| buffers.bytes)
    }

    fn post_bytes(&mut self, request: &Request<'_>, bytes: &[u8]) -> Result<()> {
        let length = bytes.len() as u32;
        if length > self.max_inline() {
            return Err(Error::new(Fault::BadArgument, "the device cannot send that much inline"));
        }
        let queue_pair = &self.connection.queue_pair;
        let post = |segments: &[Sge], is_inline| {
            queue_pair.post(&Request { segments, length, ..*request }, is_inline)
        };
        match &mut self.bounce_buffers {
            _ if length == 0 => post(&[], false)?,
            Some(buffers) => buffers.post(bytes, |segment| post(&[segment], false))?,
            None => post(&[Sge { address: bytes.as_ptr() as u64, length, key: 0 }], true)?,
        }
        queue_pair.count_packets(request.operation, length);
        Ok(())
    }

    fn quiesce(&mut self, receive_id: u64, request_id: u64) -> Result<()> {
        self.packets = Some(self.queue_pair().packets());
        self.queue_pair().start_flush()?;
        if !self.queue_pair().shares_receives() {
            self.post_receive(receive_id, &[])?;
        } else if !self.is_stopped && !self.connection.await_last_wqe(LAST_WQE_LIMIT) {
            return Err(Error::new(
                Fault::Internal,
                "the device reports no last WQE of a QP on an SRQ",
            ));
        }
        self.post_request(&Request::drain_wr(request_id))?;
        // Soft-RoCE flushes a receive posted in the error state only on the next `ibv_modify_qp`.
        self.queue_pair().start_flush()
    }

    fn report(&self) -> Option<u64> {
        self.queue_pair().expected_psn().ok().filter(|_| self.traits().can_report).map(u64::from)
    }

    fn await_traits(&self) {
        psn_test::finish(&self.connection.device);
    }

    fn traits(&self) -> PathTraits {
        let can_report = self.connection.device.psn_test.verdict() == Some(true);
        let loses_cut_receives =
            self.queue_pair().shares_receives() && self.connection.device.loses_cut_receives;
        PathTraits { can_report, keeps_answers: false, loses_cut_receives }
    }

    fn resolve(&self, report: u64, requests: &[PostedRequest]) -> Option<Progress> {
        let params = self.queue_pair().path_params()?;
        let next_psn = params.first_psn.wrapping_add(self.packets?);
        sequence::progress(requests, params.mtu, next_psn, report as u32)
    }
}
