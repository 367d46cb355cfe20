//! The program's receives, which are posted on the primary path and kept to be posted again on the
//! next.

use super::{Engine, Io, Phase, path::PathState};
use crate::{multipath::wire::Features, transport::Sge};

pub(super) struct Receive {
    pub id: u64,
    segments: Segments,
}

/// The SGEs of a receive. Nearly all have one, and an endpoint may hold thousands.
enum Segments {
    One(Sge),
    Several(Box<[Sge]>),
}

impl Receive {
    #[inline(always)]
    fn new(id: u64, segments: &[Sge]) -> Self {
        let segments = match *segments {
            [only] => Segments::One(only),
            _ => Segments::Several(segments.into()),
        };
        Self { id, segments }
    }

    fn segments(&self) -> &[Sge] {
        match &self.segments {
            Segments::One(only) => std::slice::from_ref(only),
            Segments::Several(all) => all,
        }
    }

    /// Whether `rail` can do as much with the receive as rail 0.
    pub fn has_keys(&self, io: &mut impl Io, rail: u8) -> bool {
        self.segments()
            .iter()
            .map(|segment| segment.key())
            .all(|key| io.local_key(key, rail).is_some() || io.local_key(key, 0).is_none())
    }
}

impl Engine {
    /// The index of the live path that holds the program's receives.
    #[inline]
    pub(super) fn receive_holder(&self) -> Option<usize> {
        self.paths.iter().position(|path| path.holds_receives && path.state == PathState::Live)
    }

    /// The data QPs of the paths that are or were the primary path.
    #[cfg(test)]
    pub fn primary_qps(&self) -> impl Iterator<Item = super::QpId> {
        self.paths.iter().filter(|path| path.holds_receives).filter_map(|path| path.data)
    }

    /// Queues a receive, and posts it if a live path holds the receives. Returns whether it was
    /// posted; if not, the caller must call `advance`.
    #[inline(always)]
    pub fn post_receive(&mut self, io: &mut impl Io, id: u64, segments: &[Sge]) -> bool {
        if self.receives.len() == self.receives.capacity() {
            self.account();
            self.receives.reserve(self.receives.len().max(16));
        }
        self.receives.push_back(Receive::new(id, segments));
        let Some(index) = self.receive_holder() else { return false };
        if self.paths[index].rail != 0 && self.holds_back(io, index, self.receives.len() - 1) {
            return false;
        }
        let is_posted = self.paths[index].post_receive(io, id, segments);
        if !is_posted {
            self.lose_path(io, index, "a receive was refused");
        }
        is_posted
    }

    /// Posts every receive to a path that has just come to hold them.
    pub(super) fn post_receives(&mut self, io: &mut impl Io, index: usize) {
        for number in 0..self.receives.len() {
            if self.paths[index].rail != 0 && self.holds_back(io, index, number) {
                return;
            }
            let receive = &self.receives[number];
            if !self.paths[index].post_receive(io, receive.id, receive.segments()) {
                return self.lose_path(io, index, "a receive was refused");
            }
        }
    }

    /// Whether `receives[number]` has to wait until the primary path is back on rail 0. A message
    /// for it gets RNR NAKs meanwhile.
    #[inline(never)]
    fn holds_back(&mut self, io: &mut impl Io, index: usize, number: usize) -> bool {
        let rail = self.paths[index].rail;
        // A connection starts off rail 0 only with a peer that has drains, which it may not know yet.
        let can_return = self.phase == Phase::Starting || self.can_return_from(index);
        if can_return && !self.receives[number].has_keys(io, rail) {
            self.paths[index].holds_back_receives = true;
        }
        self.paths[index].holds_back_receives
    }

    /// Whether the primary path could be moved from `paths[index]` to the IAs' own rails.
    pub(super) fn can_return_from(&self, index: usize) -> bool {
        self.peer_features.contains(Features::DRAINS) && !self.pair_of(&self.paths[index]).is_own()
    }
}
