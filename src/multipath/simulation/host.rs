//! The fabric as one side's engine sees it: what `Network` and a verbs `Path` do on real devices.

use super::{
    checker::Promise,
    evd::RECEIVE_QUEUE,
    fabric::Fabric,
    faults::RailState,
    jobs::Job,
    memory::Run,
    mutations::Defect,
    qp::{Content, Receive, Unconfirmed, WorkRequest},
    scenario::RECONNECT_TIMEOUT,
    workload::{self, extents_of},
};
use crate::{
    memory::RailKeys,
    multipath::{
        engine::{CONTROL_SENDS, EXTRA_REQUESTS, Findings, Io, Liveness, QpId, Tag},
        wire::{Envelope, Features, Join, JoinAddress, MESSAGE_BYTES, Message, PathId, QpRole},
    },
    transport::{
        ConnectionEvent, MIN_INLINE, Operation, PathTraits, PostedRequest, Progress, Remote,
        Request, SendFlags, Sge, Status, sequence,
    },
};
use std::{net::IpAddr, time::Duration};

/// A side that has announced a break keeps its QPs open for longer than this.
const NOTICE_TIME: Duration = Duration::from_millis(500);

pub struct Host<'a> {
    pub fabric: &'a mut Fabric,
    pub side: usize,
}

impl Host<'_> {
    fn post_work(&mut self, qp_id: QpId, request: &Request<'_>, content: Content) -> bool {
        let Request { id, operation, length, remote, flags, .. } = *request;
        let signalled = flags.contains(SendFlags::SIGNALLED);
        let fenced = flags.contains(SendFlags::FENCED);
        let Fabric { qps, checkers, scenario, now, .. } = &mut *self.fabric;
        let qp = &mut qps[qp_id as usize];
        if qp.refuses_post() {
            return false;
        }
        let checker = &mut checkers[self.side];
        let ends_a_write = checker.open_ops().iter().any(|op| {
            op.is_write() && op.remote_addresses().end == remote.address + u64::from(length)
        });
        let is_watched = matches!(operation, Operation::FetchAdd(_))
            || (operation == Operation::Write && ends_a_write);
        if qp.unconfirmed.is_empty() {
            qp.unconfirmed_since = *now;
        }
        qp.unconfirmed.push_back(Unconfirmed { id, operation, is_watched });
        // A data QP keeps one send queue entry for its drain WR.
        let depth =
            if qp.is_control { CONTROL_SENDS } else { scenario.depth as u32 + EXTRA_REQUESTS - 1 };
        let has_room = qp.unconfirmed.len() <= depth as usize;
        checker.require(has_room, Promise::Limits, || "a send queue has overflowed".into());

        qp.has_carried_work = !qp.is_control;
        qp.next_psn += sequence::packets(operation, length, scenario.mtu);
        let answer = Vec::new();
        let work =
            WorkRequest { id, operation, content, length, remote, signalled, fenced, answer };
        qp.send_queue.push_back(work);
        if qp.is_in_error {
            qp.flush(Status::Flushed);
        }
        true
    }
}

impl Io for Host<'_> {
    fn now(&self) -> Duration {
        self.fabric.now
    }

    fn start_join(&mut self, _join_address: JoinAddress, join: Join, _peer: Features) -> QpId {
        let qp_id = self.fabric.add_qp_pair(join.rail.into(), join.qp_role);
        let job = Job::Join(Join::decode(&join.encode()).unwrap());
        self.fabric.sides[self.side].jobs.push_back((qp_id, job));
        qp_id as QpId
    }

    fn start_prompt(&mut self, rail: u8, _to: JoinAddress, qp_role: QpRole) -> QpId {
        let qp_id = self.fabric.add_qp_pair(rail.into(), qp_role) + 1;
        let prompt = Join {
            token: [0; 16],
            path: PathId::FIRST,
            qp_role,
            rail,
            probe_address: Remote::default(),
            features: Features::empty(),
        };
        self.fabric.sides[self.side].jobs.push_back((qp_id, Job::Join(prompt)));
        qp_id as QpId
    }

    fn close(&mut self, qp_id: QpId) {
        self.disconnect(qp_id);
        self.fabric.qps[qp_id as usize].is_closed = true;
    }

    fn disconnect(&mut self, qp_id: QpId) {
        let qp = &self.fabric.qps[qp_id as usize];
        self.fabric.history.has_closed_working_qp[self.side] |=
            qp.has_carried_work && !qp.is_in_error && !qp.is_given_up;
        self.fabric.sides[self.side].jobs.push_back((qp_id as usize, Job::Disconnect));
    }

    fn post(&mut self, qp_id: QpId, request: &Request<'_>, bytes: Option<&[u8]>) -> bool {
        let inlines_anyway = self.fabric.defect == Some(Defect::InlinesShortWrs)
            && request.length <= MIN_INLINE
            && !request.operation.has_answer();
        let content = match bytes {
            Some(bytes) => Content::Inline(Run::from_bytes(bytes)),
            None if request.length == 0 => Content::Nothing,
            None if inlines_anyway => {
                let memory = &mut self.fabric.checkers[self.side].memory;
                Content::Inline(memory.load(&extents_of(request.segments)))
            }
            None => Content::SgeList(request.segments.to_vec()),
        };
        self.post_work(qp_id, request, content)
    }

    fn post_probe(
        &mut self,
        qp_id: QpId,
        id: u64,
        operation: Operation,
        length: u32,
        _peer_buffer: Remote,
        is_signalled: bool,
    ) -> bool {
        let has_buffer =
            length == 1 || self.fabric.scenario.features[1 - self.side].contains(Features::TRIALS);
        self.fabric.checkers[self.side]
            .require(has_buffer, Promise::Limits, || "the peer has no buffer for a trial".into());
        let flags = if is_signalled { SendFlags::SIGNALLED } else { SendFlags::empty() };
        let request = Request { operation, length, flags, ..Request::drain_wr(id) };
        self.post_work(qp_id, &request, Content::Nothing)
    }

    fn post_receive(&mut self, qp_id: QpId, id: u64, segments: &[Sge]) -> bool {
        let qp = &mut self.fabric.qps[qp_id as usize];
        if qp.refuses_post() {
            return false;
        }
        qp.receive_queue.push_back(Receive { id, segments: segments.to_vec() });
        if qp.is_in_error {
            qp.flush(Status::Flushed);
        }
        true
    }

    /// The checker expects each message in the next buffer, so the receive goes to the front.
    fn return_receive(&mut self, id: u64) -> bool {
        let segments = workload::receive_segments((id & !RECEIVE_QUEUE) as usize);
        self.fabric.sides[self.side].srq.push_front(Receive { id, segments });
        true
    }

    fn post_message(&mut self, qp_id: QpId, message: &[u8; MESSAGE_BYTES]) -> bool {
        let envelope = Envelope::decode(message).unwrap();
        if let Some((_, Message::Hold(_))) = envelope.content {
            self.fabric.history.last_hold = Some(self.fabric.now);
        }
        let needed = match envelope.content.map(|(_, message)| message) {
            Some(
                Message::PathInfo(..)
                | Message::Quiet { .. }
                | Message::Suspect(_)
                | Message::Hold(_)
                | Message::Prefer { .. }
                | Message::AtomicAnswer(..),
            ) => Features::DRAINS,
            Some(Message::Rail(..) | Message::RailReopened(_)) => Features::RAIL_UPDATES,
            Some(Message::NeedPaths { .. } | Message::ReleasePaths | Message::Suspend(_)) => {
                Features::LAZY_PATHS
            }
            Some(Message::Standby(..)) => Features::STANDBY_RAILS,
            Some(Message::Spread(_)) => Features::SPREADING,
            Some(Message::Broken) => Features::BREAK_NOTICE,
            _ => Features::empty(),
        };
        let is_known = self.fabric.scenario.both_have(needed);
        self.fabric.checkers[self.side]
            .require(is_known, Promise::Limits, || format!("the peer does not know {envelope:?}"));
        let send =
            Request { operation: Operation::Send, ..Request::drain_wr(Tag::ControlSend.id(qp_id)) };
        self.post_work(qp_id, &send, Content::Message(envelope))
    }

    fn quiesce(&mut self, qp_id: QpId) {
        let Fabric { qps, history, now, .. } = &mut *self.fabric;
        let qp = &mut qps[qp_id as usize];
        qp.is_given_up = true;
        history.has_outlasted_timeout |= qp.send_queue.iter().any(|work| work.signalled)
            && *now >= qp.unconfirmed_since + RECONNECT_TIMEOUT
            && *now < qp.last_acknowledgement + RECONNECT_TIMEOUT / 2;
        self.fabric.history.has_quiesced[self.side] = true;
        self.fabric.sides[self.side].jobs.push_back((qp_id as usize, Job::Quiesce));
    }

    /// A dead device answers too, with a PSN that counts writes it never placed.
    fn report(&self, qp_id: QpId) -> Option<u64> {
        let psn = self.fabric.qps[qp_id as usize].expected_psn;
        self.fabric.scenario.reports_psn[self.side].then_some(psn.into())
    }

    fn resolve(&self, qp_id: QpId, report: u64, requests: &[PostedRequest]) -> Option<Progress> {
        if self.fabric.defect == Some(Defect::ReportsNothingLanded) {
            return Some(Progress { whole: 0, bytes: 0 });
        }
        let next_psn = self.fabric.qps[qp_id as usize].next_psn;
        sequence::progress(requests, self.fabric.scenario.mtu, next_psn, report as u32)
    }

    fn traits(&self, _qp_id: QpId) -> PathTraits {
        let scenario = &self.fabric.scenario;
        PathTraits {
            can_report: scenario.reports_psn[self.side],
            keeps_answers: scenario.is_software,
            loses_cut_receives: false,
        }
    }

    fn answers(&self, qp_id: QpId) -> Vec<u64> {
        self.fabric.qps[qp_id as usize].answers.clone()
    }

    fn store(&mut self, segments: &[Sge], bytes: &[u8]) -> bool {
        let answer = &self.fabric.answers[u64::from_ne_bytes(bytes.try_into().unwrap()) as usize];
        let checker = &mut self.fabric.checkers[self.side];
        checker.check_access(&extents_of(segments));
        checker.memory.fill(&extents_of(segments), answer);
        true
    }

    fn is_registered(&self, segment: Sge, is_written: bool) -> bool {
        let regions = &self.fabric.sides[self.side].regions;
        regions.admits(segment.key(), 0, segment.addresses(), is_written)
    }

    fn load_inline(&mut self, segments: &[Sge], out: &mut [u8]) -> bool {
        let payload = self.fabric.checkers[self.side].memory.load(&extents_of(segments));
        out.copy_from_slice(&Run::to_bytes(&payload).collect::<Vec<_>>());
        true
    }

    fn local_key(&mut self, key: u32, rail: u8) -> Option<u32> {
        self.fabric.sides[self.side].regions.key_on(key, rail.into())
    }

    fn export_rkeys(&mut self, key: u32) -> RailKeys {
        self.fabric.sides[self.side].regions.export_rkeys(key)
    }

    fn remember(&mut self, _rail: u8, _peer: IpAddr, _findings: Findings) {}

    fn recall(&self, _rail: u8, _peer: IpAddr) -> Option<Findings> {
        None
    }

    fn may_start_trials(&mut self) -> bool {
        self.fabric.random.bool()
    }

    fn note_answer(&mut self, rail: u8, _peer: IpAddr, is_progress: bool) {
        let known = &mut self.fabric.sides[self.side].liveness[usize::from(rail)];
        known.answer = Some(self.fabric.now);
        known.progress = if is_progress { known.answer } else { known.progress };
    }

    fn liveness(&self, rail: u8, _peer: IpAddr) -> Liveness {
        let own = self.fabric.sides[self.side].liveness[usize::from(rail)];
        let is_answered = self.fabric.scenario.has_watcher[self.side]
            && self.fabric.rail_state(rail.into()) == RailState::Healthy;
        Liveness { answer: if is_answered { Some(self.fabric.now) } else { own.answer }, ..own }
    }

    fn working_connections(&self) -> u32 {
        1 + u32::from(self.fabric.scenario.has_watcher[self.side])
    }

    fn is_watcher(&mut self, _host: IpAddr) -> bool {
        !self.fabric.scenario.has_watcher[self.side]
    }

    fn log_news(&mut self, _rail: u8, _peer: IpAddr, _news: crate::multipath::engine::PathNews) {}

    fn report_loss(&mut self, _rail: u8, _host: IpAddr) {}

    fn next_turn(&mut self) -> u32 {
        self.fabric.random.u32(..)
    }

    fn takes_prompts(&self, peer: IpAddr) -> bool {
        self.fabric.sides[self.side].prompted.contains(&peer)
    }

    fn note_prompt_answered(&mut self, peer: IpAddr) {
        self.fabric.sides[self.side].prompted.push(peer);
    }

    fn is_own_address(&self, _: IpAddr) -> bool {
        false
    }

    fn learn_addresses(&mut self, _: &[IpAddr]) {}

    fn warn_of_failed_joins(&mut self, _: JoinAddress) {}

    fn poll_requests(&mut self) {}

    fn notify(&mut self, event: ConnectionEvent) {
        match event {
            ConnectionEvent::Established(_) => self.fabric.sides[self.side].is_established = true,
            ConnectionEvent::DownToOnePath | ConnectionEvent::UpToSeveralPaths => {}
            _ => {
                let is_first = !self.fabric.history.has_ended[self.side];
                self.fabric.history.has_ended[self.side] = true;
                let checker = &mut self.fabric.checkers[self.side];
                let broke_at = self.fabric.history.broke_at[1 - self.side];
                let is_misled = event == ConnectionEvent::Disconnected
                    && broke_at.is_some_and(|time| self.fabric.now < time + NOTICE_TIME);
                checker.require(!is_misled, Promise::Ending, || {
                    "a break was taken for a disconnect".into()
                });
                checker.require(is_first, Promise::Cause, || "a connection ended twice".into());
            }
        }
    }
}
