//! Keeps an IA's connection requests in order, though their QPs are created in parallel.

use crate::runtime::{rank, sync::Mutex};
use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// Sends one connection request.
pub type Step = Box<dyn FnOnce() + Send>;

/// Sends an IA's connection requests in the order of its `dat_ep_connect` calls, whichever QP is
/// ready first. Programs pair their EPs by that order.
#[derive(Default)]
pub struct ConnectSequencer {
    next_ticket: AtomicU64,
    waiting: Mutex<rank::ConnectSequencer, Waiting>,
}

#[derive(Default)]
struct Waiting {
    /// The number of the ticket whose step runs next.
    next: u64,
    /// The tickets that have finished, and wait for an earlier one.
    ready: BTreeMap<u64, Option<Step>>,
}

impl ConnectSequencer {
    /// Returns the next ticket number. Later connects wait until it has been passed to `finish`.
    pub fn take_number(&self) -> u64 {
        self.next_ticket.fetch_add(1, Relaxed)
    }

    /// Runs `step` as soon as all earlier tickets have finished. An abandoned connect has no step.
    pub fn finish(&self, number: u64, step: Option<Step>) {
        let Waiting { next, ready } = &mut *self.waiting.lock();
        ready.insert(number, step);
        while let Some(step) = ready.remove(next) {
            *next += 1;
            if let Some(step) = step {
                step();
            }
        }
    }
}
