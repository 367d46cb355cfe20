//! The verified traffic of `datrail check`, in which any loss, repeat or reordering is noticed.
//!
//! Round `n` is an RDMA write of a pattern to one slot of the server's ring, and then a send of `n`. The
//! server checks the slot, clears it, and answers. It also checks that a slot which it has cleared has
//! not been written again.

use crate::session::{Endpoint, Event, Session, Target};
use anyhow::{Result, bail, ensure};
use std::{
    sync::atomic::{AtomicU8, Ordering::Relaxed},
    time::{Duration, Instant},
};

/// How many rounds are outstanding.
const WINDOW: u64 = 4;
const SLOTS: u64 = 2 * WINDOW;
const SLOT_BYTES: u32 = 256 << 10;
/// Writes that are striped, and those that a failover must replay exactly.
const SIZES: [u32; 5] = [SLOT_BYTES, 8, 100_000, 4096, 30_000];
const NOTE_BYTES: u32 = size_of::<u64>() as u32;
/// The ring is followed by the notes that are sent, and by those that are received.
const NOTES_OUT: u32 = SLOTS as u32 * SLOT_BYTES;
const NOTES_IN: u32 = NOTES_OUT + SLOTS as u32 * NOTE_BYTES;
/// What follows is free for other uses.
pub const END: u32 = NOTES_IN + SLOTS as u32 * NOTE_BYTES;
pub const BUFFER_BYTES: u32 = END + 2 * super::MESSAGE_BYTES;
/// The server's answer to a round whose data was wrong.
const WRONG: u64 = u64::MAX;

fn slot_offset(round: u64) -> u32 {
    (round % SLOTS) as u32 * SLOT_BYTES
}

fn note_offset(area: u32, round: u64) -> u32 {
    area + (round % SLOTS) as u32 * NOTE_BYTES
}

/// The part of its slot that a round writes.
fn data(session: &Session, round: u64) -> &[AtomicU8] {
    &session.buffer[slot_offset(round) as usize..][..SIZES[round as usize % SIZES.len()] as usize]
}

/// No byte is 0, and the period is a prime, so data in the wrong place does not match.
fn pattern(round: u64) -> impl Iterator<Item = u8> {
    (1..=251).cycle().skip((round % 251) as usize)
}

fn send_note(session: &Session, ep: Endpoint, round: u64, value: u64) -> Result<()> {
    let offset = note_offset(NOTES_OUT, round);
    session.store(offset, &value.to_le_bytes());
    session.send_from(ep, offset, NOTE_BYTES)
}

fn receive_note(session: &Session, ep: Endpoint, round: u64) -> Result<()> {
    session.receive(ep, note_offset(NOTES_IN, round), NOTE_BYTES)
}

fn has_note(session: &Session, round: u64) -> bool {
    session.load(note_offset(NOTES_IN, round), NOTE_BYTES) == round.to_le_bytes()
}

pub struct Verifier {
    pub ep: Endpoint,
    round: u64,
}

impl Verifier {
    pub fn new(session: &Session, ep: Endpoint) -> Result<Self> {
        (0..WINDOW).try_for_each(|round| receive_note(session, ep, round))?;
        Ok(Self { ep, round: 0 })
    }

    /// Takes the send that ends a round.
    pub fn verify(&mut self, session: &Session) -> Result<()> {
        let round = self.round;
        self.round += 1;
        let is_written = data(session, round)
            .iter()
            .zip(pattern(round))
            .all(|(byte, it)| byte.load(Relaxed) == it);
        data(session, round).iter().for_each(|byte| byte.store(0, Relaxed));
        // The client writes the slot of this earlier round again only after the next answer.
        let is_clear = |earlier| data(session, earlier).iter().all(|byte| byte.load(Relaxed) == 0);
        let is_exact = has_note(session, round)
            && is_written
            && round.checked_sub(WINDOW - 1).is_none_or(is_clear);
        receive_note(session, self.ep, round + WINDOW)?;
        send_note(session, self.ep, round, if is_exact { round } else { WRONG })
    }
}

/// The server has found wrong data, or its answers are out of order.
#[derive(Debug)]
pub struct Inexact;

impl std::fmt::Display for Inexact {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("data was lost, repeated or reordered")
    }
}

pub struct Source<'a> {
    session: &'a Session,
    ep: Endpoint,
    target: Target,
    posted: u64,
    pub verified: u64,
    pub bytes: u64,
    last_answer: Instant,
    longest_gap: Duration,
}

impl<'a> Source<'a> {
    pub fn new(session: &'a Session, ep: Endpoint, target: Target) -> Self {
        let (last_answer, longest_gap) = (Instant::now(), Duration::ZERO);
        Self { session, ep, target, posted: 0, verified: 0, bytes: 0, last_answer, longest_gap }
    }

    /// Fills the window.
    pub fn post(&mut self) -> Result<()> {
        let Self { session, ep, target, .. } = *self;
        while self.posted < self.verified + WINDOW {
            let (round, offset) = (self.posted, slot_offset(self.posted));
            let data = data(session, round);
            data.iter().zip(pattern(round)).for_each(|(byte, it)| byte.store(it, Relaxed));
            receive_note(session, ep, round)?;
            let slot = Target { address: target.address + u64::from(offset), ..target };
            session.write_from(ep, offset, data.len() as u32, slot)?;
            send_note(session, ep, round, round)?;
            self.posted += 1;
        }
        Ok(())
    }

    /// Waits for the answer to the oldest round, and starts another.
    pub fn step(&mut self, limit: Duration) -> Result<()> {
        self.post()?;
        loop {
            match self.session.expect(limit)? {
                Event::Received { .. } => break,
                Event::Done => {}
                _ => bail!("the server has broken the protocol"),
            }
        }
        ensure!(has_note(self.session, self.verified), Inexact);
        self.bytes += data(self.session, self.verified).len() as u64;
        self.verified += 1;
        self.longest_gap = self.longest_gap.max(self.last_answer.elapsed());
        self.last_answer = Instant::now();
        Ok(())
    }

    /// Goes on until every round that is outstanding now has been verified, and as many again.
    pub fn flush(&mut self, limit: Duration) -> Result<()> {
        (0..2 * WINDOW).try_for_each(|_| self.step(limit))
    }

    /// The longest time without an answer since the last call.
    pub fn take_stall(&mut self) -> Duration {
        std::mem::take(&mut self.longest_gap)
    }
}
