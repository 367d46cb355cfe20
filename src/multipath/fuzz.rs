use super::{
    engine::{Config, Engine, Io, Lane, Tag},
    wire::{
        self, Door, Duty, Envelope, Join, MESSAGE_BYTES, Message, PathId, RailKeys, Report, Welcome,
    },
};
use crate::{
    fuzzing::Target,
    transport::{netdev::Interface, *},
};
use std::{net::Ipv4Addr, time::Duration};

/// A transport that takes everything, and flushes what is fenced.
#[derive(Default)]
struct Sink {
    now: Duration,
    lanes: Lane,
    fenced: Vec<Lane>,
    completed: u64,
    events: Vec<ConnectionEvent>,
}

impl Io for Sink {
    fn now(&self) -> Duration {
        self.now
    }
    fn dial(&mut self, _: Door, _: Join) -> Option<Lane> {
        self.lanes += 1;
        Some(self.lanes)
    }
    fn close(&mut self, _: Lane) {}
    fn disconnect(&mut self, _: Lane) {}
    fn post(&mut self, _: Lane, _: &Request<'_>, _: Option<&[u8]>) -> bool {
        true
    }
    fn post_flush(&mut self, _: Lane, _: u64, _: Remote) -> bool {
        true
    }
    fn post_receive(&mut self, _: Lane, _: &[Segment]) -> bool {
        true
    }
    fn post_message(&mut self, _: Lane, message: &[u8; MESSAGE_BYTES]) -> bool {
        assert!(Envelope::decode(message).is_some());
        true
    }
    fn fence(&mut self, lane: Lane) -> bool {
        self.fenced.extend([lane; 2]);
        true
    }
    fn report(&self, _: Lane) -> Option<u64> {
        None
    }
    fn resolve(&self, _: Lane, report: u64, requests: &[(Operation, u32)]) -> Option<Progress> {
        Some(Progress {
            whole: requests.len().checked_sub((report >> 32) as usize)?,
            bytes: report as u32,
        })
    }
    fn is_registered(&self, _: Segment) -> bool {
        true
    }
    fn local_key(&self, key: u32, _: u8) -> Option<u32> {
        Some(key)
    }
    fn lend_keys(&mut self, _: u32) -> RailKeys {
        RailKeys::default()
    }
    fn complete_request(&mut self, id: u64, _: Status) {
        assert_eq!(id, self.completed, "requests complete once, and in order");
        self.completed += 1;
    }
    fn complete_receive(&mut self, _: Completion) {}
    fn notify(&mut self, event: ConnectionEvent) {
        self.events.push(event);
    }
}

fn new_engine() -> Engine {
    let ip = Ipv4Addr::LOCALHOST.into();
    let rail =
        Interface { name: String::new(), address: (ip, 0).into(), netmask: ip, serves: None };
    let config = Config {
        rails: vec![rail; 2],
        request_depth: 8,
        reconnect_timeout: Duration::from_secs(1),
        is_required: false,
    };
    Engine::new(config, 0)
}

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

#[test]
fn an_accept_that_was_joined_is_established_though_its_end_is_heard_first() {
    let (io, mut engine, ip) = (&mut Sink::default(), new_engine(), Ipv4Addr::LOCALHOST.into());
    let (path, duty, word) = (PathId::FIRST, Duty::Control, Remote::default());
    let join = Join { token: [0; 16], path, duty, rail: 0, word };
    let established = || ConnectionEvent::Established(Vec::new());
    engine.become_acceptor(io, ip);
    assert!(engine.admits(io, &join, 0, ip));
    engine.add_lane(io, &join, 1);
    engine.handle_event(io, 1, established());
    engine.handle_event(io, 1, ConnectionEvent::Disconnected);
    engine.handle_event(io, 0, established());
    engine.handle_event(io, 0, ConnectionEvent::Disconnected);
    assert_eq!(io.events, [established(), ConnectionEvent::Disconnected]);
}
