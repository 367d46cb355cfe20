//! The operations of `dat_extension_op`: atomics, RDMA write with immediate data, UD sends,
//! counters and queries. `extension_op.c` unpacks the variadic arguments and calls these. The
//! library exports none of them.

use super::{
    arguments::{self, context_bits, free, output},
    call,
    ia::describe,
    not_implemented,
};
use crate::{
    dat::{
        counters,
        ep::{Ep, Post, Qp},
        handle::Handle,
        ia::{Ia, Query},
    },
    runtime::diagnostics,
    spec::*,
    transport::{Operation, Remote, total_length},
};
use std::ffi::{CString, c_char, c_int};

/// Posts an atomic, or an RDMA write with immediate data. `operand` is the value to add, the value
/// to compare with, or the immediate data.
#[unsafe(no_mangle)]
unsafe extern "C" fn datrail_post_extension(
    ep: DAT_EP_HANDLE,
    op: DAT_IB_OP,
    operand: u64,
    swap: u64,
    count: DAT_COUNT,
    local: *const DAT_LMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
    remote: *const DAT_RMR_TRIPLET,
    flags: DAT_COMPLETION_FLAGS,
) -> DAT_RETURN {
    call("dat_extension_op", || {
        // SAFETY: `local` is null or holds `count` triplets, whose memory stays valid until the
        // operation completes.
        let segments = unsafe { arguments::segments(count, local) }?;
        // SAFETY: `remote` is null or readable.
        let remote = unsafe { arguments::remote(segments, remote) }?;
        let operation = match op {
            DAT_IB_FETCH_AND_ADD_OP => Operation::FetchAdd(operand),
            DAT_IB_CMP_AND_SWAP_OP => Operation::CompareSwap { compare: operand, swap },
            _ => Operation::WriteImmediate(operand as u32),
        };
        let mut segments = segments;
        let word;
        if op != DAT_IB_RDMA_WRITE_IMMED_OP {
            ensure!(
                total_length(segments) >= Some(8) && remote.address.is_multiple_of(8),
                DAT_INVALID_PARAMETER,
                DAT_NO_SUBTYPE,
                "an atomic needs 8 local bytes, and a remote address that is a multiple of 8"
            );
            word = [segments[0].part(0, 8)];
            segments = &word;
        }
        let ep = Handle::<Ep>::from_raw(ep).lock()?;
        ep.check_offered(operation)?;
        Ep::post_request::<Qp>(
            ep,
            Post { operation, segments, remote, cookie: context_bits(cookie), flags },
        )
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn datrail_post_datagram(
    ep: DAT_EP_HANDLE,
    count: DAT_COUNT,
    local: *const DAT_LMR_TRIPLET,
    to: *const DAT_IB_ADDR_HANDLE,
    cookie: DAT_DTO_COOKIE,
    flags: DAT_COMPLETION_FLAGS,
) -> DAT_RETURN {
    call("dat_ib_post_send_ud", || {
        // SAFETY: `local` is null or holds `count` triplets, whose memory stays valid until the
        // operation completes.
        let segments = unsafe { arguments::segments(count, local) }?;
        // SAFETY: `to` is null or readable.
        let to = unsafe { arguments::input(to, DAT_INVALID_ARG4) }?;
        let remote = Remote { address: to.ah as u64, key: to.qpn };
        let cookie = context_bits(cookie);
        let post = Post { operation: Operation::Datagram, segments, remote, cookie, flags };
        Ep::post_datagram(Handle::<Ep>::from_raw(ep).lock()?, post)
    })
}

/// `DAT_IB_UD_CM_FREE_OP` and `DAT_IB_UD_AH_FREE_OP`. The latter does nothing: an address handle
/// lives as long as its PZ, because existing programs free one and go on sending with it.
#[unsafe(no_mangle)]
extern "C" fn datrail_free_peer(ep: DAT_EP_HANDLE, op: DAT_IB_OP, what: u64) -> DAT_RETURN {
    call("dat_extension_op", || {
        let mut ep = Handle::<Ep>::from_raw(ep).lock()?;
        if op == DAT_IB_UD_CM_FREE_OP { ep.free_answer(what as usize) } else { Ok(()) }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn datrail_open_query(
    name: *const c_char,
    query: *mut DAT_HANDLE,
    ia_mask: DAT_IA_ATTR_MASK,
    ia_attr: *mut DAT_IA_ATTR,
    provider_mask: DAT_PROVIDER_ATTR_MASK,
    provider_attr: *mut DAT_PROVIDER_ATTR,
) -> DAT_RETURN {
    call("dat_ib_open_query", || {
        diagnostics::start();
        // SAFETY: `name` is null or a C string.
        let name = unsafe { arguments::name(name, DAT_INVALID_ARG1) }?;
        // SAFETY: `query` is null or writable.
        let query = unsafe { output(query, DAT_INVALID_ARG2) }?;
        ensure!(
            !ia_attr.is_null() || !provider_attr.is_null(),
            DAT_INVALID_PARAMETER,
            DAT_INVALID_ARG5,
            "there is nowhere to put the attributes"
        );
        let handle = Query::open(super::ia::look_up(&name, super::Caller::Dat2)?)?;
        let ia_mask = if ia_attr.is_null() { 0 } else { ia_mask };
        let provider_mask = if provider_attr.is_null() { 0 } else { provider_mask };
        let locked = handle.lock()?;
        // SAFETY: `ia_attr` and `provider_attr` are each null or writable.
        let described =
            unsafe { describe(&locked.ia, ia_mask, ia_attr, provider_mask, provider_attr) };
        drop(locked);
        described.inspect_err(|_| drop(handle.remove()))?;
        query.write(handle.raw());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn datrail_close_query(query: DAT_HANDLE) -> DAT_RETURN {
    call("dat_ib_close_query", || free::<Query>(query))
}

#[unsafe(no_mangle)]
extern "C" fn datrail_unknown_extension(op: DAT_EXTENDED_OP) -> DAT_RETURN {
    call("dat_extension_op", || {
        Err(not_implemented(&format!("operation {op} and the other collectives"))
            .without_class_bit())
    })
}

/// Queries or prints counters. They are always running, so start and stop only check the handle.
#[unsafe(no_mangle)]
unsafe extern "C" fn datrail_counters(
    handle: DAT_HANDLE,
    op: DAT_IB_OP,
    counter: u32,
    values: *mut u64,
    resets: c_int,
) -> DAT_RETURN {
    call("dat_extension_op", || {
        if matches!(op, DAT_IB_START_COUNTERS_OP | DAT_IB_STOP_COUNTERS_OP) {
            return Handle::<Ia>::from_raw(handle).lock().map(drop);
        }
        let prints = op == DAT_IB_PRINT_COUNTERS_OP;
        ensure!(
            prints || !values.is_null(),
            DAT_INVALID_PARAMETER,
            DAT_INVALID_ARG3,
            "the output is null"
        );
        for (index, (name, value)) in
            counters::query(handle, counter, resets != 0)?.into_iter().enumerate()
        {
            if !prints {
                // SAFETY: `values` is not null, and has room for as many counters as were asked for.
                unsafe { values.add(index).write(value) };
            } else if value > 0
                && let Ok(line) = CString::new(format!("{name} = {value}"))
            {
                // C's stdout keeps the line in order with the program's own output.
                // SAFETY: `line` is a C string.
                unsafe { libc::puts(line.as_ptr()) };
            }
        }
        Ok(())
    })
}
