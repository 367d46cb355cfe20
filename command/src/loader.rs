//! Asks the dynamic loader, through `ldd`, which DAT libraries it would give a program.

use anyhow::{Context, Result, ensure};
use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

/// A DAT library that a program links, directly or through another library.
pub struct Needed {
    /// Such as `libdat.so.1`.
    pub name: String,
    /// `None` if the loader cannot find it.
    pub path: Option<PathBuf>,
}

impl Needed {
    pub fn is_dat1(&self) -> bool {
        self.name.starts_with("libdat.so")
    }

    /// Reads "name => path (address)", or "path (address)" for a library that is preloaded.
    fn parse(line: &str) -> Option<Self> {
        let line = line.strip_prefix('\t')?;
        let (name, rest) = line.split_once(" => ").unwrap_or((line, line));
        let name = name.rsplit('/').next()?.split(' ').next()?.to_owned();
        let path = rest.rsplit_once(" (").map(|(path, _)| path.into());
        Some(Self { name, path }).filter(|it| it.is_dat1() || it.name.starts_with("libdat2.so"))
    }
}

fn ask(ldd: &mut Command) -> Result<Vec<Needed>> {
    let output = ldd.env("LC_ALL", "C").output().context("cannot run ldd")?;
    let text = String::from_utf8_lossy(&output.stdout);
    ensure!(output.status.success(), "{}", (text + String::from_utf8_lossy(&output.stderr)).trim());
    Ok(text.lines().filter_map(Needed::parse).collect())
}

/// The libraries in the order in which the loader searches them for a symbol. A bare name is looked up
/// in `PATH`, as a shell would.
pub fn needed_by(program: &Path) -> Result<Vec<Needed>> {
    let folders =
        env::var_os("PATH").filter(|_| program.components().count() == 1).unwrap_or_default();
    let mut candidates = env::split_paths(&folders).map(|folder| folder.join(program));
    let file = candidates.find(|path| path.is_file()).unwrap_or(program.to_owned());
    ask(Command::new("ldd").arg("--").arg(file))
}

/// The library of this name that a program gets if it has no search path of its own.
pub fn by_default(name: &str) -> Result<Needed> {
    let found = ask(Command::new("ldd").arg(env::current_exe()?).env("LD_PRELOAD", name))?;
    Ok(found.into_iter().next().unwrap_or(Needed { name: name.to_owned(), path: None }))
}
