//! A software PD: registers memory, once it has checked that the range is mapped, and creates SRQs.

use super::{
    arrivals::Arrivals,
    keys::{Keys, Need},
    receives::SharedQueue,
};
use crate::transport::{self, Access, Error, Fault, Memory, Result, Sge};
use nix::errno::Errno;
use std::{ops::Range, sync::Arc};

pub struct Domain {
    pub keys: Arc<Keys>,
    pub arrivals: Arc<Arrivals>,
}

impl transport::Domain for Domain {
    fn register(&self, memory: Memory, access: Access) -> Result<Box<dyn transport::Region>> {
        check_mapped(memory, access.is_written()).map_err(|errno| {
            let length = memory.length();
            let address = memory.address();
            Error::os(format_args!("register {length} bytes at {address:#x}"), errno).with_advice(
                Fault::NoResources,
                "check that the range is mapped, with those privileges",
            )
        })?;
        self.keys.add(memory, access, None)
    }

    fn place_arrived_data(&self) {
        self.arrivals.place();
    }

    fn load_inline(&self, segments: &[Sge], out: &mut [u8]) -> bool {
        self.keys.load_inline(segments, out)
    }

    fn store(&self, segments: &[Sge], bytes: &[u8]) -> bool {
        let memory = self.keys.grant(segments, 0..bytes.len() as u32, Need::LocalWrite);
        memory.map(|memory| memory.store_in_order(bytes)).is_ok()
    }

    fn create_shared_queue(
        &self,
        _depth: u32,
        _segments: u32,
    ) -> Result<Arc<dyn transport::SharedQueue>> {
        Ok(Arc::new(SharedQueue::new(self.keys.clone())))
    }
}

/// Checks that `memory` is mapped with the rights needed, by faulting its pages in as `ibv_reg_mr`
/// would. It pins none.
fn check_mapped(memory: Memory, is_written: bool) -> nix::Result<()> {
    // SAFETY: `sysconf` takes no pointer, and has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64;
    let start = memory.address() / page * page;
    let end = memory.address().checked_add(memory.length()).ok_or(Errno::EFAULT)?;
    let advice = if is_written { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: `MADV_POPULATE_*` changes no contents, and fails on a range that is not mapped.
    let advise =
        |start: u64, length: u64| unsafe { libc::madvise(start as _, length as _, advice) };
    // An empty range tests for `MADV_POPULATE_*`, which kernels before 5.14 lack.
    if advise(0, 0) == 0 {
        return Errno::result(advise(start, end - start)).map(drop);
    }
    let maps = std::fs::read("/proc/self/maps").map_err(|_| Errno::last())?;
    let maps = String::from_utf8_lossy(&maps);
    maps_allow(&maps, start..end, if is_written { "rw" } else { "r" })
        .then_some(())
        .ok_or(Errno::EFAULT)
}

/// Whether the text of `/proc/self/maps` gives `rights` for all of `wanted`.
fn maps_allow(maps: &str, wanted: Range<u64>, rights: &str) -> bool {
    let areas = maps.lines().filter_map(|line| {
        let (range, rest) = line.split_once(' ')?;
        let (start, end) = range.split_once('-')?;
        let area = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        rest.starts_with(rights).then_some(area)
    });
    areas.fold(wanted.start, |next, area| if area.contains(&next) { area.end } else { next })
        >= wanted.end
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_must_be_mapped_throughout_with_the_requested_rights() {
        let maps = "1000-2000 rw-p 0\n2000-3000 rw-s 0\n3000-4000 r--p 0\n5000-6000 rw-p 0\n";
        assert!(maps_allow(maps, 0x1000..0x3000, "rw"));
        assert!(maps_allow(maps, 0x1000..0x4000, "r"));
        assert!(!maps_allow(maps, 0x1000..0x3001, "rw"));
        assert!(!maps_allow(maps, 0x3000..0x5001, "r"));
        assert!(!maps_allow(maps, 0..0x1001, "r"));
    }
}
