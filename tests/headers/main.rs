//! The committed headers are the ones that the Rust types give. `make headers` rewrites them.

mod dat1;
mod generate;

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::Path,
};

fn files(include: &Path) -> BTreeMap<String, String> {
    let name = |path: &Path| path.strip_prefix(include).unwrap().display().to_string();
    let paths = glob::glob("include/**/*.h").unwrap().map(Result::unwrap);
    paths.map(|path| (name(&path), fs::read_to_string(path).unwrap())).collect()
}

#[test]
fn committed_headers_are_current() {
    let generated = generate::headers(Path::new(env!("CARGO_TARGET_TMPDIR"))).unwrap();
    let folder = Path::new("include");
    if env::var_os("UPDATE_HEADERS").is_some() {
        generated.iter().for_each(|(name, text)| fs::write(folder.join(name), text).unwrap());
    }
    let committed = files(folder);
    let names = generated.keys().chain(committed.keys());
    let stale: BTreeSet<_> =
        names.filter(|name| generated.get(*name) != committed.get(*name)).collect();
    assert!(stale.is_empty(), "run `make headers`: {stale:?} differ");
}
