//! Builds the `DAT_PROVIDER` tables that the first word of each handle points to. Intel MPI calls
//! the library through these tables instead of through its exports.

use super::{
    arguments::{self, output},
    cno::*,
    handle::*,
    rmr::*,
    srq::*,
    *,
};
use crate::{
    dat::{handle::Handle, ia::Ia, registry},
    runtime::{fork::PerProcess, rank, sync::Mutex},
};
use std::{
    collections::BTreeMap,
    ffi::{CString, c_char},
    ptr,
};

unsafe extern "C" {
    /// In `extension_op.c`, since stable Rust cannot read a `va_list`.
    fn datrail_extension_entry(
        handle: DAT_HANDLE,
        op: DAT_EXTENDED_OP,
        args: va_list,
    ) -> DAT_RETURN;
}

/// The address of the table for the IA with this name. A table is never freed, because stale
/// handles still point to it.
pub fn address_for(name: &str, caller: Caller) -> usize {
    type Addresses = BTreeMap<(String, Api), usize>;
    static TABLES: PerProcess<Mutex<rank::Leaf, Addresses>> = PerProcess::new();
    *TABLES.get().lock().entry((name.to_owned(), caller.api())).or_insert_with(|| {
        let device_name = CString::new(name).unwrap_or_default().into_raw();
        match caller {
            Caller::Dat1(template) => {
                let mut table = Box::new(*template);
                table[0] = device_name.cast_const().cast();
                Box::into_raw(table).expose_provenance()
            }
            _ => Box::into_raw(Box::new(table(device_name))).expose_provenance(),
        }
    })
}

/// The table's `ia_open_func`, which does what the macro `dat_ia_open` does.
unsafe extern "C" fn ia_open(
    name: DAT_NAME_PTR,
    async_evd_qlen: DAT_COUNT,
    async_evd: *mut DAT_EVD_HANDLE,
    ia: *mut DAT_IA_HANDLE,
) -> DAT_RETURN {
    // SAFETY: `name` is null or a C string, and `async_evd` and `ia` are each null or writable.
    unsafe { dat_ia_openv(name, async_evd_qlen, async_evd, ia, 2, 0, DAT_FALSE) }
}

/// Returns whether `ia` and the IA called `name` are rails of each other.
unsafe extern "C" fn ia_ha_related(
    ia: DAT_IA_HANDLE,
    name: DAT_NAME_PTR,
    is_related: *mut DAT_BOOLEAN,
) -> DAT_RETURN {
    call("DAT_IA_HA_RELATED", || {
        let ia = Ia::core(Handle::from_raw(ia))?;
        // SAFETY: `name` is null or a C string.
        let name = unsafe { arguments::name(name, DAT_INVALID_ARG2) }?;
        // SAFETY: `is_related` is null or writable.
        let is_related = unsafe { output(is_related, DAT_INVALID_ARG3) }?;
        is_related.write((registry::relationship(&ia.name, &name, ia.api)? == DAT_HA_TRUE).into());
        Ok(())
    })
}

pub const fn table(device_name: *const c_char) -> DAT_PROVIDER {
    DAT_PROVIDER {
        device_name,
        extension: ptr::null_mut(),
        ia_open_func: Some(ia_open),
        ia_query_func: Some(dat_ia_query),
        ia_close_func: Some(dat_ia_close),
        set_consumer_context_func: Some(dat_set_consumer_context),
        get_consumer_context_func: Some(dat_get_consumer_context),
        get_handle_type_func: Some(dat_get_handle_type),
        cno_create_func: Some(dat_cno_create),
        cno_modify_agent_func: Some(dat_cno_modify_agent),
        cno_query_func: Some(dat_cno_query),
        cno_free_func: Some(dat_cno_free),
        cno_wait_func: Some(dat_cno_wait),
        cr_query_func: Some(dat_cr_query),
        cr_accept_func: Some(dat_cr_accept),
        cr_reject_func: Some(dat_cr_reject),
        cr_handoff_func: Some(dat_cr_handoff),
        evd_create_func: Some(dat_evd_create),
        evd_query_func: Some(dat_evd_query),
        evd_modify_cno_func: Some(dat_evd_modify_cno),
        evd_enable_func: Some(dat_evd_enable),
        evd_disable_func: Some(dat_evd_disable),
        evd_wait_func: Some(dat_evd_wait),
        evd_resize_func: Some(dat_evd_resize),
        evd_post_se_func: Some(dat_evd_post_se),
        evd_dequeue_func: Some(dat_evd_dequeue),
        evd_free_func: Some(dat_evd_free),
        ep_create_func: Some(dat_ep_create),
        ep_query_func: Some(dat_ep_query),
        ep_modify_func: Some(dat_ep_modify),
        ep_connect_func: Some(dat_ep_connect),
        ep_dup_connect_func: Some(dat_ep_dup_connect),
        ep_disconnect_func: Some(dat_ep_disconnect),
        ep_post_send_func: Some(dat_ep_post_send),
        ep_post_recv_func: Some(dat_ep_post_recv),
        ep_post_rdma_read_func: Some(dat_ep_post_rdma_read),
        ep_post_rdma_write_func: Some(dat_ep_post_rdma_write),
        ep_get_status_func: Some(dat_ep_get_status),
        ep_free_func: Some(dat_ep_free),
        lmr_create_func: Some(dat_lmr_create),
        lmr_query_func: Some(dat_lmr_query),
        lmr_free_func: Some(dat_lmr_free),
        rmr_create_func: Some(dat_rmr_create),
        rmr_query_func: Some(dat_rmr_query),
        rmr_bind_func: Some(dat_rmr_bind),
        rmr_free_func: Some(dat_rmr_free),
        psp_create_func: Some(dat_psp_create),
        psp_query_func: Some(dat_psp_query),
        psp_free_func: Some(dat_psp_free),
        rsp_create_func: Some(dat_rsp_create),
        rsp_query_func: Some(dat_rsp_query),
        rsp_free_func: Some(dat_rsp_free),
        pz_create_func: Some(dat_pz_create),
        pz_query_func: Some(dat_pz_query),
        pz_free_func: Some(dat_pz_free),
        psp_create_any_func: Some(dat_psp_create_any),
        ep_reset_func: Some(dat_ep_reset),
        evd_set_unwaitable_func: Some(dat_evd_set_unwaitable),
        evd_clear_unwaitable_func: Some(dat_evd_clear_unwaitable),
        lmr_sync_rdma_read_func: Some(dat_lmr_sync_rdma_read),
        lmr_sync_rdma_write_func: Some(dat_lmr_sync_rdma_write),
        ep_create_with_srq_func: Some(dat_ep_create_with_srq),
        ep_recv_query_func: Some(dat_ep_recv_query),
        ep_set_watermark_func: Some(dat_ep_set_watermark),
        srq_create_func: Some(dat_srq_create),
        srq_free_func: Some(dat_srq_free),
        srq_post_recv_func: Some(dat_srq_post_recv),
        srq_query_func: Some(dat_srq_query),
        srq_resize_func: Some(dat_srq_resize),
        srq_set_lw_func: Some(dat_srq_set_lw),
        csp_create_func: Some(dat_csp_create),
        csp_query_func: Some(dat_csp_query),
        csp_free_func: Some(dat_csp_free),
        ep_common_connect_func: Some(dat_ep_common_connect),
        rmr_create_for_ep_func: Some(dat_rmr_create_for_ep),
        ep_post_send_with_invalidate_func: Some(dat_ep_post_send_with_invalidate),
        ep_post_rdma_read_to_rmr_func: Some(dat_ep_post_rdma_read_to_rmr),
        cno_fd_create_func: Some(dat_cno_fd_create),
        cno_trigger_func: Some(dat_cno_trigger),
        ia_ha_related_func: Some(ia_ha_related),
        handle_extendedop_func: Some(datrail_extension_entry),
    }
}
