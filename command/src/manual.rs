//! Writes the manual pages, from the command-line options and from the table of settings.

use anyhow::{Context, Result};
use datrail::inspect;
use std::{fs, path::Path};

/// Converts the Markdown of a setting's description to roff. A link keeps only its text.
fn roff(markdown: &str) -> String {
    let mut text =
        markdown.trim().replace('\\', "\\e").replace(['`', '['], "").replace('µ', "\\(mc");
    while let Some(link) =
        text.find("](").and_then(|start| Some(start..=start + text[start..].find(')')?))
    {
        text.replace_range(link, "");
    }
    text
}

pub fn write(command: clap::Command, folder: &Path) -> Result<()> {
    let [commands, topics] = ["man1", "man7"].map(|section| folder.join(section));
    let mut settings = String::new();
    for row in inspect::SETTINGS {
        let default = if row.default.is_empty() {
            String::new()
        } else {
            format!("; by default {}", row.default)
        };
        let stock = row.stock_variable.map(|name| format!(" Also {name}.")).unwrap_or_default();
        let (meaning, range) = (roff(row.meaning), roff(&(row.range)()));
        settings +=
            &format!(".TP\n.B {}\n{meaning}\nIt takes {range}{default}.{stock}\n", row.name);
    }
    let library = include_str!("../datrail.7.in").replace("@SETTINGS@\n", &settings);
    let write = || {
        fs::create_dir_all(&commands)?;
        fs::create_dir_all(&topics)?;
        clap_mangen::generate_to(command.disable_help_subcommand(true), &commands)?;
        fs::write(topics.join("datrail.7"), library)
    };
    write().with_context(|| format!("cannot write to {}", folder.display()))
}
