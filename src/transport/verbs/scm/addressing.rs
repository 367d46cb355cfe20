//! Works out for scm what rdma_cm would otherwise supply: the source GID, the P_Key index, the
//! address vector and the attributes of each QP transition.

use super::gid::{self, Gid};
use crate::{
    config::{Settings, TrafficClass},
    runtime::{rank, sync::Mutex},
    transport::{
        Error, Fault, Result,
        verbs::{
            device::Device,
            queue_pair::{QpTransition, QpTransitions, in_state},
        },
    },
};
use rdma_sys::{ibv_qp_state::*, *};
use std::{
    fs, mem,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

/// `IBV_LINK_LAYER_ETHERNET`.
const ETHERNET: u8 = 2;
/// `IBV_QPF_GRH_REQUIRED`.
const GRH_REQUIRED: u8 = 1;
/// How long the cached GID table is trusted when it has no GID of the wanted kind.
const MISSING_GID_TTL: Duration = Duration::from_secs(5);
/// The partition number in a P_Key. The highest bit says only whether membership is full.
const PKEY_MASK: u16 = 0x7FFF;
/// So many empty entries in a row end the search of a GID table. The tables are long and slow to
/// read, and the kernel fills them from the start.
const LONGEST_GAP: u8 = 32;

/// The QP attributes that follow from the request and the reply.
pub struct NegotiatedParams {
    pub own_gid: Gid,
    pub peer_gid: [u8; 16],
    pub peer_lid: u16,
    pub peer_qpn: u32,
    pub first_psn: u32,
    /// The path MTU, as an `ibv_mtu`.
    pub mtu: u8,
    pub responder_resources: u8,
    pub initiator_depth: u8,
    pub traffic_class: TrafficClass,
}

/// One port's addressing information, shared by all its handshakes.
pub struct Addressing {
    device: Arc<Device>,
    port: u8,
    socket_address: IpAddr,
    settings: Arc<Settings>,
    is_ethernet: bool,
    /// Whether packets need a global route header (GRH).
    is_global: bool,
    ack_timer: u8,
    has_atomics: bool,
    pub pkey_index: u16,
    gids: Mutex<rank::Leaf, GidCache>,
}

#[derive(Default)]
struct GidCache {
    /// The GID that `gid_index` names. Without that setting: GID 0, and on RoCE those after it.
    gids: Vec<Gid>,
    read_at: Option<Instant>,
}

impl Addressing {
    pub fn new(
        device: &Arc<Device>,
        port: u8,
        socket_address: IpAddr,
        settings: &Arc<Settings>,
    ) -> Result<Self> {
        let attributes = device.attributes()?;
        let of_port = device.port_attributes(port)?;
        let wanted = settings.partition_key as u16 & PKEY_MASK;
        let find = |key| {
            (0..of_port.pkey_tbl_len)
                .find(|&index| device.partition_key(port, index).ok() == Some(key))
        };
        // Prefer the P_Key with full membership: two limited members cannot reach each other.
        let pkey_index =
            if wanted == 0 { Some(0) } else { find(wanted | !PKEY_MASK).or_else(|| find(wanted)) };
        // A missing P_Key is not an error. Job scripts set one key for all ports, and stock carries
        // on with a port that lacks it.
        let pkey_index = pkey_index.unwrap_or_else(|| {
            log::warn!(
                "{} is not in partition {wanted:#x}, so it uses its first; see partition_key",
                device.name()
            );
            0
        });
        if let Some(index) = settings.gid_index
            && device.gid(port, index as u8).unwrap_or_default() == [0; 16]
        {
            let why = format_args!("{} has no GID {index}; see gid_index", device.name());
            return Err(Error::new(Fault::BadAddress, why));
        }
        Ok(Self {
            device: device.clone(),
            port,
            socket_address,
            settings: settings.clone(),
            is_ethernet: of_port.link_layer == ETHERNET,
            is_global: of_port.link_layer == ETHERNET
                || of_port.flags & GRH_REQUIRED != 0
                || settings.global_routing != 0,
            ack_timer: attributes.local_ca_ack_delay.max(settings.ack_timer as u8),
            has_atomics: attributes.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE,
            pkey_index,
            gids: Mutex::default(),
        })
    }

    fn read_gids(&self) -> Vec<Gid> {
        let indexes = match self.settings.gid_index {
            Some(index) => index as u8..=index as u8,
            None => 0..=if self.is_ethernet { u8::MAX } else { 0 },
        };
        let device = self.device.name();
        let port = self.port;
        let read = |index| {
            let value = self.device.gid(port, index).ok().filter(|gid| *gid != [0; 16])?;
            let kind =
                format!("/sys/class/infiniband/{device}/ports/{port}/gid_attrs/types/{index}");
            let is_v2 = fs::read_to_string(kind).is_ok_and(|kind| kind.contains("v2"));
            Some(Gid::new(index, value, is_v2, self.socket_address))
        };
        let mut gids: Vec<Gid> = Vec::new();
        for index in indexes {
            if gids.last().is_some_and(|last| index - last.index > LONGEST_GAP) {
                break;
            }
            gids.extend(read(index));
        }
        gids
    }

    /// Applies `choose` to the cached GID table. GIDs change with the port's IP addresses, so the
    /// table is first read again if the chosen entry is stale, or if none fits and the cache is
    /// old.
    fn choose(&self, choose: impl Fn(&[Gid]) -> Option<Gid>) -> Option<Gid> {
        let GidCache { gids, read_at } = &mut *self.gids.lock();
        let is_current = |gid: Gid| self.device.gid(self.port, gid.index).ok() == Some(gid.value);
        let is_recent = || read_at.is_some_and(|time| time.elapsed() < MISSING_GID_TTL);
        if !choose(gids).map_or_else(is_recent, is_current) {
            *gids = self.read_gids();
            *read_at = Some(Instant::now());
        }
        choose(gids)
    }

    pub fn plain_gid(&self, peer: Option<[u8; 16]>) -> Result<Gid> {
        self.choose(|gids| gid::plain(gids, peer)).ok_or_else(|| {
            Error::new(Fault::BadAddress, format_args!("{} has no GID", self.device.name()))
        })
    }

    pub fn routable_gid(&self, peer: Option<[u8; 16]>) -> Option<Gid> {
        self.choose(|gids| gid::routable(gids, peer))
    }

    /// The address vector of the peer's port, for an RC QP or for an AH.
    pub fn destination(&self, negotiated: &NegotiatedParams) -> ibv_ah_attr {
        let settings = &self.settings;
        // SAFETY: all zeros is a valid `ibv_ah_attr`.
        let mut address: ibv_ah_attr = unsafe { mem::zeroed() };
        address.dlid = negotiated.peer_lid;
        address.port_num = self.port;
        address.sl = negotiated.traffic_class.service_level.unwrap_or(settings.service_level as u8);
        if self.is_global {
            address.is_global = 1;
            address.grh.dgid.raw = negotiated.peer_gid;
            address.grh.sgid_index = negotiated.own_gid.index;
            address.grh.hop_limit = settings.hop_limit as u8;
            address.grh.traffic_class = match negotiated.traffic_class.tos {
                0 => settings.traffic_class as u8,
                tos => tos,
            };
        }
        address
    }

    pub fn transitions(&self, negotiated: &NegotiatedParams) -> QpTransitions {
        use {ibv_access_flags as Access, ibv_qp_attr_mask as Mask};
        let settings = &self.settings;
        let access = Access::IBV_ACCESS_REMOTE_WRITE | Access::IBV_ACCESS_REMOTE_READ;
        let atomics = u32::from(self.has_atomics) * Access::IBV_ACCESS_REMOTE_ATOMIC.0;
        let step = |state, mask: Mask| {
            let attributes = ibv_qp_attr {
                port_num: self.port,
                pkey_index: self.pkey_index,
                qp_access_flags: access.0 | atomics,
                ah_attr: self.destination(negotiated),
                path_mtu: negotiated.mtu.into(),
                dest_qp_num: negotiated.peer_qpn,
                rq_psn: negotiated.first_psn,
                sq_psn: negotiated.first_psn,
                max_dest_rd_atomic: negotiated.responder_resources,
                max_rd_atomic: negotiated.initiator_depth,
                min_rnr_timer: settings.rnr_timer as u8,
                rnr_retry: settings.rnr_retries as u8,
                timeout: self.ack_timer,
                retry_cnt: settings.ack_retries as u8,
                ..in_state(state)
            };
            QpTransition { attributes, mask: (mask | Mask::IBV_QP_STATE).0 as _ }
        };
        QpTransitions {
            init: step(
                IBV_QPS_INIT,
                Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS,
            ),
            rtr: step(
                IBV_QPS_RTR,
                Mask::IBV_QP_AV
                    | Mask::IBV_QP_PATH_MTU
                    | Mask::IBV_QP_DEST_QPN
                    | Mask::IBV_QP_RQ_PSN
                    | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
                    | Mask::IBV_QP_MIN_RNR_TIMER,
            ),
            rts: step(
                IBV_QPS_RTS,
                Mask::IBV_QP_SQ_PSN
                    | Mask::IBV_QP_TIMEOUT
                    | Mask::IBV_QP_RETRY_CNT
                    | Mask::IBV_QP_RNR_RETRY
                    | Mask::IBV_QP_MAX_QP_RD_ATOMIC,
            ),
        }
    }
}
