//! The send path of a QP: chooses the next frame among RNR notices, work requests, replies, faults
//! and acknowledgements, and writes it to the socket.
//!
//! Headers and short payloads collect in a staging buffer, so that one system call takes many
//! frames. A long payload follows them in that call, straight from registered memory.

use super::{End, Pending, PendingFault, ReplySource, Session, Stall, flow_control::Admission};
use crate::transport::{
    ConnectionEvent, Operation, Status,
    tcp::{
        MAX_READS,
        frame::{Header, Kind, Refusal},
        keys::{Denied, Grant, Need},
    },
};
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

/// The longest payload that is copied from registered memory to the staging buffer.
const MAX_STAGED_PAYLOAD: u32 = 1024;
/// No further frame is staged once so many bytes are.
const STAGING_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Outbound {
    /// The next bytes for the socket. The protocol treats them as sent, like those in the socket's
    /// own buffer.
    staged: Vec<u8>,
    /// The frame whose header is the last that was staged, while some of its payload is still to go.
    frame: Option<Frame>,
    /// `stage_requests` is running.
    is_batching: bool,
    /// The socket did not take all that it was given.
    is_full: bool,
    /// The last acknowledgement that was put in a frame.
    acknowledged: u32,
    /// How many bytes have been written to the socket in all.
    pub written: u64,
    /// Whether the last frame was a reply. Replies and requests alternate, so that neither starves.
    /// Only the next frame's acknowledgement completes the peer's request, so one must follow.
    was_reply: bool,
    /// A `Fault` frame has been staged. Nothing follows it.
    has_fault: bool,
    /// Why writing has failed. What the peer sent before is still read, to the end.
    pub failure: Option<Errno>,
}

impl Outbound {
    /// Whether the socket is full, with bytes left to write.
    pub fn is_blocked(&self) -> bool {
        self.is_full && self.failure.is_none()
    }

    /// The sequence number of the request whose payload is being written from memory, if any.
    pub fn request_under_way(&self) -> Option<u32> {
        self.frame
            .filter(|frame| frame.payload == Payload::Request)
            .map(|frame| frame.header.sequence.get())
    }

    fn is_empty(&self) -> bool {
        self.staged.is_empty() && self.frame.is_none()
    }

    fn takes_frames(&self) -> bool {
        self.frame.is_none() && !self.has_fault && self.staged.len() < STAGING_BYTES
    }
}

#[derive(Clone, Copy)]
struct Frame {
    header: Header,
    payload: Payload,
    /// How many bytes of the payload have been written or staged.
    sent: u32,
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

    /// Whether `write` may have more to send than an acknowledgement and the frames that are staged.
    pub fn has_frames_due(&self) -> bool {
        self.outbound.is_full
            || self.is_rnr_notice_pending
            || !self.replies.is_empty()
            || self.refusal.is_some()
            || self.unsent < self.requests.len()
    }

    /// Stages the requests that have been posted, with no system call. Returns whether they may
    /// stay there: all of them fitted, there is room for more, and none became a probe.
    pub fn stage_requests(&mut self) -> Result<bool, End> {
        self.outbound.is_batching = true;
        let staged = self.stage_frames(false);
        self.outbound.is_batching = false;
        staged?;
        Ok(self.outbound.takes_frames() && !self.has_frames_due())
    }

    /// Writes frames until none is left or the socket is full. Every frame carries an
    /// acknowledgement; a bare `Acknowledge` frame is sent only if `must_acknowledge`.
    pub fn write(&mut self, socket: &Socket, must_acknowledge: bool) -> Result<(), End> {
        while self.outbound.failure.is_none() {
            // While the socket is full, frames are not chosen: they would only be out of date.
            if !mem::take(&mut self.outbound.is_full) || self.outbound.is_empty() {
                self.stage_frames(must_acknowledge)?;
            }
            if self.outbound.is_empty() {
                if self.outbound.has_fault {
                    let event =
                        self.refusal.take().map_or(ConnectionEvent::Broken, |fault| fault.event);
                    return Err(End::Orderly(event));
                }
                break;
            }
            match self.send(socket) {
                Ok(()) => {}
                Err(Errno::EAGAIN | Errno::EINTR) => {
                    self.outbound.is_full = true;
                    break;
                }
                Err(Errno::EFAULT) => self.deny_payload()?,
                // These errors leave the socket open, so the receive path would never see it end.
                Err(errno @ (Errno::ENOBUFS | Errno::ENOMEM)) => {
                    return Err(self.lose_socket(Some(errno)));
                }
                Err(errno) => self.outbound.failure = Some(errno),
            }
        }
        Ok(())
    }

    /// Before the socket closes, sends the staged frames and a final acknowledgement, so that the
    /// peer does not complete as flushed a message that this side's program has received.
    pub fn write_last(&mut self, socket: &Socket) {
        if self.outbound.frame.is_none() && !self.outbound.has_fault && self.has_unsent_ack() {
            self.stage(Header::new(Kind::Acknowledge, 0, 0), Payload::Zeros);
        }
        // The payload of a frame under way stays behind, since its request is about to be flushed.
        self.send_staged(socket).ok();
    }

    fn stage_frames(&mut self, must_acknowledge: bool) -> Result<(), End> {
        while self.outbound.takes_frames()
            && let Some((header, payload)) = self.next_frame(must_acknowledge)?
        {
            self.stage(header, payload);
        }
        Ok(())
    }

    /// Stages a frame's header, and its payload too unless that is to be written from memory.
    fn stage(&mut self, mut header: Header, payload: Payload) {
        self.outbound.was_reply = payload == Payload::Reply;
        self.outbound.has_fault = header.kind == Kind::Fault;
        self.outbound.acknowledged = self.acknowledgeable();
        header.acknowledged = self.outbound.acknowledged.into();
        self.outbound.staged.extend_from_slice(header.as_bytes());
        let frame = Frame { header, payload, sent: 0 };
        if header.payload_length() > 0 && !self.stage_payload(&frame) {
            self.outbound.frame = Some(frame);
        } else if payload == Payload::Reply {
            self.replies.pop_front();
        }
    }

    /// Copies the payload of the newest frame to the staging buffer. Returns false if it is to be
    /// written from memory, or fails its key check, which `send` then finds again and reports.
    fn stage_payload(&mut self, frame: &Frame) -> bool {
        let copy: &[u8] = match (frame.payload, self.replies.front().map(|reply| &reply.source)) {
            (Payload::Request, _) => &self.requests[self.unsent - 1].inline,
            (Payload::Reply, Some(ReplySource::OldValue(value))) => value,
            _ => &[],
        };
        if !copy.is_empty() {
            self.outbound.staged.extend_from_slice(copy);
            return true;
        }
        let length = frame.header.payload_length();
        // The kernel reports registered memory that has been unmapped, where a copy would crash. So
        // a payload is copied only if that saves a system call.
        let has_follower = match frame.payload {
            Payload::Reply => self.replies.len() > 1,
            _ => self.outbound.is_batching,
        };
        if length > MAX_STAGED_PAYLOAD || !has_follower {
            return false;
        }
        let mut staged = mem::take(&mut self.outbound.staged);
        let loaded = self.source(frame).map(|memory| {
            let start = staged.len();
            staged.resize(start + length as usize, 0);
            memory.load(&mut staged[start..]);
        });
        self.outbound.staged = staged;
        loaded.is_ok()
    }

    fn next_frame(&mut self, must_acknowledge: bool) -> Result<Option<(Header, Payload)>, End> {
        let frame = if mem::take(&mut self.is_rnr_notice_pending) {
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
        } else if (must_acknowledge || self.outbound.was_reply) && self.has_unsent_ack() {
            (Header::new(Kind::Acknowledge, 0, 0), Payload::Zeros)
        } else {
            return Ok(None);
        };
        Ok(Some(frame))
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

    /// The registered memory that holds the unsent part of a frame's payload.
    fn source(&self, frame: &Frame) -> Result<Grant<'_>, Denied> {
        let rest = frame.sent..frame.header.payload_length();
        let keys = &self.config.keys;
        match (frame.payload, self.replies.front().map(|reply| &reply.source)) {
            (Payload::Request, _) => {
                let index = frame.header.sequence.get().wrapping_sub(self.oldest) as usize;
                keys.grant(&self.requests[index].segments, rest, Need::LocalRead)
            }
            (Payload::Reply, Some(ReplySource::Memory(source))) => {
                keys.grant(slice::from_ref(source), rest, Need::RemoteRead(self.config.number))
            }
            _ => Err(Denied),
        }
    }

    /// Writes what it can of the staged bytes and the payload behind them, in one system call.
    /// `EFAULT` means that the payload's memory failed its key check or is not mapped.
    fn send(&mut self, socket: &Socket) -> nix::Result<()> {
        let Some(mut frame) = self.outbound.frame else { return self.send_staged(socket) };
        let length = frame.header.payload_length();
        if frame.payload == Payload::Zeros {
            let staged = &mut self.outbound.staged;
            let zeros =
                (length - frame.sent).min(STAGING_BYTES.saturating_sub(staged.len()) as u32);
            staged.resize(staged.len() + zeros as usize, 0);
            frame.sent += zeros;
            self.outbound.frame = (frame.sent < length).then_some(frame);
            return self.send_staged(socket);
        }
        // `MSG_MORE` has the kernel hold the end of a reply back for the frame that must follow it.
        let is_reply = frame.payload == Payload::Reply;
        let flags = libc::MSG_NOSIGNAL | if is_reply { libc::MSG_MORE } else { 0 };
        let memory = self.source(&frame).map_err(|Denied| Errno::EFAULT)?;
        let sent = memory.send(socket.as_fd(), &self.outbound.staged, flags)?;
        let from_staged = sent.min(self.outbound.staged.len());
        self.outbound.staged.drain(..from_staged);
        self.outbound.written += sent as u64;
        frame.sent += (sent - from_staged) as u32;
        self.outbound.frame = (frame.sent < length).then_some(frame);
        if is_reply && frame.sent == length {
            self.replies.pop_front();
        }
        Ok(())
    }

    fn send_staged(&mut self, socket: &Socket) -> nix::Result<()> {
        let Outbound { staged, written, .. } = &mut self.outbound;
        if !staged.is_empty() {
            let sent = send(socket.as_raw_fd(), staged, MsgFlags::MSG_NOSIGNAL)?;
            staged.drain(..sent);
            *written += sent as u64;
        }
        Ok(())
    }

    /// Handles a payload whose MR was deregistered after its frame was chosen. A work request fails,
    /// and ends the connection. A reply is padded with zeros, and followed by a fault.
    fn deny_payload(&mut self) -> Result<(), End> {
        let Some(frame) = self.outbound.frame else { return Ok(()) };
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
        self.outbound.frame = Some(Frame { payload: Payload::Zeros, ..frame });
        Ok(())
    }
}
