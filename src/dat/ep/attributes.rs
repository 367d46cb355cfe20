//! An EP's attributes (`DAT_EP_ATTR`): their defaults, and the checks on them.

use super::{EpResources, RESERVED_REQUESTS};
use crate::{
    dat::{Result, count, ia_core::IaCore},
    spec::*,
    transport::{self, QueueSize},
};
use std::ptr;

/// Declares the plain fields of `DAT_EP_ATTR`, each with its bit in a mask. The named
/// attributes mean nothing here, and would point into the program's memory.
macro_rules! attributes {
    ($($field:ident: $type:ty = $bit:ident,)*) => {
        #[derive(Clone, Copy, Default)]
        pub struct Attributes {
            $(pub(super) $field: $type,)*
        }

        impl Attributes {
            pub(super) fn modified(mut self, mask: DAT_EP_PARAM_MASK, given: &DAT_EP_ATTR) -> Self {
                $(if mask & $bit != 0 {
                    self.$field = given.$field;
                })*
                self.normalized()
            }

            pub(super) fn to_c(self) -> DAT_EP_ATTR {
                DAT_EP_ATTR {
                    $($field: self.$field,)*
                    ep_transport_specific_count: 0,
                    ep_transport_specific: ptr::null_mut(),
                    ep_provider_specific_count: 0,
                    ep_provider_specific: ptr::null_mut(),
                }
            }
        }
    };
}

attributes! {
    service_type: DAT_SERVICE_TYPE = DAT_EP_FIELD_EP_ATTR_SERVICE_TYPE,
    max_message_size: DAT_SEG_LENGTH = DAT_EP_FIELD_EP_ATTR_MAX_MESSAGE_SIZE,
    max_rdma_size: DAT_SEG_LENGTH = DAT_EP_FIELD_EP_ATTR_MAX_RDMA_SIZE,
    qos: DAT_QOS = DAT_EP_FIELD_EP_ATTR_QOS,
    recv_completion_flags: DAT_COMPLETION_FLAGS = DAT_EP_FIELD_EP_ATTR_RECV_COMPLETION_FLAGS,
    request_completion_flags: DAT_COMPLETION_FLAGS = DAT_EP_FIELD_EP_ATTR_REQUEST_COMPLETION_FLAGS,
    max_recv_dtos: DAT_COUNT = DAT_EP_FIELD_EP_ATTR_MAX_RECV_DTOS,
    max_request_dtos: DAT_COUNT = DAT_EP_FIELD_EP_ATTR_MAX_REQUEST_DTOS,
    max_recv_iov: DAT_COUNT = DAT_EP_FIELD_EP_ATTR_MAX_RECV_IOV,
    max_request_iov: DAT_COUNT = DAT_EP_FIELD_EP_ATTR_MAX_REQUEST_IOV,
    max_rdma_read_in: DAT_COUNT = DAT_EP_FIELD_EP_ATTR_MAX_RDMA_READ_IN,
    max_rdma_read_out: DAT_COUNT = DAT_EP_FIELD_EP_ATTR_MAX_RDMA_READ_OUT,
    srq_soft_hw: DAT_COUNT = DAT_EP_FIELD_EP_ATTR_SRQ_SOFT_HW,
    max_rdma_read_iov: DAT_COUNT = DAT_EP_FIELD_EP_ATTR_MAX_RDMA_READ_IOV,
    max_rdma_write_iov: DAT_COUNT = DAT_EP_FIELD_EP_ATTR_MAX_RDMA_WRITE_IOV,
}

impl Attributes {
    pub fn from_c(given: &DAT_EP_ATTR) -> Self {
        Self::default().modified(DAT_EP_FIELD_EP_ATTR_ALL, given)
    }

    /// Gives a meaning to the values that stock accepts in fields that a program has left unset.
    fn normalized(self) -> Self {
        let is_datagram = self.service_type == DAT_IB_SERVICE_TYPE_UD;
        Self {
            service_type: if is_datagram { DAT_IB_SERVICE_TYPE_UD } else { DAT_SERVICE_TYPE_RC },
            max_rdma_read_in: self.max_rdma_read_in.max(0),
            max_rdma_read_out: self.max_rdma_read_out.max(0),
            ..self
        }
    }

    pub(super) fn defaults(ia: &IaCore) -> Self {
        let limits = ia.limits();
        let depth = count(ia.max_queue_depth(0).min(16));
        let segments = count(limits.segments.min(4));
        Self {
            max_message_size: limits.message_bytes.min(1 << 31),
            max_rdma_size: limits.message_bytes.min(1 << 31),
            recv_completion_flags: DAT_COMPLETION_EVD_THRESHOLD_FLAG,
            request_completion_flags: DAT_COMPLETION_EVD_THRESHOLD_FLAG,
            max_recv_dtos: depth,
            max_request_dtos: depth,
            max_recv_iov: segments,
            max_request_iov: segments,
            max_rdma_read_in: count(limits.responder_resources.min(4)),
            max_rdma_read_out: count(limits.initiator_depth.min(4)),
            ..Self::default()
        }
    }

    pub(super) fn for_datagrams(self, max_message_size: u32) -> Self {
        Self { service_type: DAT_IB_SERVICE_TYPE_UD, max_message_size, ..self }
    }

    /// Checks that each direction has a nonzero depth if, and only if, it has an EVD.
    pub(super) fn check_against(
        &self,
        resources: &EpResources,
        has_srq: bool,
        argument: u32,
    ) -> Result<()> {
        let receives_agree = match resources.receive_evd {
            Some(_) => has_srq || (self.max_recv_dtos != 0 && self.max_recv_iov != 0),
            None => self.max_recv_dtos == 0,
        };
        let requests_agree = match resources.request_evd {
            Some(_) => self.max_request_dtos != 0,
            None => self.max_request_dtos == 0 && self.max_request_iov == 0,
        };
        ensure!(
            receives_agree && requests_agree,
            DAT_INVALID_PARAMETER,
            argument,
            "a direction with an EVD needs slots and segments, and one without an EVD has none"
        );
        self.check_options(argument)
    }

    fn check_options(&self, argument: DAT_RETURN_SUBTYPE) -> Result<()> {
        ensure!(
            self.recv_completion_flags & DAT_COMPLETION_SUPPRESS_FLAG == 0,
            DAT_INVALID_PARAMETER,
            argument,
            "the completions of receives cannot be suppressed"
        );
        Ok(())
    }

    /// Checks the attributes against the device's limits. Message sizes are checked here and never
    /// on a post, because programs send more than they declare.
    pub(super) fn check_limits(&self, ia: &IaCore, argument: DAT_RETURN_SUBTYPE) -> Result<()> {
        self.check_options(argument)?;
        let datagram_bytes = ia
            .adapter
            .info()
            .datagram_bytes
            .filter(|_| self.service_type == DAT_IB_SERVICE_TYPE_UD);
        ensure!(
            self.service_type == DAT_SERVICE_TYPE_RC || datagram_bytes.is_some(),
            DAT_INVALID_PARAMETER,
            DAT_NO_SUBTYPE,
            "this adapter lacks that service; datagrams need one such as ofa-v2-mlx5_0-1u"
        );
        let limits = ia.limits();
        let depth = ia.max_queue_depth(0);
        for (name, value, limit) in [
            (
                "max_message_size",
                self.max_message_size.into(),
                datagram_bytes.unwrap_or(limits.message_bytes),
            ),
            ("max_rdma_size", self.max_rdma_size.into(), limits.message_bytes),
            ("max_recv_dtos", i64::from(self.max_recv_dtos), depth),
            ("max_request_dtos", self.max_request_dtos.into(), depth),
            ("max_recv_iov", self.max_recv_iov.into(), limits.segments),
            ("max_request_iov", self.max_request_iov.into(), limits.segments),
            ("max_rdma_read_in", self.max_rdma_read_in.into(), limits.responder_resources),
            ("max_rdma_read_out", self.max_rdma_read_out.into(), limits.initiator_depth),
        ] {
            let fits = (0..=limit.into()).contains(&value);
            ensure!(fits, DAT_INVALID_PARAMETER, argument, "{name} is 0 to {limit}, not {value}");
        }
        if self.service_type == DAT_SERVICE_TYPE_RC {
            self.send_queue(ia)?;
        }
        Ok(())
    }

    /// The size of an RC QP's send queue. Where the device cannot grant all, it is no larger than
    /// the one that stock asks for. The drain WR then needs one of the program's slots to be free.
    pub(super) fn send_queue(&self, ia: &IaCore) -> transport::Result<QueueSize> {
        let least = QueueSize {
            depth: self.max_request_dtos as u32,
            segments: self.max_request_iov as u32,
        };
        let depth = ia.limits().queue_depth.min(least.depth + RESERVED_REQUESTS);
        let preferred = [self.request_segments(ia), least.segments]
            .map(|segments| QueueSize { depth, segments });
        ia.adapter.choose_send_queue(&preferred, least)
    }

    /// The number of SGEs for the send queue. Programs leave `max_rdma_read_iov` and
    /// `max_rdma_write_iov` zero or uninitialised, so those can only raise it, and only within the
    /// limit.
    pub(super) fn request_segments(&self, ia: &IaCore) -> u32 {
        let counts = [self.max_request_iov, self.max_rdma_read_iov, self.max_rdma_write_iov];
        let sensible = counts.into_iter().map(|n| n as u32).filter(|&n| n <= ia.limits().segments);
        sensible.max().unwrap_or(0)
    }
}
