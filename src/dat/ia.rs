//! Interface adapters (IAs): opening and closing one, and reacting to the events of its port.

use super::{
    Result,
    abi_buffer::AbiBuffer,
    cno::Cno,
    counters::IaCounters,
    cr::Cr,
    creations::Creations,
    ep::{ConnectSequencer, Ep},
    evd::{Evd, Event},
    handle::{Handle, Object, object},
    lmr::Lmr,
    monitor,
    pz::Pz,
    registry,
    rmr::Rmr,
    service_point::{Csp, Psp, Rsp},
    srq::Srq,
};
use crate::{
    config::{Entry, Settings},
    multipath::Rails,
    runtime::{
        reactor::{Lease, Reactor, Watch},
        sync::Mutex,
    },
    spec::*,
    transport::{self, Adapter, AdapterEvent, Limits, Traffic},
};
use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

/// Returns the address of the `DAT_PROVIDER` table for an adapter's name.
pub type TableOf = fn(&str) -> usize;
type NamedAttributes = Vec<(&'static str, String)>;

/// The state of an IA that all its objects share, and can use without the IA's lock.
pub struct IaCore {
    pub handle: Handle<Ia>,
    pub name: String,
    /// The address of the `DAT_PROVIDER` table that all its handles point to.
    pub provider_table: usize,
    pub settings: Arc<Settings>,
    pub adapter: Arc<dyn Adapter>,
    pub rails: Arc<Rails>,
    pub reactor: Arc<Reactor>,
    pub connect_sequencer: ConnectSequencer,
    pub address: AbiBuffer,
    pub counters: IaCounters,
    /// The traffic of the EPs that have been freed.
    pub past_traffic: Mutex<Traffic>,
    pub async_evd: OnceLock<Handle<Evd>>,
    /// Every set of named attributes that a query has returned, since the program may still point
    /// into any of them.
    pub named_attributes: Mutex<Vec<(NamedAttributes, AbiBuffer)>>,
    /// Each accept in progress holds a clone, so the reference count tells whether there are any.
    pub accepting: Arc<()>,
    /// Counts the port's state changes, so that a timer can tell whether the port has stayed down.
    port_changes: AtomicU64,
    creations: Creations,
}

impl IaCore {
    fn open(
        entry: Entry,
        provider_table: usize,
        handle: Handle<Ia>,
        lease: &Lease,
    ) -> Result<Arc<Self>> {
        let settings = Arc::new(Settings::of(&entry));
        let observer = Arc::new(move |event| on_adapter_event(handle, event));
        let adapter = transport::open(&entry, &settings, lease.reactor(), observer)?;
        log::info!(
            "{} is {} at {}",
            entry.name,
            adapter.info().device,
            adapter.info().address.ip()
        );
        Ok(Arc::new(Self {
            handle,
            rails: Rails::new(&adapter, entry.provider, &settings, lease.reactor()),
            name: entry.name,
            provider_table,
            settings,
            address: AbiBuffer::socket_address(Some(adapter.info().address)),
            adapter,
            reactor: lease.reactor().clone(),
            connect_sequencer: ConnectSequencer::default(),
            counters: IaCounters::default(),
            past_traffic: Mutex::default(),
            async_evd: OnceLock::new(),
            named_attributes: Mutex::default(),
            accepting: Arc::default(),
            port_changes: AtomicU64::new(0),
            creations: Creations::default(),
        }))
    }

    pub fn limits(&self) -> &Limits {
        &self.adapter.info().limits
    }

    /// Queues an event on the async EVD. The caller holds no EVD's lock.
    pub fn report(&self, number: DAT_EVENT_NUMBER, subject: DAT_HANDLE, reason: u32) {
        if number < DAT_HA_DOWN_TO_1 {
            self.counters.increment(DCNT_IA_ASYNC_ERROR);
        }
        if let Some(mut evd) = self.async_evd.get().and_then(|evd| evd.find()) {
            evd.push_async(Event::Async { number, subject: subject as usize, reason });
        }
    }

    /// Refuses an object of another device. IAs of one name share their device, here as in stock,
    /// so programs mix their objects.
    pub fn check_can_use<T: Object>(&self, object: &T, subtype: u32) -> Result<()> {
        let other = object.ia();
        let own = self.adapter.info();
        let theirs = other.adapter.info();
        let is_alike =
            self.name == other.name && own.device == theirs.device && own.address == theirs.address;
        ensure!(is_alike, DAT_INVALID_HANDLE, subtype, "the {} belongs to {}", T::NAME, other.name);
        Ok(())
    }
}

fn on_adapter_event(handle: Handle<Ia>, event: AdapterEvent) {
    let Some(ia) = handle.find().map(|ia| ia.ia.clone()) else { return };
    log::warn!("{}: {event:?}", ia.name);
    let report = |reason| ia.report(DAT_ASYNC_ERROR_IA_CATASTROPHIC, handle.raw(), reason);
    ia.rails.on_event(0, event);
    let change = ia.port_changes.fetch_add(1, Relaxed) + 1;
    if event == AdapterEvent::PortUp {
        return;
    }
    // Programs give up at this event, so it is withheld while multipath connections can fail over.
    if !ia.rails.has_connections() {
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
    ia.reactor.defer_by(ia.settings.port_timeout, move || {
        let ia = handle.find().map(|ia| ia.ia.clone());
        if let Some(ia) = ia.filter(|ia| ia.port_changes.load(Relaxed) == change) {
            break_plain_connections(&ia, |ep| ep.live_peer().is_some());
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

/// An async EVD, freed with the last IA that reports to it.
pub struct AsyncEvd(pub Handle<Evd>);

impl Drop for AsyncEvd {
    fn drop(&mut self) {
        self.0.remove();
    }
}

pub struct Ia {
    _monitor: Option<Watch>,
    _async_evd: Arc<AsyncEvd>,
    pub ia: Arc<IaCore>,
    _lease: Arc<Lease>,
}

object!(Ia, "IA", DAT_HANDLE_TYPE_IA, DAT_INVALID_HANDLE_IA);

/// The async EVD of an IA that is being opened: a new one, or that of another IA.
pub enum AsyncTarget {
    New { length: DAT_COUNT },
    Shared(Handle<Evd>),
}

impl Ia {
    pub fn open(
        name: &str,
        table_of: TableOf,
        target: AsyncTarget,
    ) -> Result<(Handle<Self>, Handle<Evd>)> {
        // Taken outside the new IA's lock, and so dropped outside it if the open fails.
        let lease = Lease::take()?;
        let mut async_handle = Handle::NULL;
        let entry = registry::look_up(name)?;
        let provider_table = table_of(&entry.name);
        let handle = Handle::create(provider_table, |handle| {
            let ia = IaCore::open(entry, provider_table, handle, &lease)?;
            let async_evd = match target {
                AsyncTarget::New { length } => Evd::create_async(&ia, length)?,
                AsyncTarget::Shared(evd) => evd.lock_as(DAT_INVALID_HANDLE_EVD_ASYNC)?.share()?,
            };
            async_handle = *ia.async_evd.get_or_init(|| async_evd.0);
            Ok(Self {
                _monitor: monitor::start(&ia),
                _async_evd: async_evd,
                ia,
                _lease: lease.clone(),
            })
        })?;
        Ok((handle, async_handle))
    }

    /// Returns the IA's shared state. The IA's lock is released again, since `dat_lmr_create` needs
    /// it and the caller may go on to call the driver.
    pub fn core(handle: Handle<Self>) -> Result<Arc<IaCore>> {
        Ok(handle.lock()?.ia.clone())
    }

    /// Creates an object that belongs to the IA.
    pub fn create<T: Object>(
        handle: Handle<Self>,
        build: impl FnOnce(&Arc<IaCore>, Handle<T>) -> Result<T>,
    ) -> Result<Handle<T>> {
        let ia = Self::core(handle)?;
        let _creation = ia.creations.start().ok_or_else(|| {
            error!(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_IA, "the IA is being closed")
        })?;
        Handle::create(ia.provider_table, |object| build(&ia, object))
    }

    pub fn close(handle: Handle<Self>, is_graceful: bool) -> Result<()> {
        let core = Self::core(handle)?;
        if is_graceful {
            core.creations.close_if(|| check_unused(&core))?;
        } else {
            core.creations.close();
        }
        // The core must be gone before the reactor's lease, which the IA drops last.
        drop(core);
        let closed = handle.remove_if(|_| Ok(()))?;
        let ia = &closed.ia;
        remove_all::<Psp>(ia);
        remove_all::<Rsp>(ia);
        remove_all::<Csp>(ia);
        remove_all::<Cr>(ia);
        remove_all::<Ep>(ia);
        remove_all::<Rmr>(ia);
        remove_all::<Srq>(ia);
        remove_all::<Lmr>(ia);
        remove_all::<Pz>(ia);
        for evd in program_evds(ia) {
            evd.remove();
        }
        remove_all::<Cno>(ia);
        Ok(())
    }
}

fn remove_all<T: Object>(ia: &Arc<IaCore>) {
    for object in Handle::<T>::all_of(ia) {
        object.remove();
    }
}

fn program_evds(ia: &Arc<IaCore>) -> impl Iterator<Item = Handle<Evd>> {
    Handle::<Evd>::all_of(ia).into_iter().filter(|evd| evd.find().is_some_and(|e| !e.is_async()))
}

fn check_unused(ia: &Arc<IaCore>) -> Result<()> {
    fn count<T: Object>(ia: &Arc<IaCore>) -> (usize, &'static str) {
        (Handle::<T>::all_of(ia).len(), T::NAME)
    }
    let evds = (program_evds(ia).count(), Evd::NAME);
    let kinds = [
        count::<Ep>,
        count::<Psp>,
        count::<Rsp>,
        count::<Csp>,
        count::<Srq>,
        count::<Rmr>,
        count::<Lmr>,
        count::<Pz>,
    ];
    for (left, kind) in kinds.into_iter().map(|count| count(ia)).chain([evds, count::<Cno>(ia)]) {
        ensure!(
            left == 0,
            DAT_INVALID_STATE,
            DAT_INVALID_STATE_IA_IN_USE,
            "{left} {kind}(s) remain; free them, or close with DAT_CLOSE_ABRUPT_FLAG"
        );
    }
    Ok(())
}

/// An IA that was opened only to read its attributes.
pub struct Query {
    pub ia: Arc<IaCore>,
    _lease: Arc<Lease>,
}

object!(Query, "query", DAT_HANDLE_TYPE_EXTENSION_BASE, DAT_INVALID_HANDLE_IA);

impl Query {
    pub fn open(name: &str, table_of: TableOf) -> Result<Handle<Self>> {
        let lease = Lease::take()?;
        let entry = registry::look_up(name)?;
        let provider_table = table_of(&entry.name);
        let ia = IaCore::open(entry, provider_table, Handle::NULL, &lease)?;
        Handle::create(provider_table, |_| Ok(Self { ia, _lease: lease.clone() }))
    }
}
