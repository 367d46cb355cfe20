//! An adapter's rails, which are the local ports that its connections may use, and what those
//! connections share.
//!
//! `upkeep` opens the rails, listens for joins on them, and follows the host's changes. `alternate`
//! listens for connection requests on the rails besides rail 0, and `gate` takes them from all.

mod alternate;
mod gate;
mod upkeep;

pub use alternate::AlternateListeners;
pub(super) use alternate::{CANDIDATES, alternate_qualifier};
pub use gate::{RequestGate, for_one_path};
pub(super) use gate::{Route, ungate};

use super::{
    control_cqs::ControlCqs,
    engine::{Findings, LocalRail},
    hosts,
    wire::{BROKEN_REJECT, Join, JoinAddress, Token},
};
use crate::{
    config::{Multipath, Provider, Settings},
    memory::MAX_RAILS,
    runtime::{rank, reactor::Reactor, sync::Mutex},
    transport::{
        self, Adapter, AdapterEvent, ConnectRequest, Error, Fault, Result, netdev::Interface,
    },
};
use std::{
    collections::{HashMap, HashSet, VecDeque},
    net::IpAddr,
    ops::Range,
    sync::{Arc, OnceLock, Weak, atomic::AtomicBool},
    time::{Duration, Instant},
};
use upkeep::{Refreshes, Upkeep};

/// The range of the qualifiers at which the library listens: below the kernel's ephemeral ports.
const OWN_QUALIFIERS: Range<u16> = 20000..32000;
/// The least time between two connections' trials that can wait. It bounds the traffic that the
/// library adds, however many connections there are.
const TRIAL_INTERVAL: Duration = Duration::from_millis(250);
const MAX_BROKEN: usize = 4096;

/// A connection, as the rails see it.
pub(super) trait Member: Send + Sync {
    fn on_rail_down(&self, rail: u8, is_dead: bool);
    fn on_rails_changed(&self);
    fn on_join(&self, rail: u8, join: &Join, request: Box<dyn ConnectRequest>);
    /// Whether it has accepted on rail 0, and does not know that the peer has learnt of that.
    fn is_accept_unconfirmed(&self) -> bool;
    /// Repeats an accept that has not reached the peer, on the request that replaces the first.
    fn accept_again(&self, rail: u8, request: Box<dyn ConnectRequest>);
}

/// The rails at one moment. A rail keeps its number in all later tables.
#[derive(Clone, Default)]
pub(super) struct Table {
    pub adapters: Vec<Arc<dyn Adapter>>,
    pub rails: Vec<LocalRail>,
    /// All of this host's addresses, also those that are no rails.
    pub own_addresses: Vec<IpAddr>,
}

impl Table {
    /// Whether a rail is the socket manager's, and its port is down. Requests still come there, but
    /// no accept could work.
    fn has_only_its_socket(&self, rail: u8) -> bool {
        self.rails
            .get(usize::from(rail))
            .is_some_and(|it| it.interface.serves.is_some() && !it.is_running)
    }
}

/// What the IA's connections have found out, for each other.
#[derive(Default)]
struct Knowledge {
    /// By the local rail and the peer's address.
    findings: HashMap<(u8, IpAddr), Findings>,
    /// The addresses for which failed joins have been logged.
    unjoinable: HashSet<IpAddr>,
    next_trials: Duration,
    /// The tokens of the latest connections that this side has given up, whose peers may not know.
    broken: VecDeque<Token>,
}

/// The rails of one IA. Rail 0 is the IA's own adapter; the others are opened only when a
/// connection or a service point needs them.
pub struct Rails {
    pub(super) ia_rail: Arc<dyn Adapter>,
    pub(super) provider: Provider,
    pub settings: Arc<Settings>,
    pub reactor: Arc<Reactor>,
    /// The start of the clock that all of the IA's engines share.
    pub(super) epoch: Instant,
    /// The rails as they were first found, which serve `dat_ia_query` until they are opened.
    first_found: OnceLock<Vec<Interface>>,
    table: Mutex<rank::Leaf, Option<Arc<Table>>>,
    upkeep: Mutex<rank::RailUpkeep, Upkeep>,
    refreshes: Mutex<rank::Leaf, Refreshes>,
    pub(super) control_cqs: Arc<ControlCqs>,
    /// The IA's multipath connections, by the token that a join request must show.
    connections: Mutex<rank::Leaf, HashMap<Token, Weak<dyn Member>>>,
    knowledge: Mutex<rank::Leaf, Knowledge>,
    /// The program has made an SRQ on this IA.
    pub has_srq: AtomicBool,
}

pub(super) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|cause| Error::new(Fault::Internal, format_args!("no random bytes: {cause}")))?;
    Ok(bytes)
}

impl Rails {
    pub fn new(
        ia_rail: &Arc<dyn Adapter>,
        provider: Provider,
        settings: &Arc<Settings>,
        reactor: &Arc<Reactor>,
    ) -> Arc<Self> {
        Arc::new(Self {
            ia_rail: ia_rail.clone(),
            provider,
            settings: settings.clone(),
            reactor: reactor.clone(),
            epoch: Instant::now(),
            first_found: OnceLock::new(),
            table: Mutex::default(),
            upkeep: Mutex::default(),
            refreshes: Mutex::default(),
            control_cqs: ControlCqs::new(reactor),
            connections: Mutex::default(),
            knowledge: Mutex::default(),
            has_srq: AtomicBool::new(false),
        })
    }

    pub fn is_enabled(&self) -> bool {
        self.settings.multipath != Multipath::Off && self.ia_rail.info().has_paths
    }

    /// The interface of each rail, beginning with the IA's own. This opens none.
    pub fn interfaces(&self) -> Vec<Interface> {
        if let Some(table) = self.current_table() {
            return table.rails.iter().map(|rail| rail.interface.clone()).collect();
        }
        let own = &self.ia_rail.info().interface;
        let find = || match self.is_enabled() {
            true => transport::find_rails(&self.provider, own, &self.settings),
            false => vec![own.clone()],
        };
        self.first_found.get_or_init(find).iter().take(MAX_RAILS).cloned().collect()
    }

    /// What the IA's address carries in `sin_zero`, if it is IPv4 and there is a second rail.
    pub fn address_hint(&self) -> Option<[u8; 8]> {
        match (self.ia_rail.info().address.ip(), self.interfaces().get(1)?.address.ip()) {
            (IpAddr::V4(own), IpAddr::V4(second)) => Some(hosts::hint(own, second)),
            _ => None,
        }
    }

    fn current_table(&self) -> Option<Arc<Table>> {
        self.table.lock().clone()
    }

    /// The rails that can be opened. The first call opens them, and so blocks in the driver.
    pub(super) fn table(self: &Arc<Self>) -> Arc<Table> {
        self.current_table().unwrap_or_else(|| self.open())
    }

    pub fn count(self: &Arc<Self>) -> usize {
        self.table().rails.len()
    }

    /// The adapter of a rail that a connection has.
    pub fn adapter(self: &Arc<Self>, rail: u8) -> Arc<dyn Adapter> {
        self.table().adapters[usize::from(rail)].clone()
    }

    pub fn has_connections(&self) -> bool {
        !self.connections.lock().is_empty()
    }

    fn member(&self, token: &Token) -> Option<Arc<dyn Member>> {
        self.connections.lock().get(token)?.upgrade()
    }

    fn members(&self) -> Vec<Arc<dyn Member>> {
        self.connections.lock().values().filter_map(Weak::upgrade).collect()
    }

    /// Takes an event of a rail's RDMA port.
    pub fn on_event(self: &Arc<Self>, rail: u8, event: AdapterEvent) {
        if event != AdapterEvent::PortUp {
            for connection in self.members() {
                connection.on_rail_down(rail, event == AdapterEvent::Failed);
            }
        }
        if self.current_table().is_some() {
            self.note_change();
        }
    }

    pub(super) fn add_member(&self, token: Token, connection: Weak<dyn Member>) {
        self.connections.lock().insert(token, connection);
    }

    pub(super) fn remove_member(&self, token: Token, is_broken: bool) {
        if is_broken {
            let broken = &mut self.knowledge.lock().broken;
            broken.truncate(MAX_BROKEN - 1);
            broken.push_front(token);
        }
        self.connections.lock().remove(&token);
    }

    fn on_join(&self, rail: u8, request: Box<dyn ConnectRequest>) {
        let join = Join::decode(request.private_data());
        let connection = join.and_then(|join| self.member(&join.token));
        match join.zip(connection) {
            Some((join, connection)) => connection.on_join(rail, &join, request),
            None => {
                // A peer that is joining a path may not yet know that its connection has ended.
                let level = if join.is_some() { log::Level::Info } else { log::Level::Warn };
                log::log!(level, "{} was refused: its join names no connection", request.peer());
                let is_broken =
                    join.is_some_and(|join| self.knowledge.lock().broken.contains(&join.token));
                request.reject(if is_broken { &BROKEN_REJECT } else { &[] });
            }
        }
    }

    pub(super) fn remember(&self, rail: u8, peer: IpAddr, findings: Findings) {
        let mut knowledge = self.knowledge.lock();
        let known = knowledge.findings.entry((rail, peer)).or_default();
        *known = findings.after(known);
    }

    pub(super) fn recall(&self, rail: u8, peer: IpAddr) -> Option<Findings> {
        self.knowledge.lock().findings.get(&(rail, peer)).copied()
    }

    pub(super) fn may_start_trials(&self) -> bool {
        let now = self.epoch.elapsed();
        let next = &mut self.knowledge.lock().next_trials;
        let is_due = now >= *next;
        if is_due {
            *next = now + TRIAL_INTERVAL;
        }
        is_due
    }

    /// Warns once for each address, however many connections go there.
    pub(super) fn warn_of_failed_joins(&self, JoinAddress { address, qualifier }: JoinAddress) {
        if !self.knowledge.lock().unjoinable.insert(address) {
            return;
        }
        let offset = if self.provider == Provider::Sockets { 1000 } else { 0 };
        let (first, last) = (OWN_QUALIFIERS.start + offset, OWN_QUALIFIERS.end - 1 + offset);
        log::warn!(
            "no path can be joined at {address}, port {}; check the route, and that no firewall blocks \
             ports {first} to {last}",
            qualifier.wrapping_add(offset)
        );
    }
}
