//! The shared library. Its code is the `datrail` crate's, and its exports are in `libdat2.map`.

use datrail::{Destructor, adopt_destructor};
use std::ffi::{c_int, c_void};

unsafe extern "C" {
    fn __real___cxa_thread_atexit_impl(
        destructor: Destructor,
        value: *mut c_void,
        library: *mut c_void,
    ) -> c_int;
}

/// The linker's `--wrap` sends this library's registrations of thread-local destructors here, so
/// that the logger can keep its own from libc.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap___cxa_thread_atexit_impl(
    destructor: Destructor,
    value: *mut c_void,
    library: *mut c_void,
) -> c_int {
    // SAFETY: the standard library passes the destructor of this thread's `value`.
    if unsafe { adopt_destructor(destructor, value) } {
        return 0;
    }
    // SAFETY: the arguments are those that were meant for libc.
    unsafe { __real___cxa_thread_atexit_impl(destructor, value, library) }
}
