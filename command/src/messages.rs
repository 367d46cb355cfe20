//! The library's log, which is how it says why.

use log::{Level, LevelFilter, Log, Metadata, Record};
use std::{cell::RefCell, env, panic};

thread_local! {
    static HEARD: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

struct Listener {
    /// What is printed as well.
    shown: LevelFilter,
}

impl Log for Listener {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        if record.level() <= self.shown {
            eprintln!("{}: {}", record.level(), record.args());
        }
        if record.level() <= Level::Warn {
            HEARD.with_borrow_mut(|heard| {
                heard.iter_mut().for_each(|it| it.push(record.args().to_string()))
            });
        }
    }

    fn flush(&self) {}
}

pub fn start() {
    let shown = match env::var("DATRAIL_LOG").unwrap_or_default().trim() {
        "" | "0" => LevelFilter::Off,
        level => level.parse().unwrap_or(LevelFilter::Info),
    };
    log::set_logger(Box::leak(Box::new(Listener { shown }))).ok();
    log::set_max_level(shown.max(LevelFilter::Warn));
    // The library keeps its panics out of its host's output, but this is our own.
    datrail::inspect::start_log();
    drop(panic::take_hook());
}

/// Also returns the warnings and errors of this thread meanwhile.
pub fn listen<T>(act: impl FnOnce() -> T) -> (T, Vec<String>) {
    let outer = HEARD.replace(Some(Vec::new()));
    (act(), HEARD.replace(outer).unwrap_or_default())
}
