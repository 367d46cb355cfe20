//! Creates an EP's QP on a worker thread, so that connect and accept return at once.
//!
//! A single-path QP may be prebuilt when the EP is created, and is used if it fits the connection.

use super::{
    Ep,
    work_queue::{PerQueue, QueueCaps},
};
use crate::{
    config::Qos,
    dat::{Result, connect_sequencer::Step, handle::Handle, ia_core::IaCore},
    memory::MultiPd,
    multipath,
    runtime::{rank, sync::Mutex},
    spec::*,
    transport::{
        self, CompletionQueue, ConnectParams, ConnectRequest, Connection, ConnectionSpec, Paths,
        QueueSpec, SharedQueue,
    },
};
use std::sync::Arc;

/// The CQ, depth and number of SGEs of one of a QP's work queues.
struct Direction {
    cq: Option<Arc<dyn CompletionQueue>>,
    depth: u32,
    segments: u32,
}

impl Direction {
    fn spec(&self) -> QueueSpec<'_> {
        QueueSpec { completions: self.cq.as_ref(), depth: self.depth, segments: self.segments }
    }

    fn has_same_cq(&self, other: &Self) -> bool {
        let address = |cq: &Arc<dyn CompletionQueue>| Arc::as_ptr(cq).addr();
        self.cq.as_ref().map(address) == other.cq.as_ref().map(address)
    }
}

/// One connect's place in the order. Its step runs once it and all earlier tickets are dropped.
struct Ticket {
    ia: Arc<IaCore>,
    number: u64,
    step: Option<Step>,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.ia.connect_sequencer.finish(self.number, self.step.take());
    }
}

/// A QP that was created in advance. The lock is held while it is being created.
pub(super) type PrebuiltQp = Arc<Mutex<rank::PrebuiltQp, Option<BuiltQp>>>;

pub(super) struct BuiltQp {
    built_by: QpBuilder,
    connection: Box<dyn Connection>,
}

/// Everything needed to create a QP, copied from the EP so that the EP is not locked meanwhile.
pub(super) struct QpBuilder {
    ep: Handle<Ep>,
    serial: u64,
    ia: Arc<IaCore>,
    multi_pd: Arc<MultiPd>,
    requests: Direction,
    receives: Direction,
    shared_receives: Option<Arc<dyn SharedQueue>>,
    is_datagram: bool,
    paths: Paths,
    qos: Qos,
    pub prebuilt: Option<PrebuiltQp>,
}

impl QpBuilder {
    /// Describes the QP of `ep`'s next connection, with the given send and receive CQs.
    pub fn new(
        ep: &Ep,
        multi_pd: &Arc<MultiPd>,
        cqs: PerQueue<Option<Arc<dyn CompletionQueue>>>,
        paths: Paths,
        qos: Qos,
    ) -> Self {
        // A send queue of the device's full depth has no reserved slot, so there the drain WR needs
        // one of the program's slots to be free.
        let limit = ep.ia.limits().queue_depth;
        let direction = |cq, caps: &QueueCaps<'_>| Direction {
            cq,
            depth: limit.min(caps.depth + caps.reserved),
            segments: caps.segments,
        };
        let queue_caps = ep.queue_caps();
        Self {
            ep: ep.handle,
            serial: ep.connection_serial + 1,
            ia: ep.ia.clone(),
            multi_pd: multi_pd.clone(),
            requests: direction(cqs.requests, &queue_caps.requests),
            receives: direction(cqs.receives, &queue_caps.receives),
            shared_receives: ep.srq_ref.as_ref().map(|srq_ref| srq_ref.queue.clone()),
            is_datagram: ep.is_datagram(),
            paths,
            qos,
            prebuilt: None,
        }
    }

    /// Has a worker create the QP in advance, unless the EP has been connected, modified or freed
    /// by the time the worker runs.
    pub fn prebuild(self) -> PrebuiltQp {
        let prebuilt = PrebuiltQp::default();
        let reactor = self.ia.reactor.clone();
        let wanted = Arc::downgrade(&prebuilt);
        reactor.offload(move || {
            let Some(prebuilt) = wanted.upgrade() else { return };
            let mut slot = prebuilt.lock();
            if self.ep.find().is_some_and(|ep| ep.prebuilt.is_some()) {
                *slot = self.make().ok().map(|connection| BuiltQp { built_by: self, connection });
            }
        });
        prebuilt
    }

    /// Whether a QP that was built for `self` can serve `other`. Only the paths, QoS and CQs are
    /// compared: all else changes through `Ep::modify`, which drops the prebuilt QP.
    fn is_like(&self, other: &Self) -> bool {
        self.paths == other.paths
            && self.qos == other.qos
            && self.requests.has_same_cq(&other.requests)
            && self.receives.has_same_cq(&other.receives)
    }

    pub fn connect(self, params: ConnectParams) {
        let ia = self.ia.clone();
        let number = ia.connect_sequencer.take_number();
        ia.reactor.offload(move || {
            let mut ticket = Ticket { ia: self.ia.clone(), number, step: None };
            ticket.step = self.build().map(|built| -> Step {
                Box::new(move || self.start(built, |connection| connection.connect(params)))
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

    /// Takes the prebuilt QP if it fits, or else creates one. `None` if the EP has abandoned the
    /// attempt.
    fn build(&self) -> Option<transport::Result<Box<dyn Connection>>> {
        Ep::on_connection(self.ep, self.serial, |_| ())?;
        let prebuilt = self.prebuilt.as_ref().and_then(|prebuilt| prebuilt.lock().take());
        let fitting = prebuilt.filter(|built| built.built_by.is_like(self));
        Some(fitting.map_or_else(|| self.make(), |built| Ok(built.connection)))
    }

    pub fn make(&self) -> transport::Result<Box<dyn Connection>> {
        let handle = self.ep;
        let serial = self.serial;

        let connection = ConnectionSpec {
            domain: self.multi_pd.ia_rail(),
            requests: self.requests.spec(),
            receives: self.receives.spec(),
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
        let spec = multipath::Spec {
            connection,
            rails: &self.ia.rails,
            multi_pd: &self.multi_pd,
            is_required: self.paths == Paths::Required,
        };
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
