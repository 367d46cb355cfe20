//! Gives the library its soname, symbol versions and link flags.

use std::env;

fn main() -> Result<(), env::VarError> {
    println!("cargo::rerun-if-changed=libdat2.map");
    println!("cargo::rerun-if-changed=linker");
    println!("cargo::rerun-if-env-changed=LDFLAGS");

    let here = env::var("CARGO_MANIFEST_DIR")?;
    let users_flags = env::var("LDFLAGS").unwrap_or_default();
    let flags = [
        // These two make the C compiler link through linker/ld.bfd, which applies libdat2.map.
        &format!("-B{here}/linker"),
        "-fuse-ld=bfd",
        "-Wl,-soname,libdat2.so.2",
        "-Wl,--no-undefined-version",
        // This export is defined in C, so rustc does not know to keep it.
        "-Wl,--undefined=dat_extension_op",
        // src/lib.rs says why.
        "-Wl,--wrap=__cxa_thread_atexit_impl",
        // The library's threads and fork handlers may outlive a dlclose.
        "-Wl,-z,nodelete",
        "-Wl,-z,defs,-z,relro,-z,now",
        // The provider table must point at this library's functions, even if another libdat2 is loaded.
        "-Wl,-Bsymbolic",
    ];
    for flag in users_flags.split_whitespace().chain(flags) {
        println!("cargo::rustc-link-arg-cdylib={flag}");
    }
    Ok(())
}
