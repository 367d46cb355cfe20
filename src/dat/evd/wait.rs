//! Sleeping until a dispatcher has events.

use super::{Evd, Event, Sleep};
use crate::{
    dat::{
        Error, Result, count,
        handle::{Handle, Locked},
    },
    spec::*,
    transport::Doorbell,
};
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, ppoll},
};
use std::{
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

/// The end of a wait that was in order.
pub struct Waited {
    /// The event, or the code for a timeout or a signal.
    pub outcome: std::result::Result<Event, DAT_RETURN>,
    pub still_queued: DAT_COUNT,
}

fn unwaitable(subtype: DAT_RETURN_SUBTYPE) -> Error {
    error!(DAT_INVALID_STATE, subtype, "the EVD has been made unwaitable")
}

impl Evd {
    #[inline]
    pub fn wait(handle: Handle<Self>, timeout: Option<Duration>, threshold: i32) -> Result<Waited> {
        let mut evd = handle.lock()?;
        let (length, threshold) = (evd.length, threshold as usize);
        ensure!(
            (1..=length).contains(&threshold),
            DAT_INVALID_PARAMETER,
            DAT_INVALID_ARG3,
            "the threshold is 1 to the EVD's length, {length}"
        );
        if !evd.is_waitable {
            return Err(unwaitable(DAT_INVALID_STATE_EVD_UNWAITABLE));
        }
        evd.check_no_waiter()?;
        evd.counters.add_locked(DCNT_EVD_WAIT, 1);
        evd.fill(threshold);
        let mut shortfall = DAT_TIMEOUT_EXPIRED;
        if evd.queue.len() < threshold && timeout != Some(Duration::ZERO) {
            (evd, shortfall) = Self::block(evd, timeout, threshold)?;
        }
        let class = if evd.is_interruptible() { 0 } else { DAT_CLASS_ERROR };
        let event = if evd.queue.len() >= threshold { evd.pop() } else { None };
        Ok(Waited { outcome: event.ok_or(class | shortfall), still_queued: count(evd.queue.len()) })
    }

    /// In stock only these waits end at a signal, and only their codes lack the class bit.
    fn is_interruptible(&self) -> bool {
        self.takes_completions() && self.cno.is_none()
    }

    /// Also returns the code to give if the threshold has not been met.
    fn block(
        mut evd: Locked<Self>,
        timeout: Option<Duration>,
        threshold: usize,
    ) -> Result<(Locked<Self>, DAT_RETURN_TYPE)> {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        let doorbell = match evd.doorbell.clone() {
            Some(doorbell) => doorbell,
            None => evd.doorbell.insert(Arc::new(Doorbell::new()?)).clone(),
        };
        evd.has_waiter = true;
        let ending = loop {
            evd.sources.queues().for_each(|queue| queue.arm());
            evd.fill(threshold);
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if evd.queue.len() >= threshold || left == Some(Duration::ZERO) {
                break Ok(DAT_TIMEOUT_EXPIRED);
            }
            let slept;
            (evd, slept) = Self::sleep(evd, &doorbell, left)?;
            let sleep = std::mem::replace(&mut evd.sleep, Sleep::Awake);
            if sleep != Sleep::Asleep {
                doorbell.silence();
            }
            evd.fill(threshold);
            match slept {
                _ if sleep == Sleep::Evicted => break Err(unwaitable(DAT_NO_SUBTYPE)),
                _ if evd.queue.len() >= threshold => break Ok(DAT_TIMEOUT_EXPIRED),
                Err(Errno::EINTR) if evd.is_interruptible() => break Ok(DAT_INTERRUPTED_CALL),
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => {
                    break Err(error!(DAT_INTERNAL_ERROR, DAT_NO_SUBTYPE, "cannot sleep: {errno}"));
                }
            }
        };
        evd.has_waiter = false;
        if evd.cno.is_some() {
            evd.trigger_for_leftovers();
        }
        Ok((evd, ending?))
    }

    /// Gives up the lock until the doorbell or a completion queue is readable.
    fn sleep(
        mut evd: Locked<Self>,
        doorbell: &Doorbell,
        timeout: Option<Duration>,
    ) -> Result<(Locked<Self>, nix::Result<i32>)> {
        let (handle, queues) = (evd.handle, evd.sources.queues().cloned().collect::<Vec<_>>());
        evd.sleep = Sleep::Asleep;
        evd.counters.add_locked(DCNT_EVD_WAIT_BLOCKED, 1);
        drop(evd);
        let descriptors = queues.iter().map(|queue| queue.as_fd()).chain([doorbell.as_fd()]);
        let mut descriptors: Vec<_> =
            descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let slept = loop {
            let (slept, watched) =
                (ppoll(&mut descriptors, timeout.map(Into::into), None), descriptors.len());
            // The queue of a device that has been removed says this for ever.
            descriptors.retain(|fd| fd.revents() != Some(PollFlags::POLLERR));
            if descriptors.len() == watched {
                break slept;
            }
        };
        let evd = handle.find().ok_or_else(|| {
            error!(
                DAT_ABORT,
                DAT_NO_SUBTYPE, "the EVD was freed, or its IA closed, during the wait"
            )
        })?;
        Ok((evd, slept))
    }
}
