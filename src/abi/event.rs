//! Writing an event in the layout of `DAT_EVENT`.

use crate::{
    dat::{
        ep::Ep,
        evd::{Event, Peer, Transfer},
        handle::Handle,
    },
    spec::*,
};
use std::mem::MaybeUninit;

/// `DAT_IB_EXTENSION_EVENT_DATA`, with the members of an address handle spelt out.
#[repr(C)]
#[derive(Default)]
struct ExtensionData {
    kind: DAT_IB_EXT_TYPE,
    status: DAT_IB_STATUS,
    immediate: u32,
    padding: u32,
    address_handle: u64,
    queue_pair: u32,
    family: u16,
    port: u16,
    ip: [u8; 4],
    rest_of_address: [u8; 20],
    context: usize,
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
        let extension = (&raw mut (*out).event_extension_data).cast::<ExtensionData>();
        let connection_data = &raw mut (*out).event_data.connect_event_data;
        let extend = |data| extension.write(data);
        let connection = |ep: Handle<Ep>, data: usize, private_data_size| {
            let (ep_handle, private_data) = (ep.raw(), data as DAT_PVOID);
            *connection_data =
                DAT_CONNECTION_EVENT_DATA { ep_handle, private_data_size, private_data };
        };
        (*out).event_number = match event {
            Event::Transfer(transfer) => {
                (*out).event_data.dto_completion_event_data = completion_data(&transfer);
                match extension_kind(transfer.operation) {
                    None => DAT_DTO_COMPLETION_EVENT,
                    Some(kind) => {
                        let Transfer { status, immediate, .. } = transfer;
                        (*out).event_data.dto_completion_event_data.rmr_context = 0;
                        extend(ExtensionData { kind, status, immediate, ..Default::default() });
                        DAT_IB_DTO_EVENT
                    }
                }
            }
            Event::Bind { rmr, cookie, status } => {
                let (rmr_handle, user_cookie) = (rmr.raw(), DAT_CONTEXT { as_64: cookie });
                (*out).event_data.rmr_completion_event_data =
                    DAT_RMR_BIND_COMPLETION_EVENT_DATA { rmr_handle, user_cookie, status };
                DAT_RMR_BIND_COMPLETION_EVENT
            }
            Event::Resolved { queue_pair, peer } => {
                let Peer { ep, address_handle, data, data_size, ip, is_passive } = peer;
                connection(ep, data, data_size.into());
                extend(ExtensionData {
                    kind: if is_passive {
                        DAT_IB_UD_PASSIVE_REMOTE_AH
                    } else {
                        DAT_IB_UD_REMOTE_AH
                    },
                    address_handle,
                    queue_pair,
                    family: libc::AF_INET as u16,
                    ip: ip.octets(),
                    context: data,
                    ..Default::default()
                });
                DAT_IB_UD_CONNECTION_EVENT_ESTABLISHED
            }
            Event::Request { is_datagram, service_point, local_address, qualifier, cr } => {
                (*out).event_data.cr_arrival_event_data = DAT_CR_ARRIVAL_EVENT_DATA {
                    sp_handle: DAT_SP_HANDLE { psp_handle: service_point as DAT_HANDLE },
                    local_ia_address_ptr: local_address as DAT_IA_ADDRESS_PTR,
                    conn_qual: qualifier,
                    cr_handle: cr.raw(),
                    truncate_flag: DAT_FALSE,
                };
                if is_datagram {
                    extend(ExtensionData { kind: DAT_IB_UD_CONNECT_REQUEST, ..Default::default() });
                    DAT_IB_UD_CONNECTION_REQUEST_EVENT
                } else {
                    DAT_CONNECTION_REQUEST_EVENT
                }
            }
            Event::Connection { number, ep, data, data_size } => {
                connection(ep, data, data_size);
                if number >= DAT_IB_EXTENSION_RANGE_BASE {
                    let is_rejection = number == DAT_IB_UD_CONNECTION_REJECT_EVENT;
                    let kind = if is_rejection {
                        DAT_IB_UD_CONNECT_REJECT
                    } else {
                        DAT_IB_UD_CONNECT_ERROR
                    };
                    extend(ExtensionData {
                        kind,
                        status: DAT_IB_OP_ERR,
                        context: data,
                        ..Default::default()
                    });
                }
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
        (*out).event_data.dto_completion_event_data = completion_data(transfer);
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
        // Outside the extensions, this is zero or the key that a message has invalidated.
        rmr_context: transfer.immediate,
    }
}

#[inline]
fn extension_kind(operation: DAT_DTOS) -> Option<DAT_IB_EXT_TYPE> {
    match operation {
        ..DAT_DTO_EXTENSION_BASE => None,
        DAT_IB_DTO_RDMA_WRITE_IMMED => Some(DAT_IB_RDMA_WRITE_IMMED),
        DAT_IB_DTO_FETCH_ADD => Some(DAT_IB_FETCH_AND_ADD),
        DAT_IB_DTO_CMP_SWAP => Some(DAT_IB_CMP_AND_SWAP),
        DAT_IB_DTO_SEND_UD => Some(DAT_IB_UD_SEND),
        DAT_IB_DTO_RECV_UD => Some(DAT_IB_UD_RECV),
        _ => Some(DAT_IB_RDMA_WRITE_IMMED_DATA),
    }
}
