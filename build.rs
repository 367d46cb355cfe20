//! Compiles what only C can express.

use std::env;

const SHIMS: [&str; 2] = ["src/abi/extension_op.c", "src/abi/sleep.c"];

fn main() -> Result<(), cc::Error> {
    for input in SHIMS.iter().chain(&["include/dat2"]) {
        println!("cargo::rerun-if-changed={input}");
    }
    cc::Build::new()
        .files(SHIMS)
        .include("include")
        .warnings_into_errors(env::var_os("CI").is_some())
        .try_compile("shims")
}
