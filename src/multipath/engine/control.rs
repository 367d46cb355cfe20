//! Sends and receives control messages, and sends heartbeats.
//!
//! Each message goes on every control QP until it is acknowledged, and is acted on once and in
//! order. So the rest of the engine never sees one lost, repeated or reordered.

use super::{CONTROL_SENDS, Cause, Engine, Guard, Io, Phase, QpId, Role, Tag, path::Path};
use crate::{
    multipath::wire::{Envelope, Features, Message, Report},
    transport::{ConnectionEvent, Operation, Request},
};
use std::{any::Any, collections::VecDeque, sync::Arc};

/// A value that is kept alive until the peer has acknowledged a message, such as the quarantine of
/// revoked rkeys.
pub type AckGuard = Arc<dyn Any + Send + Sync>;

/// No heartbeat is posted while this many sends are outstanding, so that messages always have room.
const MAX_HEARTBEATS: u32 = CONTROL_SENDS / 2;
/// A large heartbeat fills a packet of the greatest MTU that verbs has.
const LARGE_HEARTBEAT_BYTES: u32 = 4096;
/// No transport has more atomics outstanding on one QP.
const MAX_ANSWERS: usize = 256;
/// Bounds the rkey replies that a peer can leave unacknowledged. It is more than the deepest send
/// queue can cause.
const MAX_UNACKNOWLEDGED: usize = 1 << 18;

/// A message that the peer has yet to acknowledge.
struct Outgoing {
    message: Message,
    _ack_guard: Option<AckGuard>,
}

/// The reliable, ordered stream of control messages that all of a connection's control QPs share.
#[derive(Default)]
pub struct Channel {
    unacknowledged: VecDeque<Outgoing>,
    /// The sequence number of `unacknowledged[0]`.
    first: u32,
    /// How many of the peer's messages have been acted on, and so the next number expected.
    received: u32,
}

impl Channel {
    /// Queues a message for `send_messages` to post, and returns its sequence number.
    pub fn send(&mut self, message: Message) -> u32 {
        self.unacknowledged.push_back(Outgoing { message, _ack_guard: None });
        self.first.wrapping_add(self.unacknowledged.len() as u32 - 1)
    }

    /// The sequence number of the oldest unacknowledged message, with which a new control QP
    /// starts.
    pub fn oldest(&self) -> u32 {
        self.first
    }

    pub fn unacknowledged(&self) -> usize {
        self.unacknowledged.len()
    }

    pub fn release_memory(&mut self) {
        self.unacknowledged.shrink_to_fit();
    }

    pub fn is_acknowledged(&self, number: u32) -> bool {
        number.wrapping_sub(self.first) as usize >= self.unacknowledged.len()
    }
}

impl Engine {
    /// Tells the peer to forget the rkeys of a freed region, and keeps `ack_guard` until it has.
    pub fn revoke(&mut self, key: u32, ack_guard: AckGuard) {
        if !self.is_ending() && (self.laziness.has_exported_rkeys || self.rmrs.has_announced()) {
            let message = Message::RkeyRevoke(key);
            self.channel
                .unacknowledged
                .push_back(Outgoing { message, _ack_guard: Some(ack_guard) });
        }
    }

    pub fn handle_message(&mut self, io: &mut impl Io, qp_id: QpId, bytes: &[u8]) {
        let Some(index) = self.path_with_qp(qp_id).filter(|_| self.phase != Phase::Ending) else {
            return;
        };
        // A message proves that the QP is connected, even if the handshake's RTU was lost.
        if self.role == Role::Passive && !self.paths[index].has_control {
            self.handle_event(io, qp_id, ConnectionEvent::Established(Vec::new()));
        }
        let Some(Envelope { acknowledged, content }) = Envelope::decode(bytes) else {
            return self.end(
                io,
                ConnectionEvent::Broken,
                Cause::Protocol("a peer sent a malformed control message"),
            );
        };
        let channel = &mut self.channel;
        let count = acknowledged.wrapping_sub(channel.first) as usize;
        if count <= channel.unacknowledged.len() {
            channel.unacknowledged.drain(..count);
            channel.first = acknowledged;
        }
        let Some((number, message)) = content else { return };
        if number == channel.received || Guard::MessagesOnce.is_off() {
            channel.received = number.wrapping_add(1);
            self.act_on(io, message);
        }
    }

    fn act_on(&mut self, io: &mut impl Io, message: Message) {
        match message {
            Message::Broken => {
                self.end(io, ConnectionEvent::Broken, Cause::PeerBroke);
                self.finish_break(io);
            }
            _ if self.is_ending() => {}
            Message::PathInfo(id, info) => self.take_path_info(id, info),
            Message::NeedPaths { is_for_good } => self.take_need(io, is_for_good),
            Message::ReleasePaths => self.take_release(io),
            Message::Suspend(id) => self.take_suspend(io, id),
            Message::Spread(rail_pair) => self.take_spread(rail_pair),
            Message::Quiet { path, is_planned } => self.take_quiet(io, path, is_planned),
            Message::Suspect(id) => self.take_suspicion(io, id),
            Message::Hold(id) => self.take_hold(io, id),
            Message::Prefer { rail_pair, is_needed } => {
                self.take_preference(io, rail_pair, is_needed)
            }
            Message::Rail(rail, join_address) => self.take_peer_rail(io, rail, join_address, false),
            Message::Standby(rail, join_address) => {
                self.take_peer_rail(io, rail, join_address, true)
            }
            Message::RailReopened(rail) => self.take_reopened_rail(rail),
            Message::AtomicAnswer(id, value) => {
                if let Some(index) = self.path_with_id(id) {
                    let answers = &mut self.paths[index].peer_answers;
                    answers.drain(..usize::from(answers.len() == MAX_ANSWERS));
                    answers.push_back(value);
                }
            }
            Message::PathUp(id) => {
                if let Some(index) = self.path_with_id(id) {
                    self.paths[index].is_announced = true;
                    self.notify_path_count(io);
                }
            }
            Message::PathLost(id, report) => {
                let index = self.path_with_id(id);
                // The passive side keeps a path that was never announced until a later incarnation
                // comes, which on a lazy connection may be never.
                let is_unused = index.is_none_or(|index| !self.paths[index].is_announced);
                if is_unused && self.is_lazy() && self.role != Role::Passive {
                    self.channel
                        .send(Message::PathLost(id, Report { position: None, receives: 0 }));
                }
                if let Some(index) = index {
                    self.take_report(io, index, report);
                    if self.phase == Phase::Starting {
                        self.notify_path_count(io);
                    }
                }
            }
            Message::SetPrimary(id) if self.role == Role::Passive => self.take_primary(id),
            Message::SetPrimary(_) => {}
            Message::PrimaryReady(path) => {
                if let Some(primary) = &mut self.primary
                    && primary.path == path
                {
                    primary.is_agreed = true;
                }
            }
            Message::RkeyQuery(_) if self.channel.unacknowledged.len() > MAX_UNACKNOWLEDGED => {
                self.end(
                    io,
                    ConnectionEvent::Broken,
                    Cause::Protocol("a peer queries rkeys, and does not acknowledge the replies"),
                );
            }
            Message::RkeyQuery(key) => {
                self.laziness.has_exported_rkeys = true;
                self.channel.send(Message::RkeyReply(key, io.export_rkeys(key)));
            }
            Message::RkeyReply(key, keys) => self.peer_keys.learn(key, self.new_peer_region(keys)),
            Message::RmrRkeys(key, keys) => self.take_rmr_rkeys(io, key, keys),
            Message::RkeyRevoke(_) if Guard::RevokedKeysAreForgotten.is_off() => {}
            Message::RkeyRevoke(key) => {
                self.rmrs.forget(key);
                self.peer_keys.forget(key);
                if Guard::DirectForgetsKeys.is_on() {
                    self.direct.rkeys.clear();
                }
            }
        }
    }

    pub(super) fn send_messages(&mut self, io: &mut impl Io) {
        let channel = &self.channel;
        for path in self.paths.iter_mut().filter(|path| path.has_control) {
            let Some(qp_id) = path.control else { continue };
            if path.next_message.wrapping_sub(channel.first) as usize > channel.unacknowledged.len()
            {
                path.next_message = channel.first;
            }
            while path.control_sends < CONTROL_SENDS {
                let next = channel
                    .unacknowledged
                    .get(path.next_message.wrapping_sub(channel.first) as usize);
                let content = next.map(|next| (path.next_message, next.message));
                let envelope = Envelope { acknowledged: channel.received, content };
                let is_news = content.is_some() || path.acknowledged != Some(channel.received);
                path.has_refused_message = is_news && !io.post_message(qp_id, &envelope.encode());
                if !is_news || path.has_refused_message {
                    break;
                }
                path.next_message = path.next_message.wrapping_add(content.is_some().into());
                path.count_control_send(io);
                path.acknowledged = Some(channel.received);
            }
        }
        // A refused message is posted again after each check, until a heartbeat is refused too.
        if self.paths.iter().any(|path| path.has_refused_message) {
            self.start_watching(io);
        }
    }

    /// Posts an RDMA write of no bytes on the control QP of each path that `is_meant`. On verbs, the
    /// peer's device acknowledges it even while the peer's process is stopped.
    pub(super) fn send_heartbeats<I: Io>(
        &mut self,
        io: &mut I,
        is_meant: impl Fn(&Self, &I, &Path) -> bool,
    ) {
        // A device is already retrying what is outstanding, and on Soft-RoCE each post restarts its
        // timer. The TCP transport checks for a timeout only at a post.
        let limit = if self.config.times_data_qps { 1 } else { MAX_HEARTBEATS };
        for index in (0..self.paths.len()).rev() {
            let path = &self.paths[index];
            let has_room = path.has_control && path.control_sends < limit;
            if let Some(qp_id) = path.control.filter(|_| has_room && is_meant(self, io, path)) {
                let path = &mut self.paths[index];
                path.count_control_send(io);
                if !io.post(qp_id, &Request::drain_wr(Tag::ControlSend.id(qp_id)), None) {
                    self.lose_control_qp(io, index, "a heartbeat was refused");
                }
            }
        }
    }

    /// Tries large packets on a path's control QP, in both directions, and returns whether it has.
    /// If the rail drops them, that QP soon fails, and the data QP is none the worse.
    pub(super) fn send_large_heartbeats(&mut self, io: &mut impl Io, index: usize) -> bool {
        let path = &mut self.paths[index];
        let has_room = path.control_sends < MAX_HEARTBEATS;
        let has_buffer = self.peer_features.contains(Features::TRIALS);
        let Some(qp_id) = path.control.filter(|_| has_room && has_buffer) else { return false };
        let (id, buffer) = (Tag::ControlSend.id(qp_id), path.peer_probe_address);
        [Operation::Write, Operation::Read].into_iter().all(|operation| {
            let is_posted =
                io.post_probe(qp_id, id, operation, LARGE_HEARTBEAT_BYTES, buffer, true);
            path.control_sends += u32::from(is_posted);
            is_posted
        })
    }
}
