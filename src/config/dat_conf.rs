//! Finds and parses dat.conf, DAT's static registry of adapters.
//!
//! A line has eight fields: the adapter's name, the API version, `threadsafe` or `nonthreadsafe`,
//! `default` or `nondefault`, the provider's library, its version, the device, and settings.

use super::{Api, DAT_1_2, DAT_2_0, Mistake, Provider, Version, file};
use std::{env, ffi::OsStr, io, os::unix::ffi::OsStrExt, path::Path};

const USUAL_PLACES: [&str; 3] = ["/etc/dat.conf", "/etc/rdma/dat.conf", "/usr/local/etc/dat.conf"];
/// Where Red Hat keeps the lines for DAT 1.2, apart from those for 2.0.
const DAT1_PLACE: &str = "/etc/rdma/compat-dapl/dat.conf";
const MAX_NAME_BYTES: usize = 255;

/// One adapter of dat.conf.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: String,
    /// The version of DAT that the line or the name is meant for.
    pub version: Version,
    pub thread_safe: bool,
    pub provider: Provider,
    /// From field 7: a netdev, an IP address or this host's name. For `Sockets` it is an RDMA
    /// device, and for `Foreign` the whole field.
    pub device: String,
    /// For `Sockets`, the RDMA device's port number. Otherwise 0.
    pub port: u8,
    /// The last field: `name=value` settings.
    pub settings: String,
}

/// The entries that a program can open, in file order but with those of its own version first. Only an
/// unreadable `DAT_OVERRIDE` is an error.
pub fn read_dat_conf(api: Api) -> Result<Vec<Entry>, String> {
    check_dat_conf(api, Mistake::log)
}

/// As `read_dat_conf`, but passes each mistake to `complain` instead of logging it.
pub fn check_dat_conf(api: Api, mut complain: impl FnMut(Mistake)) -> Result<Vec<Entry>, String> {
    let named = env::var_os("DAT_OVERRIDE").unwrap_or_default();
    // A job script that was saved with CRLF line ends leaves a CR in the variable.
    let mut entries = match named.as_bytes().strip_suffix(b"\r").unwrap_or(named.as_bytes()) {
        [] => {
            let places = api.opens(DAT_1_2).then_some(DAT1_PLACE);
            let mut entries = read_first(places, &mut complain);
            entries.retain(|entry| entry.version == DAT_1_2);
            entries.extend(read_first(USUAL_PLACES, &mut complain));
            entries
        }
        path => {
            let path = Path::new(OsStr::from_bytes(path));
            read(path, &mut complain).map_err(|error| {
                format!("cannot read {}, which DAT_OVERRIDE names: {error}", path.display())
            })?
        }
    };
    entries.retain(|entry| api.opens(entry.version));
    entries.sort_by_key(|entry| entry.version != api.abi());
    Ok(entries)
}

/// The entries of the first of `places` that can be read.
fn read_first(
    places: impl IntoIterator<Item = &'static str>,
    complain: &mut impl FnMut(Mistake),
) -> Vec<Entry> {
    for path in places {
        match read(Path::new(path), complain) {
            Ok(entries) => return entries,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => {
                complain(Mistake::UnreadableFile { path: path.into(), cause: error.to_string() })
            }
        }
    }
    Vec::new()
}

fn read(path: &Path, complain: &mut impl FnMut(Mistake)) -> io::Result<Vec<Entry>> {
    let bytes = file::read(path)?;
    Ok(parse(&bytes, |line, cause| complain(Mistake::WrongLine { path: path.into(), line, cause })))
}

/// Skips each wrong line, and passes its number and the cause to `complain`.
pub(super) fn parse(bytes: &[u8], mut complain: impl FnMut(usize, String)) -> Vec<Entry> {
    let mut entries = Vec::new();
    for (number, line) in file::lines(bytes) {
        match split_fields(&line).and_then(|fields| parse_entry(&fields)) {
            Ok(entry) => entries.extend(entry),
            Err(cause) => complain(number, cause),
        }
    }
    entries
}

fn split_fields(line: &str) -> Result<Vec<String>, String> {
    let mut fields = Vec::new();
    let mut rest = line.trim_start();
    while !rest.is_empty() && !rest.starts_with('#') {
        let (field, after) = match rest.strip_prefix('"') {
            Some(quoted) => unquote(quoted).ok_or("a quote is never closed")?,
            None => {
                let (word, after) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
                (word.to_owned(), after)
            }
        };
        fields.push(field);
        rest = after.trim_start();
    }
    Ok(fields)
}

/// Splits the text after an opening quote into the field and what follows its closing quote. A
/// backslash escapes the character after it.
fn unquote(text: &str) -> Option<(String, &str)> {
    let mut field = String::new();
    let mut characters = text.chars();
    loop {
        match characters.next()? {
            '"' => return Some((field, characters.as_str())),
            '\\' => field.push(characters.next()?),
            other => field.push(other),
        }
    }
}

/// Returns `None` for a line that is valid, but is blank, `nondefault` or not for user-level DAT
/// 1.2 or 2.0.
fn parse_entry(fields: &[String]) -> Result<Option<Entry>, String> {
    let (name, api, threading, default, library, parameters, settings) = match fields {
        [] => return Ok(None),
        [name, api, threading, default, library, _version, parameters, last @ ..]
            if last.len() <= 1 =>
        {
            (name, api, threading, default, library, parameters, last.first())
        }
        _ => return Err(format!("it has {} fields, not 8", fields.len())),
    };
    if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains('\0') {
        return Err(format!("a name has 1 to {MAX_NAME_BYTES} characters"));
    }
    let (level, version) =
        api_version(api).ok_or_else(|| format!("{api:?} is not a version like u2.0"))?;
    let thread_safe = keyword(threading, "threadsafe")?;
    if !keyword(default, "default")? || level != 'u' || ![DAT_1_2, DAT_2_0].contains(&version) {
        return Ok(None);
    }
    let provider = Provider::of_library(library);
    let mut words = parameters.split_whitespace();
    let device = match provider {
        Provider::Foreign(_) => parameters,
        _ => words.next().ok_or("field 7 names no device")?,
    };
    let port = match words.next().unwrap_or("1") {
        port if provider.description().names_rdma_port => super::parse_number(port)
            .and_then(|number| number.try_into().ok())
            .ok_or_else(|| format!("{port:?} is not a port number"))?,
        _ => 0,
    };
    Ok(Some(Entry {
        name: name.clone(),
        version,
        thread_safe,
        provider,
        port,
        device: device.to_owned(),
        settings: settings.cloned().unwrap_or_default(),
    }))
}

/// Reads field 2, such as `u2.0`. Its letter is `u` for user level, or `k` for the kernel.
fn api_version(field: &str) -> Option<(char, Version)> {
    let level = field.chars().next()?.to_ascii_lowercase();
    let (major, minor) = matches!(level, 'u' | 'k').then(|| field[1..].split_once('.'))??;
    Some((level, Version { major: major.parse().ok()?, minor: minor.parse().ok()? }))
}

/// True for `word`, false for `nonword`. Only the start of the field counts, as in stock.
fn keyword(field: &str, word: &str) -> Result<bool, String> {
    let field_lower = field.to_ascii_lowercase();
    let negated = field_lower.strip_prefix("non");
    if negated.unwrap_or(&field_lower).starts_with(word) {
        Ok(negated.is_none())
    } else {
        Err(format!("{field:?} is neither {word} nor non{word}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINE: &str = r#"ib u2.0 nonthreadsafe default libdaplofa.so.2 dapl.2.0 "ib0 0" """#;

    fn parsed(text: impl AsRef<[u8]>) -> (Vec<Entry>, Vec<(usize, String)>) {
        let mut complaints = Vec::new();
        let entries = parse(text.as_ref(), |line, cause| complaints.push((line, cause)));
        (entries, complaints)
    }

    #[test]
    fn a_line_means_the_same_however_it_was_saved() {
        let expected = Entry {
            name: "ib".into(),
            version: DAT_2_0,
            thread_safe: false,
            provider: Provider::RdmaCm,
            device: "ib0".into(),
            port: 0,
            settings: String::new(),
        };
        for text in [
            format!("{LINE}\n").into_bytes(),
            LINE.into(),
            format!("\u{feff}{LINE}\r\n\r\n").into(),
            format!("  {} # comment", LINE.replace(' ', "\t")).into(),
            LINE.replace("u2.0 nonthreadsafe default", "U2.0 NonThreadSafe DEFAULT").into(),
            LINE.replace(" \"\"", "").into(),
            LINE.replace("ib0 0", "ib0").into(),
            LINE.replace("libdaplofa", "/usr/lib64/libdaplofa").into(),
            [b"# caf\xe9\n", LINE.as_bytes()].concat(),
        ] {
            assert_eq!(parsed(&text), (vec![expected.clone()], vec![]), "{text:?}");
        }
    }

    #[test]
    fn quotes_protect_spaces_hashes_and_quotes() {
        assert_eq!(split_fields(r#"a#b "c #\"d" "" #e"#).unwrap(), ["a#b", "c #\"d", ""]);
    }

    #[test]
    fn other_versions_and_nondefault_lines_are_passed_over() {
        for (from, to) in [("u2.0", "u1.1"), ("u2.0", "k2.0"), (" default", " nondefault")] {
            assert_eq!(parsed(LINE.replace(from, to)), (vec![], vec![]));
        }
    }

    #[test]
    fn a_wrong_line_is_named_and_spoils_no_other() {
        for (wrong, cause) in [
            ("one two".to_owned(), "2 fields"),
            (format!("{LINE} ninth"), "9 fields"),
            (format!("{LINE} \"open"), "never closed"),
            (LINE.replace("u2.0", "é2"), "not a version"),
            (LINE.replace("nonthreadsafe", "safe"), "neither threadsafe"),
            (LINE.replace("ib0 0", ""), "no device"),
            (LINE.replace("ofa", "oscm").replace("ib0 0", "mlx5_0 one"), "not a port number"),
            (format!("{}{LINE}", "x".repeat(254)), "1 to 255"),
        ] {
            let (entries, complaints) = parsed(format!("{LINE}\n{wrong}\n{LINE}"));
            assert_eq!((entries.len(), complaints.len(), complaints[0].0), (2, 1, 2));
            assert!(complaints[0].1.contains(cause), "{complaints:?}");
        }
    }
}
