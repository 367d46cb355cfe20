//! Endpoints (EPs): creating, querying, modifying and freeing them.
//!
//! `connection` has the state machine, `qp_builder` creates the QP, `post` posts work requests, and
//! `closing` ends a connection.

mod active;
mod attributes;
mod closing;
mod connection;
mod datagram;
mod post;
mod qp;
mod qp_builder;
mod watermarks;
mod windows;
mod work_queue;

pub use active::RESERVED_REQUESTS;
pub use attributes::Attributes;
pub use connection::{ALL_QOS, ConnectOptions, Destination};
pub use post::{Post, Receive};
pub use qp::{Qp, Target};
pub use windows::Bind;

use super::{
    Error, Result,
    abi_buffer::AbiBuffer,
    counter_table::EpCounters,
    cr::RequestBuffers,
    evd::Evd,
    handle::{Handle, Use},
    ia::Ia,
    ia_core::{IaCore, object},
    pz::{Pz, PzRef},
    srq::{Srq, SrqRef},
};
use crate::{
    queue::PerQueue,
    spec::*,
    transport::{PathStatistics, Traffic},
};
use active::ActiveConnection;
use post::EarlyReceives;
use std::{
    collections::HashMap,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};
use watermarks::Watermarks;

/// `dat_ep_modify` refuses these fields. Like stock, it ignores the others that it cannot change.
const READ_ONLY: DAT_EP_PARAM_MASK = DAT_EP_FIELD_IA_HANDLE
    | DAT_EP_FIELD_EP_STATE
    | DAT_EP_FIELD_LOCAL_IA_ADDRESS_PTR
    | DAT_EP_FIELD_LOCAL_PORT_QUAL
    | DAT_EP_FIELD_REMOTE_IA_ADDRESS_PTR
    | DAT_EP_FIELD_REMOTE_PORT_QUAL;

static EPS_MADE: AtomicU64 = AtomicU64::new(0);

pub struct Ep {
    handle: Handle<Ep>,
    state: DAT_EP_STATE,
    /// The QP and its work queues, from connect or accept until the connection ends.
    active: Option<ActiveConnection>,
    closing: Option<closing::Closing>,
    prebuilt: Option<qp_builder::PrebuiltQp>,
    /// Numbers the EP's connections, so that a late event of one is not applied to the next. Each
    /// EP has its own range of numbers, since a later EP can get the same handle.
    connection_serial: u64,
    early_receives: EarlyReceives,
    watermarks: Watermarks,
    attributes: Attributes,
    resources: EpResources,
    srq_ref: Option<SrqRef>,
    pub counters: Arc<EpCounters>,
    /// The failovers and replays of the connections that have ended.
    past_recoveries: Traffic,
    /// The counters at the last `add_to_totals`.
    in_totals: Traffic,
    /// Whether an operation failed on the last connection that has ended.
    last_connection_failed: bool,
    /// The peer of the current connection, or else of the last.
    peer: Option<PeerAddress>,
    connect_flags: DAT_CONNECT_FLAGS,
    local_port: u16,
    peer_address: AbiBuffer,
    /// The private data of the last accept or reject from a peer. The program may still point to
    /// it.
    private_data: Option<AbiBuffer>,
    /// The buffers of the last CR that was accepted, kept for the same reason.
    accepted_request: Option<RequestBuffers>,
    /// The private data that a UD EP's peers have sent, by the address of its buffer.
    peer_data: HashMap<usize, AbiBuffer>,
    ia: Arc<IaCore>,
}

object!(Ep, "EP", DAT_HANDLE_TYPE_EP, DAT_INVALID_HANDLE_EP);

/// The objects that an endpoint is to use. Any may be missing.
#[derive(Clone, Copy)]
pub struct PartHandles {
    pub pz: Option<Handle<Pz>>,
    pub receive_evd: Option<Handle<Evd>>,
    pub request_evd: Option<Handle<Evd>>,
    pub connect_evd: Option<Handle<Evd>>,
}

#[derive(Clone, Copy)]
struct PeerAddress {
    address: SocketAddr,
    qualifier: u64,
}

/// An EP's state and its peer, while it has a connection or is setting one up.
pub struct LivePeer {
    pub state: DAT_EP_STATE,
    pub address: SocketAddr,
    pub qualifier: u64,
}

/// The results of `dat_ep_get_status`.
pub struct Status {
    pub state: DAT_EP_STATE,
    pub recv_idle: DAT_BOOLEAN,
    pub request_idle: DAT_BOOLEAN,
}

/// The PZ and EVDs that an EP uses, and so keeps from being freed.
struct EpResources {
    pz_ref: Option<PzRef>,
    receive_evd: Option<Use<Evd>>,
    request_evd: Option<Use<Evd>>,
    connect_evd: Option<Use<Evd>>,
}

impl EpResources {
    fn claim(ia: &Arc<IaCore>, handles: PartHandles) -> Result<Self> {
        let subscribe = |evd: Option<_>, stream, subtype| {
            evd.map(|evd| Evd::subscribe(evd, stream, subtype)).transpose()
        };
        let PartHandles { pz, receive_evd, request_evd, connect_evd } = handles;
        Ok(Self {
            pz_ref: pz.map(|pz| Pz::join(pz, ia)).transpose()?,
            connect_evd: subscribe(
                connect_evd,
                DAT_EVD_CONNECTION_FLAG,
                DAT_INVALID_HANDLE_EVD_CONN,
            )?,
            receive_evd: subscribe(receive_evd, DAT_EVD_DTO_FLAG, DAT_INVALID_HANDLE_EVD_RECV)?,
            request_evd: subscribe(request_evd, DAT_EVD_DTO_FLAG, DAT_INVALID_HANDLE_EVD_REQUEST)?,
        })
    }
}

impl Ep {
    pub fn create(
        ia: Handle<Ia>,
        resources: PartHandles,
        srq: Option<Handle<Srq>>,
        wanted: Option<Attributes>,
    ) -> Result<Handle<Self>> {
        Ia::create(ia, |ia, handle| {
            let srq_ref = srq.map(|srq| Srq::attach(srq, ia)).transpose()?;
            let resources = EpResources::claim(ia, resources)?;
            ensure!(
                srq_ref.is_none() || resources.receive_evd.is_some(),
                DAT_INVALID_HANDLE,
                DAT_INVALID_HANDLE_EVD_RECV,
                "an EP on an SRQ needs a receive EVD"
            );
            if let Some(wanted) = &wanted {
                let argument = if srq_ref.is_some() { DAT_INVALID_ARG7 } else { DAT_INVALID_ARG6 };
                wanted.check_against(&resources, srq_ref.is_some(), argument)?;
                wanted.check_limits(ia, argument).map_err(Error::without_class_bit)?;
            }
            let attributes = wanted.unwrap_or_else(|| Attributes::defaults(ia));
            let mut ep = Self::new(ia, handle, resources, srq_ref, attributes);
            ep.prebuild_qp();
            Ok(ep)
        })
    }

    /// Creates the EP that a PSP provides for a request. The program adds its PZ and EVDs with
    /// `modify`.
    pub fn provide(
        ia: &Arc<IaCore>,
        cr_evd: Handle<Evd>,
        is_datagram: bool,
    ) -> Result<Handle<Self>> {
        let connect_evd = Evd::subscribe(cr_evd, DAT_EVD_CONNECTION_FLAG, DAT_NO_SUBTYPE).ok();
        let resources =
            EpResources { pz_ref: None, receive_evd: None, request_evd: None, connect_evd };
        let attributes = match ia.adapter.info().datagram_bytes.filter(|_| is_datagram) {
            Some(bytes) => Attributes::defaults(ia).for_datagrams(bytes),
            None => Attributes::defaults(ia),
        };
        Handle::create(ia.provider_table, |handle| {
            let mut ep = Self::new(ia, handle, resources, None, attributes);
            ep.state = DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING;
            Ok(ep)
        })
    }

    fn new(
        ia: &Arc<IaCore>,
        handle: Handle<Self>,
        resources: EpResources,
        srq_ref: Option<SrqRef>,
        attributes: Attributes,
    ) -> Self {
        Self {
            prebuilt: None,
            handle,
            state: DAT_EP_STATE_UNCONNECTED,
            active: None,
            closing: None,
            connection_serial: EPS_MADE.fetch_add(1, Relaxed) << 32,
            early_receives: EarlyReceives::default(),
            attributes,
            watermarks: Watermarks::default(),
            resources,
            srq_ref,
            counters: Arc::default(),
            past_recoveries: Traffic::default(),
            in_totals: Traffic::default(),
            last_connection_failed: false,
            peer: None,
            connect_flags: DAT_CONNECT_DEFAULT_FLAG,
            local_port: 0,
            peer_address: AbiBuffer::socket_address(None),
            private_data: None,
            accepted_request: None,
            peer_data: HashMap::new(),
            ia: ia.clone(),
        }
    }

    pub fn free(handle: Handle<Self>) -> Result<()> {
        let unreserved = |ep: &mut Self| match ep.state {
            DAT_EP_STATE_RESERVED
            | DAT_EP_STATE_PASSIVE_CONNECTION_PENDING
            | DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING => {
                Err(ep.wrong_state("free its RSP, or answer its request, first"))
            }
            _ => Ok(()),
        };
        handle.remove_if(unreserved).map(drop)
    }

    pub fn parameters(&self) -> DAT_EP_PARAM {
        let local_port = self.active.as_ref().map_or(self.local_port, ActiveConnection::local_port);
        let family =
            if self.ia.adapter.info().address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        DAT_EP_PARAM {
            ia_handle: self.ia.handle.raw(),
            ep_state: self.state,
            comm: DAT_COMM { domain: family, r#type: libc::SOCK_STREAM, protocol: 0 },
            local_ia_address_ptr: self.ia.address.pointer(),
            local_port_qual: local_port.into(),
            remote_ia_address_ptr: self.peer_address.pointer(),
            remote_port_qual: self.peer.map_or(0, |peer| peer.qualifier),
            pz_handle: Use::raw_or_null(self.resources.pz_ref.as_ref().map(|pz_ref| &pz_ref.pz)),
            recv_evd_handle: Use::raw_or_null(self.resources.receive_evd.as_ref()),
            request_evd_handle: Use::raw_or_null(self.resources.request_evd.as_ref()),
            connect_evd_handle: Use::raw_or_null(self.resources.connect_evd.as_ref()),
            srq_handle: self.srq().unwrap_or(Handle::NULL).raw(),
            ep_attr: self.attributes.to_c(),
        }
    }

    pub fn srq(&self) -> Option<Handle<Srq>> {
        self.srq_ref.as_ref().map(|srq_ref| srq_ref.srq.handle)
    }

    pub fn status(&self) -> Status {
        let PerQueue { requests, receives } =
            self.active.as_ref().map(ActiveConnection::outstanding).unwrap_or_default();
        let flag = |outstanding: usize| {
            if self.ia.settings.status_counts {
                outstanding as DAT_BOOLEAN
            } else {
                (outstanding == 0).into()
            }
        };
        Status {
            state: self.state,
            recv_idle: flag(receives + self.early_receives.len()),
            request_idle: flag(requests),
        }
    }

    /// The EP's state and peer, from a connect or accept until the connection ends.
    pub fn live_peer(&self) -> Option<LivePeer> {
        let PeerAddress { address, qualifier } = self.peer.filter(|_| self.active.is_some())?;
        Some(LivePeer { state: self.state, address, qualifier })
    }

    /// The statistics of each path. Empty unless the EP has a multipath connection.
    pub fn paths(&self) -> Vec<PathStatistics> {
        self.all_paths().into_iter().filter(|path| !path.is_unneeded).collect()
    }

    fn all_paths(&self) -> Vec<PathStatistics> {
        let qp = self.active.as_ref().and_then(|active| active.qp.as_ref());
        qp.map(|qp| qp.path_statistics()).unwrap_or_default()
    }

    /// Adds to the totals of each rail what the connection has moved since the last call.
    pub fn add_to_totals(&mut self) {
        let counted = self.counters.traffic();
        let on_one_path = counted.since(std::mem::replace(&mut self.in_totals, counted));
        let paths = self.all_paths();
        let add = |rail, traffic| super::rail_totals::add(self.ia.rails.label(rail), traffic);
        let (Some(active), Some(last)) = (&mut self.active, paths.iter().map(|it| it.rail).max())
        else {
            if on_one_path.operations_in + on_one_path.operations_out > 0 {
                add(0, on_one_path);
            }
            return;
        };
        active
            .in_totals
            .resize(active.in_totals.len().max(usize::from(last) + 1), Traffic::default());
        for (rail, before) in (0..).zip(&mut active.in_totals) {
            let on_rail = paths.iter().filter(|path| path.rail == rail).map(|path| path.traffic);
            if let Some(now) = on_rail.reduce(|sum, traffic| sum + traffic) {
                add(rail, now.since(std::mem::replace(before, now)));
            }
        }
    }

    /// Fails the path with this index in `paths`, for `datrail check`.
    pub fn fail_path(&mut self, index: usize) {
        if let Some(qp::Qp::Multipath(connection)) =
            self.active.as_mut().and_then(|it| it.qp.as_mut())
        {
            connection.fail_path(index);
        }
    }

    fn recoveries(&self) -> Traffic {
        self.all_paths().iter().fold(self.past_recoveries, |sum, path| {
            let Traffic { failovers, replayed_bytes, .. } = path.traffic;
            sum + Traffic { failovers, replayed_bytes, ..Traffic::default() }
        })
    }

    pub fn traffic(&self) -> Traffic {
        self.counters.traffic() + self.recoveries()
    }

    pub fn modify(&mut self, mask: DAT_EP_PARAM_MASK, given: &DAT_EP_PARAM) -> Result<()> {
        ensure!(
            mask & READ_ONLY == 0,
            DAT_INVALID_PARAMETER,
            DAT_INVALID_ARG2,
            "the mask {mask:#x} names a field that cannot be changed"
        );
        let keeps_pz = mask & DAT_EP_FIELD_PZ_HANDLE == 0;
        match self.state {
            _ if self.active.is_some() => {
                return Err(self.wrong_state("change it before it is used"));
            }
            DAT_EP_STATE_UNCONNECTED | DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING => {}
            DAT_EP_STATE_RESERVED | DAT_EP_STATE_PASSIVE_CONNECTION_PENDING if keeps_pz => {}
            _ => return Err(self.wrong_state("change it before it connects")),
        }

        let current = self.parameters();
        let from = |field| if mask & field != 0 { given } else { &current };
        let handles = PartHandles {
            pz: Handle::optional(from(DAT_EP_FIELD_PZ_HANDLE).pz_handle),
            receive_evd: Handle::optional(from(DAT_EP_FIELD_RECV_EVD_HANDLE).recv_evd_handle),
            request_evd: Handle::optional(from(DAT_EP_FIELD_REQUEST_EVD_HANDLE).request_evd_handle),
            connect_evd: Handle::optional(from(DAT_EP_FIELD_CONNECT_EVD_HANDLE).connect_evd_handle),
        };
        let resources = EpResources::claim(&self.ia, handles)
            .map_err(|cause| error!(DAT_INVALID_PARAMETER, DAT_INVALID_ARG3, "{cause}"))?;
        let attributes = self.attributes.modified(mask, &given.ep_attr);
        attributes.check_limits(&self.ia, DAT_INVALID_ARG3)?;
        let has_receives = self.early_receives.len() > 0 || self.srq_ref.is_some();
        ensure!(
            self.early_receives.fit(&attributes)
                && (resources.receive_evd.is_some() || !has_receives),
            DAT_INVALID_STATE,
            DAT_INVALID_STATE_EP_UNCONNECTED,
            "the receives that are posted need their EVD, their slots and their segments"
        );
        self.resources = resources;
        self.attributes = attributes;
        self.prebuilt = None;
        Ok(())
    }

    #[cold]
    fn wrong_state(&self, advice: &str) -> Error {
        let subtype = match self.state {
            DAT_EP_STATE_RESERVED => DAT_INVALID_STATE_EP_RESERVED,
            DAT_EP_STATE_PASSIVE_CONNECTION_PENDING => DAT_INVALID_STATE_EP_PASSCONNPENDING,
            DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING => DAT_INVALID_STATE_EP_TENTCONNPENDING,
            DAT_EP_STATE_ACTIVE_CONNECTION_PENDING => DAT_INVALID_STATE_EP_ACTCONNPENDING,
            DAT_EP_STATE_COMPLETION_PENDING => DAT_INVALID_STATE_EP_COMPLPENDING,
            DAT_EP_STATE_CONNECTED => DAT_INVALID_STATE_EP_CONNECTED,
            DAT_EP_STATE_DISCONNECT_PENDING => DAT_INVALID_STATE_EP_DISCPENDING,
            DAT_EP_STATE_DISCONNECTED => DAT_INVALID_STATE_EP_DISCONNECTED,
            _ => DAT_INVALID_STATE_EP_UNCONNECTED,
        };
        let state = EP_STATE_NAMES.name(self.state);
        error!(DAT_INVALID_STATE, subtype, "the EP is in {state}; {advice}")
    }
}

impl Drop for Ep {
    fn drop(&mut self) {
        // A datagram endpoint has no connection to report on, unless its QP has failed.
        if self.is_datagram() && self.closing.is_none() {
            self.resources.connect_evd = None;
        }
        self.close_freed();
        self.flush_early_receives();
        let mut past = self.ia.past_traffic.lock();
        *past = *past + self.traffic();
    }
}
