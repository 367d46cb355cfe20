//! What the IA's rails ask of a connection: to take joins and prompts, and news of the ports.

use super::{Shared, State, jobs::Job};
use crate::{
    multipath::{
        rails::Member,
        wire::{Join, PROMPT_ANSWER, QpRole},
    },
    transport::ConnectRequest,
};

impl Member for Shared {
    fn on_rail_down(&self, rail: u8, is_dead: bool) {
        self.with(|state| state.engine.handle_rail_down(&mut state.network, rail, is_dead));
    }

    fn is_working(&self) -> bool {
        self.state.lock().as_ref().is_some_and(|state| state.engine.is_working())
    }

    fn check_paths(&self) {
        self.with(|state| state.engine.check_paths(&mut state.network));
    }

    fn on_rails_changed(&self) {
        self.with(|State { engine, network, first, .. }| {
            if engine.is_multipath() {
                network.jobs.push_back((*first, Job::RegisterOnRails));
            }
        });
    }

    fn on_join(&self, rail: u8, join: &Join, request: Box<dyn ConnectRequest>) {
        self.with(|State { engine, network, .. }| {
            if matches!(join.qp_role, QpRole::Prompt | QpRole::TestPrompt) && engine.cause.is_none()
            {
                if join.qp_role == QpRole::Prompt {
                    engine.handle_prompt(network);
                }
                return request.reject(&PROMPT_ANSWER);
            } else if !engine.admits(network, join, rail, request.peer().ip()) {
                return request.reject(engine.reason_to_reject());
            }
            let qp_id = network.open(rail, Job::Accept { join: *join, request });
            engine.add_qp(network, join, qp_id);
        });
    }

    fn can_accept_again(&self, rail: u8) -> bool {
        let table = self.rails.table();
        table.rails.get(usize::from(rail)).is_some_and(|it| it.has_receives(self.shares_receives))
            && self.state.lock().as_ref().is_some_and(|state| state.unconfirmed_accept.is_some())
    }

    fn accept_again(&self, rail: u8, request: Box<dyn ConnectRequest>) {
        self.with(|state| {
            if let Some(private_data) = state.unconfirmed_accept.take()
                && state.engine.awaits_first_path()
            {
                state.close_first();
                let job = Job::AcceptAgain { rail, request, private_data };
                state.network.jobs.push_back((state.first, job));
            }
        });
    }
}
