//! Consumer notification objects.

use super::{
    arguments::{create, output, query},
    call,
    foreign::forward,
    wait,
};
use crate::{
    dat::{
        cno::{Agent, Cno, Notification},
        duration,
        handle::Handle,
    },
    spec::*,
};

/// # Safety
/// The function, if there is one, can be called with that data from any thread.
unsafe fn wrap(agent: DAT_OS_WAIT_PROXY_AGENT) -> Option<Agent> {
    let (function, instance_data) = (agent.proxy_agent_func?, agent.instance_data as usize);
    // SAFETY: the caller's promise.
    let call = move |evd: Handle<_>| unsafe { function(instance_data as DAT_PVOID, evd.raw()) };
    Some(Agent { call: Box::new(call), function: Some(function), instance_data })
}

/// Makes a notification object, on which one thread can wait for several dispatchers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_cno_create(
    ia: DAT_IA_HANDLE,
    agent: DAT_OS_WAIT_PROXY_AGENT,
    cno: *mut DAT_CNO_HANDLE,
) -> DAT_RETURN {
    forward!(cno_create_func(ia, agent, cno));
    // SAFETY: the contract of every export.
    call("dat_cno_create", || unsafe {
        create(cno, DAT_INVALID_ARG3, || Cno::create(Handle::from_raw(ia), wrap(agent)))
    })
}

/// Makes one with a descriptor for poll or epoll, which is readable while dat_cno_trigger has a
/// dispatcher to name. The program neither reads nor closes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_cno_fd_create(
    ia: DAT_IA_HANDLE,
    fd: *mut DAT_FD,
    cno: *mut DAT_CNO_HANDLE,
) -> DAT_RETURN {
    forward!(cno_fd_create_func(ia, fd, cno));
    // SAFETY: the contract of every export.
    call("dat_cno_fd_create", || unsafe {
        let fd = output(fd, DAT_INVALID_ARG2)?;
        create(cno, DAT_INVALID_ARG3, || {
            let (handle, descriptor) = Cno::create_with_descriptor(Handle::from_raw(ia))?;
            fd.write(descriptor);
            Ok(handle)
        })
    })
}

/// Sets the agent that the next event calls. An agent must not block. Clearing it, or freeing
/// the notification object, waits for a call that is under way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_cno_modify_agent(
    cno: DAT_CNO_HANDLE,
    agent: DAT_OS_WAIT_PROXY_AGENT,
) -> DAT_RETURN {
    forward!(cno_modify_agent_func(cno, agent));
    // SAFETY: the contract of every export.
    call("dat_cno_modify_agent", || unsafe { Cno::set_agent(Handle::from_raw(cno), wrap(agent)) })
}

/// Waits for a dispatcher that has an event. `*evd` is null after a timeout, which returns
/// DAT_QUEUE_EMPTY, and when the last dispatcher or the adapter goes. This is a cancellation point.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn dat_cno_wait(
    cno: DAT_CNO_HANDLE,
    timeout: DAT_TIMEOUT,
    evd: *mut DAT_EVD_HANDLE,
) -> DAT_RETURN {
    forward!(cno_wait_func(cno, timeout, evd));
    // SAFETY: the contract of every export.
    unsafe { next_notification("dat_cno_wait", cno, timeout, (evd, DAT_INVALID_ARG3)) }
}

/// As dat_cno_wait, without waiting.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn dat_cno_trigger(
    cno: DAT_CNO_HANDLE,
    evd: *mut DAT_EVD_HANDLE,
) -> DAT_RETURN {
    forward!(cno_trigger_func(cno, evd));
    // SAFETY: the contract of every export.
    unsafe { next_notification("dat_cno_trigger", cno, 0, (evd, DAT_INVALID_ARG2)) }
}

/// # Safety
/// As for `wait::run`, and `evd` is null or writable.
unsafe fn next_notification(
    name: &'static str,
    cno: DAT_CNO_HANDLE,
    timeout: DAT_TIMEOUT,
    (evd, argument): (*mut DAT_EVD_HANDLE, DAT_RETURN_SUBTYPE),
) -> DAT_RETURN {
    // SAFETY: the caller's promise.
    let out = || unsafe { output(evd, argument) };
    let begin = || out().and_then(|_| Cno::wait(Handle::from_raw(cno), duration(timeout)));
    let finish = |notification| {
        let (found, code) = match notification {
            Notification::From(found) => (found, DAT_SUCCESS),
            Notification::Released => (Handle::NULL, DAT_SUCCESS),
            Notification::TimedOut => (Handle::NULL, DAT_QUEUE_EMPTY),
        };
        out()?.write(found.raw());
        Ok(code)
    };
    // SAFETY: the caller's promise, and there is nothing here to drop.
    unsafe { wait::run(name, begin, finish) }
}

/// Describes a notification object. Every field is filled, whatever the mask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_cno_query(
    cno: DAT_CNO_HANDLE,
    mask: DAT_CNO_PARAM_MASK,
    param: *mut DAT_CNO_PARAM,
) -> DAT_RETURN {
    forward!(cno_query_func(cno, mask, param));
    // SAFETY: the contract of every export.
    call("dat_cno_query", || unsafe { query(cno, param, |cno: &mut Cno| cno.parameters()) })
}

/// Frees a notification object that has no dispatcher and no waiter.
#[unsafe(no_mangle)]
pub extern "C" fn dat_cno_free(cno: DAT_CNO_HANDLE) -> DAT_RETURN {
    forward!(cno_free_func(cno));
    call("dat_cno_free", || Cno::free(Handle::from_raw(cno)))
}
