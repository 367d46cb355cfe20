//! What one side's operations do to the peer's memory, checked against the promises.

use crate::transport::{Operation, Request, Status};
use std::ops::Range;

/// Each op has memory of its own, so an address tells which op and which of its bytes.
pub fn address_of(op: usize) -> u64 {
    (op as u64 + 1) << 32
}

struct Expected {
    operation: Operation,
    length: u32,
    key: u32,
    signalled: bool,
    /// The parts that have landed.
    landed: Vec<Range<u32>>,
    has_ended: bool,
}

impl Expected {
    fn is_whole(&self) -> bool {
        let mut parts = self.landed.clone();
        parts.sort_by_key(|part| part.start);
        parts.iter().fold(
            0,
            |reached, part| if part.start <= reached { reached.max(part.end) } else { reached },
        ) == self.length
    }
}

#[derive(Default)]
pub struct Judge {
    ops: Vec<Expected>,
    /// How many ops the program knows to have ended, and how many of its receives.
    pub completed: usize,
    pub receives_ended: usize,
    pub receives_filled: usize,
    pub is_established: bool,
    pub has_ended: bool,
    pub violation: Option<String>,
}

impl Judge {
    pub fn require(&mut self, holds: bool, violation: impl FnOnce() -> String) {
        if !holds {
            self.violation.get_or_insert_with(violation);
        }
    }

    pub fn expect(&mut self, request: &Request<'_>) {
        let Request { operation, length, remote, signalled, .. } = *request;
        self.ops.push(Expected {
            operation,
            length,
            key: remote.key,
            signalled,
            landed: Vec::new(),
            has_ended: false,
        });
    }

    pub fn uses_key(&self, key: u32) -> bool {
        self.ops[self.completed..].iter().any(|op| op.key == key)
    }

    pub fn has_open_request(&self) -> bool {
        self.ops[self.completed..].iter().any(|op| op.signalled)
    }

    /// Bytes have been placed, or read.
    pub fn land(&mut self, address: u64, length: u32) {
        let (number, start) = ((address >> 32) as usize - 1, address as u32);
        let is_late = |op: &Expected| op.operation != Operation::Read && !op.has_ended;
        let late = self.ops[..number].iter().position(is_late);
        let op = &mut self.ops[number];
        op.landed.push(start..start + length);
        if op.operation == Operation::Read {
            return self
                .require(late.is_none(), || format!("order: read {number} passed op {late:?}"));
        }
        let (is_end, is_whole) = (start + length == op.length, op.is_whole());
        let had_ended = std::mem::replace(&mut op.has_ended, is_end);
        self.require(!had_ended, || format!("once: op {number} landed again"));
        self.require(!is_end || is_whole, || {
            format!("order: the tail of op {number} passed its body")
        });
        self.require(!is_end || late.is_none(), || {
            format!("order: op {number} passed op {late:?}")
        });
    }

    pub fn complete_request(&mut self, id: u64, status: Status) {
        let (number, first) = (id as usize, self.completed);
        let is_next = number >= first && !self.ops[first..number].iter().any(|op| op.signalled);
        self.require(is_next, || format!("order: completion {number} is out of turn"));
        let op = &self.ops[number];
        let has_data =
            status != Status::Success || op.operation != Operation::Read || op.is_whole();
        self.require(has_data, || format!("order: read {number} completed with parts missing"));
        self.completed = number + 1;
    }

    pub fn complete_receive(&mut self, id: u64, status: Status) {
        self.require(id == self.receives_ended as u64, || {
            format!("order: receive {id} is out of turn")
        });
        self.receives_ended += 1;
        self.receives_filled += usize::from(status == Status::Success);
    }

    /// Which receive an op must fill.
    pub fn receive_for(&self, address: u64) -> u64 {
        let fills = |op: &&Expected| op.operation.fills_a_receive();
        self.ops[..(address >> 32) as usize - 1].iter().filter(fills).count() as u64
    }

    pub fn check_all_done(&self) -> Result<(), String> {
        self.violation.clone().map_or(Ok(()), Err)?;
        self.ops
            .iter()
            .position(|op| !op.is_whole())
            .map_or(Ok(()), |op| Err(format!("once: op {op} was lost")))
    }
}
