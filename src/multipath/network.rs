//! The engine's view of the world, made of real adapters.

use super::{
    Hub, Rails,
    connection::Shared,
    engine::{EXTRA_REQUESTS, Io, Lane, SIGNALS, Tag},
    hub::{Berth, Demand},
    wire::{Door, Duty, Join, MESSAGE_BYTES},
};
use crate::{
    config::Qos,
    memory::{Borrower, RailKeys, Zone},
    transport::{
        self, Access, Completion, ConnectionEvent, ConnectionSpec, Dial, Error, Fault, Observer,
        Operation, PathSpec, Paths, Progress, QueueSpec, Remote, Request, Result, Scratch, Segment,
        Status,
    },
};
use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

/// Reads in flight on a data lane, whatever the program asked for: flushes are reads.
pub const READS: u32 = 16;
const MAIL_SLOTS: u32 = SIGNALS;

/// One direction of the program's endpoint.
pub struct Direction {
    pub hub: Option<Arc<Hub>>,
    pub depth: u32,
    pub segments: u32,
    /// Completions on their way to the hub.
    pub outbox: Vec<Completion>,
}

pub struct LaneEnd {
    // Dropped first: it uses the other two.
    pub path: Box<dyn transport::Path>,
    /// The slots for control messages, on a control lane.
    mail: Option<Scratch>,
    berths: Vec<Berth>,
    /// No program polls for a control lane.
    _demand: Option<Demand>,
    is_used: bool,
    lane: Lane,
    rail: u8,
}

pub struct Network {
    lanes: Vec<LaneEnd>,
    /// For each rail, a byte for the peer's flushes to read, and one for ours to fill.
    words: Vec<Option<Scratch>>,
    pub rails: Arc<Rails>,
    pub zone: Arc<Zone>,
    pub requests: Direction,
    pub receives: Direction,
    /// That of the accept, for the event that the connection is established.
    pub private_data: Vec<u8>,
    /// Sends and writes of up to this size are copied when posted. Every data QP can send them inline.
    pub max_inline: u32,
    demands: Vec<Demand>,
    qos: Qos,
    observer: Observer<ConnectionEvent>,
    connection: Weak<Shared>,
    epoch: Instant,
}

impl Network {
    pub fn new(
        rails: &Arc<Rails>,
        zone: &Arc<Zone>,
        [requests, receives]: [Direction; 2],
        qos: Qos,
        observer: Observer<ConnectionEvent>,
        connection: Weak<Shared>,
    ) -> Self {
        Self {
            lanes: Vec::new(),
            words: rails.adapters().iter().map(|_| None).collect(),
            rails: rails.clone(),
            zone: zone.clone(),
            requests,
            receives,
            private_data: Vec::new(),
            max_inline: rails.settings.max_inline,
            demands: Vec::new(),
            qos,
            observer,
            connection,
            epoch: Instant::now(),
        }
    }

    fn find(&self, lane: Lane) -> Option<&LaneEnd> {
        self.lanes.iter().find(|end| end.lane == lane)
    }

    pub fn path(&mut self, lane: Lane) -> Option<&mut dyn transport::Path> {
        Some(&mut *self.lanes.iter_mut().find(|end| end.lane == lane)?.path)
    }

    pub fn hubs(&self) -> impl Iterator<Item = &Arc<Hub>> {
        self.requests.hub.iter().chain(&self.receives.hub)
    }

    pub fn pass_completions_on(&mut self) {
        for Direction { hub, outbox, .. } in [&mut self.requests, &mut self.receives] {
            if !outbox.is_empty() {
                hub.iter().for_each(|hub| hub.push(outbox));
                outbox.clear();
            }
        }
    }

    /// Has the reactor look for completions, or no longer.
    pub fn demand_completions(&mut self, awaits_completions: bool) {
        if awaits_completions == self.demands.is_empty() {
            self.demands = self.hubs().filter(|_| awaits_completions).map(Hub::demand).collect();
        }
    }

    fn domain(&self, rail: u8) -> Result<Arc<dyn transport::Domain>> {
        match rail {
            0 => Ok(self.zone.home().clone()),
            _ => self
                .zone
                .domain(rail)
                .ok_or_else(|| Error::new(Fault::NoResources, "the PZ is not on that rail")),
        }
    }

    pub fn word(&mut self, rail: u8) -> Result<Remote> {
        let domain = self.domain(rail)?;
        let word = match &mut self.words[usize::from(rail)] {
            Some(word) => word,
            empty => {
                let access = Access { local_write: true, remote_read: true, ..Access::default() };
                empty.insert(Scratch::new(&*domain, 2, access)?)
            }
        };
        Ok(word.remote())
    }

    /// A lane that has yet to connect or accept.
    pub fn open_lane(&mut self, rail: u8, duty: Duty) -> Result<Lane> {
        static OPENED: AtomicU32 = AtomicU32::new(0);
        let lane = OPENED.fetch_add(1, Relaxed);
        let (adapter, domain) =
            (self.rails.adapters()[usize::from(rail)].clone(), self.domain(rail)?);
        let own_hub = match self.rails.control_hub.get() {
            Some(hub) => hub,
            None => {
                let hub = Hub::new(&self.rails.reactor)?;
                self.rails.control_hub.get_or_init(|| hub)
            }
        };
        // A direction with no dispatcher still has markers, and the reactor may wait for them.
        let (requests, receives) = (&self.requests, &self.receives);
        let either = requests.hub.as_ref().or(receives.hub.as_ref());
        // Each direction has one slot more, for the marker of a fence.
        let shapes = match duty {
            Duty::Control => [(None, SIGNALS, 1), (None, MAIL_SLOTS, 1)],
            Duty::Data => [
                (either, requests.depth + EXTRA_REQUESTS, requests.segments),
                (receives.hub.as_ref().or(either), receives.depth + 1, receives.segments),
            ],
        };
        let berths = shapes.iter().map(|(hub, depth, _)| {
            hub.unwrap_or(own_hub).berth((rail, &*adapter), lane, *depth, &self.connection)
        });
        let berths = berths.collect::<Result<Vec<_>>>()?;
        let [requests, receives] = [0, 1].map(|side| QueueSpec {
            completions: Some(&berths[side].queue),
            depth: shapes[side].1,
            segments: shapes[side].2,
        });
        let connection = self.connection.clone();
        let observer = Arc::new(move |event| {
            if let Some(connection) = connection.upgrade() {
                connection.on_event(lane, event);
            }
        });
        let is_control = duty == Duty::Control;
        let qos = if is_control { Qos::LowLatency } else { self.qos };
        let spec = ConnectionSpec {
            domain: &domain,
            requests,
            receives,
            shared_receives: None,
            qos,
            observer,
        };
        let access = Access { local_write: true, ..Access::default() };
        let mail = is_control
            .then(|| Scratch::new(&*domain, MAIL_SLOTS * MESSAGE_BYTES as u32, access))
            .transpose()?;
        let path = adapter.create_path(
            spec,
            PathSpec { timeout: self.rails.settings.path_timeout, is_control },
        )?;
        let _demand = is_control.then(|| own_hub.demand());
        let mut end = LaneEnd { path, mail, berths, _demand, is_used: false, lane, rail };
        (0..MAIL_SLOTS).try_for_each(|slot| end.await_mail(slot))?;
        if !is_control {
            self.max_inline = self.max_inline.min(end.path.max_inline());
        }
        self.lanes.push(end);
        Ok(lane)
    }

    /// Takes a control message from its slot, and posts the slot again.
    pub fn collect_mail(&mut self, lane: Lane, slot: u32) -> Option<[u8; MESSAGE_BYTES]> {
        let end = self.lanes.iter_mut().find(|end| end.lane == lane)?;
        let message = end.mail.as_ref()?.read(slot * MESSAGE_BYTES as u32);
        end.await_mail(slot).ok().map(|()| message)
    }

    fn try_dial(&mut self, door: Door, join: Join) -> Result<Lane> {
        let join = Join { word: self.word(join.rail)?, ..join };
        let limits = self.rails.adapters()[usize::from(join.rail)].info().limits;
        let lane = self.open_lane(join.rail, join.duty)?;
        let dial = Dial {
            address: (door.address, 0).into(),
            qualifier: door.qualifier.into(),
            private_data: join.encode(),
            reads_in: READS.min(limits.reads_in),
            reads_out: READS.min(limits.reads_out),
            paths: Paths::Join,
            deadline: None,
        };
        self.path(lane)
            .map_or(Ok(()), |path| path.connect(dial))
            .inspect_err(|_| self.close(lane))?;
        Ok(lane)
    }

    #[inline]
    fn post_on(
        &mut self,
        lane: Lane,
        act: impl FnOnce(&mut dyn transport::Path) -> Result<()>,
    ) -> bool {
        let Some(end) = self.lanes.iter_mut().find(|end| end.lane == lane) else { return false };
        if !end.is_used {
            end.note_use();
        }
        act(&mut *end.path).inspect_err(refused).is_ok()
    }
}

#[cold]
fn refused(error: &Error) {
    log::warn!("{error}");
}

impl LaneEnd {
    #[cold]
    fn note_use(&mut self) {
        self.is_used = true;
        self.berths.iter().for_each(Berth::note_use);
    }

    fn await_mail(&mut self, slot: u32) -> Result<()> {
        let Some(mail) = &self.mail else { return Ok(()) };
        let buffer = mail.segment(slot * MESSAGE_BYTES as u32, MESSAGE_BYTES as u32);
        self.path.post_receive(Tag::Mail(slot).id(self.lane), &[buffer])
    }
}

impl Io for Network {
    fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    fn dial(&mut self, door: Door, join: Join) -> Option<Lane> {
        self.try_dial(door, join).inspect_err(|error| log::debug!("{error}")).ok()
    }

    fn close(&mut self, lane: Lane) {
        self.disconnect(lane);
        // Soft-RoCE cannot destroy a queue pair while its packets wait for a neighbour that is
        // gone, which takes 3 s. That would hold up the very failover that closes it.
        for end in self.lanes.extract_if(.., |end| end.lane == lane) {
            self.rails.reactor.dispose(end);
        }
    }

    fn disconnect(&mut self, lane: Lane) {
        if let Some(Err(error)) = self.path(lane).map(|path| path.stop()) {
            refused(&error);
        }
    }

    #[inline]
    fn post(&mut self, lane: Lane, request: &Request<'_>, bytes: Option<&[u8]>) -> bool {
        self.post_on(lane, |path| match bytes {
            Some(bytes) => path.post_bytes(request, bytes),
            None => path.post_request(request),
        })
    }

    fn post_flush(&mut self, lane: Lane, id: u64, word: Remote) -> bool {
        let sink = self.find(lane).and_then(|end| self.words[usize::from(end.rail)].as_ref());
        let Some(sink) = sink.map(|sink| sink.segment(1, 1)) else { return false };
        let read = Request {
            operation: Operation::Read,
            segments: &[sink],
            length: 1,
            remote: word,
            ..Request::marker(id)
        };
        self.post(lane, &read, None)
    }

    fn post_receive(&mut self, lane: Lane, segments: &[Segment]) -> bool {
        self.post_on(lane, |path| path.post_receive(Tag::Receive.id(lane), segments))
    }

    fn post_message(&mut self, lane: Lane, message: &[u8; MESSAGE_BYTES]) -> bool {
        let send = Request { operation: Operation::Send, ..Request::marker(Tag::Signal.id(lane)) };
        self.post(lane, &send, Some(message))
    }

    fn fence(&mut self, lane: Lane) -> bool {
        self.post_on(lane, |path| path.fence(Tag::Marker.id(lane), Tag::Marker.id(lane)))
    }

    fn report(&self, lane: Lane) -> Option<u64> {
        self.find(lane)?.path.report()
    }

    fn resolve(&self, lane: Lane, report: u64, requests: &[(Operation, u32)]) -> Option<Progress> {
        self.find(lane)?.path.resolve(report, requests)
    }

    fn is_registered(&self, segment: Segment, is_written: bool) -> bool {
        self.zone.holds(segment, is_written)
    }

    fn local_key(&self, key: u32, rail: u8) -> Option<u32> {
        self.zone.local_key(key, rail)
    }

    fn lend_keys(&mut self, key: u32) -> RailKeys {
        self.zone.lend(key, &(self.connection.clone() as Weak<dyn Borrower>))
    }

    #[inline]
    fn complete_request(&mut self, id: u64, status: Status) {
        self.requests.outbox.push(Completion { id, status, ..Completion::default() });
    }

    #[inline]
    fn complete_receive(&mut self, completion: Completion) {
        self.receives.outbox.push(completion);
    }

    fn notify(&mut self, mut event: ConnectionEvent) {
        if let ConnectionEvent::Established(data) = &mut event {
            *data = std::mem::take(&mut self.private_data);
        }
        // Completions come before the event that follows them.
        self.pass_completions_on();
        let observer = self.observer.clone();
        self.rails.reactor.defer(move || observer(event));
    }
}
