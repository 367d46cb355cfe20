//! What one side's EVDs do: retire the completions that they can claim, pass the others to the
//! engine, and take the engine's completions, which may be much later.

use super::host::Host;
use crate::{
    multipath::engine::{Engine, QpId, Tag},
    queue::{Cursor, Direction, PerQueue},
    transport::{Arrival, Completion, Status},
};
use std::sync::Arc;

/// Set in the `wr_id` of a receive. That of a request is its number alone.
pub const RECEIVE_QUEUE: u64 = 1 << 32;

#[derive(Default)]
pub struct Evds {
    pub cursors: PerQueue<Arc<Cursor>>,
}

impl Evds {
    /// As `Evd::convert_any` and `Supervisor::exchange`. Returns whether the engine needs to
    /// advance.
    pub fn poll(
        &mut self,
        engine: &mut Engine,
        host: &mut Host<'_>,
        qp_id: QpId,
        completion: &Completion,
    ) -> bool {
        if Tag::of(completion.id).is_some() {
            engine.handle_completion(host, completion);
            return true;
        }
        let direction = match completion.id & RECEIVE_QUEUE {
            0 => Direction::Requests,
            _ => Direction::Receives,
        };
        let cursor = self.cursors.get_mut(direction);
        let is_claimed = completion.status == Status::Success
            && completion.arrival != Arrival::SendImmediate
            && match direction == Direction::Receives && host.fabric.scenario.has_srq[host.side] {
                true => cursor.claim_next(),
                false => cursor.claim(completion.id as u32),
            };
        if is_claimed {
            deliver(host, direction, completion);
        } else {
            engine.handle_direct_completion(host, qp_id, direction, completion);
        }
        !is_claimed
    }
}

/// Gives the program what the engine has completed for one work queue.
pub fn take(engine: &mut Engine, host: &mut Host<'_>, direction: Direction) {
    let mut completions = Vec::new();
    engine.take_completions(direction, &mut completions);
    for completion in &completions {
        deliver(host, direction, completion);
    }
}

fn deliver(Host { fabric, side }: &mut Host<'_>, direction: Direction, completion: &Completion) {
    if direction == Direction::Requests {
        return fabric.checkers[*side].complete_request(completion.id as usize, completion.status);
    }
    let id = completion.id & !RECEIVE_QUEUE;
    fabric.checkers[1 - *side].complete_receive(&Completion { id, ..*completion });
    if completion.arrival == Arrival::SendInvalidate {
        fabric.sides[*side].invalidated.push(completion.immediate);
    }
}
