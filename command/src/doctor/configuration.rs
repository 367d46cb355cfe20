//! Checks dat.conf, the settings and this process's limit on locked memory.

use super::Report;
use crate::output;
use datrail::inspect::{self, DAT_1_2, Entry, Mistake, Provider, Settings};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use std::{collections::BTreeSet, fmt};

/// A lower limit is reported as a problem. Debian's own dtest registers over ten times this.
const LEAST_LOCKED_MEMORY: u64 = 64 << 20;

pub fn check(report: &mut Report) {
    let mut mistakes = Vec::new();
    let entries = inspect::check_dat_conf(|mistake| mistakes.push(mistake));
    match &entries {
        Err(why) => report.problem("dat.conf", why.clone(), "correct DAT_OVERRIDE, or unset it"),
        Ok(entries) if entries.is_empty() && mistakes.is_empty() => {
            report.ok(
                "dat.conf",
                "there is no line for DAT 2.0 or 1.2, and none is needed".to_owned(),
            );
        }
        Ok(entries) if mistakes.is_empty() => {
            report.ok(
                "dat.conf",
                format!("{} lines for DAT 2.0 or 1.2, and none is wrong", entries.len()),
            );
        }
        Ok(_) => {}
    }
    for mistake in mistakes {
        report.problem(
            "dat.conf",
            mistake.to_string(),
            "mend it; `datrail list --dat-conf` prints correct lines",
        );
    }

    let entries = entries.unwrap_or_default();
    // One name may have a line for each version.
    for lines in entries.chunk_by(|a, b| a.version == b.version) {
        check_repeated_names(report, lines);
    }
    check_dat1_sockets(report, &entries);
    let advice = "`man 7 datrail` lists the settings";
    for mistake in self::mistakes(&entries) {
        match mistake.mistake {
            // The setting still has a value that works.
            Mistake::Clamped { .. } => report.warning("settings", mistake.to_string(), advice),
            _ => report.problem("settings", mistake.to_string(), advice),
        }
    }
    check_locked_memory(report);
}

pub struct SettingMistake {
    /// The adapter in whose line of dat.conf it is, if any.
    adapter: Option<String>,
    mistake: Mistake,
}

impl fmt::Display for SettingMistake {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.adapter {
            Some(name) => write!(formatter, "for {name}, {}", self.mistake),
            None => self.mistake.fmt(formatter),
        }
    }
}

/// The mistakes in the host's file and the environment, and then those in the settings of `entries`.
pub fn mistakes(entries: &[Entry]) -> Vec<SettingMistake> {
    let mut found = Vec::new();
    Settings::check(None, |mistake| found.push(SettingMistake { adapter: None, mistake }));
    let common = found.len();
    for entry in entries.iter().filter(|entry| !entry.settings.is_empty()) {
        Settings::check(Some(entry), |mistake| {
            if found[..common].iter().all(|it| it.mistake != mistake) {
                found.push(SettingMistake { adapter: Some(entry.name.clone()), mistake });
            }
        });
    }
    found
}

fn check_repeated_names(report: &mut Report, entries: &[Entry]) {
    for name in entries.iter().map(|entry| &entry.name).collect::<BTreeSet<_>>() {
        let lines: Vec<_> = entries.iter().filter(|entry| entry.name == *name).collect();
        if lines.len() > 1
            && let Ok(used) = inspect::look_up(name)
            && let Some(index) = lines.iter().position(|line| **line == used)
        {
            let (count, number) = (lines.len(), index + 1);
            let text = format!(
                "{count} lines are for {name}, and number {number} of them counts, on {}",
                used.device
            );
            report.warning("dat.conf", text, "remove the others, or give them names of their own");
        }
    }
}

fn check_dat1_sockets(report: &mut Report, entries: &[Entry]) {
    let is_meant = |entry: &&Entry| {
        (entry.version, &entry.provider) == (DAT_1_2, &Provider::Sockets)
            && inspect::place(entry, &Settings::check(Some(entry), drop)).is_ok()
    };
    let names: Vec<_> = entries.iter().filter(is_meant).map(|entry| &*entry.name).collect();
    if !names.is_empty() {
        let text =
            format!("{} cannot reach a peer that runs stock 1.2's libdaplscm", names.join(", "));
        report.warning(
            "dat.conf",
            text,
            "move all hosts of a job together, or use libdaplcma lines",
        );
    }
}

fn check_locked_memory(report: &mut Report) {
    let (limit, hard) = getrlimit(Resource::RLIMIT_MEMLOCK).unwrap_or_default();
    let hard =
        if hard == RLIM_INFINITY { "unlimited".to_owned() } else { output::bytes(hard as f64) };
    let text =
        format!("this process may lock {} (the hard limit is {hard})", output::bytes(limit as f64));
    let advice = "set `* - memlock unlimited` in /etc/security/limits.conf, and \
                  LimitMEMLOCK=infinity for the service that starts jobs";
    match limit {
        RLIM_INFINITY => report.ok("locked-memory", "unlimited".to_owned()),
        ..LEAST_LOCKED_MEMORY if inspect::ports().is_empty() => report.warning(
            "locked-memory",
            format!("{text}; TCP locks none, but Intel MPI refuses to start with so little"),
            advice,
        ),
        _ if inspect::ports().is_empty() => {
            report.ok("locked-memory", format!("{text}, and TCP locks none"))
        }
        ..LEAST_LOCKED_MEMORY => report.problem("locked-memory", text, advice),
        _ => report.warning(
            "locked-memory",
            format!("{text}, and a region counts again on each rail"),
            advice,
        ),
    }
}
