//! RNR flow control: limits how much a sender puts on the wire while its peer may have no receive.
//!
//! The peer drops a message that finds no receive, and every request behind it, and all of that is
//! sent again. So the bytes that could be dropped are limited to a window. It shrinks by what is
//! dropped and grows by a fraction of what is delivered, which bounds the waste by that fraction. A
//! message that is larger than the window is preceded by a probe, which asks for a receive.

const INITIAL_WINDOW: u64 = 256 << 10;
/// More than a socket's buffers hold, so that a window of this size limits nothing.
const MAX_WINDOW: u64 = 64 << 20;
/// So many bytes must be delivered to widen the window by one.
const DELIVERED_PER_WINDOW_BYTE: u64 = 16;

pub struct FlowControl {
    window: u64,
    /// The receives that the peer has reported, less the messages that have been sent since.
    credits: u32,
    /// The unacknowledged messages that were sent without a credit.
    uncredited_messages: u32,
    /// The bytes of those messages, and of the requests that were sent behind one of them.
    bytes_at_risk: u64,
    peer_answers_probes: bool,
}

/// Whether an RNR at the peer could drop a request: because it was sent with no credit for a
/// receive, or because it follows one that was.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Risk {
    #[default]
    None,
    Uncredited,
    BehindUncredited,
}

/// What the sender may do about its next request.
pub enum Admission {
    Send(Risk),
    AwaitAcknowledgement,
    Probe,
}

impl FlowControl {
    pub fn new() -> Self {
        Self {
            window: INITIAL_WINDOW,
            credits: 0,
            uncredited_messages: 0,
            bytes_at_risk: 0,
            peer_answers_probes: false,
        }
    }

    /// Decides on the next request, which takes `bytes` on the wire, and counts it if it may go.
    pub fn admit(&mut self, bytes: u64, needs_receive: bool) -> Admission {
        if needs_receive && self.credits > 0 {
            self.credits -= 1;
            return Admission::Send(Risk::None);
        }
        if !needs_receive && self.uncredited_messages == 0 {
            return Admission::Send(Risk::None);
        }
        if self.bytes_at_risk + bytes > self.window {
            if self.uncredited_messages > 0 {
                return Admission::AwaitAcknowledgement;
            }
            // A peer that does not answer probes gets one message at a time.
            if self.peer_answers_probes {
                return Admission::Probe;
            }
        }
        self.bytes_at_risk += bytes;
        self.uncredited_messages += u32::from(needs_receive);
        Admission::Send(if needs_receive { Risk::Uncredited } else { Risk::BehindUncredited })
    }

    pub fn on_delivered(&mut self, bytes: u64, risk: Risk) {
        self.release(bytes, risk);
        self.window = MAX_WINDOW.min(self.window + bytes / DELIVERED_PER_WINDOW_BYTE);
    }

    pub fn on_dropped(&mut self, bytes: u64, risk: Risk) {
        self.release(bytes, risk);
        self.window = self.window.saturating_sub(bytes);
    }

    /// Records a `Pause` or `Resume`. Its `receives` are credits for the requests not yet sent.
    pub fn on_notice(&mut self, receives: u32, answers_probes: bool) {
        self.credits = receives;
        self.peer_answers_probes = answers_probes;
    }

    fn release(&mut self, bytes: u64, risk: Risk) {
        if risk != Risk::None {
            self.bytes_at_risk -= bytes;
            self.uncredited_messages -= u32::from(risk == Risk::Uncredited);
        }
    }
}
