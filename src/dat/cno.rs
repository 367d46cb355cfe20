//! Consumer notification objects: one wait for several dispatchers.

use super::{
    Result,
    evd::Evd,
    handle::{Handle, object},
    ia::{Ia, IaCore},
};
use crate::{spec::*, transport::Doorbell};
use parking_lot::{Condvar, Mutex, ReentrantMutex};
use std::{
    collections::VecDeque,
    os::fd::{AsFd, AsRawFd},
    sync::Arc,
    time::{Duration, Instant},
};

/// The program's proxy agent: the call, and the two words that a query hands back.
pub struct Agent {
    pub call: Box<dyn FnOnce(Handle<Evd>) + Send>,
    pub function: DAT_AGENT_FUNC,
    pub instance_data: usize,
}

#[derive(Default)]
struct State {
    triggered: VecDeque<Handle<Evd>>,
    /// For a program that polls. It is readable while any is triggered.
    descriptor: Option<Doorbell>,
    agent: Option<Agent>,
    attached: usize,
    waiters: usize,
    /// Goes up when waiters must leave with no dispatcher.
    releases: u64,
}

impl State {
    fn add(&mut self, evd: Handle<Evd>) {
        self.descriptor.iter().filter(|_| self.triggered.is_empty()).for_each(Doorbell::ring);
        self.triggered.push_back(evd);
    }

    fn remove(&mut self, evd: Handle<Evd>) {
        let index = self.triggered.iter().position(|&other| other == evd);
        if index.and_then(|index| self.triggered.remove(index)).is_some()
            && self.triggered.is_empty()
        {
            self.descriptor.iter().for_each(Doorbell::silence);
        }
    }
}

/// The part that waiters and dispatchers share, so that neither holds the CNO's own lock.
#[derive(Default)]
struct Signal {
    state: Mutex<State>,
    changed: Condvar,
    /// Held while the agent runs. The agent may itself free the CNO.
    calling: ReentrantMutex<()>,
}

impl Signal {
    /// After this, the program may free what the agent uses.
    fn dismiss_agent(&self) {
        let _calling = self.calling.lock();
        self.state.lock().agent = None;
    }

    fn release_waiters(&self) {
        self.state.lock().releases += 1;
        self.changed.notify_all();
    }
}

pub struct Cno {
    signal: Arc<Signal>,
    ia: Arc<IaCore>,
}

object!(Cno, "CNO", DAT_HANDLE_TYPE_CNO, DAT_INVALID_HANDLE_CNO);

pub enum Notification {
    From(Handle<Evd>),
    /// The last dispatcher has gone, or the adapter.
    Released,
    TimedOut,
}

impl Cno {
    pub fn create(ia: Handle<Ia>, agent: Option<Agent>) -> Result<Handle<Self>> {
        Self::with_state(ia, State { agent, ..State::default() })
    }

    pub fn create_with_descriptor(ia: Handle<Ia>) -> Result<(Handle<Self>, DAT_FD)> {
        let doorbell = Doorbell::new()?;
        let fd = doorbell.as_fd().as_raw_fd();
        Ok((Self::with_state(ia, State { descriptor: Some(doorbell), ..State::default() })?, fd))
    }

    fn with_state(ia: Handle<Ia>, state: State) -> Result<Handle<Self>> {
        let signal = Signal { state: Mutex::new(state), ..Signal::default() };
        Ia::create(ia, |ia, _| Ok(Self { signal: Arc::new(signal), ia: ia.clone() }))
    }

    pub fn set_agent(handle: Handle<Self>, agent: Option<Agent>) -> Result<()> {
        let signal = handle.lock()?.signal.clone();
        match agent {
            Some(agent) => signal.state.lock().agent = Some(agent),
            None => signal.dismiss_agent(),
        }
        Ok(())
    }

    pub fn attach(handle: Handle<Self>, evd: Handle<Evd>) -> Result<Attachment> {
        let cno = handle.lock()?;
        let mut state = cno.signal.state.lock();
        state.attached += 1;
        let (signal, is_polled) = (cno.signal.clone(), state.descriptor.is_some());
        Ok(Attachment { cno: handle, evd, signal, is_triggered: false, is_polled })
    }

    pub fn wait(handle: Handle<Self>, timeout: Option<Duration>) -> Result<Notification> {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        let (signal, releases) = {
            let cno = handle.lock()?;
            let mut state = cno.signal.state.lock();
            state.waiters += 1;
            (cno.signal.clone(), state.releases)
        };
        let mut state = signal.state.lock();
        let notification = loop {
            if let Some(&evd) = state.triggered.front() {
                state.remove(evd);
                // A trigger is stale if the program has emptied the dispatcher since.
                let has_event = || evd.find().is_some_and(|mut evd| evd.take_trigger());
                if parking_lot::MutexGuard::unlocked(&mut state, has_event) {
                    break Notification::From(evd);
                }
            } else if state.releases != releases {
                break Notification::Released;
            } else if let Some(deadline) = deadline {
                if Instant::now() >= deadline {
                    break Notification::TimedOut;
                }
                signal.changed.wait_until(&mut state, deadline);
            } else {
                signal.changed.wait(&mut state);
            }
        };
        state.waiters -= 1;
        Ok(notification)
    }

    pub fn parameters(&self) -> DAT_CNO_PARAM {
        let state = self.signal.state.lock();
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
            let State { attached, waiters, .. } = *cno.signal.state.lock();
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
        self.signal.dismiss_agent();
        self.signal.release_waiters();
    }
}

/// A dispatcher's tie to a CNO.
pub struct Attachment {
    pub cno: Handle<Cno>,
    evd: Handle<Evd>,
    signal: Arc<Signal>,
    /// Whether the dispatcher stands in the CNO's queue.
    pub is_triggered: bool,
    is_polled: bool,
}

impl Attachment {
    /// The dispatcher has an event for a waiter to hear of.
    pub fn trigger(&mut self) {
        if !std::mem::replace(&mut self.is_triggered, true) {
            self.signal.state.lock().add(self.evd);
            self.signal.changed.notify_one();
        }
    }

    /// The dispatcher has no event left. A waiter would find that out, but `poll` cannot.
    pub fn withdraw(&mut self) {
        if self.is_polled && std::mem::take(&mut self.is_triggered) {
            self.signal.state.lock().remove(self.evd);
        }
    }

    /// Calls the agent, if there is one, and clears it.
    pub fn call_agent(&self, ia: &IaCore) {
        if self.signal.state.lock().agent.is_some() {
            let (signal, evd) = (self.signal.clone(), self.evd);
            ia.reactor.defer(move || {
                let _calling = signal.calling.lock();
                let agent = signal.state.lock().agent.take();
                agent.into_iter().for_each(|agent| (agent.call)(evd));
            });
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let mut state = self.signal.state.lock();
        state.remove(self.evd);
        state.attached -= 1;
        if state.attached == 0 {
            drop(state);
            self.signal.release_waiters();
        }
    }
}
