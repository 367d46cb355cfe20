//! The log, which is silent unless `DATRAIL_LOG` or `DAPL_DBG_TYPE` asks for it, and the choice
//! of libc's allocator for leak checks.

use super::{allocator, cancellation, fork};
use crate::config::parse_number;
use log::{LevelFilter, Log, Metadata, Record};
use nix::errno::Errno;
use std::{env, io, panic, sync::Once};

/// Takes no lock, which a forked child could inherit. A line is one write.
struct Logger(env_filter::Filter);

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        self.0.enabled(metadata)
    }

    fn log(&self, record: &Record<'_>) {
        if self.0.matches(record) {
            let (_postponed, now) = (cancellation::postpone(), jiff::Timestamp::now());
            let (level, target, text) = (record.level(), record.target(), record.args());
            let line = format!("[{now:.3} {level:<5} {target}] {text}\n");
            while nix::unistd::write(io::stderr(), line.as_bytes()) == Err(Errno::EINTR) {}
        }
    }

    fn flush(&self) {}
}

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
            let filter = env_filter::Builder::new().parse(&filter).build();
            let level = filter.filter();
            if log::set_logger(Box::leak(Box::new(Logger(filter)))).is_ok() {
                log::set_max_level(level);
            }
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
