//! Two engines on a simulated network, under seeded schedules of faults.
//!
//! It models what real rails hide: writes that are acknowledged before they are placed, lost
//! acknowledgements, cut messages and devices that cannot report.

mod fabric;
mod judge;

use super::{
    engine::{Config, Engine},
    wire::{Door, Duty},
};
use crate::transport::{ConnectionEvent, Operation, Remote, Request, Segment, netdev::Interface};
use fabric::{Fabric, Fault, Host, Input, Lie};
use std::{
    env,
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

const DEPTH: usize = 8;
const OPS: usize = 40;
const REGIONS: usize = 3;
const TICK: Duration = Duration::from_millis(100);

struct Program {
    engine: Engine,
    posted: usize,
    receives_posted: usize,
    /// The revocation of each region that is still to be confirmed.
    revocations: [Weak<()>; REGIONS],
}

struct World {
    fabric: Fabric,
    programs: [Program; 2],
    faults_left: u32,
}

impl World {
    fn new(seed: u64, lie: Option<Lie>) -> Self {
        let mut fabric = Fabric::new(seed, lie);
        let lanes = fabric.first_lanes();
        let programs = [0, 1].map(|side| {
            let rail = |rail| Interface {
                serves: None,
                name: String::new(),
                address: (fabric::address(side, rail), 0).into(),
                netmask: [255, 255, 255, 0].into(),
            };
            let config = Config {
                rails: (0..fabric.rails.len()).map(rail).collect(),
                request_depth: DEPTH as u32,
                reconnect_timeout: Duration::from_secs(3600),
                is_required: seed.is_multiple_of(2),
            };
            let (mut engine, host) = (Engine::new(config, lanes[side]), Host(&mut fabric, side));
            match side {
                0 => engine.become_connector(
                    &host,
                    [0; 16],
                    Door { address: fabric::address(1, 0), qualifier: 1 },
                ),
                _ => engine.become_acceptor(&host, fabric::address(0, 0)),
            }
            Program { engine, posted: 0, receives_posted: 0, revocations: Default::default() }
        });
        Self { faults_left: fabric.random.u32(1..6), fabric, programs }
    }

    fn post(&mut self, side: usize) {
        let (fabric, program) = (&mut self.fabric, &mut self.programs[side]);
        let judge = &mut fabric.judges[side];
        if program.receives_posted < judge.receives_filled + 3 {
            let id = program.receives_posted as u64;
            let buffer = &[Segment::made_up(id, 1, 1)];
            program.receives_posted += 1;
            program.engine.post_receive(&mut Host(fabric, side), id, buffer);
            return;
        }
        if !judge.is_established
            || program.posted == OPS
            || program.posted - judge.completed >= DEPTH
        {
            return;
        }
        let random = &mut fabric.random;
        let operation = match random.u8(0..20) {
            0..9 => Operation::Write,
            9..13 => Operation::Send,
            13..15 => Operation::WriteImmediate(7),
            15 if fabric.has_atomics => Operation::FetchAdd(1),
            _ => Operation::Read,
        };
        let length = match (operation, random.u8(0..4)) {
            (Operation::FetchAdd(_), _) => 8,
            (_, 0) => random.u32(1..64),
            (_, 1) => random.u32(64..20_000),
            _ => random.u32(128 << 10..400 << 10),
        };
        let (number, region) = (program.posted, random.usize(0..REGIONS));
        let signalled = number % 4 == 3 || random.bool();
        let remote = Remote { address: judge::address_of(number), key: region as u32 };
        let segments = &[Segment::made_up(remote.address, length, 1)];
        let request = Request {
            id: number as u64,
            operation,
            segments,
            length,
            remote,
            signalled,
            fenced: random.u8(0..8) == 0,
            solicited: false,
        };
        judge.expect(&request);
        program.posted += 1;
        if !program.engine.post_express(&mut Host(fabric, side), &request, |_| false, false) {
            program.engine.add_request(&request);
        }
    }

    /// Frees a region that nothing is using, and makes it anew under the same key. The zone
    /// would hold that key back until the revocation is confirmed, so the peer waits too.
    fn replace_region(&mut self, side: usize) {
        let region = self.fabric.random.usize(0..REGIONS);
        if !self.fabric.judges[1 - side].uses_key(region as u32) {
            self.fabric.generations[side][region] += 1;
            let pledge = Arc::new(());
            self.programs[side].revocations[region] = Arc::downgrade(&pledge);
            self.programs[side].engine.revoke(region as u32, pledge);
        }
    }

    fn deliver(&mut self, side: usize) {
        let Some(input) = self.fabric.next_input(side) else { return };
        let (engine, host) = (&mut self.programs[side].engine, &mut Host(&mut self.fabric, side));
        match input {
            Input::Completion(completion) if engine.complete_express(host, &completion) => {}
            Input::Completion(completion) => engine.handle_completion(host, &completion),
            Input::Message(lane, message) => engine.handle_message(host, lane, &message),
            Input::Event(lane, event) => engine.handle_event(host, lane, event),
            Input::Join(join, lane)
                if engine.admits(host, &join, join.rail, fabric::address(0, join.rail.into())) =>
            {
                host.0.accept(lane, join.duty == Duty::Control);
                engine.add_lane(host, &join, lane);
            }
            Input::Join(_, lane) => host.0.tell(lane ^ 1, ConnectionEvent::Rejected(Vec::new())),
        }
    }

    fn step(&mut self) {
        let side = self.fabric.random.usize(0..2);
        let is_revoking =
            self.programs[1 - side].revocations.iter().any(|pledge| pledge.strong_count() > 0);
        let is_running = self.fabric.judges.iter().all(|judge| judge.is_established);
        match self.fabric.random.u32(0..1000) {
            0..5 if self.faults_left > 0 && is_running => {
                self.faults_left -= 1;
                self.fabric.inject();
            }
            5..8 => {
                self.fabric.advance_clock(TICK);
                for (side, program) in self.programs.iter_mut().enumerate() {
                    program.engine.tick(&mut Host(&mut self.fabric, side));
                    program.engine.advance(&mut Host(&mut self.fabric, side));
                }
            }
            8 if is_running && self.programs[1 - side].posted < OPS => self.replace_region(side),
            9..100 if !is_revoking => self.post(side),
            100..450 => self.deliver(side),
            _ => return self.fabric.step(),
        }
        self.programs[side].engine.advance(&mut Host(&mut self.fabric, side));
    }

    /// Returns whether the connection survived, or what went wrong.
    fn run(mut self) -> Result<bool, String> {
        for _ in 0..2_000_000 {
            self.step();
            let [a, b] = &self.fabric.judges;
            if let Some(violation) = a.violation.clone().or(b.violation.clone()) {
                return Err(violation);
            }
            if a.has_ended || b.has_ended {
                // An answer to an atomic cannot be had again, nor a report that was never made.
                let may_break = self.fabric.has_atomics
                    || !self.fabric.is_trusted
                    || self.fabric.has_lost_a_device;
                return if may_break {
                    self.wind_down()
                } else {
                    Err("it broke for no reason".into())
                };
            }
            let is_healthy =
                |program: &Program| program.engine.statistics().iter().all(|path| path.is_up);
            let is_quiet = self.fabric.rails.iter().all(|rail| rail.fault == Fault::None);
            if a.completed == OPS
                && b.completed == OPS
                && is_quiet
                && self.programs.iter().all(is_healthy)
            {
                self.fabric.place_everything();
                return self
                    .fabric
                    .judges
                    .iter()
                    .try_for_each(judge::Judge::check_all_done)
                    .map(|()| true);
            }
        }
        Err("termination: it never finished".into())
    }

    fn wind_down(mut self) -> Result<bool, String> {
        for side in 0..2 {
            self.programs[side].engine.stop(&mut Host(&mut self.fabric, side));
            while self.fabric.has_input(side) {
                self.deliver(side);
            }
            self.programs[side].engine.advance(&mut Host(&mut self.fabric, side));
            let (judge, program) = (&self.fabric.judges[side], &self.programs[side]);
            judge.violation.clone().map_or(Ok(()), Err)?;
            if judge.receives_ended != program.receives_posted || judge.has_open_request() {
                return Err("termination: work was left unflushed".into());
            }
        }
        Ok(false)
    }
}

/// `SCHEDULES=1000000 cargo test --lib the_promises` runs more.
#[test]
fn the_promises_hold_under_every_schedule() {
    let count: u64 = env::var("SCHEDULES").map_or(10_000, |count| count.parse().unwrap());
    crate::diagnostics::start();
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let has_survived = |seed: &u64| {
        World::new(*seed, None).run().unwrap_or_else(|violation| panic!("seed {seed}: {violation}"))
    };
    let survivors: u64 = thread::scope(|scope| {
        let share = |first| {
            scope.spawn(move || (first..count).step_by(threads).filter(has_survived).count() as u64)
        };
        let shares: Vec<_> = (0..threads as u64).map(share).collect();
        shares.into_iter().map(|share| share.join().unwrap()).sum()
    });
    println!("{survivors} of {count} connections survived; the rest broke rather than guess");
    assert!(survivors > count / 2 && survivors < count);
}

fn is_caught(lie: Lie, promise: &str) -> bool {
    (0..1000).any(|seed| {
        World::new(seed, Some(lie)).run().is_err_and(|found| found.starts_with(promise))
    })
}

#[test]
fn replaying_blindly_is_caught() {
    assert!(is_caught(Lie::NothingLanded, "once"));
}

#[test]
fn releasing_a_tail_early_is_caught() {
    assert!(is_caught(Lie::AcknowledgedIsPlaced, "order"));
}

#[test]
fn a_key_that_is_never_revoked_is_caught() {
    assert!(is_caught(Lie::KeysNeverChange, "keys"));
}
