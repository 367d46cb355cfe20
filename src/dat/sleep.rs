//! Blocking waits, split into steps. A step that must sleep returns its descriptors, and the
//! exported function sleeps on them, where the thread holds no lock and can be cancelled.

use super::Result;
use crate::spec::*;
use nix::errno::Errno;
use std::{
    os::fd::{AsRawFd, BorrowedFd},
    time::{Duration, Instant},
};

pub enum Step<T> {
    Done(T),
    Sleep(Box<Sleep<T>>),
}

/// How a sleep has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Waking {
    /// A descriptor is readable, or the time is up.
    Due,
    Signalled,
    /// The thread is being cancelled. The wait must end without consuming an event.
    Cancelled,
    Failed(Errno),
}

type Continuation<T> = Box<dyn FnOnce(Waking) -> Result<Step<T>>>;

pub struct Sleep<T> {
    pub descriptors: Vec<libc::pollfd>,
    deadline: Option<Instant>,
    continuation: Continuation<T>,
}

impl<T> Step<T> {
    /// Asks the caller to sleep on `descriptors`, and then to run `continuation`, which must own
    /// whatever keeps the descriptors open.
    pub fn sleep(
        descriptors: Vec<libc::pollfd>,
        deadline: Option<Instant>,
        continuation: impl FnOnce(Waking) -> Result<Self> + 'static,
    ) -> Self {
        Self::Sleep(Box::new(Sleep { descriptors, deadline, continuation: Box::new(continuation) }))
    }
}

impl<T> Sleep<T> {
    pub fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    pub fn resume(mut self: Box<Self>, waking: Waking) -> Result<Step<T>> {
        let watched = self.descriptors.len();
        // The completion channel of a removed device reports POLLERR for ever, so stop polling it.
        self.descriptors.retain(|descriptor| descriptor.revents != libc::POLLERR);
        if waking == Waking::Due && self.descriptors.len() < watched {
            return Ok(Step::Sleep(self));
        }
        (self.continuation)(waking)
    }
}

pub fn readable(descriptor: BorrowedFd<'_>) -> libc::pollfd {
    libc::pollfd { fd: descriptor.as_raw_fd(), events: libc::POLLIN, revents: 0 }
}

pub fn is_past(deadline: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| Instant::now() >= deadline)
}

pub fn failure(errno: Errno) -> super::Error {
    error!(DAT_INTERNAL_ERROR, DAT_NO_SUBTYPE, "cannot sleep: {errno}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_descriptor_in_error_is_dropped_without_ending_the_sleep() {
        let descriptors = [libc::POLLERR, 0].map(|revents| libc::pollfd {
            fd: revents.into(),
            events: libc::POLLIN,
            revents,
        });
        let deadline = Some(Instant::now());
        let resume = |step| match step {
            Step::Sleep(sleep) => sleep.resume(Waking::Due).ok().unwrap(),
            Step::Done(()) => panic!("it has ended too soon"),
        };
        let step = resume(Step::sleep(descriptors.into(), deadline, |_| Ok(Step::Done(()))));
        let Step::Sleep(sleep) = &step else { panic!("the error has woken it") };
        assert_eq!(
            (sleep.descriptors.len(), sleep.descriptors[0].fd, sleep.deadline),
            (1, 0, deadline)
        );
        assert!(matches!(resume(step), Step::Done(())));
    }
}
