//! One schedule: two programs and the fabric take random turns until all is done.

use super::{
    checker::{Promise, Violation},
    evd,
    fabric::{Fabric, address},
    faults::RailState,
    host::Host,
    mutations::Defect,
    program::Program,
    qp::{Input, Qp, Quiesce},
    scenario::Focus,
};
use crate::{
    multipath::{
        engine::{Cause, QpId},
        wire::{Features, PROMPT_ANSWER, QpRole},
    },
    queue::Direction,
    transport::ConnectionEvent,
};
use std::time::Duration;

const STEP: Duration = Duration::from_micros(250);
const FAST_STEP: Duration = Duration::from_micros(2);
pub const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// After a `Hold`, a send that only rail 0 can carry waits up to this long for the next drain.
const HOLD_TIME: Duration = Duration::from_secs(1);
/// How long the next op may take to complete: twice the longest series of faults and timeouts.
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Survived,
    Disconnected,
    /// With the cause that the first engine to end has named.
    Broken(Cause),
}

pub struct World {
    fabric: Fabric,
    programs: [Program; 2],
    faults_left: u32,
    /// Why the engines have ended the connection, in the order in which they did.
    causes: Vec<Cause>,
    is_cause_checked: [bool; 2],
}

impl World {
    pub fn new(seed: u64, focus: Focus, defect: Option<Defect>) -> Self {
        let mut fabric = Fabric::new(seed, focus, defect);
        for side in 0..2 {
            fabric.refresh_rails(side);
        }
        let first = fabric.add_qp_pair(fabric.scenario.first_rail, QpRole::Data);
        fabric.accept(first + 1);
        let programs = [0, 1].map(|side| Program::new(&mut fabric, side, (first + side) as QpId));
        let faults_left = fabric.scenario.faults;
        Self { fabric, programs, faults_left, causes: Vec::new(), is_cause_checked: [false; 2] }
    }

    pub fn run(mut self) -> Result<Outcome, Violation> {
        let mut steps = 0;
        let mut ended = [0; 2];
        let mut deadline = TIMEOUT;
        while self.fabric.now < deadline {
            let next_check = self.fabric.now + CHECK_INTERVAL;
            while self.fabric.now < next_check {
                steps += 1;
                self.fabric.now +=
                    if steps < self.fabric.scenario.fast_steps { FAST_STEP } else { STEP };
                self.step();
            }
            for side in 0..2 {
                if self.fabric.refresh_rails(side) {
                    self.turn(side, |program, _, host| {
                        program.engine.set_rails(host, host.fabric.sides[side].rails.clone());
                        true
                    });
                }
                self.disturb_if_idle(side);
                self.take_completions(side, Direction::Requests);
                self.take_completions(side, Direction::Receives);
            }
            let is_flushing = |qp: &Qp| {
                qp.has_been_primary && qp.is_given_up && !qp.is_closed && !qp.inputs.is_empty()
            };
            if self.fabric.qps.iter().any(is_flushing) {
                self.fabric.history.flushing_checks.push(self.fabric.now);
            }
            self.check_for_stall();
            self.verdict()?;
            if let Some(outcome) = self.outcome() {
                self.check_the_end(outcome);
                return self.verdict().map(|()| outcome);
            }
            let ended_now = self.fabric.checkers.each_ref().map(|checker| checker.statuses.len());
            if ended_now != ended {
                ended = ended_now;
                deadline = self.fabric.now + TIMEOUT;
            }
        }
        let detail = format!("it never finished: {ended:?} ops ended, causes {:?}", self.causes);
        Err(Violation { promise: Promise::Progress, detail })
    }

    fn step(&mut self) {
        let side = self.fabric.random.usize(0..2);
        let polls = 240 / self.fabric.scenario.polling_slowness[side];
        let jobs = 100 / self.fabric.scenario.worker_slowness[side];
        if self.programs[side].timeout.is_some_and(|timeout| timeout <= self.fabric.now) {
            self.turn(side, |program, _, host| {
                program.engine.handle_timeout(host);
                true
            });
        }
        let is_running = self.fabric.sides.iter().all(|side| side.is_established);
        match self.fabric.random.u32(0..1000) {
            0..16 if self.faults_left > 0 && is_running => {
                self.faults_left -= u32::from(self.fabric.inject_fault());
            }
            16..100 => self.turn(side, |program, peer, host| program.act(host.fabric, peer)),
            dice @ 100.. if dice < 100 + polls => {
                self.turn(side, |program, _, host| deliver(program, host));
            }
            dice @ 400.. if dice < 400 + jobs => self.fabric.run_job(side),
            500..530 => self.take_completions(side, Direction::Requests),
            530..560 => self.take_completions(side, Direction::Receives),
            _ => self.fabric.step(),
        }
    }

    /// An idle connection learns of a silent rail, or of a disconnect that was lost on one, only when
    /// its watcher reports a loss or its program needs it again.
    fn disturb_if_idle(&mut self, side: usize) {
        let Fabric { scenario, random, .. } = &mut self.fabric;
        let is_lazy = scenario.is_lazy();
        let is_due = match is_lazy {
            true => self.programs[1 - side].has_ended(),
            false => scenario.has_watcher[side],
        };
        if is_due && random.u8(0..4) == 0 {
            self.turn(side, |program, _, host| {
                program.engine.handle_prompt(host);
                program.engine.check_paths(host);
                true
            });
        }
    }

    fn take_completions(&mut self, side: usize, direction: Direction) {
        let host = &mut Host { fabric: &mut self.fabric, side };
        evd::take(&mut self.programs[side].engine, host, direction);
    }

    /// Lets one side act. If `act` returns true, its engine then advances.
    fn turn(
        &mut self,
        side: usize,
        act: impl FnOnce(&mut Program, &Program, &mut Host<'_>) -> bool,
    ) {
        let first_open = self.fabric.checkers[side].statuses.len();
        let [program, peer] = self.programs.get_disjoint_mut([side, 1 - side]).unwrap();
        let host = &mut Host { fabric: &mut self.fabric, side };
        if act(program, peer, host) {
            program.engine.advance(host);
            program.timeout = program.engine.poll_timeout();
        }
        for qp_id in program.engine.primary_qps() {
            self.fabric.qps[qp_id as usize].has_been_primary = true;
        }
        if let Some(cause) = program.engine.cause.filter(|_| !self.is_cause_checked[side]) {
            self.is_cause_checked[side] = true;
            self.causes.push(cause);
            log::debug!("{:?}: side {side} ends for {cause:?}", self.fabric.now);
            let can_tell = self.fabric.scenario.both_have(Features::BREAK_NOTICE)
                && program.engine.could_tell_peer;
            self.fabric.history.broke_at[side] =
                (cause.is_news_to_peer() && can_tell).then_some(self.fabric.now);
            let ops = &self.fabric.checkers[side].ops[first_open..];
            let has_occurred = self.fabric.has_occurred(side, cause, ops, peer.has_ended());
            self.fabric.checkers[side].require(has_occurred, Promise::Cause, || {
                format!("side {side} broke for {cause:?}, which has not occurred")
            });
        }
    }

    /// Checks that no op waits while every path is up and idle. `TIMEOUT` alone would miss a stall
    /// that a heartbeat, a later op or a later fault ends.
    fn check_for_stall(&mut self) {
        let fabric = &self.fabric;
        let is_idle = fabric.active.iter().all(|&qp_id| fabric.qps[qp_id].is_idle())
            && fabric.sides.iter().all(|side| side.jobs.is_empty())
            && !self.programs.iter().any(Program::has_ended)
            && fabric.history.last_hold.is_none_or(|time| fabric.now > time + HOLD_TIME)
            && self.has_every_path();
        for checker in self.fabric.checkers.iter_mut().filter(|_| is_idle) {
            let waiting = checker.open_ops().iter().position(|op| op.signalled);
            let waiting = waiting.map(|index| checker.statuses.len() + index);
            checker.require(waiting.is_none(), Promise::Progress, || {
                format!("op {waiting:?} waits while every QP is idle")
            });
        }
    }

    fn has_every_path(&self) -> bool {
        self.programs.iter().all(|program| {
            let paths = program.engine.statistics();
            paths.iter().filter(|path| path.is_up).count() == self.fabric.rails.len()
        })
    }

    /// Whether a lazy connection is down to its primary path, with no control QP if that is on rail 0.
    /// Off that rail's device, the path on rail 0 may stay too.
    fn is_suspended(&self) -> bool {
        let fabric = &self.fabric;
        let paths = self.programs.each_ref().map(|program| program.engine.statistics());
        let Some(primary) = paths[0].iter().find(|path| path.is_lead) else { return false };
        let may_stay = |rail| rail == primary.rail || (rail == 0 && !fabric.scenario.is_software);
        let is_needed = |qp: &Qp| {
            !qp.is_in_error && may_stay(qp.rail as u8) && (primary.rail != 0 || !qp.is_control)
        };
        let qps = fabric.active.iter().map(|&qp_id| &fabric.qps[qp_id]);
        qps.filter(|qp| qp.is_connected && !qp.is_closed && !qp.is_stale()).all(is_needed)
            && paths.iter().flatten().all(|path| {
                path.is_unneeded != path.is_up && (path.is_unneeded || may_stay(path.rail))
            })
    }

    fn verdict(&self) -> Result<(), Violation> {
        let violation = self.fabric.checkers.iter().find_map(|checker| checker.violation.clone());
        violation.map_or(Ok(()), Err)
    }

    /// How the schedule has ended. `None` while there is more to wait for.
    fn outcome(&self) -> Option<Outcome> {
        if self.programs.iter().any(Program::has_ended) {
            let is_over =
                (0..2).all(|side| self.programs[side].has_ended() && self.is_flushed(side));
            let has_disconnected = self.programs.iter().any(|program| program.has_disconnected);
            let outcome = match self.causes.first() {
                Some(&cause) if !has_disconnected => Outcome::Broken(cause),
                _ => Outcome::Disconnected,
            };
            return is_over.then_some(outcome);
        }
        let fabric = &self.fabric;
        let is_done = fabric.checkers.iter().all(|checker| {
            let messages = checker.ops.iter().filter(|op| op.operation.fills_a_receive());
            checker.statuses.len() == fabric.scenario.ops
                && checker.receives_filled == messages.count()
        });
        let is_healthy =
            (0..fabric.rails.len()).all(|rail| fabric.rail_state(rail) == RailState::Healthy);
        // A passive side whose test prompt has failed makes the connection keep its paths.
        let may_be_eager = fabric.scenario.drops_prompts || fabric.history.first_fault.is_some();
        let is_settled = match fabric.scenario.is_lazy()
            && (self.programs[1].engine.is_lazy() || !may_be_eager)
        {
            true => self.is_suspended(),
            false => self.has_every_path(),
        };
        // If its control QP and the DREQ are lost before it has said so, no path returns until the
        // active side next posts to that QP.
        let is_stale = |qp: &Qp| qp.side() == 0 && qp.is_stale();
        let is_cut_off = fabric.scenario.is_lazy()
            && fabric.scenario.drops_prompts
            && fabric.qps.iter().any(is_stale);
        let survives = is_done && is_healthy && (is_settled || is_cut_off);
        survives.then_some(Outcome::Survived)
    }

    /// Whether all of a side's work has completed. A quiesce that hangs counts as that, since the
    /// DAT layer gives up on it.
    fn is_flushed(&self, side: usize) -> bool {
        if !self.fabric.history.has_ended[side] && !self.programs[side].has_disconnected {
            return false;
        }
        let has_requests = self.fabric.checkers[side].open_ops().iter().any(|op| op.signalled);
        // A QP that dies takes with it the receives that it had from the SRQ, as a plain one would.
        let from_srq = |qp: &&Qp| qp.side() == side && self.fabric.scenario.has_srq[side];
        let lost: usize = self.fabric.qps.iter().filter(from_srq).map(|qp| qp.lost_receives).sum();
        let has_receives = self.fabric.checkers[1 - side].receives_ended
            + self.fabric.sides[side].srq.len()
            + lost
            < self.programs[side].receives_posted;
        let hangs =
            self.fabric.qps.iter().any(|qp| qp.side() == side && qp.quiesce == Quiesce::Hangs);
        // Suppressed requests that have failed are reported only once the QPs are quiesced.
        let has_inputs =
            |&qp_id: &usize| qp_id % 2 == side && !self.fabric.qps[qp_id].inputs.is_empty();
        let is_busy =
            !self.fabric.sides[side].jobs.is_empty() || self.fabric.active.iter().any(has_inputs);
        (!has_requests && !has_receives && !is_busy) || hangs
    }

    fn check_the_end(&mut self, outcome: Outcome) {
        let fabric = &mut self.fabric;
        // On verbs, a rail that is as slow as some are here can be taken for stalled.
        let is_undisturbed = !matches!(outcome, Outcome::Broken(_))
            && fabric.history.first_fault.is_none()
            && !fabric.history.has_failed_qp
            && fabric.scenario.is_software
            && !self.programs.iter().any(|program| program.engine.has_left_silent_path)
            && fabric.scenario.polling_slowness == [1; 2];
        for (program, checker) in self.programs.iter().zip(&mut fabric.checkers) {
            let has_failover =
                program.engine.statistics().iter().any(|path| path.traffic.failovers > 0);
            checker.require(!(is_undisturbed && has_failover), Promise::Ending, || {
                "a failover was counted, with no fault".into()
            });
        }
        for qp_id in 0..fabric.qps.len() {
            fabric.place(qp_id, usize::MAX);
        }
        // A lost NAK or completion would make good ops fail on a plain connection too, and so would
        // a primary path whose device dies with writes that it has acknowledged.
        let is_flaw_alone = outcome != Outcome::Disconnected
            && self.causes.iter().all(|cause| matches!(cause, Cause::Event | Cause::WorkFailed))
            && !fabric.scenario.has_ia_rail_only_regions
            && !fabric.history.has_lost_nak
            && !fabric.history.has_reset
            && !fabric.qps.iter().any(|qp| qp.is_silent);
        for checker in &mut fabric.checkers {
            if !fabric.history.has_lost_primary_device {
                checker.check_successes_have_landed();
            }
            if is_flaw_alone {
                checker.check_only_the_flawed_op_failed();
            }
        }
    }
}

/// Hands the engine one input, as `Shared` does. Returns whether the engine needs to advance.
fn deliver(program: &mut Program, host: &mut Host<'_>) -> bool {
    let Some((index, input)) = host.fabric.next_input(host.side) else { return false };
    log::trace!("{:?}: side {} QP {index}: {input:?}", host.fabric.now, host.side);
    let engine = &mut program.engine;
    let qp_id = index as QpId;
    match input {
        _ if host.fabric.qps[index].is_closed => return false,
        Input::Completion(completion) => {
            host.fabric.qps[index].confirm(&completion, host.fabric.now);
            return program.evds.poll(engine, host, qp_id, &completion);
        }
        Input::JoinSent => engine.handle_join_sent(host, qp_id),
        Input::DrainStarted => engine.handle_drain_started(host, qp_id),
        Input::QuiesceFailed => engine.handle_quiesce_failure(host, qp_id),
        Input::Message(message) => engine.handle_message(host, qp_id, &message.encode()),
        Input::Event(event) => {
            if let ConnectionEvent::Established(reply) = &event
                && host.fabric.qps[index].is_control
            {
                host.fabric.note_join_reply(index, reply);
            }
            engine.handle_event(host, qp_id, event)
        }
        Input::DeviceFailed => {
            engine.handle_rail_down(host, host.fabric.qps[index].rail as u8, true)
        }
        Input::Join(prompt) if host.side == 0 && engine.cause.is_none() => {
            if prompt.qp_role == QpRole::Prompt {
                engine.handle_prompt(host);
            }
            host.fabric.send(index, Input::Event(ConnectionEvent::Rejected(PROMPT_ANSWER.into())));
            host.fabric.release(index);
        }
        Input::Join(join)
            if engine.admits(host, &join, join.rail, address(0, join.rail.into())) =>
        {
            host.fabric.qps[index].inputs.push_front(Input::JoinSent);
            host.fabric.accept(index);
            engine.add_qp(host, &join, qp_id);
        }
        Input::Join(_) => {
            host.fabric.send(
                index,
                Input::Event(ConnectionEvent::Rejected(engine.reason_to_reject().into())),
            );
            host.fabric.release(index);
        }
    }
    true
}
