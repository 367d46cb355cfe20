//! Public and reserved service points, which listen for connection requests.

use super::{
    Result,
    cr::Cr,
    ep::Ep,
    evd::{Evd, Event},
    handle::{Handle, Object, Use, object},
    ia::{Ia, IaCore},
};
use crate::{
    spec::*,
    transport::{Incoming, Listener},
};
use std::{
    mem,
    ops::RangeInclusive,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

/// Where `dat_psp_create_any` looks. Open MPI keeps the result in 16 bits.
const FREE_QUALIFIERS: RangeInclusive<u64> = 1024..=65535;

/// What both kinds have.
struct Service {
    _listener: Listener,
    qualifier: u64,
    evd: Use<Evd>,
}

impl Service {
    fn open<T: Object>(
        ia: &Arc<IaCore>,
        handle: Handle<T>,
        qualifier: u64,
        evd: Handle<Evd>,
        on_request: fn(&mut T, Handle<T>, Box<dyn Incoming>),
    ) -> Result<Self> {
        let evd = Evd::subscribe(evd, DAT_EVD_CR_FLAG, DAT_INVALID_HANDLE_EVD_CR)?;
        ensure!(
            qualifier != 0,
            DAT_INVALID_PARAMETER,
            DAT_INVALID_ARG2,
            "no peer can reach qualifier 0"
        );
        let observer = Arc::new(move |incoming| {
            if let Some(mut service_point) = handle.find() {
                on_request(&mut service_point, handle, incoming);
            }
        });
        Ok(Self { _listener: ia.adapter.listen(qualifier, observer)?, qualifier, evd })
    }

    /// Queues the request, or rejects it if the dispatcher is full. Stock's rejection looks
    /// like a program's, and that is the one after which clients try again.
    fn deliver(
        &self,
        ia: &Arc<IaCore>,
        service_point: DAT_HANDLE,
        incoming: Box<dyn Incoming>,
        reserve: impl FnOnce() -> Option<Reservation>,
    ) {
        if self.evd.handle.find().is_none_or(|evd| evd.is_full()) {
            log::warn!("{} was rejected: the CR EVD is full; make it longer", incoming.peer());
            Evd::report_overflow(self.evd.handle);
            return incoming.reject(&[]);
        }
        let created = Handle::create(|_| {
            let mut cr = Cr::new(ia, incoming);
            cr.reservation = reserve();
            Ok(cr)
        });
        if let (Ok(cr), Some(mut evd)) = (created, self.evd.handle.find()) {
            evd.push(Event::Request {
                service_point: service_point as usize,
                local_address: ia.address.address(),
                qualifier: self.qualifier,
                cr,
            });
        }
    }
}

pub struct Psp {
    service: Service,
    ia: Arc<IaCore>,
}

object!(Psp, "PSP", DAT_HANDLE_TYPE_PSP, DAT_INVALID_HANDLE_PSP);

impl Psp {
    /// With no qualifier, finds a free one.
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
            ensure!(
                flags == DAT_PSP_CONSUMER_FLAG,
                DAT_MODEL_NOT_SUPPORTED,
                DAT_NO_SUBTYPE,
                "a PSP makes no endpoints; pass DAT_PSP_CONSUMER_FLAG"
            );
            let open = |qualifier| Service::open(ia, handle, qualifier, evd, Self::on_request);
            Ok(Self { service: qualifier.map_or_else(|| open_any(open), open)?, ia: ia.clone() })
        })
    }

    fn on_request(&mut self, handle: Handle<Self>, incoming: Box<dyn Incoming>) {
        self.service.deliver(&self.ia, handle.raw(), incoming, || None);
    }

    pub fn parameters(&self) -> DAT_PSP_PARAM {
        DAT_PSP_PARAM {
            ia_handle: self.ia.handle.raw(),
            conn_qual: self.service.qualifier,
            evd_handle: self.service.evd.handle.raw(),
            psp_flags: DAT_PSP_CONSUMER_FLAG,
        }
    }
}

fn open_any(open: impl Fn(u64) -> Result<Service>) -> Result<Service> {
    static TRIED: AtomicU64 = AtomicU64::new(0);
    let (first, last) = FREE_QUALIFIERS.into_inner();
    for _ in FREE_QUALIFIERS {
        match open(first + TRIED.fetch_add(1, Relaxed) % (last + 1 - first)) {
            Err(error) if error.is(DAT_CONN_QUAL_IN_USE) => {}
            outcome => return outcome,
        }
    }
    Err(error!(DAT_CONN_QUAL_UNAVAILABLE, DAT_NO_SUBTYPE, "every qualifier is in use"))
}

/// An endpoint that is set aside. It is unconnected again when this is dropped.
pub struct Reservation {
    ep: Handle<Ep>,
    state: DAT_EP_STATE,
}

impl Reservation {
    pub fn ep(&self) -> Handle<Ep> {
        self.ep
    }

    fn shift(&mut self, state: DAT_EP_STATE) {
        if let Some(mut ep) = self.ep.find() {
            ep.shift(mem::replace(&mut self.state, state), state).ok();
        }
    }

    /// The endpoint has accepted, and its state is its own again.
    pub fn fulfil(mut self) {
        self.ep = Handle::NULL;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shift(DAT_EP_STATE_UNCONNECTED);
    }
}

pub struct Rsp {
    service: Service,
    ep: Handle<Ep>,
    /// Passes to the one request that the service point serves.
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
            let reservation = {
                let mut endpoint = ep.lock()?;
                ia.check_owns(&*endpoint, DAT_INVALID_HANDLE_EP)?;
                endpoint.shift(DAT_EP_STATE_UNCONNECTED, DAT_EP_STATE_RESERVED)?;
                Reservation { ep, state: DAT_EP_STATE_RESERVED }
            };
            let service = Service::open(ia, handle, qualifier, evd, Self::on_request)?;
            Ok(Self { service, ep, reservation: Some(reservation), ia: ia.clone() })
        })
    }

    fn on_request(&mut self, handle: Handle<Self>, incoming: Box<dyn Incoming>) {
        if self.reservation.is_none() {
            log::warn!("{} was rejected: the RSP has served its request", incoming.peer());
            return incoming.reject(&[]);
        }
        self.service.deliver(&self.ia, handle.raw(), incoming, || {
            let mut reservation = self.reservation.take()?;
            reservation.shift(DAT_EP_STATE_PASSIVE_CONNECTION_PENDING);
            Some(reservation)
        });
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
