//! The link flags that `libdat2.so.2` and `libdat.so.1` share, for their build scripts.

use std::env::{self, VarError};

/// `map` is the version script, in the crate's folder.
pub fn emit(soname: &str, map: &str, further: &[&str]) -> Result<(), VarError> {
    println!("cargo::rerun-if-changed={map}");
    println!("cargo::rerun-if-changed=../cdylib/linker");
    println!("cargo::rerun-if-env-changed=LDFLAGS");

    let here = env::var("CARGO_MANIFEST_DIR")?;
    let users_flags = env::var("LDFLAGS").unwrap_or_default();
    let flags = [
        // These two make the C compiler link through linker/ld.bfd, so that the map can apply.
        &format!("-B{here}/../cdylib/linker"),
        "-fuse-ld=bfd",
        "-Wl,--version-script",
        "-Xlinker",
        &format!("{here}/{map}"),
        &format!("-Wl,-soname,{soname}"),
        "-Wl,--no-undefined-version",
        // Threads, fork handlers and the provider tables of handles may outlive a dlclose.
        "-Wl,-z,nodelete",
        "-Wl,-z,defs,-z,relro,-z,now",
        // A provider table must point at this library's functions, even if another has the same names.
        "-Wl,-Bsymbolic",
    ];
    for flag in users_flags.split_whitespace().chain(flags).chain(further.iter().copied()) {
        println!("cargo::rustc-link-arg-cdylib={flag}");
    }
    Ok(())
}
