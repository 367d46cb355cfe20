//! Connects or accepts a connection's first path, on which the two sides agree to multipath.

use super::{
    Connection, Shared, State,
    jobs::Job,
    qp_factory::{QpFactory, READ_DEPTH},
};
use crate::{
    multipath::{
        hosts,
        rails::{Route, ungate},
        wire::{Terms, prompt_token},
    },
    transport::{ConnectParams, ConnectRequest, ConnectionEvent, Error, Fault, Result},
};

impl Connection {
    pub fn connect(&mut self, mut params: ConnectParams) -> Result<()> {
        let limits = self.shared.rails.ia_rail.info().limits;
        params.responder_resources =
            params.responder_resources.max(READ_DEPTH.min(limits.responder_resources));
        params.initiator_depth = params.initiator_depth.max(READ_DEPTH.min(limits.initiator_depth));
        self.shared.with(|state| {
            state.peer = Some(params.address.ip());
            state.engine.withhold_receives(true);
            state.start_search(&mut params);
        });
        let started =
            self.shared.on_first_path(&self.shared.factory.lock(), |path| path.connect(params));
        // With no route on rail 0, the other rails may still reach the peer.
        let goes_on = |state: &mut State| {
            state.search.is_some()
                && state.filter_event(state.first, ConnectionEvent::Unreachable).is_none()
        };
        match started {
            Err(error)
                if error.fault() == Fault::BadAddress
                    && self.shared.with(goes_on) == Some(true) =>
            {
                log::info!("{error}");
                Ok(())
            }
            started => started,
        }
    }

    pub fn accept(&mut self, request: Box<dyn ConnectRequest>, private_data: &[u8]) -> Result<()> {
        let shared = &*self.shared;
        let factory = shared.factory.lock();
        let table = shared.rails.take_joins();
        shared.register_on_rails(&factory);
        let (request, route) = ungate(request)?;
        let mut rail = 0;
        if let Some(Route::Diverted { interface, origin }) = &route {
            hosts::learn(&[*origin, request.peer().ip()]);
            // The endpoint may be of another IA than the service point.
            let number = table.rails.iter().position(|rail| rail.interface == *interface);
            let number = number.filter(|&it| table.rails[it].has_receives(shared.shares_receives));
            rail = number.ok_or_else(|| {
                Error::new(Fault::BadAddress, "the EP's IA or SRQ lacks the request's rail")
            })? as u8;
        }
        let Some(Route::Direct(receipt)) = route else {
            return shared.accept_on(&factory, rail, request, private_data);
        };
        shared.with(|state| state.unconfirmed_accept = Some(private_data.to_vec()));
        shared.accept_on(&factory, rail, request, private_data)?;
        receipt.note_accepted(shared.token);
        Ok(())
    }
}

impl Shared {
    /// Accepts with an offer. The first path is on `rail`, where the request has come.
    pub(super) fn accept_on(
        &self,
        factory: &QpFactory,
        rail: u8,
        request: Box<dyn ConnectRequest>,
        private_data: &[u8],
    ) -> Result<()> {
        if rail != 0 {
            self.move_first_path(factory, rail, 0)?;
        }
        let qualifier = self.rails.table().rails[usize::from(rail)].qualifier;
        let offer = Terms { token: self.token, qualifier, features: self.features }.encode();
        self.with(|state| state.engine.become_passive(&state.network, request.peer().ip()));
        self.on_first_path(factory, |path| path.accept_with_offer(request, private_data, offer))
    }
}

impl State {
    /// The active side learns from the first QP's established event whether the peer offers
    /// multipath. If so, the PZ's regions are registered on every rail before the first join.
    pub(super) fn on_first_established(&mut self, private_data: Vec<u8>) {
        let Self { engine, network, first, peer, is_diverted, .. } = self;
        let mut event = ConnectionEvent::Established(Vec::new());
        if let Some(address) = *peer {
            let offer = network.path(*first).and_then(|path| path.offer());
            if !*is_diverted {
                hosts::note_reached(address, false);
            }
            match offer.map(|offer| Terms::decode(&offer)) {
                Some(Some(terms)) => {
                    network.jobs.push_back((*first, Job::RegisterOnRails));
                    engine.become_active(network, terms, address);
                    if engine.is_lazy() {
                        network.take_prompts(prompt_token(terms.token));
                    }
                }
                Some(None) => event = ConnectionEvent::Refused,
                None => log::info!("{address} offers one path only"),
            }
            *peer = None;
            network.private_data = private_data;
        }
        engine.handle_event(network, *first, event);
    }
}
