//! Converts a dequeued event into the `DAT_EVENT` that the program receives.

use crate::{
    dat::{
        evd::{Event, Peer, Transfer},
        handle::UntypedHandle,
    },
    spec::*,
};
use std::mem::{MaybeUninit, offset_of};

/// `DAT_IB_EXTENSION_EVENT_DATA`, with its `remote_ah` member flattened into fields.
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

// `DAT_IB_EXTENSION_EVENT_DATA` exists only in C, so `extension_op.c` asserts the same numbers.
const _: () = {
    const REMOTE_AH: usize = 16;
    const ADDRESS: usize = REMOTE_AH + offset_of!(DAT_IB_ADDR_HANDLE, ia_addr);
    assert!(size_of::<ExtensionData>() == size_of::<[DAT_UINT64; 8]>());
    assert!(offset_of!(ExtensionData, status) == 4);
    assert!(offset_of!(ExtensionData, immediate) == 8);
    assert!(offset_of!(ExtensionData, address_handle) == REMOTE_AH);
    assert!(
        offset_of!(ExtensionData, queue_pair) == REMOTE_AH + offset_of!(DAT_IB_ADDR_HANDLE, qpn)
    );
    assert!(
        offset_of!(ExtensionData, family) == ADDRESS + offset_of!(libc::sockaddr_in, sin_family)
    );
    assert!(offset_of!(ExtensionData, port) == ADDRESS + offset_of!(libc::sockaddr_in, sin_port));
    assert!(offset_of!(ExtensionData, ip) == ADDRESS + offset_of!(libc::sockaddr_in, sin_addr));
    assert!(offset_of!(ExtensionData, context) == 56);
};

/// The program's `DAT_EVENT`, seen so that safe code can write some members and leave the others.
#[repr(C)]
struct EventOut {
    number: MaybeUninit<DAT_EVENT_NUMBER>,
    evd: MaybeUninit<DAT_EVD_HANDLE>,
    data: MaybeUninit<DAT_EVENT_DATA>,
    extension: MaybeUninit<ExtensionData>,
}

const _: () = {
    assert!(size_of::<EventOut>() == size_of::<DAT_EVENT>());
    assert!(align_of::<EventOut>() == align_of::<DAT_EVENT>());
    assert!(offset_of!(EventOut, number) == offset_of!(DAT_EVENT, event_number));
    assert!(offset_of!(EventOut, evd) == offset_of!(DAT_EVENT, evd_handle));
    assert!(offset_of!(EventOut, data) == offset_of!(DAT_EVENT, event_data));
    assert!(offset_of!(EventOut, extension) == offset_of!(DAT_EVENT, event_extension_data));
};

impl EventOut {
    #[inline(always)]
    fn new(event: &mut MaybeUninit<DAT_EVENT>) -> &mut Self {
        // SAFETY: the two types have one layout, and every field of `Self` may be uninitialised.
        unsafe { &mut *event.as_mut_ptr().cast() }
    }

    /// Writes one member of the union `DAT_EVENT_DATA`, and leaves the bytes after it as they are.
    #[inline(always)]
    fn set_data<T>(&mut self, member: T) {
        const {
            assert!(size_of::<T>() <= size_of::<DAT_EVENT_DATA>());
            assert!(align_of::<T>() <= align_of::<DAT_EVENT_DATA>());
        }
        // SAFETY: the union is large enough for a `T`, and aligned for it.
        unsafe { self.data.as_mut_ptr().cast::<T>().write(member) };
    }

    #[inline(always)]
    fn set_connection_data(&mut self, ep: UntypedHandle, private_data: usize, size: DAT_COUNT) {
        self.set_data(DAT_CONNECTION_EVENT_DATA {
            ep_handle: ep.raw(),
            private_data_size: size,
            private_data: private_data as DAT_PVOID,
        });
    }
}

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
    let out = EventOut::new(out);
    out.evd.write(evd);
    let number = match event {
        Event::Transfer(transfer) => {
            let data = completion_data(&transfer);
            match extension_kind(transfer.operation) {
                None => {
                    out.set_data(data);
                    DAT_DTO_COMPLETION_EVENT
                }
                Some(kind) => {
                    let Transfer { status, immediate, .. } = transfer;
                    out.set_data(DAT_DTO_COMPLETION_EVENT_DATA { rmr_context: 0, ..data });
                    out.extension.write(ExtensionData {
                        kind,
                        status,
                        immediate,
                        ..Default::default()
                    });
                    DAT_IB_DTO_EVENT
                }
            }
        }
        Event::Bind { rmr, cookie, status } => {
            out.set_data(DAT_RMR_BIND_COMPLETION_EVENT_DATA {
                rmr_handle: rmr.raw(),
                user_cookie: DAT_CONTEXT { as_64: cookie },
                status,
            });
            DAT_RMR_BIND_COMPLETION_EVENT
        }
        Event::Resolved { queue_pair, peer } => {
            let Peer { ep, address_handle, data, data_size, ip, is_passive } = peer;
            out.set_connection_data(ep, data, data_size.into());
            out.extension.write(ExtensionData {
                kind: if is_passive { DAT_IB_UD_PASSIVE_REMOTE_AH } else { DAT_IB_UD_REMOTE_AH },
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
            out.set_data(DAT_CR_ARRIVAL_EVENT_DATA {
                sp_handle: DAT_SP_HANDLE { psp_handle: service_point as DAT_HANDLE },
                local_ia_address_ptr: local_address as DAT_IA_ADDRESS_PTR,
                conn_qual: qualifier,
                cr_handle: cr.raw(),
                truncate_flag: DAT_FALSE,
            });
            if is_datagram {
                out.extension
                    .write(ExtensionData { kind: DAT_IB_UD_CONNECT_REQUEST, ..Default::default() });
                DAT_IB_UD_CONNECTION_REQUEST_EVENT
            } else {
                DAT_CONNECTION_REQUEST_EVENT
            }
        }
        Event::Connection { number, ep, data, data_size } => {
            out.set_connection_data(ep, data, data_size);
            if number >= DAT_IB_EXTENSION_RANGE_BASE {
                let is_rejection = number == DAT_IB_UD_CONNECTION_REJECT_EVENT;
                let kind =
                    if is_rejection { DAT_IB_UD_CONNECT_REJECT } else { DAT_IB_UD_CONNECT_ERROR };
                out.extension.write(ExtensionData {
                    kind,
                    status: DAT_IB_OP_ERR,
                    context: data,
                    ..Default::default()
                });
            }
            number
        }
        Event::Async { number, subject, reason } => {
            out.set_data(DAT_ASYNCH_ERROR_EVENT_DATA {
                dat_handle: subject as DAT_HANDLE,
                reason: reason as DAT_COUNT,
            });
            number
        }
        Event::Software { pointer } => {
            out.set_data(DAT_SOFTWARE_EVENT_DATA { pointer: pointer as DAT_PVOID });
            DAT_SOFTWARE_EVENT
        }
    };
    out.number.write(number);
    DAT_SUCCESS
}

/// Writes the completion of a DTO that is not an IB extension, for the fast path of dequeuing.
#[inline(always)]
pub fn deliver_transfer(
    transfer: &Transfer,
    evd: DAT_EVD_HANDLE,
    out: &mut MaybeUninit<DAT_EVENT>,
) {
    let out = EventOut::new(out);
    out.evd.write(evd);
    out.number.write(DAT_DTO_COMPLETION_EVENT);
    out.set_data(completion_data(transfer));
}

#[inline]
fn completion_data(transfer: &Transfer) -> DAT_DTO_COMPLETION_EVENT_DATA {
    DAT_DTO_COMPLETION_EVENT_DATA {
        ep_handle: transfer.ep.raw(),
        user_cookie: DAT_CONTEXT { as_64: transfer.cookie },
        status: transfer.status,
        transfered_length: transfer.length,
        operation: transfer.operation,
        // Except in IB extension events, `immediate` is 0 or the rkey that a send has invalidated.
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
