//! The transports' fuzz targets, and a helper that feeds their parsers through a socket.

pub use super::{
    tcp::fuzz::TCP_FRAMES,
    verbs::{CMA_ANSWERS, SOCKET_HANDSHAKE},
};
use socket2::{Domain, Socket, Type};

/// Writes `bytes` to a socket pair in pieces, and calls `act` on the other end after each piece,
/// until it returns false. The first byte is not sent: it selects the size of the pieces.
pub fn trickle(bytes: &[u8], mut act: impl FnMut(&Socket) -> bool) {
    let Some((&size, bytes)) = bytes.split_first() else { return };
    let Ok((near, far)) = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None) else {
        return;
    };
    for piece in bytes.chunks(usize::from(size) * 4 + 1) {
        if far.send(piece).is_err() || !act(&near) {
            break;
        }
    }
}
