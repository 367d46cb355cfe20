//! Finds the `libdat2.so.2` that was installed with this command, and tells it from other builds of
//! libdat2.

use anyhow::{Context, Result};
use std::{
    env, fs,
    path::{Path, PathBuf},
};

/// Where the library may be, relative to the command's folder: among the links that `make install`
/// leaves, or in the build tree.
const PLACES: [&str; 2] = ["../share/datrail/lib", "../lib"];
const OUR_SYMBOL_VERSION: &[u8] = b"DATRAIL_0.1\0";

/// Whether the file is datrail's library, which alone has our symbol version.
pub fn is_ours(library: &Path) -> bool {
    fs::read(library).is_ok_and(|bytes| {
        bytes.windows(OUR_SYMBOL_VERSION.len()).any(|part| part == OUR_SYMBOL_VERSION)
    })
}

pub fn library() -> Result<PathBuf> {
    let command = env::current_exe().context("cannot find this command's own file")?;
    let mut candidates = PLACES
        .iter()
        .filter_map(|place| command.with_file_name(place).canonicalize().ok())
        .map(|folder| folder.join("libdat2.so.2"));
    candidates.find(|path| is_ours(path)).with_context(|| {
        format!(
            "datrail's libdat2.so.2 is not installed with {}; install both again",
            command.display()
        )
    })
}
