//! The `dat_srq_*` exports, for shared receive queues (SRQs).

use super::{
    arguments::{self, context_bits, input, output, query},
    call,
    foreign::forward,
};
use crate::{
    dat::{ep::Ep, handle::Handle, srq::Srq},
    spec::*,
};

/// The SRQ that `handle` names, or the SRQ of the EP that it names. Stock uDAPL puts the SRQ in a
/// receive completion's `ep_handle`, and programs pass that to `dat_srq_*`. Our completions hold
/// the EP there, so an EP must be accepted too.
fn named_by(handle: DAT_HANDLE) -> Handle<Srq> {
    Handle::<Ep>::from_raw(handle)
        .find()
        .and_then(|ep| ep.srq())
        .unwrap_or(Handle::from_raw(handle))
}

/// Creates an SRQ, from which several EPs take their receives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_srq_create(
    ia: DAT_IA_HANDLE,
    pz: DAT_PZ_HANDLE,
    attr: *mut DAT_SRQ_ATTR,
    srq: *mut DAT_SRQ_HANDLE,
) -> DAT_RETURN {
    forward!(srq_create_func(ia, pz, attr, srq));
    call("dat_srq_create", || {
        // SAFETY: `attr` is null or readable.
        let wanted = *unsafe { input(attr, DAT_INVALID_ARG3) }?;
        // SAFETY: `srq` is null or writable.
        let srq = unsafe { output(srq, DAT_INVALID_ARG4) }?;
        srq.write(Srq::create(Handle::from_raw(ia), Handle::from_raw(pz), wanted)?.raw());
        Ok(())
    })
}

/// Posts a receive to an SRQ. Its completion names the EP that consumed it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_srq_post_recv(
    srq: DAT_SRQ_HANDLE,
    count: DAT_COUNT,
    local: *mut DAT_LMR_TRIPLET,
    cookie: DAT_DTO_COOKIE,
) -> DAT_RETURN {
    forward!(srq_post_recv_func(srq, count, local, cookie));
    call("dat_srq_post_recv", || {
        let mut srq = named_by(srq).lock()?;
        // SAFETY: `local` is null or holds `count` triplets, whose memory stays valid until the
        // operation completes.
        let segments = unsafe { arguments::segments(count, local) }?;
        srq.post_receive(segments, context_bits(cookie))
    })
}

/// Describes an SRQ. Every field is filled, whatever the mask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_srq_query(
    srq: DAT_SRQ_HANDLE,
    mask: DAT_SRQ_PARAM_MASK,
    param: *mut DAT_SRQ_PARAM,
) -> DAT_RETURN {
    forward!(srq_query_func(srq, mask, param));
    call("dat_srq_query", || {
        let srq = named_by(srq).raw();
        // SAFETY: `param` is null or writable.
        unsafe { query(srq, param, |srq: &mut Srq| srq.parameters()) }
    })
}

/// Changes how many receives an SRQ can hold, and keeps those that are posted.
#[unsafe(no_mangle)]
pub extern "C" fn dat_srq_resize(srq: DAT_SRQ_HANDLE, max_recv_dtos: DAT_COUNT) -> DAT_RETURN {
    forward!(srq_resize_func(srq, max_recv_dtos));
    call("dat_srq_resize", || named_by(srq).lock()?.resize(max_recv_dtos))
}

/// Asks for one event on the async EVD when the SRQ has fewer than `low_watermark` receives left.
/// The event's reason is DAT_SRQ_LOW_WATERMARK_EVENT.
#[unsafe(no_mangle)]
pub extern "C" fn dat_srq_set_lw(srq: DAT_SRQ_HANDLE, low_watermark: DAT_COUNT) -> DAT_RETURN {
    forward!(srq_set_lw_func(srq, low_watermark));
    call("dat_srq_set_lw", || Srq::set_low_watermark(Handle::from_raw(srq), low_watermark))
}

/// Frees an SRQ that no EP uses. Its posted receives are dropped without completions.
#[unsafe(no_mangle)]
pub extern "C" fn dat_srq_free(srq: DAT_SRQ_HANDLE) -> DAT_RETURN {
    forward!(srq_free_func(srq));
    call("dat_srq_free", || Srq::free(Handle::from_raw(srq)))
}
