//! Encodes and decodes offers, joins and control messages. All integers are little-endian. See
//! "Messages" in `docs/protocol.md` for the layouts.

use super::MAX_RAILS;
pub use crate::memory::RailKeys;
use crate::transport::{Offer, Remote};
use std::net::{IpAddr, Ipv6Addr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const VERSION: u8 = 1;
pub const MESSAGE_BYTES: usize = 64;

/// A random value from the offer, which a join request must show to name its connection.
pub type Token = [u8; 16];

/// Names a path: the number of its pair of rails, and which attempt on that pair it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathId {
    pub rail_pair: u8,
    pub incarnation: u32,
}

impl PathId {
    pub const FIRST: Self = Self { rail_pair: 0, incarnation: 0 };
}

/// The messages as they are on the wire. No field is aligned, and each flag is a byte that is 0 or
/// 1.
mod layout {
    use super::{MAX_RAILS, Token};
    use zerocopy::{
        FromBytes, Immutable, IntoBytes,
        little_endian::{U16, U32, U64},
    };

    #[derive(FromBytes, IntoBytes, Immutable)]
    #[repr(C)]
    pub struct Path {
        pub rail_pair: u8,
        pub incarnation: U32,
    }

    #[derive(FromBytes, IntoBytes, Immutable)]
    #[repr(C)]
    pub struct Remote {
        pub address: U64,
        pub rkey: U32,
    }

    #[derive(FromBytes, IntoBytes, Immutable)]
    #[repr(C)]
    pub struct Offer {
        pub version: u8,
        pub token: Token,
        pub qualifier: U16,
    }

    #[derive(FromBytes, IntoBytes, Immutable)]
    #[repr(C)]
    pub struct Join {
        pub version: u8,
        pub token: Token,
        pub path: Path,
        pub qp_role: u8,
        pub rail: u8,
        pub probe_address: Remote,
    }

    /// Followed by one `JoinAddress` for each of the `rails`.
    #[derive(FromBytes, IntoBytes, Immutable)]
    #[repr(C)]
    pub struct JoinReply {
        pub version: u8,
        pub probe_address: Remote,
        pub rails: u8,
    }

    #[derive(FromBytes, IntoBytes, Immutable)]
    #[repr(C)]
    pub struct JoinAddress {
        /// An IPv6 address, or an IPv4 address mapped to one.
        pub address: [u8; 16],
        pub qualifier: U16,
    }

    /// The start of each send on a control QP. `kind` says which body follows.
    #[derive(FromBytes, IntoBytes, Immutable)]
    #[repr(C)]
    pub struct Envelope {
        pub version: u8,
        pub acknowledged: U32,
        pub kind: u8,
        pub number: U32,
    }

    /// The values of `Envelope::kind`.
    pub mod kind {
        pub const ACKNOWLEDGEMENT_ONLY: u8 = 0;
        pub const PATH_UP: u8 = 1;
        pub const PATH_LOST: u8 = 2;
        pub const SET_PRIMARY: u8 = 3;
        pub const PRIMARY_READY: u8 = 4;
        pub const RKEY_QUERY: u8 = 5;
        pub const RKEY_REPLY: u8 = 6;
        pub const RKEY_REVOKE: u8 = 7;
        pub const RMR_RKEYS: u8 = 8;
    }

    #[derive(FromBytes, IntoBytes, Immutable)]
    #[repr(C)]
    pub struct PathLost {
        pub path: Path,
        pub receives: U32,
        pub has_position: u8,
        pub position: U64,
    }

    /// The body of `RKEY_REPLY` and `RMR_RKEYS`.
    #[derive(FromBytes, IntoBytes, Immutable)]
    #[repr(C)]
    pub struct Rkeys {
        /// The rkey by which the program knows the region.
        pub rkey: U32,
        pub on_rails: [RailKey; MAX_RAILS],
    }

    #[derive(FromBytes, IntoBytes, Immutable)]
    #[repr(C)]
    pub struct RailKey {
        pub is_present: u8,
        pub rkey: U32,
    }

    /// The body of `RKEY_QUERY` and `RKEY_REVOKE`.
    pub type Rkey = U32;
}

impl layout::Path {
    fn new(path: PathId) -> Self {
        Self { rail_pair: path.rail_pair, incarnation: path.incarnation.into() }
    }

    fn decode(self) -> Option<PathId> {
        Some(PathId { rail_pair: rail_index(self.rail_pair)?, incarnation: self.incarnation.get() })
    }
}

impl layout::Remote {
    fn new(remote: Remote) -> Self {
        Self { address: remote.address.into(), rkey: remote.key.into() }
    }

    fn decode(self) -> Remote {
        Remote { address: self.address.get(), key: self.rkey.get() }
    }
}

impl layout::Rkeys {
    fn new(rkey: u32, keys: RailKeys) -> Self {
        let on_rails = keys.map(|key| layout::RailKey {
            is_present: key.is_some().into(),
            rkey: key.unwrap_or(0).into(),
        });
        Self { rkey: rkey.into(), on_rails }
    }

    fn decode(self, message: fn(u32, RailKeys) -> Message) -> Message {
        let keys = self.on_rails.map(|key| (key.is_present != 0).then_some(key.rkey.get()));
        message(self.rkey.get(), keys)
    }
}

/// `None` if the peer has named a rail, or a pair of rails, that cannot exist.
fn rail_index(index: u8) -> Option<u8> {
    (usize::from(index) < MAX_RAILS).then_some(index)
}

/// Takes a `T` from the front of `bytes`. `None` if they are too few.
fn take<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
    let (value, rest) = T::read_from_prefix(bytes).ok()?;
    *bytes = rest;
    Some(value)
}

/// Takes the start of a message, whose first byte is the version. `None` for any other version.
fn take_versioned<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
    if bytes.first() == Some(&VERSION) { take(bytes) } else { None }
}

/// `head`, then `body`, then zeros up to `N` bytes.
fn padded<const N: usize, Head: IntoBytes + Immutable, Body: IntoBytes + Immutable>(
    head: Head,
    body: Body,
) -> [u8; N] {
    const { assert!(size_of::<Head>() + size_of::<Body>() <= N) };
    let mut bytes = [0; N];
    let (start, rest) = bytes.split_at_mut(size_of::<Head>());
    start.copy_from_slice(head.as_bytes());
    rest[..size_of::<Body>()].copy_from_slice(body.as_bytes());
    bytes
}

/// Encodes an offer: the token, and the qualifier at which the passive side listens for joins.
pub fn encode_offer(token: Token, qualifier: u16) -> Offer {
    padded(layout::Offer { version: VERSION, token, qualifier: qualifier.into() }, ())
}

pub fn decode_offer(offer: &Offer) -> Option<(Token, u16)> {
    let offer: layout::Offer = take_versioned(&mut &offer[..])?;
    Some((offer.token, offer.qualifier.get()))
}

/// A path has two QPs, so that control messages never wait behind data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpRole {
    Data,
    Control,
}

/// A join request, which travels as the private data of a connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Join {
    pub token: Token,
    pub path: PathId,
    pub qp_role: QpRole,
    /// The number of the active side's rail.
    pub rail: u8,
    /// The byte that the passive side's placement reads fetch.
    pub probe_address: Remote,
}

impl Join {
    pub fn encode(&self) -> Vec<u8> {
        let join = layout::Join {
            version: VERSION,
            token: self.token,
            path: layout::Path::new(self.path),
            qp_role: self.qp_role as u8,
            rail: self.rail,
            probe_address: layout::Remote::new(self.probe_address),
        };
        join.as_bytes().to_vec()
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let join: layout::Join = take_versioned(&mut bytes)?;
        Some(Self {
            token: join.token,
            path: join.path.decode()?,
            qp_role: *[QpRole::Data, QpRole::Control].get(usize::from(join.qp_role))?,
            rail: rail_index(join.rail)?,
            probe_address: join.probe_address.decode(),
        })
    }
}

/// Where a rail listens for joins. The qualifier is 0 if it does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JoinAddress {
    pub address: IpAddr,
    pub qualifier: u16,
}

/// A join reply, which travels as the private data of the accept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JoinReply {
    pub probe_address: Remote,
    pub join_addresses: Vec<JoinAddress>,
}

impl JoinReply {
    pub fn encode(&self) -> Vec<u8> {
        let reply = layout::JoinReply {
            version: VERSION,
            probe_address: layout::Remote::new(self.probe_address),
            rails: self.join_addresses.len() as u8,
        };
        let mut bytes = reply.as_bytes().to_vec();
        for &JoinAddress { address, qualifier } in &self.join_addresses {
            let address = match address {
                IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
                IpAddr::V6(address) => address.octets(),
            };
            bytes.extend(layout::JoinAddress { address, qualifier: qualifier.into() }.as_bytes());
        }
        bytes
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let reply: layout::JoinReply = take_versioned(&mut bytes)?;
        let mut join_addresses = Vec::new();
        for _ in 0..usize::from(reply.rails).min(MAX_RAILS) {
            let layout::JoinAddress { address, qualifier } = take(&mut bytes)?;
            let address = Ipv6Addr::from(address).to_canonical();
            join_addresses.push(JoinAddress { address, qualifier: qualifier.get() });
        }
        Some(Self { probe_address: reply.probe_address.decode(), join_addresses })
    }
}

/// How much of the peer's work was executed on a path that has been quiesced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    /// The data QP's `rq_psn`, or its equivalent on TCP. `None` if the device cannot be trusted to
    /// tell.
    pub position: Option<u64>,
    /// How many receives have completed on the path.
    pub receives: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// The active side has connected both QPs of the path.
    PathUp(PathId),
    /// The sender has quiesced the path.
    PathLost(PathId, Report),
    /// The active side has moved its receives to the path, and asks the passive side to do the
    /// same.
    SetPrimary(PathId),
    /// The passive side has moved its receives to the path.
    PrimaryReady(PathId),
    /// Asks for the rkey on each rail of the region that has this rkey on rail 0.
    RkeyQuery(u32),
    /// Answers a query. The list is empty if the PZ has no such region.
    RkeyReply(u32, RailKeys),
    /// The region has been freed, and its rkeys must be forgotten.
    RkeyRevoke(u32),
    /// The alias rkey by which the program knows an RMR, and its real rkey on each rail.
    RmrRkeys(u32, RailKeys),
}

/// One send on a control QP: how many of the peer's messages have been acted on, and at most one
/// message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub acknowledged: u32,
    pub content: Option<(u32, Message)>,
}

impl Envelope {
    pub fn encode(&self) -> [u8; MESSAGE_BYTES] {
        use layout::{Path, Rkey, Rkeys, kind::*};
        let head = |kind| layout::Envelope {
            version: VERSION,
            acknowledged: self.acknowledged.into(),
            kind,
            number: self.content.map_or(0, |(number, _)| number).into(),
        };
        let Some((_, message)) = self.content else {
            return padded(head(ACKNOWLEDGEMENT_ONLY), ());
        };
        match message {
            Message::PathUp(path) => padded(head(PATH_UP), Path::new(path)),
            Message::PathLost(path, Report { position, receives }) => {
                let body = layout::PathLost {
                    path: Path::new(path),
                    receives: receives.into(),
                    has_position: position.is_some().into(),
                    position: position.unwrap_or(0).into(),
                };
                padded(head(PATH_LOST), body)
            }
            Message::SetPrimary(path) => padded(head(SET_PRIMARY), Path::new(path)),
            Message::PrimaryReady(path) => padded(head(PRIMARY_READY), Path::new(path)),
            Message::RkeyQuery(rkey) => padded(head(RKEY_QUERY), Rkey::new(rkey)),
            Message::RkeyReply(rkey, keys) => padded(head(RKEY_REPLY), Rkeys::new(rkey, keys)),
            Message::RkeyRevoke(rkey) => padded(head(RKEY_REVOKE), Rkey::new(rkey)),
            Message::RmrRkeys(rkey, keys) => padded(head(RMR_RKEYS), Rkeys::new(rkey, keys)),
        }
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        use layout::{Path, Rkey, Rkeys, kind::*};
        let head: layout::Envelope = take_versioned(&mut bytes)?;
        let acknowledged = head.acknowledged.get();
        let body = &mut bytes;
        let message = match head.kind {
            ACKNOWLEDGEMENT_ONLY => return Some(Self { acknowledged, content: None }),
            PATH_UP => Message::PathUp(take::<Path>(body)?.decode()?),
            PATH_LOST => {
                let lost: layout::PathLost = take(body)?;
                let report = Report {
                    position: (lost.has_position != 0).then_some(lost.position.get()),
                    receives: lost.receives.get(),
                };
                Message::PathLost(lost.path.decode()?, report)
            }
            SET_PRIMARY => Message::SetPrimary(take::<Path>(body)?.decode()?),
            PRIMARY_READY => Message::PrimaryReady(take::<Path>(body)?.decode()?),
            RKEY_QUERY => Message::RkeyQuery(take::<Rkey>(body)?.get()),
            RKEY_REPLY => take::<Rkeys>(body)?.decode(Message::RkeyReply),
            RKEY_REVOKE => Message::RkeyRevoke(take::<Rkey>(body)?.get()),
            RMR_RKEYS => take::<Rkeys>(body)?.decode(Message::RmrRkeys),
            _ => return None,
        };
        Some(Self { acknowledged, content: Some((head.number.get(), message)) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOKEN: Token = *b"0123456789abcdef";
    const PATH: PathId = PathId { rail_pair: 7, incarnation: 0x1413_1211 };
    const PROBE: Remote = Remote { address: 0x2827_2625_2423_2221, key: 0x3433_3231 };

    fn hex(text: &str) -> Vec<u8> {
        let digits = text.replace(' ', "");
        let byte = |start| u8::from_str_radix(&digits[start..start + 2], 16).unwrap();
        (0..digits.len()).step_by(2).map(byte).collect()
    }

    fn padded(bytes: &[u8], length: usize) -> Vec<u8> {
        [bytes, &vec![0; length - bytes.len()]].concat()
    }

    fn with_byte(bytes: &[u8], offset: usize, value: u8) -> Vec<u8> {
        let mut changed = bytes.to_vec();
        changed[offset] = value;
        changed
    }

    /// Checks that `bytes` decode to `value` with or without padding, and not at all when they are
    /// cut short or have another version.
    fn check_decoding<T: PartialEq + std::fmt::Debug>(
        bytes: &[u8],
        value: T,
        decode: fn(&[u8]) -> Option<T>,
    ) {
        assert_eq!(decode(bytes).as_ref(), Some(&value));
        assert_eq!(decode(&padded(bytes, 196)), Some(value));
        assert_eq!(decode(&with_byte(bytes, 0, 2)), None);
        for length in 0..bytes.len() {
            assert_eq!(decode(&bytes[..length]), None, "{length} bytes");
        }
    }

    #[test]
    fn an_offer_has_the_released_layout() {
        let mut offer = encode_offer(TOKEN, 0x4241);
        assert_eq!(offer[..], hex("01 30313233343536373839616263646566 4142 0000000000"));
        assert_eq!(decode_offer(&offer), Some((TOKEN, 0x4241)));
        offer[0] = 2;
        assert_eq!(decode_offer(&offer), None);
    }

    #[test]
    fn a_join_has_the_released_layout() {
        let join = Join {
            token: TOKEN,
            path: PATH,
            qp_role: QpRole::Control,
            rail: 5,
            probe_address: PROBE,
        };
        let bytes =
            hex("01 30313233343536373839616263646566 07 11121314 01 05 2122232425262728 31323334");
        assert_eq!(join.encode(), bytes);
        assert_eq!(Join { qp_role: QpRole::Data, ..join }.encode(), with_byte(&bytes, 22, 0));
        check_decoding(&bytes, join, Join::decode);
        // A rail pair, a role and a rail that are each out of range.
        for (offset, value) in [(17, 8), (22, 2), (23, 8)] {
            assert_eq!(Join::decode(&with_byte(&bytes, offset, value)), None);
        }
    }

    #[test]
    fn a_join_reply_has_the_released_layout() {
        let listening =
            |ip: &str, qualifier| JoinAddress { address: ip.parse().unwrap(), qualifier };
        let reply = JoinReply {
            probe_address: PROBE,
            join_addresses: vec![listening("192.0.2.1", 0x4241), listening("2001:db8::2", 0)],
        };
        let bytes = hex("01 2122232425262728 31323334 02 \
                         00000000000000000000ffffc0000201 4142 \
                         20010db8000000000000000000000002 0000");
        assert_eq!(reply.encode(), bytes);
        check_decoding(&bytes, reply, JoinReply::decode);
        let too_many = JoinReply::decode(&padded(&with_byte(&bytes, 13, 255), 196)).unwrap();
        assert_eq!(too_many.join_addresses.len(), MAX_RAILS);
    }

    #[test]
    fn each_control_message_has_the_released_layout() {
        let keys = [Some(0x6463_6261), None, Some(0), None, None, None, None, Some(9)];
        let key_list = "0161626364 0000000000 0100000000 0000000000 \
                        0000000000 0000000000 0000000000 0109000000";
        let lost = |position| Message::PathLost(PATH, Report { position, receives: 0x7473_7271 });
        let key = 0x5453_5251;
        for (message, kind, body) in [
            (Message::PathUp(PATH), 1, "07 11121314"),
            (lost(Some(0x8887_8685_8483_8281)), 2, "07 11121314 71727374 01 8182838485868788"),
            (lost(None), 2, "07 11121314 71727374 00 0000000000000000"),
            (Message::SetPrimary(PATH), 3, "07 11121314"),
            (Message::PrimaryReady(PATH), 4, "07 11121314"),
            (Message::RkeyQuery(key), 5, "51525354"),
            (Message::RkeyReply(key, keys), 6, &format!("51525354 {key_list}")),
            (Message::RkeyRevoke(key), 7, "51525354"),
            (Message::RmrRkeys(key, keys), 8, &format!("51525354 {key_list}")),
        ] {
            let envelope =
                Envelope { acknowledged: 0xa4a3_a2a1, content: Some((0xb4b3_b2b1, message)) };
            let bytes = hex(&format!("01 a1a2a3a4 {kind:02x} b1b2b3b4 {body}"));
            assert_eq!(envelope.encode()[..], padded(&bytes, MESSAGE_BYTES), "{message:?}");
            check_decoding(&bytes, envelope, Envelope::decode);
            assert_eq!(Envelope::decode(&with_byte(&bytes, 5, 9)), None);
            if kind <= 4 {
                assert_eq!(Envelope::decode(&with_byte(&bytes, 10, 8)), None, "rail pair 8");
            }
        }
    }

    #[test]
    fn a_bare_acknowledgement_has_the_released_layout() {
        let envelope = Envelope { acknowledged: 0xa4a3_a2a1, content: None };
        let bytes = hex("01 a1a2a3a4 00 00000000");
        assert_eq!(envelope.encode()[..], padded(&bytes, MESSAGE_BYTES));
        check_decoding(&bytes, envelope, Envelope::decode);
    }
}
