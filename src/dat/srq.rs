//! Shared receive queues (SRQs), and their low watermarks.

use super::{
    Result, count,
    evd::Evd,
    handle::{Handle, Use, Users},
    ia::Ia,
    ia_core::{IaCore, object},
    pz::{Pz, PzRef},
    srq_cookies::{PostedReceive, SRQ_WR_ID, SrqCookies},
};
use crate::{
    multipath::SharedReceives,
    runtime::sync::Mutex,
    spec::*,
    transport::{self, Fault, Sge, SharedQueue, copy_of},
};
use slab::Slab;
use std::sync::{Arc, atomic::Ordering::Relaxed};

pub struct Srq {
    queue: Arc<dyn SharedQueue>,
    cookies: SrqCookies,
    depth: u32,
    /// The depth of the transport's SRQ, which never shrinks, and so may exceed `depth`.
    capacity: u32,
    segments: u32,
    low_watermark: DAT_COUNT,
    /// Whether the low watermark has yet to give its event.
    is_armed: bool,
    /// How often the low watermark has been set, so that a late event for an old one is ignored.
    watermark_serial: u64,
    users: Users,
    pz_ref: PzRef,
    ia: Arc<IaCore>,
}

object!(Srq, "SRQ", DAT_HANDLE_TYPE_SRQ, DAT_INVALID_HANDLE_SRQ);

/// An EP's reference to its SRQ, which keeps the SRQ from being freed.
pub struct SrqRef {
    pub srq: Use<Srq>,
    pub receives: Arc<SrqReceives>,
}

/// What the QPs of an SRQ's EPs need of it.
pub struct SrqReceives {
    pub queue: Arc<dyn SharedQueue>,
    pub cookies: SrqCookies,
}

impl SharedReceives for SrqReceives {
    fn queue(&self) -> &Arc<dyn SharedQueue> {
        &self.queue
    }

    fn post_again(&self, id: u64) -> transport::Result<()> {
        let unknown = || transport::Error::new(Fault::Internal, "the SRQ has no such receive");
        self.queue.post_receive(id, &self.cookies.segments(id).ok_or_else(unknown)?)
    }
}

fn checked_depth(ia: &IaCore, depth: DAT_COUNT, argument: DAT_RETURN_SUBTYPE) -> Result<u32> {
    let limit = ia.limits().shared_depth;
    u32::try_from(depth).ok().filter(|depth| (1..=limit).contains(depth)).ok_or_else(|| {
        error!(DAT_INVALID_PARAMETER, argument, "an SRQ holds 1 to {limit} receives, not {depth}")
    })
}

impl Srq {
    pub fn create(ia: Handle<Ia>, pz: Handle<Pz>, wanted: DAT_SRQ_ATTR) -> Result<Handle<Self>> {
        Ia::create(ia, |ia, _| {
            let pz_ref = Pz::join(pz, ia)?;
            let depth = checked_depth(ia, wanted.max_recv_dtos, DAT_INVALID_ARG3)?;
            let segments = wanted.max_recv_iov as u32;
            let limit = ia.limits().shared_segments;
            ensure!(
                segments <= limit,
                DAT_INVALID_PARAMETER,
                DAT_INVALID_ARG3,
                "max_recv_iov is 0 to {limit}, not {}",
                wanted.max_recv_iov
            );
            ia.rails.has_srq.store(true, Relaxed);
            Ok(Self {
                queue: pz_ref.multi_pd.ia_rail().create_shared_queue(depth, segments.max(1))?,
                cookies: SrqCookies(Arc::new(Mutex::new(Slab::with_capacity(depth as usize)))),
                depth,
                capacity: depth,
                segments,
                // Stock ignores this attribute, so programs leave it uninitialised.
                low_watermark: Some(wanted.low_watermark)
                    .filter(|mark| (0..depth as DAT_COUNT).contains(mark))
                    .unwrap_or(0),
                is_armed: false,
                watermark_serial: 0,
                users: Users::default(),
                pz_ref,
                ia: ia.clone(),
            })
        })
    }

    pub fn attach(handle: Handle<Self>, ia: &Arc<IaCore>) -> Result<SrqRef> {
        let srq = handle.lock()?;
        ia.check_can_use(&*srq, DAT_INVALID_HANDLE_SRQ)?;
        ia.rails.has_srq.store(true, Relaxed);
        let receives =
            Arc::new(SrqReceives { queue: srq.queue.clone(), cookies: srq.cookies.clone() });
        Ok(SrqRef { srq: srq.users.add(handle), receives })
    }

    pub fn post_receive(&mut self, segments: &[Sge], cookie: u64) -> Result<()> {
        let mut cookies = self.cookies.0.lock();
        ensure!(
            cookies.len() < self.depth as usize,
            DAT_INSUFFICIENT_RESOURCES,
            DAT_RESOURCE_MEMORY,
            "all {} receives of the SRQ are posted; dequeue completions or resize it",
            self.depth
        );
        let id = SRQ_WR_ID
            | cookies.insert(PostedReceive { cookie, segments: copy_of(segments) }) as u64;
        drop(cookies);
        Ok(self.queue.post_receive(id, segments).inspect_err(|_| {
            self.cookies.take(id);
        })?)
    }

    pub fn resize(&mut self, depth: DAT_COUNT) -> Result<()> {
        let new_depth = checked_depth(&self.ia, depth, DAT_INVALID_ARG2)?;
        let posted = self.posted();
        ensure!(
            depth >= posted && depth > self.low_watermark,
            DAT_INVALID_STATE,
            DAT_NO_SUBTYPE,
            "{depth} is too few for {posted} posted receives and a low watermark of {}",
            self.low_watermark
        );
        if new_depth > self.capacity {
            self.queue.grow(new_depth)?;
            self.capacity = new_depth;
            self.cookies.0.lock().reserve_exact((depth - posted) as usize);
            for mut evd in Handle::<Evd>::all_of(&self.ia).into_iter().filter_map(Handle::find) {
                evd.grow_cqs(0);
            }
        }
        self.depth = new_depth;
        Ok(())
    }

    pub fn set_low_watermark(handle: Handle<Self>, mark: DAT_COUNT) -> Result<()> {
        let mut srq = handle.lock()?;
        let depth = srq.depth;
        ensure!(
            mark as u32 <= depth,
            DAT_INVALID_PARAMETER,
            DAT_INVALID_ARG2,
            "a low watermark is 0 to {depth}, not {mark}"
        );
        let reactor = srq.ia.reactor.clone();
        let serial = srq.watermark_serial + 1;
        let report = move || {
            if let Some(mut srq) = handle.find()
                && srq.watermark_serial == serial
            {
                srq.report_low(handle);
            }
        };
        srq.queue.watch(mark as u32, Arc::new(move |()| reactor.defer(report)))?;
        srq.low_watermark = mark;
        srq.is_armed = true;
        srq.watermark_serial = serial;
        // The transport reports the limit only when the next message arrives, but the SRQ may be
        // below it already. Collect completions, so that the count of receives is current.
        if srq.users.count() > 0 {
            for mut evd in Handle::<Evd>::all_of(&srq.ia).into_iter().filter_map(Handle::find) {
                evd.collect_shared(&srq.cookies);
            }
        }
        if srq.posted() < mark {
            srq.report_low(handle);
        }
        Ok(())
    }

    fn report_low(&mut self, handle: Handle<Self>) {
        if std::mem::take(&mut self.is_armed) {
            self.ia.report(
                DAT_ASYNC_ERROR_PROVIDER_INTERNAL_ERROR,
                handle.raw(),
                DAT_SRQ_LOW_WATERMARK_EVENT,
            );
        }
    }

    fn posted(&self) -> DAT_COUNT {
        count(self.cookies.0.lock().len())
    }

    pub fn parameters(&self) -> DAT_SRQ_PARAM {
        DAT_SRQ_PARAM {
            ia_handle: self.ia.handle.raw(),
            srq_state: DAT_SRQ_STATE_OPERATIONAL,
            pz_handle: self.pz_ref.pz.handle.raw(),
            max_recv_dtos: count(self.depth),
            max_recv_iov: count(self.segments),
            low_watermark: self.low_watermark,
            available_dto_count: DAT_VALUE_UNKNOWN,
            outstanding_dto_count: self.posted(),
        }
    }

    pub fn free(handle: Handle<Self>) -> Result<()> {
        let unused = |srq: &mut Self| {
            let users = srq.users.count();
            ensure!(
                users == 0,
                DAT_INVALID_STATE,
                DAT_INVALID_STATE_SRQ_IN_USE,
                "free the {users} EPs on the SRQ first"
            );
            Ok(())
        };
        handle.remove_if(unused).map(drop)
    }
}
