//! A small direct-mapped cache of translated lkeys or rkeys, so that a post off rail 0 takes no
//! further lock and computes no hash.

const ENTRIES: usize = 32;

#[derive(Clone, Copy)]
struct Entry {
    /// The key that the program knows. A value above `u32::MAX` marks an empty entry.
    key: u64,
    translated: u32,
}

pub struct KeyCache([Entry; ENTRIES]);

impl Default for KeyCache {
    fn default() -> Self {
        Self([Entry { key: u64::MAX, translated: 0 }; ENTRIES])
    }
}

impl KeyCache {
    /// The translation of `key`, from `look_up` if it is not in the cache.
    #[inline(always)]
    pub fn get_or_insert(
        &mut self,
        key: u32,
        look_up: impl FnOnce() -> Option<u32>,
    ) -> Option<u32> {
        // Fibonacci hashing: drivers differ in which bits of a key they count in.
        let entry = &mut self.0[(key.wrapping_mul(0x9E37_79B1) >> (32 - ENTRIES.ilog2())) as usize];
        if entry.key != u64::from(key) {
            fill(entry, key, look_up)?;
        }
        Some(entry.translated)
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }
}

#[cold]
#[inline(never)]
fn fill(entry: &mut Entry, key: u32, look_up: impl FnOnce() -> Option<u32>) -> Option<()> {
    *entry = Entry { key: key.into(), translated: look_up()? };
    Some(())
}
