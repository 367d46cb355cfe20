//! A queue pair and its handshake, as one connection.

use super::{
    device::{Device, DeviceEvent, Subject, Subscription},
    express::ExpressConnection,
    handshake::{Handshake, Incoming},
    port::PortCore,
    queue_pair::QueuePair,
};
use crate::transport::{
    self, ConnectionEvent, ConnectionSpec, Dial, Error, Fault, Request, Result, Segment,
};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

/// Some drivers never say that a queue pair has finished with its shared receive queue.
const LAST_RECEIVE_WAIT: Duration = Duration::from_millis(20);

pub struct Connection {
    // The subscription is by the queue pair's address, so it goes first.
    _events: Subscription,
    pub queue_pair: Arc<QueuePair>,
    pub handshake: Arc<Handshake>,
    pub device: Arc<Device>,
    last_receive_taken: Arc<AtomicBool>,
}

impl Connection {
    pub fn new(
        port: &Arc<PortCore>,
        spec: ConnectionSpec<'_>,
        max_inline: u32,
        path_timeout: Option<Duration>,
    ) -> Result<Self> {
        let queue_pair = Arc::new(QueuePair::new(&spec, port.number, max_inline)?);
        let handshake = Handshake::new(
            port.clone(),
            queue_pair.clone(),
            spec.observer.clone(),
            path_timeout,
            spec.qos,
        );
        let last_receive_taken = Arc::new(AtomicBool::new(false));
        let events = port.device.subscribe(Subject::Object(queue_pair.address()), {
            let (reactor, taken) = (port.device.reactor.clone(), last_receive_taken.clone());
            let (handshake, observer) = (handshake.clone(), spec.observer);
            move |event| {
                let (handshake, observer) = (handshake.clone(), observer.clone());
                match event {
                    DeviceEvent::LastReceiveTaken => taken.store(true, Relaxed),
                    DeviceEvent::DataArrived => {
                        reactor.defer(move || handshake.note_data_arrived())
                    }
                    _ => reactor.defer(move || observer(ConnectionEvent::Violated)),
                }
            }
        });
        Ok(Self {
            _events: events,
            queue_pair,
            handshake,
            device: port.device.clone(),
            last_receive_taken,
        })
    }

    /// An error means that no flush will come.
    pub fn enter_error_state(&self) -> Result<()> {
        self.queue_pair.enter_error_state()?;
        // Some drivers claim success for a dead device, and then flush nothing.
        if self.device.has_failed() || !self.queue_pair.can_complete() {
            return Err(Error::new(Fault::Internal, "the device or a completion queue has failed"));
        }
        Ok(())
    }

    /// Destroying the queue pair sooner could lose a shared receive that it has taken.
    fn await_last_receive(&self) {
        let deadline = Instant::now() + LAST_RECEIVE_WAIT;
        loop {
            // This may be the reactor thread, or hold a lock that the reactor waits for.
            self.device.deliver_events();
            if self.last_receive_taken.load(Relaxed) || Instant::now() > deadline {
                return;
            }
            thread::sleep(Duration::from_micros(50));
        }
    }
}

impl transport::Connection for Connection {
    fn number(&self) -> u32 {
        self.queue_pair.number()
    }

    fn local_port(&self) -> u16 {
        self.handshake.local_port()
    }

    fn connect(&mut self, dial: Dial) -> Result<()> {
        self.handshake.connect(dial)
    }

    fn accept(
        &mut self,
        incoming: Box<dyn transport::Incoming>,
        private_data: &[u8],
    ) -> Result<()> {
        self.handshake.accept(Incoming::of(incoming)?, private_data, None)
    }

    fn post_request(&mut self, request: &Request<'_>) -> Result<()> {
        self.queue_pair.post_request(request)
    }

    fn post_receive(&mut self, id: u64, segments: &[Segment]) -> Result<()> {
        self.queue_pair.post_receive(id, segments)
    }

    fn express(&self) -> Option<ExpressConnection> {
        Some(ExpressConnection(self.queue_pair.clone()))
    }

    fn stop(&mut self) -> Result<()> {
        self.handshake.stop();
        self.enter_error_state()?;
        if self.queue_pair.shares_receives() {
            self.await_last_receive();
        }
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.handshake.stop();
    }
}
