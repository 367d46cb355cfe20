//! The rails that `datrail drain` has taken out of use on this host. Each is an empty file, named after
//! the rail, in a folder that only root can write.

use std::{collections::BTreeSet, fs};

pub const DRAINED_FOLDER: &str = "/run/datrail/drained";

pub fn drained_rails() -> BTreeSet<String> {
    let entries = fs::read_dir(DRAINED_FOLDER).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
}
