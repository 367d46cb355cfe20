//! A modelled RC QP: its queues, its PSNs and its error state.

use super::{
    evd::RECEIVE_QUEUE,
    memory::{Placement, Run},
};
use crate::{
    multipath::{
        engine::{QpId, Tag},
        wire::{Envelope, Join},
    },
    transport::{Completion, ConnectionEvent, Operation, Remote, Sge, Status},
};
use std::{collections::VecDeque, mem, time::Duration};

/// What the transport has for an engine.
#[derive(Debug)]
pub enum Input {
    Completion(Completion),
    Message(Envelope),
    Event(ConnectionEvent),
    Join(Join),
    JoinSent,
    DrainStarted,
    QuiesceFailed,
    DeviceFailed,
}

pub enum Content {
    /// The program's buffers.
    SgeList(Vec<Sge>),
    Inline(Vec<Run>),
    Message(Envelope),
    /// A heartbeat, a bind, a placement read or a trial.
    Nothing,
}

pub struct WorkRequest {
    pub id: u64,
    pub operation: Operation,
    pub content: Content,
    pub length: u32,
    pub remote: Remote,
    pub signalled: bool,
    pub fenced: bool,
    /// What a read or an atomic has fetched, until its answer arrives.
    pub answer: Vec<Run>,
}

pub struct Receive {
    pub id: u64,
    pub segments: Vec<Sge>,
}

/// A work request whose success the engine has not been told of.
pub struct Unconfirmed {
    pub id: u64,
    pub operation: Operation,
    /// The work request is an atomic, or writes the last byte of an op, which the peer may be
    /// polling.
    pub is_watched: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Quiesce {
    /// The drain WRs complete, or no quiesce has been asked for.
    #[default]
    Works,
    Refused,
    /// The quiesce was accepted, and its drain WRs will never complete.
    Hangs,
}

#[derive(Default)]
pub struct Qp {
    /// The peer QP's ID is this with the lowest bit flipped. Even IDs are the active side's.
    pub qp_id: QpId,
    pub rail: usize,
    pub is_control: bool,
    pub is_connected: bool,
    pub is_in_error: bool,
    /// The engine has asked for a quiesce.
    pub is_given_up: bool,
    /// The engine has closed the QP, which works on until a job has disconnected it.
    pub is_closed: bool,
    /// The peer has closed its QP, and its DREQ was lost.
    pub has_missed_disconnect: bool,
    /// The QP's device or CQ has failed, so it yields no more completions.
    pub is_silent: bool,
    pub inputs: VecDeque<Input>,

    pub send_queue: VecDeque<WorkRequest>,
    /// How many entries of `send_queue` the responder has executed.
    pub executed: usize,
    /// How many packets of the next entry the responder has taken.
    pub packets_sent: u32,
    pub next_psn: u32,
    /// Since when the oldest work request has got no answer.
    pub unanswered_since: Option<Duration>,
    /// This is a data QP to which the engine has posted a work request.
    pub has_carried_work: bool,
    pub unconfirmed: VecDeque<Unconfirmed>,
    /// Since when the engine has been waiting for a completion.
    pub unconfirmed_since: Duration,
    pub last_acknowledgement: Duration,
    /// The QP accepts this many posts, and then refuses the next `refusals`.
    pub posts_before_refusal: u32,
    pub refusals: u32,
    pub has_refused: bool,

    pub expected_psn: u32,
    /// Writes that this responder has acknowledged, or will, and that no CPU or other device sees
    /// yet.
    pub unplaced: VecDeque<Placement>,
    /// What the atomics that this responder has executed have found.
    pub answers: Vec<u64>,
    pub receive_queue: VecDeque<Receive>,
    /// How many completions of receives were lost with the QP's device or CQ.
    pub lost_receives: usize,
    /// The engine has at some time made this QP's path the primary path.
    pub has_been_primary: bool,
    pub quiesce: Quiesce,
}

fn is_receive(completion: &Completion) -> bool {
    Tag::of(completion.id).is_none() && completion.id & RECEIVE_QUEUE != 0
}

impl Qp {
    pub fn side(&self) -> usize {
        self.qp_id as usize % 2
    }

    pub fn complete(&mut self, id: u64, status: Status) {
        self.push_completion(Completion { id, status, ..Completion::default() });
    }

    pub fn push_completion(&mut self, completion: Completion) {
        if self.is_silent {
            self.lost_receives += usize::from(is_receive(&completion));
        } else {
            self.inputs.push_back(Input::Completion(completion));
        }
    }

    /// The oldest work request ends with `status`, and all other work is flushed.
    pub fn flush(&mut self, mut status: Status) {
        self.is_in_error = true;
        self.executed = 0;
        for work in mem::take(&mut self.send_queue) {
            self.complete(work.id, mem::replace(&mut status, Status::Flushed));
        }
        for receive in mem::take(&mut self.receive_queue) {
            self.complete(receive.id, Status::Flushed);
        }
    }

    /// Fails the CQ: completions that have not been polled are lost, and no more come.
    pub fn lose_completions(&mut self) {
        let is_drain_wr = |input: &Input| match input {
            Input::Completion(completion) => {
                matches!(Tag::of(completion.id), Some((_, Tag::DrainWr)))
            }
            _ => false,
        };
        if self.inputs.iter().any(is_drain_wr) {
            self.quiesce = Quiesce::Hangs;
        }
        self.is_silent = true;
        let ends_a_receive =
            |input: &&Input| matches!(input, Input::Completion(it) if is_receive(it));
        self.lost_receives += self.inputs.iter().filter(ends_a_receive).count();
        self.inputs.retain(|input| !matches!(input, Input::Completion(_) | Input::Message(_)));
    }

    pub fn refuses_post(&mut self) -> bool {
        let refuses = self.posts_before_refusal == 0 && self.refusals > 0;
        self.posts_before_refusal = self.posts_before_refusal.saturating_sub(1);
        self.refusals -= u32::from(refuses);
        self.has_refused |= refuses;
        refuses
    }

    /// Whether the QP works and has nothing outstanding but heartbeats. A QP that has refused a
    /// post never counts, since a refused control message waits for the next heartbeat.
    pub fn is_idle(&self) -> bool {
        let is_heartbeat = |work: &WorkRequest| {
            self.is_control && matches!(work.content, Content::Nothing) && work.length == 0
        };
        !self.is_in_error
            && !self.is_closed
            && !self.has_refused
            && self.inputs.is_empty()
            && self.send_queue.iter().all(is_heartbeat)
    }

    /// Whether this is a control QP that an idle side keeps only because the peer's DREQ was lost.
    pub fn is_stale(&self) -> bool {
        self.is_control
            && self.is_connected
            && !self.is_closed
            && !self.is_in_error
            && self.has_missed_disconnect
    }

    /// Notes that the engine is about to see `completion`, which confirms all earlier work requests
    /// too.
    pub fn confirm(&mut self, completion: &Completion, now: Duration) {
        if completion.status == Status::Success
            && let Some(index) = self.unconfirmed.iter().position(|work| work.id == completion.id)
        {
            self.unconfirmed.drain(..=index);
            self.unconfirmed_since = now;
        }
    }
}
