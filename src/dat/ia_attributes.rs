//! What `dat_ia_query` reports.

use super::{
    abi_buffer::AbiBuffer,
    count,
    ep::{ALL_QOS, RESERVED_REQUESTS},
    ia_core::IaCore,
};
use crate::{config::Api, spec::*};
use std::{array, ffi::c_char, ptr};

const OPTIMAL_ALIGNMENT: u32 = 256;
// The DAT headers name no values for these capability masks. Each feature has a hexadecimal digit,
// in the order in which the DAT manual lists them.
const ALL_WATERMARKS: DAT_COUNT = 0x111;
const OUTSTANDING_COUNT: DAT_COUNT = 0x10;
const COUNT_AND_SPAN: DAT_COUNT = 0x11;

/// `text` as a C string, cut short if need be.
pub fn name_field<const N: usize>(text: &str) -> [c_char; N] {
    let bytes = &text.as_bytes()[..text.len().min(N - 1)];
    array::from_fn(|index| bytes.get(index).map_or(0, |&byte| byte as c_char))
}

impl IaCore {
    /// The greatest work queue depth that an EP can have, if `reserved` more slots must fit in the
    /// QP.
    pub fn max_queue_depth(&self, reserved: u32) -> u32 {
        let device = self.limits().queue_depth.saturating_sub(reserved);
        match self.settings.max_queue_depth {
            0 => device,
            cap => device.min(cap),
        }
    }

    pub fn attributes(&self) -> DAT_IA_ATTR {
        let info = self.adapter.info();
        let limits = self.limits();
        let has_srqs = limits.shared_queues > 0;
        if let Some(hint) = self.rails.address_hint() {
            self.address.store_address_hint(hint);
        }
        DAT_IA_ATTR {
            adapter_name: name_field(&info.device),
            vendor_name: name_field(""),
            hardware_version_major: info.hardware_version,
            hardware_version_minor: 0,
            firmware_version_major: 0,
            firmware_version_minor: 0,
            ia_address_ptr: self.address.pointer(),
            max_eps: count(limits.connections),
            max_dto_per_ep: count(self.max_queue_depth(RESERVED_REQUESTS)),
            max_rdma_read_per_ep_in: count(limits.responder_resources),
            max_rdma_read_per_ep_out: count(limits.initiator_depth),
            max_evds: count(limits.completion_queues),
            max_evd_qlen: count(limits.completion_depth),
            max_iov_segments_per_dto: count(limits.segments),
            max_lmrs: count(limits.regions),
            max_lmr_block_size: limits.region_bytes.try_into().unwrap_or(u32::MAX),
            max_lmr_virtual_address: limits.region_bytes,
            max_pzs: count(limits.domains),
            max_message_size: limits.message_bytes,
            max_rdma_size: limits.message_bytes,
            max_rmrs: count(limits.regions),
            max_rmr_target_address: limits.region_bytes,
            max_srqs: count(limits.shared_queues),
            max_ep_per_srq: if has_srqs { count(limits.connections) } else { 0 },
            max_recv_per_srq: count(limits.shared_depth),
            max_iov_segments_per_rdma_read: count(limits.read_segments),
            max_iov_segments_per_rdma_write: count(limits.segments),
            max_rdma_read_in: count(limits.responder_resources),
            max_rdma_read_out: count(limits.initiator_depth),
            max_rdma_read_per_ep_in_guaranteed: DAT_TRUE,
            max_rdma_read_per_ep_out_guaranteed: DAT_TRUE,
            zb_supported: DAT_FALSE,
            extension_supported: if info.has_immediate {
                DAT_EXTENSION_IB
            } else {
                DAT_EXTENSION_NONE
            },
            extension_version: DAT_IB_EXTENSION_VERSION,
            num_transport_attr: 0,
            transport_attr: ptr::null_mut(),
            num_vendor_attr: 0,
            vendor_attr: ptr::null_mut(),
        }
    }

    pub fn provider_attributes(&self) -> DAT_PROVIDER_ATTR {
        let info = self.adapter.info();
        let (num_provider_specific_attr, provider_specific_attr) = self.specific_attributes();
        let has_rails = self.rails.interfaces().len() > 1;
        DAT_PROVIDER_ATTR {
            provider_name: name_field(&self.name),
            provider_version_major: 2,
            provider_version_minor: 0,
            dapl_version_major: 2,
            dapl_version_minor: 0,
            lmr_mem_types_supported: DAT_MEM_TYPE_LMR | DAT_MEM_TYPE_SHARED_VIRTUAL,
            iov_ownership_on_return: DAT_IOV_CONSUMER,
            dat_qos_supported: ALL_QOS,
            completion_flags_supported: DAT_COMPLETION_SUPPRESS_FLAG
                | DAT_COMPLETION_SOLICITED_WAIT_FLAG
                | DAT_COMPLETION_UNSIGNALLED_FLAG
                | DAT_COMPLETION_BARRIER_FENCE_FLAG,
            is_thread_safe: DAT_TRUE,
            max_private_data_size: count(info.private_data.request),
            supports_multipath: has_rails.into(),
            ep_creator: DAT_PSP_CREATES_EP_IFASKED,
            pz_support: DAT_PZ_UNIQUE,
            optimal_buffer_alignment: OPTIMAL_ALIGNMENT,
            evd_stream_merging_supported: stream_merging(),
            srq_supported: (info.limits.shared_queues > 0).into(),
            srq_watermarks_supported: ALL_WATERMARKS,
            srq_ep_pz_difference_supported: DAT_TRUE,
            srq_info_supported: OUTSTANDING_COUNT,
            ep_recv_info_supported: COUNT_AND_SPAN,
            lmr_sync_req: DAT_FALSE,
            dto_async_return_guaranteed: DAT_FALSE,
            // Only iWARP lacks immediate data, and only iWARP needs remote write access to the
            // target of an RDMA read.
            rdma_write_for_rdma_read_req: (!info.has_immediate).into(),
            rdma_read_lmr_rmr_context_exposure: (!info.has_immediate).into(),
            rmr_scope_supported: if info.has_windows {
                DAT_RMR_SCOPE_ANY
            } else {
                DAT_RMR_SCOPE_PZ
            },
            is_signal_safe: DAT_FALSE,
            ha_supported: has_rails.into(),
            ha_loadbalancing: if has_rails { DAT_HA_LB_INTRACOMM } else { DAT_HA_LB_NONE },
            num_provider_specific_attr,
            provider_specific_attr,
        }
    }

    fn specific_attributes(&self) -> (DAT_COUNT, *mut DAT_NAMED_ATTR) {
        let info = self.adapter.info();
        let mut current = self.adapter.describe();
        // DAT 1.2 has no extensions, and its provider table ends before their entry.
        if self.api != Api::Dat1 {
            let extensions = [
                ("DAT_EXTENSION_INTERFACE", info.has_immediate),
                ("DAT_IB_FETCH_AND_ADD", info.has_atomics),
                ("DAT_IB_CMP_AND_SWAP", info.has_atomics),
                ("DAT_IB_IMMED_DATA", info.has_immediate),
                ("DAT_COUNTERS", true),
            ];
            current.extend(extensions.map(|(name, has)| (name, has.to_string().to_uppercase())));
            current.extend(info.datagram_bytes.map(|_| ("DAT_IB_UD", "TRUE".to_owned())));
        }
        let mut versions = self.named_attributes.lock();
        let index = versions.iter().position(|(known, _)| *known == current).unwrap_or_else(|| {
            versions.push((current.clone(), AbiBuffer::named_attributes(&current)));
            versions.len() - 1
        });
        (count(current.len()), versions[index].1.pointer())
    }
}

/// Which event streams can share an EVD: all but the async stream. Rows and columns are software,
/// CR, DTO, connection, RMR bind and async.
fn stream_merging() -> [[DAT_BOOLEAN; 6]; 6] {
    array::from_fn(|row| array::from_fn(|column| (row != 5 && column != 5).into()))
}
