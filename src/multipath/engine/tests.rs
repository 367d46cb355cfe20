//! Tests of rules that the simulation does not reach: they need gigabytes, a peer that reports
//! wrongly, or one exact order of joins.

use super::{Cause, Engine, Op, QpId, Tag, path::PathState};
use crate::{
    multipath::{
        null_io::{NullIo, new_engine},
        wire::{
            Envelope, Features, Join, JoinAddress, JoinReply, Message, PathId, PathInfo, QpRole,
            Report, Terms,
        },
    },
    queue::Direction,
    transport::{Completion, ConnectionEvent, Operation, Remote, Request, SendFlags, Sge, Status},
};
use std::{
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

const PEER: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
const FIRST_DATA: QpId = 0;
const FIRST_CONTROL: QpId = 1;
const SECOND: PathId = PathId { rail_pair: 1, incarnation: 1 };
const RKEY: u32 = 7;
const EAGER: Features = Features::all().difference(Features::LAZY_PATHS);

fn control_join(path: PathId) -> Join {
    Join {
        token: [0; 16],
        path,
        qp_role: QpRole::Control,
        rail: path.rail_pair,
        probe_address: Remote::default(),
        features: Features::empty(),
    }
}

fn request(operation: Operation, segments: &[Sge], address: u64) -> Request<'_> {
    Request {
        operation,
        segments,
        length: segments.iter().map(|segment| segment.length()).sum(),
        remote: Remote { address, key: RKEY },
        ..Request::drain_wr(0)
    }
}

/// An engine that has accepted a connection, and the control QP of its first path.
struct PassiveSide {
    engine: Engine,
    io: NullIo,
    posted: u64,
    messages: u32,
}

impl PassiveSide {
    /// Its peer is of an earlier release.
    fn new() -> Self {
        Self::with(Features::empty())
    }

    fn with(features: Features) -> Self {
        Self::with_established(features, &[FIRST_DATA, FIRST_CONTROL])
    }

    fn with_established(features: Features, qp_ids: &[QpId]) -> Self {
        let mut engine = new_engine();
        let mut io = NullIo::default();
        let join = Join { features, ..control_join(PathId::FIRST) };
        engine.become_passive(&io, PEER);
        assert!(engine.admits(&mut io, &join, 0, PEER));
        engine.add_qp(&mut io, &join, FIRST_CONTROL);
        engine.handle_join_sent(&io, FIRST_CONTROL);
        for &qp_id in qp_ids {
            engine.handle_event(&mut io, qp_id, ConnectionEvent::Established(Vec::new()));
        }
        Self { engine, io, posted: 0, messages: 0 }
    }

    fn post(&mut self, operation: Operation, address: u64, length: u32) {
        let segments = [Sge::made_up(address, length, 1)];
        let request = Request { id: self.posted, ..request(operation, &segments, address) };
        self.posted += 1;
        self.engine.add_request(&mut self.io, &request, false);
        self.io.advance(&mut self.engine);
    }

    fn hear(&mut self, message: Message) {
        let envelope = Envelope { acknowledged: 0, content: Some((self.messages, message)) };
        self.messages += 1;
        let control = self.engine.paths.iter().find_map(|path| path.control).unwrap();
        self.engine.handle_message(&mut self.io, control, &envelope.encode());
        self.io.advance(&mut self.engine);
    }

    fn complete(&mut self, tag: Tag, status: Status) {
        let completion = Completion { id: tag.id(FIRST_DATA), status, ..Completion::default() };
        self.engine.handle_completion(&mut self.io, &completion);
        self.io.advance(&mut self.engine);
    }

    /// Brings up a path on rail 1.
    fn add_path(&mut self) {
        self.accept_path();
        self.hear(Message::PathUp(SECOND));
        self.hear(Message::PathInfo(SECOND, PathInfo::default()));
    }

    /// Accepts both QPs of a path on rail 1, which the peer has yet to announce.
    fn accept_path(&mut self) {
        for (qp_role, qp_id) in [(QpRole::Control, 2), (QpRole::Data, 3)] {
            let join =
                Join { qp_role, features: self.engine.peer_features, ..control_join(SECOND) };
            assert!(self.admits(join, 1));
            self.engine.add_qp(&mut self.io, &join, qp_id);
            self.engine.handle_join_sent(&self.io, qp_id);
            self.engine.handle_event(&mut self.io, qp_id, ConnectionEvent::Established(Vec::new()));
        }
    }

    /// Lets time pass, in which every control QP answers and no data QP does.
    fn wait(&mut self, millis: u32) {
        self.wait_with_answers_on(&[0, 1], millis);
    }

    fn wait_with_answers_on(&mut self, rails: &[u8], millis: u32) {
        for _ in 0..millis / 10 {
            self.io.now += Duration::from_millis(10);
            self.engine.handle_timeout(&mut self.io);
            self.io.advance(&mut self.engine);
            let paths = self.engine.paths.iter().filter(|path| rails.contains(&path.rail));
            let sends: Vec<_> = paths
                .flat_map(|path| (0..path.control_sends).filter_map(|_| path.control))
                .collect();
            for qp_id in sends {
                let answer = Completion { id: Tag::ControlSend.id(qp_id), ..Completion::default() };
                self.engine.handle_completion(&mut self.io, &answer);
            }
        }
    }

    /// Has the peer acknowledge every message.
    fn acknowledge(&mut self) {
        let acknowledged = self.engine.channel.unacknowledged() as u32;
        let envelope = Envelope { acknowledged, content: None };
        self.engine.handle_message(&mut self.io, FIRST_CONTROL, &envelope.encode());
        self.io.advance(&mut self.engine);
    }

    fn has_sent(&self, message: Message) -> bool {
        self.io.messages.contains(&message)
    }

    fn admits(&mut self, join: Join, rail: u8) -> bool {
        self.engine.admits(&mut self.io, &join, rail, PEER)
    }
}

#[test]
fn a_qp_holds_fewer_packets_than_there_are_psns() {
    let mut passive = PassiveSide::new();
    for _ in 0..8 {
        passive.post(Operation::Send, 0, 1 << 30);
    }
    let smallest_mtu = 256;
    assert!((1..1 << 23).contains(&(passive.engine.paths[0].bytes_outstanding / smallest_mtu)));
}

#[test]
fn a_psn_that_disagrees_with_the_filled_receives_is_not_believed() {
    for (receives, cause) in [(1, None), (0, Some(Cause::InDoubt))] {
        let mut passive = PassiveSide::new();
        passive.post(Operation::Send, 0, 100);
        // To `NullIo`, this position says that every request has run.
        passive.hear(Message::PathLost(PathId::FIRST, Report { position: Some(0), receives }));
        for tag in [Tag::WorkRequest(0), Tag::DrainWr, Tag::DrainWr] {
            passive.complete(tag, Status::Flushed);
        }
        assert_eq!(passive.engine.cause, cause);
    }
}

#[test]
fn a_join_replaces_only_earlier_incarnations() {
    let mut passive = PassiveSide::new();
    let join = |incarnation| control_join(PathId { rail_pair: 1, incarnation });
    let is_live = |passive: &PassiveSide, incarnation| {
        let index = passive.engine.path_with_id(PathId { rail_pair: 1, incarnation });
        index.is_some_and(|index| passive.engine.paths[index].state == PathState::Live)
    };
    assert!(passive.admits(join(2), 1));
    assert!(!passive.admits(join(1), 1));
    assert!(is_live(&passive, 2));
    assert!(passive.admits(join(3), 1));
    assert!(!is_live(&passive, 2));
    assert!(!passive.admits(join(2), 1));
}

#[test]
fn a_path_takes_one_data_qp_and_only_on_its_own_rail() {
    let mut passive = PassiveSide::new();
    let control = control_join(PathId { rail_pair: 1, incarnation: 1 });
    let data = Join { qp_role: QpRole::Data, ..control };
    assert!(!passive.admits(data, 1));
    assert!(passive.admits(control, 1));
    assert!(!passive.admits(data, 0));
    assert!(passive.admits(data, 1));
    passive.engine.add_qp(&mut passive.io, &data, 2);
    assert!(!passive.admits(data, 1));
}

#[test]
fn a_peer_has_forgotten_the_connection_once_it_refuses_two_joins_with_no_path_left() {
    let mut engine = new_engine();
    let io = &mut NullIo::default();
    let join_address = JoinAddress { address: PEER, qualifier: 1 };
    let join_reply =
        JoinReply { probe_address: Remote::default(), join_addresses: vec![join_address] }.encode();
    engine.config.rails.truncate(1);
    engine.config.reconnect_timeout = Duration::from_secs(60);
    engine.become_active(
        io,
        Terms { token: [0; 16], qualifier: 1, features: Features::empty() },
        PEER,
    );
    engine.handle_event(io, FIRST_DATA, ConnectionEvent::Established(Vec::new()));
    engine.handle_event(io, FIRST_CONTROL, ConnectionEvent::Established(join_reply));
    engine.handle_rail_down(io, 0, false);
    for cause in [None, Some(Cause::PeerForgot)] {
        io.now += Duration::from_secs(1);
        engine.handle_timeout(io);
        engine.handle_event(io, io.last_qp_id, ConnectionEvent::Rejected(Vec::new()));
        assert_eq!(engine.cause, cause);
    }
}

#[test]
fn only_plain_striped_ops_overtake_each_other() {
    let write = |address| {
        let segments = [Sge::made_up(address, 8, 1)];
        Op { is_striped: true, ..Op::new(&request(Operation::Write, &segments, address)) }
    };
    let copied = |mut op: Op| {
        op.copy_payload(|_| true);
        op
    };
    assert!(write(8).may_overtake(&write(0)));
    assert!(!Op { flags: SendFlags::FENCED, ..write(8) }.may_overtake(&write(0)));
    assert!(!write(8).may_overtake(&Op { is_striped: false, ..write(0) }));
    // The same buffer may have held other bytes for each copy.
    assert!(!copied(write(0)).may_overtake(&write(0)));
    assert!(!write(0).may_overtake(&copied(write(0))));
}

/// The peer sees the tail, frees the region, and gives its rkey to another before the write
/// has completed here.
#[test]
fn a_write_proves_nothing_about_a_later_region_with_its_rkey() {
    const LENGTH: u32 = 128 << 10;
    for is_freed in [false, true] {
        let mut passive = PassiveSide::new();
        let tell_keys = |passive: &mut PassiveSide| {
            passive.engine.peer_keys.get_or_ask(RKEY, 0..1, || ());
            passive.hear(Message::RkeyReply(RKEY, [Some(RKEY); 8]));
        };
        let complete_all = |passive: &mut PassiveSide| {
            let last = passive.engine.paths[0].next_wr() - 1;
            passive.complete(Tag::WorkRequest(last), Status::Success);
        };
        passive.post(Operation::Write, 0, LENGTH);
        tell_keys(&mut passive);
        complete_all(&mut passive);
        assert!(passive.engine.ops[0].is_posted());
        if is_freed {
            passive.hear(Message::RkeyRevoke(RKEY));
            tell_keys(&mut passive);
        }
        complete_all(&mut passive);
        assert_eq!(passive.io.completed, 1);
        let region = passive.engine.peer_keys.region(RKEY).unwrap();
        assert_eq!(region.admits(Operation::Write, 0..LENGTH.into()), !is_freed);
    }
}

#[test]
fn a_withheld_receive_is_given_out_once_the_program_knows_of_the_connection() {
    let PassiveSide { mut engine, mut io, .. } = PassiveSide::new();
    engine.withhold_receives(true);
    engine.post_receive(&mut io, 0, &[]);
    engine.handle_direct_completion(
        &mut io,
        FIRST_DATA,
        Direction::Receives,
        &Completion::default(),
    );
    for (withholds, expected) in [(true, 0), (false, 1)] {
        let mut completions = Vec::new();
        engine.withhold_receives(withholds);
        engine.take_completions(Direction::Receives, &mut completions);
        assert_eq!(completions.len(), expected);
    }
}

#[test]
fn a_quiesce_times_out_only_after_a_worker_has_started_it() {
    let PassiveSide { mut engine, mut io, .. } = PassiveSide::new();
    engine.handle_rail_down(&mut io, 0, false);
    for cause in [None, Some(Cause::DeviceFailed)] {
        io.now += 2 * engine.config.reconnect_timeout;
        engine.handle_timeout(&mut io);
        assert_eq!(engine.cause, cause);
        engine.handle_drain_started(&io, FIRST_DATA);
    }
}

const FIRST_IS_LOST: Message = Message::Suspect(PathId::FIRST);

#[test]
fn a_suspect_path_stays_in_use_until_another_is_up_and_the_peer_has_answered() {
    let mut passive = PassiveSide::with(EAGER);
    passive.engine.handle_rail_down(&mut passive.io, 0, false);
    passive.post(Operation::Read, 0, 100);
    assert_eq!(passive.engine.paths[0].wrs.len(), 1);
    passive.add_path();
    assert!(passive.has_sent(FIRST_IS_LOST));
    // The peer acknowledges nothing here, as if it were stopped.
    passive.wait(3000);
    assert!(passive.engine.paths[0].is_usable());
    assert_eq!(passive.engine.cause, None);
}

#[test]
fn a_data_qp_that_completes_nothing_is_given_up_though_heartbeats_pass() {
    let mut passive = PassiveSide::with(EAGER);
    passive.add_path();
    passive.post(Operation::Read, 0, 100);
    passive.wait(600);
    assert!(!passive.has_sent(FIRST_IS_LOST));
    passive.wait(300);
    assert!(passive.has_sent(FIRST_IS_LOST));
}

#[test]
fn a_message_that_may_only_lack_a_receive_leads_to_large_heartbeats_and_no_failover() {
    let mut passive = PassiveSide::with(EAGER);
    passive.add_path();
    passive.post(Operation::Send, 0, 100);
    passive.wait(2000);
    assert!(!passive.has_sent(FIRST_IS_LOST));
    assert!(passive.io.probes.contains(&(FIRST_CONTROL, 4096)));
}

/// The peer has not said that it can report, so the write cannot be recovered.
#[test]
fn a_drain_is_called_off_if_it_waits_behind_a_message() {
    for (operation, holds) in [(Operation::Send, true), (Operation::Read, false)] {
        let mut passive = PassiveSide::with(EAGER);
        passive.add_path();
        passive.post(operation, 0, 100);
        passive.post(Operation::Write, 0, 100);
        passive.hear(Message::Quiet { path: PathId::FIRST, is_planned: true });
        passive.wait(220);
        assert_eq!(passive.has_sent(Message::Hold(PathId::FIRST)), holds);
        assert_eq!(passive.engine.paths[0].is_usable(), holds);
        assert_eq!(passive.engine.paths[0].state, PathState::Live);
    }
}

#[test]
fn an_idle_connection_outlasts_reconnect_timeout_where_a_plain_one_would() {
    let mut passive = PassiveSide::with(EAGER);
    passive.engine.config.waits_when_idle = true;
    passive.engine.handle_rail_down(&mut passive.io, 0, false);
    passive.wait(3000);
    assert_eq!(passive.engine.cause, None);
    passive.post(Operation::Read, 0, 100);
    passive.wait(1100);
    assert_eq!(passive.engine.cause, Some(Cause::NoPath));
}

fn idle_on_two_paths() -> PassiveSide {
    let mut passive = PassiveSide::with(EAGER);
    passive.add_path();
    passive.acknowledge();
    passive.wait(1000);
    passive
}

#[test]
fn a_path_is_left_after_two_checks_if_another_answers_and_not_if_none_does() {
    for (answering, is_left) in [(&[1][..], true), (&[], false), (&[0, 1], false)] {
        let mut passive = idle_on_two_paths();
        passive.post(Operation::Read, 0, 100);
        passive.wait_with_answers_on(answering, 20);
        assert!(!passive.has_sent(FIRST_IS_LOST));
        passive.wait_with_answers_on(answering, if is_left { 10 } else { 400 });
        assert_eq!(passive.has_sent(FIRST_IS_LOST), is_left);
    }
}

#[test]
fn a_silent_path_is_kept_longer_while_other_connections_make_progress_on_its_rails() {
    let mut passive = idle_on_two_paths();
    passive.io.liveness.progress = Some(Duration::from_secs(60));
    passive.post(Operation::Read, 0, 100);
    passive.wait_with_answers_on(&[1], 500);
    assert!(!passive.has_sent(FIRST_IS_LOST));
    passive.wait_with_answers_on(&[1], 200);
    assert!(passive.has_sent(FIRST_IS_LOST));
}

#[test]
fn an_idle_connection_sends_heartbeats_only_as_a_watcher_or_to_an_earlier_release() {
    for (features, is_watcher, beats) in
        [(EAGER, false, 0), (EAGER, true, 10), (Features::empty(), false, 10)]
    {
        let mut passive = PassiveSide::with(features);
        passive.io.is_watcher = is_watcher;
        passive.io.advance(&mut passive.engine);
        if features == EAGER {
            passive.acknowledge();
        }
        passive.wait(2000);
        passive.io.heartbeats = 0;
        passive.wait(1000);
        assert_eq!(passive.io.heartbeats, beats);
        assert_eq!(passive.engine.poll_timeout().is_some(), beats > 0);
    }
}

#[test]
fn the_first_request_after_an_idle_time_is_not_direct_and_starts_the_checks() {
    let mut passive = idle_on_two_paths();
    let read = |id| Request { id, ..request(Operation::Read, &[], 0) };
    assert!(!passive.engine.post_direct(&mut passive.io, &read(0), false));
    passive.post(Operation::Read, 0, 100);
    assert!(passive.engine.poll_timeout().is_some());
    assert!(passive.engine.post_direct(&mut passive.io, &read(1), false));
}

#[test]
fn an_idle_connection_posts_a_refused_acknowledgement_again() {
    let mut passive = idle_on_two_paths();
    let is_acknowledged = |it: &PassiveSide| it.engine.paths[0].acknowledged == Some(it.messages);
    passive.io.refuses_messages = true;
    passive.hear(Message::RkeyRevoke(RKEY));
    passive.io.heartbeats = 0;
    passive.wait(300);
    assert!(!is_acknowledged(&passive) && passive.io.heartbeats > 0);
    assert!(passive.engine.poll_timeout().is_some());
    passive.io.refuses_messages = false;
    passive.wait(300);
    assert!(is_acknowledged(&passive));
    assert_eq!(passive.engine.poll_timeout(), None);
}

#[test]
fn the_first_path_is_not_quiesced_unasked_for_want_of_its_established_event() {
    let mut passive = PassiveSide::with_established(EAGER, &[FIRST_CONTROL]);
    let later = control_join(PathId { rail_pair: 0, incarnation: 1 });
    assert!(passive.admits(Join { features: EAGER, ..later }, 0));
    assert!(passive.engine.paths[0].is_usable());
}

/// The peer would take that for a promise that the path is drained before it is quiesced.
#[test]
fn a_path_that_is_lost_before_it_is_announced_is_not_described() {
    for is_lost in [false, true] {
        let mut passive = PassiveSide::with(EAGER);
        passive.accept_path();
        if is_lost {
            passive.engine.handle_rail_down(&mut passive.io, 1, false);
        }
        passive.hear(Message::PathUp(SECOND));
        let describes = |message: &Message| matches!(message, Message::PathInfo(SECOND, _));
        assert_eq!(passive.io.messages.iter().any(describes), !is_lost);
    }
}

/// No drain WR completes here, as on a device that has died.
#[test]
fn the_peer_need_not_wait_for_the_quiesce_of_a_path_that_it_has_only_just_made_primary() {
    for is_chosen_first in [false, true] {
        let mut passive = idle_on_two_paths();
        passive.engine.handle_rail_down(&mut passive.io, 0, true);
        let third = control_join(PathId { rail_pair: 0, incarnation: 1 });
        let third = Join { features: EAGER, ..third };
        assert!(passive.admits(third, 0));
        passive.engine.add_qp(&mut passive.io, &third, 4);
        passive.engine.handle_event(&mut passive.io, 4, ConnectionEvent::Established(Vec::new()));
        if is_chosen_first {
            passive.hear(Message::SetPrimary(SECOND));
        }
        passive.engine.handle_rail_down(&mut passive.io, 1, true);
        passive.io.advance(&mut passive.engine);
        if !is_chosen_first {
            passive.hear(Message::SetPrimary(SECOND));
        }
        assert!(passive.has_sent(Message::Quiet { path: SECOND, is_planned: false }));
    }
}

#[test]
fn an_op_that_has_failed_before_gets_longer_before_its_path_counts_as_stalled() {
    let mut passive = PassiveSide::with(EAGER);
    passive.add_path();
    passive.post(Operation::Read, 0, 100);
    passive.engine.count_retry(&mut passive.io, 0, Status::Transport);
    passive.wait(1200);
    assert!(!passive.has_sent(FIRST_IS_LOST));
    passive.wait(300);
    assert!(passive.has_sent(FIRST_IS_LOST));
}

/// A trial waits for heartbeats on that QP, and large ops wait for the trial.
#[test]
fn a_trial_ends_when_its_control_qp_is_replaced() {
    let mut passive = idle_on_two_paths();
    passive.engine.rail_pairs[0].needs_trial = [true; 2];
    passive.io.advance(&mut passive.engine);
    assert!(passive.engine.is_primary_on_trial());
    passive.engine.add_qp(&mut passive.io, &control_join(PathId::FIRST), 4);
    assert!(!passive.engine.is_primary_on_trial());
}
