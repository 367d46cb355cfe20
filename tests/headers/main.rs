//! The committed headers are the ones that the Rust types give. `make headers` rewrites them.

mod generate;

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    ffi::OsString,
    fs,
    path::Path,
};

fn files(folder: &Path) -> BTreeMap<OsString, String> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name(), fs::read_to_string(entry.path()).unwrap())).collect()
}

#[test]
fn committed_headers_are_current() {
    let generated = generate::headers(Path::new(env!("CARGO_TARGET_TMPDIR"))).unwrap();
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("include/dat2");
    if env::var_os("UPDATE_HEADERS").is_some() {
        generated.iter().for_each(|(name, text)| fs::write(folder.join(name), text).unwrap());
    }
    let committed = files(&folder);
    let names = generated.keys().chain(committed.keys());
    let stale: BTreeSet<_> =
        names.filter(|name| generated.get(*name) != committed.get(*name)).collect();
    assert!(stale.is_empty(), "run `make headers`: {stale:?} differ");
}
