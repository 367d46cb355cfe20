//! A netdev's address, as an adapter.

use super::{
    MAX_MESSAGE_BYTES, MAX_READS, MAX_SEGMENTS, arrivals::Arrivals,
    completion_queue::CompletionQueue, connection::Connection, frame::MAX_PRIVATE_DATA,
    memory::Domain, request,
};
use crate::{
    config::Settings,
    sync::Mutex,
    transport::{
        self, Adapter, AdapterInfo, ConnectionSpec, Incoming, Limits, Observer, PathSpec,
        PrivateDataLimits, Result, Wake,
        netdev::{self, Interface},
        reactor::Reactor,
    },
};
use std::sync::{Arc, Weak};

/// Only memory and descriptors limit these. Programs size their tables by what they are told.
const PLENTY: u32 = 1 << 20;
const QUEUE_DEPTH: u32 = 1 << 16;

pub struct AdapterCore {
    pub info: AdapterInfo,
    pub settings: Arc<Settings>,
    pub reactor: Arc<Reactor>,
}

pub struct TcpAdapter {
    core: Arc<AdapterCore>,
    /// Shared by its domains, so that many of them take one descriptor.
    arrivals: Mutex<Weak<Arrivals>>,
}

impl TcpAdapter {
    fn state(&self) -> &'static str {
        if netdev::is_running(&self.core.info.interface.name) { "ACTIVE" } else { "DOWN" }
    }

    pub fn open(interface: &Interface, settings: &Arc<Settings>, reactor: &Arc<Reactor>) -> Self {
        let info = AdapterInfo {
            device: format!("tcp-{}", interface.name),
            memory_owner: "tcp".to_owned(),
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
                connections: PLENTY,
                queue_depth: QUEUE_DEPTH,
                segments: MAX_SEGMENTS as u32,
                read_segments: MAX_SEGMENTS as u32,
                reads_in: MAX_READS as u32,
                reads_out: MAX_READS as u32,
                message_bytes: MAX_MESSAGE_BYTES,
                completion_queues: PLENTY,
                completion_depth: 4 * PLENTY,
                domains: PLENTY,
                regions: PLENTY,
                region_bytes: u64::MAX,
                shared_queues: PLENTY,
                shared_depth: QUEUE_DEPTH,
                shared_segments: MAX_SEGMENTS as u32,
            },
            private_data: PrivateDataLimits {
                request: MAX_PRIVATE_DATA,
                accept: MAX_PRIVATE_DATA,
                reject: MAX_PRIVATE_DATA,
            },
        };
        let core = AdapterCore { info, settings: settings.clone(), reactor: reactor.clone() };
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
        on_request: Observer<Box<dyn Incoming>>,
    ) -> Result<transport::Listener> {
        Ok(Box::new(request::listen(&self.core, qualifier, on_request)?))
    }
}
