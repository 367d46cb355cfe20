//! A PD's table of MRs, and the only code in the TCP transport that touches registered memory.
//!
//! Every access read-locks its PD's key table and checks its lkey or rkey afresh. Deregistering an
//! MR write-locks the table, so it waits for a copy under way and makes all later ones fail.

use crate::{
    runtime::{
        rank,
        sync::{RwLock, RwLockReadGuard},
    },
    transport::{self, Access, Error, Fault, Memory, Result, Sge},
};
use nix::{
    errno::Errno,
    sys::uio::{RemoteIoVec, process_vm_readv},
    unistd::Pid,
};
use smallvec::SmallVec;
use std::{
    collections::{HashMap, hash_map::Entry},
    hash::{BuildHasherDefault, Hasher},
    io::IoSliceMut,
    mem,
    ops::Range,
    os::fd::{AsRawFd, BorrowedFd},
    ptr,
    sync::{
        Arc,
        atomic::{
            AtomicU8, AtomicU64,
            Ordering::{AcqRel, Acquire, Release},
        },
    },
};

/// How many of a payload's last bytes `Grant::store_in_order` stores in order of address. Programs
/// poll those bytes to detect an RDMA write, and neither the kernel nor `memcpy` promises an order.
pub const TAIL_BYTES: u32 = 64;

/// The access right that an operation needs of an MR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    LocalRead,
    LocalWrite,
    /// Each remote access carries the number of the QP on which the request arrived.
    RemoteRead(u32),
    RemoteWrite(u32),
    RemoteAtomic(u32),
}

/// A wrong key, a range outside its region, or a privilege that was not given.
#[derive(Debug)]
pub struct Denied;

struct Record {
    memory: Memory,
    access: Access,
    /// For a memory window: the number of the only QP whose peer may use it.
    connection: Option<u32>,
}

impl Record {
    fn allows(&self, need: Need) -> bool {
        let admits = |asking| self.connection.is_none_or(|own| own == asking);
        match need {
            Need::LocalRead => true,
            Need::LocalWrite => self.access.is_written(),
            Need::RemoteRead(asking) => self.access.remote_read && admits(asking),
            Need::RemoteWrite(asking) => self.access.remote_write && admits(asking),
            Need::RemoteAtomic(asking) => self.access.remote_atomic && admits(asking),
        }
    }
}

/// Hashes a key with one multiplication. The table's keys are random and chosen on this side, so a
/// peer cannot make them collide.
#[derive(Default)]
struct KeyHasher(u64);

impl Hasher for KeyHasher {
    fn write(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.write_u32(byte.into());
        }
    }

    fn write_u32(&mut self, key: u32) {
        self.0 = (self.0 ^ u64::from(key)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

type Regions = HashMap<u32, Record, BuildHasherDefault<KeyHasher>>;

/// A PD's MRs and memory windows, by key. One key serves as both lkey and rkey.
#[derive(Default)]
pub struct Keys(RwLock<rank::TcpKeys, Regions>);

impl Keys {
    /// Registers `memory`, which the caller knows to be mapped, under a random key. With a
    /// `connection`, the result is a memory window for that QP.
    pub fn add(
        self: &Arc<Self>,
        memory: Memory,
        access: Access,
        connection: Option<u32>,
    ) -> Result<Box<dyn transport::Region>> {
        loop {
            let key = getrandom::u32().map_err(|cause| {
                Error::new(Fault::Internal, format_args!("no random key: {cause}"))
            })?;
            // Programs take a key of 0 to mean none.
            if let (1.., Entry::Vacant(entry)) = (key, self.0.write().entry(key)) {
                entry.insert(Record { memory, access, connection });
                return Ok(Box::new(Region { key, keys: self.clone() }));
            }
        }
    }

    /// Invalidates a memory window. Returns false if that QP has no window with this rkey.
    pub fn invalidate(&self, key: u32, connection: u32) -> bool {
        let mut regions = self.0.write();
        let window = regions.get_mut(&key).filter(|record| record.connection == Some(connection));
        let Some(window) = window else { return false };
        window.access = Access::default();
        window.connection = None;
        true
    }

    /// Gathers an inline payload into `out`, whose length is the total of `segments`. Returns false
    /// if the memory cannot be read.
    ///
    /// Verbs ignores the lkey of an inline request, so programs send from memory that they have not
    /// registered. `process_vm_readv` copies that, so that an unmapped address is an error and not
    /// a crash.
    pub fn load_inline(&self, segments: &[Sge], out: &mut [u8]) -> bool {
        let length = out.len();
        if let Ok(memory) = self.grant(segments, 0..length as u32, Need::LocalRead) {
            memory.load(out);
            return true;
        }
        let range = |segment: &Sge| RemoteIoVec {
            base: segment.address as usize,
            len: segment.length as usize,
        };
        let ranges: Vec<_> = segments.iter().map(range).collect();
        process_vm_readv(Pid::this(), &mut [IoSliceMut::new(out)], &ranges) == Ok(length)
    }

    /// Grants access to the bytes `range` of the message that `segments` describe. Every SGE that
    /// the range touches must lie within the MR of its key, and that MR must allow `need`.
    #[inline]
    pub fn grant(
        &self,
        segments: &[Sge],
        range: Range<u32>,
        need: Need,
    ) -> std::result::Result<Grant<'_>, Denied> {
        let regions = self.0.read();
        let mut pieces = SmallVec::new();
        let mut skip = range.start;
        let mut wanted = range.len() as u32;
        for segment in segments {
            let piece = segment.part(skip, wanted);
            skip = skip.saturating_sub(segment.length);
            if piece.length > 0 {
                let record = regions.get(&segment.key).ok_or(Denied)?;
                if !record.allows(need) || !record.memory.holds(*segment) {
                    return Err(Denied);
                }
                let vector =
                    libc::iovec { iov_base: piece.address as _, iov_len: piece.length as _ };
                pieces.push(vector);
                wanted -= piece.length;
            }
        }
        if wanted > 0 { Err(Denied) } else { Ok(Grant { pieces, need, _regions: regions }) }
    }
}

/// Ranges of registered memory, which stay registered while this lives.
pub struct Grant<'a> {
    /// Four SGEs, with a staging or an overflow buffer, need no allocation.
    pieces: SmallVec<[libc::iovec; 5]>,
    need: Need,
    _regions: RwLockReadGuard<'a, rank::TcpKeys, Regions>,
}

impl Grant<'_> {
    fn assert_writable(&self) {
        assert!(!matches!(self.need, Need::LocalRead | Need::RemoteRead(_)));
    }

    /// Sends `staged` and then the memory.
    pub fn send(mut self, socket: BorrowedFd<'_>, staged: &[u8], flags: i32) -> nix::Result<usize> {
        self.pieces
            .insert(0, libc::iovec { iov_base: staged.as_ptr() as _, iov_len: staged.len() });
        let message = self.message();
        // SAFETY: each iovec is `staged`, or memory that stays registered while `self` holds the
        // key table's read lock. The kernel only reads them.
        let sent = unsafe { libc::sendmsg(socket.as_raw_fd(), &message, flags) };
        Errno::result(sent).map(|sent| sent as usize)
    }

    /// Receives into the memory, and then into `overflow`.
    pub fn receive(mut self, socket: BorrowedFd<'_>, overflow: &mut [u8]) -> nix::Result<usize> {
        self.assert_writable();
        self.pieces
            .push(libc::iovec { iov_base: overflow.as_mut_ptr() as _, iov_len: overflow.len() });
        let mut message = self.message();
        // SAFETY: each iovec is `overflow`, or memory that is registered for writing (asserted
        // above) and stays so while `self` holds the key table's read lock.
        let received = unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, 0) };
        Errno::result(received).map(|received| received as usize)
    }

    fn message(&mut self) -> libc::msghdr {
        // SAFETY: `msghdr` holds only integers and raw pointers, for which zero is valid.
        let mut message: libc::msghdr = unsafe { mem::zeroed() };
        message.msg_iov = self.pieces.as_mut_ptr();
        message.msg_iovlen = self.pieces.len() as _;
        message
    }

    /// Copies the granted memory to `out`, which must have the same length.
    pub fn load(&self, mut out: &mut [u8]) {
        for piece in &self.pieces {
            let (part, rest) = out.split_at_mut(piece.iov_len);
            out = rest;
            // SAFETY: the source is `iov_len` bytes that stay registered while `self` lives, and
            // `part` has that length.
            unsafe { ptr::copy(piece.iov_base.cast(), part.as_mut_ptr(), part.len()) };
        }
    }

    /// Copies `bytes`, which must have the same length, to the granted memory. The last
    /// `TAIL_BYTES` are stored in order and with release semantics, because programs poll the last
    /// byte of an RDMA write to learn that all of it has been placed.
    pub fn store_in_order(&self, mut bytes: &[u8]) {
        self.assert_writable();
        for piece in &self.pieces {
            let mut part = &bytes[..piece.iov_len];
            let mut target = piece.iov_base.cast::<u8>();
            let unordered = bytes.len().saturating_sub(TAIL_BYTES as usize).min(part.len());
            bytes = &bytes[piece.iov_len..];
            if unordered > 0 {
                // SAFETY: `target` points to `part.len()` bytes that are registered for writing,
                // and `unordered` is no more than that.
                unsafe { ptr::copy(part.as_ptr(), target, unordered) };
                part = &part[unordered..];
                target = target.wrapping_add(unordered);
            }
            while let Some(&byte) = part.first() {
                let stored = if let Some(word) = part.first_chunk()
                    && target.cast::<u64>().is_aligned()
                {
                    // SAFETY: `target` is aligned, and points to `part.len()` bytes, here at least
                    // 8, that are registered for writing.
                    let cell = unsafe { AtomicU64::from_ptr(target.cast()) };
                    cell.store(u64::from_ne_bytes(*word), Release);
                    word.len()
                } else {
                    // SAFETY: `target` points to `part.len()` bytes, here at least 1, that are
                    // registered for writing.
                    let cell = unsafe { AtomicU8::from_ptr(target) };
                    cell.store(byte, Release);
                    1
                };
                part = &part[stored..];
                target = target.wrapping_add(stored);
            }
        }
    }

    /// Applies an atomic operation to the granted memory, and returns the old value. `None` unless
    /// the memory is one aligned 64-bit word.
    pub fn update(&self, new_value: impl Fn(u64) -> u64) -> Option<u64> {
        self.assert_writable();
        let [libc::iovec { iov_base, iov_len: 8 }] = self.pieces[..] else { return None };
        if !iov_base.cast::<u64>().is_aligned() {
            return None;
        }
        // SAFETY: the 8 bytes are aligned, and stay registered for writing while `self` lives.
        let word = unsafe { AtomicU64::from_ptr(iov_base.cast()) };
        word.fetch_update(AcqRel, Acquire, |old| Some(new_value(old))).ok()
    }
}

struct Region {
    key: u32,
    keys: Arc<Keys>,
}

impl transport::Region for Region {
    fn local_key(&self) -> u32 {
        self.key
    }

    fn remote_key(&self) -> u32 {
        self.key
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.keys.0.write().remove(&self.key);
    }
}
