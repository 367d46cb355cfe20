//! `datrail settings`: shows each setting's value in effect, and where that has come from.

use crate::output;
use anyhow::{Result, anyhow};
use datrail::inspect::{self, Origin, Settings};

#[derive(clap::Args)]
pub struct Options {
    /// Include this adapter's line of dat.conf; by default, that of the first adapter
    #[arg(long, value_name = "NAME")]
    ia: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn show(options: &Options) -> Result<()> {
    let entry = match &options.ia {
        Some(name) => Some(inspect::look_up(name).map_err(|error| anyhow!("{error}"))?),
        None => inspect::list().first().and_then(|first| inspect::look_up(&first.name).ok()),
    };
    let origins = Settings::explain(entry.as_ref(), output::complain);
    let adapter = entry.map(|entry| entry.name);
    if options.json {
        let settings: Vec<_> = origins
            .into_iter()
            .map(|it| serde_json::json!({"name": it.name, "value": it.value, "source": it.source}))
            .collect();
        return output::json(&serde_json::json!({"adapter": adapter, "settings": settings}));
    }
    let heading = [
        "SETTING".to_owned(),
        "SOURCE".to_owned(),
        adapter.map_or("VALUE".to_owned(), |name| format!("VALUE FOR {name}")),
    ];
    let row = |Origin { name, value, source }| [name.to_owned(), source, value];
    output::table([heading].into_iter().chain(origins.into_iter().map(row)).map(output::row))
}
