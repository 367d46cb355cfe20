//! A link, as the layer above holds it.

use super::{
    adapter::AdapterCore,
    completion_queue::CompletionQueue,
    link::Link,
    listener::Incoming,
    memory::Domain,
    receives::{Receive, SharedQueue},
    session::Wiring,
};
use crate::transport::{
    self, ConnectionSpec, Dial, Error, QueueSpec, Request, Result, Segment, downcast,
    downcast_shared,
};
use std::{
    any::Any,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

pub struct Connection {
    link: Arc<Link>,
    number: u32,
}

impl Connection {
    pub fn new(adapter: &Arc<AdapterCore>, spec: ConnectionSpec<'_>) -> Result<Self> {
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
        let (shared, keys) = (shared.transpose()?, downcast::<Domain>(&**spec.domain)?.0.clone());
        let max_inline = adapter.settings.max_inline;
        let link = Link::new(adapter, spec.observer, |link| Wiring {
            link,
            number,
            keys,
            shared,
            request_completions,
            receive_completions,
            max_inline,
        });
        Ok(Self { link, number })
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
        self.link.connect(dial)
    }

    fn accept(
        &mut self,
        incoming: Box<dyn transport::Incoming>,
        private_data: &[u8],
    ) -> Result<()> {
        let incoming = (incoming as Box<dyn Any>).downcast::<Incoming>();
        self.link.accept(incoming.map_err(|_| Error::foreign_object())?.accept(private_data)?)
    }

    fn post_request(&mut self, request: &Request<'_>) -> Result<()> {
        self.link.post_request(request)
    }

    fn post_receive(&mut self, id: u64, segments: &[Segment]) -> Result<()> {
        self.link.post_receive(Receive::new(id, segments)?);
        Ok(())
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
