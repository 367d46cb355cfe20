//! The objects that are being created on an IA, so that closing the IA misses none.
//!
//! Creations are counted, and no lock is held during one: creating an object calls the driver,
//! which calls the program's `malloc`, whose hook may call `dat_lmr_create` on the same IA.

use super::Result;
use crate::runtime::{
    rank,
    sync::{Condvar, Mutex, MutexGuard},
};

#[derive(Default)]
pub struct Creations {
    state: Mutex<rank::Leaf, State>,
    all_finished: Condvar,
}

#[derive(Default)]
struct State {
    started: u64,
    finished: u64,
    is_closed: bool,
    has_waiter: bool,
}

/// One creation, which is under way until this is dropped.
pub struct Creation<'a>(&'a Creations);

impl Creations {
    /// Returns `None` if the IA is being closed.
    pub fn start(&self) -> Option<Creation<'_>> {
        let mut state = self.state.lock();
        if state.is_closed {
            return None;
        }
        state.started += 1;
        Some(Creation(self))
    }

    /// Refuses further creations, and waits for those that are under way.
    pub fn close(&self) {
        self.state.lock().is_closed = true;
        drop(self.wait_for_all());
    }

    /// Refuses further creations, provided that `check` passes while none is under way.
    pub fn close_if(&self, check: impl Fn() -> Result<()>) -> Result<()> {
        loop {
            let started = self.wait_for_all().started;
            check()?;
            let mut state = self.state.lock();
            if state.started == started {
                state.is_closed = true;
                return Ok(());
            }
        }
    }

    fn wait_for_all(&self) -> MutexGuard<'_, rank::Leaf, State> {
        let mut state = self.state.lock();
        while state.finished != state.started {
            state.has_waiter = true;
            state = self.all_finished.wait(state);
        }
        state
    }
}

impl Drop for Creation<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.finished += 1;
        if state.finished == state.started && std::mem::take(&mut state.has_waiter) {
            self.0.all_finished.notify_all();
        }
    }
}
