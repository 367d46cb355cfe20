//! Buffers that the library owns and gives the program pointers into: addresses, private data and
//! named attributes.

use crate::spec::{DAT_COMM, DAT_NAMED_ATTR};
use std::{
    mem::offset_of,
    net::SocketAddr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

const WORD: usize = size_of::<u64>();
/// The smallest buffer for private data. Programs read beyond `private_data_size`, which is
/// harmless in stock because its buffers are this large.
const PRIVATE_DATA_BYTES: usize = 256;

/// An aligned buffer that never moves. Programs write to these, so the library never reads one.
pub struct AbiBuffer(Box<[AtomicU64]>);

impl AbiBuffer {
    fn zeroed(bytes: usize) -> Self {
        Self((0..bytes.div_ceil(WORD)).map(|_| AtomicU64::new(0)).collect())
    }

    /// Overwrites the buffer with `bytes`, and fills the rest with zeros.
    fn store(&self, bytes: &[u8]) {
        let mut chunks = bytes.chunks(WORD);
        for word in &self.0 {
            let mut value = [0; WORD];
            let chunk = chunks.next().unwrap_or_default();
            value[..chunk.len()].copy_from_slice(chunk);
            word.store(u64::from_ne_bytes(value), Relaxed);
        }
    }

    pub fn address(&self) -> usize {
        self.0.as_ptr() as usize
    }

    pub fn pointer<T>(&self) -> *mut T {
        self.address() as *mut T
    }

    pub fn comm(comm: &DAT_COMM) -> Self {
        let buffer = Self::zeroed(size_of::<DAT_COMM>());
        buffer
            .store([comm.domain, comm.r#type, comm.protocol].map(i32::to_ne_bytes).as_flattened());
        buffer
    }

    pub fn private_data(bytes: &[u8]) -> Self {
        let buffer = Self::zeroed(bytes.len().max(PRIVATE_DATA_BYTES));
        buffer.store(bytes);
        buffer
    }

    /// Room for a `sockaddr` of any family; all zeros for `None`.
    pub fn socket_address(address: Option<SocketAddr>) -> Self {
        let buffer = Self::zeroed(size_of::<libc::sockaddr_storage>());
        if let Some(address) = address {
            buffer.store_socket_address(address);
        }
        buffer
    }

    pub fn store_socket_address(&self, address: SocketAddr) {
        let family = |family: i32| (family as u16).to_ne_bytes();
        let port = address.port().to_be_bytes();
        self.store(&match address {
            SocketAddr::V4(v4) => [&family(libc::AF_INET)[..], &port, &v4.ip().octets()].concat(),
            SocketAddr::V6(v6) => {
                let ip = v6.ip().octets();
                let scope = v6.scope_id().to_ne_bytes();
                [&family(libc::AF_INET6)[..], &port, &[0; 4], &ip, &scope].concat()
            }
        });
    }

    /// Overwrites only `sin_zero` of an IPv4 address, since the program may have set its port.
    pub fn store_address_hint(&self, hint: [u8; WORD]) {
        self.0[offset_of!(libc::sockaddr_in, sin_zero) / WORD]
            .store(u64::from_ne_bytes(hint), Relaxed);
    }

    /// An array of `DAT_NAMED_ATTR`, followed by its strings.
    pub fn named_attributes(attributes: &[(&str, String)]) -> Self {
        const _: () = assert!(offset_of!(DAT_NAMED_ATTR, value) == WORD);
        let strings = || attributes.iter().flat_map(|(name, value)| [*name, value.as_str()]);
        let array_bytes = attributes.len() * size_of::<DAT_NAMED_ATTR>();
        let buffer =
            Self::zeroed(array_bytes + strings().map(|text| text.len() + 1).sum::<usize>());
        let mut array = Vec::new();
        let mut texts = Vec::new();
        for text in strings() {
            array.extend((buffer.address() + array_bytes + texts.len()).to_ne_bytes());
            texts.extend(text.bytes().chain([0]));
        }
        buffer.store(&[array, texts].concat());
        buffer
    }
}
