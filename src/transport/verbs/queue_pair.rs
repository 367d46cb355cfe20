//! A queue pair: making it, changing its state and posting to it.

use super::{
    Raw, check,
    completion_queue::CompletionQueue,
    domain::{Domain, RawDomain, SharedQueue, locked_memory_advice},
    log_failure, sequence,
};
use crate::transport::{
    self, ConnectionSpec, Error, Fault, Operation, QueueSpec, Request, Result, Sge, downcast,
};
use rdma_sys::{ibv_qp_state::*, ibv_wr_opcode::*, *};
use std::{
    ffi::c_int,
    mem::{self, offset_of},
    ops::Deref,
    ptr,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::Duration,
};

const _: () = assert!(
    size_of::<Sge>() == size_of::<ibv_sge>()
        && offset_of!(Sge, address) == offset_of!(ibv_sge, addr)
        && offset_of!(Sge, length) == offset_of!(ibv_sge, length)
        && offset_of!(Sge, key) == offset_of!(ibv_sge, lkey)
);

/// The attempts that a path makes before it counts as lost. Soft-RoCE takes 7 for endless.
const PATH_ATTEMPTS: u8 = 4;
/// A path waits for a receive however long the peer's recovery takes.
const RNR_RETRY_INFINITE: u8 = 7;

/// The arguments of one `ibv_modify_qp` call.
pub struct QpTransition {
    pub attributes: ibv_qp_attr,
    pub mask: c_int,
}

/// The three transitions that connect an RC QP.
pub struct QpTransitions {
    pub init: QpTransition,
    pub rtr: QpTransition,
    pub rts: QpTransition,
}

/// What rdma_cm tells the peer about a QP in a REQ or REP.
pub struct QpIdentity {
    pub number: u32,
    pub has_srq: bool,
}

/// What the connection manager has set.
pub struct QpParams {
    pub mtu: u32,
    pub first_psn: u32,
    transitions: Box<QpTransitions>,
}

impl QpParams {
    pub fn port(&self) -> u8 {
        self.transitions.init.attributes.port_num
    }
}

pub struct QueuePair {
    raw: Raw<ibv_qp>,
    pub kind: ibv_qp_type::Type,
    pub max_inline: u32,
    path_params: OnceLock<QpParams>,
    send_cq: Arc<dyn transport::CompletionQueue>,
    recv_cq: Arc<dyn transport::CompletionQueue>,
    shared_receives: Option<Arc<dyn transport::SharedQueue>>,
    pub domain: Arc<RawDomain>,
}

impl QueuePair {
    pub fn create(
        spec: &ConnectionSpec<'_>,
        kind: ibv_qp_type::Type,
        max_inline: u32,
    ) -> Result<Self> {
        let domain = &downcast::<Domain>(&**spec.domain)?.0;
        // Verbs wants a completion queue even for a direction that is never used.
        let fallback_cq = match spec.requests.completions.or(spec.receives.completions) {
            Some(queue) => queue.clone(),
            None => Arc::new(CompletionQueue::unwatched(&domain.device, 1)?),
        };
        let queue_for = |queue: &QueueSpec<'_>| queue.completions.unwrap_or(&fallback_cq).clone();
        let send_cq = queue_for(&spec.requests);
        let recv_cq = queue_for(&spec.receives);
        let shared = spec.shared_receives.map(|queue| downcast::<SharedQueue>(&**queue));
        let shared = shared.transpose()?;
        let own_receives = u32::from(shared.is_none());
        let mut attributes = ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: downcast::<CompletionQueue>(&*send_cq)?.raw.get(),
            recv_cq: downcast::<CompletionQueue>(&*recv_cq)?.raw.get(),
            srq: shared.map_or(ptr::null_mut(), |queue| queue.raw.get()),
            cap: ibv_qp_cap {
                max_send_wr: spec.requests.depth.max(1),
                max_recv_wr: spec.receives.depth.max(1) * own_receives,
                max_send_sge: spec.requests.segments.max(1),
                max_recv_sge: spec.receives.segments.max(1) * own_receives,
                max_inline_data: max_inline,
            },
            qp_type: kind,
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
        let requests = wanted.max_send_wr;
        let receives = wanted.max_recv_wr;
        let attempt =
            format_args!("create a queue pair of {requests} requests, {receives} receives");
        Ok(Self {
            kind,
            raw: Raw::created(raw, attempt)
                .map_err(|error| error.with_advice(Fault::NoResources, locked_memory_advice()))?,
            max_inline,
            path_params: OnceLock::new(),
            send_cq,
            recv_cq,
            shared_receives: spec.shared_receives.cloned(),
            domain: domain.clone(),
        })
    }

    pub fn is_datagram(&self) -> bool {
        self.kind == ibv_qp_type::IBV_QPT_UD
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

    pub fn identity(&self) -> QpIdentity {
        QpIdentity { number: self.number(), has_srq: self.shares_receives() }
    }

    /// Makes it ready to send. A path passes the time after which it is to fail.
    pub fn make_ready(
        &self,
        mut transitions: QpTransitions,
        path_timeout: Option<Duration>,
    ) -> Result<()> {
        if let Some(timeout) = path_timeout {
            // In units of 4.096 us, as a power of two.
            transitions.rts.attributes.timeout =
                (timeout.as_nanos() / 4096 / u128::from(PATH_ATTEMPTS)).ilog2() as u8;
            transitions.rts.attributes.retry_cnt = PATH_ATTEMPTS - 1;
            transitions.rts.attributes.rnr_retry = RNR_RETRY_INFINITE;
        }
        // It is in the first state already, and the second step can carry what that one adds.
        let ibv_qp_attr { qp_access_flags, pkey_index, .. } = transitions.init.attributes;
        let added = ibv_qp_attr_mask::IBV_QP_ACCESS_FLAGS | ibv_qp_attr_mask::IBV_QP_PKEY_INDEX;
        let rtr = ibv_qp_attr { qp_access_flags, pkey_index, ..copy(&transitions.rtr.attributes) };
        self.modify(rtr, transitions.rtr.mask | added.0 as c_int)?;
        self.modify(copy(&transitions.rts.attributes), transitions.rts.mask)?;
        if path_timeout.is_some() {
            let mtu = 128 << transitions.rtr.attributes.path_mtu;
            let first_psn = transitions.rts.attributes.sq_psn & sequence::PSN_MASK;
            sequence::self_test(
                &self.domain.device,
                self.path_params.get_or_init(|| QpParams {
                    mtu,
                    first_psn,
                    transitions: Box::new(transitions),
                }),
            );
        }
        Ok(())
    }

    /// Set for a path whose peer has agreed to several.
    #[inline]
    pub fn path_params(&self) -> Option<&QpParams> {
        self.path_params.get()
    }

    /// Connects it to `peer`, on the port and with the attributes that `route` leaves by.
    pub fn connect_loopback(&self, peer: &Self, params: &QpParams) -> Result<()> {
        let device = &self.domain.device;
        let QpTransitions { init, rtr, rts } = &*params.transitions;
        for transition in [init, rtr, rts] {
            let mut attributes = copy(&transition.attributes);
            let address = &mut attributes.ah_attr;
            address.grh.dgid.raw = device.gid(params.port(), address.grh.sgid_index)?;
            address.dlid = device.port_attributes(params.port())?.lid;
            attributes.dest_qp_num = peer.number();
            attributes.rq_psn = params.first_psn;
            self.modify(attributes, transition.mask)?;
        }
        Ok(())
    }

    pub fn expected_psn(&self) -> Result<u32> {
        let mut attributes = in_state(IBV_QPS_ERR);
        let mask = ibv_qp_attr_mask::IBV_QP_RQ_PSN.0 as _;
        // SAFETY: the queue pair is alive, and both outputs are plain data.
        let code =
            unsafe { ibv_query_qp(self.raw.get(), &mut attributes, mask, &mut mem::zeroed()) };
        check(code, "query a queue pair").map(|()| attributes.rq_psn & sequence::PSN_MASK)
    }

    fn can_complete(&self) -> bool {
        let mut queues = [&self.send_cq, &self.recv_cq]
            .into_iter()
            .map(|queue| downcast::<CompletionQueue>(&**queue));
        queues.all(|queue| queue.is_ok_and(|queue| !queue.has_overflowed.load(Relaxed)))
    }

    /// Flushes what is posted.
    pub fn enter_error_state(&self) -> Result<()> {
        self.modify(in_state(IBV_QPS_ERR), ibv_qp_attr_mask::IBV_QP_STATE.0 as _)
    }

    /// As `enter_error_state`, where an error means that no flush will come.
    pub fn start_flush(&self) -> Result<()> {
        self.enter_error_state()?;
        // Some drivers claim success for a dead device, and then flush nothing.
        if self.domain.device.has_failed() || !self.can_complete() {
            return Err(Error::new(Fault::Internal, "the device or a completion queue has failed"));
        }
        Ok(())
    }

    pub fn modify(&self, mut attributes: ibv_qp_attr, mask: c_int) -> Result<()> {
        // SAFETY: the queue pair is alive.
        let code = unsafe { ibv_modify_qp(self.raw.get(), &mut attributes, mask) };
        check(code, "change the state of a queue pair")
    }

    /// # Safety
    /// `work` must come from `send_request`, and its SGE list must still be alive. On a UD QP, the
    /// caller must have set `wr.ud.ah` to an AH that outlives the work request. For
    /// `IBV_WR_BIND_MW`, it must have set `bind_mw` to a live MW and MR.
    #[inline(always)]
    pub unsafe fn post_send(&self, work: &mut ibv_send_wr) -> Result<()> {
        let mut bad_wr = ptr::null_mut();
        // SAFETY: the queue pair is alive, and the driver only reads the segments, which
        // describe memory that their owner posted.
        let code = unsafe { ibv_post_send(self.raw.get(), work, &mut bad_wr) };
        check(code, "post the request; check its segments against the endpoint's attributes")
    }

    #[inline(always)]
    pub fn post_receive(&self, id: u64, segments: &[Sge]) -> Result<()> {
        let mut work = receive_request(id, segments);
        let mut bad_wr = ptr::null_mut();
        // SAFETY: the queue pair is alive, and the driver copies the request.
        let code = unsafe { ibv_post_recv(self.raw.get(), &mut work, &mut bad_wr) };
        check(code, "post the receive; check its segments against max_recv_iov")
    }
}

/// A QP that is known to be RC, so that safe code may post any `Request` to it.
///
/// On a UD QP the driver reads `wr.ud.ah`, a pointer, from the bytes where an RC work request has
/// `wr.rdma.remote_addr`. So `QueuePair` itself has only the unsafe `post_send`.
#[derive(Clone)]
pub struct RcQueuePair(Arc<QueuePair>);

impl RcQueuePair {
    /// A reliable one, in the state that takes receives.
    pub fn new(spec: &ConnectionSpec<'_>, port: u8, max_inline: u32) -> Result<Self> {
        let queue_pair = QueuePair::create(spec, ibv_qp_type::IBV_QPT_RC, max_inline)?;
        let mask = ibv_qp_attr_mask::IBV_QP_STATE
            | ibv_qp_attr_mask::IBV_QP_PKEY_INDEX
            | ibv_qp_attr_mask::IBV_QP_PORT
            | ibv_qp_attr_mask::IBV_QP_ACCESS_FLAGS;
        queue_pair.modify(ibv_qp_attr { port_num: port, ..in_state(IBV_QPS_INIT) }, mask.0 as _)?;
        Ok(Self(Arc::new(queue_pair)))
    }

    #[inline(always)]
    pub fn post_request(&self, request: &Request<'_>) -> Result<()> {
        self.post_with_inline_limit(request, self.max_inline)
    }

    /// A payload of up to `max_inline` bytes is copied by the driver, which checks no lkey.
    #[inline(always)]
    pub fn post_with_inline_limit(&self, request: &Request<'_>, max_inline: u32) -> Result<()> {
        // SAFETY: the work request is from `send_request`, which binds no MW, and the QP is RC.
        unsafe { self.post_send(&mut send_request(request, max_inline)) }
    }
}

impl Deref for RcQueuePair {
    type Target = Arc<QueuePair>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

#[inline(always)]
pub fn send_request(request: &Request<'_>, max_inline: u32) -> ibv_send_wr {
    let remote_addr = request.remote.address;
    let rkey = request.remote.key;
    let rdma = wr_t { rdma: rdma_t { remote_addr, rkey } };
    let atomic =
        |compare_add, swap| wr_t { atomic: atomic_t { remote_addr, compare_add, swap, rkey } };
    let inline = request.length.wrapping_sub(1) < max_inline;
    let (opcode, wr, imm_data, inline) = match request.operation {
        Operation::Send | Operation::Datagram => (IBV_WR_SEND, rdma, 0, inline),
        Operation::SendImmediate(value) => (IBV_WR_SEND_WITH_IMM, rdma, value, inline),
        Operation::SendInvalidate(key) => (IBV_WR_SEND_WITH_INV, rdma, key, inline),
        Operation::Write | Operation::Bind(_) => (IBV_WR_RDMA_WRITE, rdma, 0, inline),
        // Stock puts the value on the wire in host order.
        Operation::WriteImmediate(value) => (IBV_WR_RDMA_WRITE_WITH_IMM, rdma, value, inline),
        Operation::Read => (IBV_WR_RDMA_READ, rdma, 0, false),
        Operation::FetchAdd(add) => (IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(add, 0), 0, false),
        Operation::CompareSwap { compare, swap } => {
            (IBV_WR_ATOMIC_CMP_AND_SWP, atomic(compare, swap), 0, false)
        }
    };
    let flag = |wanted: bool, flag: ibv_send_flags| u32::from(wanted) * flag.0;
    ibv_send_wr {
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
    }
}

#[inline]
pub fn receive_request(id: u64, segments: &[Sge]) -> ibv_recv_wr {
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

pub fn in_state(state: ibv_qp_state::Type) -> ibv_qp_attr {
    // SAFETY: the structure is plain data.
    ibv_qp_attr { qp_state: state, ..unsafe { mem::zeroed() } }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: this is the queue pair's only owner.
        log_failure(unsafe { ibv_destroy_qp(self.raw.get()) }, "destroy a queue pair");
    }
}
