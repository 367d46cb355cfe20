//! Compiles what only C can express, and generates the C headers into `OUT_DIR/dat2`.

#[path = "build/headers.rs"]
mod headers;

use std::{env, error::Error, path::PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    for input in ["build/headers", "src/abi", "src/spec"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    headers::generate(&out_dir)?;
    cc::Build::new()
        .file("src/abi/extension_op.c")
        .file("src/abi/sleep.c")
        .include(&out_dir)
        .warnings_into_errors(env::var_os("CI").is_some())
        .try_compile("shims")?;
    Ok(())
}
