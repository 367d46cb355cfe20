//! Reading and writing a caller's pointers.

use crate::{
    dat::{
        Error, Result,
        handle::{Handle, Object},
    },
    spec::*,
    transport::{Remote, Sge, netdev},
};
use nix::sys::socket::{SockaddrLike, SockaddrStorage};
use std::{
    ffi::c_char,
    mem::MaybeUninit,
    net::{Ipv4Addr, SocketAddr},
    slice,
};

/// More than any adapter takes, so that a wild count is refused before anything is read.
const MAX_SEGMENTS: u32 = 1024;
const MAX_PRIVATE_DATA: u32 = 256;

const _: () = assert!(size_of::<Sge>() == size_of::<DAT_LMR_TRIPLET>());

#[cold]
fn null(argument: DAT_RETURN_SUBTYPE) -> Error {
    error!(DAT_INVALID_PARAMETER, argument, "a pointer that is needed is null")
}

/// # Safety
/// The pointer is null or readable.
#[inline]
pub unsafe fn input<'a, T>(pointer: *const T, argument: DAT_RETURN_SUBTYPE) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or_else(|| null(argument))
}

/// # Safety
/// The pointer is null or writable.
#[inline]
pub unsafe fn output<'a, T>(
    pointer: *mut T,
    argument: DAT_RETURN_SUBTYPE,
) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: the caller's promise; what is there now is never read.
    unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() }.ok_or_else(|| null(argument))
}

/// Writes an output that the caller need not ask for.
///
/// # Safety
/// The pointer is null or writable.
pub unsafe fn store<T>(pointer: *mut T, value: T) {
    if !pointer.is_null() {
        // SAFETY: the caller's promise.
        unsafe { pointer.write(value) };
    }
}

/// Makes an object and hands its handle out, if there is somewhere to put it.
///
/// # Safety
/// `out` is null or writable.
pub unsafe fn create<T: Object>(
    out: *mut DAT_HANDLE,
    argument: DAT_RETURN_SUBTYPE,
    make: impl FnOnce() -> Result<Handle<T>>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { output(out, argument) }?.write(make()?.raw());
    Ok(())
}

/// Answers a query with all fields. Programs pass masks of the wrong family, so none is read.
///
/// # Safety
/// `out` is null or writable.
pub unsafe fn query<T: Object, P>(
    handle: DAT_HANDLE,
    out: *mut P,
    parameters: impl FnOnce(&mut T) -> P,
) -> Result<()> {
    let mut object = Handle::<T>::from_raw(handle).lock()?;
    // SAFETY: the caller's promise.
    unsafe { output(out, DAT_INVALID_ARG3) }?.write(parameters(&mut object));
    Ok(())
}

/// Frees an object that nothing can be using.
pub fn free<T: Object>(handle: DAT_HANDLE) -> Result<()> {
    Handle::<T>::from_raw(handle).remove_if(|_| Ok(())).map(drop)
}

#[inline]
pub fn context_bits(context: DAT_CONTEXT) -> u64 {
    // SAFETY: every member is eight plain bytes.
    unsafe { context.as_64 }
}

/// Any type but the zero-based one means virtual addresses, as in stock.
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
    // SAFETY: the caller's promise.
    let bytes = unsafe {
        slice::from_raw_parts(pointer.cast(), libc::strnlen(pointer, DAT_NAME_MAX_LENGTH))
    };
    ensure!(
        bytes.len() < DAT_NAME_MAX_LENGTH,
        DAT_INVALID_PARAMETER,
        argument,
        "the name is too long"
    );
    Ok(String::from_utf8_lossy(bytes).into_owned())
}

/// A count, which is the call's second argument, and its list, the third.
///
/// # Safety
/// The list is null or holds `count` triplets, whose memory the program lends to the operation.
#[inline]
pub unsafe fn segments<'a>(count: DAT_COUNT, list: *const DAT_LMR_TRIPLET) -> Result<&'a [Sge]> {
    if (count as u32).wrapping_sub(1) < MAX_SEGMENTS && !list.is_null() {
        // SAFETY: the caller's promise; the two types have one layout.
        return Ok(unsafe { slice::from_raw_parts(list.cast(), count as usize) });
    }
    ensure!(
        count as u32 <= MAX_SEGMENTS,
        DAT_INVALID_PARAMETER,
        DAT_INVALID_ARG2,
        "a wild count of segments"
    );
    if count == 0 { Ok(&[]) } else { Err(null(DAT_INVALID_ARG3)) }
}

/// An operation with no segments has no remote side, and its triplet is not read.
///
/// # Safety
/// If there are segments, the triplet is null or readable.
#[inline]
pub unsafe fn remote(segments: &[Sge], triplet: *const DAT_RMR_TRIPLET) -> Result<Remote> {
    if segments.is_empty() {
        return Ok(Remote::default());
    }
    // SAFETY: the caller's promise.
    let triplet = unsafe { input(triplet, DAT_INVALID_ARG5) }?;
    Ok(Remote { address: triplet.virtual_address, key: triplet.rmr_context })
}

/// A copy, since the data may be in a buffer that the call itself frees or moves.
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
        // SAFETY: the caller's promise.
        _ => Ok(unsafe { slice::from_raw_parts(data.cast(), size as usize) }.to_vec()),
    }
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
    let short = pointer.cast::<libc::sockaddr_in>();
    // SAFETY: the caller's promise. Addresses come out of messages, so none is taken as aligned,
    // and their padding may be unset.
    let (family, ip, port) = unsafe {
        (
            (&raw const (*short).sin_family).read_unaligned(),
            (&raw const (*short).sin_addr.s_addr).read_unaligned(),
            (&raw const (*short).sin_port).read_unaligned(),
        )
    };
    // Stock's rdma_cm provider ignores the family, so some programs leave it unset.
    if i32::from(family) != libc::AF_INET6 {
        return Ok((Ipv4Addr::from(u32::from_be(ip)), u16::from_be(port)).into());
    }
    let length = size_of::<libc::sockaddr_in6>() as libc::socklen_t;
    // SAFETY: as above; this copies the bytes.
    let storage = unsafe { SockaddrStorage::from_raw(pointer, Some(length)) };
    storage.as_ref().and_then(netdev::socket_address).ok_or_else(|| {
        error!(DAT_INVALID_ADDRESS, DAT_INVALID_ADDRESS_MALFORMED, "the IPv6 address is unreadable")
    })
}
