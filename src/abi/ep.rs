//! The `dat_ep_*` exports that create, connect and free an endpoint (EP), DAT's counterpart of a
//! QP. Posting is in `dto`.

use super::{
    arguments::{self, input, output, store},
    call,
    foreign::forward,
};
use crate::{
    dat::{
        Result, duration,
        ep::{Attributes, ConnectOptions, Destination, Ep, PartHandles},
        handle::Handle,
    },
    spec::*,
};

fn resources(
    pz: DAT_PZ_HANDLE,
    receive: DAT_EVD_HANDLE,
    request: DAT_EVD_HANDLE,
    connect: DAT_EVD_HANDLE,
) -> PartHandles {
    PartHandles {
        pz: Handle::optional(pz),
        receive_evd: Handle::optional(receive),
        request_evd: Handle::optional(request),
        connect_evd: Handle::optional(connect),
    }
}

/// Checks the arguments that all the connect calls share. `size_argument` is the position of `size`
/// in the export's arguments; the timeout always comes just before it.
///
/// # Safety
/// `data` is null or readable for `size` bytes.
unsafe fn options(
    timeout: DAT_TIMEOUT,
    size: DAT_COUNT,
    data: DAT_PVOID,
    size_argument: DAT_RETURN_SUBTYPE,
    qos: DAT_QOS,
    flags: DAT_CONNECT_FLAGS,
) -> Result<ConnectOptions> {
    ensure!(timeout != 0, DAT_INVALID_PARAMETER, size_argument - 1, "the timeout is 0");
    // SAFETY: `data` is null or readable for `size` bytes.
    let private_data = unsafe { arguments::private_data(size, data, size_argument) }?;
    Ok(ConnectOptions {
        hint: None,
        timeout: duration(timeout),
        private_data,
        qos,
        flags,
        size_argument,
    })
}

/// Creates an EP. With null attributes, its send and receive queues each hold 16 operations of up
/// to 4 segments. A queue whose EVD is null cannot be posted to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ep_create(
    ia: DAT_IA_HANDLE,
    pz: DAT_PZ_HANDLE,
    recv_evd: DAT_EVD_HANDLE,
    request_evd: DAT_EVD_HANDLE,
    connect_evd: DAT_EVD_HANDLE,
    attr: *const DAT_EP_ATTR,
    ep: *mut DAT_EP_HANDLE,
) -> DAT_RETURN {
    forward!(ep_create_func(ia, pz, recv_evd, request_evd, connect_evd, attr, ep));
    call("dat_ep_create", || {
        let resources = resources(pz, recv_evd, request_evd, connect_evd);
        // SAFETY: `attr` is null or readable.
        let wanted = unsafe { attr.as_ref() }.map(Attributes::from_c);
        // SAFETY: `ep` is null or writable.
        let ep = unsafe { output(ep, DAT_INVALID_ARG7) }?;
        ep.write(Ep::create(Handle::from_raw(ia), resources, None, wanted)?.raw());
        Ok(())
    })
}

/// Creates an EP that takes its receives from an SRQ.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ep_create_with_srq(
    ia: DAT_IA_HANDLE,
    pz: DAT_PZ_HANDLE,
    recv_evd: DAT_EVD_HANDLE,
    request_evd: DAT_EVD_HANDLE,
    connect_evd: DAT_EVD_HANDLE,
    srq: DAT_SRQ_HANDLE,
    attr: *const DAT_EP_ATTR,
    ep: *mut DAT_EP_HANDLE,
) -> DAT_RETURN {
    forward!(ep_create_with_srq_func(ia, pz, recv_evd, request_evd, connect_evd, srq, attr, ep));
    call("dat_ep_create_with_srq", || {
        let resources = resources(pz, recv_evd, request_evd, connect_evd);
        // SAFETY: `attr` is null or readable.
        let wanted = unsafe { attr.as_ref() }.map(Attributes::from_c);
        let srq = Some(Handle::from_raw(srq));
        // SAFETY: `ep` is null or writable.
        let ep = unsafe { output(ep, DAT_INVALID_ARG8) }?;
        ep.write(Ep::create(Handle::from_raw(ia), resources, srq, wanted)?.raw());
        Ok(())
    })
}

/// Describes an EP. Every field is filled, whatever the mask.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ep_query(
    ep: DAT_EP_HANDLE,
    mask: DAT_EP_PARAM_MASK,
    param: *mut DAT_EP_PARAM,
) -> DAT_RETURN {
    forward!(ep_query_func(ep, mask, param));
    call("dat_ep_query", || {
        let ep = Ep::lock_current(Handle::from_raw(ep))?;
        // SAFETY: `param` is null or writable.
        unsafe { output(param, DAT_INVALID_ARG3) }?.write(ep.parameters());
        Ok(())
    })
}

/// Changes the PZ, EVDs or attributes of an EP that has not yet connected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ep_modify(
    ep: DAT_EP_HANDLE,
    mask: DAT_EP_PARAM_MASK,
    param: *const DAT_EP_PARAM,
) -> DAT_RETURN {
    forward!(ep_modify_func(ep, mask, param));
    call("dat_ep_modify", || {
        let mut ep = Handle::<Ep>::from_raw(ep).lock()?;
        // SAFETY: `param` is null or readable.
        let param = unsafe { input(param, DAT_INVALID_ARG3) }?;
        ep.modify(mask, param)
    })
}

/// Returns an EP's state, and whether it has no receives and no requests outstanding. Any of the
/// outputs may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ep_get_status(
    ep: DAT_EP_HANDLE,
    state: *mut DAT_EP_STATE,
    recv_idle: *mut DAT_BOOLEAN,
    request_idle: *mut DAT_BOOLEAN,
) -> DAT_RETURN {
    forward!(ep_get_status_func(ep, state, recv_idle, request_idle));
    call("dat_ep_get_status", || {
        let status = Ep::lock_current(Handle::from_raw(ep))?.status();
        // SAFETY: each of the three outputs is null or writable.
        unsafe {
            store(state, status.state);
            store(recv_idle, status.recv_idle);
            store(request_idle, status.request_idle);
        }
        Ok(())
    })
}

/// Starts to connect. One event on the EP's connect EVD reports the outcome.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ep_connect(
    ep: DAT_EP_HANDLE,
    address: DAT_IA_ADDRESS_PTR,
    qualifier: DAT_CONN_QUAL,
    timeout: DAT_TIMEOUT,
    private_data_size: DAT_COUNT,
    private_data: DAT_PVOID,
    qos: DAT_QOS,
    flags: DAT_CONNECT_FLAGS,
) -> DAT_RETURN {
    forward!(ep_connect_func(
        ep,
        address,
        qualifier,
        timeout,
        private_data_size,
        private_data,
        qos,
        flags
    ));
    call("dat_ep_connect", || {
        let mut ep = Handle::<Ep>::from_raw(ep).lock()?;
        // SAFETY: `address` is null or points to a whole socket address.
        let mut peer = unsafe { arguments::address(address, DAT_INVALID_ARG2) }?;
        peer.set_port(0);
        // SAFETY: `address` has just been accepted.
        let hint = Some(unsafe { arguments::address_hint(address) });
        // SAFETY: `private_data` is null or readable for `private_data_size` bytes.
        let options = unsafe {
            options(timeout, private_data_size, private_data, DAT_INVALID_ARG5, qos, flags)
        }?;
        ep.connect(peer, qualifier, ConnectOptions { hint, ..options })
    })
}

/// As dat_ep_connect, with the port of `address` as the connection qualifier.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ep_common_connect(
    ep: DAT_EP_HANDLE,
    address: DAT_IA_ADDRESS_PTR,
    timeout: DAT_TIMEOUT,
    private_data_size: DAT_COUNT,
    private_data: DAT_PVOID,
) -> DAT_RETURN {
    forward!(ep_common_connect_func(ep, address, timeout, private_data_size, private_data));
    call("dat_ep_common_connect", || {
        let mut ep = Handle::<Ep>::from_raw(ep).lock()?;
        // SAFETY: `address` is null or points to a whole socket address.
        let peer = unsafe { arguments::address(address, DAT_INVALID_ARG2) }?;
        // SAFETY: `address` has just been accepted.
        let hint = Some(unsafe { arguments::address_hint(address) });
        ensure!(
            peer.port() != 0,
            DAT_INVALID_ADDRESS,
            DAT_INVALID_ADDRESS_MALFORMED,
            "the port is 0"
        );
        let qos = DAT_QOS_BEST_EFFORT;
        let flags = DAT_CONNECT_DEFAULT_FLAG;
        // SAFETY: `private_data` is null or readable for `private_data_size` bytes.
        let options = unsafe {
            options(timeout, private_data_size, private_data, DAT_INVALID_ARG4, qos, flags)
        }?;
        ep.connect(peer, peer.port().into(), ConnectOptions { hint, ..options })
    })
}

/// Connects `ep` to the same address and qualifier as the EP `connected`, with the same flags.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ep_dup_connect(
    ep: DAT_EP_HANDLE,
    connected: DAT_EP_HANDLE,
    timeout: DAT_TIMEOUT,
    private_data_size: DAT_COUNT,
    private_data: DAT_PVOID,
    qos: DAT_QOS,
) -> DAT_RETURN {
    forward!(ep_dup_connect_func(ep, connected, timeout, private_data_size, private_data, qos));
    call("dat_ep_dup_connect", || {
        let Destination { address, qualifier, flags } =
            Handle::<Ep>::from_raw(connected).lock()?.destination()?;
        // SAFETY: `private_data` is null or readable for `private_data_size` bytes.
        let options = unsafe {
            options(timeout, private_data_size, private_data, DAT_INVALID_ARG4, qos, flags)
        }?;
        Handle::<Ep>::from_raw(ep).lock()?.connect(address, qualifier, options)
    })
}

/// Ends a connection, or an attempt to connect. A graceful disconnect first lets the posted
/// requests complete. Operations that remain complete as flushed, before the connection event. The
/// call also succeeds on an EP that is already disconnected.
#[unsafe(no_mangle)]
pub extern "C" fn dat_ep_disconnect(ep: DAT_EP_HANDLE, flags: DAT_CLOSE_FLAGS) -> DAT_RETURN {
    forward!(ep_disconnect_func(ep, flags));
    call("dat_ep_disconnect", || {
        Ep::disconnect(Handle::from_raw(ep), flags == DAT_CLOSE_GRACEFUL_FLAG)
    })
}

/// Makes a disconnected EP ready for another connection.
#[unsafe(no_mangle)]
pub extern "C" fn dat_ep_reset(ep: DAT_EP_HANDLE) -> DAT_RETURN {
    forward!(ep_reset_func(ep));
    call("dat_ep_reset", || Ep::reset(Handle::from_raw(ep)))
}

/// Disconnects an EP abruptly, and frees it. Its events stay queued on their EVDs.
#[unsafe(no_mangle)]
pub extern "C" fn dat_ep_free(ep: DAT_EP_HANDLE) -> DAT_RETURN {
    forward!(ep_free_func(ep));
    call("dat_ep_free", || Ep::free(Handle::from_raw(ep)))
}

/// Returns how many of the EP's receives have not completed, or DAT_VALUE_UNKNOWN while it is
/// connected and uses an SRQ. `*span` gets the same value. Either output may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_ep_recv_query(
    ep: DAT_EP_HANDLE,
    allocated: *mut DAT_COUNT,
    span: *mut DAT_COUNT,
) -> DAT_RETURN {
    forward!(ep_recv_query_func(ep, allocated, span));
    call("dat_ep_recv_query", || {
        let mut ep = Ep::settle(Handle::from_raw(ep).lock()?)?;
        let held = ep.receives_held().unwrap_or(DAT_VALUE_UNKNOWN);
        // SAFETY: each of the two outputs is null or writable.
        unsafe {
            store(allocated, held);
            store(span, held);
        }
        Ok(())
    })
}

/// Sets limits on the receives that an EP holds. Above `soft`, one event goes to the async EVD,
/// with the reason DAT_SRQ_SOFT_HIGH_WATERMARK_EVENT. Above `hard`, the connection breaks.
#[unsafe(no_mangle)]
pub extern "C" fn dat_ep_set_watermark(
    ep: DAT_EP_HANDLE,
    soft: DAT_COUNT,
    hard: DAT_COUNT,
) -> DAT_RETURN {
    forward!(ep_set_watermark_func(ep, soft, hard));
    call("dat_ep_set_watermark", || Handle::<Ep>::from_raw(ep).lock()?.set_watermarks(soft, hard))
}
