//! Creates a connection's data QPs and control QPs. All of this blocks in the driver.

use super::{QueueSpec, Shared};
use crate::{
    config::Qos,
    memory::{MAX_RAILS, MultiPd},
    multipath::{
        cq_owner::{CqLease, CqOwner, LeaseSpec, SharedReceives, Supervisor},
        engine::{CONTROL_SENDS, EXTRA_REQUESTS, LocalRail, PROBE_BYTES, QpId, Tag},
        rails::Rails,
        wire::{Features, Join, JoinAddress, JoinReply, MESSAGE_BYTES, QpRole},
    },
    queue::PerQueue,
    transport::{
        self, Access, ConnectParams, ConnectRequest, ConnectionSpec, Error, Fault, PathSpec, Paths,
        Remote, Result, Scratch,
    },
};
use std::{
    cell::{Cell, OnceCell},
    sync::{Arc, Weak},
};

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
    pub is_on_srq: bool,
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
    shared_receives: Option<Arc<dyn SharedReceives>>,
    qos: Qos,
    /// The inline data of the first data QP. The program can tell, as it could on one path, and a
    /// replay sends the same payloads, so every later data QP must take as much.
    max_inline: OnceCell<u32>,
    /// The generation of each rail that the engine knows. A QP on a later one would get the peer's
    /// requests with the rkeys of the earlier device.
    generations: Cell<[u32; MAX_RAILS]>,
    connection: Weak<Shared>,
}

impl QpFactory {
    pub fn new(
        rails: &Arc<Rails>,
        multi_pd: &Arc<MultiPd>,
        PerQueue { requests, receives }: &PerQueue<QueueSpec>,
        shared_receives: Option<Arc<dyn SharedReceives>>,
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
            shared_receives,
            qos,
            max_inline: OnceCell::new(),
            generations: Cell::default(),
            connection: connection.clone(),
        }
    }

    /// Takes the rails that the engine has been given.
    pub fn note_rails(&self, rails: &[LocalRail]) {
        self.generations.set(std::array::from_fn(|it| rails.get(it).map_or(0, |it| it.generation)));
    }

    /// Creates a QP, which has yet to connect or accept. A data QP has a plain connection's retries
    /// if `may_be_held`.
    pub fn create(
        &self,
        qp_id: QpId,
        rail: u8,
        qp_role: QpRole,
        may_be_held: bool,
    ) -> Result<OpenQp> {
        let table = self.rails.table();
        let adapter = &table.adapters[usize::from(rail)];
        let LocalRail { is_on_own_device, generation, .. } = table.rails[usize::from(rail)];
        if generation != self.generations.get()[usize::from(rail)] {
            return Err(Error::new(Fault::BadAddress, "the rail is on a new device"));
        }
        let domain = self.multi_pd.domain(rail, &**adapter)?;
        let is_control = qp_role == QpRole::Control;
        let shapes = if is_control { &self.control } else { &self.data };
        let supervisor: Weak<dyn Supervisor> = self.connection.clone();
        let srq = self.shared_receives.as_ref().filter(|_| !is_control && is_on_own_device);
        let is_on_srq = srq.is_some();
        let lease = |&QueueShape { ref owner, depth, .. }: &QueueShape, is_on_srq| {
            owner.clone().lease(LeaseSpec {
                adapter,
                qp_id,
                depth,
                is_on_srq,
                supervisor: &supervisor,
            })
        };
        let mut leases = vec![lease(&shapes.requests, false)?, lease(&shapes.receives, is_on_srq)?];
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
            shared_receives: srq.map(|srq| srq.queue()),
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
        let has_plain_retries = may_be_held && !is_control;
        let min_inline = match is_control {
            true => MESSAGE_BYTES as u32,
            false => self.max_inline.get().copied().unwrap_or(0),
        };
        let path = adapter
            .create_path(spec, PathSpec { timeout, is_control, has_plain_retries, min_inline })?;
        if !is_control {
            self.max_inline.get_or_init(|| path.max_inline().min(self.rails.settings.max_inline));
        }
        leases[1].set_qp_number(path.number());
        let mut qp = OpenQp { path, control_buffers, probe_buffer: None, leases, is_on_srq };
        for slot in 0..CONTROL_RECV_SLOTS {
            qp.post_control_recv(qp_id, slot)?;
        }
        Ok(qp)
    }

    /// Creates a QP for a join. Returns it with the address of the rail's probe buffer.
    fn create_joined(
        &self,
        qp_id: QpId,
        rail: u8,
        role: QpRole,
        peer: Features,
    ) -> Result<(OpenQp, Remote)> {
        let buffer = self.multi_pd.probe_buffer(rail, PROBE_BYTES)?;
        let probe_address = buffer.remote();
        let mut qp = self.create(qp_id, rail, role, peer.contains(Features::DRAINS))?;
        qp.probe_buffer = Some(buffer);
        Ok((qp, probe_address))
    }

    /// Starts to connect a QP on `rail` to one of the library's own listeners.
    fn connect(
        &self,
        qp: &mut OpenQp,
        rail: u8,
        to: JoinAddress,
        private_data: Vec<u8>,
    ) -> Result<()> {
        let limits = self.rails.adapter(rail).info().limits;
        qp.path.connect(ConnectParams {
            address: (to.address, 0).into(),
            qualifier: to.qualifier.into(),
            private_data,
            responder_resources: READ_DEPTH.min(limits.responder_resources),
            initiator_depth: READ_DEPTH.min(limits.initiator_depth),
            paths: Paths::Join,
            is_to_datrail: true,
            deadline: None,
        })
    }

    /// Creates a QP, and starts to connect it with `join`.
    pub fn join(&self, qp_id: QpId, to: JoinAddress, join: Join, peer: Features) -> Result<OpenQp> {
        let (mut qp, probe_address) = self.create_joined(qp_id, join.rail, join.qp_role, peer)?;
        self.connect(&mut qp, join.rail, to, Join { probe_address, ..join }.encode())?;
        Ok(qp)
    }

    /// Creates a QP, only to send a `Locate` or a prompt in its connection request.
    pub fn request(&self, qp_id: QpId, rail: u8, to: JoinAddress, data: Vec<u8>) -> Result<OpenQp> {
        let mut qp = self.create(qp_id, rail, QpRole::Control, false)?;
        self.connect(&mut qp, rail, to, data)?;
        Ok(qp)
    }

    /// Has the EVD pass on the completions of receives that are in its CQs now.
    pub fn collect_receives(&self) {
        self.data.receives.owner.clone().poll_now();
    }

    /// Has the CQs of the data QPs polled. On bnxt_re the poll itself makes up the flush
    /// completions, so no completion event announces them.
    pub fn collect_flushes(&self) {
        for shape in self.data.both() {
            shape.owner.clone().poll_now();
        }
    }

    /// Creates a QP, and accepts a join on it. The reply lists only rails that the PZ is on.
    pub fn accept(
        &self,
        qp_id: QpId,
        rail: u8,
        join: Join,
        request: Box<dyn ConnectRequest>,
    ) -> Result<OpenQp> {
        let table = self.rails.table();
        self.multi_pd.register_on_rails(&table.adapters);
        let (mut qp, probe_address) =
            self.create_joined(qp_id, rail, join.qp_role, join.features)?;
        // An earlier release would choose any path as the primary one, even off the SRQ's device.
        let must_hide =
            self.shared_receives.is_some() && !join.features.contains(Features::SHARED_RECEIVES);
        let show = |rail: &LocalRail| match rail.has_receives(must_hide) {
            true => rail.join_address(),
            false => JoinAddress { qualifier: 0, ..rail.join_address() },
        };
        let join_addresses = table.rails.iter().map(show).collect();
        qp.path.accept(request, &JoinReply { probe_address, join_addresses }.encode())?;
        Ok(qp)
    }
}
