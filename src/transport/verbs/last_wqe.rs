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
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

const TEST_TIMEOUT: Duration = Duration::from_secs(1);

/// Returns whether a handler of the event has set `is_reached` within `limit`. If the QP were
/// destroyed sooner, a receive that it has taken from the SRQ might never complete.
pub fn wait(device: &Device, is_reached: &AtomicBool, limit: Duration) -> bool {
    let deadline = Instant::now() + limit;
    loop {
        // Read the events here. The reactor cannot be relied on to do it: the caller may be the
        // reactor, or hold a lock that it is waiting for.
        device.deliver_events();
        if is_reached.load(Relaxed) || Instant::now() > deadline {
            return is_reached.load(Relaxed);
        }
        thread::sleep(Duration::from_micros(50));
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
    let is_reached = Arc::new(AtomicBool::new(false));
    let _events = device.subscribe(Subject::Object(queue_pair.address()), {
        let is_reached = is_reached.clone();
        move |event| _ = is_reached.fetch_or(event == DeviceEvent::LastWqeReached, Relaxed)
    });
    queue_pair.start_flush()?;
    let reports = wait(device, &is_reached, TEST_TIMEOUT);
    if !reports {
        log::warn!("{} reports no last WQE, so an EP with an SRQ gets one path", device.name());
    }
    Ok(*device.reports_last_wqe.get_or_init(|| reports))
}
