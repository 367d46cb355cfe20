//! The driver calls that create, change and destroy a connection's QPs. They take milliseconds on
//! hardware, so workers make them, outside the connection's lock.
//!
//! A connection's jobs run one at a time, in the order in which the engine asked for them. A job
//! takes its QP out of the `Network`, which holds the QP's inputs until the job puts it back.

use super::{
    Shared, State,
    network::{Input, Network},
    qp_factory::{OpenQp, QpFactory},
};
use crate::{
    multipath::{
        cq_owner::CqLease,
        engine::{QpId, Tag},
        wire::{Features, Join, JoinAddress, Locate},
    },
    runtime::reactor,
    transport::{Completion, ConnectParams, ConnectRequest, ConnectionEvent, Path, Result, Status},
};
use std::{mem, time::Instant};

pub enum Job {
    /// Registers the PZ's regions on every rail, and gives the engine the current rails.
    RegisterOnRails,
    Join {
        to: JoinAddress,
        join: Join,
        peer: Features,
    },
    Accept {
        join: Join,
        request: Box<dyn ConnectRequest>,
    },
    Prompt {
        to: JoinAddress,
        prompt: Join,
    },
    Locate {
        to: JoinAddress,
        locate: Locate,
        /// When the connect began.
        started: Instant,
    },
    /// Makes the first path anew, between these rails.
    Divert {
        rail: u8,
        peer_rail: u8,
        params: ConnectParams,
    },
    /// Makes the first path anew, by repeating an accept on this rail.
    AcceptAgain {
        rail: u8,
        request: Box<dyn ConnectRequest>,
        private_data: Vec<u8>,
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
    /// The program may post while its regions are being registered, and a job that makes the first
    /// path anew has no use for the old QP.
    fn takes_its_qp(&self) -> bool {
        !matches!(self, Self::RegisterOnRails | Self::Divert { .. } | Self::AcceptAgain { .. })
    }

    /// Whether a failover waits for the job.
    fn is_urgent(&self) -> bool {
        matches!(
            self,
            Self::Quiesce | Self::Report | Self::Divert { .. } | Self::AcceptAgain { .. }
        )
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
        let factory = self.factory.lock();
        loop {
            let mut state = self.state.lock();
            let Some(State { network, .. }) = &mut *state else { return };
            let next = network.jobs.pop_front();
            network.is_running = next.is_some();
            let Some((qp_id, job)) = next else {
                network.jobs.shrink_to_fit();
                network.has_runner = false;
                network.has_urgent_runner = false;
                return;
            };
            let rail = network.rail_of(qp_id);
            let qp = if job.takes_its_qp() { network.take(qp_id) } else { None };
            drop(state);
            match (job, rail) {
                (Job::Close { qp, leases }, _) => self.close(qp, leases),
                (Job::RegisterOnRails, _) => self.register_on_rails(&factory),
                (Job::Divert { rail, peer_rail, params }, _) => {
                    let moved = self.move_first_path(&factory, rail, peer_rail);
                    self.check_diversion(
                        moved.and_then(|()| self.on_first_path(&factory, |it| it.connect(params))),
                    );
                }
                (Job::AcceptAgain { rail, request, private_data }, _) => {
                    self.check_diversion(self.accept_on(&factory, rail, request, &private_data))
                }
                (job, Some(rail)) => self.run(&factory, job, qp_id, rail, qp),
                // The engine has closed the QP since.
                (_, None) => {}
            }
        }
    }

    /// Ends a connection whose first path could not be made on another rail.
    fn check_diversion(&self, outcome: Result<()>) {
        if let Err(error) = outcome {
            log::warn!("{error}");
            self.with(|it| it.engine.fail_connect(&mut it.network, ConnectionEvent::Unreachable));
        }
    }

    fn run(&self, factory: &QpFactory, job: Job, qp_id: QpId, rail: u8, mut qp: Option<OpenQp>) {
        let path = qp.as_mut().map(|qp| &mut qp.path);
        match job {
            Job::Join { to, join, peer } => {
                self.finish_creation(qp_id, factory.join(qp_id, to, join, peer))
            }
            Job::Accept { join, request } => {
                self.finish_creation(qp_id, factory.accept(qp_id, rail, join, request))
            }
            Job::Locate { to, locate, started } => {
                let locate = Locate { age: started.elapsed(), ..locate };
                self.finish_creation(qp_id, factory.request(qp_id, rail, to, locate.encode()))
            }
            Job::Prompt { to, prompt } => {
                self.finish_creation(qp_id, factory.request(qp_id, rail, to, prompt.encode()))
            }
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
                // A QP on an SRQ takes no drain WR for its receives. They are all in the CQ now.
                let is_on_srq = qp.as_ref().is_some_and(|qp| qp.is_on_srq);
                if is_on_srq {
                    factory.collect_receives();
                }
                self.finish_job(qp_id, qp, |state| {
                    let Some(Ok(())) = outcome else {
                        return state.engine.handle_quiesce_failure(&mut state.network, qp_id);
                    };
                    state.engine.handle_drain_started(&state.network, qp_id);
                    if is_on_srq {
                        let drained =
                            Completion { id, status: Status::Flushed, ..Completion::default() };
                        state.take_input(qp_id, Input::Completion(drained));
                    }
                });
                factory.collect_flushes();
            }
            Job::Report => {
                if self.with(|state| state.engine.peer_holds_doubtful_work()) == Some(false) {
                    path.iter().for_each(|path| path.await_traits());
                }
                let report = path.and_then(|path| path.report());
                self.finish_job(qp_id, qp, |state| state.network.set_report(qp_id, report));
            }
            Job::RegisterOnRails
            | Job::Divert { .. }
            | Job::AcceptAgain { .. }
            | Job::Close { .. } => {
                unreachable!("a job without a QP")
            }
        }
    }

    pub(super) fn register_on_rails(&self, factory: &QpFactory) {
        // The listeners for joins also take the prompts of a lazy connection's peer.
        let is_lazy = self.state.lock().as_ref().is_some_and(|state| state.engine.is_lazy());
        let table = if is_lazy { self.rails.take_joins() } else { self.rails.table() };
        factory.multi_pd.register_on_rails(&table.adapters);
        self.with(|State { engine, network, .. }| {
            network.add_rails(table.rails.len());
            engine.set_rails(network, table.rails.clone());
            factory.note_rails(engine.rails());
        });
    }

    /// Calls `act` on the first path's data QP. Holding `_factory` keeps jobs from taking that.
    pub(super) fn on_first_path(
        &self,
        _factory: &QpFactory,
        act: impl FnOnce(&mut dyn Path) -> Result<()>,
    ) -> Result<()> {
        let taken = self.with(|state| Some((state.first, state.network.take(state.first)?)));
        let Some((qp_id, mut qp)) = taken.flatten() else { return Ok(()) };
        let outcome = act(&mut *qp.path);
        self.finish_job(qp_id, Some(qp), |_| ());
        outcome
    }

    fn finish_creation(&self, qp_id: QpId, created: Result<OpenQp>) {
        let qp = created.inspect_err(|error| log::debug!("a join has failed: {error}")).ok();
        let has_failed = qp.is_none();
        self.finish_job(qp_id, qp, |state| match has_failed {
            true => state.take_event(qp_id, ConnectionEvent::Unreachable),
            false => {
                state.note_query_sent(qp_id);
                state.engine.handle_join_sent(&state.network, qp_id);
            }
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
