//! A link, as the layer above holds it.

use super::{
    adapter::AdapterCore,
    completion_queue::CompletionQueue,
    link::Link,
    memory::{Domain, Keys},
    receives::{Receive, SharedQueue},
    request::Incoming,
    session::Wiring,
};
use crate::config::{Qos, Settings};
use crate::transport::{
    self, Access, ConnectionSpec, Dial, Memory, Offer, Operation, PathSpec, Progress, QueueSpec,
    Region, Request, Result, Segment, downcast, downcast_box, downcast_shared,
};
use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};

pub struct Connection {
    link: Arc<Link>,
    number: u32,
    keys: Arc<Keys>,
    qos: Qos,
    settings: Arc<Settings>,
    /// Once it is fenced: how many requests had been posted, and the report.
    cut: Option<(u32, u64)>,
}

impl Connection {
    pub fn new(
        adapter: &Arc<AdapterCore>,
        spec: ConnectionSpec<'_>,
        path: Option<PathSpec>,
    ) -> Result<Self> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let number = MADE.fetch_add(1, Relaxed);
        let queue = |queue: &QueueSpec<'_>| {
            queue
                .completions
                .map(|queue| downcast_shared::<CompletionQueue>(queue.clone()))
                .transpose()
        };
        let (request_completions, receive_completions) =
            (queue(&spec.requests)?, queue(&spec.receives)?);
        let shared =
            spec.shared_receives.map(|queue| downcast_shared::<SharedQueue>(queue.clone()));
        let shared = shared.transpose()?;
        let Domain { keys, arrivals } = downcast(&**spec.domain)?;
        // On a path, a short request may be the tail of a long one, whose lkey and bounds have to be
        // checked. What is to be inline there comes through `post_bytes`.
        let max_inline = if path.is_some() { 0 } else { adapter.settings.max_inline };
        let timeout = path.filter(|path| path.is_control).map(|path| path.timeout);
        let link = Link::new(adapter, arrivals, spec.observer, |link| Wiring {
            link,
            number,
            keys: keys.clone(),
            shared,
            request_completions,
            receive_completions,
            max_inline,
            timeout,
        });
        Ok(Self {
            link,
            number,
            keys: keys.clone(),
            qos: spec.qos,
            settings: adapter.settings.clone(),
            cut: None,
        })
    }

    fn answer(
        &self,
        incoming: Box<dyn transport::Incoming>,
        data: &[u8],
        offer: Option<Offer>,
    ) -> Result<()> {
        let incoming: Incoming = downcast_box(incoming)?;
        let tos = self.settings.marks_to_answer(incoming.tos, self.qos).tos;
        self.link.accept(incoming.accept(data, offer, tos)?)
    }
}

/// A report is the number of the next request, above how much of it has landed.
impl transport::Path for Connection {
    fn accept_with_offer(
        &mut self,
        incoming: Box<dyn transport::Incoming>,
        private_data: &[u8],
        offer: Offer,
    ) -> Result<()> {
        self.answer(incoming, private_data, Some(offer))
    }

    fn offer(&self) -> Option<Offer> {
        self.link.offer()
    }

    fn max_inline(&self) -> u32 {
        u32::MAX
    }

    fn post_bytes(&mut self, request: &Request<'_>, bytes: &[u8]) -> Result<()> {
        self.link.post_request(
            &Request { segments: &[], length: bytes.len() as u32, ..*request },
            Some(bytes),
        )
    }

    fn fence(&mut self, receive_id: u64, request_id: u64) -> Result<()> {
        let (posted, expected, landed) = self.link.fence();
        self.cut = Some((posted, u64::from(expected) << 32 | u64::from(landed)));
        self.link.post_receive(Receive::new(receive_id, &[])?);
        self.link.post_request(&Request::marker(request_id), None)
    }

    fn report(&self) -> Option<u64> {
        self.cut.map(|(_, report)| report)
    }

    fn resolve(&self, report: u64, requests: &[(Operation, u32)]) -> Option<Progress> {
        let missing = self.cut?.0.wrapping_sub((report >> 32) as u32);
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
        self.link.local_port()
    }

    fn connect(&mut self, dial: Dial) -> Result<()> {
        self.link.connect(dial, self.settings.marks(self.qos).tos)
    }

    fn accept(
        &mut self,
        incoming: Box<dyn transport::Incoming>,
        private_data: &[u8],
    ) -> Result<()> {
        self.answer(incoming, private_data, None)
    }

    fn post_request(&mut self, request: &Request<'_>) -> Result<()> {
        self.link.post_request(request, None)
    }

    fn post_receive(&mut self, id: u64, segments: &[Segment]) -> Result<()> {
        self.link.post_receive(Receive::new(id, segments)?);
        Ok(())
    }

    fn open_window(&mut self, memory: Memory, access: Access) -> Result<Box<dyn Region>> {
        self.keys.add(memory, access, Some(self.number))
    }

    fn stop(&mut self) -> Result<()> {
        self.link.stop();
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.link.abandon();
    }
}
