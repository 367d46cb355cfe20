//! An RDMA device, shared by all adapters on its ports, and its asynchronous events.

use super::{Raw, check, log_failure, set_nonblocking};
use crate::{
    runtime::{
        fork::{self, PerProcess},
        reactor::{Reactor, Watch},
        sync::Mutex,
    },
    transport::{Error, Fault, Result},
};
use rdma_sys::{ibv_event_type::*, *};
use std::{
    collections::BTreeMap,
    ffi::CStr,
    mem::{self, MaybeUninit},
    os::fd::BorrowedFd,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed},
    },
};

const MELLANOX: u32 = 0x02c9;

/// What an event is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Device,
    Port(u8),
    /// A queue pair, a completion queue or a shared receive queue, by address.
    Object(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceEvent {
    Failed,
    PortUp,
    /// Data arrived before the connection manager's last message.
    CommEst,
    /// A queue pair in error will take no more from its shared receive queue.
    LastWqeReached,
    /// A shared receive queue is below its limit.
    SrqLimitReached,
}

/// Runs on any thread, perhaps under the library's locks: it may set a flag or defer work.
type Handler = Arc<dyn Fn(DeviceEvent) + Send + Sync>;

pub struct Device {
    _watch: Option<Watch>,
    pub reactor: Arc<Reactor>,
    handlers: Mutex<BTreeMap<(Subject, u64), Handler>>,
    subscriptions: AtomicU64,
    vectors_given: AtomicU32,
    has_failed: AtomicBool,
    /// Known of one maker's drivers. Software drivers make a system call for each request.
    pub posts_in_user_space: bool,
    /// Whether it has proved that it reports the packet sequence number that it expects.
    pub reports_rq_psn: OnceLock<bool>,
    /// Held during a trial.
    pub failed_self_tests: Mutex<u32>,
    context: Context,
}

/// Never librdmacm's, whose queue of events a forked child would share with its parent.
struct Context(Raw<ibv_context>);

impl Context {
    fn open(name: &str) -> Result<Self> {
        let _no_fork = fork::hold_off();
        let mut count = 0;
        // SAFETY: `count` is writable.
        let list = unsafe { ibv_get_device_list(&mut count) };
        let list = Raw::created(list, "list the RDMA devices")?;
        // SAFETY: the list holds `count` devices until it is freed below.
        let devices = unsafe { std::slice::from_raw_parts(list.get(), count as usize) };
        let is_wanted = |device: &&*mut ibv_device| {
            // SAFETY: the list keeps the device alive, and its name is a C string.
            let found = unsafe { CStr::from_ptr(ibv_get_device_name(**device)) };
            found.to_bytes() == name.as_bytes()
        };
        let opened = match devices.iter().find(is_wanted) {
            Some(&device) => {
                // SAFETY: the list keeps the device alive.
                let context = unsafe { ibv_open_device(device) };
                Raw::created(context, format_args!("open {name}"))
            }
            None => Err(Error::new(
                Fault::BadAddress,
                format_args!("libibverbs has no driver for {name}"),
            )),
        };
        // SAFETY: `devices` is not used again, and an opened device outlives the list.
        unsafe { ibv_free_device_list(list.get()) };
        opened.map(Self)
    }

    fn attributes(&self) -> Result<ibv_device_attr> {
        // SAFETY: all zeros is a valid `ibv_device_attr`.
        let mut attributes = unsafe { mem::zeroed() };
        // SAFETY: the context is open, and `attributes` is writable.
        let code = unsafe { ibv_query_device(self.0.get(), &mut attributes) };
        check(code, "query the device").map(|()| attributes)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: everything on the device held it, so nothing is left.
        log_failure(unsafe { ibv_close_device(self.0.get()) }, "close a device");
    }
}

impl Device {
    /// All who open it in this process share it.
    pub fn named(name: &str, reactor: &Arc<Reactor>) -> Result<Arc<Self>> {
        static OPEN: PerProcess<Mutex<Vec<Weak<Device>>>> = PerProcess::new();
        let mut open = OPEN.get().lock();
        open.retain(|device| device.strong_count() > 0);
        let same = |device: &Arc<Self>| {
            Arc::ptr_eq(&device.reactor, reactor) && !device.has_failed() && device.name() == name
        };
        if let Some(device) = open.iter().filter_map(Weak::upgrade).find(same) {
            return Ok(device);
        }

        let context = Context::open(name)?;
        let posts_in_user_space = context.attributes()?.vendor_id == MELLANOX;
        // SAFETY: the context is open, and so is its descriptor.
        let events = unsafe { BorrowedFd::borrow_raw((*context.0.get()).async_fd) };
        set_nonblocking(events)?;
        // A copy, since a device that is being closed may still be watching the original.
        let events =
            events.try_clone_to_owned().map_err(|cause| Error::os("copy a descriptor", cause))?;
        let mut watched = Ok(());
        let device = Arc::new_cyclic(|device: &Weak<Self>| {
            let device = device.clone();
            let watch = reactor.watch(Arc::new(events), move || {
                if let Some(device) = device.upgrade() {
                    device.deliver_events();
                }
            });
            Self {
                _watch: watch.map_err(|error| watched = Err(error)).ok(),
                context,
                reactor: reactor.clone(),
                handlers: Mutex::default(),
                subscriptions: AtomicU64::new(0),
                // The ranks on a host must not all start at the same one.
                vectors_given: AtomicU32::new(std::process::id()),
                has_failed: AtomicBool::new(false),
                posts_in_user_space,
                reports_rq_psn: OnceLock::new(),
                failed_self_tests: Mutex::new(0),
            }
        });
        watched?;
        open.push(Arc::downgrade(&device));
        Ok(device)
    }

    pub fn context(&self) -> *mut ibv_context {
        self.context.0.get()
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    /// Its completion vectors in turn, or the first `limit` of them if that is not 0.
    pub fn next_vector(&self, limit: u32) -> u32 {
        // SAFETY: the context is open.
        let count = unsafe { (*self.context()).num_comp_vectors }.max(1) as u32;
        self.vectors_given.fetch_add(1, Relaxed) % if limit == 0 { count } else { count.min(limit) }
    }

    pub fn name(&self) -> String {
        // SAFETY: an open context has a device, whose name is a C string.
        let name = unsafe { CStr::from_ptr(ibv_get_device_name((*self.context()).device)) };
        name.to_string_lossy().into_owned()
    }

    pub fn is_iwarp(&self) -> bool {
        // SAFETY: an open context has a device.
        let transport = unsafe { (*(*self.context()).device).transport_type };
        transport == ibv_transport_type::IBV_TRANSPORT_IWARP
    }

    pub fn attributes(&self) -> Result<ibv_device_attr> {
        self.context.attributes()
    }

    pub fn port_attributes(&self, port: u8) -> Result<ibv_port_attr> {
        // SAFETY: all zeros is a valid `ibv_port_attr`.
        let mut attributes: ibv_port_attr = unsafe { mem::zeroed() };
        // SAFETY: the context is open. The exported `ibv_query_port` takes the old layout of the
        // structure, which is a prefix of the current one.
        let code = unsafe { ibv_query_port(self.context(), port, (&raw mut attributes).cast()) };
        check(code, "query the port").map(|()| attributes)
    }

    pub fn gid(&self, port: u8, index: u8) -> Result<[u8; 16]> {
        let mut gid = ibv_gid { raw: [0; 16] };
        // SAFETY: the context is open, and `gid` is writable.
        let code = unsafe { ibv_query_gid(self.context(), port, index.into(), &mut gid) };
        check(code, "query the GID")?;
        // SAFETY: all 16 bytes of the union are initialised.
        Ok(unsafe { gid.raw })
    }

    pub fn partition_key(&self, port: u8, index: u16) -> Result<u16> {
        let mut key = 0;
        // SAFETY: the context is open, and the output is writable.
        let code = unsafe { ibv_query_pkey(self.context(), port, index.into(), &mut key) };
        check(code, "query a partition key").map(|()| u16::from_be(key))
    }

    pub fn subscribe(
        self: &Arc<Self>,
        subject: Subject,
        handler: impl Fn(DeviceEvent) + Send + Sync + 'static,
    ) -> Subscription {
        let key = (subject, self.subscriptions.fetch_add(1, Relaxed));
        self.handlers.lock().insert(key, Arc::new(handler));
        Subscription { device: self.clone(), key }
    }

    pub fn deliver_events(&self) {
        let mut event = MaybeUninit::<ibv_async_event>::zeroed();
        // SAFETY: the context is open, and the call writes one event or nothing.
        while unsafe { ibv_get_async_event(self.context(), event.as_mut_ptr()) } == 0 {
            // SAFETY: the event has been filled in.
            let classified = unsafe { classify(event.as_ptr()) };
            // An object cannot be destroyed, nor its address reused, before the acknowledgement.
            let handlers: Vec<_> = classified.map_or_else(Vec::new, |(subject, _)| {
                let all = self.handlers.lock();
                all.range((subject, 0)..=(subject, u64::MAX)).map(|(_, h)| h.clone()).collect()
            });
            // SAFETY: each event is acknowledged exactly once.
            unsafe { ibv_ack_async_event(event.as_mut_ptr()) };
            if let Some((subject, device_event)) = classified {
                self.has_failed.fetch_or(subject == Subject::Device, Relaxed);
                for handler in &handlers {
                    handler(device_event);
                }
            }
        }
    }
}

/// # Safety
/// `event` must have come from `ibv_get_async_event`.
unsafe fn classify(event: *const ibv_async_event) -> Option<(Subject, DeviceEvent)> {
    // SAFETY: `event` is valid. Its type is read as an integer, because a newer rdma-core may
    // report types that the Rust enum lacks.
    let kind = unsafe { (&raw const (*event).event_type).cast::<u32>().read() };
    // SAFETY: the whole union is initialised, and the pointer is only used as a number.
    let object = Subject::Object(unsafe { (*event).element.qp } as usize);
    // SAFETY: the whole union is initialised.
    let port = Subject::Port(unsafe { (*event).element.port_num } as u8);
    let is = |known: ibv_event_type| kind == known as u32;
    let failures =
        [IBV_EVENT_CQ_ERR, IBV_EVENT_QP_FATAL, IBV_EVENT_QP_REQ_ERR, IBV_EVENT_QP_ACCESS_ERR];
    if failures.into_iter().any(is) {
        Some((object, DeviceEvent::Failed))
    } else if is(IBV_EVENT_COMM_EST) {
        Some((object, DeviceEvent::CommEst))
    } else if is(IBV_EVENT_QP_LAST_WQE_REACHED) {
        Some((object, DeviceEvent::LastWqeReached))
    } else if is(IBV_EVENT_SRQ_LIMIT_REACHED) {
        Some((object, DeviceEvent::SrqLimitReached))
    } else if is(IBV_EVENT_PORT_ERR) {
        Some((port, DeviceEvent::Failed))
    } else if is(IBV_EVENT_PORT_ACTIVE) {
        Some((port, DeviceEvent::PortUp))
    } else if is(IBV_EVENT_DEVICE_FATAL) {
        Some((Subject::Device, DeviceEvent::Failed))
    } else {
        log::debug!("verbs event {kind} needs no action");
        None
    }
}

pub struct Subscription {
    device: Arc<Device>,
    key: (Subject, u64),
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let handler = self.device.handlers.lock().remove(&self.key);
        drop(handler);
    }
}
