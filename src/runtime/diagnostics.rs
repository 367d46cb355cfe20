//! The log, which is silent unless a setting or `DAPL_DBG_TYPE` asks for it, and the choice
//! of libc's allocator for leak checks.

use super::{allocator, fork, log_sink::Destination, logger};
use crate::config::{Settings, parse_number};
use log::LevelFilter;
use once_cell::race::OnceBox;
use std::{env, panic, sync::Once};

/// The log target of the lines that the setting `log_summary` asks for.
pub const SUMMARY: &str = "summary";
/// The variables in which launchers give a process its MPI rank. Slurm's is last, since it may be that
/// of another launcher's daemon.
const RANK_VARIABLES: [&str; 5] =
    ["PMI_RANK", "OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID"];

pub fn rank() -> Option<u32> {
    static RANK: OnceBox<Option<u32>> = OnceBox::new();
    let read = |name| env::var(name).ok()?.trim().parse().ok();
    *RANK.get_or_init(|| Box::new(RANK_VARIABLES.into_iter().find_map(read)))
}

/// Sets the log up, once. The library carries its own copies of `log` and of the standard
/// library, so neither this logger nor this panic hook reaches a host written in Rust.
pub fn start() {
    static STARTED: Once = Once::new();
    fork::call_once(&STARTED, || {
        // Read now, since the program may be changing its environment when a line is logged.
        rank();
        if !cfg!(test) {
            panic::set_hook(Box::new(|panic| log::error!("a bug in datrail: {panic}")));
        }
        // Each adapter logs the mistakes in the settings when it is opened.
        let Settings { log, log_to, log_summary, .. } = Settings::check(None, drop);
        let stock = env::var("DAPL_DBG_TYPE").ok();
        let is_unset = log.is_empty() && stock.is_none();
        let ours = if is_unset && !log_to.is_empty() { "warn" } else { &log };
        let summary = log_summary.then(|| format!("{SUMMARY}=info"));
        let filters: Vec<_> =
            filter(Some(ours), stock.as_deref()).into_iter().chain(summary).collect();
        if !filters.is_empty() {
            let destination = if log_to.is_empty() {
                Destination::default()
            } else {
                Destination::parse(&log_to)
            };
            logger::install(&filters.join(","), destination);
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
