//! An EP that a service point has set aside for a connection request.

use crate::{
    dat::{Result, ep::Ep, evd::Evd, handle::Handle, ia_core::IaCore},
    spec::*,
};
use std::{mem, sync::Arc};

/// Dropping this returns an RSP's EP to the unconnected state, and frees an EP that a PSP created.
pub struct Reservation {
    ep: Handle<Ep>,
    pub state: DAT_EP_STATE,
}

impl Reservation {
    pub(super) fn reserve(ia: &Arc<IaCore>, ep: Handle<Ep>) -> Result<Self> {
        let mut endpoint = ep.lock()?;
        ia.check_can_use(&*endpoint, DAT_INVALID_HANDLE_EP)?;
        endpoint.change_state(DAT_EP_STATE_UNCONNECTED, DAT_EP_STATE_RESERVED)?;
        Ok(Self { ep, state: DAT_EP_STATE_RESERVED })
    }

    pub(super) fn provide(ia: &Arc<IaCore>, evd: Handle<Evd>, is_datagram: bool) -> Result<Self> {
        Ok(Self {
            ep: Ep::provide(ia, evd, is_datagram)?,
            state: DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING,
        })
    }

    pub(super) fn into_pending(mut self) -> Self {
        self.change_state(DAT_EP_STATE_PASSIVE_CONNECTION_PENDING);
        self
    }

    pub fn ep(&self) -> Handle<Ep> {
        self.ep
    }

    fn change_state(&mut self, state: DAT_EP_STATE) {
        if let Some(mut ep) = self.ep.find() {
            ep.change_state(mem::replace(&mut self.state, state), state).ok();
        }
    }

    /// Ends the reservation and leaves the EP as it is, because the EP has accepted the request.
    pub fn fulfil(mut self) {
        self.ep = Handle::NULL;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        match self.state {
            DAT_EP_STATE_TENTATIVE_CONNECTION_PENDING => drop(self.ep.remove()),
            _ => self.change_state(DAT_EP_STATE_UNCONNECTED),
        }
    }
}
