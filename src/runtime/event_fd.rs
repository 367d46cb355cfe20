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
        // This fails only when the counter is full, and then it is ringing already.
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

/// For before a search. Without descriptors, files and devices would only seem to be absent.
pub fn check_spare_descriptors(count: usize) -> Result<()> {
    (0..count).map(|_| EventFd::new()).collect::<Result<Vec<_>>>().map(drop)
}
