//! Decides which frames wait for others, so that they share a system call and a TCP segment.
//!
//! Two kinds wait. An acknowledgement waits for the program's answer, as with TCP's delayed ACK. A
//! small request waits for more requests while earlier ones are unacknowledged, as with Nagle's
//! algorithm. Together those two are known to stall, so here neither waits for the peer: each goes
//! once the program polls and finds nothing, or is about to sleep, or else on a timer. And each is
//! given up for a program that it does not suit.

use std::time::{Duration, Instant};

/// A request is an answer if the program posts it before this many polls have followed a message.
/// The progress loop of an MPI library dequeues from two EVDs, until both are empty, before it
/// looks at its memory.
const ANSWER_POLLS: u8 = 3;

/// How many requests must be unacknowledged for the next to be batched. With two, an RDMA write and
/// the send or write that announces it both go at once.
const MIN_UNACKNOWLEDGED: usize = 2;
/// Few enough that the peer executes one batch while the program posts the next.
const MAX_BATCH: u32 = 32;
/// The polls in a row, with no post between them, that send a batch. A single one proves nothing,
/// since many programs poll after every post.
const BATCH_POLLS: u8 = 2;
/// When the reactor sends a batch that nothing else has sent.
pub const BATCH_TIMEOUT: Duration = Duration::from_millis(1);
/// A batch is late, and has cost more time than it saved, if it waited longer than `MAX_WAIT` plus
/// `MAX_WAIT_PER_REQUEST` for each of its requests.
const MAX_WAIT: Duration = Duration::from_micros(100);
const MAX_WAIT_PER_REQUEST: Duration = Duration::from_micros(10);
/// How many requests go unbatched after a late batch. Their system calls take about as long as
/// `BATCH_TIMEOUT`. Each further late batch doubles the number.
const MIN_PENALTY: u32 = 256;
const MAX_PENALTY: u32 = 1 << 16;

/// Whether the acknowledgement of the peer's last requests waits for an answer to carry it.
#[derive(Default)]
pub struct DelayedAck {
    is_delayed: bool,
    /// After a message: the polls that are left in which a post counts as its answer.
    polls_left: Option<u8>,
    /// Whether the program answered the last message, and so probably answers the next.
    is_answering: bool,
}

impl DelayedAck {
    pub fn is_delayed(&self) -> bool {
        self.is_delayed
    }

    /// Whether `on_poll` has polls to count.
    pub fn awaits_answer(&self) -> bool {
        self.polls_left.is_some()
    }

    /// A poll has executed requests of the peer's. The program is about to see a filled receive,
    /// but it may never look at an RDMA write, so that waits only if it has been answering.
    pub fn on_message(&mut self, has_filled_receive: bool) {
        self.polls_left.get_or_insert(ANSWER_POLLS);
        self.is_delayed |= has_filled_receive || self.is_answering;
    }

    pub fn on_post(&mut self) {
        self.is_answering |= self.polls_left.take().is_some();
        self.is_delayed = false;
    }

    pub fn on_poll(&mut self) {
        match self.polls_left {
            None => {}
            Some(0) => self.give_up(),
            Some(left) => {
                self.polls_left = Some(left - 1);
                self.is_delayed &= self.is_answering;
            }
        }
    }

    /// No answer is to be expected: the program has stopped polling, or is about to sleep.
    pub fn give_up(&mut self) {
        if self.awaits_answer() {
            *self = Self::default();
        }
    }
}

/// Whether small requests, already framed in the session's staging buffer, wait for more.
#[derive(Default)]
pub struct Batching {
    batch: Option<Batch>,
    /// How many more requests go unbatched because of the last late batch.
    to_skip: u32,
    /// How many will after the next late batch, if that is more than `MIN_PENALTY`.
    penalty: u32,
}

struct Batch {
    started: Instant,
    requests: u32,
    polls_left: u8,
}

impl Batching {
    pub fn is_waiting(&self) -> bool {
        self.batch.is_some()
    }

    /// Whether a request that is posted behind `unacknowledged` others may be batched.
    pub fn admits(&mut self, unacknowledged: usize) -> bool {
        if unacknowledged < MIN_UNACKNOWLEDGED {
            return false;
        }
        let is_skipped = self.to_skip > 0;
        self.to_skip -= u32::from(is_skipped);
        !is_skipped
    }

    /// Adds a request to the batch, and returns whether that has room for more.
    pub fn add(&mut self, now: impl FnOnce() -> Instant) -> bool {
        let batch =
            self.batch.get_or_insert_with(|| Batch { started: now(), requests: 0, polls_left: 0 });
        batch.requests += 1;
        batch.polls_left = BATCH_POLLS;
        batch.requests < MAX_BATCH
    }

    /// Counts a poll, and returns whether the batch is to be sent now.
    pub fn on_poll(&mut self) -> bool {
        self.batch.as_mut().is_some_and(|batch| {
            batch.polls_left = batch.polls_left.saturating_sub(1);
            batch.polls_left == 0
        })
    }

    /// Ends the batch, if there is one, because it is being written.
    pub fn on_write(&mut self, now: impl FnOnce() -> Instant) {
        let Some(batch) = self.batch.take() else { return };
        if now() - batch.started > MAX_WAIT + MAX_WAIT_PER_REQUEST * batch.requests {
            self.to_skip = self.penalty.max(MIN_PENALTY);
            self.penalty = (2 * self.to_skip).min(MAX_PENALTY);
        } else {
            self.penalty = self.penalty.saturating_sub(batch.requests - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For how many further polls the acknowledgement of a message stays delayed, if it is at all.
    fn polls_of_delay(ack: &mut DelayedAck, has_filled_receive: bool) -> Option<u8> {
        ack.on_message(has_filled_receive);
        let was_delayed = ack.is_delayed();
        let mut polls = 0;
        while ack.awaits_answer() {
            ack.on_poll();
            polls += u8::from(ack.is_delayed());
        }
        assert!(!ack.is_delayed());
        was_delayed.then_some(polls)
    }

    #[test]
    fn a_write_is_acknowledged_at_once_unless_the_last_message_was_answered() {
        let mut ack = DelayedAck::default();
        assert_eq!(polls_of_delay(&mut ack, false), None);
        assert_eq!(polls_of_delay(&mut ack, true), Some(0));
        ack.on_post();
        assert_eq!(polls_of_delay(&mut ack, false), None);
        ack.on_message(false);
        ack.on_post();
        assert_eq!(polls_of_delay(&mut ack, false), Some(ANSWER_POLLS));
        assert_eq!(polls_of_delay(&mut ack, false), None);
    }

    #[test]
    fn further_messages_do_not_prolong_the_delay() {
        let mut ack = DelayedAck::default();
        ack.on_message(true);
        ack.on_post();
        for _ in 0..=ANSWER_POLLS {
            ack.on_message(true);
            ack.on_poll();
        }
        assert!(!ack.is_delayed());
    }

    #[test]
    fn a_batch_goes_when_it_is_full_or_the_program_only_polls() {
        let mut batching = Batching::default();
        assert!(!batching.admits(0) && !batching.admits(1) && batching.admits(2));
        for _ in 1..MAX_BATCH {
            assert!(batching.add(Instant::now) && !batching.on_poll());
        }
        assert!(batching.on_poll());
        assert!(!batching.add(Instant::now));
    }

    /// Sends a batch after `waited`, and returns how many requests then go unbatched.
    fn skipped_after(batching: &mut Batching, requests: u32, waited: Duration) -> u32 {
        let start = Instant::now();
        for _ in 0..requests {
            batching.add(|| start);
        }
        batching.on_write(|| start + waited);
        (0..).take_while(|_| !batching.admits(MIN_UNACKNOWLEDGED)).count() as u32
    }

    #[test]
    fn late_batches_double_the_pause_in_batching_and_prompt_ones_shorten_it() {
        let mut batching = Batching::default();
        for doublings in 0..12 {
            let expected = MAX_PENALTY.min(MIN_PENALTY << doublings);
            assert_eq!(skipped_after(&mut batching, 1, BATCH_TIMEOUT), expected);
        }
        for _ in 0..MAX_PENALTY / (MAX_BATCH - 1) {
            assert_eq!(skipped_after(&mut batching, MAX_BATCH, 4 * MAX_WAIT), 0);
        }
        assert_eq!(skipped_after(&mut batching, 1, BATCH_TIMEOUT), MIN_PENALTY);
    }
}
