//! The `dat_cno_*` exports. A consumer notification object (CNO) lets a thread wait for several
//! EVDs, as a completion channel does for several CQs.

use super::{
    arguments::{output, query},
    call,
    foreign::forward,
    wait,
};
use crate::{
    dat::{
        duration,
        evd::cno::{Agent, Cno, Notification},
        handle::Handle,
    },
    spec::*,
};

/// Wraps the program's agent in a closure. Returns `None` if its function is null.
///
/// # Safety
/// The function can be called with its instance data from any thread, while the closure exists.
unsafe fn wrap(agent: DAT_OS_WAIT_PROXY_AGENT) -> Option<Agent> {
    let function = agent.proxy_agent_func?;
    let instance_data = agent.instance_data as usize;
    // SAFETY: the program allows `function` to be called with `instance_data` from any thread.
    let call = move |evd: Handle<_>| unsafe { function(instance_data as DAT_PVOID, evd.raw()) };
    Some(Agent { call: Box::new(call), function: Some(function), instance_data })
}

/// Creates a CNO, on which one thread can wait for several EVDs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_cno_create(
    ia: DAT_IA_HANDLE,
    agent: DAT_OS_WAIT_PROXY_AGENT,
    cno: *mut DAT_CNO_HANDLE,
) -> DAT_RETURN {
    forward!(cno_create_func(ia, agent, cno));
    call("dat_cno_create", || {
        // SAFETY: `cno` is null or writable.
        let cno = unsafe { output(cno, DAT_INVALID_ARG3) }?;
        // SAFETY: the agent can be called from any thread for as long as the CNO has it.
        let agent = unsafe { wrap(agent) };
        cno.write(Cno::create(Handle::from_raw(ia), agent)?.raw());
        Ok(())
    })
}

/// Creates a CNO with a file descriptor for poll or epoll. The descriptor is readable while
/// dat_cno_trigger has an EVD to return. The program must neither read nor close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_cno_fd_create(
    ia: DAT_IA_HANDLE,
    fd: *mut DAT_FD,
    cno: *mut DAT_CNO_HANDLE,
) -> DAT_RETURN {
    forward!(cno_fd_create_func(ia, fd, cno));
    call("dat_cno_fd_create", || {
        // SAFETY: `fd` is null or writable.
        let fd = unsafe { output(fd, DAT_INVALID_ARG2) }?;
        // SAFETY: `cno` is null or writable.
        let cno = unsafe { output(cno, DAT_INVALID_ARG3) }?;
        let (handle, descriptor) = Cno::create_with_descriptor(Handle::from_raw(ia))?;
        fd.write(descriptor);
        cno.write(handle.raw());
        Ok(())
    })
}

/// Sets the agent that the CNO calls at the next event. An agent must not block. Clearing the
/// agent, or freeing the CNO, waits for a call that is in progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_cno_modify_agent(
    cno: DAT_CNO_HANDLE,
    agent: DAT_OS_WAIT_PROXY_AGENT,
) -> DAT_RETURN {
    forward!(cno_modify_agent_func(cno, agent));
    call("dat_cno_modify_agent", || {
        // SAFETY: the agent can be called from any thread for as long as the CNO has it.
        let agent = unsafe { wrap(agent) };
        Cno::set_agent(Handle::from_raw(cno), agent)
    })
}

/// Waits until one of the CNO's EVDs has an event. `*evd` is null after a timeout, which returns
/// DAT_QUEUE_EMPTY, and when the CNO loses its last EVD or the IA is closed. This is a cancellation
/// point.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn dat_cno_wait(
    cno: DAT_CNO_HANDLE,
    timeout: DAT_TIMEOUT,
    evd: *mut DAT_EVD_HANDLE,
) -> DAT_RETURN {
    forward!(cno_wait_func(cno, timeout, evd));
    // SAFETY: `evd` is null or writable. This export is "C-unwind", and has nothing to drop.
    unsafe { next_notification("dat_cno_wait", cno, timeout, evd, DAT_INVALID_ARG3) }
}

/// As dat_cno_wait, without waiting.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn dat_cno_trigger(
    cno: DAT_CNO_HANDLE,
    evd: *mut DAT_EVD_HANDLE,
) -> DAT_RETURN {
    forward!(cno_trigger_func(cno, evd));
    // SAFETY: `evd` is null or writable. This export is "C-unwind", and has nothing to drop.
    unsafe { next_notification("dat_cno_trigger", cno, 0, evd, DAT_INVALID_ARG2) }
}

/// The body of `dat_cno_wait` and `dat_cno_trigger`.
///
/// # Safety
/// As for `wait::run`, and `evd` is null or writable.
unsafe fn next_notification(
    name: &'static str,
    cno: DAT_CNO_HANDLE,
    timeout: DAT_TIMEOUT,
    evd: *mut DAT_EVD_HANDLE,
    evd_argument: DAT_RETURN_SUBTYPE,
) -> DAT_RETURN {
    // SAFETY: `evd` is null or writable.
    let out = || unsafe { output(evd, evd_argument) };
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
    // SAFETY: the caller is a "C-unwind" export, and neither frame has anything to drop.
    unsafe { wait::run(name, begin, finish) }
}

/// Describes a CNO. Every field is filled, whatever the mask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_cno_query(
    cno: DAT_CNO_HANDLE,
    mask: DAT_CNO_PARAM_MASK,
    param: *mut DAT_CNO_PARAM,
) -> DAT_RETURN {
    forward!(cno_query_func(cno, mask, param));
    // SAFETY: `param` is null or writable.
    call("dat_cno_query", || unsafe { query(cno, param, |cno: &mut Cno| cno.parameters()) })
}

/// Frees a CNO that has no EVD attached and no thread waiting.
#[unsafe(no_mangle)]
pub extern "C" fn dat_cno_free(cno: DAT_CNO_HANDLE) -> DAT_RETURN {
    forward!(cno_free_func(cno));
    call("dat_cno_free", || Cno::free(Handle::from_raw(cno)))
}
