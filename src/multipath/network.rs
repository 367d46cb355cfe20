//! The engine's `Io` on real adapters: creates and owns a connection's QPs, posts to them, and
//! passes the engine's completions and events on to the DAT layer.

use super::{
    Hub, Rails,
    connection::Shared,
    engine::{CONTROL_SENDS, EXTRA_REQUESTS, Io, QpId, Tag},
    hub::{Berth, Demand},
    wire::{Join, JoinAddress, MESSAGE_BYTES, QpRole},
};
use crate::{
    config::Qos,
    memory::{MultiPd, RailKeys, RkeyHolder},
    transport::{
        self, Access, Completion, ConnectParams, ConnectionEvent, ConnectionSpec, Error, Fault,
        Observer, Operation, PathSpec, Paths, Progress, QueueSpec, Remote, Request, Result,
        Scratch, Sge, Status,
    },
};
use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

/// The RDMA reads that a data QP allows in flight, even if the program asked for fewer. Placement
/// reads need them.
pub const READ_DEPTH: u32 = 16;
const CONTROL_RECV_SLOTS: u32 = CONTROL_SENDS;

/// The request side or the receive side of the program's endpoint.
pub struct Direction {
    pub hub: Option<Arc<Hub>>,
    pub depth: u32,
    pub segments: u32,
    /// Completions for the program, until `pass_completions_on` gives them to the hub.
    pub outbox: Vec<Completion>,
}

/// The size of a QP's send queue or receive queue, and the hub that takes its completions.
struct QueueShape<'a> {
    hub: &'a Arc<Hub>,
    depth: u32,
    segments: u32,
}

/// A data QP or a control QP, with the resources that it needs.
pub struct OpenQp {
    // Dropped first, since the QP uses the receive buffers and the CQs.
    pub path: Box<dyn transport::Path>,
    /// The receive buffers of a control QP.
    control_buffers: Option<Scratch>,
    berths: Vec<Berth>,
    /// Keeps the reactor polling the CQ of a control QP, which no program polls.
    _demand: Option<Demand>,
    is_used: bool,
    qp_id: QpId,
    rail: u8,
}

pub struct Network {
    qps: Vec<OpenQp>,
    /// Two registered bytes for each rail: the peer's placement reads fetch the first, and this
    /// side's store into the second.
    probe_buffers: Vec<Option<Scratch>>,
    pub rails: Arc<Rails>,
    pub multi_pd: Arc<MultiPd>,
    pub requests: Direction,
    pub receives: Direction,
    /// The private data of the peer's accept, kept until the program gets the established event.
    pub private_data: Vec<u8>,
    /// Sends and writes of up to this size are copied when posted. Every data QP can send them
    /// inline.
    pub max_inline: u32,
    demands: Vec<Demand>,
    qos: Qos,
    observer: Observer<ConnectionEvent>,
    connection: Weak<Shared>,
    epoch: Instant,
}

impl Network {
    pub fn new(
        rails: &Arc<Rails>,
        multi_pd: &Arc<MultiPd>,
        [requests, receives]: [Direction; 2],
        qos: Qos,
        observer: Observer<ConnectionEvent>,
        connection: Weak<Shared>,
    ) -> Self {
        Self {
            qps: Vec::new(),
            probe_buffers: rails.adapters().iter().map(|_| None).collect(),
            rails: rails.clone(),
            multi_pd: multi_pd.clone(),
            requests,
            receives,
            private_data: Vec::new(),
            max_inline: rails.settings.max_inline,
            demands: Vec::new(),
            qos,
            observer,
            connection,
            epoch: Instant::now(),
        }
    }

    fn find(&self, qp_id: QpId) -> Option<&OpenQp> {
        self.qps.iter().find(|qp| qp.qp_id == qp_id)
    }

    pub fn path(&mut self, qp_id: QpId) -> Option<&mut dyn transport::Path> {
        Some(&mut *self.qps.iter_mut().find(|qp| qp.qp_id == qp_id)?.path)
    }

    pub fn hubs(&self) -> impl Iterator<Item = &Arc<Hub>> {
        self.requests.hub.iter().chain(&self.receives.hub)
    }

    pub fn pass_completions_on(&mut self) {
        for Direction { hub, outbox, .. } in [&mut self.requests, &mut self.receives] {
            if !outbox.is_empty() {
                if let Some(hub) = hub {
                    hub.push(outbox);
                }
                outbox.clear();
            }
        }
    }

    /// Starts or stops the reactor's polling of the endpoint's CQs.
    pub fn demand_completions(&mut self, awaits_completions: bool) {
        if awaits_completions == self.demands.is_empty() {
            self.demands = self.hubs().filter(|_| awaits_completions).map(Hub::demand).collect();
        }
    }

    fn domain(&self, rail: u8) -> Result<Arc<dyn transport::Domain>> {
        match rail {
            0 => Ok(self.multi_pd.ia_rail().clone()),
            _ => self
                .multi_pd
                .domain(rail)
                .ok_or_else(|| Error::new(Fault::NoResources, "the PZ is not on that rail")),
        }
    }

    /// The address and rkey for the peer's placement reads on `rail`. Registers the buffer on first
    /// use.
    pub fn probe_address(&mut self, rail: u8) -> Result<Remote> {
        let domain = self.domain(rail)?;
        let buffer = match &mut self.probe_buffers[usize::from(rail)] {
            Some(buffer) => buffer,
            empty => {
                let access = Access { local_write: true, remote_read: true, ..Access::default() };
                empty.insert(Scratch::new(&*domain, 2, access)?)
            }
        };
        Ok(buffer.remote())
    }

    /// Creates a QP, which has yet to connect or accept.
    pub fn open_qp(&mut self, rail: u8, qp_role: QpRole) -> Result<QpId> {
        static OPENED: AtomicU32 = AtomicU32::new(0);
        let qp_id = OPENED.fetch_add(1, Relaxed);
        let adapter = self.rails.adapters()[usize::from(rail)].clone();
        let domain = self.domain(rail)?;
        let own_hub = match self.rails.control_hub.get() {
            Some(hub) => hub,
            None => {
                let hub = Hub::new(&self.rails.reactor)?;
                self.rails.control_hub.get_or_init(|| hub)
            }
        };
        // A queue with no EVD still needs a CQ, since the engine waits for its drain WR.
        let requests = &self.requests;
        let receives = &self.receives;
        let either = requests.hub.as_ref().or(receives.hub.as_ref()).unwrap_or(own_hub);
        // Each queue of a data QP has room for a drain WR. `EXTRA_REQUESTS` includes that of the
        // send queue.
        let shapes = match qp_role {
            QpRole::Control => [
                QueueShape { hub: own_hub, depth: CONTROL_SENDS, segments: 1 },
                QueueShape { hub: own_hub, depth: CONTROL_RECV_SLOTS, segments: 1 },
            ],
            QpRole::Data => [
                QueueShape {
                    hub: either,
                    depth: requests.depth + EXTRA_REQUESTS,
                    segments: requests.segments,
                },
                QueueShape {
                    hub: receives.hub.as_ref().unwrap_or(either),
                    depth: receives.depth + 1,
                    segments: receives.segments,
                },
            ],
        };
        let berths = shapes
            .iter()
            .map(|shape| shape.hub.berth((rail, &*adapter), qp_id, shape.depth, &self.connection));
        let berths = berths.collect::<Result<Vec<_>>>()?;
        let [requests, receives] = [0, 1].map(|side| QueueSpec {
            completions: Some(&berths[side].queue),
            depth: shapes[side].depth,
            segments: shapes[side].segments,
        });
        let connection = self.connection.clone();
        let observer = Arc::new(move |event| {
            if let Some(connection) = connection.upgrade() {
                connection.on_event(qp_id, event);
            }
        });
        let is_control = qp_role == QpRole::Control;
        let qos = if is_control { Qos::LowLatency } else { self.qos };
        let spec = ConnectionSpec {
            domain: &domain,
            requests,
            receives,
            shared_receives: None,
            qos,
            observer,
        };
        let access = Access { local_write: true, ..Access::default() };
        let control_buffers = is_control
            .then(|| Scratch::new(&*domain, CONTROL_RECV_SLOTS * MESSAGE_BYTES as u32, access))
            .transpose()?;
        let path = adapter.create_path(
            spec,
            PathSpec { timeout: self.rails.settings.path_timeout, is_control },
        )?;
        let _demand = is_control.then(|| own_hub.demand());
        let mut qp = OpenQp { path, control_buffers, berths, _demand, is_used: false, qp_id, rail };
        for slot in 0..CONTROL_RECV_SLOTS {
            qp.post_control_recv(slot)?;
        }
        if !is_control {
            self.max_inline = self.max_inline.min(qp.path.max_inline());
        }
        self.qps.push(qp);
        Ok(qp_id)
    }

    /// Copies a control message out of its receive buffer, and posts the buffer again.
    pub fn take_control_message(&mut self, qp_id: QpId, slot: u32) -> Option<[u8; MESSAGE_BYTES]> {
        let qp = self.qps.iter_mut().find(|qp| qp.qp_id == qp_id)?;
        let message = qp.control_buffers.as_ref()?.read(slot * MESSAGE_BYTES as u32);
        qp.post_control_recv(slot).ok().map(|()| message)
    }

    fn try_start_join(&mut self, join_address: JoinAddress, join: Join) -> Result<QpId> {
        let join = Join { probe_address: self.probe_address(join.rail)?, ..join };
        let limits = self.rails.adapters()[usize::from(join.rail)].info().limits;
        let qp_id = self.open_qp(join.rail, join.qp_role)?;
        let params = ConnectParams {
            address: (join_address.address, 0).into(),
            qualifier: join_address.qualifier.into(),
            private_data: join.encode(),
            responder_resources: READ_DEPTH.min(limits.responder_resources),
            initiator_depth: READ_DEPTH.min(limits.initiator_depth),
            paths: Paths::Join,
            deadline: None,
        };
        self.path(qp_id)
            .map_or(Ok(()), |path| path.connect(params))
            .inspect_err(|_| self.close(qp_id))?;
        Ok(qp_id)
    }

    #[inline]
    fn post_on(
        &mut self,
        qp_id: QpId,
        act: impl FnOnce(&mut dyn transport::Path) -> Result<()>,
    ) -> bool {
        let Some(qp) = self.qps.iter_mut().find(|qp| qp.qp_id == qp_id) else { return false };
        if !qp.is_used {
            qp.note_use();
        }
        act(&mut *qp.path).inspect_err(log_refusal).is_ok()
    }
}

#[cold]
fn log_refusal(error: &Error) {
    log::warn!("{error}");
}

impl OpenQp {
    #[cold]
    fn note_use(&mut self) {
        self.is_used = true;
        for berth in &self.berths {
            berth.note_use();
        }
    }

    fn post_control_recv(&mut self, slot: u32) -> Result<()> {
        let Some(control_buffers) = &self.control_buffers else { return Ok(()) };
        let buffer = control_buffers.segment(slot * MESSAGE_BYTES as u32, MESSAGE_BYTES as u32);
        self.path.post_receive(Tag::ControlRecv(slot).id(self.qp_id), &[buffer])
    }
}

impl Io for Network {
    fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    fn start_join(&mut self, join_address: JoinAddress, join: Join) -> Option<QpId> {
        self.try_start_join(join_address, join).inspect_err(|error| log::debug!("{error}")).ok()
    }

    fn close(&mut self, qp_id: QpId) {
        self.disconnect(qp_id);
        // Soft-RoCE cannot destroy a QP while its packets wait for a neighbour that is gone, which
        // takes 3 s. That would hold up the failover, so a worker destroys the QP.
        for qp in self.qps.extract_if(.., |qp| qp.qp_id == qp_id) {
            self.rails.reactor.dispose(qp);
        }
    }

    fn disconnect(&mut self, qp_id: QpId) {
        if let Some(Err(error)) = self.path(qp_id).map(|path| path.stop()) {
            log_refusal(&error);
        }
    }

    #[inline]
    fn post(&mut self, qp_id: QpId, request: &Request<'_>, bytes: Option<&[u8]>) -> bool {
        self.post_on(qp_id, |path| match bytes {
            Some(bytes) => path.post_bytes(request, bytes),
            None => path.post_request(request),
        })
    }

    fn post_placement_read(&mut self, qp_id: QpId, id: u64, probe_address: Remote) -> bool {
        let target =
            self.find(qp_id).and_then(|qp| self.probe_buffers[usize::from(qp.rail)].as_ref());
        let Some(target) = target.map(|target| target.segment(1, 1)) else { return false };
        let read = Request {
            operation: Operation::Read,
            segments: &[target],
            length: 1,
            remote: probe_address,
            ..Request::drain_wr(id)
        };
        self.post(qp_id, &read, None)
    }

    fn post_receive(&mut self, qp_id: QpId, segments: &[Sge]) -> bool {
        self.post_on(qp_id, |path| path.post_receive(Tag::Receive.id(qp_id), segments))
    }

    fn post_message(&mut self, qp_id: QpId, message: &[u8; MESSAGE_BYTES]) -> bool {
        let send =
            Request { operation: Operation::Send, ..Request::drain_wr(Tag::ControlSend.id(qp_id)) };
        self.post(qp_id, &send, Some(message))
    }

    fn quiesce(&mut self, qp_id: QpId) -> bool {
        self.post_on(qp_id, |path| path.quiesce(Tag::DrainWr.id(qp_id), Tag::DrainWr.id(qp_id)))
    }

    fn report(&self, qp_id: QpId) -> Option<u64> {
        self.find(qp_id)?.path.report()
    }

    fn resolve(&self, qp_id: QpId, report: u64, requests: &[(Operation, u32)]) -> Option<Progress> {
        self.find(qp_id)?.path.resolve(report, requests)
    }

    fn is_registered(&self, segment: Sge, is_written: bool) -> bool {
        self.multi_pd.holds(segment, is_written)
    }

    fn local_key(&self, key: u32, rail: u8) -> Option<u32> {
        self.multi_pd.local_key(key, rail)
    }

    fn export_rkeys(&mut self, key: u32) -> RailKeys {
        self.multi_pd.export_rkeys(key, &(self.connection.clone() as Weak<dyn RkeyHolder>))
    }

    #[inline]
    fn complete_request(&mut self, id: u64, status: Status) {
        self.requests.outbox.push(Completion { id, status, ..Completion::default() });
    }

    #[inline]
    fn complete_receive(&mut self, completion: Completion) {
        self.receives.outbox.push(completion);
    }

    fn notify(&mut self, mut event: ConnectionEvent) {
        if let ConnectionEvent::Established(data) = &mut event {
            *data = std::mem::take(&mut self.private_data);
        }
        // The program must get earlier completions before this event.
        self.pass_completions_on();
        let observer = self.observer.clone();
        self.rails.reactor.defer(move || observer(event));
    }
}
