//! Keeps the end of a connection ahead of the same host's later requests and disconnects, though a
//! worker takes a while to close the QP. A server may count on seeing a client's disconnect before
//! that client's next request, also on another EVD.

use super::handle::UntypedHandle;
use crate::runtime::{rank, sync::Mutex};
use std::{
    collections::{HashMap, VecDeque},
    net::IpAddr,
};

/// Beyond this many events of one host, further connection requests are not held back.
const MAX_HELD: usize = 1 << 16;

struct Held {
    /// The EP whose connection ends. A connection request has none.
    ep: Option<UntypedHandle>,
    /// Queues the event on its EVD. `None` while the EP is closing.
    push: Option<Box<dyn FnOnce() + Send>>,
}

/// For each host, the events that wait. The first of them is always that of an EP which is closing.
#[derive(Default)]
pub struct EventOrder(Mutex<rank::EventOrder, HashMap<IpAddr, VecDeque<Held>>>);

impl EventOrder {
    /// Has `push` queue a connection request, once the host's earlier connections have ended.
    pub fn add_request(&self, host: IpAddr, push: impl FnOnce() + Send + 'static) {
        match self.0.lock().get_mut(&host).filter(|held| held.len() < MAX_HELD) {
            Some(held) => held.push_back(Held { ep: None, push: Some(Box::new(push)) }),
            None => push(),
        }
    }

    /// Holds the host's later events back until `fill_place` is called for `ep`.
    pub fn keep_place(&self, host: IpAddr, ep: UntypedHandle) {
        self.0.lock().entry(host).or_default().push_back(Held { ep: Some(ep), push: None });
    }

    /// Has `push` run in the place that was kept for `ep`, or at once if none was.
    pub fn fill_place(
        &self,
        host: IpAddr,
        ep: UntypedHandle,
        push: impl FnOnce() + Send + 'static,
    ) {
        let mut hosts = self.0.lock();
        let Some(held) = hosts.get_mut(&host) else { return push() };
        let Some(place) = held.iter_mut().find(|held| held.ep == Some(ep)) else { return push() };
        place.push = Some(Box::new(push));
        while let Some(push) = held.front_mut().and_then(|first| first.push.take()) {
            held.pop_front();
            push();
        }
        if held.is_empty() {
            hosts.remove(&host);
        }
    }

    /// Queues the held event of `ep` at once, since the program has learnt of it another way.
    pub fn release(&self, host: IpAddr, ep: UntypedHandle) {
        let is_own = |held: &Held| held.ep == Some(ep) && held.push.is_some();
        if let Some(held) = self.0.lock().get_mut(&host)
            && let Some(index) = held.iter().position(is_own)
            && let Some(Held { push: Some(push), .. }) = held.remove(index)
        {
            push();
        }
    }
}
