//! What an EP posts to: the QP of a plain connection, or a multipath connection.

use crate::{
    multipath,
    runtime::cancellation,
    transport::{
        Access, ConnectParams, ConnectRequest, Connection, Memory, Operation, PathStatistics,
        Poster, Region, Request, Result, Sge,
    },
};
use std::time::Instant;

/// Once it is dropped, a `Qp` touches no buffer and adds no completion.
#[repr(u8)]
pub enum Qp {
    /// An RC QP on verbs. The `Poster` is declared, and so dropped, first.
    Verbs(Poster, Box<dyn Connection>),
    /// A TCP connection, a UD QP, or an RC QP on Soft-iWARP.
    Other(Box<dyn Connection>),
    Multipath(multipath::Connection),
}

impl Qp {
    pub fn plain(connection: Box<dyn Connection>) -> Self {
        match connection.poster() {
            Some(poster) => Self::Verbs(poster, connection),
            None => Self::Other(connection),
        }
    }

    /// The QP number of a plain connection.
    pub fn number(&self) -> Option<u32> {
        match self {
            Self::Verbs(_, connection) | Self::Other(connection) => Some(connection.number()),
            Self::Multipath(_) => None,
        }
    }

    pub fn local_port(&self) -> u16 {
        match self {
            Self::Verbs(_, connection) | Self::Other(connection) => connection.local_port(),
            Self::Multipath(connection) => connection.local_port(),
        }
    }

    /// As `Connection::port_down_since`, for the first QP.
    pub fn port_down_since(&self) -> Option<Instant> {
        match self {
            Self::Verbs(_, connection) | Self::Other(connection) => connection.port_down_since(),
            Self::Multipath(connection) => connection.port_down_since(),
        }
    }

    pub fn connect(&mut self, params: ConnectParams) -> Result<()> {
        match self {
            Self::Verbs(_, connection) | Self::Other(connection) => connection.connect(params),
            Self::Multipath(connection) => connection.connect(params),
        }
    }

    pub fn accept(&mut self, request: Box<dyn ConnectRequest>, data: &[u8]) -> Result<()> {
        match self {
            Self::Verbs(_, connection) | Self::Other(connection) => {
                connection.accept(multipath::for_one_path(request)?, data)
            }
            Self::Multipath(connection) => connection.accept(request, data),
        }
    }

    /// Says that the program has been given the established event.
    pub fn note_established(&mut self) {
        if let Self::Multipath(connection) = self {
            connection.note_established();
        }
    }

    /// As `Connection::open_window`.
    pub fn open_window(&mut self, memory: Memory, access: Access) -> Result<Box<dyn Region>> {
        match self {
            Self::Verbs(_, connection) | Self::Other(connection) => {
                connection.open_window(memory, access)
            }
            Self::Multipath(connection) => connection.open_window(memory, access),
        }
    }

    /// As `Connection::stop`.
    pub fn stop(&mut self) -> Result<()> {
        match self {
            Self::Verbs(_, connection) | Self::Other(connection) => connection.stop(),
            Self::Multipath(connection) => {
                connection.stop();
                Ok(())
            }
        }
    }

    /// As `Connection::flushes_only_in_stop`.
    pub fn flushes_only_in_stop(&self) -> bool {
        matches!(self, Self::Other(connection) if connection.flushes_only_in_stop())
    }

    /// The state and counters of each path. Empty unless both sides have agreed to multipath.
    pub fn path_statistics(&self) -> Vec<PathStatistics> {
        match self {
            Self::Multipath(connection) => connection.path_statistics(),
            _ => Vec::new(),
        }
    }
}

/// What the post routine is compiled for: any `Qp`, or only the `Poster` of a plain one on verbs.
/// A post holds off `pthread_cancel` only if it may make a system call.
pub trait Target {
    fn of(qp: &mut Qp) -> Option<&mut Self>;
    fn post_request(&mut self, request: &Request<'_>) -> Result<()>;
    fn post_receive(&mut self, id: u64, segments: &[Sge]) -> Result<()>;
}

/// It is never given a bind, which `Ep::post_bind` posts to the `Qp`.
impl Target for Poster {
    #[inline(always)]
    fn of(qp: &mut Qp) -> Option<&mut Self> {
        match qp {
            Qp::Verbs(poster, _) => Some(poster),
            _ => None,
        }
    }

    #[inline(always)]
    fn post_request(&mut self, request: &Request<'_>) -> Result<()> {
        Poster::post_request(self, request)
    }

    #[inline(always)]
    fn post_receive(&mut self, id: u64, segments: &[Sge]) -> Result<()> {
        Poster::post_receive(self, id, segments)
    }
}

impl Target for Qp {
    #[inline(always)]
    fn of(qp: &mut Qp) -> Option<&mut Self> {
        Some(qp)
    }

    #[inline(always)]
    fn post_request(&mut self, request: &Request<'_>) -> Result<()> {
        #[inline(never)]
        fn post(connection: &mut dyn Connection, request: &Request<'_>) -> Result<()> {
            let _postponed = cancellation::postpone();
            connection.post_request(request)
        }
        match self {
            Self::Verbs(poster, _) if !matches!(request.operation, Operation::Bind(_)) => {
                poster.post_request(request)
            }
            Self::Multipath(connection) => connection.post_request(request),
            // The copy keeps `request` out of memory in the other arms.
            Self::Verbs(_, connection) | Self::Other(connection) => {
                post(&mut **connection, &{ *request })
            }
        }
    }

    #[inline(always)]
    fn post_receive(&mut self, id: u64, segments: &[Sge]) -> Result<()> {
        #[inline(never)]
        fn post(connection: &mut dyn Connection, id: u64, segments: &[Sge]) -> Result<()> {
            let _postponed = cancellation::postpone();
            connection.post_receive(id, segments)
        }
        match self {
            Self::Verbs(poster, _) => poster.post_receive(id, segments),
            Self::Multipath(connection) => connection.post_receive(id, segments),
            Self::Other(connection) => post(&mut **connection, id, segments),
        }
    }
}
