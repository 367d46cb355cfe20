//! Local memory regions (LMRs): registered memory. `lmr_context` is the lkey, and `rmr_context` the
//! rkey.

use super::{
    Result,
    abi_buffer::AbiBuffer,
    evd::Evd,
    handle::{Handle, Use, Users},
    ia::Ia,
    ia_core::{IaCore, object},
    pz::{Pz, PzRef},
};
use crate::{
    memory::Registration,
    runtime::sync,
    spec::*,
    transport::{Access, Memory},
};
use std::{
    ptr,
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
    },
    time::Duration,
};

/// How long `dat_lmr_free` waits for the completions of binds to be collected.
const COLLECT_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Lmr {
    registration: Registration,
    memory: Memory,
    origin: Origin,
    privileges: DAT_MEM_PRIV_FLAGS,
    users: Users,
    pz_ref: PzRef,
    ia: Arc<IaCore>,
}

object!(Lmr, "LMR", DAT_HANDLE_TYPE_LMR, DAT_INVALID_HANDLE_LMR);

/// How the program has named the memory. Each kind is registered alike.
pub enum Source {
    Virtual(Memory),
    Lmr(Handle<Lmr>),
    Shared(Memory, [u8; DAT_LMR_COOKIE_SIZE]),
}

/// What `dat_lmr_query` reports about the LMR's `Source`.
enum Origin {
    Virtual,
    Lmr(Handle<Lmr>),
    Shared(AbiBuffer),
}

/// Converts DAT privileges to access flags. Unknown bits are ignored, as in stock: programs pass -1
/// for every privilege.
pub fn access(privileges: DAT_MEM_PRIV_FLAGS) -> Access {
    Access {
        local_write: privileges & DAT_MEM_PRIV_LOCAL_WRITE_FLAG != 0,
        remote_read: privileges & DAT_MEM_PRIV_REMOTE_READ_FLAG != 0,
        remote_write: privileges & DAT_MEM_PRIV_REMOTE_WRITE_FLAG != 0,
        remote_atomic: privileges & DAT_IB_MEM_PRIV_REMOTE_ATOMIC != 0,
    }
}

/// Whether the kernel would register `memory`. It pins whole pages, so it accepts an empty region
/// that starts inside a page.
fn covers_a_page(memory: Memory) -> bool {
    memory.length() > 0 || !memory.address().is_multiple_of(rustix::param::page_size() as u64)
}

impl Lmr {
    pub fn create(
        ia: Handle<Ia>,
        pz: Handle<Pz>,
        source: Source,
        privileges: DAT_MEM_PRIV_FLAGS,
    ) -> Result<Handle<Self>> {
        // A source LMR is looked up first: if its handle is stale, it may name the slot that is
        // locked for the new LMR.
        let (memory, origin, owner) = match source {
            Source::Virtual(memory) => (memory, Origin::Virtual, ia),
            Source::Shared(memory, id) => {
                (memory, Origin::Shared(AbiBuffer::private_data(&id)), ia)
            }
            Source::Lmr(handle) => {
                handle.lock().map(|lmr| (lmr.memory, Origin::Lmr(handle), lmr.ia.handle.typed()))?
            }
        };
        Ia::create(ia, |ia, handle| {
            ensure!(
                owner.untyped() == ia.handle,
                DAT_INVALID_HANDLE,
                DAT_INVALID_HANDLE_LMR,
                "the LMR belongs to another IA"
            );
            let pz_ref = Pz::join(pz, ia)?;
            ensure!(covers_a_page(memory), DAT_LENGTH_ERROR, DAT_NO_SUBTYPE, "the region is empty");
            let registration = pz_ref.multi_pd.register(memory, access(privileges))?;
            pz_ref.lmrs.lock().insert(registration.local_key, handle);
            Ok(Self {
                registration,
                memory,
                origin,
                privileges,
                users: Users::default(),
                pz_ref,
                ia: ia.clone(),
            })
        })
    }

    /// Checks that an RMR in `pz_ref` may be bound to `range` with the `wanted` remote privileges.
    /// Returns the range's memory, and a reference that keeps the LMR from being freed.
    pub fn reserve_range(
        handle: Handle<Self>,
        pz_ref: &PzRef,
        range: &DAT_LMR_TRIPLET,
        wanted: DAT_MEM_PRIV_FLAGS,
    ) -> Result<(Use<Self>, Memory)> {
        let lmr = handle.lock()?;
        ensure!(
            lmr.pz_ref.pz.handle == pz_ref.pz.handle,
            DAT_PROTECTION_VIOLATION,
            DAT_NO_SUBTYPE,
            "the LMR is in another PZ than the RMR"
        );
        let reads = DAT_MEM_PRIV_LOCAL_READ_FLAG | DAT_MEM_PRIV_REMOTE_READ_FLAG;
        for (family, subtype) in [(reads, DAT_PRIVILEGES_READ), (!reads, DAT_PRIVILEGES_WRITE)] {
            ensure!(
                wanted & family == 0 || lmr.privileges & family != 0,
                DAT_PRIVILEGES_VIOLATION,
                subtype,
                "an RMR may be read or written only if its LMR may"
            );
        }
        let memory = lmr.memory.part(range.virtual_address, range.segment_length.into());
        let memory = memory.ok_or_else(|| {
            error!(DAT_INVALID_PARAMETER, DAT_INVALID_ARG3, "the range is outside the LMR")
        })?;
        Ok((lmr.users.add(handle), memory))
    }

    pub fn free(handle: Handle<Self>) -> Result<()> {
        let lmr = handle.lock()?;
        let multi_pd = lmr.pz_ref.multi_pd.clone();
        let ia = lmr.ia.clone();
        let has_rmrs = lmr.users.count() > 0;
        drop(lmr);
        multi_pd.ia_rail().place_arrived_data();
        if has_rmrs {
            collect_bind_completions(ia);
        }
        let unused = |lmr: &mut Self| {
            let users = lmr.users.count();
            ensure!(
                users == 0,
                DAT_INVALID_STATE,
                DAT_INVALID_STATE_LMR_IN_USE,
                "unbind or free the {users} RMRs on the LMR first"
            );
            Ok(())
        };
        handle.remove_if(unused).map(drop)
    }

    pub fn parameters(&self) -> DAT_LMR_PARAM {
        let address = self.memory.address() as DAT_PVOID;
        let (mem_type, virtual_address, shared_memory_id) = match &self.origin {
            Origin::Virtual => (DAT_MEM_TYPE_VIRTUAL, address, ptr::null_mut()),
            Origin::Lmr(lmr) => (DAT_MEM_TYPE_LMR, lmr.raw(), ptr::null_mut()),
            Origin::Shared(id) => (DAT_MEM_TYPE_SHARED_VIRTUAL, address, id.pointer()),
        };
        // Written through the union's largest member, so that none of it is left unset.
        let for_shared_memory = DAT_SHARED_MEMORY { virtual_address, shared_memory_id };
        DAT_LMR_PARAM {
            ia_handle: self.ia.handle.raw(),
            mem_type,
            region_desc: DAT_REGION_DESCRIPTION { for_shared_memory },
            length: self.memory.length(),
            pz_handle: self.pz_ref.pz.handle.raw(),
            mem_priv: self.privileges,
            va_type: DAT_VA_TYPE_VA,
            lmr_context: self.registration.local_key,
            rmr_context: self.registration.remote_key,
            registered_size: self.memory.length(),
            registered_address: self.memory.address(),
        }
    }
}

/// A suppressed bind keeps its RMR's range, and so the LMR, in use until its completion has been
/// polled. Another thread polls, because the caller may be inside a hook on `free`, for which a
/// thread that holds an EVD's lock is waiting.
fn collect_bind_completions(ia: Arc<IaCore>) {
    let is_done = Arc::new(AtomicBool::new(false));
    let reactor = ia.reactor.clone();
    let collect = {
        let is_done = is_done.clone();
        move || {
            for mut evd in Handle::<Evd>::all_of(&ia).into_iter().filter_map(Handle::find) {
                evd.collect();
            }
            drop(ia);
            is_done.store(true, Release);
        }
    };
    if reactor.is_this_thread() {
        reactor.offload(collect);
    } else {
        reactor.defer(collect);
    }
    // A channel would register a thread-local destructor, under a lock that `dlopen` holds.
    sync::try_for(COLLECT_TIMEOUT, || is_done.load(Acquire).then_some(()));
}

impl Drop for Lmr {
    fn drop(&mut self) {
        self.pz_ref.lmrs.lock().remove(&self.registration.local_key);
    }
}
