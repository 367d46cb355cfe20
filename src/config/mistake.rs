//! What can be wrong in dat.conf or in a setting. No mistake stops an adapter from opening: the
//! library logs each one, and `datrail doctor` reports it.

use std::{fmt, path::PathBuf};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mistake {
    UnreadableFile {
        path: PathBuf,
        cause: String,
    },
    WrongLine {
        path: PathBuf,
        line: usize,
        cause: String,
    },
    /// `source` is `dat.conf`, a file and its line, or the name of an environment variable.
    UnknownSetting {
        source: String,
        name: String,
    },
    WrongValue {
        source: String,
        name: &'static str,
        range: String,
        value: String,
    },
    /// A setting of the whole process is in a line of dat.conf.
    NotForOneAdapter {
        name: &'static str,
    },
    Clamped {
        source: String,
        name: &'static str,
        range: String,
        number: u64,
        used: u64,
    },
}

impl Mistake {
    pub(super) fn log(self) {
        log::warn!("{self}");
    }
}

impl fmt::Display for Mistake {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnreadableFile { path, cause } => {
                write!(formatter, "cannot read {}: {cause}", path.display())
            }
            Self::WrongLine { path, line, cause } => {
                write!(formatter, "{}:{line}: skipped: {cause}", path.display())
            }
            Self::UnknownSetting { source, name } => {
                write!(formatter, "{source}: there is no setting {name:?}; ignored")
            }
            Self::WrongValue { source, name, range, value } => {
                write!(formatter, "{source}: {name} takes {range}, not {value:?}; ignored")
            }
            Self::NotForOneAdapter { name } => {
                write!(
                    formatter,
                    "dat.conf: {name} belongs in /etc/datrail.conf or a variable; ignored"
                )
            }
            Self::Clamped { source, name, range, number, used } => {
                write!(formatter, "{source}: {name} takes {range}, not {number}; using {used}")
            }
        }
    }
}
