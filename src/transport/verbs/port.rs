//! The RDMA port behind an IP address.

use super::{
    cm::{Channel, Id},
    completion_queue::CompletionQueue,
    connection::Connection,
    device::{Device, DeviceEvent, Subject, Subscription},
    domain::Domain,
    handshake::Incoming,
    path::Path,
    private_data,
};
use crate::{
    config::Settings,
    transport::{
        self, Adapter, AdapterEvent, AdapterInfo, ConnectionSpec, Error, Fault, Limits, Listener,
        Observer, PathSpec, Result, Wake,
        netdev::Interface,
        port_of,
        reactor::{Reactor, Watch},
    },
};
use rdma_sys::*;
use std::sync::Arc;

/// What a port's connections share with it.
pub struct PortCore {
    pub info: AdapterInfo,
    pub number: u8,
    pub is_iwarp: bool,
    pub settings: Arc<Settings>,
    pub channel: Arc<Channel>,
    pub device: Arc<Device>,
}

impl PortCore {
    fn state(&self) -> &'static str {
        let state = self.device.port_attributes(self.number).map(|port| port.state as usize);
        let names = ["NOP", "DOWN", "INIT", "ARMED", "ACTIVE", "DEFER"];
        state.ok().and_then(|state| names.get(state).copied()).unwrap_or("UNKNOWN")
    }

    /// For the log, when a peer cannot be reached.
    pub fn condition(&self) -> String {
        format!("port {} of {} is {}", self.number, self.info.device, self.state())
    }
}

pub struct Port {
    _watch: Watch,
    _events: [Subscription; 2],
    core: Arc<PortCore>,
}

/// An id whose only job is to be bound to the port behind `interface`.
fn anchor(channel: &Arc<Channel>, interface: &Interface) -> Result<Id> {
    let id = channel.create_id()?;
    let no_device = || format!("no RDMA device serves {}; see `rdma link`", interface.name);
    match id.bind(interface.address) {
        Err(error) if error.fault() == Fault::NoResources => Err(error),
        Err(error) => Err(error.with_advice(Fault::BadAddress, no_device())),
        Ok(()) if id.context().is_null() => Err(Error::new(Fault::BadAddress, no_device())),
        Ok(()) => Ok(id),
    }
}

/// Asks sysfs: on a host that was never set up for RDMA, libibverbs prints warnings.
pub fn has_devices() -> bool {
    std::fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some())
}

/// The RDMA port that has this address, as `device:port`.
pub fn port_behind(interface: &Interface) -> Option<String> {
    let id = anchor(&has_devices().then(Channel::new)?.ok()?, interface).ok()?;
    Some(format!("{}:{}", id.device_name()?, id.port_number()))
}

impl Port {
    pub fn open(
        interface: &Interface,
        settings: &Arc<Settings>,
        reactor: &Arc<Reactor>,
        observer: Observer<AdapterEvent>,
    ) -> Result<Self> {
        if !has_devices() {
            let advice = format_args!("this host has no RDMA device; try tcp-{}", interface.name);
            return Err(Error::new(Fault::BadAddress, advice));
        }
        let channel = Channel::new()?;
        let anchor = Arc::new(anchor(&channel, interface)?);
        let device = Device::of(&anchor, reactor)?;
        let (number, is_iwarp) = (anchor.port_number(), device.is_iwarp());
        let attributes = device.attributes()?;
        let info = AdapterInfo {
            device: device.name(),
            memory_owner: device.name(),
            interface: interface.clone(),
            has_paths: !is_iwarp,
            is_slow_to_connect: true,
            address: interface.address,
            hardware_version: attributes.hw_ver,
            has_immediate: !is_iwarp,
            has_atomics: !is_iwarp && attributes.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE,
            limits: limits(&attributes, &device.port_attributes(number)?, is_iwarp),
            private_data: private_data::LIMITS,
        };
        let events = [Subject::Device, Subject::Port(number)].map(|subject| {
            let (reactor, observer) = (reactor.clone(), observer.clone());
            device.subscribe(subject, move |event| {
                let event = match (subject, event) {
                    (Subject::Device, _) => AdapterEvent::Failed,
                    (_, DeviceEvent::PortUp) => AdapterEvent::PortUp,
                    _ => AdapterEvent::PortDown,
                };
                let observer = observer.clone();
                reactor.defer(move || observer(event));
            })
        });
        let watch = reactor.watch(channel.clone(), {
            let channel = channel.clone();
            move || channel.deliver_events()
        })?;
        let core = PortCore { info, number, is_iwarp, settings: settings.clone(), channel, device };
        Ok(Self { _watch: watch, _events: events, core: Arc::new(core) })
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.core.channel.forget_handlers();
    }
}

fn limits(device: &ibv_device_attr, port: &ibv_port_attr, is_iwarp: bool) -> Limits {
    let count = |value: i32| u32::try_from(value).unwrap_or(0);
    // The handshake has one byte for each, and librdmacm gives 255 a meaning of its own.
    let reads = |value: i32| count(value).min(254);
    Limits {
        connections: count(device.max_qp),
        queue_depth: count(device.max_qp_wr),
        segments: count(device.max_sge),
        read_segments: if is_iwarp { 1 } else { count(device.max_sge) },
        reads_in: reads(device.max_qp_rd_atom),
        reads_out: reads(device.max_qp_init_rd_atom),
        message_bytes: port.max_msg_sz,
        completion_queues: count(device.max_cq),
        completion_depth: count(device.max_cqe),
        domains: count(device.max_pd),
        regions: count(device.max_mr),
        region_bytes: device.max_mr_size,
        shared_queues: count(device.max_srq),
        shared_depth: count(device.max_srq_wr),
        shared_segments: count(device.max_srq_sge),
    }
}

/// Groups of four hexadecimal digits, as `ibv_devinfo` writes a GUID.
fn grouped_hex(bytes: &[u8]) -> String {
    let groups: Vec<_> = bytes.chunks(2).map(|b| format!("{:02x}{:02x}", b[0], b[1])).collect();
    groups.join(":")
}

impl Adapter for Port {
    fn info(&self) -> &AdapterInfo {
        &self.core.info
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        let PortCore { device, number, settings, info, .. } = &*self.core;
        let guid = device.attributes().map_or(0, |device| device.node_guid);
        let mtu = device.port_attributes(*number).map_or(0, |port| 128 << port.active_mtu);
        vec![
            ("DAT_IB_PROVIDER_NAME", "CMA".to_owned()),
            ("DAT_IB_DEVICE_NAME", info.device.clone()),
            ("DAT_IB_CONNECTIVITY_MODE", "DIRECT".to_owned()),
            ("DAT_IB_RDMA_READ", "TRUE".to_owned()),
            ("DAT_IB_NODE_GUID", grouped_hex(&guid.to_ne_bytes())),
            ("DAT_IB_GID", grouped_hex(&device.gid(*number, 0).unwrap_or_default())),
            ("DAT_IB_TRANSPORT_MTU", settings.reported_mtu.min(mtu).to_string()),
            ("DAT_IB_PORT_STATUS", self.core.state().to_owned()),
            ("DAT_IB_PORT_NUMBER", number.to_string()),
        ]
    }

    fn create_domain(&self) -> Result<Arc<dyn transport::Domain>> {
        Ok(Arc::new(Domain::new(&self.core.device)?))
    }

    fn create_completion_queue(
        &self,
        depth: u32,
        wake: Wake,
        on_overflow: Observer<()>,
    ) -> Result<Arc<dyn transport::CompletionQueue>> {
        let PortCore { device, settings, .. } = &*self.core;
        let vector = device.next_vector(settings.completion_vectors);
        Ok(Arc::new(CompletionQueue::new(device, depth, vector, wake, on_overflow)?))
    }

    fn create_connection(
        &self,
        spec: ConnectionSpec<'_>,
    ) -> Result<Box<dyn transport::Connection>> {
        Ok(Box::new(Connection::new(&self.core, spec, self.core.settings.max_inline, None)?))
    }

    fn create_path(
        &self,
        spec: ConnectionSpec<'_>,
        path: PathSpec,
    ) -> Result<Box<dyn transport::Path>> {
        Ok(Box::new(Path::new(&self.core, spec, path)?))
    }

    fn listen(
        &self,
        qualifier: u64,
        on_request: Observer<Box<dyn transport::Incoming>>,
    ) -> Result<Listener> {
        let mut address = self.core.info.address;
        address.set_port(port_of(qualifier));
        let id = self.core.channel.create_id()?;
        id.on_event(move |event| {
            if let Some(id) = event.new_id
                && let Some(peer) = id.peer()
            {
                on_request(Box::new(Incoming { id, peer, request: event.parameters }));
            }
        });
        id.bind(address)?;
        id.listen()?;
        Ok(Box::new(id))
    }
}
