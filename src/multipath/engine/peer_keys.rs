//! A cache of the rkeys that the peer's regions have on each of its rails, filled by rkey queries.

use super::{Guard, peer_region::PeerRegion};
use crate::memory::RailKeys;
use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
};

/// The size at which the cache drops its replies. It is more than the deepest send queue can be
/// waiting for.
const MAX_ENTRIES: usize = 1 << 17;
/// How many first uses are remembered. Drivers may give out an rkey again after 256 others.
const FIRST_USES: usize = 128;

struct Query {
    /// The number of the first op that was posted after the query.
    next_op: u64,
    reply: Option<PeerRegion>,
}

#[derive(Default)]
pub struct PeerKeys {
    /// With their replies, by the rkey that the program knows.
    queries: HashMap<u32, Query>,
    /// The latest rkeys given to `is_first_use`, each with the number of its first op.
    first_uses: VecDeque<(u32, u64)>,
}

impl PeerKeys {
    pub fn get(&self, key: u32) -> Option<&RailKeys> {
        Some(&self.queries.get(&key)?.reply.as_ref()?.keys)
    }

    pub fn region(&mut self, key: u32) -> Option<&mut PeerRegion> {
        self.queries.get_mut(&key)?.reply.as_mut()
    }

    /// The rkeys for op number `ops.start`, where `ops.end` is the number of the next op to be
    /// posted. Calls `ask` if a query has to be sent.
    pub fn get_or_ask(
        &mut self,
        key: u32,
        ops: Range<u64>,
        ask: impl FnOnce(),
    ) -> Option<&RailKeys> {
        // Drivers reuse rkeys, and nothing revokes a reply that an rkey names no region. So that
        // reply holds only for ops that were posted before the query.
        if self.get(key) == Some(&RailKeys::default())
            && self.queries[&key].next_op <= ops.start
            && Guard::RefusalIsForgotten.is_on()
        {
            self.queries.remove(&key);
        }
        if self.queries.len() >= MAX_ENTRIES && !self.queries.contains_key(&key) {
            self.forget_replies();
        }
        let query = self.queries.entry(key).or_insert_with(|| {
            ask();
            Query { next_op: ops.end, reply: None }
        });
        Some(&query.reply.as_ref()?.keys)
    }

    /// Whether op `number` is the first of late to name an rkey.
    pub fn is_first_use(&mut self, key: u32, number: u64) -> bool {
        if let Some(&(_, first)) = self.first_uses.iter().find(|it| it.0 == key) {
            return first == number;
        }
        self.first_uses.truncate(FIRST_USES - 1);
        self.first_uses.push_front((key, number));
        true
    }

    pub fn awaits_reply(&self) -> bool {
        self.queries.values().any(|query| query.reply.is_none())
    }

    /// Drops every reply. Its rkey is queried again when it is needed.
    pub fn forget_replies(&mut self) {
        self.queries.retain(|_, query| query.reply.is_none());
    }

    /// Stores a reply. One that answers no query is dropped.
    pub fn learn(&mut self, key: u32, region: PeerRegion) {
        if let Some(query) = self.queries.get_mut(&key) {
            query.reply = Some(region);
        }
    }

    /// Drops a revoked rkey. A query that is still open stays, since its reply will describe
    /// whichever region has the rkey now.
    pub fn forget(&mut self, key: u32) {
        if self.get(key).is_some() {
            self.queries.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_holds_only_for_ops_that_were_posted_before_the_query() {
        let mut keys = PeerKeys::default();
        let mut queries = 0;
        keys.get_or_ask(7, 0..2, || queries += 1);
        assert_eq!(keys.get_or_ask(7, 2..3, || queries += 1), None);
        keys.learn(7, PeerRegion::new(RailKeys::default(), 0));
        assert_eq!(keys.get_or_ask(7, 1..3, || queries += 1), Some(&RailKeys::default()));
        assert_eq!(queries, 1);
        assert_eq!(keys.get_or_ask(7, 2..3, || queries += 1), None);
        assert_eq!(queries, 2);
    }

    #[test]
    fn an_rkey_counts_as_used_before_until_many_others_have_come() {
        let mut keys = PeerKeys::default();
        assert!(keys.is_first_use(0, 5) && keys.is_first_use(0, 5) && !keys.is_first_use(0, 6));
        assert!((1..=FIRST_USES as u32).all(|key| keys.is_first_use(key, 7)));
        assert!(keys.is_first_use(0, 8));
    }

    #[test]
    fn replies_are_dropped_at_the_limit_and_open_queries_are_kept() {
        let mut keys = PeerKeys::default();
        let mut queries = 0;
        keys.get_or_ask(0, 0..1, || queries += 1);
        for key in 1..3 * MAX_ENTRIES as u32 {
            keys.learn(!key, PeerRegion::new([Some(1); 8], 0));
            assert_eq!(keys.get_or_ask(key, 0..1, || queries += 1), None);
            keys.learn(key, PeerRegion::new([Some(key); 8], 0));
            assert_eq!(keys.get_or_ask(key, 0..1, || queries += 1), Some(&[Some(key); 8]));
            assert!(keys.queries.len() <= MAX_ENTRIES);
        }
        assert_eq!((queries, keys.get(1)), (3 * MAX_ENTRIES, None));
        keys.learn(0, PeerRegion::new([Some(7); 8], 0));
        assert_eq!(keys.get(0), Some(&[Some(7); 8]));
    }
}
