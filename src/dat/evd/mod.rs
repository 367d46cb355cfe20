//! Event dispatchers (EVDs): a queue of events, which come from the library and from CQs.
//!
//! `cqs` keeps the CQs, `polling` turns their completions into events, `wait` sleeps for those,
//! and `watching` has the reactor poll. `supervision` serves multipath connections, and
//! `cno` is a wait for several EVDs.

pub mod cno;
mod cqs;
mod event;
mod polling;
mod queue;
mod spin;
mod supervision;
mod wait;
mod watching;
mod wr_log;

pub use cqs::{Binding, BindingSpec, CqSpec};
pub use event::{Event, Peer, Transfer};
pub use wait::Waited;
pub use wr_log::{Alert, Origin, WrLog};

use super::{
    Result, count,
    counter_table::EvdCounters,
    handle::{Handle, Use, Users},
    ia::Ia,
    ia_core::{IaCore, object},
};
use crate::{
    multipath::QpId,
    runtime::event_fd::EventFd,
    spec::*,
    transport::{Completion, Wake},
};
use cno::{Attachment, Cno};
use cqs::Cq;
use polling::Polling;
use queue::Queue;
use spin::Spin;
use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};
use supervision::Notices;
use watching::Watching;
use wr_log::WrLogs;

const COMPLETION_FLAGS: DAT_EVD_FLAGS = DAT_EVD_DTO_FLAG | DAT_EVD_RMR_BIND_FLAG;
const KNOWN_FLAGS: DAT_EVD_FLAGS = COMPLETION_FLAGS
    | DAT_EVD_SOFTWARE_FLAG
    | DAT_EVD_CR_FLAG
    | DAT_EVD_CONNECTION_FLAG
    | DAT_EVD_ASYNC_FLAG;
/// How many events an EVD queues beyond its length, where nothing else bounds their number.
const SLACK: usize = 1 << 16;

pub struct Evd {
    handle: Handle<Evd>,
    queue: Queue,
    /// Implies `can_deliver_directly`. Whatever ends that clears it, and `dequeue` sets it again.
    delivers_directly: bool,
    polling: Polling,
    watching: Watching,
    cqs: Vec<Cq>,
    wr_logs: WrLogs,
    /// How many bound work queues let the program choose which completions wake a waiter.
    filtering_queues: usize,
    notices: Arc<Notices>,
    /// For each multipath QP that completes here, a `wr_id` of its work queue.
    routes: HashMap<QpId, u64>,
    /// The buffer of `exchange`, kept to save allocations.
    exchanged: Vec<Completion>,
    length: usize,
    flags: DAT_EVD_FLAGS,
    empty_code: DAT_RETURN,
    cno: Option<Attachment>,
    is_enabled: bool,
    is_waitable: bool,
    has_waiter: bool,
    /// Something that may wake the waiter has happened during its wait.
    should_wake: bool,
    spin: Spin,
    /// Wakes a sleeping waiter. It is created for the first wait that does not end at once.
    event_fd: Option<Arc<EventFd>>,
    sleep: Sleep,
    pub counters: EvdCounters,
    users: Users,
    /// For an async EVD, the reference that the IAs which report to it share.
    async_owners: Weak<AsyncEvd>,
    ia: Arc<IaCore>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sleep {
    Awake,
    Asleep,
    Woken,
    /// Woken by `dat_evd_set_unwaitable`. The wait fails even if that is undone before the waiter
    /// runs.
    Evicted,
}

/// An async EVD, freed with the last IA that reports to it.
pub struct AsyncEvd(pub Handle<Evd>);

impl Drop for AsyncEvd {
    fn drop(&mut self) {
        self.0.remove();
    }
}

object!(Evd, "EVD", DAT_HANDLE_TYPE_EVD, DAT_NO_SUBTYPE);

impl Evd {
    fn new(ia: &Arc<IaCore>, handle: Handle<Self>, length: DAT_COUNT, flags: u32) -> Result<Self> {
        let limit = ia.limits().completion_depth;
        ensure!(length > 0, DAT_INVALID_PARAMETER, DAT_INVALID_ARG2, "a length is at least 1");
        ensure!(
            length as u32 <= limit,
            DAT_INSUFFICIENT_RESOURCES,
            DAT_RESOURCE_TEVD,
            "a length of {length} is above max_evd_qlen, {limit}"
        );
        Ok(Self {
            handle,
            queue: Queue::new(),
            delivers_directly: false,
            polling: Polling::default(),
            watching: Watching::default(),
            cqs: Vec::new(),
            wr_logs: WrLogs::default(),
            filtering_queues: 0,
            notices: Arc::default(),
            routes: HashMap::new(),
            exchanged: Vec::new(),
            length: length as usize,
            flags,
            empty_code: DAT_QUEUE_EMPTY
                | if flags & COMPLETION_FLAGS == 0 { DAT_CLASS_ERROR } else { 0 },
            cno: None,
            is_enabled: true,
            is_waitable: true,
            has_waiter: false,
            should_wake: false,
            spin: Spin::default(),
            event_fd: None,
            sleep: Sleep::Awake,
            counters: EvdCounters::default(),
            users: Users::default(),
            async_owners: Weak::new(),
            ia: ia.clone(),
        })
    }

    pub fn create(
        ia: Handle<Ia>,
        length: DAT_COUNT,
        cno: Option<Handle<Cno>>,
        flags: DAT_EVD_FLAGS,
    ) -> Result<Handle<Self>> {
        Ia::create(ia, |ia, handle| {
            let mut evd = Self::new(ia, handle, length, flags)?;
            // DAT_EVD_DEFAULT_FLAG includes the async stream, though none comes to such an EVD.
            ensure!(
                flags & KNOWN_FLAGS != DAT_EVD_ASYNC_FLAG,
                DAT_INVALID_PARAMETER,
                DAT_INVALID_ARG4,
                "only dat_ia_open makes an EVD for async events"
            );
            if evd.takes_completions() {
                evd.add_cq(&ia.adapter, length as u64, Wake::Any)?;
            }
            evd.set_cno(cno)?;
            Ok(evd)
        })
    }

    pub fn create_async(ia: &Arc<IaCore>, length: DAT_COUNT) -> Result<Arc<AsyncEvd>> {
        let handle = Handle::create(ia.provider_table, |handle| {
            Self::new(ia, handle, length, DAT_EVD_ASYNC_FLAG)
        })?;
        let owner = Arc::new(AsyncEvd(handle));
        handle.lock()?.async_owners = Arc::downgrade(&owner);
        Ok(owner)
    }

    /// Returns a reference to this async EVD, so that another IA can report to it too.
    pub fn share(&self) -> Result<Arc<AsyncEvd>> {
        self.async_owners.upgrade().ok_or_else(|| {
            error!(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EVD_ASYNC, "that is no IA's async EVD")
        })
    }

    pub fn handle(&self) -> Handle<Self> {
        self.handle
    }

    pub fn is_async(&self) -> bool {
        self.flags == DAT_EVD_ASYNC_FLAG
    }

    /// Whether this is a DTO or bind EVD. Stock's return codes differ for those, and programs
    /// compare the codes exactly.
    #[inline]
    fn takes_completions(&self) -> bool {
        self.flags & COMPLETION_FLAGS != 0
    }

    /// Checks that the EVD takes `stream` events, and returns a reference that keeps it from being
    /// freed.
    pub fn subscribe(
        handle: Handle<Self>,
        stream: DAT_EVD_FLAGS,
        subtype: DAT_RETURN_SUBTYPE,
    ) -> Result<Use<Self>> {
        let evd = handle.lock_as(subtype)?;
        let has_stream = evd.flags & stream != 0;
        ensure!(has_stream, DAT_INVALID_HANDLE, subtype, "the EVD lacks the flag {stream:#x}");
        Ok(evd.users.add(handle))
    }

    pub fn free(handle: Handle<Self>) -> Result<()> {
        let unused = |evd: &mut Self| {
            ensure!(
                evd.users.count() == 0 && !evd.is_async(),
                DAT_INVALID_STATE,
                DAT_INVALID_STATE_EVD_IN_USE,
                "an EP, a service point or the IA still reports to the EVD"
            );
            Ok(())
        };
        handle.remove_if(unused).map(drop)
    }

    pub fn is_full(&self) -> bool {
        self.queue.len() >= self.length
    }

    /// Whether the program has left so many events in the EVD that no more should be added.
    pub fn is_overrun(&self) -> bool {
        self.queue.len() >= self.length + SLACK
    }

    /// As `push`, unless the EVD has been freed.
    pub fn push_to(handle: Handle<Self>, event: Event) {
        if let Some(mut evd) = handle.find() {
            evd.push(event);
        }
    }

    /// Queues an event, however full the queue: a lost one would hang the program.
    pub fn push(&mut self, event: Event) {
        self.enqueue(event);
        self.announce();
    }

    #[inline]
    fn enqueue(&mut self, event: Event) {
        self.delivers_directly = false;
        self.queue.push_back(event);
    }

    /// The events that the program has not dequeued yet, oldest first.
    pub fn queued_events(&mut self) -> &mut [Event] {
        self.queue.waiting()
    }

    pub fn push_async(&mut self, event: Event) {
        if self.is_overrun() {
            log::debug!("an event was dropped: nobody reads the async EVD");
        } else {
            self.push(event);
        }
    }

    pub fn post_software(
        handle: Handle<Self>,
        number: DAT_EVENT_NUMBER,
        pointer: usize,
    ) -> Result<()> {
        let mut evd = handle.lock()?;
        ensure!(
            evd.flags & DAT_EVD_SOFTWARE_FLAG != 0,
            DAT_INVALID_PARAMETER,
            DAT_INVALID_ARG1,
            "the EVD lacks DAT_EVD_SOFTWARE_FLAG"
        );
        ensure!(
            number == DAT_SOFTWARE_EVENT,
            DAT_INVALID_PARAMETER,
            DAT_INVALID_ARG2,
            "the event's number must be DAT_SOFTWARE_EVENT"
        );
        if evd.is_full() {
            drop(evd);
            Self::report_overflow(handle);
            return Err(error!(DAT_QUEUE_FULL, DAT_NO_SUBTYPE, "dequeue, or resize the EVD"));
        }
        evd.push(Event::Software { pointer });
        Ok(())
    }

    pub fn report_overflow(handle: Handle<Self>) {
        if let Some(ia) = handle.find().map(|evd| evd.ia.clone()) {
            ia.report(DAT_ASYNC_ERROR_EVD_OVERFLOW, handle.raw(), DAT_EVD_OVERFLOW_ERROR);
        }
    }

    /// The next event, or the code for an empty queue.
    pub fn dequeue(&mut self) -> Result<std::result::Result<Event, DAT_RETURN>> {
        self.check_no_waiter()?;
        self.fill_one();
        let event = self.pop();
        self.delivers_directly = self.can_deliver_directly();
        let counter =
            if event.is_some() { DCNT_EVD_DEQUEUE_FOUND } else { DCNT_EVD_DEQUEUE_NOT_FOUND };
        self.counters.add_locked(counter, 1);
        Ok(event.ok_or(self.empty_code))
    }

    #[inline]
    fn pop(&mut self) -> Option<Event> {
        let event = self.queue.pop_front()?;
        if self.cno.is_some() {
            self.trigger_for_leftovers();
        }
        Some(event)
    }

    #[inline]
    fn check_no_waiter(&self) -> Result<()> {
        ensure!(!self.has_waiter, DAT_INVALID_STATE, DAT_NO_SUBTYPE, "a thread waits on the EVD");
        Ok(())
    }

    /// Tells the waiter, or else the CNO, that events have been queued.
    fn announce(&mut self) {
        if self.has_waiter {
            self.should_wake = true;
            self.wake_waiter();
        } else if let Some(cno) = self.cno.as_mut().filter(|_| self.is_enabled) {
            cno.trigger();
            cno.call_agent(&self.ia);
        }
    }

    fn wake_waiter(&mut self) {
        if let (Sleep::Asleep, Some(event_fd)) = (self.sleep, &self.event_fd) {
            event_fd.signal();
            self.sleep = Sleep::Woken;
        }
    }

    /// Triggers the CNO again if events remain, and withdraws the trigger if none does. Programs
    /// dequeue one event for each `dat_cno_wait`, though several may have come with one trigger.
    #[cold]
    fn trigger_for_leftovers(&mut self) {
        self.fill(1);
        match &mut self.cno {
            Some(cno) if self.is_enabled && !self.queue.is_empty() => cno.trigger(),
            Some(cno) => cno.withdraw(),
            None => {}
        }
    }

    /// Notes that the CNO has taken this EVD from its queue. Returns whether there is still an
    /// event.
    pub fn take_trigger(&mut self) -> bool {
        if let Some(cno) = &mut self.cno {
            cno.is_triggered = false;
        }
        !self.queue.is_empty() && self.is_enabled && !self.has_waiter
    }

    pub fn set_cno(&mut self, cno: Option<Handle<Cno>>) -> Result<()> {
        if cno != self.cno.as_ref().map(|attachment| attachment.cno) {
            let attachment = cno.map(|cno| Cno::attach(cno, self.handle)).transpose()?;
            self.watch_cqs(attachment.is_some())?;
            self.cno = attachment;
            self.trigger_for_leftovers();
        }
        Ok(())
    }

    pub fn set_enabled(&mut self, is_enabled: bool) {
        self.is_enabled = is_enabled;
        self.trigger_for_leftovers();
    }

    pub fn set_waitable(&mut self, is_waitable: bool) {
        self.is_waitable = is_waitable;
        if !is_waitable && self.has_waiter {
            self.wake_waiter();
            self.sleep = Sleep::Evicted;
        }
    }

    pub fn resize(&mut self, length: DAT_COUNT) -> Result<()> {
        let limit = self.ia.limits().completion_depth;
        ensure!(
            (1..=count(limit)).contains(&length),
            DAT_INVALID_PARAMETER,
            DAT_INVALID_ARG2,
            "a length is 1 to {limit}, not {length}"
        );
        self.check_no_waiter()?;
        let length = length as usize;
        let queued = self.queue.len();
        ensure!(
            length >= queued.min(self.length),
            DAT_INVALID_STATE,
            DAT_NO_SUBTYPE,
            "{queued} events are queued; dequeue some first"
        );
        self.grow_cqs(length as u64);
        self.length = length;
        Ok(())
    }

    pub fn parameters(&self) -> DAT_EVD_PARAM {
        let enabled = if self.is_enabled { DAT_EVD_STATE_ENABLED } else { DAT_EVD_STATE_DISABLED };
        let waitable =
            if self.is_waitable { DAT_EVD_STATE_WAITABLE } else { DAT_EVD_STATE_UNWAITABLE };
        DAT_EVD_PARAM {
            ia_handle: self.ia.handle.raw(),
            evd_qlen: count(self.length),
            evd_state: enabled | waitable,
            cno_handle: self.cno.as_ref().map_or(Handle::NULL, |attachment| attachment.cno).raw(),
            evd_flags: self.flags,
        }
    }
}

impl IaCore {
    /// Queues an event on the async EVD. The caller holds no EVD's lock.
    pub fn report(&self, number: DAT_EVENT_NUMBER, subject: DAT_HANDLE, reason: u32) {
        if number < DAT_HA_DOWN_TO_1 {
            self.counters.increment(DCNT_IA_ASYNC_ERROR);
        }
        if let Some(mut evd) = self.async_evd.get().and_then(|evd| evd.typed::<Evd>().find()) {
            evd.push_async(Event::Async { number, subject: subject as usize, reason });
        }
    }
}

impl Drop for Evd {
    fn drop(&mut self) {
        self.wake_waiter();
    }
}
