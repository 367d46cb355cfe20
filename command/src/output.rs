//! Tables, quantities and JSON.

use anyhow::Result;
use serde::Serialize;
use std::{
    io::{self, Write},
    time::Duration,
};
use tabwriter::TabWriter;

/// Columns are separated by tabs.
pub fn table(rows: impl IntoIterator<Item = String>) -> Result<()> {
    let mut writer = TabWriter::new(io::stdout().lock());
    rows.into_iter().try_for_each(|row| writeln!(writer, "{row}"))?;
    Ok(writer.flush()?)
}

/// On one line, so that a stream of them can be read line by line.
pub fn json(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(value)?)?)
}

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
