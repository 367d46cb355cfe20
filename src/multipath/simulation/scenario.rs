//! What a seed chooses once: the hardware, the kind of program and the kinds of fault.
//!
//! Each schedule leaves most features out, since some hide others: a striped write cannot
//! overtake another while sends come between them, and nothing is replayed after a break.

use crate::multipath::wire::Features;
use fastrand::Rng;
use std::time::Duration;

pub const RECONNECT_TIMEOUT: Duration = Duration::from_secs(8);
/// How long a plain connection's QP retries.
pub const PLAIN_RETRIES: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpKind {
    Write,
    WriteImmediate,
    Send,
    Read,
    /// A read of what an earlier write has written.
    ReadBack,
    /// An earlier write or read again, with new data in its source.
    Repeat,
    Atomic,
    /// A bind of an RMR, or the invalidation of one of the peer's.
    Rmr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    RailDown,
    AllRailsDown,
    /// An outage of either kind that lasts about `RECONNECT_TIMEOUT` or longer.
    LongOutage,
    OneWay,
    LostAcknowledgements,
    Lossy,
    /// A rail drops packets of more than 1000 bytes.
    SmallMtu,
    /// One side is told to leave a rail for a while.
    Withdrawal,
    /// A data QP's connection is closed from outside, as by a firewall.
    Reset,
    RefusedPost,
    FailedQuiesce,
    DeadDevice,
}

/// A corner of the protocol that random choice alone would seldom reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Focus {
    Anything,
    /// Large ops of one kind, which overtake each other.
    Striping,
    /// The same, with one that has to fail.
    FlawedStriping,
    /// Large ops of one kind, on a deep queue and a fabric so fast that congestion windows open
    /// fully.
    DeepQueue,
    /// Writes to shared addresses while posts are refused.
    Refusals,
    /// Writes that the primary path cannot carry, while devices die.
    DyingDevices,
    /// Small ops while primary paths are lost.
    Failover,
    /// The same, with one that has to fail.
    FlawedFailover,
    /// A long stream of every kind of transfer, while rails fail again and again.
    Flapping,
    /// More ops with suppressed completions in a row than a QP holds.
    Suppressed,
    /// RMRs, and regions that are freed and registered again.
    Keys,
    /// Work that cannot be replayed, during outages that a plain connection survives.
    Hiccups,
    /// Lazy connections, with pauses in which they are suspended.
    Laziness,
    /// Messages to an SRQ while primary paths are lost.
    SharedReceives,
}

impl Focus {
    pub fn of(seed: u64) -> Self {
        use Focus::*;
        let corners =
            [Striping, FlawedStriping, Refusals, DyingDevices, Failover, FlawedFailover, Keys];
        match seed % 64 {
            0 => DeepQueue,
            1..29 => corners[seed as usize % corners.len()],
            29 => Flapping,
            30 => Suppressed,
            31..36 => Hiccups,
            36..41 => Laziness,
            41..43 => SharedReceives,
            _ => Anything,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Scenario {
    /// For each rail, how many times slower it is than the fastest.
    pub slowness: Vec<u32>,
    /// For each rail, its link speed, which need not agree with `slowness`.
    pub megabits: Vec<u32>,
    /// For each side, its extensions. With none it stands for an earlier release.
    pub features: [Features; 2],
    pub measures: bool,
    /// The rail of the first path.
    pub first_rail: usize,
    /// The side whose last rail appears only after the start, and when.
    pub late_rail: Option<(usize, Duration)>,
    /// As on TCP: atomics run on any rail and their answers are kept, and a QP reports its stalls.
    pub is_software: bool,
    /// A data QP fails only after `PLAIN_RETRIES`. If not, it may at any time while it has no answer.
    pub has_plain_retries: bool,
    pub mtu: u32,
    /// For each side, whether its devices can tell the PSN that they expect.
    pub reports_psn: [bool; 2],
    /// Soft-RoCE reports a wrong lkey as a flush.
    pub flushes_local_errors: bool,
    /// Writes are placed only when a later read, message or quiesce forces it.
    pub places_late: bool,
    /// For each side, how many times less often than the fastest it polls.
    pub polling_slowness: [u32; 2],
    /// For each side, how many times less often than the fastest its worker runs.
    pub worker_slowness: [u32; 2],
    /// For this many steps at the start, almost no time passes.
    pub fast_steps: u32,
    pub is_required: bool,
    /// If the two sides may be lazy, their `idle_timeout`.
    pub idle_timeout: Option<Duration>,
    /// A firewall drops the passive side's prompts.
    pub drops_prompts: bool,
    /// For each side, whether another connection watches the peer's host in place of this one.
    pub has_watcher: [bool; 2],
    pub spreads: bool,
    /// For each side, whether its endpoint has an SRQ.
    pub has_srq: [bool; 2],

    pub depth: usize,
    /// How many ops each side posts.
    pub ops: usize,
    /// One of these is drawn for each op, so a kind may be listed more than once.
    pub op_kinds: Vec<OpKind>,
    /// Of eight ops, how many are long enough to be striped.
    pub large_eighths: u8,
    /// A program waits for all its ops to complete each time it has posted this many.
    pub batch: usize,
    /// The longest that a program pauses before a batch.
    pub pause: Duration,
    /// The program suppresses every op but the last, and so posts without waiting.
    pub signals_last_only: bool,
    pub has_fences: bool,
    pub has_ia_rail_only_regions: bool,
    pub frees_regions: bool,
    /// For each side, the number of an op that must fail.
    pub flawed_op: [Option<usize>; 2],
    /// For each side, after how many ops it disconnects.
    pub disconnects_after: [Option<usize>; 2],

    pub faults: u32,
    pub fault_kinds: Vec<FaultKind>,
}

/// Each of `choices` with a chance of one in its number, and `fallback` if that leaves none.
fn subset<T: Copy>(random: &mut Rng, choices: &[(T, u8)], fallback: T) -> Vec<T> {
    let chosen = choices.iter().filter(|(_, odds)| random.u8(0..*odds) == 0);
    let chosen: Vec<T> = chosen.map(|(choice, _)| *choice).collect();
    if chosen.is_empty() { vec![fallback] } else { chosen }
}

/// With a chance of one in `odds`, the number of an op for one of the sides.
fn on_one_side(random: &mut Rng, odds: u8, ops: usize) -> [Option<usize>; 2] {
    let mut numbers = [None; 2];
    if random.u8(0..odds) == 0 {
        numbers[random.usize(0..2)] = Some(random.usize(0..ops));
    }
    numbers
}

impl Scenario {
    pub fn new(random: &mut Rng, focus: Focus) -> Self {
        let mut scenario = Self::anything(random);
        scenario.narrow(random, focus);
        // An earlier release is shown only the rails of the SRQ's device.
        if !scenario.is_software && !scenario.both_have(Features::all()) {
            scenario.has_srq = [false; 2];
        }
        scenario.add_rail_changes(random);
        scenario
    }

    fn anything(random: &mut Rng) -> Self {
        use {FaultKind::*, OpKind::*};
        let ops = 32;
        let op_kinds = [
            (Write, 2),
            (Write, 2),
            (WriteImmediate, 4),
            (Send, 2),
            (Read, 2),
            (ReadBack, 3),
            (Repeat, 2),
            (Repeat, 4),
            (Atomic, 8),
            (Rmr, 5),
        ];
        let fault_kinds = [
            (RailDown, 2),
            (AllRailsDown, 4),
            (LongOutage, 16),
            (OneWay, 3),
            (LostAcknowledgements, 2),
            (Lossy, 3),
            (SmallMtu, 5),
            (Withdrawal, 5),
            (Reset, 8),
            (RefusedPost, 4),
            (FailedQuiesce, 12),
            (DeadDevice, 6),
        ];
        let rails = random.u8(2..=4);
        let features = |()| match random.u8(0..16) {
            0 | 1 => Features::empty(),
            2 => Features::from_bits_truncate(random.u16(..)),
            _ => Features::all(),
        };
        Self {
            features: [(); 2].map(features),
            megabits: (0..rails).map(|_| [0, 100, 100, 400][random.usize(0..4)]).collect(),
            measures: random.bool(),
            first_rail: 0,
            late_rail: None,
            is_software: random.u8(0..4) == 0,
            has_plain_retries: random.bool(),
            slowness: (0..rails).map(|_| [1, 1, 2, 8][random.usize(0..4)]).collect(),
            mtu: 256 << random.u8(0..=4),
            reports_psn: [(); 2].map(|()| random.u8(0..12) > 0),
            flushes_local_errors: random.bool(),
            is_required: random.bool(),
            idle_timeout: (random.u8(0..3) == 0)
                .then(|| Duration::from_millis(random.u64(1..1000))),
            drops_prompts: random.u8(0..16) == 0,
            has_watcher: [(); 2].map(|()| random.bool()),
            spreads: random.u8(0..8) == 0,
            has_srq: [(); 2].map(|()| random.u8(0..8) == 0),
            pause: Duration::from_millis(if random.u8(0..8) == 0 { 400 } else { 0 }),
            depth: 8,
            places_late: random.bool(),
            polling_slowness: [(); 2].map(|()| [1, 1, 1, 4][random.usize(0..4)]),
            worker_slowness: [(); 2].map(|()| [1, 1, 2, 10][random.usize(0..4)]),
            fast_steps: 0,
            batch: [4, ops, ops][random.usize(0..3)],
            ops,
            op_kinds: subset(random, &op_kinds, Write),
            large_eighths: [0, 2, 4, 4, 7, 8][random.usize(0..6)],
            signals_last_only: false,
            has_fences: random.bool(),
            has_ia_rail_only_regions: random.u8(0..6) == 0,
            frees_regions: random.bool(),
            flawed_op: on_one_side(random, 6, ops),
            disconnects_after: on_one_side(random, 16, ops),
            faults: random.u32(0..6),
            fault_kinds: subset(random, &fault_kinds, RailDown),
        }
    }

    fn narrow(&mut self, random: &mut Rng, focus: Focus) {
        use {FaultKind::*, OpKind::*};
        if focus == Focus::Anything {
            return;
        }
        self.disconnects_after = [None; 2];
        self.pause = Duration::ZERO;
        self.flawed_op = match focus {
            Focus::FlawedStriping | Focus::FlawedFailover => on_one_side(random, 1, self.ops),
            Focus::Keys => on_one_side(random, 2, self.ops),
            _ => [None; 2],
        };
        self.has_ia_rail_only_regions = focus == Focus::DyingDevices;
        self.frees_regions = matches!(focus, Focus::Keys | Focus::FlawedStriping);
        // What one side does before the other has heard of a loss shows only if that one is slow.
        if matches!(focus, Focus::Refusals | Focus::Failover | Focus::Keys) && random.bool() {
            self.polling_slowness[random.usize(0..2)] = 12;
            self.batch = 4;
        }
        match focus {
            Focus::Anything => {}
            Focus::Striping | Focus::FlawedStriping => {
                self.op_kinds = vec![if random.bool() { Write } else { Read }, Repeat];
                self.large_eighths = 8;
            }
            Focus::DeepQueue => {
                self.slowness = vec![1, 1, 8, 8];
                self.megabits = vec![0; 4];
                self.fast_steps = 60_000;
                self.depth = 64;
                self.ops = 240;
                self.batch = self.ops;
                self.op_kinds = vec![Repeat];
                self.large_eighths = 8;
                self.has_fences = false;
                self.faults = self.faults.min(1);
            }
            Focus::Refusals => {
                self.op_kinds = vec![Write, Write, ReadBack];
                self.large_eighths = 4;
                self.faults = 12;
                self.fault_kinds = vec![RefusedPost];
            }
            Focus::DyingDevices => {
                self.op_kinds = vec![Write, if random.u8(0..4) > 0 { Write } else { Send }];
                self.faults = 6;
                self.fault_kinds = vec![DeadDevice, RefusedPost];
            }
            Focus::Failover | Focus::FlawedFailover => {
                self.op_kinds = vec![Write, Send, Read, ReadBack];
                self.large_eighths = random.u8(0..2);
                self.faults = 8;
                self.fault_kinds = vec![RailDown, OneWay, LostAcknowledgements, RefusedPost];
            }
            Focus::Flapping => {
                self.reports_psn = [true; 2];
                self.depth = 32;
                self.ops = 160;
                self.batch = self.ops;
                self.op_kinds = vec![Write, Write, WriteImmediate, Send, Read, Repeat];
                self.faults = 24;
                self.fault_kinds = vec![RailDown, OneWay, LostAcknowledgements];
            }
            Focus::Suppressed => {
                self.ops = 100;
                self.batch = self.ops;
                self.signals_last_only = true;
                self.op_kinds = vec![Write, Send];
                self.large_eighths = 0;
            }
            Focus::Hiccups => {
                self.features = [Features::all(); 2];
                self.has_plain_retries = true;
                self.reports_psn = [(); 2].map(|()| random.bool());
                self.op_kinds = vec![Write, Write, Atomic, Send];
                self.large_eighths = random.u8(0..3);
                self.faults = 4;
                self.fault_kinds =
                    vec![RailDown, AllRailsDown, OneWay, LostAcknowledgements, Withdrawal];
            }
            Focus::Laziness => {
                self.features = [Features::all(); 2];
                self.is_required = false;
                self.idle_timeout = Some(Duration::from_millis(random.u64(1..300)));
                self.pause = Duration::from_millis(900);
                self.ops = 16;
                self.batch = 4;
                self.large_eighths = random.u8(0..3);
                self.frees_regions = true;
                self.is_software = random.bool();
                self.faults = self.faults.saturating_sub(1);
            }
            Focus::SharedReceives => {
                self.has_srq = [true, random.bool()];
                self.is_software = random.u8(0..4) > 0;
                self.op_kinds = vec![Send, Send, WriteImmediate, Write];
                self.faults = 8;
                self.fault_kinds = vec![RailDown, OneWay, LostAcknowledgements, RefusedPost];
            }
            Focus::Keys => {
                self.op_kinds = vec![Write, if random.bool() { Rmr } else { Read }];
                self.fault_kinds = vec![RailDown, RefusedPost];
            }
        }
    }

    /// An earlier release knows neither a first path off rail 0 nor a rail that comes late. An RMR
    /// never gets rkeys on a rail that has come after its bind.
    fn add_rail_changes(&mut self, random: &mut Rng) {
        match random.u8(0..8) {
            _ if !self.both_have(Features::all()) => {}
            0 if !self.is_primary_pinned() => self.first_rail = 1,
            1 if !self.op_kinds.contains(&OpKind::Rmr) && !self.is_required => {
                self.late_rail =
                    Some((random.usize(0..2), Duration::from_millis(random.u64(0..2000))));
            }
            _ => {}
        }
    }

    /// Whether an SRQ keeps the primary path on rail 0, since each rail has a device of its own.
    pub fn is_primary_pinned(&self) -> bool {
        !self.is_software && self.has_srq.contains(&true)
    }

    /// The features of one side of this connection.
    pub fn features_of(&self, side: usize) -> Features {
        match self.idle_timeout.is_some() && !self.is_required {
            true => self.features[side],
            false => self.features[side] - Features::LAZY_PATHS,
        }
    }

    pub fn is_lazy(&self) -> bool {
        let needed = Features::LAZY_PATHS | Features::DRAINS | Features::RAIL_UPDATES;
        (self.features_of(0) & self.features_of(1)).contains(needed)
    }

    pub fn both_have(&self, features: Features) -> bool {
        self.features.iter().all(|own| own.contains(features))
    }

    pub fn rails(&self) -> usize {
        self.slowness.len()
    }
}
