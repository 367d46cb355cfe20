//! Converts return codes. 2.0 has inserted two subtypes, and has renumbered `DAT_NOT_IMPLEMENTED`.

use datrail_spec::*;

const INSERTED: [DAT_RETURN_SUBTYPE; 2] = [DAT_INVALID_HANDLE_CSP, DAT_INVALID_STATE_SRQ_SHUTDOWN];

#[inline(always)]
pub fn to_dat1(code: DAT_RETURN) -> DAT_RETURN {
    // A poll of an empty EVD is as frequent as a success.
    if code & !(DAT_CLASS_ERROR | DAT_QUEUE_EMPTY) == 0 { code } else { renumber(code) }
}

#[cold]
fn renumber(code: DAT_RETURN) -> DAT_RETURN {
    let subtype = code & DAT_SUBTYPE_MASK;
    let class_and_type = match code & DAT_TYPE_MASK {
        DAT_NOT_IMPLEMENTED => dat1::DAT_NOT_IMPLEMENTED,
        _ => code & !DAT_SUBTYPE_MASK,
    };
    if INSERTED.contains(&subtype) {
        return class_and_type;
    }
    class_and_type | (subtype - INSERTED.iter().map(|&it| u32::from(it < subtype)).sum::<u32>())
}

/// The code for which 2.0's `dat_strerror` gives the names that this one has in 1.2.
pub fn to_dat2(code: DAT_RETURN) -> DAT_RETURN {
    let skip = |subtype, inserted| subtype + u32::from(subtype >= inserted);
    let subtype = INSERTED.into_iter().fold(code & DAT_SUBTYPE_MASK, skip);
    code & !DAT_SUBTYPE_MASK | subtype.min(DAT_SUBTYPE_MASK)
}

/// Renumbers `DAT_INVALID_ARGn` for a function whose 2.0 prototype has further arguments, at the
/// positions `added`.
pub fn without_arguments(code: DAT_RETURN, added: &[DAT_RETURN_SUBTYPE]) -> DAT_RETURN {
    match code & DAT_SUBTYPE_MASK {
        argument @ DAT_INVALID_ARG1..=DAT_INVALID_ARG10 => {
            code - added.iter().map(|&it| u32::from(it < argument)).sum::<u32>()
        }
        _ => code,
    }
}
