//! An op: one operation that the program has posted, and its division into chunks and a tail.

use super::{
    Guard, Io,
    path::{Part, on_rail},
};
use crate::transport::{
    MIN_INLINE, Operation, Remote, Request, SendFlags, SgeList, Status, copy_of,
};
use smallvec::SmallVec;
use std::{ops::Range, time::Duration};

/// The end of a striped write that is posted last, since the peer's program may poll it.
const TAIL_BYTES: u32 = 64;

/// The engine's copy of an inline payload. The program may reuse its buffer as soon as the post
/// returns, so a replay needs the copy.
pub type Inline = SmallVec<[u8; MIN_INLINE as usize]>;

/// How often an op's work requests have failed in a row, and when the first did.
pub struct Failures {
    pub count: usize,
    pub since: Duration,
}

pub struct Op {
    pub(super) id: u64,
    pub(super) operation: Operation,
    pub(super) segments: SgeList,
    pub(super) inline: Option<Inline>,
    pub(super) length: u32,
    pub(super) remote: Remote,
    pub(super) flags: SendFlags,

    /// The sequence number of a control message that the peer must acknowledge before this op is
    /// posted.
    pub(super) awaited_message: Option<u32>,
    pub(super) is_striped: bool,
    /// The op's local segments and remote range are known to lie in regions that allow the access.
    pub(super) is_valid: bool,
    /// A local segment is known to lie in no LMR that allows the access. The op fails once the ops
    /// before it have completed.
    pub(super) is_denied: bool,
    /// The op is being replayed, and so must be signalled: the later ops whose completions would
    /// have retired it may be done already.
    pub(super) is_replay: bool,
    /// The byte ranges that have yet to be posted as chunks. The last entry goes first.
    pub(super) body: Vec<Range<u32>>,
    /// The bytes that have yet to be posted as one ordered work request: the whole of an unstriped
    /// op, or the tail of a striped one.
    pub(super) rest: Option<Range<u32>>,
    /// How many of the op's work requests are outstanding.
    pub(super) wrs: u32,
    /// The op's last work request went on the primary path, so later ordered work may follow it
    /// there without waiting.
    pub(super) is_on_primary: bool,
    /// Set while the op's work requests have been failing with no success in between.
    pub(super) failures: Option<Failures>,
    /// The error status with which the op will complete.
    pub(super) failure: Option<Status>,
}

impl Op {
    #[inline]
    pub fn new(request: &Request<'_>) -> Self {
        Self {
            id: request.id,
            operation: request.operation,
            segments: copy_of(request.segments),
            inline: None,
            length: request.length,
            remote: request.remote,
            flags: request.flags,
            awaited_message: None,
            is_striped: false,
            is_valid: false,
            is_denied: false,
            is_replay: false,
            body: Vec::new(),
            rest: Some(0..request.length),
            wrs: 0,
            is_on_primary: false,
            failures: None,
            failure: None,
        }
    }

    /// Makes the op inline, if `load` can copy its payload.
    #[inline]
    pub fn copy_payload(&mut self, load: impl FnOnce(&mut [u8]) -> bool) {
        let bytes = self.inline.insert(Inline::from_elem(0, self.length as usize));
        if !load(bytes) || Guard::InlinePayload.is_off() {
            self.inline = None;
        }
    }

    pub(super) fn is_posted(&self) -> bool {
        self.rest.is_none() && self.body.is_empty()
    }

    pub(super) fn is_done(&self) -> bool {
        self.is_posted() && self.wrs == 0 && self.failure.is_none()
    }

    pub(super) fn is_signalled(&self) -> bool {
        self.flags.contains(SendFlags::SIGNALLED)
    }

    pub(super) fn has_remote(&self) -> bool {
        !self.operation.is_send() && self.length > 0
    }

    /// The addresses that the op reads or writes at the peer.
    pub(super) fn target(&self) -> Range<u64> {
        self.remote.address..self.remote.address.saturating_add(self.length.into())
    }

    /// Whether every local segment lies in an LMR that allows the access.
    pub(super) fn is_registered(&self, io: &impl Io) -> bool {
        let is_written = self.operation.has_answer();
        let mut used = self.segments.iter().filter(|segment| segment.length() > 0);
        self.inline.is_some() || used.all(|segment| io.is_registered(*segment, is_written))
    }

    pub(super) fn has_local_keys(&self, io: &mut impl Io, rail: u8) -> bool {
        let mut used = self.segments.iter().filter(|segment| segment.length() > 0);
        self.inline.is_some() || used.all(|segment| io.local_key(segment.key(), rail).is_some())
    }

    /// Queues `range` to be replayed, because its work request was lost with its path.
    pub(super) fn redo(&mut self, part: Part, range: Range<u32>) {
        if part == Part::Chunk {
            self.body.push(range);
        } else {
            self.rest = Some(range);
            self.is_on_primary = false;
            self.is_replay = Guard::ReplayIsSignalled.is_on();
        }
    }

    /// Divides what has yet to be posted into a body of chunks and an ordered rest. A read is all
    /// body, a write keeps its tail, and any other op stays whole.
    pub(super) fn stripe(&mut self) {
        self.is_striped = true;
        let Some(Range { start, end }) = self.rest else { return };
        let tail = match self.operation {
            Operation::Read => end,
            Operation::Write if self.inline.is_none() => end.saturating_sub(TAIL_BYTES).max(start),
            _ => start,
        };
        if tail > start {
            self.body.push(start..tail);
        }
        self.rest = (tail < end).then_some(tail..end);
    }

    /// Whether this op and `earlier` have the same local segments and remote address, as in a
    /// benchmark's loop.
    pub(super) fn repeats(&self, earlier: &Self) -> bool {
        self.segments == earlier.segments && self.remote == earlier.remote
    }

    /// Whether this op's chunks may be posted while `earlier` is unfinished. Either their
    /// destinations do not overlap, or this op is a repeat, whose chunks `next_chunk` keeps in
    /// order.
    pub(super) fn may_overtake(&self, earlier: &Self) -> bool {
        let overlap = |a: Range<u64>, b: Range<u64>| a.start < b.end && b.start < a.end;
        let collides = match self.operation {
            Operation::Write => overlap(self.target(), earlier.target()),
            Operation::Read => self
                .segments
                .iter()
                .any(|a| earlier.segments.iter().any(|b| overlap(a.addresses(), b.addresses()))),
            _ => return false,
        };
        let is_copied = self.inline.is_some() || earlier.inline.is_some();
        earlier.is_striped
            && (earlier.operation == self.operation || Guard::SameOperation.is_off())
            && !self.flags.contains(SendFlags::FENCED)
            && !is_copied
            && (self.repeats(earlier) || !collides || Guard::NoOverlap.is_off())
    }

    /// The SGEs for the bytes `range` of the op, with their lkeys on `rail`.
    pub(super) fn cut(&self, io: &mut impl Io, range: &Range<u32>, rail: u8) -> SgeList {
        let mut skip = range.start;
        let mut wanted = range.len() as u32;
        let parts = self.segments.iter().map(|segment| {
            let part = segment.part(skip, wanted);
            skip = skip.saturating_sub(segment.length());
            wanted -= part.length();
            part
        });
        parts.filter(|part| part.length() > 0).map(|part| on_rail(io, part, rail)).collect()
    }
}
