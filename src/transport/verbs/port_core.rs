//! The state of an open port that its connections, handshakes and listeners share.

use super::device::Device;
use crate::{config::Settings, transport::AdapterInfo};
use rdma_sys::ibv_port_attr;
use std::sync::Arc;

/// The part of a `Port` that its connections hold, and that may therefore outlive it.
pub struct PortCore {
    pub info: AdapterInfo,
    pub number: u8,
    pub is_iwarp: bool,
    /// Whether the driver is Soft-iWARP.
    pub is_siw: bool,
    pub settings: Arc<Settings>,
    pub device: Arc<Device>,
}

impl PortCore {
    pub fn is_active(&self) -> bool {
        self.state() == "ACTIVE"
    }

    pub fn state(&self) -> &'static str {
        let state = self.device.port_attributes(self.number).map(|port| port.state as usize);
        let names = ["NOP", "DOWN", "INIT", "ARMED", "ACTIVE", "DEFER"];
        state.ok().and_then(|state| names.get(state).copied()).unwrap_or("UNKNOWN")
    }

    /// The port and its current state, for log and error messages.
    pub fn condition(&self) -> String {
        format!("port {} of {} is {}", self.number, self.info.device, self.state())
    }
}

/// The port's active MTU in bytes, capped by the `reported_mtu` setting.
pub fn mtu(port: &ibv_port_attr, settings: &Settings) -> u32 {
    (128 << port.active_mtu).clamp(256, 1 << settings.reported_mtu.ilog2())
}
