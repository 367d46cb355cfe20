//! The receive path of a QP: reads frames, executes the peer's requests, and completes this side's
//! work requests as they are acknowledged.

use super::{End, PendingFault, Reply, ReplySource, Session, Stall, violation};
use crate::transport::{
    Arrival, ConnectionEvent, Sge, Status,
    tcp::{
        MAX_READS,
        frame::{HEADER_BYTES, Header, Kind, MAX_SHORT_FRAME, OPERAND_BYTES, Refusal},
        keys::{Denied, Grant, Need, TAIL_BYTES},
    },
};
use nix::{
    errno::Errno,
    sys::socket::{MsgFlags, recv},
};
use socket2::Socket;
use std::{
    hint, mem,
    ops::Range,
    os::fd::{AsFd, AsRawFd},
    slice,
};

/// The most system calls in one `Session::read`, so that a busy peer cannot starve the others.
const READS_PER_TURN: usize = 8;
/// The size to which `Inbound::buffer` can grow.
const MAX_BUFFER_BYTES: usize = 16 << 10;
/// The longest payload that costs less to copy out of the buffer than to read in a further call.
const MAX_COPIED_PAYLOAD: u32 = 4 << 10;

pub struct Inbound {
    /// Headers arrive here, with whatever the same read brings of their payloads. It doubles when
    /// short frames fill it, so only a connection that carries many of those pays for a large one.
    buffer: Vec<u8>,
    buffered: Range<usize>,
    body: Option<Body>,
    /// Whether the payload of the latest frame is longer than `MAX_COPIED_PAYLOAD`.
    is_bulk: bool,
    /// How many bytes have been read from the socket in all.
    pub received: u64,
}

impl Default for Inbound {
    fn default() -> Self {
        Self {
            buffer: vec![0; MAX_SHORT_FRAME],
            buffered: 0..0,
            body: None,
            is_bulk: false,
            received: 0,
        }
    }
}

impl Inbound {
    /// How many bytes have been placed of a partly received RDMA write, or 0 if there is none.
    pub fn landed(&self) -> u32 {
        // `black_box` forces a branch. Without one, valgrind reports that the result depends on the
        // uninitialised bytes of `None`.
        let Some(body) = self.body.as_ref().map(hint::black_box) else { return 0 };
        if body.header.kind == Kind::Write && !body.is_dropped { body.done } else { 0 }
    }
}

/// The frame whose payload is being received.
#[derive(Clone, Copy)]
struct Body {
    header: Header,
    /// How many bytes of the payload have been consumed.
    done: u32,
    /// Whether the payload is discarded and not placed.
    is_dropped: bool,
}

/// What happened during one `Session::read`.
#[derive(Clone, Copy, Default)]
pub struct Activity {
    pub has_read: bool,
    pub has_filled_receive: bool,
    /// The peer sent an RDMA write, read or atomic, which yields no completion on this side.
    pub has_served_memory: bool,
}

/// The outcome of one `recv` or `recvmsg`.
struct SocketRead {
    received: nix::Result<usize>,
    /// How many bytes the call had room for. If it returned fewer, the socket is empty.
    room: usize,
}

/// The local memory that an RDMA or atomic request names by address and rkey.
fn target(header: &Header, length: u32) -> Sge {
    Sge { address: header.address.get(), length, key: header.key.get() }
}

impl Session {
    /// Reads from the socket, at most `READS_PER_TURN` times, and processes all that it has read.
    pub fn read(&mut self, socket: &Socket, activity: &mut Activity) -> Result<(), End> {
        for _ in 0..READS_PER_TURN {
            let SocketRead { received, room } = self.receive(socket)?;
            match received {
                Ok(0) => return Err(self.lose_socket(self.outbound.failure)),
                Ok(count) => {
                    self.inbound.received += count as u64;
                    activity.has_read = true;
                }
                Err(Errno::EAGAIN | Errno::EINTR) => break,
                Err(errno) => return Err(self.lose_socket(Some(errno))),
            }
            while self.step(activity)? {}
            if received != Ok(room) {
                break;
            }
            let Inbound { buffer, is_bulk, .. } = &mut self.inbound;
            if !*is_bulk {
                buffer.resize(MAX_BUFFER_BYTES.min(2 * buffer.len()), 0);
            }
        }
        Ok(())
    }

    /// Reads from the socket once. The bulk of a payload goes straight to registered memory, and
    /// headers and payload tails go to the buffer.
    fn receive(&mut self, socket: &Socket) -> Result<SocketRead, End> {
        let Inbound { buffer, buffered, body, .. } = &mut self.inbound;
        if buffered.start < buffered.end {
            buffer.copy_within(buffered.clone(), 0);
        }
        *buffered = 0..buffered.len();
        // While a payload has more than its tail to come, `step` leaves the buffer empty.
        let direct = body.map_or(0, |body| {
            (body.header.payload_length() - body.done).saturating_sub(TAIL_BYTES)
        });
        let Some(body) = body.filter(|_| direct > 0) else {
            let room = &mut buffer[buffered.end..];
            let received = recv(socket.as_raw_fd(), room, MsgFlags::empty());
            buffered.end += received.unwrap_or(0);
            return Ok(SocketRead { received, room: room.len() });
        };

        let direct = direct as usize;
        let (received, room) = if body.is_dropped {
            let mut sink = [0; 16384];
            let room = direct.min(sink.len());
            (recv(socket.as_raw_fd(), &mut sink[..room], MsgFlags::MSG_TRUNC), room)
        } else {
            // One long payload is probably followed by another, so read little beyond it.
            let overflow =
                if self.inbound.is_bulk { MAX_SHORT_FRAME } else { self.inbound.buffer.len() };
            let mut buffer = mem::take(&mut self.inbound.buffer);
            let outcome = self
                .destination(&body.header, body.done..body.done + direct as u32)
                .map(|memory| memory.receive(socket.as_fd(), &mut buffer[..overflow]));
            self.inbound.buffer = buffer;
            match outcome {
                Ok(received) if received != Err(Errno::EFAULT) => (received, direct + overflow),
                _ => return self.deny(&body.header).and_then(|()| self.receive(socket)),
            }
        };
        let count = received.unwrap_or(0);
        self.inbound.body = Some(Body { done: body.done + count.min(direct) as u32, ..body });
        self.inbound.buffered = 0..count.saturating_sub(direct);
        Ok(SocketRead { received, room })
    }

    /// Processes one header or piece of payload from the buffer. Returns whether to call it again
    /// before the next read.
    fn step(&mut self, activity: &mut Activity) -> Result<bool, End> {
        let Some(body) = self.inbound.body else { return self.start_frame(activity) };
        let start = self.inbound.buffered.start;
        let available = self.inbound.buffered.len() as u32;
        let remaining = body.header.payload_length() - body.done;
        let count = match remaining <= available {
            true => remaining,
            false => available.min(remaining.saturating_sub(TAIL_BYTES)),
        };
        if count > 0 && !body.is_dropped {
            let bytes = &self.inbound.buffer[start..start + count as usize];
            let memory = self.destination(&body.header, body.done..body.done + count);
            if memory.map(|memory| memory.store_in_order(bytes)).is_err() {
                return self.deny(&body.header).map(|()| true);
            }
        }
        self.inbound.buffered.start += count as usize;
        let is_whole = count == remaining;
        self.inbound.body = (!is_whole).then_some(Body { done: body.done + count, ..body });
        // Do not complete a request if an earlier RDMA read was refused while this one arrived (see
        // `deny_payload`). Replies to this side's requests still count.
        if is_whole
            && !body.is_dropped
            && (self.refusal.is_none() || body.header.kind == Kind::Reply)
        {
            self.finish_frame(&body.header, activity);
        }
        Ok(is_whole)
    }

    /// The memory for the bytes `range` of a payload: the oldest receive for a send, the oldest
    /// request's SGEs for a reply, and the memory named by the rkey for an RDMA write.
    fn destination(&self, header: &Header, range: Range<u32>) -> Result<Grant<'_>, Denied> {
        let keys = &self.config.keys;
        match header.kind {
            kind if kind.is_send() => {
                let keys = self.config.shared.as_ref().map_or(keys, |shared| &shared.keys);
                keys.grant(&self.receives.front().ok_or(Denied)?.segments, range, Need::LocalWrite)
            }
            Kind::Reply => {
                keys.grant(&self.requests.front().ok_or(Denied)?.segments, range, Need::LocalWrite)
            }
            _ => keys.grant(
                &[target(header, header.length.get())],
                range,
                Need::RemoteWrite(self.config.number),
            ),
        }
    }

    /// Handles a protection error on the destination of the current payload: fails the work request
    /// or refuses the peer's, and discards the rest of the payload.
    fn deny(&mut self, header: &Header) -> Result<(), End> {
        match header.kind {
            Kind::Reply => return Err(self.fail_oldest(Status::LocalProtection)),
            kind if kind.is_send() => self.fail_receive(Status::LocalProtection),
            _ => self.refuse(Refusal::Access),
        }
        if let Some(body) = &mut self.inbound.body {
            body.is_dropped = true;
        }
        Ok(())
    }

    fn refuse(&mut self, refusal: Refusal) {
        log::warn!("a peer's request was refused: {refusal:?}");
        self.refusal
            .get_or_insert(PendingFault { reason: refusal, event: ConnectionEvent::QpFatal });
    }

    fn fail_receive(&mut self, status: Status) {
        self.complete_receive(status, |_| ());
        self.refusal.get_or_insert(PendingFault {
            reason: Refusal::Operation,
            event: ConnectionEvent::Broken,
        });
    }

    /// Consumes and acts on the next header. Returns false if more bytes are needed first.
    fn start_frame(&mut self, activity: &mut Activity) -> Result<bool, End> {
        let buffered = &self.inbound.buffer[self.inbound.buffered.clone()];
        let Some((header, rest)) = buffered.split_at_checked(HEADER_BYTES) else {
            return Ok(false);
        };
        let header = Header::parse(header).map_err(violation)?;
        let operands = rest.first_chunk::<OPERAND_BYTES>().copied();
        if matches!(header.kind, Kind::FetchAdd | Kind::CompareSwap) && operands.is_none() {
            return Ok(false);
        }
        self.inbound.buffered.start += HEADER_BYTES;
        self.acknowledge(header.acknowledged.get())?;

        let is_wanted = match header.kind {
            Kind::Connect | Kind::Accept | Kind::Reject | Kind::Ready => {
                return Err(violation("a second handshake"));
            }
            Kind::Acknowledge => false,
            Kind::Fault => return Err(self.fail_oldest(Refusal::status(header.detail))),
            Kind::Pause | Kind::Resume => self.rewind(&header).map(|()| false)?,
            Kind::Probe => self.answer_probe(&header).map(|()| false)?,
            Kind::Reply => self.check_reply(&header).map(|()| true)?,
            _ => {
                self.is_due(&header)?
                    && self.start_request(&header, operands.unwrap_or_default(), activity)?
            }
        };
        self.inbound.is_bulk = header.payload_length() > MAX_COPIED_PAYLOAD;
        self.inbound.body = Some(Body { header, done: 0, is_dropped: !is_wanted });
        Ok(true)
    }

    /// Completes this side's requests whose sequence numbers are below `acknowledged`.
    fn acknowledge(&mut self, acknowledged: u32) -> Result<(), End> {
        let count = acknowledged.wrapping_sub(self.oldest) as usize;
        if count == 0 {
            return Ok(());
        }
        let is_leaving = |sequence: u32| (sequence.wrapping_sub(self.oldest) as usize) < count;
        if count > self.unsent || self.outbound.request_under_way().is_some_and(is_leaving) {
            return Err(violation("an acknowledgement of what has not been sent"));
        }
        if self.requests.range(..count).any(|request| request.needs_reply() && !request.is_answered)
        {
            return Err(violation("an acknowledgement of a read that has no reply"));
        }
        for _ in 0..count {
            self.complete_oldest(Status::Success);
        }
        Ok(())
    }

    /// Handles a `Pause` or `Resume`: the requests from its sequence number on must be sent again.
    fn rewind(&mut self, notice: &Header) -> Result<(), End> {
        let index = notice.sequence.get().wrapping_sub(self.oldest) as usize;
        if index > self.unsent {
            return Err(violation("a pause at a request that has not been sent"));
        }
        for request in self.requests.range(index..self.unsent) {
            self.flow_control.on_dropped(request.frame_bytes(), request.risk);
        }
        self.flow_control.on_notice(notice.receives(), notice.answers_probes());
        self.unsent = index;
        self.replies_awaited = self.requests.range(..index).filter(|r| r.needs_reply()).count();
        self.is_paused = notice.kind == Kind::Pause;
        Ok(())
    }

    /// Answers a probe with a `Resume`, now or when a receive is posted. No `Pause` is sent, since
    /// the peer paused itself when it sent the probe.
    fn answer_probe(&mut self, probe: &Header) -> Result<(), End> {
        if self.is_due(probe)? {
            self.is_rnr_notice_pending = self.find_receive().is_some();
            if self.is_rnr_notice_pending {
                self.stall = Stall::RnrCleared;
            }
        }
        Ok(())
    }

    /// Checks that a reply matches the oldest request. It can answer no other, because its header
    /// has already acknowledged all earlier ones.
    fn check_reply(&self, reply: &Header) -> Result<(), End> {
        let is_awaited = self.requests.front().is_some_and(|request| {
            request.needs_reply() && !request.is_answered && request.length == reply.length.get()
        });
        if is_awaited && self.unsent > 0 && reply.sequence.get() == self.oldest {
            return Ok(());
        }
        Err(violation("a reply that nothing asked for"))
    }

    /// Whether to execute a request now. Requests are dropped after a refusal, and after an RNR
    /// until the peer resends the one that found no receive.
    fn is_due(&mut self, request: &Header) -> Result<bool, End> {
        match (self.stall, request.sequence.get() == self.expected) {
            _ if self.refusal.is_some() => Ok(false),
            (Stall::None, false) => Err(violation("a request out of order")),
            (Stall::Rnr, _) | (Stall::RnrCleared, false) => Ok(false),
            (_, true) => {
                self.stall = Stall::None;
                Ok(true)
            }
        }
    }

    /// Starts to execute a request of the peer's, and returns whether to place its payload.
    fn start_request(
        &mut self,
        request: &Header,
        operands: [u8; OPERAND_BYTES],
        activity: &mut Activity,
    ) -> Result<bool, End> {
        let length = request.length.get();
        activity.has_served_memory |=
            !request.kind.is_send() && request.kind != Kind::WriteImmediate;
        match request.kind {
            Kind::Write => Ok(true),
            Kind::WriteImmediate => Ok(self.find_receive().is_some()),
            kind if kind.is_send() => Ok(self.find_receive().is_some_and(|capacity| {
                if length > capacity {
                    self.fail_receive(Status::LocalLength);
                }
                length <= capacity
            })),
            _ if self.replies.len() >= MAX_READS => Err(violation("too many reads at once")),
            _ => {
                match self.answer(request, operands) {
                    Ok(source) => {
                        if let (ReplySource::OldValue(old), Some(_)) = (&source, self.config.path) {
                            self.answers.drain(..usize::from(self.answers.len() == MAX_READS));
                            self.answers.push_back(u64::from_le_bytes(*old));
                        }
                        self.replies.push_back(Reply { sequence: self.expected, source });
                        self.expected = self.expected.wrapping_add(1);
                    }
                    Err(refusal) => self.refuse(refusal),
                }
                Ok(false)
            }
        }
    }

    /// The capacity of the next receive, taken from the SRQ if need be. With none, the QP enters
    /// the RNR state, and a `Pause` becomes due.
    fn find_receive(&mut self) -> Option<u32> {
        if let (true, Some(shared)) = (self.receives.is_empty(), &self.config.shared) {
            self.receives.extend(shared.take(&self.config.rnr_waiter));
        }
        if self.receives.is_empty() {
            self.stall = Stall::Rnr;
            self.is_rnr_notice_pending = true;
        }
        self.receives.front().map(|receive| receive.capacity)
    }

    /// Checks the rkey of an RDMA read, or executes an atomic, and returns what the reply will
    /// carry.
    fn answer(
        &self,
        request: &Header,
        operands: [u8; OPERAND_BYTES],
    ) -> Result<ReplySource, Refusal> {
        let grant = |segment: &Sge, need| {
            let memory = self.config.keys.grant(slice::from_ref(segment), 0..segment.length, need);
            memory.map_err(|Denied| Refusal::Access)
        };
        if request.kind == Kind::Read {
            let source = target(request, request.length.get());
            return grant(&source, Need::RemoteRead(self.config.number))
                .map(|_| ReplySource::Memory(source));
        }
        let operands = u128::from_le_bytes(operands);
        let first = operands as u64;
        let second = (operands >> 64) as u64;
        let old =
            grant(&target(request, 8), Need::RemoteAtomic(self.config.number))?.update(|old| {
                match request.kind {
                    Kind::FetchAdd => old.wrapping_add(first),
                    _ if old == first => second,
                    _ => old,
                }
            });
        Ok(ReplySource::OldValue(old.ok_or(Refusal::Operation)?.to_le_bytes()))
    }

    /// Finishes a frame whose payload has been placed, and completes the receive if it took one.
    fn finish_frame(&mut self, header: &Header, activity: &mut Activity) {
        let arrival = match header.kind {
            Kind::Reply => {
                if let Some(request) = self.requests.front_mut() {
                    request.is_answered = true;
                }
                return;
            }
            Kind::Send => Some(Arrival::Send),
            Kind::SendImmediate => Some(Arrival::SendImmediate),
            Kind::SendInvalidate => {
                if !self.config.keys.invalidate(header.immediate.get(), self.config.number) {
                    return self.refuse(Refusal::Access);
                }
                Some(Arrival::SendInvalidate)
            }
            Kind::WriteImmediate => Some(Arrival::WriteImmediate),
            _ => None,
        };
        self.expected = self.expected.wrapping_add(1);
        if let Some(arrival) = arrival {
            activity.has_filled_receive = true;
            self.complete_receive(Status::Success, |completion| {
                completion.arrival = arrival;
                completion.is_quiet = header.detail & 1 == 0;
                completion.length = header.length.get();
                completion.immediate = header.immediate.get();
            });
        }
    }
}
