//! Sees to it that a peer's attempts on several rails give the program one request, and that the
//! program's answer reaches the peer. See "Connecting while rail 0 is dead" in `docs/protocol.md`.

use super::{Rails, Table};
use crate::{
    multipath::wire::{Locate, Located, RequestStatus, Token, low_bits},
    runtime::{rank, sync::Mutex},
    transport::{
        ConnectRequest, Error, Fault, Observer, Paths, Result, downcast_box, netdev::Interface,
    },
};
use std::{
    any::Any,
    collections::{HashMap, VecDeque},
    net::{IpAddr, SocketAddr},
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

/// How long a request on rail 0 is remembered, for a peer that asks whether it has arrived.
const MEMORY: Duration = Duration::from_secs(60);
/// How long a request that its peer has replaced could still be on its way.
const WITHDRAWAL_MEMORY: Duration = Duration::from_secs(5);
/// How long a `Locate` may have been on its way.
const LOCATE_TRANSIT: Duration = Duration::from_secs(5);
/// An accept or reject that has been on its way for this long counts as lost.
const ANSWER_TRANSIT: Duration = Duration::from_millis(100);
/// Bounds each of the tables of `Arrivals`.
const MAX_REMEMBERED: usize = 1 << 16;

/// What has become of a request from one address and port.
#[derive(Clone, PartialEq, Eq)]
enum Fate {
    /// Its peer has been told that it has not arrived, and sends another.
    Withdrawn,
    Delivered,
    /// By the connection that has this token.
    Accepted(Token),
    /// With this private data.
    Rejected(Vec<u8>),
}

#[derive(Default)]
struct Arrivals {
    /// Each with the time at which it was decided. Ports are reused, so an old one means nothing.
    fates: HashMap<SocketAddr, (Fate, Instant)>,
    /// The keys of `fates`, oldest first.
    order: VecDeque<SocketAddr>,
    /// For each address from which a `Locate` has come, that of its sender's IA.
    origins: HashMap<IpAddr, IpAddr>,
}

impl Arrivals {
    /// Gives the request from `source` this fate, unless it has got the opposite one within `age`.
    /// Returns that which it has now, and for how long.
    fn decide(&mut self, source: SocketAddr, fate: Fate, age: Duration) -> (Fate, Duration) {
        let now = Instant::now();
        // The flow label and scope of an IPv6 address mean nothing to the other host.
        let source = SocketAddr::new(source.ip(), source.port());
        while let Some(oldest) = self.order.front()
            && (self.order.len() >= MAX_REMEMBERED || now - self.fates[oldest].1 > MEMORY)
        {
            self.fates.remove(oldest);
            self.order.pop_front();
        }
        let known = self.fates.entry(source).or_insert_with(|| {
            self.order.push_back(source);
            (fate.clone(), now)
        });
        if (known.0 == Fate::Withdrawn) == (fate == Fate::Withdrawn) || now - known.1 >= age {
            *known = (fate, now);
        }
        (known.0.clone(), now - known.1)
    }

    fn fate_of(&self, source: SocketAddr) -> Option<(Fate, Duration)> {
        self.fates.get(&source).map(|(fate, time)| (fate.clone(), time.elapsed()))
    }
}

/// Stands between a service point and its listeners.
pub struct RequestGate {
    rails: Weak<Rails>,
    arrivals: Mutex<rank::Leaf, Arrivals>,
    deliver: Observer<Box<dyn ConnectRequest>>,
}

impl RequestGate {
    pub fn new(
        rails: &Arc<Rails>,
        deliver: impl Fn(Box<dyn ConnectRequest>) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            rails: Arc::downgrade(rails),
            arrivals: Mutex::default(),
            deliver: Arc::new(deliver),
        })
    }

    /// Takes the requests that come to the service point's own listener.
    pub fn observer(self: &Arc<Self>) -> Observer<Box<dyn ConnectRequest>> {
        let gate = self.clone();
        Arc::new(move |request| gate.on_rail_0(request))
    }

    fn on_rail_0(self: &Arc<Self>, request: Box<dyn ConnectRequest>) {
        // There is no table yet while the service point is opening the rails.
        let table = self.rails.upgrade().and_then(|rails| rails.current_table());
        if request.paths() == Paths::One || table.as_ref().is_some_and(|it| it.rails.len() == 1) {
            return (self.deliver)(request);
        }
        if table.is_some_and(|it| {
            it.has_only_its_socket(0) && it.rails.iter().any(|rail| rail.is_running)
        }) {
            return;
        }
        let source = request.peer();
        let (fate, _) = self.arrivals.lock().decide(source, Fate::Delivered, WITHDRAWAL_MEMORY);
        if fate == Fate::Delivered {
            let route = Route::Direct(Receipt { gate: Arc::downgrade(self), source });
            (self.deliver)(Box::new(Gated { request, route }));
        }
    }

    /// Takes a request on another rail: a `Locate` for `service`, or the request that follows one.
    pub(super) fn on_alternate(
        &self,
        service: (IpAddr, u64),
        rail: u8,
        interface: &Interface,
        request: Box<dyn ConnectRequest>,
    ) {
        let Some(rails) = self.rails.upgrade() else { return };
        if rails.current_table().is_some_and(|table| table.has_only_its_socket(rail)) {
            return request.reject(&[]);
        }
        if request.paths() != Paths::One {
            let origin = self.arrivals.lock().origins.get(&request.peer().ip()).copied();
            if let Some(origin) = origin {
                let route = Route::Diverted { interface: interface.clone(), origin };
                (self.deliver)(Box::new(Gated { request, route }));
            }
            return;
        }
        let locate = Locate::decode(request.private_data());
        match locate.filter(|it| (it.address, it.qualifier) == service) {
            Some(locate) => self.on_locate(&rails, rail, locate, request),
            None => request.reject(&[]),
        }
    }

    fn on_locate(&self, rails: &Rails, rail: u8, locate: Locate, request: Box<dyn ConnectRequest>) {
        let Locate { source, age, wants_answer, sender, .. } = locate;
        // A request that may have arrived unrecognised must not be withdrawn. Nor must one that an
        // endpoint with an SRQ may be meant for, since that can accept only on the SRQ's device.
        let is_behind_nat = sender != low_bits(request.peer().ip());
        let has_receives = |table: Arc<Table>| {
            table.rails.get(usize::from(rail)).is_some_and(|it| it.has_receives(true))
        };
        let serves_any =
            !rails.has_srq.load(Relaxed) || rails.current_table().is_some_and(has_receives);
        let may_withdraw = !is_behind_nat && age < MEMORY && serves_any;
        let mut arrivals = self.arrivals.lock();
        let (fate, since) = match source.port() {
            _ if !may_withdraw => {
                arrivals.fate_of(source).unwrap_or((Fate::Delivered, Duration::ZERO))
            }
            0 => (Fate::Withdrawn, Duration::ZERO),
            _ => arrivals.decide(source, Fate::Withdrawn, age + LOCATE_TRANSIT),
        };
        if arrivals.origins.len() >= MAX_REMEMBERED {
            arrivals.origins.clear();
        }
        arrivals.origins.insert(request.peer().ip(), source.ip());
        drop(arrivals);
        let acceptor = match &fate {
            Fate::Accepted(token) => rails.member(token).filter(|it| it.can_accept_again(rail)),
            _ => None,
        };
        let status = match (fate, acceptor) {
            (Fate::Rejected(private_data), _) if wants_answer => {
                return request.reject(&private_data);
            }
            (_, Some(acceptor)) if wants_answer => return acceptor.accept_again(rail, request),
            _ if wants_answer => return,
            (Fate::Withdrawn, _) if serves_any => RequestStatus::Missing,
            (Fate::Rejected(_), _) | (_, Some(_)) if since > ANSWER_TRANSIT => {
                RequestStatus::Answered
            }
            _ => RequestStatus::Pending,
        };
        request.reject(&Located { rail, status }.encode());
    }
}

/// Tells the gate how the program has answered a request on rail 0.
pub struct Receipt {
    gate: Weak<RequestGate>,
    source: SocketAddr,
}

impl Receipt {
    fn note(&self, fate: Fate) {
        if let Some(gate) = self.gate.upgrade() {
            gate.arrivals.lock().decide(self.source, fate, Duration::ZERO);
        }
    }

    pub fn note_accepted(&self, token: Token) {
        self.note(Fate::Accepted(token));
    }
}

/// How a multipath request has come.
pub enum Route {
    Direct(Receipt),
    /// On another rail than the IA's own. `origin` is the address of the peer's IA, which the
    /// program sees as it would on rail 0.
    Diverted {
        interface: Interface,
        origin: IpAddr,
    },
}

struct Gated {
    request: Box<dyn ConnectRequest>,
    route: Route,
}

/// Returns the transport's own request, and its route if it could have taken several.
pub fn ungate(
    request: Box<dyn ConnectRequest>,
) -> Result<(Box<dyn ConnectRequest>, Option<Route>)> {
    if !(&*request as &dyn Any).is::<Gated>() {
        return Ok((request, None));
    }
    let Gated { request, route } = downcast_box(request)?;
    Ok((request, Some(route)))
}

/// Returns the transport's own request, for an endpoint that cannot have several paths.
pub fn for_one_path(request: Box<dyn ConnectRequest>) -> Result<Box<dyn ConnectRequest>> {
    match ungate(request)? {
        (_, Some(Route::Diverted { .. })) => Err(Error::new(
            Fault::BadAddress,
            "the request has come on another rail, which this EP cannot use",
        )),
        (request, _) => Ok(request),
    }
}

impl ConnectRequest for Gated {
    fn peer(&self) -> SocketAddr {
        match self.route {
            Route::Direct(_) => self.request.peer(),
            Route::Diverted { origin, .. } => SocketAddr::new(origin, self.request.peer().port()),
        }
    }

    fn private_data(&self) -> &[u8] {
        self.request.private_data()
    }

    fn paths(&self) -> Paths {
        self.request.paths()
    }

    fn reject(self: Box<Self>, private_data: &[u8]) {
        if let Route::Direct(receipt) = &self.route {
            receipt.note(Fate::Rejected(private_data.to_vec()));
        }
        self.request.reject(private_data);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_delivered_or_withdrawn_but_never_both() {
        let mut arrivals = Arrivals::default();
        for (port, first, second) in
            [(1, Fate::Delivered, Fate::Withdrawn), (2, Fate::Withdrawn, Fate::Delivered)]
        {
            let source = ([192, 0, 2, 1], port).into();
            assert!(arrivals.decide(source, first.clone(), MEMORY).0 == first);
            assert!(arrivals.decide(source, second.clone(), MEMORY).0 == first);
            // The same port, in a request that is younger than that decision.
            assert!(arrivals.decide(source, second.clone(), Duration::ZERO).0 == second);
        }
    }
}
