//! The state that an IA shares with its objects. This module imports none of them.

use super::{
    Result,
    abi_buffer::AbiBuffer,
    connect_sequencer::ConnectSequencer,
    counter_table::IaCounters,
    creations::Creations,
    event_order::EventOrder,
    handle::{Object, Owner, UntypedHandle},
};
use crate::{
    config::{Api, Entry, Settings},
    multipath::Rails,
    runtime::{
        rank,
        reactor::{Lease, Reactor},
        sync::Mutex,
    },
    spec::*,
    transport::{self, Adapter, AdapterEvent, Limits, Traffic},
};
use std::sync::{Arc, OnceLock};

type NamedAttributes = Vec<(&'static str, String)>;

/// The adapter that an IA is to be opened on, and for which kind of program.
pub struct Target {
    pub entry: Entry,
    pub api: Api,
    pub provider_table: usize,
}

/// The state of an IA that all its objects share, and can use without the IA's lock.
pub struct IaCore {
    pub handle: UntypedHandle,
    pub name: String,
    pub api: Api,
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
    pub past_traffic: Mutex<rank::Leaf, Traffic>,
    pub async_evd: OnceLock<UntypedHandle>,
    /// Every set of named attributes that a query has returned, since the program may still point
    /// into any of them.
    pub named_attributes: Mutex<rank::Leaf, Vec<(NamedAttributes, AbiBuffer)>>,
    /// Each accept in progress holds a clone, so the reference count tells whether there are any.
    pub accepting: Arc<()>,
    pub(super) creations: Creations,
    pub(super) event_order: EventOrder,
}

impl Owner for IaCore {
    fn note(&self, kind: DAT_HANDLE_TYPE, is_freed: bool) {
        self.counters.note(kind, is_freed);
    }
}

/// An object that belongs to an `IaCore`, as every DAT object does.
pub trait IaObject: Object<Owner = IaCore> {}

impl<T: Object<Owner = IaCore>> IaObject for T {}

/// Implements `Object` for a type with an `ia` field, and a lock rank of the same name.
macro_rules! object {
    ($type:ident, $name:literal, $kind:expr, $invalid:expr) => {
        impl $crate::dat::handle::Object for $type {
            type Owner = $crate::dat::ia_core::IaCore;
            type Rank = $crate::runtime::rank::$type;

            const KIND: $crate::spec::DAT_HANDLE_TYPE = $kind;
            const NAME: &'static str = $name;
            const INVALID: $crate::spec::DAT_RETURN_SUBTYPE = $invalid;

            #[inline]
            fn table() -> &'static $crate::dat::handle::Table<Self> {
                static TABLE: $crate::dat::handle::Table<$type> = $crate::dat::handle::Table::new();
                &TABLE
            }

            fn ia(&self) -> &std::sync::Arc<$crate::dat::ia_core::IaCore> {
                &self.ia
            }
        }
    };
}
pub(super) use object;

impl IaCore {
    /// Opens the port. `on_event` is called with `handle` for each of the port's events.
    pub(super) fn open(
        Target { entry, api, provider_table }: Target,
        handle: UntypedHandle,
        lease: &Lease,
        on_event: fn(UntypedHandle, AdapterEvent),
    ) -> Result<Arc<Self>> {
        let settings = Arc::new(Settings::of(&entry));
        let observer = Arc::new(move |event| on_event(handle, event));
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
            api,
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
            event_order: EventOrder::default(),
            creations: Creations::default(),
        }))
    }

    pub fn limits(&self) -> &Limits {
        &self.adapter.info().limits
    }

    /// Refuses an object of another device. IAs of one name share their device, here as in stock,
    /// so programs mix their objects.
    pub fn check_can_use<T: IaObject>(&self, object: &T, subtype: u32) -> Result<()> {
        let other = object.ia();
        let own = self.adapter.info();
        let theirs = other.adapter.info();
        let is_alike = self.name == other.name
            && own.memory_owner == theirs.memory_owner
            && own.address == theirs.address;
        ensure!(is_alike, DAT_INVALID_HANDLE, subtype, "the {} belongs to {}", T::NAME, other.name);
        Ok(())
    }
}
