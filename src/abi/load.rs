//! Installs the fork handlers when the library is loaded. Installing them at first use could race
//! with a fork in another thread.

use crate::runtime::{allocator, arena, fork};

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

extern "C" fn at_load() {
    // SAFETY: the library is never unloaded, so the three handlers stay callable.
    unsafe { libc::pthread_atfork(Some(fork::before), Some(fork::in_parent), Some(in_child)) };
}

extern "C" fn in_child() {
    allocator::in_child();
    super::foreign::keep_across(fork::in_child);
    arena::disown_inherited();
}
