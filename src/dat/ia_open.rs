//! Opening an IA, and reacting to the events of its port.

use super::{
    Result,
    ep::Ep,
    evd::Evd,
    handle::{Handle, UntypedHandle},
    ia::{Ia, Query},
    ia_core::{IaCore, IaObject, Target},
    monitor, rail_totals, registry,
};
use crate::{
    runtime::{event_fd, reactor::Lease},
    spec::*,
    transport::AdapterEvent,
};
use std::sync::Arc;

/// The async EVD of an IA that is being opened: a new one, or that of another IA.
pub enum AsyncTarget {
    New { length: DAT_COUNT },
    Shared(Handle<Evd>),
}

impl Ia {
    pub fn open(target: Target, async_target: AsyncTarget) -> Result<(Handle<Self>, Handle<Evd>)> {
        let mut async_handle = Handle::NULL;
        let handle = open(target, |ia, lease| {
            let async_evd = match async_target {
                AsyncTarget::New { length } => Evd::create_async(&ia, length)?,
                AsyncTarget::Shared(evd) => evd.lock_as(DAT_INVALID_HANDLE_EVD_ASYNC)?.share()?,
            };
            async_handle = async_evd.0;
            ia.async_evd.get_or_init(|| async_handle.untyped());
            rail_totals::include_in_summary(&ia);
            Ok(Self { _monitor: monitor::start(&ia), _async_evd: async_evd, ia, _lease: lease })
        })?;
        Ok((handle, async_handle))
    }
}

impl Query {
    pub fn open(target: Target) -> Result<Handle<Self>> {
        open(target, |ia, lease| Ok(Self { ia, _lease: lease }))
    }
}

/// Opens the adapter, and has `build` make the object that owns it.
fn open<T: IaObject>(
    target: Target,
    build: impl FnOnce(Arc<IaCore>, Arc<Lease>) -> Result<T>,
) -> Result<Handle<T>> {
    // Taken outside the new object's lock, and so dropped outside it if the open fails.
    let lease = Lease::take()?;
    // The reactor has just taken descriptors of its own.
    event_fd::check_spare_descriptors(registry::SPARE_DESCRIPTORS)?;
    Handle::create(target.provider_table, |handle| {
        let ia = IaCore::open(target, handle.untyped(), &lease, on_adapter_event)?;
        build(ia, lease.clone())
    })
}

/// A `Query` gets no events, since its handle is not that of an `Ia`.
fn on_adapter_event(handle: UntypedHandle, event: AdapterEvent) {
    let handle = handle.typed::<Ia>();
    let Some(ia) = handle.find().map(|ia| ia.ia.clone()) else { return };
    log::warn!("{}: {event:?}", ia.name);
    let report = |reason| ia.report(DAT_ASYNC_ERROR_IA_CATASTROPHIC, handle.raw(), reason);
    ia.rails.on_event(0, event);
    if event == AdapterEvent::PortUp {
        return;
    }
    // Programs give up at this event, so it is withheld while multipath connections can fail over.
    if !ia.rails.has_connections() && event != AdapterEvent::OtherPortDown {
        report(if event == AdapterEvent::Failed {
            DAT_IA_CATASTROPHIC_ERROR
        } else {
            DAT_IA_OTHER_ERROR
        });
    }
    if event == AdapterEvent::Failed {
        return break_plain_connections(&ia, |_| true);
    }
    // An idle QP never notices a dead port, so break its connection if the port stays down.
    let timeout = ia.settings.port_timeout;
    ia.reactor.defer_by(timeout, move || {
        if let Some(ia) = handle.find().map(|ia| ia.ia.clone()) {
            break_plain_connections(&ia, |ep| {
                ep.live_peer().is_some() && ep.port_down_for().is_some_and(|time| time >= timeout)
            });
        }
    });
}

fn break_plain_connections(ia: &Arc<IaCore>, is_meant: impl Fn(&Ep) -> bool) {
    for mut ep in Handle::<Ep>::all_of(ia).into_iter().filter_map(Handle::find) {
        if ep.paths().is_empty() && is_meant(&ep) {
            ep.end(DAT_CONNECTION_EVENT_BROKEN);
        }
    }
}
