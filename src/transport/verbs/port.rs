//! The verbs implementation of `Adapter`: one open port of an RDMA device, which creates PDs, CQs,
//! QPs and listeners.

use super::{
    cma::{self, Channel},
    completion_queue::CompletionQueue,
    connection::Connection,
    datagram::Datagrams,
    device::{Device, DeviceEvent, Subject, Subscription},
    domain::Domain,
    has_devices,
    inventory::missing_device_file,
    last_wqe,
    manager::Manager,
    path::Path,
    port_core::{PortCore, mtu},
    psn_test,
    scm::{self, Addressing},
    send_queue_sizes::SendQueueSizes,
    window,
};
use crate::{
    config::Settings,
    runtime::reactor::{Reactor, Watch},
    transport::{
        self, Adapter, AdapterEvent, AdapterInfo, ConnectionSpec, Error, Fault, Limits, Link,
        Listener, Observer, PathSpec, PortName, QueueSize, Result, Wake,
        netdev::{self, Interface},
    },
};
use rdma_sys::*;
use std::sync::Arc;

/// The `vendor_id` of Soft-iWARP, whose devices can have any name.
const SIW_VENDOR_ID: u32 = 0x626d74;

pub struct Port {
    _watch: Option<Watch>,
    _events: Vec<Subscription>,
    _anchor: Option<cma::Anchor>,
    manager: Manager,
    send_queue_sizes: SendQueueSizes,
    core: Arc<PortCore>,
}

impl Port {
    pub fn open(
        interface: &Interface,
        settings: &Arc<Settings>,
        reactor: &Arc<Reactor>,
        observer: Observer<AdapterEvent>,
    ) -> Result<Self> {
        // Fail early if file descriptors are short. librdmacm and this library each open the
        // device, and libibverbs needs further descriptors to read sysfs meanwhile.
        crate::runtime::event_fd::check_spare_descriptors(8)?;
        if !has_devices() {
            let advice = format_args!("this host has no RDMA device; try tcp-{}", interface.name);
            return Err(Error::new(Fault::BadAddress, advice));
        }
        if let Some(file) = missing_device_file(interface) {
            let advice =
                format_args!("{} is missing; in a container, pass that device in", file.display());
            return Err(Error::new(Fault::BadAddress, advice));
        }
        let mut anchor = None;
        let (device, number, manager) = match &interface.serves {
            Some(port) => {
                let device = Device::named(&port.device, reactor)?;
                let addressing = Arc::new(Addressing::new(
                    &device,
                    port.number,
                    interface.address.ip(),
                    settings,
                )?);
                (device, port.number, Manager::Sockets(addressing))
            }
            None => {
                let channel = Channel::new()?;
                let (bound, port) = cma::anchor(&channel, interface)?;
                anchor = Some(bound);
                (Device::named(&port.device, reactor)?, port.number, Manager::RdmaCm(channel))
            }
        };
        let is_iwarp = device.is_iwarp();
        let has_sockets = interface.serves.is_some();
        if is_iwarp && has_sockets {
            let why = "iWARP needs rdma_cm; use a libdaplofa line, or ofa-v2-<netdev>";
            return Err(Error::new(Fault::BadAddress, why));
        }
        let attributes = device.attributes()?;
        let of_port = device.port_attributes(number)?;
        let has = |flags: ibv_device_cap_flags| attributes.device_cap_flags & flags.0 != 0;
        let has_windows = has(ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2A
            | ibv_device_cap_flags::IBV_DEVICE_MEM_WINDOW_TYPE_2B)
            && window::is_supported(&device);
        let info = AdapterInfo {
            device: device.name(),
            memory_owner: format!("{} {}", device.name(), device.serial),
            interface: interface.clone(),
            rail_names: interface.rail_names(Some(&PortName { device: device.name(), number })),
            has_paths: !is_iwarp,
            is_slow_to_connect: true,
            address: interface.address,
            hardware_version: attributes.hw_ver,
            has_immediate: !is_iwarp,
            has_atomics: !is_iwarp && attributes.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE,
            has_windows,
            can_invalidate: has_windows || has(ibv_device_cap_flags::IBV_DEVICE_MEM_MGT_EXTENSIONS),
            datagram_bytes: has_sockets.then(|| mtu(&of_port, settings)),
            limits: limits(&attributes, &of_port, is_iwarp),
            private_data: match (has_sockets, settings.long_private_data) {
                (true, false) => scm::LIMITS,
                (true, true) => scm::LONG_LIMITS,
                (false, false) => cma::LIMITS,
                (false, true) => cma::LONG_LIMITS,
            },
        };
        // rdma_cm makes each connection on the port that has the address just then, which under a
        // bond may be any port of the device.
        let ports = (1..=attributes.phys_port_cnt).filter(|&port| !has_sockets || port == number);
        let subscribe = |subject| {
            let reactor = reactor.clone();
            let observer = observer.clone();
            device.subscribe(subject, move |event| {
                let event = match (subject, event) {
                    (Subject::Device, _) => AdapterEvent::Failed,
                    (_, DeviceEvent::PortUp) => AdapterEvent::PortUp,
                    _ if subject == Subject::Port(number) => AdapterEvent::PortDown,
                    _ => AdapterEvent::OtherPortDown,
                };
                let observer = observer.clone();
                reactor.defer(move || observer(event));
            })
        };
        let events = ports.map(Subject::Port).chain([Subject::Device]).map(subscribe).collect();
        let watch = match &manager {
            Manager::RdmaCm(channel) => {
                let events = channel.clone();
                Some(reactor.watch(channel.clone(), move || events.deliver_events())?)
            }
            Manager::Sockets(_) => None,
        };
        let send_queue_sizes =
            SendQueueSizes::new(&device, info.limits.queue_depth, settings.max_inline);
        let is_siw = attributes.vendor_id == SIW_VENDOR_ID;
        let core = PortCore { info, number, is_iwarp, is_siw, settings: settings.clone(), device };
        Ok(Self {
            _watch: watch,
            _events: events,
            _anchor: anchor,
            manager,
            send_queue_sizes,
            core: Arc::new(core),
        })
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        if let Manager::RdmaCm(channel) = &self.manager {
            channel.forget_handlers();
        }
    }
}

fn limits(device: &ibv_device_attr, port: &ibv_port_attr, is_iwarp: bool) -> Limits {
    let count = |value: i32| u32::try_from(value).unwrap_or(0);
    // The CM messages have one byte each for responder resources and initiator depth, and to
    // librdmacm 255 means "the device's maximum".
    let reads = |value: i32| count(value).min(254);
    Limits {
        connections: count(device.max_qp),
        queue_depth: count(device.max_qp_wr),
        segments: count(device.max_sge),
        read_segments: match count(device.max_sge_rd) {
            _ if is_iwarp => 1,
            // Some drivers leave the field unset.
            0 => count(device.max_sge),
            segments => segments,
        },
        responder_resources: reads(device.max_qp_rd_atom),
        initiator_depth: reads(device.max_qp_init_rd_atom),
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

/// Formats a GUID or GID in groups of four hexadecimal digits, as `ibv_devinfo` does.
fn grouped_hex(bytes: &[u8]) -> String {
    let groups: Vec<_> = bytes.chunks(2).map(|b| format!("{:02x}{:02x}", b[0], b[1])).collect();
    groups.join(":")
}

impl Adapter for Port {
    fn info(&self) -> &AdapterInfo {
        &self.core.info
    }

    fn condition(&self) -> String {
        self.core.condition()
    }

    fn has_failed(&self) -> bool {
        self.core.device.has_failed()
    }

    fn link(&self) -> Link {
        let PortCore { info, number, .. } = &*self.core;
        let port = PortName { device: info.device.clone(), number: *number };
        // A port's state follows that of its netdev only after a delay.
        let has_carrier =
            info.interface.serves.is_some() || netdev::is_running(&info.interface.name);
        Link {
            is_running: has_carrier && self.core.is_active(),
            megabits: port.details().megabits(),
        }
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        let PortCore { device, number, settings, info, .. } = &*self.core;
        let guid = device.attributes().map_or(0, |device| device.node_guid);
        let mtu = device.port_attributes(*number).map_or(0, |port| mtu(&port, settings));
        let manager = if info.interface.serves.is_some() { "SCM" } else { "CMA" };
        let reports_rq_psn = psn_test::finish(device);
        vec![
            ("DAT_IB_PROVIDER_NAME", manager.to_owned()),
            ("DAT_IB_DEVICE_NAME", info.device.clone()),
            ("DAT_IB_CONNECTIVITY_MODE", "DIRECT".to_owned()),
            ("DAT_IB_RDMA_READ", "TRUE".to_owned()),
            ("DAT_IB_NODE_GUID", grouped_hex(&guid.to_ne_bytes())),
            (
                "DAT_IB_GID",
                grouped_hex(
                    &device.gid(*number, settings.gid_index.unwrap_or(0) as u8).unwrap_or_default(),
                ),
            ),
            ("DAT_IB_TRANSPORT_MTU", mtu.to_string()),
            ("DAT_IB_PORT_STATUS", self.core.state().to_owned()),
            ("DAT_IB_PORT_NUMBER", number.to_string()),
            (
                "DATRAIL_EXACT_FAILOVER",
                reports_rq_psn.map_or("UNKNOWN", |it| if it { "TRUE" } else { "FALSE" }).to_owned(),
            ),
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
        // Soft-iWARP raises no event for a receive on a CQ that is armed for solicited ones only.
        let wake = if self.core.is_siw { Wake::Any } else { wake };
        Ok(Arc::new(CompletionQueue::new(device, depth, vector, wake, on_overflow)?))
    }

    fn choose_send_queue(&self, preferred: &[QueueSize], least: QueueSize) -> Result<QueueSize> {
        self.send_queue_sizes.choose(preferred, least)
    }

    fn create_connection(
        &self,
        spec: ConnectionSpec<'_>,
    ) -> Result<Box<dyn transport::Connection>> {
        Ok(Box::new(Connection::new(
            &self.core,
            &self.manager,
            spec,
            self.core.settings.max_inline,
            None,
        )?))
    }

    fn create_path(
        &self,
        spec: ConnectionSpec<'_>,
        path: PathSpec,
    ) -> Result<Box<dyn transport::Path>> {
        Ok(Box::new(Path::new(&self.core, &self.manager, spec, path)?))
    }

    fn has_paths_on_srqs(&self) -> bool {
        last_wqe::is_reported(&self.core.device, self.core.number)
    }

    fn create_datagrams(&self, spec: ConnectionSpec<'_>) -> Result<Box<dyn transport::Connection>> {
        match &self.manager {
            Manager::Sockets(addressing) => {
                Ok(Box::new(Datagrams::new(&self.core, addressing, spec)?))
            }
            Manager::RdmaCm(_) => Err(Error::unsupported("datagrams")),
        }
    }

    fn listen(
        &self,
        qualifier: u64,
        on_request: Observer<Box<dyn transport::ConnectRequest>>,
    ) -> Result<Listener> {
        match &self.manager {
            Manager::RdmaCm(channel) => {
                cma::listen(channel, self.core.info.address, qualifier, on_request)
            }
            Manager::Sockets(_) => scm::listen(&self.core, qualifier, on_request),
        }
    }
}
