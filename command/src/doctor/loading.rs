//! Checks, with `ldd`, which libdat2 the loader would give a program.

use super::Report;
use crate::installation;
use anyhow::{Context, Result, ensure};
use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

const ADVICE: &str = "start the program with `datrail run --`, or install the datrail package";

/// What `ldd` says about a program's DAT library.
enum Need {
    Found(PathBuf),
    /// The program links libdat2, and the loader cannot find it.
    Missing,
    /// The program links libdat, the library of DAT 1.2.
    Dat1,
    /// The program links neither.
    Nothing,
}

fn ask_loader(ldd: &mut Command) -> Result<Need> {
    let output = ldd.env("LC_ALL", "C").output().context("cannot run ldd")?;
    let text = String::from_utf8_lossy(&output.stdout);
    ensure!(output.status.success(), "{}", (text + String::from_utf8_lossy(&output.stderr)).trim());
    let Some(line) = text.lines().find(|line| line.contains("libdat2.so")) else {
        return Ok(if text.contains("libdat.so") { Need::Dat1 } else { Need::Nothing });
    };
    // "name => path (address)", or "path (address)" for one that is preloaded.
    let found = line.rsplit(" => ").next().and_then(|rest| rest.trim().rsplit_once(" ("));
    Ok(found.map_or(Need::Missing, |(path, _)| Need::Found(path.into())))
}

/// The libdat2 that a program gets if it has no search path of its own.
fn by_default() -> Result<Need> {
    let need =
        ask_loader(Command::new("ldd").arg(env::current_exe()?).env("LD_PRELOAD", "libdat2.so.2"))?;
    Ok(if matches!(need, Need::Nothing) { Need::Missing } else { need })
}

/// Looks a bare program name up in `PATH`, as a shell would.
fn locate(binary: &Path) -> PathBuf {
    let folders =
        env::var_os("PATH").filter(|_| binary.components().count() == 1).unwrap_or_default();
    let mut candidates = env::split_paths(&folders).map(|folder| folder.join(binary));
    candidates.find(|path| path.is_file()).unwrap_or(binary.to_owned())
}

pub fn check(report: &mut Report, binary: Option<&Path>) {
    let name = binary.map_or("a program".to_owned(), |binary| binary.display().to_string());
    let (subject, need) =
        match binary.map(|binary| ask_loader(Command::new("ldd").arg("--").arg(locate(binary)))) {
            Some(Ok(Need::Nothing)) => {
                (format!("{name} does not link libdat2; by name, it"), by_default())
            }
            Some(need) => (name, need),
            None => (name, by_default()),
        };
    // Where datrail is installed in a home folder, that is how programs are meant to get it.
    let needs_run = installation::library().is_ok()
        && matches!(need, Ok(Need::Found(_) | Need::Missing | Need::Nothing));
    let (text, advice) = match need {
        Ok(Need::Found(path)) if installation::is_ours(&path) => {
            return report
                .ok("library", format!("{subject} would load datrail, {}", path.display()));
        }
        Ok(Need::Found(path)) => {
            (format!("{subject} would load {}, which is not datrail", path.display()), ADVICE)
        }
        Ok(Need::Missing | Need::Nothing) => {
            (format!("{subject} would find no libdat2.so.2"), ADVICE)
        }
        Ok(Need::Dat1) => (
            format!("{subject} was built for DAT 1.2"),
            "build it again with `pkg-config --cflags --libs dat`",
        ),
        Err(error) => (
            format!("{subject} cannot be examined: {error:#}"),
            "name a dynamically linked program, not a script",
        ),
    };
    match binary {
        Some(_) if !needs_run => report.problem("library", text, advice),
        _ => report.warning("library", text, advice),
    }
}
