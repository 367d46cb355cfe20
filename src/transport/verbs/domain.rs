//! Protection domains, and the regions and shared receive queues in them.

use super::{Raw, check, device::Device, log_failure, queue_pair::receive_request};
use crate::transport::{self, Access, Fault, Memory, Result, Segment};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use rdma_sys::*;
use std::{ptr, sync::Arc};

pub struct RawDomain {
    pub raw: Raw<ibv_pd>,
    pub device: Arc<Device>,
}

impl Drop for RawDomain {
    fn drop(&mut self) {
        // SAFETY: everything in the domain held it, so nothing is left.
        log_failure(unsafe { ibv_dealloc_pd(self.raw.get()) }, "free a protection domain");
    }
}

pub struct Domain(pub Arc<RawDomain>);

impl Domain {
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        // SAFETY: the context is open.
        let raw = unsafe { ibv_alloc_pd(device.context()) };
        let raw = Raw::created(raw, "create a protection domain")?;
        Ok(Self(Arc::new(RawDomain { raw, device: device.clone() })))
    }
}

impl transport::Domain for Domain {
    fn register(&self, memory: Memory, access: Access) -> Result<Box<dyn transport::Region>> {
        let flags = [
            (access.is_written(), ibv_access_flags::IBV_ACCESS_LOCAL_WRITE),
            (access.remote_read, ibv_access_flags::IBV_ACCESS_REMOTE_READ),
            (access.remote_write, ibv_access_flags::IBV_ACCESS_REMOTE_WRITE),
            (access.remote_atomic, ibv_access_flags::IBV_ACCESS_REMOTE_ATOMIC),
        ]
        .into_iter()
        .fold(0, |flags, (wanted, flag)| if wanted { flags | flag.0 } else { flags });
        let (address, length) = (memory.address(), memory.length());
        // SAFETY: the domain is alive, and a `Memory` may be exposed until the region goes.
        let raw = unsafe { ibv_reg_mr(self.0.raw.get(), address as _, length as _, flags as _) };
        let raw = Raw::created(raw, format_args!("register {length} bytes at {address:#x}"))
            .map_err(|error| error.with_advice(Fault::NoResources, locked_memory_advice()))?;
        Ok(Box::new(Region { raw, _domain: self.0.clone() }))
    }

    fn load_inline(&self, segments: &[Segment], mut out: &mut [u8]) -> bool {
        // SAFETY: the program has posted this memory, and a driver would copy it likewise.
        let load = |segment: &Segment, part: &mut [u8]| unsafe {
            ptr::copy(
                segment.address as *const u8,
                part.as_mut_ptr(),
                part.len().min(segment.length as usize),
            );
        };
        match segments {
            [only] => load(only, out),
            _ => segments.iter().for_each(|segment| {
                load(segment, out.split_off_mut(..segment.length as usize).unwrap_or_default());
            }),
        }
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
        // SAFETY: the domain is alive.
        let raw = unsafe { ibv_create_srq(self.0.raw.get(), &mut attributes) };
        let raw = Raw::created(raw, format_args!("create a shared receive queue of {depth}"))?;
        Ok(Arc::new(SharedQueue { raw, _domain: self.0.clone() }))
    }
}

pub fn locked_memory_advice() -> String {
    match getrlimit(Resource::RLIMIT_MEMLOCK) {
        Ok((limit, _)) if limit != RLIM_INFINITY => {
            format!("this process may lock {} KiB; raise `ulimit -l`", limit / 1024)
        }
        _ => "locked memory is unlimited, so check the range and the sizes".to_owned(),
    }
}

struct Region {
    raw: Raw<ibv_mr>,
    _domain: Arc<RawDomain>,
}

impl transport::Region for Region {
    fn local_key(&self) -> u32 {
        // SAFETY: the region is alive.
        unsafe { (*self.raw.get()).lkey }
    }

    fn remote_key(&self) -> u32 {
        // SAFETY: the region is alive.
        unsafe { (*self.raw.get()).rkey }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: this is the region's only owner.
        log_failure(unsafe { ibv_dereg_mr(self.raw.get()) }, "deregister memory");
    }
}

pub struct SharedQueue {
    pub raw: Raw<ibv_srq>,
    _domain: Arc<RawDomain>,
}

impl transport::SharedQueue for SharedQueue {
    fn post_receive(&self, id: u64, segments: &[Segment]) -> Result<()> {
        let (mut request, mut refused) = (receive_request(id, segments), ptr::null_mut());
        // SAFETY: the queue is alive, and the driver copies the request.
        let code = unsafe { ibv_post_srq_recv(self.raw.get(), &mut request, &mut refused) };
        check(code, "post a shared receive")
    }

    fn grow(&self, depth: u32) -> Result<()> {
        let mut attributes = ibv_srq_attr { max_wr: depth, max_sge: 0, srq_limit: 0 };
        let mask = ibv_srq_attr_mask::IBV_SRQ_MAX_WR.0 as _;
        // SAFETY: the queue is alive.
        let code = unsafe { ibv_modify_srq(self.raw.get(), &mut attributes, mask) };
        check(code, "enlarge the shared receive queue, which not every device can")
    }
}

impl Drop for SharedQueue {
    fn drop(&mut self) {
        // SAFETY: every queue pair on the queue held it, so none is left.
        log_failure(unsafe { ibv_destroy_srq(self.raw.get()) }, "destroy a shared receive queue");
    }
}
