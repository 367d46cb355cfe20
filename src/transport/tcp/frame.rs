//! The wire format: the little-endian header that starts every frame. See `docs/tcp.md`.

use super::MAX_MESSAGE_BYTES;
use crate::transport::{Offer, Paths, Status};
use zerocopy::{
    Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned,
    little_endian::{U32, U64},
};

pub const HEADER_BYTES: usize = size_of::<Header>();
pub const MAX_PRIVATE_DATA: usize = 256;
/// The longest frame that is read whole before it is acted on.
pub const MAX_SHORT_FRAME: usize = HEADER_BYTES + MAX_PRIVATE_DATA;
/// The size of an atomic's payload: two 64-bit operands.
pub const OPERAND_BYTES: usize = 16;

/// What a connect frame asks for, indexed by its `detail`.
const PATHS: [Paths; 3] = [Paths::One, Paths::Requested, Paths::Required];
/// The bit in the `detail` of a pause or a resume which says that its sender answers probes.
const ANSWERS_PROBES: u8 = 1;
const MAGIC: u8 = 0xDA;
const VERSION: u8 = 1;

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, Unaligned)]
pub enum Kind {
    /// The handshake. `address` is the qualifier, `key` the type of service, and the payload
    /// is private data.
    Connect = 1,
    Accept = 2,
    Reject = 3,
    Ready = 4,

    /// Requests, numbered by `sequence`. A read has no payload: `length` is what it asks for.
    /// The lowest bit of `detail` says that a message is solicited.
    Send = 16,
    Write = 17,
    WriteImmediate = 18,
    Read = 19,
    FetchAdd = 20,
    CompareSwap = 21,
    SendImmediate = 22,
    /// `immediate` is the rkey of the memory window to invalidate.
    SendInvalidate = 23,

    /// Carries `acknowledged` and nothing else.
    Acknowledge = 32,
    /// The data for the read or atomic `sequence`.
    Reply = 33,
    /// An RNR NAK: request `sequence` found no receive, so it and all later ones are being dropped.
    /// In `Pause` and `Resume`, a `detail` of 1 says that the sender answers probes.
    Pause = 34,
    /// There is a receive now: send again from `sequence`. With a `detail` of 1, `immediate`
    /// says how many receives there are.
    Resume = 35,
    /// Request `acknowledged` failed, for the reason in `detail`, and the connection ends.
    Fault = 36,
    /// Asks for a `Resume` as soon as request `sequence` would find a receive.
    Probe = 37,
}

impl Kind {
    pub fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SendImmediate | Self::SendInvalidate)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, TryFromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub struct Header {
    magic: u8,
    version: u8,
    pub kind: Kind,
    pub detail: u8,
    pub length: U32,
    pub sequence: U32,
    /// A cumulative acknowledgement: every request of the peer's below this sequence number has
    /// been executed, and its reply sent if it needs one.
    pub acknowledged: U32,
    pub key: U32,
    pub immediate: U32,
    pub address: U64,
}

impl Header {
    pub fn new(kind: Kind, sequence: u32, length: u32) -> Self {
        Self {
            magic: MAGIC,
            version: VERSION,
            kind,
            detail: 0,
            length: length.into(),
            sequence: sequence.into(),
            acknowledged: 0.into(),
            key: 0.into(),
            immediate: 0.into(),
            address: 0.into(),
        }
    }

    /// Reads the first `HEADER_BYTES` of `bytes`.
    pub fn parse(bytes: &[u8]) -> Result<Self, &'static str> {
        match bytes {
            [MAGIC, VERSION, ..] => {}
            [MAGIC, ..] => return Err("it speaks another version of the protocol"),
            _ => return Err("it is not datrail's TCP transport"),
        }
        let (header, _) = Self::try_read_from_prefix(bytes).map_err(|_| "an unknown frame")?;
        let length = header.length.get();
        let is_sound = match header.kind {
            Kind::Connect | Kind::Accept | Kind::Reject => length as usize <= MAX_PRIVATE_DATA,
            Kind::FetchAdd | Kind::CompareSwap => length as usize == OPERAND_BYTES,
            Kind::Send
            | Kind::SendImmediate
            | Kind::SendInvalidate
            | Kind::Write
            | Kind::WriteImmediate
            | Kind::Read
            | Kind::Reply => length <= MAX_MESSAGE_BYTES,
            Kind::Ready
            | Kind::Acknowledge
            | Kind::Pause
            | Kind::Resume
            | Kind::Fault
            | Kind::Probe => length == 0,
        };
        is_sound.then_some(header).ok_or("a frame of an impossible length")
    }

    /// The bytes that follow the header.
    pub fn payload_length(&self) -> u32 {
        if self.kind == Kind::Read { 0 } else { self.length.get() }
    }

    pub fn connect(qualifier: u64, paths: Paths, tos: u8) -> Self {
        let detail = PATHS.iter().position(|known| *known == paths).unwrap_or(0) as u8;
        Self {
            detail,
            key: u32::from(tos).into(),
            address: qualifier.into(),
            ..Self::new(Kind::Connect, 0, 0)
        }
    }

    /// An RNR notice for request `sequence`: `Pause` if `receives` is zero, and otherwise `Resume`.
    pub fn notice(sequence: u32, receives: u32) -> Self {
        let kind = if receives == 0 { Kind::Pause } else { Kind::Resume };
        Self { detail: ANSWERS_PROBES, immediate: receives.into(), ..Self::new(kind, sequence, 0) }
    }

    /// Of a pause or a resume: whether its sender answers probes.
    pub fn answers_probes(&self) -> bool {
        self.detail & ANSWERS_PROBES != 0
    }

    /// Of a pause or a resume: how many receives its sender is known to have.
    pub fn receives(&self) -> u32 {
        match self.kind {
            Kind::Resume if self.answers_probes() => self.immediate.get().max(1),
            Kind::Resume => 1,
            _ => 0,
        }
    }

    pub fn paths(&self) -> Paths {
        PATHS.get(usize::from(self.detail)).copied().unwrap_or_default()
    }

    pub fn tos(&self) -> u8 {
        self.key.get() as u8
    }

    pub fn offer(&self) -> Option<Offer> {
        self.as_bytes().last_chunk().copied().filter(|_| self.detail == 1)
    }

    /// Encodes a whole handshake frame. A multipath offer overwrites the fields after `length`.
    pub fn handshake_frame(mut self, private_data: &[u8], offer: Option<Offer>) -> Vec<u8> {
        self.length = (private_data.len() as u32).into();
        self.detail |= u8::from(offer.is_some());
        let mut frame = [self.as_bytes(), private_data].concat();
        if let Some(offer) = offer {
            frame[HEADER_BYTES - offer.len()..HEADER_BYTES].copy_from_slice(&offer);
        }
        frame
    }
}

/// Why the responder refused a request: the `detail` of a `Fault` frame, like a NAK code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Access = 1,
    Operation = 2,
}

impl Refusal {
    /// The status with which the requester completes its work request, for a fault's `detail`.
    pub fn status(detail: u8) -> Status {
        if detail == Self::Access as u8 { Status::RemoteAccess } else { Status::RemoteOperation }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_keeps_its_layout() {
        let mut header = Header::new(Kind::WriteImmediate, 0x0302, 0x0100);
        header.acknowledged = 4.into();
        header.key = 5.into();
        header.immediate = 6.into();
        header.address = 7.into();
        let bytes =
            b"\xDA\x01\x12\0\0\x01\0\0\x02\x03\0\0\x04\0\0\0\x05\0\0\0\x06\0\0\0\x07\0\0\0\0\0\0\0";
        assert_eq!(header.as_bytes(), bytes);
        assert_eq!(Header::parse(bytes).unwrap().as_bytes(), bytes);
    }
}
