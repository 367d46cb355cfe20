use super::{
    engine::{Engine, Lane, Tag},
    sink::{Sink, new_engine},
    wire::{self, Door, Duty, Envelope, Join, MESSAGE_BYTES, Message, PathId, Report, Welcome},
};
use crate::{fuzzing::Target, transport::*};
use std::{net::Ipv4Addr, time::Duration};

/// A byte that says which side this is, and then steps: a byte that says what happens, and a message.
fn run(bytes: &[u8]) {
    let Some((side, steps)) = bytes.split_first() else { return };
    let (io, ip) = (&mut Sink::default(), Ipv4Addr::LOCALHOST.into());
    let (mut engine, mut posted) = (new_engine(), 0);
    match side % 2 {
        0 => engine.become_acceptor(io, ip),
        _ => engine.become_connector(io, [0; 16], Door { address: ip, qualifier: 1 }),
    }
    for (&what, message) in steps.chunks(1 + MESSAGE_BYTES).filter_map(<[u8]>::split_first) {
        let lane = Lane::from(what >> 4);
        std::hint::black_box(message.first_chunk().map(wire::decode_offer));
        match (what & 15, Join::decode(message)) {
            (0, _) => engine.handle_event(io, lane, ConnectionEvent::Established(message.to_vec())),
            (1, Some(join)) if engine.admits(io, &join, lane as u8 % 2, ip) => {
                io.lanes += 1;
                engine.add_lane(io, &join, io.lanes);
            }
            (2, _) => {
                let operations = [
                    Operation::Send,
                    Operation::Write,
                    Operation::Read,
                    Operation::SendInvalidate(5),
                ];
                let (operation, length) =
                    (operations[lane as usize % 4], 8 << (lane & 12) << (lane & 4));
                let (segments, remote) =
                    (&[Segment::made_up(0, length, 1)], Remote { address: 0, key: 5 });
                engine.add_request(&Request {
                    operation,
                    segments,
                    length,
                    remote,
                    ..Request::marker(posted)
                });
                posted += 1;
            }
            (3, _) => {
                io.now += Duration::from_millis(100);
                engine.tick(io);
                engine.handle_completion(
                    io,
                    &Completion { id: Tag::Signal.id(lane), ..Completion::default() },
                );
            }
            _ => engine.handle_message(io, lane, message),
        }
        settle(&mut engine, io);
    }
    engine.stop(io);
    settle(&mut engine, io);
    assert_eq!(io.completed, posted);
}

fn settle(engine: &mut Engine, io: &mut Sink) {
    engine.advance(io);
    while let Some(lane) = io.fenced.pop() {
        let marker = Completion {
            id: Tag::Marker.id(lane),
            status: Status::Flushed,
            ..Completion::default()
        };
        engine.handle_completion(io, &marker);
        engine.advance(io);
    }
}

fn seed() -> Vec<u8> {
    let second = PathId { slot: 1, incarnation: 1 };
    let join =
        |path, duty| Join { token: [0; 16], path, duty, rail: 1, word: Remote::default() }.encode();
    let welcome = Welcome {
        word: Remote::default(),
        doors: vec![Door { address: [127, 0, 0, 1].into(), qualifier: 1 }; 2],
    };
    let messages = [
        Message::PathUp(second),
        Message::Keys(5, [Some(6); 8]),
        Message::Window(5, [Some(7); 8]),
        Message::Lost(PathId::FIRST, Report { position: Some(1 << 32), receives: 0 }),
        Message::Lead(second),
        Message::WhichKeys(3),
        Message::Revoke(5),
    ];
    let steps = [
        (0x00, Vec::new()),
        (0x01, join(PathId::FIRST, Duty::Control)),
        (0x10, welcome.encode()),
        (0x11, join(second, Duty::Control)),
        (0x11, join(second, Duty::Data)),
        (0x20, welcome.encode()),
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
