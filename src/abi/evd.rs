//! The `dat_evd_*` exports. An event dispatcher (EVD) is DAT's counterpart of a CQ, and also queues
//! connection, asynchronous and software events.

use super::{
    arguments::{input, output, query},
    call, call_for_code,
    event::{deliver, deliver_transfer},
    failed,
    foreign::forward,
    wait, without_panic,
};
use crate::{
    dat::{
        duration,
        evd::{Evd, Waited},
        handle::{Handle, Locked},
    },
    spec::*,
};
use std::mem::MaybeUninit;

/// Creates an EVD. `cno` may be null. `qlen` limits software events and connection requests only:
/// completions and connection events are never lost.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_evd_create(
    ia: DAT_IA_HANDLE,
    qlen: DAT_COUNT,
    cno: DAT_CNO_HANDLE,
    flags: DAT_EVD_FLAGS,
    evd: *mut DAT_EVD_HANDLE,
) -> DAT_RETURN {
    forward!(evd_create_func(ia, qlen, cno, flags, evd));
    call("dat_evd_create", || {
        // SAFETY: `evd` is null or writable.
        let evd = unsafe { output(evd, DAT_INVALID_ARG5) }?;
        evd.write(Evd::create(Handle::from_raw(ia), qlen, Handle::optional(cno), flags)?.raw());
        Ok(())
    })
}

/// Dequeues the next event, or returns DAT_QUEUE_EMPTY.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_evd_dequeue(evd: DAT_EVD_HANDLE, event: *mut DAT_EVENT) -> DAT_RETURN {
    without_panic(|| {
        // SAFETY: `event` is null or writable.
        if let Some(out) = unsafe { event.cast::<MaybeUninit<DAT_EVENT>>().as_mut() }
            && let Some(found) = Handle::<Evd>::from_raw(evd).try_lock()
        {
            let mut locked = match found {
                Ok(locked) => locked,
                Err(error) => return failed("dat_evd_dequeue", error),
            };
            let deliver = |transfer: &_, evd| deliver_transfer(transfer, evd, out);
            return locked
                .dequeue_completion(deliver)
                .unwrap_or_else(|| dequeue_locked(locked, out));
        }
        // SAFETY: `event` is null or writable.
        unsafe { dequeue_any(evd, event) }
    })
}

/// The slow path of `dat_evd_dequeue`, for every kind of event.
#[cold]
#[inline(never)]
fn dequeue_locked(mut evd: Locked<Evd>, event: &mut MaybeUninit<DAT_EVENT>) -> DAT_RETURN {
    call_for_code("dat_evd_dequeue", move || Ok(deliver(evd.dequeue()?, evd.handle().raw(), event)))
}

/// The path of `dat_evd_dequeue` that waits for the EVD's lock, and reports bad arguments.
///
/// # Safety
/// `event` is null or writable.
#[cold]
#[inline(never)]
unsafe fn dequeue_any(evd: DAT_EVD_HANDLE, event: *mut DAT_EVENT) -> DAT_RETURN {
    forward!(evd_dequeue_func(evd, event));
    call_for_code("dat_evd_dequeue", || {
        // SAFETY: `event` is null or writable.
        let event = unsafe { output(event, DAT_INVALID_ARG2) }?;
        Ok(dequeue_locked(Handle::from_raw(evd).lock()?, event))
    })
}

/// Waits until `threshold` events are queued, and dequeues the first. `*nmore` gets the number
/// still queued, also after a timeout or a signal. One thread at a time may wait on an EVD. This is
/// a cancellation point.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn dat_evd_wait(
    evd: DAT_EVD_HANDLE,
    timeout: DAT_TIMEOUT,
    threshold: DAT_COUNT,
    event: *mut DAT_EVENT,
    nmore: *mut DAT_COUNT,
) -> DAT_RETURN {
    forward!(evd_wait_func(evd, timeout, threshold, event, nmore));
    // SAFETY: `event` is null or writable.
    let event = || unsafe { output(event, DAT_INVALID_ARG4) };
    // SAFETY: `nmore` is null or writable.
    let nmore = || unsafe { output(nmore, DAT_INVALID_ARG5) };
    let begin = || {
        // A null output is refused before the wait, so that no event is lost to it.
        event()?;
        nmore()?;
        Evd::wait(Handle::from_raw(evd), duration(timeout), threshold)
    };
    let finish = |waited: Waited| {
        nmore()?.write(waited.still_queued);
        Ok(deliver(waited.outcome, evd, event()?))
    };
    // SAFETY: this export is "C-unwind", and has nothing to drop.
    unsafe { wait::run("dat_evd_wait", begin, finish) }
}

/// Queues a DAT_SOFTWARE_EVENT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_evd_post_se(
    evd: DAT_EVD_HANDLE,
    event: *const DAT_EVENT,
) -> DAT_RETURN {
    forward!(evd_post_se_func(evd, event));
    call("dat_evd_post_se", || {
        // SAFETY: `event` is null or readable.
        let event = unsafe { input(event, DAT_INVALID_ARG2) }?;
        // SAFETY: any bits are a valid raw pointer, and this one is never dereferenced.
        let pointer = unsafe { event.event_data.software_event_data.pointer };
        Evd::post_software(Handle::from_raw(evd), event.event_number, pointer as usize)
    })
}

/// Changes an EVD's queue length, and keeps its events.
#[unsafe(no_mangle)]
pub extern "C" fn dat_evd_resize(evd: DAT_EVD_HANDLE, qlen: DAT_COUNT) -> DAT_RETURN {
    forward!(evd_resize_func(evd, qlen));
    call("dat_evd_resize", || Handle::<Evd>::from_raw(evd).lock()?.resize(qlen))
}

/// Attaches an EVD to a CNO, or detaches it if `cno` is null.
#[unsafe(no_mangle)]
pub extern "C" fn dat_evd_modify_cno(evd: DAT_EVD_HANDLE, cno: DAT_CNO_HANDLE) -> DAT_RETURN {
    forward!(evd_modify_cno_func(evd, cno));
    call("dat_evd_modify_cno", || {
        Handle::<Evd>::from_raw(evd).lock()?.set_cno(Handle::optional(cno))
    })
}

/// Lets an EVD trigger its CNO.
#[unsafe(no_mangle)]
pub extern "C" fn dat_evd_enable(evd: DAT_EVD_HANDLE) -> DAT_RETURN {
    forward!(evd_enable_func(evd));
    call("dat_evd_enable", || {
        Handle::<Evd>::from_raw(evd).lock()?.set_enabled(true);
        Ok(())
    })
}

/// Stops an EVD from triggering its CNO.
#[unsafe(no_mangle)]
pub extern "C" fn dat_evd_disable(evd: DAT_EVD_HANDLE) -> DAT_RETURN {
    forward!(evd_disable_func(evd));
    call("dat_evd_disable", || {
        Handle::<Evd>::from_raw(evd).lock()?.set_enabled(false);
        Ok(())
    })
}

/// Makes dat_evd_wait on this EVD fail with DAT_INVALID_STATE, including a wait in progress.
#[unsafe(no_mangle)]
pub extern "C" fn dat_evd_set_unwaitable(evd: DAT_EVD_HANDLE) -> DAT_RETURN {
    forward!(evd_set_unwaitable_func(evd));
    call("dat_evd_set_unwaitable", || {
        Handle::<Evd>::from_raw(evd).lock()?.set_waitable(false);
        Ok(())
    })
}

/// Undoes dat_evd_set_unwaitable.
#[unsafe(no_mangle)]
pub extern "C" fn dat_evd_clear_unwaitable(evd: DAT_EVD_HANDLE) -> DAT_RETURN {
    forward!(evd_clear_unwaitable_func(evd));
    call("dat_evd_clear_unwaitable", || {
        Handle::<Evd>::from_raw(evd).lock()?.set_waitable(true);
        Ok(())
    })
}

/// Describes an EVD. Every field is filled, whatever the mask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_evd_query(
    evd: DAT_EVD_HANDLE,
    mask: DAT_EVD_PARAM_MASK,
    param: *mut DAT_EVD_PARAM,
) -> DAT_RETURN {
    forward!(evd_query_func(evd, mask, param));
    // SAFETY: `param` is null or writable.
    call("dat_evd_query", || unsafe { query(evd, param, |evd: &mut Evd| evd.parameters()) })
}

/// Frees an EVD that no other object uses. A thread that is waiting on it gets DAT_ABORT.
#[unsafe(no_mangle)]
pub extern "C" fn dat_evd_free(evd: DAT_EVD_HANDLE) -> DAT_RETURN {
    forward!(evd_free_func(evd));
    call("dat_evd_free", || Evd::free(Handle::from_raw(evd)))
}
