//! Reliable connections on one port, whatever carries them.
//!
//! The interface has the shape of verbs: domains, registered memory, queues of work and
//! queues of completions. Observers are called on the library's threads, with no lock held.

mod backoff;
mod discovery;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
pub mod netdev;
mod path;
mod scratch;
mod socket;
mod tcp;
mod verbs;
mod work;

pub use crate::runtime::error::{Error, Fault, Result};
pub use discovery::{
    discover, discover_for_programs, find_home, find_rails, locate, open, open_interface,
};
pub use netdev::PortName;
pub use path::*;
pub use scratch::Scratch;
#[cfg(test)]
pub use verbs::sequence;
pub use verbs::{ExpressConnection, ExpressQueue, port_behind, ports};
pub use work::*;

use crate::config::Qos;
use std::{
    any::Any,
    net::{IpAddr, SocketAddr},
    os::fd::AsFd,
    sync::Arc,
};

pub type Observer<Event> = Arc<dyn Fn(Event) + Send + Sync>;

/// An open port with one IP address.
pub trait Adapter: Send + Sync {
    fn info(&self) -> &AdapterInfo;
    /// Facts for the provider-specific attributes, as they are now.
    fn describe(&self) -> Vec<(&'static str, String)>;
    /// The port and its state, for the log when a peer cannot be reached.
    fn condition(&self) -> String;
    fn create_domain(&self) -> Result<Arc<dyn Domain>>;
    fn create_completion_queue(
        &self,
        depth: u32,
        wake: Wake,
        on_overflow: Observer<()>,
    ) -> Result<Arc<dyn CompletionQueue>>;
    /// A connection that takes receives at once, and requests when it is established.
    fn create_connection(&self, spec: ConnectionSpec<'_>) -> Result<Box<dyn Connection>>;
    fn create_path(&self, spec: ConnectionSpec<'_>, path: PathSpec) -> Result<Box<dyn Path>>;
    /// An endpoint for datagrams. It takes requests at once, and each connect or accept on it
    /// ends in one event.
    fn create_datagrams(&self, _spec: ConnectionSpec<'_>) -> Result<Box<dyn Connection>> {
        Err(Error::unsupported("datagrams"))
    }
    /// Listens until the result is dropped.
    fn listen(
        &self,
        qualifier: u64,
        on_request: Observer<Box<dyn ConnectRequest>>,
    ) -> Result<Listener>;
}

pub type Listener = Box<dyn Any + Send>;

#[derive(Clone, Debug)]
pub struct AdapterInfo {
    pub device: String,
    /// Adapters for which this is the same can use each other's domains.
    pub memory_owner: String,
    pub interface: netdev::Interface,
    /// Whether a completion means that the peer has the data, as several paths need.
    pub has_paths: bool,
    /// Whether it pays to make a connection before it is needed.
    pub is_slow_to_connect: bool,
    /// The port number is zero.
    pub address: SocketAddr,
    pub hardware_version: u32,
    pub has_immediate: bool,
    pub has_atomics: bool,
    /// Whether it can open memory to one connection alone.
    pub has_windows: bool,
    /// Whether it can close a window of the peer's.
    pub can_invalidate: bool,
    /// The longest datagram, if it has datagrams.
    pub datagram_bytes: Option<u32>,
    pub limits: Limits,
    pub private_data: PrivateDataLimits,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub connections: u32,
    pub queue_depth: u32,
    pub segments: u32,
    pub read_segments: u32,
    pub responder_resources: u32,
    pub initiator_depth: u32,
    pub message_bytes: u32,
    pub completion_queues: u32,
    pub completion_depth: u32,
    pub domains: u32,
    pub regions: u32,
    pub region_bytes: u64,
    pub shared_queues: u32,
    pub shared_depth: u32,
    pub shared_segments: u32,
}

/// Bytes of the program's own that each step of a handshake can carry.
#[derive(Clone, Copy, Debug)]
pub struct PrivateDataLimits {
    pub request: usize,
    pub accept: usize,
    pub reject: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdapterEvent {
    PortDown,
    PortUp,
    /// The device failed or was removed. Nothing on it works again.
    Failed,
}

/// Memory and connections that may be used together.
pub trait Domain: Any + Send + Sync {
    fn register(&self, memory: Memory, access: Access) -> Result<Box<dyn Region>>;
    /// Stores the data that has reached this host for the domain's regions, as an adapter would
    /// have done on its arrival. The caller holds no lock.
    fn place_arrived_data(&self) {}
    /// Copies what an inline request would send, if that is allowed. `out` is as long.
    fn load_inline(&self, segments: &[Sge], out: &mut [u8]) -> bool;
    fn create_shared_queue(&self, depth: u32, segments: u32) -> Result<Arc<dyn SharedQueue>>;
}

/// Registered memory. Nothing touches it once this has been dropped.
pub trait Region: Send + Sync {
    fn local_key(&self) -> u32;
    fn remote_key(&self) -> u32;
}

/// Receives that any of several connections may consume.
pub trait SharedQueue: Any + Send + Sync {
    fn post_receive(&self, id: u64, segments: &[Sge]) -> Result<()>;
    fn grow(&self, depth: u32) -> Result<()>;
    /// Calls `on_low` once, when a message leaves fewer receives than that. It may be called
    /// under any lock.
    fn watch(&self, low_watermark: u32, on_low: Observer<()>) -> Result<()>;
}

/// Which completions make an armed queue's descriptor readable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    Any,
    /// Failures, and messages whose sender has asked for it.
    Solicited,
}

/// To sleep without missing a completion: `arm`, `poll` until it is empty, and then wait
/// for the descriptor to be readable.
pub trait CompletionQueue: Any + AsFd + Send + Sync {
    /// Fills the start of `batch`, and returns how much of it.
    fn poll(&self, batch: &mut Batch) -> usize;
    /// Clears the descriptor, and has the next completion make it readable. True if a solicited
    /// message has come since the last time, whose completion may say `is_quiet` all the same.
    fn arm(&self) -> bool;
    fn grow(&self, depth: u32) -> Result<()>;
}

pub struct ConnectionSpec<'a> {
    pub domain: &'a Arc<dyn Domain>,
    pub requests: QueueSpec<'a>,
    pub receives: QueueSpec<'a>,
    pub shared_receives: Option<&'a Arc<dyn SharedQueue>>,
    /// The side that accepts uses this only if the request is unmarked.
    pub qos: Qos,
    pub observer: Observer<ConnectionEvent>,
}

pub struct QueueSpec<'a> {
    /// `None` promises that nothing is posted in this direction.
    pub completions: Option<&'a Arc<dyn CompletionQueue>>,
    pub depth: u32,
    pub segments: u32,
}

#[derive(Clone, Debug)]
pub struct ConnectParams {
    /// The port number is ignored.
    pub address: SocketAddr,
    pub qualifier: u64,
    pub private_data: Vec<u8>,
    pub responder_resources: u32,
    pub initiator_depth: u32,
    pub paths: Paths,
    /// When the program's timeout ends the attempt.
    pub deadline: Option<std::time::Instant>,
}

/// One reliable connection. Once it is dropped, it touches no buffer and adds no completion.
pub trait Connection: Send {
    /// What `Completion::connection` holds for this connection's completions.
    fn number(&self) -> u32;
    fn local_port(&self) -> u16;
    fn connect(&mut self, params: ConnectParams) -> Result<()>;
    fn accept(&mut self, request: Box<dyn ConnectRequest>, private_data: &[u8]) -> Result<()>;
    fn post_request(&mut self, request: &Request<'_>) -> Result<()>;
    fn post_receive(&mut self, id: u64, segments: &[Sge]) -> Result<()>;
    /// Memory that this connection's peer alone may reach, once `Operation::Bind` has been
    /// posted for its remote key. It must be kept until that has completed, and be dropped before
    /// the connection is.
    fn open_window(&mut self, _memory: Memory, _access: Access) -> Result<Box<dyn Region>> {
        Err(Error::unsupported("windows"))
    }
    /// Tells the peer, and starts to flush whatever is or will be posted. An error means
    /// that no flush will come.
    fn stop(&mut self) -> Result<()>;
    /// A cheaper way to post, where the cost of this one would show.
    fn express(&self) -> Option<ExpressConnection> {
        None
    }
    /// The paths of a connection that has several.
    fn path_statistics(&self) -> Vec<PathStatistics> {
        Vec::new()
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum ConnectionEvent {
    /// With the private data of the accept, on the side that connected.
    Established(Vec<u8>),
    /// A peer for datagrams has been found.
    Resolved(Box<Resolution>),
    /// The peer's program said no, with this private data.
    Rejected(Vec<u8>),
    /// Nothing listens, or the peer gave up the handshake.
    Refused,
    /// The peer does not answer, or no longer.
    Unreachable,
    Disconnected,
    /// The handshake or the path failed.
    Broken,
    /// The peer did what this side's adapter had to refuse.
    QpFatal,
    /// A connection with several paths has only one left, or has more again.
    DownToOnePath,
    UpToSeveralPaths,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Resolution {
    /// Good for every endpoint of the domain, for as long as that lasts.
    pub destination: Remote,
    pub peer: SocketAddr,
    /// What the peer sent, on either side.
    pub private_data: Vec<u8>,
    pub is_passive: bool,
}

impl Resolution {
    fn of(peer: SocketAddr, private_data: Vec<u8>, is_passive: bool) -> Self {
        Self { destination: Remote::default(), peer, private_data, is_passive }
    }
}

/// A peer's request to connect. Dropping it refuses the request.
pub trait ConnectRequest: Any + Send {
    fn peer(&self) -> SocketAddr;
    fn private_data(&self) -> &[u8];
    /// A join looks like a request for one path.
    fn paths(&self) -> Paths;
    fn is_datagram(&self) -> bool {
        false
    }
    fn reject(self: Box<Self>, private_data: &[u8]);
}

/// The port for a qualifier. Large ones fold as stock folds them, or the two could not meet.
pub fn port_of(qualifier: u64) -> u16 {
    u16::try_from(qualifier).unwrap_or((qualifier % 32001) as u16 + 33534)
}

/// The address to dial from `local`: a link-local peer is on our own link, whatever
/// interface number its own host gave it.
fn destination(local: SocketAddr, peer: IpAddr, port: u16) -> SocketAddr {
    let mut destination = SocketAddr::new(peer, port);
    if let (SocketAddr::V6(destination), SocketAddr::V6(local)) = (&mut destination, local) {
        destination.set_scope_id(local.scope_id());
    }
    destination
}

/// The transport's own type behind one of these traits.
pub fn downcast<T: Any>(object: &dyn Any) -> Result<&T> {
    object.downcast_ref().ok_or_else(Error::foreign_object)
}

pub fn downcast_shared<T: Any + Send + Sync>(object: Arc<dyn Any + Send + Sync>) -> Result<Arc<T>> {
    object.downcast().map_err(|_| Error::foreign_object())
}

fn downcast_box<T: Any>(object: Box<dyn Any>) -> Result<T> {
    object.downcast().map(|own| *own).map_err(|_| Error::foreign_object())
}
