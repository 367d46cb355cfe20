//! Interface adapters (IAs), and the creation of the objects that belong to one.
//!
//! `ia_open` and `ia_close` are separate modules, because they depend on those objects.

pub use super::ia_core::{IaCore, Target};

use super::{
    Result,
    handle::Handle,
    ia_core::{IaObject, object},
};
use crate::{
    runtime::reactor::{Lease, Watch},
    spec::*,
};
use std::sync::Arc;

pub struct Ia {
    pub(super) _monitor: Option<Watch>,
    /// Keeps the async EVD, which other IAs may share, from being freed.
    pub(super) _async_evd: Arc<dyn Send + Sync>,
    pub ia: Arc<IaCore>,
    pub(super) _lease: Arc<Lease>,
}

object!(Ia, "IA", DAT_HANDLE_TYPE_IA, DAT_INVALID_HANDLE_IA);

impl Ia {
    /// Returns the IA's shared state. The IA's lock is released again, since `dat_lmr_create` needs
    /// it and the caller may go on to call the driver.
    pub fn core(handle: Handle<Self>) -> Result<Arc<IaCore>> {
        Ok(handle.lock()?.ia.clone())
    }

    /// Creates an object that belongs to the IA.
    pub fn create<T: IaObject>(
        handle: Handle<Self>,
        build: impl FnOnce(&Arc<IaCore>, Handle<T>) -> Result<T>,
    ) -> Result<Handle<T>> {
        let ia = Self::core(handle)?;
        let _creation = ia.creations.start().ok_or_else(|| {
            error!(DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_IA, "the IA is being closed")
        })?;
        Handle::create(ia.provider_table, |object| build(&ia, object))
    }
}

/// An IA that was opened only to read its attributes.
pub struct Query {
    pub ia: Arc<IaCore>,
    pub(super) _lease: Arc<Lease>,
}

object!(Query, "query", DAT_HANDLE_TYPE_EXTENSION_BASE, DAT_INVALID_HANDLE_IA);
