//! Protection domains (PDs), and the objects in a PD other than QPs and MWs: memory regions (MRs),
//! address handles (AHs) and shared receive queues (SRQs).

use super::{
    Raw, check,
    device::{Device, DeviceEvent, Subject, Subscription},
    log_failure,
    queue_pair::receive_request,
};
use crate::{
    runtime::{
        rank,
        sync::{Mutex, RwLock},
    },
    transport::{self, Access, Error, Fault, Memory, Observer, Result, Sge},
};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use rdma_sys::*;
use std::{
    collections::{HashMap, HashSet},
    ptr,
    sync::Arc,
};

/// A PD. Every object created in it holds a reference to this.
pub struct RawDomain {
    pub raw: Raw<ibv_pd>,
    pub device: Arc<Device>,
    address_handles: RwLock<rank::Leaf, AddressHandles>,
}

/// A PD's AHs, one for each destination. None is destroyed before the PD, because programs free an
/// AH and go on sending with it.
#[derive(Default)]
struct AddressHandles {
    by_destination: HashMap<Destination, Raw<ibv_ah>>,
    /// The pointers in `by_destination`, to validate those that the program passes back.
    addresses: HashSet<u64>,
}

/// The fields of an `ibv_ah_attr` that can differ between two AHs of one PD.
#[derive(PartialEq, Eq, Hash)]
struct Destination {
    dgid: [u8; 16],
    dlid: u16,
    sl: u8,
    sgid_index: u8,
    traffic_class: u8,
}

impl RawDomain {
    /// Finds or creates the AH for `to`, and returns its pointer as an integer.
    pub fn address_handle(&self, mut to: ibv_ah_attr) -> Result<u64> {
        // SAFETY: both members of `ibv_gid` are 16 bytes of integers.
        let dgid = unsafe { to.grh.dgid.raw };
        let destination = Destination {
            dgid,
            dlid: to.dlid,
            sl: to.sl,
            sgid_index: to.grh.sgid_index,
            traffic_class: to.grh.traffic_class,
        };
        if let Some(known) = self.address_handles.read().by_destination.get(&destination) {
            return Ok(known.get() as u64);
        }
        // SAFETY: `self` owns the PD. No lock is held, since on RoCE the call can wait a second for
        // neighbour resolution.
        let made = unsafe { ibv_create_ah(self.raw.get(), &mut to) };
        let made = Raw::created(made, "create an address handle")?;
        let address = made.get();
        let mut handles = self.address_handles.write();
        let kept = handles.by_destination.entry(destination).or_insert(made).get();
        if kept != address {
            // SAFETY: another thread has stored an AH for this destination meanwhile, so ours has
            // not been stored or handed out.
            unsafe { ibv_destroy_ah(address) };
        }
        handles.addresses.insert(kept as u64);
        Ok(kept as u64)
    }

    pub fn has_address_handle(&self, address: u64) -> bool {
        self.address_handles.read().addresses.contains(&address)
    }
}

impl Drop for RawDomain {
    fn drop(&mut self) {
        for handle in self.address_handles.get_mut().by_destination.values() {
            // SAFETY: every QP of the PD is destroyed, so no work request refers to the AH.
            log_failure(unsafe { ibv_destroy_ah(handle.get()) }, "destroy an address handle");
        }
        // SAFETY: every QP, MR, MW and SRQ of the PD kept it alive, so all are destroyed.
        log_failure(unsafe { ibv_dealloc_pd(self.raw.get()) }, "free a protection domain");
    }
}

pub struct Domain(pub Arc<RawDomain>);

impl Domain {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        // SAFETY: the context is open.
        let raw = unsafe { ibv_alloc_pd(device.context()) };
        let raw = Raw::created(raw, "create a protection domain")?;
        Ok(Self(Arc::new(RawDomain {
            raw,
            device: device.clone(),
            address_handles: RwLock::default(),
        })))
    }
}

/// Copies the memory of `segments` to `out`. It stops at a segment that does not fit.
#[inline(always)]
pub fn gather(segments: &[Sge], out: &mut [u8]) {
    let load = |segment: &Sge, part: &mut [u8]| {
        // SAFETY: `part` is the library's own, and as long as the SGE. The SGE is one that the
        // program is posting, so it must be readable, as it must be when a driver copies an inline
        // send.
        unsafe {
            ptr::copy_nonoverlapping(segment.address as *const u8, part.as_mut_ptr(), part.len())
        };
    };
    if let [only] = segments
        && only.length as usize == out.len()
    {
        return load(only, out);
    }
    let mut rest = out;
    for segment in segments {
        let Some((part, after)) = rest.split_at_mut_checked(segment.length as usize) else {
            return;
        };
        load(segment, part);
        rest = after;
    }
}

impl transport::Domain for Domain {
    fn register(&self, memory: Memory, access: Access) -> Result<Box<dyn transport::Region>> {
        let local = u32::from(access.is_written()) * ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
        Ok(Box::new(Region::new(&self.0, memory, local | remote_rights(access))?))
    }

    fn pinning_unit(&self) -> usize {
        rustix::param::page_size()
    }

    fn load_inline(&self, segments: &[Sge], out: &mut [u8]) -> bool {
        gather(segments, out);
        true
    }

    fn create_shared_queue(
        &self,
        depth: u32,
        segments: u32,
    ) -> Result<Arc<dyn transport::SharedQueue>> {
        let mut attributes = ibv_srq_init_attr {
            srq_context: ptr::null_mut(),
            attr: ibv_srq_attr { max_wr: depth, max_sge: segments, srq_limit: 0 },
        };
        // SAFETY: `self` keeps the PD alive.
        let raw = unsafe { ibv_create_srq(self.0.raw.get(), &mut attributes) };
        let raw = Raw::created(raw, format_args!("create a shared receive queue of {depth}"))?;
        Ok(Arc::new(SharedQueue { raw, low_watermark: Mutex::default(), domain: self.0.clone() }))
    }
}

/// Advice for a failure to create an MR, CQ or QP, all of which count against `RLIMIT_MEMLOCK`.
pub fn locked_memory_advice() -> String {
    match getrlimit(Resource::RLIMIT_MEMLOCK) {
        Ok((limit, _)) if limit != RLIM_INFINITY => {
            format!("this process may lock {} KiB; raise `ulimit -l`", limit / 1024)
        }
        _ => "locked memory is unlimited, so check the range and the sizes".to_owned(),
    }
}

/// The `IBV_ACCESS_REMOTE_*` flags for `access`.
pub fn remote_rights(access: Access) -> u32 {
    u32::from(access.remote_read) * ibv_access_flags::IBV_ACCESS_REMOTE_READ.0
        + u32::from(access.remote_write) * ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0
        + u32::from(access.remote_atomic) * ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC.0
}

/// An MR.
pub struct Region {
    pub raw: Raw<ibv_mr>,
    _domain: Arc<RawDomain>,
}

impl Region {
    pub fn new(domain: &Arc<RawDomain>, memory: Memory, flags: u32) -> Result<Self> {
        let address = memory.address();
        let length = memory.length();
        // SAFETY: the PD is alive. By the contract of `Memory::new`, the device may read and write
        // the range until this MR is dropped.
        let raw = unsafe { ibv_reg_mr(domain.raw.get(), address as _, length as _, flags as _) };
        let raw = Raw::created(raw, format_args!("register {length} bytes at {address:#x}"))
            .map_err(|error| error.with_advice(Fault::NoResources, locked_memory_advice()))?;
        Ok(Self { raw, _domain: domain.clone() })
    }
}

impl transport::Region for Region {
    fn local_key(&self) -> u32 {
        // SAFETY: `self` owns the MR.
        unsafe { (*self.raw.get()).lkey }
    }

    fn remote_key(&self) -> u32 {
        // SAFETY: `self` owns the MR.
        unsafe { (*self.raw.get()).rkey }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: `self` is the MR's only owner, and its PD is dropped after this.
        log_failure(unsafe { ibv_dereg_mr(self.raw.get()) }, "deregister memory");
    }
}

/// An SRQ.
pub struct SharedQueue {
    pub raw: Raw<ibv_srq>,
    low_watermark: Mutex<rank::SrqLimit, Option<Subscription>>,
    domain: Arc<RawDomain>,
}

impl transport::SharedQueue for SharedQueue {
    fn post_receive(&self, id: u64, segments: &[Sge]) -> Result<()> {
        let mut request = receive_request(id, segments);
        let mut bad_wr = ptr::null_mut();
        // SAFETY: `self` owns the SRQ. The work request and its SGE list outlive the call, which
        // copies them.
        let code = unsafe { ibv_post_srq_recv(self.raw.get(), &mut request, &mut bad_wr) };
        check(code, "post a shared receive")
    }

    fn watch(&self, srq_limit: u32, on_low: Observer<()>) -> Result<()> {
        let on_event = move |event| {
            if event == DeviceEvent::SrqLimitReached {
                on_low(())
            }
        };
        let subject = Subject::Object(self.raw.get() as usize);
        let subscription = self.domain.device.subscribe(subject, on_event);
        let mut attributes = ibv_srq_attr { max_wr: 0, max_sge: 0, srq_limit };
        let mask = ibv_srq_attr_mask::IBV_SRQ_LIMIT.0 as _;
        // SAFETY: `self` owns the SRQ.
        let code = unsafe { ibv_modify_srq(self.raw.get(), &mut attributes, mask) };
        check(code, "set the low watermark")
            .map(|()| *self.low_watermark.lock() = Some(subscription))
    }

    fn grow(&self, depth: u32) -> Result<()> {
        let mut attributes = ibv_srq_attr { max_wr: depth, max_sge: 0, srq_limit: 0 };
        let mask = ibv_srq_attr_mask::IBV_SRQ_MAX_WR.0 as _;
        // SAFETY: `self` owns the SRQ.
        let code = unsafe { ibv_modify_srq(self.raw.get(), &mut attributes, mask) };
        check(code, "enlarge the shared receive queue, which not every device can")?;
        // Some versions of bnxt_re report success, and change nothing.
        // SAFETY: `self` owns the SRQ, and `attributes` is writable.
        check(unsafe { ibv_query_srq(self.raw.get(), &mut attributes) }, "query an SRQ")?;
        if attributes.max_wr < depth {
            return Err(Error::unsupported("resizing of SRQs"));
        }
        Ok(())
    }
}

impl Drop for SharedQueue {
    fn drop(&mut self) {
        // Unsubscribe first: the subscription is keyed by the SRQ's address, which a new SRQ may
        // reuse.
        *self.low_watermark.get_mut() = None;
        // SAFETY: every QP that used the SRQ held a reference to it, so all are destroyed.
        log_failure(unsafe { ibv_destroy_srq(self.raw.get()) }, "destroy a shared receive queue");
    }
}
