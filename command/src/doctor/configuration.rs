//! Checks dat.conf, the settings and this process's limit on locked memory.

use super::Report;
use crate::output;
use datrail::inspect::{self, Settings};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

/// A lower limit is reported as a problem. Debian's own dtest registers over ten times this.
const LEAST_LOCKED_MEMORY: u64 = 64 << 20;

pub fn check(report: &mut Report) {
    let mut mistakes = Vec::new();
    let entries = inspect::check_dat_conf(|mistake| mistakes.push(mistake));
    match &entries {
        Err(why) => report.problem("dat.conf", why.clone(), "correct DAT_OVERRIDE, or unset it"),
        Ok(entries) if entries.is_empty() && mistakes.is_empty() => {
            report.ok("dat.conf", "there is no line for DAT 2.0, and none is needed".to_owned());
        }
        Ok(entries) if mistakes.is_empty() => {
            report
                .ok("dat.conf", format!("{} lines for DAT 2.0, and none is wrong", entries.len()));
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

    let advice = "`man 7 datrail` lists the settings";
    let mut of_environment = Vec::new();
    Settings::check(None, |mistake| {
        report.problem("settings", mistake.to_string(), advice);
        of_environment.push(mistake);
    });
    for entry in entries.unwrap_or_default() {
        Settings::check(Some(&entry), |mistake| {
            if !of_environment.contains(&mistake) {
                report.problem("settings", format!("for {}, {mistake}", entry.name), advice);
            }
        });
    }
    check_locked_memory(report);
}

fn check_locked_memory(report: &mut Report) {
    let limit = getrlimit(Resource::RLIMIT_MEMLOCK).map_or(0, |(soft, _)| soft);
    let text = format!("this process may lock {}", output::bytes(limit as f64));
    let advice = "set `* - memlock unlimited` in /etc/security/limits.conf, and \
                  LimitMEMLOCK=infinity for the service that starts jobs";
    match limit {
        RLIM_INFINITY => report.ok("locked-memory", "unlimited".to_owned()),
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
