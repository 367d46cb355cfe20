//! Two engines on simulated verbs devices, under seeded schedules of ops and faults.
//!
//! It models what real rails hide: writes that are acknowledged before they are placed, lost
//! acknowledgements, cut messages, and devices that die or cannot report.
//!
//! | File | Job |
//! |---|---|
//! | `scenario` | What a seed chooses once |
//! | `world` | The turns of one schedule, and its end |
//! | `program`, `workload` | What each side posts, binds and frees |
//! | `evd` | How completions reach the program |
//! | `host`, `jobs` | The engine's `Io`, and the workers behind it |
//! | `fabric`, `qp`, `transfer`, `regions`, `memory` | The devices |
//! | `faults` | What goes wrong |
//! | `checker`, `causes` | The promises, and the causes of breaks |
//! | `mutations` | The proof that those checks can fail |

mod causes;
mod checker;
mod evd;
mod fabric;
mod faults;
mod host;
mod jobs;
mod memory;
mod mutations;
mod program;
mod qp;
mod regions;
mod scenario;
mod transfer;
mod workload;
mod world;

use super::engine::Cause;
use scenario::Focus;
use std::{env, thread};
use world::{Outcome, World};

fn variable(name: &str) -> Option<u64> {
    env::var(name).ok().map(|value| value.parse().unwrap())
}

fn outcome_of(seed: u64) -> Result<Outcome, String> {
    World::new(seed, Focus::of(seed), None).run().map_err(|violation| {
        let scenario = fabric::Fabric::new(seed, Focus::of(seed), None).scenario;
        format!("SEED={seed}: {:?}: {}\n{scenario:?}", violation.promise, violation.detail)
    })
}

/// `SCHEDULES=1000000 cargo test --lib the_promises` runs more, and `SEED=7` that one alone.
#[test]
fn the_promises_hold_under_every_schedule() {
    crate::runtime::diagnostics::start();
    if let Some(seed) = variable("SEED") {
        return println!("{:?}", outcome_of(seed).unwrap_or_else(|failure| panic!("{failure}")));
    }
    let count = variable("SCHEDULES").unwrap_or(10_000);
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let outcomes: Vec<Outcome> = thread::scope(|scope| {
        // A long run goes on after a failure, so that it finds every failing seed.
        let run = |seed| outcome_of(seed).inspect_err(|failure| println!("{failure}")).ok();
        let share = |first| {
            scope.spawn(move || (first..count).step_by(threads).filter_map(run).collect::<Vec<_>>())
        };
        let shares: Vec<_> = (0..threads as u64).map(share).collect();
        shares.into_iter().flat_map(|share| share.join().unwrap()).collect()
    });
    assert_eq!(outcomes.len() as u64, count, "not every schedule has kept the promises");

    let count_of = |outcome| outcomes.iter().filter(|&&other| other == outcome).count();
    let breaks = [
        Cause::Event,
        Cause::WorkFailed,
        Cause::NoPath,
        Cause::DeviceFailed,
        Cause::InDoubt,
        Cause::AtomicResponseLost,
    ];
    for outcome in
        [Outcome::Survived, Outcome::Disconnected].into_iter().chain(breaks.map(Outcome::Broken))
    {
        println!("{:7} {outcome:?}", count_of(outcome));
        assert!(count_of(outcome) > 0, "no schedule ends in {outcome:?}");
    }
    assert!(count_of(Outcome::Survived) > outcomes.len() / 2);
}
