//! `mmap`, `mprotect` and `munmap`, without libc's wrappers and so without the host's hooks on them.
//!
//! rustix makes the system calls itself, except on POWER, where it calls the wrappers.

#[cfg(target_arch = "powerpc64")]
pub use by_number::{mmap_anonymous, mprotect, munmap};
pub use rustix::mm::{MapFlags, MprotectFlags, ProtFlags};
#[cfg(not(target_arch = "powerpc64"))]
pub use rustix::mm::{mmap_anonymous, mprotect, munmap};

/// Each function has the safety conditions of its namesake in `rustix::mm`.
#[cfg(target_arch = "powerpc64")]
mod by_number {
    use super::{MapFlags, MprotectFlags, ProtFlags};
    use libc::{SYS_mmap, SYS_mprotect, SYS_munmap, c_long, c_void, syscall};
    use nix::{Result, errno::Errno};
    use std::ptr;

    pub unsafe fn mmap_anonymous(
        start: *mut c_void,
        size: usize,
        access: ProtFlags,
        flags: MapFlags,
    ) -> Result<*mut c_void> {
        let access = c_long::from(access.bits());
        let flags = c_long::from(flags.bits()) | c_long::from(libc::MAP_ANONYMOUS);
        let (descriptor, offset): (c_long, c_long) = (-1, 0);
        // SAFETY: the caller answers for any mapping at `start`.
        let address = unsafe { syscall(SYS_mmap, start, size, access, flags, descriptor, offset) };
        Errno::result(address).map(|address| ptr::with_exposed_provenance_mut(address as usize))
    }

    pub unsafe fn mprotect(start: *mut c_void, size: usize, access: MprotectFlags) -> Result<()> {
        let access = c_long::from(access.bits());
        // SAFETY: the caller owns the range.
        Errno::result(unsafe { syscall(SYS_mprotect, start, size, access) }).map(drop)
    }

    pub unsafe fn munmap(start: *mut c_void, size: usize) -> Result<()> {
        // SAFETY: the caller owns the range, and has finished with it.
        Errno::result(unsafe { syscall(SYS_munmap, start, size) }).map(drop)
    }
}
