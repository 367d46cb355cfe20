//! Protection and registered memory, with one entry for each rail's device.

use crate::transport::{Access, Adapter, Domain, Memory, Region, Result};
use std::sync::Arc;

pub struct Zone {
    domains: Vec<Arc<dyn Domain>>,
}

impl Zone {
    pub fn new(home: &dyn Adapter) -> Result<Self> {
        Ok(Self { domains: vec![home.create_domain()?] })
    }

    /// The domain on the adapter's own port.
    pub fn home(&self) -> &Arc<dyn Domain> {
        &self.domains[0]
    }

    pub fn register(&self, memory: Memory, access: Access) -> Result<Registration> {
        let regions = self.domains.iter().map(|domain| domain.register(memory, access));
        Ok(Registration { regions: regions.collect::<Result<_>>()? })
    }
}

/// No rail admits access once this has been dropped.
pub struct Registration {
    regions: Vec<Box<dyn Region>>,
}

impl Registration {
    /// The region whose keys the program sees.
    pub fn home(&self) -> &dyn Region {
        &*self.regions[0]
    }
}
