//! Converts the attributes of an IA and of its provider.

use super::{convert, dat2, output};
use datrail_spec::*;
use std::ptr;

fn ia_to_dat1(found: DAT_IA_ATTR) -> dat1::DAT_IA_ATTR {
    convert!(found => dat1::DAT_IA_ATTR {
        // 2.0's member saturates at 32 bits. The greatest address is the same limit, in 64.
        max_lmr_block_size: found.max_lmr_virtual_address,
        max_message_size: found.max_message_size.into(),
        max_rdma_size: found.max_rdma_size.into(),
        adapter_name, vendor_name, hardware_version_major, hardware_version_minor,
        firmware_version_major, firmware_version_minor, ia_address_ptr, max_eps, max_dto_per_ep,
        max_rdma_read_per_ep_in, max_rdma_read_per_ep_out, max_evds, max_evd_qlen,
        max_iov_segments_per_dto, max_lmrs, max_lmr_virtual_address, max_pzs, max_rmrs,
        max_rmr_target_address, max_srqs, max_ep_per_srq, max_recv_per_srq,
        max_iov_segments_per_rdma_read, max_iov_segments_per_rdma_write, max_rdma_read_in,
        max_rdma_read_out, max_rdma_read_per_ep_in_guaranteed, max_rdma_read_per_ep_out_guaranteed,
        num_transport_attr, transport_attr, num_vendor_attr, vendor_attr,
    })
}

fn provider_to_dat1(found: DAT_PROVIDER_ATTR) -> dat1::DAT_PROVIDER_ATTR {
    convert!(found => dat1::DAT_PROVIDER_ATTR {
        dapl_version_major: 1,
        dapl_version_minor: 2,
        provider_name, provider_version_major, provider_version_minor, lmr_mem_types_supported,
        iov_ownership_on_return, dat_qos_supported, completion_flags_supported, is_thread_safe,
        max_private_data_size, supports_multipath, ep_creator, pz_support, optimal_buffer_alignment,
        evd_stream_merging_supported, srq_supported, srq_watermarks_supported,
        srq_ep_pz_difference_supported, srq_info_supported, ep_recv_info_supported, lmr_sync_req,
        dto_async_return_guaranteed, rdma_write_for_rdma_read_req, num_provider_specific_attr,
        provider_specific_attr,
    })
}

pub unsafe fn query(
    ia: DAT_IA_HANDLE,
    async_evd: *mut DAT_EVD_HANDLE,
    ia_mask: DAT_IA_ATTR_MASK,
    ia_attr: *mut dat1::DAT_IA_ATTR,
    provider_mask: DAT_PROVIDER_ATTR_MASK,
    provider_attr: *mut dat1::DAT_PROVIDER_ATTR,
) -> DAT_RETURN {
    // Any known bit fills a whole structure. As in stock, unknown bits are refused in the first mask
    // and ignored in the second.
    let (ia_mask, ia_attr) = match ia_mask {
        0 => (0, ptr::null_mut()),
        1..=dat1::DAT_IA_FIELD_ALL => (DAT_IA_FIELD_ALL, ia_attr),
        _ => (DAT_IA_ATTR_MASK::MAX, ia_attr),
    };
    let (provider_mask, provider_attr) = match provider_mask & dat1::DAT_PROVIDER_FIELD_ALL {
        0 => (0, ptr::null_mut()),
        _ => (DAT_PROVIDER_FIELD_ALL, provider_attr),
    };
    // SAFETY: the three outputs are each null or writable, and libdat2 fills a structure whose mask
    // is not 0.
    unsafe {
        let query = |ia_attr| {
            let query = |provider_attr| {
                dat2!(ia_query_func(ia, async_evd, ia_mask, ia_attr, provider_mask, provider_attr))
            };
            output(provider_attr, query, provider_to_dat1)
        };
        output(ia_attr, query, ia_to_dat1)
    }
}
