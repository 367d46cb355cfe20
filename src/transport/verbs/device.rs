//! An open RDMA device (`ibv_context`): its queries, and the delivery of its asynchronous events.
//! All adapters on the device's ports share it.

use super::{Raw, check, log_failure, psn_test::PsnTest, set_nonblocking};
use crate::{
    runtime::{
        fork::{self, PerProcess},
        rank,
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
    time::Instant,
};

/// The `vendor_id` of Soft-RoCE.
const SOFT_ROCE: u32 = 0xff_ffff;
/// The `vendor_id` of Mellanox and NVIDIA adapters.
const MELLANOX: u32 = 0x02c9;
/// The `vendor_id` of Broadcom adapters.
const BROADCOM: u32 = 0x14e4;

/// The object that an asynchronous event refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Device,
    Port(u8),
    /// A QP, CQ or SRQ, identified by the address of its verbs structure.
    Object(usize),
}

/// The asynchronous events that the library acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceEvent {
    /// The subject has failed: a QP or CQ error, a port that has gone down, or a fatal device
    /// error.
    Failed,
    PortUp,
    /// A packet reached a QP in RTR, before the connection manager's RTU did.
    CommEst,
    /// A QP in the error state will consume no more receives from its SRQ.
    LastWqeReached,
    /// An SRQ holds fewer receives than its `srq_limit`.
    SrqLimitReached,
}

/// Handles an asynchronous event. It may run on any thread and under any of the library's locks, so
/// it may only set a flag or defer work to the reactor.
type Handler = Arc<dyn Fn(DeviceEvent) + Send + Sync>;

pub struct Device {
    _watch: Option<Watch>,
    pub reactor: Arc<Reactor>,
    /// Keyed by subject and a serial number, since one subject can have several subscribers.
    handlers: Mutex<rank::Leaf, BTreeMap<(Subject, u64), Handler>>,
    subscriptions: AtomicU64,
    vectors_given: AtomicU32,
    has_failed: AtomicBool,
    /// For each port whose latest event was `IBV_EVENT_PORT_ERR`, when it went down.
    down_ports: Mutex<rank::Leaf, BTreeMap<u8, Instant>>,
    /// Tells this context from every other that the process has opened, even under the same name.
    pub serial: u64,
    /// Whether `ibv_post_send` is known to make no system call, so that it cannot be a pthread
    /// cancellation point. This is assumed only for Mellanox. Software drivers enter the kernel.
    pub posts_in_user_space: bool,
    /// Whether a receive of an SRQ never completes if its send is cut short. Soft-RoCE drops it, and
    /// bnxt_re's provider drops its flush completion.
    pub loses_cut_receives: bool,
    /// Whether `IBV_EVENT_QP_LAST_WQE_REACHED` comes. Unset until `last_wqe::is_reported` has
    /// found out.
    pub reports_last_wqe: OnceLock<bool>,
    pub psn_test: PsnTest,
    context: Context,
}

/// A device context of our own. librdmacm's context is not used, because a forked child would
/// inherit it, and would take asynchronous events that are meant for its parent.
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
        // SAFETY: every object created on the context held the `Device`, so all are destroyed.
        log_failure(unsafe { ibv_close_device(self.0.get()) }, "close a device");
    }
}

impl Device {
    /// Opens the device called `name`, or returns it if this process has it open and it has not
    /// failed.
    pub fn named(name: &str, reactor: &Arc<Reactor>) -> Result<Arc<Self>> {
        static OPEN: PerProcess<Mutex<rank::OpenDevices, Vec<Weak<Device>>>> = PerProcess::new();
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let mut open = OPEN.get().lock();
        open.retain(|device| device.strong_count() > 0);
        let same = |device: &Arc<Self>| {
            Arc::ptr_eq(&device.reactor, reactor) && !device.has_failed() && device.name() == name
        };
        if let Some(device) = open.iter().filter_map(Weak::upgrade).find(same) {
            return Ok(device);
        }

        let context = Context::open(name)?;
        let vendor = context.attributes()?.vendor_id;
        // SAFETY: `async_fd` stays open as long as `context`, which outlives this borrow.
        let events = unsafe { BorrowedFd::borrow_raw((*context.0.get()).async_fd) };
        set_nonblocking(events)?;
        // The reactor gets a duplicate descriptor. A device that is being closed may still have a
        // watch registered under the original's number.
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
                // Start from the process id, so that the MPI ranks on one host do not all put their
                // first CQ on the same completion vector.
                vectors_given: AtomicU32::new(std::process::id()),
                has_failed: AtomicBool::new(false),
                down_ports: Mutex::default(),
                serial: OPENED.fetch_add(1, Relaxed),
                posts_in_user_space: vendor == MELLANOX,
                loses_cut_receives: matches!(vendor, SOFT_ROCE | BROADCOM),
                reports_last_wqe: OnceLock::new(),
                psn_test: PsnTest::default(),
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

    /// When `port` went down, if it still is.
    pub fn down_since(&self, port: u8) -> Option<Instant> {
        self.down_ports.lock().get(&port).copied()
    }

    /// The completion vector for the next CQ, round robin. A `limit` other than 0 restricts the
    /// choice to the first `limit` vectors.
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

    /// The P_Key at `index` of the port's table, in host byte order.
    pub fn partition_key(&self, port: u8, index: u16) -> Result<u16> {
        let mut key = 0;
        // SAFETY: the context is open, and the output is writable.
        let code = unsafe { ibv_query_pkey(self.context(), port, index.into(), &mut key) };
        check(code, "query a partition key").map(|()| u16::from_be(key))
    }

    /// Calls `handler` for each asynchronous event about `subject`, until the result is dropped.
    pub fn subscribe(
        self: &Arc<Self>,
        subject: Subject,
        handler: impl Fn(DeviceEvent) + Send + Sync + 'static,
    ) -> Subscription {
        let key = (subject, self.subscriptions.fetch_add(1, Relaxed));
        self.handlers.lock().insert(key, Arc::new(handler));
        Subscription { device: self.clone(), key }
    }

    /// Reads all pending asynchronous events, without blocking, and calls their handlers.
    pub fn deliver_events(&self) {
        let mut event = MaybeUninit::<ibv_async_event>::zeroed();
        // SAFETY: the context is open, and the call writes one event or nothing.
        while unsafe { ibv_get_async_event(self.context(), event.as_mut_ptr()) } == 0 {
            // SAFETY: the event was zeroed, and `ibv_get_async_event` has just filled it in.
            let classified = unsafe { classify(event.as_ptr()) };
            // Look the handlers up before acknowledging the event. Until then its QP, CQ or SRQ
            // cannot be destroyed, so the address cannot belong to a newer object.
            let handlers: Vec<_> = classified.map_or_else(Vec::new, |(subject, _)| {
                let all = self.handlers.lock();
                all.range((subject, 0)..=(subject, u64::MAX)).map(|(_, h)| h.clone()).collect()
            });
            // SAFETY: the event came from `ibv_get_async_event`, and is acknowledged only here.
            unsafe { ibv_ack_async_event(event.as_mut_ptr()) };
            if let Some((subject, device_event)) = classified {
                match (subject, device_event) {
                    (Subject::Device, _) => self.has_failed.store(true, Relaxed),
                    (Subject::Port(port), DeviceEvent::PortUp) => {
                        self.down_ports.lock().remove(&port);
                    }
                    (Subject::Port(port), _) => {
                        self.down_ports.lock().entry(port).or_insert_with(Instant::now);
                    }
                    (Subject::Object(_), _) => {}
                }
                for handler in &handlers {
                    handler(device_event);
                }
            }
        }
    }
}

/// Translates an asynchronous event, or returns `None` for one that needs no action.
///
/// # Safety
/// `event` must point to a structure that was zeroed and then filled by `ibv_get_async_event`.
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

/// Keeps a handler of asynchronous events registered.
pub struct Subscription {
    device: Arc<Device>,
    key: (Subject, u64),
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // The handler is dropped after the lock is released, since what it owns may unsubscribe
        // too.
        let handler = self.device.handlers.lock().remove(&self.key);
        drop(handler);
    }
}
