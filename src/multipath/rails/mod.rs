//! An adapter's rails, which are the local ports that its connections may use, and what those
//! connections share.
//!
//! `upkeep` opens the rails, listens for joins on them, and follows the host's changes. `alternate`
//! listens for connection requests on the rails besides rail 0, and `gate` takes them from all.
//! `peers` has what the connections know of other hosts.

mod alternate;
mod gate;
mod peers;
mod upkeep;

pub use alternate::AlternateListeners;
pub(super) use alternate::{CANDIDATES, alternate_qualifier};
pub use gate::{RequestGate, for_one_path};
pub(super) use gate::{Route, ungate};

use super::{
    control_cqs::ControlCqs,
    engine::{EXTRA_REQUESTS, LocalRail},
    hosts,
    wire::{BROKEN_REJECT, Join, Token},
};
use crate::{
    config::{self, Multipath, Provider, Settings},
    memory::MAX_RAILS,
    runtime::{rank, reactor::Reactor, sync::Mutex},
    transport::{
        self, Adapter, AdapterEvent, ConnectRequest, Error, Fault, QueueSize, Result,
        netdev::Interface,
    },
};
use peers::Peers;
use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    net::IpAddr,
    ops::Range,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU32},
    },
    time::{Duration, Instant},
};
use upkeep::{Refreshes, Upkeep};

/// The range of the qualifiers at which the library listens: below the kernel's ephemeral ports.
const OWN_QUALIFIERS: Range<u16> = 20000..32000;
/// News of a rail goes to so many idle connections at a time, with this pause between.
const IDLE_BATCH: usize = 32;
const IDLE_BATCH_PAUSE: Duration = Duration::from_millis(20);
const MAX_BROKEN: usize = 4096;
/// A data QP takes at least so many SGEs. Drivers round a QP's limit up, and programs rely on that.
pub(super) const MIN_SEGMENTS: u32 = 4;

/// A connection, as the rails see it.
pub(super) trait Member: Send + Sync {
    fn on_rail_down(&self, rail: u8, is_dead: bool);
    /// As `Engine::is_working`.
    fn is_working(&self) -> bool;
    /// As `Engine::check_paths`.
    fn check_paths(&self);
    fn on_rails_changed(&self);
    /// Takes a join or a prompt.
    fn on_join(&self, rail: u8, join: &Join, request: Box<dyn ConnectRequest>);
    /// Whether it has accepted on rail 0, does not know that the peer has learnt of that, and could
    /// start on `rail` instead.
    fn can_accept_again(&self, rail: u8) -> bool;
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
    /// The names that were drained when the rails were last looked at.
    pub drained: BTreeSet<String>,
}

/// Whether a rail is to carry traffic while others work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RailUse {
    Normal,
    Standby,
    Drained,
}

impl RailUse {
    pub fn of(
        names: &[String],
        address: IpAddr,
        settings: &Settings,
        drained: &BTreeSet<String>,
    ) -> Self {
        if names.iter().any(|name| drained.contains(name)) {
            Self::Drained
        } else if settings.standby_rails.has(names, address) {
            Self::Standby
        } else {
            Self::Normal
        }
    }

    /// The word for a rail that is in this use, and whose port is up if `is_running`.
    pub fn state(self, is_running: bool) -> &'static str {
        match self {
            Self::Drained => "drained",
            _ if !is_running => "down",
            Self::Standby => "standby",
            Self::Normal => "up",
        }
    }
}

pub struct RailState {
    pub label: String,
    pub rail_use: RailUse,
    pub is_running: bool,
}

impl Table {
    /// Whether a rail's device has failed, and the rail is to be opened again when it returns. Rail 0
    /// is not: the program's own keys are those of its MRs.
    fn awaits_device(&self, rail: usize) -> bool {
        rail > 0 && self.adapters[rail].has_failed()
    }

    /// Whether a rail is the socket manager's, and its port is down. Requests still come there, but
    /// no accept could work.
    fn has_only_its_socket(&self, rail: u8) -> bool {
        self.rails
            .get(usize::from(rail))
            .is_some_and(|it| it.interface.serves.is_some() && !it.is_running)
    }
}

/// The IA's multipath connections.
#[derive(Default)]
struct Members {
    /// By the token that a join must show.
    all: HashMap<Token, Weak<dyn Member>>,
    /// The lazy ones that this side has connected, by the token that a prompt must show.
    lazy: HashMap<Token, Weak<dyn Member>>,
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
    members: Mutex<rank::Leaf, Members>,
    peers: Mutex<rank::Leaf, Peers>,
    /// How many connections have work.
    pub(super) working: AtomicU32,
    /// Counts the connections whose primary paths are spread. It starts at the process ID, so that
    /// processes with one connection each differ too.
    pub(super) turns: AtomicU32,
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
            members: Mutex::default(),
            peers: Mutex::default(),
            working: AtomicU32::new(0),
            turns: AtomicU32::new(std::process::id()),
            has_srq: AtomicBool::new(false),
        })
    }

    pub fn is_enabled(&self) -> bool {
        self.settings.multipath != Multipath::Off && self.ia_rail.info().has_paths
    }

    /// Whether the IA's own device grants a data QP in place of a plain one with this send queue
    /// and so many receives.
    pub fn has_room_for(&self, sends: QueueSize, receives: u32) -> bool {
        let limits = self.ia_rail.info().limits;
        let needed = QueueSize {
            depth: sends.depth + EXTRA_REQUESTS,
            segments: sends.segments.max(MIN_SEGMENTS.min(limits.segments)),
        };
        // The receive queue also takes a drain WR.
        needed.depth <= limits.queue_depth
            && receives < limits.queue_depth
            && self.ia_rail.choose_send_queue(&[needed], sends).is_ok_and(|it| it == needed)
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

    /// The name of a rail that a connection has.
    pub fn label(self: &Arc<Self>, rail: u8) -> String {
        let adapter = if rail == 0 { self.ia_rail.clone() } else { self.adapter(rail) };
        adapter.info().interface.label()
    }

    /// The state of each rail that is open. If `datrail drain` has changed any, connections now follow.
    pub fn review(self: &Arc<Self>) -> Vec<RailState> {
        let drained = config::drained_rails();
        let describe = |adapter: &Arc<dyn Adapter>, is_running| {
            let info = adapter.info();
            let rail_use =
                RailUse::of(&info.rail_names, info.address.ip(), &self.settings, &drained);
            RailState { label: info.interface.label(), rail_use, is_running }
        };
        let Some(table) = self.current_table() else {
            return vec![describe(&self.ia_rail, self.ia_rail.link().is_running)];
        };
        if table.drained != drained {
            self.note_change();
        }
        table
            .adapters
            .iter()
            .zip(&table.rails)
            .map(|(it, rail)| describe(it, rail.is_running))
            .collect()
    }

    pub fn has_connections(&self) -> bool {
        !self.members.lock().all.is_empty()
    }

    fn member(&self, token: &Token) -> Option<Arc<dyn Member>> {
        let members = self.members.lock();
        members.all.get(token).or_else(|| members.lazy.get(token))?.upgrade()
    }

    fn members(&self) -> Vec<Weak<dyn Member>> {
        self.members.lock().all.values().cloned().collect()
    }

    /// Calls `tell` at once for the connections that have work. The others follow a few at a time,
    /// so that their failovers leave the reactor and the workers to those.
    fn tell_in_turn(
        &self,
        mut members: Vec<Weak<dyn Member>>,
        tell: impl Fn(&dyn Member) + Clone + Send + 'static,
    ) {
        let tell_all = move |members: Vec<Weak<dyn Member>>| {
            for member in members.iter().filter_map(Weak::upgrade) {
                tell(&*member);
            }
        };
        let is_working =
            |member: &mut Weak<dyn Member>| member.upgrade().is_some_and(|it| it.is_working());
        tell_all(members.extract_if(.., is_working).collect());
        for (number, batch) in (0..).zip(members.chunks(IDLE_BATCH)) {
            let (tell_all, batch) = (tell_all.clone(), batch.to_vec());
            self.reactor.defer_by(IDLE_BATCH_PAUSE * number, move || tell_all(batch));
        }
    }

    /// Takes an event of a rail's RDMA port.
    pub fn on_event(self: &Arc<Self>, rail: u8, event: AdapterEvent) {
        if matches!(event, AdapterEvent::PortDown | AdapterEvent::Failed) {
            let is_dead = event == AdapterEvent::Failed;
            self.tell_in_turn(self.members(), move |member| member.on_rail_down(rail, is_dead));
        }
        if self.current_table().is_some() {
            self.note_change();
        }
    }

    pub(super) fn add_member(&self, token: Token, connection: Weak<dyn Member>) {
        self.members.lock().all.insert(token, connection);
    }

    pub(super) fn add_lazy_member(&self, token: Token, connection: Weak<dyn Member>) {
        self.members.lock().lazy.insert(token, connection);
    }

    pub(super) fn remove_member(&self, token: Token, prompt_token: Option<Token>, is_broken: bool) {
        let mut members = self.members.lock();
        if is_broken {
            members.broken.truncate(MAX_BROKEN - 1);
            members.broken.push_front(prompt_token.unwrap_or(token));
        }
        members.all.remove(&token);
        if let Some(prompt_token) = prompt_token {
            members.lazy.remove(&prompt_token);
        }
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
                    join.is_some_and(|join| self.members.lock().broken.contains(&join.token));
                request.reject(if is_broken { &BROKEN_REJECT } else { &[] });
            }
        }
    }
}
