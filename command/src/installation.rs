//! Finds the libraries that were installed with this command, and tells them from other builds of DAT.

use anyhow::{Context, Result};
use std::{
    env, fs,
    path::{Path, PathBuf},
};

pub const DAT2: &str = "libdat2.so.2";
pub const DAT1: &str = "libdat.so.1";

/// Where the libraries may be, relative to the command's folder: among the links that `make install`
/// leaves, or in the build tree.
const PLACES: [&str; 2] = ["../share/datrail/lib", "../lib"];
/// The start of each of our symbol versions. libdat2 defines them, and libdat needs one.
const OUR_SYMBOL_VERSION: &[u8] = b"\0DATRAIL_";

/// Whether the file is one of datrail's libraries, which alone have our symbol versions.
pub fn is_ours(library: &Path) -> bool {
    fs::read(library).is_ok_and(|bytes| {
        bytes.windows(OUR_SYMBOL_VERSION.len()).any(|part| part == OUR_SYMBOL_VERSION)
    })
}

/// The folder of both libraries.
pub fn folder() -> Result<PathBuf> {
    let command = env::current_exe().context("cannot find this command's own file")?;
    let mut candidates =
        PLACES.iter().filter_map(|place| command.with_file_name(place).canonicalize().ok());
    let has_both = |folder: &PathBuf| [DAT2, DAT1].iter().all(|name| is_ours(&folder.join(name)));
    candidates.find(has_both).with_context(|| {
        format!(
            "datrail's {DAT2} and {DAT1} are not installed with {}; install all three again",
            command.display()
        )
    })
}
