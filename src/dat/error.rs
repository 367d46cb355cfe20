//! The error of a DAT call: its return code and, if diagnostics are on, its reason.

use crate::{runtime::diagnostics, spec::*, transport};
use std::{fmt, num::NonZeroU32};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub struct Error {
    /// The type's spare value keeps a `Result<()>` in two registers.
    code: NonZeroU32,
    #[expect(clippy::box_collection, reason = "a thin pointer keeps results in registers")]
    reason: Option<Box<String>>,
}

/// An `Error` of a type and a subtype, with its reason in the manner of `format!`.
macro_rules! error {
    ($type:expr, $subtype:expr, $($reason:tt)+) => {
        $crate::dat::Error::new($type, $subtype, format_args!($($reason)+))
    };
}

/// Returns an `error!` from the enclosing function unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            return Err(error!($($error)+));
        }
    };
}

impl Error {
    #[cold]
    #[inline(never)]
    pub fn new(
        kind: DAT_RETURN_TYPE,
        subtype: DAT_RETURN_SUBTYPE,
        why: fmt::Arguments<'_>,
    ) -> Self {
        let reason = diagnostics::wanted().then(|| Box::new(why.to_string()));
        Self { code: const { NonZeroU32::new(DAT_CLASS_ERROR).unwrap() } | kind | subtype, reason }
    }

    /// Clears `DAT_CLASS_ERROR`, for codes where stock omits it: programs compare them unmasked.
    pub fn without_class_bit(self) -> Self {
        Self { code: NonZeroU32::new(self.code() & !DAT_CLASS_ERROR).unwrap_or(self.code), ..self }
    }

    pub fn code(&self) -> DAT_RETURN {
        self.code.get()
    }

    pub fn reason(&self) -> Option<&str> {
        self.reason.as_deref().map(String::as_str)
    }

    pub fn is(&self, kind: DAT_RETURN_TYPE) -> bool {
        self.code() & DAT_TYPE_MASK == kind
    }
}

impl From<transport::Error> for Error {
    #[cold]
    fn from(error: transport::Error) -> Self {
        let kind = match error.fault() {
            transport::Fault::NoResources => DAT_INSUFFICIENT_RESOURCES,
            transport::Fault::BadAddress | transport::Fault::Refused => DAT_INVALID_ADDRESS,
            transport::Fault::BadArgument => DAT_INVALID_PARAMETER,
            transport::Fault::InUse => DAT_CONN_QUAL_IN_USE,
            transport::Fault::Denied => DAT_PRIVILEGES_VIOLATION,
            transport::Fault::Unsupported => DAT_MODEL_NOT_SUPPORTED,
            transport::Fault::Internal => DAT_INTERNAL_ERROR,
        };
        error!(kind, DAT_NO_SUBTYPE, "{error}").without_class_bit()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(RETURN_TYPE_NAMES.name(self.code() & DAT_TYPE_MASK))?;
        if self.code() & DAT_SUBTYPE_MASK != DAT_NO_SUBTYPE {
            write!(formatter, " ({})", RETURN_SUBTYPE_NAMES.name(self.code() & DAT_SUBTYPE_MASK))?;
        }
        if let Some(reason) = &self.reason {
            write!(formatter, ": {reason}")?;
        }
        Ok(())
    }
}
