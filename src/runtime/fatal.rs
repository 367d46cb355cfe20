//! How the checks of a debug build fail. A panic would not do: the exports and the reactor catch
//! it, and the test would go on.

use super::cancellation;
use arrayvec::ArrayString;
use std::{
    fmt::{self, Write},
    io, process,
};

/// Prints `reason` and ends the process. It does not allocate, since the heap may be locked.
#[cold]
pub fn abort(reason: fmt::Arguments<'_>) -> ! {
    let _postponed = cancellation::postpone();
    let mut line = ArrayString::<200>::new();
    writeln!(line, "a bug in datrail: {reason}").ok();
    nix::unistd::write(io::stderr(), line.as_bytes()).ok();
    process::abort()
}

/// Runs the calling test again in a process of its own, where `body` must abort with `reason`.
#[cfg(all(test, debug_assertions))]
pub fn assert_aborts(reason: &str, body: impl FnOnce()) {
    use nix::sys::resource::{Resource, setrlimit};
    use std::{env, os::unix::process::ExitStatusExt, thread};

    if env::var_os("TEST_WILL_ABORT").is_some() {
        setrlimit(Resource::RLIMIT_CORE, 0, 0).unwrap();
        return body();
    }
    let output = process::Command::new(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()])
        .env("TEST_WILL_ABORT", "1")
        .output()
        .unwrap();
    assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains(reason), "{output:?}");
}
