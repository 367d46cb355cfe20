//! How the passive side of a lazy connection asks for paths without a control QP: with a *prompt*, a
//! connection request that the active side answers by joining. See "Lazy connections" in
//! `docs/protocol.md`.

use super::{
    Cause, Engine, Guard, Io, Phase, QpId, Role, joining::CONNECT_TIMEOUT, rail_pair::pair_rails,
};
use crate::{
    multipath::wire::{BROKEN_REJECT, JoinAddress, PROMPT_ANSWER, QpRole},
    transport::ConnectionEvent,
};
use std::{net::IpAddr, time::Duration};

/// How long a test prompt waits for its answer, and an answered prompt for the joins. The peer may be
/// setting up thousands of connections.
const LONG_TIMEOUT: Duration = Duration::from_secs(10);

struct Prompt {
    qp_id: QpId,
    address: IpAddr,
    /// A worker has sent it. Until then its round cannot end.
    is_sent: bool,
}

#[derive(Default)]
pub(super) struct Prompts {
    open: Vec<Prompt>,
    /// The open prompt only finds out whether prompts get through.
    is_test: bool,
    /// Whether prompts get through, once that is known.
    get_through: Option<bool>,
    /// A prompt of the latest round has been answered, so the peer is joining.
    is_answered: bool,
    /// How many prompts have been refused in a row while this side had no path.
    refusals: u32,
    /// When the latest prompt was sent.
    last_sent: Duration,
    /// The rounds of prompts since this side last had a control QP.
    rounds: u32,
}

impl Engine {
    /// Whether a firewall or a NAT keeps this side's prompts from the peer. The connection then stops
    /// being lazy.
    pub(super) fn cannot_prompt(&self) -> bool {
        self.prompts.get_through == Some(false)
    }

    pub(super) fn can_prompt(&self) -> bool {
        self.prompts.get_through == Some(true)
    }

    fn has_to_prompt(&self) -> bool {
        self.role == Role::Passive
            && self.is_lazy()
            && self.phase == Phase::Running
            && !self.wants_one_path()
            && !self.paths.iter().any(|path| path.has_control)
            && Guard::PassiveSidePrompts.is_on()
    }

    /// When the open prompts are given up, and the next round is made.
    pub(super) fn prompts_due(&self) -> Option<Duration> {
        let prompts = &self.prompts;
        let timeout = match self.has_to_prompt() {
            true if prompts.rounds == 0 => return Some(Duration::ZERO),
            true if prompts.is_answered => LONG_TIMEOUT,
            true => CONNECT_TIMEOUT,
            false if prompts.is_test => LONG_TIMEOUT,
            false => return None,
        };
        prompts.open.iter().all(|prompt| prompt.is_sent).then_some(prompts.last_sent + timeout)
    }

    pub(super) fn expire_prompts(&mut self, io: &mut impl Io) {
        if !self.has_to_prompt() {
            self.prompts.get_through = Some(false);
            return self.close_prompts(io);
        }
        self.close_prompts(io);
        // While the primary path works, a prompt on its rails is enough.
        let is_working = self.primary_index().map(|index| &self.paths[index]).is_some_and(|path| {
            path.loss.is_none() && !path.is_silent_for(self.config.heartbeat_interval)
        });
        let most = if is_working && self.prompts.rounds == 0 { 1 } else { usize::MAX };
        self.prompts.rounds += 1;
        self.prompts.is_answered = false;
        self.prompts.last_sent = io.now();
        let pairs = pair_rails(&self.config.rails, &self.peer_rails, |it| io.is_own_address(it));
        for (rail, peer_rail) in pairs.into_iter().take(most) {
            if let Some(&to) = self.peer_rails.get(peer_rail).filter(|to| to.qualifier != 0) {
                self.prompt(io, rail as u8, to, QpRole::Prompt);
            }
        }
    }

    /// Ends the prompts that a control QP has made needless, and makes a test prompt if this IA has not
    /// yet reached the peer's host.
    pub(super) fn settle_prompts(&mut self, io: &mut impl Io) {
        if self.role != Role::Passive || !self.is_lazy() || self.has_to_prompt() {
            return;
        }
        if std::mem::take(&mut self.prompts.rounds) > 0 {
            self.close_prompts(io);
        }
        let first = &self.rail_pairs[0];
        let address = first.join_address.address;
        if self.prompts.get_through.is_some() || self.prompts.is_test {
            return;
        }
        match self.peer_rails.get(usize::from(first.peer_rail)) {
            Some(to) if to.address.is_unspecified() => {}
            // Behind a NAT, the peer's own address may be another host's here.
            Some(to) if to.address != address || to.qualifier == 0 => {
                self.prompts.get_through = Some(false)
            }
            Some(_) if io.takes_prompts(address) => self.prompts.get_through = Some(true),
            Some(&to) => {
                self.prompts.is_test = true;
                self.prompt(io, first.rail, to, QpRole::TestPrompt);
            }
            None => {}
        }
    }

    fn prompt(&mut self, io: &mut impl Io, rail: u8, to: JoinAddress, role: QpRole) {
        let qp_id = io.start_prompt(rail, to, role);
        self.prompts.open.push(Prompt { qp_id, address: to.address, is_sent: false });
    }

    pub(super) fn close_prompts(&mut self, io: &mut impl Io) {
        self.prompts.is_test = false;
        for prompt in std::mem::take(&mut self.prompts.open) {
            io.close(prompt.qp_id);
        }
    }

    pub(super) fn note_prompt_sent(&mut self, io: &impl Io, qp_id: QpId) {
        if let Some(prompt) = self.prompts.open.iter_mut().find(|prompt| prompt.qp_id == qp_id) {
            prompt.is_sent = true;
            self.prompts.last_sent = io.now();
        }
    }

    /// Takes the event of a QP that belongs to no path. Any event ends a prompt.
    pub(super) fn take_prompt_event(
        &mut self,
        io: &mut impl Io,
        qp_id: QpId,
        event: ConnectionEvent,
    ) {
        let Some(index) = self.prompts.open.iter().position(|prompt| prompt.qp_id == qp_id) else {
            return;
        };
        let prompt = self.prompts.open.remove(index);
        io.close(qp_id);
        // A transport may pad the private data of a reject.
        let says = |reason: &[u8]| matches!(&event, ConnectionEvent::Rejected(data) if data.starts_with(reason));
        let is_answered = says(&PROMPT_ANSWER);
        if std::mem::take(&mut self.prompts.is_test) {
            self.prompts.get_through = Some(is_answered);
        }
        self.prompts.is_answered |= is_answered;
        match event {
            _ if is_answered => {
                self.prompts.refusals = 0;
                io.note_prompt_answered(prompt.address);
            }
            _ if says(&BROKEN_REJECT) => self.end(io, ConnectionEvent::Broken, Cause::PeerBroke),
            // As with joins, a refusal may be a firewall's while a data QP is open or was reset.
            ConnectionEvent::Rejected(_) | ConnectionEvent::Refused
                if !self.paths.iter().any(|path| path.is_in_use() || path.peer_close.is_some()) =>
            {
                self.prompts.refusals += 1;
                if self.prompts.refusals > self.peer_rails.len() as u32 {
                    self.follow_peer(io, ConnectionEvent::Disconnected, Cause::PeerForgot);
                }
            }
            _ => {}
        }
    }
}
