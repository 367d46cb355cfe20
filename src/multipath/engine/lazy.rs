//! Keeps a lazy connection to one QP until it needs more, and gives its further paths back when
//! they have long been idle. See "Lazy connections" in `docs/protocol.md`.
//!
//! While a connection wants one path, it joins no other and drains those that it has. The primary
//! path is then *suspended*: its control QP is closed. Either side can ask for all paths again.

use super::{Engine, Guard, Io, Phase, Role, path::Path};
use crate::multipath::wire::{Features, Message, PathId};
use std::{mem, time::Duration};

/// Small requests count as a large transfer if they carry `STREAM_BYTES` in each of this many
/// heartbeat intervals in a row.
const STREAM_BEATS: u32 = 5;
const STREAM_BYTES: u64 = 128 << 10;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    OnePath,
    /// The connection needs all its paths. `is_told` once the peer has been sent `NeedPaths`, or has
    /// sent it.
    AllPaths { is_told: bool },
    /// The active side has sent the `ReleasePaths` with this sequence number.
    Proposed(u32),
}

#[derive(Default)]
pub(super) struct Laziness {
    state: State,
    /// When this side last needed the further paths.
    last_need: Option<Duration>,
    /// The active side has sent `Suspend` since it last needed the paths. The passive side has yet to
    /// answer one.
    is_suspend_asked: bool,
    /// The sequence number of the passive side's last `Suspend`, which is acknowledged only on the
    /// next control QP.
    suspend_answer: Option<u32>,
    /// The peer may know rkeys of this side's regions.
    pub has_exported_rkeys: bool,
    /// The bytes of the connection at the last beat, and how many beats in a row have added enough.
    bytes: u64,
    stream_beats: u32,
}

impl Engine {
    pub fn is_lazy(&self) -> bool {
        self.peer_features
            .contains(Features::LAZY_PATHS | Features::DRAINS | Features::RAIL_UPDATES)
    }

    pub(super) fn wants_one_path(&self) -> bool {
        self.is_lazy() && self.laziness.state == State::OnePath
    }

    /// Whether the active side gives `path` back. That between the IAs' own rails stays if the primary
    /// path is on other devices: a peer that is stopped could not join it again for an atomic.
    pub(super) fn is_surplus(&self, path: &Path) -> bool {
        let takes_all = |primary: &Path| {
            self.config.rails[usize::from(primary.rail)].is_on_own_device
                && primary.peer_info.is_some_and(|info| info.takes_atomics)
        };
        self.wants_one_path()
            && self.role != Role::Passive
            && !path.holds_receives
            && (!self.pair_of(path).is_own()
                || self.primary_index().is_some_and(|it| takes_all(&self.paths[it])))
    }

    /// Whether a control message that matters is unacknowledged.
    pub(super) fn has_news_for_peer(&self) -> bool {
        let has_answer =
            self.laziness.suspend_answer.is_some_and(|it| !self.channel.is_acknowledged(it));
        self.channel.unacknowledged() > usize::from(has_answer)
    }

    /// Notes that the connection needs all its paths now. The passive side may not know yet that it
    /// is lazy.
    pub(super) fn need_paths(&mut self, io: &impl Io) {
        self.laziness.last_need = Some(io.now());
        self.want_all_paths(false);
    }

    fn want_all_paths(&mut self, is_told: bool) {
        if !matches!(self.laziness.state, State::AllPaths { .. }) {
            self.laziness.state = State::AllPaths { is_told };
            self.laziness.is_suspend_asked = false;
            if self.is_lazy() {
                for pair in &mut self.rail_pairs {
                    pair.pause = Duration::ZERO;
                }
            }
        }
    }

    /// Takes a prompt from the passive side, which has no control QP on which to send `NeedPaths`.
    pub fn handle_prompt(&mut self, io: &mut impl Io) {
        if self.is_lazy() {
            self.need_paths(io);
            self.check_paths(io);
        }
    }

    pub(super) fn take_need(&mut self, io: &impl Io, is_for_good: bool) {
        if self.role != Role::Passive {
            self.laziness.last_need = Some(io.now());
        }
        self.want_all_paths(true);
        if is_for_good {
            self.config.features.remove(Features::LAZY_PATHS);
            self.peer_features.remove(Features::LAZY_PATHS);
            self.start_watching(io);
        }
    }

    /// When an idle connection gets work, acts on what it has so far ignored.
    pub(super) fn resume_work(&mut self, io: &mut impl Io) {
        if self.wants_one_path()
            && let Some(rail) = self.primary_index().map(|index| self.paths[index].rail)
            && !self.config.rails[usize::from(rail)].is_running
        {
            self.handle_rail_down(io, rail, false);
        }
    }

    /// At each beat, joins the paths of a connection whose small requests could go faster on another rail.
    pub(super) fn review_load(&mut self, io: &impl Io) {
        let bytes =
            self.rail_pairs.iter().map(|it| it.traffic.bytes_out + it.traffic.bytes_in).sum();
        let laziness = &mut self.laziness;
        let is_busy = bytes - mem::replace(&mut laziness.bytes, bytes) >= STREAM_BYTES;
        laziness.stream_beats = if is_busy { laziness.stream_beats.saturating_add(1) } else { 0 };
        if laziness.stream_beats >= STREAM_BEATS || (self.watch.is_working && self.is_displaced()) {
            self.need_paths(io);
        }
    }

    /// Whether the primary path alone will not do.
    fn needs_all_paths(&self) -> bool {
        let is_enough = |path: &Path| {
            let needs_control =
                path.is_suspended && self.has_news_for_peer() && Guard::MessagesResume.is_on();
            !(needs_control
                || path.loss.is_some()
                || path.holds_back_receives
                || self.is_withdrawn(path))
        };
        self.awaits_path
            || !self.primary_index().is_some_and(|index| is_enough(&self.paths[index]))
            || self.ops.iter().skip(self.cursor).any(|op| op.is_striped)
    }

    /// When the active side proposes to give the paths back.
    pub(super) fn release_due(&self) -> Option<Duration> {
        let has_all = matches!(self.laziness.state, State::AllPaths { .. });
        (self.is_lazy() && has_all && self.role != Role::Passive && self.phase == Phase::Running)
            .then_some(self.laziness.last_need? + self.config.idle_timeout)
    }

    pub(super) fn propose_release(&mut self, io: &mut impl Io) {
        // A move of the primary path puts that off.
        self.review_primary(io);
        if self.needs_all_paths() || self.has_news_for_peer() {
            self.need_paths(io);
        } else if self.release_due().is_some_and(|due| due <= io.now()) {
            self.laziness.state = State::Proposed(self.channel.send(Message::ReleasePaths));
        }
    }

    /// The passive side objects with `NeedPaths` if it has lately needed the paths itself.
    pub(super) fn take_release(&mut self, io: &impl Io) {
        let is_recent = |time| io.now() < time + self.config.idle_timeout;
        if self.role == Role::Passive {
            self.laziness.state = match self.laziness.last_need.is_some_and(is_recent) {
                true => State::AllPaths { is_told: false },
                false => State::OnePath,
            };
        }
    }

    /// Joins the paths if the connection needs them, and otherwise takes the next step towards one QP.
    pub(super) fn settle_laziness(&mut self, io: &mut impl Io) {
        if !self.is_lazy() || self.phase != Phase::Running {
            return;
        }
        if self.cannot_prompt() && self.paths.iter().any(|path| path.has_control) {
            self.channel.send(Message::NeedPaths { is_for_good: true });
            return self.take_need(io, true);
        }
        if !matches!(self.laziness.state, State::AllPaths { .. }) && self.needs_all_paths() {
            self.need_paths(io);
        }
        match self.laziness.state {
            State::AllPaths { is_told: false } => {
                self.laziness.state = State::AllPaths { is_told: true };
                self.channel.send(Message::NeedPaths { is_for_good: false });
            }
            State::Proposed(number) if self.channel.is_acknowledged(number) => {
                self.laziness.state = State::OnePath;
                // Giving paths back is not losing them.
                self.has_had_several &= self.is_degraded;
                self.suspend(io);
            }
            State::OnePath => self.suspend(io),
            _ => {}
        }
    }

    /// Sends `Suspend`, as a request or as the answer to one. Off the IAs' own rails, the control QP
    /// stays, since it brings the rkeys.
    fn suspend(&mut self, io: &impl Io) {
        // With no heartbeats, only a keepalive shows that the peer's host has died.
        if let Some(path) = self.primary_index().map(|index| &mut self.paths[index]) {
            path.has_keepalive =
                path.has_keepalive || path.data.is_some_and(|it| io.enable_keepalive(it));
        }
        let is_passive = self.role == Role::Passive;
        let [path] = &self.paths[..] else { return };
        if self.laziness.is_suspend_asked != is_passive
            || !path.is_healthy()
            || path.drain.is_some()
            || !self.pair_of(path).is_own()
            || self.peer_keys.awaits_reply()
            || (is_passive && (self.has_news_for_peer() || !self.can_prompt()))
        {
            return;
        }
        if Guard::SuspendForgetsKeys.is_on() {
            self.peer_keys = Default::default();
        }
        self.laziness.is_suspend_asked = !is_passive;
        let number = self.channel.send(Message::Suspend(path.id));
        if is_passive {
            log::debug!("the connection from {} is suspended", self.peer_host());
            self.laziness.suspend_answer = Some(number);
            self.paths[0].is_suspended = Guard::SuspendIsNoLoss.is_on();
            self.release_memory();
        }
    }

    pub(super) fn take_suspend(&mut self, io: &mut impl Io, id: PathId) {
        self.laziness.has_exported_rkeys = false;
        if self.role == Role::Passive {
            self.laziness.is_suspend_asked = self.wants_one_path();
        } else if let Some(path) = self.path_with_id(id).map(|index| &mut self.paths[index])
            && path.is_healthy()
        {
            path.close_control(io);
            path.is_suspended = true;
            self.release_memory();
            log::debug!("the connection to {} is suspended", self.peer_host());
        }
    }
}
