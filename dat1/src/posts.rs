//! Converts the segment lists of the five posts, on the stack.

use super::{dat2, memory::triplet_to_dat2};
use arrayvec::ArrayVec;
use datrail_spec::{private::MAX_SEGMENTS, *};
use std::{ffi::CStr, ptr, slice};

/// The most segments that most devices take. Room for `MAX_SEGMENTS` would make every post touch
/// four more pages of its stack.
const USUAL_SEGMENTS: usize = 32;

#[inline(always)]
fn convert_list<const CAPACITY: usize>(
    given: &[dat1::DAT_LMR_TRIPLET],
    function: &CStr,
    post: impl FnOnce(*mut DAT_LMR_TRIPLET) -> DAT_RETURN,
) -> DAT_RETURN {
    let mut list = ArrayVec::<_, CAPACITY>::new();
    for triplet in given.iter().take(CAPACITY) {
        match triplet_to_dat2(triplet, function) {
            Ok(converted) => list.push(converted),
            Err(code) => return code,
        }
    }
    post(list.as_mut_ptr())
}

#[cold]
#[inline(never)]
fn convert_long_list(
    given: &[dat1::DAT_LMR_TRIPLET],
    function: &CStr,
    post: impl FnOnce(*mut DAT_LMR_TRIPLET) -> DAT_RETURN,
) -> DAT_RETURN {
    convert_list::<MAX_SEGMENTS>(given, function, post)
}

/// Calls `post` with the list as 2.0's.
///
/// # Safety
/// `list` is null or holds `count` triplets.
#[inline(always)]
unsafe fn with_segments(
    count: DAT_COUNT,
    list: *const dat1::DAT_LMR_TRIPLET,
    function: &CStr,
    post: impl FnOnce(*mut DAT_LMR_TRIPLET) -> DAT_RETURN,
) -> DAT_RETURN {
    let count = count as u32 as usize;
    if list.is_null() || !(1..=MAX_SEGMENTS).contains(&count) {
        return post(ptr::null_mut());
    }
    // SAFETY: `list` is not null, so it holds `count` triplets.
    match unsafe { slice::from_raw_parts(list, count) } {
        given @ [_] => convert_list::<1>(given, function, post),
        given if count <= USUAL_SEGMENTS => convert_list::<USUAL_SEGMENTS>(given, function, post),
        given => convert_long_list(given, function, post),
    }
}

/// Defines the conversion of a post that has no remote triplet.
macro_rules! local_post {
    ($name:ident, $function:literal, $member:ident $(, $flags:ident)?) => {
        #[inline(always)]
        pub unsafe fn $name(
            queue: DAT_HANDLE,
            count: DAT_COUNT,
            local: *mut dat1::DAT_LMR_TRIPLET,
            cookie: DAT_DTO_COOKIE,
            $($flags: DAT_COMPLETION_FLAGS,)?
        ) -> DAT_RETURN {
            // SAFETY: `local` is null or holds `count` triplets, whose memory stays valid.
            unsafe {
                with_segments(count, local, $function, move |local| {
                    dat2!($member(queue, count, local, cookie $(, $flags)?))
                })
            }
        }
    };
}

local_post!(send, c"dat_ep_post_send", ep_post_send_func, flags);
local_post!(receive, c"dat_ep_post_recv", ep_post_recv_func, flags);
local_post!(shared_receive, c"dat_srq_post_recv", srq_post_recv_func);

/// Defines the conversion of an RDMA write or read.
macro_rules! rdma_post {
    ($name:ident, $function:literal, $member:ident) => {
        #[inline(always)]
        pub unsafe fn $name(
            ep: DAT_EP_HANDLE,
            count: DAT_COUNT,
            local: *mut dat1::DAT_LMR_TRIPLET,
            cookie: DAT_DTO_COOKIE,
            remote: *const dat1::DAT_RMR_TRIPLET,
            flags: DAT_COMPLETION_FLAGS,
        ) -> DAT_RETURN {
            // SAFETY: `local` is null or holds `count` triplets, whose memory stays valid. If there
            // are any, `remote` is null or readable.
            unsafe {
                with_segments(count, local, $function, move |local| {
                    if local.is_null() || remote.is_null() {
                        return dat2!($member(ep, count, local, cookie, ptr::null(), flags));
                    }
                    // The local segments alone give the length, here as in stock. The remote one may
                    // be that of a region beyond 4 GiB, or be unset.
                    let target = DAT_RMR_TRIPLET {
                        virtual_address: (*remote).target_address,
                        segment_length: 0,
                        rmr_context: (*remote).rmr_context,
                    };
                    dat2!($member(ep, count, local, cookie, &target, flags))
                })
            }
        }
    };
}

rdma_post!(write, c"dat_ep_post_rdma_write", ep_post_rdma_write_func);
rdma_post!(read, c"dat_ep_post_rdma_read", ep_post_rdma_read_func);
