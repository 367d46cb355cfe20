//! The self-test of what a failover relies on: that the `rq_psn` of a QP in the error state tells
//! exactly which packets have been placed. Verbs does not promise that.
//!
//! Each round streams patterned RDMA writes between two loopback QPs, quiesces the responder in
//! mid-stream as a failover would, and compares its memory with its PSN. There is no NAK, timeout or
//! retry for the device to count, only the flushes that any disconnect causes. The rounds are jobs for
//! the workers, so no connect waits for them.

use super::{
    device::Device,
    queue_pair::{QpParams, RcQueuePair},
    sequence,
    test_bed::TestBed,
};
use crate::{
    runtime::{rank, sync::Mutex},
    transport::{
        Access, Batch, ConnectionEvent, Error, Fault, Observer, Operation, PostedRequest, Progress,
        QueueSize, Remote, Request, Result, Scratch, SendFlags,
    },
};
use std::{
    mem,
    sync::{Arc, OnceLock, Weak},
    thread,
    time::{Duration, Instant},
};

/// The rounds that must have stopped the responder in mid-stream.
const STOPS: u32 = 20;
/// The limit on all rounds, with those whose stream had ended before the stop.
const MAX_ROUNDS: u32 = 4 * STOPS;
/// How often a test is started on a device where it cannot be completed, as without loopback.
const MAX_STARTS: u32 = 3;
/// The connection that starts the test gets the workers and the driver to itself for this long.
const START_DELAY: Duration = Duration::from_millis(50);
const TIMEOUT: Duration = Duration::from_secs(5);

/// The writes in a stream. A device that ends a stream before it can be stopped gets longer ones.
const FEWEST_WRITES: u32 = 4;
const MOST_WRITES: u32 = 2048;
/// The bytes of a write: many packets, and no multiple of any MTU.
const BYTES: u32 = (64 << 10) + 8;
/// Those in the first round, since some devices count the packets of large transfers differently, and
/// where `MOST_WRITES` end too soon.
const LARGE_BYTES: u32 = (300 << 10) + 8;
const WORD: u32 = size_of::<u32>() as u32;
/// The `wr_id` of the responder's drain WR.
const DRAIN: u64 = 1;

#[derive(Default)]
pub struct PsnTest {
    verdict: OnceLock<bool>,
    /// The test that is under way. The lock is held for a whole round.
    run: Mutex<rank::SelfTest, Option<Run>>,
    admission: Mutex<rank::Leaf, Admission>,
}

#[derive(Default)]
struct Admission {
    starts: u32,
    /// While a test is under way, the attributes for its QPs.
    params: Option<QpParams>,
    /// The paths to tell if the device passes.
    waiting: Vec<Weak<dyn Fn(ConnectionEvent) + Send + Sync>>,
}

#[derive(Clone, Copy)]
struct Run {
    rounds: u32,
    stops: u32,
    stream: Stream,
}

#[derive(Debug, PartialEq, Eq)]
enum Outcome {
    ExactInMidStream,
    ExactAtTheEnd,
    Wrong,
}

impl PsnTest {
    /// Whether the device has passed. `None` until a test has been completed.
    pub fn verdict(&self) -> Option<bool> {
        self.verdict.get().copied()
    }
}

/// Starts the test if it is still due, with QPs that are connected like the path that has `params`.
/// That path's `observer` gets `ConnectionEvent::TraitsChanged` if the device passes.
pub fn start(device: &Arc<Device>, params: &QpParams, observer: &Observer<ConnectionEvent>) {
    let mut admission = device.psn_test.admission.lock();
    let is_due = admission.params.is_none();
    if device.psn_test.verdict().is_some() || (is_due && admission.starts == MAX_STARTS) {
        return;
    }
    admission.waiting.push(Arc::downgrade(observer));
    if is_due {
        admission.starts += 1;
        admission.params = Some(params.clone());
        drop(admission);
        let weak = Arc::downgrade(device);
        device.reactor.defer_by(START_DELAY, move || offload_round(weak));
    }
}

/// Runs the rest of a test that has started, for a caller that cannot do without its verdict.
pub fn finish(device: &Arc<Device>) -> Option<bool> {
    while step(device) {}
    device.psn_test.verdict()
}

/// Each round queues behind the jobs of connections, and none keeps a closed device open.
fn offload_round(device: Weak<Device>) {
    let Some(reactor) = device.upgrade().map(|device| device.reactor.clone()) else { return };
    reactor.offload(move || {
        if device.upgrade().is_some_and(|device| step(&device)) {
            offload_round(device);
        }
    });
}

/// Runs one round of the test that is under way, if any. Returns whether more are due.
fn step(device: &Arc<Device>) -> bool {
    let test = &device.psn_test;
    let mut current = test.run.lock();
    let Some(params) = test.admission.lock().params.clone() else { return false };
    let run = current.get_or_insert(Run::FIRST);
    let outcome = round(device, &params, run.stream);
    let Some(verdict) = outcome.and_then(|outcome| run.count(outcome)).transpose() else {
        return true;
    };
    *current = None;
    let name = device.name();
    match verdict.map(|verdict| *test.verdict.get_or_init(|| verdict)) {
        Ok(true) => log::info!("{name} can fail over exactly"),
        Ok(false) => log::warn!("{name} cannot tell which writes have landed"),
        Err(error) => log::warn!("the self-test of {name} was not completed: {error}"),
    }
    let mut admission = test.admission.lock();
    admission.params = None;
    if test.verdict().is_none() && admission.starts < MAX_STARTS {
        return false;
    }
    let waiting = mem::take(&mut admission.waiting);
    drop(admission);
    if test.verdict() == Some(true) {
        device.reactor.defer(move || {
            for observer in waiting.iter().filter_map(Weak::upgrade) {
                observer(ConnectionEvent::TraitsChanged);
            }
        });
    }
    false
}

impl Run {
    const FIRST: Self =
        Self { rounds: 0, stops: 0, stream: Stream { writes: FEWEST_WRITES, bytes: LARGE_BYTES } };

    /// Takes the outcome of a round, and returns the verdict if that settles it.
    fn count(&mut self, outcome: Outcome) -> Result<Option<bool>> {
        self.rounds += 1;
        let Stream { writes, bytes } = &mut self.stream;
        if self.rounds == 1 {
            *bytes = BYTES;
        }
        match outcome {
            Outcome::Wrong => return Ok(Some(false)),
            Outcome::ExactInMidStream => self.stops += 1,
            Outcome::ExactAtTheEnd if *writes == MOST_WRITES => *bytes = LARGE_BYTES,
            Outcome::ExactAtTheEnd => *writes = MOST_WRITES.min(4 * *writes),
        }
        if self.stops < STOPS && self.rounds == MAX_ROUNDS {
            return Err(Error::new(Fault::Internal, "its streams end before they can be stopped"));
        }
        Ok((self.stops == STOPS).then_some(true))
    }
}

/// Writes that all go to one target, so that a long stream locks little memory. Word `i` of the
/// source holds `i + 1`, and write `n` starts at word `n`. So each word of the target tells which
/// write has reached it last.
#[derive(Clone, Copy)]
struct Stream {
    writes: u32,
    bytes: u32,
}

impl Stream {
    /// The work requests before the writes: a read and an empty write, which take PSNs too.
    const PRELUDE: usize = 2;

    fn requests(self) -> Vec<PostedRequest> {
        let request = |operation, length| PostedRequest { operation, length };
        let mut requests = vec![request(Operation::Read, self.bytes), request(Operation::Write, 0)];
        requests
            .resize(Self::PRELUDE + self.writes as usize, request(Operation::Write, self.bytes));
        requests
    }

    /// Compares the words of the target with the `progress` that the responder's PSN gives.
    fn judge(self, progress: Option<Progress>, target: impl Iterator<Item = u32>) -> Outcome {
        let Some(Progress { whole, bytes }) = progress else { return Outcome::Wrong };
        let Some(whole) = whole.checked_sub(Self::PRELUDE) else { return Outcome::Wrong };
        let expected = |word| match whole as u32 + u32::from(word * WORD < bytes) {
            0 => 0,
            writes => word + writes,
        };
        if !target.eq((0..self.bytes / WORD).map(expected)) {
            Outcome::Wrong
        } else if whole == self.writes as usize {
            Outcome::ExactAtTheEnd
        } else {
            Outcome::ExactInMidStream
        }
    }
}

fn round(device: &Arc<Device>, params: &QpParams, stream: Stream) -> Result<Outcome> {
    let requests = stream.requests();
    let depth = requests.len() as u32;
    let bed = TestBed::new(device, depth + 1)?;
    let access =
        Access { local_write: true, remote_read: true, remote_write: true, remote_atomic: false };
    // The target comes first, and then the source.
    let source_words = stream.bytes / WORD + stream.writes;
    let memory = Scratch::new(&*bed.domain, stream.bytes + source_words * WORD, access)?;
    for word in 0..source_words {
        memory.write(stream.bytes + word * WORD, &(word + 1).to_ne_bytes());
    }
    let target_word = |word| u32::from_ne_bytes(memory.read(word * WORD));

    let requester =
        RcQueuePair::new(&bed.spec(QueueSize { depth, segments: 1 }), params.port(), 0)?;
    let responder = RcQueuePair::new(&bed.spec(QueueSize::SMALLEST), params.port(), 0)?;
    requester.connect_loopback(&responder, params)?;
    responder.connect_loopback(&requester, params)?;
    responder.post_receive(DRAIN, &[])?;

    let target = memory.remote();
    for (index, &PostedRequest { operation, length }) in requests.iter().enumerate() {
        let offset = stream.bytes + index.saturating_sub(Stream::PRELUDE) as u32 * WORD;
        // The read copies the source onto itself.
        let remote = match operation {
            Operation::Read => Remote { address: target.address + u64::from(offset), ..target },
            _ => target,
        };
        let segments = &[memory.segment(offset, length)][..length.min(1) as usize];
        let flags = SendFlags::empty();
        requester.post_request(&Request { id: 0, operation, segments, length, remote, flags })?;
    }
    wait_until("no write to itself arrives", || target_word(0) != 0)?;
    responder.enter_error_state()?;
    requester.enter_error_state()?;
    let mut batch = Batch::default();
    wait_until("a QP in the error state is not flushed", || {
        loop {
            let count = bed.queue.poll(&mut batch);
            if count == 0 || batch[..count].iter().any(|cqe| cqe.id == DRAIN) {
                return count > 0;
            }
        }
    })?;

    let packets = requests.iter().map(|it| sequence::packets(it.operation, it.length, params.mtu));
    let next_psn = params.first_psn + packets.sum::<u32>();
    let progress = sequence::progress(&requests, params.mtu, next_psn, responder.expected_psn()?);
    // A device that still places data after the flush has until the QPs are gone to show that.
    drop((requester, responder));
    Ok(stream.judge(progress, (0..stream.bytes / WORD).map(target_word)))
}

fn wait_until(failure: &str, mut is_done: impl FnMut() -> bool) -> Result<()> {
    let start = Instant::now();
    while !is_done() {
        if start.elapsed() > TIMEOUT {
            return Err(Error::new(Fault::Internal, failure));
        }
        thread::sleep(Duration::from_micros(50));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_psn_that_matches_the_memory_passes() {
        const MTU: u32 = 256;
        let stream = Stream { writes: 3, bytes: 2 * MTU + 8 };
        let (prelude, total) = (4, 13);
        let mut target = vec![0; (stream.bytes / WORD) as usize];
        for placed in 1..=total - prelude {
            let (write, packet) = ((placed - 1) / 3, (placed - 1) % 3);
            for (word, value) in (0..).zip(&mut target).filter(|it| it.0 * WORD / MTU == packet) {
                *value = word + write + 1;
            }
            for psn in 0..total + 2 {
                let progress = sequence::progress(&stream.requests(), MTU, total, psn);
                let expected = match psn {
                    _ if psn != prelude + placed => Outcome::Wrong,
                    _ if psn == total => Outcome::ExactAtTheEnd,
                    _ => Outcome::ExactInMidStream,
                };
                assert_eq!(stream.judge(progress, target.iter().copied()), expected);
            }
        }
    }

    #[test]
    fn a_device_that_is_never_stopped_in_mid_stream_gets_longer_streams_and_no_verdict() {
        let mut run = Run::FIRST;
        for _ in 1..MAX_ROUNDS {
            assert_eq!(run.count(Outcome::ExactAtTheEnd).unwrap(), None);
        }
        assert_eq!((run.stream.writes, run.stream.bytes), (MOST_WRITES, LARGE_BYTES));
        assert!(run.count(Outcome::ExactAtTheEnd).is_err());
    }
}
