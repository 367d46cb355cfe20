//! Keeps the rkeys of freed regions from being given to new ones. Drivers reuse rkeys, and a peer
//! may still take them for the old region's.

use crate::runtime::{rank, sync::Mutex};
use std::{collections::HashMap, sync::Arc};

/// The index of a PD in its PZ, and an rkey in that PD.
type Key = (usize, u32);

/// A PZ's rkeys that are in quarantine, each with the number of `Quarantine`s that hold it.
#[derive(Clone, Default)]
pub struct QuarantinedKeys(Arc<Mutex<rank::Leaf, HashMap<Key, u32>>>);

/// The rkeys of one freed region. No new MR gets one of them while this is alive.
pub struct Quarantine {
    all: QuarantinedKeys,
    keys: Vec<Key>,
}

impl QuarantinedKeys {
    pub fn contains(&self, domain: usize, rkey: u32) -> bool {
        self.0.lock().contains_key(&(domain, rkey))
    }

    pub fn add(&self, keys: Vec<Key>) -> Arc<Quarantine> {
        let mut counts = self.0.lock();
        for &key in &keys {
            *counts.entry(key).or_default() += 1;
        }
        Arc::new(Quarantine { all: self.clone(), keys })
    }
}

impl Drop for Quarantine {
    fn drop(&mut self) {
        let mut counts = self.all.0.lock();
        for key in &self.keys {
            match counts.get_mut(key) {
                Some(count @ 2..) => *count -= 1,
                _ => _ = counts.remove(key),
            }
        }
    }
}
