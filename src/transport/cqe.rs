//! Completion queue entries (CQEs) as a poll returns them, on every transport.

use super::work::{Arrival, Completion, Status};
use rdma_sys::{ibv_wc, ibv_wc_flags, ibv_wc_opcode::*, ibv_wc_status, ibv_wc_status::*};
use std::mem::offset_of;

/// The most CQEs that one poll of a CQ returns.
pub const BATCH: usize = 32;
pub type Batch = [Cqe; BATCH];

const WITH_IMMEDIATE: u32 = ibv_wc_flags::IBV_WC_WITH_IMM.0;
/// The `wc_flags` that mark a send with invalidate. Software drivers pass on the kernel's
/// `IB_WC_WITH_INVALIDATE` unchanged, and in libibverbs that bit is `IBV_WC_IP_CSUM_OK`. An RC QP
/// never reports a checksum, so the bit is unambiguous.
const INVALIDATED: u32 = ibv_wc_flags::IBV_WC_WITH_INV.0 | ibv_wc_flags::IBV_WC_IP_CSUM_OK.0;
/// `Completion::is_quiet`, in a bit of `wc_flags` that verbs does not use.
const QUIET: u32 = 1 << 31;

/// A `Completion` in the layout of `ibv_wc`, so that a driver can write it in place. Only the
/// fields that are asked for are decoded.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Cqe {
    pub id: u64,
    status: ibv_wc_status::Type,
    opcode: u32,
    _vendor_error: u32,
    /// Valid only for a successful receive.
    pub length: u32,
    immediate: u32,
    qp_number: u32,
    _source_qp: u32,
    flags: u32,
    _rest: [u32; 2],
}

const _: () = assert!(
    size_of::<Cqe>() == size_of::<ibv_wc>()
        && align_of::<Cqe>() == align_of::<ibv_wc>()
        && offset_of!(Cqe, status) == offset_of!(ibv_wc, status)
        && offset_of!(Cqe, opcode) == offset_of!(ibv_wc, opcode)
        && offset_of!(Cqe, length) == offset_of!(ibv_wc, byte_len)
        && offset_of!(Cqe, immediate) == offset_of!(ibv_wc, imm_data_invalidated_rkey_union)
        && offset_of!(Cqe, qp_number) == offset_of!(ibv_wc, qp_num)
        && offset_of!(Cqe, flags) == offset_of!(ibv_wc, wc_flags)
);

impl Cqe {
    #[inline(always)]
    pub fn is_success(&self) -> bool {
        self.status == IBV_WC_SUCCESS
    }

    /// For a successful receive: whether it has no immediate data, invalidates nothing, and wakes a
    /// waiter.
    #[inline(always)]
    pub fn is_plain_receive(&self) -> bool {
        self.flags & (WITH_IMMEDIATE | INVALIDATED | QUIET) == 0
    }

    pub(super) fn mark_quiet(&mut self) {
        self.flags |= QUIET;
    }

    #[inline]
    pub fn decode(&self) -> Completion {
        let mut completion =
            Completion { id: self.id, connection: self.qp_number, ..Completion::default() };
        if !self.is_success() {
            completion.status = failure(self.status);
        } else if self.opcode & IBV_WC_RECV != 0 {
            completion.length = self.length;
            completion.is_quiet = self.flags & QUIET != 0;
            if self.flags & (WITH_IMMEDIATE | INVALIDATED) != 0 {
                completion.immediate = self.immediate;
                completion.arrival = match self.opcode {
                    _ if self.flags & WITH_IMMEDIATE == 0 => Arrival::SendInvalidate,
                    IBV_WC_RECV => Arrival::SendImmediate,
                    _ => Arrival::WriteImmediate,
                };
            }
        }
        completion
    }
}

impl From<Completion> for Cqe {
    /// Every completion gets a receive's opcode, under which `decode` returns all of its fields.
    #[inline]
    fn from(completion: Completion) -> Self {
        let (opcode, flags) = match completion.arrival {
            Arrival::Send => (IBV_WC_RECV, 0),
            Arrival::SendImmediate => (IBV_WC_RECV, WITH_IMMEDIATE),
            Arrival::SendInvalidate => (IBV_WC_RECV, INVALIDATED),
            Arrival::WriteImmediate => (IBV_WC_RECV_RDMA_WITH_IMM, WITH_IMMEDIATE),
        };
        Self {
            id: completion.id,
            status: wc_status(completion.status),
            opcode,
            length: completion.length,
            immediate: completion.immediate,
            qp_number: completion.connection,
            flags: flags | if completion.is_quiet { QUIET } else { 0 },
            ..Self::default()
        }
    }
}

fn failure(status: ibv_wc_status::Type) -> Status {
    match status {
        IBV_WC_WR_FLUSH_ERR => Status::Flushed,
        IBV_WC_LOC_LEN_ERR => Status::LocalLength,
        IBV_WC_LOC_QP_OP_ERR => Status::LocalOperation,
        IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR | IBV_WC_LOC_RDD_VIOL_ERR => {
            Status::LocalProtection
        }
        IBV_WC_MW_BIND_ERR => Status::BindFailed,
        IBV_WC_BAD_RESP_ERR => Status::BadResponse,
        IBV_WC_REM_ACCESS_ERR => Status::RemoteAccess,
        IBV_WC_REM_INV_REQ_ERR
        | IBV_WC_REM_OP_ERR
        | IBV_WC_REM_INV_RD_REQ_ERR
        | IBV_WC_REM_ABORT_ERR => Status::RemoteOperation,
        IBV_WC_RNR_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR => Status::ReceiverNotReady,
        _ => Status::Transport,
    }
}

fn wc_status(status: Status) -> ibv_wc_status::Type {
    match status {
        Status::Success => IBV_WC_SUCCESS,
        Status::Flushed => IBV_WC_WR_FLUSH_ERR,
        Status::LocalLength => IBV_WC_LOC_LEN_ERR,
        Status::LocalOperation => IBV_WC_LOC_QP_OP_ERR,
        Status::LocalProtection => IBV_WC_LOC_PROT_ERR,
        Status::BadResponse => IBV_WC_BAD_RESP_ERR,
        Status::BindFailed => IBV_WC_MW_BIND_ERR,
        Status::RemoteAccess => IBV_WC_REM_ACCESS_ERR,
        Status::RemoteOperation => IBV_WC_REM_OP_ERR,
        Status::ReceiverNotReady => IBV_WC_RNR_RETRY_EXC_ERR,
        Status::Transport => IBV_WC_RETRY_EXC_ERR,
    }
}
