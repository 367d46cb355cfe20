//! Type 2 memory windows (MWs). Such an MW is accessible only through the QP that bound it, and the
//! peer can revoke it with a send with invalidate.

use super::{
    Raw,
    domain::{Region, remote_rights},
    log_failure,
    queue_pair::{RcQueuePair, send_wr},
};
use crate::transport::{self, Access, Memory, Request, Result};
use rdma_sys::*;
use std::{ptr, sync::Arc};

pub struct MemoryWindow {
    raw: Raw<ibv_mw>,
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
        // SAFETY: the PD is alive, and `backing` keeps it so for as long as the MW.
        let raw = unsafe { ibv_alloc_mw(queue_pair.domain.raw.get(), ibv_mw_type::IBV_MW_TYPE_2) };
        let raw = Raw::created(raw.unwrap_or(ptr::null_mut()), "create a memory window")?;
        // The low byte of a type 2 rkey is ours to choose, so it is changed at random.
        // SAFETY: the MW has just been allocated.
        let key = unsafe { (*raw.get()).rkey } ^ (getrandom::u32().unwrap_or(0) % 255 + 1);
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
            mw: self.raw.get(),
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

impl Drop for MemoryWindow {
    fn drop(&mut self) {
        // SAFETY: `self` is the MW's only owner, and the MR is dropped after this.
        log_failure(unsafe { ibv_dealloc_mw(self.raw.get()) }, "free a memory window");
    }
}
