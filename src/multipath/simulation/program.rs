//! One side's program, and what the DAT layer does for it: posting, RMRs, freeing regions and
//! disconnecting.

use super::{
    checker::PostedOp,
    evd::{Evds, RECEIVE_QUEUE},
    fabric::{Fabric, address},
    host::Host,
    memory::Run,
    qp::Receive,
    regions::{self, BOUND, TARGETS},
    scenario::{OpKind, RECONNECT_TIMEOUT},
    workload::{self, Workload},
};
use crate::{
    multipath::{
        engine::{Config, Engine, QpId},
        wire::Terms,
    },
    transport::{Operation, Request, SendFlags},
};
use std::{
    sync::{Arc, Weak},
    time::Duration,
};

/// How many receives a program keeps posted.
const RECEIVES: usize = 3;
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_DEMOTION: Duration = Duration::from_secs(2);

struct Rmr {
    /// The alias rkey that programs know. It grants no access.
    key: u32,
    real_key: u32,
    /// The number of the op that binds it.
    bind: usize,
}

struct FreedRegion {
    key: u32,
    /// Alive until the peer has confirmed the revocation.
    revocation: Weak<()>,
}

pub struct Program {
    pub engine: Engine,
    pub evds: Evds,
    /// The engine's `poll_timeout` when it last advanced.
    pub timeout: Option<Duration>,
    pub receives_posted: usize,
    pub has_disconnected: bool,
    side: usize,
    /// The op before which the program last paused, and the end of that pause.
    pause: Option<(usize, Duration)>,
    rmrs: Vec<Rmr>,
    freed: Vec<FreedRegion>,
}

impl Program {
    /// Side 0 connects, and side 1 accepts.
    pub fn new(fabric: &mut Fabric, side: usize, first: QpId) -> Self {
        let scenario = &fabric.scenario;
        let first_rail = scenario.first_rail;
        let terms = Terms { token: [0; 16], qualifier: 1, features: scenario.features_of(1) };
        let config = Config {
            rails: fabric.sides[side].rails.clone(),
            features: scenario.features_of(side),
            waits_when_idle: false,
            longest_demotion: LONGEST_DEMOTION,
            measures: scenario.measures,
            times_data_qps: !scenario.is_software,
            request_depth: fabric.scenario.depth as u32,
            reconnect_timeout: RECONNECT_TIMEOUT,
            heartbeat_interval: HEARTBEAT_INTERVAL,
            is_required: fabric.scenario.is_required,
            idle_timeout: scenario.idle_timeout.unwrap_or_default(),
            spreads: scenario.spreads,
            shares_receives: scenario.has_srq[side],
        };
        let evds = Evds::default();
        let mut engine = Engine::new(config, first, evds.cursors.clone());
        let host = &mut Host { fabric, side };
        engine.attach_first(host, first, first_rail as u8, [first_rail as u8, 0][side]);
        match side {
            0 => engine.become_active(host, terms, address(1, first_rail)),
            _ => engine.become_passive(host, address(0, first_rail)),
        }
        Self {
            engine,
            evds,
            timeout: None,
            receives_posted: 0,
            has_disconnected: false,
            side,
            pause: None,
            rmrs: Vec::new(),
            freed: Vec::new(),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.has_disconnected || self.engine.cause.is_some()
    }

    /// Does one thing, if there is any to do. Returns whether the engine needs to advance.
    pub fn act(&mut self, fabric: &mut Fabric, peer: &Self) -> bool {
        let side = self.side;
        let checker = &fabric.checkers[side];
        let posted = checker.ops.len();
        let room = if fabric.scenario.signals_last_only {
            fabric.scenario.ops
        } else if posted.is_multiple_of(fabric.scenario.batch) {
            1
        } else {
            fabric.scenario.depth
        };
        if self.has_ended() {
            false
        } else if self.receives_posted < fabric.checkers[1 - side].receives_filled + RECEIVES {
            let id = self.receives_posted;
            self.receives_posted += 1;
            let segments = workload::receive_segments(id);
            let id = RECEIVE_QUEUE | id as u64;
            if fabric.scenario.has_srq[side] {
                fabric.sides[side].srq.push_back(Receive { id, segments });
                return false;
            }
            !self.engine.post_receive(&mut Host { fabric, side }, id, &segments)
        } else if let Some(key) = fabric.sides[side].invalidated.pop() {
            let real_key = self.rmrs.iter().find(|rmr| rmr.key == key).unwrap().real_key;
            self.free(fabric, key);
            self.free(fabric, real_key);
            true
        } else if !fabric.sides[side].is_established {
            false
        } else if fabric.scenario.disconnects_after[side] == Some(posted) {
            self.has_disconnected = true;
            self.engine.stop(&mut Host { fabric, side });
            true
        } else if fabric.scenario.frees_regions && fabric.random.u8(0..16) == 0 {
            self.free_or_register(fabric)
        } else if posted < fabric.scenario.ops && checker.open_ops().len() < room {
            if self.pauses(fabric, posted) {
                return false;
            }
            let op = self.choose_op(fabric, peer);
            self.post(fabric, op)
        } else {
            false
        }
    }

    /// Whether the program is pausing before op `number`.
    fn pauses(&mut self, fabric: &mut Fabric, number: usize) -> bool {
        if number.is_multiple_of(fabric.scenario.batch)
            && self.pause.is_none_or(|it| it.0 != number)
        {
            self.pause =
                Some((number, fabric.now + fabric.scenario.pause.mul_f32(fabric.random.f32())));
        }
        self.pause.is_some_and(|(_, end)| fabric.now < end)
    }

    fn free(&mut self, fabric: &mut Fabric, key: u32) -> Weak<()> {
        let ack_guard = Arc::new(());
        let revocation = Arc::downgrade(&ack_guard);
        if fabric.sides[self.side].regions.free(key) {
            self.engine.revoke(key, ack_guard);
        }
        revocation
    }

    /// Frees a region that the peer is not using, or registers it again. As in `MultiPd`, no new
    /// region gets its rkey before the peer has acknowledged the revocation.
    fn free_or_register(&mut self, fabric: &mut Fabric) -> bool {
        let key = TARGETS[fabric.random.usize(0..TARGETS.len())];
        let peer = &fabric.checkers[1 - self.side];
        // A program that has seen a write's tail does not wait for the writer's completion.
        let is_used = (peer.statuses.len()..peer.ops.len()).any(|number| {
            let op = &peer.ops[number];
            op.remote.key == key && !(op.is_write() && number < peer.landed)
        });
        if is_used || peer.ops.len() == fabric.scenario.ops {
            return false;
        }
        match self.freed.iter().position(|freed| freed.key == key) {
            None => {
                let revocation = self.free(fabric, key);
                self.freed.push(FreedRegion { key, revocation });
            }
            Some(index) if self.freed[index].revocation.strong_count() == 0 => {
                self.freed.remove(index);
                fabric.sides[self.side].regions.register_again(key);
            }
            Some(_) => {}
        }
        true
    }

    fn choose_op(&mut self, fabric: &mut Fabric, peer: &Self) -> PostedOp {
        let Fabric { random, scenario, checkers, sides, .. } = fabric;
        let earlier = &checkers[self.side].ops;
        let peer_regions = &sides[1 - self.side].regions;
        let mut open_keys: Vec<_> =
            TARGETS.into_iter().filter(|&key| peer_regions.is_registered(key)).collect();
        let confirmed = peer.freed.iter().filter(|freed| freed.revocation.strong_count() == 0);
        let mut closed_keys: Vec<_> = confirmed.map(|freed| freed.key).collect();

        // An RMR's key may be passed on once its bind has completed, or by any later op.
        let peer_checker = &checkers[1 - self.side];
        let known = peer_checker.landed.max(peer_checker.statuses.len());
        let mut open_rmr = None;
        for rmr in peer.rmrs.iter().filter(|rmr| rmr.bind < known && !peer.has_ended()) {
            if earlier.iter().any(|op| op.operation == Operation::SendInvalidate(rmr.key)) {
                closed_keys.push(rmr.key);
            } else {
                open_keys.extend([rmr.key; 2]);
                open_rmr.get_or_insert(rmr.key);
            }
        }

        let kind = *random.choice(&scenario.op_kinds).unwrap();
        let invalidated = open_rmr.filter(|_| random.bool());
        let mut workload = Workload { random, scenario, earlier, open_keys, closed_keys };
        match (kind, invalidated) {
            _ if scenario.flawed_op[self.side] == Some(earlier.len()) => workload.flawed(),
            (OpKind::Rmr, Some(key)) => workload.transfer(Operation::SendInvalidate(key)),
            (OpKind::Rmr, None) => {
                let regions = &mut sides[self.side].regions;
                let key = regions.add(0..0);
                let real_key = regions.add(regions::addresses(BOUND));
                regions.export_rkeys(key);
                self.engine.announce_rmr(key, regions.export_rkeys(real_key));
                self.rmrs.push(Rmr { key, real_key, bind: earlier.len() });
                workload.transfer(Operation::Bind(Some(key)))
            }
            _ => workload.next(kind),
        }
    }

    /// As `Connection::post_request`. Returns whether the engine needs to advance.
    fn post(&mut self, fabric: &mut Fabric, op: PostedOp) -> bool {
        let side = self.side;
        let checker = &mut fabric.checkers[side];
        let number = checker.ops.len();
        checker.ops.push(op.clone());
        let payload = [Run::whole(Some(number), op.length)];
        let is_inline = workload::is_inline(&op);
        checker.memory.fill(&op.source, &payload);
        let mut flags = SendFlags::empty();
        flags.set(SendFlags::SIGNALLED, op.signalled);
        flags.set(SendFlags::FENCED, op.fenced);
        let request = Request {
            id: number as u64,
            operation: op.operation,
            segments: &op.segments,
            length: op.length,
            remote: op.remote,
            flags,
        };
        let host = &mut Host { fabric, side };
        let is_direct = self.engine.post_direct(host, &request, is_inline);
        if !is_direct {
            self.engine.add_request(host, &request, is_inline);
        }
        if is_inline {
            fabric.checkers[side].memory.fill(&op.source, &[Run::whole(None, op.length)]);
        }
        !is_direct
    }
}
