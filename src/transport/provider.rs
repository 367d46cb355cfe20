//! What each provider does to find, probe and open its adapters and their rails. `config::provider`
//! has the providers' names.

use super::{
    Adapter, AdapterEvent, Error, Observer, PortName, Result,
    netdev::{self, Interface},
    rails::{self, Port, RailChoice},
    tcp, topology, verbs,
};
use crate::{
    config::{Entry, Provider, Settings},
    runtime::reactor::Reactor,
};
use std::sync::Arc;

type Open = fn(
    &Interface,
    &Arc<Settings>,
    &Arc<Reactor>,
    Observer<AdapterEvent>,
) -> Result<Arc<dyn Adapter>>;

pub struct Operations {
    /// The interface on which an entry's adapter is opened.
    pub find_interface: fn(&Entry, &Settings) -> Result<Interface>,
    /// The RDMA port that an adapter on this interface would use.
    pub rdma_port: fn(&Interface) -> Option<PortName>,
    /// Whether an adapter on this interface is worth listing first.
    pub works: fn(&Interface) -> bool,
    /// The rails of an adapter on this interface, which is itself the first.
    pub find_rails: fn(&Interface, &Settings) -> RailChoice,
    pub open: Open,
}

const RDMA_CM: Operations = Operations {
    find_interface: resolve_netdev,
    rdma_port: verbs::port_behind,
    works: |interface| verbs::port_behind(interface).is_some(),
    find_rails: |own, settings| {
        if verbs::port_behind(own).is_some_and(|port| port.is_iwarp()) {
            return RailChoice { rails: vec![own.clone()], left_out: Vec::new() };
        }
        rails::by_address(own, settings, |rail| {
            let port = verbs::port_behind(rail).filter(|port| !port.is_iwarp())?;
            Some(Port { name: port.to_string(), link_layer: port.link_layer() })
        })
    },
    open: open_verbs,
};

const SOCKETS: Operations = Operations {
    find_interface: interface_for_port,
    rdma_port: |interface| interface.serves.clone(),
    works: |interface| {
        interface.serves.as_ref().is_some_and(|port| verbs::is_active(port) && !port.is_iwarp())
    },
    find_rails: rails::by_rdma_port,
    open: open_verbs,
};

const TCP: Operations = Operations {
    find_interface: resolve_netdev,
    rdma_port: |_| None,
    works: |interface| netdev::is_running(&interface.name),
    find_rails: |own, settings| {
        rails::by_address(own, settings, |rail| {
            Some(Port { name: topology::of(rail).port, link_layer: String::new() })
        })
    },
    open: |interface, settings, reactor, _| {
        Ok(Arc::new(tcp::TcpAdapter::open(interface, settings, reactor)))
    },
};

/// `abi::foreign` opens these, so this row serves only to list them.
const FOREIGN: Operations = Operations { works: |_| false, ..RDMA_CM };

pub fn operations(provider: &Provider) -> &'static Operations {
    match provider {
        Provider::RdmaCm => &RDMA_CM,
        Provider::Sockets => &SOCKETS,
        Provider::Tcp => &TCP,
        Provider::Foreign(_) => &FOREIGN,
    }
}

fn resolve_netdev(entry: &Entry, settings: &Settings) -> Result<Interface> {
    netdev::resolve(&entry.device, settings.ip_version)
}

/// The interface that carries the socket connection manager's handshakes for an entry's RDMA port.
fn interface_for_port(entry: &Entry, settings: &Settings) -> Result<Interface> {
    let port = PortName { device: entry.device.clone(), number: entry.port };
    let known = verbs::ports();
    if !known.contains(&port) {
        let known: Vec<_> = known.iter().map(PortName::to_string).collect();
        let problem = format!("{port} is not an RDMA port of this host");
        return Err(Error::not_on_host(problem, format!("[{}]", known.join(", "))));
    }
    Ok(Interface { serves: Some(port), ..netdev::for_sockets(&settings.socket_netdev)? })
}

fn open_verbs(
    interface: &Interface,
    settings: &Arc<Settings>,
    reactor: &Arc<Reactor>,
    observer: Observer<AdapterEvent>,
) -> Result<Arc<dyn Adapter>> {
    Ok(Arc::new(verbs::Port::open(interface, settings, reactor, observer)?))
}
