//! The protocol state of one RC QP: its send and receive queues, sequence numbers and RNR state.
//!
//! `inbound` and `outbound` add the methods of `Session` that read and write frames.

mod flow_control;
mod inbound;
mod outbound;

pub use inbound::Activity;

use super::{
    SgeList,
    completion_queue::CompletionQueue,
    copy_segments,
    frame::{HEADER_BYTES, Refusal},
    keys::Keys,
    receives::{Receive, RnrWaiter, SharedQueue},
};
use crate::transport::{
    Completion, ConnectionEvent, Error, Fault, Operation, PathSpec, Remote, Request, Result,
    SendFlags, Sge, Status,
};
use flow_control::{FlowControl, Risk};
use inbound::Inbound;
use outbound::Outbound;
use smallvec::SmallVec;
use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

/// A work request on the send queue, which the peer has not yet acknowledged.
pub struct Pending {
    pub id: u64,
    pub operation: Operation,
    pub segments: SgeList,
    /// The payload, if it was copied at the post or is an atomic's operands.
    pub inline: SmallVec<[u8; 64]>,
    pub length: u32,
    pub remote: Remote,
    pub signalled: bool,
    pub fenced: bool,
    pub solicited: bool,
    /// Whether the reply to this RDMA read or atomic has been placed in full.
    pub is_answered: bool,
    /// How flow control counted the request when it was sent.
    pub risk: Risk,
}

impl Pending {
    pub fn needs_reply(&self) -> bool {
        self.operation.has_answer()
    }

    /// The size of the request's frame, not counting an atomic's operands.
    pub fn frame_bytes(&self) -> u64 {
        HEADER_BYTES as u64 + if self.needs_reply() { 0 } else { u64::from(self.length) }
    }
}

/// A response to the peer's RDMA read or atomic that has not yet been sent in full.
pub struct Reply {
    pub sequence: u32,
    pub source: ReplySource,
}

pub enum ReplySource {
    /// The target of an RDMA read. Its rkey is checked again as the reply is sent.
    Memory(Sge),
    OldValue([u8; 8]),
}

/// Why a session cannot go on.
pub enum End {
    /// The socket can still be closed in order, so the peer sees a disconnect.
    Orderly(ConnectionEvent),
    Reset,
    Unreachable,
}

/// What a QP was created with: its number, its PD's keys, its SRQ and its CQs.
pub struct SessionConfig {
    /// The QP itself, as its SRQ knows it.
    pub rnr_waiter: Weak<dyn RnrWaiter>,
    pub number: u32,
    pub keys: Arc<Keys>,
    pub shared: Option<Arc<SharedQueue>>,
    pub request_completions: Option<Arc<CompletionQueue>>,
    pub receive_completions: Option<Arc<CompletionQueue>>,
    pub max_inline: u32,
    pub path: Option<PathSpec>,
}

impl SessionConfig {
    /// For a control QP of multipath: what replaces `peer_timeout` once the connection is open.
    pub fn control_timeout(&self) -> Option<std::time::Duration> {
        self.path.filter(|path| path.is_control).map(|path| path.timeout)
    }
}

pub struct Session {
    pub config: SessionConfig,
    pub inbound: Inbound,
    pub outbound: Outbound,

    /// The send queue, oldest first.
    pub requests: VecDeque<Pending>,
    /// The sequence number of the first of `requests`.
    pub oldest: u32,
    /// The index in `requests` of the next one to send. Those before it are on the wire.
    pub unsent: usize,
    /// How many of the requests on the wire are RDMA reads or atomics.
    pub replies_awaited: usize,
    /// No new request may be sent: the QP is waiting for a `Resume`, or is disconnecting.
    pub is_paused: bool,
    pub flow_control: FlowControl,

    pub receives: VecDeque<Receive>,
    pub replies: VecDeque<Reply>,
    /// On a path, the old values that the last `MAX_READS` atomics have found. The peer has no more
    /// outstanding, so a failover can give it every answer that it lacks.
    pub answers: VecDeque<u64>,
    /// The sequence number of the peer's next request, like a responder's expected PSN.
    pub expected: u32,
    pub stall: Stall,
    /// A `Pause` or `Resume` frame has yet to be sent.
    pub is_rnr_notice_pending: bool,
    /// Set once request `expected` is refused. The fault frame follows the replies queued earlier.
    pub refusal: Option<PendingFault>,
}

/// A `Fault` frame that has yet to be sent. It ends the connection, as a fatal NAK would.
pub struct PendingFault {
    pub reason: Refusal,
    /// What this side reports once the frame has been sent.
    pub event: ConnectionEvent,
}

/// The responder's RNR state: whether request `expected` has found no receive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stall {
    None,
    Rnr,
    /// There is a receive now. Until the request comes again, those after it are dropped.
    RnrCleared,
}

impl Session {
    pub fn new(config: SessionConfig) -> Self {
        Self {
            config,
            inbound: Inbound::default(),
            outbound: Outbound::default(),
            requests: VecDeque::new(),
            oldest: 0,
            unsent: 0,
            replies_awaited: 0,
            is_paused: false,
            flow_control: FlowControl::new(),
            receives: VecDeque::new(),
            replies: VecDeque::new(),
            answers: VecDeque::new(),
            expected: 0,
            stall: Stall::None,
            is_rnr_notice_pending: false,
            refusal: None,
        }
    }

    pub fn add_request(&mut self, request: &Request<'_>, bytes: Option<&[u8]>) -> Result<()> {
        let Request { id, operation, length, remote, flags, .. } = *request;
        let signalled = flags.contains(SendFlags::SIGNALLED);
        let fenced = flags.contains(SendFlags::FENCED);
        let solicited = flags.contains(SendFlags::SOLICITED);
        if length > super::MAX_MESSAGE_BYTES {
            return Err(Error::new(Fault::BadArgument, "the message is above max_message_size"));
        }
        let segments = copy_segments(request.segments)?;
        let mut inline = SmallVec::from_slice(bytes.unwrap_or_default());
        let mut operands =
            |pair: [u64; 2]| inline.extend(pair.map(u64::to_le_bytes).into_iter().flatten());
        match operation {
            Operation::FetchAdd(addend) => operands([addend, 0]),
            Operation::CompareSwap { compare, swap } => operands([compare, swap]),
            Operation::Read => {}
            _ if bytes.is_some() => {}
            _ if length <= self.config.max_inline => {
                inline.resize(length as usize, 0);
                // With no inline copy, `next_request` checks the lkeys and fails the request, in
                // posting order.
                if !self.config.keys.load_inline(&segments, &mut inline) {
                    inline.clear();
                }
            }
            _ => {}
        }
        self.requests.push_back(Pending {
            id,
            operation,
            segments,
            inline,
            length,
            remote,
            signalled,
            fenced,
            solicited,
            is_answered: false,
            risk: Risk::None,
        });
        Ok(())
    }

    pub fn add_receive(&mut self, receive: Receive) {
        self.receives.push_back(receive);
        if self.stall == Stall::Rnr {
            self.stall = Stall::RnrCleared;
            self.is_rnr_notice_pending = true;
        }
    }

    /// The sequence number below which the peer's requests may be acknowledged. An RDMA read or
    /// atomic does not count until its reply has been sent.
    pub fn acknowledgeable(&self) -> u32 {
        self.replies.front().map_or(self.expected, |reply| reply.sequence)
    }

    /// Removes the oldest request from the send queue, with a completion if it is signalled or has
    /// failed.
    pub fn complete_oldest(&mut self, status: Status) {
        let Some(request) = self.requests.front() else { return };
        self.oldest = self.oldest.wrapping_add(1);
        if self.unsent > 0 {
            self.unsent -= 1;
            self.replies_awaited -= usize::from(request.needs_reply());
            self.flow_control.on_delivered(request.frame_bytes(), request.risk);
        }
        if let Some(queue) = &self.config.request_completions
            && (request.signalled || status != Status::Success)
        {
            queue.push(self.completion(request.id, status));
        }
        self.requests.pop_front();
    }

    /// Fails the oldest request, and with it the connection.
    pub fn fail_oldest(&mut self, status: Status) -> End {
        self.complete_oldest(status);
        End::Orderly(ConnectionEvent::Broken)
    }

    /// Completes the oldest receive. `describe` fills in the fields that describe the message.
    pub fn complete_receive(&mut self, status: Status, describe: impl FnOnce(&mut Completion)) {
        if let (Some(receive), Some(queue)) =
            (self.receives.pop_front(), &self.config.receive_completions)
        {
            let mut completion = self.completion(receive.id, status);
            describe(&mut completion);
            queue.push(completion);
        }
    }

    fn completion(&self, id: u64, status: Status) -> Completion {
        Completion { id, connection: self.config.number, status, ..Completion::default() }
    }

    /// Completes every posted work request as flushed, as a QP in the error state does.
    pub fn flush(&mut self) {
        while !self.requests.is_empty() {
            self.complete_oldest(Status::Flushed);
        }
        while !self.receives.is_empty() {
            self.complete_receive(Status::Flushed, |_| ());
        }
    }

    /// Decides how the connection ends, after a socket error or, with `None`, the end of the
    /// stream.
    pub fn lose_socket(&mut self, errno: Option<nix::Error>) -> End {
        match errno {
            // `EPIPE` means a reset that came after the peer's FIN, so it too is a disconnect.
            None | Some(nix::Error::EPIPE) => return End::Orderly(ConnectionEvent::Disconnected),
            Some(nix::Error::ECONNRESET) => log::warn!("a peer has died, or reset its connection"),
            Some(errno) => {
                log::warn!("a peer cannot be reached: {errno}; see peer_timeout");
                self.complete_oldest(Status::Transport);
                return End::Unreachable;
            }
        }
        End::Reset
    }
}

/// Logs that the peer has violated the protocol, and returns the `End` that resets the connection.
#[cold]
pub fn violation(what: &str) -> End {
    log::warn!("a connection is dropped, because of what its peer sent: {what}");
    End::Reset
}
