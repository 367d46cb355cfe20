pub use super::{
    tcp::fuzz::TCP_FRAMES,
    verbs::{CMA_ANSWERS, SOCKET_HANDSHAKE},
};
use socket2::{Domain, Socket, Type};

/// Has `act` look at a socket after each piece of `bytes` has arrived, until it returns false. The
/// first byte is the size of the pieces.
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
