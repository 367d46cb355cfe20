//! Decides whether a large op is striped, and cuts its chunks so that it finishes as soon as the
//! paths' rates allow. See "Data transfer" in `docs/protocol.md`.

use super::{
    Engine, Flow, Guard, Io,
    path::{MIN_CHUNK, Part, WorkRequest},
    rail_pair::RailPair,
    schedule::{Carrier, Fit},
    speed::{MIN_PIECE, Plan, Share},
};
use std::{ops::Range, time::Duration};

/// A longer op is always cut into chunks, so that a path that joins or recovers meanwhile can take
/// some.
const LONGEST_WHOLE: u32 = 4 << 20;
/// The most work that the primary path is given in whole large ops, beyond two of them.
const WHOLE_BACKLOG: Duration = Duration::from_millis(30);
const PAGE: u32 = 4096;
/// A repeated chunk stays on its path unless that would finish it this many times as late as the
/// others finish theirs.
const TOLERANCE: f64 = 1.1;

/// A shorter op is not striped at the first use of its rkey. Programs that register for each message
/// would pay for a query and a revocation each time.
const LONGEST_FIRST_USE: u32 = 512 << 10;

/// A part of an op's body that is ready to be posted.
pub(super) struct Chunk {
    pub carrier: Carrier,
    pub range: Range<u32>,
}

impl Engine {
    /// Whether an op would finish sooner in chunks than whole on the primary path. Striping costs a
    /// round trip before the chunks, and one for the tail.
    pub(super) fn is_worth_striping(&mut self, io: &impl Io, index: usize, primary: usize) -> bool {
        let op = &self.ops[index];
        let (length, flow) = (op.length, Flow::of(op.operation));
        // Chunks leave room for the paths that are about to be up.
        let is_joining = |pair: &RailPair| !pair.has_been_up && pair.failed_joins == 0;
        if !self.config.measures
            || (io.now() < self.first_join_limit() && self.rail_pairs.iter().any(is_joining))
        {
            return true;
        }
        if length < LONGEST_FIRST_USE && self.is_first_use(index, primary) {
            return false;
        }
        self.recall_findings(io, flow);
        let trusted = (0..self.paths.len()).filter(|&path| self.is_trusted(&self.paths[path]));
        let idle =
            |path| Share { path, rate: self.striped_rate(&self.paths[path], flow), backlog: 0.0 };
        let whole = self.pair_of(&self.paths[primary]).speed(flow).whole.get();
        let whole = f64::from(length) / whole.unwrap_or(0.0).max(idle(primary).rate);
        let overhead = 2.0 * self.round_trip.mean.as_secs_f64();
        length > LONGEST_WHOLE
            || Plan::new(trusted.map(idle).collect(), length).is_some_and(|plan| {
                plan.shares.iter().any(|share| share.path != primary)
                    && plan.finish + overhead < whole
            })
    }

    /// Whether striping `ops[index]` would take a query for an rkey that no earlier op has used.
    fn is_first_use(&mut self, index: usize, primary: usize) -> bool {
        let (key, number) = (self.ops[index].remote.key, self.first_op + index as u64);
        self.paths[primary].peer_rail == 0
            && self.peer_region(index).is_none()
            && self.peer_keys.is_first_use(key, number)
    }

    /// Whether the primary path has enough work for now. A large op that waits can still be striped,
    /// should another path come up or prove useful.
    pub(super) fn has_backlog(&self, primary: usize, flow: Flow) -> bool {
        let path = &self.paths[primary];
        let rate = self.pair_of(path).speed(flow).whole.get().unwrap_or(0.0);
        path.bytes_outstanding as f64 > rate * WHOLE_BACKLOG.as_secs_f64()
            && path.wrs.iter().filter(|wr| wr.is_timed()).nth(1).is_some()
    }

    /// A path's rate, and when it will have finished its work. Work that is overdue is expected to
    /// take as long again.
    fn share(&self, now: Duration, index: usize, flow: Flow) -> Share {
        let path = &self.paths[index];
        let rate = self.striped_rate(path, flow);
        let oldest = path.wrs.iter().find(|wr| wr.is_timed()).filter(|_| self.config.measures);
        let elapsed = oldest.map_or(Duration::ZERO, |wr| now - wr.posted.max(path.last_completion));
        let backlog = (path.bytes_outstanding as f64 / rate - elapsed.as_secs_f64()).abs();
        Share { path: index, rate, backlog }
    }

    /// Cuts the next chunk from the front of `range` and chooses its path. `None` if it has to
    /// wait.
    ///
    /// Only a QP orders two transfers of the same bytes. So while a chunk of an earlier op to the
    /// same range is outstanding, the same bytes either follow it on its QP or wait for it.
    pub(super) fn next_chunk(
        &mut self,
        io: &mut impl Io,
        index: usize,
        range: &Range<u32>,
    ) -> Option<Chunk> {
        let candidates = self.candidates(io, index);
        let op = &self.ops[index];
        let (now, flow) = (io.now(), Flow::of(op.operation));
        let shares = candidates.iter().map(|&(path, _)| self.share(now, path, flow));
        let plan = Plan::new(shares.collect(), op.body.iter().map(|it| it.len() as u32).sum())?;
        let fit_of = |path| candidates.iter().find(|it| it.0 == path).map(|it| it.1);
        let open = |path: usize| {
            let has_window = self.paths[path].bytes_outstanding < self.paths[path].cwnd;
            self.carrier(path, fit_of(path)?).filter(|_| has_window)
        };
        let is_idle = |path: usize| self.paths[path].bytes_outstanding == 0;

        let ahead = self.repeated_chunks(index).find(|(_, bytes)| bytes.contains(&range.start));
        let (carrier, size) = if let Some((path, bytes)) = ahead {
            // Wait for the earlier chunk if another path is idle for want of these bytes, or they
            // would stay on their old path for ever.
            let size = bytes.end - range.start;
            let is_late = self.share(now, path, flow).finish(size) > TOLERANCE * plan.finish;
            if is_late && plan.shares.iter().any(|other| other.path != path && is_idle(other.path))
            {
                return None;
            }
            (open(path)?, size)
        } else {
            let takers =
                plan.shares.iter().filter(|it| plan.quota(it) > 0 && open(it.path).is_some());
            let (path, quota) = match takers.min_by(|a, b| a.backlog.total_cmp(&b.backlog)) {
                Some(share) => (share.path, plan.quota(share)),
                // A peer that is stopped tells no rkeys, but its device serves rail 0.
                None if plan
                    .shares
                    .iter()
                    .any(|share| fit_of(share.path) == Some(Fit::Unknown)) =>
                {
                    let mut paths = candidates.iter().map(|&(path, _)| path);
                    (paths.find(|&path| is_idle(path) && open(path).is_some())?, MIN_CHUNK)
                }
                None => return None,
            };
            let size = self.paths[path].chunk_size(quota).max(MIN_PIECE).next_multiple_of(PAGE);
            let is_last = range.len() as u32 <= size + MIN_PIECE / 2;
            (open(path)?, if is_last { range.len() as u32 } else { size })
        };
        let wanted = range.end.min(range.start + size);
        let end = self
            .repeated_chunks(index)
            .filter(|(other, bytes)| {
                *other != carrier.path && bytes.end > range.start && Guard::RepeatIsCut.is_on()
            })
            .fold(wanted, |end, (_, bytes)| end.min(bytes.start));
        // Each repeat inherits the chunk boundaries of the one before, so without a lower limit
        // chunks would become ever smaller.
        let is_worthwhile = end == wanted || end.saturating_sub(range.start) >= MIN_PIECE;
        is_worthwhile.then_some(Chunk { carrier, range: range.start..end })
    }

    /// The path and the bytes of each unfinished chunk of the ops that this one repeats.
    fn repeated_chunks(&self, index: usize) -> impl Iterator<Item = (usize, &Range<u32>)> {
        let is_repeated = move |wr: &&WorkRequest| {
            let owner = wr.op.map_or(index, |number| (number - self.first_op) as usize);
            Guard::RepeatFollows.is_on()
                && wr.part == Part::Chunk
                && owner < index
                && self.ops[index].repeats(&self.ops[owner])
        };
        self.paths.iter().enumerate().flat_map(move |(number, path)| {
            path.wrs.iter().filter(is_repeated).map(move |wr| (number, &wr.range))
        })
    }
}
