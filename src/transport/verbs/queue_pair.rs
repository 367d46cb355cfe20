//! Queue pairs: creating a QP, changing its state, and posting work requests to it.
//!
//! Every `ibv_post_send` and `ibv_post_recv` of the library is in this module.

use super::{
    Raw, check,
    completion_queue::CompletionQueue,
    domain::{Domain, RawDomain, SharedQueue, locked_memory_advice},
    log_failure, sequence,
};
use crate::transport::{
    self, ConnectionSpec, Error, Fault, Operation, PathSpec, QueueSpec, Request, Result, SendFlags,
    Sge, downcast,
};
use rdma_sys::{ibv_qp_state::*, ibv_wr_opcode::*, *};
use std::{
    ffi::c_int,
    mem::{self, MaybeUninit, offset_of},
    ops::Deref,
    ptr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU8, AtomicU32, Ordering::Relaxed},
    },
};

/// A slice of `Sge` is passed to the driver as an array of `ibv_sge`, without a copy.
const _: () = assert!(
    size_of::<Sge>() == size_of::<ibv_sge>()
        && offset_of!(Sge, address) == offset_of!(ibv_sge, addr)
        && offset_of!(Sge, length) == offset_of!(ibv_sge, length)
        && offset_of!(Sge, key) == offset_of!(ibv_sge, lkey)
);

/// `SendFlags` are passed to the driver as they are.
const _: () = assert!(
    SendFlags::FENCED.bits() as u32 == ibv_send_flags::IBV_SEND_FENCE.0
        && SendFlags::SIGNALLED.bits() as u32 == ibv_send_flags::IBV_SEND_SIGNALED.0
        && SendFlags::SOLICITED.bits() as u32 == ibv_send_flags::IBV_SEND_SOLICITED.0
);

/// The smallest path MTU, in bytes.
const MIN_MTU: u32 = 256;
/// How often a control QP transmits a packet before it fails: `retry_cnt` + 1. It is below the
/// maximum, because Soft-RoCE treats a `retry_cnt` of 7 as infinite.
const PATH_ATTEMPTS: u8 = 4;
/// The `rnr_retry` of a multipath QP. The peer may have no receive posted for as long as its own
/// failover takes.
const RNR_RETRY_INFINITE: u8 = 7;

/// The arguments of one `ibv_modify_qp` call.
pub struct QpTransition {
    pub attributes: ibv_qp_attr,
    pub mask: c_int,
}

impl Clone for QpTransition {
    fn clone(&self) -> Self {
        Self { attributes: copy(&self.attributes), mask: self.mask }
    }
}

/// The three transitions that connect an RC QP.
#[derive(Clone)]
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

/// The attributes with which a multipath QP was connected. They are kept to count PSNs, and to
/// connect the QPs of the self-test in the same way.
#[derive(Clone)]
pub struct QpParams {
    /// The path MTU in bytes.
    pub mtu: u32,
    /// The initial PSN of the send queue.
    pub first_psn: u32,
    transitions: Box<QpTransitions>,
}

impl QpParams {
    pub fn port(&self) -> u8 {
        self.transitions.init.attributes.port_num
    }
}

/// An RC or UD QP. It keeps its PD, CQs and SRQ alive.
pub struct QueuePair {
    pub(super) raw: Raw<ibv_qp>,
    pub kind: ibv_qp_type::Type,
    pub max_inline: u32,
    /// The port of the latest transition to INIT.
    port: AtomicU8,
    path_params: OnceLock<QpParams>,
    /// How many PSNs the work requests given to `count_packets` take up, wrapping.
    packets: AtomicU32,
    send_cq: Arc<dyn transport::CompletionQueue>,
    recv_cq: Arc<dyn transport::CompletionQueue>,
    shared_receives: Option<Arc<dyn transport::SharedQueue>>,
    pub domain: Arc<RawDomain>,
}

impl QueuePair {
    /// Creates a QP in the RESET state. Its `max_inline` may be less than was asked for.
    pub fn create(
        spec: &ConnectionSpec<'_>,
        kind: ibv_qp_type::Type,
        max_inline: u32,
    ) -> Result<Self> {
        let domain = &downcast::<Domain>(&**spec.domain)?.0;
        // `ibv_create_qp` needs both CQs, even if one of the work queues is never used.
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

        // Verbs has no query for the largest `max_inline_data`, so retry with smaller values.
        let wanted = attributes.cap;
        let (raw, max_inline) = [max_inline, max_inline.min(64), 0]
            .into_iter()
            .map(|max_inline_data| {
                attributes.cap = ibv_qp_cap { max_inline_data, ..wanted };
                // SAFETY: the PD, CQs and SRQ are alive, and the `QueuePair` will hold them.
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
            raw: Raw::created(raw, attempt).map_err(|error| match error.fault() {
                Fault::BadArgument => {
                    error.with_advice(Fault::BadArgument, "the device grants fewer, or fewer SGEs")
                }
                _ => error.with_advice(Fault::NoResources, locked_memory_advice()),
            })?,
            // Some drivers grant less than was asked for, and hfi1 grants none.
            max_inline: max_inline.min(attributes.cap.max_inline_data),
            port: AtomicU8::new(0),
            path_params: OnceLock::new(),
            packets: AtomicU32::new(0),
            send_cq,
            recv_cq,
            shared_receives: spec.shared_receives.cloned(),
            domain: domain.clone(),
        })
    }

    pub fn is_datagram(&self) -> bool {
        self.kind == ibv_qp_type::IBV_QPT_UD
    }

    /// The address of the `ibv_qp`, by which asynchronous events identify it.
    pub fn address(&self) -> usize {
        self.raw.get() as usize
    }

    pub fn number(&self) -> u32 {
        // SAFETY: `self` owns the QP.
        unsafe { (*self.raw.get()).qp_num }
    }

    pub fn port(&self) -> u8 {
        self.port.load(Relaxed)
    }

    pub fn shares_receives(&self) -> bool {
        self.shared_receives.is_some()
    }

    pub fn identity(&self) -> QpIdentity {
        QpIdentity { number: self.number(), has_srq: self.shares_receives() }
    }

    /// Moves an RC QP from INIT through RTR to RTS.
    ///
    /// `path` is given for a multipath QP. Unless that keeps a plain QP's retries, its ACK timeout
    /// and retry count are replaced, so that it fails within `PathSpec::timeout`.
    pub fn make_ready(&self, mut transitions: QpTransitions, path: Option<PathSpec>) -> Result<()> {
        if let Some(path) = path {
            let attributes = &mut transitions.rts.attributes;
            attributes.rnr_retry = RNR_RETRY_INFINITE;
            if !path.has_plain_retries {
                // The local ACK timeout is 4.096 us * 2^`timeout`, and applies to each attempt.
                let each = path.timeout.as_nanos() / 4096 / u128::from(PATH_ATTEMPTS);
                attributes.timeout = each.ilog2() as u8;
                attributes.retry_cnt = PATH_ATTEMPTS - 1;
            }
        }
        // The QP has been in INIT since its creation, and only a change of port needs that step
        // again. Its access flags and P_Key index are set with RTR, which saves a call.
        if transitions.init.attributes.port_num != self.port() {
            self.modify(copy(&transitions.init.attributes), transitions.init.mask)?;
        }
        let ibv_qp_attr { qp_access_flags, pkey_index, .. } = transitions.init.attributes;
        let added = ibv_qp_attr_mask::IBV_QP_ACCESS_FLAGS | ibv_qp_attr_mask::IBV_QP_PKEY_INDEX;
        let rtr = ibv_qp_attr { qp_access_flags, pkey_index, ..copy(&transitions.rtr.attributes) };
        self.modify(rtr, transitions.rtr.mask | added.0 as c_int)?;
        self.modify(copy(&transitions.rts.attributes), transitions.rts.mask)?;
        if path.is_some() {
            let mtu = 128 << transitions.rtr.attributes.path_mtu;
            let first_psn = transitions.rts.attributes.sq_psn & sequence::PSN_MASK;
            self.path_params.get_or_init(|| QpParams {
                mtu,
                first_psn,
                transitions: Box::new(transitions),
            });
        }
        Ok(())
    }

    /// `Some` once the QP is in RTS as a path of a multipath connection.
    #[inline]
    pub fn path_params(&self) -> Option<&QpParams> {
        self.path_params.get()
    }

    /// Counts the PSNs of a work request that has been posted. Its posters share a lock.
    #[inline(always)]
    pub fn count_packets(&self, operation: Operation, length: u32) {
        let count = if length <= MIN_MTU {
            1
        } else {
            sequence::packets(operation, length, self.path_params().map_or(1, |params| params.mtu))
        };
        self.packets.store(self.packets().wrapping_add(count), Relaxed);
    }

    #[inline(always)]
    pub fn packets(&self) -> u32 {
        self.packets.load(Relaxed)
    }

    /// Connects this QP to `peer`, a QP on the same port, with the attributes in `params`. It has
    /// no ACK timeout, since the device would count one as an error.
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
            attributes.timeout = 0;
            self.modify(attributes, transition.mask)?;
        }
        Ok(())
    }

    /// The QP's `rq_psn`. On a device that has passed the self-test, this is the PSN that the
    /// responder expects next.
    pub fn expected_psn(&self) -> Result<u32> {
        let mut attributes = in_state(IBV_QPS_ERR);
        let mask = ibv_qp_attr_mask::IBV_QP_RQ_PSN.0 as _;
        // SAFETY: `self` owns the QP, and both outputs are writable. All zeros is a valid
        // `ibv_qp_init_attr`.
        let code =
            unsafe { ibv_query_qp(self.raw.get(), &mut attributes, mask, &mut mem::zeroed()) };
        check(code, "query a queue pair").map(|()| attributes.rq_psn & sequence::PSN_MASK)
    }

    /// Whether both CQs still work. A CQ that has overflowed delivers no more completions.
    fn can_complete(&self) -> bool {
        let mut queues = [&self.send_cq, &self.recv_cq]
            .into_iter()
            .map(|queue| downcast::<CompletionQueue>(&**queue));
        queues.all(|queue| queue.is_ok_and(|queue| !queue.has_overflowed.load(Relaxed)))
    }

    /// Moves the QP to the error state, which flushes its outstanding work requests.
    pub fn enter_error_state(&self) -> Result<()> {
        self.modify(in_state(IBV_QPS_ERR), ibv_qp_attr_mask::IBV_QP_STATE.0 as _)
    }

    /// Like `enter_error_state`, but also fails if the flush completions will never arrive, so that
    /// the caller does not wait for them.
    pub fn start_flush(&self) -> Result<()> {
        self.enter_error_state()?;
        // On a failed device, some drivers let `ibv_modify_qp` succeed and then flush nothing.
        if self.domain.device.has_failed() || !self.can_complete() {
            return Err(Error::new(Fault::Internal, "the device or a completion queue has failed"));
        }
        Ok(())
    }

    pub fn modify(&self, mut attributes: ibv_qp_attr, mask: c_int) -> Result<()> {
        // SAFETY: `self` owns the QP.
        let code = unsafe { ibv_modify_qp(self.raw.get(), &mut attributes, mask) };
        check(code, "change the state of a queue pair")?;
        if mask as u32 & ibv_qp_attr_mask::IBV_QP_PORT.0 != 0 {
            self.port.store(attributes.port_num, Relaxed);
        }
        Ok(())
    }

    /// # Safety
    /// `work` must come from `fill_send_wr`, and its SGE list must still be alive. On a UD QP, the
    /// caller must have set `wr.ud.ah` to an AH that outlives the work request. For
    /// `IBV_WR_BIND_MW`, it must have set `bind_mw` to a live MW and MR.
    #[inline(always)]
    pub unsafe fn post_send(&self, work: &mut ibv_send_wr) -> Result<()> {
        // SAFETY: `self` owns the QP, and the caller answers for `work`.
        check_posted_request(unsafe { post_send(self.raw, work) })
    }

    pub fn post_receive(&self, id: u64, segments: &[Sge]) -> Result<()> {
        // SAFETY: `self` owns the QP.
        unsafe { post_recv(self.raw, id, segments) }
    }
}

/// `ibv_post_send`, without the test for null that the bindings add.
///
/// # Safety
/// The QP must be alive, and `work` as `QueuePair::post_send` requires.
#[inline(always)]
pub(super) unsafe fn post_send(qp: Raw<ibv_qp>, work: &mut ibv_send_wr) -> c_int {
    // SAFETY: the QP keeps its context open, and libibverbs leaves none of its operations null.
    let post_send = unsafe { (*(*qp.get()).context).ops.post_send.unwrap_unchecked() };
    let mut bad_wr = MaybeUninit::uninit();
    // SAFETY: the caller guarantees the pointers in `work`. The device checks each SGE against its
    // lkey. Inline data is read unchecked, from memory that the program has posted or that
    // `Path::post_bytes` has borrowed.
    unsafe { post_send(qp.get(), work, bad_wr.as_mut_ptr()) }
}

#[inline(always)]
pub(super) fn check_posted_request(code: c_int) -> Result<()> {
    check(code, "post the request; check its segments against the endpoint's attributes")
}

/// `ibv_post_recv`, without the test for null that the bindings add.
///
/// # Safety
/// The QP must be alive.
#[inline(always)]
pub(super) unsafe fn post_recv(qp: Raw<ibv_qp>, id: u64, segments: &[Sge]) -> Result<()> {
    // SAFETY: the QP keeps its context open, and libibverbs leaves none of its operations null.
    let post_recv = unsafe { (*(*qp.get()).context).ops.post_recv.unwrap_unchecked() };
    let mut work = receive_request(id, segments);
    let mut bad_wr = MaybeUninit::uninit();
    // SAFETY: the work request and its SGE list outlive the call, which copies them.
    let code = unsafe { post_recv(qp.get(), &mut work, bad_wr.as_mut_ptr()) };
    check(code, "post the receive; check its segments against max_recv_iov")
}

/// A QP that is known to be RC, so that safe code may post any `Request` to it.
///
/// On a UD QP the driver reads `wr.ud.ah`, a pointer, from the bytes where an RC work request has
/// `wr.rdma.remote_addr`. So `QueuePair` itself has only the unsafe `post_send`.
#[derive(Clone)]
pub struct RcQueuePair(Arc<QueuePair>);

impl RcQueuePair {
    /// Creates an RC QP and moves it to INIT, where receives can be posted.
    pub fn new(spec: &ConnectionSpec<'_>, port: u8, max_inline: u32) -> Result<Self> {
        let queue_pair = QueuePair::create(spec, ibv_qp_type::IBV_QPT_RC, max_inline)?;
        let mask = ibv_qp_attr_mask::IBV_QP_STATE
            | ibv_qp_attr_mask::IBV_QP_PKEY_INDEX
            | ibv_qp_attr_mask::IBV_QP_PORT
            | ibv_qp_attr_mask::IBV_QP_ACCESS_FLAGS;
        queue_pair.modify(ibv_qp_attr { port_num: port, ..in_state(IBV_QPS_INIT) }, mask.0 as _)?;
        Ok(Self(Arc::new(queue_pair)))
    }

    /// Posts `request`, inline if it is short enough.
    pub fn post_request(&self, request: &Request<'_>) -> Result<()> {
        self.post(request, request.fits_inline(self.max_inline))
    }

    /// Posts `request`. If `is_inline`, the driver copies the payload, and no lkey is checked.
    pub fn post(&self, request: &Request<'_>, is_inline: bool) -> Result<()> {
        // SAFETY: the work request is from `fill_send_wr`, which binds no MW, and the QP is RC.
        unsafe { self.post_send(&mut send_wr(request, is_inline)) }
    }
}

impl Deref for RcQueuePair {
    type Target = Arc<QueuePair>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

pub fn empty_send_wr() -> ibv_send_wr {
    // SAFETY: all zeros is a valid `ibv_send_wr`, with a null `next`.
    unsafe { mem::zeroed() }
}

pub fn send_wr(request: &Request<'_>, is_inline: bool) -> ibv_send_wr {
    let mut work = empty_send_wr();
    fill_send_wr(&mut work, request, is_inline);
    work
}

/// Sets the fields of `work` that an RC QP reads for `request`. It then points into
/// `request.segments`.
///
/// A bind becomes an RDMA write of no bytes, and a datagram becomes a send. `MemoryWindow::bind`
/// and `Datagrams::post_request` fill in the rest.
#[inline(always)]
pub fn fill_send_wr(work: &mut ibv_send_wr, request: &Request<'_>, is_inline: bool) {
    work.wr_id = request.id;
    work.sg_list = sg_list(request.segments);
    work.num_sge = request.segments.len() as _;
    work.send_flags = request.flags.bits().into();
    if is_inline {
        work.send_flags |= ibv_send_flags::IBV_SEND_INLINE.0;
    }
    work.opcode = match request.operation {
        Operation::Send | Operation::Datagram => IBV_WR_SEND,
        Operation::SendImmediate(_) => IBV_WR_SEND_WITH_IMM,
        Operation::SendInvalidate(_) => IBV_WR_SEND_WITH_INV,
        Operation::Write | Operation::Bind(_) => IBV_WR_RDMA_WRITE,
        Operation::WriteImmediate(_) => IBV_WR_RDMA_WRITE_WITH_IMM,
        Operation::Read => IBV_WR_RDMA_READ,
        Operation::FetchAdd(_) => IBV_WR_ATOMIC_FETCH_AND_ADD,
        Operation::CompareSwap { .. } => IBV_WR_ATOMIC_CMP_AND_SWP,
    };
    // Immediate data is not converted to network byte order, because stock does not.
    if let Operation::SendImmediate(value)
    | Operation::SendInvalidate(value)
    | Operation::WriteImmediate(value) = request.operation
    {
        work.imm_data_invalidated_rkey_union.imm_data = value;
    }
    let remote_addr = request.remote.address;
    let rkey = request.remote.key;
    let atomic = |compare_add, swap| atomic_t { remote_addr, compare_add, swap, rkey };
    match request.operation {
        Operation::FetchAdd(add) => work.wr.atomic = atomic(add, 0),
        Operation::CompareSwap { compare, swap } => work.wr.atomic = atomic(compare, swap),
        operation if operation.is_send() => {}
        _ => work.wr.rdma = rdma_t { remote_addr, rkey },
    }
}

/// Builds a receive work request, which points into `segments`.
#[inline]
pub fn receive_request(id: u64, segments: &[Sge]) -> ibv_recv_wr {
    ibv_recv_wr {
        wr_id: id,
        next: ptr::null_mut(),
        sg_list: sg_list(segments),
        num_sge: segments.len() as _,
    }
}

/// The `sg_list` of a work request. Even that of an empty list points to an SGE, of no bytes: the
/// providers for irdma and cxgb4 read the first SGE whatever `num_sge` is.
#[inline(always)]
fn sg_list(segments: &[Sge]) -> *mut ibv_sge {
    static EMPTY: Sge = Sge { address: 0, length: 0, key: 0 };
    let first = if segments.is_empty() { &raw const EMPTY } else { segments.as_ptr() };
    first.cast_mut().cast()
}

fn copy(attributes: &ibv_qp_attr) -> ibv_qp_attr {
    // SAFETY: `ibv_qp_attr` holds only integers and owns nothing. The bindings just lack `Copy`.
    unsafe { ptr::read(attributes) }
}

/// QP attributes that are all zero except for `qp_state`.
pub fn in_state(state: ibv_qp_state::Type) -> ibv_qp_attr {
    // SAFETY: all zeros is a valid `ibv_qp_attr`.
    ibv_qp_attr { qp_state: state, ..unsafe { mem::zeroed() } }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: `self` is the QP's only owner, and its PD, CQs and SRQ are dropped after this.
        log_failure(unsafe { ibv_destroy_qp(self.raw.get()) }, "destroy a queue pair");
    }
}
