//! A memory window of type 2, which admits one queue pair and which the peer can invalidate.

use super::{
    Raw,
    domain::{Region, remote_rights},
    log_failure,
    queue_pair::{RcQueuePair, send_request},
};
use crate::transport::{self, Access, Memory, Request, Result};
use rdma_sys::*;
use std::{ptr, sync::Arc};

pub struct MemoryWindow {
    raw: Raw<ibv_mw>,
    key: u32,
    memory: Memory,
    access: Access,
    /// Its own, since a region that allows windows must be writable, and an LMR need not be.
    backing: Region,
}

impl MemoryWindow {
    pub fn new(queue_pair: &RcQueuePair, memory: Memory, access: Access) -> Result<Self> {
        let flags = ibv_access_flags::IBV_ACCESS_MW_BIND | ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        let backing = Region::new(&queue_pair.domain, memory, flags.0)?;
        // SAFETY: the domain is alive, and the backing region holds it.
        let raw = unsafe { ibv_alloc_mw(queue_pair.domain.raw.get(), ibv_mw_type::IBV_MW_TYPE_2) };
        let raw = Raw::created(raw.unwrap_or(ptr::null_mut()), "create a memory window")?;
        // SAFETY: the window is alive. The lowest byte of its key is the binder's to choose.
        let key = unsafe { (*raw.get()).rkey } ^ (getrandom::u32().unwrap_or(0) % 255 + 1);
        Ok(Self { raw, key, memory, access, backing })
    }

    pub fn key(&self) -> u32 {
        self.key
    }

    pub fn bind(&self, queue_pair: &RcQueuePair, request: &Request<'_>) -> Result<()> {
        let mut work = send_request(request, 0);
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
        // SAFETY: this is the window's only owner. Its region is dropped after it.
        log_failure(unsafe { ibv_dealloc_mw(self.raw.get()) }, "free a memory window");
    }
}
