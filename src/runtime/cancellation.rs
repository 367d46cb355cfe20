//! Keeping `pthread_cancel` out of the library.
//!
//! A cancelled thread is unwound from inside a system call such as `write`, which Rust's frames
//! do not survive. So whatever may make such a call on a program's thread postpones that first.
//! `abi::wait` has the only place where it is allowed.

use std::{ffi::c_int, marker::PhantomData, mem::MaybeUninit};

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, before: *mut c_int) -> c_int;
}

/// Restores the thread's cancellation state when dropped, and so cannot be sent to another thread.
#[must_use]
pub struct Postponed(c_int, PhantomData<*const ()>);

/// Until the result is dropped, a request to cancel this thread stays pending.
#[inline(always)]
pub fn postpone() -> Postponed {
    let mut before = MaybeUninit::uninit();
    // SAFETY: the output is writable. The call fails only for an unknown state, so it sets that.
    unsafe {
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, before.as_mut_ptr());
        Postponed(before.assume_init(), PhantomData)
    }
}

impl Drop for Postponed {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the output may be null. Only asynchronous cancellation would act here, and a
        // thread that has chosen that may call no library.
        unsafe { pthread_setcancelstate(self.0, std::ptr::null_mut()) };
    }
}
