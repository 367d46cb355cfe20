//! Service points, which listen for connection requests.

mod common;
mod public;
mod reservation;
mod reserved;

pub use common::Csp;
pub use public::Psp;
pub use reservation::Reservation;
pub use reserved::Rsp;

use super::{
    Result,
    cr::Cr,
    evd::{Evd, Event},
    handle::{Handle, Use},
    ia_core::{IaCore, IaObject},
};
use crate::{
    multipath::{AlternateListeners, RequestGate},
    spec::*,
    transport::{ConnectRequest, Listener},
};
use std::{
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

/// The qualifiers that `dat_psp_create_any` tries. Open MPI keeps the result in 16 bits.
const FREE_QUALIFIERS: RangeInclusive<u64> = 1024..=65535;

trait ServicePoint: IaObject {
    fn qualifier(&self) -> u64;
    fn on_request(&mut self, handle: Handle<Self>, request: Box<dyn ConnectRequest>);
}

/// The listener and the CR EVD, which every kind of service point has.
struct Service {
    _listener: Listener,
    _alternates: Option<AlternateListeners>,
    qualifier: u64,
    evd: Use<Evd>,
}

impl Service {
    /// Listens on `qualifier`, or on a free one if that is `None`.
    fn open<T: ServicePoint>(
        ia: &Arc<IaCore>,
        handle: Handle<T>,
        qualifier: Option<u64>,
        evd: Handle<Evd>,
    ) -> Result<Self> {
        let evd = Evd::subscribe(evd, DAT_EVD_CR_FLAG, DAT_INVALID_HANDLE_EVD_CR)?;
        let gate = RequestGate::new(&ia.rails, move |request| {
            if let Some(mut service_point) = handle.find() {
                service_point.on_request(handle, request);
            }
        });
        let observer = gate.observer();
        let listen = |qualifier| Ok(ia.adapter.listen(qualifier, observer.clone())?);
        let (qualifier, _listener) = match qualifier {
            Some(qualifier) => (qualifier, listen(qualifier)?),
            None => open_any(listen)?,
        };
        Ok(Self {
            _listener,
            _alternates: ia.rails.listen_on_alternates(gate, qualifier),
            qualifier,
            evd,
        })
    }

    /// Queues a CR event for the request, or rejects it if the EVD is full. As in stock, that is a
    /// consumer reject, which is the kind after which clients try again.
    fn deliver(
        &self,
        ia: &Arc<IaCore>,
        service_point: DAT_HANDLE,
        request: Box<dyn ConnectRequest>,
        reserve: impl FnOnce() -> Result<Option<Reservation>>,
    ) {
        if self.evd.handle.find().is_none_or(|evd| evd.is_full()) {
            log::warn!("{} was rejected: the CR EVD is full; make it longer", request.peer());
            Evd::report_overflow(self.evd.handle);
            return request.reject(&[]);
        }
        let host = request.peer().ip();
        let is_datagram = request.is_datagram();
        let created = Handle::create(ia.provider_table, |_| {
            let mut cr = Cr::new(ia, request);
            cr.reservation = reserve()?;
            Ok(cr)
        });
        if let Ok(cr) = created {
            let evd = self.evd.handle;
            let event = Event::Request {
                is_datagram,
                service_point: service_point as usize,
                local_address: ia.address.address(),
                qualifier: self.qualifier,
                cr: cr.untyped(),
            };
            ia.event_order.add_request(host, move || Evd::push_to(evd, event));
        }
    }
}

fn open_any(open: impl Fn(u64) -> Result<Listener>) -> Result<(u64, Listener)> {
    static TRIED: AtomicU64 = AtomicU64::new(0);
    let (first, last) = FREE_QUALIFIERS.into_inner();
    for _ in FREE_QUALIFIERS {
        let qualifier = first + TRIED.fetch_add(1, Relaxed) % (last + 1 - first);
        match open(qualifier) {
            // The socket manager maps the last qualifiers to ports that need privilege.
            Err(error) if error.is(DAT_CONN_QUAL_IN_USE) || error.is(DAT_PRIVILEGES_VIOLATION) => {}
            outcome => return outcome.map(|listener| (qualifier, listener)),
        }
    }
    Err(error!(DAT_CONN_QUAL_UNAVAILABLE, DAT_NO_SUBTYPE, "every qualifier is in use"))
}

/// Passes a request to the service point that has `qualifier`, as if it had come there.
pub fn hand_off(cr: Handle<Cr>, qualifier: u64) -> Result<()> {
    fn to<T: ServicePoint>(ia: &Arc<IaCore>, cr: Handle<Cr>, qualifier: u64) -> Option<Result<()>> {
        let (handle, mut target) = Handle::<T>::all_of(ia).into_iter().find_map(|handle| {
            Some((handle, handle.find().filter(|point| point.qualifier() == qualifier)?))
        })?;
        let request = cr.remove_if(|_| Ok(())).map(|mut cr| cr.request.take());
        Some(request.map(|request| {
            if let Some(request) = request {
                target.on_request(handle, request);
            }
        }))
    }
    let ia = cr.lock()?.ia.clone();
    [to::<Psp>, to::<Rsp>, to::<Csp>].iter().find_map(|to| to(&ia, cr, qualifier)).unwrap_or_else(
        || {
            Err(error!(
                DAT_INVALID_PARAMETER,
                DAT_INVALID_ARG2, "the IA has no service point at {qualifier}"
            ))
        },
    )
}
