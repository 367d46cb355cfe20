//! The driver calls that create, change and destroy a connection's QPs. They take milliseconds on
//! hardware, so workers make them, outside the connection's lock.
//!
//! A connection's jobs run one at a time, in the order in which the engine asked for them. A job
//! takes its QP out of the `Network`, which holds the QP's inputs until the job puts it back.

use super::{
    Shared, State,
    network::Network,
    qp_factory::{OpenQp, QpFactory},
};
use crate::{
    multipath::{
        cq_owner::CqLease,
        engine::{QpId, Tag},
        wire::{Join, JoinAddress, QpRole},
    },
    runtime::reactor,
    transport::{ConnectRequest, ConnectionEvent, Result},
};
use std::mem;

pub enum Job {
    /// Registers the PZ's regions on every rail.
    RegisterOnRails,
    Join {
        to: JoinAddress,
        join: Join,
    },
    Accept {
        qp_role: QpRole,
        request: Box<dyn ConnectRequest>,
    },
    Disconnect,
    Quiesce,
    /// Queries the position of a QP that has been drained.
    Report,
    /// Disconnects and destroys a QP that has left the `Network`. If an earlier job had the QP
    /// then, that job has closed it, and only its leases are left.
    Close {
        qp: Option<OpenQp>,
        leases: Vec<Box<dyn CqLease>>,
    },
}

impl Job {
    /// Whether a failover waits for the job.
    fn is_urgent(&self) -> bool {
        matches!(self, Self::Quiesce | Self::Report)
    }
}

impl Shared {
    /// Has a worker run the jobs that are queued, unless a thread is about to.
    pub(super) fn schedule_jobs(&self, network: &mut Network) {
        if network.jobs.is_empty() {
            return;
        }
        // A runner that has yet to start may be queued behind the setup of many other connections.
        let is_urgent = network.jobs.iter().any(|(_, job)| job.is_urgent());
        let is_newly_urgent = is_urgent && !network.is_running && !network.has_urgent_runner;
        if mem::replace(&mut network.has_runner, true) && !is_newly_urgent {
            return;
        }
        network.has_urgent_runner |= is_urgent;
        let this = self.this.clone();
        let run = move || {
            if let Some(this) = this.upgrade() {
                this.run_jobs();
            }
        };
        match is_urgent {
            true => self.rails.reactor.offload_urgent(run),
            false => self.rails.reactor.offload(run),
        }
    }

    /// Runs jobs until none is left.
    pub(super) fn run_jobs(&self) {
        reactor::assert_may_block();
        let mut factory = self.factory.lock();
        loop {
            let mut state = self.state.lock();
            let Some(State { network, .. }) = &mut *state else { return };
            let next = network.jobs.pop_front();
            network.is_running = next.is_some();
            let Some((qp_id, job)) = next else {
                network.has_runner = false;
                network.has_urgent_runner = false;
                return;
            };
            let rail = network.rail_of(qp_id);
            // The program may post while its regions are being registered.
            let qp = if matches!(job, Job::RegisterOnRails) { None } else { network.take(qp_id) };
            drop(state);
            match (job, rail) {
                (Job::Close { qp, leases }, _) => self.close(qp, leases),
                (job, Some(rail)) => self.run(&mut factory, job, qp_id, rail, qp),
                // The engine has closed the QP since.
                (_, None) => {}
            }
        }
    }

    fn run(
        &self,
        factory: &mut QpFactory,
        job: Job,
        qp_id: QpId,
        rail: u8,
        mut qp: Option<OpenQp>,
    ) {
        let path = qp.as_mut().map(|qp| &mut qp.path);
        match job {
            Job::Join { to, join } => self.finish_creation(qp_id, factory.join(qp_id, to, join)),
            Job::Accept { qp_role, request } => {
                self.finish_creation(qp_id, factory.accept(qp_id, rail, qp_role, request))
            }
            Job::RegisterOnRails => factory.multi_pd.register_on_rails(factory.rails.adapters()),
            Job::Disconnect => {
                if let Some(Err(error)) = path.map(|path| path.stop()) {
                    log::warn!("{error}");
                }
                self.finish_job(qp_id, qp, |_| ());
            }
            Job::Quiesce => {
                let id = Tag::DrainWr.id(qp_id);
                let outcome = path.map(|path| path.quiesce(id, id));
                if let Some(Err(error)) = &outcome {
                    log::warn!("{error}");
                }
                self.finish_job(qp_id, qp, |State { engine, network, .. }| match outcome {
                    Some(Ok(())) => engine.handle_drain_started(network, qp_id),
                    _ => engine.handle_quiesce_failure(network, qp_id),
                });
            }
            Job::Report => {
                let report = path.and_then(|path| path.report());
                self.finish_job(qp_id, qp, |state| state.network.set_report(qp_id, report));
            }
            Job::Close { qp, leases } => self.close(qp, leases),
        }
    }

    fn finish_creation(&self, qp_id: QpId, created: Result<OpenQp>) {
        let qp = created.inspect_err(|error| log::debug!("a join has failed: {error}")).ok();
        let has_failed = qp.is_none();
        self.finish_job(qp_id, qp, |State { engine, network, .. }| match has_failed {
            true => engine.handle_event(network, qp_id, ConnectionEvent::Broken),
            false => engine.handle_join_sent(network, qp_id),
        });
    }

    /// Puts the QP back, runs `report`, and passes on the inputs that were held meanwhile.
    pub(super) fn finish_job(
        &self,
        qp_id: QpId,
        mut qp: Option<OpenQp>,
        report: impl FnOnce(&mut State),
    ) {
        self.with(|state| {
            if state.network.rail_of(qp_id).is_none() {
                return;
            }
            if let Some(qp) = qp.take() {
                state.network.put_back(qp_id, qp);
            }
            report(state);
            for input in state.network.release_inputs(qp_id) {
                state.take_input(qp_id, input);
            }
        });
        if qp.is_some() {
            self.close(qp, Vec::new());
        }
    }

    fn close(&self, mut qp: Option<OpenQp>, leases: Vec<Box<dyn CqLease>>) {
        if let Some(Err(error)) = qp.as_mut().map(|qp| qp.path.stop()) {
            log::warn!("{error}");
        }
        // Soft-RoCE cannot destroy a QP while its packets wait for a neighbour that is gone, which
        // takes 3 s. That would hold up the connection's other jobs.
        self.rails.reactor.dispose((qp, leases));
    }
}
