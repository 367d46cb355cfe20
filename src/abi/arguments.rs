//! Checks the pointers that a C program passes to an export, and turns them into Rust values. An
//! `argument` parameter is the `DAT_INVALID_ARGn` subtype with which a bad pointer is reported.

use crate::{
    dat::{
        Error, Result,
        handle::{Handle, Object},
    },
    runtime::rare,
    spec::*,
    transport::{Remote, Sge, netdev},
};
use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use rdma_sys::ibv_sge;
use std::{
    ffi::c_char,
    mem::{MaybeUninit, offset_of},
    net::{Ipv4Addr, SocketAddr},
    slice,
};

const MAX_PRIVATE_DATA: u32 = 256;

// `segments` and `read_target` cast triplets to `Sge`. Its fields are private, so offsets are compared
// with those of `ibv_sge`, which `transport::verbs` asserts to be those of `Sge`.
const _: () = {
    assert!(size_of::<DAT_LMR_TRIPLET>() == size_of::<Sge>());
    assert!(align_of::<DAT_LMR_TRIPLET>() == align_of::<Sge>());
    assert!(offset_of!(DAT_LMR_TRIPLET, virtual_address) == offset_of!(ibv_sge, addr));
    assert!(offset_of!(DAT_LMR_TRIPLET, segment_length) == offset_of!(ibv_sge, length));
    assert!(offset_of!(DAT_LMR_TRIPLET, lmr_context) == offset_of!(ibv_sge, lkey));

    assert!(size_of::<DAT_RMR_TRIPLET>() == size_of::<Sge>());
    assert!(align_of::<DAT_RMR_TRIPLET>() == align_of::<Sge>());
    assert!(offset_of!(DAT_RMR_TRIPLET, virtual_address) == offset_of!(ibv_sge, addr));
    assert!(offset_of!(DAT_RMR_TRIPLET, segment_length) == offset_of!(ibv_sge, length));
    assert!(offset_of!(DAT_RMR_TRIPLET, rmr_context) == offset_of!(ibv_sge, lkey));
};

#[cold]
pub fn null(argument: DAT_RETURN_SUBTYPE) -> Error {
    error!(DAT_INVALID_PARAMETER, argument, "a pointer that is needed is null")
}

/// # Safety
/// The pointer is null or readable.
#[inline]
pub unsafe fn input<'a, T>(pointer: *const T, argument: DAT_RETURN_SUBTYPE) -> Result<&'a T> {
    // SAFETY: `pointer` is null or readable.
    unsafe { pointer.as_ref() }.ok_or_else(|| null(argument))
}

/// # Safety
/// The pointer is null or writable.
#[inline]
pub unsafe fn output<'a, T>(
    pointer: *mut T,
    argument: DAT_RETURN_SUBTYPE,
) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: `pointer` is null or writable, and `MaybeUninit` allows any contents.
    unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() }.ok_or_else(|| null(argument))
}

/// Writes an optional output, unless the pointer is null.
///
/// # Safety
/// The pointer is null or writable.
pub unsafe fn store<T>(pointer: *mut T, value: T) {
    if !pointer.is_null() {
        // SAFETY: `pointer` is not null, so it is writable.
        unsafe { pointer.write(value) };
    }
}

/// The body of a `dat_*_query`. It fills every field and ignores the mask, because existing
/// programs pass masks that are meant for another kind of object.
///
/// # Safety
/// `out` is null or writable.
pub unsafe fn query<T: Object, P>(
    handle: DAT_HANDLE,
    out: *mut P,
    parameters: impl FnOnce(&mut T) -> P,
) -> Result<()> {
    let mut object = Handle::<T>::from_raw(handle).lock()?;
    // SAFETY: `out` is null or writable.
    unsafe { output(out, DAT_INVALID_ARG3) }?.write(parameters(&mut object));
    Ok(())
}

/// Frees an object of a kind that no other object depends on, so that there is no use to check for.
pub fn free<T: Object>(handle: DAT_HANDLE) -> Result<()> {
    Handle::<T>::from_raw(handle).remove_if(|_| Ok(())).map(drop)
}

#[inline]
pub fn context_bits(context: DAT_CONTEXT) -> u64 {
    // SAFETY: every member of the union is eight bytes, and any bits are a valid `u64`.
    unsafe { context.as_64 }
}

/// Refuses zero-based addressing. Any other value means virtual addresses, as in stock uDAPL.
pub fn check_va_type(va_type: DAT_VA_TYPE) -> Result<()> {
    ensure!(
        va_type != DAT_VA_TYPE_ZB,
        DAT_MODEL_NOT_SUPPORTED,
        DAT_NO_SUBTYPE,
        "zb_supported is false"
    );
    Ok(())
}

/// # Safety
/// The pointer is null, or readable up to a NUL or for `DAT_NAME_MAX_LENGTH` bytes.
pub unsafe fn name(pointer: *const c_char, argument: DAT_RETURN_SUBTYPE) -> Result<String> {
    if pointer.is_null() {
        return Err(null(argument));
    }
    // SAFETY: `pointer` is readable up to a NUL or up to this limit, and `strnlen` stops at either.
    let length = unsafe { libc::strnlen(pointer, DAT_NAME_MAX_LENGTH) };
    // SAFETY: `strnlen` has just read these bytes.
    let bytes = unsafe { slice::from_raw_parts(pointer.cast(), length) };
    ensure!(
        bytes.len() < DAT_NAME_MAX_LENGTH,
        DAT_INVALID_PARAMETER,
        argument,
        "the name is too long"
    );
    Ok(String::from_utf8_lossy(bytes).into_owned())
}

/// The program's segment list as SGEs, without a copy. Errors name `count` as the export's second
/// argument, and `list` as its third.
///
/// # Safety
/// The list is null or holds `count` triplets, whose memory stays valid until the operation
/// completes.
#[inline]
pub unsafe fn segments<'a>(count: DAT_COUNT, list: *const DAT_LMR_TRIPLET) -> Result<&'a [Sge]> {
    ensure!(
        count as u32 <= private::MAX_SEGMENTS as u32,
        DAT_INVALID_PARAMETER,
        DAT_INVALID_ARG2,
        "a wild count of segments"
    );
    if list.is_null() {
        rare();
        return if count == 0 { Ok(&[]) } else { Err(null(DAT_INVALID_ARG3)) };
    }
    // SAFETY: `list` holds `count` triplets, and a triplet has the layout of `Sge`.
    Ok(unsafe { slice::from_raw_parts(list.cast(), count as u32 as usize) })
}

/// The local buffer of `dat_ep_post_rdma_read_to_rmr`, as an SGE that holds an rkey for its lkey.
///
/// # Safety
/// The triplet is null or readable, and its memory stays valid until the read completes.
pub unsafe fn read_target(triplet: *const DAT_RMR_TRIPLET) -> Result<Sge> {
    // SAFETY: `triplet` is null or readable, and has the layout of `Sge`.
    unsafe { input(triplet.cast(), DAT_INVALID_ARG2) }.copied()
}

/// The remote address and rkey of an RDMA operation. One with no local segments has neither, and
/// its triplet is not read.
///
/// # Safety
/// If there are segments, the triplet is null or readable.
#[inline]
pub unsafe fn remote(segments: &[Sge], triplet: *const DAT_RMR_TRIPLET) -> Result<Remote> {
    if segments.is_empty() {
        rare();
        return Ok(Remote::default());
    }
    // SAFETY: there are segments, so `triplet` is null or readable.
    let triplet = unsafe { input(triplet, DAT_INVALID_ARG5) }?;
    Ok(Remote { address: triplet.virtual_address, key: triplet.rmr_context })
}

/// Copies private data, because it may be in a library buffer that this same call frees or moves.
///
/// # Safety
/// The pointer is null or readable for `size` bytes.
pub unsafe fn private_data(
    size: DAT_COUNT,
    data: DAT_PVOID,
    size_argument: DAT_RETURN_SUBTYPE,
) -> Result<Vec<u8>> {
    ensure!(
        size as u32 <= MAX_PRIVATE_DATA,
        DAT_INVALID_PARAMETER,
        size_argument,
        "no adapter carries {size} bytes of private data"
    );
    match size {
        0 => Ok(Vec::new()),
        _ if data.is_null() => Err(null(size_argument + 1)),
        // SAFETY: `data` is not null, so it is readable for `size` bytes.
        _ => Ok(unsafe { slice::from_raw_parts(data.cast(), size as usize) }.to_vec()),
    }
}

/// The `sin_zero` of an address, where `dat_ia_query` puts that of a second rail. A program that
/// fills in an address itself may leave anything there.
///
/// # Safety
/// `pointer` has been accepted by `address`.
pub unsafe fn address_hint(pointer: DAT_IA_ADDRESS_PTR) -> [u8; 8] {
    // SAFETY: an address of either family is at least as long as a `sockaddr_in`.
    unsafe { (&raw const (*pointer.cast::<libc::sockaddr_in>()).sin_zero).read_unaligned() }
}

/// # Safety
/// The pointer is null, or points to a whole address of the family that it names.
pub unsafe fn address(
    pointer: DAT_IA_ADDRESS_PTR,
    argument: DAT_RETURN_SUBTYPE,
) -> Result<SocketAddr> {
    if pointer.is_null() {
        return Err(null(argument));
    }
    // Programs take addresses out of messages, so one may be unaligned and have uninitialised
    // padding. The fields are therefore read one by one.
    let v4 = pointer.cast::<libc::sockaddr_in>();
    // SAFETY: an address of either family is at least as long as a `sockaddr_in`.
    let family = unsafe { (&raw const (*v4).sin_family).read_unaligned() };
    // Stock uDAPL's rdma_cm provider ignores the family, so some programs leave it unset.
    if i32::from(family) != libc::AF_INET6 {
        // SAFETY: an address that is not IPv6 is a whole `sockaddr_in`.
        let ip = unsafe { (&raw const (*v4).sin_addr.s_addr).read_unaligned() };
        // SAFETY: the port is in the same `sockaddr_in`.
        let port = unsafe { (&raw const (*v4).sin_port).read_unaligned() };
        return Ok((Ipv4Addr::from(u32::from_be(ip)), u16::from_be(port)).into());
    }
    let length = size_of::<libc::sockaddr_in6>() as libc::socklen_t;
    // SAFETY: an IPv6 address is readable for `length` bytes. They are copied, so need no alignment.
    let storage = unsafe { SockaddrStorage::from_raw(pointer, Some(length)) };
    storage.as_ref().and_then(netdev::socket_address).ok_or_else(|| {
        error!(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_MALFORMED, "the IPv6 address is unreadable")
    })
}
