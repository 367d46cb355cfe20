//! Feeds the parser that `FUZZ_TARGET` names. Its seed is first written to the file `FUZZ_SEED`.

#![no_main]

use datrail::fuzzing::{TARGETS, Target};
use std::{env, fs, sync::LazyLock};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = env::var("FUZZ_TARGET").expect("FUZZ_TARGET is set");
    TARGETS.iter().find(|target| target.name == name).expect("it names a target")
});

libfuzzer_sys::fuzz_target!(
    init: {
        if let Some(file) = env::var_os("FUZZ_SEED") {
            fs::write(file, (TARGET.seed)()).expect("the seed can be written");
        }
    },
    |bytes: &[u8]| (TARGET.run)(bytes)
);
