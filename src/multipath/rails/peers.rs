//! What an IA's connections share about the hosts of their peers, so that what one finds out
//! serves thousands.

use super::{Member, OWN_QUALIFIERS, Rails};
use crate::{
    config::Provider,
    multipath::{
        engine::{Findings, Liveness, PathNews},
        wire::{JoinAddress, Token},
    },
};
use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::IpAddr,
    sync::{Arc, Weak},
    time::Duration,
};

/// The least time between two connections' trials that can wait. It bounds the traffic that the
/// library adds, however many connections there are.
const TRIAL_INTERVAL: Duration = Duration::from_millis(250);

/// The connections to one host that have standing paths.
#[derive(Default)]
struct Watched {
    /// The first of them sends heartbeats while idle.
    members: BTreeMap<Token, Weak<dyn Member>>,
    /// For each local rail, when they were last told of a loss there.
    told: BTreeMap<u8, Duration>,
}

/// What the log has last said of a path.
#[derive(Clone, Copy)]
enum Logged {
    /// It has returned at this time.
    Up(Duration),
    /// It is down, and is kept out for this long.
    Down(Duration),
}

#[derive(Default)]
pub(super) struct Peers {
    /// By the local rail and the peer's address.
    findings: HashMap<(u8, IpAddr), Findings>,
    liveness: HashMap<(u8, IpAddr), Liveness>,
    logged: HashMap<(u8, IpAddr), Logged>,
    /// The addresses for which failed joins have been logged.
    unjoinable: HashSet<IpAddr>,
    /// The addresses at which a prompt has been answered.
    prompted: HashSet<IpAddr>,
    watched: HashMap<IpAddr, Watched>,
    next_trials: Duration,
}

impl Rails {
    pub(in crate::multipath) fn remember(&self, rail: u8, peer: IpAddr, findings: Findings) {
        let mut peers = self.peers.lock();
        let known = peers.findings.entry((rail, peer)).or_default();
        *known = findings.after(known);
    }

    pub(in crate::multipath) fn recall(&self, rail: u8, peer: IpAddr) -> Option<Findings> {
        self.peers.lock().findings.get(&(rail, peer)).copied()
    }

    pub(in crate::multipath) fn note_answer(&self, rail: u8, peer: IpAddr, is_progress: bool) {
        let now = Some(self.epoch.elapsed());
        let mut peers = self.peers.lock();
        let known = peers.liveness.entry((rail, peer)).or_default();
        *known = Liveness { answer: now, progress: if is_progress { now } else { known.progress } };
    }

    pub(in crate::multipath) fn liveness(&self, rail: u8, peer: IpAddr) -> Liveness {
        self.peers.lock().liveness.get(&(rail, peer)).copied().unwrap_or_default()
    }

    pub(in crate::multipath) fn takes_prompts(&self, peer: IpAddr) -> bool {
        self.peers.lock().prompted.contains(&peer)
    }

    pub(in crate::multipath) fn note_prompt_answered(&self, peer: IpAddr) {
        self.peers.lock().prompted.insert(peer);
    }

    pub(in crate::multipath) fn may_start_trials(&self) -> bool {
        let now = self.epoch.elapsed();
        let next = &mut self.peers.lock().next_trials;
        let is_due = now >= *next;
        if is_due {
            *next = now + TRIAL_INTERVAL;
        }
        is_due
    }

    /// Counts a connection among those to `host`, and returns whether it is the one that watches.
    pub(in crate::multipath) fn is_watcher(
        &self,
        host: IpAddr,
        token: Token,
        member: Weak<dyn Member>,
    ) -> bool {
        let mut peers = self.peers.lock();
        let members = &mut peers.watched.entry(host).or_default().members;
        members.insert(token, member);
        members.keys().next() == Some(&token)
    }

    /// Undoes `is_watcher`, and has the next connection take over.
    pub(in crate::multipath) fn stop_watching(&self, host: IpAddr, token: Token) {
        let mut peers = self.peers.lock();
        let Some(Watched { members, .. }) = peers.watched.get_mut(&host) else { return };
        members.remove(&token);
        match members.first_key_value().map(|(first, member)| (*first, member.clone())) {
            None => _ = peers.watched.remove(&host),
            Some((first, _)) if first < token => {}
            Some((_, next)) => {
                drop(peers);
                self.reactor.defer(move || {
                    if let Some(next) = next.upgrade() {
                        next.check_paths();
                    }
                });
            }
        }
    }

    /// Has the connections to `host` check their paths. Those that then lose one report it too, so
    /// this is done at most once in each `path_timeout`.
    pub(in crate::multipath) fn report_loss(self: &Arc<Self>, rail: u8, host: IpAddr) {
        let now = self.epoch.elapsed();
        let mut peers = self.peers.lock();
        let Some(watched) = peers.watched.get_mut(&host) else { return };
        if watched.told.get(&rail).is_some_and(|&told| now < told + self.settings.path_timeout) {
            return;
        }
        watched.told.insert(rail, now);
        let members = watched.members.values().cloned().collect();
        drop(peers);
        let rails = Arc::downgrade(self);
        self.reactor.defer(move || {
            if let Some(rails) = rails.upgrade() {
                rails.tell_in_turn(members, |member| member.check_paths());
            }
        });
    }

    /// Logs each change of a path once, however many connections report it.
    pub(in crate::multipath) fn log_news(self: &Arc<Self>, rail: u8, peer: IpAddr, news: PathNews) {
        let mut peers = self.peers.lock();
        let logged = peers.logged.entry((rail, peer)).or_insert(Logged::Up(Duration::ZERO));
        *logged = match (news, *logged) {
            (PathNews::Lost { since, .. }, Logged::Up(time)) if since >= time => {
                Logged::Down(Duration::ZERO)
            }
            (PathNews::Demoted { wait, .. }, Logged::Up(_)) => Logged::Down(wait),
            (PathNews::Demoted { wait, .. }, Logged::Down(before)) if wait > before => {
                Logged::Down(wait)
            }
            (PathNews::Returned, Logged::Down(_)) => Logged::Up(self.epoch.elapsed()),
            _ => return,
        };
        drop(peers);
        let path = format!("the path to {peer} on {}", self.label(rail));
        match news {
            PathNews::Lost { why, .. } => log::warn!("{path} is lost: {why}"),
            PathNews::Demoted { wait, why } => {
                log::warn!("{path} is demoted, and stays out {wait:?}: {why}")
            }
            PathNews::Returned => {
                log::warn!("{path} has returned: it is joined, and trusted again")
            }
        }
    }

    /// Warns once for each address, however many connections go there.
    pub(in crate::multipath) fn warn_of_failed_joins(
        &self,
        JoinAddress { address, qualifier }: JoinAddress,
    ) {
        if !self.peers.lock().unjoinable.insert(address) {
            return;
        }
        let offset = if self.provider == Provider::Sockets { 1000 } else { 0 };
        let (first, last) = (OWN_QUALIFIERS.start + offset, OWN_QUALIFIERS.end - 1 + offset);
        log::warn!(
            "no path can be joined at {address}, port {}; check the route, and that no firewall blocks \
             ports {first} to {last}",
            qualifier.wrapping_add(offset)
        );
    }
}
