//! Creates an EP's QP on a worker thread, so that connect and accept return at once.
//!
//! A single-path QP may be prebuilt when the EP is created, and is used if it fits the connection.

use super::{
    Ep,
    qp::Qp,
    work_queue::{QueueCaps, WorkQueue},
};
use crate::{
    config::Qos,
    dat::{Result, connect_sequencer::Step, handle::Handle, ia_core::IaCore, srq::SrqReceives},
    memory::MultiPd,
    multipath,
    queue::PerQueue,
    runtime::{rank, reactor, sync::Mutex},
    spec::*,
    transport::{
        self, CompletionQueue, ConnectParams, ConnectRequest, ConnectionSpec, Paths, QueueSpec,
    },
};
use std::sync::Arc;

/// The CQ, depth and number of SGEs of one of a QP's work queues.
struct QueueShape {
    cq: Option<Arc<dyn CompletionQueue>>,
    depth: u32,
    segments: u32,
}

impl QueueShape {
    fn spec(&self) -> QueueSpec<'_> {
        QueueSpec { completions: self.cq.as_ref(), depth: self.depth, segments: self.segments }
    }

    fn has_same_cq(&self, other: &Self) -> bool {
        let address = |cq: &Arc<dyn CompletionQueue>| Arc::as_ptr(cq).addr();
        self.cq.as_ref().map(address) == other.cq.as_ref().map(address)
    }
}

/// What a multipath connection is created with, in place of CQs.
struct MultipathShape {
    queues: PerQueue<multipath::QueueSpec>,
    is_required: bool,
    may_be_lazy: bool,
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
    qp: Qp,
}

/// Everything needed to create a QP, copied from the EP so that the EP is not locked meanwhile.
pub(super) struct QpBuilder {
    ep: Handle<Ep>,
    serial: u64,
    ia: Arc<IaCore>,
    multi_pd: Arc<MultiPd>,
    requests: QueueShape,
    receives: QueueShape,
    shared_receives: Option<Arc<SrqReceives>>,
    is_datagram: bool,
    multipath: Option<MultipathShape>,
    qos: Qos,
    pub prebuilt: Option<PrebuiltQp>,
}

impl QpBuilder {
    /// Describes the QP of `ep`'s next connection, with the given send and receive CQs.
    pub fn new(
        ep: &Ep,
        multi_pd: &Arc<MultiPd>,
        cqs: PerQueue<Option<Arc<dyn CompletionQueue>>>,
        qos: Qos,
    ) -> Self {
        let limit = ep.ia.limits().queue_depth;
        let direction = |cq, caps: &QueueCaps<'_>| QueueShape {
            cq,
            depth: limit.min(caps.depth + caps.reserved),
            segments: caps.segments,
        };
        let queue_caps = ep.queue_caps();
        let mut requests = direction(cqs.requests, &queue_caps.requests);
        if queue_caps.requests.evd.is_some()
            && !ep.is_datagram()
            && let Ok(granted) = ep.attributes.send_queue(&ep.ia)
        {
            (requests.depth, requests.segments) = (granted.depth, granted.segments);
        }
        Self {
            ep: ep.handle,
            serial: ep.connection_serial + 1,
            ia: ep.ia.clone(),
            multi_pd: multi_pd.clone(),
            requests,
            receives: direction(cqs.receives, &queue_caps.receives),
            shared_receives: ep.srq_ref.as_ref().map(|srq_ref| srq_ref.receives.clone()),
            is_datagram: ep.is_datagram(),
            multipath: None,
            qos,
            prebuilt: None,
        }
    }

    /// Makes it a multipath connection, which supervises `work_queues`.
    pub fn ask_for_paths(
        &mut self,
        paths: Paths,
        may_be_lazy: bool,
        work_queues: PerQueue<&WorkQueue>,
    ) {
        let spec = |work_queue: &WorkQueue, shape: &QueueShape| multipath::QueueSpec {
            evd: work_queue.cq_owner(),
            cursor: work_queue.wr_log.cursor.clone(),
            depth: shape.depth,
            segments: shape.segments,
        };
        let queues = PerQueue {
            requests: spec(work_queues.requests, &self.requests),
            receives: spec(work_queues.receives, &self.receives),
        };
        self.multipath =
            Some(MultipathShape { queues, is_required: paths == Paths::Required, may_be_lazy });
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
                *slot = self.make().ok().map(|qp| BuiltQp { built_by: self, qp });
            }
        });
        prebuilt
    }

    /// Whether a QP that was built for `self` can serve `other`. Only the paths, QoS and CQs are
    /// compared: all else changes through `Ep::modify`, which drops the prebuilt QP.
    fn is_like(&self, other: &Self) -> bool {
        other.multipath.is_none()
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
                Box::new(move || self.start(built, |qp| qp.connect(params)))
            });
        });
    }

    pub fn accept(self, request: Box<dyn ConnectRequest>, private_data: Vec<u8>) {
        self.ia.reactor.clone().offload(move || {
            if let Some(built) = self.build() {
                self.start(built, |qp| qp.accept(request, &private_data));
            }
        });
    }

    /// Takes the prebuilt QP if it fits, or else creates one. `None` if the EP has abandoned the
    /// attempt.
    fn build(&self) -> Option<transport::Result<Qp>> {
        Ep::on_connection(self.ep, self.serial, |_| ())?;
        let prebuilt = self.prebuilt.as_ref().and_then(|prebuilt| prebuilt.lock().take());
        let fitting = prebuilt.filter(|built| built.built_by.is_like(self));
        Some(fitting.map_or_else(|| self.make(), |built| Ok(built.qp)))
    }

    pub fn make(&self) -> transport::Result<Qp> {
        reactor::assert_may_block();
        let handle = self.ep;
        let serial = self.serial;
        let observer =
            Arc::new(move |event| _ = Ep::on_connection(handle, serial, |ep| ep.on_event(event)));
        if let Some(MultipathShape { queues, is_required, may_be_lazy }) = &self.multipath {
            return Ok(Qp::Multipath(multipath::Connection::new(multipath::Spec {
                queues: queues.clone(),
                rails: &self.ia.rails,
                multi_pd: &self.multi_pd,
                qos: self.qos,
                observer,
                shared_receives: self.shared_receives.clone().map(|srq| srq as _),
                is_required: *is_required,
                may_be_lazy: *may_be_lazy,
            })?));
        }
        let spec = ConnectionSpec {
            domain: self.multi_pd.ia_rail(),
            requests: self.requests.spec(),
            receives: self.receives.spec(),
            shared_receives: self.shared_receives.as_ref().map(|srq| &srq.queue),
            qos: self.qos,
            observer,
        };
        Ok(Qp::plain(match self.is_datagram {
            true => self.ia.adapter.create_datagrams(spec)?,
            false => self.ia.adapter.create_connection(spec)?,
        }))
    }

    fn start(
        self,
        built: transport::Result<Qp>,
        begin: impl FnOnce(&mut Qp) -> transport::Result<()>,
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
