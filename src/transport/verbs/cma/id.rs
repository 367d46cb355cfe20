//! Wrappers for librdmacm's event channels and ids.
//!
//! No id is given a QP. librdmacm would change that QP's state on the reactor thread, unlocked,
//! while a program's thread might be destroying it.
//!
//! `fork` is held off during the calls in which librdmacm takes its process-wide lock, since a
//! child would inherit that lock held.

use crate::{
    runtime::{fork, rank, sync::Mutex},
    transport::{
        Error, Fault, Result, netdev,
        verbs::{
            Raw, check, log_failure,
            queue_pair::{QpIdentity, QpTransition, in_state},
            set_nonblocking,
        },
    },
};
use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use rdma_sys::{rdma_cm_event_type::*, *};
use std::{
    collections::HashMap,
    ffi::c_int,
    mem,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    ptr, slice,
    sync::Arc,
    time::Duration,
};

const LISTEN_BACKLOG: c_int = 65536;
const OPTION_LEVEL_ID: c_int = 0;
const OPTION_TOS: c_int = 0;

/// The fields of `rdma_conn_param` that a REQ or REP carries, with the private data owned.
#[derive(Clone, Debug, Default)]
pub struct Parameters {
    pub private_data: Vec<u8>,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub flow_control: u8,
    pub retries: u8,
    pub rnr_retries: u8,
}

/// A copy of an `rdma_cm_event` that has already been acknowledged.
pub struct Event {
    pub kind: rdma_cm_event_type::Type,
    pub status: c_int,
    pub parameters: Parameters,
    /// The id's source port for `RDMA_CM_EVENT_ADDR_RESOLVED` and `RDMA_CM_EVENT_CONNECT_REQUEST`,
    /// and otherwise 0.
    pub local_port: u16,
    /// The new connection's id, for `RDMA_CM_EVENT_CONNECT_REQUEST`.
    pub new_id: Option<Id>,
}

type Handler = Arc<dyn Fn(Event) + Send + Sync>;

/// A non-blocking `rdma_event_channel`, which dispatches each event to the handler of its id.
pub struct Channel {
    raw: Raw<rdma_event_channel>,
    /// Keyed by the address of the `rdma_cm_id`.
    handlers: Mutex<rank::Leaf, HashMap<usize, Handler>>,
}

impl Channel {
    pub fn new() -> Result<Arc<Self>> {
        let _no_fork = fork::hold_off();
        // SAFETY: the call has no preconditions.
        let raw = Raw::created(unsafe { rdma_create_event_channel() }, "open rdma_cm");
        let raw = raw.map_err(|error| match error.fault() {
            Fault::NoResources => error,
            _ => error.with_advice(
                Fault::Internal,
                "check that `ibv_devices` lists a device and that rdma_ucm is loaded",
            ),
        })?;
        let channel = Arc::new(Self { raw, handlers: Mutex::default() });
        set_nonblocking(channel.as_fd())?;
        Ok(channel)
    }

    pub fn create_id(self: &Arc<Self>) -> Result<Id> {
        let _no_fork = fork::hold_off();
        let mut id = ptr::null_mut();
        // SAFETY: the channel is open, and the id will hold it.
        let code = unsafe {
            rdma_create_id(self.raw.get(), &mut id, ptr::null_mut(), rdma_port_space::RDMA_PS_TCP)
        };
        check(code, "create an rdma_cm id")?;
        Ok(Id {
            raw: Raw::created(id, "create an rdma_cm id")?,
            channel: self.clone(),
            local_port: 0,
        })
    }

    pub fn deliver_events(self: &Arc<Self>) {
        while let Some((handler, event)) = self.next_event() {
            if let Some(handler) = handler {
                handler(event);
            }
        }
    }

    /// Takes the next event, with the handler of its id. The event is copied and acknowledged
    /// before the handler runs: `rdma_destroy_id` waits for the acknowledgement, and its caller may
    /// hold a lock that the handler needs.
    fn next_event(self: &Arc<Self>) -> Option<(Option<Handler>, Event)> {
        let _no_fork = fork::hold_off();
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is open, and `raw` is writable.
        if unsafe { rdma_get_cm_event(self.raw.get(), &mut raw) } != 0 {
            return None;
        }
        // SAFETY: the event is valid until it is acknowledged below.
        let rdma_cm_event { event: kind, status, id, listen_id, .. } = *unsafe { &*raw };
        // SAFETY: the event is valid, and every id here is `RDMA_PS_TCP`, whose events use `conn`.
        let given = unsafe { (*raw).param.conn };
        let private_data = match given.private_data.cast::<u8>() {
            data if data.is_null() => Vec::new(),
            // SAFETY: the event holds that many bytes of private data until it is acknowledged.
            data => unsafe { slice::from_raw_parts(data, given.private_data_len.into()) }.to_vec(),
        };
        let parameters = Parameters {
            private_data,
            responder_resources: given.responder_resources,
            initiator_depth: given.initiator_depth,
            flow_control: given.flow_control,
            retries: given.retry_count,
            rnr_retries: given.rnr_retry_count,
        };
        let is_request = kind == RDMA_CM_EVENT_CONNECT_REQUEST;
        let local_port = if is_request || kind == RDMA_CM_EVENT_ADDR_RESOLVED {
            // SAFETY: the id cannot be freed before the event is acknowledged. Its source address
            // is now written only by `rdma_get_cm_event`, which no other thread calls on this
            // channel.
            u16::from_be(unsafe { rdma_get_src_port(id) })
        } else {
            0
        };
        let new_id = ptr::NonNull::new(id).filter(|_| is_request).map(|id| Id {
            raw: Raw(id),
            channel: self.clone(),
            local_port,
        });
        let subject = if is_request { listen_id } else { id };
        let handler = self.handlers.lock().get(&(subject as usize)).cloned();
        let event = Event { kind, status, parameters, local_port, new_id };
        // SAFETY: this is the event's only acknowledgement, and `raw` is not used again.
        unsafe { rdma_ack_cm_event(raw) };
        log::trace!("rdma_cm event {kind}, status {}, for {subject:p}", event.status);
        Some((handler, event))
    }

    /// Drops all handlers. A handler holds the handshake that owns its id, so an id that still
    /// awaits a DREP would otherwise never be destroyed.
    pub fn forget_handlers(&self) {
        let handlers = mem::take(&mut *self.handlers.lock());
        drop(handlers);
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).fd) }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: every id held the channel, so none is left.
        unsafe { rdma_destroy_event_channel(self.raw.get()) };
    }
}

/// An `rdma_cm_id`. It is not `Sync`, so only one thread at a time calls its methods.
///
/// That does not exclude the reactor: while an address or route is being resolved,
/// `rdma_get_cm_event` writes the id's addresses, route and device without its owner's lock. So
/// each step of a connect is started only by the event that ends the step before, and the source
/// port, which a program may ask for at any time, is read from a copy.
pub struct Id {
    raw: Raw<rdma_cm_id>,
    channel: Arc<Channel>,
    /// The copy of the source port. On the active side it is 0 until the id's owner sets it from
    /// the event that resolves the address.
    pub local_port: u16,
}

fn millis(timeout: Duration) -> c_int {
    timeout.as_millis().try_into().unwrap_or(c_int::MAX)
}

impl Id {
    /// Sets the handler of this id's events. Events that were delivered earlier are lost.
    pub fn on_event(&self, handler: impl Fn(Event) + Send + Sync + 'static) {
        self.channel.handlers.lock().insert(self.raw.get() as usize, Arc::new(handler));
    }

    /// Migrates the id and its pending events to `channel`. The id must not have a handler yet.
    pub fn move_to(&mut self, channel: &Arc<Channel>) -> Result<()> {
        if !Arc::ptr_eq(&self.channel, channel) {
            // SAFETY: the id and the channel are alive. The call waits for the id's events to be
            // acknowledged, which `next_event` does at once.
            let code = unsafe { rdma_migrate_id(self.raw.get(), channel.raw.get()) };
            check(code, "move an rdma_cm id")?;
            self.channel = channel.clone();
        }
        Ok(())
    }

    /// The name of the id's RDMA device, or `None` until it is bound to one.
    pub fn device_name(&self) -> Option<String> {
        // SAFETY: `self` owns the id, whose `verbs` is null or a context that is open while it is.
        let context = unsafe { (*self.raw.get()).verbs.as_ref() }?;
        // SAFETY: an open context has a device, whose name is a C string.
        let name = unsafe { std::ffi::CStr::from_ptr(ibv_get_device_name(context.device)) };
        Some(name.to_string_lossy().into_owned())
    }

    pub fn port_number(&self) -> u8 {
        // SAFETY: `self` owns the id.
        unsafe { (*self.raw.get()).port_num }
    }

    pub fn peer(&self) -> Option<SocketAddr> {
        // SAFETY: `self` owns the id, and the address sits in a whole `sockaddr_storage`.
        let storage = unsafe {
            let address = &raw const (*self.raw.get()).route.addr.dst_addr_union;
            SockaddrStorage::from_raw(address.cast(), None)
        };
        netdev::socket_address(&storage?)
    }

    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        let _no_fork = fork::hold_off();
        let storage = SockaddrStorage::from(address);
        // SAFETY: `self` owns the id, and the address is only read.
        let code = unsafe { rdma_bind_addr(self.raw.get(), storage.as_ptr().cast_mut()) };
        check(code, &format!("bind rdma_cm to {address}"))
    }

    pub fn listen(&self) -> Result<()> {
        let _no_fork = fork::hold_off();
        // SAFETY: `self` owns the id.
        check(unsafe { rdma_listen(self.raw.get(), LISTEN_BACKLOG) }, "listen")
    }

    pub fn set_type_of_service(&self, mut tos: u8) -> Result<()> {
        let value = (&raw mut tos).cast();
        // SAFETY: `self` owns the id, and this option is one byte.
        let code =
            unsafe { rdma_set_option(self.raw.get(), OPTION_LEVEL_ID, OPTION_TOS, value, 1) };
        check(code, "set the type of service")
    }

    pub fn resolve_address(&self, from: SocketAddr, to: SocketAddr, limit: Duration) -> Result<()> {
        let _no_fork = fork::hold_off();
        let source = SockaddrStorage::from(from);
        let target = SockaddrStorage::from(to);
        let source = source.as_ptr().cast_mut();
        let target = target.as_ptr().cast_mut();
        // SAFETY: `self` owns the id, and the addresses are only read.
        let code = unsafe { rdma_resolve_addr(self.raw.get(), source, target, millis(limit)) };
        check(code, "resolve the peer's address")
    }

    pub fn resolve_route(&self, limit: Duration) -> Result<()> {
        let _no_fork = fork::hold_off();
        // SAFETY: `self` owns the id.
        check(unsafe { rdma_resolve_route(self.raw.get(), millis(limit)) }, "resolve the route")
    }

    /// The arguments of `ibv_modify_qp` that move this connection's QP to `state`.
    pub fn attributes_for(&self, state: ibv_qp_state::Type) -> Result<QpTransition> {
        let mut attributes = in_state(state);
        let mut mask = 0;
        // SAFETY: `self` owns the id, and both outputs are writable.
        let code = unsafe { rdma_init_qp_attr(self.raw.get(), &mut attributes, &mut mask) };
        check(code, "get the connection's attributes").map(|()| QpTransition { attributes, mask })
    }

    pub fn connect(&self, parameters: &Parameters, queue_pair: QpIdentity) -> Result<()> {
        // SAFETY: `self` owns the id, and the private data outlives the call, which copies it.
        check(unsafe { rdma_connect(self.raw.get(), &mut parameters.raw(queue_pair)) }, "connect")
    }

    pub fn accept(&self, parameters: &Parameters, queue_pair: QpIdentity) -> Result<()> {
        // SAFETY: `self` owns the id, and the private data outlives the call, which copies it.
        check(unsafe { rdma_accept(self.raw.get(), &mut parameters.raw(queue_pair)) }, "accept")
    }

    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        let length = u8::try_from(private_data.len())
            .map_err(|_| Error::new(Fault::BadArgument, "too much private data"))?;
        // SAFETY: `self` owns the id, and `private_data` has `length` bytes, which the call copies.
        check(
            unsafe { rdma_reject(self.raw.get(), private_data.as_ptr().cast(), length) },
            "reject",
        )
    }

    /// Sends the RTU.
    pub fn establish(&self) -> Result<()> {
        // SAFETY: `self` owns the id.
        check(unsafe { rdma_establish(self.raw.get()) }, "finish the handshake")
    }

    /// Tells rdma_cm that a packet has reached the QP, which establishes the connection even if the
    /// RTU was lost.
    pub fn notify_comm_est(&self) {
        // SAFETY: `self` owns the id. The call fails harmlessly if the RTU has arrived meanwhile.
        unsafe { rdma_notify(self.raw.get(), ibv_event_type::IBV_EVENT_COMM_EST) };
    }

    /// Sends a DREQ, or the DREP if the peer has sent a DREQ.
    pub fn disconnect(&self) -> Result<()> {
        // SAFETY: `self` owns the id.
        check(unsafe { rdma_disconnect(self.raw.get()) }, "disconnect")
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        let handler = self.channel.handlers.lock().remove(&(self.raw.get() as usize));
        let no_fork = fork::hold_off();
        // SAFETY: this is the id's only owner, and its events are acknowledged without delay.
        log_failure(unsafe { rdma_destroy_id(self.raw.get()) }, "destroy an rdma_cm id");
        drop((no_fork, handler));
    }
}

impl Parameters {
    /// The result points into `self.private_data`.
    fn raw(&self, queue_pair: QpIdentity) -> rdma_conn_param {
        rdma_conn_param {
            private_data: self.private_data.as_ptr().cast(),
            private_data_len: self.private_data.len().try_into().unwrap_or(u8::MAX),
            responder_resources: self.responder_resources,
            initiator_depth: self.initiator_depth,
            flow_control: self.flow_control,
            retry_count: self.retries,
            rnr_retry_count: self.rnr_retries,
            srq: queue_pair.has_srq.into(),
            qp_num: queue_pair.number,
        }
    }
}
