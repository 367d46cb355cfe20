//! What the library's threads have in common.

use super::error::{Error, Result};
use nix::sys::signal::{SigSet, SigmaskHow};
use std::{
    os::unix::thread::JoinHandleExt,
    panic::{AssertUnwindSafe, catch_unwind},
    thread::{self, JoinHandle},
};

pub type Task = Box<dyn FnOnce() + Send>;

/// A new thread inherits its creator's mask, which leaves no moment for a signal to land on it.
pub fn spawn_without_signals(
    name: &str,
    body: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    let mask = SigSet::all()
        .thread_swap_mask(SigmaskHow::SIG_SETMASK)
        .map_err(|errno| Error::os("block signals", errno))?;
    let thread = thread::Builder::new().name(name.into()).spawn(body);
    mask.thread_set_mask().ok();
    thread.map_err(|cause| Error::os("start a thread", cause))
}

/// Joins `thread` unless it is the caller, as it is when a proxy agent closes the last adapter.
pub fn join_unless_current(thread: JoinHandle<()>) {
    if thread.as_pthread_t() != nix::sys::pthread::pthread_self() {
        thread.join().ok();
    }
}

/// Runs `task` and catches its panic, which the panic hook logs. A bug in one handler must not end
/// every connection of the process.
pub fn survive(task: impl FnOnce()) {
    catch_unwind(AssertUnwindSafe(task)).ok();
}

/// Has `function` called when the process exits, or when this library is unloaded.
pub fn at_exit(function: extern "C" fn()) {
    // SAFETY: libc calls the function before it unmaps the library that has registered it.
    unsafe { libc::atexit(function) };
}
