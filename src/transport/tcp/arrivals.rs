//! Storing the data that has arrived for an adapter, before a region is freed.
//!
//! An RDMA adapter stores data when it arrives. Here it can wait in a socket, and would be refused
//! if the program freed its region first. An epoll set finds those sockets in one system call,
//! however many connections there are.

use super::stream::Stream;
use crate::{
    runtime::sync::{Mutex, RwLock, RwLockReadGuard},
    transport::{Error, Result},
};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use slab::Slab;
use socket2::Socket;
use std::sync::{Arc, Weak};

pub struct Arrivals {
    epoll: Epoll,
    watched: Mutex<Watched>,
    /// Read-locked by each thread that may hold data which it has read and not yet stored.
    readers: RwLock<()>,
}

#[derive(Default)]
struct Watched {
    streams: Slab<Weak<Stream>>,
    /// Has room for an event from every link.
    events: Vec<EpollEvent>,
}

/// Keeps a socket in the set.
pub struct ArrivalWatch {
    arrivals: Arc<Arrivals>,
    socket: Arc<Socket>,
    token: usize,
}

impl Arrivals {
    pub fn new() -> Result<Arc<Self>> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)
            .map_err(|errno| Error::os("create an epoll set", errno))?;
        Ok(Arc::new(Self { epoll, watched: Mutex::default(), readers: RwLock::default() }))
    }

    pub fn watch(
        self: &Arc<Self>,
        stream: Weak<Stream>,
        socket: &Arc<Socket>,
    ) -> Result<ArrivalWatch> {
        let Watched { streams, events } = &mut *self.watched.lock();
        let token = streams.vacant_key();
        self.epoll
            .add(socket, EpollEvent::new(EpollFlags::EPOLLIN, token as u64))
            .map_err(|errno| Error::os("watch a socket", errno))?;
        streams.insert(stream);
        events.resize(streams.len(), EpollEvent::empty());
        Ok(ArrivalWatch { arrivals: self.clone(), socket: socket.clone(), token })
    }

    /// To be held from reading a socket until its data has been stored.
    pub fn reading(&self) -> RwLockReadGuard<'_, ()> {
        self.readers.read()
    }

    /// Carries out the requests that have reached the sockets.
    pub fn place(&self) {
        for stream in self.readable_streams() {
            stream.read_arrived();
        }
        // A socket that looked empty may just have been read by another thread.
        drop(self.readers.write());
    }

    fn readable_streams(&self) -> Vec<Arc<Stream>> {
        let Watched { streams, events } = &mut *self.watched.lock();
        if streams.is_empty() {
            return Vec::new();
        }
        let count = self.epoll.wait(events, EpollTimeout::ZERO).unwrap_or(0);
        let stream = |event: &EpollEvent| streams.get(event.data() as usize)?.upgrade();
        events[..count].iter().filter_map(stream).collect()
    }
}

impl Drop for ArrivalWatch {
    fn drop(&mut self) {
        self.arrivals.epoll.delete(&self.socket).ok();
        self.arrivals.watched.lock().streams.remove(self.token);
    }
}
