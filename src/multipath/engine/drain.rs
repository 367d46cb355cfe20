//! Gives up a path whose data QP may still work, once both sides can recover all that they have
//! posted to it. See "Draining a path" in `docs/protocol.md`.
//!
//! The same steps serve a path that is suspect, a primary path that is to move, a rail that is
//! withdrawn, and a path that is given back. All but the first are *planned*.

use super::{
    Engine, Guard, Io,
    path::{Drain, Path, PathState},
    rail_pair::RailPair,
};
use crate::multipath::wire::{Features, Message, PathId};
use std::time::Duration;

/// How long a planned drain waits for work that it could also replay.
const PATIENCE: Duration = Duration::from_millis(50);
/// A drain that has waited this long behind a message is called off. The message may need a receive
/// that the peer's program posts only after work that the drain holds up.
const RNR_LIMIT: Duration = Duration::from_millis(200);
/// The pause before a drain that was called off is tried again.
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// A send of this many bytes is one packet, and so cannot be cut short.
const SMALLEST_MTU: usize = 256;

impl Engine {
    /// Whether the peer keeps work on its QP while this side cannot report what has landed.
    pub fn peer_holds_doubtful_work(&self) -> bool {
        self.peer_features.contains(Features::DRAINS)
    }

    /// Whether all that this side has posted to `path` could be replayed or settled if its data QP
    /// were quiesced now.
    pub(super) fn is_recoverable(&self, path: &Path) -> bool {
        let peer = path.peer_info.unwrap_or_default().traits;
        path.wrs.iter().all(|wr| match wr.operation.is_atomic() {
            true => (peer.can_report && peer.keeps_answers) || Guard::AtomicsAreHeld.is_off(),
            false if wr.operation.is_send() => {
                !peer.loses_cut_receives || wr.range.len() <= SMALLEST_MTU
            }
            false => {
                peer.can_report
                    || wr.fills_a_receive()
                    || wr.can_repeat()
                    || Guard::WatchedWritesAreHeld.is_off()
            }
        })
    }

    /// Whether a path other than `paths[index]` could take over from it.
    fn has_successor(&self, index: usize) -> bool {
        let leaving = &self.paths[index];
        // A withdrawn path that works is better than a demoted one, which may fail again.
        let is_good_enough = |path: &Path| match leaving.loss {
            Some(_) => true,
            None if self.is_withdrawn(leaving) => self.is_trusted(path),
            None => !self.is_withdrawn(path),
        };
        let can_succeed = |(other, path): (usize, &Path)| {
            other != index
                && path.is_healthy()
                && path.drain.is_none()
                && (!leaving.holds_receives || self.can_be_primary(path))
                && is_good_enough(path)
        };
        self.paths.iter().enumerate().any(can_succeed)
    }

    pub(super) fn is_withdrawn(&self, path: &Path) -> bool {
        self.is_pair_withdrawn(self.pair_of(path))
    }

    pub(super) fn is_pair_withdrawn(&self, pair: &RailPair) -> bool {
        self.config.rails[usize::from(pair.rail)].is_withdrawn || pair.is_withdrawn_by_peer
    }

    /// Whether a path is the only one that some of the program's work can take.
    fn is_needed(&self, path: &Path) -> bool {
        self.pair_of(path).is_own() && (self.has_awaited_own_rail || self.preference.needs_own_rail)
    }

    fn is_unwanted(&self, path: &Path) -> bool {
        self.is_surplus(path) || (self.is_withdrawn(path) && !self.is_needed(path))
    }

    /// Stops posting to a path.
    pub(super) fn start_drain(&mut self, io: &impl Io, index: usize, is_planned: bool) {
        self.adopt_direct();
        let since = io.now();
        let drain = Drain { is_planned, since, is_quiet: false, peer_is_quiet: false };
        self.paths[index].drain.get_or_insert(drain);
        self.paths[index].trial = None;
    }

    /// Starts the drains that are due, and takes each a step further.
    pub(super) fn settle_drains(&mut self, io: &mut impl Io) {
        for index in 0..self.paths.len() {
            let path = &self.paths[index];
            if self.is_ending() || !path.is_in_use() {
                continue;
            }
            if path.drain.is_none()
                && self.peer_features.contains(Features::DRAINS)
                && (path.loss.is_some() || (path.is_joined && self.is_unwanted(path)))
                && self.has_successor(index)
                && path.next_drain <= io.now()
            {
                self.ask_for_drain(io, index);
            }
            if let Some(drain) = self.paths[index].drain {
                self.advance_drain(io, index, drain);
            }
        }
    }

    /// Drains a suspect path only once the peer has shown that it runs. A stopped peer would never
    /// answer `Quiet`, while its device still serves the data QP.
    fn ask_for_drain(&mut self, io: &impl Io, index: usize) {
        let path = &mut self.paths[index];
        let is_planned = path.loss.is_none();
        if !is_planned {
            let number =
                *path.suspicion.get_or_insert_with(|| self.channel.send(Message::Suspect(path.id)));
            if !self.channel.is_acknowledged(number) {
                return;
            }
        }
        self.start_drain(io, index, is_planned);
    }

    pub(super) fn take_suspicion(&mut self, io: &mut impl Io, id: PathId) {
        let Some(index) = self.path_with_id(id) else { return };
        // The peer has had the reply to its join, even if this side has not seen the RTU.
        self.paths[index].is_joined = true;
        // Work that a planned drain would wait for may now never end.
        if let Some(drain) = &mut self.paths[index].drain {
            drain.is_planned = false;
        }
        self.suspect_path(io, index, "the peer has lost it");
        self.confirm_loss(io, index);
        if self.paths[index].is_in_use() && self.has_successor(index) {
            self.start_drain(io, index, false);
        }
    }

    /// Quiesces the paths that have been held for `reconnect_timeout`, since their reports may yet
    /// show that nothing is in doubt. Returns whether there were any.
    pub(super) fn give_up_held_paths(&mut self, io: &mut impl Io) -> bool {
        let is_held = |&index: &usize| {
            let path = &self.paths[index];
            path.is_in_use() && path.loss.is_some() && self.has_successor(index)
        };
        let held: Vec<_> = (0..self.paths.len()).filter(is_held).collect();
        for &index in &held {
            self.lose_path(io, index, "it has not returned in time");
        }
        !held.is_empty()
    }

    fn advance_drain(&mut self, io: &mut impl Io, index: usize, drain: Drain) {
        let now = io.now();
        let path = &self.paths[index];
        let is_recoverable = self.is_recoverable(path);
        let is_patient = drain.is_planned && now < drain.since + PATIENCE && !path.wrs.is_empty();
        if !drain.is_quiet && (is_patient || !is_recoverable) {
            if !is_recoverable && self.drain_limit(path).is_some_and(|limit| limit <= now) {
                return self.call_off_drain(io, index);
            }
            return self.elicit_completion(io, index);
        }
        if drain.peer_is_quiet || Guard::PeerIsAsked.is_off() {
            self.lose_path(io, index, "it has been drained");
        } else if !drain.is_quiet {
            self.channel.send(Message::Quiet { path: path.id, is_planned: drain.is_planned });
            self.paths[index].drain = Some(Drain { is_quiet: true, ..drain });
        }
    }

    /// When a drain that waits for work which cannot be recovered is called off. Without a limit it
    /// waits for the rail as long as a plain connection would.
    fn drain_limit(&self, path: &Path) -> Option<Duration> {
        let drain = path.drain?;
        let may_be_rnr = path.wrs.iter().any(|wr| wr.fills_a_receive());
        let rnr_limit = may_be_rnr.then(|| drain.since.max(path.last_completion) + RNR_LIMIT);
        let planned_limit =
            drain.is_planned.then(|| drain.since + self.config.reconnect_timeout / 4);
        rnr_limit.into_iter().chain(planned_limit).min()
    }

    /// When `settle_drains` may have something to do for `path` though nothing else has happened.
    pub(super) fn drain_deadline(&self, path: &Path) -> Option<Duration> {
        let drain = path.drain.filter(|drain| !drain.is_quiet && path.state == PathState::Live)?;
        match self.is_recoverable(path) {
            true => Some(drain.since + PATIENCE),
            false => self.drain_limit(path),
        }
    }

    /// Puts a path back in use, and tells the peer if that is waiting.
    fn call_off_drain(&mut self, io: &mut impl Io, index: usize) {
        let path = &mut self.paths[index];
        if path.drain.take().is_some_and(|drain| drain.peer_is_quiet) {
            self.channel.send(Message::Hold(path.id));
        }
        path.next_drain = io.now() + RETRY_PAUSE;
        if !path.has_control {
            self.suspect_path(io, index, "its control QP has failed");
        }
    }

    pub(super) fn take_quiet(&mut self, io: &mut impl Io, id: PathId, is_planned: bool) {
        let Some(index) = self.path_with_id(id) else { return };
        self.paths[index].is_joined = true;
        if !is_planned {
            self.take_suspicion(io, id);
        }
        let path = &self.paths[index];
        if !path.is_in_use() {
            return self.lose_path(io, index, "the peer has lost it");
        }
        if is_planned
            && path.drain.is_none()
            && (self.is_move_futile(index) || self.must_stay_on(io, index))
        {
            self.channel.send(Message::Hold(id));
            return;
        }
        self.start_drain(io, index, is_planned);
        if let Some(drain) = &mut self.paths[index].drain {
            drain.peer_is_quiet = true;
        }
    }

    pub(super) fn take_hold(&mut self, io: &mut impl Io, id: PathId) {
        if let Some(index) = self.path_with_id(id)
            && self.paths[index].drain.is_some_and(|drain| drain.is_quiet)
        {
            self.call_off_drain(io, index);
        }
    }
}
