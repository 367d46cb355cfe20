//! The layout of private data in rdma_cm's replies (REP) and rejections (REJ).
//!
//! InfiniBand and RoCE pad private data with zeros, and do not carry its length. We put the length
//! of a REP's or REJ's data in bytes that stock never reads. A REQ has no spare byte, so its data
//! always arrives as 56 bytes.

use crate::transport::{Offer, PrivateDataLimits};

pub const LIMITS: PrivateDataLimits =
    PrivateDataLimits { request: 56, accept: 160, accept_with_offer: 160, reject: 144 };
/// DAT 1.2 lets the program fill the whole REP.
pub const LONG_LIMITS: PrivateDataLimits = PrivateDataLimits { accept: REPLY_BYTES, ..LIMITS };

/// The size of a REP's private data on the wire.
const REPLY_BYTES: usize = 196;
/// Marks a REP as ours: "dr" and the version of this layout. Only the length byte follows it.
const REPLY_TAG: [u8; 3] = [b'd', b'r', 1];
/// The first two bytes of a REJ's private data. In the next two, stock puts its provider's version,
/// and we put `REJECT_TAG` and the length.
const DAT_VERSION: [u8; 2] = [2, 0];
const REJECT_TAG: u8 = 0x81;

/// The offset of the flag that says whether a multipath offer follows the program's data.
const HAS_OFFER_AT: usize = 191;

/// Data that leaves no room for the offer and the length goes without them, as stock's does.
pub fn encode_reply(data: &[u8], offer: Option<Offer>) -> Vec<u8> {
    let mut reply = data.to_vec();
    if data.len() > LIMITS.accept {
        return reply;
    }
    reply.resize(LIMITS.accept, 0);
    reply.extend(offer.unwrap_or_default());
    reply.resize(HAS_OFFER_AT, 0);
    reply.push(offer.is_some().into());
    reply.extend(REPLY_TAG);
    reply.push(data.len() as u8);
    reply
}

/// Returns the program's data and the multipath offer. A REP from stock is returned whole.
pub fn decode_reply(mut reply: Vec<u8>) -> (Vec<u8>, Option<Offer>) {
    let mut offer = None;
    if let [.., has_offer, a, b, c, length] = reply[..]
        && reply.len() == REPLY_BYTES
        && [a, b, c] == REPLY_TAG
    {
        offer = reply[LIMITS.accept..].first_chunk().copied().filter(|_| has_offer == 1);
        reply.truncate(LIMITS.accept.min(length.into()));
    }
    (reply, offer)
}

pub fn encode_rejection(data: &[u8]) -> Vec<u8> {
    [&DAT_VERSION[..], &[REJECT_TAG, data.len() as u8], data].concat()
}

/// Returns the program's data, or `None` if the peer's kernel and not its program sent the REJ, in
/// which case the private data is all zeros.
pub fn decode_rejection(rejection: &[u8]) -> Option<Vec<u8>> {
    match rejection {
        _ if rejection.iter().all(|&byte| byte == 0) => None,
        [_, _, REJECT_TAG, length, data @ ..] => {
            Some(data[..data.len().min((*length).into())].to_vec())
        }
        _ => Some(rejection.get(4..).unwrap_or_default().to_vec()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn padded(data: &[u8], size: usize) -> Vec<u8> {
        let mut padded = data.to_vec();
        padded.resize(size, 0);
        padded
    }

    #[test]
    fn our_replies_and_rejections_keep_their_length() {
        for length in [0, 5, 144] {
            let data = vec![7; length];
            for offer in [None, Some([9; 24])] {
                assert_eq!(decode_reply(encode_reply(&data, offer)), (data.clone(), offer));
            }
            assert_eq!(decode_rejection(&padded(&encode_rejection(&data), 148)), Some(data));
        }
    }

    #[test]
    fn stock_replies_and_rejections_arrive_padded() {
        assert_eq!(decode_reply(padded(b"yes", 196)), (padded(b"yes", 196), None));
        assert_eq!(decode_rejection(&padded(b"\x02\0\x02\0no", 148)), Some(padded(b"no", 144)));
        assert_eq!(decode_rejection(&[0; 148]), None);
    }
}
