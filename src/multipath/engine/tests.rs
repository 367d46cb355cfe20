//! Tests of rules that the simulation does not reach: they need gigabytes, a peer that reports
//! wrongly, or one exact order of joins.

use super::{Cause, Engine, Op, QpId, Tag, path::PathState};
use crate::{
    multipath::{
        null_io::{NullIo, new_engine},
        wire::{Envelope, Join, JoinAddress, JoinReply, Message, PathId, QpRole, Report},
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
const RKEY: u32 = 7;

fn control_join(path: PathId) -> Join {
    Join {
        token: [0; 16],
        path,
        qp_role: QpRole::Control,
        rail: path.rail_pair,
        probe_address: Remote::default(),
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
    fn new() -> Self {
        let mut engine = new_engine();
        let mut io = NullIo::default();
        let join = control_join(PathId::FIRST);
        engine.become_passive(&io, PEER);
        assert!(engine.admits(&mut io, &join, 0, PEER));
        engine.add_qp(&mut io, &join, FIRST_CONTROL);
        engine.handle_join_sent(&io, FIRST_CONTROL);
        for qp_id in [FIRST_DATA, FIRST_CONTROL] {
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
        self.engine.handle_message(&mut self.io, FIRST_CONTROL, &envelope.encode());
        self.io.advance(&mut self.engine);
    }

    fn complete(&mut self, tag: Tag, status: Status) {
        let completion = Completion { id: tag.id(FIRST_DATA), status, ..Completion::default() };
        self.engine.handle_completion(&mut self.io, &completion);
        self.io.advance(&mut self.engine);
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
    engine.become_active(io, [0; 16], join_address);
    engine.handle_event(io, FIRST_DATA, ConnectionEvent::Established(Vec::new()));
    engine.handle_event(io, FIRST_CONTROL, ConnectionEvent::Established(join_reply));
    engine.handle_rail_down(io, 0);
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
    engine.handle_rail_down(&mut io, 0);
    for cause in [None, Some(Cause::DeviceFailed)] {
        io.now += 2 * engine.config.reconnect_timeout;
        engine.handle_timeout(&mut io);
        assert_eq!(engine.cause, cause);
        engine.handle_drain_started(&io, FIRST_DATA);
    }
}
