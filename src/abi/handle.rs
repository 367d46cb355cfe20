//! The exports that take a handle of any kind of object.

use super::{
    arguments::{context_bits, output},
    call,
    foreign::forward,
};
use crate::{dat::objects, spec::*};

/// Stores eight bytes of the program's own data with an object.
#[unsafe(no_mangle)]
pub extern "C" fn dat_set_consumer_context(handle: DAT_HANDLE, context: DAT_CONTEXT) -> DAT_RETURN {
    forward!(set_consumer_context_func(handle, context));
    call("dat_set_consumer_context", || {
        objects::with_context(handle, |stored| *stored = context_bits(context))
    })
}

/// Returns what dat_set_consumer_context has stored with an object, or zeros.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_get_consumer_context(
    handle: DAT_HANDLE,
    context: *mut DAT_CONTEXT,
) -> DAT_RETURN {
    forward!(get_consumer_context_func(handle, context));
    call("dat_get_consumer_context", || {
        let as_64 = objects::with_context(handle, |stored| *stored)?;
        // SAFETY: `context` is null or writable.
        let context = unsafe { output(context, DAT_INVALID_ARG2) }?;
        context.write(DAT_CONTEXT { as_64 });
        Ok(())
    })
}

/// Returns the kind of object that a handle names.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dat_get_handle_type(
    handle: DAT_HANDLE,
    kind: *mut DAT_HANDLE_TYPE,
) -> DAT_RETURN {
    forward!(get_handle_type_func(handle, kind));
    call("dat_get_handle_type", || {
        let found = objects::kind(handle)?;
        // SAFETY: `kind` is null or writable.
        let kind = unsafe { output(kind, DAT_INVALID_ARG2) }?;
        kind.write(found);
        Ok(())
    })
}
