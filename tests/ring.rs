//! Checks with loom the lock-free parts of a work queue: its ring, as one thread posts and another
//! polls, and its cursor, as the multipath engine takes over from the EVD.

#[allow(dead_code)]
#[path = "../src/queue/cursor.rs"]
mod cursor;
#[allow(dead_code)]
#[path = "../src/queue/ring.rs"]
mod ring;

use cursor::Cursor;
use loom::{
    sync::{Arc, atomic},
    thread,
};
use ring::{Marks, Record, Ring};

fn record(number: u16) -> Record {
    Record {
        cookie: number.into(),
        length: number.into(),
        operation: number,
        marks: Marks::empty(),
    }
}

#[test]
fn a_record_is_read_whole_and_its_slot_is_reused_only_afterwards() {
    for depth in [1, 2] {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = Some(3);
        model.check(move || {
            let ring = Arc::new(Ring::new(7, depth));
            let poster = thread::spawn({
                let ring = ring.clone();
                move || {
                    for number in 1..=3 {
                        while ring.outstanding() >= depth {
                            thread::yield_now();
                        }
                        ring.add(ring.posted(), record(number));
                    }
                }
            });
            for sequence in 0..3 {
                let id = ring.id(sequence);
                let Record { cookie, length, operation, .. } = loop {
                    match ring.find(id) {
                        Some(record) => break record,
                        None => thread::yield_now(),
                    }
                };
                assert_eq!([cookie as u32, length, operation.into()], [sequence + 1; 3]);
                ring.retire(id);
            }
            poster.join().unwrap();
            assert_eq!(ring.outstanding(), 0);
        });
    }
}

#[test]
fn a_wr_id_finds_no_record_of_another_ring_or_lap_and_none_that_was_retracted() {
    loom::model(|| {
        let ring = Ring::new(7, 1);
        let first = ring.add(0, record(1));
        assert!(ring.find(first).is_some());
        assert!(ring.find(Ring::new(8, 1).id(0)).is_none());
        ring.retire(first);
        assert!(ring.find_outstanding(first).is_none());
        let second = ring.add(1, record(2));
        assert!(ring.find(first).is_none());
        ring.retract();
        assert!(ring.find(second).is_none());
    });
}

#[test]
fn the_engine_takes_exactly_what_the_evd_has_not_claimed() {
    loom::model(|| {
        let cursor = Arc::new(Cursor::default());
        assert!(!cursor.claim(0));
        cursor.open(0);
        let evd = thread::spawn({
            let cursor = cursor.clone();
            move || (0..3).filter(|&sequence| cursor.claim(sequence)).count()
        });
        cursor.close();
        let taken_from = cursor.position();
        assert_eq!(evd.join().unwrap(), taken_from as usize);
    });
}
