//! What goes wrong with rails and devices, and for how long.

use super::{
    fabric::Fabric,
    qp::Input,
    scenario::{FaultKind, RECONNECT_TIMEOUT},
};
use crate::transport::{ConnectionEvent, Status};
use std::time::Duration;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum RailState {
    #[default]
    Healthy,
    Down,
    /// What this side sends is lost, its acknowledgements included.
    Mute(usize),
    LosesAcknowledgements,
    /// Half of all packets are lost.
    Lossy,
    /// Only small packets pass.
    SmallMtu,
}

#[derive(Clone, Default)]
pub struct Rail {
    state: RailState,
    /// When its latest fault ends, or has ended.
    pub healthy_from: Duration,
    /// When the first join on this rail began. The active side learns of the other rails over rail
    /// 0, which may take long.
    pub first_join: Option<Duration>,
    /// When the active side first had a join reply on it.
    pub first_reply: Option<Duration>,
}

impl Fabric {
    pub fn rail_state(&self, rail: usize) -> RailState {
        let rail = &self.rails[rail];
        if self.now < rail.healthy_from { rail.state } else { RailState::Healthy }
    }

    /// Whether a packet that `side` sends now arrives.
    pub fn passes(&mut self, side: usize, rail: usize) -> bool {
        match self.rail_state(rail) {
            RailState::Healthy | RailState::LosesAcknowledgements | RailState::SmallMtu => true,
            RailState::Down => false,
            RailState::Mute(mute) => mute != side,
            RailState::Lossy => self.random.bool(),
        }
    }

    /// Tries to inject a fault, and returns whether it did. It seldom picks a rail with none of the
    /// programs' work on it.
    pub fn inject_fault(&mut self) -> bool {
        let Some(&qp_id) = self.random.choice(&self.active) else { return false };
        let qp = &self.qps[qp_id];
        let is_idle = qp.is_control || (qp.send_queue.is_empty() && qp.unplaced.is_empty());
        if is_idle && self.random.u8(0..32) > 0 {
            return false;
        }
        let rail = qp.rail;
        let is_primary = qp.has_been_primary;
        let side = self.random.usize(0..2);
        let kind = *self.random.choice(&self.scenario.fault_kinds).unwrap();
        // The death of the primary path's device ends the schedule, so it is made rarer.
        if kind == FaultKind::DeadDevice && is_primary && self.random.u8(0..8) > 0 {
            return false;
        }
        let mut length = Duration::from_millis(self.random.u64(1..2500));
        let mut rails = rail..rail + 1;
        self.history.first_fault.get_or_insert(self.now);
        // After a fault, the completions for tails that were acknowledged may be lost.
        for checker in &mut self.checkers {
            checker.acknowledged_tails.clear();
        }
        log::debug!("{:?}: {kind:?}, on side {side} and rail {rail}", self.now);
        self.history.has_failed_qp |= matches!(
            kind,
            FaultKind::Reset
                | FaultKind::RefusedPost
                | FaultKind::FailedQuiesce
                | FaultKind::DeadDevice
        );
        let state = match kind {
            FaultKind::RailDown => RailState::Down,
            FaultKind::AllRailsDown => {
                rails = 0..self.rails.len();
                RailState::Down
            }
            FaultKind::LongOutage => {
                rails = 0..if self.random.bool() { self.rails.len() } else { 1 };
                length = RECONNECT_TIMEOUT / 2 + length * 3;
                RailState::Down
            }
            FaultKind::OneWay => RailState::Mute(side),
            FaultKind::LostAcknowledgements => RailState::LosesAcknowledgements,
            FaultKind::Lossy => RailState::Lossy,
            FaultKind::SmallMtu => RailState::SmallMtu,
            FaultKind::Withdrawal => {
                self.sides[side].withdrawals[rail] = self.now + length;
                self.rail_state(rail)
            }
            FaultKind::Reset => {
                if self.qps[qp_id].has_carried_work {
                    self.history.has_reset = true;
                    for end in [qp_id, qp_id ^ 1] {
                        self.fail(end, Status::Flushed);
                        self.qps[end].inputs.push_back(Input::Event(ConnectionEvent::Broken));
                    }
                }
                return true;
            }
            FaultKind::RefusedPost => {
                let is_control = self.random.u8(0..4) == 0;
                let refusals = if is_control || self.random.bool() { u32::MAX } else { 1 };
                for qp_id in self.qps_on(side, rail) {
                    if self.qps[qp_id].is_control == is_control {
                        self.qps[qp_id].posts_before_refusal = self.random.u32(0..3);
                        self.qps[qp_id].refusals = refusals;
                    }
                }
                return true;
            }
            FaultKind::FailedQuiesce => {
                self.sides[side].quiesces_to_fail += 1;
                RailState::Down
            }
            FaultKind::DeadDevice => {
                self.kill_device(side, rail);
                RailState::Down
            }
        };
        for rail in &mut self.rails[rails] {
            rail.state = state;
            rail.healthy_from = rail.healthy_from.max(self.now + length);
        }
        true
    }

    /// Writes that the device has acknowledged and not yet placed are lost with it. QPs that are
    /// made after its reset work again.
    fn kill_device(&mut self, side: usize, rail: usize) {
        for qp_id in self.qps_on(side, rail) {
            let qp = &mut self.qps[qp_id];
            self.history.has_lost_primary_device |= qp.has_been_primary;
            qp.unplaced.clear();
            qp.lose_completions();
            qp.flush(Status::Flushed);
            qp.inputs.push_back(Input::DeviceFailed);
        }
    }

    fn qps_on(&self, side: usize, rail: usize) -> Vec<usize> {
        let qp_ids = self.active.iter().copied();
        qp_ids.filter(|&qp_id| qp_id % 2 == side && self.qps[qp_id].rail == rail).collect()
    }
}
