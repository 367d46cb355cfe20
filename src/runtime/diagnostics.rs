//! The log, which is silent unless `DATRAIL_LOG` or `DAPL_DBG_TYPE` asks for it, and the choice
//! of libc's allocator for leak checks.

use super::{allocator, fork, logger};
use crate::config::parse_number;
use log::LevelFilter;
use std::{env, panic, sync::Once};

/// Sets the log up, once. The library carries its own copies of `log` and of the standard
/// library, so neither this logger nor this panic hook reaches a host written in Rust.
pub fn start() {
    static STARTED: Once = Once::new();
    fork::call_once(&STARTED, || {
        if !cfg!(test) {
            panic::set_hook(Box::new(|panic| log::error!("a bug in datrail: {panic}")));
        }
        let ours = env::var("DATRAIL_LOG").ok();
        let stock = env::var("DAPL_DBG_TYPE").ok();
        if let Some(filter) = filter(ours.as_deref(), stock.as_deref()) {
            logger::install(&filter);
        }
        match env::var("DATRAIL_ALLOCATOR").unwrap_or_default().trim() {
            "" | "private" => {}
            "libc" => allocator::use_libc(),
            other => log::warn!("DATRAIL_ALLOCATOR takes private or libc, not {other:?}; ignored"),
        }
    });
}

/// Whether the reason for a failure is worth formatting.
pub fn wanted() -> bool {
    start();
    log::max_level() != LevelFilter::Off
}

fn filter(ours: Option<&str>, stock_mask: Option<&str>) -> Option<String> {
    let level = match ours.map(str::trim).filter(|value| !value.is_empty()) {
        Some(modules) if modules.contains('=') => return Some(modules.to_owned()),
        Some("0") => LevelFilter::Off,
        // Whoever writes "1" or "yes" wants to see something.
        Some(level) => level.parse().unwrap_or(LevelFilter::Info),
        None => match parse_number(stock_mask?)? {
            0 => LevelFilter::Off,
            1 => LevelFilter::Error,
            2 | 3 => LevelFilter::Warn,
            _ => LevelFilter::Debug,
        },
    };
    (level != LevelFilter::Off).then(|| level.to_string())
}

#[cfg(test)]
mod tests {
    use super::filter;

    #[test]
    fn silent_unless_asked() {
        assert_eq!(filter(None, None), None);
        assert_eq!(filter(Some(""), Some("0")), None);
        assert_eq!(filter(Some("off"), Some("0xffff")), None);
    }

    #[test]
    fn either_variable_switches_it_on() {
        assert_eq!(filter(Some("Debug"), None).unwrap(), "DEBUG");
        assert_eq!(filter(Some("1"), None).unwrap(), "INFO");
        assert_eq!(filter(None, Some("3")).unwrap(), "WARN");
        assert_eq!(filter(None, Some("0x8")).unwrap(), "DEBUG");
    }
}
