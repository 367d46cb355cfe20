//! Reserved service points (RSPs), which take one connection request, for one given EP.

use super::{Reservation, Service, ServicePoint};
use crate::{
    dat::{
        Result,
        ep::Ep,
        evd::Evd,
        handle::Handle,
        ia::Ia,
        ia_core::{IaCore, object},
    },
    spec::*,
    transport::ConnectRequest,
};
use std::sync::Arc;

pub struct Rsp {
    service: Service,
    ep: Handle<Ep>,
    /// Moves to the CR of the one request that the RSP serves.
    reservation: Option<Reservation>,
    ia: Arc<IaCore>,
}

object!(Rsp, "RSP", DAT_HANDLE_TYPE_RSP, DAT_INVALID_HANDLE_RSP);

impl Rsp {
    pub fn create(
        ia: Handle<Ia>,
        qualifier: u64,
        ep: Handle<Ep>,
        evd: Handle<Evd>,
    ) -> Result<Handle<Self>> {
        Ia::create(ia, |ia, handle| {
            let reservation = Reservation::reserve(ia, ep)?;
            let service = Service::open(ia, handle, Some(qualifier), evd)?;
            Ok(Self { service, ep, reservation: Some(reservation), ia: ia.clone() })
        })
    }

    pub fn parameters(&self) -> DAT_RSP_PARAM {
        DAT_RSP_PARAM {
            ia_handle: self.ia.handle.raw(),
            conn_qual: self.service.qualifier,
            evd_handle: self.service.evd.handle.raw(),
            ep_handle: self.ep.raw(),
        }
    }
}

impl ServicePoint for Rsp {
    fn qualifier(&self) -> u64 {
        self.service.qualifier
    }

    fn on_request(&mut self, handle: Handle<Self>, request: Box<dyn ConnectRequest>) {
        if self.reservation.is_none() {
            log::warn!("{} was rejected: the RSP has served its request", request.peer());
            return request.reject(&[]);
        }
        self.service.deliver(&self.ia, handle.raw(), request, || {
            Ok(self.reservation.take().map(Reservation::into_pending))
        });
    }
}
