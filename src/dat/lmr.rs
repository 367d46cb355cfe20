//! Local memory regions.

use super::{
    Result,
    handle::{Handle, object},
    ia::{Ia, IaCore},
    pz::{Membership, Pz},
};
use crate::{
    multipath::Registration,
    spec::*,
    transport::{Access, Memory},
};
use std::{ptr, sync::Arc};

pub struct Lmr {
    registration: Registration,
    memory: Memory,
    privileges: DAT_MEM_PRIV_FLAGS,
    membership: Membership,
    ia: Arc<IaCore>,
}

object!(Lmr, "LMR", DAT_HANDLE_TYPE_LMR, DAT_INVALID_HANDLE_LMR);

impl Lmr {
    pub fn create(
        ia: Handle<Ia>,
        pz: Handle<Pz>,
        memory: Memory,
        privileges: DAT_MEM_PRIV_FLAGS,
    ) -> Result<Handle<Self>> {
        Ia::create(ia, |ia, _| {
            let membership = Pz::join(pz, ia)?;
            ensure!(memory.length() > 0, DAT_LENGTH_ERROR, DAT_NO_SUBTYPE, "the region is empty");
            ensure!(
                privileges & !(DAT_MEM_PRIV_ALL_FLAG | DAT_IB_MEM_PRIV_REMOTE_ATOMIC) == 0,
                DAT_INVALID_PARAMETER,
                DAT_INVALID_ARG6,
                "{privileges:#x} holds an unknown privilege"
            );
            let access = Access {
                local_write: privileges & DAT_MEM_PRIV_LOCAL_WRITE_FLAG != 0,
                remote_read: privileges & DAT_MEM_PRIV_REMOTE_READ_FLAG != 0,
                remote_write: privileges & DAT_MEM_PRIV_REMOTE_WRITE_FLAG != 0,
                remote_atomic: privileges & DAT_IB_MEM_PRIV_REMOTE_ATOMIC != 0,
            };
            let registration = membership.zone.register(memory, access)?;
            Ok(Self { registration, memory, privileges, membership, ia: ia.clone() })
        })
    }

    pub fn parameters(&self) -> DAT_LMR_PARAM {
        // Written through the union's largest member, so that none of it is left unset.
        let for_shared_memory = DAT_SHARED_MEMORY {
            virtual_address: self.memory.address() as DAT_PVOID,
            shared_memory_id: ptr::null_mut(),
        };
        DAT_LMR_PARAM {
            ia_handle: self.ia.handle.raw(),
            mem_type: DAT_MEM_TYPE_VIRTUAL,
            region_desc: DAT_REGION_DESCRIPTION { for_shared_memory },
            length: self.memory.length(),
            pz_handle: self.membership.pz.handle.raw(),
            mem_priv: self.privileges,
            va_type: DAT_VA_TYPE_VA,
            lmr_context: self.registration.local_key,
            rmr_context: self.registration.remote_key,
            registered_size: self.memory.length(),
            registered_address: self.memory.address(),
        }
    }
}
