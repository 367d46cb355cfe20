//! The driver calls that a worker makes for an engine: in order, but some time after it has asked.

use super::{
    fabric::Fabric,
    mutations::Defect,
    qp::{Input, Quiesce},
};
use crate::{
    multipath::{
        engine::{QpId, Tag},
        wire::Join,
    },
    transport::{ConnectionEvent, Status},
};

pub enum Job {
    Join(Join),
    Disconnect,
    Quiesce,
}

impl Fabric {
    /// Runs the oldest of a side's jobs, if it has any.
    pub fn run_job(&mut self, side: usize) {
        let Some((qp_id, job)) = self.sides[side].jobs.pop_front() else { return };
        match job {
            Job::Join(join) => {
                self.qps[qp_id].inputs.push_back(Input::JoinSent);
                let is_dropped = side == 1 && self.scenario.drops_prompts;
                if is_dropped || !self.send(qp_id, Input::Join(join)) {
                    self.release(qp_id ^ 1);
                }
            }
            Job::Disconnect => {
                self.fail(qp_id, Status::Flushed);
                self.qps[qp_id ^ 1].has_missed_disconnect =
                    !self.send(qp_id, Input::Event(ConnectionEvent::Disconnected));
                if self.qps[qp_id].is_closed {
                    self.release(qp_id);
                }
            }
            Job::Quiesce => self.quiesce(side, qp_id),
        }
    }

    fn quiesce(&mut self, side: usize, qp_id: usize) {
        if self.sides[side].quiesces_to_fail > 0 {
            self.sides[side].quiesces_to_fail -= 1;
            self.qps[qp_id].lose_completions();
        }
        if self.defect != Some(Defect::QuiesceStopsNothing) {
            self.fail(qp_id, Status::Flushed);
        }
        let qp = &mut self.qps[qp_id];
        for _ in 0..2 {
            qp.complete(Tag::DrainWr.id(qp_id as QpId), Status::Flushed);
        }
        if qp.is_silent {
            // Some drivers claim success for a dead device.
            qp.quiesce = if self.random.u8(0..4) == 0 { Quiesce::Hangs } else { Quiesce::Refused };
        }
        let is_refused = qp.quiesce == Quiesce::Refused;
        qp.inputs.push_back(if is_refused { Input::QuiesceFailed } else { Input::DrainStarted });
    }
}
