//! The table of providers: how dat.conf, an adapter's name and the command spell each one.
//! `transport::provider` has the code that each one runs.

use super::{DAT_1_2, DAT_2_0, Version};

/// The transport and connection manager that an adapter uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Provider {
    /// Verbs, connected through rdma_cm.
    RdmaCm,
    /// Verbs, connected by an exchange over a TCP socket.
    Sockets,
    Tcp,
    /// A library that datrail does not replace, and loads instead.
    Foreign(String),
}

/// One row of the table.
pub struct Description {
    /// The provider's name in `datrail list`.
    pub label: &'static str,
    /// Whether the device is an RDMA device and a port number, and not a netdev or an address.
    pub names_rdma_port: bool,
    dat2: Variant,
    dat1: Variant,
}

/// The part of a row that depends on the version of DAT.
#[derive(Clone, Copy)]
pub struct Variant {
    /// The libraries that stand for this provider in dat.conf.
    pub libraries: &'static [Library],
    /// One of these followed by a device is an adapter name that needs no dat.conf line. Adapters
    /// are listed under the first.
    pub prefixes: &'static [&'static str],
    /// The settings whose defaults differ for this provider, written as in dat.conf.
    pub defaults: &'static str,
}

pub struct Library {
    pub file: &'static str,
    /// What `datrail list --dat-conf` appends to the adapter's name on this library's line.
    pub name_suffix: &'static str,
}

impl Provider {
    pub const BUILT_IN: [Self; 3] = [Self::RdmaCm, Self::Sockets, Self::Tcp];

    pub fn description(&self) -> &'static Description {
        // Stock's scm provider, and both of 1.2's, send up to 200 bytes inline. Their programs reuse
        // such a buffer as soon as they have posted it.
        const DAT1_DEFAULTS: &str = "max_inline=200 long_private_data=on empty_rejects=on";
        const TCP: Variant = Variant {
            libraries: &[Library { file: "libdatrail-tcp.so", name_suffix: "" }],
            prefixes: &["tcp-"],
            defaults: "",
        };
        const NONE: Variant = Variant { libraries: &[], prefixes: &[], defaults: "" };
        match self {
            Self::RdmaCm => &Description {
                label: "rdma_cm",
                names_rdma_port: false,
                dat2: Variant {
                    libraries: &[Library { file: "libdaplofa.so.2", name_suffix: "" }],
                    prefixes: &["ofa-v2-", "ofa-v2-cma-roe-"],
                    defaults: "",
                },
                dat1: Variant {
                    libraries: &[Library { file: "libdaplcma.so.1", name_suffix: "" }],
                    prefixes: &["OpenIB-", "OpenIB-cma-roe-"],
                    defaults: DAT1_DEFAULTS,
                },
            },
            Self::Sockets => &Description {
                label: "sockets",
                names_rdma_port: true,
                dat2: Variant {
                    libraries: &[
                        Library { file: "libdaploscm.so.2", name_suffix: "" },
                        Library { file: "libdaploucm.so.2", name_suffix: "u" },
                    ],
                    prefixes: &["ofa-v2-"],
                    defaults: "max_inline=200",
                },
                dat1: Variant {
                    libraries: &[Library { file: "libdaplscm.so.1", name_suffix: "" }],
                    prefixes: &["OpenIB-", "OpenIB-scm-roe-"],
                    defaults: DAT1_DEFAULTS,
                },
            },
            Self::Tcp => &Description {
                label: "tcp",
                names_rdma_port: false,
                dat2: TCP,
                dat1: Variant { defaults: DAT1_DEFAULTS, ..TCP },
            },
            Self::Foreign(_) => {
                &Description { label: "other", names_rdma_port: false, dat2: NONE, dat1: NONE }
            }
        }
    }

    pub fn variant(&self, version: Version) -> &'static Variant {
        let Description { dat1, dat2, .. } = self.description();
        if version == DAT_1_2 { dat1 } else { dat2 }
    }

    /// The provider for the library of a dat.conf line. The library's folder, version and case do
    /// not matter.
    pub(super) fn of_library(path: &str) -> Self {
        fn stem(path: &str) -> &str {
            let file = path.rsplit('/').next().unwrap_or(path);
            file.split('.').next().unwrap_or(file)
        }
        let is_meant = |library: &Library| stem(library.file).eq_ignore_ascii_case(stem(path));
        Self::BUILT_IN
            .into_iter()
            .find(|provider| {
                let variants = [DAT_2_0, DAT_1_2].map(|version| provider.variant(version));
                variants.iter().flat_map(|variant| variant.libraries).any(is_meant)
            })
            .unwrap_or_else(|| Self::Foreign(path.to_owned()))
    }

    /// The name that opens `device` with this provider, and needs no dat.conf line.
    pub fn adapter_name(&self, version: Version, device: impl std::fmt::Display) -> String {
        format!("{}{device}", self.variant(version).prefixes.first().unwrap_or(&""))
    }
}

#[cfg(test)]
mod tests {
    use super::Provider;

    #[test]
    fn a_library_is_known_by_its_stem() {
        for (library, provider) in [
            ("libdaplofa.so.2", Provider::RdmaCm),
            ("/opt/dapl.2/LibDaplOscm.so", Provider::Sockets),
            ("libdaploucm", Provider::Sockets),
            ("libdaplcma.so.1", Provider::RdmaCm),
            ("libdaplscm.so.2", Provider::Sockets),
            ("libdatrail-tcp.so", Provider::Tcp),
            ("/l/libdaplomcm.so.2", Provider::Foreign("/l/libdaplomcm.so.2".into())),
        ] {
            assert_eq!(Provider::of_library(library), provider);
        }
    }
}
