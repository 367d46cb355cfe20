//! Creates a connection's data QPs and control QPs. All of this blocks in the driver.

use super::{QueueSpec, Shared};
use crate::{
    config::Qos,
    memory::MultiPd,
    multipath::{
        cq_owner::{CqLease, CqOwner, Supervisor},
        engine::{CONTROL_SENDS, EXTRA_REQUESTS, QpId, Tag},
        rails::Rails,
        wire::{Join, JoinAddress, JoinReply, MESSAGE_BYTES, QpRole},
    },
    queue::PerQueue,
    transport::{
        self, Access, ConnectParams, ConnectRequest, ConnectionSpec, Error, Fault, PathSpec, Paths,
        Remote, Result, Scratch,
    },
};
use std::sync::{Arc, Weak};

/// The RDMA reads that a data QP allows in flight, even if the program asked for fewer. Placement
/// reads need them.
pub const READ_DEPTH: u32 = 16;
const CONTROL_RECV_SLOTS: u32 = CONTROL_SENDS;

/// The size of a QP's send queue or receive queue, and who takes its completions.
struct QueueShape {
    owner: Arc<dyn CqOwner>,
    depth: u32,
    segments: u32,
}

/// A data QP or a control QP, with the resources that it needs.
pub struct OpenQp {
    // Dropped first, since the QP uses the buffers and the CQs.
    pub path: Box<dyn transport::Path>,
    /// The receive buffers of a control QP.
    pub control_buffers: Option<Scratch>,
    /// The rail's probe buffer, if the QP has come from a join.
    pub probe_buffer: Option<Arc<Scratch>>,
    pub leases: Vec<Box<dyn CqLease>>,
}

impl OpenQp {
    pub fn post_control_recv(&mut self, qp_id: QpId, slot: u32) -> Result<()> {
        let Some(control_buffers) = &self.control_buffers else { return Ok(()) };
        let buffer = control_buffers.segment(slot * MESSAGE_BYTES as u32, MESSAGE_BYTES as u32);
        self.path.post_receive(Tag::ControlRecv(slot).id(qp_id), &[buffer])
    }
}

pub struct QpFactory {
    pub rails: Arc<Rails>,
    pub multi_pd: Arc<MultiPd>,
    data: PerQueue<QueueShape>,
    control: PerQueue<QueueShape>,
    qos: Qos,
    /// Two registered bytes for each rail: the peer's placement reads fetch the first, and this
    /// side's store into the second.
    probe_buffers: Vec<Option<Arc<Scratch>>>,
    connection: Weak<Shared>,
}

impl QpFactory {
    pub fn new(
        rails: &Arc<Rails>,
        multi_pd: &Arc<MultiPd>,
        PerQueue { requests, receives }: &PerQueue<QueueSpec>,
        qos: Qos,
        connection: &Weak<Shared>,
    ) -> Self {
        let reactors: Arc<dyn CqOwner> = rails.control_cqs.clone();
        // A queue with no EVD still needs a CQ, since the engine waits for its drain WR.
        let either = requests.evd.as_ref().or(receives.evd.as_ref()).unwrap_or(&reactors);
        // Each queue of a data QP has room for a drain WR. `EXTRA_REQUESTS` includes that of the
        // send queue.
        let data = |queue: &QueueSpec, extra| QueueShape {
            owner: queue.evd.as_ref().unwrap_or(either).clone(),
            depth: queue.depth + extra,
            segments: queue.segments,
        };
        let control = |depth| QueueShape { owner: reactors.clone(), depth, segments: 1 };
        Self {
            rails: rails.clone(),
            multi_pd: multi_pd.clone(),
            data: PerQueue {
                requests: data(requests, EXTRA_REQUESTS),
                receives: data(receives, 1),
            },
            control: PerQueue {
                requests: control(CONTROL_SENDS),
                receives: control(CONTROL_RECV_SLOTS),
            },
            qos,
            probe_buffers: vec![None; rails.adapters().len()],
            connection: connection.clone(),
        }
    }

    pub fn release_buffers(&mut self) {
        self.probe_buffers.fill(None);
    }

    fn domain(&self, rail: u8) -> Result<Arc<dyn transport::Domain>> {
        self.multi_pd
            .domain(rail)
            .ok_or_else(|| Error::new(Fault::NoResources, "the PZ is not on that rail"))
    }

    /// Creates a QP, which has yet to connect or accept.
    pub fn create(&self, qp_id: QpId, rail: u8, qp_role: QpRole) -> Result<OpenQp> {
        let adapter = &self.rails.adapters()[usize::from(rail)];
        let domain = self.domain(rail)?;
        let is_control = qp_role == QpRole::Control;
        let shapes = if is_control { &self.control } else { &self.data };
        let supervisor: Weak<dyn Supervisor> = self.connection.clone();
        let lease = |shape: &QueueShape| {
            shape.owner.clone().lease(adapter, qp_id, shape.depth, &supervisor)
        };
        let leases = vec![lease(&shapes.requests)?, lease(&shapes.receives)?];
        let queue_spec = |shape: &QueueShape, side: usize| transport::QueueSpec {
            completions: Some(leases[side].queue()),
            depth: shape.depth,
            segments: shape.segments,
        };
        let connection = self.connection.clone();
        let spec = ConnectionSpec {
            domain: &domain,
            requests: queue_spec(&shapes.requests, 0),
            receives: queue_spec(&shapes.receives, 1),
            shared_receives: None,
            qos: if is_control { Qos::LowLatency } else { self.qos },
            observer: Arc::new(move |event| {
                if let Some(connection) = connection.upgrade() {
                    connection.on_event(qp_id, event);
                }
            }),
        };
        let access = Access { local_write: true, ..Access::default() };
        let control_buffers = is_control
            .then(|| Scratch::new(&*domain, CONTROL_RECV_SLOTS * MESSAGE_BYTES as u32, access))
            .transpose()?;
        let timeout = self.rails.settings.path_timeout;
        let path = adapter.create_path(spec, PathSpec { timeout, is_control })?;
        let mut qp = OpenQp { path, control_buffers, probe_buffer: None, leases };
        for slot in 0..CONTROL_RECV_SLOTS {
            qp.post_control_recv(qp_id, slot)?;
        }
        Ok(qp)
    }

    /// Creates a QP for a join. Returns it with the address for the peer's placement reads.
    fn create_joined(&mut self, qp_id: QpId, rail: u8, role: QpRole) -> Result<(OpenQp, Remote)> {
        let domain = self.domain(rail)?;
        let buffer = match &mut self.probe_buffers[usize::from(rail)] {
            Some(buffer) => buffer.clone(),
            empty => {
                let access = Access { local_write: true, remote_read: true, ..Access::default() };
                empty.insert(Arc::new(Scratch::new(&*domain, 2, access)?)).clone()
            }
        };
        let probe_address = buffer.remote();
        let mut qp = self.create(qp_id, rail, role)?;
        qp.probe_buffer = Some(buffer);
        Ok((qp, probe_address))
    }

    /// Creates a QP, and starts to connect it with `join`.
    pub fn join(&mut self, qp_id: QpId, to: JoinAddress, join: Join) -> Result<OpenQp> {
        let (mut qp, probe_address) = self.create_joined(qp_id, join.rail, join.qp_role)?;
        let limits = self.rails.adapters()[usize::from(join.rail)].info().limits;
        qp.path.connect(ConnectParams {
            address: (to.address, 0).into(),
            qualifier: to.qualifier.into(),
            private_data: Join { probe_address, ..join }.encode(),
            responder_resources: READ_DEPTH.min(limits.responder_resources),
            initiator_depth: READ_DEPTH.min(limits.initiator_depth),
            paths: Paths::Join,
            deadline: None,
        })?;
        Ok(qp)
    }

    /// Creates a QP, and accepts a join on it.
    pub fn accept(
        &mut self,
        qp_id: QpId,
        rail: u8,
        qp_role: QpRole,
        request: Box<dyn ConnectRequest>,
    ) -> Result<OpenQp> {
        let (mut qp, probe_address) = self.create_joined(qp_id, rail, qp_role)?;
        let reply = JoinReply { probe_address, join_addresses: self.rails.join_addresses() };
        qp.path.accept(request, &reply.encode())?;
        Ok(qp)
    }
}
