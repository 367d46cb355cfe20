//! Common service points (CSPs), which listen on a socket address. The port is the qualifier.

use super::{Service, ServicePoint};
use crate::{
    dat::{
        Result,
        abi_buffer::AbiBuffer,
        evd::Evd,
        handle::Handle,
        ia::Ia,
        ia_core::{IaCore, object},
    },
    spec::*,
    transport::ConnectRequest,
};
use std::{net::SocketAddr, sync::Arc};

pub struct Csp {
    service: Service,
    comm: AbiBuffer,
    address: AbiBuffer,
    ia: Arc<IaCore>,
}

object!(Csp, "CSP", DAT_HANDLE_TYPE_CSP, DAT_INVALID_HANDLE_CSP);

impl Csp {
    /// Creates a CSP. If the port of `address` is 0, a free port is chosen.
    pub fn create(
        ia: Handle<Ia>,
        comm: &DAT_COMM,
        address: SocketAddr,
        evd: Handle<Evd>,
    ) -> Result<Handle<Self>> {
        Ia::create(ia, |ia, handle| {
            let mut own = ia.adapter.info().address;
            ensure!(
                comm.domain == if own.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }
                    && matches!(comm.r#type, libc::SOCK_STREAM | libc::SOCK_SEQPACKET)
                    && matches!(comm.protocol, 0 | libc::IPPROTO_TCP),
                DAT_COMM_NOT_SUPPORTED,
                DAT_NO_SUBTYPE,
                "a CSP takes the family of the IA's address, and SOCK_STREAM"
            );
            ensure!(
                address.ip() == own.ip() || address.ip().is_unspecified(),
                DAT_INVALID_ADDRESS,
                DAT_INVALID_ADDRESS_UNSUPPORTED,
                "the IA listens at {} only",
                own.ip()
            );
            let port = Some(address.port().into()).filter(|&port| port != 0);
            let service = Service::open(ia, handle, port, evd).map_err(|cause| {
                match cause.is(DAT_CONN_QUAL_IN_USE) {
                    true => error!(DAT_PORT_IN_USE, DAT_NO_SUBTYPE, "{cause}"),
                    false => cause,
                }
            })?;
            own.set_port(service.qualifier as u16);
            Ok(Self {
                service,
                comm: AbiBuffer::comm(comm),
                address: AbiBuffer::socket_address(Some(own)),
                ia: ia.clone(),
            })
        })
    }

    pub fn parameters(&self) -> DAT_CSP_PARAM {
        DAT_CSP_PARAM {
            ia_handle: self.ia.handle.raw(),
            comm: self.comm.pointer(),
            address_ptr: self.address.pointer(),
            evd_handle: self.service.evd.handle.raw(),
        }
    }
}

impl ServicePoint for Csp {
    fn qualifier(&self) -> u64 {
        self.service.qualifier
    }

    fn on_request(&mut self, handle: Handle<Self>, request: Box<dyn ConnectRequest>) {
        self.service.deliver(&self.ia, handle.raw(), request, || Ok(None));
    }
}
