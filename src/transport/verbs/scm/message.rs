//! The messages on the socket. Numbers are big-endian.

use super::LIMITS;
use crate::transport::{Offer, Paths};
use socket2::Socket;
use std::{
    io::{self, ErrorKind, Read},
    net::SocketAddr,
};
use zerocopy::{
    FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned,
    big_endian::{U16, U32},
};

const VERSION: u16 = 9;
const OLDEST_VERSION: u16 = 6;
const HEADER_BYTES: usize = size_of::<Header>();
/// What follows the header of versions 6 and 7.
const PADDING: usize = 2;
/// Between two of our ends. The answer to a join is longer than stock allows.
const MAX_PRIVATE_DATA: usize = 256;
/// "dr" and the version of the extension.
const TAG: [u8; 3] = [b'd', b'r', 1];
const PATHS: [Paths; 4] = [Paths::One, Paths::Requested, Paths::Required, Paths::Join];
/// 2048 bytes, for peers too old to say.
const ASSUMED_MTU: u8 = 4;

pub const REQUEST: u16 = 1;
pub const REPLY: u16 = 2;
pub const REJECT: u16 = 3;
const RTU: u16 = 5;
pub const RTU_BYTES: usize = 4;
pub const DISCONNECT_REQUEST: [u8; 4] = [0, 0, 0xDE, 0xAD];

#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub struct Header {
    version: U16,
    pub kind: U16,
    _for_datagrams: [u8; 12],
    length: U16,
    _ids: [u8; 10],
    responder_resources: u8,
    _ports: [u8; 3],
    pub mtu: u8,
    _reserved: [u8; 3],
    _family: [u8; 2],
    pub lid: U16,
    pub qpn: U32,
    pub gid: [u8; 16],
    _port_and_level: [u8; 3],
    /// An `ibv_qp_type`.
    pub service: u8,
    /// The `sockaddr_in` of the sender's end.
    socket: [u8; 28],
    extension: Extension,
}

const _: () = assert!(HEADER_BYTES == 148);

/// Ours, where stock has two alternate paths that it never reads.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub struct Extension {
    tag: [u8; 3],
    /// That of its message, since stock may send a request's bytes back in its answer.
    kind: u8,
    paths: u8,
    pub tos: u8,
    has_offer: u8,
    /// In a reply: the request's `routable_gid` has been taken.
    pub is_routable: u8,
    /// The low bits of the qualifier. Listeners of earlier releases refuse a request without them.
    pub qualifier: U32,
    /// The first packet sequence number of both directions.
    pub first_psn: U32,
    /// In a request: a GID that crosses routers, or zeros.
    pub routable_gid: [u8; 16],
    offer: Offer,
}

impl Extension {
    pub fn new(paths: Paths, offer: Option<Offer>) -> Self {
        Self {
            tag: TAG,
            paths: PATHS.iter().position(|known| *known == paths).unwrap_or(0) as u8,
            has_offer: offer.is_some().into(),
            offer: offer.unwrap_or_default(),
            ..Self::new_zeroed()
        }
    }

    pub fn paths(&self) -> Paths {
        PATHS.get(usize::from(self.paths)).copied().unwrap_or_default()
    }

    pub fn offer(&self) -> Option<Offer> {
        (self.has_offer == 1).then_some(self.offer)
    }
}

impl Header {
    pub fn new(kind: u16, responder_resources: u8, mtu: u8, extension: Extension) -> Self {
        Self {
            version: VERSION.into(),
            kind: kind.into(),
            responder_resources,
            mtu,
            extension: Extension { kind: kind as u8, ..extension },
            ..Self::new_zeroed()
        }
    }

    /// `None` from stock.
    pub fn extension(&self) -> Option<&Extension> {
        Some(&self.extension).filter(|own| own.tag == TAG && u16::from(own.kind) == self.kind.get())
    }

    /// How many reads the sender takes at once, if its version says.
    pub fn responder_resources(&self) -> Option<u8> {
        (self.version.get() >= 7).then_some(self.responder_resources)
    }

    /// An `ibv_mtu`.
    pub fn mtu(&self) -> u8 {
        if self.version.get() >= 9 && (1..=5).contains(&self.mtu) { self.mtu } else { ASSUMED_MTU }
    }

    fn padding(&self) -> usize {
        if self.version.get() < 8 { PADDING } else { 0 }
    }

    pub fn set_socket(&mut self, address: SocketAddr) {
        if let SocketAddr::V4(address) = address {
            let family = (libc::AF_INET as u16).to_ne_bytes();
            let bytes = [&family[..], &address.port().to_be_bytes(), &address.ip().octets()];
            self.socket[..8].copy_from_slice(&bytes.concat());
        }
    }

    /// The whole message, for a peer that has sent `request` if it is an answer.
    pub fn encode(mut self, private_data: &[u8], request: Option<&Self>) -> Vec<u8> {
        self.length = (private_data.len() as u16).into();
        [self.as_bytes(), &[0; PADDING][..request.map_or(0, Self::padding)], private_data].concat()
    }

    /// What the side that connects sends last, after this reply.
    pub fn rtu(&self) -> Vec<u8> {
        [self.version.get().to_be_bytes(), RTU.to_be_bytes()].concat()
    }

    fn parse(bytes: &[u8]) -> io::Result<Self> {
        let (header, _) = Self::read_from_prefix(bytes).map_err(|_| ErrorKind::UnexpectedEof)?;
        let limit = match header.extension() {
            Some(_) if header.kind.get() == REPLY => MAX_PRIVATE_DATA,
            _ => LIMITS.request,
        };
        if header.version.get() < OLDEST_VERSION || usize::from(header.length.get()) > limit {
            return Err(io::Error::other("it does not speak uDAPL's socket protocol"));
        }
        Ok(header)
    }
}

pub fn is_rtu(bytes: &[u8]) -> bool {
    bytes.ends_with(&RTU.to_be_bytes())
}

/// One message, as it trickles in.
#[derive(Default)]
pub struct Reader(Vec<u8>);

impl Reader {
    /// The first `length` bytes, once they are there.
    pub fn bytes(&mut self, socket: &Socket, length: usize) -> io::Result<Option<&[u8]>> {
        let missing = length.saturating_sub(self.0.len());
        match socket.take(missing as u64).read_to_end(&mut self.0) {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(cause) => Err(cause),
            Ok(_) => self.0.get(..length).map(Some).ok_or(ErrorKind::UnexpectedEof.into()),
        }
    }

    /// The header and the private data, once all of them are there.
    pub fn message(&mut self, socket: &Socket) -> io::Result<Option<(Header, Vec<u8>)>> {
        let Some(header) = self.bytes(socket, HEADER_BYTES)?.map(Header::parse).transpose()? else {
            return Ok(None);
        };
        let length = usize::from(header.length.get());
        let mut end = HEADER_BYTES + header.padding() + length;
        if self.bytes(socket, end)?.is_none() {
            return Ok(None);
        }
        // Stock's second attempt has the old header's padding, and still says version 9.
        if header.kind.get() == REQUEST && header.extension().is_none() {
            self.bytes(socket, end + PADDING + 1).ok();
            end += if self.0.len() == end + PADDING { PADDING } else { 0 };
        }
        Ok(Some((header, self.0[end - length..end].to_vec())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use socket2::{Domain, Type};

    /// As stock would send it.
    fn request(version: u8, padding: &[u8], data: &[u8]) -> Vec<u8> {
        let mut header = [0; 148];
        header[1] = version;
        header[3] = 1;
        header[17] = data.len() as u8;
        header[28] = 4;
        header[32] = 5;
        header[43] = 77;
        header[63] = 2;
        [&header[..], padding, data].concat()
    }

    fn read(pieces: &[&[u8]]) -> io::Result<Option<(Header, Vec<u8>)>> {
        let (near, far) = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
        let mut reader = Reader::default();
        let mut message = None;
        for piece in pieces {
            assert!(message.is_none());
            far.send(piece)?;
            message = reader.message(&near)?;
        }
        Ok(message)
    }

    #[test]
    fn a_request_is_read_however_it_is_cut_or_padded() {
        let whole = request(9, b"", b"hello");
        let cut: Vec<_> = whole.chunks(1).collect();
        let padded = [request(9, b"he", b"hello"), request(7, b"\0\0", b"hello")];
        for pieces in [&[&whole[..]][..], &cut, &[&padded[0]], &[&padded[1]]] {
            let (header, data) = read(pieces).unwrap().unwrap();
            assert_eq!((header.qpn.get(), header.responder_resources()), (77, Some(4)));
            assert_eq!(data, b"hello");
            assert!(header.extension().is_none());
        }
    }

    #[test]
    fn an_old_peer_gets_padding_and_an_mtu_of_2048() {
        let old = Header::parse(&request(6, b"", b"")).unwrap();
        assert_eq!((old.mtu(), old.responder_resources()), (4, None));
        let reply = Header::new(REPLY, 1, 4, Extension::new(Paths::One, None));
        assert_eq!(&reply.encode(b"yes", Some(&old))[148..], b"\0\0yes");
    }

    #[test]
    fn an_obsolete_version_or_too_much_private_data_is_refused() {
        assert!(read(&[&request(5, b"", b"")]).is_err());
        assert!(read(&[&request(9, b"", &[1; 69])]).is_err());
    }

    #[test]
    fn an_extension_that_stock_echoes_is_ignored() {
        let mut header = Header::new(REQUEST, 1, 5, Extension::new(Paths::Required, None));
        assert_eq!(&header.as_bytes()[92..97], b"dr\x01\x01\x02");
        assert_eq!(header.extension().map(Extension::paths), Some(Paths::Required));
        header.kind = REPLY.into();
        assert!(header.extension().is_none());
    }
}
