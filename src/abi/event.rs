//! Writing an event in the layout of `DAT_EVENT`.

use crate::{
    dat::evd::{Event, Transfer},
    spec::*,
};
use std::mem::MaybeUninit;

/// The start of `DAT_IB_EXTENSION_EVENT_DATA`, which is all that a completion fills.
#[repr(C)]
struct ExtensionData {
    kind: DAT_IB_EXT_TYPE,
    status: DAT_IB_STATUS,
    immediate: u32,
    rest: [u32; 13],
}

const _: () = assert!(size_of::<ExtensionData>() == size_of::<[DAT_UINT64; 8]>());

/// Writes the event, if there is one, and returns the call's code. Only the members that
/// the event's number selects are written.
#[inline(always)]
pub fn deliver(
    outcome: Result<Event, DAT_RETURN>,
    evd: DAT_EVD_HANDLE,
    out: &mut MaybeUninit<DAT_EVENT>,
) -> DAT_RETURN {
    let event = match outcome {
        Ok(event) => event,
        Err(code) => return code,
    };
    let out = out.as_mut_ptr();
    // SAFETY: `out` is writable, and nothing here reads it.
    unsafe {
        (*out).evd_handle = evd;
        (*out).event_number = match event {
            Event::Transfer(transfer) => {
                (*out).event_data.dto_completion_event_data = completion_data(&transfer);
                match extension_kind(transfer.operation) {
                    None => DAT_DTO_COMPLETION_EVENT,
                    Some(kind) => {
                        let Transfer { status, immediate, .. } = transfer;
                        let data = ExtensionData { kind, status, immediate, rest: [0; 13] };
                        (&raw mut (*out).event_extension_data).cast::<ExtensionData>().write(data);
                        DAT_IB_DTO_EVENT
                    }
                }
            }
            Event::Request { service_point, local_address, qualifier, cr } => {
                (*out).event_data.cr_arrival_event_data = DAT_CR_ARRIVAL_EVENT_DATA {
                    sp_handle: DAT_SP_HANDLE { psp_handle: service_point as DAT_HANDLE },
                    local_ia_address_ptr: local_address as DAT_IA_ADDRESS_PTR,
                    conn_qual: qualifier,
                    cr_handle: cr.raw(),
                    truncate_flag: DAT_FALSE,
                };
                DAT_CONNECTION_REQUEST_EVENT
            }
            Event::Connection { number, ep, data, data_size } => {
                (*out).event_data.connect_event_data = DAT_CONNECTION_EVENT_DATA {
                    ep_handle: ep.raw(),
                    private_data_size: data_size,
                    private_data: data as DAT_PVOID,
                };
                number
            }
            Event::Async { number, subject, reason } => {
                (*out).event_data.asynch_error_event_data = DAT_ASYNCH_ERROR_EVENT_DATA {
                    dat_handle: subject as DAT_HANDLE,
                    reason: reason as DAT_COUNT,
                };
                number
            }
            Event::Software { pointer } => {
                (*out).event_data.software_event_data.pointer = pointer as DAT_PVOID;
                DAT_SOFTWARE_EVENT
            }
        };
    }
    DAT_SUCCESS
}

/// As `deliver`, for an operation that is no extension.
#[inline(always)]
pub fn deliver_transfer(
    transfer: &Transfer,
    evd: DAT_EVD_HANDLE,
    out: &mut MaybeUninit<DAT_EVENT>,
) {
    let out = out.as_mut_ptr();
    // SAFETY: `out` is writable, and nothing here reads it.
    unsafe {
        ((*out).evd_handle, (*out).event_number) = (evd, DAT_DTO_COMPLETION_EVENT);
        // The immediate value is zero, and taking it lets the compiler copy the whole.
        (*out).event_data.dto_completion_event_data = DAT_DTO_COMPLETION_EVENT_DATA {
            rmr_context: transfer.immediate,
            ..completion_data(transfer)
        };
    }
}

#[inline]
fn completion_data(transfer: &Transfer) -> DAT_DTO_COMPLETION_EVENT_DATA {
    DAT_DTO_COMPLETION_EVENT_DATA {
        ep_handle: transfer.ep.raw(),
        user_cookie: DAT_CONTEXT { as_64: transfer.cookie },
        status: transfer.status,
        transfered_length: transfer.length,
        operation: transfer.operation,
        rmr_context: 0,
    }
}

#[inline]
fn extension_kind(operation: DAT_DTOS) -> Option<DAT_IB_EXT_TYPE> {
    match operation {
        ..DAT_DTO_EXTENSION_BASE => None,
        DAT_IB_DTO_RDMA_WRITE_IMMED => Some(DAT_IB_RDMA_WRITE_IMMED),
        DAT_IB_DTO_FETCH_ADD => Some(DAT_IB_FETCH_AND_ADD),
        DAT_IB_DTO_CMP_SWAP => Some(DAT_IB_CMP_AND_SWAP),
        _ => Some(DAT_IB_RDMA_WRITE_IMMED_DATA),
    }
}
