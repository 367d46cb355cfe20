//! Making an endpoint's connection on a worker, so that connect and accept return at once.

use super::{Ep, RESERVED_REQUESTS, link::Link};
use crate::{
    config::Qos,
    dat::{Result, handle::Handle, ia::IaCore},
    multipath::{self, Zone},
    spec::*,
    transport::{
        self, CompletionQueue, Connection, ConnectionSpec, Dial, Incoming, Paths, QueueSpec,
        SharedQueue,
    },
};
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

/// Its completion queue, depth and segments.
type Direction = (Option<Arc<dyn CompletionQueue>>, u32, u32);
type Step = Box<dyn FnOnce() + Send>;

/// Has an adapter's requests leave in the order of its connects, whichever queue pair is ready
/// first. Programs pair endpoints by that order.
#[derive(Default)]
pub struct Turns {
    given: AtomicU64,
    /// The next turn, and the later ones that are ready.
    waiting: Mutex<(u64, BTreeMap<u64, Option<Step>>)>,
}

/// Dropping it runs its step, once all earlier turns have been dropped.
struct Turn {
    ia: Arc<IaCore>,
    number: u64,
    step: Option<Step>,
}

impl Drop for Turn {
    fn drop(&mut self) {
        let (next, ready) = &mut *self.ia.turns.waiting.lock();
        ready.insert(self.number, self.step.take());
        while let Some(step) = ready.remove(next) {
            *next += 1;
            step.into_iter().for_each(|step| step());
        }
    }
}

/// All that making the connection takes, so that the endpoint need not be locked meanwhile.
pub(super) struct Launch {
    ep: Handle<Ep>,
    serial: u64,
    ia: Arc<IaCore>,
    zone: Arc<Zone>,
    /// Requests, and receives.
    directions: [Direction; 2],
    shared_receives: Option<Arc<dyn SharedQueue>>,
    paths: Paths,
    qos: Qos,
}

impl Launch {
    pub fn new(ep: &Ep, zone: &Arc<Zone>, link: &Link, paths: Paths, qos: Qos) -> Self {
        let Link { requests, receives, .. } = link;
        Self {
            ep: ep.handle,
            serial: ep.link_serial,
            ia: ep.ia.clone(),
            zone: zone.clone(),
            directions: [
                (
                    requests.completions(),
                    requests.depth + RESERVED_REQUESTS,
                    ep.attributes.request_segments(&ep.ia),
                ),
                (receives.completions(), receives.depth, ep.attributes.max_recv_iov as u32),
            ],
            shared_receives: ep.feed.as_ref().map(|feed| feed.queue.clone()),
            paths,
            qos,
        }
    }

    pub fn connect(self, dial: Dial) {
        let (ia, number) = (self.ia.clone(), self.ia.turns.given.fetch_add(1, Relaxed));
        ia.reactor.offload(move || {
            let mut turn = Turn { ia: self.ia.clone(), number, step: None };
            turn.step = self.build().map(|built| -> Step {
                Box::new(move || self.start(built, |connection| connection.connect(dial)))
            });
        });
    }

    pub fn accept(self, request: Box<dyn Incoming>, private_data: Vec<u8>) {
        self.ia.reactor.clone().offload(move || {
            if let Some(built) = self.build() {
                self.start(built, |connection| connection.accept(request, &private_data));
            }
        });
    }

    /// `None` if the endpoint has given the attempt up.
    fn build(&self) -> Option<transport::Result<Box<dyn Connection>>> {
        let (handle, serial) = (self.ep, self.serial);
        Ep::on_link(handle, serial, |_| ())?;
        let [requests, receives] = self.directions.each_ref().map(|(queue, depth, segments)| {
            QueueSpec { completions: queue.as_ref(), depth: *depth, segments: *segments }
        });
        let connection = ConnectionSpec {
            domain: self.zone.home(),
            requests,
            receives,
            shared_receives: self.shared_receives.as_ref(),
            qos: self.qos,
            observer: Arc::new(move |event| {
                _ = Ep::on_link(handle, serial, |ep| ep.on_event(event))
            }),
        };
        if self.paths == Paths::One {
            return Some(self.ia.adapter.create_connection(connection));
        }
        let (rails, zone, is_required) =
            (&self.ia.rails, &self.zone, self.paths == Paths::Required);
        let spec = multipath::Spec { connection, rails, zone, is_required };
        Some(multipath::Connection::new(spec).map(|connection| Box::new(connection) as _))
    }

    fn start(
        self,
        built: transport::Result<Box<dyn Connection>>,
        begin: impl FnOnce(&mut dyn Connection) -> transport::Result<()>,
    ) {
        Ep::on_link(self.ep, self.serial, |ep| {
            let started = || -> Result<()> {
                let Some(link) = &mut ep.link else { return Ok(()) };
                Ok(begin(link.install(built?, &mut ep.early_receives)?)?)
            };
            if let Err(error) = started() {
                log::warn!("EP {:p} gets no connection: {error}", self.ep.raw());
                ep.end(match ep.state {
                    DAT_EP_STATE_COMPLETION_PENDING => DAT_CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR,
                    _ if error.is(DAT_INVALID_ADDRESS) => DAT_CONNECTION_EVENT_UNREACHABLE,
                    _ => DAT_CONNECTION_EVENT_NON_PEER_REJECTED,
                });
            }
        });
    }
}
