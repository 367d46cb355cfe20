//! The values that settings admit, as people type them.

use super::parse_number;
use jiff::SignedDuration;
use std::{ops::RangeInclusive, time::Duration};

/// A number that was outside its setting's range.
pub(super) struct Clamping {
    pub number: u64,
    pub used: u64,
}

pub(super) type Complain<'a> = &'a mut dyn FnMut(Clamping);

/// The values that a setting admits.
pub(super) trait Domain<T> {
    /// `text` has no quotes, and no space at either end.
    fn parse(&self, text: &str, complain: Complain<'_>) -> Option<T>;
    fn describe(&self) -> String;
    /// Text that `parse` turns into `value`.
    fn show(&self, value: &T) -> String;
}

/// A number outside the range is clamped: old job scripts must keep working.
fn clamp(number: u64, range: &RangeInclusive<u32>, complain: Complain<'_>) -> u32 {
    let used = number.clamp((*range.start()).into(), (*range.end()).into());
    if used != number {
        complain(Clamping { number, used });
    }
    used as u32
}

impl Domain<u32> for RangeInclusive<u32> {
    fn parse(&self, text: &str, complain: Complain<'_>) -> Option<u32> {
        Some(clamp(parse_number(text)?, self, complain))
    }

    fn describe(&self) -> String {
        format!("{} to {}", self.start(), self.end())
    }

    fn show(&self, value: &u32) -> String {
        value.to_string()
    }
}

/// A time such as `1.5s`, or a bare number of the unit.
pub(super) struct Time {
    unit: Duration,
    symbol: &'static str,
    range: RangeInclusive<u32>,
}

pub(super) const fn millis(range: RangeInclusive<u32>) -> Time {
    Time { unit: Duration::from_millis(1), symbol: "ms", range }
}

pub(super) const fn micros(range: RangeInclusive<u32>) -> Time {
    Time { unit: Duration::from_micros(1), symbol: "µs", range }
}

impl Domain<Duration> for Time {
    fn parse(&self, text: &str, complain: Complain<'_>) -> Option<Duration> {
        let with_unit = || {
            let time = text.to_lowercase().parse::<SignedDuration>().ok()?;
            let units = Duration::try_from(time).ok()?.as_nanos().div_ceil(self.unit.as_nanos());
            Some(units.try_into().unwrap_or(u64::MAX))
        };
        Some(self.unit * clamp(parse_number(text).or_else(with_unit)?, &self.range, complain))
    }

    fn describe(&self) -> String {
        format!("{} {}", self.range.describe(), self.symbol)
    }

    fn show(&self, value: &Duration) -> String {
        format!("{}{}", value.as_nanos() / self.unit.as_nanos(), self.symbol)
    }
}

/// One of these words.
impl<T: Copy + PartialEq, const N: usize> Domain<T> for [(&str, T); N] {
    fn parse(&self, text: &str, _: Complain<'_>) -> Option<T> {
        let known = self.iter().find(|(word, _)| word.eq_ignore_ascii_case(text));
        known.map(|(_, value)| *value)
    }

    fn describe(&self) -> String {
        self.map(|(word, _)| word).join(", ")
    }

    fn show(&self, value: &T) -> String {
        self.iter().find(|(_, known)| known == value).map_or("", |(word, _)| word).to_owned()
    }
}

/// One of `words`, or any usual spelling of yes or no, which stand for `on` and `off`.
pub(super) struct Switch<T, Words> {
    pub words: Words,
    pub on: T,
    pub off: T,
}

pub(super) const ON_OR_OFF: Switch<bool, [(&str, bool); 2]> =
    Switch { words: [("on", true), ("off", false)], on: true, off: false };

impl<T: Copy, Words: Domain<T>> Domain<T> for Switch<T, Words> {
    fn parse(&self, text: &str, complain: Complain<'_>) -> Option<T> {
        match text.to_ascii_lowercase().as_str() {
            "1" | "on" | "yes" | "true" => Some(self.on),
            "0" | "off" | "no" | "false" => Some(self.off),
            _ => self.words.parse(text, complain),
        }
    }

    fn describe(&self) -> String {
        self.words.describe()
    }

    fn show(&self, value: &T) -> String {
        self.words.show(value)
    }
}

/// A value of the inner domain, or `auto`.
pub(super) struct Automatic<Inner>(pub Inner);

impl<T, Inner: Domain<T>> Domain<Option<T>> for Automatic<Inner> {
    fn parse(&self, text: &str, complain: Complain<'_>) -> Option<Option<T>> {
        if text.eq_ignore_ascii_case("auto") {
            Some(None)
        } else {
            self.0.parse(text, complain).map(Some)
        }
    }

    fn describe(&self) -> String {
        format!("auto, {}", self.0.describe())
    }

    fn show(&self, value: &Option<T>) -> String {
        value.as_ref().map_or("auto".to_owned(), |value| self.0.show(value))
    }
}

pub(super) struct Name;

impl Domain<String> for Name {
    fn parse(&self, text: &str, _: Complain<'_>) -> Option<String> {
        (!text.contains(char::is_whitespace)).then(|| text.to_owned())
    }

    fn describe(&self) -> String {
        "a name".to_owned()
    }

    fn show(&self, value: &String) -> String {
        value.clone()
    }
}

pub(super) struct Text;

impl Domain<String> for Text {
    fn parse(&self, text: &str, _: Complain<'_>) -> Option<String> {
        Some(text.to_owned())
    }

    fn describe(&self) -> String {
        "text".to_owned()
    }

    fn show(&self, value: &String) -> String {
        value.clone()
    }
}

/// The items of a list that has commas or spaces between them.
pub(super) fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(|it: char| it == ',' || it.is_whitespace()).filter(|item| !item.is_empty())
}
