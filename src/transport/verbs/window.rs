//! Type 2 memory windows (MWs). Such an MW is accessible only through the QP that bound it, and the
//! peer can revoke it with a send with invalidate.

use super::{
    Raw,
    device::Device,
    domain::{Domain, RawDomain, Region, remote_rights},
    log_failure,
    queue_pair::{RcQueuePair, send_wr},
};
use crate::transport::{self, Access, Fault, Memory, Request, Result};
use rdma_sys::*;
use std::{ptr, sync::Arc};

/// Whether an MW of type 2 can be allocated. The device's attributes do not tell: bnxt_re advertises
/// MWs that its provider lacks, and mlx4 has them with a `max_mw` of 0.
pub fn is_supported(device: &Arc<Device>) -> bool {
    let tried = Domain::new(device).and_then(|domain| RawWindow::new(&domain.0));
    // A shortage says nothing about the driver, and may pass.
    tried.err().is_none_or(|error| error.fault() == Fault::NoResources)
}

struct RawWindow {
    mw: Raw<ibv_mw>,
    _domain: Arc<RawDomain>,
}

impl RawWindow {
    fn new(domain: &Arc<RawDomain>) -> Result<Self> {
        // SAFETY: the PD is alive, and `_domain` keeps it so for as long as the MW.
        let mw = unsafe { ibv_alloc_mw(domain.raw.get(), ibv_mw_type::IBV_MW_TYPE_2) };
        let mw = Raw::created(mw.unwrap_or(ptr::null_mut()), "create a memory window")?;
        Ok(Self { mw, _domain: domain.clone() })
    }
}

impl Drop for RawWindow {
    fn drop(&mut self) {
        // SAFETY: `self` is the MW's only owner, and its PD is dropped after this.
        log_failure(unsafe { ibv_dealloc_mw(self.mw.get()) }, "free a memory window");
    }
}

pub struct MemoryWindow {
    // Declared first, so that the MW is freed before the MR that it is bound to.
    raw: RawWindow,
    /// The rkey that the MW has once it is bound.
    key: u32,
    memory: Memory,
    access: Access,
    /// A separate MR for the MW. An MR under a writable MW needs local write access, which the
    /// program's LMR may lack.
    backing: Region,
}

impl MemoryWindow {
    pub fn new(queue_pair: &RcQueuePair, memory: Memory, access: Access) -> Result<Self> {
        let flags = ibv_access_flags::IBV_ACCESS_MW_BIND | ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        let backing = Region::new(&queue_pair.domain, memory, flags.0)?;
        let raw = RawWindow::new(&queue_pair.domain)?;
        // The low byte of a type 2 rkey is ours to choose, so it is changed at random.
        // SAFETY: the MW has just been allocated.
        let key = unsafe { (*raw.mw.get()).rkey } ^ (getrandom::u32().unwrap_or(0) % 255 + 1);
        Ok(Self { raw, key, memory, access, backing })
    }

    pub fn key(&self) -> u32 {
        self.key
    }

    /// Posts the `IBV_WR_BIND_MW` work request, with the id and flags of `request`.
    pub fn bind(&self, queue_pair: &RcQueuePair, request: &Request<'_>) -> Result<()> {
        let mut work = send_wr(request, false);
        work.opcode = ibv_wr_opcode::IBV_WR_BIND_MW;
        work.bind_mw_tso_union.bind_mw = bind_mw_t {
            mw: self.raw.mw.get(),
            rkey: self.key,
            bind_info: ibv_mw_bind_info {
                mr: self.backing.raw.get(),
                addr: self.memory.address(),
                length: self.memory.length(),
                mw_access_flags: remote_rights(self.access),
            },
        };
        // SAFETY: the QP is RC, and `self` owns the MW and the MR that `bind_mw` points to.
        unsafe { queue_pair.post_send(&mut work) }
    }
}

impl transport::Region for Arc<MemoryWindow> {
    fn local_key(&self) -> u32 {
        self.backing.local_key()
    }

    fn remote_key(&self) -> u32 {
        self.key
    }
}
