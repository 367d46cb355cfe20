//! The error of the layers below DAT, and the hook through which the `datrail` command learns why a
//! DAT call has failed.

use nix::errno::Errno;
use std::{fmt, io, sync::OnceLock};

pub type Result<T> = std::result::Result<T, Error>;

/// The class of an error, which `dat` turns into a return code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    NoResources,
    BadAddress,
    BadArgument,
    InUse,
    Denied,
    /// Nothing listens.
    Refused,
    Unsupported,
    Internal,
}

/// What went wrong.
#[derive(Debug)]
pub enum Cause {
    /// A system or verbs call has failed. `attempt` completes the sentence "cannot ...".
    Os { attempt: String, source: io::Error },
    /// A netdev, address or RDMA port cannot be found. `present` lists those that this host has.
    NotOnHost { problem: String, present: String },
    /// A PD, CQ or other object of one transport was passed to another.
    ForeignObject,
    /// The adapter or the endpoint lacks this feature.
    Unsupported(&'static str),
    /// Anything that no caller needs to tell apart by more than its `Fault`.
    Other(String),
}

/// One pointer wide, so that a result fits a register on the posting path.
#[derive(Debug)]
pub struct Error(Box<Details>);

const _: () = assert!(size_of::<Result<()>>() == size_of::<usize>());

#[derive(Debug)]
struct Details {
    fault: Fault,
    cause: Cause,
    /// What the user can do about it, from the innermost caller outwards.
    advice: Vec<String>,
}

impl Error {
    #[cold]
    fn caused_by(fault: Fault, cause: Cause) -> Self {
        Self(Box::new(Details { fault, cause, advice: Vec::new() }))
    }

    #[cold]
    pub fn new(fault: Fault, message: impl fmt::Display) -> Self {
        Self::caused_by(fault, Cause::Other(message.to_string()))
    }

    /// A failed system or verbs call, with advice where the cause is a limit.
    #[cold]
    pub fn os(attempt: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let source = cause.into();
        let (fault, advice) = match source.raw_os_error().unwrap_or(0) {
            libc::EMFILE | libc::ENFILE => (Fault::NoResources, Some("raise `ulimit -n`")),
            libc::ENOMEM | libc::ENOBUFS | libc::ENOSPC | libc::EAGAIN => {
                (Fault::NoResources, None)
            }
            libc::ECONNREFUSED => (Fault::Refused, None),
            libc::EOPNOTSUPP => (Fault::Unsupported, None),
            libc::EINVAL => (Fault::BadArgument, None),
            libc::EADDRINUSE => (Fault::InUse, Some("choose another qualifier")),
            libc::EACCES | libc::EPERM => (Fault::Denied, None),
            // ETIMEDOUT comes from a neighbour that does not answer.
            libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ETIMEDOUT => {
                (Fault::BadAddress, Some("check the routes"))
            }
            libc::EAFNOSUPPORT | libc::EADDRNOTAVAIL | libc::ENODEV => (Fault::BadAddress, None),
            _ => (Fault::Internal, None),
        };
        let mut error = Self::caused_by(fault, Cause::Os { attempt: attempt.to_string(), source });
        error.0.advice.extend(advice.map(String::from));
        error
    }

    /// As `os`, for a call that has just set `errno`.
    #[cold]
    pub fn last_os(attempt: impl fmt::Display) -> Self {
        Self::os(attempt, io::Error::last_os_error())
    }

    pub fn not_on_host(problem: String, present: String) -> Self {
        Self::caused_by(Fault::BadAddress, Cause::NotOnHost { problem, present })
    }

    pub fn foreign_object() -> Self {
        Self::caused_by(Fault::BadArgument, Cause::ForeignObject)
    }

    pub fn unsupported(feature: &'static str) -> Self {
        Self::caused_by(Fault::Unsupported, Cause::Unsupported(feature))
    }

    pub fn fault(&self) -> Fault {
        self.0.fault
    }

    pub fn cause(&self) -> &Cause {
        &self.0.cause
    }

    /// Keeps the cause, but changes the class to `fault` and adds advice.
    #[cold]
    pub fn with_advice(mut self, fault: Fault, advice: impl fmt::Display) -> Self {
        self.0.fault = fault;
        self.0.advice.push(advice.to_string());
        self
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Os { attempt, source } => {
                write!(formatter, "cannot {attempt}: {}", describe(source))
            }
            Self::NotOnHost { problem, present } => {
                write!(formatter, "{problem} (it has {present})")
            }
            Self::ForeignObject => {
                formatter.write_str("an object belongs to another kind of adapter")
            }
            Self::Unsupported(feature) => {
                write!(formatter, "this adapter or endpoint has no {feature}")
            }
            Self::Other(message) => formatter.write_str(message),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.0.cause)?;
        for advice in &self.0.advice {
            write!(formatter, "; {advice}")?;
        }
        Ok(())
    }
}

impl std::error::Error for Error {}

/// The text of `cause`. Its own `Display` calls `strerror_r`, which enters the program's hooks on
/// `malloc` and `free`, and so must not run under a TCP stream's lock.
pub fn describe(cause: &io::Error) -> String {
    match cause.raw_os_error() {
        Some(number) => format!("{} (os error {number})", Errno::from_raw(number).desc()),
        None => cause.to_string(),
    }
}

/// A DAT call that is about to return an error.
pub struct FailedCall<'a> {
    pub code: u32,
    /// `None` while the log is off, since reasons are then not formatted.
    pub reason: Option<&'a str>,
}

/// Only the command sets this. In `libdat2.so.2` it stays empty.
static FAILED_CALL_OBSERVER: OnceLock<fn(FailedCall<'_>)> = OnceLock::new();

/// Has `observer` called for each DAT call that fails, on the thread that made the call. Only the
/// first observer counts.
pub fn observe_failed_calls(observer: fn(FailedCall<'_>)) {
    FAILED_CALL_OBSERVER.get_or_init(|| observer);
}

pub fn report_failed_call(code: u32, reason: Option<&str>) {
    if let Some(observer) = FAILED_CALL_OBSERVER.get() {
        observer(FailedCall { code, reason });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advice_is_added_and_the_cause_is_kept() {
        let source = || io::Error::from_raw_os_error(libc::EMFILE);
        let error = Error::os("open a socket", source());
        assert_eq!(error.fault(), Fault::NoResources);
        let error = error.with_advice(Fault::BadAddress, "see `rdma link`");
        assert_eq!(error.fault(), Fault::BadAddress);
        let Cause::Os { source: kept, .. } = error.cause() else { panic!("{error:?}") };
        assert_eq!(kept.raw_os_error(), Some(libc::EMFILE));
        assert_eq!(
            error.to_string(),
            format!("cannot open a socket: {}; raise `ulimit -n`; see `rdma link`", source())
        );
    }
}
