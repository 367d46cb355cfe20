//! Rails and reliable connections, which advance one random step at a time.

use super::{REGIONS, judge::Judge};
use crate::{
    multipath::{
        engine::{Io, Lane, Tag},
        wire::{Door, Join, MESSAGE_BYTES, RailKeys, Welcome},
    },
    transport::{
        Completion, ConnectionEvent, Operation, Progress, Remote, Request, Segment, Status,
    },
};
use std::{collections::VecDeque, mem, net::IpAddr, time::Duration};

/// A way for the transport to mislead the engine, to show that the checks can fail.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lie {
    NothingLanded,
    AcknowledgedIsPlaced,
    KeysNeverChange,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    None,
    Down,
    /// What this side sends is lost, its acknowledgements included.
    Mute(usize),
    LosesAcknowledgements,
}

pub struct Rail {
    pub fault: Fault,
    until: Duration,
}

pub enum Input {
    Completion(Completion),
    Message(Lane, [u8; MESSAGE_BYTES]),
    Event(Lane, ConnectionEvent),
    Join(Join, Lane),
}

struct Work {
    id: u64,
    operation: Operation,
    /// Where it belongs in the judge's memory; 0 for the library's own work.
    address: u64,
    length: u32,
    key: u32,
    signalled: bool,
    message: Option<[u8; MESSAGE_BYTES]>,
}

/// One end of a connection. The other has the number with the lowest bit flipped.
#[derive(Default)]
struct End {
    rail: usize,
    is_open: bool,
    is_closed: bool,
    is_in_error: bool,
    is_dead: bool,
    queue: VecDeque<Work>,
    posted: u64,
    acknowledged: u64,
    /// As a responder: requests carried out, bytes of the next, and writes not yet placed.
    executed: u64,
    partial: u32,
    unplaced: VecDeque<(u64, u32)>,
    receives: VecDeque<u64>,
    inputs: VecDeque<Input>,
}

pub struct Fabric {
    pub random: fastrand::Rng,
    pub rails: Vec<Rail>,
    pub judges: [Judge; 2],
    pub generations: [[u32; REGIONS]; 2],
    pub is_trusted: bool,
    pub has_atomics: bool,
    pub has_lost_a_device: bool,
    lie: Option<Lie>,
    now: Duration,
    /// Even ones are the connector's.
    ends: Vec<End>,
    /// Those that may still have something to do.
    active: Vec<usize>,
}

pub fn address(side: usize, rail: usize) -> IpAddr {
    [198, 18, rail as u8, side as u8 + 1].into()
}

impl Fabric {
    pub fn new(seed: u64, lie: Option<Lie>) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            rails: (0..random.u8(2..=4))
                .map(|_| Rail { fault: Fault::None, until: Duration::ZERO })
                .collect(),
            is_trusted: random.u8(0..8) > 0,
            has_atomics: random.u8(0..8) == 0,
            has_lost_a_device: false,
            random,
            judges: Default::default(),
            generations: Default::default(),
            lie,
            now: Duration::ZERO,
            ends: Vec::new(),
            active: Vec::new(),
        }
    }

    fn add_lanes(&mut self, rail: usize) -> Lane {
        let first = self.ends.len();
        self.ends.extend([(); 2].map(|()| End { rail, ..End::default() }));
        self.active.extend([first, first + 1]);
        first as Lane
    }

    pub fn first_lanes(&mut self) -> [Lane; 2] {
        let lane = self.add_lanes(0);
        self.accept(lane + 1, false);
        [lane, lane + 1]
    }

    pub fn accept(&mut self, lane: Lane, is_control: bool) {
        let doors =
            (0..self.rails.len()).map(|rail| Door { address: address(1, rail), qualifier: 1 });
        let welcome = Welcome { word: Remote::default(), doors: doors.collect() }.encode();
        self.ends[lane as usize].is_open = true;
        self.ends[lane as usize ^ 1].is_open = true;
        self.tell(
            lane ^ 1,
            ConnectionEvent::Established(if is_control { welcome } else { Vec::new() }),
        );
        self.tell(lane, ConnectionEvent::Established(Vec::new()));
    }

    /// An event that comes over the lane's rail, if that works.
    pub fn tell(&mut self, lane: Lane, event: ConnectionEvent) {
        if self.passes(lane as usize ^ 1) {
            self.ends[lane as usize].inputs.push_back(Input::Event(lane, event));
        }
    }

    fn passes(&self, from: usize) -> bool {
        let fault = self.rails[self.ends[from].rail].fault;
        fault != Fault::Down && fault != Fault::Mute(from % 2)
    }

    pub fn inject(&mut self) {
        let until = self.now + Duration::from_millis(self.random.u64(0..2500));
        let (rail, side) = (self.random.usize(0..self.rails.len()), self.random.usize(0..2));
        match self.random.u8(0..7) {
            6 if rail != 0 => self.kill_device(side, rail),
            0 => self.rails.iter_mut().for_each(|rail| *rail = Rail { fault: Fault::Down, until }),
            1 => self.rails[rail] = Rail { fault: Fault::Mute(side), until },
            2 | 3 => self.rails[rail] = Rail { fault: Fault::LosesAcknowledgements, until },
            _ => self.rails[rail] = Rail { fault: Fault::Down, until },
        }
    }

    /// Writes that the device has acknowledged and not yet placed are lost with it.
    fn kill_device(&mut self, side: usize, rail: usize) {
        self.has_lost_a_device = true;
        for end in (side..self.ends.len()).step_by(2) {
            if self.ends[end].rail == rail {
                self.ends[end].unplaced.clear();
                self.ends[end].is_dead = true;
                self.fail(end, Status::Flushed);
            }
        }
    }

    pub fn advance_clock(&mut self, by: Duration) {
        self.now += by;
        self.rails
            .iter_mut()
            .filter(|rail| rail.until < self.now)
            .for_each(|rail| rail.fault = Fault::None);
        self.active.retain(|&end| !self.ends[end].is_closed);
    }

    pub fn has_input(&self, side: usize) -> bool {
        self.active.iter().any(|&end| end % 2 == side && !self.ends[end].inputs.is_empty())
    }

    /// Each lane's inputs keep their order, and lanes overtake each other.
    pub fn next_input(&mut self, side: usize) -> Option<Input> {
        let start = self.random.usize(0..=self.active.len());
        let mut candidates = self.active[start..].iter().chain(&self.active[..start]);
        let end = *candidates.find(|&&end| end % 2 == side && !self.ends[end].inputs.is_empty())?;
        self.ends[end].inputs.pop_front()
    }

    pub fn step(&mut self) {
        let Some(&end) = self.random.choice(&self.active) else { return };
        let (own, peer) = (&self.ends[end], &self.ends[end ^ 1]);
        let is_heard = self.passes(end) && peer.is_open && !peer.is_in_error;
        let is_answered = is_heard
            && self.passes(end ^ 1)
            && self.rails[own.rail].fault != Fault::LosesAcknowledgements;
        let (has_work, is_waiting) = (!own.queue.is_empty(), own.acknowledged < peer.executed);
        match self.random.u8(0..64) {
            0 if has_work && !is_answered => self.fail(end, Status::Transport),
            1..4 => self.place(end, 1),
            4..30 if has_work && is_waiting && is_answered => self.acknowledge(end),
            30.. if has_work && is_heard => self.execute(end),
            _ => {}
        }
    }

    fn place(&mut self, end: usize, count: usize) {
        let count = count.min(self.ends[end].unplaced.len());
        for (address, length) in self.ends[end].unplaced.drain(..count) {
            self.judges[1 - end % 2].land(address, length);
        }
    }

    pub fn place_everything(&mut self) {
        (0..self.ends.len()).for_each(|end| self.place(end, usize::MAX));
    }

    fn execute(&mut self, end: usize) {
        let (peer, side) = (end ^ 1, end % 2);
        let index = (self.ends[peer].executed - self.ends[end].acknowledged) as usize;
        let Some(&Work { operation, address, length, key, message, .. }) =
            self.ends[end].queue.get(index)
        else {
            return;
        };
        let fills_receive = operation.fills_a_receive() && message.is_none();
        if fills_receive && self.ends[peer].receives.is_empty() {
            return;
        }
        if address != 0 && operation != Operation::Send {
            let is_current = key == self.key(1 - side, key % 16, self.ends[end].rail);
            self.judges[side]
                .require(is_current, || format!("keys: {key:#x} is stale, or another rail's"));
        }
        let done = self.ends[peer].partial;
        if operation == Operation::Write && length - done > 64 && self.random.bool() {
            let part = self.random.u32(1..length - done);
            self.ends[peer].unplaced.push_back((address + u64::from(done), part));
            return self.ends[peer].partial += part;
        }
        if address != 0 {
            self.ends[peer].unplaced.push_back((address + u64::from(done), length - done));
        }
        if operation != Operation::Write
            && (address != 0 || self.lie != Some(Lie::AcknowledgedIsPlaced))
        {
            self.place(peer, usize::MAX);
        }
        (self.ends[peer].executed, self.ends[peer].partial) = (self.ends[peer].executed + 1, 0);
        self.ends[peer].inputs.extend(message.map(|message| Input::Message(peer as Lane, message)));
        if fills_receive {
            let is_right = self.ends[peer].receives.pop_front()
                == Some(self.judges[side].receive_for(address));
            self.judges[side]
                .require(is_right, || "order: a message filled another's receive".into());
            self.complete(peer, Tag::Receive.id(peer as Lane), Status::Success);
        }
    }

    fn acknowledge(&mut self, end: usize) {
        self.ends[end].acknowledged += 1;
        if let Some(work) = self.ends[end].queue.pop_front().filter(|work| work.signalled) {
            self.complete(end, work.id, Status::Success);
        }
    }

    fn complete(&mut self, end: usize, id: u64, status: Status) {
        self.ends[end].inputs.push_back(Input::Completion(Completion {
            id,
            status,
            ..Completion::default()
        }));
    }

    /// Puts an end in error. The oldest request gets `status`, and the rest is flushed.
    fn fail(&mut self, end: usize, mut status: Status) {
        self.ends[end].is_in_error = true;
        self.place(end, usize::MAX);
        for work in mem::take(&mut self.ends[end].queue) {
            self.complete(end, work.id, mem::replace(&mut status, Status::Flushed));
        }
        for _ in mem::take(&mut self.ends[end].receives) {
            self.complete(end, Tag::Receive.id(end as Lane), Status::Flushed);
        }
    }

    fn key(&self, side: usize, region: u32, rail: usize) -> u32 {
        let generation = self.generations[side][region as usize];
        if rail == 0 { region } else { generation << 8 | (rail as u32) << 4 | region }
    }

    fn post(&mut self, lane: Lane, work: Work) -> bool {
        let end = &mut self.ends[lane as usize];
        end.posted += 1;
        end.queue.push_back(work);
        if end.is_in_error {
            self.fail(lane as usize, Status::Flushed);
        }
        true
    }
}

/// The fabric as one side sees it.
pub struct Host<'a>(pub &'a mut Fabric, pub usize);

fn own_work(id: u64, operation: Operation, message: Option<[u8; MESSAGE_BYTES]>) -> Work {
    Work { id, operation, address: 0, length: 0, key: 0, signalled: true, message }
}

impl Io for Host<'_> {
    fn now(&self) -> Duration {
        self.0.now
    }

    fn dial(&mut self, _door: Door, join: Join) -> Option<Lane> {
        let lane = self.0.add_lanes(join.rail.into());
        let join = Join::decode(&join.encode())?;
        match self.0.passes(lane as usize) {
            true => self.0.ends[lane as usize + 1].inputs.push_back(Input::Join(join, lane + 1)),
            false => self.0.ends[lane as usize + 1].is_closed = true,
        }
        Some(lane)
    }

    fn close(&mut self, lane: Lane) {
        self.disconnect(lane);
        self.0.ends[lane as usize].is_closed = true;
    }

    fn disconnect(&mut self, lane: Lane) {
        self.0.fail(lane as usize, Status::Flushed);
        self.0.tell(lane ^ 1, ConnectionEvent::Disconnected);
    }

    fn post(&mut self, lane: Lane, request: &Request<'_>, _bytes: Option<&[u8]>) -> bool {
        let Request { id, operation, length, remote, signalled, .. } = *request;
        self.0.post(
            lane,
            Work {
                id,
                operation,
                address: remote.address,
                length,
                key: remote.key,
                signalled,
                message: None,
            },
        )
    }

    fn post_flush(&mut self, lane: Lane, id: u64, _word: Remote) -> bool {
        self.0.post(lane, own_work(id, Operation::Read, None))
    }

    fn post_receive(&mut self, lane: Lane, segments: &[Segment]) -> bool {
        self.0.ends[lane as usize].receives.push_back(segments[0].addresses().start);
        true
    }

    fn post_message(&mut self, lane: Lane, message: &[u8; MESSAGE_BYTES]) -> bool {
        self.0.post(lane, own_work(Tag::Signal.id(lane), Operation::Send, Some(*message)))
    }

    fn fence(&mut self, lane: Lane) -> bool {
        if self.0.ends[lane as usize].is_dead {
            return false;
        }
        self.0.fail(lane as usize, Status::Flushed);
        (0..2).for_each(|_| self.0.complete(lane as usize, Tag::Marker.id(lane), Status::Flushed));
        true
    }

    fn report(&self, lane: Lane) -> Option<u64> {
        let end = &self.0.ends[lane as usize];
        self.0.is_trusted.then_some(end.executed << 32 | u64::from(end.partial))
    }

    fn resolve(&self, lane: Lane, report: u64, requests: &[(Operation, u32)]) -> Option<Progress> {
        if self.0.lie == Some(Lie::NothingLanded) {
            return Some(Progress { whole: 0, bytes: 0 });
        }
        let missing = self.0.ends[lane as usize].posted - (report >> 32);
        Some(Progress {
            whole: requests.len().checked_sub(missing as usize)?,
            bytes: report as u32,
        })
    }

    fn is_registered(&self, _segment: Segment, _is_written: bool) -> bool {
        true
    }

    fn local_key(&self, key: u32, _rail: u8) -> Option<u32> {
        Some(key)
    }

    fn lend_keys(&mut self, key: u32) -> RailKeys {
        let mask = if self.0.lie == Some(Lie::KeysNeverChange) { 0xFF } else { u32::MAX };
        std::array::from_fn(|rail| Some(self.0.key(self.1, key, rail) & mask))
    }

    fn complete_request(&mut self, id: u64, status: Status) {
        self.0.judges[self.1].complete_request(id, status);
    }

    fn complete_receive(&mut self, completion: Completion) {
        self.0.judges[self.1].complete_receive(completion.id, completion.status);
    }

    fn notify(&mut self, event: ConnectionEvent) {
        let judge = &mut self.0.judges[self.1];
        match event {
            ConnectionEvent::Established(_) => judge.is_established = true,
            ConnectionEvent::DownToOnePath | ConnectionEvent::UpToSeveralPaths => {}
            _ => {
                judge.require(!judge.has_ended, || "termination: a second event".into());
                judge.has_ended = true;
            }
        }
    }
}
