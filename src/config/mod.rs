//! The library's configuration: the adapters that dat.conf names, their providers, and the settings
//! that files and the environment give each adapter.

mod api;
mod dat_conf;
mod domain;
mod drained;
mod file;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod mistake;
mod provider;
mod qos;
mod rail_list;
mod settings;
mod sources;

pub use api::{Api, DAT_1_2, DAT_2_0, Version};
pub use dat_conf::{Entry, check_dat_conf, read_dat_conf};
pub use drained::{DRAINED_FOLDER, drained_rails};
pub use mistake::Mistake;
pub use provider::Provider;
pub use qos::{CLASSES, Qos, TrafficClass};
pub use rail_list::{RailList, Selector};
pub use settings::{ExtraPaths, IpVersion, Multipath, Primary, SETTINGS, Scheduling, Settings};
pub use sources::Origin;

/// Reads a number as C does: decimal, `0x` hexadecimal or `0` octal.
pub fn parse_number(text: &str) -> Option<u64> {
    let text = text.trim();
    match text.as_bytes() {
        [b'0', b'x' | b'X', ..] => u64::from_str_radix(&text[2..], 16).ok(),
        [b'0', _, ..] => u64::from_str_radix(text, 8).ok(),
        _ => text.parse().ok(),
    }
}

/// The adapter that `DATRAIL_IA` puts in place of whichever a program names.
pub fn forced_adapter() -> Option<String> {
    let name = std::env::var("DATRAIL_IA").ok()?;
    Some(name.trim().to_owned()).filter(|name| !name.is_empty())
}
