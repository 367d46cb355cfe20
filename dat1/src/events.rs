//! Converts events, and the parameters of CNOs.

use super::{convert, dat2, output};
use datrail_spec::*;
use std::{
    mem::{self, MaybeUninit},
    ptr,
};

/// Has `take` dequeue a 2.0 event, and stores it in `out` as 1.2's. It has nothing to drop, so
/// `pthread_cancel` may unwind through it.
///
/// # Safety
/// `out` is null or writable. If `take` succeeds, it has written the members that the event's number
/// selects.
#[inline(always)]
unsafe fn deliver(
    out: *mut dat1::DAT_EVENT,
    take: impl FnOnce(*mut DAT_EVENT) -> DAT_RETURN,
) -> DAT_RETURN {
    let mut event = MaybeUninit::uninit();
    let event = if out.is_null() { ptr::null_mut() } else { event.as_mut_ptr() };
    let code = take(event);
    if code != DAT_SUCCESS {
        return code;
    }
    // SAFETY: libdat2 refuses a null event, so both pointers are valid. Only members that it has
    // written are read, except into a union, which may hold uninitialised bytes.
    unsafe {
        let number = (*event).event_number;
        (*out).event_number = number;
        (*out).evd_handle = (*event).evd_handle;
        if number == DAT_DTO_COMPLETION_EVENT {
            let dto = (*event).event_data.dto_completion_event_data;
            (*out).event_data.dto_completion_event_data = convert!(dto => dat1::DAT_DTO_COMPLETION_EVENT_DATA {
                ep_handle, user_cookie, status, transfered_length: dto.transfered_length.into(),
            });
        } else {
            // The data of every other event is a prefix of 2.0's.
            let data = (&raw const (*event).event_data).cast::<dat1::DAT_EVENT_DATA>();
            data.copy_to_nonoverlapping(&raw mut (*out).event_data, 1);
        }
    }
    DAT_SUCCESS
}

#[inline(always)]
pub unsafe fn dequeue(evd: DAT_EVD_HANDLE, event: *mut dat1::DAT_EVENT) -> DAT_RETURN {
    // SAFETY: `event` is null or writable.
    unsafe { deliver(event, |event| dat2!(evd_dequeue_func(evd, event))) }
}

#[inline(always)]
pub unsafe fn wait(
    evd: DAT_EVD_HANDLE,
    timeout: DAT_TIMEOUT,
    threshold: DAT_COUNT,
    event: *mut dat1::DAT_EVENT,
    nmore: *mut DAT_COUNT,
) -> DAT_RETURN {
    // SAFETY: `event` and `nmore` are each null or writable.
    unsafe { deliver(event, |event| dat2!(evd_wait_func(evd, timeout, threshold, event, nmore))) }
}

pub unsafe fn post(evd: DAT_EVD_HANDLE, event: *const dat1::DAT_EVENT) -> DAT_RETURN {
    // SAFETY: `event` is null or readable. Zeros are valid for every member of a `DAT_EVENT`, and any
    // bits for a raw pointer.
    unsafe {
        let converted = event.as_ref().map(|given| {
            let mut event: DAT_EVENT = mem::zeroed();
            event.event_number = given.event_number;
            event.event_data.software_event_data = given.event_data.software_event_data;
            event
        });
        dat2!(evd_post_se_func(evd, converted.as_ref().map_or(ptr::null(), ptr::from_ref)))
    }
}

pub unsafe fn query_cno(
    cno: DAT_CNO_HANDLE,
    _: dat1::DAT_CNO_PARAM_MASK,
    param: *mut dat1::DAT_CNO_PARAM,
) -> DAT_RETURN {
    let to_dat1 = |found: DAT_CNO_PARAM| dat1::DAT_CNO_PARAM {
        ia_handle: found.ia_handle,
        agent: match found.proxy_type {
            // SAFETY: `proxy_type` selects this member.
            DAT_PROXY_TYPE_AGENT => unsafe { found.proxy.agent },
            _ => DAT_OS_WAIT_PROXY_AGENT { instance_data: ptr::null_mut(), proxy_agent_func: None },
        },
    };
    // SAFETY: `param` is null or writable, and libdat2 fills every member.
    unsafe { output(param, |out| dat2!(cno_query_func(cno, DAT_CNO_FIELD_ALL, out)), to_dat1) }
}
