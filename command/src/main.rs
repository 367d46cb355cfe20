//! The `datrail` command: parses its arguments, and runs one of its subcommands.

// Rust's own start-up would ignore SIGPIPE, but `run` must hand the program the signal dispositions
// that the command was started with.
#![no_main]

mod bench;
mod check;
mod doctor;
mod drain;
mod installation;
mod list;
mod loader;
mod logging;
mod manual;
mod output;
mod procfs;
mod run;
mod session;
mod settings;
mod stat;

use clap::{CommandFactory, Parser};
use std::{ffi::c_int, io, path::PathBuf};

/// Lists, checks, runs, watches and measures uDAPL programs on datrail.
#[derive(Parser)]
#[command(name = "datrail", version, after_help = "The library and its settings: man 7 datrail")]
enum Command {
    /// Show every adapter name, and why one will not open
    List(list::Options),
    /// Check this host, and say how to mend what is wrong
    ///
    /// It ends with a transfer from each adapter to itself. The exit status is 1 if there is a
    /// problem, and 0 if there are only warnings.
    Doctor(doctor::Options),
    /// Run an unmodified program on this library
    ///
    /// The program takes the place of this command, so its signals and exit status are its own.
    Run(run::Options),
    /// Show the traffic of running processes on each rail, and what is degraded
    ///
    /// A side counts what it posts and what it receives. A peer's RDMA writes and reads pass
    /// unseen, so look at the side that posts them.
    Stat(stat::Options),
    /// Prove each rail between two hosts, and the failover between them
    ///
    /// Start it with no host on one machine, and then with that machine's address on another. The
    /// exit status is 1 if anything has failed.
    Check(check::Options),
    /// Move all connections off a rail, so that it can be serviced
    ///
    /// It needs root. The exit status is 1 if a connection cannot leave the rail.
    Drain(drain::Options),
    /// Measure latency and bandwidth, on one rail and on all
    ///
    /// Start it with no host on one machine, and then with that machine's address on another.
    Bench(bench::Options),
    /// Show each setting's value in effect, and where it has come from
    Settings(settings::Options),
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

/// Returns false if the subcommand has found a problem.
fn execute(command: Command) -> anyhow::Result<bool> {
    match command {
        Command::List(options) => list::list(&options)?,
        Command::Doctor(options) => return doctor::examine(&options),
        Command::Run(options) => match run::run(options)? {},
        Command::Stat(options) => return stat::show(&options),
        Command::Check(options) => return check::check(&options),
        Command::Drain(options) => return drain::drain(&options),
        Command::Bench(options) => bench::bench(&options)?,
        Command::Settings(options) => settings::show(&options)?,
        Command::Completions { shell } => {
            clap_complete::generate(shell, &mut Command::command(), "datrail", &mut io::stdout());
        }
        Command::Manual { folder } => manual::write(Command::command(), &folder)?,
    }
    Ok(true)
}

#[unsafe(no_mangle)]
extern "C" fn main() -> c_int {
    logging::start();
    let outcome =
        execute(Command::parse()).inspect_err(|error| output::complain(format!("{error:#}")));
    // Unlike a return, this flushes Rust's standard output.
    std::process::exit(match outcome {
        Ok(true) => 0,
        Ok(false) => 1,
        Err(error) => error.downcast_ref().map_or(1, run::NotStarted::status),
    })
}
