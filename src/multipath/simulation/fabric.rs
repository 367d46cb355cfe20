//! Two hosts' devices and the rails between them: the state that the simulation acts on, and
//! the making and closing of connections.

use super::{
    causes::History,
    checker::Checker,
    faults::Rail,
    jobs::Job,
    memory::Run,
    mutations::Defect,
    qp::{Input, Qp, Receive},
    regions::Regions,
    scenario::{Focus, Scenario},
};
use crate::{
    multipath::{
        engine::{Liveness, LocalRail, QpId},
        null_io::local_rail,
        wire::{JoinReply, QpRole},
    },
    transport::{ConnectionEvent, Remote, Status, sequence::PSN_MASK},
};
use fastrand::Rng;
use std::{collections::VecDeque, net::IpAddr, time::Duration};

pub struct Side {
    pub regions: Regions,
    pub is_established: bool,
    /// The keys of RMRs that the peer has invalidated, and that have yet to be closed.
    pub invalidated: Vec<u32>,
    pub quiesces_to_fail: u32,
    pub srq: VecDeque<Receive>,
    /// For each rail, what the engine has said of it.
    pub liveness: [Liveness; 4],
    pub prompted: Vec<IpAddr>,
    /// The rails that the engine has been given.
    pub rails: Vec<LocalRail>,
    /// For each rail, the time until which it is withdrawn.
    pub withdrawals: [Duration; 4],
    /// Each with the ID of its QP.
    pub jobs: VecDeque<(usize, Job)>,
}

pub struct Fabric {
    pub random: Rng,
    pub scenario: Scenario,
    pub defect: Option<Defect>,
    pub now: Duration,
    pub rails: Vec<Rail>,
    pub sides: [Side; 2],
    /// One checker for each side, which follows the ops that this side posts.
    pub checkers: [Checker; 2],
    pub history: History,
    /// The results of all atomics. A QP keeps the index of each in place of its value.
    pub answers: Vec<Vec<Run>>,
    /// Indexed by `QpId`.
    pub qps: Vec<Qp>,
    /// The QPs that have not been closed.
    pub active: Vec<usize>,
}

pub fn address(side: usize, rail: usize) -> IpAddr {
    [198, 18, rail as u8, side as u8 + 1].into()
}

impl Fabric {
    pub fn new(seed: u64, focus: Focus, defect: Option<Defect>) -> Self {
        let mut random = Rng::with_seed(seed);
        let scenario = Scenario::new(&mut random, focus);
        let side = |()| Side {
            regions: Regions::new(),
            is_established: false,
            invalidated: Vec::new(),
            quiesces_to_fail: 0,
            srq: VecDeque::new(),
            liveness: Default::default(),
            prompted: Vec::new(),
            rails: Vec::new(),
            withdrawals: Default::default(),
            jobs: VecDeque::new(),
        };
        Self {
            rails: vec![Rail::default(); scenario.rails()],
            random,
            scenario,
            defect,
            now: Duration::ZERO,
            sides: [(); 2].map(side),
            checkers: Default::default(),
            history: History::default(),
            answers: Vec::new(),
            qps: Vec::new(),
            active: Vec::new(),
        }
    }

    /// Brings a side's rails up to date, as `Rails` does. Returns whether they have changed.
    pub fn refresh_rails(&mut self, side: usize) -> bool {
        let Self { scenario, now, .. } = self;
        let is_missing = scenario.late_rail.is_some_and(|(late, time)| late == side && *now < time);
        let Side { rails, withdrawals, regions, .. } = &mut self.sides[side];
        let describe = |rail| LocalRail {
            megabits: scenario.megabits[rail],
            is_on_own_device: rail == 0 || scenario.is_software,
            is_withdrawn: *now < withdrawals[rail],
            ..local_rail(address(side, rail))
        };
        regions.rails = scenario.rails() - usize::from(is_missing);
        std::mem::replace(rails, (0..regions.rails).map(describe).collect()) != *rails
    }

    /// Creates two QPs that face each other, and returns the active side's. PSNs start shortly
    /// before they wrap.
    pub fn add_qp_pair(&mut self, rail: usize, qp_role: QpRole) -> usize {
        let first = self.qps.len();
        if matches!(qp_role, QpRole::Data | QpRole::Control) {
            self.rails[rail].first_join.get_or_insert(self.now);
        }
        let psns = [(); 2].map(|()| PSN_MASK - self.random.u32(0..4000));
        for side in 0..2 {
            self.qps.push(Qp {
                qp_id: (first + side) as QpId,
                rail,
                is_control: qp_role != QpRole::Data,
                has_been_primary: first == 0,
                next_psn: psns[side],
                expected_psn: psns[1 - side],
                ..Qp::default()
            });
            self.active.push(first + side);
        }
        first
    }

    pub fn accept(&mut self, qp_id: usize) {
        let join_addresses = self.sides[1].rails.iter().map(LocalRail::join_address).collect();
        let join_reply = JoinReply { probe_address: Remote::default(), join_addresses }.encode();
        self.qps[qp_id].is_connected = true;
        self.qps[qp_id ^ 1].is_connected = true;
        let is_answered = self.send(qp_id, Input::Event(ConnectionEvent::Established(join_reply)));
        // A connection manager repeats a lost RTU. On a control QP a message may come first.
        if is_answered && (!self.qps[qp_id].is_control || self.passes(0, self.qps[qp_id].rail)) {
            let established = ConnectionEvent::Established(Vec::new());
            self.qps[qp_id].inputs.push_back(Input::Event(established));
        }
    }

    /// Notes that the active side has a join reply. A lazy connection could from now on join on every
    /// rail that the first reply names, and must when it needs to.
    pub fn note_join_reply(&mut self, qp_id: usize, reply: &[u8]) {
        let Some(reply) = JoinReply::decode(reply) else { return };
        let is_first = self.rails.iter().all(|rail| rail.first_reply.is_none());
        self.rails[self.qps[qp_id].rail].first_reply.get_or_insert(self.now);
        if is_first && self.scenario.is_lazy() {
            let known = reply.join_addresses.len().min(self.sides[0].rails.len());
            for rail in &mut self.rails[..known] {
                rail.first_join.get_or_insert(self.now);
            }
        }
    }

    /// Sends a connection manager's message to the peer of `from`. Returns whether it arrives.
    pub fn send(&mut self, from: usize, input: Input) -> bool {
        let qp = &self.qps[from];
        let arrives = self.passes(qp.side(), qp.rail);
        if arrives {
            self.qps[from ^ 1].inputs.push_back(input);
        }
        arrives
    }

    /// Puts a QP in the error state. A working device first places what it has accepted.
    pub fn fail(&mut self, qp_id: usize, status: Status) {
        self.place(qp_id, usize::MAX);
        self.qps[qp_id].flush(status);
    }

    pub fn release(&mut self, qp_id: usize) {
        self.active.retain(|&other| other != qp_id);
    }

    /// Picks the next input for a side. Each QP's inputs keep their order, but those of different
    /// QPs do not.
    pub fn next_input(&mut self, side: usize) -> Option<(usize, Input)> {
        let start = self.random.usize(0..=self.active.len());
        let mut qp_ids = self.active[start..].iter().chain(&self.active[..start]);
        let qp_id =
            *qp_ids.find(|&&qp_id| qp_id % 2 == side && !self.qps[qp_id].inputs.is_empty())?;
        Some((qp_id, self.qps[qp_id].inputs.pop_front()?))
    }
}
