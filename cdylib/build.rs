//! Gives the library its soname, symbol versions and link flags.

mod link;

fn main() -> Result<(), std::env::VarError> {
    let flags = [
        // This export is defined in C, so rustc does not know to keep it.
        "-Wl,--undefined=dat_extension_op",
        // src/lib.rs says why.
        "-Wl,--wrap=__cxa_thread_atexit_impl",
    ];
    link::emit("libdat2.so.2", "libdat2.map", &flags)
}
