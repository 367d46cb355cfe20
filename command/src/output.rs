//! Formats the command's output, as tables or JSON, and the quantities in it.

use anyhow::Result;
pub use datrail::inspect::printable;
use serde::Serialize;
use std::{
    fmt::Display,
    io::{self, Write},
    time::Duration,
};
use tabwriter::TabWriter;

/// Prints `rows` with their tab-separated columns aligned.
pub fn table(rows: impl IntoIterator<Item = String>) -> Result<()> {
    let mut writer = TabWriter::new(io::stdout().lock());
    rows.into_iter().try_for_each(|row| writeln!(writer, "{row}"))?;
    Ok(writer.flush()?)
}

/// A row for `table`.
pub fn row(cells: impl IntoIterator<Item = impl Display>) -> String {
    cells.into_iter().map(printable).collect::<Vec<_>>().join("\t")
}

/// Prints a line on standard error.
pub fn complain(text: impl Display) {
    eprintln!("datrail: {}", printable(text));
}

/// Prints `value` as one line of JSON, so that a stream of values can be read line by line.
pub fn json(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(value)?)?)
}

/// A number of bytes to three digits, in decimal units, such as `65.5 kB`.
pub fn bytes(count: f64) -> String {
    let power = (0..5).find(|&power| count < 999.5 * 1000_f64.powi(power)).unwrap_or(5);
    let scaled = count / 1000_f64.powi(power);
    let decimals = if power == 0 || scaled >= 99.95 {
        0
    } else if scaled >= 9.995 {
        1
    } else {
        2
    };
    format!("{scaled:.decimals$} {}", ["B", "kB", "MB", "GB", "TB", "PB"][power as usize])
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=3600.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("it takes seconds, from 0.01 to 3600")
}
