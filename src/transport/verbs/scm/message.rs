//! The wire format of scm's messages, which is stock's. Numbers are big-endian.
//!
//! A request, reply or rejection is a `Header` followed by private data. The RTU and the disconnect
//! request are four bytes each.

use super::{LIMITS, LONG_LIMITS};
use crate::transport::{Offer, Paths, socket::Reader};
use socket2::Socket;
use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
};
use zerocopy::{
    FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned,
    big_endian::{U16, U32},
};

const VERSION: u16 = 9;
const OLDEST_VERSION: u16 = 6;
/// The version of DAT 1.2's provider, whose header is shorter and has another layout.
const DAT1_VERSION: u16 = 2;
const HEADER_BYTES: usize = size_of::<Header>();
/// The bytes of padding between the header and the private data in versions 6 and 7.
const PADDING: usize = 2;
/// The most private data in a reply that has our extension. The reply to a multipath join needs
/// more than stock allows.
const MAX_PRIVATE_DATA: usize = 256;
/// Marks an `Extension` as ours: "dr" and the version of its layout.
const TAG: [u8; 3] = [b'd', b'r', 1];
const PATHS: [Paths; 4] = [Paths::One, Paths::Requested, Paths::Required, Paths::Join];
/// `IBV_MTU_2048`, assumed for a peer whose header has no valid MTU.
const ASSUMED_MTU: u8 = 4;

pub const DAT1_PEER: &str = "DAT 1.2's libdaplscm, whose handshake datrail does not speak; \
                             use datrail at both ends, or libdaplcma lines";

pub const REQUEST: u16 = 1;
pub const REPLY: u16 = 2;
pub const REJECT: u16 = 3;
const RTU: u16 = 5;
pub const RTU_BYTES: usize = 4;
pub const DISCONNECT_REQUEST: [u8; 4] = [0, 0, 0xDE, 0xAD];

/// The fixed part of a request, reply or rejection. It describes the sender's QP.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub struct Header {
    version: U16,
    pub kind: U16,
    _for_datagrams: [u8; 12],
    /// The length of the private data.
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
    /// The sender's QP type, as an `ibv_qp_type`.
    pub service: u8,
    /// The sender's socket address, as a `sockaddr_in`.
    socket: [u8; 28],
    extension: Extension,
}

const _: () = assert!(HEADER_BYTES == 148);

/// Our additions to the header. They occupy the fields for two alternate paths, which stock never
/// reads.
#[repr(C)]
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub struct Extension {
    tag: [u8; 3],
    /// A copy of `Header::kind`. Stock may echo these bytes of a request in its reply, and a
    /// mismatch reveals that.
    kind: u8,
    /// An index into `PATHS`.
    paths: u8,
    pub tos: u8,
    has_offer: u8,
    /// In a reply: 1 if the passive side has chosen the request's `routable_gid`.
    pub is_routable: u8,
    /// The low bits of the qualifier. Listeners of earlier releases refuse a request without them.
    pub qualifier: U32,
    /// The initial PSN of both directions.
    pub first_psn: U32,
    /// In a request: a routable RoCE v2 GID of the sender, or zeros if it has none.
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

    /// The header's extension, or `None` if the sender is stock.
    pub fn extension(&self) -> Option<&Extension> {
        Some(&self.extension).filter(|own| own.tag == TAG && u16::from(own.kind) == self.kind.get())
    }

    /// How many RDMA reads the sender's QP accepts at once. Versions before 7 do not say.
    pub fn responder_resources(&self) -> Option<u8> {
        (self.version.get() >= 7).then_some(self.responder_resources)
    }

    /// The sender's MTU, as an `ibv_mtu`.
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

    /// Serialises the header and `private_data`. A reply or rejection passes the peer's `request`,
    /// whose version decides the padding.
    pub fn encode(mut self, private_data: &[u8], request: Option<&Self>) -> Vec<u8> {
        self.length = (private_data.len() as u16).into();
        [self.as_bytes(), &[0; PADDING][..request.map_or(0, Self::padding)], private_data].concat()
    }

    /// The RTU with which the active side answers this reply.
    pub fn rtu(&self) -> Vec<u8> {
        [self.version.get().to_be_bytes(), RTU.to_be_bytes()].concat()
    }

    fn parse(bytes: &[u8]) -> io::Result<Self> {
        let (header, _) = Self::read_from_prefix(bytes).map_err(|_| ErrorKind::UnexpectedEof)?;
        let limit = match header.extension() {
            Some(_) if header.kind.get() == REPLY => MAX_PRIVATE_DATA,
            Some(_) => LONG_LIMITS.request,
            None => LIMITS.request,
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

/// Reads a header and its private data. `None` until both are complete.
pub fn read(reader: &mut Reader, socket: &Socket) -> io::Result<Option<(Header, Vec<u8>)>> {
    match reader.bytes(socket, size_of::<U16>())? {
        None => return Ok(None),
        Some(version) if version == DAT1_VERSION.to_be_bytes() => {
            return Err(io::Error::other(format!("it is {DAT1_PEER}")));
        }
        Some(_) => {}
    }
    let Some(header) = reader.bytes(socket, HEADER_BYTES)?.map(Header::parse).transpose()? else {
        return Ok(None);
    };
    let length = usize::from(header.length.get());
    let mut end = HEADER_BYTES + header.padding() + length;
    if reader.bytes(socket, end)?.is_none() {
        return Ok(None);
    }
    // When stock retries a connect, it pads its request as versions 6 and 7 do, but still claims
    // version 9. Exactly `PADDING` further bytes on the socket reveal that.
    if header.kind.get() == REQUEST && header.extension().is_none() {
        reader.bytes(socket, end + PADDING + 1).ok();
        end += if reader.collected().len() == end + PADDING { PADDING } else { 0 };
    }
    Ok(Some((header, reader.collected()[end - length..end].to_vec())))
}

#[cfg(test)]
mod tests {
    use super::*;
    use socket2::{Domain, Type};

    /// Builds a request as stock would send it.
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
            message = super::read(&mut reader, &near)?;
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
    fn the_short_request_of_dat_1_2_is_refused_at_once_and_by_name() {
        let error = read(&[&request(2, b"", b"")[..64]]).err().unwrap();
        assert!(error.to_string().contains("DAT 1.2's libdaplscm"), "{error}");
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
