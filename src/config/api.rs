//! The versions of DAT, and which adapters a program of each version sees.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

pub const DAT_1_2: Version = Version { major: 1, minor: 2 };
pub const DAT_2_0: Version = Version { major: 2, minor: 0 };

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}", self.major, self.minor)
    }
}

/// The interface through which a program calls the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Api {
    Dat2,
    /// Through `libdat.so.1`.
    Dat1,
    /// With 2.0's ABI, and the adapters of both versions: 1.2 sources that were built through
    /// `dat.pc`, and the `datrail` command.
    Dat1OnDat2,
}

impl Api {
    /// The version of the program's structures and provider tables.
    pub fn abi(self) -> Version {
        if self == Self::Dat1 { DAT_1_2 } else { DAT_2_0 }
    }

    /// Whether the program can open an adapter that is meant for `version`.
    pub fn opens(self, version: Version) -> bool {
        self != Self::Dat2 || version == DAT_2_0
    }

    /// The same ABI, with the adapters of both versions.
    pub fn with_dat1_names(self) -> Self {
        if self == Self::Dat2 { Self::Dat1OnDat2 } else { self }
    }
}
