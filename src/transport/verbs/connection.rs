//! The verbs implementation of `Connection`: an RC QP, and the handshake that connects it.

use super::{
    device::{Device, DeviceEvent, Subject, Subscription},
    handshake::{CmContext, Handshake},
    last_wqe::LastWqe,
    manager::Manager,
    port_core::PortCore,
    poster::Poster,
    queue_pair::RcQueuePair,
    window::MemoryWindow,
};
use crate::transport::{
    self, Access, ConnectParams, ConnectionEvent, ConnectionSpec, Memory, Operation, Region,
    Request, Result, SendFlags, Sge,
};
use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

/// How long to wait for `IBV_EVENT_QP_LAST_WQE_REACHED`, which some drivers never send.
pub const LAST_WQE_WAIT: Duration = Duration::from_millis(20);

pub struct Connection {
    // Declared first, so that it is dropped before the QP: it is keyed by the QP's address, which a
    // new QP may reuse.
    _events: Subscription,
    pub queue_pair: RcQueuePair,
    pub handshake: Arc<dyn Handshake>,
    pub device: Arc<Device>,
    last_wqe: LastWqe,
    is_siw: bool,
    /// The MWs from `open_window` whose bind work requests have not been posted yet.
    unbound: Vec<Weak<MemoryWindow>>,
}

impl Connection {
    pub fn new(
        port: &Arc<PortCore>,
        manager: &Manager,
        spec: ConnectionSpec<'_>,
        max_inline: u32,
        path: Option<transport::PathSpec>,
    ) -> Result<Self> {
        let queue_pair = RcQueuePair::new(&spec, port.number, max_inline)?;
        let context = CmContext { observer: spec.observer.clone(), path, qos: spec.qos };
        let handshake = manager.handshake(port, &queue_pair, context);
        let last_wqe = LastWqe::default();
        let events = port.device.subscribe(Subject::Object(queue_pair.address()), {
            let reactor = port.device.reactor.clone();
            let last_wqe = last_wqe.clone();
            let handshake = handshake.clone();
            let observer = spec.observer;
            move |event| {
                let handshake = handshake.clone();
                let observer = observer.clone();
                match event {
                    DeviceEvent::LastWqeReached => last_wqe.note(event),
                    DeviceEvent::CommEst => reactor.defer(move || handshake.notify_comm_est()),
                    _ => reactor.defer(move || observer(ConnectionEvent::QpError)),
                }
            }
        });
        Ok(Self {
            _events: events,
            queue_pair,
            handshake,
            device: port.device.clone(),
            last_wqe,
            is_siw: port.is_siw,
            unbound: Vec::new(),
        })
    }

    /// Returns whether the event has come within `limit`.
    pub fn await_last_wqe(&self, limit: Duration) -> bool {
        self.last_wqe.wait(&self.device, limit)
    }

    /// Posts the bind for the MW with the rkey `key`. If there is no such MW, an RDMA write of no
    /// bytes is posted instead, so that the request still completes in order.
    #[cold]
    fn bind(&mut self, key: u32, request: &Request<'_>) -> Result<()> {
        let is_wanted =
            |window: &Weak<MemoryWindow>| window.upgrade().is_some_and(|it| it.key() == key);
        let index = self.unbound.iter().position(is_wanted);
        match index.and_then(|index| self.unbound.swap_remove(index).upgrade()) {
            Some(window) => window.bind(&self.queue_pair, request),
            None => self.queue_pair.post_request(request),
        }
    }
}

impl transport::Connection for Connection {
    fn number(&self) -> u32 {
        self.queue_pair.number()
    }

    fn local_port(&self) -> u16 {
        self.handshake.local_port()
    }

    fn port_down_since(&self) -> Option<Instant> {
        self.device.down_since(self.queue_pair.port())
    }

    fn connect(&mut self, params: ConnectParams) -> Result<()> {
        self.handshake.clone().connect(params)
    }

    fn accept(
        &mut self,
        request: Box<dyn transport::ConnectRequest>,
        private_data: &[u8],
    ) -> Result<()> {
        self.handshake.clone().accept(request, private_data, None)
    }

    fn post_request(&mut self, request: &Request<'_>) -> Result<()> {
        // Soft-iWARP completes a request ahead of an earlier RDMA read, unless it is fenced. The
        // read would then be taken for an unsignalled request, and its completion lost.
        let mut request = *request;
        if self.is_siw && request.operation != Operation::Read {
            request.flags |= SendFlags::FENCED;
        }
        let request = &request;
        match request.operation {
            Operation::Bind(Some(key)) => self.bind(key, request),
            _ => self.queue_pair.post_request(request),
        }
    }

    fn open_window(&mut self, memory: Memory, access: Access) -> Result<Box<dyn Region>> {
        let window = Arc::new(MemoryWindow::new(&self.queue_pair, memory, access)?);
        self.unbound.retain(|earlier| earlier.strong_count() > 0);
        self.unbound.push(Arc::downgrade(&window));
        Ok(Box::new(window))
    }

    fn post_receive(&mut self, id: u64, segments: &[Sge]) -> Result<()> {
        self.queue_pair.post_receive(id, segments)
    }

    fn poster(&self) -> Option<Poster> {
        // A `Poster` would bypass the fence in `post_request`.
        (!self.is_siw).then(|| Poster::new(&self.queue_pair))
    }

    fn stop(&mut self) -> Result<()> {
        self.handshake.clone().stop();
        self.queue_pair.start_flush()?;
        if self.queue_pair.shares_receives() {
            self.await_last_wqe(LAST_WQE_WAIT);
        }
        Ok(())
    }

    /// Soft-iWARP flushes inside `ibv_modify_qp`. It accepts later posts, and never completes them.
    fn flushes_only_in_stop(&self) -> bool {
        self.is_siw
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.handshake.clone().stop();
    }
}
