//! Consumer notification objects (CNOs), which let a program wait for any of several EVDs.

use super::Evd;
use crate::{
    dat::{
        Result,
        handle::Handle,
        ia::Ia,
        ia_core::{IaCore, object},
        sleep::{self, Step, Waking},
    },
    runtime::{
        event_fd::EventFd,
        rank, reactor,
        sync::{Mutex, MutexGuard, ReentrantMutex},
    },
    spec::*,
};
use std::{
    collections::VecDeque,
    os::fd::{AsFd, AsRawFd},
    sync::Arc,
    time::{Duration, Instant},
};

/// The program's proxy agent. `function` and `instance_data` are kept only for `dat_cno_query`.
pub struct Agent {
    pub call: Box<dyn FnOnce(Handle<Evd>) + Send>,
    pub function: DAT_AGENT_FUNC,
    pub instance_data: usize,
}

#[derive(Default)]
struct State {
    triggered: VecDeque<Handle<Evd>>,
    /// The descriptor of `dat_cno_fd_create`. It is readable while any EVD is triggered.
    descriptor: Option<EventFd>,
    agent: Option<Agent>,
    attached: usize,
    waiters: usize,
    /// The eventfd of each sleeping waiter that has not been woken yet.
    sleepers: VecDeque<Arc<EventFd>>,
    /// Eventfds that earlier waiters have finished with, for reuse.
    idle_event_fds: Vec<Arc<EventFd>>,
    /// Incremented to make all current waiters return without an EVD.
    releases: u64,
}

impl State {
    fn add(&mut self, evd: Handle<Evd>) {
        if let Some(descriptor) = &self.descriptor
            && self.triggered.is_empty()
        {
            descriptor.signal();
        }
        self.triggered.push_back(evd);
        self.wake_one();
    }

    fn wake_one(&mut self) {
        if let Some(event_fd) = self.sleepers.pop_front() {
            event_fd.signal();
        }
    }

    fn release_waiters(&mut self) {
        self.releases += 1;
        for event_fd in self.sleepers.drain(..) {
            event_fd.signal();
        }
    }

    fn remove(&mut self, evd: Handle<Evd>) {
        let index = self.triggered.iter().position(|&other| other == evd);
        if index.and_then(|index| self.triggered.remove(index)).is_some()
            && self.triggered.is_empty()
            && let Some(descriptor) = &self.descriptor
        {
            descriptor.clear();
        }
    }
}

/// The part of a CNO that its waiters and EVDs share, so that neither holds the CNO's own lock.
#[derive(Default)]
struct Shared {
    state: Mutex<rank::CnoState, State>,
    /// Held while the agent runs. It is reentrant because the agent may itself free the CNO.
    calling: ReentrantMutex<rank::CnoAgent, ()>,
}

impl Shared {
    /// Removes the agent and waits for a running call, so the program may then free what it uses.
    fn dismiss_agent(&self) {
        let _calling = self.calling.lock();
        self.state.lock().agent = None;
    }
}

pub struct Cno {
    shared: Arc<Shared>,
    ia: Arc<IaCore>,
}

object!(Cno, "CNO", DAT_HANDLE_TYPE_CNO, DAT_INVALID_HANDLE_CNO);

pub enum Notification {
    From(Handle<Evd>),
    /// The CNO's last EVD has been detached, or its IA has been closed.
    Released,
    TimedOut,
}

impl Cno {
    pub fn create(ia: Handle<Ia>, agent: Option<Agent>) -> Result<Handle<Self>> {
        Self::with_state(ia, State { agent, ..State::default() })
    }

    pub fn create_with_descriptor(ia: Handle<Ia>) -> Result<(Handle<Self>, DAT_FD)> {
        let event_fd = EventFd::new()?;
        let fd = event_fd.as_fd().as_raw_fd();
        Ok((Self::with_state(ia, State { descriptor: Some(event_fd), ..State::default() })?, fd))
    }

    fn with_state(ia: Handle<Ia>, state: State) -> Result<Handle<Self>> {
        let shared = Shared { state: Mutex::new(state), ..Shared::default() };
        Ia::create(ia, |ia, _| Ok(Self { shared: Arc::new(shared), ia: ia.clone() }))
    }

    pub fn set_agent(handle: Handle<Self>, agent: Option<Agent>) -> Result<()> {
        let shared = handle.lock()?.shared.clone();
        match agent {
            Some(agent) => shared.state.lock().agent = Some(agent),
            None => shared.dismiss_agent(),
        }
        Ok(())
    }

    pub fn attach(handle: Handle<Self>, evd: Handle<Evd>) -> Result<Attachment> {
        let cno = handle.lock()?;
        let mut state = cno.shared.state.lock();
        state.attached += 1;
        let shared = cno.shared.clone();
        let is_polled = state.descriptor.is_some();
        Ok(Attachment { cno: handle, evd, shared, is_triggered: false, is_polled })
    }

    pub fn wait(handle: Handle<Self>, timeout: Option<Duration>) -> Result<Step<Notification>> {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        let waiter = {
            let cno = handle.lock()?;
            let mut state = cno.shared.state.lock();
            state.waiters += 1;
            Waiter { shared: cno.shared.clone(), releases: state.releases, deadline }
        };
        waiter.proceed()
    }

    pub fn parameters(&self) -> DAT_CNO_PARAM {
        let state = self.shared.state.lock();
        let agent = DAT_OS_WAIT_PROXY_AGENT {
            instance_data: state.agent.as_ref().map_or(0, |agent| agent.instance_data) as DAT_PVOID,
            proxy_agent_func: state.agent.as_ref().and_then(|agent| agent.function),
        };
        let mut proxy = DAT_CNO_PROXY { agent };
        let proxy_type = match (&state.descriptor, &state.agent) {
            (Some(descriptor), _) => {
                proxy.fd = descriptor.as_fd().as_raw_fd();
                DAT_PROXY_TYPE_FD
            }
            (None, Some(_)) => DAT_PROXY_TYPE_AGENT,
            (None, None) => DAT_PROXY_TYPE_NONE,
        };
        DAT_CNO_PARAM { ia_handle: self.ia.handle.raw(), proxy_type, proxy }
    }

    pub fn free(handle: Handle<Self>) -> Result<()> {
        let unused = |cno: &mut Self| {
            let State { attached, waiters, .. } = *cno.shared.state.lock();
            ensure!(
                attached + waiters == 0,
                DAT_INVALID_STATE,
                DAT_INVALID_STATE_CNO_IN_USE,
                "the CNO has {attached} EVDs and {waiters} waiters"
            );
            Ok(())
        };
        handle.remove_if(unused).map(drop)
    }
}

impl Drop for Cno {
    fn drop(&mut self) {
        self.shared.dismiss_agent();
        self.shared.state.lock().release_waiters();
    }
}

struct Waiter {
    shared: Arc<Shared>,
    /// `State::releases` when the wait began.
    releases: u64,
    deadline: Option<Instant>,
}

impl Waiter {
    fn proceed(self) -> Result<Step<Notification>> {
        let mut state = self.shared.state.lock();
        while let Some(&evd) = state.triggered.front() {
            state.remove(evd);
            // A trigger is stale if the program has emptied the EVD since.
            let has_event = || evd.find().is_some_and(|mut evd| evd.take_trigger());
            if MutexGuard::unlocked(&mut state, has_event) {
                return Ok(Step::Done(Notification::From(evd)));
            }
        }
        if state.releases != self.releases {
            return Ok(Step::Done(Notification::Released));
        } else if sleep::is_past(self.deadline) {
            return Ok(Step::Done(Notification::TimedOut));
        }
        let event_fd = match state.idle_event_fds.pop() {
            Some(idle) => idle,
            None => Arc::new(EventFd::new()?),
        };
        state.sleepers.push_back(event_fd.clone());
        drop(state);
        let descriptors = vec![sleep::readable(event_fd.as_fd())];
        Ok(Step::sleep(descriptors, self.deadline, move |waking| self.wake(event_fd, waking)))
    }

    fn wake(self, event_fd: Arc<EventFd>, waking: Waking) -> Result<Step<Notification>> {
        let mut state = self.shared.state.lock();
        match state.sleepers.iter().position(|other| Arc::ptr_eq(other, &event_fd)) {
            Some(index) => drop(state.sleepers.remove(index)),
            None => event_fd.clear(),
        }
        state.idle_event_fds.push(event_fd);
        let ending = match waking {
            Waking::Due | Waking::Signalled => {
                drop(state);
                return self.proceed();
            }
            Waking::Cancelled => Ok(Step::Done(Notification::Released)),
            Waking::Failed(errno) => Err(sleep::failure(errno)),
        };
        // This waiter may have been woken for an EVD that it will not take, so wake another.
        state.wake_one();
        ending
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        self.shared.state.lock().waiters -= 1;
    }
}

/// An EVD's attachment to a CNO. Dropping it detaches the EVD.
pub struct Attachment {
    pub cno: Handle<Cno>,
    evd: Handle<Evd>,
    shared: Arc<Shared>,
    /// Whether the EVD is in the CNO's queue of triggered EVDs.
    pub is_triggered: bool,
    /// Whether the CNO has a descriptor that the program polls.
    is_polled: bool,
}

impl Attachment {
    /// Tells the CNO that the EVD has an event.
    pub fn trigger(&mut self) {
        if !std::mem::replace(&mut self.is_triggered, true) {
            self.shared.state.lock().add(self.evd);
        }
    }

    /// Tells the CNO that the EVD is empty again, so that its descriptor stops being readable. A
    /// CNO without a descriptor need not know, since `dat_cno_wait` skips empty EVDs.
    pub fn withdraw(&mut self) {
        if self.is_polled && std::mem::take(&mut self.is_triggered) {
            self.shared.state.lock().remove(self.evd);
        }
    }

    /// Has the reactor call the agent, if there is one. An agent is called once, and then removed.
    pub fn call_agent(&self, ia: &IaCore) {
        if self.shared.state.lock().agent.is_some() {
            let shared = self.shared.clone();
            let evd = self.evd;
            ia.reactor.defer(move || {
                let _calling = shared.calling.lock();
                let agent = shared.state.lock().agent.take();
                if let Some(agent) = agent {
                    reactor::allow_blocking(|| (agent.call)(evd));
                }
            });
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let mut state = self.shared.state.lock();
        state.remove(self.evd);
        state.attached -= 1;
        if state.attached == 0 {
            state.release_waiters();
        }
    }
}
