//! A reliable queue pair: making it, changing its state and posting to it.

use super::{
    Raw, check,
    cm::{Id, Parameters},
    completion_queue::CompletionQueue,
    domain::{Domain, RawDomain, SharedQueue, locked_memory_advice},
    log_failure, sequence,
};
use crate::config::Marks;
use crate::transport::{
    self, ConnectionSpec, Fault, Operation, QueueSpec, Request, Result, Segment, downcast,
};
use rdma_sys::{ibv_qp_state::*, ibv_wr_opcode::*, *};
use std::{
    ffi::c_int,
    mem::{self, offset_of},
    ptr,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::Duration,
};

const _: () = assert!(
    size_of::<Segment>() == size_of::<ibv_sge>()
        && offset_of!(Segment, address) == offset_of!(ibv_sge, addr)
        && offset_of!(Segment, length) == offset_of!(ibv_sge, length)
        && offset_of!(Segment, key) == offset_of!(ibv_sge, lkey)
);

/// The attempts that a path makes before it counts as lost. Soft-RoCE takes 7 for endless.
const PATH_ATTEMPTS: u8 = 4;
/// How long a sender pauses when it finds no receive: 0.64 ms, in the encoding of verbs.
/// rdma_cm's own choice is 655 ms.
const RECEIVER_PAUSE: u8 = 12;

/// What the connection manager has set.
pub struct Route {
    pub mtu: u32,
    pub first_psn: u32,
    /// The attributes of the three steps, with their masks.
    steps: Vec<(ibv_qp_attr, c_int)>,
}

impl Route {
    pub fn port(&self) -> u8 {
        self.steps[0].0.port_num
    }
}

pub struct QueuePair {
    raw: Raw<ibv_qp>,
    pub max_inline: u32,
    route: OnceLock<Route>,
    completions: [Arc<dyn transport::CompletionQueue>; 2],
    shared_receives: Option<Arc<dyn transport::SharedQueue>>,
    domain: Arc<RawDomain>,
}

impl QueuePair {
    /// A queue pair in the state that takes receives.
    pub fn new(spec: &ConnectionSpec<'_>, port: u8, max_inline: u32) -> Result<Self> {
        let domain = &downcast::<Domain>(&**spec.domain)?.0;
        // Verbs wants a completion queue even for a direction that is never used.
        let spare = match spec.requests.completions.or(spec.receives.completions) {
            Some(queue) => queue.clone(),
            None => Arc::new(CompletionQueue::unwatched(&domain.device, 1)?),
        };
        let queue_for = |queue: &QueueSpec<'_>| queue.completions.unwrap_or(&spare).clone();
        let completions = [queue_for(&spec.requests), queue_for(&spec.receives)];
        let shared = spec.shared_receives.map(|queue| downcast::<SharedQueue>(&**queue));
        let shared = shared.transpose()?;
        let own_receives = u32::from(shared.is_none());
        let mut attributes = ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: downcast::<CompletionQueue>(&*completions[0])?.raw.get(),
            recv_cq: downcast::<CompletionQueue>(&*completions[1])?.raw.get(),
            srq: shared.map_or(ptr::null_mut(), |queue| queue.raw.get()),
            cap: ibv_qp_cap {
                max_send_wr: spec.requests.depth.max(1),
                max_recv_wr: spec.receives.depth.max(1) * own_receives,
                max_send_sge: spec.requests.segments.max(1),
                max_recv_sge: spec.receives.segments.max(1) * own_receives,
                max_inline_data: max_inline,
            },
            qp_type: ibv_qp_type::IBV_QPT_RC,
            sq_sig_all: 0,
        };

        // No query tells how much a device can inline, so ask for less until it agrees.
        let wanted = attributes.cap;
        let (raw, max_inline) = [max_inline, max_inline.min(64), 0]
            .into_iter()
            .map(|max_inline_data| {
                attributes.cap = ibv_qp_cap { max_inline_data, ..wanted };
                // SAFETY: the domain and the queues are alive, and the queue pair will hold them.
                (unsafe { ibv_create_qp(domain.raw.get(), &mut attributes) }, max_inline_data)
            })
            .find(|(raw, _)| !raw.is_null())
            .unwrap_or((ptr::null_mut(), 0));
        let (requests, receives) = (wanted.max_send_wr, wanted.max_recv_wr);
        let attempt =
            format_args!("create a queue pair of {requests} requests, {receives} receives");
        let queue_pair = Self {
            raw: Raw::created(raw, attempt)
                .map_err(|error| error.with_advice(Fault::NoResources, locked_memory_advice()))?,
            max_inline,
            route: OnceLock::new(),
            completions,
            shared_receives: spec.shared_receives.cloned(),
            domain: domain.clone(),
        };
        let mask = ibv_qp_attr_mask::IBV_QP_STATE
            | ibv_qp_attr_mask::IBV_QP_PKEY_INDEX
            | ibv_qp_attr_mask::IBV_QP_PORT
            | ibv_qp_attr_mask::IBV_QP_ACCESS_FLAGS;
        queue_pair.modify(ibv_qp_attr { port_num: port, ..in_state(IBV_QPS_INIT) }, mask.0 as _)?;
        Ok(queue_pair)
    }

    pub fn address(&self) -> usize {
        self.raw.get() as usize
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.raw.get()).qp_num }
    }

    pub fn shares_receives(&self) -> bool {
        self.shared_receives.is_some()
    }

    /// What the connection manager tells the peer about it.
    pub fn identity(&self) -> (u32, bool) {
        (self.number(), self.shares_receives())
    }

    /// Gives it the connection's first attributes, which is all that iWARP needs.
    pub fn initialise(&self, id: &Id) -> Result<()> {
        id.attributes_for(IBV_QPS_INIT).and_then(|(attributes, mask)| self.modify(attributes, mask))
    }

    /// Makes it ready to send. The accepting side passes its answer, which the connection
    /// manager has not seen yet, and a path the time after which it is to fail. `marks` is
    /// given the traffic class of the connection manager's route.
    pub fn make_ready(
        &self,
        id: &Id,
        answer: Option<&Parameters>,
        path_timeout: Option<Duration>,
        marks: impl Fn(u8) -> Marks,
    ) -> Result<()> {
        let mut steps = Vec::new();
        for state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
            let (mut attributes, mask) = id.attributes_for(state)?;
            let address = &mut attributes.ah_attr;
            let Marks { tos, service_level } = marks(address.grh.traffic_class);
            (address.grh.traffic_class, address.sl) = (tos, service_level.unwrap_or(address.sl));
            attributes.min_rnr_timer = RECEIVER_PAUSE;
            if let Some(answer) = answer {
                attributes.max_dest_rd_atomic = answer.reads_in;
                attributes.max_rd_atomic = answer.reads_out;
            }
            if let Some(timeout) = path_timeout {
                // In units of 4.096 us, as a power of two.
                attributes.timeout =
                    (timeout.as_nanos() / 4096 / u128::from(PATH_ATTEMPTS)).ilog2() as u8;
                attributes.retry_cnt = PATH_ATTEMPTS - 1;
            }
            steps.push((attributes, mask));
        }
        // It is in the first state already, and the second step can carry what that one adds.
        let ibv_qp_attr { qp_access_flags, pkey_index, .. } = steps[0].0;
        let added = ibv_qp_attr_mask::IBV_QP_ACCESS_FLAGS | ibv_qp_attr_mask::IBV_QP_PKEY_INDEX;
        let second = ibv_qp_attr { qp_access_flags, pkey_index, ..copy(&steps[1].0) };
        self.modify(second, steps[1].1 | added.0 as c_int)?;
        self.modify(copy(&steps[2].0), steps[2].1)?;
        if path_timeout.is_some() {
            let (mtu, first_psn) =
                (128 << steps[1].0.path_mtu, steps[2].0.sq_psn & sequence::PSN_MASK);
            sequence::prove(
                &self.domain.device,
                self.route.get_or_init(|| Route { mtu, first_psn, steps }),
            );
        }
        Ok(())
    }

    /// Set for a path whose peer has agreed to several.
    #[inline]
    pub fn route(&self) -> Option<&Route> {
        self.route.get()
    }

    /// Connects it to `peer`, on the port and with the attributes that `route` leaves by.
    pub fn join_locally(&self, peer: &Self, route: &Route) -> Result<()> {
        let device = &self.domain.device;
        for (attributes, mask) in &route.steps {
            let (mut attributes, mask) = (copy(attributes), *mask);
            let address = &mut attributes.ah_attr;
            address.grh.dgid.raw = device.gid(route.port(), address.grh.sgid_index)?;
            address.dlid = device.port_attributes(route.port())?.lid;
            (attributes.dest_qp_num, attributes.rq_psn) = (peer.number(), route.first_psn);
            self.modify(attributes, mask)?;
        }
        Ok(())
    }

    pub fn expected_psn(&self) -> Result<u32> {
        let (mut attributes, mask) =
            (in_state(IBV_QPS_ERR), ibv_qp_attr_mask::IBV_QP_RQ_PSN.0 as _);
        // SAFETY: the queue pair is alive, and both outputs are plain data.
        let code =
            unsafe { ibv_query_qp(self.raw.get(), &mut attributes, mask, &mut mem::zeroed()) };
        check(code, "query a queue pair").map(|()| attributes.rq_psn & sequence::PSN_MASK)
    }

    pub fn can_complete(&self) -> bool {
        let mut queues = self.completions.iter().map(|queue| downcast::<CompletionQueue>(&**queue));
        queues.all(|queue| queue.is_ok_and(|queue| !queue.has_overflowed.load(Relaxed)))
    }

    /// Flushes what is posted.
    pub fn enter_error_state(&self) -> Result<()> {
        self.modify(in_state(IBV_QPS_ERR), ibv_qp_attr_mask::IBV_QP_STATE.0 as _)
    }

    fn modify(&self, mut attributes: ibv_qp_attr, mask: c_int) -> Result<()> {
        // SAFETY: the queue pair is alive.
        let code = unsafe { ibv_modify_qp(self.raw.get(), &mut attributes, mask) };
        check(code, "change the state of a queue pair")
    }

    #[inline(always)]
    pub fn post_request(&self, request: &Request<'_>) -> Result<()> {
        let (remote_addr, rkey) = (request.remote.address, request.remote.key);
        let rdma = wr_t { rdma: rdma_t { remote_addr, rkey } };
        let atomic =
            |compare_add, swap| wr_t { atomic: atomic_t { remote_addr, compare_add, swap, rkey } };
        let inline = request.length.wrapping_sub(1) < self.max_inline;
        let (opcode, wr, imm_data, inline) = match request.operation {
            Operation::Send => (IBV_WR_SEND, rdma, 0, inline),
            Operation::Write => (IBV_WR_RDMA_WRITE, rdma, 0, inline),
            // Stock puts the value on the wire in host order.
            Operation::WriteImmediate(value) => (IBV_WR_RDMA_WRITE_WITH_IMM, rdma, value, inline),
            Operation::Read => (IBV_WR_RDMA_READ, rdma, 0, false),
            Operation::FetchAdd(add) => (IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(add, 0), 0, false),
            Operation::CompareSwap { compare, swap } => {
                (IBV_WR_ATOMIC_CMP_AND_SWP, atomic(compare, swap), 0, false)
            }
        };
        let flag = |wanted: bool, flag: ibv_send_flags| u32::from(wanted) * flag.0;
        let mut work = ibv_send_wr {
            wr_id: request.id,
            sg_list: request.segments.as_ptr().cast_mut().cast(),
            num_sge: request.segments.len() as _,
            opcode,
            send_flags: flag(request.signalled, ibv_send_flags::IBV_SEND_SIGNALED)
                | flag(request.fenced, ibv_send_flags::IBV_SEND_FENCE)
                | flag(request.solicited, ibv_send_flags::IBV_SEND_SOLICITED)
                | flag(inline, ibv_send_flags::IBV_SEND_INLINE),
            imm_data_invalidated_rkey_union: imm_data_invalidated_rkey_union_t { imm_data },
            wr,
            // SAFETY: the structure is plain data.
            ..unsafe { mem::zeroed() }
        };
        let mut refused = ptr::null_mut();
        // SAFETY: the queue pair is alive, and the driver only reads the segments, which
        // describe memory that their owner posted.
        let code = unsafe { ibv_post_send(self.raw.get(), &mut work, &mut refused) };
        check(code, "post the request; check its segments against the endpoint's attributes")
    }

    #[inline(always)]
    pub fn post_receive(&self, id: u64, segments: &[Segment]) -> Result<()> {
        let (mut work, mut refused) = (receive_request(id, segments), ptr::null_mut());
        // SAFETY: the queue pair is alive, and the driver copies the request.
        let code = unsafe { ibv_post_recv(self.raw.get(), &mut work, &mut refused) };
        check(code, "post the receive; check its segments against max_recv_iov")
    }
}

#[inline]
pub fn receive_request(id: u64, segments: &[Segment]) -> ibv_recv_wr {
    ibv_recv_wr {
        wr_id: id,
        next: ptr::null_mut(),
        sg_list: segments.as_ptr().cast_mut().cast(),
        num_sge: segments.len() as _,
    }
}

fn copy(attributes: &ibv_qp_attr) -> ibv_qp_attr {
    // SAFETY: the structure is plain data.
    unsafe { ptr::read(attributes) }
}

fn in_state(state: ibv_qp_state::Type) -> ibv_qp_attr {
    // SAFETY: the structure is plain data.
    ibv_qp_attr { qp_state: state, ..unsafe { mem::zeroed() } }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: this is the queue pair's only owner.
        log_failure(unsafe { ibv_destroy_qp(self.raw.get()) }, "destroy a queue pair");
    }
}
