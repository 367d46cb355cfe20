//! Why the engine ends a connection. The simulation checks that the cause it names has occurred.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The transport has reported a disconnect, a failure or a QP error.
    Event,
    /// A connection with one path has lost it.
    OnlyPathLost,
    /// A request or receive has failed as it would on any path.
    WorkFailed,
    /// Too few paths were made within `reconnect_timeout`.
    SlowStart,
    /// Multipath is required, but the two hosts' rails make only one pair.
    OnlyOnePair,
    /// No path that can do the work has been up for `reconnect_timeout`.
    NoPath,
    /// A request has failed on path after path.
    NoOtherPath,
    /// The primary path could not be quiesced, so completions of receives may have been lost.
    DeviceFailed,
    /// The peer's report does not tell whether a write or an atomic was executed.
    InDoubt,
    /// An atomic was executed, and its response was lost with its path.
    AtomicResponseLost,
    /// The peer refuses joins, so it no longer has the connection.
    PeerForgot,
    /// The peer has said that it has given up the connection.
    PeerBroke,
    /// The peer has broken the protocol, in the way described.
    Protocol(&'static str),
}

impl Cause {
    /// Whether the peer learns of the break only by being told. A plain connection would end for
    /// the other causes too, and the peer then sees what it would see on one.
    pub fn is_news_to_peer(self) -> bool {
        self.warning().is_some() && !matches!(self, Self::PeerForgot | Self::PeerBroke)
    }

    /// The warning to log. `None` if the program's completion or event already tells the cause.
    pub(super) fn warning(self) -> Option<&'static str> {
        Some(match self {
            Self::Event | Self::OnlyPathLost | Self::WorkFailed => return None,
            Self::SlowStart => "a connection did not get its paths in time",
            Self::OnlyOnePair => {
                "two paths are required, but the rails of the two hosts make only one"
            }
            Self::NoPath => "no path has returned in time; see reconnect_timeout",
            Self::NoOtherPath => "an operation has failed, and no other path would carry it",
            Self::DeviceFailed => "a device has failed, and what it had received cannot be known",
            Self::InDoubt => "a path was lost, and what had landed cannot be known",
            Self::AtomicResponseLost => "an atomic ran, and its answer was lost with its path",
            Self::PeerForgot => "a peer no longer knows its connection",
            Self::PeerBroke => "a peer has given up its connection; its own log says why",
            Self::Protocol(description) => description,
        })
    }
}
