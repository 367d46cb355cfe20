//! `datrail run`: executes a program in an environment that makes it load these libraries.

use crate::{
    doctor::configuration,
    installation::{self, DAT1, DAT2},
    list, loader, output,
};
use anyhow::{Result, ensure};
use datrail::inspect;
use nix::{errno::Errno, unistd::execvp};
use std::{
    convert::Infallible,
    env,
    ffi::{CString, OsStr, OsString},
    fmt,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::Path,
};

#[derive(clap::Args)]
pub struct Options {
    /// Open this adapter, whatever name the program asks for
    #[arg(long, value_name = "NAME")]
    ia: Option<String>,
    /// Spread every connection over every rail
    #[arg(long)]
    multipath: bool,
    /// The rails besides the adapter's own: names, patterns or subnets, and after ^ those to leave out
    #[arg(long, value_name = "LIST")]
    rails: Option<String>,
    /// The class of connections for which the program names none
    #[arg(long, value_name = "CLASS", value_parser = inspect::CLASSES.map(|(name, _)| name))]
    qos: Option<String>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    program: Vec<OsString>,
}

/// The program could not be executed.
#[derive(Debug)]
pub struct NotStarted {
    program: CString,
    cause: Errno,
}

impl NotStarted {
    /// The exit status that a shell gives for the same failure.
    pub fn status(&self) -> i32 {
        if self.cause == Errno::ENOENT { 127 } else { 126 }
    }
}

impl fmt::Display for NotStarted {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "cannot run {}: {}", self.program.to_string_lossy(), self.cause.desc())
    }
}

impl std::error::Error for NotStarted {}

/// The list of paths in `variable`, with `new` added at its start if `is_first`, and else at its
/// end.
fn extended(variable: &str, new: &OsStr, is_first: bool) -> OsString {
    match env::var_os(variable).filter(|old| !old.is_empty()) {
        Some(old) if is_first => [new, &old].join(OsStr::new(":")),
        Some(old) => [&old, new].join(OsStr::new(":")),
        None => new.to_owned(),
    }
}

/// Both libraries, as a value for `LD_PRELOAD`. They export the same names, and a program that was
/// linked with no symbol versions gets those of the first. So that must be the one that it links.
fn to_preload(folder: &Path, program: &Path) -> OsString {
    let needed = loader::needed_by(program).unwrap_or_default();
    let names = match needed.first() {
        Some(first) if first.is_dat1() => [DAT1, DAT2],
        _ => [DAT2, DAT1],
    };
    // The loader splits LD_PRELOAD at spaces, so a path with one is replaced by the soname.
    let folder = if folder.as_os_str().as_bytes().contains(&b' ') { Path::new("") } else { folder };
    names.map(|name| folder.join(name).into_os_string()).join(OsStr::new(":"))
}

pub fn run(Options { ia, multipath, rails, qos, program }: Options) -> Result<Infallible> {
    let folder = installation::folder()?;
    ensure!(
        !folder.as_os_str().as_bytes().contains(&b':'),
        "the loader cannot take the colon in {}",
        folder.display()
    );
    // LD_LIBRARY_PATH serves programs that use dlopen, and LD_PRELOAD overrides a program's RPATH.
    // The libraries are preloaded last, because sanitizers insist on being first.
    let preload = to_preload(&folder, Path::new(&program[0]));
    let has_rails = rails.is_some();
    let variables = [
        ("LD_LIBRARY_PATH", Some(extended("LD_LIBRARY_PATH", folder.as_os_str(), true))),
        ("LD_PRELOAD", Some(extended("LD_PRELOAD", &preload, false))),
        ("DATRAIL_IA", ia.as_ref().map(Into::into)),
        ("DATRAIL_MULTIPATH", multipath.then(|| "always".into())),
        ("DATRAIL_RAILS", rails.map(Into::into)),
        ("DATRAIL_QOS", qos.map(Into::into)),
    ];
    for (name, value) in variables {
        if let Some(value) = value {
            // SAFETY: no adapter has been opened, so there is no other thread.
            unsafe { env::set_var(name, value) };
        }
    }
    // A missing adapter or rail is only a warning: the program may be a launcher, whose ranks run
    // on other hosts.
    let forced = inspect::forced_adapter();
    let entry = match &forced {
        Some(name) => inspect::look_up(name)
            .inspect_err(|_| {
                output::complain(format!("this host has no adapter {name}; see `datrail list`"))
            })
            .ok(),
        // Listing the adapters opens their devices, which a job of many ranks is otherwise spared.
        None => has_rails.then(|| inspect::list().into_iter().next()).flatten(),
    };
    let lines = if forced.is_some() {
        Vec::from_iter(entry.clone())
    } else {
        inspect::read_dat_conf().unwrap_or_default()
    };
    configuration::mistakes(&lines).iter().for_each(output::complain);
    if has_rails {
        entry.iter().flat_map(list::wrong_rails).for_each(output::complain);
    }
    let arguments = program.into_iter().map(|argument| CString::new(argument.into_vec()));
    let arguments = arguments.collect::<Result<Vec<_>, _>>()?;
    Ok(execvp(&arguments[0], &arguments)
        .map_err(|cause| NotStarted { program: arguments[0].clone(), cause })?)
}
