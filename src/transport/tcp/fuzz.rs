//! A fuzz target that feeds arbitrary bytes to the handshake reader and to a `Session`, and checks
//! that no frame writes outside its MR.

use super::{
    frame::{Header, Kind},
    handshake::HandshakeReader,
    keys::Keys,
    receives::Receive,
    session::{Activity, Session, SessionConfig},
    stream::Stream,
};
use crate::{
    fuzzing::Target,
    transport::{Access, Memory, Operation, Request, Sge, fuzz::trickle},
};
use std::sync::{
    Arc, Weak,
    atomic::{AtomicU64, Ordering::Relaxed},
};
use zerocopy::IntoBytes;

/// Placeholders in a fuzz input, which `run` replaces with the MR's key and the upper seven bytes
/// of its address.
const KEY: [u8; 4] = *b"KEY!";
const PLACE: [u8; 7] = *b"ADDRESS";
const BYTES: usize = 256;

/// The MR's memory, between two guard areas that no frame may touch.
#[repr(C, align(256))]
struct Guarded([[AtomicU64; BYTES / 8]; 3]);

fn substitute(bytes: &mut [u8], placeholder: &[u8], value: &[u8]) {
    for at in 0..bytes.len() {
        if bytes[at..].starts_with(placeholder) {
            bytes[at..at + placeholder.len()].copy_from_slice(value);
        }
    }
}

fn run(bytes: &[u8]) {
    let mut reader = HandshakeReader::default();
    trickle(bytes, |socket| matches!(reader.read(socket), Ok(None)));

    let memory = Guarded([(); 3].map(|()| [(); BYTES / 8].map(|()| AtomicU64::new(0))));
    let keys = Arc::<Keys>::default();
    let address = memory.0[1].as_ptr() as u64;
    let access =
        Access { local_write: true, remote_read: true, remote_write: true, remote_atomic: true };
    // SAFETY: the words are atomics, so they may change at any time, and they outlive `region`.
    let middle = unsafe { Memory::new(address, BYTES as u64) };
    let Ok(region) = keys.add(middle, access, Some(1)) else { return };
    let mut bytes = bytes.to_vec();
    let key = region.remote_key();
    substitute(&mut bytes, &KEY, &key.to_le_bytes());
    substitute(&mut bytes, &PLACE, &address.to_le_bytes()[1..]);

    let mut session = Session::new(SessionConfig {
        rnr_waiter: Weak::<Stream>::new(),
        number: 1,
        keys,
        shared: None,
        request_completions: None,
        receive_completions: None,
        max_inline: 64,
        path: None,
    });
    let segments = &[Sge { address, length: 100, key }];
    for operation in [Operation::Read, Operation::Send, Operation::Write, Operation::Read] {
        session
            .add_request(
                &Request { operation, segments, length: 100, ..Request::drain_wr(0) },
                None,
            )
            .ok();
    }
    for id in 0..2 {
        if let Ok(receive) = Receive::new(id, segments) {
            session.add_receive(receive);
        }
    }
    trickle(&bytes, |socket| {
        session
            .write(socket, true)
            .and_then(|()| session.read(socket, &mut Activity::default()))
            .is_ok()
    });
    session.flush();
    assert!(memory.0[0].iter().chain(&memory.0[2]).all(|word| word.load(Relaxed) == 0));
}

fn seed() -> Vec<u8> {
    let frames = [
        (Kind::Reply, 0, 100),
        (Kind::Write, 0, 200),
        (Kind::Read, 1, 30),
        (Kind::FetchAdd, 2, 16),
        (Kind::Pause, 1, 0),
        (Kind::Resume, 1, 0),
        (Kind::Probe, 3, 0),
        (Kind::WriteImmediate, 3, 8),
        (Kind::SendInvalidate, 4, 90),
        (Kind::Send, 5, 1),
    ];
    let frame = |(kind, sequence, length)| {
        let mut header = Header::new(kind, sequence, length);
        header.key = u32::from_le_bytes(KEY).into();
        header.immediate = u32::from_le_bytes(KEY).into();
        header.address = u64::from_le_bytes(*b"\0ADDRESS").into();
        [header.as_bytes(), &vec![7; header.payload_length() as usize]].concat()
    };
    [vec![12], frames.map(frame).concat()].concat()
}

pub const TCP_FRAMES: Target = Target { name: "tcp-frames", run, seed };
