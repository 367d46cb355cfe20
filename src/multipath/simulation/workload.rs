//! The ops that a program posts: their kinds, sizes, buffers, targets and flaws.

use super::{
    checker::PostedOp,
    memory::{self, Extents},
    regions::{
        self, BOUND, BUFFERS, IA_RAIL_BUFFERS, IA_RAIL_TARGET, READ_ONLY, TARGETS, WRONG_KEY,
    },
    scenario::{OpKind, Scenario},
};
use crate::transport::{MIN_INLINE, Operation, Remote, Sge, Status};
use fastrand::Rng;

const STRIPED: u32 = 128 << 10;
const LONGEST: u32 = 400 << 10;
/// The room for one op in a region.
const SLOT_BYTES: u64 = 1 << 24;
const SLOTS: u64 = 256;

/// An address for op `number` alone. Consecutive ops are far apart, so that later ones fall
/// between earlier ones, where the engine knows the region to be valid.
fn slot(key: u32, number: usize) -> u64 {
    let region = if key > BOUND { BOUND } else { key };
    regions::addresses(region).start + (1 + number as u64 * 101 % SLOTS) * SLOT_BYTES
}

pub fn receive_segments(number: usize) -> Vec<Sge> {
    let start = slot(BUFFERS, number) + (SLOTS + 1) * SLOT_BYTES;
    let first = if number.is_multiple_of(2) { LONGEST } else { 1000 };
    vec![
        Sge::made_up(start, first, BUFFERS),
        Sge::made_up(start + SLOT_BYTES / 2, LONGEST, BUFFERS),
    ]
}

pub fn extents_of(segments: &[Sge]) -> Extents {
    segments.iter().map(|segment| segment.addresses()).collect()
}

pub fn is_inline(op: &PostedOp) -> bool {
    !op.operation.has_answer() && (1..=MIN_INLINE).contains(&op.length)
}

/// Makes up the op that follows `earlier`.
pub struct Workload<'a> {
    pub random: &'a mut Rng,
    pub scenario: &'a Scenario,
    pub earlier: &'a [PostedOp],
    /// The rkeys of the peer's regions and RMRs that may be used now.
    pub open_keys: Vec<u32>,
    /// The rkeys whose revocation the engine has received.
    pub closed_keys: Vec<u32>,
}

impl Workload<'_> {
    pub fn next(&mut self, kind: OpKind) -> PostedOp {
        let number = self.earlier.len();
        match kind {
            OpKind::Write | OpKind::Rmr => self.transfer(Operation::Write),
            OpKind::WriteImmediate => self.transfer(Operation::WriteImmediate(number as u32)),
            OpKind::Send => self.transfer(Operation::Send),
            OpKind::Read => self.transfer(Operation::Read),
            OpKind::Atomic => self.transfer(Operation::FetchAdd(number as u64)),
            OpKind::ReadBack => self.read_back().unwrap_or_else(|| self.next(OpKind::Write)),
            OpKind::Repeat => self.repeat().unwrap_or_else(|| self.transfer_like_the_last()),
        }
    }

    /// An op with buffers of its own, whose target may overlap that of a recent one.
    pub fn transfer(&mut self, operation: Operation) -> PostedOp {
        let length = match operation {
            Operation::Bind(_) => 0,
            Operation::FetchAdd(_) => 8,
            _ if self.random.u8(0..8) < self.scenario.large_eighths => {
                self.random.u32(STRIPED..LONGEST)
            }
            _ if self.random.bool() => self.random.u32(1..=MIN_INLINE),
            _ => self.random.u32(MIN_INLINE + 1..20_000),
        };
        let number = self.earlier.len();
        let is_ia_rail_only = self.scenario.has_ia_rail_only_regions && self.random.u8(0..3) == 0;
        let key = match self.random.u8(0..8) {
            0 if operation == Operation::Read => READ_ONLY,
            1 if self.scenario.has_ia_rail_only_regions => IA_RAIL_TARGET,
            _ => *self.random.choice(&self.open_keys).unwrap_or(&BOUND),
        };
        let mut remote = Remote { address: slot(key, number), key };
        let mut lkey = if is_ia_rail_only { IA_RAIL_BUFFERS } else { BUFFERS };
        let mut start = slot(lkey, number);
        let shift = self.random.u64(0..u64::from(STRIPED / 2));
        match self.recent().filter(|_| self.random.u8(0..3) == 0) {
            Some(other)
                if (other.is_write() || is_read_back(&other)) && !operation.has_answer() =>
            {
                remote = Remote { address: other.remote.address + shift, key: other.remote.key };
            }
            Some(other) if is_plain_read(&other) && operation == Operation::Read => {
                lkey = other.segments[0].key();
                start = other.segments[0].addresses().start + shift;
            }
            _ => {}
        }
        let segments = self.segments(start, length, lkey, operation);
        self.op(operation, segments, remote)
    }

    fn transfer_like_the_last(&mut self) -> PostedOp {
        let is_read = self.earlier.last().is_some_and(|op| op.operation == Operation::Read);
        self.transfer(if is_read { Operation::Read } else { Operation::Write })
    }

    /// Up to four SGEs, with gaps between them. Some are empty.
    fn segments(&mut self, start: u64, length: u32, key: u32, operation: Operation) -> Vec<Sge> {
        let count = match operation {
            Operation::Bind(_) => return Vec::new(),
            Operation::FetchAdd(_) => 1,
            _ => [1, 1, 1, 2, 4][self.random.usize(0..5)],
        };
        let mut left = length;
        let mut address = start;
        let mut segments = Vec::new();
        for index in 1..=count {
            let part = if index == count { left } else { self.random.u32(0..=left) };
            segments.push(Sge::made_up(address, part, key));
            address += u64::from(part) + 4096;
            left -= part;
        }
        segments
    }

    fn op(&mut self, operation: Operation, segments: Vec<Sge>, remote: Remote) -> PostedOp {
        let number = self.earlier.len();
        let length = segments.iter().map(|segment| segment.length()).sum();
        let has_remote = !operation.is_send() && length > 0;
        let remote = if has_remote { remote } else { Remote::default() };
        let local = extents_of(&segments);
        let far = if operation.is_send() {
            let messages = self.earlier.iter().filter(|op| op.operation.fills_a_receive());
            memory::slice(&extents_of(&receive_segments(messages.count())), 0..length)
        } else {
            extents_of(&[Sge::made_up(remote.address, length, remote.key)])
        };
        let (source, target) = if operation.has_answer() { (far, local) } else { (local, far) };
        // A read that is replayed after its RMR was closed would fail, as on one path.
        let is_invalidation = matches!(operation, Operation::SendInvalidate(_));
        let signalled = if self.scenario.signals_last_only {
            // The work queue signals some of its own accord.
            number + 1 == self.scenario.ops || number % 32 == 31
        } else {
            number % 4 == 3 || self.random.bool()
        };
        PostedOp {
            operation,
            segments,
            remote,
            length,
            signalled,
            fenced: is_invalidation || (self.scenario.has_fences && self.random.u8(0..4) == 0),
            source,
            target,
            original: number,
            flaw: None,
        }
    }

    /// One of the last few ops, if its rkey may still be used.
    fn recent(&mut self) -> Option<PostedOp> {
        let back = [1, 1, 2, 3][self.random.usize(0..4)];
        let op = &self.earlier[self.earlier.len().checked_sub(back)?];
        let key = op.remote.key;
        let is_usable = self.open_keys.contains(&key) || [BOUND, IA_RAIL_TARGET].contains(&key);
        (is_usable && op.flaw.is_none()).then(|| op.clone())
    }

    fn read_back(&mut self) -> Option<PostedOp> {
        let write = self.recent().filter(PostedOp::is_write)?;
        let start = slot(BUFFERS, self.earlier.len());
        // A longer read also covers bytes that later writes are about to change.
        let length = write.length + self.random.u32(0..2) * self.random.u32(0..STRIPED);
        let segments = self.segments(start, length, BUFFERS, Operation::Read);
        Some(PostedOp { source: Vec::new(), ..self.op(Operation::Read, segments, write.remote) })
    }

    fn repeat(&mut self) -> Option<PostedOp> {
        let is_plain = |op: &PostedOp| op.operation == Operation::Write || is_plain_read(op);
        let model = self.recent().filter(|op| is_plain(op) && !is_inline(op))?;
        // The repeated op may carry the new data, which an op between the two could then overwrite.
        let is_crossed = self.earlier[model.original..]
            .iter()
            .any(|op| op.original != model.original && memory::overlap(&op.target, &model.target));
        let op = self.op(model.operation, model.segments, model.remote);
        (!is_crossed).then_some(PostedOp { original: model.original, ..op })
    }

    /// An op that a device has to refuse, and that resembles those that it could overtake.
    pub fn flawed(&mut self) -> PostedOp {
        let good = self.transfer_like_the_last();
        let operation = good.operation;
        // Nothing checks the lkey of an inline payload.
        let length = good.length.max(MIN_INLINE + 1);
        let excess = self.random.u64(1..=MIN_INLINE.into());
        let past_the_end = |key| regions::addresses(key).end + excess - u64::from(length);
        let number = self.earlier.len();
        let mut local = Sge::made_up(slot(BUFFERS, number), length, BUFFERS);
        let mut remote = Remote { address: slot(good.remote.key, number), key: good.remote.key };
        let mut status = Status::RemoteAccess;
        match (self.random.u8(0..8), self.random.choice(&self.closed_keys)) {
            (0..4, Some(&key)) => remote = Remote { address: slot(key, number), key },
            (0, _) => remote.key = WRONG_KEY,
            (1 | 4, _) if TARGETS.contains(&remote.key) => {
                remote.address = past_the_end(remote.key)
            }
            (2 | 5, _) if operation == Operation::Write => {
                remote = Remote { address: slot(READ_ONLY, number), key: READ_ONLY };
            }
            (2 | 5, _) => {
                local = Sge::made_up(slot(READ_ONLY, number) + SLOT_BYTES / 2, length, READ_ONLY);
                status = Status::LocalProtection;
            }
            _ => {
                local = Sge::made_up(past_the_end(BUFFERS), length, BUFFERS);
                status = Status::LocalProtection;
            }
        }
        PostedOp { flaw: Some(status), ..self.op(operation, vec![local], remote) }
    }
}

fn is_read_back(op: &PostedOp) -> bool {
    op.operation == Operation::Read && op.source.is_empty()
}

fn is_plain_read(op: &PostedOp) -> bool {
    op.operation == Operation::Read && !op.source.is_empty()
}
