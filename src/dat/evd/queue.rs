//! An EVD's queue of events: a `Vec` and a read index, which is cheaper than a ring as long as the
//! queue is emptied now and then.

use super::Event;
use crate::transport::BATCH;

pub struct Queue {
    events: Vec<Event>,
    taken: usize,
}

impl Queue {
    pub fn new() -> Self {
        Self { events: Vec::with_capacity(2 * BATCH), taken: 0 }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.events.len() - self.taken
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.taken >= self.events.len()
    }

    #[inline]
    pub fn pop_front(&mut self) -> Option<Event> {
        let event = *self.events.get(self.taken)?;
        self.taken += 1;
        Some(event)
    }

    /// The events that have not been taken, oldest first.
    pub fn waiting(&mut self) -> &mut [Event] {
        &mut self.events[self.taken..]
    }

    /// Dequeued events are removed here, once they fill half of the vector.
    #[inline]
    pub fn push_back(&mut self, event: Event) {
        if self.events.len() == self.events.capacity() && self.taken >= self.len() {
            self.events.drain(..std::mem::take(&mut self.taken));
        }
        self.events.push(event);
    }
}
