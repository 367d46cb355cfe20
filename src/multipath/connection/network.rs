//! The engine's `Io` on real adapters: keeps a connection's QPs, posts to them, and queues a job
//! for whatever would block.

use super::{Shared, jobs::Job, qp_factory::OpenQp};
use crate::{
    memory::{MultiPd, RailKeys, RkeyHolder},
    multipath::{
        cq_owner::{CqLease, CqOwner, SharedReceives},
        engine::{Engine, Findings, Io, Liveness, PathNews, QpId, Tag},
        hosts,
        key_cache::KeyCache,
        rails::Rails,
        wire::{Features, Join, JoinAddress, MESSAGE_BYTES, PathId, QpRole, Token, prompt_token},
    },
    queue::PerQueue,
    runtime::cancellation,
    transport::{
        self, Completion, CompletionQueue, ConnectionEvent, Error, Observer, Operation, PathTraits,
        PostedRequest, Poster, Progress, Remote, Request, Result, Scratch, SendFlags, Sge, SgeList,
        copy_of,
    },
};
use std::{
    collections::VecDeque,
    mem,
    net::IpAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

/// What a QP has for the engine.
pub enum Input {
    Event(ConnectionEvent),
    /// One with a `Tag`.
    Completion(Completion),
}

struct Qp {
    id: QpId,
    rail: u8,
    /// `None` until a job has created the QP, and while a job has it.
    open: Option<OpenQp>,
    /// The QP's leases. They stay here while a job has the QP, since it still gets completions.
    leases: Vec<Box<dyn CqLease>>,
    is_busy: bool,
    /// The QP number, once the QP exists.
    number: u32,
    local_port: u16,
    /// `Some` while a job has yet to make the QP ready for its inputs.
    held: Option<Vec<Input>>,
    /// The receives that the program has posted while a job was connecting or accepting on the QP.
    late_receives: Vec<(u64, SgeList)>,
    drain_wrs_seen: u8,
    report: Option<u64>,
}

/// The lkeys of one rail, as long as the PZ has freed no region.
#[derive(Default)]
struct LocalKeys {
    regions_freed: u64,
    /// Most connections never post off rail 0.
    cache: Option<Box<KeyCache>>,
}

pub struct Network {
    /// Posts to the QP `poster_qp`, if that is on verbs. It is declared, and so dropped, first.
    poster: Option<Poster>,
    poster_qp: Option<QpId>,
    qps: Vec<Qp>,
    pub jobs: VecDeque<(QpId, Job)>,
    /// A thread will run the jobs.
    pub has_runner: bool,
    pub has_urgent_runner: bool,
    /// That thread has started to.
    pub is_running: bool,
    /// The program or the engine has ended the connection.
    is_ending: bool,
    probe_buffers: Vec<Option<Arc<Scratch>>>,
    local_keys: Vec<LocalKeys>,
    pub rails: Arc<Rails>,
    multi_pd: Arc<MultiPd>,
    pub evds: PerQueue<Option<Arc<dyn CqOwner>>>,
    pub shared_receives: Option<Arc<dyn SharedReceives>>,
    is_demanding: bool,
    /// The connection counts towards `Rails::working`.
    is_working: bool,
    token: Token,
    /// On the active side of a lazy connection, the token that the peer's prompts show.
    pub prompt_token: Option<Token>,
    /// The host among whose connections `Rails::is_watcher` counts this one.
    watched_host: Option<IpAddr>,
    /// The private data of the peer's accept, kept until the program gets the established event.
    pub private_data: Vec<u8>,
    /// Sends and writes of up to this size are copied when posted. Every data QP can send them
    /// inline.
    pub max_inline: u32,
    observer: Observer<ConnectionEvent>,
    pub connection: Weak<Shared>,
}

impl Network {
    pub fn new(
        rails: &Arc<Rails>,
        multi_pd: &Arc<MultiPd>,
        evds: PerQueue<Option<Arc<dyn CqOwner>>>,
        shared_receives: Option<Arc<dyn SharedReceives>>,
        observer: Observer<ConnectionEvent>,
        connection: &Shared,
    ) -> Self {
        Self {
            poster: None,
            poster_qp: None,
            qps: Vec::new(),
            jobs: VecDeque::new(),
            has_runner: false,
            has_urgent_runner: false,
            is_running: false,
            is_ending: false,
            probe_buffers: Vec::new(),
            local_keys: Vec::new(),
            rails: rails.clone(),
            multi_pd: multi_pd.clone(),
            evds,
            shared_receives,
            is_demanding: false,
            is_working: false,
            token: connection.token,
            prompt_token: None,
            watched_host: None,
            private_data: Vec::new(),
            max_inline: rails.settings.max_inline,
            observer,
            connection: connection.this.clone(),
        }
    }

    /// Makes room for what is kept for each of `count` rails.
    pub fn add_rails(&mut self, count: usize) {
        let count = count.max(self.local_keys.len());
        self.probe_buffers.resize(count, None);
        self.local_keys.resize_with(count, LocalKeys::default);
    }

    fn open_path(&self, qp_id: QpId) -> Option<&dyn transport::Path> {
        Some(&*self.find(qp_id)?.open.as_ref()?.path)
    }

    fn find(&self, qp_id: QpId) -> Option<&Qp> {
        self.qps.iter().find(|qp| qp.id == qp_id)
    }

    fn find_mut(&mut self, qp_id: QpId) -> Option<&mut Qp> {
        self.qps.iter_mut().find(|qp| qp.id == qp_id)
    }

    pub fn path(&mut self, qp_id: QpId) -> Option<&mut dyn transport::Path> {
        Some(&mut *self.find_mut(qp_id)?.open.as_mut()?.path)
    }

    /// The QP with this QP number among those that complete on `cq`. `None` if it has been closed.
    pub fn qp_of(&self, cq: &Arc<dyn CompletionQueue>, number: u32) -> Option<QpId> {
        let uses_cq = |qp: &Qp| qp.leases.iter().any(|lease| Arc::ptr_eq(lease.queue(), cq));
        self.qps.iter().find(|qp| qp.number == number && uses_cq(qp)).map(|qp| qp.id)
    }

    /// `None` if the QP has been closed.
    pub fn rail_of(&self, qp_id: QpId) -> Option<u8> {
        Some(self.find(qp_id)?.rail)
    }

    pub fn local_port(&mut self, qp_id: QpId) -> u16 {
        let Some(qp) = self.find_mut(qp_id) else { return 0 };
        qp.open.as_ref().map_or(qp.local_port, |open| open.path.local_port())
    }

    /// Numbers a QP that has yet to be created.
    pub fn add(&mut self, rail: u8) -> QpId {
        static ADDED: AtomicU32 = AtomicU32::new(0);
        let id = ADDED.fetch_add(1, Relaxed) & Tag::MAX_QP_ID;
        self.qps.push(Qp {
            id,
            rail,
            open: None,
            leases: Vec::new(),
            is_busy: false,
            number: 0,
            local_port: 0,
            held: None,
            late_receives: Vec::new(),
            drain_wrs_seen: 0,
            report: None,
        });
        id
    }

    /// Numbers a QP, and queues the job that creates it.
    pub fn open(&mut self, rail: u8, job: Job) -> QpId {
        let qp_id = self.add(rail);
        self.jobs.push_back((qp_id, job));
        qp_id
    }

    /// Takes a QP out for a job, and holds its inputs until `release_inputs`.
    pub fn take(&mut self, qp_id: QpId) -> Option<OpenQp> {
        let local_port = self.local_port(qp_id);
        let qp = self.find_mut(qp_id)?;
        qp.local_port = local_port;
        qp.held.get_or_insert_default();
        qp.open.take()
    }

    pub fn put_back(&mut self, qp_id: QpId, mut open: OpenQp) {
        let Some(qp) = self.qps.iter_mut().find(|qp| qp.id == qp_id) else { return };
        if open.control_buffers.is_none() {
            self.max_inline = self.max_inline.min(open.path.max_inline());
        }
        if let Some(buffer) = &open.probe_buffer {
            self.probe_buffers[usize::from(qp.rail)] = Some(buffer.clone());
        }
        for mut lease in open.leases.drain(..) {
            lease.set_busy(qp.is_busy);
            qp.leases.push(lease);
        }
        let mut late_receives = mem::take(&mut qp.late_receives).into_iter();
        if !late_receives.all(|(id, segments)| is_accepted(open.path.post_receive(id, &segments))) {
            qp.held.get_or_insert_default().push(Input::Event(ConnectionEvent::Broken));
        }
        qp.number = open.path.number();
        qp.open = Some(open);
    }

    /// Holds `input`, and the QP's later inputs, until `job` has run.
    fn hold_for(&mut self, qp_id: QpId, input: Input, job: Job) {
        if let Some(qp) = self.find_mut(qp_id) {
            qp.held.get_or_insert_default().push(input);
            self.jobs.push_back((qp_id, job));
        }
    }

    /// Returns `input` if the engine can have it now.
    pub fn unless_held(&mut self, qp_id: QpId, input: Input) -> Option<Input> {
        let tag = match &input {
            Input::Completion(completion) => Tag::of(completion.id).map(|(_, tag)| tag),
            Input::Event(_) => None,
        };
        let is_ending = self.is_ending;
        let qp = self.find_mut(qp_id)?;
        // These must keep their order with the completions of direct requests, which never wait.
        if let Some(Tag::WorkRequest(_)) = tag {
            return Some(input);
        } else if let Some(held) = &mut qp.held {
            held.push(input);
            return None;
        }
        // The engine reports a QP's position as soon as both of its drain WRs have completed.
        qp.drain_wrs_seen += u8::from(tag == Some(Tag::DrainWr));
        if tag == Some(Tag::DrainWr) && qp.drain_wrs_seen == 2 && !is_ending {
            self.hold_for(qp_id, input, Job::Report);
            return None;
        }
        Some(input)
    }

    pub fn release_inputs(&mut self, qp_id: QpId) -> Vec<Input> {
        let awaits_report =
            self.jobs.iter().any(|(id, job)| *id == qp_id && matches!(job, Job::Report));
        let qp = self.find_mut(qp_id).filter(|_| !awaits_report);
        qp.and_then(|qp| qp.held.take()).unwrap_or_default()
    }

    pub fn set_report(&mut self, qp_id: QpId, report: Option<u64>) {
        if let Some(qp) = self.find_mut(qp_id) {
            qp.report = report;
        }
    }

    /// Tells the EVDs which CQs to poll, and whether the reactor has to.
    pub fn follow(&mut self, engine: &Engine) {
        for qp in &mut self.qps {
            let is_busy = engine.is_busy(qp.id);
            if mem::replace(&mut qp.is_busy, is_busy) != is_busy {
                for lease in &mut qp.leases {
                    lease.set_busy(is_busy);
                }
            }
        }
        self.set_demand(engine.awaits_completions());
        self.set_working(engine.is_working());
        let direct = engine.direct_qp();
        if self.poster_qp != Some(direct)
            && let Some(path) = self.path(direct)
        {
            self.poster = path.poster();
            self.poster_qp = Some(direct);
        }
    }

    fn set_demand(&mut self, is_demanding: bool) {
        if mem::replace(&mut self.is_demanding, is_demanding) != is_demanding {
            for evd in self.evds.both().into_iter().flatten() {
                evd.set_demand(is_demanding);
            }
        }
    }

    fn set_working(&mut self, is_working: bool) {
        match (mem::replace(&mut self.is_working, is_working), is_working) {
            (false, true) => _ = self.rails.working.fetch_add(1, Relaxed),
            (true, false) => _ = self.rails.working.fetch_sub(1, Relaxed),
            _ => {}
        }
    }

    pub fn take_prompts(&mut self, token: Token) {
        self.prompt_token = Some(token);
        self.rails.add_lazy_member(token, self.connection.clone());
    }

    fn stop_watching(&mut self) {
        if let Some(host) = self.watched_host.take() {
            self.rails.stop_watching(host, self.token);
        }
    }

    /// Copies a control message out of its receive buffer, and posts the buffer again.
    pub fn take_control_message(&mut self, qp_id: QpId, slot: u32) -> Option<[u8; MESSAGE_BYTES]> {
        let qp = self.find_mut(qp_id)?.open.as_mut()?;
        let message = qp.control_buffers.as_ref()?.read(slot * MESSAGE_BYTES as u32);
        qp.post_control_recv(qp_id, slot).ok().map(|()| message)
    }

    #[inline(never)]
    fn post_on(
        &mut self,
        qp_id: QpId,
        act: impl FnOnce(&mut dyn transport::Path) -> Result<()>,
    ) -> bool {
        let _postponed = cancellation::postpone();
        self.path(qp_id).is_some_and(|path| is_accepted(act(path)))
    }

    #[inline(never)]
    fn post_receive_without_poster(&mut self, qp_id: QpId, id: u64, segments: &[Sge]) -> bool {
        if let Some(qp) = self.find_mut(qp_id).filter(|qp| qp.open.is_none()) {
            qp.late_receives.push((id, copy_of(segments)));
            return true;
        }
        self.post_on(qp_id, |path| path.post_receive(id, segments))
    }
}

#[inline(always)]
fn is_accepted(outcome: Result<()>) -> bool {
    #[cold]
    #[inline(never)]
    fn log_refusal(error: Error) {
        log::warn!("{error}");
    }
    outcome.map_err(log_refusal).is_ok()
}

impl Drop for Network {
    fn drop(&mut self) {
        self.set_demand(false);
        self.set_working(false);
        self.stop_watching();
    }
}

impl Io for Network {
    fn now(&self) -> Duration {
        self.rails.epoch.elapsed()
    }

    fn start_join(&mut self, to: JoinAddress, join: Join, peer: Features) -> QpId {
        self.open(join.rail, Job::Join { to, join, peer })
    }

    fn start_prompt(&mut self, rail: u8, to: JoinAddress, qp_role: QpRole) -> QpId {
        let prompt = Join {
            token: prompt_token(self.token),
            path: PathId::FIRST,
            qp_role,
            rail,
            probe_address: Remote::default(),
            features: Features::empty(),
        };
        self.open(rail, Job::Prompt { to, prompt })
    }

    fn close(&mut self, qp_id: QpId) {
        if self.poster_qp.take_if(|id| *id == qp_id).is_some() {
            self.poster = None;
        }
        for mut qp in self.qps.extract_if(.., |qp| qp.id == qp_id) {
            for lease in &mut qp.leases {
                lease.set_busy(false);
            }
            self.jobs.push_back((qp_id, Job::Close { qp: qp.open, leases: qp.leases }));
        }
        self.qps.shrink_to_fit();
    }

    fn disconnect(&mut self, qp_id: QpId) {
        self.is_ending = true;
        self.jobs.push_back((qp_id, Job::Disconnect));
    }

    fn post(&mut self, qp_id: QpId, request: &Request<'_>, bytes: Option<&[u8]>) -> bool {
        self.post_on(qp_id, |path| match bytes {
            Some(bytes) => path.post_bytes(request, bytes),
            None => path.post_request(request),
        })
    }

    /// `follow` has pointed `poster` to `qp_id`, since the engine last advanced.
    #[inline(always)]
    fn post_direct(&mut self, qp_id: QpId, request: &Request<'_>, bytes: Option<&[u8]>) -> bool {
        match &mut self.poster {
            Some(poster) => is_accepted(poster.post_on_path(request, bytes.is_some())),
            None => self.post(qp_id, &{ *request }, bytes),
        }
    }

    fn post_probe(
        &mut self,
        qp_id: QpId,
        id: u64,
        operation: Operation,
        length: u32,
        remote: Remote,
        is_signalled: bool,
    ) -> bool {
        let buffer =
            self.rail_of(qp_id).and_then(|rail| self.probe_buffers[usize::from(rail)].as_ref());
        let Some(segment) = buffer.map(|buffer| buffer.segment(0, length)) else { return false };
        let flags = if is_signalled { SendFlags::SIGNALLED } else { SendFlags::empty() };
        self.post(
            qp_id,
            &Request { id, operation, segments: &[segment], length, remote, flags },
            None,
        )
    }

    #[inline(always)]
    fn post_receive(&mut self, qp_id: QpId, id: u64, segments: &[Sge]) -> bool {
        match &self.poster {
            Some(poster) if self.poster_qp == Some(qp_id) => {
                is_accepted(poster.post_receive(id, segments))
            }
            _ => self.post_receive_without_poster(qp_id, id, segments),
        }
    }

    fn return_receive(&mut self, id: u64) -> bool {
        self.shared_receives.as_ref().is_some_and(|srq| is_accepted(srq.post_again(id)))
    }

    fn post_message(&mut self, qp_id: QpId, message: &[u8; MESSAGE_BYTES]) -> bool {
        let send =
            Request { operation: Operation::Send, ..Request::drain_wr(Tag::ControlSend.id(qp_id)) };
        self.post(qp_id, &send, Some(message))
    }

    fn quiesce(&mut self, qp_id: QpId) {
        self.jobs.push_back((qp_id, Job::Quiesce));
    }

    fn report(&self, qp_id: QpId) -> Option<u64> {
        self.find(qp_id)?.report
    }

    fn resolve(&self, qp_id: QpId, report: u64, requests: &[PostedRequest]) -> Option<Progress> {
        self.open_path(qp_id)?.resolve(report, requests)
    }

    fn traits(&self, qp_id: QpId) -> PathTraits {
        self.open_path(qp_id).map(|path| path.traits()).unwrap_or_default()
    }

    fn enable_keepalive(&self, qp_id: QpId) -> bool {
        self.open_path(qp_id).is_some_and(|path| path.enable_keepalive())
    }

    fn time_since_ack(&self, qp_id: QpId) -> Option<Duration> {
        self.open_path(qp_id)?.time_since_ack()
    }

    fn answers(&self, qp_id: QpId) -> Vec<u64> {
        self.open_path(qp_id).map(|path| path.answers()).unwrap_or_default()
    }

    fn store(&mut self, segments: &[Sge], bytes: &[u8]) -> bool {
        self.multi_pd.ia_rail().store(segments, bytes)
    }

    fn is_registered(&self, segment: Sge, is_written: bool) -> bool {
        self.multi_pd.holds(segment, is_written)
    }

    #[inline(always)]
    fn load_inline(&mut self, segments: &[Sge], out: &mut [u8]) -> bool {
        let Some(poster) = &self.poster else {
            return self.multi_pd.ia_rail().load_inline(segments, out);
        };
        poster.load_inline(segments, out);
        true
    }

    #[inline(always)]
    fn local_key(&mut self, key: u32, rail: u8) -> Option<u32> {
        let known = self.local_keys.get_mut(usize::from(rail))?;
        let regions_freed = self.multi_pd.regions_freed();
        if known.regions_freed != regions_freed {
            *known = LocalKeys { regions_freed, cache: None };
        }
        known.cache.get_or_insert_default().get_or_insert(key, || {
            let _postponed = cancellation::postpone();
            self.multi_pd.local_key(key, rail)
        })
    }

    fn export_rkeys(&mut self, key: u32) -> RailKeys {
        self.multi_pd.export_rkeys(key, &(self.connection.clone() as Weak<dyn RkeyHolder>))
    }

    fn remember(&mut self, rail: u8, peer: IpAddr, findings: Findings) {
        self.rails.remember(rail, peer, findings);
    }

    fn recall(&self, rail: u8, peer: IpAddr) -> Option<Findings> {
        self.rails.recall(rail, peer)
    }

    fn may_start_trials(&mut self) -> bool {
        self.rails.may_start_trials()
    }

    fn note_answer(&mut self, rail: u8, peer: IpAddr, is_progress: bool) {
        self.rails.note_answer(rail, peer, is_progress);
    }

    fn liveness(&self, rail: u8, peer: IpAddr) -> Liveness {
        self.rails.liveness(rail, peer)
    }

    fn working_connections(&self) -> u32 {
        self.rails.working.load(Relaxed)
    }

    fn is_watcher(&mut self, host: IpAddr) -> bool {
        if self.watched_host != Some(host) {
            self.stop_watching();
        }
        self.watched_host = Some(host);
        self.rails.is_watcher(host, self.token, self.connection.clone())
    }

    fn log_news(&mut self, rail: u8, peer: IpAddr, news: PathNews) {
        self.rails.log_news(rail, peer, news);
    }

    fn report_loss(&mut self, rail: u8, host: IpAddr) {
        self.rails.report_loss(rail, host);
    }

    fn next_turn(&mut self) -> u32 {
        self.rails.turns.fetch_add(1, Relaxed)
    }

    fn takes_prompts(&self, peer: IpAddr) -> bool {
        self.rails.takes_prompts(peer)
    }

    fn note_prompt_answered(&mut self, peer: IpAddr) {
        self.rails.note_prompt_answered(peer);
    }

    fn is_own_address(&self, address: IpAddr) -> bool {
        address.is_loopback() || self.rails.table().own_addresses.contains(&address)
    }

    fn learn_addresses(&mut self, addresses: &[IpAddr]) {
        hosts::learn(addresses);
    }

    fn warn_of_failed_joins(&mut self, join_address: JoinAddress) {
        self.rails.warn_of_failed_joins(join_address);
    }

    fn poll_requests(&mut self) {
        if let Some(evd) = &self.evds.requests {
            evd.clone().poll_soon();
        }
    }

    fn notify(&mut self, mut event: ConnectionEvent) {
        if let ConnectionEvent::Established(data) = &mut event {
            *data = mem::take(&mut self.private_data);
        }
        let observer = self.observer.clone();
        self.rails.reactor.defer(move || observer(event));
    }
}
