//! What one side's ops do to memory, and how they complete, checked against the promises.
//!
//! The checker sees bytes and completions only, and nothing of how the engine divides an op.

use super::{
    memory::{self, Extents, Memory, Placement},
    regions::{IA_RAIL_BUFFERS, IA_RAIL_TARGET},
};
use crate::transport::{Arrival, Completion, Operation, Remote, Sge, Status};
use std::ops::Range;

/// This many bytes at the end of a write or send must become visible after all the others.
pub const TAIL_BYTES: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promise {
    /// Tails, reads and completions keep the order of posting, and the later write wins.
    Order,
    /// An op that succeeds has taken effect exactly once.
    Once,
    /// Each byte is the one that was posted, where it belongs.
    Data,
    /// A flawed op fails as on one path: after those before it, and before any that follow.
    Protection,
    /// A connection ends only for a cause that has occurred.
    Cause,
    /// A disconnect is no failover, and flushes no write that would have succeeded on one path. A
    /// break is not taken for a disconnect.
    Ending,
    /// All work completes, and all paths return.
    Progress,
    /// The engine keeps within what a device allows.
    Limits,
}

#[derive(Clone, Debug)]
pub struct Violation {
    pub promise: Promise,
    pub detail: String,
}

/// An op as its program has posted it.
#[derive(Clone)]
pub struct PostedOp {
    pub operation: Operation,
    pub segments: Vec<Sge>,
    pub remote: Remote,
    pub length: u32,
    pub signalled: bool,
    pub fenced: bool,
    /// Where the op's bytes come from. Empty if it reads what writes have left.
    pub source: Extents,
    pub target: Extents,
    /// The number of the first op in this op's series of repeats, or else its own. Repeats share
    /// their source buffer, so each may carry the data of a later one.
    pub original: usize,
    /// The status with which the op must fail, if it is flawed.
    pub flaw: Option<Status>,
}

impl PostedOp {
    pub fn is_write(&self) -> bool {
        matches!(self.operation, Operation::Write | Operation::WriteImmediate(_))
    }

    pub fn remote_addresses(&self) -> Range<u64> {
        self.remote.address..self.remote.address + u64::from(self.length)
    }

    /// Whether one of its regions is registered on rail 0 alone.
    pub fn is_ia_rail_only(&self) -> bool {
        self.remote.key == IA_RAIL_TARGET
            || self.segments.iter().any(|it| it.key() == IA_RAIL_BUFFERS)
    }

    fn changes_the_peer(&self) -> bool {
        self.operation != Operation::Read && self.length > 0
    }
}

#[derive(Default)]
pub struct Checker {
    pub ops: Vec<PostedOp>,
    /// The buffers of this side's ops and what they reach at the peer, in one address space.
    pub memory: Memory,
    /// Every op before this one that changes the peer has done so.
    pub landed: usize,
    /// The writes whose tails the peer has acknowledged on the primary path, while no fault has
    /// occurred.
    pub acknowledged_tails: Vec<usize>,
    /// The status of each op that the program knows to have ended.
    pub statuses: Vec<Status>,
    /// How many of the peer's receives have ended, and how many of those were filled.
    pub receives_ended: usize,
    pub receives_filled: usize,
    pub violation: Option<Violation>,
}

impl Checker {
    pub fn require(&mut self, holds: bool, promise: Promise, detail: impl FnOnce() -> String) {
        if !holds && self.violation.is_none() {
            self.violation = Some(Violation { promise, detail: detail() });
        }
    }

    pub fn open_ops(&self) -> &[PostedOp] {
        &self.ops[self.statuses.len()..]
    }

    pub fn flawed_op(&self) -> Option<usize> {
        self.ops.iter().position(|op| op.flaw.is_some())
    }

    /// The next op to change the peer, of those that `is_meant` selects.
    fn next_to_land(&self, is_meant: impl Fn(&PostedOp) -> bool) -> Option<usize> {
        let is_next = |op: &PostedOp| op.changes_the_peer() && is_meant(op);
        (self.landed..self.ops.len()).find(|&number| is_next(&self.ops[number]))
    }

    /// A device is about to read or fill these buffers.
    pub fn check_access(&mut self, extents: &[Range<u64>]) {
        let holds = |segment: &Sge, extent: &Range<u64>| {
            segment.addresses().start <= extent.start && extent.end <= segment.addresses().end
        };
        let is_posted = extents.iter().all(|extent| {
            self.open_ops().iter().flat_map(|op| &op.segments).any(|it| holds(it, extent))
        });
        self.require(is_posted, Promise::Data, || format!("no open op has {extents:x?}"));
    }

    /// Bytes of a write or send become visible at the peer.
    pub fn place(&mut self, placement: Placement) {
        let run = placement.run;
        let is_in_place = |op: &PostedOp| {
            memory::slice(&op.target, run.offset..run.end()) == [placement.addresses()]
        };
        let Some(carried) = run.op.filter(|&op| self.ops.get(op).is_some_and(is_in_place)) else {
            return self.require(false, Promise::Data, || format!("{run:?} is out of place"));
        };
        let original = self.ops[carried].original;
        let Some(number) = self.next_to_land(|op| op.original == original) else {
            return self.require(false, Promise::Once, || format!("op {carried} landed again"));
        };
        self.check_no_flaw_before(original);
        let newest = self.memory.load(&[placement.addresses()]).iter().map(|run| run.op).max();
        self.require(newest <= Some(run.op), Promise::Order, || {
            format!("op {carried} overwrote the data of a later one")
        });
        self.memory.store(placement);

        let op = &self.ops[number];
        if run.end() + TAIL_BYTES > op.length {
            let is_last = run.end() == op.length;
            let before = self.memory.load(&memory::slice(&op.target, 0..run.end()));
            let is_own = |op: usize| op >= number && self.ops[op].original == original;
            let has_body = before.iter().all(|run| run.op.is_some_and(is_own));
            self.require(has_body, Promise::Order, || {
                format!("op {number}'s tail passed its body")
            });
            self.check_turn(number);
            if is_last {
                self.landed = number + 1;
            }
        }
    }

    /// The last bytes of a write, which end at this address, have been acknowledged.
    pub fn acknowledge_tail(&mut self, end: u64) {
        let first = self.acknowledged_tails.last().map_or(0, |last| last + 1);
        let ends_there = |&number: &usize| {
            let op = &self.ops[number];
            op.operation == Operation::Write && op.remote_addresses().end == end
        };
        let number = (first.max(self.statuses.len())..self.ops.len()).find(ends_there);
        self.acknowledged_tails.extend(number);
    }

    pub fn run_atomic(&mut self, number: usize, is_on_own_device: bool) {
        self.require(number >= self.landed, Promise::Once, || format!("atomic {number} ran again"));
        self.require(is_on_own_device, Promise::Once, || {
            format!("atomic {number} ran on another device")
        });
        self.check_turn(number);
        self.landed = number + 1;
    }

    fn check_turn(&mut self, number: usize) {
        self.check_no_flaw_before(number);
        let next = self.next_to_land(|_| true);
        self.require(next == Some(number), Promise::Order, || {
            format!("op {number} passed op {next:?}")
        });
    }

    fn check_no_flaw_before(&mut self, number: usize) {
        let is_clear = self.flawed_op().is_none_or(|flawed| number <= flawed);
        self.require(is_clear, Promise::Protection, || {
            format!("op {number} took effect after one that has to fail")
        });
    }

    pub fn complete_request(&mut self, number: usize, status: Status) {
        let is_next = self
            .ops
            .get(self.statuses.len()..number)
            .is_some_and(|suppressed| !suppressed.iter().any(|op| op.signalled));
        self.require(is_next, Promise::Order, || format!("completion {number} is out of turn"));
        let op = &self.ops[number];
        let is_fair = !matches!(status, Status::LocalProtection | Status::RemoteAccess)
            || op.flaw.is_some()
            || op.is_ia_rail_only();
        self.require(is_fair, Promise::Protection, || format!("good op {number} got {status:?}"));
        let is_wrongly_flushed =
            status == Status::Flushed && self.acknowledged_tails.contains(&number);
        self.require(!is_wrongly_flushed, Promise::Ending, || {
            format!("write {number} was flushed after its tail had been acknowledged")
        });
        for ended in self.statuses.len()..=number {
            let status = if ended == number { status } else { Status::Success };
            if status == Status::Success {
                self.check_success(ended);
            }
            self.statuses.push(status);
        }
    }

    fn check_success(&mut self, number: usize) {
        let op = self.ops[number].clone();
        self.require(op.flaw.is_none(), Promise::Protection, || format!("op {number} succeeded"));
        if !op.operation.has_answer() {
            return;
        }
        let answer = self.memory.load(&op.target);
        for Placement { address, run } in memory::scatter(&answer, &[op.remote_addresses()]) {
            if op.source.is_empty() {
                self.check_read_back(number, Placement { address, run });
                continue;
            }
            // A later read may have filled the same buffer already.
            self.require(run.op >= Some(number), Promise::Order, || {
                format!("read {number} completed with {run:?}")
            });
            let is_in_place = address == op.remote.address + u64::from(run.offset);
            self.require(is_in_place || run.op != Some(number), Promise::Data, || {
                format!("{run:?} is out of place")
            });
        }
    }

    /// A read sees every earlier write. It may see a later one too, unless a fence lies between.
    fn check_read_back(&mut self, number: usize, seen: Placement) {
        let covers =
            |op: &PostedOp| op.is_write() && memory::overlap(&op.target, &[seen.addresses()]);
        let latest = self.ops[..number].iter().rposition(covers);
        self.require(seen.run.op >= latest, Promise::Order, || {
            format!("read {number} passed write {latest:?}")
        });
        let Some(write) = seen.run.op.map(|write| &self.ops[write]) else { return };
        let is_in_place = seen.address == write.remote.address + u64::from(seen.run.offset);
        let is_fenced = (number + 1..=write.original).any(|between| self.ops[between].fenced);
        self.require(is_in_place, Promise::Data, || format!("{:?} is out of place", seen.run));
        self.require(!is_fenced, Promise::Order, || format!("a fenced op passed read {number}"));
    }

    /// One of the peer's receives has ended.
    pub fn complete_receive(&mut self, completion: &Completion) {
        let index = self.receives_ended;
        self.require(completion.id == index as u64, Promise::Order, || {
            format!("receive {} is out of turn", completion.id)
        });
        self.receives_ended += 1;
        if completion.status != Status::Success {
            return;
        }
        self.receives_filled += 1;
        let landed = self.ops[..self.landed].iter();
        let message = landed.filter(|op| op.operation.fills_a_receive()).nth(index);
        let arrived = match completion.arrival {
            Arrival::Send => Operation::Send,
            Arrival::SendImmediate => Operation::SendImmediate(completion.immediate),
            Arrival::SendInvalidate => Operation::SendInvalidate(completion.immediate),
            Arrival::WriteImmediate => Operation::WriteImmediate(completion.immediate),
        };
        let is_right =
            message.is_some_and(|op| op.operation == arrived && op.length == completion.length);
        self.require(is_right, Promise::Data, || format!("{completion:?} is not what was sent"));
    }

    /// Checks that every op that succeeded has taken effect. Call it once nothing is left to be
    /// placed.
    pub fn check_successes_have_landed(&mut self) {
        let lost = self.next_to_land(|_| true);
        let lost = lost.filter(|&number| self.statuses.get(number) == Some(&Status::Success));
        self.require(lost.is_none(), Promise::Once, || format!("op {lost:?} was lost"));
    }

    /// Checks that the flawed op was the first to fail, and with the right status. Call it if only
    /// that op has ended the connection.
    pub fn check_only_the_flawed_op_failed(&mut self) {
        let Some(flawed) = self.flawed_op() else { return };
        let failed = self.statuses.iter().position(|&status| status != Status::Success);
        let status = failed.map(|number| self.statuses[number]);
        let is_right = failed == Some(flawed) && status == self.ops[flawed].flaw;
        self.require(is_right, Promise::Protection, || {
            format!("op {flawed} is flawed, but the first to fail was {failed:?}, with {status:?}")
        });
    }
}
