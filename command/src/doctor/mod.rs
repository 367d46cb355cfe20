//! `datrail doctor`: checks this host's configuration, ports and library, tries a transfer, and
//! reports each finding with advice.

pub mod configuration;
mod loading;
mod network;
mod transfer;

use crate::{list, output};
use anyhow::Result;
use serde::Serialize;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Options {
    /// Tell which DAT library this program would load
    binary: Option<PathBuf>,
    /// Try the transfer on this adapter only
    #[arg(long, value_name = "NAME")]
    ia: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// Something that may be intended, or may matter to some programs only.
    Warning,
    Problem,
}

#[derive(Serialize)]
struct Finding {
    level: Level,
    check: &'static str,
    text: String,
    advice: Option<String>,
}

/// Prints each finding as it comes, since a transfer that fails takes a while.
pub struct Report {
    findings: Vec<Finding>,
    is_shown: bool,
}

impl Report {
    fn add(&mut self, level: Level, check: &'static str, text: String, advice: Option<String>) {
        let text = output::printable(text);
        if self.is_shown {
            println!("{:<8} {check:<13} {text}", ["ok", "warning", "PROBLEM"][level as usize]);
            if let Some(advice) = &advice {
                println!("{:22} -> {advice}", "");
            }
        }
        self.findings.push(Finding { level, check, text, advice });
    }

    fn ok(&mut self, check: &'static str, text: String) {
        self.add(Level::Ok, check, text, None);
    }

    fn warning(&mut self, check: &'static str, text: String, advice: impl Into<String>) {
        self.add(Level::Warning, check, text, Some(advice.into()));
    }

    fn problem(&mut self, check: &'static str, text: String, advice: impl Into<String>) {
        self.add(Level::Problem, check, text, Some(advice.into()));
    }

    fn count(&self, level: Level) -> usize {
        self.findings.iter().filter(|finding| finding.level == level).count()
    }
}

/// Runs every check, and returns false if one has found a problem.
pub fn examine(options: &Options) -> Result<bool> {
    let adapter = options.ia.clone().or(list::take_forced_adapter());
    let mut report = Report { findings: Vec::new(), is_shown: !options.json };
    configuration::check(&mut report);
    network::check(&mut report);
    loading::check(&mut report, options.binary.as_deref());
    transfer::check(&mut report, adapter);
    let problems = report.count(Level::Problem);
    let warnings = report.count(Level::Warning);
    match options.json {
        true => {
            output::json(&serde_json::json!({"ok": problems == 0, "findings": report.findings}))?
        }
        false => println!("problems: {problems}, warnings: {warnings}"),
    }
    Ok(problems == 0)
}
