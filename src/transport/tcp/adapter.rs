//! The TCP adapter: one IP address of a netdev, presented as a port that creates PDs, CQs and QPs.

use super::{
    MAX_MESSAGE_BYTES, MAX_READS, MAX_SEGMENTS, adapter_core::AdapterCore, arrivals::Arrivals,
    completion_queue::CompletionQueue, connection::Connection, domain::Domain,
    frame::MAX_PRIVATE_DATA, request,
};
use crate::{
    config::Settings,
    runtime::{rank, reactor::Reactor, sync::Mutex},
    transport::{
        self, Adapter, AdapterInfo, ConnectRequest, ConnectionSpec, Limits, Link, Observer,
        PathSpec, Paths, Pinning, PrivateDataLimits, Result, Wake,
        netdev::{self, Interface},
    },
};
use std::sync::{Arc, Weak};

/// The limit reported for QPs, CQs, PDs, MRs and SRQs. Only memory and descriptors really limit
/// them, but programs size their tables by this number.
const NOMINAL_LIMIT: u32 = 1 << 20;
const QUEUE_DEPTH: u32 = 1 << 16;

pub struct TcpAdapter {
    core: Arc<AdapterCore>,
    /// Shared by the adapter's PDs, so that together they take one epoll descriptor.
    arrivals: Mutex<rank::TcpAdapter, Weak<Arrivals>>,
}

impl TcpAdapter {
    fn state(&self) -> &'static str {
        if netdev::is_running(&self.core.info.interface.name) { "ACTIVE" } else { "DOWN" }
    }

    pub fn open(interface: &Interface, settings: &Arc<Settings>, reactor: &Arc<Reactor>) -> Self {
        let info = AdapterInfo {
            device: format!("tcp-{}", interface.name),
            memory_owner: "tcp".to_owned(),
            rail_names: interface.rail_names(None),
            interface: interface.clone(),
            has_paths: true,
            is_slow_to_connect: false,
            address: interface.address,
            hardware_version: 0,
            has_immediate: true,
            has_atomics: true,
            has_windows: true,
            can_invalidate: true,
            datagram_bytes: None,
            limits: Limits {
                connections: NOMINAL_LIMIT,
                queue_depth: QUEUE_DEPTH,
                segments: MAX_SEGMENTS as u32,
                read_segments: MAX_SEGMENTS as u32,
                responder_resources: MAX_READS as u32,
                initiator_depth: MAX_READS as u32,
                message_bytes: MAX_MESSAGE_BYTES,
                completion_queues: NOMINAL_LIMIT,
                completion_depth: 4 * NOMINAL_LIMIT,
                domains: NOMINAL_LIMIT,
                regions: NOMINAL_LIMIT,
                region_bytes: u64::MAX,
                shared_queues: NOMINAL_LIMIT,
                shared_depth: QUEUE_DEPTH,
                shared_segments: MAX_SEGMENTS as u32,
            },
            private_data: PrivateDataLimits {
                accept_with_offer: usize::MAX,
                request: MAX_PRIVATE_DATA,
                accept: MAX_PRIVATE_DATA,
                reject: MAX_PRIVATE_DATA,
            },
        };
        let core = AdapterCore {
            info,
            settings: settings.clone(),
            reactor: reactor.clone(),
            pinning: Mutex::default(),
        };
        Self { core: Arc::new(core), arrivals: Mutex::default() }
    }
}

impl Adapter for TcpAdapter {
    fn info(&self) -> &AdapterInfo {
        &self.core.info
    }

    fn condition(&self) -> String {
        format!("{} is {}", self.core.info.interface.name, self.state())
    }

    fn link(&self) -> Link {
        let name = self.core.info.interface.netdev();
        let megabits = (netdev::gigabits(name).unwrap_or(0.0) * 1000.0) as u32;
        Link { is_running: netdev::is_running(name), megabits }
    }

    fn set_pinning(&self, pinning: Pinning) {
        *self.core.pinning.lock() = pinning;
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        vec![
            ("DAT_IB_PROVIDER_NAME", "TCP".to_owned()),
            ("DAT_IB_DEVICE_NAME", self.core.info.device.clone()),
            ("DAT_IB_CONNECTIVITY_MODE", "DIRECT".to_owned()),
            ("DAT_IB_RDMA_READ", "TRUE".to_owned()),
            ("DAT_IB_TRANSPORT_MTU", self.core.settings.reported_mtu.to_string()),
            ("DAT_IB_PORT_STATUS", self.state().to_owned()),
            ("DAT_IB_PORT_NUMBER", "1".to_owned()),
            ("DATRAIL_EXACT_FAILOVER", "TRUE".to_owned()),
        ]
    }

    fn create_domain(&self) -> Result<Arc<dyn transport::Domain>> {
        let mut shared = self.arrivals.lock();
        let arrivals = shared.upgrade().map_or_else(Arrivals::new, Ok)?;
        *shared = Arc::downgrade(&arrivals);
        Ok(Arc::new(Domain { keys: Arc::default(), arrivals }))
    }

    fn create_completion_queue(
        &self,
        _depth: u32,
        wake: Wake,
        _on_overflow: Observer<()>,
    ) -> Result<Arc<dyn transport::CompletionQueue>> {
        Ok(CompletionQueue::new(&self.core.reactor, wake)?)
    }

    fn create_connection(
        &self,
        spec: ConnectionSpec<'_>,
    ) -> Result<Box<dyn transport::Connection>> {
        Ok(Box::new(Connection::new(&self.core, spec, None)?))
    }

    fn create_path(
        &self,
        spec: ConnectionSpec<'_>,
        path: PathSpec,
    ) -> Result<Box<dyn transport::Path>> {
        Ok(Box::new(Connection::new(&self.core, spec, Some(path))?))
    }

    fn listen(
        &self,
        qualifier: u64,
        on_request: Observer<Box<dyn ConnectRequest>>,
    ) -> Result<transport::Listener> {
        Ok(Box::new(request::listen(&self.core, qualifier, None, on_request)?))
    }

    fn listen_for_paths(
        &self,
        qualifier: u64,
        on_request: Observer<Box<dyn ConnectRequest>>,
    ) -> Result<transport::Listener> {
        let netdev = self.core.netdev_for(Paths::Join, None);
        Ok(Box::new(request::listen(&self.core, qualifier, netdev, on_request)?))
    }
}
