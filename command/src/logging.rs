//! Prints the library's log on standard error, at the level that `DATRAIL_LOG` asks for.

use log::{LevelFilter, Log, Metadata, Record};
use std::{env, panic};

struct Logger {
    shown: LevelFilter,
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= self.shown
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            eprintln!("{}: {}", record.level(), record.args());
        }
    }

    fn flush(&self) {}
}

pub fn start() {
    let shown = match env::var("DATRAIL_LOG").unwrap_or_default().trim() {
        "" | "0" => LevelFilter::Off,
        level => level.parse().unwrap_or(LevelFilter::Info),
    };
    log::set_logger(Box::leak(Box::new(Logger { shown }))).ok();
    // While the log is off, the library does not format the reasons that `session` needs.
    log::set_max_level(shown.max(LevelFilter::Error));
    // The library installs a panic hook that keeps quiet in a host program. The command's own
    // panics are to be printed, so that hook is removed again.
    datrail::inspect::start_log();
    drop(panic::take_hook());
}
