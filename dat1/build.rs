//! Gives the library its soname, symbol version and link flags.

#[path = "../cdylib/link.rs"]
mod link;

use std::{env, error::Error, fs};

fn main() -> Result<(), Box<dyn Error>> {
    // Stable Cargo cannot make one cdylib wait for another. So the link is against a stub that has
    // libdat2's soname and symbol versions, and the one symbol that this library imports.
    const MAP: &str = "../cdylib/libdat2.map";
    println!("cargo::rerun-if-changed={MAP}");
    let stub = env::var("OUT_DIR")? + "/stub";
    let source = format!("{stub}.c");
    fs::write(&source, "char datrail_dat1_interface;\n")?;
    let mut compiler = cc::Build::new().try_get_compiler()?.to_command();
    compiler.args(["-shared", "-fuse-ld=bfd", "-Wl,-soname,libdat2.so.2"]);
    compiler.args([&format!("-Wl,--version-script={MAP}"), &source, "-o", &stub]);
    if !compiler.status()?.success() {
        return Err("cannot build the stub of libdat2.so.2".into());
    }
    // The libdat2.so.2 that is installed beside this library comes before stock's.
    let search = "-Wl,--enable-new-dtags,-rpath,$ORIGIN";
    Ok(link::emit("libdat.so.1", "libdat.map", &[&stub, search])?)
}
