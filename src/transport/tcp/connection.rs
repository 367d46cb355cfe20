//! The TCP transport's QP: implements `Connection` and `Path` on top of a `Stream`.

use super::{
    adapter_core::AdapterCore,
    completion_queue::CompletionQueue,
    domain::Domain,
    keys::Keys,
    receives::{Receive, SharedQueue},
    request::ConnectRequest,
    session::SessionConfig,
    stream::{Position, Stream},
};
use crate::config::Qos;
use crate::transport::{
    self, Access, ConnectParams, ConnectionSpec, Memory, Offer, PathSpec, PathTraits,
    PostedRequest, Progress, QueueSpec, Region, Request, Result, Sge, downcast, downcast_box,
    downcast_shared,
};
use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

pub struct Connection {
    stream: Arc<Stream>,
    number: u32,
    keys: Arc<Keys>,
    qos: Qos,
    is_on_srq: bool,
    adapter: Arc<AdapterCore>,
    /// Where the stream stopped, once `quiesce` has been called.
    quiesced: Option<Position>,
}

impl Connection {
    pub fn new(
        adapter: &Arc<AdapterCore>,
        spec: ConnectionSpec<'_>,
        path: Option<PathSpec>,
    ) -> Result<Self> {
        static NEXT_NUMBER: AtomicU32 = AtomicU32::new(0);
        let number = NEXT_NUMBER.fetch_add(1, Relaxed);
        let queue = |queue: &QueueSpec<'_>| {
            queue
                .completions
                .map(|queue| downcast_shared::<CompletionQueue>(queue.clone()))
                .transpose()
        };
        let request_completions = queue(&spec.requests)?;
        let receive_completions = queue(&spec.receives)?;
        let shared =
            spec.shared_receives.map(|queue| downcast_shared::<SharedQueue>(queue.clone()));
        let shared = shared.transpose()?;
        let Domain { keys, arrivals } = downcast(&**spec.domain)?;
        // On a path, a short request may be the tail of a long one, whose lkey and bounds have to be
        // checked. What is to be inline there comes through `post_bytes`.
        let max_inline = if path.is_some() { 0 } else { adapter.settings.max_inline };
        let stream = Stream::new(adapter, arrivals, spec.observer, |rnr_waiter| SessionConfig {
            rnr_waiter,
            number,
            keys: keys.clone(),
            shared,
            request_completions,
            receive_completions,
            max_inline,
            path,
        });
        Ok(Self {
            stream,
            number,
            keys: keys.clone(),
            qos: spec.qos,
            is_on_srq: spec.shared_receives.is_some(),
            adapter: adapter.clone(),
            quiesced: None,
        })
    }

    fn send_accept(
        &self,
        request: Box<dyn transport::ConnectRequest>,
        data: &[u8],
        offer: Option<Offer>,
    ) -> Result<()> {
        let request: ConnectRequest = downcast_box(request)?;
        let tos = self.adapter.settings.traffic_class_to_answer(request.tos, self.qos).tos;
        if offer.is_some() {
            request.pin(&self.adapter);
        }
        self.stream.accept(request.accept(data, offer, tos)?)
    }
}

/// A report has the sequence number of the next expected request in its upper 32 bits, and how many
/// bytes of that request were placed in its lower 32.
impl transport::Path for Connection {
    fn accept_with_offer(
        &mut self,
        request: Box<dyn transport::ConnectRequest>,
        private_data: &[u8],
        offer: Offer,
    ) -> Result<()> {
        self.send_accept(request, private_data, Some(offer))
    }

    fn offer(&self) -> Option<Offer> {
        self.stream.offer()
    }

    fn ignore_answer(&self) -> bool {
        self.stream.ignore_answer()
    }

    fn is_retrying(&self) -> bool {
        self.stream.is_retrying()
    }

    fn time_since_ack(&self) -> Option<Duration> {
        self.stream.time_since_ack()
    }

    fn max_inline(&self) -> u32 {
        u32::MAX
    }

    fn post_bytes(&mut self, request: &Request<'_>, bytes: &[u8]) -> Result<()> {
        self.stream.post_request(
            &Request { segments: &[], length: bytes.len() as u32, ..*request },
            Some(bytes),
        )
    }

    fn quiesce(&mut self, receive_id: u64, request_id: u64) -> Result<()> {
        self.quiesced = Some(self.stream.quiesce());
        if !self.is_on_srq {
            self.stream.post_receive(Receive::new(receive_id, &[])?);
        }
        self.stream.post_request(&Request::drain_wr(request_id), None)
    }

    fn report(&self) -> Option<u64> {
        let Position { expected, landed, .. } = self.quiesced?;
        Some(u64::from(expected) << 32 | u64::from(landed))
    }

    fn traits(&self) -> PathTraits {
        PathTraits { can_report: true, keeps_answers: true, loses_cut_receives: false }
    }

    fn answers(&self) -> Vec<u64> {
        self.stream.answers()
    }

    fn resolve(&self, report: u64, requests: &[PostedRequest]) -> Option<Progress> {
        let missing = self.quiesced?.posted.wrapping_sub((report >> 32) as u32);
        Some(Progress {
            whole: requests.len().checked_sub(missing as usize)?,
            bytes: report as u32,
        })
    }
}

impl transport::Connection for Connection {
    fn number(&self) -> u32 {
        self.number
    }

    fn local_port(&self) -> u16 {
        self.stream.local_port()
    }

    fn connect(&mut self, params: ConnectParams) -> Result<()> {
        self.stream.connect(params, self.adapter.settings.traffic_class(self.qos).tos)
    }

    fn accept(
        &mut self,
        request: Box<dyn transport::ConnectRequest>,
        private_data: &[u8],
    ) -> Result<()> {
        self.send_accept(request, private_data, None)
    }

    fn post_request(&mut self, request: &Request<'_>) -> Result<()> {
        self.stream.post_request(request, None)
    }

    fn post_receive(&mut self, id: u64, segments: &[Sge]) -> Result<()> {
        self.stream.post_receive(Receive::new(id, segments)?);
        Ok(())
    }

    fn open_window(&mut self, memory: Memory, access: Access) -> Result<Box<dyn Region>> {
        self.keys.add(memory, access, Some(self.number))
    }

    fn stop(&mut self) -> Result<()> {
        self.stream.stop();
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.stream.abandon();
    }
}
