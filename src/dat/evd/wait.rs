//! `dat_evd_wait`: polls the CQs, then arms them and sleeps, until the EVD has enough events.

use super::{Evd, Event, Sleep};
use crate::{
    dat::{
        Error, Result, count,
        handle::{Handle, Locked},
        sleep::{self, Step, Waking},
    },
    runtime::event_fd::EventFd,
    spec::*,
};
use std::{
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

/// The result of a valid wait: one that ended with an event, a timeout or a signal.
pub struct Waited {
    /// The event, or the code for a timeout or a signal.
    pub outcome: std::result::Result<Event, DAT_RETURN>,
    pub still_queued: DAT_COUNT,
}

/// How a wait ends: `Ok(None)` with an event, and `Ok(Some(code))` at a timeout or a signal.
type Ending = Result<Option<DAT_RETURN_TYPE>>;

/// A wait that did not end at once.
struct Waiter {
    event_fd: Arc<EventFd>,
    deadline: Option<Instant>,
    threshold: usize,
}

fn unwaitable(subtype: DAT_RETURN_SUBTYPE) -> Error {
    error!(DAT_INVALID_STATE, subtype, "the EVD has been made unwaitable")
}

impl Evd {
    #[inline]
    pub fn wait(
        handle: Handle<Self>,
        timeout: Option<Duration>,
        threshold: i32,
    ) -> Result<Step<Waited>> {
        let mut evd = handle.lock()?;
        let length = evd.length;
        let threshold = threshold as usize;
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
        let shortfall = (evd.queue.len() < threshold).then_some(DAT_TIMEOUT_EXPIRED);
        if shortfall.is_some() && timeout != Some(Duration::ZERO) {
            return Waiter::begin(evd, timeout, threshold);
        }
        Ok(Step::Done(evd.conclude(shortfall)))
    }

    #[inline]
    fn conclude(&mut self, shortfall: Option<DAT_RETURN_TYPE>) -> Waited {
        let event = if shortfall.is_none() { self.pop() } else { None };
        let class = if self.is_interruptible() { 0 } else { DAT_CLASS_ERROR };
        let outcome = event.ok_or(class | shortfall.unwrap_or(DAT_TIMEOUT_EXPIRED));
        Waited { outcome, still_queued: count(self.queue.len()) }
    }

    /// Whether a signal ends a wait. In stock it does only on a DTO or bind EVD without a CNO, and
    /// only the codes of those waits lack `DAT_CLASS_ERROR`.
    fn is_interruptible(&self) -> bool {
        self.takes_completions() && self.cno.is_none()
    }

    /// Polls, and says whether the wait is over.
    fn is_satisfied(&mut self, threshold: usize) -> bool {
        while !self.is_met(threshold) && self.poll() {}
        self.is_met(threshold)
    }

    /// Whether the wait is over. An overrun ends it too, so that events which wake nobody cannot
    /// pile up for ever.
    fn is_met(&self, threshold: usize) -> bool {
        (self.should_wake || self.is_overrun()) && self.queue.len() >= threshold
    }

    /// Busy-polls for up to `wait_spin`, and returns whether the wait is over. A thread that is
    /// preempted meanwhile exceeds the limit, which counts as a miss.
    fn spin(&mut self, start: Instant, timeout: Option<Duration>, threshold: usize) -> bool {
        let limit = self.ia.settings.wait_spin.min(timeout.unwrap_or(Duration::MAX));
        // Polling cannot tell whether a message was solicited; only an armed CQ can.
        if !self.takes_completions()
            || self.filtering_queues > 0
            || limit.is_zero()
            || !self.spin.is_due()
        {
            return false;
        }
        loop {
            let is_satisfied = self.is_satisfied(threshold);
            let is_late = start.elapsed() > limit;
            if is_satisfied || is_late {
                self.spin.note(!is_late);
                return is_satisfied;
            }
        }
    }
}

impl Waiter {
    #[inline(never)]
    fn begin(
        mut evd: Locked<Evd>,
        timeout: Option<Duration>,
        threshold: usize,
    ) -> Result<Step<Waited>> {
        let start = Instant::now();
        let event_fd = match evd.event_fd.clone() {
            Some(event_fd) => event_fd,
            None => evd.event_fd.insert(Arc::new(EventFd::new()?)).clone(),
        };
        evd.has_waiter = true;
        evd.delivers_directly = false;
        evd.should_wake = false;
        let ending = evd.spin(start, timeout, threshold).then_some(Ok(None));
        if ending.is_none() {
            evd.arm();
            // A message that arrived before the CQs were armed may have been solicited.
            evd.fill(threshold);
            evd.should_wake |= evd.queue.len() >= threshold;
        }
        let deadline = timeout.map(|timeout| start + timeout);
        Self { event_fd, deadline, threshold }.proceed(evd, ending)
    }

    fn proceed(self, mut evd: Locked<Evd>, ending: Option<Ending>) -> Result<Step<Waited>> {
        let ending = match ending {
            Some(ending) => ending,
            None if evd.is_met(self.threshold) => Ok(None),
            None if sleep::is_past(self.deadline) => Ok(Some(DAT_TIMEOUT_EXPIRED)),
            None => return Ok(self.sleep(evd)),
        };
        evd.has_waiter = false;
        if evd.cno.is_some() && (evd.should_wake || evd.filtering_queues == 0) {
            evd.trigger_for_leftovers();
        }
        Ok(Step::Done(evd.conclude(ending?)))
    }

    /// Releases the EVD's lock, to sleep until the eventfd or a CQ's completion channel is
    /// readable.
    fn sleep(self, mut evd: Locked<Evd>) -> Step<Waited> {
        let handle = evd.handle;
        let queues: Vec<_> = evd.cqs.iter().map(|cq| cq.sized.queue.clone()).collect();
        evd.sleep = Sleep::Asleep;
        evd.counters.add_locked(DCNT_EVD_WAIT_BLOCKED, 1);
        drop(evd);
        let descriptors = queues.iter().map(|queue| queue.as_fd()).chain([self.event_fd.as_fd()]);
        Step::sleep(descriptors.map(sleep::readable).collect(), self.deadline, move |waking| {
            drop(queues);
            let mut evd = handle.find().ok_or_else(|| {
                error!(
                    DAT_ABORT,
                    DAT_NO_SUBTYPE, "the EVD was freed, or its IA closed, during the wait"
                )
            })?;
            let ending = self.wake(&mut evd, waking);
            self.proceed(evd, ending)
        })
    }

    /// Returns how the wait ends after a sleep, or `None`, with the CQs rearmed, if it goes on.
    fn wake(&self, evd: &mut Evd, waking: Waking) -> Option<Ending> {
        let sleep = std::mem::replace(&mut evd.sleep, Sleep::Awake);
        if sleep != Sleep::Asleep {
            self.event_fd.clear();
        }
        match waking {
            _ if sleep == Sleep::Evicted => Some(Err(unwaitable(DAT_NO_SUBTYPE))),
            Waking::Cancelled => Some(Ok(Some(DAT_INTERRUPTED_CALL))),
            _ if evd.is_satisfied(self.threshold) => Some(Ok(None)),
            Waking::Signalled if evd.is_interruptible() => Some(Ok(Some(DAT_INTERRUPTED_CALL))),
            Waking::Due | Waking::Signalled => {
                let is_solicited = evd.arm();
                evd.should_wake |= is_solicited;
                evd.is_satisfied(self.threshold).then_some(Ok(None))
            }
            Waking::Failed(errno) => Some(Err(sleep::failure(errno))),
        }
    }
}
