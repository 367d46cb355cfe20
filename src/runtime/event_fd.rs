//! A descriptor that one thread makes readable to wake another.

use super::{
    cancellation,
    error::{Error, Result},
};
use nix::sys::eventfd::{self, EfdFlags};
use std::os::fd::{AsFd, BorrowedFd};

pub struct EventFd(eventfd::EventFd);

impl EventFd {
    pub fn new() -> Result<Self> {
        eventfd::EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map(Self)
            .map_err(|errno| Error::os("create an eventfd", errno))
    }

    pub fn signal(&self) {
        let _postponed = cancellation::postpone();
        // This fails only when the counter is full, and then the descriptor is readable already.
        self.0.write(1).ok();
    }

    pub fn clear(&self) {
        let _postponed = cancellation::postpone();
        self.0.read().ok();
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Fails unless `count` more descriptors can be opened. It precedes a search for files or devices,
/// which a shortage of descriptors would make look absent.
pub fn check_spare_descriptors(count: usize) -> Result<()> {
    (0..count).map(|_| EventFd::new()).collect::<Result<Vec<_>>>().map(drop)
}
