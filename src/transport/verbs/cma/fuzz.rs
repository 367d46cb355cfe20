//! The fuzz target for the private data of rdma_cm replies and rejections.

use super::private_data::{decode_rejection, decode_reply, encode_reply};
use crate::fuzzing::Target;

pub const CMA_ANSWERS: Target = Target {
    name: "cma-answers",
    run: |bytes| {
        assert!(bytes.starts_with(&decode_reply(bytes.to_vec()).0));
        assert!(
            decode_rejection(bytes)
                .is_none_or(|data| data.is_empty() || bytes[4..].starts_with(&data))
        );
    },
    seed: || encode_reply(b"\x02\0\x81\x02no", Some([1; 24])),
};
