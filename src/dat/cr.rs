//! Connection requests (CRs) that wait for the program to accept or reject them.

use super::{
    Result,
    abi_buffer::AbiBuffer,
    count,
    ep::Ep,
    handle::Handle,
    ia_core::{IaCore, object},
    service_point::Reservation,
};
use crate::{spec::*, transport::ConnectRequest};
use std::{net::SocketAddr, ptr, sync::Arc};

pub struct Cr {
    pub(super) request: Option<Box<dyn ConnectRequest>>,
    /// The EP that the service point has set aside for this request, if any.
    pub(super) reservation: Option<Reservation>,
    pub(super) peer: SocketAddr,
    /// Moves to the EP that accepts, because programs keep reading these after `dat_cr_accept`.
    pub(super) buffers: Option<RequestBuffers>,
    private_data_size: usize,
    pub(super) ia: Arc<IaCore>,
}

pub struct RequestBuffers {
    address: AbiBuffer,
    private_data: AbiBuffer,
}

object!(Cr, "CR", DAT_HANDLE_TYPE_CR, DAT_INVALID_HANDLE_CR);

fn check_size(data: &[u8], limit: usize, argument: DAT_RETURN_SUBTYPE) -> Result<()> {
    ensure!(
        data.len() <= limit,
        DAT_INVALID_PARAMETER,
        argument,
        "this answer carries up to {limit} bytes of private data, not {}",
        data.len()
    );
    Ok(())
}

impl Cr {
    pub(super) fn new(ia: &Arc<IaCore>, request: Box<dyn ConnectRequest>) -> Self {
        Self {
            reservation: None,
            peer: request.peer(),
            buffers: Some(RequestBuffers {
                address: AbiBuffer::socket_address(Some(request.peer())),
                private_data: AbiBuffer::private_data(request.private_data()),
            }),
            private_data_size: request.private_data().len(),
            request: Some(request),
            ia: ia.clone(),
        }
    }

    pub fn parameters(&self) -> DAT_CR_PARAM {
        DAT_CR_PARAM {
            remote_ia_address_ptr: self
                .buffers
                .as_ref()
                .map_or(ptr::null_mut(), |buffers| buffers.address.pointer()),
            remote_port_qual: self.peer.port().into(),
            private_data_size: count(self.private_data_size),
            private_data: self
                .buffers
                .as_ref()
                .map_or(ptr::null_mut(), |buffers| buffers.private_data.pointer()),
            local_ep_handle: self.reservation.as_ref().map_or(Handle::NULL, Reservation::ep).raw(),
        }
    }

    /// Accepts the request and frees the CR. After an error, the CR can still be answered.
    pub fn accept(handle: Handle<Self>, ep: Option<Handle<Ep>>, private_data: &[u8]) -> Result<()> {
        let hand_over = |cr: &mut Self| {
            check_size(private_data, cr.ia.adapter.info().private_data.accept, DAT_INVALID_ARG3)?;
            let reserved = cr.reservation.as_ref().map(Reservation::ep);
            ensure!(
                reserved.is_none() || ep.is_none() || reserved == ep,
                DAT_INVALID_HANDLE,
                DAT_INVALID_HANDLE_EP,
                "the request has an EP of its own; pass none"
            );
            reserved.or(ep).unwrap_or(Handle::NULL).lock()?.accept(cr, private_data)?;
            cr.ia.counters.increment(DCNT_IA_SP_CR_ACCEPTED);
            if let Some(reservation) = cr.reservation.take() {
                reservation.fulfil();
            }
            Ok(())
        };
        handle.remove_if(hand_over).map(drop)
    }

    pub fn reject(handle: Handle<Self>, private_data: &[u8]) -> Result<()> {
        let mut cr = handle.remove_if(|cr| {
            check_size(private_data, cr.ia.adapter.info().private_data.reject, DAT_INVALID_ARG2)
        })?;
        cr.ia.counters.increment(DCNT_IA_SP_CR_REJECTED);
        if let Some(request) = cr.request.take() {
            request.reject(private_data);
        }
        Ok(())
    }
}
