//! Checks which DAT libraries the loader would give a program.

use super::Report;
use crate::{
    installation::{self, DAT2},
    loader::{self, Needed},
};
use std::path::Path;

const ADVICE: &str = "start the program with `datrail run --`, or install the datrail package";

pub fn check(report: &mut Report, binary: Option<&Path>) {
    let name = binary.map_or("a program".to_owned(), |binary| binary.display().to_string());
    let by_default = || loader::by_default(DAT2).map(|found| vec![found]);
    let (subject, libraries) = match binary.map(loader::needed_by) {
        Some(Ok(none)) if none.is_empty() => {
            (format!("{name} does not link libdat2 or libdat; by name, it"), by_default())
        }
        Some(libraries) => (name, libraries),
        None => (name, by_default()),
    };
    // Where datrail is installed in a home folder, `datrail run` is how programs are meant to get it.
    let can_run = installation::folder().is_ok() && libraries.is_ok();
    let add_fault = if binary.is_some() && !can_run { Report::problem } else { Report::warning };
    let libraries = libraries.unwrap_or_else(|error| {
        let text = format!("{subject} cannot be examined: {error:#}");
        add_fault(report, "library", text, "name a dynamically linked program, not a script");
        Vec::new()
    });
    for Needed { name, path } in libraries {
        let text = match path {
            Some(path) if installation::is_ours(&path) => {
                report.ok("library", format!("{subject} would load datrail, {}", path.display()));
                continue;
            }
            Some(path) => format!("{subject} would load {}, which is not datrail", path.display()),
            None => format!("{subject} would find no {name}"),
        };
        add_fault(report, "library", text, ADVICE);
    }
}
