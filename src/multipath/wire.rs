//! Encodes and decodes offers, joins and control messages. All integers are little-endian. See
//! "Messages" in `docs/protocol.md` for the layouts.

use super::MAX_RAILS;
pub use crate::memory::RailKeys;
use crate::transport::{Offer, Remote};
use std::net::{IpAddr, Ipv6Addr};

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

#[derive(Default)]
struct Writer(Vec<u8>);

impl Writer {
    fn put(mut self, bytes: impl AsRef<[u8]>) -> Self {
        self.0.extend(bytes.as_ref());
        self
    }

    fn path(self, path: PathId) -> Self {
        self.put([path.rail_pair]).put(path.incarnation.to_le_bytes())
    }

    fn remote(self, remote: Remote) -> Self {
        self.put(remote.address.to_le_bytes()).put(remote.key.to_le_bytes())
    }

    fn keys(self, keys: RailKeys) -> Self {
        keys.iter().fold(self, |writer, key| {
            writer.put([key.is_some().into()]).put(key.unwrap_or(0).to_le_bytes())
        })
    }

    fn padded<const N: usize>(self) -> [u8; N] {
        std::array::from_fn(|index| self.0.get(index).copied().unwrap_or(0))
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    /// Checks and skips the version byte. `None` for any other version.
    fn new(bytes: &'a [u8]) -> Option<Self> {
        bytes.strip_prefix(&[VERSION]).map(Self)
    }

    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (head, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*head)
    }

    fn byte(&mut self) -> Option<u8> {
        self.take().map(u8::from_le_bytes)
    }

    fn index(&mut self) -> Option<u8> {
        self.byte().filter(|&index| usize::from(index) < MAX_RAILS)
    }

    fn u32(&mut self) -> Option<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn path(&mut self) -> Option<PathId> {
        Some(PathId { rail_pair: self.index()?, incarnation: self.u32()? })
    }

    fn keys(&mut self) -> Option<RailKeys> {
        let mut keys = RailKeys::default();
        for key in &mut keys {
            *key = (self.byte()? != 0).then_some(self.u32()?);
        }
        Some(keys)
    }

    fn remote(&mut self) -> Option<Remote> {
        Some(Remote { address: u64::from_le_bytes(self.take()?), key: self.u32()? })
    }
}

fn versioned() -> Writer {
    Writer::default().put([VERSION])
}

/// Encodes an offer: the token, and the qualifier at which the passive side listens for joins.
pub fn encode_offer(token: Token, qualifier: u16) -> Offer {
    versioned().put(token).put(qualifier.to_le_bytes()).padded()
}

pub fn decode_offer(offer: &Offer) -> Option<(Token, u16)> {
    let mut reader = Reader::new(offer)?;
    Some((reader.take()?, u16::from_le_bytes(reader.take()?)))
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
        versioned()
            .put(self.token)
            .path(self.path)
            .put([self.qp_role as u8, self.rail])
            .remote(self.probe_address)
            .0
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader::new(bytes)?;
        let token = reader.take()?;
        let path = reader.path()?;
        let qp_role = *[QpRole::Data, QpRole::Control].get(usize::from(reader.byte()?))?;
        Some(Self { token, path, qp_role, rail: reader.index()?, probe_address: reader.remote()? })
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
        let start = versioned().remote(self.probe_address).put([self.join_addresses.len() as u8]);
        let add = |writer: Writer, join_address: &JoinAddress| {
            let address = match join_address.address {
                IpAddr::V4(address) => address.to_ipv6_mapped(),
                IpAddr::V6(address) => address,
            };
            writer.put(address.octets()).put(join_address.qualifier.to_le_bytes())
        };
        self.join_addresses.iter().fold(start, add).0
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader::new(bytes)?;
        let probe_address = reader.remote()?;
        let count = usize::from(reader.byte()?);
        let join_address = |_| {
            let address = Ipv6Addr::from(reader.take::<16>()?).to_canonical();
            Some(JoinAddress { address, qualifier: u16::from_le_bytes(reader.take()?) })
        };
        Some(Self {
            probe_address,
            join_addresses: (0..count.min(MAX_RAILS)).map(join_address).collect::<Option<_>>()?,
        })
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
        let writer = versioned().put(self.acknowledged.to_le_bytes());
        let Some((number, message)) = self.content else { return writer.padded() };
        let start = |kind: u8| writer.put([kind]).put(number.to_le_bytes());
        match message {
            Message::PathUp(path) => start(1).path(path),
            Message::PathLost(path, Report { position, receives }) => start(2)
                .path(path)
                .put(receives.to_le_bytes())
                .put([position.is_some().into()])
                .put(position.unwrap_or(0).to_le_bytes()),
            Message::SetPrimary(path) => start(3).path(path),
            Message::PrimaryReady(path) => start(4).path(path),
            Message::RkeyQuery(key) => start(5).put(key.to_le_bytes()),
            Message::RkeyReply(key, keys) => start(6).put(key.to_le_bytes()).keys(keys),
            Message::RmrRkeys(key, keys) => start(8).put(key.to_le_bytes()).keys(keys),
            Message::RkeyRevoke(key) => start(7).put(key.to_le_bytes()),
        }
        .padded()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader::new(bytes)?;
        let acknowledged = reader.u32()?;
        let kind = reader.byte()?;
        let number = reader.u32()?;
        let message = match kind {
            0 => return Some(Self { acknowledged, content: None }),
            1 => Message::PathUp(reader.path()?),
            2 => {
                let path = reader.path()?;
                let receives = reader.u32()?;
                let is_known = reader.byte()? != 0;
                let position = is_known.then_some(u64::from_le_bytes(reader.take()?));
                Message::PathLost(path, Report { position, receives })
            }
            3 => Message::SetPrimary(reader.path()?),
            4 => Message::PrimaryReady(reader.path()?),
            5 => Message::RkeyQuery(reader.u32()?),
            6 => Message::RkeyReply(reader.u32()?, reader.keys()?),
            7 => Message::RkeyRevoke(reader.u32()?),
            8 => Message::RmrRkeys(reader.u32()?, reader.keys()?),
            _ => return None,
        };
        Some(Self { acknowledged, content: Some((number, message)) })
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
