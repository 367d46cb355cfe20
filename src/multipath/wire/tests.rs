//! Each message's bytes, which no later release may change.

use super::*;

const TOKEN: Token = *b"0123456789abcdef";
const PATH: PathId = PathId { rail_pair: 7, incarnation: 0x1413_1211 };
const PROBE: Remote = Remote { address: 0x2827_2625_2423_2221, key: 0x3433_3231 };

fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace(' ', "");
    let byte = |start| u8::from_str_radix(&digits[start..start + 2], 16).unwrap();
    (0..digits.len()).step_by(2).map(byte).collect()
}

fn padded(bytes: &[u8], length: usize) -> Vec<u8> {
    [bytes, &vec![0; length - bytes.len()]].concat()
}

fn with_byte(bytes: &[u8], offset: usize, value: u8) -> Vec<u8> {
    let mut changed = bytes.to_vec();
    changed[offset] = value;
    changed
}

/// Checks that `bytes` decode to `value` with or without padding, and not at all when they are
/// cut short or have another version.
fn check_decoding<T: PartialEq + std::fmt::Debug>(
    bytes: &[u8],
    value: T,
    decode: fn(&[u8]) -> Option<T>,
) {
    assert_eq!(decode(bytes).as_ref(), Some(&value));
    assert_eq!(decode(&padded(bytes, 196)), Some(value));
    assert_eq!(decode(&with_byte(bytes, 0, 2)), None);
    for length in 0..bytes.len() {
        assert_eq!(decode(&bytes[..length]), None, "{length} bytes");
    }
}

#[test]
fn an_offer_has_the_released_layout() {
    let terms = Terms { token: TOKEN, qualifier: 0x4241, features: Features::empty() };
    let mut offer = terms.encode();
    assert_eq!(offer[..], hex("01 30313233343536373839616263646566 4142 0000000000"));
    assert_eq!(Terms::decode(&offer), Some(terms));
    // Bits of a later release are ignored.
    offer[19] = 0xff;
    assert_eq!(Terms::decode(&offer), Some(Terms { features: Features::all(), ..terms }));
    offer[0] = 2;
    assert_eq!(Terms::decode(&offer), None);
}

#[test]
fn a_join_has_the_released_layout() {
    let join = Join {
        token: TOKEN,
        path: PATH,
        qp_role: QpRole::Control,
        rail: 5,
        probe_address: PROBE,
        features: Features::empty(),
    };
    let bytes =
        hex("01 30313233343536373839616263646566 07 11121314 01 05 2122232425262728 31323334");
    assert_eq!(join.encode(), padded(&bytes, 38));
    let data = Join { qp_role: QpRole::Data, features: Features::all(), ..join };
    assert_eq!(data.encode(), [with_byte(&bytes, 22, 0), hex("ff00")].concat());
    assert_eq!(Join::decode(&data.encode()), Some(data));
    check_decoding(&bytes, join, Join::decode);
    for (qp_role, byte) in [(QpRole::Prompt, 2), (QpRole::TestPrompt, 3)] {
        check_decoding(&with_byte(&bytes, 22, byte), Join { qp_role, ..join }, Join::decode);
    }
    assert_eq!((PROMPT_ANSWER, prompt_token([0x0f; 16])), ([1, 17], [0xf0; 16]));
    // A rail pair, a role and a rail that are each out of range.
    for (offset, value) in [(17, 8), (22, 4), (23, 8)] {
        assert_eq!(Join::decode(&with_byte(&bytes, offset, value)), None);
    }
}

#[test]
fn a_join_reply_has_the_released_layout() {
    let listening = |ip: &str, qualifier| JoinAddress { address: ip.parse().unwrap(), qualifier };
    let reply = JoinReply {
        probe_address: PROBE,
        join_addresses: vec![listening("192.0.2.1", 0x4241), listening("2001:db8::2", 0)],
    };
    let bytes = hex("01 2122232425262728 31323334 02 \
                     00000000000000000000ffffc0000201 4142 \
                     20010db8000000000000000000000002 0000");
    assert_eq!(reply.encode(), bytes);
    check_decoding(&bytes, reply, JoinReply::decode);
    let too_many = JoinReply::decode(&padded(&with_byte(&bytes, 13, 255), 196)).unwrap();
    assert_eq!(too_many.join_addresses.len(), MAX_RAILS);
}

#[test]
fn a_locate_and_its_answer_keep_their_layouts() {
    let locate = Locate {
        address: "192.0.2.1".parse().unwrap(),
        qualifier: 0x1817_1615_1413_1211,
        source: "[2001:db8::2]:16961".parse().unwrap(),
        age: Duration::from_millis(0x5453_5251),
        wants_answer: true,
        sender: 0x6463_6261,
    };
    let bytes = hex("01 00000000000000000000ffffc0000201 1112131415161718 \
                     20010db8000000000000000000000002 4142 51525354 01 61626364");
    assert_eq!(locate.encode(), bytes);
    check_decoding(&bytes, locate, Locate::decode);
    let located = Located { rail: 7, status: RequestStatus::Answered };
    assert_eq!(located.encode(), [1, 7, 2]);
    check_decoding(&[1, 7, 2], located, Located::decode);
}

#[test]
fn each_control_message_has_the_released_layout() {
    let keys = [Some(0x6463_6261), None, Some(0), None, None, None, None, Some(9)];
    let key_list = "0161626364 0000000000 0100000000 0000000000 \
                    0000000000 0000000000 0000000000 0109000000";
    let lost = |position| Message::PathLost(PATH, Report { position, receives: 0x7473_7271 });
    let key = 0x5453_5251;
    let traits = PathTraits { can_report: true, keeps_answers: false, loses_cut_receives: true };
    let info =
        PathInfo { traits, takes_atomics: true, megabits: 0x3433_3231, lacks_receives: true };
    let listener = JoinAddress { address: [192, 0, 2, 1].into(), qualifier: 0x4241 };
    for (message, kind, body) in [
        (Message::PathUp(PATH), 1, "07 11121314"),
        (lost(Some(0x8887_8685_8483_8281)), 2, "07 11121314 71727374 01 8182838485868788"),
        (lost(None), 2, "07 11121314 71727374 00 0000000000000000"),
        (Message::SetPrimary(PATH), 3, "07 11121314"),
        (Message::PrimaryReady(PATH), 4, "07 11121314"),
        (Message::RkeyQuery(key), 5, "51525354"),
        (Message::RkeyReply(key, keys), 6, &format!("51525354 {key_list}")),
        (Message::RkeyRevoke(key), 7, "51525354"),
        (Message::RmrRkeys(key, keys), 8, &format!("51525354 {key_list}")),
        (Message::PathInfo(PATH, info), 9, "07 11121314 01 00 01 31323334 01 01"),
        (Message::Quiet { path: PATH, is_planned: true }, 10, "07 11121314 01"),
        (Message::Hold(PATH), 11, "07 11121314"),
        (Message::Prefer { rail_pair: 7, is_needed: true }, 12, "0701"),
        (Message::AtomicAnswer(PATH, 0x8887_8685_8483_8281), 13, "07 11121314 8182838485868788"),
        (Message::Suspect(PATH), 16, "07 11121314"),
        (Message::Broken, 14, ""),
        (Message::NeedPaths { is_for_good: true }, 17, "01"),
        (Message::ReleasePaths, 18, ""),
        (Message::Suspend(PATH), 19, "07 11121314"),
        (Message::Spread(7), 20, "07"),
        (Message::RailReopened(7), 21, "07"),
        (Message::Rail(7, listener), 15, "07 00000000000000000000ffffc0000201 4142"),
        (Message::Standby(7, listener), 22, "07 00000000000000000000ffffc0000201 4142"),
    ] {
        let envelope =
            Envelope { acknowledged: 0xa4a3_a2a1, content: Some((0xb4b3_b2b1, message)) };
        let bytes = hex(&format!("01 a1a2a3a4 {kind:02x} b1b2b3b4 {body}"));
        assert_eq!(envelope.encode()[..], padded(&bytes, MESSAGE_BYTES), "{message:?}");
        check_decoding(&bytes, envelope, Envelope::decode);
        assert_eq!(Envelope::decode(&with_byte(&bytes, 5, 23)), None);
        if matches!(kind, 1..=4 | 9..=13 | 15 | 16 | 19..=22) {
            assert_eq!(Envelope::decode(&with_byte(&bytes, 10, 8)), None, "rail pair 8");
        }
    }
}

#[test]
fn a_bare_acknowledgement_has_the_released_layout() {
    let envelope = Envelope { acknowledged: 0xa4a3_a2a1, content: None };
    let bytes = hex("01 a1a2a3a4 00 00000000");
    assert_eq!(envelope.encode()[..], padded(&bytes, MESSAGE_BYTES));
    check_decoding(&bytes, envelope, Envelope::decode);
}
