//! The state of a reliable connection: what has been posted, asked and answered.
//!
//! `inbound` and `outbound` move it along as bytes come and go.

use super::{
    SgeList,
    completion_queue::CompletionQueue,
    copy_segments,
    flow_control::{FlowControl, Risk},
    frame::{HEADER_BYTES, Refusal},
    inbound::Inbound,
    memory::Keys,
    outbound::Outbound,
    receives::{Receive, SharedQueue},
    stream::Stream,
};
use crate::transport::{
    Completion, ConnectionEvent, Error, Fault, Operation, Remote, Request, Result, Sge, Status,
};
use smallvec::SmallVec;
use std::{
    collections::VecDeque,
    sync::{Arc, Weak},
};

/// A request of ours that the peer has not acknowledged.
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
    pub is_answered: bool,
    /// Set when it goes on the wire.
    pub risk: Risk,
}

impl Pending {
    pub fn needs_reply(&self) -> bool {
        self.operation.has_answer()
    }

    /// Its size on the wire, but for an atomic's operands.
    pub fn frame_bytes(&self) -> u64 {
        HEADER_BYTES as u64 + if self.needs_reply() { 0 } else { u64::from(self.length) }
    }
}

/// What we owe for a read or an atomic of the peer's.
pub struct Reply {
    pub sequence: u32,
    pub source: ReplySource,
}

pub enum ReplySource {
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

/// What a session is wired to.
pub struct SessionConfig {
    pub stream: Weak<Stream>,
    pub number: u32,
    pub keys: Arc<Keys>,
    pub shared: Option<Arc<SharedQueue>>,
    pub request_completions: Option<Arc<CompletionQueue>>,
    pub receive_completions: Option<Arc<CompletionQueue>>,
    pub max_inline: u32,
    /// In place of `peer_timeout`, once the connection is open.
    pub timeout: Option<std::time::Duration>,
}

pub struct Session {
    pub config: SessionConfig,
    pub inbound: Inbound,
    pub outbound: Outbound,

    /// The first has the number `oldest`. Those before `unsent` are on the wire.
    pub requests: VecDeque<Pending>,
    pub oldest: u32,
    pub unsent: usize,
    /// How many of those on the wire need a reply.
    pub replies_awaited: usize,
    pub is_paused: bool,
    pub flow_control: FlowControl,

    pub receives: VecDeque<Receive>,
    pub replies: VecDeque<Reply>,
    /// The number of the peer's next request.
    pub expected: u32,
    pub stall: Stall,
    pub is_rnr_notice_pending: bool,
    /// Request `expected` was refused. The peer is told after the replies before it.
    pub refusal: Option<PendingFault>,
}

/// A `Fault` frame that has yet to be sent. It ends the connection, as a fatal NAK would.
pub struct PendingFault {
    pub reason: Refusal,
    /// What this side reports once the frame has been sent.
    pub event: ConnectionEvent,
}

/// Whether request `expected` has found no receive.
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
            expected: 0,
            stall: Stall::None,
            is_rnr_notice_pending: false,
            refusal: None,
        }
    }

    pub fn add_request(&mut self, request: &Request<'_>, bytes: Option<&[u8]>) -> Result<()> {
        let Request { id, operation, length, remote, signalled, fenced, solicited, .. } = *request;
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
                // A request whose memory cannot be read fails in its turn.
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

    /// What the peer may be told has been done. A read is not done until its reply has left.
    pub fn acknowledgeable(&self) -> u32 {
        self.replies.front().map_or(self.expected, |reply| reply.sequence)
    }

    pub fn complete_oldest(&mut self, status: Status) {
        let Some(request) = self.requests.pop_front() else { return };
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
    }

    /// Fails the oldest request, and with it the connection.
    pub fn fail_oldest(&mut self, status: Status) -> End {
        self.complete_oldest(status);
        End::Orderly(ConnectionEvent::Broken)
    }

    /// Completes the first receive. `describe` adds what arrived.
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

    pub fn flush(&mut self) {
        while !self.requests.is_empty() {
            self.complete_oldest(Status::Flushed);
        }
        while !self.receives.is_empty() {
            self.complete_receive(Status::Flushed, |_| ());
        }
    }

    /// The socket has failed with `errno`, or ended if there is none.
    pub fn lose_socket(&mut self, errno: Option<nix::Error>) -> End {
        match errno {
            // The second is a reset that came after the end of the stream.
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

/// The peer has broken the protocol.
#[cold]
pub fn violation(what: &str) -> End {
    log::warn!("a connection is dropped, because of what its peer sent: {what}");
    End::Reset
}
