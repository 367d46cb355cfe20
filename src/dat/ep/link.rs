//! An endpoint's connection, joined to its dispatchers.

use super::Ep;
use crate::{
    dat::{
        Error, Result,
        evd::{Evd, Ledger, MARKER, Stream, Tap},
        handle::{Handle, Use},
        srq::Cookies,
    },
    multipath,
    spec::*,
    transport::{self, Connection, ConnectionSpec, Paths, QueueSpec, Request, reactor::Timer},
};
use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

/// Slots beyond the program's own, for the marker of a disconnect.
pub const RESERVED_REQUESTS: u32 = 1;
/// A device flushes in microseconds. One that takes this long never will.
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

/// One direction. With no dispatcher it has no slots.
pub(super) struct Lane {
    ledger: Arc<Ledger>,
    depth: u32,
    id_base: u64,
    outlet: Option<(Handle<Evd>, Tap)>,
}

impl Lane {
    fn open(
        ep: &Ep,
        evd: Option<&Use<Evd>>,
        depth: u32,
        reserved: u32,
        feed: Option<&Cookies>,
        paths: Paths,
    ) -> Result<Self> {
        let depth = if evd.is_some() { depth } else { 0 };
        let ledger = Arc::new(Ledger::new(ep.handle, &ep.counters, depth + reserved));
        let stream = Stream {
            ia: &ep.ia,
            ledger: &ledger,
            depth: depth + reserved,
            needs_hub: paths != Paths::One,
            feed,
        };
        let outlet = match evd {
            Some(evd) => Some((evd.handle, evd.handle.lock()?.open_tap(&stream)?)),
            None => None,
        };
        let id_base = outlet.as_ref().map_or(0, |(_, tap)| tap.id_base);
        Ok(Self { ledger, depth, id_base, outlet })
    }

    fn spec(&self, reserved: u32, segments: u32) -> QueueSpec<'_> {
        let completions = self.outlet.as_ref().map(|(_, tap)| &tap.queue);
        QueueSpec { completions, depth: self.depth + reserved, segments }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.ledger.outstanding() >= self.depth
    }

    /// Records an operation, and has `post` hand it to the transport under the id given.
    #[inline]
    pub fn post(
        &self,
        (cookie, operation, length): (u64, DAT_DTOS, u32),
        post: impl FnOnce(u64) -> transport::Result<()>,
    ) -> Result<()> {
        let sequence = self.ledger.add(cookie, operation, length);
        post(self.id_base | u64::from(sequence)).map_err(|error| {
            self.ledger.retract();
            Error::from(error)
        })
    }

    fn with_evd<T>(&mut self, act: impl FnOnce(&mut Evd, &mut Tap) -> T) -> Option<T> {
        let (evd, tap) = self.outlet.as_mut()?;
        Some(act(&mut *evd.find()?, tap))
    }

    /// Collects completions, and says whether it is worth waiting for more.
    fn collect(&mut self) -> bool {
        self.with_evd(|evd, _| evd.collect()).is_some() && self.ledger.outstanding() > 0
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.with_evd(|evd, tap| evd.close_tap(tap));
    }
}

pub(super) struct Link {
    // Dropped before the lanes: no flush is reported while the transport has the buffer.
    pub connection: Box<dyn Connection>,
    pub requests: Lane,
    pub receives: Lane,
    /// Ends the link unless something happens first.
    pub timer: Option<Timer>,
    has_marker: bool,
}

impl Link {
    /// A link for `ep`'s next connection, with the receives that were posted early.
    pub fn open(ep: &Ep, paths: Paths) -> Result<Self> {
        let Some(membership) = &ep.parts.membership else {
            return Err(error!(
                DAT_INVALID_STATE,
                DAT_INVALID_STATE_EP_NOTREADY, "the EP has no PZ"
            ));
        };
        let (attributes, parts, feed) = (&ep.attributes, &ep.parts, ep.feed.as_ref());
        let depth = attributes.max_request_dtos as u32;
        let requests =
            Lane::open(ep, parts.request_evd.as_ref(), depth, RESERVED_REQUESTS, None, paths)?;
        let depth = if feed.is_some() { 0 } else { attributes.max_recv_dtos as u32 };
        let cookies = feed.map(|feed| &feed.cookies);
        let mut receives = Lane::open(ep, parts.receive_evd.as_ref(), depth, 0, cookies, paths)?;
        let (handle, serial) = (ep.handle, ep.link_serial);
        let spec = ConnectionSpec {
            domain: membership.zone.home(),
            requests: requests.spec(RESERVED_REQUESTS, attributes.request_segments(&ep.ia)),
            receives: receives.spec(0, attributes.max_recv_iov as u32),
            shared_receives: feed.map(|feed| &feed.queue),
            observer: Arc::new(move |event| Ep::on_link(handle, serial, |ep| ep.on_event(event))),
        };
        let (rails, zone, is_required) = (&ep.ia.rails, &membership.zone, paths == Paths::Required);
        let connection = match paths {
            Paths::One => ep.ia.adapter.create_connection(spec)?,
            _ => Box::new(multipath::Connection::new(multipath::Spec {
                connection: spec,
                rails,
                zone,
                is_required,
            })?),
        };
        if feed.is_some() {
            let number = connection.number();
            receives.with_evd(|evd, tap| evd.tap_shared_receives(tap, number));
        }
        let mut link = Self { connection, requests, receives, timer: None, has_marker: false };
        for (cookie, segments) in ep.early_receives.iter() {
            let post = |id| link.connection.post_receive(id, segments);
            if let Err(error) = link.receives.post((cookie, DAT_DTO_RECEIVE, 0), post) {
                link.abandon();
                return Err(error);
            }
        }
        Ok(link)
    }

    /// Drops a link that never left the ground, without a flush: the endpoint still has
    /// the receives.
    pub fn abandon(self) {
        drop(self.connection);
        while self.receives.ledger.flush_one().is_some() {}
    }

    pub fn local_port(&self) -> u16 {
        self.connection.local_port()
    }

    /// Receives, and requests.
    pub fn outstanding(&self) -> (usize, usize) {
        (self.receives.ledger.outstanding() as usize, self.requests.ledger.outstanding() as usize)
    }

    pub fn has_failed(&self) -> bool {
        [&self.requests, &self.receives].iter().any(|lane| lane.ledger.has_failed.load(Relaxed))
    }

    pub fn has_flushed(&self) -> bool {
        [&self.requests, &self.receives].iter().any(|lane| lane.ledger.has_flushed.load(Relaxed))
    }

    /// Collects completions, and says whether any are still to come.
    pub fn collect(&mut self) -> bool {
        self.requests.collect() | self.receives.collect()
    }

    /// Suppressed requests end unseen; a marker after them shows when.
    fn post_marker(&mut self) -> Result<()> {
        if self.requests.collect() && !self.has_marker {
            let post = |id| self.connection.post_request(&Request::marker(id));
            self.requests.post((0, MARKER, 0), post)?;
            self.has_marker = true;
        }
        Ok(())
    }

    /// Has the endpoint inspected once all requests have ended. False if they have already.
    pub fn start_draining(&mut self) -> Result<bool> {
        self.post_marker()?;
        if self.has_marker {
            self.requests.with_evd(|evd, tap| evd.drain_tap(tap)).transpose()?;
        }
        Ok(self.has_marker)
    }

    /// Ends the connection and queues a completion for everything outstanding. Returns
    /// whether any operation failed.
    pub fn close(mut self) -> bool {
        // Only the transport knows which of the outstanding operations have succeeded.
        match self.connection.stop().map_err(Error::from).and_then(|()| self.post_marker()) {
            Ok(()) => self.await_flush(),
            Err(error) => log::warn!("flushing in software: {error}"),
        }
        self.collect();
        self.has_failed()
    }

    fn await_flush(&mut self) {
        let start = Instant::now();
        while self.collect() && start.elapsed() < FLUSH_LIMIT {
            thread::sleep(start.elapsed() / 4);
        }
    }
}
