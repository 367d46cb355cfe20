//! dat.conf, the settings and this process's limit on locked memory.

use super::Report;
use crate::{messages, output};
use datrail::inspect::{self, Settings};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

/// Debian's own dtest registers over ten times this.
const LEAST_LOCKED_MEMORY: u64 = 64 << 20;

pub fn check(report: &mut Report) {
    let (entries, complaints) = messages::listen(inspect::read_dat_conf);
    match &entries {
        Err(why) => report.problem("dat.conf", why.clone(), "correct DAT_OVERRIDE, or unset it"),
        Ok(entries) if entries.is_empty() && complaints.is_empty() => {
            report.ok("dat.conf", "there is no line for DAT 2.0, and none is needed".to_owned());
        }
        Ok(entries) if complaints.is_empty() => {
            report
                .ok("dat.conf", format!("{} lines for DAT 2.0, and none is wrong", entries.len()));
        }
        Ok(_) => {}
    }
    for complaint in complaints {
        report.problem(
            "dat.conf",
            complaint,
            "mend it; `datrail list --dat-conf` prints correct lines",
        );
    }

    let advice = "`man 7 datrail` lists the settings";
    let (_, of_environment) = messages::listen(|| Settings::load(""));
    of_environment
        .iter()
        .for_each(|complaint| report.problem("settings", complaint.clone(), advice));
    for entry in entries.unwrap_or_default() {
        let (_, complaints) = messages::listen(|| Settings::of(&entry));
        for complaint in complaints.iter().filter(|complaint| !of_environment.contains(complaint)) {
            report.problem("settings", format!("for {}, {complaint}", entry.name), advice);
        }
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
