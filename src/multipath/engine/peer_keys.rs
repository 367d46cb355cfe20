//! What the peer's regions are called on each of its rails.

use super::peer_region::PeerRegion;
use crate::multipath::wire::RailKeys;
use std::collections::HashMap;

/// More than the deepest queue can be asking for.
const MOST: usize = 1 << 17;

/// By the key that the program knows. `None` has been asked for.
#[derive(Default)]
pub struct PeerKeys(HashMap<u32, Option<PeerRegion>>);

impl PeerKeys {
    #[inline]
    pub fn get(&self, key: u32) -> Option<&RailKeys> {
        if self.0.is_empty() { None } else { Some(&self.0.get(&key)?.as_ref()?.keys) }
    }

    pub fn region(&mut self, key: u32) -> Option<&mut PeerRegion> {
        self.0.get_mut(&key)?.as_mut()
    }

    /// `ask` is called if the peer has yet to be asked.
    pub fn get_or_ask(&mut self, key: u32, ask: impl FnOnce()) -> Option<&RailKeys> {
        if self.0.len() >= MOST && !self.0.contains_key(&key) {
            // They are asked for again when they are needed.
            self.0.retain(|_, known| known.is_none());
        }
        let known = self.0.entry(key).or_insert_with(|| {
            ask();
            None
        });
        Some(&known.as_ref()?.keys)
    }

    /// An answer that nobody has asked for is dropped.
    pub fn learn(&mut self, key: u32, keys: RailKeys) {
        self.0.entry(key).and_modify(|known| *known = Some(PeerRegion::new(keys)));
    }

    /// A question that is under way will be answered for whatever has the key now.
    pub fn forget(&mut self, key: u32) {
        if self.get(key).is_some() {
            self.0.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_are_forgotten_at_the_limit_and_questions_are_kept() {
        let (mut keys, mut questions) = (PeerKeys::default(), 0);
        keys.get_or_ask(0, || questions += 1);
        for key in 1..3 * MOST as u32 {
            keys.learn(!key, [Some(1); 8]);
            assert_eq!(keys.get_or_ask(key, || questions += 1), None);
            keys.learn(key, [Some(key); 8]);
            assert_eq!(keys.get_or_ask(key, || questions += 1), Some(&[Some(key); 8]));
            assert!(keys.0.len() <= MOST);
        }
        assert_eq!((questions, keys.get(1)), (3 * MOST, None));
        keys.learn(0, [Some(7); 8]);
        assert_eq!(keys.get(0), Some(&[Some(7); 8]));
    }
}
