//! The fuzz target for the parser of scm's socket messages.

use super::message::{self, Extension, Header, REQUEST};
use crate::{
    fuzzing::Target,
    transport::{Paths, fuzz::trickle, socket::Reader},
};

pub const SOCKET_HANDSHAKE: Target = Target {
    name: "socket-handshake",
    run: |bytes| {
        let mut reader = Reader::default();
        trickle(bytes, |socket| match message::read(&mut reader, socket) {
            Ok(Some((header, data))) => {
                assert!(data.len() <= 256 && (1..=5).contains(&header.mtu()));
                assert!(header.encode(&data, Some(&header)).ends_with(&data));
                std::hint::black_box(header.extension().map(|ours| (ours.paths(), ours.offer())));
                false
            }
            outcome => outcome.is_ok(),
        });
    },
    seed: || {
        let request = Header::new(REQUEST, 4, 5, Extension::new(Paths::Requested, Some([1; 24])));
        [vec![20], request.encode(b"private", None)].concat()
    },
};
