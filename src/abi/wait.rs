//! The wait loop of `dat_evd_wait` and `dat_cno_wait`, which are pthread cancellation points.
//!
//! `pthread_cancel` unwinds a thread's stack, which is sound only through Rust frames that have
//! nothing to drop and are outside `catch_unwind`. It can act in `pthread_testcancel` and in
//! `datrail_sleep`, so `run` calls both directly, and does all other work inside `step`.

use super::call_for_code;
use crate::{
    dat::{
        Result,
        sleep::{Sleep, Step, Waking},
    },
    spec::*,
};
use nix::{errno::Errno, sys::time::TimeSpec};
use std::{
    ffi::{c_int, c_void},
    ops::ControlFlow::{self, Break, Continue},
    ptr,
};

unsafe extern "C-unwind" {
    fn pthread_testcancel();
    fn datrail_sleep(
        descriptors: *mut libc::pollfd,
        count: libc::nfds_t,
        timeout: *const libc::timespec,
        on_cancel: unsafe extern "C" fn(*mut c_void),
        argument: *mut c_void,
    ) -> c_int;
}

/// Calls `begin`, sleeps for as long as the wait asks to, and passes its outcome to `finish`.
///
/// # Safety
/// The caller is an `extern "C-unwind"` export, and has nothing to drop.
#[inline(always)]
pub unsafe fn run<T>(
    name: &'static str,
    begin: impl FnOnce() -> Result<Step<T>> + Copy,
    finish: impl FnOnce(T) -> Result<DAT_RETURN> + Copy,
) -> DAT_RETURN {
    // SAFETY: cancellation may unwind from here, and neither this frame nor the export's has
    // anything to drop.
    unsafe { pthread_testcancel() };
    let mut next = step(name, begin, finish);
    loop {
        let sleep = match next {
            Break(code) => return code,
            Continue(sleep) => sleep,
        };
        // SAFETY: `sleep` is the box that `step` has just leaked, and nothing else points to it.
        let state = unsafe { &mut *sleep };
        let timeout = state.time_left().map(TimeSpec::from);
        let timeout = timeout.as_ref().map_or(ptr::null(), |timeout| timeout.as_ref());
        let count = state.descriptors.len() as _;
        let descriptors = state.descriptors.as_mut_ptr();
        // SAFETY: the descriptors and the timeout outlive the call. If the thread is cancelled,
        // `on_cancel` frees the box, and the frames that are unwound have nothing to drop.
        let error =
            unsafe { datrail_sleep(descriptors, count, timeout, on_cancel::<T>, sleep.cast()) };
        let waking = match error {
            0 => Waking::Due,
            libc::EINTR => Waking::Signalled,
            _ => Waking::Failed(Errno::from_raw(error)),
        };
        // SAFETY: `datrail_sleep` has returned, so `on_cancel` has not freed the box.
        let resume = || unsafe { Box::from_raw(sleep) }.resume(waking);
        next = step(name, resume, finish);
    }
}

/// Advances a wait, and returns either the export's code or a leaked box that says how to sleep.
#[inline(never)]
fn step<T>(
    name: &'static str,
    take: impl FnOnce() -> Result<Step<T>>,
    finish: impl FnOnce(T) -> Result<DAT_RETURN>,
) -> ControlFlow<DAT_RETURN, *mut Sleep<T>> {
    let mut next = None;
    let code = call_for_code(name, || match take()? {
        Step::Done(outcome) => finish(outcome),
        Step::Sleep(sleep) => {
            next = Some(Box::into_raw(sleep));
            Ok(DAT_SUCCESS)
        }
    });
    next.map_or(Break(code), Continue)
}

/// Ends the wait of a thread that is cancelled in `datrail_sleep`.
///
/// # Safety
/// `sleep` is a leaked `Box<Sleep<T>>`.
unsafe extern "C" fn on_cancel<T>(sleep: *mut c_void) {
    // SAFETY: `run` passes the box that `step` has leaked, and a cancelled thread never returns to it.
    let sleep = unsafe { Box::from_raw(sleep.cast::<Sleep<T>>()) };
    super::call("a cancelled wait", || sleep.resume(Waking::Cancelled).map(drop));
}
