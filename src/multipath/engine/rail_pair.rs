//! A local rail and one of the peer's, with what outlasts each incarnation of the path between
//! them: when to join it, how fast it is, and whether it is trusted.

use super::speed::{Flow, Speed};
use crate::{
    multipath::{MAX_RAILS, wire::JoinAddress},
    transport::{Traffic, netdev::Interface},
};
use std::{net::IpAddr, time::Duration};

/// The pause before joining again starts at this, and doubles with each failure.
const MIN_PAUSE: Duration = Duration::from_millis(50);
pub const MAX_PAUSE: Duration = Duration::from_millis(800);
/// The limit of that pause for rails that have never been joined, as behind a firewall.
const MAX_PAUSE_IF_NEVER_UP: Duration = Duration::from_secs(60);
/// A path that has lived this long is not flapping.
const STEADY: Duration = Duration::from_secs(5);
/// How long a pair is kept out after its first demotion. Each further one doubles that.
const FIRST_DEMOTION: Duration = Duration::from_secs(1);

/// One of this side's rails.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalRail {
    pub interface: Interface,
    /// The qualifier of its listener for joins, or 0 if it has none.
    pub qualifier: u16,
    /// The speed of its link in Mbit/s, or 0 if that is unknown.
    pub megabits: u32,
    /// It is on the device of rail 0, so its atomics are atomic towards that rail's, and its QPs can
    /// use the same SRQs.
    pub is_on_own_device: bool,
    pub is_running: bool,
    /// The rail is not to be used. Its paths are drained, unless a connection cannot do without.
    pub is_withdrawn: bool,
    /// How often the rail has been opened on a new device, where its MRs have other keys.
    pub generation: u32,
}

impl AsRef<Interface> for LocalRail {
    fn as_ref(&self) -> &Interface {
        &self.interface
    }
}

impl LocalRail {
    /// Whether a QP on this rail can have an endpoint's receives, which may be those of an SRQ.
    pub fn has_receives(&self, are_shared: bool) -> bool {
        !are_shared || self.is_on_own_device
    }

    /// Whether the rail cannot be used even if no other works.
    pub fn is_absent(&self) -> bool {
        self.is_withdrawn && !self.is_running
    }

    /// The listener of a rail that is withdrawn but works.
    pub fn standby_address(&self) -> Option<JoinAddress> {
        let listener = JoinAddress { qualifier: self.qualifier, ..self.join_address() };
        (self.is_withdrawn && self.is_running).then_some(listener)
    }

    pub fn join_address(&self) -> JoinAddress {
        let qualifier = if self.is_withdrawn { 0 } else { self.qualifier };
        JoinAddress { address: self.interface.address.ip(), qualifier }
    }
}

/// What a connection has found out about a pair of rails. The IA keeps the latest for each, so that
/// its other connections to that host need not find it out again.
#[derive(Clone, Copy, Debug, Default)]
pub struct Findings {
    pub speeds: [Speed; 2],
    /// When the pair last failed, and when it last passed a trial.
    pub failed: Option<Duration>,
    pub passed: Option<Duration>,
    /// When it was last measured to be the best for the primary path.
    pub chosen: Option<Duration>,
}

impl Findings {
    /// These speeds, and the later of each time.
    pub fn after(self, earlier: &Self) -> Self {
        Self {
            speeds: self.speeds,
            failed: self.failed.max(earlier.failed),
            passed: self.passed.max(earlier.passed),
            chosen: self.chosen.max(earlier.chosen),
        }
    }
}

/// A change in a pair's health, which the log reports once for all connections that share the pair.
#[derive(Clone, Copy)]
pub enum PathNews {
    Lost {
        since: Duration,
        why: &'static str,
    },
    /// It is kept out for `wait`.
    Demoted {
        wait: Duration,
        why: &'static str,
    },
    Returned,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    /// Since this time.
    Trusted(Duration),
    /// The pair's path is used only if no other can be. From this time on, a trial may end that.
    Demoted(Duration),
}

pub struct RailPair {
    pub rail: u8,
    pub peer_rail: u8,
    pub join_address: JoinAddress,
    pub is_withdrawn_by_peer: bool,
    pub incarnation: u32,
    /// The time from which `pause` counts.
    pub last_attempt: Duration,
    pub pause: Duration,
    /// Connects in a row that have timed out. Each gets a longer timeout, in case the host is slow.
    pub connect_timeouts: u32,
    /// The latest of those, during which the rails have answered other connections.
    pub slow_connects: u32,
    /// Joins in a row that have failed, for any reason.
    pub failed_joins: u32,
    /// Both QPs of one of its paths have been connected.
    pub has_been_up: bool,
    /// Joins in a row that were refused.
    pub refusals: u32,
    /// It has refused a join while another path worked, so its refusals say nothing of the peer.
    pub may_be_another_host: bool,
    /// When its path was lost, in a failover or a trial, until there is another.
    pub lost_since: Option<Duration>,
    /// Its path was drained while it worked, and is being joined again.
    pub is_rejoining: bool,
    /// Why it was last lost or demoted, until it is up again.
    pub why_down: Option<&'static str>,

    pub trust: Trust,
    /// How long the last demotion lasts.
    pub demotion: Duration,
    pub findings: Findings,
    /// The slower of its two links in Mbit/s, or 0 if neither is known.
    pub megabits: u32,
    /// For each `Flow`, whether a trial is due.
    pub needs_trial: [bool; 2],
    /// For each `Flow`, whether chunks have been measured since the last round of trials.
    pub is_fresh: [bool; 2],
    /// The same for whole transfers.
    pub is_whole_fresh: [bool; 2],
    /// The longest that a control QP has lately taken to answer.
    pub answer_time: Duration,
    pub traffic: Traffic,
}

impl RailPair {
    pub fn new(rail: u8, peer_rail: u8, join_address: JoinAddress) -> Self {
        Self {
            rail,
            peer_rail,
            join_address,
            is_withdrawn_by_peer: false,
            incarnation: 0,
            last_attempt: Duration::ZERO,
            pause: Duration::ZERO,
            connect_timeouts: 0,
            slow_connects: 0,
            failed_joins: 0,
            has_been_up: false,
            refusals: 0,
            may_be_another_host: false,
            lost_since: None,
            is_rejoining: false,
            why_down: None,
            trust: Trust::Trusted(Duration::ZERO),
            demotion: Duration::ZERO,
            findings: Findings::default(),
            megabits: 0,
            needs_trial: [false; 2],
            is_fresh: [false; 2],
            is_whole_fresh: [false; 2],
            answer_time: Duration::ZERO,
            traffic: Traffic::default(),
        }
    }

    /// Whether the passive side has seen a join for this pair. The active side knows all of its own.
    pub fn is_known(&self) -> bool {
        !self.join_address.address.is_unspecified()
    }

    /// Whether the pair is that of the two IAs' own ports.
    pub fn is_own(&self) -> bool {
        self.is_known() && (self.rail, self.peer_rail) == (0, 0)
    }

    /// What keeps the pair down, if that is a fault.
    pub fn failure(&self) -> Option<&'static str> {
        let never_joins = !self.has_been_up && self.failed_joins > 0;
        self.why_down
            .or(never_joins.then_some("it cannot be joined. Check the route and the firewall"))
    }

    pub fn is_trusted(&self) -> bool {
        matches!(self.trust, Trust::Trusted(_))
    }

    /// In bytes a second.
    pub fn link_rate(&self) -> Option<f64> {
        (self.megabits > 0).then(|| f64::from(self.megabits) * 125_000.0)
    }

    pub fn speed(&self, flow: Flow) -> &Speed {
        &self.findings.speeds[flow as usize]
    }

    pub fn note_answer_time(&mut self, time: Duration) {
        self.answer_time = time.max(self.answer_time * 7 / 8);
    }

    /// Takes the news that a data QP is connected, on a local link of this speed.
    pub fn note_up(&mut self, megabits: u32) {
        self.has_been_up |= self.incarnation > 0;
        self.connect_timeouts = 0;
        self.slow_connects = 0;
        self.may_be_another_host = false;
        self.lost_since = None;
        self.is_rejoining = false;
        if self.megabits == 0 {
            self.megabits = megabits;
        }
    }

    /// Sets the time of the next join, after one that began at `started` has failed or its path has
    /// been lost. The time that a failed connect has taken counts towards the pause.
    pub fn back_off(&mut self, now: Duration, started: Duration, was_joined: bool) {
        let longest = if self.has_been_up { MAX_PAUSE } else { MAX_PAUSE_IF_NEVER_UP };
        let is_steady = was_joined && now - started > STEADY;
        self.pause = if is_steady { MIN_PAUSE } else { (self.pause * 2).clamp(MIN_PAUSE, longest) };
        self.last_attempt = if was_joined { now } else { started };
        self.failed_joins += u32::from(!was_joined);
        self.is_rejoining = false;
    }

    /// Keeps the pair out for twice as long as last time, up to `longest`. One that has been trusted
    /// for longer than it was kept out starts afresh.
    pub fn demote(&mut self, now: Duration, longest: Duration) {
        if let Trust::Trusted(since) = self.trust
            && now - since > STEADY + 2 * self.demotion
        {
            self.demotion = Duration::ZERO;
        }
        self.demotion = (self.demotion * 2).max(FIRST_DEMOTION).min(longest);
        self.trust = Trust::Demoted(now + self.demotion);
        self.findings.failed = Some(now);
        self.needs_trial = [false; 2];
        self.is_whole_fresh = [false; 2];
    }
}

/// Pairs local rails with the peer's, beginning with the two rails 0.
///
/// Rails on one subnet are paired first: one to one, and then with rails that already have a
/// partner. The rest are paired in order, in case there is a route between them. A peer on another
/// host cannot be reached at an address that `is_own`, such as that of a container bridge.
pub fn pair_rails(
    rails: &[impl AsRef<Interface>],
    join_addresses: &[JoinAddress],
    is_own: impl Fn(IpAddr) -> bool,
) -> Vec<(usize, usize)> {
    let is_this_host = join_addresses.first().is_some_and(|first| is_own(first.address));
    let is_shared = |address| !is_this_host && is_own(address);
    let mut pairs = vec![(0, 0)];
    // `most_taken` is how many of the two rails may already have a partner.
    let mut add_pairs = |on_one_subnet: bool, most_taken: usize| {
        for (rail, interface) in rails.iter().map(AsRef::as_ref).enumerate() {
            let peer_has_it = |peer: &JoinAddress| peer.address == interface.address.ip();
            if !is_this_host && join_addresses.iter().any(peer_has_it) {
                continue;
            }
            for (peer_rail, peer) in join_addresses.iter().enumerate() {
                let taken = usize::from(pairs.iter().any(|&(ours, _)| ours == rail))
                    + usize::from(pairs.iter().any(|&(_, theirs)| theirs == peer_rail));
                if !peer.address.is_unspecified()
                    && !is_shared(peer.address)
                    && taken <= most_taken
                    && interface.is_on_link(peer.address) == on_one_subnet
                {
                    pairs.push((rail, peer_rail));
                }
            }
        }
    };
    add_pairs(true, 0);
    add_pairs(true, 1);
    add_pairs(false, 0);
    pairs.truncate(MAX_RAILS);
    pairs
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::multipath::null_io::local_rail;

    /// Each rail is given by the third and fourth byte of its address, in a /24 subnet.
    fn pairs(ours: &[[u8; 2]], theirs: &[[u8; 2]]) -> Vec<(usize, usize)> {
        let ip = |&[subnet, host]: &[u8; 2]| IpAddr::from([198, 18, subnet, host]);
        let join_address = |rail| JoinAddress { address: ip(rail), qualifier: 1 };
        let rails: Vec<_> = ours.iter().map(|rail| local_rail(ip(rail))).collect();
        let is_own = |address| ours.iter().any(|rail| ip(rail) == address);
        pair_rails(&rails, &theirs.iter().map(join_address).collect::<Vec<_>>(), is_own)
            .split_off(1)
    }

    #[test]
    fn rails_pair_by_subnet_and_then_in_order() {
        assert_eq!(pairs(&[[0, 1], [1, 1], [2, 1]], &[[0, 2], [2, 2], [1, 2]]), [(1, 2), (2, 1)]);
        assert_eq!(pairs(&[[0, 1], [1, 1], [2, 1]], &[[0, 2], [2, 2]]), [(2, 1)]);
        assert_eq!(pairs(&[[0, 1], [0, 3]], &[[0, 2]]), [(1, 0)]);
        assert_eq!(pairs(&[[0, 1]], &[[0, 2], [0, 4], [1, 2]]), [(0, 1)]);
        assert_eq!(pairs(&[[0, 1], [1, 1]], &[[0, 2], [2, 2]]), [(1, 1)]);
    }

    #[test]
    fn an_address_that_both_hosts_have_is_no_rail_unless_they_are_one_host() {
        assert_eq!(pairs(&[[0, 1], [9, 1], [1, 1]], &[[0, 2], [9, 1], [2, 2]]), [(2, 2)]);
        assert_eq!(pairs(&[[0, 1], [9, 1]], &[[0, 1], [9, 1]]), [(1, 1)]);
    }

    #[test]
    fn a_pair_that_fails_again_is_kept_out_longer_and_a_steady_one_starts_afresh() {
        let seconds = Duration::from_secs;
        let mut pair = RailPair::new(0, 0, local_rail([0; 4].into()).join_address());
        for expected in [1, 2, 4, 5, 5] {
            pair.demote(seconds(100), seconds(5));
            assert!(pair.trust == Trust::Demoted(seconds(100 + expected)));
            pair.trust = Trust::Trusted(seconds(100));
        }
        pair.demote(seconds(200), seconds(5));
        assert!(pair.trust == Trust::Demoted(seconds(201)));
    }
}
