//! Makes a connection's first path on other rails while rail 0 is dead, at either end. See
//! "Connecting while rail 0 is dead" in `docs/protocol.md`.
//!
//! The request goes to rail 0 as ever. If no answer comes soon, `Locate`s go to the peer's other
//! addresses. If the request has not arrived, a new one goes there. If it has, but its answer is
//! lost, that is fetched from there.

use super::{Shared, State, jobs::Job, qp_factory::QpFactory};
use crate::{
    config::Provider,
    multipath::{
        engine::{Io, LocalRail, QpId},
        hosts,
        rails::{CANDIDATES, alternate_qualifier},
        wire::{JoinAddress, Locate, Located, QpRole, RequestStatus, low_bits},
    },
    runtime::reactor::Timer,
    transport::{ConnectParams, ConnectionEvent, Paths, Result},
};
use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

/// How long rail 0 has to itself. It is the connection attempt delay of RFC 8305.
const HEAD_START: Duration = Duration::from_millis(250);
/// The same if rail 0 is down, or if the last connection to that host could not use it.
const SHORT_HEAD_START: Duration = Duration::from_millis(20);
/// How long such a connection is taken as a sign.
const DIVERSION_MEMORY: Duration = Duration::from_secs(30);
/// The time for the first round of `Locate`s. Each further round has twice that of the last.
const FIRST_ROUND: Duration = Duration::from_millis(500);
/// The rounds after which the time stops growing.
const GROWING_ROUNDS: u32 = 5;
/// The rounds after which a failure on rail 0 is reported.
const ROUNDS_AFTER_FAILURE: u32 = 2;

/// A `Locate` that has not been answered.
struct Query {
    qp_id: QpId,
    rail: u8,
    address: IpAddr,
    candidate: u8,
    /// The port of the request that it asks about.
    source_port: u16,
    round: u32,
    /// A worker has sent it. Until then its round cannot end.
    is_sent: bool,
}

/// A connect that has had no answer yet, to a host of which other addresses are known.
pub(super) struct Search {
    params: ConnectParams,
    started: Instant,
    addresses: Vec<IpAddr>,
    queries: Vec<Query>,
    rounds: u32,
    /// The local port of the latest request on rail 0, or 0 before that has one.
    source_port: u16,
    /// Rail 0 is down, or has lately been of no use towards this host.
    is_doubtful: bool,
    /// A listener has said that the request has arrived.
    has_arrived: bool,
    /// How the attempt on rail 0 has failed, and after how many rounds.
    failure: Option<(ConnectionEvent, u32)>,
    timer: Option<Timer>,
}

impl Search {
    /// The `Locate` that asks on `rail` about the latest request.
    fn locate(&self, rails: &[LocalRail], rail: u8) -> Locate {
        let [own, sender] = [0, rail].map(|it| rails[usize::from(it)].interface.address.ip());
        Locate {
            address: self.params.address.ip(),
            qualifier: self.params.qualifier,
            source: (own, self.source_port).into(),
            age: self.started.elapsed(),
            wants_answer: false,
            sender: low_bits(sender),
        }
    }
}

/// The local rails from which to try `address`: those on its subnet, or else all. Rail 0 is the
/// last resort.
fn rails_towards(rails: &[LocalRail], address: IpAddr, shares_receives: bool) -> Vec<u8> {
    let merit = |number: u8| {
        let rail = &rails[usize::from(number)];
        (rail.is_running, rail.interface.is_on_link(address), number != 0)
    };
    let numbers =
        (0..rails.len() as u8).filter(|&it| rails[usize::from(it)].has_receives(shares_receives));
    let best = numbers.clone().map(merit).max();
    numbers.filter(|&number| Some(merit(number)) == best).collect()
}

impl State {
    /// Prepares to try the host's other addresses, if any are known.
    pub(super) fn start_search(&mut self, params: &mut ConnectParams) {
        let Some(host) = hosts::find(params.address.ip()) else { return };
        params.is_to_datrail = true;
        let is_doubtful = !self.network.rails.table().rails[0].is_running
            || host.last_diverted.is_some_and(|time| time.elapsed() < DIVERSION_MEMORY);
        self.search = Some(Box::new(Search {
            params: params.clone(),
            started: Instant::now(),
            addresses: host.addresses,
            queries: Vec::new(),
            rounds: 0,
            source_port: 0,
            is_doubtful,
            has_arrived: false,
            failure: None,
            timer: None,
        }));
        // On a host whose paths may be silent for long, a slow handshake is no sign of a fault either.
        let head_start = HEAD_START.max(self.network.rails.settings.path_timeout / 3);
        self.set_search_timer(if is_doubtful { SHORT_HEAD_START } else { head_start });
    }

    fn set_search_timer(&mut self, delay: Duration) {
        let Some(search) = &mut self.search else { return };
        let connection = self.network.connection.clone();
        search.timer = Some(self.network.rails.reactor.after(delay, move || {
            if let Some(connection) = connection.upgrade() {
                connection.with(Self::next_round);
            }
        }));
    }

    /// Whether the peer's host has refused a request on rail 0, which is therefore alive. The
    /// transport is then waiting for a listener.
    fn is_retrying(&mut self) -> bool {
        self.network.path(self.first).is_some_and(|path| path.is_retrying())
    }

    pub(super) fn note_query_sent(&mut self, qp_id: QpId) {
        for query in self.search.iter_mut().flat_map(|search| &mut search.queries) {
            query.is_sent |= query.qp_id == qp_id;
        }
    }

    fn next_round(&mut self) {
        if self.is_retrying() {
            return self.end_search();
        }
        let Some(search) = &mut self.search else { return };
        // The program is owed the failure on rail 0 before its own timeout.
        let is_late = search.params.deadline.is_some_and(|end| Instant::now() + FIRST_ROUND >= end);
        if is_late && matches!(search.failure, Some((ConnectionEvent::Refused, _))) {
            return self.end_search();
        } else if search.queries.iter().any(|query| !query.is_sent) {
            return self.set_search_timer(FIRST_ROUND);
        }
        // A host that is answering other connects on rail 0 only has a slow program.
        let is_recent = |time: Instant| time.elapsed() < HEAD_START;
        let host = hosts::find(search.params.address.ip());
        match search.failure {
            Some((_, since)) if search.rounds >= since + ROUNDS_AFTER_FAILURE => {
                return self.end_search();
            }
            None if host.is_some_and(|host| host.last_direct.is_some_and(is_recent)) => {
                return self.set_search_timer(HEAD_START);
            }
            _ => {}
        }
        let round = search.rounds;
        search.rounds += 1;
        for query in search.queries.extract_if(.., |query| query.round + 1 < round) {
            self.network.close(query.qp_id);
        }
        self.network.jobs.push_back((self.first, Job::RegisterOnRails));
        let table = self.network.rails.table();
        let growth = if search.failure.is_some() { 0 } else { round.min(GROWING_ROUNDS) };
        for address in search.addresses.clone() {
            let rails =
                rails_towards(&table.rails, address, self.network.shared_receives.is_some());
            self.ask(rails[round as usize % rails.len()], address, 0);
        }
        self.set_search_timer(FIRST_ROUND * (1 << growth));
    }

    fn note_source_port(&mut self) {
        if let (Some(search), port @ 1..) = (&mut self.search, self.network.local_port(self.first))
        {
            search.source_port = port;
        }
    }

    fn ask(&mut self, rail: u8, address: IpAddr, candidate: u8) {
        self.note_source_port();
        let Some(search) = &mut self.search else { return };
        let Search { source_port, rounds, started, .. } = &**search;
        let locate = search.locate(&self.network.rails.table().rails, rail);
        let qualifier = alternate_qualifier(locate.address, locate.qualifier, candidate);
        let qp_id = self.network.open(
            rail,
            Job::Locate { to: JoinAddress { address, qualifier }, locate, started: *started },
        );
        let query = Query {
            qp_id,
            rail,
            address,
            candidate,
            source_port: *source_port,
            round: rounds - 1,
            is_sent: false,
        };
        search.queries.push(query);
    }

    /// Takes a connection event, and returns it if it is for the engine.
    pub(super) fn filter_event(
        &mut self,
        qp_id: QpId,
        event: ConnectionEvent,
    ) -> Option<ConnectionEvent> {
        let Some(search) = &mut self.search else { return Some(event) };
        if let Some(index) = search.queries.iter().position(|query| query.qp_id == qp_id) {
            let query = search.queries.remove(index);
            self.network.close(qp_id);
            self.take_answer(&query, event);
            return None;
        }
        // A `Locate` may have withdrawn the request, or an earlier one from the same port. The socket
        // manager refuses a request while its RDMA port is down.
        let may_be_diverted = search.rounds > 0
            || search.is_doubtful
            || self.network.rails.provider == Provider::Sockets;
        match event {
            ConnectionEvent::Unreachable | ConnectionEvent::Broken => {}
            ConnectionEvent::Refused if may_be_diverted => {}
            _ => {
                self.end_search();
                return Some(event);
            }
        }
        search.failure = Some((event, search.rounds));
        self.note_source_port();
        self.close_first();
        self.next_round();
        None
    }

    fn take_answer(&mut self, query: &Query, event: ConnectionEvent) {
        let &Query { rail, address, candidate, .. } = query;
        self.note_source_port();
        if self.is_retrying() {
            return self.end_search();
        }
        let Some(search) = &mut self.search else { return };
        let located = match &event {
            ConnectionEvent::Rejected(answer) => Located::decode(answer),
            _ => None,
        };
        let is_refusal = event != ConnectionEvent::Unreachable;
        let is_refused = matches!(search.failure, Some((ConnectionEvent::Refused, _)));
        match located {
            // Rail 0 has sent a further request meanwhile.
            Some(_) if query.source_port != search.source_port => {
                self.ask(rail, address, candidate)
            }
            Some(Located { rail: peer_rail, status: RequestStatus::Answered }) => {
                self.divert(query, peer_rail, true)
            }
            Some(Located { rail: peer_rail, status: RequestStatus::Missing })
                if !search.has_arrived =>
            {
                self.divert(query, peer_rail, false)
            }
            Some(_) if search.failure.is_some() => self.end_search(),
            Some(_) => search.has_arrived = true,
            None if is_refusal && candidate + 1 < CANDIDATES => {
                self.ask(rail, address, candidate + 1)
            }
            None if is_refused && search.queries.is_empty() => self.end_search(),
            None => {}
        }
    }

    /// Starts the first path anew where `query` was answered, unless rail 0 has answered after all.
    fn divert(&mut self, query: &Query, peer_rail: u8, wants_answer: bool) {
        let &Query { rail, address, candidate, .. } = query;
        let Some(search) = &mut self.search else { return };
        if search.failure.take().is_none()
            && !self.network.path(self.first).is_some_and(|path| path.ignore_answer())
        {
            return;
        }
        let locate = search.locate(&self.network.rails.table().rails, rail);
        log::info!("{} does not answer, so the connection starts at {address}", locate.address);
        let mut params = ConnectParams {
            address: (address, 0).into(),
            qualifier: alternate_qualifier(locate.address, locate.qualifier, candidate).into(),
            ..search.params.clone()
        };
        if wants_answer {
            params.private_data = Locate { wants_answer, ..locate }.encode();
            params.paths = Paths::Join;
            self.abandoned = self.engine.detach_first();
        }
        self.close_first();
        self.end_search();
        hosts::note_reached(locate.address, true);
        self.peer = Some(address);
        self.network.jobs.push_back((self.first, Job::Divert { rail, peer_rail, params }));
    }

    /// Closes the first path's data QP, which has not been established.
    pub(super) fn close_first(&mut self) {
        if let Some(qp_id) = self.engine.detach_first() {
            self.network.close(qp_id);
        }
    }

    pub(super) fn close_abandoned(&mut self) {
        if let Some(qp_id) = self.abandoned.take() {
            self.network.close(qp_id);
        }
    }

    /// Stops asking, and reports the failure on rail 0 if there has been one.
    pub(super) fn end_search(&mut self) {
        let Some(search) = self.search.take() else { return };
        for query in &search.queries {
            self.network.close(query.qp_id);
        }
        if let Some((event, _)) = search.failure {
            self.engine.fail_connect(&mut self.network, event);
        }
    }
}

impl Shared {
    /// Replaces the first path's data QP, which is not connected, by one on `rail`.
    pub(super) fn move_first_path(
        &self,
        factory: &QpFactory,
        rail: u8,
        peer_rail: u8,
    ) -> Result<()> {
        self.register_on_rails(factory);
        let added = self.with(|state| {
            state.close_first();
            state.first = state.network.add(rail);
            state.is_diverted = true;
            state.first
        });
        let Some(qp_id) = added else { return Ok(()) };
        let qp = factory.create(qp_id, rail, QpRole::Data, true)?;
        self.finish_job(qp_id, Some(qp), |State { engine, network, .. }| {
            engine.attach_first(network, qp_id, rail, peer_rail);
        });
        Ok(())
    }
}
