//! Types of the provider registry.

use super::*;

c_enum! {
    /// Whether two adapters can stand in for each other.
    pub enum DAT_HA_RELATIONSHIP {
        DAT_HA_FALSE = 0,
        DAT_HA_TRUE = 1,
        DAT_HA_UNKNOWN = 2,
        DAT_HA_CONFLICTING = 3,
        DAT_HA_EXTENSION_BASE = 4,
    }
}

/// The entry point of a provider library. It calls dat_registry_add_provider.
pub type DAT_PROVIDER_INIT_FUNC =
    Option<unsafe extern "C" fn(*const DAT_PROVIDER_INFO, *const c_char)>;

/// The counterpart of DAT_PROVIDER_INIT_FUNC.
pub type DAT_PROVIDER_FINI_FUNC = Option<unsafe extern "C" fn(*const DAT_PROVIDER_INFO)>;
