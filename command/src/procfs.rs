//! Reads the small text files of `/proc`.

use std::fs;

/// The file's text without the white space around it, or `None` if it cannot be read.
pub fn read(path: &str) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}
