//! When the reactor polls an EVD's CQs: while the EVD has a CNO, during a graceful disconnect, and
//! while a multipath connection needs completions that the program does not poll for.

use super::Evd;
use crate::{spec::*, transport};
use std::{mem, sync::atomic::Ordering::SeqCst, time::Duration};

/// How often the reactor checks that a program which was polling still does.
const REVIEW_INTERVAL: Duration = Duration::from_millis(1);
/// With this many dequeues between two of its own looks, the reactor leaves the CQs to the program.
/// It would otherwise wake for completions that have already been polled.
const DENSE_DEQUEUES: u64 = 16;

#[derive(Default)]
pub(super) struct Watching {
    /// How many graceful disconnects wait for a drain WR, which the program may never poll for.
    pub drains: usize,
    /// The reactor polls for a multipath connection.
    is_for_demand: bool,
    /// The count of dequeues when the reactor last looked.
    dequeues: u64,
}

impl Watching {
    /// Whether the library waits for completions of its own, which may be behind any others.
    pub fn needs_all(&self) -> bool {
        self.drains > 0 || self.is_for_demand
    }
}

impl Evd {
    pub(super) fn is_watched(&self) -> bool {
        self.cno.is_some() || self.watching.needs_all()
    }

    /// Starts or stops the reactor's polling of the CQs.
    pub(super) fn watch_cqs(&mut self, has_cno: bool) -> transport::Result<()> {
        let handle = self.handle;
        let is_wanted = has_cno || self.watching.needs_all();
        self.delivers_directly &= !is_wanted;
        let mut has_armed = false;
        let mut is_solicited = false;
        for cq in &mut self.cqs {
            if !is_wanted {
                cq.watch = None;
            } else if cq.watch.is_none() {
                let on_completion = move || {
                    if let Some(mut evd) = handle.find() {
                        evd.refresh();
                    }
                };
                cq.watch = Some(self.ia.reactor.watch(cq.sized.queue.clone(), on_completion)?);
                is_solicited |= cq.sized.queue.arm();
                has_armed = true;
            }
        }
        // Arming consumes a CQ's pending notification, which a sleeping waiter may have needed.
        if is_solicited || (has_armed && self.has_waiter) {
            self.collect();
        }
        if is_solicited {
            self.announce();
        }
        Ok(())
    }

    /// Runs on the reactor when a CQ's completion channel is readable: rearms the CQs and polls
    /// them.
    fn refresh(&mut self) {
        let is_solicited = self.arm();
        // Any number of completions that wake nobody may come before one that does, so poll all.
        let polls_all = self.filtering_queues > 0 || self.watching.is_for_demand;
        if self.watching.drains > 0 || (polls_all && !self.is_overrun()) {
            self.collect();
        } else {
            self.fill(self.length);
        }
        if is_solicited && !self.queue.is_empty() {
            self.announce();
        }
        if self.watching.is_for_demand {
            self.review_demand();
        }
    }

    /// Runs on the reactor when a multipath connection has started to demand completions.
    pub(super) fn on_demand(&mut self) {
        self.note_dequeues();
        self.review_demand();
    }

    /// Returns how many dequeues there have been since the last call.
    fn note_dequeues(&mut self) -> u64 {
        let total = self.counters.total(DCNT_EVD_DEQUEUE_FOUND)
            + self.counters.total(DCNT_EVD_DEQUEUE_NOT_FOUND);
        total - mem::replace(&mut self.watching.dequeues, total)
    }

    /// Decides who polls for the demands of multipath connections: the reactor, or the program for
    /// another `REVIEW_INTERVAL`.
    fn review_demand(&mut self) {
        let is_polled = self.note_dequeues() >= DENSE_DEQUEUES;
        // Demands come and go with every large request, so a recent one counts too.
        let is_demanded = self.notices.has_new_demand.swap(false, SeqCst)
            || self.notices.demands.load(SeqCst) > 0;
        let mut reviews_again = is_demanded && is_polled;
        let watches = is_demanded && !is_polled;
        if mem::replace(&mut self.watching.is_for_demand, watches) != watches {
            if let Err(error) = self.watch_cqs(self.cno.is_some()) {
                log::debug!("{error}");
                self.watching.is_for_demand = false;
                reviews_again = true;
            }
            if watches && !self.is_overrun() {
                self.collect();
            }
        }
        let handle = self.handle;
        if reviews_again {
            self.ia.reactor.defer_by(REVIEW_INTERVAL, move || {
                if let Some(mut evd) = handle.find() {
                    evd.review_demand();
                }
            });
        } else if !watches {
            self.notices.is_reviewed.store(false, SeqCst);
            self.notices.review_if_demanded(handle, &self.ia.reactor);
        }
    }
}
