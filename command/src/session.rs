//! An open IA with one PZ, one LMR and one EVD, on which `list`, `doctor`, `bench` and `check` work. It
//! makes the same DAT calls as a C program.

use anyhow::{Context, Result, anyhow, bail, ensure};
use datrail::{abi::*, inspect, spec::*};
use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use std::{
    cell::Cell,
    ffi::{CStr, CString},
    mem,
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    ptr::null_mut,
    slice,
    sync::atomic::{AtomicU8, Ordering::Relaxed},
    thread,
    time::Duration,
};

/// The most requests that an endpoint has outstanding.
pub const DEPTH: u32 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Endpoint(DAT_EP_HANDLE);

impl Endpoint {
    fn is_accepting(self) -> bool {
        let mut state = DAT_EP_STATE_UNCONNECTED;
        // SAFETY: each output is writable or null.
        unsafe { dat_ep_get_status(self.0, &mut state, null_mut(), null_mut()) };
        state == DAT_EP_STATE_COMPLETION_PENDING
    }

    /// Fails the path with this index in `Session::paths`.
    pub fn fail_path(self, index: usize) {
        inspect::fail_path(self.0, index);
    }
}

/// A connection request (CR).
pub struct Request(DAT_CR_HANDLE);

/// The address and rkey by which peers reach a session's buffer.
#[derive(Clone, Copy)]
pub struct Target {
    pub address: u64,
    pub key: u32,
}

impl Target {
    /// The private data of a server's accept, which starts with the name of its protocol.
    pub fn encode(self, protocol: &[u8]) -> Vec<u8> {
        [protocol, &self.address.to_le_bytes(), &self.key.to_le_bytes()].concat()
    }

    fn decode(protocol: &[u8], answer: &[u8]) -> Option<Self> {
        let (address, rest) = answer.strip_prefix(protocol)?.split_first_chunk()?;
        Some(Self {
            address: u64::from_le_bytes(*address),
            key: u32::from_le_bytes(*rest.first_chunk()?),
        })
    }
}

pub enum Event {
    Request(Request),
    /// On the active side, this holds the private data of the accept.
    Established(Vec<u8>),
    /// A connection or a connect has ended, for this reason. Its EP has been freed.
    Ended {
        ep: Endpoint,
        why: &'static str,
    },
    Received {
        ep: Endpoint,
        length: u32,
    },
    /// A request has completed.
    Done,
    /// A request or a receive has failed. An `Ended` follows.
    Failed,
}

pub struct Path {
    pub local: Option<IpAddr>,
    pub remote: Option<IpAddr>,
    pub is_up: bool,
    pub is_primary: bool,
    pub failovers: u64,
}

pub struct Session {
    ia: DAT_IA_HANDLE,
    pz: DAT_PZ_HANDLE,
    evd: DAT_EVD_HANDLE,
    lkey: DAT_LMR_CONTEXT,
    rkey: DAT_RMR_CONTEXT,
    pub buffer: Box<[AtomicU8]>,
}

thread_local! {
    /// The library's reason for the last DAT call that failed on this thread.
    static REASON: Cell<Option<String>> = const { Cell::new(None) };
}

/// Makes one DAT call. If it fails, the error holds the library's reason.
fn call(act: impl FnOnce() -> DAT_RETURN) -> Result<()> {
    inspect::observe_failed_calls(|failure| REASON.set(failure.reason.map(String::from)));
    REASON.set(None);
    match (act(), REASON.take()) {
        (DAT_SUCCESS, _) => Ok(()),
        (_, Some(reason)) => bail!(reason),
        (code, None) => bail!("DAT code {code:#x}"),
    }
}

fn micros(time: Duration) -> DAT_TIMEOUT {
    time.as_micros().try_into().unwrap_or(DAT_TIMEOUT::MAX)
}

const NO_COOKIE: DAT_DTO_COOKIE = DAT_CONTEXT { as_64: 0 };

impl Session {
    /// Opens the IA `name`, and registers a buffer of `bytes` unless that is 0.
    pub fn open(name: &str, bytes: u32) -> Result<Self> {
        let buffer = (0..bytes).map(|_| AtomicU8::new(0)).collect();
        let name = CString::new(name)?;
        let mut ia = null_mut();
        // SAFETY: `name` is a C string, which is only read, and both outputs are writable.
        call(|| unsafe {
            datrail_dat1_ia_openv(
                name.as_ptr().cast_mut(),
                8,
                &mut null_mut(),
                &mut ia,
                2,
                0,
                DAT_TRUE,
            )
        })?;
        let mut this = Self { ia, pz: null_mut(), evd: null_mut(), lkey: 0, rkey: 0, buffer };
        // SAFETY: the output is writable.
        call(|| unsafe { dat_pz_create(ia, &mut this.pz) })?;
        // SAFETY: the output is writable.
        call(|| unsafe {
            dat_evd_create(ia, 1024, null_mut(), DAT_EVD_DEFAULT_FLAG, &mut this.evd)
        })?;
        if bytes > 0 {
            let region = DAT_REGION_DESCRIPTION { for_va: this.buffer.as_ptr().cast_mut().cast() };
            // SAFETY: each output is writable or null. The buffer's bytes are atomics, so they may
            // change at any time, and the buffer is freed only after `drop` has closed the IA.
            call(|| unsafe {
                dat_lmr_create(
                    ia,
                    DAT_MEM_TYPE_VIRTUAL,
                    region,
                    bytes.into(),
                    this.pz,
                    DAT_MEM_PRIV_ALL_FLAG,
                    DAT_VA_TYPE_VA,
                    &mut null_mut(),
                    &mut this.lkey,
                    &mut this.rkey,
                    null_mut(),
                    null_mut(),
                )
            })?;
        }
        Ok(this)
    }

    pub fn address(&self) -> Result<IpAddr> {
        // SAFETY: the structure holds only integers and raw pointers, for which zero is valid.
        let mut attributes: DAT_IA_ATTR = unsafe { mem::zeroed() };
        // SAFETY: each output is writable or null.
        call(|| unsafe {
            dat_ia_query(self.ia, null_mut(), DAT_IA_FIELD_ALL, &mut attributes, 0, null_mut())
        })?;
        // SAFETY: the query has returned a socket address, which is valid while the IA is open.
        let address = unsafe { SockaddrStorage::from_raw(attributes.ia_address_ptr, None) };
        let address = address.as_ref().and_then(inspect::socket_address);
        address.map(|address| address.ip()).ok_or_else(|| anyhow!("the adapter has no IP address"))
    }

    /// The current value of a provider-specific attribute.
    pub fn attribute(&self, name: &CStr) -> Option<String> {
        // SAFETY: the structure holds only integers and raw pointers, for which zero is valid.
        let mut provider: DAT_PROVIDER_ATTR = unsafe { mem::zeroed() };
        // SAFETY: each output is writable or null.
        call(|| unsafe {
            dat_ia_query(self.ia, null_mut(), 0, null_mut(), DAT_PROVIDER_FIELD_ALL, &mut provider)
        })
        .ok()?;
        let count = provider.num_provider_specific_attr as usize;
        // SAFETY: the query has returned `count` attributes, which are valid while the IA is open.
        let all = unsafe { slice::from_raw_parts(provider.provider_specific_attr, count) };
        // SAFETY: an attribute's name is a C string.
        let found =
            all.iter().find(|attribute| unsafe { CStr::from_ptr(attribute.name) } == name)?;
        // SAFETY: an attribute's value is a C string.
        Some(unsafe { CStr::from_ptr(found.value) }.to_string_lossy().into_owned())
    }

    pub fn target(&self) -> Target {
        Target { address: self.buffer.as_ptr() as u64, key: self.rkey }
    }

    /// Listens on `qualifier`, or on any free one, and returns the one in use.
    pub fn listen(&self, qualifier: Option<u64>) -> Result<u64> {
        let mut chosen = qualifier.unwrap_or(0);
        // SAFETY: the outputs are writable.
        call(|| unsafe {
            match qualifier {
                Some(qualifier) => dat_psp_create(self.ia, qualifier, self.evd, 0, &mut null_mut()),
                None => dat_psp_create_any(self.ia, &mut chosen, self.evd, 0, &mut null_mut()),
            }
        })?;
        Ok(chosen)
    }

    fn endpoint(&self) -> Result<Endpoint> {
        let mut ep = null_mut();
        let evd = self.evd;
        let attributes = DAT_EP_ATTR {
            max_recv_dtos: 8,
            max_request_dtos: DEPTH as _,
            max_recv_iov: 1,
            max_request_iov: 1,
            max_rdma_read_in: 1,
            max_rdma_read_out: 1,
            // SAFETY: the structure holds only integers and raw pointers, for which zero is valid.
            ..unsafe { mem::zeroed() }
        };
        // SAFETY: the attributes point to nothing, and the output is writable.
        call(|| unsafe { dat_ep_create(self.ia, self.pz, evd, evd, evd, &attributes, &mut ep) })?;
        Ok(Endpoint(ep))
    }

    pub fn connect(
        &self,
        peer: IpAddr,
        qualifier: u64,
        is_multipath: bool,
        limit: Duration,
    ) -> Result<Endpoint> {
        let ep = self.endpoint()?;
        let peer = SockaddrStorage::from(SocketAddr::new(peer, 0));
        let address = peer.as_ptr().cast_mut();
        let flags = if is_multipath { DAT_CONNECT_MULTIPATH_FLAG } else { 0 };
        // SAFETY: `address` points to `peer`, which the call only reads.
        call(|| unsafe {
            dat_ep_connect(ep.0, address, qualifier, micros(limit), 0, null_mut(), 0, flags)
        })?;
        Ok(ep)
    }

    /// Connects to a server of this command's that speaks `protocol`, and returns its buffer too.
    pub fn connect_to_server(
        &self,
        protocol: &[u8],
        peer: IpAddr,
        qualifier: u64,
        is_multipath: bool,
        limit: Duration,
    ) -> Result<(Endpoint, Target)> {
        let ep = self.connect(peer, qualifier, is_multipath, limit)?;
        let Event::Established(answer) = self.expect(2 * limit)? else { bail!("it spoke first") };
        let target = Target::decode(protocol, &answer)
            .context("that is another command, or another version")?;
        Ok((ep, target))
    }

    /// An address of `host` that the adapter can connect to.
    pub fn resolve(&self, host: &str) -> Result<IpAddr> {
        let is_v4 = self.address()?.is_ipv4();
        let mut addresses =
            (host, 0).to_socket_addrs().with_context(|| format!("cannot find {host}"))?;
        let found = addresses.find(|address| address.is_ipv4() == is_v4);
        Ok(found.with_context(|| format!("{host} has no address of the adapter's family"))?.ip())
    }

    /// `prepare` posts the first receives. On iWARP, a send that finds none breaks the connection.
    pub fn accept<T>(
        &self,
        request: Request,
        answer: &[u8],
        prepare: impl FnOnce(Endpoint) -> Result<T>,
    ) -> Result<T> {
        let ep = self.endpoint()?;
        let prepared = prepare(ep)?;
        let data = answer.as_ptr().cast_mut().cast();
        // SAFETY: `data` has that many bytes, and the call only reads them.
        call(|| unsafe { dat_cr_accept(request.0, ep.0, answer.len() as _, data) })?;
        Ok(prepared)
    }

    /// A plain connection has none.
    pub fn paths(&self, ep: Endpoint) -> Result<Vec<Path>> {
        // SAFETY: the structure holds only integers, for which zero is valid.
        let mut paths: [DATRAIL_PATH; inspect::MAX_RAILS] = unsafe { mem::zeroed() };
        let mut count = 0;
        // SAFETY: `paths` has the capacity that is passed, and `count` is writable.
        call(|| unsafe {
            datrail_query_paths(ep.0, paths.len() as _, paths.as_mut_ptr(), &mut count)
        })?;
        let address = |text: &[std::ffi::c_char]| {
            // SAFETY: the library has written a C string there.
            unsafe { CStr::from_ptr(text.as_ptr()) }.to_str().ok()?.parse().ok()
        };
        let describe = |path: &DATRAIL_PATH| Path {
            local: address(&path.local_address),
            remote: address(&path.remote_address),
            is_up: path.is_up != DAT_FALSE,
            is_primary: path.is_lead != DAT_FALSE,
            failovers: path.traffic.failovers,
        };
        Ok(paths.iter().take(count as usize).map(describe).collect())
    }

    pub fn store(&self, offset: u32, bytes: &[u8]) {
        for (target, &byte) in self.buffer[offset as usize..].iter().zip(bytes) {
            target.store(byte, Relaxed);
        }
    }

    pub fn load(&self, offset: u32, length: u32) -> Vec<u8> {
        self.buffer[offset as usize..]
            .iter()
            .take(length as usize)
            .map(|it| it.load(Relaxed))
            .collect()
    }

    fn segment(&self, offset: u32, length: u32) -> Result<DAT_LMR_TRIPLET> {
        ensure!(
            offset as usize + length as usize <= self.buffer.len(),
            "{length} bytes are too many"
        );
        let virtual_address = self.target().address + u64::from(offset);
        Ok(DAT_LMR_TRIPLET { virtual_address, segment_length: length, lmr_context: self.lkey })
    }

    pub fn receive(&self, ep: Endpoint, offset: u32, length: u32) -> Result<()> {
        let mut local = self.segment(offset, length)?;
        // SAFETY: the segment lies in the buffer, which outlives the IA.
        call(|| unsafe { dat_ep_post_recv(ep.0, 1, &mut local, NO_COOKIE, 0) })
    }

    /// Sends a part of the buffer. The completion is suppressed unless it fails.
    pub fn send_from(&self, ep: Endpoint, offset: u32, length: u32) -> Result<()> {
        let mut local = self.segment(offset, length)?;
        let mut post = || {
            // SAFETY: the segment lies in the buffer, which outlives the IA.
            call(|| unsafe {
                dat_ep_post_send(ep.0, 1, &mut local, NO_COOKIE, DAT_COMPLETION_SUPPRESS_FLAG)
            })
        };
        // A server's first receive may complete before its accept does, and only then can it answer.
        post().or_else(|_| {
            while ep.is_accepting() {
                thread::sleep(Duration::from_millis(1));
            }
            post()
        })
    }

    /// Posts an RDMA write of a part of the buffer.
    pub fn write_from(&self, ep: Endpoint, offset: u32, length: u32, to: Target) -> Result<()> {
        let mut local = self.segment(offset, length)?;
        let remote = DAT_RMR_TRIPLET {
            virtual_address: to.address,
            segment_length: length,
            rmr_context: to.key,
        };
        // SAFETY: the segment lies in the buffer, which outlives the IA.
        call(|| unsafe { dat_ep_post_rdma_write(ep.0, 1, &mut local, NO_COOKIE, &remote, 0) })
    }

    /// Waits up to `limit` for the next event.
    pub fn next(&self, limit: Duration) -> Result<Event> {
        // SAFETY: an event holds only integers and raw pointers, for which zero is valid.
        let mut event: DAT_EVENT = unsafe { mem::zeroed() };
        let code = loop {
            // SAFETY: both outputs are writable.
            match unsafe { dat_evd_wait(self.evd, micros(limit), 1, &mut event, &mut 0) } {
                DAT_INTERRUPTED_CALL => {}
                code => break code,
            }
        };
        ensure!(code == DAT_SUCCESS, "nothing has happened for {} s", limit.as_secs());
        let data = event.event_data;
        Ok(match event.event_number {
            // SAFETY: the event's number selects this member.
            DAT_DTO_COMPLETION_EVENT => match unsafe { data.dto_completion_event_data } {
                done if done.status != DAT_DTO_SUCCESS => Event::Failed,
                done if done.operation != DAT_DTO_RECEIVE => Event::Done,
                done => {
                    Event::Received { ep: Endpoint(done.ep_handle), length: done.transfered_length }
                }
            },
            DAT_CONNECTION_REQUEST_EVENT => {
                // SAFETY: the event's number selects this member.
                Event::Request(Request(unsafe { data.cr_arrival_event_data.cr_handle }))
            }
            DAT_CONNECTION_EVENT_ESTABLISHED => {
                // SAFETY: the event's number selects this member.
                let answer = unsafe { data.connect_event_data };
                Event::Established(match answer.private_data_size as usize {
                    0 => Vec::new(),
                    size => {
                        // SAFETY: the EP keeps that many bytes of private data until it is freed.
                        unsafe { slice::from_raw_parts(answer.private_data.cast(), size) }.to_vec()
                    }
                })
            }
            number => {
                // SAFETY: every other event on this EVD is a connection event.
                let ep = Endpoint(unsafe { data.connect_event_data.ep_handle });
                dat_ep_free(ep.0);
                let why = match number {
                    DAT_CONNECTION_EVENT_PEER_REJECTED => "the peer has refused the connection",
                    DAT_CONNECTION_EVENT_NON_PEER_REJECTED => {
                        "nothing listens there for this kind of adapter"
                    }
                    DAT_CONNECTION_EVENT_TIMED_OUT | DAT_CONNECTION_EVENT_UNREACHABLE => {
                        "the peer does not answer"
                    }
                    DAT_CONNECTION_EVENT_DISCONNECTED => "the peer has disconnected",
                    _ => "the connection has broken",
                };
                Event::Ended { ep, why }
            }
        })
    }

    /// As `next`, where the end of a connection is an error.
    pub fn expect(&self, limit: Duration) -> Result<Event> {
        loop {
            match self.next(limit)? {
                Event::Failed => {}
                Event::Ended { why, .. } => bail!(why),
                event => return Ok(event),
            }
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        dat_ia_close(self.ia, DAT_CLOSE_ABRUPT_FLAG);
    }
}
