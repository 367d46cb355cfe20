//! Where settings come from, and which source overrides which.

use super::{Entry, Mistake, SETTINGS, Settings, domain::Clamping, file, settings::Row};
use std::{env, io, path::Path};

/// The file of host-wide defaults.
const HOST_FILE: &str = "/etc/datrail.conf";
const PREFIX: &str = "DATRAIL_";
/// The `DATRAIL_` variables that hold for the whole process, and so are not in the table.
const PROCESS_VARIABLES: [&str; 2] = ["IA", "ALLOCATOR"];
const DEFAULT: &str = "default";
const DAT_CONF: &str = "dat.conf";

/// All that can override the defaults, from the weakest to the strongest.
#[derive(Default)]
pub(super) struct Sources<'a> {
    pub provider_defaults: &'a str,
    pub host_file: &'a [u8],
    pub dat_conf_field: &'a str,
    pub variables: &'a [(String, String)],
}

/// A setting's value in effect.
pub struct Origin {
    pub name: &'static str,
    pub value: String,
    /// `default`, a file and its line, `dat.conf`, or a variable.
    pub source: String,
}

impl Settings {
    pub fn of(entry: &Entry) -> Self {
        Self::check(Some(entry), Mistake::log)
    }

    /// As `of`, but passes each mistake to `complain` instead of logging it. With no entry, only the
    /// host's file and the environment override the defaults.
    pub fn check(entry: Option<&Entry>, complain: impl FnMut(Mistake)) -> Self {
        load(entry, complain).settings
    }

    /// As `check`, but tells each value, and where it has come from.
    pub fn explain(entry: Option<&Entry>, complain: impl FnMut(Mistake)) -> Vec<Origin> {
        load(entry, complain).origins()
    }
}

fn load(entry: Option<&Entry>, mut complain: impl FnMut(Mistake)) -> Loaded {
    let host_file = file::read(Path::new(HOST_FILE)).unwrap_or_else(|error| {
        if error.kind() != io::ErrorKind::NotFound {
            complain(Mistake::UnreadableFile { path: HOST_FILE.into(), cause: error.to_string() });
        }
        Vec::new()
    });
    let variables: Vec<_> = env::vars_os()
        .map(|(name, value)| (name.to_string_lossy().into(), value.to_string_lossy().into()))
        .collect();
    let sources = Sources {
        provider_defaults: entry.map_or("", |entry| entry.provider.variant(entry.version).defaults),
        host_file: &host_file,
        dat_conf_field: entry.map_or("", |entry| &entry.settings),
        variables: &variables,
    };
    sources.load(complain)
}

impl Sources<'_> {
    pub fn load(&self, mut complain: impl FnMut(Mistake)) -> Loaded {
        let complain = &mut complain;
        let mut loaded =
            Loaded { settings: Settings::default(), sources: vec![String::new(); SETTINGS.len()] };
        for row in SETTINGS {
            loaded.set(DEFAULT, row.name, row.default, complain);
        }
        loaded.set_all(DEFAULT, self.provider_defaults, complain);
        for (number, line) in file::lines(self.host_file) {
            let text = line.split_once('#').map_or(&*line, |(text, _)| text);
            loaded.set_all(&format!("{HOST_FILE}:{number}"), text, complain);
        }
        loaded.set_all(DAT_CONF, self.dat_conf_field, complain);
        let set = self.variables.iter().filter(|(_, value)| !value.trim().is_empty());
        for (variable, value) in set.clone() {
            if let Some(row) = SETTINGS.iter().find(|row| row.stock_variable == Some(variable)) {
                loaded.set(variable, row.name, value, complain);
            }
        }
        for (variable, value) in set {
            if let Some((prefix, name)) = variable.split_at_checked(PREFIX.len())
                && prefix.eq_ignore_ascii_case(PREFIX)
                && !(prefix == PREFIX && PROCESS_VARIABLES.contains(&name))
            {
                loaded.set(variable, name, value, complain);
            }
        }
        loaded
    }
}

pub(super) struct Loaded {
    pub settings: Settings,
    /// For each row of `SETTINGS`, the source of its value.
    sources: Vec<String>,
}

impl Loaded {
    /// Takes `name=value` words. A value may have spaces, if its setting can read it whole.
    fn set_all<'a>(&mut self, source: &str, text: &'a str, complain: &mut impl FnMut(Mistake)) {
        // Only a word's first `=` ends a name. A filter for the log has more.
        let split =
            |word: &'a str| word.split_once('=').map_or([word, "", ""], |(a, b)| [a, "=", b]);
        let words: Vec<_> =
            text.split_whitespace().flat_map(split).filter(|it| !it.is_empty()).collect();
        let mut rest = &words[..];
        while let [name, after @ ..] = rest {
            let ["=", after @ ..] = after else {
                self.set(source, name, "", complain);
                rest = after;
                continue;
            };
            let next_name = after.windows(2).position(|pair| pair[1] == "=");
            let mut value = &after[..next_name.unwrap_or(after.len())];
            let is_readable = |row: &Row| {
                (row.store)(&mut Settings::default(), unquote(&value.join(" ")), &mut drop)
                    .is_some()
            };
            if value.len() > 1 && !position_of(name).is_some_and(|it| is_readable(&SETTINGS[it])) {
                value = &value[..1];
            }
            self.set(source, name, &value.join(" "), complain);
            rest = &after[value.len()..];
        }
    }

    fn set(&mut self, source: &str, name: &str, value: &str, complain: &mut impl FnMut(Mistake)) {
        let Some(index) = position_of(name) else {
            return complain(Mistake::UnknownSetting { source: source.into(), name: name.into() });
        };
        let Row { name, range, store, .. } = SETTINGS[index];
        if source == DAT_CONF && name.starts_with("log") {
            return complain(Mistake::NotForOneAdapter { name });
        }
        let mut clamp = |Clamping { number, used }| {
            complain(Mistake::Clamped { source: source.into(), name, range: range(), number, used })
        };
        match store(&mut self.settings, unquote(value), &mut clamp) {
            Some(()) => self.sources[index] = source.to_owned(),
            None => complain(Mistake::WrongValue {
                source: source.into(),
                name,
                range: range(),
                value: value.into(),
            }),
        }
    }

    fn origins(self) -> Vec<Origin> {
        let describe = |(row, source): (&Row, _)| Origin {
            name: row.name,
            value: (row.show)(&self.settings),
            source,
        };
        SETTINGS.iter().zip(self.sources).map(describe).collect()
    }
}

fn position_of(name: &str) -> Option<usize> {
    SETTINGS.iter().position(|row| row.name.eq_ignore_ascii_case(name))
}

/// Quotes reach a value when a job script passes it through one shell fewer than was meant.
fn unquote(value: &str) -> &str {
    value.trim().trim_matches(['"', '\'']).trim()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Multipath;

    fn load(field: &str, variables: &[(&str, &str)]) -> (Settings, Vec<String>) {
        let variables: Vec<_> = variables.iter().map(|&(k, v)| (k.into(), v.into())).collect();
        let mut complaints = Vec::new();
        let sources =
            Sources { dat_conf_field: field, variables: &variables, ..Sources::default() };
        (sources.load(|mistake| complaints.push(mistake.to_string())).settings, complaints)
    }

    #[test]
    fn later_sources_win() {
        let both = [("DATRAIL_MAX_INLINE", "0x10"), ("DAPL_MAX_INLINE", "040")];
        assert_eq!(load("", &[]).0.max_inline, 64);
        assert_eq!(load("Max_Inline=48", &[]).0.max_inline, 48);
        assert_eq!(load("max_inline=48", &both[1..]).0.max_inline, 32);
        assert_eq!(load("max_inline=48", &both).0.max_inline, 16);
    }

    #[test]
    fn settings_are_taken_as_people_save_them() {
        let clean = [
            ("DATRAIL_MULTIPATH", "always"),
            ("DATRAIL_RAILS", "ib0,ib1"),
            ("DATRAIL_QOS_MAP", "premium:96:5"),
            ("DAPL_IB_SL", "0xa"),
        ];
        let saved = [
            ("datrail_multipath", "ALWAYS\r"),
            ("DATRAIL_Rails", " ib0,\tib1,\r"),
            ("DATRAIL_QOS_MAP", "Premium:96:5\r"),
            ("DAPL_IB_SL", "\t0XA\r"),
            ("DATRAIL_TOS", "\r"),
        ];
        let (settings, complaints) = load("max_inline=8 qos=premium", &clean);
        assert!(settings.multipath == Multipath::Always && complaints.is_empty());
        assert_eq!(load("\tMAX_INLINE=8  Qos=Premium\r", &saved), (settings, complaints));
    }

    #[test]
    fn multipath_waits_longer_than_a_plain_connection_unless_told_otherwise() {
        let seconds = |field| load(field, &[]).0.path_wait().as_secs();
        assert_eq!(seconds(""), 39);
        assert_eq!(seconds("peer_timeout=100000"), 105);
        assert_eq!(seconds("peer_timeout=100000 reconnect_timeout=2000"), 2);
    }

    #[test]
    fn numbers_are_clamped() {
        let (settings, complaints) = load("tos=99999999999", &[]);
        assert_eq!(settings.tos, 255);
        assert_eq!(complaints, ["dat.conf: tos takes 0 to 255, not 99999999999; using 255"]);
    }

    #[test]
    fn mistakes_are_named_and_change_nothing() {
        let (settings, complaints) =
            load("tos=high", &[("DATRAIL_MAXINLINE", "1"), ("DATRAIL_IA", "1"), ("DAPL_X", "1")]);
        assert_eq!((settings, vec![]), load("", &[]));
        assert_eq!(
            complaints,
            [
                "dat.conf: tos takes 0 to 255, not \"high\"; ignored",
                "DATRAIL_MAXINLINE: there is no setting \"MAXINLINE\"; ignored"
            ]
        );
    }

    #[test]
    fn the_usual_spellings_work_in_a_variable_and_in_dat_conf() {
        for (name, plain, spellings) in [
            ("multipath", "always", &["1", "yes", "ON", "true", "'always'", "\"Always\""][..]),
            ("multipath", "off", &["0", "no", "False"]),
            ("monitor", "off", &["0", "NO"]),
            ("path_timeout", "5000", &["5s", "5 s", "5000ms", "5.0S", "'5s'"]),
            ("reconnect_timeout", "90000", &["1m30s", "1.5min"]),
            ("wait_spin", "2000", &["2ms", "2000us", "2000µs"]),
            ("rails", "ib0,ib1", &["ib0 ib1", "ib0, ib1", "'ib0 ib1'", "ib0 , ib1,"]),
            ("qos_map", "premium:8,economy:4", &["premium:8 economy:4", "premium:8, economy:4"]),
        ] {
            let expected = load(&format!("{name}={plain} tos=3"), &[]);
            assert!(expected.1.is_empty() && expected != load("tos=3", &[]));
            for value in spellings {
                let variable = format!("DATRAIL_{}", name.to_uppercase());
                assert_eq!(load("tos=3", &[(&variable, value)]), expected, "{value}");
                assert_eq!(load(&format!("{name}={value} tos=3"), &[]), expected, "{value}");
                assert_eq!(load(&format!("tos = 3 {name} = {value}"), &[]), expected, "{value}");
            }
        }
    }

    #[test]
    fn a_stray_word_spoils_no_setting_beside_it() {
        let (settings, complaints) = load("path_timeout=70 fast tos=3 = rails=ib[0", &[]);
        assert_eq!(settings.path_timeout.as_millis(), 70);
        assert!(complaints[0].contains("no setting \"fast\""), "{complaints:?}");
        assert!(complaints.last().unwrap().contains("rails takes"), "{complaints:?}");
        assert_eq!(load("path_timeout=-1s", &[]).1.len(), 1);
    }

    #[test]
    fn the_hosts_file_means_the_same_however_it_was_saved() {
        let read = |host_file: &[u8]| {
            Sources { host_file, ..Sources::default() }.load(|it| panic!("{it}")).settings
        };
        let expected = load("multipath=always rails=ib0,ib1", &[]).0;
        for text in [
            &b"multipath=always\nrails=ib0,ib1\n"[..],
            b"multipath=always\r\nrails=ib0,ib1\r\n",
            b"\xef\xbb\xbfmultipath=always\nrails=ib0,ib1\n",
            b"MULTIPATH=Always\nRails=ib0,ib1\n",
            b"multipath = always\n\trails\t=  \"ib0 ib1\"\n",
            b"# caf\xe9 tos=1\n\nmultipath=always # why\nrails=ib0,ib1#ib2\n",
            b"multipath=always rails=ib0,ib1",
        ] {
            assert_eq!(read(text), expected, "{}", text.escape_ascii());
        }
    }

    #[test]
    fn each_value_names_the_source_that_has_won() {
        let variables = [("DAPL_CM_TOS".into(), "300".into()), ("DATRAIL_QOS".into(), "x".into())];
        let sources = Sources {
            provider_defaults: "max_inline=200 hop_limit=1",
            host_file: b"tos=1 primary=spread\nhop_limit=2 qos=economy",
            dat_conf_field: "tos=2 primary=best",
            variables: &variables,
        };
        let origins = sources.load(drop).origins();
        for expected in [
            ("max_inline", "200", "default"),
            ("path_timeout", "600ms", "default"),
            ("hop_limit", "2", "/etc/datrail.conf:2"),
            ("qos", "economy", "/etc/datrail.conf:2"),
            ("primary", "best", "dat.conf"),
            ("tos", "255", "DAPL_CM_TOS"),
        ] {
            assert!(
                origins.iter().any(|it| (it.name, &*it.value, &*it.source) == expected),
                "{expected:?}"
            );
        }
    }

    #[test]
    fn each_value_that_is_shown_can_be_typed_again() {
        let dat_conf_field = "rails=^a,b*,10.0.0.0/8 qos_map=premium:8:3 gid_index=2 wait_spin=1ms";
        let loaded = Sources { dat_conf_field, ..Sources::default() }.load(|it| panic!("{it}"));
        let settings = loaded.settings.clone();
        let shown: String =
            loaded.origins().iter().map(|it| format!("{}={} ", it.name, it.value)).collect();
        let again = Sources { host_file: shown.as_bytes(), ..Sources::default() };
        assert_eq!(again.load(|it| panic!("{it}")).settings, settings);
    }
}
