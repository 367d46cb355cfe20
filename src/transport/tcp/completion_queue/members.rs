//! The streams whose sockets a CQ serves, and how a poll finds those that have input.
//!
//! Asking epoll and then reading takes a quarter longer on loopback than reading alone, and every
//! epoll set that holds a socket slows each arrival on it. So a CQ with one stream reads it without
//! asking, and one with several does the same for a stream that has been the only one with input.

use super::PolledStream;
use crate::runtime::reactor::Interest;
use nix::sys::epoll::{Epoll, EpollEvent};
use slab::Slab;
use socket2::Socket;
use std::sync::Arc;

/// For how many polls after its last input a stream is still read without asking epoll.
const FAVOURED_POLLS: u32 = 256;

struct Member {
    stream: Arc<dyn PolledStream>,
    socket: Arc<Socket>,
    interest: Interest,
    is_in_epoll: bool,
}

/// Each stream is known by a token, which is also the data of its epoll events.
#[derive(Default)]
pub struct Members {
    members: Slab<Member>,
    /// Set once the CQ has been armed or has had two streams. Until then epoll has no use.
    needs_epoll: bool,
    /// The token of the stream that had input last.
    latest: usize,
    /// For how many more polls `latest` is favoured.
    favoured_polls: u32,
    /// The last poll found input on the favoured stream, and so did not ask epoll.
    has_skipped_epoll: bool,
}

/// What a poll does to find input.
pub enum Search {
    /// Reads the CQ's only stream.
    Only(Arc<dyn PolledStream>),
    /// Reads this stream, and asks epoll if it had nothing.
    Favoured(Arc<dyn PolledStream>),
    Epoll,
}

impl Members {
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn get(&self, token: usize) -> Option<Arc<dyn PolledStream>> {
        self.members.get(token).map(|member| member.stream.clone())
    }

    pub fn streams(&self) -> Vec<Arc<dyn PolledStream>> {
        self.members.iter().map(|(_, member)| member.stream.clone()).collect()
    }

    /// Adds a stream, and returns its token. `watch` must follow.
    pub fn insert(&mut self, stream: Arc<dyn PolledStream>, socket: Arc<Socket>) -> usize {
        let interest = Interest::EPOLLIN;
        self.members.insert(Member { stream, socket, interest, is_in_epoll: false })
    }

    /// Puts a new stream's socket in the epoll set, unless that has no use yet.
    pub fn watch(&mut self, epoll: &Epoll, token: usize) -> nix::Result<()> {
        // `next_search` reads a stream directly only under the first token.
        if self.members.len() > 1 || token != 0 {
            self.start_epoll(epoll)?;
        }
        if self.needs_epoll { self.members[token].watch(epoll, token) } else { Ok(()) }
    }

    /// Puts every socket in the epoll set, now and from now on.
    pub fn start_epoll(&mut self, epoll: &Epoll) -> nix::Result<()> {
        if !self.needs_epoll {
            for (token, member) in &mut self.members {
                member.watch(epoll, token)?;
            }
            self.needs_epoll = true;
        }
        Ok(())
    }

    pub fn set_interest(&mut self, epoll: &Epoll, token: usize, interest: Interest) {
        let member = &mut self.members[token];
        member.interest = interest;
        if member.is_in_epoll {
            epoll.modify(&member.socket, &mut EpollEvent::new(interest, token as u64)).ok();
        }
    }

    /// Returns the stream, which must not be dropped under the CQ's lock.
    pub fn remove(&mut self, epoll: &Epoll, token: usize) -> Arc<dyn PolledStream> {
        let member = self.members.remove(token);
        if member.is_in_epoll {
            epoll.delete(&member.socket).ok();
        }
        member.stream
    }

    pub fn next_search(&mut self) -> Search {
        if let (1, Some(only)) = (self.members.len(), self.members.get(0)) {
            return Search::Only(only.stream.clone());
        }
        // No two polls in a row skip epoll, so that a busy stream cannot starve the others.
        if std::mem::take(&mut self.has_skipped_epoll) || self.favoured_polls == 0 {
            return Search::Epoll;
        }
        self.favoured_polls -= 1;
        self.get(self.latest).map_or(Search::Epoll, Search::Favoured)
    }

    pub fn note_favoured_input(&mut self) {
        self.favoured_polls = FAVOURED_POLLS;
        self.has_skipped_epoll = true;
    }

    /// Records that epoll has reported a stream. One that it reports twice in a row is favoured.
    pub fn note_ready(&mut self, token: usize) {
        self.favoured_polls = if token == self.latest { FAVOURED_POLLS } else { 0 };
        self.latest = token;
    }
}

impl Member {
    fn watch(&mut self, epoll: &Epoll, token: usize) -> nix::Result<()> {
        if !self.is_in_epoll {
            epoll.add(&self.socket, EpollEvent::new(self.interest, token as u64))?;
            self.is_in_epoll = true;
        }
        Ok(())
    }
}
