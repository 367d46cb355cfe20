//! Making an endpoint's connection on a worker, so that connect and accept return at once.
//! The likeliest one is made ahead, when the endpoint is.

use super::{Ep, work_queue::QueueCaps};
use crate::{
    config::Qos,
    dat::{Result, handle::Handle, ia::IaCore},
    memory::MultiPd,
    multipath,
    runtime::sync::Mutex,
    spec::*,
    transport::{
        self, CompletionQueue, ConnectParams, ConnectRequest, Connection, ConnectionSpec, Paths,
        QueueSpec, SharedQueue,
    },
};
use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

/// Its completion queue, depth and segments.
type Direction = (Option<Arc<dyn CompletionQueue>>, u32, u32);
type Step = Box<dyn FnOnce() + Send>;

/// Has an adapter's requests leave in the order of its connects, whichever queue pair is ready
/// first. Programs pair endpoints by that order.
#[derive(Default)]
pub struct ConnectSequencer {
    given: AtomicU64,
    /// The next turn, and the later ones that are ready.
    waiting: Mutex<(u64, BTreeMap<u64, Option<Step>>)>,
}

/// Dropping it runs its step, once all earlier turns have been dropped.
struct Ticket {
    ia: Arc<IaCore>,
    number: u64,
    step: Option<Step>,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let (next, ready) = &mut *self.ia.connect_sequencer.waiting.lock();
        ready.insert(self.number, self.step.take());
        while let Some(step) = ready.remove(next) {
            *next += 1;
            step.into_iter().for_each(|step| step());
        }
    }
}

/// A connection made ahead, and what for. It is locked while it is being made.
pub(super) type PrebuiltQp = Arc<Mutex<Option<(QpBuilder, Box<dyn Connection>)>>>;

/// All that making the connection takes, so that the endpoint need not be locked meanwhile.
pub(super) struct QpBuilder {
    ep: Handle<Ep>,
    serial: u64,
    ia: Arc<IaCore>,
    multi_pd: Arc<MultiPd>,
    /// Requests, and receives.
    directions: [Direction; 2],
    shared_receives: Option<Arc<dyn SharedQueue>>,
    is_datagram: bool,
    paths: Paths,
    qos: Qos,
    pub prebuilt: Option<PrebuiltQp>,
}

impl QpBuilder {
    /// For the link that `ep` gets next, whose requests and receives complete on `queues`.
    pub fn new(
        ep: &Ep,
        multi_pd: &Arc<MultiPd>,
        [requests, receives]: [Option<Arc<dyn CompletionQueue>>; 2],
        paths: Paths,
        qos: Qos,
    ) -> Self {
        // A queue of the device's full depth has no reserved slot, so a marker needs a free one.
        let limit = ep.ia.limits().queue_depth;
        let direction = |queue, caps: &QueueCaps<'_>| {
            (queue, limit.min(caps.depth + caps.reserved), caps.segments)
        };
        let queue_caps = ep.queue_caps();
        Self {
            ep: ep.handle,
            serial: ep.connection_serial + 1,
            ia: ep.ia.clone(),
            multi_pd: multi_pd.clone(),
            directions: [direction(requests, &queue_caps[0]), direction(receives, &queue_caps[1])],
            shared_receives: ep.srq_ref.as_ref().map(|srq_ref| srq_ref.queue.clone()),
            is_datagram: ep.is_datagram(),
            paths,
            qos,
            prebuilt: None,
        }
    }

    /// Nothing is made if the endpoint has connected, changed or gone by the time a worker is free.
    pub fn prebuild(self) -> PrebuiltQp {
        let (prebuilt, reactor) = (PrebuiltQp::default(), self.ia.reactor.clone());
        let wanted = Arc::downgrade(&prebuilt);
        reactor.offload(move || {
            let Some(prebuilt) = wanted.upgrade() else { return };
            let mut slot = prebuilt.lock();
            if self.ep.find().is_some_and(|ep| ep.prebuilt.is_some()) {
                *slot = self.make().ok().map(|connection| (self, connection));
            }
        });
        prebuilt
    }

    /// Whatever else could differ has the spare dropped.
    fn is_like(&self, other: &Self) -> bool {
        let queues = |qp_builder: &Self| {
            qp_builder
                .directions
                .each_ref()
                .map(|(queue, ..)| queue.as_ref().map(|queue| Arc::as_ptr(queue).addr()))
        };
        (self.paths, self.qos, queues(self)) == (other.paths, other.qos, queues(other))
    }

    pub fn connect(self, dial: ConnectParams) {
        let (ia, number) = (self.ia.clone(), self.ia.connect_sequencer.given.fetch_add(1, Relaxed));
        ia.reactor.offload(move || {
            let mut ticket = Ticket { ia: self.ia.clone(), number, step: None };
            ticket.step = self.build().map(|built| -> Step {
                Box::new(move || self.start(built, |connection| connection.connect(dial)))
            });
        });
    }

    pub fn accept(self, request: Box<dyn ConnectRequest>, private_data: Vec<u8>) {
        self.ia.reactor.clone().offload(move || {
            if let Some(built) = self.build() {
                self.start(built, |connection| connection.accept(request, &private_data));
            }
        });
    }

    /// `None` if the endpoint has given the attempt up.
    fn build(&self) -> Option<transport::Result<Box<dyn Connection>>> {
        Ep::on_connection(self.ep, self.serial, |_| ())?;
        let prebuilt = self.prebuilt.as_ref().and_then(|prebuilt| prebuilt.lock().take());
        let fitting = prebuilt.filter(|(purpose, _)| purpose.is_like(self));
        Some(fitting.map_or_else(|| self.make(), |(_, connection)| Ok(connection)))
    }

    pub fn make(&self) -> transport::Result<Box<dyn Connection>> {
        let (handle, serial) = (self.ep, self.serial);
        let [requests, receives] = self.directions.each_ref().map(|(queue, depth, segments)| {
            QueueSpec { completions: queue.as_ref(), depth: *depth, segments: *segments }
        });
        let connection = ConnectionSpec {
            domain: self.multi_pd.ia_rail(),
            requests,
            receives,
            shared_receives: self.shared_receives.as_ref(),
            qos: self.qos,
            observer: Arc::new(move |event| {
                _ = Ep::on_connection(handle, serial, |ep| ep.on_event(event))
            }),
        };
        if self.is_datagram {
            return self.ia.adapter.create_datagrams(connection);
        } else if self.paths == Paths::One {
            return self.ia.adapter.create_connection(connection);
        }
        let (rails, multi_pd, is_required) =
            (&self.ia.rails, &self.multi_pd, self.paths == Paths::Required);
        let spec = multipath::Spec { connection, rails, multi_pd, is_required };
        Ok(Box::new(multipath::Connection::new(spec)?))
    }

    fn start(
        self,
        built: transport::Result<Box<dyn Connection>>,
        begin: impl FnOnce(&mut dyn Connection) -> transport::Result<()>,
    ) {
        Ep::on_connection(self.ep, self.serial, |ep| {
            let started = || -> Result<()> {
                let Some(active) = &mut ep.active else { return Ok(()) };
                Ok(begin(active.install(built?, &mut ep.early_receives)?)?)
            };
            if let Err(error) = started() {
                log::warn!("EP {:p} gets no connection: {error}", self.ep.raw());
                ep.end(match ep.state {
                    DAT_EP_STATE_COMPLETION_PENDING => DAT_CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR,
                    _ if error.is(DAT_INVALID_ADDRESS) => DAT_CONNECTION_EVENT_UNREACHABLE,
                    _ => DAT_CONNECTION_EVENT_NON_PEER_REJECTED,
                });
            }
            ep.check_watermarks();
        });
    }
}
