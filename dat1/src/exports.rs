//! The exports that take a handle, and the provider table that holds them. Intel MPI calls through that
//! table, which the first word of each handle points to.

use super::{DAT2, codes, dat2, ep, events, ia, memory, posts, registry};
use datrail_spec::{private::Dat1Table, *};
use std::{ptr, sync::atomic::Ordering::Relaxed};

/// Defines each export, and its member of the table, from a row: the ABI, the two names, the
/// arguments, and the function that converts them. Without such a function, libdat2 gets them
/// unchanged. A handle of a foreign 1.2 provider goes to that provider, and nothing is converted.
/// `then` names the function with which libdat2 learns of that provider's success.
///
/// The two waits are cancellation points, so they are "C-unwind", and no frame has anything to drop.
macro_rules! exports {
    ($(
        $abi:literal $name:ident, $member:ident($handle:ident: $kind:ty $(, $argument:ident: $type:ty)*)
        $(then $report:ident)? $(=> $convert:path)?;
    )*) => {
        /// 1.2's `DAT_PROVIDER`.
        #[repr(C)]
        pub struct Provider {
            device_name: usize,
            extension: usize,
            ia_open_func: DAT_IA_OPEN_FUNC,
            $($member: Option<unsafe extern $abi fn($kind $(, $type)*) -> DAT_RETURN>,)*
        }

        /// libdat2 copies this for each adapter, and fills in the name.
        static TABLE: Provider = Provider {
            device_name: 0,
            extension: 0,
            ia_open_func: Some(registry::ia_open),
            $($member: Some($name),)*
        };

        $(
            #[unsafe(no_mangle)]
            unsafe extern $abi fn $name($handle: $kind $(, $argument: $type)*) -> DAT_RETURN {
                #[inline(always)]
                unsafe extern $abi fn own($handle: $kind $(, $argument: $type)*) -> DAT_RETURN {
                    // SAFETY: the arguments are the export's.
                    codes::to_dat1(unsafe { call!($member($handle $(, $argument)*) $($convert)?) })
                }

                #[cold]
                #[inline(never)]
                unsafe extern $abi fn any($handle: $kind $(, $argument: $type)*) -> DAT_RETURN {
                    // SAFETY: a table stays valid while it is registered, and DAT requires the same
                    // of the arguments for a provider's function as for the export.
                    unsafe {
                        let table = (DAT2.foreign_table)($handle);
                        let Some(foreign) = table.cast::<Provider>().as_ref() else {
                            return own($handle $(, $argument)*);
                        };
                        let Some(theirs) = foreign.$member else { return dat1::DAT_NOT_IMPLEMENTED };
                        let code = theirs($handle $(, $argument)*);
                        $(if code == DAT_SUCCESS {
                            (DAT2.$report)(table);
                        })?
                        code
                    }
                }

                let has_foreign = DAT2.has_foreign_providers.load(Relaxed);
                // SAFETY: the arguments are the export's.
                unsafe {
                    match has_foreign {
                        false => own($handle $(, $argument)*),
                        true => any($handle $(, $argument)*),
                    }
                }
            }
        )*
    };
}

macro_rules! call {
    ($member:ident $arguments:tt) => { dat2!($member $arguments) };
    ($member:ident $arguments:tt $convert:path) => { $convert $arguments };
}

/// The provider table, as libdat2 takes it.
pub fn table() -> &'static Dat1Table {
    const { assert!(size_of::<Provider>() == size_of::<Dat1Table>()) };
    // SAFETY: the two have one size, and each member of `Provider` is a word.
    unsafe { &*ptr::from_ref(&TABLE).cast() }
}

unsafe fn reject(cr: DAT_CR_HANDLE) -> DAT_RETURN {
    // SAFETY: there is no private data.
    unsafe { dat2!(cr_reject_func(cr, 0, ptr::null_mut())) }
}

exports! {
    "C" dat_ia_query, ia_query_func(
        ia: DAT_IA_HANDLE, async_evd: *mut DAT_EVD_HANDLE, ia_mask: DAT_IA_ATTR_MASK,
        ia_attr: *mut dat1::DAT_IA_ATTR, provider_mask: DAT_PROVIDER_ATTR_MASK,
        provider_attr: *mut dat1::DAT_PROVIDER_ATTR
    ) => ia::query;
    "C" dat_ia_close, ia_close_func(ia: DAT_IA_HANDLE, flags: DAT_CLOSE_FLAGS)
        then foreign_ia_closed;
    "C" dat_set_consumer_context, set_consumer_context_func(
        handle: DAT_HANDLE, context: DAT_CONTEXT
    );
    "C" dat_get_consumer_context, get_consumer_context_func(
        handle: DAT_HANDLE, context: *mut DAT_CONTEXT
    );
    "C" dat_get_handle_type, get_handle_type_func(handle: DAT_HANDLE, kind: *mut DAT_HANDLE_TYPE);
    "C" dat_cno_create, cno_create_func(
        ia: DAT_IA_HANDLE, agent: DAT_OS_WAIT_PROXY_AGENT, cno: *mut DAT_CNO_HANDLE
    );
    "C" dat_cno_modify_agent, cno_modify_agent_func(
        cno: DAT_CNO_HANDLE, agent: DAT_OS_WAIT_PROXY_AGENT
    );
    "C" dat_cno_query, cno_query_func(
        cno: DAT_CNO_HANDLE, mask: dat1::DAT_CNO_PARAM_MASK, param: *mut dat1::DAT_CNO_PARAM
    ) => events::query_cno;
    "C" dat_cno_free, cno_free_func(cno: DAT_CNO_HANDLE);
    "C-unwind" dat_cno_wait, cno_wait_func(
        cno: DAT_CNO_HANDLE, timeout: DAT_TIMEOUT, evd: *mut DAT_EVD_HANDLE
    );
    "C" dat_cr_query, cr_query_func(
        cr: DAT_CR_HANDLE, mask: DAT_CR_PARAM_MASK, param: *mut DAT_CR_PARAM
    );
    "C" dat_cr_accept, cr_accept_func(
        cr: DAT_CR_HANDLE, ep: DAT_EP_HANDLE, private_data_size: DAT_COUNT, private_data: DAT_PVOID
    );
    "C" dat_cr_reject, cr_reject_func(cr: DAT_CR_HANDLE) => reject;
    "C" dat_cr_handoff, cr_handoff_func(cr: DAT_CR_HANDLE, qualifier: DAT_CONN_QUAL);
    "C" dat_evd_create, evd_create_func(
        ia: DAT_IA_HANDLE, qlen: DAT_COUNT, cno: DAT_CNO_HANDLE, flags: DAT_EVD_FLAGS,
        evd: *mut DAT_EVD_HANDLE
    );
    "C" dat_evd_query, evd_query_func(
        evd: DAT_EVD_HANDLE, mask: DAT_EVD_PARAM_MASK, param: *mut DAT_EVD_PARAM
    );
    "C" dat_evd_modify_cno, evd_modify_cno_func(evd: DAT_EVD_HANDLE, cno: DAT_CNO_HANDLE);
    "C" dat_evd_enable, evd_enable_func(evd: DAT_EVD_HANDLE);
    "C" dat_evd_disable, evd_disable_func(evd: DAT_EVD_HANDLE);
    "C-unwind" dat_evd_wait, evd_wait_func(
        evd: DAT_EVD_HANDLE, timeout: DAT_TIMEOUT, threshold: DAT_COUNT,
        event: *mut dat1::DAT_EVENT, nmore: *mut DAT_COUNT
    ) => events::wait;
    "C" dat_evd_resize, evd_resize_func(evd: DAT_EVD_HANDLE, qlen: DAT_COUNT);
    "C" dat_evd_post_se, evd_post_se_func(
        evd: DAT_EVD_HANDLE, event: *const dat1::DAT_EVENT
    ) => events::post;
    "C" dat_evd_dequeue, evd_dequeue_func(
        evd: DAT_EVD_HANDLE, event: *mut dat1::DAT_EVENT
    ) => events::dequeue;
    "C" dat_evd_free, evd_free_func(evd: DAT_EVD_HANDLE);
    "C" dat_ep_create, ep_create_func(
        ia: DAT_IA_HANDLE, pz: DAT_PZ_HANDLE, recv_evd: DAT_EVD_HANDLE, request_evd: DAT_EVD_HANDLE,
        connect_evd: DAT_EVD_HANDLE, attr: *const dat1::DAT_EP_ATTR, ep: *mut DAT_EP_HANDLE
    ) => ep::create;
    "C" dat_ep_query, ep_query_func(
        ep: DAT_EP_HANDLE, mask: DAT_EP_PARAM_MASK, param: *mut dat1::DAT_EP_PARAM
    ) => ep::query;
    "C" dat_ep_modify, ep_modify_func(
        ep: DAT_EP_HANDLE, mask: DAT_EP_PARAM_MASK, param: *const dat1::DAT_EP_PARAM
    ) => ep::modify;
    "C" dat_ep_connect, ep_connect_func(
        ep: DAT_EP_HANDLE, address: DAT_IA_ADDRESS_PTR, qualifier: DAT_CONN_QUAL,
        timeout: DAT_TIMEOUT, private_data_size: DAT_COUNT, private_data: DAT_PVOID, qos: DAT_QOS,
        flags: DAT_CONNECT_FLAGS
    );
    "C" dat_ep_dup_connect, ep_dup_connect_func(
        ep: DAT_EP_HANDLE, connected: DAT_EP_HANDLE, timeout: DAT_TIMEOUT,
        private_data_size: DAT_COUNT, private_data: DAT_PVOID, qos: DAT_QOS
    );
    "C" dat_ep_disconnect, ep_disconnect_func(ep: DAT_EP_HANDLE, flags: DAT_CLOSE_FLAGS);
    "C" dat_ep_post_send, ep_post_send_func(
        ep: DAT_EP_HANDLE, count: DAT_COUNT, local: *mut dat1::DAT_LMR_TRIPLET,
        cookie: DAT_DTO_COOKIE, flags: DAT_COMPLETION_FLAGS
    ) => posts::send;
    "C" dat_ep_post_recv, ep_post_recv_func(
        ep: DAT_EP_HANDLE, count: DAT_COUNT, local: *mut dat1::DAT_LMR_TRIPLET,
        cookie: DAT_DTO_COOKIE, flags: DAT_COMPLETION_FLAGS
    ) => posts::receive;
    "C" dat_ep_post_rdma_read, ep_post_rdma_read_func(
        ep: DAT_EP_HANDLE, count: DAT_COUNT, local: *mut dat1::DAT_LMR_TRIPLET,
        cookie: DAT_DTO_COOKIE, remote: *const dat1::DAT_RMR_TRIPLET, flags: DAT_COMPLETION_FLAGS
    ) => posts::read;
    "C" dat_ep_post_rdma_write, ep_post_rdma_write_func(
        ep: DAT_EP_HANDLE, count: DAT_COUNT, local: *mut dat1::DAT_LMR_TRIPLET,
        cookie: DAT_DTO_COOKIE, remote: *const dat1::DAT_RMR_TRIPLET, flags: DAT_COMPLETION_FLAGS
    ) => posts::write;
    "C" dat_ep_get_status, ep_get_status_func(
        ep: DAT_EP_HANDLE, state: *mut DAT_EP_STATE, recv_idle: *mut DAT_BOOLEAN,
        request_idle: *mut DAT_BOOLEAN
    );
    "C" dat_ep_free, ep_free_func(ep: DAT_EP_HANDLE);
    "C" dat_lmr_create, lmr_create_func(
        ia: DAT_IA_HANDLE, mem_type: DAT_MEM_TYPE, region: DAT_REGION_DESCRIPTION, length: DAT_VLEN,
        pz: DAT_PZ_HANDLE, privileges: DAT_MEM_PRIV_FLAGS, lmr: *mut DAT_LMR_HANDLE,
        lmr_context: *mut DAT_LMR_CONTEXT, rmr_context: *mut DAT_RMR_CONTEXT,
        registered_size: *mut DAT_VLEN, registered_address: *mut DAT_VADDR
    ) => memory::create_lmr;
    "C" dat_lmr_query, lmr_query_func(
        lmr: DAT_LMR_HANDLE, mask: dat1::DAT_LMR_PARAM_MASK, param: *mut dat1::DAT_LMR_PARAM
    ) => memory::query_lmr;
    "C" dat_lmr_free, lmr_free_func(lmr: DAT_LMR_HANDLE);
    "C" dat_rmr_create, rmr_create_func(pz: DAT_PZ_HANDLE, rmr: *mut DAT_RMR_HANDLE);
    "C" dat_rmr_query, rmr_query_func(
        rmr: DAT_RMR_HANDLE, mask: dat1::DAT_RMR_PARAM_MASK, param: *mut dat1::DAT_RMR_PARAM
    ) => memory::query_rmr;
    "C" dat_rmr_bind, rmr_bind_func(
        rmr: DAT_RMR_HANDLE, range: *const dat1::DAT_LMR_TRIPLET, privileges: DAT_MEM_PRIV_FLAGS,
        ep: DAT_EP_HANDLE, cookie: DAT_RMR_COOKIE, flags: DAT_COMPLETION_FLAGS,
        rmr_context: *mut DAT_RMR_CONTEXT
    ) => memory::bind_rmr;
    "C" dat_rmr_free, rmr_free_func(rmr: DAT_RMR_HANDLE);
    "C" dat_psp_create, psp_create_func(
        ia: DAT_IA_HANDLE, qualifier: DAT_CONN_QUAL, evd: DAT_EVD_HANDLE, flags: DAT_PSP_FLAGS,
        psp: *mut DAT_PSP_HANDLE
    );
    "C" dat_psp_query, psp_query_func(
        psp: DAT_PSP_HANDLE, mask: DAT_PSP_PARAM_MASK, param: *mut DAT_PSP_PARAM
    );
    "C" dat_psp_free, psp_free_func(psp: DAT_PSP_HANDLE);
    "C" dat_rsp_create, rsp_create_func(
        ia: DAT_IA_HANDLE, qualifier: DAT_CONN_QUAL, ep: DAT_EP_HANDLE, evd: DAT_EVD_HANDLE,
        rsp: *mut DAT_RSP_HANDLE
    );
    "C" dat_rsp_query, rsp_query_func(
        rsp: DAT_RSP_HANDLE, mask: DAT_RSP_PARAM_MASK, param: *mut DAT_RSP_PARAM
    );
    "C" dat_rsp_free, rsp_free_func(rsp: DAT_RSP_HANDLE);
    "C" dat_pz_create, pz_create_func(ia: DAT_IA_HANDLE, pz: *mut DAT_PZ_HANDLE);
    "C" dat_pz_query, pz_query_func(
        pz: DAT_PZ_HANDLE, mask: DAT_PZ_PARAM_MASK, param: *mut DAT_PZ_PARAM
    );
    "C" dat_pz_free, pz_free_func(pz: DAT_PZ_HANDLE);
    "C" dat_psp_create_any, psp_create_any_func(
        ia: DAT_IA_HANDLE, qualifier: *mut DAT_CONN_QUAL, evd: DAT_EVD_HANDLE, flags: DAT_PSP_FLAGS,
        psp: *mut DAT_PSP_HANDLE
    );
    "C" dat_ep_reset, ep_reset_func(ep: DAT_EP_HANDLE);
    "C" dat_evd_set_unwaitable, evd_set_unwaitable_func(evd: DAT_EVD_HANDLE);
    "C" dat_evd_clear_unwaitable, evd_clear_unwaitable_func(evd: DAT_EVD_HANDLE);
    "C" dat_lmr_sync_rdma_read, lmr_sync_rdma_read_func(
        ia: DAT_IA_HANDLE, segments: *const dat1::DAT_LMR_TRIPLET, count: DAT_VLEN
    ) => memory::sync_for_read;
    "C" dat_lmr_sync_rdma_write, lmr_sync_rdma_write_func(
        ia: DAT_IA_HANDLE, segments: *const dat1::DAT_LMR_TRIPLET, count: DAT_VLEN
    ) => memory::sync_for_write;
    "C" dat_ep_create_with_srq, ep_create_with_srq_func(
        ia: DAT_IA_HANDLE, pz: DAT_PZ_HANDLE, recv_evd: DAT_EVD_HANDLE, request_evd: DAT_EVD_HANDLE,
        connect_evd: DAT_EVD_HANDLE, srq: DAT_SRQ_HANDLE, attr: *const dat1::DAT_EP_ATTR,
        ep: *mut DAT_EP_HANDLE
    ) => ep::create_with_srq;
    "C" dat_ep_recv_query, ep_recv_query_func(
        ep: DAT_EP_HANDLE, allocated: *mut DAT_COUNT, span: *mut DAT_COUNT
    );
    "C" dat_ep_set_watermark, ep_set_watermark_func(
        ep: DAT_EP_HANDLE, soft: DAT_COUNT, hard: DAT_COUNT
    );
    "C" dat_srq_create, srq_create_func(
        ia: DAT_IA_HANDLE, pz: DAT_PZ_HANDLE, attr: *mut DAT_SRQ_ATTR, srq: *mut DAT_SRQ_HANDLE
    );
    "C" dat_srq_free, srq_free_func(srq: DAT_SRQ_HANDLE);
    "C" dat_srq_post_recv, srq_post_recv_func(
        srq: DAT_SRQ_HANDLE, count: DAT_COUNT, local: *mut dat1::DAT_LMR_TRIPLET,
        cookie: DAT_DTO_COOKIE
    ) => posts::shared_receive;
    "C" dat_srq_query, srq_query_func(
        srq: DAT_SRQ_HANDLE, mask: DAT_SRQ_PARAM_MASK, param: *mut DAT_SRQ_PARAM
    ) => ep::query_srq;
    "C" dat_srq_resize, srq_resize_func(srq: DAT_SRQ_HANDLE, max_recv_dtos: DAT_COUNT);
    "C" dat_srq_set_lw, srq_set_lw_func(srq: DAT_SRQ_HANDLE, low_watermark: DAT_COUNT);
}
