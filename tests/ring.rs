//! Checks with loom the ring of work request records, as one thread posts and another polls.

#[allow(dead_code)]
#[path = "../src/dat/evd/ring.rs"]
mod ring;

use loom::{
    sync::{Arc, atomic},
    thread,
};
use ring::{Record, Ring};

#[test]
fn a_record_is_read_whole_and_its_slot_is_reused_only_afterwards() {
    for depth in [1, 2] {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(move || {
            let ring = Arc::new(Ring::new(depth));
            let poster = thread::spawn({
                let ring = ring.clone();
                move || {
                    for number in 1..=3 {
                        while ring.outstanding() >= depth {
                            thread::yield_now();
                        }
                        ring.add(Record {
                            cookie: number.into(),
                            length: number,
                            operation: number,
                        });
                    }
                }
            });
            for sequence in 0..3 {
                while !ring.holds(sequence) {
                    thread::yield_now();
                }
                let Record { cookie, length, operation } = ring.read(sequence);
                assert_eq!([cookie as u32, length, operation], [sequence + 1; 3]);
                ring.retire(sequence);
            }
            poster.join().unwrap();
            assert_eq!(ring.outstanding(), 0);
        });
    }
}
