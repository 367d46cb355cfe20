//! Encodes and decodes offers, joins and control messages. All integers are little-endian. See
//! "Messages" in `docs/protocol.md` for the layouts.

mod layout;
#[cfg(test)]
mod tests;

use super::MAX_RAILS;
pub use crate::memory::RailKeys;
use crate::transport::{Offer, PathTraits, Remote};
use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    time::Duration,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const VERSION: u8 = 1;
pub const MESSAGE_BYTES: usize = 64;
/// The private data with which a join is rejected if its connection has been given up. Any other
/// reject has none.
pub const BROKEN_REJECT: [u8; 2] = [VERSION, layout::kind::BROKEN];
/// The private data with which a prompt is rejected once it has reached its connection.
pub const PROMPT_ANSWER: [u8; 2] = [VERSION, layout::kind::NEED_PATHS];

/// A random value from the offer, which a join request must show to name its connection.
pub type Token = [u8; 16];

/// The token that a prompt shows. It differs from the offer's, since both ends may be on one IA.
pub fn prompt_token(token: Token) -> Token {
    token.map(|byte| !byte)
}

bitflags::bitflags! {
    /// The extensions of version 1 that a side has. An earlier release sends none, and breaks the
    /// connection at a message of an extension.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Features: u16 {
        /// `PathInfo`, `Suspect`, `Quiet`, `Hold`, `Prefer` and `AtomicAnswer`: both sides agree
        /// before a working data QP is quiesced.
        const DRAINS = 1;
        /// The probe address names `PROBE_BYTES` that the peer may read and write.
        const TRIALS = 2;
        /// `Rail` and `RailReopened`.
        const RAIL_UPDATES = 4;
        /// `Broken`.
        const BREAK_NOTICE = 8;
        /// `NeedPaths`, `ReleasePaths`, `Suspend` and prompts. A side sets it only if this connection may be lazy.
        const LAZY_PATHS = 16;
        /// `Spread`.
        const SPREADING = 32;
        /// `PathInfo::lacks_receives` is heeded.
        const SHARED_RECEIVES = 64;
        /// `Standby`.
        const STANDBY_RAILS = 128;
    }
}

/// Names a path: the number of its pair of rails, and which attempt on that pair it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PathId {
    pub rail_pair: u8,
    pub incarnation: u32,
}

impl PathId {
    pub const FIRST: Self = Self { rail_pair: 0, incarnation: 0 };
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

fn encode_ip(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

fn decode_ip(octets: [u8; 16]) -> IpAddr {
    Ipv6Addr::from(octets).to_canonical()
}

pub fn low_bits(address: IpAddr) -> u32 {
    u128::from_be_bytes(encode_ip(address)) as u32
}

impl layout::JoinAddress {
    fn new(JoinAddress { address, qualifier }: JoinAddress) -> Self {
        Self { address: encode_ip(address), qualifier: qualifier.into() }
    }

    fn decode(self) -> JoinAddress {
        JoinAddress { address: decode_ip(self.address), qualifier: self.qualifier.get() }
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

/// What the passive side's offer says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub token: Token,
    /// The qualifier at which the passive side listens for joins, on the rail of the request.
    pub qualifier: u16,
    pub features: Features,
}

impl Terms {
    pub fn encode(self) -> Offer {
        let offer = layout::Offer {
            version: VERSION,
            token: self.token,
            qualifier: self.qualifier.into(),
            features: self.features.bits().into(),
        };
        padded(offer, ())
    }

    pub fn decode(offer: &Offer) -> Option<Self> {
        let offer: layout::Offer = take_versioned(&mut &offer[..])?;
        let features = Features::from_bits_truncate(offer.features.get());
        Some(Self { token: offer.token, qualifier: offer.qualifier.get(), features })
    }
}

/// Asks an alternate listener whether it serves an IA's service point, which the active side cannot
/// reach on rail 0. It travels as the private data of a connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Locate {
    pub address: IpAddr,
    pub qualifier: u64,
    /// Where the request on rail 0 has come from. The port is 0 if none was sent.
    pub source: SocketAddr,
    /// How long ago that connect began.
    pub age: Duration,
    /// The active side has abandoned that request, and this one is to get its accept or reject. If
    /// not, this one is rejected with `Located`.
    pub wants_answer: bool,
    /// The `low_bits` of the address from which this is sent, which show the peer a NAT.
    pub sender: u32,
}

impl Locate {
    pub fn encode(&self) -> Vec<u8> {
        let source = JoinAddress { address: self.source.ip(), qualifier: self.source.port() };
        let locate = layout::Locate {
            version: VERSION,
            address: encode_ip(self.address),
            qualifier: self.qualifier.into(),
            source: layout::JoinAddress::new(source),
            age_in_ms: u32::try_from(self.age.as_millis()).unwrap_or(u32::MAX).into(),
            wants_answer: self.wants_answer.into(),
            sender: self.sender.into(),
        };
        locate.as_bytes().to_vec()
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let locate: layout::Locate = take_versioned(&mut bytes)?;
        let source = locate.source.decode();
        Some(Self {
            address: decode_ip(locate.address),
            qualifier: locate.qualifier.get(),
            source: (source.address, source.qualifier).into(),
            age: Duration::from_millis(locate.age_in_ms.get().into()),
            wants_answer: locate.wants_answer != 0,
            sender: locate.sender.get(),
        })
    }
}

/// What has become of the request on rail 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestStatus {
    /// It has not arrived, and will be dropped should it still come.
    Missing,
    /// The program has it, or has only just answered it.
    Pending,
    /// Its accept or reject should have arrived by now.
    Answered,
}

/// The answer of the listener that a `Locate` has asked for, in the private data of its reject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Located {
    /// The number of the passive side's rail.
    pub rail: u8,
    pub status: RequestStatus,
}

impl Located {
    pub fn encode(self) -> Vec<u8> {
        let Self { rail, status } = self;
        layout::Located { version: VERSION, rail, status: status as u8 }.as_bytes().into()
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        use RequestStatus::*;
        let located: layout::Located = take_versioned(&mut bytes)?;
        let status = *[Missing, Pending, Answered].get(usize::from(located.status))?;
        Some(Self { rail: rail_index(located.rail)?, status })
    }
}

/// A path has two QPs, so that control messages never wait behind data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpRole {
    Data,
    Control,
    /// The passive side asks for joins. The QP only carries the request.
    Prompt,
    /// The same, only to find out whether prompts get through.
    TestPrompt,
}

/// A join request, which travels as the private data of a connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Join {
    pub token: Token,
    pub path: PathId,
    pub qp_role: QpRole,
    /// The number of the active side's rail.
    pub rail: u8,
    /// What the passive side's placement reads and trials use.
    pub probe_address: Remote,
    pub features: Features,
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
        [join.as_bytes(), &self.features.bits().to_le_bytes()].concat()
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let join: layout::Join = take_versioned(&mut bytes)?;
        Some(Self {
            token: join.token,
            path: join.path.decode()?,
            qp_role: *[QpRole::Data, QpRole::Control, QpRole::Prompt, QpRole::TestPrompt]
                .get(usize::from(join.qp_role))?,
            rail: rail_index(join.rail)?,
            probe_address: join.probe_address.decode(),
            features: Features::from_bits_truncate(take(&mut bytes).map_or(0, u16::from_le_bytes)),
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
        for &join_address in &self.join_addresses {
            bytes.extend(layout::JoinAddress::new(join_address).as_bytes());
        }
        bytes
    }

    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        let reply: layout::JoinReply = take_versioned(&mut bytes)?;
        let mut join_addresses = Vec::new();
        for _ in 0..usize::from(reply.rails).min(MAX_RAILS) {
            join_addresses.push(take::<layout::JoinAddress>(&mut bytes)?.decode());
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

/// What one side's end of a path can do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PathInfo {
    pub traits: PathTraits,
    /// Its atomics are atomic towards those of rail 0.
    pub takes_atomics: bool,
    /// The speed of its link in Mbit/s, or 0 if that is unknown.
    pub megabits: u32,
    /// It is on another device than the endpoint's SRQ, so the path cannot be the primary one.
    pub lacks_receives: bool,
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
    PathInfo(PathId, PathInfo),
    /// The sender takes the path to have failed, but goes on using it until this is acknowledged.
    Suspect(PathId),
    /// The sender posts nothing more to the path, and can recover all that it has posted. The
    /// answer is `PathLost` or `Hold`. A planned drain is of a path that works.
    Quiet {
        path: PathId,
        is_planned: bool,
    },
    /// The sender cannot give the path up now, so it stays in use.
    Hold(PathId),
    /// The primary path should be on this pair of rails. If it is needed, some of the sender's work
    /// can take no other.
    Prefer {
        rail_pair: u8,
        is_needed: bool,
    },
    /// The old value that one of the latest atomics on the path has found. These precede
    /// `PathLost`, oldest first.
    AtomicAnswer(PathId, u64),
    /// The sender has given up the connection, and is about to close its data QPs.
    Broken,
    /// One of the sender's rails is new, has returned, or has another address. A qualifier of 0
    /// from the passive side withdraws it.
    Rail(u8, JoinAddress),
    /// This rail of the sender's is on a new device, so the rkeys that were given for it are void.
    RailReopened(u8),
    /// One of the sender's rails is withdrawn, but works, and has this listener for when no other does.
    Standby(u8, JoinAddress),
    /// The sender needs all paths of a lazy connection. If that is for good, it is lazy no longer.
    NeedPaths {
        is_for_good: bool,
    },
    /// The active side has long needed only the primary path. The passive side may answer `NeedPaths`.
    ReleasePaths,
    /// The sender has forgotten all rkeys, and agrees to close the control QP of this path. The
    /// active side asks, and closes it at the answer.
    Suspend(PathId),
    /// The active side has chosen this pair of rails as the default for the primary path.
    Spread(u8),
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
            Message::PathInfo(
                path,
                PathInfo { traits, takes_atomics, megabits, lacks_receives },
            ) => {
                let body = layout::PathInfo {
                    path: Path::new(path),
                    can_report: traits.can_report.into(),
                    keeps_answers: traits.keeps_answers.into(),
                    takes_atomics: takes_atomics.into(),
                    megabits: megabits.into(),
                    lacks_receives: lacks_receives.into(),
                    loses_cut_receives: traits.loses_cut_receives.into(),
                };
                padded(head(PATH_INFO), body)
            }
            Message::Quiet { path, is_planned } => {
                let body = layout::Quiet { path: Path::new(path), is_planned: is_planned.into() };
                padded(head(QUIET), body)
            }
            Message::Suspect(path) => padded(head(SUSPECT), Path::new(path)),
            Message::Hold(path) => padded(head(HOLD), Path::new(path)),
            Message::Prefer { rail_pair, is_needed } => {
                padded(head(PREFER), layout::Prefer { rail_pair, is_needed: is_needed.into() })
            }
            Message::AtomicAnswer(path, value) => {
                let body = layout::AtomicAnswer { path: Path::new(path), value: value.into() };
                padded(head(ATOMIC_ANSWER), body)
            }
            Message::Broken => padded(head(BROKEN), ()),
            Message::NeedPaths { is_for_good } => padded(head(NEED_PATHS), u8::from(is_for_good)),
            Message::ReleasePaths => padded(head(RELEASE_PATHS), ()),
            Message::Suspend(path) => padded(head(SUSPEND), Path::new(path)),
            Message::Spread(rail_pair) => padded(head(SPREAD), rail_pair),
            Message::RailReopened(rail) => padded(head(RAIL_REOPENED), rail),
            Message::Rail(rail, to) | Message::Standby(rail, to) => padded(
                head(if matches!(message, Message::Rail(..)) { RAIL } else { STANDBY }),
                layout::Rail { rail, join_address: layout::JoinAddress::new(to) },
            ),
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
            PATH_INFO => {
                let info: layout::PathInfo = take(body)?;
                let traits = PathTraits {
                    can_report: info.can_report != 0,
                    keeps_answers: info.keeps_answers != 0,
                    loses_cut_receives: info.loses_cut_receives != 0,
                };
                let decoded = PathInfo {
                    traits,
                    takes_atomics: info.takes_atomics != 0,
                    megabits: info.megabits.get(),
                    lacks_receives: info.lacks_receives != 0,
                };
                Message::PathInfo(info.path.decode()?, decoded)
            }
            QUIET => {
                let quiet: layout::Quiet = take(body)?;
                Message::Quiet { path: quiet.path.decode()?, is_planned: quiet.is_planned != 0 }
            }
            SUSPECT => Message::Suspect(take::<Path>(body)?.decode()?),
            HOLD => Message::Hold(take::<Path>(body)?.decode()?),
            PREFER => {
                let layout::Prefer { rail_pair, is_needed } = take(body)?;
                Message::Prefer { rail_pair: rail_index(rail_pair)?, is_needed: is_needed != 0 }
            }
            ATOMIC_ANSWER => {
                let answer: layout::AtomicAnswer = take(body)?;
                Message::AtomicAnswer(answer.path.decode()?, answer.value.get())
            }
            BROKEN => Message::Broken,
            NEED_PATHS => Message::NeedPaths { is_for_good: take::<u8>(body)? != 0 },
            RELEASE_PATHS => Message::ReleasePaths,
            SUSPEND => Message::Suspend(take::<Path>(body)?.decode()?),
            SPREAD => Message::Spread(rail_index(take(body)?)?),
            RAIL_REOPENED => Message::RailReopened(rail_index(take(body)?)?),
            RAIL | STANDBY => {
                let rail: layout::Rail = take(body)?;
                let message = if head.kind == RAIL { Message::Rail } else { Message::Standby };
                message(rail_index(rail.rail)?, rail.join_address.decode())
            }
            _ => return None,
        };
        Some(Self { acknowledged, content: Some((head.number.get(), message)) })
    }
}
