//! The counters of stock's counter extension, and the traffic totals that are derived from them.

use crate::{spec::*, transport::Traffic};
use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// Running totals, indexed by `DCNT_*`. A reset only moves a counter's baseline, so that it does
/// not disturb the traffic totals.
pub struct Counters<const N: usize> {
    totals: [AtomicU64; N],
    baselines: [AtomicU64; N],
}

pub type IaCounters = Counters<{ DCNT_IA_ALL_COUNTERS as usize }>;
pub type EvdCounters = Counters<{ DCNT_EVD_ALL_COUNTERS as usize }>;
/// An EP has one counter more than in stock, `EP_ERRORS`, for failed operations.
pub type EpCounters = Counters<{ EP_ERRORS as usize + 1 }>;
pub const EP_ERRORS: u32 = DCNT_EP_ALL_COUNTERS;

impl<const N: usize> Default for Counters<N> {
    fn default() -> Self {
        Self {
            totals: [const { AtomicU64::new(0) }; N],
            baselines: [const { AtomicU64::new(0) }; N],
        }
    }
}

impl<const N: usize> Counters<N> {
    pub fn increment(&self, counter: u32) {
        self.totals[counter as usize].fetch_add(1, Relaxed);
    }

    /// Adds to a counter that only changes under one lock, and so needs no atomic addition.
    #[inline]
    pub fn add_locked(&self, counter: u32, amount: u64) {
        let total = &self.totals[counter as usize];
        total.store(total.load(Relaxed).wrapping_add(amount), Relaxed);
    }

    /// Counts one operation in `counter`, and its bytes in the next counter, as `add_locked` does.
    #[inline]
    pub fn add_transfer(&self, counter: u32, length: u32) {
        self.add_locked(counter, 1);
        self.add_locked(counter + 1, length.into());
    }

    pub(super) fn total(&self, counter: u32) -> u64 {
        self.totals[counter as usize].load(Relaxed)
    }

    pub(super) fn read(&self, counters: Range<u32>, resets: bool) -> Vec<u64> {
        let read = |counter: u32| {
            let total = self.total(counter);
            let baseline = &self.baselines[counter as usize];
            total.wrapping_sub(if resets {
                baseline.swap(total, Relaxed)
            } else {
                baseline.load(Relaxed)
            })
        };
        counters.map(read).collect()
    }
}

impl IaCounters {
    /// Counts the creation or the freeing of an object.
    pub fn note(&self, kind: DAT_HANDLE_TYPE, is_freed: bool) {
        let (made, freed) = match kind {
            DAT_HANDLE_TYPE_PZ => (DCNT_IA_PZ_CREATE, DCNT_IA_PZ_FREE),
            DAT_HANDLE_TYPE_LMR => (DCNT_IA_LMR_CREATE, DCNT_IA_LMR_FREE),
            DAT_HANDLE_TYPE_RMR => (DCNT_IA_RMR_CREATE, DCNT_IA_RMR_FREE),
            DAT_HANDLE_TYPE_PSP => (DCNT_IA_PSP_CREATE, DCNT_IA_PSP_FREE),
            DAT_HANDLE_TYPE_RSP => (DCNT_IA_RSP_CREATE, DCNT_IA_RSP_FREE),
            DAT_HANDLE_TYPE_EVD => (DCNT_IA_EVD_CREATE, DCNT_IA_EVD_FREE),
            DAT_HANDLE_TYPE_EP => (DCNT_IA_EP_CREATE, DCNT_IA_EP_FREE),
            DAT_HANDLE_TYPE_SRQ => (DCNT_IA_SRQ_CREATE, DCNT_IA_SRQ_FREE),
            DAT_HANDLE_TYPE_CR if !is_freed => return self.increment(DCNT_IA_SP_CR),
            _ => return,
        };
        self.increment(if is_freed { freed } else { made });
    }
}

impl EvdCounters {
    /// Computes `DCNT_EVD_DEQUEUE` when it is queried, so that a dequeue updates only one counter.
    pub(super) fn total_dequeues(&self) {
        let total = self.total(DCNT_EVD_DEQUEUE_FOUND) + self.total(DCNT_EVD_DEQUEUE_NOT_FOUND);
        self.totals[DCNT_EVD_DEQUEUE as usize].store(total, Relaxed);
    }
}

impl EpCounters {
    #[inline]
    pub fn note_request(&self, operation: DAT_DTOS, length: u32) {
        match operation {
            DAT_DTO_SEND => self.add_transfer(DCNT_EP_POST_SEND, length),
            DAT_DTO_RDMA_WRITE => self.add_transfer(DCNT_EP_POST_WRITE, length),
            DAT_DTO_RDMA_READ => self.add_transfer(DCNT_EP_POST_READ, length),
            DAT_IB_DTO_RDMA_WRITE_IMMED => self.add_transfer(DCNT_EP_POST_WRITE_IMM, length),
            DAT_IB_DTO_FETCH_ADD => self.add_locked(DCNT_EP_POST_FETCH_ADD, 1),
            DAT_IB_DTO_CMP_SWAP => self.add_locked(DCNT_EP_POST_CMP_SWAP, 1),
            DAT_IB_DTO_SEND_UD => self.add_transfer(DCNT_EP_POST_SEND_UD, length),
            _ => {}
        }
    }

    #[inline]
    pub fn note_completion(&self, operation: DAT_DTOS, length: u32) {
        match operation {
            DAT_IB_DTO_RECV_UD => self.add_transfer(DCNT_EP_RECV_UD, length),
            DAT_DTO_RECEIVE | DAT_DTO_RECEIVE_WITH_INVALIDATE => {
                self.add_transfer(DCNT_EP_RECV, length)
            }
            DAT_IB_DTO_RECV_MSG_IMMED => self.add_transfer(DCNT_EP_RECV_IMM, length),
            DAT_IB_DTO_RECV_IMMED => self.add_transfer(DCNT_EP_RECV_RDMA_IMM, length),
            _ => {}
        }
    }

    pub fn traffic(&self) -> Traffic {
        let sum = |counters: &[u32], offset| {
            counters.iter().map(|counter| self.total(counter + offset)).sum::<u64>()
        };
        let outward =
            [DCNT_EP_POST_SEND, DCNT_EP_POST_SEND_UD, DCNT_EP_POST_WRITE, DCNT_EP_POST_WRITE_IMM];
        let inward = [
            DCNT_EP_POST_READ,
            DCNT_EP_RECV,
            DCNT_EP_RECV_UD,
            DCNT_EP_RECV_IMM,
            DCNT_EP_RECV_RDMA_IMM,
        ];
        let atomics = sum(&[DCNT_EP_POST_FETCH_ADD, DCNT_EP_POST_CMP_SWAP], 0);
        Traffic {
            operations_out: sum(&outward, 0) + atomics,
            bytes_out: sum(&outward, 1) + 8 * atomics,
            operations_in: sum(&inward, 0),
            bytes_in: sum(&inward, 1),
            errors: self.total(EP_ERRORS),
            ..Traffic::default()
        }
    }
}
