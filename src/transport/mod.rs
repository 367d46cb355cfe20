//! The traits that every transport implements: `verbs` on an RDMA port, `tcp` in software.
//!
//! They follow the objects of verbs. An `Adapter` is an open port, a `Domain` a PD, a `Region` an
//! MR, a `CompletionQueue` a CQ, a `SharedQueue` an SRQ, and a `Connection` a QP together with its
//! connection manager. A "request" is a work request on the send queue.

mod backoff;
mod cqe;
mod discovery;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod names;
pub mod netdev;
pub mod netdev_events;
mod path;
mod provider;
mod rails;
mod scratch;
mod socket;
mod tcp;
pub mod topology;
mod verbs;
mod work;

pub use crate::runtime::error::{Error, Fault, Result};
pub use cqe::{BATCH, Batch, Cqe};
pub use discovery::{
    choose_rails, discover, discover_for_programs, find_interface, find_rails, find_rdma_port,
    open, open_interface,
};
pub use names::locate;
pub use netdev::PortName;
pub use path::*;
pub use rails::{LeftOutRail, LeftOutReason, RailChoice};
pub use scratch::Scratch;
#[cfg(test)]
pub use verbs::sequence;
pub use verbs::{GidEntry, Poller, PortDetails, PortState, Poster, is_active, port_behind, ports};
pub use work::*;

use crate::config::Qos;
use std::{
    any::Any,
    net::{IpAddr, SocketAddr},
    os::fd::AsFd,
    sync::Arc,
};

/// A callback for asynchronous events. It runs on one of the library's threads with no lock held,
/// unless the function that takes it says otherwise.
pub type Observer<Event> = Arc<dyn Fn(Event) + Send + Sync>;

/// An open port with one IP address.
pub trait Adapter: Send + Sync {
    fn info(&self) -> &AdapterInfo;
    /// The names and current values of the provider-specific attributes of `dat_ia_query`.
    fn describe(&self) -> Vec<(&'static str, String)>;
    /// The port and its state, for the log when a peer cannot be reached.
    fn condition(&self) -> String;
    /// Whether the device has failed or been removed. Only a new adapter can use it again.
    fn has_failed(&self) -> bool {
        false
    }
    fn link(&self) -> Link;
    /// Applies to the sockets that are made from now on. RDMA traffic always leaves by its own port.
    fn set_pinning(&self, _pinning: Pinning) {}
    fn create_domain(&self) -> Result<Arc<dyn Domain>>;
    fn create_completion_queue(
        &self,
        depth: u32,
        wake: Wake,
        on_overflow: Observer<()>,
    ) -> Result<Arc<dyn CompletionQueue>>;
    /// The first of the `preferred` send queues that an RC QP can have with as much inline data as
    /// with `least`, or else `least`. It fails if even that is refused. For a deep queue, the first
    /// call may block in the driver.
    fn choose_send_queue(&self, preferred: &[QueueSize], least: QueueSize) -> Result<QueueSize> {
        Ok(preferred.first().copied().unwrap_or(least))
    }
    /// Creates an RC QP. Receives may be posted at once, and requests when it is established.
    fn create_connection(&self, spec: ConnectionSpec<'_>) -> Result<Box<dyn Connection>>;
    /// Creates an RC QP that can serve as one path of a multipath connection.
    fn create_path(&self, spec: ConnectionSpec<'_>, path: PathSpec) -> Result<Box<dyn Path>>;
    /// Whether a QP on an SRQ can be quiesced. The first call may block in the driver.
    fn has_paths_on_srqs(&self) -> bool {
        true
    }
    /// Creates a UD QP. Requests may be posted at once, and each connect or accept on it ends in
    /// one event.
    fn create_datagrams(&self, _spec: ConnectionSpec<'_>) -> Result<Box<dyn Connection>> {
        Err(Error::unsupported("datagrams"))
    }
    /// Listens on a connection qualifier until the returned `Listener` is dropped.
    fn listen(
        &self,
        qualifier: u64,
        on_request: Observer<Box<dyn ConnectRequest>>,
    ) -> Result<Listener>;
    /// As `listen`, for a listener of the library's own, to which `set_pinning` applies.
    fn listen_for_paths(
        &self,
        qualifier: u64,
        on_request: Observer<Box<dyn ConnectRequest>>,
    ) -> Result<Listener> {
        self.listen(qualifier, on_request)
    }
}

pub type Listener = Box<dyn Any + Send>;

/// The fixed properties of an adapter.
#[derive(Clone, Debug)]
pub struct AdapterInfo {
    pub device: String,
    /// Names the owner of the adapter's PDs. Adapters with the same owner, such as two ports of one
    /// device, can use each other's PDs and MRs.
    pub memory_owner: String,
    pub interface: netdev::Interface,
    /// As `Interface::rail_names`.
    pub rail_names: Vec<String>,
    /// Whether the adapter can carry multipath, which needs a send completion to mean that the peer
    /// has the data. On iWARP it does not.
    pub has_paths: bool,
    /// Whether creating a QP is slow enough to be worth doing before the connect or accept.
    pub is_slow_to_connect: bool,
    /// The adapter's IP address, with a port number of zero.
    pub address: SocketAddr,
    pub hardware_version: u32,
    pub has_immediate: bool,
    pub has_atomics: bool,
    /// Whether it has memory windows that are bound to one QP.
    pub has_windows: bool,
    /// Whether it can post a send with invalidate.
    pub can_invalidate: bool,
    /// The longest UD message, or `None` if the adapter has no UD QPs.
    pub datagram_bytes: Option<u32>,
    pub limits: Limits,
    pub private_data: PrivateDataLimits,
}

/// The adapter's maxima, as in `ibv_device_attr`. Segments are SGEs per work request.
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

/// How many bytes of the program's private data each message of a handshake can carry.
#[derive(Clone, Copy, Debug)]
pub struct PrivateDataLimits {
    pub request: usize,
    pub accept: usize,
    /// An accept with more than this has no room for a multipath offer, so its connection is plain.
    pub accept_with_offer: usize,
    pub reject: usize,
}

/// An asynchronous event of the port or its device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdapterEvent {
    PortDown,
    /// Another port of the device has gone down, on which some connections may have been made.
    OtherPortDown,
    PortUp,
    /// The device failed or was removed. Nothing on it works again.
    Failed,
}

/// A protection domain (PD): the MRs, QPs and SRQs that may be used together.
pub trait Domain: Any + Send + Sync {
    fn register(&self, memory: Memory, access: Access) -> Result<Box<dyn Region>>;
    /// The unit in which `register` pins memory, in bytes: a power of two. The library's own MRs
    /// share no such unit with other data, since in its fork-safe mode libibverbs keeps every page
    /// of an MR from a child.
    fn pinning_unit(&self) -> usize {
        1
    }
    /// Places data that has reached this host but not yet the PD's MRs, so that an MR can be
    /// deregistered without losing it. Only TCP has such data. The caller must hold no lock.
    fn place_arrived_data(&self) {}
    /// Gathers `segments` into `out`, whose length is their total, as an inline send would: no lkey
    /// is needed. Returns false if the transport can tell that the memory is unreadable.
    fn load_inline(&self, segments: &[Sge], out: &mut [u8]) -> bool;
    /// Scatters `bytes` into `segments`, as the response to an atomic would. Returns false if an
    /// lkey does not allow that, or if only the device can check one.
    fn store(&self, _segments: &[Sge], _bytes: &[u8]) -> bool {
        false
    }
    fn create_shared_queue(&self, depth: u32, segments: u32) -> Result<Arc<dyn SharedQueue>>;
}

/// An MR or a memory window. Once it is dropped, its keys give no access to the memory.
pub trait Region: Send + Sync {
    fn local_key(&self) -> u32;
    fn remote_key(&self) -> u32;
}

/// A shared receive queue (SRQ).
pub trait SharedQueue: Any + Send + Sync {
    fn post_receive(&self, id: u64, segments: &[Sge]) -> Result<()>;
    fn grow(&self, depth: u32) -> Result<()>;
    /// Arms the SRQ limit event: `on_low` is called once, when a message leaves fewer than
    /// `low_watermark` receives. It may be called under any lock.
    fn watch(&self, low_watermark: u32, on_low: Observer<()>) -> Result<()>;
}

/// Which completions make an armed CQ's descriptor readable, as in `ibv_req_notify_cq`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wake {
    Any,
    /// Failed completions, and receives of messages that were sent as solicited.
    Solicited,
}

/// A completion queue (CQ). To sleep without missing a completion: `arm`, `poll` until it is empty,
/// and then wait for the descriptor to be readable.
pub trait CompletionQueue: Any + AsFd + Send + Sync {
    /// Moves completions to the start of `batch`, and returns their number.
    fn poll(&self, batch: &mut Batch) -> usize;
    /// Clears the descriptor, and has the next completion make it readable. Returns true if a
    /// solicited message has arrived since the last call; that message's completion may still have
    /// `is_quiet` set.
    fn arm(&self) -> bool;
    fn grow(&self, depth: u32) -> Result<()>;
}

/// What a QP is created with, as in `ibv_qp_init_attr`.
pub struct ConnectionSpec<'a> {
    pub domain: &'a Arc<dyn Domain>,
    pub requests: QueueSpec<'a>,
    pub receives: QueueSpec<'a>,
    pub shared_receives: Option<&'a Arc<dyn SharedQueue>>,
    /// Selects the traffic class. The passive side uses it only if the connection request carries
    /// no traffic class.
    pub qos: Qos,
    pub observer: Observer<ConnectionEvent>,
}

/// The CQ and the size of a QP's send queue or receive queue.
pub struct QueueSpec<'a> {
    /// `None` promises that nothing is posted in this direction.
    pub completions: Option<&'a Arc<dyn CompletionQueue>>,
    pub depth: u32,
    pub segments: u32,
}

/// The work requests of a work queue, and the SGEs of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QueueSize {
    pub depth: u32,
    pub segments: u32,
}

impl QueueSize {
    pub const SMALLEST: Self = Self { depth: 1, segments: 1 };
}

/// What the active side needs to start a connection.
#[derive(Clone, Debug)]
pub struct ConnectParams {
    /// The peer's IP address. Its port number is ignored: the port follows from `qualifier`.
    pub address: SocketAddr,
    pub qualifier: u64,
    pub private_data: Vec<u8>,
    pub responder_resources: u32,
    pub initiator_depth: u32,
    pub paths: Paths,
    /// Whether the peer is known to run this library, whose programs' rejects always have private data.
    /// Multipath must then learn that a request was dropped, since it may try another rail.
    pub is_to_datrail: bool,
    /// When the program's timeout ends the attempt.
    pub deadline: Option<std::time::Instant>,
}

impl ConnectParams {
    /// The level at which to log that the connect has failed. Multipath repeats a join for as long
    /// as it fails, and warns of that once.
    fn log_level(&self) -> log::Level {
        if self.paths == Paths::Join { log::Level::Debug } else { log::Level::Warn }
    }
}

/// A QP and its connection. Once it is dropped, it touches no buffer and adds no completion.
pub trait Connection: Send {
    /// The QP number, which `Completion::connection` holds for this QP's completions.
    fn number(&self) -> u32;
    fn local_port(&self) -> u16;
    /// When the RDMA port that the QP is on went down, if it still is.
    fn port_down_since(&self) -> Option<std::time::Instant> {
        None
    }
    fn connect(&mut self, params: ConnectParams) -> Result<()>;
    fn accept(&mut self, request: Box<dyn ConnectRequest>, private_data: &[u8]) -> Result<()>;
    fn post_request(&mut self, request: &Request<'_>) -> Result<()>;
    fn post_receive(&mut self, id: u64, segments: &[Sge]) -> Result<()>;
    /// Allocates a memory window that only this QP's peer may access, once `Operation::Bind` has
    /// been posted for its rkey. The window must be kept until the bind has completed, and be
    /// dropped before the connection is.
    fn open_window(&mut self, _memory: Memory, _access: Access) -> Result<Box<dyn Region>> {
        Err(Error::unsupported("windows"))
    }
    /// Disconnects: tells the peer, and starts to flush every work request that is or will be
    /// posted. An error means that no flush completions will come.
    fn stop(&mut self) -> Result<()>;
    /// Whether every flush completion that will come is in its CQ when `stop` returns.
    fn flushes_only_in_stop(&self) -> bool {
        false
    }
    /// Posts to the QP without dynamic dispatch, if it is an RC QP on verbs other than Soft-iWARP.
    /// The `Poster` must be dropped no later than the `Connection`, since it keeps the QP alive.
    fn poster(&self) -> Option<Poster> {
        None
    }
}

/// A change in a connection's state, from the connection manager or the QP.
#[derive(Debug, PartialEq, Eq)]
pub enum ConnectionEvent {
    /// The connection is up. On the active side this holds the private data of the accept.
    Established(Vec<u8>),
    /// A connect or accept on a UD QP has found the peer's address.
    Resolved(Box<Resolution>),
    /// The peer's program rejected the connection request, with this private data.
    Rejected(Vec<u8>),
    /// Nothing listens, or the peer gave up the handshake.
    Refused,
    /// The peer never answered, or has stopped answering.
    Unreachable,
    Disconnected,
    /// The handshake or the path failed.
    Broken,
    /// The QP is in error because it refused a request of the peer's, such as one with a bad rkey.
    QpFatal,
    /// The device has raised an error event for the QP. That is as `QpFatal`, except that irdma and
    /// bnxt_re also raise one when the QP's own retries run out.
    QpError,
    /// `Path::traits` has another result than when the QP was established.
    TraitsChanged,
    /// A data QP on TCP has had nothing acknowledged for `PathSpec::timeout`. It keeps retrying.
    Stalled,
    /// A multipath connection has only one working path left.
    DownToOnePath,
    /// A multipath connection has more than one working path again.
    UpToSeveralPaths,
}

/// The outcome of a connect or accept on a UD QP.
#[derive(Debug, PartialEq, Eq)]
pub struct Resolution {
    /// The peer's address handle and QP number, valid on every UD QP of the PD while the PD lives.
    pub destination: Remote,
    pub peer: SocketAddr,
    /// The private data of the peer's connection request or accept.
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
    /// Whether the peer asks for multipath. A `Paths::Join` is reported as `Paths::One`.
    fn paths(&self) -> Paths;
    fn is_datagram(&self) -> bool {
        false
    }
    fn reject(self: Box<Self>, private_data: &[u8]);
}

/// The port number for a connection qualifier. Qualifiers above 65535 are folded into range by the
/// same formula as in stock uDAPL, so that the two libraries can connect to each other.
pub fn port_of(qualifier: u64) -> u16 {
    u16::try_from(qualifier).unwrap_or((qualifier % 32001) as u16 + 33534)
}

/// The socket address at which to reach `peer` from `local`. An IPv6 address takes the scope id of
/// `local`, since the one that the peer's host gave it means nothing on this host.
fn destination(local: SocketAddr, peer: IpAddr, port: u16) -> SocketAddr {
    let mut destination = SocketAddr::new(peer, port);
    if let (SocketAddr::V6(destination), SocketAddr::V6(local)) = (&mut destination, local) {
        destination.set_scope_id(local.scope_id());
    }
    destination
}

/// The concrete type behind one of these traits. Fails for another transport's object.
pub fn downcast<T: Any>(object: &dyn Any) -> Result<&T> {
    object.downcast_ref().ok_or_else(Error::foreign_object)
}

pub fn downcast_shared<T: Any + Send + Sync>(object: Arc<dyn Any + Send + Sync>) -> Result<Arc<T>> {
    object.downcast().map_err(|_| Error::foreign_object())
}

pub fn downcast_box<T: Any>(object: Box<dyn Any>) -> Result<T> {
    object.downcast().map(|own| *own).map_err(|_| Error::foreign_object())
}
