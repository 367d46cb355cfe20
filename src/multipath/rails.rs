//! An adapter's rails, which are the local ports that its connections may use, and the listeners at
//! which peers join further paths to a connection.

use super::{
    control_cqs::ControlCqs,
    wire::{Join, JoinAddress, Token},
};
use crate::{
    config::{Multipath, Provider, Settings},
    memory::MAX_RAILS,
    runtime::{rank, reactor::Reactor, sync::Mutex},
    transport::{
        self, Adapter, AdapterEvent, ConnectRequest, Error, Fault, Listener, Result,
        netdev::Interface,
    },
};
use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, OnceLock, Weak},
};

/// The range in which a listener picks its qualifier: below the kernel's ephemeral ports.
const JOIN_QUALIFIERS: Range<u16> = 20000..32000;

/// A connection, as the rails see it.
pub(super) trait Member: Send + Sync {
    fn on_rail_down(&self, rail: u8);
    fn on_join(&self, rail: u8, join: &Join, request: Box<dyn ConnectRequest>);
}

struct JoinListener {
    qualifier: u16,
    _listener: Listener,
}

/// The rails of one IA. Rail 0 is the IA's own adapter; the others are opened only when a
/// connection needs them.
pub struct Rails {
    ia_rail: Arc<dyn Adapter>,
    provider: Provider,
    pub settings: Arc<Settings>,
    pub reactor: Arc<Reactor>,
    interfaces: OnceLock<Vec<Interface>>,
    adapters: OnceLock<Vec<Arc<dyn Adapter>>>,
    pub(super) control_cqs: Arc<ControlCqs>,
    listeners: Mutex<rank::JoinListeners, Vec<Option<JoinListener>>>,
    /// The IA's multipath connections, by the token that a join request must show.
    connections: Mutex<rank::Leaf, HashMap<Token, Weak<dyn Member>>>,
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
            interfaces: OnceLock::new(),
            adapters: OnceLock::new(),
            control_cqs: ControlCqs::new(reactor),
            listeners: Mutex::default(),
            connections: Mutex::default(),
        })
    }

    pub fn is_enabled(&self) -> bool {
        self.settings.multipath != Multipath::Off && self.ia_rail.info().has_paths
    }

    /// The interface of each rail, beginning with the IA's own.
    pub fn interfaces(&self) -> &[Interface] {
        self.interfaces.get_or_init(|| {
            let ia_rail = &self.ia_rail.info().interface;
            let mut rails = transport::find_rails(&self.provider, ia_rail, &self.settings);
            rails.truncate(if self.is_enabled() { MAX_RAILS } else { 1 });
            rails
        })
    }

    /// The adapter of each rail that can be opened. The first call opens them.
    pub fn adapters(self: &Arc<Self>) -> &[Arc<dyn Adapter>] {
        self.adapters.get_or_init(|| {
            let mut adapters = vec![self.ia_rail.clone()];
            for interface in &self.interfaces()[1..] {
                let rails = Arc::downgrade(self);
                let rail = adapters.len() as u8;
                let observer = Arc::new(move |event| {
                    if let Some(rails) = rails.upgrade() {
                        rails.on_event(rail, event);
                    }
                });
                match transport::open_interface(
                    &self.provider,
                    interface,
                    &self.settings,
                    &self.reactor,
                    observer,
                ) {
                    Ok(adapter) if adapter.info().has_paths => adapters.push(adapter),
                    Ok(_) => log::warn!("rail {} is left out: it is iWARP", interface.name),
                    Err(error) => log::warn!("rail {} is left out: {error}", interface.name),
                }
            }
            adapters
        })
    }

    pub fn has_connections(&self) -> bool {
        !self.connections.lock().is_empty()
    }

    /// Tells every connection that `rail` is down, unless the event says that its port is up.
    pub fn on_event(&self, rail: u8, event: AdapterEvent) {
        if event != AdapterEvent::PortUp {
            let connections: Vec<_> =
                self.connections.lock().values().filter_map(Weak::upgrade).collect();
            for connection in &connections {
                connection.on_rail_down(rail);
            }
        }
    }

    pub(super) fn add_member(&self, token: Token, connection: Weak<dyn Member>) {
        self.connections.lock().insert(token, connection);
    }

    pub(super) fn remove_member(&self, token: &Token) {
        self.connections.lock().remove(token);
    }

    /// The address at which each rail listens for joins. Starts any listener that is missing, even
    /// if it has failed before.
    pub(super) fn join_addresses(self: &Arc<Self>) -> Vec<JoinAddress> {
        let adapters = self.adapters();
        let mut listeners = self.listeners.lock();
        listeners.resize_with(adapters.len(), || None);
        let mut join_addresses = Vec::new();
        for (rail, adapter) in adapters.iter().enumerate() {
            let listener = &mut listeners[rail];
            if listener.is_none() {
                *listener = self
                    .listen(&**adapter, rail as u8)
                    .inspect_err(|error| log::warn!("{error}"))
                    .ok();
            }
            let qualifier = listener.as_ref().map_or(0, |listener| listener.qualifier);
            join_addresses.push(JoinAddress { address: adapter.info().address.ip(), qualifier });
        }
        join_addresses
    }

    fn listen(self: &Arc<Self>, adapter: &dyn Adapter, rail: u8) -> Result<JoinListener> {
        let rails = Arc::downgrade(self);
        let on_join: transport::Observer<Box<dyn ConnectRequest>> = Arc::new(move |request| {
            if let Some(rails) = rails.upgrade() {
                rails.on_join(rail, request);
            }
        });
        let mut attempts = 0;
        loop {
            let qualifier = JOIN_QUALIFIERS.start
                + u16::from_ne_bytes(random()?) % JOIN_QUALIFIERS.len() as u16;
            match adapter.listen(qualifier.into(), on_join.clone()) {
                Err(error) if error.fault() == Fault::InUse && attempts < 100 => attempts += 1,
                outcome => return outcome.map(|_listener| JoinListener { qualifier, _listener }),
            }
        }
    }

    fn on_join(&self, rail: u8, request: Box<dyn ConnectRequest>) {
        let join = Join::decode(request.private_data());
        let connection = join.and_then(|join| self.connections.lock().get(&join.token)?.upgrade());
        match join.zip(connection) {
            Some((join, connection)) => connection.on_join(rail, &join, request),
            None => {
                log::warn!("{} was refused: its join names no connection", request.peer());
                request.reject(&[]);
            }
        }
    }
}
