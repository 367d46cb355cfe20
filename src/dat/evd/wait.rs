//! Polling, and then sleeping, until a dispatcher has events.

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
        ensure!(
            threshold == 1 || evd.sources.selective == 0,
            DAT_INVALID_STATE,
            DAT_NO_SUBTYPE,
            "the threshold must be 1, since an EP of the EVD has unsignalled or solicited completions"
        );
        evd.counters.add_locked(DCNT_EVD_WAIT, 1);
        evd.fill(threshold);
        let mut shortfall = (evd.queue.len() < threshold).then_some(DAT_TIMEOUT_EXPIRED);
        if shortfall.is_some() && timeout != Some(Duration::ZERO) {
            (evd, shortfall) = Self::block(evd, timeout, threshold)?;
        }
        let event = if shortfall.is_none() { evd.pop() } else { None };
        let class = if evd.is_interruptible() { 0 } else { DAT_CLASS_ERROR };
        let outcome = event.ok_or(class | shortfall.unwrap_or(DAT_TIMEOUT_EXPIRED));
        Ok(Waited { outcome, still_queued: count(evd.queue.len()) })
    }

    /// In stock only these waits end at a signal, and only their codes lack the class bit.
    fn is_interruptible(&self) -> bool {
        self.takes_completions() && self.cno.is_none()
    }

    /// Polls, and says whether the wait is over.
    fn is_satisfied(&mut self, threshold: usize) -> bool {
        while !self.is_met(threshold) && self.poll() {}
        self.is_met(threshold)
    }

    /// Events that wake nobody must not pile up for ever.
    fn is_met(&self, threshold: usize) -> bool {
        (self.has_news || self.is_neglected()) && self.queue.len() >= threshold
    }

    /// A thread that was preempted meanwhile finds its time gone, and so counts a miss.
    fn spin(&mut self, start: Instant, timeout: Option<Duration>, threshold: usize) -> bool {
        let limit = self.ia.settings.wait_spin.min(timeout.unwrap_or(Duration::MAX));
        // Only arming tells that a message was solicited.
        if !self.takes_completions()
            || self.sources.selective > 0
            || limit.is_zero()
            || !self.spin.is_due()
        {
            return false;
        }
        loop {
            let (is_satisfied, is_late) = (self.is_satisfied(threshold), start.elapsed() > limit);
            if is_satisfied || is_late {
                self.spin.note(!is_late);
                return is_satisfied;
            }
        }
    }

    /// Also returns the code to give if the wait is in vain.
    #[inline(never)]
    fn block(
        mut evd: Locked<Self>,
        timeout: Option<Duration>,
        threshold: usize,
    ) -> Result<(Locked<Self>, Option<DAT_RETURN_TYPE>)> {
        let start = Instant::now();
        let doorbell = match evd.doorbell.clone() {
            Some(doorbell) => doorbell,
            None => evd.doorbell.insert(Arc::new(Doorbell::new()?)).clone(),
        };
        (evd.has_waiter, evd.has_news) = (true, false);
        let mut ending = evd.spin(start, timeout, threshold).then_some(Ok(None));
        if ending.is_none() {
            evd.arm();
            // What came before the queues were armed may have been solicited.
            evd.fill(threshold);
            evd.has_news |= evd.queue.len() >= threshold;
        }
        let ending = loop {
            let left = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
            match ending {
                Some(ending) => break ending,
                None if evd.is_met(threshold) => break Ok(None),
                None if left == Some(Duration::ZERO) => break Ok(Some(DAT_TIMEOUT_EXPIRED)),
                None => {}
            }
            let slept;
            (evd, slept) = Self::sleep(evd, &doorbell, left)?;
            ending = evd.wake(&doorbell, slept, threshold);
        };
        evd.has_waiter = false;
        if evd.cno.is_some() && (evd.has_news || evd.sources.selective == 0) {
            evd.trigger_for_leftovers();
        }
        Ok((evd, ending?))
    }

    /// How the wait ends, if it does. Otherwise the queues are armed again.
    fn wake(
        &mut self,
        doorbell: &Doorbell,
        slept: nix::Result<i32>,
        threshold: usize,
    ) -> Option<Result<Option<DAT_RETURN_TYPE>>> {
        let sleep = std::mem::replace(&mut self.sleep, Sleep::Awake);
        if sleep != Sleep::Asleep {
            doorbell.silence();
        }
        match slept {
            _ if sleep == Sleep::Evicted => Some(Err(unwaitable(DAT_NO_SUBTYPE))),
            _ if self.is_satisfied(threshold) => Some(Ok(None)),
            Err(Errno::EINTR) if self.is_interruptible() => Some(Ok(Some(DAT_INTERRUPTED_CALL))),
            Ok(_) | Err(Errno::EINTR) => {
                self.has_news |= self.arm();
                self.is_satisfied(threshold).then_some(Ok(None))
            }
            Err(errno) => {
                Some(Err(error!(DAT_INTERNAL_ERROR, DAT_NO_SUBTYPE, "cannot sleep: {errno}")))
            }
        }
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
        let start = Instant::now();
        let slept = loop {
            let left = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
            let (slept, watched) =
                (ppoll(&mut descriptors, left.map(Into::into), None), descriptors.len());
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
