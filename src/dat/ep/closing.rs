//! The end of a connection. Stopping, flushing and destroying a QP takes milliseconds, and at worst
//! seconds, so it is done without the EP's lock, and never on the reactor.
//!
//! Meanwhile the EP is *closing*. A call of the program's that depends on the EP's state waits for
//! that to end, so the program sees either a connection, or a disconnected EP with all its events.

use super::{Ep, PeerAddress, active::ActiveConnection};
use crate::{
    dat::{
        Result,
        evd::Evd,
        handle::{Handle, Locked},
    },
    runtime::{rank, sync::Mutex, threads::survive},
    spec::*,
};
use std::{
    net::{IpAddr, Ipv4Addr},
    sync::{Arc, OnceLock},
};

pub(super) struct Closing {
    teardown: Arc<Teardown>,
    /// The event to report, unless an operation turns out to have failed.
    number: DAT_EVENT_NUMBER,
    private_data: Option<Vec<u8>>,
    ends_as_disconnected: bool,
}

struct Teardown {
    /// The lock is held while the connection is being closed.
    active: Mutex<rank::Teardown, Option<ActiveConnection>>,
    /// Whether an operation has failed. It is set once the QP is gone and its work is flushed.
    has_failed: OnceLock<bool>,
}

impl Teardown {
    /// Closes the connection, or waits for the thread that does.
    fn run(&self) {
        let mut active = self.active.lock();
        if let Some(active) = active.take() {
            // A close that panics counts as a failure, so that the event is still queued.
            let mut has_failed = true;
            survive(|| has_failed = active.close());
            self.has_failed.get_or_init(|| has_failed);
        }
    }
}

impl Ep {
    /// Has a worker end the connection, if there is one, and report that with the event `number`.
    pub fn end(&mut self, number: DAT_EVENT_NUMBER) {
        self.end_with_data(number, None);
    }

    pub(super) fn end_with_data(&mut self, number: DAT_EVENT_NUMBER, data: Option<Vec<u8>>) {
        let handle = self.handle;
        let Some(closing) = self.start_closing(number) else { return };
        closing.private_data = data;
        let teardown = closing.teardown.clone();
        self.ia.event_order.keep_place(self.host(), handle.untyped());
        self.ia.reactor.offload(move || {
            teardown.run();
            if let Some(mut ep) = handle.find() {
                ep.finish_closing();
            }
        });
    }

    /// Starts to end the connection, if there is one. The caller must go on to `settle`.
    pub(super) fn start_closing(&mut self, number: DAT_EVENT_NUMBER) -> Option<&mut Closing> {
        self.past_recoveries = self.recoveries();
        self.add_to_totals();
        let mut active = self.active.take()?;
        active.timer = None;
        active.accepting = None;
        self.local_port = active.local_port();
        self.state = DAT_EP_STATE_DISCONNECT_PENDING;
        Some(self.closing.insert(Closing {
            number,
            private_data: None,
            ends_as_disconnected: active.ends_as_disconnected,
            teardown: Arc::new(Teardown {
                active: Mutex::new(Some(active)),
                has_failed: OnceLock::new(),
            }),
        }))
    }

    /// Returns once the EP is not closing. It is unlocked meanwhile.
    pub fn settle(mut ep: Locked<Self>) -> Result<Locked<Self>> {
        while let Some(closing) = &ep.closing {
            let teardown = closing.teardown.clone();
            let handle = ep.handle;
            drop(ep);
            teardown.run();
            ep = handle.lock()?;
            ep.finish_closing();
        }
        ep.release_event();
        Ok(ep)
    }

    /// Locks and settles the EP. It first breaks the connection if an operation has failed, for a
    /// program that has seen the failure and asks before the reactor has acted on it.
    pub fn lock_current(handle: Handle<Self>) -> Result<Locked<Self>> {
        let mut ep = handle.lock()?;
        if ep.active.as_ref().is_some_and(ActiveConnection::has_failed) {
            ep.start_closing(DAT_CONNECTION_EVENT_BROKEN);
        }
        Self::settle(ep)
    }

    /// Ends the connection of an EP that has left its table, and that no other thread can lock.
    pub(super) fn close_freed(&mut self) {
        self.start_closing(DAT_CONNECTION_EVENT_DISCONNECTED);
        if let Some(closing) = &self.closing {
            closing.teardown.run();
        }
        self.finish_closing();
        self.release_event();
    }

    /// Changes the state and queues the connection event, if the teardown has finished.
    fn finish_closing(&mut self) {
        let outcome = self.closing.as_ref().and_then(|closing| closing.teardown.has_failed.get());
        let Some(&has_failed) = outcome else { return };
        let Some(closing) = self.closing.take() else { return };
        self.last_connection_failed = has_failed;
        let number = if closing.ends_as_disconnected {
            DAT_CONNECTION_EVENT_DISCONNECTED
        } else if self.last_connection_failed {
            DAT_CONNECTION_EVENT_BROKEN
        } else {
            closing.number
        };
        if matches!(number, DAT_CONNECTION_EVENT_TIMED_OUT | DAT_CONNECTION_EVENT_UNREACHABLE)
            && let Some(PeerAddress { address, qualifier }) = self.peer
        {
            let ip = address.ip();
            let adapter = &self.ia.adapter;
            log::warn!("{ip} has not answered on qualifier {qualifier}; {}", adapter.condition());
        }
        self.flush_early_receives();
        self.state = DAT_EP_STATE_DISCONNECTED;
        let event = self.connection_event(number, closing.private_data.as_deref());
        let evd = self.resources.connect_evd.as_ref().map_or(Handle::NULL, |evd| evd.handle);
        let push = move || Evd::push_to(evd, event);
        self.ia.event_order.fill_place(self.host(), self.handle.untyped(), push);
        // Programs wait for this event to learn that the EP will take no more receives from its
        // SRQ.
        if self.srq_ref.is_some()
            && matches!(number, DAT_CONNECTION_EVENT_DISCONNECTED | DAT_CONNECTION_EVENT_BROKEN)
        {
            self.report_broken();
        }
    }

    /// Has the event of the EP's last connection overtake those of EPs that are still closing.
    fn release_event(&self) {
        if self.state == DAT_EP_STATE_DISCONNECTED {
            self.ia.event_order.release(self.host(), self.handle.untyped());
        }
    }

    /// The peer's IP address. A UD EP has no peer, and gets the unspecified one.
    fn host(&self) -> IpAddr {
        self.peer.map_or(Ipv4Addr::UNSPECIFIED.into(), |peer| peer.address.ip())
    }

    pub(super) fn connect_evd(&self) -> Option<Locked<Evd>> {
        self.resources.connect_evd.as_ref()?.handle.find()
    }
}
