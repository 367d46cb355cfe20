//! Takes a service point's multipath requests on the rails besides rail 0, for peers that cannot
//! reach that. See "Connecting while rail 0 is dead" in `docs/protocol.md`.

use super::{OWN_QUALIFIERS, Rails, RequestGate, Table};
use crate::{
    memory::MAX_RAILS,
    multipath::wire::low_bits,
    transport::{Listener, Observer},
};
use std::{net::IpAddr, sync::Arc};

/// How many qualifiers a listener tries, in case one is taken. A peer asks at each in turn.
pub const CANDIDATES: u8 = 4;
/// So many of an IA's service points listen on its other rails. Each takes a port on every rail.
const MAX_SERVICES: usize = 16;

/// The qualifier at which a service point listens on the other rails. The program's own qualifier
/// may be another adapter's there. The formula is part of the protocol.
pub fn alternate_qualifier(address: IpAddr, qualifier: u64, candidate: u8) -> u16 {
    let seed = (u64::from(low_bits(address)) << 32 | u64::from(candidate) << 24) ^ qualifier;
    let hash = seed.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32;
    OWN_QUALIFIERS.start + (hash % OWN_QUALIFIERS.len() as u64) as u16
}

/// A service point's listeners on the other rails.
pub(super) struct Service {
    gate: Arc<RequestGate>,
    address: IpAddr,
    qualifier: u64,
    pub listeners: [Option<Listener>; MAX_RAILS],
}

impl Service {
    /// Starts the listeners that are missing. The service point works without them.
    pub fn listen(&mut self, table: &Table) {
        let service @ (address, qualifier) = (self.address, self.qualifier);
        for (number, adapter) in table.adapters.iter().enumerate().skip(1) {
            let (gate, interface) = (self.gate.clone(), adapter.info().interface.clone());
            let on_request: Observer<_> = Arc::new(move |request| {
                gate.on_alternate(service, number as u8, &interface, request)
            });
            let listen = |candidate| {
                let qualifier = alternate_qualifier(address, qualifier, candidate).into();
                let listener = adapter.listen_for_paths(qualifier, on_request.clone());
                listener.inspect_err(|error| log::debug!("{error}")).ok()
            };
            if self.listeners[number].is_none() {
                self.listeners[number] = (0..CANDIDATES).find_map(listen);
            }
        }
    }
}

/// Keeps a service point listening on the other rails until it is dropped.
pub struct AlternateListeners {
    rails: Arc<Rails>,
    gate: Arc<RequestGate>,
}

impl Rails {
    /// Has the service point at `qualifier` listen on every other rail, also on those that come
    /// later. That may open the rails, which is slow, so its own listener must be started first:
    /// programs such as `dtestx` tell their peer to connect before they listen.
    pub fn listen_on_alternates(
        self: &Arc<Self>,
        gate: Arc<RequestGate>,
        qualifier: u64,
    ) -> Option<AlternateListeners> {
        if !self.is_enabled() {
            return None;
        }
        self.table();
        let services = &mut self.upkeep.lock().services;
        if services.len() == MAX_SERVICES {
            return None;
        }
        let address = self.ia_rail.info().address.ip();
        let mut service =
            Service { gate: gate.clone(), address, qualifier, listeners: Default::default() };
        service.listen(&self.table());
        services.push(service);
        Some(AlternateListeners { rails: self.clone(), gate })
    }
}

impl Drop for AlternateListeners {
    fn drop(&mut self) {
        self.rails.upkeep.lock().services.retain(|service| !Arc::ptr_eq(&service.gate, &self.gate));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_qualifiers_of_a_service_point_never_change() {
        let qualifiers =
            [0, 1].map(|candidate| alternate_qualifier([192, 0, 2, 1].into(), 45248, candidate));
        assert_eq!(qualifiers, [31255, 31059]);
    }
}
