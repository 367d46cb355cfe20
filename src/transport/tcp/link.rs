//! One connection's socket, from the handshake to the close, and who drives it.

use super::{
    adapter::AdapterCore,
    arrivals::{ArrivalWatch, Arrivals},
    completion_queue::{CompletionQueue, Enrolment},
    frame::{Header, Kind},
    handshake::{Dialler, Greeting, Progress},
    inbound::Activity,
    receives::Receive,
    session::{End, Session, Wiring, violation},
    watchdog::Watchdog,
};
use crate::{
    runtime::{
        reactor::{Interest, Timer, Watch},
        sync::{self, Mutex},
    },
    transport::{ConnectionEvent, Dial, Error, Observer, Offer, Request, Result, socket},
};
use rustix::io::ioctl_fionread;
use socket2::Socket;
use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

/// How long the reactor keeps a socket after a poller has left a peer's write waiting on it.
/// Such a program polls for a while and then spins on its memory, and will do so again.
const NO_LOAN_AFTER_NEGLECT: Duration = Duration::from_millis(100);

pub const EXIT_PATIENCE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub enum Driver<'a> {
    Reactor,
    Poller(&'a CompletionQueue),
}

enum Phase {
    Idle,
    Dialling(Box<Dialler>),
    /// The accept has been sent.
    AwaitingReady(Greeting),
    Open,
    /// What arrives is discarded, until the peer closes.
    Fenced,
    Ended,
}

struct State {
    phase: Phase,
    session: Session,
    /// The socket and the reactor's watch on it.
    socket: Option<(Arc<Socket>, Watch)>,
    /// For a redial, or for a peer that owes something and may never send it.
    timer: Option<Timer>,
    watchdog: Watchdog,
    reads: u64,
    offer: Option<Offer>,
    enrolments: Vec<Enrolment>,
    /// Set while it is open.
    arrival_watch: Option<ArrivalWatch>,
    interest: Interest,
    /// The completion queue that has borrowed the socket from the reactor.
    borrower: Option<Arc<CompletionQueue>>,
    no_loan_until: Option<Instant>,
    is_reminded: bool,
}

pub struct Link {
    state: Mutex<State>,
    this: Weak<Self>,
    observer: Observer<ConnectionEvent>,
    adapter: Arc<AdapterCore>,
    arrivals: Arc<Arrivals>,
}

impl Link {
    pub fn new(
        adapter: &Arc<AdapterCore>,
        arrivals: &Arc<Arrivals>,
        observer: Observer<ConnectionEvent>,
        wiring: impl FnOnce(Weak<Self>) -> Wiring,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            state: Mutex::new(State {
                phase: Phase::Idle,
                session: Session::new(wiring(this.clone())),
                socket: None,
                timer: None,
                watchdog: Watchdog::default(),
                reads: 0,
                offer: None,
                enrolments: Vec::new(),
                arrival_watch: None,
                interest: Interest::EPOLLIN,
                borrower: None,
                no_loan_until: None,
                is_reminded: false,
            }),
            this: this.clone(),
            observer,
            adapter: adapter.clone(),
            arrivals: arrivals.clone(),
        })
    }

    pub fn local_port(&self) -> u16 {
        self.state.lock().socket.as_ref().map_or(0, |(socket, _)| socket::local_port(socket))
    }

    pub fn connect(&self, dial: Dial, tos: u8) -> Result<()> {
        let state = &mut *self.state.lock();
        state.phase = Phase::Dialling(Box::new(Dialler::new(dial, tos, &self.adapter)));
        self.dial(state)
    }

    /// Takes over a socket on which an accept has been sent.
    pub fn accept(&self, socket: Arc<Socket>) -> Result<()> {
        let state = &mut *self.state.lock();
        state.phase = Phase::AwaitingReady(Greeting::default());
        self.set_timer(state, self.adapter.settings.peer_timeout, |link, state| {
            if matches!(state.phase, Phase::AwaitingReady(_)) {
                link.end(state, violation("no answer to an accept"));
            }
        });
        self.attach(state, socket, Interest::EPOLLIN)
    }

    pub fn post_request(&self, request: &Request<'_>, bytes: Option<&[u8]>) -> Result<()> {
        let state = &mut *self.state.lock();
        state.session.add_request(request, bytes)?;
        if let (Some(timeout), Phase::Open, Some((socket, _))) =
            (state.session.wiring.timeout, &state.phase, &state.socket)
            && state.watchdog.has_expired(socket, state.session.outbound.written, timeout * 3 / 4)
        {
            let end = state.session.lose_socket(Some(nix::Error::ETIMEDOUT));
            self.end(state, end);
        }
        match state.phase {
            Phase::Fenced | Phase::Ended => state.session.flush(),
            _ if state.session.outbound.is_blocked() => {}
            _ => self.write(state, false),
        }
        Ok(())
    }

    pub fn post_receive(&self, receive: Receive) {
        if let Some(refused) = self.feed(receive) {
            let session = &mut self.state.lock().session;
            session.add_receive(refused);
            session.flush();
        }
    }

    pub fn offer(&self) -> Option<Offer> {
        self.state.lock().offer
    }

    /// Stops it without a word to the peer. Returns how many requests were posted, the number
    /// of the peer's next one, and how much of that has landed.
    pub fn fence(&self) -> (u32, u32, u32) {
        let state = &mut *self.state.lock();
        // The peer's reason for failing, if it has given one, is waiting here.
        if let (Phase::Open, Some((socket, _))) = (&state.phase, &state.socket)
            && let Err(end) = self.read(&mut state.session, socket, &mut Activity::default())
        {
            self.end(state, end);
        }
        if !matches!(state.phase, Phase::Ended) {
            (state.phase, state.timer, state.borrower) = (Phase::Fenced, None, None);
            state.enrolments.clear();
            state.arrival_watch = None;
            state.interest = Interest::EPOLLIN;
            state.update_watch();
        }
        state.session.flush();
        (state.session.oldest, state.session.expected, state.session.inbound.landed())
    }

    /// Disconnects. What has arrived still counts, and nothing new is sent.
    pub fn stop(&self) {
        let state = &mut *self.state.lock();
        if let (Phase::Open, Some((socket, _))) = (&state.phase, &state.socket) {
            self.read(&mut state.session, socket, &mut Activity::default()).ok();
            state.session.is_paused = true;
            state.session.write(socket, true).ok();
        }
        self.close(state, true);
    }

    /// Closes it without a completion for what is posted.
    pub fn abandon(&self) {
        let state = &mut *self.state.lock();
        state.session.requests.clear();
        state.session.receives.clear();
        self.close(state, true);
    }

    fn set_timer(
        &self,
        state: &mut State,
        delay: Duration,
        act: impl FnOnce(&Self, &mut State) + Send + 'static,
    ) {
        let link = self.this.clone();
        state.timer = Some(self.adapter.reactor.after(delay, move || {
            if let Some(link) = link.upgrade() {
                act(&link, &mut link.state.lock());
            }
        }));
    }

    /// A peer that stops within a message must not keep a receive from the other endpoints.
    fn watch_shared_receive(&self, state: &mut State) {
        let session = &state.session;
        if state.timer.is_none() && session.wiring.shared.is_some() && !session.receives.is_empty()
        {
            let reads = state.reads;
            self.set_timer(state, self.adapter.settings.peer_timeout, move |link, state| {
                state.timer = None;
                if state.reads == reads && !state.session.receives.is_empty() {
                    link.end(state, violation("only part of a message"));
                }
                link.watch_shared_receive(state);
            });
        }
    }

    /// Does what the socket is ready for.
    pub fn service(&self, driver: Driver<'_>) {
        let state = &mut *self.state.lock();
        match state.phase {
            Phase::Open => drop(self.exchange(state, driver)),
            Phase::Fenced => {
                if let Some(ending) =
                    state.socket.as_ref().and_then(|(socket, _)| socket::discard(socket))
                {
                    let end = state.session.lose_socket(ending.err());
                    self.end(state, end);
                }
            }
            _ => self.shake_hands(state),
        }
    }

    /// Carries out what is in the socket now. What arrives meanwhile does not prolong this.
    pub fn read_arrived(&self) {
        let state = &mut *self.state.lock();
        let Some((socket, _)) = &state.socket else { return };
        let end = state.session.inbound.received + ioctl_fionread(socket).unwrap_or(0);
        while state.session.inbound.received < end && self.exchange(state, Driver::Reactor).has_read
        {
        }
    }

    fn read(
        &self,
        session: &mut Session,
        socket: &Socket,
        activity: &mut Activity,
    ) -> std::result::Result<(), End> {
        let _reading = self.arrivals.reading();
        session.read(socket, activity)
    }

    fn exchange(&self, state: &mut State, driver: Driver<'_>) -> Activity {
        let mut activity = Activity::default();
        let (Phase::Open, Some((socket, _))) = (&state.phase, &state.socket) else {
            return activity;
        };
        if let Err(end) = self.read(&mut state.session, socket, &mut activity) {
            self.end(state, end);
            return activity;
        }
        if activity.has_read {
            state.reads += 1;
            self.watch_shared_receive(state);
            if state.borrower.is_none() {
                self.lend(state, driver);
            }
        }
        // The program is about to see a message, and its answer can carry the acknowledgement.
        let is_polled = matches!(driver, Driver::Poller(_));
        let creditor = state.borrower.as_ref().filter(|_| is_polled && activity.has_filled_receive);
        let must_acknowledge = creditor.is_none();
        if let Some(queue) = creditor.filter(|_| !mem::replace(&mut state.is_reminded, true)) {
            queue.remind(self.this.clone());
        }
        self.write(state, must_acknowledge);
        activity
    }

    fn write(&self, state: &mut State, must_acknowledge: bool) {
        let (Phase::Open, Some((socket, _))) = (&state.phase, &state.socket) else { return };
        if let Err(end) = state.session.write(socket, must_acknowledge) {
            return self.end(state, end);
        }
        let mut interest = Interest::EPOLLIN;
        interest.set(Interest::EPOLLOUT, state.session.outbound.is_blocked());
        if mem::replace(&mut state.interest, interest) != interest {
            state.enrolments.iter().for_each(|enrolment| enrolment.set_interest(interest));
            if state.borrower.is_none() {
                state.update_watch();
            }
        }
    }

    /// Sends an acknowledgement that no answer has carried.
    pub fn pay(&self) {
        let state = &mut *self.state.lock();
        state.is_reminded = false;
        self.write(state, true);
    }

    /// As `pay`, while the process exits, when this very thread may hold the lock.
    pub fn pay_at_exit(&self) {
        if let Some(mut state) = sync::try_for(EXIT_PATIENCE, || self.state.try_lock())
            && let Some(socket) = state.socket.as_ref().map(|(socket, _)| socket.clone())
        {
            state.session.acknowledge_last(&socket);
            // The kernel then ends the stream with a FIN, which the peer takes for a disconnect, as
            // on verbs. The socket stays usable for the program's own exit handlers.
            socket.set_linger(None).ok();
        }
    }

    fn lend(&self, state: &mut State, driver: Driver<'_>) {
        state.no_loan_until.take_if(|until| *until <= Instant::now());
        let mut is_polling = state.enrolments.iter_mut().filter_map(|enrolment| {
            let is_polling = match driver {
                Driver::Poller(queue) => std::ptr::eq(queue, &*enrolment.queue),
                Driver::Reactor => enrolment.is_busy(),
            };
            is_polling.then_some(&enrolment.queue)
        });
        if let (None, Some(queue)) = (state.no_loan_until, is_polling.next()) {
            queue.borrow(self.this.clone());
            state.borrower = Some(queue.clone());
            state.update_watch();
        }
    }

    /// Ends the loan to a completion queue that is no longer polled.
    pub fn take_back(&self) {
        let state = &mut *self.state.lock();
        state.is_reminded = false;
        // While it is still on loan, so that this cannot lend it again.
        if self.exchange(state, Driver::Reactor).has_served_memory {
            state.no_loan_until = Some(Instant::now() + NO_LOAN_AFTER_NEGLECT);
        }
        state.borrower = None;
        state.enrolments.iter_mut().for_each(|enrolment| _ = enrolment.is_busy());
        state.update_watch();
    }

    /// Gives it a receive. One that has ended hands the receive back.
    pub fn feed(&self, receive: Receive) -> Option<Receive> {
        let state = &mut *self.state.lock();
        if matches!(state.phase, Phase::Fenced | Phase::Ended) {
            return Some(receive);
        }
        state.session.add_receive(receive);
        if state.session.owes_stall_notice {
            state.timer = None;
            self.watch_shared_receive(state);
            self.write(state, false);
        }
        None
    }

    fn attach(&self, state: &mut State, socket: Arc<Socket>, interest: Interest) -> Result<()> {
        let link = self.this.clone();
        let on_ready = move || link.upgrade().iter().for_each(|link| link.service(Driver::Reactor));
        state.socket = Some((socket.clone(), self.adapter.reactor.watch(socket, on_ready)?));
        state.interest = interest;
        state.update_watch();
        Ok(())
    }

    fn dial(&self, state: &mut State) -> Result<()> {
        let Phase::Dialling(dialler) = &mut state.phase else { return Ok(()) };
        let socket = Arc::new(dialler.start(&self.adapter)?);
        self.attach(state, socket, Interest::EPOLLOUT)?;
        // On loopback it has connected already.
        self.shake_hands(state);
        Ok(())
    }

    fn shake_hands(&self, state: &mut State) {
        let Some((socket, _)) = &state.socket else { return };
        let progress = match &mut state.phase {
            Phase::Dialling(dialler) => {
                let progress = dialler.advance(socket);
                state.offer = dialler.offer;
                if !dialler.is_connecting() && state.interest != Interest::EPOLLIN {
                    state.interest = Interest::EPOLLIN;
                    state.update_watch();
                }
                progress
            }
            Phase::AwaitingReady(ready) => match ready.read(socket) {
                Ok(None) => Progress::Pending,
                Ok(Some((Header { kind: Kind::Ready, .. }, _))) => {
                    Progress::Done(ConnectionEvent::Established(Vec::new()))
                }
                _ => Progress::Done(ConnectionEvent::Refused),
            },
            Phase::Idle | Phase::Open | Phase::Fenced | Phase::Ended => Progress::Pending,
        };
        match progress {
            Progress::Pending => {}
            Progress::TryAgain(pause) => {
                state.socket = None;
                self.set_timer(state, pause, |link, state| {
                    if let Err(error) = link.dial(state) {
                        link.fail(state, &error);
                    }
                });
            }
            Progress::Done(event @ ConnectionEvent::Established(_)) => match self.open(state) {
                Ok(()) => self.report(event),
                Err(error) => self.fail(state, &error),
            },
            Progress::Done(event) => self.end(state, End::Orderly(event)),
        }
    }

    fn open(&self, state: &mut State) -> Result<()> {
        let (Some((socket, _)), Some(this)) = (&state.socket, self.this.upgrade()) else {
            return Ok(());
        };
        let Wiring { request_completions, receive_completions, timeout, .. } =
            &state.session.wiring;
        if let Some(timeout) = timeout {
            // The kernel starts to count at its first retransmission.
            socket
                .set_tcp_user_timeout(Some(*timeout / 2))
                .map_err(|cause| Error::os("set a timeout", cause))?;
        }
        for queue in [receive_completions, request_completions].into_iter().flatten() {
            if !state.enrolments.iter().any(|enrolment| Arc::ptr_eq(&enrolment.queue, queue)) {
                state.enrolments.push(queue.enrol(this.clone(), socket)?);
            }
        }
        state.arrival_watch = Some(self.arrivals.watch(self.this.clone(), socket)?);
        (state.phase, state.timer) = (Phase::Open, None);
        Ok(())
    }

    fn fail(&self, state: &mut State, error: &Error) {
        log::warn!("a handshake failed: {error}");
        self.end(state, End::Reset);
    }

    fn end(&self, state: &mut State, end: End) {
        let (event, is_orderly) = match end {
            End::Orderly(event) => (event, true),
            End::Unreachable => (ConnectionEvent::Unreachable, false),
            End::Reset => (ConnectionEvent::Broken, false),
        };
        self.close(state, is_orderly);
        self.report(event);
    }

    fn close(&self, state: &mut State, is_orderly: bool) {
        (state.phase, state.timer, state.borrower) = (Phase::Ended, None, None);
        state.enrolments.clear();
        state.arrival_watch = None;
        let socket = state.socket.take().map(|(socket, _watch)| socket);
        if let Some(socket) = socket.filter(|_| is_orderly) {
            state.session.acknowledge_last(&socket);
            socket::close_in_order(socket, &self.adapter.reactor);
        }
        state.session.flush();
    }

    /// Whichever thread drives the link holds locks of the layer above.
    fn report(&self, event: ConnectionEvent) {
        let observer = self.observer.clone();
        self.adapter.reactor.defer(move || observer(event));
    }
}

impl State {
    fn update_watch(&self) {
        let interest = if self.borrower.is_some() { Interest::empty() } else { self.interest };
        self.socket.iter().for_each(|(_, watch)| watch.set_interest(interest));
    }
}

/// Forgets links that are gone before the list has to grow, or they would pile up in it.
pub fn make_room_among(links: &mut VecDeque<Weak<Link>>) {
    if links.len() == links.capacity() {
        links.retain(|link| link.strong_count() > 0);
    }
}
