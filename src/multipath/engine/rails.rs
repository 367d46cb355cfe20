//! Follows the changes of both sides' rails: those that appear, return, move to a new device or are
//! withdrawn. It also pairs them.

use super::{
    Engine, Io, Role,
    joining::UNKNOWN,
    rail_pair::{LocalRail, RailPair, pair_rails},
};
use crate::multipath::{
    MAX_RAILS,
    wire::{Features, JoinAddress, Message},
};
use std::time::Duration;

impl Engine {
    /// Takes this side's rails, after one has appeared, returned, changed or been withdrawn. A
    /// rail keeps its number, and the PZ's regions are registered on each.
    pub fn set_rails(&mut self, io: &mut impl Io, mut rails: Vec<LocalRail>) {
        let has_updates = self.peer_features.contains(Features::RAIL_UPDATES);
        // An earlier release would never ask for the rkeys of a new rail.
        if !has_updates && !self.peer_rails.is_empty() {
            rails.truncate(self.config.rails.len());
        }
        // Nor would it forget those of a rail's former device.
        let may_have_rkeys = self.laziness.has_exported_rkeys || self.rmrs.has_announced();
        if !has_updates && (may_have_rkeys || !self.peer_rails.is_empty()) {
            for (now, before) in rails.iter_mut().zip(&self.config.rails) {
                if now.generation != before.generation {
                    *now = LocalRail { is_running: false, is_withdrawn: true, ..before.clone() };
                }
            }
        }
        let before = std::mem::replace(&mut self.config.rails, rails);
        for rail in 0..self.config.rails.len() {
            let now = &self.config.rails[rail];
            if before.get(rail) == Some(now) || self.is_ending() {
                continue;
            }
            let listeners = |rail: &LocalRail| (rail.join_address(), rail.standby_address());
            let is_news = match self.wants_one_path() {
                true => before.get(rail).map(listeners) != Some(listeners(now)),
                false => now.is_running || now.is_withdrawn,
            };
            if has_updates && before.get(rail).is_some_and(|old| old.generation != now.generation) {
                self.channel.send(Message::RailReopened(rail as u8));
            }
            if has_updates && is_news {
                self.channel.send(Message::Rail(rail as u8, now.join_address()));
                self.tell_if_standby(rail);
            }
            let now = &self.config.rails[rail];
            for pair in self.rail_pairs.iter_mut().filter(|pair| usize::from(pair.rail) == rail) {
                pair.pause = Duration::ZERO;
            }
            if before.get(rail).is_some_and(|old| old.interface.address != now.interface.address) {
                self.need_paths(io);
                self.handle_rail_down(io, rail as u8, false);
            }
        }
        self.add_pairs(io);
    }

    /// Gives the peer the listener of a rail that is withdrawn but works, for when no other does.
    pub(super) fn tell_if_standby(&mut self, rail: usize) {
        if let Some(listener) = self.config.rails[rail].standby_address()
            && self.peer_features.contains(Features::STANDBY_RAILS)
            && (self.role == Role::Passive || self.is_lazy())
        {
            self.channel.send(Message::Standby(rail as u8, listener));
        }
    }

    pub fn rails(&self) -> &[LocalRail] {
        &self.config.rails
    }

    /// Forgets the rkeys of a rail of the peer's, since on its new device they may name other MRs.
    pub(super) fn take_reopened_rail(&mut self, rail: u8) {
        self.peer_keys.forget_replies();
        self.rmrs.forget_rail(rail);
        self.direct.rkeys.clear();
    }

    pub(super) fn take_peer_rail(
        &mut self,
        io: &mut impl Io,
        rail: u8,
        join_address: JoinAddress,
        is_standby: bool,
    ) {
        // A reply from before the peer had this rail lacks its rkey.
        self.peer_keys.forget_replies();
        if self.role == Role::Passive && !self.is_lazy() {
            return;
        }
        let index = usize::from(rail);
        self.peer_rails.resize(self.peer_rails.len().max(index + 1), UNKNOWN);
        self.peer_rails[index] = join_address;
        self.peer_standby_rails[index] = is_standby;
        if self.role == Role::Passive {
            return;
        }
        for pair in self.rail_pairs.iter_mut().filter(|pair| pair.peer_rail == rail) {
            pair.is_withdrawn_by_peer = join_address.qualifier == 0 || is_standby;
            if join_address.qualifier != 0 {
                pair.join_address = join_address;
            }
            pair.pause = Duration::ZERO;
        }
        self.add_pairs(io);
    }

    /// On the active side, adds the pairs that the two sides' rails now make.
    pub(super) fn add_pairs(&mut self, io: &mut impl Io) {
        let Some(&own) = self.peer_rails.first().filter(|_| self.role != Role::Passive) else {
            return;
        };
        let mut peer_rails = self.peer_rails.clone();
        // The program may have reached rail 0 at another address than the peer knows it by.
        peer_rails[0].address = self
            .rail_pairs
            .iter()
            .find(|pair| pair.is_own())
            .map_or(own, |it| it.join_address)
            .address;
        for (rail, peer_rail) in
            pair_rails(&self.config.rails, &peer_rails, |it| io.is_own_address(it))
        {
            let rails = (rail as u8, peer_rail as u8);
            if self.rail_pairs.len() < MAX_RAILS
                && peer_rails[peer_rail].qualifier != 0
                && !self.config.rails[rail].is_absent()
                && self.rail_pairs.iter().all(|pair| (pair.rail, pair.peer_rail) != rails)
            {
                self.rail_pairs.push(RailPair {
                    is_withdrawn_by_peer: self.peer_standby_rails[peer_rail],
                    ..RailPair::new(rails.0, rails.1, peer_rails[peer_rail])
                });
            }
        }
        self.share_addresses(io);
    }

    pub(super) fn share_addresses(&self, io: &mut impl Io) {
        let known = self.rail_pairs.iter().filter(|pair| pair.is_known());
        io.learn_addresses(&known.map(|pair| pair.join_address.address).collect::<Vec<_>>());
    }
}
