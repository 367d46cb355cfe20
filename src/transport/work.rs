//! What is posted to a connection, and what comes back.

/// A range of local memory with its key, laid out as both `DAT_LMR_TRIPLET` and `ibv_sge`,
/// so that a program's list reaches the driver uncopied. Safe code cannot make one up.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sge {
    pub(super) address: u64,
    pub(super) length: u32,
    pub(super) key: u32,
}

impl Sge {
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn made_up(address: u64, length: u32, key: u32) -> Self {
        Self { address, length, key }
    }

    pub fn key(self) -> u32 {
        self.key
    }

    pub fn length(self) -> u32 {
        self.length
    }

    pub fn addresses(self) -> std::ops::Range<u64> {
        self.address..self.address.saturating_add(self.length.into())
    }

    pub fn with_key(self, key: u32) -> Self {
        Self { key, ..self }
    }

    /// As much of `length` bytes from `offset` as lies inside the segment.
    pub fn part(self, offset: u32, length: u32) -> Self {
        let offset = offset.min(self.length);
        let address = self.address.wrapping_add(offset.into());
        Self { address, length: length.min(self.length - offset), key: self.key }
    }
}

/// A copy of a posted list. The usual sizes need no allocation.
pub type SgeList = smallvec::SmallVec<[Sge; 4]>;

#[inline]
pub fn copy_of(segments: &[Sge]) -> SgeList {
    match *segments {
        [only] => SgeList::from_buf_and_len([only; 4], 1),
        _ => SgeList::from_slice(segments),
    }
}

/// The bytes in all of `segments`, or `None` if one message cannot hold them.
#[inline]
pub fn total_length(segments: &[Sge]) -> Option<u32> {
    match segments {
        [only] => Some(only.length),
        _ => segments.iter().try_fold(0_u32, |total, segment| total.checked_add(segment.length)),
    }
}

/// Memory that its owner has handed over for registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    address: u64,
    length: u64,
}

impl Memory {
    #[cfg(test)]
    pub const NOTHING: Self = Self { address: 0, length: 0 };

    /// # Safety
    /// The owner must allow the range to be read and written, at any time, until the regions
    /// made from it are dropped. A range that is not mapped is refused, and does no harm.
    pub unsafe fn new(address: u64, length: u64) -> Self {
        Self { address, length }
    }

    pub fn address(self) -> u64 {
        self.address
    }

    pub fn length(self) -> u64 {
        self.length
    }

    #[inline]
    pub fn holds(self, segment: Sge) -> bool {
        self.part(segment.address, segment.length.into()).is_some()
    }

    /// `None` unless all of that range lies inside it.
    #[inline]
    pub fn part(self, address: u64, length: u64) -> Option<Self> {
        let room = self.length.checked_sub(address.checked_sub(self.address)?)?;
        (length <= room).then_some(Self { address, length })
    }
}

/// What a region allows besides local reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Access {
    pub local_write: bool,
    pub remote_read: bool,
    pub remote_write: bool,
    pub remote_atomic: bool,
}

impl Access {
    /// What peers may write, the adapter may write too: verbs insists on it.
    pub fn is_written(self) -> bool {
        self.local_write || self.remote_write || self.remote_atomic
    }
}

/// A place in the peer's memory; for a datagram, an address handle and a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send,
    SendImmediate(u32),
    /// Closes the peer's window with this key.
    SendInvalidate(u32),
    Datagram,
    Write,
    WriteImmediate(u32),
    Read,
    FetchAdd(u64),
    CompareSwap {
        compare: u64,
        swap: u64,
    },
    /// Has the window with this key take effect, if there is one. It has no bytes.
    Bind(Option<u32>),
}

impl Operation {
    #[inline]
    pub fn is_send(self) -> bool {
        matches!(self, Self::Send | Self::SendImmediate(_) | Self::SendInvalidate(_))
    }

    #[inline]
    pub fn fills_a_receive(self) -> bool {
        self.is_send() || matches!(self, Self::WriteImmediate(_))
    }

    /// Whether its segments are filled by the peer, and not sent.
    #[inline]
    pub fn has_answer(self) -> bool {
        matches!(self, Self::Read | Self::FetchAdd(_) | Self::CompareSwap { .. })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub id: u64,
    pub operation: Operation,
    pub segments: &'a [Sge],
    /// The `total_length` of the segments.
    pub length: u32,
    /// Unused by a send, and by a request of no bytes.
    pub remote: Remote,
    /// Whether success yields a completion. Failure always does.
    pub signalled: bool,
    /// Whether it waits for earlier reads and atomics.
    pub fenced: bool,
    pub solicited: bool,
}

impl Request<'_> {
    /// A write of nothing, unseen by the peer, whose completion proves that all earlier
    /// requests have ended.
    pub fn drain_wr(id: u64) -> Self {
        Self {
            id,
            operation: Operation::Write,
            segments: &[],
            length: 0,
            remote: Remote::default(),
            signalled: true,
            fenced: false,
            solicited: false,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Status {
    #[default]
    Success,
    Flushed,
    LocalLength,
    LocalOperation,
    LocalProtection,
    BadResponse,
    BindFailed,
    RemoteAccess,
    RemoteOperation,
    ReceiverNotReady,
    /// The peer stopped answering, or the device failed.
    Transport,
}

/// What consumed a receive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Arrival {
    #[default]
    Send,
    SendImmediate,
    /// The key is in `immediate`.
    SendInvalidate,
    WriteImmediate,
}

/// The end of a request or receive. Completions of one queue come in posting order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Completion {
    pub id: u64,
    pub connection: u32,
    pub status: Status,
    /// This and the rest hold for a successful receive only.
    pub arrival: Arrival,
    /// It is on a queue that wakes for solicited messages, and is not known to be one.
    pub is_quiet: bool,
    pub length: u32,
    pub immediate: u32,
}

impl From<&Self> for Completion {
    #[inline(always)]
    fn from(completion: &Self) -> Self {
        *completion
    }
}

pub const BATCH: usize = 32;
pub type Batch = [Completion; BATCH];
