//! What an EP holds from connect or accept until the connection ends: its QP and its two work
//! queues. Draining and flushing them is done here too.

use super::{
    Ep,
    post::EarlyReceives,
    qp::{Qp, Target},
    work_queue::{QueueCaps, WorkQueue},
};
use crate::{
    dat::{Error, Result, evd::Origin, handle::Handle},
    queue::{Direction, Marks, PerQueue, Record},
    runtime::reactor::{self, Timer},
    spec::*,
    transport::{Paths, Request, Traffic},
};
use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

/// Send queue slots beyond `max_request_dtos`, for the drain WR of a disconnect.
pub const RESERVED_REQUESTS: u32 = 1;
/// How long to wait for a stopped QP to flush its work requests. A device does that in
/// microseconds, so one that takes this long never will.
const FLUSH_LIMIT: Duration = Duration::from_secs(2);

pub(super) struct ActiveConnection {
    /// `None` until a worker has created the QP. It is declared, and so dropped, before the work
    /// queues: they report flushes when dropped, and the QP must be done with the buffers by then.
    pub qp: Option<Qp>,
    pub requests: WorkQueue,
    pub receives: WorkQueue,
    /// The pending timeout, if any: of a connect, a graceful disconnect or an unexplained flush.
    pub timer: Option<Timer>,
    /// A clone of `IaCore::accepting`, held until an accepted connection is established.
    pub accepting: Option<Arc<()>>,
    /// The program has disconnected without knowing of any failure.
    pub ends_as_disconnected: bool,
    /// For each rail, the traffic of a multipath connection at the last `Ep::add_to_totals`.
    pub in_totals: Vec<Traffic>,
    has_drain_wr: bool,
}

impl Ep {
    /// The sizes and options of the send queue and the receive queue.
    pub(super) fn queue_caps(&self) -> PerQueue<QueueCaps<'_>> {
        let Self { attributes, resources, srq_ref, .. } = self;
        let request_evd = resources.request_evd.as_ref();
        let receive_evd = resources.receive_evd.as_ref();
        let requests = QueueCaps {
            direction: Direction::Requests,
            evd: request_evd,
            depth: request_evd.map_or(0, |_| attributes.max_request_dtos as u32),
            reserved: RESERVED_REQUESTS,
            segments: attributes.request_segments(&self.ia),
            srq_cookies: None,
            flags: attributes.request_completion_flags & DAT_COMPLETION_UNSIGNALLED_FLAG,
        };
        let receives = QueueCaps {
            direction: Direction::Receives,
            evd: receive_evd,
            depth: receive_evd
                .filter(|_| srq_ref.is_none())
                .map_or(0, |_| attributes.max_recv_dtos as u32),
            reserved: 0,
            segments: attributes.max_recv_iov as u32,
            srq_cookies: srq_ref.as_ref().map(|srq_ref| &srq_ref.receives.cookies),
            flags: attributes.recv_completion_flags,
        };
        PerQueue { requests, receives }
    }
}

impl ActiveConnection {
    /// Opens the work queues for `ep`'s next connection. `install` adds the QP later.
    pub fn open(ep: &Ep, paths: Paths) -> Result<Self> {
        let srq = ep.srq().filter(|_| ep.ia.settings.srq_in_events);
        let origin = Origin {
            ep: ep.handle.untyped(),
            srq_event_handle: srq.map_or(ep.handle.untyped(), Handle::untyped),
            counters: ep.counters.clone(),
            bound_ranges: Arc::default(),
            is_datagram: ep.is_datagram(),
            on_alert: Ep::on_alert,
        };
        let caps = ep.queue_caps();
        let requests = WorkQueue::open(&ep.ia, &origin, caps.requests, paths);
        let receives = WorkQueue::open(&ep.ia, &origin, caps.receives, paths);
        Ok(Self {
            qp: None,
            requests: requests?,
            receives: receives?,
            timer: None,
            accepting: None,
            ends_as_disconnected: false,
            in_totals: Vec::new(),
            has_drain_wr: false,
        })
    }

    /// Attaches the QP, and posts the receives that were queued before it existed. If the QP
    /// refuses one, they all stay in `early`.
    pub fn install(&mut self, mut qp: Qp, early: &mut EarlyReceives) -> Result<&mut Qp> {
        let receives = &mut self.receives;
        if let Some(number) = qp.number() {
            receives.with_evd(|evd, binding| evd.bind_shared_receives(binding, number));
        }
        for (receive, segments) in early.iter() {
            if let Err(error) = receive.submit(segments, receives.next_slot(), &mut qp) {
                // Discard the records before the QP is destroyed. Some drivers flush then, which
                // would complete receives that are still in `early`.
                receives.with_evd(|evd, binding| evd.discard_records(binding));
                return Err(error);
            }
        }
        *early = EarlyReceives::default();
        Ok(self.qp.insert(qp))
    }

    pub fn note_established(&mut self) {
        self.timer = None;
        self.accepting = None;
        self.requests.set_limit(None);
        if let Some(qp) = &mut self.qp {
            qp.note_established();
        }
    }

    pub fn local_port(&self) -> u16 {
        self.qp.as_ref().map_or(0, Qp::local_port)
    }

    /// How many work requests are outstanding in each direction.
    pub fn outstanding(&self) -> PerQueue<usize> {
        PerQueue {
            requests: self.requests.wr_log.ring.outstanding() as usize,
            receives: self.receives.wr_log.ring.outstanding() as usize,
        }
    }

    pub fn has_failed(&self) -> bool {
        [&self.requests, &self.receives]
            .iter()
            .any(|work_queue| work_queue.wr_log.has_failed.load(Relaxed))
    }

    pub fn has_flushed(&self) -> bool {
        [&self.requests, &self.receives]
            .iter()
            .any(|work_queue| work_queue.wr_log.has_flushed.load(Relaxed))
    }

    /// Polls both CQs, and returns whether any work request is still outstanding.
    pub fn collect(&mut self) -> bool {
        self.requests.collect() | self.receives.collect()
    }

    /// Posts a signalled drain WR if requests are outstanding, as `ib_drain_qp` does. Unsignalled
    /// requests give no completion, so only the drain WR's shows that they have ended.
    fn post_drain_wr(&mut self) -> Result<()> {
        if let Some(qp) = &mut self.qp
            && self.requests.collect()
            && !self.has_drain_wr
        {
            let slot = self.requests.next_slot();
            let marks = slot.treatment(DAT_COMPLETION_DEFAULT_FLAG).marks | Marks::DRAIN_WR;
            let record =
                Record { cookie: 0, length: 0, operation: DAT_DTO_RDMA_WRITE as u16, marks };
            slot.post(record, |id| qp.post_request(&Request::drain_wr(id)))?;
            self.has_drain_wr = true;
        }
        Ok(())
    }

    /// Starts a graceful disconnect: `Ep::on_alert` will run once all requests have completed.
    /// Returns false if they have completed already.
    pub fn start_draining(&mut self) -> Result<bool> {
        self.requests.set_limit(Some(0));
        self.post_drain_wr()?;
        if self.has_drain_wr {
            self.requests.with_evd(|evd, binding| evd.drain_binding(binding)).transpose()?;
        }
        Ok(self.has_drain_wr)
    }

    /// Ends the connection and queues a completion for everything outstanding. Returns
    /// whether any operation failed.
    pub fn close(mut self) -> bool {
        reactor::assert_may_block();
        // Only the transport knows which of the outstanding operations have succeeded.
        let stopped = self.qp.as_mut().map_or(Ok(()), Qp::stop);
        if let Err(error) = stopped.map_err(Error::from).and_then(|()| self.await_flush()) {
            log::warn!("flushing in software: {error}");
        }
        self.collect();
        self.requests.wr_log.origin.bound_ranges.close_all();
        self.has_failed()
    }

    fn await_flush(&mut self) -> Result<()> {
        if self.qp.as_ref().is_some_and(Qp::flushes_only_in_stop) {
            // A drain WR would never complete, and the requests that were not flushed have ended.
            self.requests.with_evd(|evd, binding| {
                evd.collect();
                binding.wr_log.retire_suppressed();
            });
            return Ok(());
        }
        self.post_drain_wr()?;
        let start = Instant::now();
        while self.collect() && start.elapsed() < FLUSH_LIMIT {
            thread::sleep(start.elapsed() / 4);
        }
        Ok(())
    }
}
