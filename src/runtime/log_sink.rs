//! Where the lines of the log go: standard error, a file for each process, or syslog.
//!
//! Neither libc's `syslog` nor `io::Stderr` is used. Both take locks that a forked child may inherit,
//! and the first calls the program's `malloc`.

use nix::unistd;
use std::{
    fs::File,
    io::{self, Write},
    os::unix::{fs::OpenOptionsExt, net::UnixDatagram},
    process,
};

const SYSLOG_SOCKET: &str = "/dev/log";

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Destination {
    #[default]
    StandardError,
    Syslog,
    /// A path in which `%h` stands for the host's name, and `%p` for the process id.
    File(String),
}

impl Destination {
    /// A path without `%p` gets `.%h.%p` added, so that no two processes share a file.
    pub fn parse(text: &str) -> Self {
        match text.to_ascii_lowercase().as_str() {
            "stderr" => Self::StandardError,
            "syslog" => Self::Syslog,
            _ if text.contains("%p") => Self::File(text.to_owned()),
            _ if text.ends_with('/') => Self::File(format!("{text}datrail.%h.%p")),
            _ => Self::File(format!("{text}.%h.%p")),
        }
    }
}

pub fn host_name() -> String {
    unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// Takes one whole line with each write. It opens its destination for each, since a program may close
/// descriptors that it does not know of, and a file may be rotated.
pub struct Sink {
    destination: Destination,
    has_failed: bool,
}

impl Sink {
    pub fn new(destination: &Destination) -> Self {
        let destination = match destination {
            Destination::File(path) => Destination::File(
                path.replace("%p", &process::id().to_string()).replace("%h", &host_name()),
            ),
            other => other.clone(),
        };
        Self { destination, has_failed: false }
    }

    fn send(&self, line: &[u8]) -> io::Result<usize> {
        match &self.destination {
            Destination::StandardError => to_standard_error(line),
            Destination::Syslog => {
                let socket = UnixDatagram::unbound()?;
                socket.set_nonblocking(true)?;
                socket.send_to(line, SYSLOG_SOCKET)
            }
            // The name is easy to guess, so a link that another user has put there is not followed.
            Destination::File(path) => File::options()
                .append(true)
                .create(true)
                .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
                .open(path)?
                .write(line),
        }
    }
}

fn to_standard_error(line: &[u8]) -> io::Result<usize> {
    Ok(unistd::write(io::stderr(), line)?)
}

impl Write for Sink {
    /// A line that its destination refuses goes to standard error, where the first says why.
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let error = match self.send(line) {
            Err(error) if self.destination != Destination::StandardError => error,
            outcome => return outcome,
        };
        if !std::mem::replace(&mut self.has_failed, true) {
            let place = match &self.destination {
                Destination::File(path) => path,
                _ => SYSLOG_SOCKET,
            };
            to_standard_error(
                format!("datrail cannot log to {place:?}: {}\n", error.kind()).as_bytes(),
            )?;
        }
        to_standard_error(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
