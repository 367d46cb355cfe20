//! Derives the headers of DAT 1.2 from those of 2.0.
//!
//! A declaration or a macro gives way to that of the same name in `build/dat1.h.in`, and those that
//! 2.0 has added are left out.

use std::collections::BTreeMap;

/// The headers that have no counterpart in 1.2.
const ADDED_HEADERS: [&str; 3] = ["dat_ib_extensions.h", "datrail.h", "datrail_dat1.h"];

/// Each name that 2.0 has added has one of these in it, in upper or lower case.
const ADDED: &str = "CSP DAT_COMM FIELD_COMM COMMON_CONNECT _HA_ _EXTENSION EXTENDED VA_TYPE RMR_SCOPE \
    PROXY_TYPE CNO_PROXY CNO_FD CNO_TRIGGER FOR_EP INVALIDATE READ_TO_RMR STATE_CONNECTED_ DAT_DTOS \
    LOCAL_MM_ERROR SRQ_SHUTDOWN RESERVED_LMR PORT_IN_USE ZB_SUPPORTED CONTEXT_EXPOSURE SIGNAL_SAFE \
    PROVIDERS_RELATED";

fn is_added(name: &str) -> bool {
    ADDED.split_whitespace().any(|part| name.to_uppercase().contains(part))
}

fn identifiers(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|it: char| !it.is_alphanumeric() && it != '_').filter(|word| !word.is_empty())
}

/// The name of the macro, or of the enumerator or member, that a line declares.
fn name_in(line: &str) -> Option<&str> {
    match line.strip_prefix("#define ") {
        Some(rest) => identifiers(rest).next(),
        None if !line.starts_with("    ") => None,
        None if line.contains(" = ") => identifiers(line).next(),
        None => identifiers(line.strip_suffix(';')?).next_back(),
    }
}

/// The name of the one type, function or macro that a paragraph declares, after its comment.
fn name_of(paragraph: &str) -> Option<&str> {
    let code =
        paragraph.strip_prefix("/*").map_or(Some(paragraph), |it| it.split("*/\n").nth(1))?;
    match code.strip_suffix(';') {
        None => name_in(code).filter(|_| code.matches("#define").count() == 1),
        Some(function) if function.ends_with(')') => {
            identifiers(function).find(|word| !["typedef", "void", "DAT_RETURN"].contains(word))
        }
        Some(other) => identifiers(other).next_back(),
    }
}

/// `None` for a header that 1.2 lacks.
pub fn derive(name: &str, dat2: &str, replacements: &str) -> Option<String> {
    if ADDED_HEADERS.contains(&name) {
        return None;
    }
    let paragraphs: BTreeMap<_, _> =
        replacements.trim().split("\n\n").filter_map(|it| Some((name_of(it)?, it))).collect();
    let macros = replacements.lines().filter(|line| line.starts_with("#define"));
    let macros: BTreeMap<_, _> = macros.filter_map(|it| Some((name_in(it)?, it))).collect();
    let convert_line = |line: &str| match name_in(line) {
        Some(name) if is_added(name) => None,
        // Its value is beyond an int, which is all that C allows an enumerator.
        Some(name @ "DAT_NOT_IMPLEMENTED") => Some(macros[name].to_owned()),
        Some(name) => Some(macros.get(name).unwrap_or(&line).to_string()),
        None => Some(line.to_owned()),
    };
    let convert = |paragraph: &str| match name_of(paragraph) {
        Some(name) if is_added(name) => None,
        Some(name) if paragraphs.contains_key(name) => Some(paragraphs[name].to_owned()),
        _ if paragraph.starts_with("#ifndef DAT_EXTENSIONS") => None,
        name => {
            let lines = paragraph.lines().filter_map(convert_line);
            // The subtypes count up from 0 in both versions, so the later ones move down.
            let lines = lines.map(|line| match line.split_once(" = ") {
                Some((variant, _)) if name == Some("DAT_RETURN_SUBTYPE") => format!("{variant},"),
                _ => line,
            });
            Some(lines.collect::<Vec<_>>().join("\n")).filter(|it| !it.is_empty())
        }
    };
    let dat2 =
        dat2.replace(" \\\n", " \\\r").replace("<dat2/", "<dat/").replace("DAT 2.0", "DAT 1.2");
    let body: Vec<_> = dat2.trim().split("\n\n").filter_map(convert).collect();
    let body = body.join("\n\n").replace('\r', "\n").replace(",\n}", "\n}");
    let body = body.replace(",\n#define", "\n#define");
    Some(format!(
        "/* dat.pc defines this, and links libdat2. */\n#ifdef DATRAIL_DAT1_ON_DAT2\n{}#else\n\n{body}\n\n#endif\n",
        on_dat2(name)
    ))
}

/// What the header of this name is to a source that is built through dat.pc. That file selects it both
/// by a macro and by a folder, since build systems may drop the one, or search the other too late.
pub fn on_dat2(name: &str) -> String {
    format!("#include <dat2/datrail_dat1.h>\n#include <dat2/{name}>\n")
}
