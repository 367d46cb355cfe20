//! Public service points (PSPs), which take any number of connection requests on a qualifier.

use super::{Reservation, Service, ServicePoint};
use crate::{
    dat::{
        Result,
        evd::Evd,
        handle::Handle,
        ia::Ia,
        ia_core::{IaCore, object},
    },
    spec::*,
    transport::ConnectRequest,
};
use std::sync::Arc;

pub struct Psp {
    service: Service,
    flags: DAT_PSP_FLAGS,
    ia: Arc<IaCore>,
}

object!(Psp, "PSP", DAT_HANDLE_TYPE_PSP, DAT_INVALID_HANDLE_PSP);

impl Psp {
    /// Creates a PSP on `qualifier`, or on a free one if that is `None`.
    pub fn create(
        ia: Handle<Ia>,
        qualifier: Option<u64>,
        evd: Handle<Evd>,
        flags: DAT_PSP_FLAGS,
    ) -> Result<Handle<Self>> {
        Ia::create(ia, |ia, handle| {
            ensure!(
                flags <= DAT_PSP_PROVIDER_FLAG,
                DAT_INVALID_PARAMETER,
                DAT_INVALID_ARG4,
                "unknown flags {flags:#x}"
            );
            Ok(Self { service: Service::open(ia, handle, qualifier, evd)?, flags, ia: ia.clone() })
        })
    }

    pub fn parameters(&self) -> DAT_PSP_PARAM {
        DAT_PSP_PARAM {
            ia_handle: self.ia.handle.raw(),
            conn_qual: self.service.qualifier,
            evd_handle: self.service.evd.handle.raw(),
            psp_flags: self.flags,
        }
    }
}

impl ServicePoint for Psp {
    fn qualifier(&self) -> u64 {
        self.service.qualifier
    }

    fn on_request(&mut self, handle: Handle<Self>, request: Box<dyn ConnectRequest>) {
        let evd = self.service.evd.handle;
        let is_datagram = request.is_datagram();
        self.service.deliver(&self.ia, handle.raw(), request, || {
            let provides = self.flags == DAT_PSP_PROVIDER_FLAG;
            provides.then(|| Reservation::provide(&self.ia, evd, is_datagram)).transpose()
        });
    }
}
