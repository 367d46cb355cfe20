//! This library's own exports, which report traffic counters and the paths of a multipath
//! connection.

use super::{
    arguments::{output, store},
    call,
};
use crate::{
    dat::{count, counters, ep::Ep, handle::Handle, ia_attributes::name_field},
    spec::*,
    transport::Traffic,
};

fn to_c(traffic: Traffic) -> DATRAIL_TRAFFIC {
    let Traffic {
        operations_out,
        bytes_out,
        operations_in,
        bytes_in,
        errors,
        failovers,
        replayed_bytes,
    } = traffic;
    DATRAIL_TRAFFIC {
        operations_out,
        bytes_out,
        operations_in,
        bytes_in,
        errors,
        failovers,
        replayed_bytes,
    }
}

/// Returns the traffic that an IA or an EP has carried since it was created.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn datrail_query_traffic(
    ia_or_ep: DAT_HANDLE,
    traffic: *mut DATRAIL_TRAFFIC,
) -> DAT_RETURN {
    call("datrail_query_traffic", || {
        let found = counters::traffic(ia_or_ep)?;
        // SAFETY: `traffic` is null or writable.
        unsafe { output(traffic, DAT_INVALID_ARG2) }?.write(to_c(found));
        Ok(())
    })
}

/// Describes up to `capacity` of an EP's paths. `*total` gets the number that it has: at most 8,
/// and 0 unless it has a multipath connection.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn datrail_query_paths(
    ep: DAT_EP_HANDLE,
    capacity: DAT_COUNT,
    paths: *mut DATRAIL_PATH,
    total: *mut DAT_COUNT,
) -> DAT_RETURN {
    call("datrail_query_paths", || {
        let found = Handle::<Ep>::from_raw(ep).lock()?.paths();
        ensure!(capacity >= 0, DAT_INVALID_PARAMETER, DAT_INVALID_ARG2, "the capacity is negative");
        ensure!(
            capacity == 0 || !paths.is_null(),
            DAT_INVALID_PARAMETER,
            DAT_INVALID_ARG3,
            "the list is null"
        );
        // SAFETY: `total` is null or writable.
        unsafe { output(total, DAT_INVALID_ARG4) }?.write(count(found.len()));
        for (index, path) in found.iter().take(capacity as usize).enumerate() {
            let path = DATRAIL_PATH {
                local_address: name_field(&path.local.to_string()),
                remote_address: name_field(&path.remote.to_string()),
                is_up: path.is_up.into(),
                is_lead: path.is_lead.into(),
                traffic: to_c(path.traffic),
            };
            // SAFETY: `paths` has room for `capacity` entries, and `index` is less than that.
            unsafe { store(paths.add(index), path) };
        }
        Ok(())
    })
}
