//! The contents of memory. A byte is known by the op that it was filled for, so a transfer of
//! any size costs a few words.

use std::{collections::BTreeMap, ops::Range};

/// Consecutive bytes of one op's payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// `None` for bytes that belong to no op: untouched, or overwritten by the program.
    pub op: Option<usize>,
    /// Where the first byte is in that payload.
    pub offset: u32,
    pub length: u32,
}

impl Run {
    pub fn whole(op: Option<usize>, length: u32) -> Self {
        Self { op, offset: 0, length }
    }

    pub fn end(self) -> u32 {
        self.offset + self.length
    }

    fn part(self, skip: u32, length: u32) -> Self {
        Self { op: self.op, offset: self.offset + skip, length }
    }

    /// As real bytes, for a payload that the engine copies.
    pub fn to_bytes(runs: &[Self]) -> impl Iterator<Item = u8> {
        let byte = |run: &Self| run.op.map_or(0, |op| u8::try_from(op + 1).unwrap());
        runs.iter().flat_map(move |run| std::iter::repeat_n(byte(run), run.length as usize))
    }

    pub fn from_bytes(bytes: &[u8]) -> Vec<Self> {
        let mut runs: Vec<Self> = Vec::new();
        for same in bytes.chunk_by(|a, b| a == b) {
            let offset = runs.last().map_or(0, |last| last.end());
            let op = usize::from(same[0]).checked_sub(1);
            runs.push(Self { op, offset, length: same.len() as u32 });
        }
        runs
    }
}

/// Address ranges that hold one payload, in order.
pub type Extents = Vec<Range<u64>>;

/// The addresses of bytes `part` of the payload in `extents`.
pub fn slice(extents: &[Range<u64>], part: Range<u32>) -> Extents {
    let mut position = 0;
    let mut parts = Vec::new();
    for extent in extents {
        let next = position + extent.end - extent.start;
        let start = position.max(part.start.into());
        let end = next.min(part.end.into());
        if start < end {
            parts.push(extent.start + start - position..extent.start + end - position);
        }
        position = next;
    }
    parts
}

pub fn overlap(a: &[Range<u64>], b: &[Range<u64>]) -> bool {
    a.iter().any(|a| b.iter().any(|b| a.start < b.end && b.start < a.end))
}

/// Bytes at an address, or on their way to it.
#[derive(Clone, Copy)]
pub struct Placement {
    pub address: u64,
    pub run: Run,
}

impl Placement {
    pub fn addresses(self) -> Range<u64> {
        self.address..self.address + u64::from(self.run.length)
    }
}

/// Where each byte of `payload` goes in `extents`.
pub fn scatter(payload: &[Run], extents: &[Range<u64>]) -> Vec<Placement> {
    let mut position = 0;
    let mut placements = Vec::new();
    for run in payload {
        let mut skip = 0;
        for extent in slice(extents, position..position + run.length) {
            let length = (extent.end - extent.start) as u32;
            placements.push(Placement { address: extent.start, run: run.part(skip, length) });
            skip += length;
        }
        position += run.length;
    }
    placements
}

/// Runs by their address. They never overlap.
#[derive(Default)]
pub struct Memory(BTreeMap<u64, Run>);

impl Memory {
    pub fn store(&mut self, placement: Placement) {
        let addresses = placement.addresses();
        self.split_at(addresses.start);
        self.split_at(addresses.end);
        while let Some((&address, _)) = self.0.range(addresses.clone()).next() {
            self.0.remove(&address);
        }
        self.0.insert(addresses.start, placement.run);
    }

    pub fn fill(&mut self, extents: &[Range<u64>], payload: &[Run]) {
        for placement in scatter(payload, extents) {
            self.store(placement);
        }
    }

    pub fn load(&mut self, extents: &[Range<u64>]) -> Vec<Run> {
        let mut runs = Vec::new();
        for extent in extents {
            self.split_at(extent.start);
            self.split_at(extent.end);
            let mut reached = extent.start;
            for (&address, &run) in self.0.range(extent.clone()) {
                runs.push(Run::whole(None, (address - reached) as u32));
                runs.push(run);
                reached = address + u64::from(run.length);
            }
            runs.push(Run::whole(None, (extent.end - reached) as u32));
        }
        runs.retain(|run| run.length > 0);
        runs
    }

    fn split_at(&mut self, address: u64) {
        if let Some((&start, run)) = self.0.range_mut(..address).next_back()
            && address - start < run.length.into()
        {
            let kept = (address - start) as u32;
            let rest = run.part(kept, run.length - kept);
            run.length = kept;
            self.0.insert(address, rest);
        }
    }
}
