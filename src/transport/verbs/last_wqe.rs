//! `IBV_EVENT_QP_LAST_WQE_REACHED`, which alone shows that a QP takes no more receives from its SRQ.
//! Not every driver raises it.

use super::{
    device::{Device, DeviceEvent, Subject},
    queue_pair::RcQueuePair,
    test_bed::TestBed,
};
use crate::transport::{ConnectionSpec, QueueSize, Result};
use std::{
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
    },
    thread,
    time::{Duration, Instant},
};

const TEST_TIMEOUT: Duration = Duration::from_secs(1);

/// Whether one QP has had the event. Clones share that.
#[derive(Clone, Default)]
pub struct LastWqe(Arc<AtomicBool>);

impl LastWqe {
    /// Takes any event of the QP.
    pub fn note(&self, event: DeviceEvent) {
        self.0.fetch_or(event == DeviceEvent::LastWqeReached, Release);
    }

    /// Returns whether the event has come within `limit`. A later poll then finds every receive that
    /// the QP has taken from the SRQ. If the QP were destroyed sooner, one might never complete.
    pub fn wait(&self, device: &Device, limit: Duration) -> bool {
        let deadline = Instant::now() + limit;
        loop {
            // Read the events here. The reactor cannot be relied on to do it: the caller may be the
            // reactor, or hold a lock that it is waiting for.
            device.deliver_events();
            let is_reached = self.0.load(Acquire);
            if is_reached || Instant::now() > deadline {
                return is_reached;
            }
            thread::sleep(Duration::from_micros(50));
        }
    }
}

/// Whether the device raises the event. The first call tests that.
pub fn is_reported(device: &Arc<Device>, port: u8) -> bool {
    let known = device.reports_last_wqe.get().copied();
    known.unwrap_or_else(|| {
        test(device, port).inspect_err(|error| log::warn!("{error}")).unwrap_or(false)
    })
}

fn test(device: &Arc<Device>, port: u8) -> Result<bool> {
    let bed = TestBed::new(device, 1)?;
    let srq = bed.domain.create_shared_queue(1, 1)?;
    let spec = ConnectionSpec { shared_receives: Some(&srq), ..bed.spec(QueueSize::SMALLEST) };
    let queue_pair = RcQueuePair::new(&spec, port, 0)?;
    let last_wqe = LastWqe::default();
    let _events = device.subscribe(Subject::Object(queue_pair.address()), {
        let last_wqe = last_wqe.clone();
        move |event| last_wqe.note(event)
    });
    queue_pair.start_flush()?;
    let reports = last_wqe.wait(device, TEST_TIMEOUT);
    if !reports {
        log::warn!("{} reports no last WQE, so an EP with an SRQ gets one path", device.name());
    }
    Ok(*device.reports_last_wqe.get_or_init(|| reports))
}
