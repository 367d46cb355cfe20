//! The queues that `dat` and `multipath` share: the ring of a work queue's outstanding work
//! requests, the cursor that says who retires them, and CQs that grow with their work queues.

mod cursor;
mod growing_cq;
mod ring;

pub use cursor::Cursor;
pub use growing_cq::GrowingCq;
pub use ring::{Marks, Record, Ring};

use std::sync::atomic;

/// One direction of an EP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Requests,
    Receives,
}

/// One value for an EP's send queue, and one for its receive queue.
#[derive(Clone, Default)]
pub struct PerQueue<T> {
    pub requests: T,
    pub receives: T,
}

impl<T> PerQueue<T> {
    pub fn get_mut(&mut self, direction: Direction) -> &mut T {
        match direction {
            Direction::Requests => &mut self.requests,
            Direction::Receives => &mut self.receives,
        }
    }

    pub fn both(&self) -> [&T; 2] {
        [&self.requests, &self.receives]
    }

    pub fn map<U>(&self, mut convert: impl FnMut(&T) -> U) -> PerQueue<U> {
        PerQueue { requests: convert(&self.requests), receives: convert(&self.receives) }
    }
}
