//! An engine with no peer, for the fuzzer and for tests of one exact order of events.

use super::{
    engine::{Config, Engine, Findings, Io, Liveness, LocalRail, QpId, Tag},
    wire::{Envelope, Features, Join, JoinAddress, MESSAGE_BYTES, Message, QpRole},
};
use crate::{
    memory::RailKeys,
    queue::{Direction, PerQueue},
    transport::{netdev::Interface, *},
};
use std::{
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

/// An `Io` that accepts every post and does nothing. It records drain WRs, for the caller to
/// complete.
#[derive(Default)]
pub struct NullIo {
    pub now: Duration,
    pub last_qp_id: QpId,
    pub drain_wrs: Vec<QpId>,
    pub completed: u64,
    pub events: Vec<ConnectionEvent>,
    /// The control messages that were posted, each once for every control QP.
    pub messages: Vec<Message>,
    /// The QP and length of each transfer of the probe buffer.
    pub probes: Vec<(QpId, u32)>,
    /// How many heartbeats were posted.
    pub heartbeats: u32,
    pub liveness: Liveness,
    pub is_watcher: bool,
    pub refuses_messages: bool,
}

impl NullIo {
    /// Advances the engine, and counts the requests that it has completed.
    pub fn advance(&mut self, engine: &mut Engine) {
        engine.advance(self);
        let mut completions = Vec::new();
        engine.take_completions(Direction::Requests, &mut completions);
        for completion in completions {
            assert_eq!(completion.id, self.completed, "requests complete once, and in order");
            self.completed += 1;
        }
    }
}

impl Io for NullIo {
    fn now(&self) -> Duration {
        self.now
    }
    fn start_join(&mut self, _: JoinAddress, _: Join, _: Features) -> QpId {
        self.last_qp_id += 1;
        self.last_qp_id
    }
    fn start_prompt(&mut self, _: u8, _: JoinAddress, _: QpRole) -> QpId {
        self.last_qp_id += 1;
        self.last_qp_id
    }
    fn close(&mut self, _: QpId) {}
    fn disconnect(&mut self, _: QpId) {}
    fn post(&mut self, _: QpId, request: &Request<'_>, _: Option<&[u8]>) -> bool {
        self.heartbeats += u32::from(matches!(Tag::of(request.id), Some((_, Tag::ControlSend))));
        true
    }
    fn post_probe(
        &mut self,
        qp_id: QpId,
        _: u64,
        _: Operation,
        length: u32,
        _: Remote,
        _: bool,
    ) -> bool {
        self.probes.push((qp_id, length));
        true
    }
    fn post_receive(&mut self, _: QpId, _: u64, _: &[Sge]) -> bool {
        true
    }
    fn return_receive(&mut self, _: u64) -> bool {
        true
    }
    fn post_message(&mut self, _: QpId, message: &[u8; MESSAGE_BYTES]) -> bool {
        if self.refuses_messages {
            return false;
        }
        let envelope = Envelope::decode(message).expect("a message that was encoded here");
        self.messages.extend(envelope.content.map(|(_, message)| message));
        true
    }
    fn quiesce(&mut self, qp_id: QpId) {
        self.drain_wrs.extend([qp_id; 2]);
    }
    fn report(&self, _: QpId) -> Option<u64> {
        None
    }
    fn resolve(&self, _: QpId, report: u64, requests: &[PostedRequest]) -> Option<Progress> {
        Some(Progress {
            whole: requests.len().checked_sub((report >> 32) as usize)?,
            bytes: report as u32,
        })
    }
    fn is_registered(&self, _: Sge, _: bool) -> bool {
        true
    }
    fn load_inline(&mut self, _: &[Sge], _: &mut [u8]) -> bool {
        true
    }
    fn local_key(&mut self, key: u32, _: u8) -> Option<u32> {
        Some(key)
    }
    fn export_rkeys(&mut self, _: u32) -> RailKeys {
        RailKeys::default()
    }
    fn traits(&self, _: QpId) -> PathTraits {
        PathTraits::default()
    }
    fn answers(&self, _: QpId) -> Vec<u64> {
        Vec::new()
    }
    fn store(&mut self, _: &[Sge], _: &[u8]) -> bool {
        true
    }
    fn remember(&mut self, _: u8, _: IpAddr, _: Findings) {}
    fn recall(&self, _: u8, _: IpAddr) -> Option<Findings> {
        None
    }
    fn may_start_trials(&mut self) -> bool {
        true
    }
    fn note_answer(&mut self, _: u8, _: IpAddr, _: bool) {}
    fn liveness(&self, _: u8, _: IpAddr) -> Liveness {
        self.liveness
    }
    fn working_connections(&self) -> u32 {
        1
    }
    fn is_watcher(&mut self, _: IpAddr) -> bool {
        self.is_watcher
    }
    fn log_news(&mut self, _: u8, _: IpAddr, _: super::engine::PathNews) {}
    fn report_loss(&mut self, _: u8, _: IpAddr) {}
    fn next_turn(&mut self) -> u32 {
        0
    }
    fn takes_prompts(&self, _: IpAddr) -> bool {
        true
    }
    fn note_prompt_answered(&mut self, _: IpAddr) {}
    fn is_own_address(&self, _: IpAddr) -> bool {
        true
    }
    fn learn_addresses(&mut self, _: &[IpAddr]) {}
    fn warn_of_failed_joins(&mut self, _: JoinAddress) {}
    fn poll_requests(&mut self) {}
    fn notify(&mut self, event: ConnectionEvent) {
        self.events.push(event);
    }
}

/// A rail that works, in a /24 subnet.
pub fn local_rail(ip: IpAddr) -> LocalRail {
    let netmask = [255, 255, 255, 0].into();
    LocalRail {
        interface: Interface {
            name: String::new(),
            address: (ip, 0).into(),
            netmask,
            serves: None,
        },
        qualifier: 1,
        megabits: 0,
        is_on_own_device: false,
        generation: 0,
        is_running: true,
        is_withdrawn: false,
    }
}

pub fn new_engine() -> Engine {
    let config = Config {
        rails: vec![local_rail(Ipv4Addr::LOCALHOST.into()); 2],
        features: Features::all(),
        waits_when_idle: false,
        longest_demotion: Duration::from_secs(60),
        measures: false,
        times_data_qps: true,
        request_depth: 8,
        reconnect_timeout: Duration::from_secs(1),
        heartbeat_interval: Duration::from_millis(100),
        is_required: false,
        idle_timeout: Duration::from_secs(1),
        spreads: false,
        shares_receives: false,
    };
    Engine::new(config, 0, PerQueue::default())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::multipath::wire::PathId;

    #[test]
    fn a_joined_accept_is_established_even_if_its_control_qp_closes_first() {
        let io = &mut NullIo::default();
        let mut engine = new_engine();
        let ip = Ipv4Addr::LOCALHOST.into();
        let path = PathId::FIRST;
        let qp_role = QpRole::Control;
        let probe_address = Remote::default();
        let join = Join {
            token: [0; 16],
            path,
            qp_role,
            rail: 0,
            probe_address,
            features: Features::empty(),
        };
        let established = || ConnectionEvent::Established(Vec::new());
        engine.become_passive(io, ip);
        assert!(engine.admits(io, &join, 0, ip));
        engine.add_qp(io, &join, 1);
        engine.handle_event(io, 1, established());
        engine.handle_event(io, 1, ConnectionEvent::Disconnected);
        engine.handle_event(io, 0, established());
        engine.handle_event(io, 0, ConnectionEvent::Disconnected);
        assert_eq!(io.events, [established(), ConnectionEvent::Disconnected]);
    }

    fn messages_until_broken(message: impl Fn(u32) -> Message) -> Option<u32> {
        let io = &mut NullIo::default();
        let mut engine = new_engine();
        engine.become_passive(io, Ipv4Addr::LOCALHOST.into());
        (0..2 << 20).find(|&number| {
            let envelope = Envelope { acknowledged: 0, content: Some((number, message(number))) };
            engine.handle_message(io, 0, &envelope.encode());
            io.events.last() == Some(&ConnectionEvent::Broken)
        })
    }

    #[test]
    fn a_peer_cannot_pile_up_rmrs_or_rkey_replies() {
        assert_eq!(messages_until_broken(|key| Message::RmrRkeys(key, [None; 8])), Some(1 << 20));
        assert_eq!(messages_until_broken(Message::RkeyQuery), Some((1 << 18) + 1));
    }
}
