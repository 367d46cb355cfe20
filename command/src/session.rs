//! An open adapter with one buffer and one dispatcher, through the same calls as a C program's.

use anyhow::{Result, anyhow, bail, ensure};
use datrail::{abi::*, inspect, spec::*};
use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use std::{
    cell::Cell,
    ffi::{CStr, CString},
    mem,
    net::{IpAddr, SocketAddr},
    ptr::null_mut,
    slice,
    sync::atomic::AtomicU8,
    time::Duration,
};

/// The most requests that an endpoint has outstanding.
pub const DEPTH: u32 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Endpoint(DAT_EP_HANDLE);

pub struct Request(DAT_CR_HANDLE);

/// The start of a session's buffer, as its peers name it.
#[derive(Clone, Copy)]
pub struct Target {
    pub address: u64,
    pub key: u32,
}

pub enum Event {
    Request(Request),
    Established(Vec<u8>),
    Ended(&'static str),
    Received(Endpoint, u32),
    Done,
    /// An `Ended` follows.
    Failed,
}

pub struct Session {
    ia: DAT_IA_HANDLE,
    pz: DAT_PZ_HANDLE,
    evd: DAT_EVD_HANDLE,
    keys: (DAT_LMR_CONTEXT, DAT_RMR_CONTEXT),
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
    pub fn open(name: &str, bytes: u32) -> Result<Self> {
        let buffer = (0..bytes).map(|_| AtomicU8::new(0)).collect();
        let (name, mut ia) = (CString::new(name)?, null_mut());
        // SAFETY: every pointer is valid for its call, and the buffer outlives the adapter.
        unsafe {
            call(|| {
                dat_ia_openv(name.as_ptr().cast_mut(), 8, &mut null_mut(), &mut ia, 2, 0, DAT_TRUE)
            })?;
            let mut this = Self { ia, pz: null_mut(), evd: null_mut(), keys: (0, 0), buffer };
            call(|| dat_pz_create(ia, &mut this.pz))?;
            call(|| dat_evd_create(ia, 1024, null_mut(), DAT_EVD_DEFAULT_FLAG, &mut this.evd))?;
            if bytes > 0 {
                let region =
                    DAT_REGION_DESCRIPTION { for_va: this.buffer.as_ptr().cast_mut().cast() };
                call(|| {
                    dat_lmr_create(
                        ia,
                        DAT_MEM_TYPE_VIRTUAL,
                        region,
                        bytes.into(),
                        this.pz,
                        DAT_MEM_PRIV_ALL_FLAG,
                        DAT_VA_TYPE_VA,
                        &mut null_mut(),
                        &mut this.keys.0,
                        &mut this.keys.1,
                        null_mut(),
                        null_mut(),
                    )
                })?;
            }
            Ok(this)
        }
    }

    pub fn address(&self) -> Result<IpAddr> {
        // SAFETY: the structure is plain data, and its address is valid while the adapter is open.
        let address = unsafe {
            let mut attributes: DAT_IA_ATTR = mem::zeroed();
            call(|| {
                dat_ia_query(self.ia, null_mut(), DAT_IA_FIELD_ALL, &mut attributes, 0, null_mut())
            })?;
            SockaddrStorage::from_raw(attributes.ia_address_ptr, None)
        };
        let address = address.as_ref().and_then(inspect::socket_address);
        address.map(|address| address.ip()).ok_or_else(|| anyhow!("the adapter has no IP address"))
    }

    /// A provider-specific attribute, as it is now.
    pub fn attribute(&self, name: &CStr) -> Option<String> {
        // SAFETY: as for `address`. The list has that many pairs of C strings.
        unsafe {
            let mut provider: DAT_PROVIDER_ATTR = mem::zeroed();
            call(|| {
                dat_ia_query(
                    self.ia,
                    null_mut(),
                    0,
                    null_mut(),
                    DAT_PROVIDER_FIELD_ALL,
                    &mut provider,
                )
            })
            .ok()?;
            let count = provider.num_provider_specific_attr as usize;
            let mut all = slice::from_raw_parts(provider.provider_specific_attr, count).iter();
            let found = all.find(|attribute| CStr::from_ptr(attribute.name) == name)?;
            Some(CStr::from_ptr(found.value).to_string_lossy().into_owned())
        }
    }

    pub fn target(&self) -> Target {
        Target { address: self.buffer.as_ptr() as u64, key: self.keys.1 }
    }

    /// With no qualifier, finds a free one.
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
        let (mut ep, evd) = (null_mut(), self.evd);
        // SAFETY: the attributes are plain data, and the output is writable.
        call(|| unsafe {
            let attributes = DAT_EP_ATTR {
                max_recv_dtos: 2,
                max_request_dtos: DEPTH as _,
                max_recv_iov: 1,
                max_request_iov: 1,
                max_rdma_read_in: 1,
                max_rdma_read_out: 1,
                ..mem::zeroed()
            };
            dat_ep_create(self.ia, self.pz, evd, evd, evd, &attributes, &mut ep)
        })?;
        Ok(Endpoint(ep))
    }

    pub fn connect(
        &self,
        peer: IpAddr,
        qualifier: u64,
        is_multipath: bool,
        limit: Duration,
    ) -> Result<Endpoint> {
        let (ep, address) = (self.endpoint()?, SockaddrStorage::from(SocketAddr::new(peer, 0)));
        let (address, flags) =
            (address.as_ptr().cast_mut(), u32::from(is_multipath) * DAT_CONNECT_MULTIPATH_FLAG);
        // SAFETY: the address is only read.
        call(|| unsafe {
            dat_ep_connect(ep.0, address, qualifier, micros(limit), 0, null_mut(), 0, flags)
        })?;
        Ok(ep)
    }

    pub fn accept(&self, request: Request, answer: &[u8]) -> Result<Endpoint> {
        let (ep, data) = (self.endpoint()?, answer.as_ptr().cast_mut().cast());
        // SAFETY: the answer is only read.
        call(|| unsafe { dat_cr_accept(request.0, ep.0, answer.len() as _, data) })?;
        Ok(ep)
    }

    /// How many of its paths are up, and how many it has. A plain connection has none.
    pub fn paths(&self, ep: Endpoint) -> Result<(usize, usize)> {
        // SAFETY: the structures are plain data, and there is room for eight.
        unsafe {
            let (mut paths, mut count): ([DATRAIL_PATH; 8], _) = (mem::zeroed(), 0);
            call(|| datrail_query_paths(ep.0, 8, paths.as_mut_ptr(), &mut count))?;
            Ok((paths.iter().filter(|path| path.is_up != DAT_FALSE).count(), count as usize))
        }
    }

    fn segment(&self, offset: u32, length: u32) -> Result<DAT_LMR_TRIPLET> {
        ensure!(
            offset as usize + length as usize <= self.buffer.len(),
            "{length} bytes are too many"
        );
        let virtual_address = self.target().address + u64::from(offset);
        Ok(DAT_LMR_TRIPLET { virtual_address, segment_length: length, lmr_context: self.keys.0 })
    }

    pub fn receive(&self, ep: Endpoint, offset: u32, length: u32) -> Result<()> {
        let mut local = self.segment(offset, length)?;
        // SAFETY: the segment lies in the buffer.
        call(|| unsafe { dat_ep_post_recv(ep.0, 1, &mut local, NO_COOKIE, 0) })
    }

    /// Sends the start of the buffer. Its success gives no event.
    pub fn send(&self, ep: Endpoint, length: u32) -> Result<()> {
        let mut local = self.segment(0, length)?;
        // SAFETY: the segment lies in the buffer.
        call(|| unsafe {
            dat_ep_post_send(ep.0, 1, &mut local, NO_COOKIE, DAT_COMPLETION_SUPPRESS_FLAG)
        })
    }

    /// Writes the start of the buffer.
    pub fn write(&self, ep: Endpoint, length: u32, to: Target) -> Result<()> {
        let mut local = self.segment(0, length)?;
        let remote = DAT_RMR_TRIPLET {
            virtual_address: to.address,
            segment_length: length,
            rmr_context: to.key,
        };
        // SAFETY: the segment lies in the buffer.
        call(|| unsafe { dat_ep_post_rdma_write(ep.0, 1, &mut local, NO_COOKIE, &remote, 0) })
    }

    pub fn next(&self, limit: Duration) -> Result<Event> {
        // SAFETY: the event is plain data, and only the member that its number selects is read.
        unsafe {
            let mut event: DAT_EVENT = mem::zeroed();
            let code = loop {
                match dat_evd_wait(self.evd, micros(limit), 1, &mut event, &mut 0) {
                    DAT_INTERRUPTED_CALL => {}
                    code => break code,
                }
            };
            ensure!(code == DAT_SUCCESS, "nothing has happened for {} s", limit.as_secs());
            let data = event.event_data;
            Ok(match event.event_number {
                DAT_DTO_COMPLETION_EVENT => match data.dto_completion_event_data {
                    done if done.status != DAT_DTO_SUCCESS => Event::Failed,
                    done if done.operation != DAT_DTO_RECEIVE => Event::Done,
                    done => Event::Received(Endpoint(done.ep_handle), done.transfered_length),
                },
                DAT_CONNECTION_REQUEST_EVENT => {
                    Event::Request(Request(data.cr_arrival_event_data.cr_handle))
                }
                DAT_CONNECTION_EVENT_ESTABLISHED => {
                    Event::Established(match data.connect_event_data {
                        answer if answer.private_data_size == 0 => Vec::new(),
                        answer => slice::from_raw_parts(
                            answer.private_data.cast(),
                            answer.private_data_size as usize,
                        )
                        .to_vec(),
                    })
                }
                number => {
                    dat_ep_free(data.connect_event_data.ep_handle);
                    Event::Ended(match number {
                        DAT_CONNECTION_EVENT_PEER_REJECTED => "the peer has refused the connection",
                        DAT_CONNECTION_EVENT_NON_PEER_REJECTED => {
                            "nothing listens there for this kind of adapter"
                        }
                        DAT_CONNECTION_EVENT_TIMED_OUT | DAT_CONNECTION_EVENT_UNREACHABLE => {
                            "the peer does not answer"
                        }
                        DAT_CONNECTION_EVENT_DISCONNECTED => "the peer has disconnected",
                        _ => "the connection has broken",
                    })
                }
            })
        }
    }

    /// As `next`, where the end of a connection is an error.
    pub fn expect(&self, limit: Duration) -> Result<Event> {
        loop {
            match self.next(limit)? {
                Event::Failed => {}
                Event::Ended(why) => bail!(why),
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
