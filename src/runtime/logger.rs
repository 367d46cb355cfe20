//! The logger: one env_logger for each process.
//!
//! A line may be logged under a TCP stream's lock, where the program's `malloc` must not be called
//! (see `allocator`). env_logger keeps its buffer in a thread-local, for which libc would allocate
//! twice. `prepare_thread` and `adopt_destructor` each avoid one of the two.

use super::{
    cancellation, diagnostics,
    fork::PerProcess,
    log_sink::{self, Destination, Sink},
};
use env_logger::{Builder, Target, fmt::Formatter};
use log::{Level, LevelFilter, Log, Metadata, Record};
use once_cell::race::OnceBox;
use std::{
    cell::Cell,
    ffi::{c_int, c_void},
    hint,
    io::Write,
    process,
};

static DESTINATION: OnceBox<Destination> = OnceBox::new();

/// Starts to log what `filter` selects, which is in env_logger's syntax.
pub(super) fn install(filter: &str, destination: Destination) {
    // SAFETY: the call has no preconditions.
    let is_privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    // Whoever starts a set-user-ID program must not choose a file for it to write.
    if is_privileged && matches!(destination, Destination::File(_)) {
        return;
    }
    DESTINATION.get_or_init(|| Box::new(destination));
    let filter = Builder::new().parse_filters(filter).build();
    let level = filter.filter();
    if log::set_logger(Box::leak(Box::new(Logger { filter }))).is_ok() {
        log::set_max_level(level);
    }
}

struct Logger {
    /// Only selects lines. It takes no lock for that, so forked children share it.
    filter: env_logger::Logger,
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        self.filter.enabled(metadata)
    }

    fn log(&self, record: &Record<'_>) {
        // A signal handler that has interrupted a line would wait for its own thread's lock.
        if !self.filter.matches(record) || IS_WRITING.get() {
            return;
        }
        let _postponed = cancellation::postpone();
        // Formatted first, so that a `Display` which panics can be logged in its turn.
        let text = printable(record.args());
        let mut line = Record::builder();
        line.level(record.level()).target(record.target());

        IS_WRITING.set(true);
        WRITER.get().0.log(&line.args(format_args!("{text}")).build());
        IS_WRITING.set(false);
        if let Some((destructor, value)) = ADOPTED.take() {
            // SAFETY: env_logger has returned, so nothing refers to its thread-local. The standard
            // library marks that as destroyed, and env_logger then uses a new buffer for each line.
            unsafe { destructor(value) };
        }
    }

    fn flush(&self) {}
}

/// Formats and writes lines, under a lock that a forked child must not inherit.
struct Writer(env_logger::Logger);

static WRITER: PerProcess<Writer> = PerProcess::new();

impl Default for Writer {
    fn default() -> Self {
        let destination = DESTINATION.get().cloned().unwrap_or_default();
        let is_syslog = destination == Destination::Syslog;
        let pid = process::id();
        let rank = diagnostics::rank().map(|rank| format!(" rank {rank}")).unwrap_or_default();
        let origin = format!("{} pid {pid}{rank}", printable(log_sink::host_name()));
        let format = move |out: &mut Formatter, record: &Record<'_>| {
            let (level, target, text) = (record.level(), record.target(), record.args());
            if is_syslog {
                let priority = libc::LOG_USER | syslog_severity(level);
                return writeln!(out, "<{priority}>datrail[{pid}]: [{origin}] {text}");
            }
            writeln!(out, "[{} {origin} {level:<5} {target}] {text}", out.timestamp_millis())
        };
        let sink = Target::Pipe(Box::new(Sink::new(&destination)));
        Self(Builder::new().filter_level(LevelFilter::Trace).format(format).target(sink).build())
    }
}

fn syslog_severity(level: Level) -> c_int {
    match level {
        Level::Error => libc::LOG_ERR,
        Level::Warn => libc::LOG_WARNING,
        Level::Info => libc::LOG_INFO,
        Level::Debug | Level::Trace => libc::LOG_DEBUG,
    }
}

/// A name from a peer or a file must not end a line, or reach a terminal as an escape sequence.
pub fn printable(text: impl std::fmt::Display) -> String {
    text.to_string().replace(char::is_control, "?")
}

pub type Destructor = unsafe extern "C" fn(*mut c_void);

thread_local! {
    /// Whether this thread is inside env_logger.
    static IS_WRITING: Cell<bool> = const { Cell::new(false) };
    static ADOPTED: Cell<Option<(Destructor, *mut c_void)>> = const { Cell::new(None) };
}

/// Has libc allocate this thread's block of thread-locals now, if the log is on. For a library that
/// was loaded by `dlopen`, libc does that when the thread first uses one.
#[inline(always)]
pub fn prepare_thread() {
    if log::max_level() != LevelFilter::Off {
        hint::black_box(IS_WRITING.get());
    }
}

/// Takes over the destructor of env_logger's thread-local, to run it when the line has been
/// written. Returns false for that of any other. To register a destructor, libc calls `calloc`
/// and takes the lock that `dlopen` holds.
///
/// # Safety
/// `destructor` may be called once with `value`, on this thread, when `value` is not in use.
pub unsafe fn adopt_destructor(destructor: Destructor, value: *mut c_void) -> bool {
    let adopts = IS_WRITING.get() && ADOPTED.get().is_none();
    if adopts {
        ADOPTED.set(Some((destructor, value)));
    }
    adopts
}
