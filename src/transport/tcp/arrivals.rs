//! Places the data that waits in an adapter's sockets, before an MR is deregistered.
//!
//! An RDMA adapter places data when it arrives. Here it can wait in a socket, and would be refused
//! if the program deregistered its MR first. An epoll set finds those sockets in one system call,
//! however many connections there are.

use crate::{
    runtime::{
        rank,
        sync::{Mutex, RwLock, RwLockReadGuard},
    },
    transport::{Error, Result},
};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use slab::Slab;
use socket2::Socket;
use std::sync::{Arc, Weak};

/// The owner of a socket in which data can wait.
pub trait SocketReader: Send + Sync {
    /// Executes the frames that are in the socket now. Data that arrives meanwhile does not prolong
    /// the call.
    fn read_arrived(&self);
}

pub struct Arrivals {
    epoll: Epoll,
    watched: Mutex<rank::Leaf, Watched>,
    /// Read-locked by each thread that may hold data which it has read and not yet stored.
    readers: RwLock<rank::TcpReaders, ()>,
}

#[derive(Default)]
struct Watched {
    streams: Slab<Weak<dyn SocketReader>>,
    /// The buffer for `epoll_wait`, with room for an event from every stream.
    events: Vec<EpollEvent>,
}

/// Keeps a socket in the epoll set of `Arrivals` until it is dropped.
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
        stream: Weak<dyn SocketReader>,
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

    /// A guard to hold from reading a socket until its data is placed, so that `place` waits for
    /// it.
    pub fn reading(&self) -> RwLockReadGuard<'_, rank::TcpReaders, ()> {
        self.readers.read()
    }

    /// Executes the peers' requests that have reached the sockets.
    pub fn place(&self) {
        for stream in self.readable_streams() {
            stream.read_arrived();
        }
        // Wait for other readers: a socket may have looked empty only because another thread has
        // read its data and not yet placed it.
        drop(self.readers.write());
    }

    fn readable_streams(&self) -> Vec<Arc<dyn SocketReader>> {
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
