//! The send path of a QP: chooses the next frame among RNR notices, work requests, replies, faults
//! and acknowledgements, and writes it to the socket.

use super::{End, Pending, PendingFault, ReplySource, Session, Stall, flow_control::Admission};
use crate::transport::{
    ConnectionEvent, Operation, Status,
    tcp::{
        MAX_READS,
        frame::{HEADER_BYTES, Header, Kind, Refusal},
        keys::Need,
    },
};
use arrayvec::ArrayVec;
use nix::{
    errno::Errno,
    sys::socket::{MsgFlags, send},
};
use socket2::Socket;
use std::{
    mem,
    os::fd::{AsFd, AsRawFd},
    slice,
};
use zerocopy::IntoBytes;

/// The size of the stack buffer that joins a header to an inline payload, for a single `send`.
const STAGING_BYTES: usize = HEADER_BYTES + 1024;

#[derive(Default)]
pub struct Outbound {
    /// The frame that is being written.
    frame: Option<Frame>,
    /// The last acknowledgement that was put in a frame.
    acknowledged: u32,
    /// How many bytes have been written to the socket in all.
    pub written: u64,
    /// Whether the last frame was a reply. Replies and requests alternate, so that neither starves.
    was_reply: bool,
    /// Why writing has failed. What the peer sent before is still read, to the end.
    pub failure: Option<Errno>,
}

impl Outbound {
    /// Whether the socket is full, with a frame left to finish.
    pub fn is_blocked(&self) -> bool {
        self.frame.is_some() && self.failure.is_none()
    }

    /// The sequence number of the request whose frame is being written, if any.
    pub fn request_under_way(&self) -> Option<u32> {
        self.frame
            .filter(|frame| frame.payload == Payload::Request)
            .map(|frame| frame.header.sequence.get())
    }
}

#[derive(Clone, Copy)]
struct Frame {
    header: Header,
    payload: Payload,
    sent: usize,
}

/// Where a frame's payload comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Payload {
    /// No payload, or zeros that pad out a reply whose MR was deregistered while it was being sent.
    Zeros,
    Request,
    Reply,
}

fn request_header(request: &Pending, sequence: u32) -> Header {
    let (kind, immediate) = match request.operation {
        Operation::Send | Operation::Datagram => (Kind::Send, 0),
        Operation::SendImmediate(value) => (Kind::SendImmediate, value),
        Operation::SendInvalidate(key) => (Kind::SendInvalidate, key),
        // A memory window here is valid as soon as it is created. So a bind goes as an RDMA write
        // of zero bytes, only to complete in order.
        Operation::Write | Operation::Bind(_) => (Kind::Write, 0),
        Operation::WriteImmediate(value) => (Kind::WriteImmediate, value),
        Operation::Read => (Kind::Read, 0),
        Operation::FetchAdd(_) => (Kind::FetchAdd, 0),
        Operation::CompareSwap { .. } => (Kind::CompareSwap, 0),
    };
    let length =
        if request.inline.is_empty() { request.length } else { request.inline.len() as u32 };
    let mut header = Header::new(kind, sequence, length);
    header.key = request.remote.key.into();
    header.address = request.remote.address.into();
    header.immediate = immediate.into();
    header.detail = request.solicited.into();
    header
}

impl Session {
    pub fn has_unsent_ack(&self) -> bool {
        self.outbound.acknowledged != self.acknowledgeable()
    }

    /// Writes frames until none is left or the socket is full. Every frame carries an
    /// acknowledgement; a bare `Acknowledge` frame is sent only if `must_acknowledge`.
    pub fn write(&mut self, socket: &Socket, mut must_acknowledge: bool) -> Result<(), End> {
        while self.outbound.failure.is_none() {
            if self.outbound.frame.is_none() {
                self.outbound.frame = self.next_frame(must_acknowledge)?;
            }
            let Some(mut frame) = self.outbound.frame else { break };
            match self.send(socket, &frame) {
                Ok(sent) => {
                    frame.sent += sent;
                    self.outbound.written += sent as u64;
                }
                Err(Errno::EAGAIN | Errno::EINTR) => break,
                Err(Errno::EFAULT) => frame = self.deny_payload(frame)?,
                // These errors leave the socket open, so the receive path would never see it end.
                Err(errno @ (Errno::ENOBUFS | Errno::ENOMEM)) => {
                    return Err(self.lose_socket(Some(errno)));
                }
                Err(errno) => self.outbound.failure = Some(errno),
            }
            let is_whole = frame.sent == HEADER_BYTES + frame.header.payload_length() as usize;
            self.outbound.frame = (!is_whole).then_some(frame);
            if is_whole && frame.payload == Payload::Reply {
                self.replies.pop_front();
                // A reply is sent with `MSG_MORE`, so the kernel holds its end back until the next
                // frame: the acknowledgement that completes the peer's request.
                must_acknowledge = true;
            } else if is_whole && frame.header.kind == Kind::Fault {
                let event =
                    self.refusal.take().map_or(ConnectionEvent::Broken, |fault| fault.event);
                return Err(End::Orderly(event));
            }
        }
        Ok(())
    }

    /// Sends a final acknowledgement before the socket closes, so that the peer does not complete
    /// as flushed a message that this side's program has received.
    pub fn acknowledge_last(&mut self, socket: &Socket) {
        if self.outbound.frame.is_none() && self.has_unsent_ack() {
            let mut header = Header::new(Kind::Acknowledge, 0, 0);
            self.outbound.acknowledged = self.acknowledgeable();
            header.acknowledged = self.outbound.acknowledged.into();
            let frame = Frame { header, payload: Payload::Zeros, sent: 0 };
            let sent = self.send(socket, &frame).unwrap_or(0);
            self.outbound.frame = (sent < HEADER_BYTES).then_some(Frame { sent, ..frame });
        }
    }

    fn next_frame(&mut self, must_acknowledge: bool) -> Result<Option<Frame>, End> {
        let (mut header, payload) = if mem::take(&mut self.is_rnr_notice_pending) {
            let receives = if self.stall == Stall::Rnr { 0 } else { self.receives.len().max(1) };
            (Header::notice(self.expected, receives as u32), Payload::Zeros)
        } else if let Some(request_or_probe) = self.next_request()? {
            request_or_probe
        } else if let Some(reply) = self.replies.front() {
            let length = match reply.source {
                ReplySource::Memory(source) => source.length,
                ReplySource::OldValue(value) => value.len() as u32,
            };
            (Header::new(Kind::Reply, reply.sequence, length), Payload::Reply)
        } else if let Some(PendingFault { reason, .. }) = self.refusal {
            let mut fault = Header::new(Kind::Fault, 0, 0);
            fault.detail = reason as u8;
            (fault, Payload::Zeros)
        } else if must_acknowledge && self.has_unsent_ack() {
            (Header::new(Kind::Acknowledge, 0, 0), Payload::Zeros)
        } else {
            return Ok(None);
        };
        self.outbound.was_reply = payload == Payload::Reply;
        self.outbound.acknowledged = self.acknowledgeable();
        header.acknowledged = self.outbound.acknowledged.into();
        Ok(Some(Frame { header, payload, sent: 0 }))
    }

    /// The frame for the next work request, or a probe in its place. `None` if the request must
    /// wait: for RNR, a fence, the limit on reads, flow control or a reply's turn.
    fn next_request(&mut self) -> Result<Option<(Header, Payload)>, End> {
        let is_turn = !self.is_paused
            && self.refusal.is_none()
            && (self.replies.is_empty() || self.outbound.was_reply);
        let Some(request) = self.requests.get_mut(self.unsent).filter(|_| is_turn) else {
            return Ok(None);
        };
        let awaited = self.replies_awaited;
        if (request.fenced && awaited > 0) || (request.needs_reply() && awaited >= MAX_READS) {
            return Ok(None);
        }
        let is_from_memory = request.inline.is_empty() && !request.needs_reply();
        let keys = &self.config.keys;
        if is_from_memory
            && keys.grant(&request.segments, 0..request.length, Need::LocalRead).is_err()
        {
            // Completions are in order, so a bad lkey fails only once earlier requests have ended.
            return if self.unsent == 0 {
                Err(self.fail_oldest(Status::LocalProtection))
            } else {
                Ok(None)
            };
        }
        let sequence = self.oldest.wrapping_add(self.unsent as u32);
        let header = request_header(request, sequence);
        let needs_receive = header.kind.is_send() || header.kind == Kind::WriteImmediate;
        request.risk = match self.flow_control.admit(request.frame_bytes(), needs_receive) {
            Admission::Send(risk) => risk,
            Admission::AwaitAcknowledgement => return Ok(None),
            Admission::Probe => {
                self.is_paused = true;
                return Ok(Some((Header::new(Kind::Probe, sequence, 0), Payload::Zeros)));
            }
        };
        self.replies_awaited += usize::from(request.needs_reply());
        self.unsent += 1;
        Ok(Some((header, Payload::Request)))
    }

    /// Writes what it can of the rest of `frame`, in one system call. `EFAULT` means that the
    /// payload's memory failed its key check or is not mapped.
    fn send(&self, socket: &Socket, frame: &Frame) -> nix::Result<usize> {
        let header = frame.header.as_bytes().get(frame.sent..).unwrap_or_default();
        let rest = frame.sent.saturating_sub(HEADER_BYTES) as u32..frame.header.payload_length();
        let is_reply = frame.payload == Payload::Reply;
        let flags = libc::MSG_NOSIGNAL | if is_reply { libc::MSG_MORE } else { 0 };
        let from_memory = |segments, need| {
            let memory = self.config.keys.grant(segments, rest.clone(), need);
            memory.map_err(|_| Errno::EFAULT)?.send(socket.as_fd(), header, flags)
        };
        let from_bytes = |bytes: &[u8]| {
            let mut staged = ArrayVec::<u8, STAGING_BYTES>::new();
            let bytes = &bytes[..bytes.len().min(STAGING_BYTES - HEADER_BYTES)];
            [header, bytes].iter().try_for_each(|part| staged.try_extend_from_slice(part)).ok();
            send(socket.as_raw_fd(), &staged, MsgFlags::from_bits_retain(flags))
        };
        let start = rest.start as usize;
        match (frame.payload, self.replies.front().map(|reply| &reply.source)) {
            _ if rest.is_empty() => from_bytes(&[]),
            (Payload::Request, _) => {
                let index = frame.header.sequence.get().wrapping_sub(self.oldest) as usize;
                match &self.requests[index] {
                    request if request.inline.is_empty() => {
                        from_memory(&request.segments, Need::LocalRead)
                    }
                    request => from_bytes(&request.inline[start..]),
                }
            }
            (Payload::Reply, Some(ReplySource::Memory(source))) => {
                from_memory(slice::from_ref(source), Need::RemoteRead(self.config.number))
            }
            (Payload::Reply, Some(ReplySource::OldValue(value))) => from_bytes(&value[start..]),
            _ => from_bytes(&[0; STAGING_BYTES][..rest.len().min(STAGING_BYTES)]),
        }
    }

    /// Handles a payload whose MR was deregistered after `frame` was chosen. A work request fails,
    /// and ends the connection. A reply is padded with zeros, and followed by a fault.
    fn deny_payload(&mut self, frame: Frame) -> Result<Frame, End> {
        let sequence = frame.header.sequence.get();
        if frame.payload == Payload::Request {
            while self.oldest != sequence {
                self.complete_oldest(Status::Flushed);
            }
            return Err(self.fail_oldest(Status::LocalProtection));
        }
        // Acknowledge nothing from this RDMA read on, so that the peer applies the fault to it.
        self.replies.clear();
        self.expected = sequence;
        self.is_rnr_notice_pending = false;
        self.stall = Stall::None;
        self.refusal =
            Some(PendingFault { reason: Refusal::Access, event: ConnectionEvent::QpFatal });
        Ok(Frame { payload: Payload::Zeros, ..frame })
    }
}
