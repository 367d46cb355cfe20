//! Every parser of ours, as a function of bytes that must not panic. `fuzz/run` feeds them for as
//! long as it is told, and the test here with mutations of their seeds.

use crate::{config, multipath, transport};

pub struct Target {
    pub name: &'static str,
    pub run: fn(&[u8]),
    /// An input that gets far.
    pub seed: fn() -> Vec<u8>,
}

pub const TARGETS: [Target; 6] = [
    config::fuzz::DAT_CONF,
    config::fuzz::SETTINGS,
    transport::fuzz::TCP_FRAMES,
    transport::fuzz::SOCKET_HANDSHAKE,
    transport::fuzz::CMA_ANSWERS,
    multipath::fuzz::CONTROL_MESSAGES,
];

#[test]
fn no_mutation_of_a_seed_panics() {
    for Target { name, run, seed } in TARGETS {
        for number in 0..5000 {
            let (mut random, mut input) = (fastrand::Rng::with_seed(number), seed());
            for _ in 0..number % 6 {
                let at = random.usize(..input.len());
                match random.u8(..8) {
                    0 => input.truncate(at + 1),
                    1 => input.extend_from_within(at..),
                    2 => input[at] = 0xFF,
                    3 => input[at] = random.u8(..40),
                    _ => input[at] ^= 1 << random.u8(..8),
                }
            }
            let outcome = std::panic::catch_unwind(|| run(&input));
            assert!(outcome.is_ok(), "{name}, mutation {number}");
        }
    }
}
