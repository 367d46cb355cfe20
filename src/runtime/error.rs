//! The error of the layers below DAT: a class, which `dat` turns into a return code, and a message.

use nix::errno::Errno;
use std::{fmt, io};

pub type Result<T> = std::result::Result<T, Error>;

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

/// Boxed, so that a result fits a register on the posting path.
#[derive(Debug)]
pub struct Error(Box<(Fault, String)>);

impl Error {
    #[cold]
    pub fn new(fault: Fault, message: impl fmt::Display) -> Self {
        Self(Box::new((fault, message.to_string())))
    }

    /// A failed system or verbs call, with advice where the cause is a limit.
    #[cold]
    pub fn os(attempt: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let (fault, advice) = match cause.raw_os_error().unwrap_or(0) {
            libc::EMFILE | libc::ENFILE => (Fault::NoResources, "; raise `ulimit -n`"),
            libc::ENOMEM | libc::ENOBUFS | libc::ENOSPC | libc::EAGAIN => (Fault::NoResources, ""),
            libc::ECONNREFUSED => (Fault::Refused, ""),
            libc::EOPNOTSUPP => (Fault::Unsupported, ""),
            libc::EINVAL => (Fault::BadArgument, ""),
            libc::EADDRINUSE => (Fault::InUse, "; choose another qualifier"),
            libc::EACCES | libc::EPERM => (Fault::Denied, ""),
            // The last is for a neighbour that does not answer.
            libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ETIMEDOUT => {
                (Fault::BadAddress, "; check the routes")
            }
            libc::EAFNOSUPPORT | libc::EADDRNOTAVAIL | libc::ENODEV => (Fault::BadAddress, ""),
            _ => (Fault::Internal, ""),
        };
        Self::new(fault, format_args!("cannot {attempt}: {}{advice}", describe(&cause)))
    }

    /// As `os`, for a call that has just set `errno`.
    #[cold]
    pub fn last_os(attempt: impl fmt::Display) -> Self {
        Self::os(attempt, io::Error::last_os_error())
    }

    pub fn foreign_object() -> Self {
        Self::new(Fault::BadArgument, "an object belongs to another kind of adapter")
    }

    pub fn unsupported(what: &str) -> Self {
        Self::new(Fault::Unsupported, format_args!("this adapter or endpoint has no {what}"))
    }

    pub fn fault(&self) -> Fault {
        self.0.0
    }

    pub fn with_advice(self, fault: Fault, advice: impl fmt::Display) -> Self {
        Self::new(fault, format_args!("{self}; {advice}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0.1)
    }
}

/// The text of `cause`. Its own `Display` calls `strerror_r`, which enters the program's hooks on
/// `malloc` and `free`, and so must not run under a TCP stream's lock.
pub fn describe(cause: &io::Error) -> String {
    match cause.raw_os_error() {
        Some(number) => format!("{} (os error {number})", Errno::from_raw(number).desc()),
        None => cause.to_string(),
    }
}
