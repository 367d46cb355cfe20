//! A fuzz target that gives an engine arbitrary joins and control messages, and checks that every
//! op still completes once and in order.

use super::{
    engine::{Engine, QpId, Tag},
    null_io::{NullIo, new_engine},
    wire::{
        Envelope, Features, Join, JoinAddress, JoinReply, Locate, Located, MESSAGE_BYTES, Message,
        PathId, PathInfo, QpRole, Report, Terms,
    },
};
use crate::{fuzzing::Target, transport::*};
use std::{net::Ipv4Addr, time::Duration};

/// The first byte chooses the side, and the features of its peer. Each step after it is one byte, with an
/// action in its low half and a QP in its high half, and then one message.
fn run(bytes: &[u8]) {
    let Some((side, steps)) = bytes.split_first() else { return };
    let io = &mut NullIo::default();
    let ip = Ipv4Addr::LOCALHOST.into();
    let mut engine = new_engine();
    let mut posted = 0;
    let features = Features::from_bits_truncate((side >> 1).into());
    match side % 2 {
        0 => engine.become_passive(io, ip),
        _ => engine.become_active(io, Terms { token: [0; 16], qualifier: 1, features }, ip),
    }
    for (&what, message) in steps.chunks(1 + MESSAGE_BYTES).filter_map(<[u8]>::split_first) {
        let qp_id = QpId::from(what >> 4);
        std::hint::black_box(message.first_chunk().map(Terms::decode));
        std::hint::black_box((Locate::decode(message), Located::decode(message)));
        match (what & 15, Join::decode(message)) {
            (0, _) => {
                engine.handle_event(io, qp_id, ConnectionEvent::Established(message.to_vec()))
            }
            (1, Some(join)) if engine.admits(io, &join, qp_id as u8 % 2, ip) => {
                io.last_qp_id += 1;
                engine.add_qp(io, &join, io.last_qp_id);
            }
            (2, _) => {
                let operations = [
                    Operation::Send,
                    Operation::Write,
                    Operation::Read,
                    Operation::SendInvalidate(5),
                ];
                let operation = operations[qp_id as usize % 4];
                let length = 8 << (qp_id & 12) << (qp_id & 4);
                let segments = &[Sge::made_up(0, length, 1)];
                let remote = Remote { address: 0, key: 5 };
                let request =
                    Request { operation, segments, length, remote, ..Request::drain_wr(posted) };
                if !engine.post_direct(io, &request, false) {
                    engine.add_request(io, &request, false);
                }
                posted += 1;
            }
            (3, _) => {
                io.now += Duration::from_millis(100);
                engine.handle_join_sent(io, qp_id);
                engine.handle_timeout(io);
                engine.handle_completion(
                    io,
                    &Completion { id: Tag::ControlSend.id(qp_id), ..Completion::default() },
                );
            }
            _ => engine.handle_message(io, qp_id, message),
        }
        settle(&mut engine, io);
    }
    engine.stop(io);
    settle(&mut engine, io);
    assert_eq!(io.completed, posted);
}

/// Advances the engine, and completes the drain WRs of every QP that it quiesces.
fn settle(engine: &mut Engine, io: &mut NullIo) {
    io.advance(engine);
    while let Some(qp_id) = io.drain_wrs.pop() {
        let drain_wr = Completion {
            id: Tag::DrainWr.id(qp_id),
            status: Status::Flushed,
            ..Completion::default()
        };
        engine.handle_completion(io, &drain_wr);
        io.advance(engine);
    }
}

fn seed() -> Vec<u8> {
    let second = PathId { rail_pair: 1, incarnation: 1 };
    let join = |path, qp_role| {
        Join {
            token: [0; 16],
            path,
            qp_role,
            rail: 1,
            probe_address: Remote::default(),
            features: Features::all(),
        }
        .encode()
    };
    let join_reply = JoinReply {
        probe_address: Remote::default(),
        join_addresses: vec![JoinAddress { address: [127, 0, 0, 1].into(), qualifier: 1 }; 2],
    };
    let messages = [
        Message::PathUp(second),
        Message::RkeyReply(5, [Some(6); 8]),
        Message::RmrRkeys(5, [Some(7); 8]),
        Message::PathInfo(second, PathInfo { megabits: 100, ..PathInfo::default() }),
        Message::Rail(2, JoinAddress { address: [127, 0, 0, 2].into(), qualifier: 1 }),
        Message::Prefer { rail_pair: 1, is_needed: false },
        Message::Suspect(second),
        Message::Hold(second),
        Message::Quiet { path: PathId::FIRST, is_planned: true },
        Message::AtomicAnswer(PathId::FIRST, 9),
        Message::PathLost(PathId::FIRST, Report { position: Some(1 << 32), receives: 0 }),
        Message::SetPrimary(second),
        Message::RkeyQuery(3),
        Message::RkeyRevoke(5),
        Message::Spread(1),
        Message::RailReopened(1),
        Message::NeedPaths { is_for_good: false },
        Message::ReleasePaths,
        Message::Suspend(second),
    ];
    let steps = [
        (0x00, Vec::new()),
        (0x01, join(PathId::FIRST, QpRole::Control)),
        (0x10, join_reply.encode()),
        (0x11, join(second, QpRole::Control)),
        (0x11, join(second, QpRole::Data)),
        (0x20, join_reply.encode()),
        (0x23, Vec::new()),
        (0x30, Vec::new()),
        (0x12, Vec::new()),
        (0xD2, Vec::new()),
    ];
    let said = (0..).zip(messages).map(|content| {
        (0x24, Envelope { acknowledged: 0, content: Some(content) }.encode().to_vec())
    });
    let step = |(what, mut message): (u8, Vec<u8>)| {
        message.resize(MESSAGE_BYTES, 0);
        [vec![what], message].concat()
    };
    [0].into_iter().chain(steps.into_iter().chain(said).flat_map(step)).collect()
}

pub const CONTROL_MESSAGES: Target = Target { name: "control-messages", run, seed };
