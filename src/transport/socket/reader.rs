//! Collects one handshake message from a non-blocking socket, over as many reads as it takes.

use socket2::Socket;
use std::io::{self, ErrorKind, Read};

/// The bytes of a message so far. It never reads beyond the length that it is asked for.
#[derive(Default)]
pub struct Reader(Vec<u8>);

impl Reader {
    /// Reads up to the message's first `length` bytes. `None` until all of them have arrived.
    pub fn bytes(&mut self, socket: &Socket, length: usize) -> io::Result<Option<&[u8]>> {
        let missing = length.saturating_sub(self.0.len());
        match socket.take(missing as u64).read_to_end(&mut self.0) {
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(cause) => Err(cause),
            Ok(_) => self.0.get(..length).map(Some).ok_or(ErrorKind::UnexpectedEof.into()),
        }
    }

    /// Everything that has been read.
    pub fn collected(&self) -> &[u8] {
        &self.0
    }
}
