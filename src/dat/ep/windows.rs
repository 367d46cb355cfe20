//! An EP's part in RMRs: posting binds, and RDMA reads into an RMR.

use super::{Ep, Post, active::ActiveConnection, post::flush_at_once};
use crate::{
    dat::{
        Result,
        bound_range::{BoundRange, BoundRanges},
        evd::Event,
        handle::UntypedHandle,
        pz::PzRef,
    },
    memory::KeyedRange,
    spec::*,
    transport::{Access, Memory, Operation, Region, Remote, Sge},
};
use std::sync::Arc;

pub struct Bind {
    pub rmr: UntypedHandle,
    /// The rkey of the memory window to bind, if the RMR is EP-scoped.
    pub key: Option<u32>,
    /// The ranges that must stay open until the bind has completed.
    pub held: Vec<Arc<BoundRange>>,
    pub cookie: u64,
    pub flags: DAT_COMPLETION_FLAGS,
}

impl Ep {
    pub fn is_in(&self, other: &PzRef) -> bool {
        self.resources.pz_ref.as_ref().is_some_and(|own| own.pz.handle == other.pz.handle)
    }

    /// The ranges that are bound through the EP's connection. `None` unless the EP is connected.
    pub fn bound_ranges(&self) -> Option<Arc<BoundRanges>> {
        let active = self.active.as_ref().filter(|_| self.state == DAT_EP_STATE_CONNECTED)?;
        Some(active.requests.wr_log.origin.bound_ranges.clone())
    }

    pub fn open_window(&mut self, memory: Memory, access: Access) -> Result<Box<dyn Region>> {
        match &mut self.active {
            Some(ActiveConnection { qp: Some(qp), .. }) => Ok(qp.open_window(memory, access)?),
            _ => Err(self.wrong_state("connect it first")),
        }
    }

    /// Posts a bind. The EP must be connected, and have a free send queue slot.
    pub fn post_bind(&mut self, Bind { rmr, key, held, cookie, flags }: Bind) -> Result<()> {
        let Some(ActiveConnection { qp: Some(qp), requests, .. }) = &mut self.active else {
            return Err(self.wrong_state("connect it first"));
        };
        let operation = Operation::Bind(key);
        let remote = Remote::default();
        let bound_ranges = requests.wr_log.origin.bound_ranges.clone();
        bound_ranges.begin_bind(rmr, held);
        Post { operation, segments: &[], remote, cookie, flags }
            .submit(0, requests.next_slot(), qp, &self.counters)
            .inspect_err(|_| bound_ranges.cancel_bind())
    }

    pub fn flush_bind(&self, &Bind { rmr, cookie, .. }: &Bind) -> Result<()> {
        flush_at_once(
            self.evd_for_flush()?,
            Event::Bind { rmr, cookie, status: DAT_DTO_ERR_FLUSHED },
        )
    }

    /// Polls the CQs of the EP's EVDs, and turns their completions into events.
    pub fn collect(&mut self) {
        if let Some(active) = &mut self.active {
            active.collect();
        }
    }

    /// Translates the target of an RDMA read, which names an RMR or LMR by rkey, to an SGE with an
    /// lkey.
    pub fn read_target(&self, target: Sge) -> Result<Sge> {
        let own = self.bound_ranges().and_then(|bound_ranges| bound_ranges.find(target.key()));
        let own = own.map(|bound| KeyedRange {
            local_key: bound.region.local_key(),
            memory: bound.memory,
            access: bound.access,
        });
        let found = own.or_else(|| self.resources.pz_ref.as_ref()?.multi_pd.find(target.key()));
        // The RMR's range may have closed with the connection. The read will only be flushed
        // anyway.
        if self.state != DAT_EP_STATE_CONNECTED {
            return Ok(target);
        }
        let KeyedRange { local_key, memory, access } = found.ok_or_else(|| {
            let key = target.key();
            error!(DAT_PROTECTION_VIOLATION, DAT_PROTECTION_RDMA_READ, "the EP has no RMR {key:#x}")
        })?;
        ensure!(
            access.remote_write,
            DAT_PRIVILEGES_VIOLATION,
            DAT_PRIVILEGES_RDMA_READ,
            "a read needs an RMR that allows remote writes"
        );
        ensure!(
            memory.holds(target),
            DAT_INVALID_PARAMETER,
            DAT_INVALID_ARG2,
            "it is outside the RMR"
        );
        Ok(target.with_key(local_key))
    }
}
