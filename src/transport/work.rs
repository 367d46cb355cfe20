//! Work requests, their scatter/gather lists and their completions, for every transport.

/// A scatter/gather element: a range of local memory with its lkey. It is laid out as both
/// `DAT_LMR_TRIPLET` and `ibv_sge`, so that a program's list reaches the driver uncopied.
///
/// Outside `transport`, safe code cannot choose an address (except with `made_up`, in tests and
/// fuzzing). It can only make an empty `Sge`, or copy, narrow or change the lkey of one that came
/// from the program or from `Scratch::segment`.
///
/// That does not make an `Sge` proof of valid memory. It is `Copy` and has no lifetime, so safe
/// code can keep one after its buffer is freed. On verbs, `Domain::load_inline` and an inline
/// `Connection::post_request` are safe functions that read the address and check no lkey. So every
/// caller, even under `forbid(unsafe_code)`, must use an `Sge` only while its buffer lives.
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

/// An owned copy of a scatter/gather list. Up to four elements need no allocation.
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
    if let [only] = segments {
        return Some(only.length);
    }
    let mut total = 0_u32;
    for segment in segments {
        total = total.checked_add(segment.length)?;
    }
    Some(total)
}

/// A range of addresses that its owner has allowed to be registered as an MR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    address: u64,
    length: u64,
}

impl Memory {
    #[cfg(test)]
    pub const NOTHING: Self = Self { address: 0, length: 0 };

    /// # Safety
    /// The owner must allow the range to be read and written, at any time, until every MR made from
    /// this value or a copy of it is dropped. The range need not be mapped: registration then
    /// fails.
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

    /// The subrange of `length` bytes at `address`, or `None` unless all of it lies inside `self`.
    #[inline]
    pub fn part(self, address: u64, length: u64) -> Option<Self> {
        let room = self.length.checked_sub(address.checked_sub(self.address)?)?;
        (length <= room).then_some(Self { address, length })
    }
}

/// An MR's access flags. Local reads are always allowed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Access {
    pub local_write: bool,
    pub remote_read: bool,
    pub remote_write: bool,
    pub remote_atomic: bool,
}

impl Access {
    /// Whether the MR needs `IBV_ACCESS_LOCAL_WRITE`, which verbs also requires for remote writes
    /// and atomics.
    pub fn is_written(self) -> bool {
        self.local_write || self.remote_write || self.remote_atomic
    }
}

/// The remote address and rkey of an RDMA or atomic request. For a UD send, the two fields hold the
/// address handle and the remote QP number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

/// The opcode of a work request, with its immediate data or atomic operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send,
    SendImmediate(u32),
    /// A send that invalidates the peer's memory window with this rkey.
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
    /// Binds the memory window with this rkey. With `None` it binds nothing, and only completes in
    /// order. It carries no data.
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

    #[inline]
    pub fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd(_) | Self::CompareSwap { .. })
    }

    /// Whether it is an RDMA read or an atomic, whose SGEs receive the peer's response.
    #[inline]
    pub fn has_answer(self) -> bool {
        self == Self::Read || self.is_atomic()
    }
}

/// A work request for the send queue, as in `ibv_send_wr`.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub id: u64,
    pub operation: Operation,
    pub segments: &'a [Sge],
    /// The `total_length` of the segments.
    pub length: u32,
    /// Unused by a send, and by a request of no bytes.
    pub remote: Remote,
    pub flags: SendFlags,
}

bitflags::bitflags! {
    /// A request's flags, with the values of `ibv_send_flags`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct SendFlags: u16 {
        /// The request waits for earlier RDMA reads and atomics to complete.
        const FENCED = 1;
        /// Success yields a completion. Failure always does.
        const SIGNALLED = 1 << 1;
        const SOLICITED = 1 << 2;
    }
}

impl Request<'_> {
    /// A signalled RDMA write of zero bytes, which the peer's program does not see. Its completion
    /// proves that all earlier requests on the QP have completed, as in `ib_drain_qp`.
    pub fn drain_wr(id: u64) -> Self {
        Self {
            id,
            operation: Operation::Write,
            segments: &[],
            length: 0,
            remote: Remote::default(),
            flags: SendFlags::SIGNALLED,
        }
    }

    /// Whether this is a send or a write of 1 to `max_inline` bytes.
    #[inline(always)]
    pub fn fits_inline(&self, max_inline: u32) -> bool {
        !self.operation.has_answer() && self.length.wrapping_sub(1) < max_inline
    }
}

/// How a work request ended: `ibv_wc_status`, reduced to the cases that DAT tells apart.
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
    /// The invalidated rkey is in `Completion::immediate`.
    SendInvalidate,
    WriteImmediate,
}

/// A work completion, as in `ibv_wc`. Those of one work queue come in posting order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Completion {
    pub id: u64,
    pub connection: u32,
    pub status: Status,
    /// This field and those below it are valid only for a successful receive.
    pub arrival: Arrival,
    /// The CQ wakes only for solicited messages, and this message is not known to be solicited.
    pub is_quiet: bool,
    pub length: u32,
    pub immediate: u32,
}
