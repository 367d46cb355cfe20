//! Tests of what a failover needs of a device, and not every driver gives.
//!
//! One is the PSN that a responder expects next. Verbs does not promise that `rq_psn` is that one.
//! Some drivers return the value that was set, and some count large writes differently.

use super::{
    completion_queue::CompletionQueue,
    connection::await_last_wqe,
    device::{Device, DeviceEvent, Subject},
    domain::Domain,
    queue_pair::{QpParams, RcQueuePair},
    sequence::{PSN_MASK, packets},
};
use crate::transport::{
    self, Access, Batch, ConnectionSpec, Error, Fault, Operation, QueueSpec, Request, Result,
    Scratch, Status,
};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

/// The size of the self-test's write and read: many packets, and not a multiple of any MTU.
const LARGE_BYTES: u32 = 300 * 1024 + 1;
/// How often a device's self-test is attempted. A failed attempt takes seconds, and on a device
/// without loopback every new path would otherwise be delayed by one.
const SELF_TESTS: u32 = 3;
const TIMEOUT: Duration = Duration::from_secs(2);

/// Sets `Device::reports_rq_psn` if it is still unknown, by a test on two loopback QPs that are
/// connected with the attributes in `params`.
pub fn run(device: &Arc<Device>, params: &QpParams) {
    let mut failed_self_tests = device.failed_self_tests.lock();
    if device.reports_rq_psn.get().is_some() || *failed_self_tests >= SELF_TESTS {
        return;
    }
    match try_on_loopback(device, params)
        .map(|reports| *device.reports_rq_psn.get_or_init(|| reports))
    {
        Ok(true) => log::info!("{} can fail over exactly", device.name()),
        Ok(false) => log::warn!("{} cannot tell which writes have landed", device.name()),
        Err(error) => {
            *failed_self_tests += 1;
            log::warn!(
                "self-test {failed_self_tests} of {SELF_TESTS} has failed on {}: {error}",
                device.name()
            );
        }
    }
}

/// Sends a known number of packets, and returns whether the responder's `rq_psn` matches it.
fn try_on_loopback(device: &Arc<Device>, params: &QpParams) -> Result<bool> {
    let domain: Arc<dyn transport::Domain> = Arc::new(Domain::new(device)?);
    let queue: Arc<dyn transport::CompletionQueue> =
        Arc::new(CompletionQueue::unwatched(device, 16)?);
    let access =
        Access { local_write: true, remote_read: true, remote_write: true, remote_atomic: false };
    let memory = Scratch::new(&*domain, LARGE_BYTES, access)?;
    let queue_spec = || QueueSpec { completions: Some(&queue), depth: 4, segments: 1 };
    let spec = ConnectionSpec {
        domain: &domain,
        requests: queue_spec(),
        receives: queue_spec(),
        shared_receives: None,
        qos: Default::default(),
        observer: Arc::new(drop),
    };
    let requester = RcQueuePair::new(&spec, params.port(), 0)?;
    let responder = RcQueuePair::new(&spec, params.port(), 0)?;
    requester.connect_loopback(&responder, params)?;
    responder.connect_loopback(&requester, params)?;

    // The receive has room for only two of the send's three packets. The send therefore fails
    // partway, which shows whether `rq_psn` is right in the middle of a message.
    responder.post_receive(0, &[memory.segment(0, 2 * params.mtu)])?;
    let mut expected = params.first_psn + 2;
    for (operation, length) in [
        (Operation::Write, LARGE_BYTES),
        (Operation::Read, LARGE_BYTES),
        (Operation::Write, 0),
        (Operation::Send, 3 * params.mtu),
    ] {
        let segments = &[memory.segment(0, length)][..length.min(1) as usize];
        requester.post_request(&Request {
            operation,
            segments,
            length,
            remote: memory.remote(),
            ..Request::drain_wr(1)
        })?;
        let should_succeed = operation != Operation::Send;
        if next_request_status(&*queue).map(|status| status == Status::Success)
            != Some(should_succeed)
        {
            return Err(Error::new(Fault::Internal, "a transfer to itself failed"));
        }
        expected += if should_succeed { packets(operation, length, params.mtu) } else { 0 };
    }
    responder.enter_error_state()?;
    Ok(responder.expected_psn()? == expected & PSN_MASK)
}

/// Whether the device raises `IBV_EVENT_QP_LAST_WQE_REACHED`, which alone shows that a QP takes no
/// more receives from its SRQ.
pub fn reports_last_wqe(device: &Arc<Device>, port: u8) -> bool {
    let try_once = || -> Result<bool> {
        let domain: Arc<dyn transport::Domain> = Arc::new(Domain::new(device)?);
        let queue_spec = || QueueSpec { completions: None, depth: 1, segments: 1 };
        let spec = ConnectionSpec {
            domain: &domain,
            requests: queue_spec(),
            receives: queue_spec(),
            shared_receives: Some(&domain.create_shared_queue(1, 1)?),
            qos: Default::default(),
            observer: Arc::new(drop),
        };
        let queue_pair = RcQueuePair::new(&spec, port, 0)?;
        let is_reached = Arc::new(AtomicBool::new(false));
        let _events = device.subscribe(Subject::Object(queue_pair.address()), {
            let is_reached = is_reached.clone();
            move |event| {
                _ = is_reached.fetch_or(matches!(event, DeviceEvent::LastWqeReached), Relaxed)
            }
        });
        queue_pair.start_flush()?;
        let reports = await_last_wqe(device, &is_reached, TIMEOUT / 2);
        if !reports {
            log::warn!("{} reports no last WQE, so an EP with an SRQ gets one path", device.name());
        }
        Ok(*device.reports_last_wqe.get_or_init(|| reports))
    };
    let known = device.reports_last_wqe.get().copied();
    known.unwrap_or_else(|| try_once().inspect_err(|error| log::warn!("{error}")).unwrap_or(false))
}

/// Polls for the requester's next work completion. `None` after `TIMEOUT`.
fn next_request_status(queue: &dyn transport::CompletionQueue) -> Option<Status> {
    let start = Instant::now();
    let mut batch = Batch::default();
    while start.elapsed() < TIMEOUT {
        let count = queue.poll(&mut batch);
        if let Some(cqe) = batch[..count].iter().find(|cqe| cqe.id == 1) {
            return Some(cqe.decode().status);
        }
        thread::sleep(Duration::from_micros(100));
    }
    None
}
