//! The library's private heap.
//!
//! MPI registration caches hook `malloc`, `free`, `munmap` and the like, and call `dat_lmr_free`
//! from inside the hook. If the library allocated through those functions, it would be re-entered
//! while it holds its own locks. So it runs dlmalloc on pages that it maps by direct system calls.
//!
//! A fork takes no heap lock, because the host's own fork handlers may call the library. So a child
//! leaves its parent's heap alone, and starts the next one. It cannot trust even an unlocked heap:
//! the kernel copies pages that an MR has pinned at another instant than the rest. The byte after
//! each block records which heap the block came from.

use super::{
    pages::{self, MapFlags, ProtFlags},
    rank,
    sync::Mutex,
};
use dlmalloc::Dlmalloc;
use std::{
    alloc::{GlobalAlloc, Layout, System},
    ptr,
    sync::atomic::{AtomicU8, Ordering::Relaxed},
};

/// The number of private heaps, and also the heap number that stands for libc's allocator, which
/// serves a process that is as many forks away from the one that loaded the library.
const LIBC: u8 = 32;

/// The fuzzers' sanitizer sees only libc's allocator.
#[cfg_attr(not(feature = "fuzzing"), global_allocator)]
static ALLOCATOR: Allocator = Allocator::new();

/// Sends further allocations to libc, where valgrind and `mallinfo` can see them.
pub fn use_libc() {
    ALLOCATOR.current.store(LIBC, Relaxed);
}

/// False while a thread is allocating. A signal handler that has interrupted it must not allocate.
pub fn is_idle() -> bool {
    !ALLOCATOR.is_locked()
}

/// To be called in a forked child, before it allocates.
pub fn in_child() {
    ALLOCATOR.start_next_heap();
}

struct Allocator {
    heaps: [Mutex<rank::Heap, Dlmalloc<Pages>>; LIBC as usize],
    /// The number of the heap that new blocks come from.
    current: AtomicU8,
}

impl Allocator {
    const fn new() -> Self {
        Self {
            heaps: [const { Mutex::new(Dlmalloc::new_with_allocator(Pages)) }; LIBC as usize],
            current: AtomicU8::new(0),
        }
    }

    fn start_next_heap(&self) {
        if self.current.load(Relaxed) < LIBC {
            self.current.fetch_add(1, Relaxed);
        }
    }

    fn is_locked(&self) -> bool {
        self.heaps.get(usize::from(self.current.load(Relaxed))).is_some_and(Mutex::is_locked)
    }
}

/// `layout` with room for the heap's number after it.
fn with_heap_number(layout: Layout) -> Option<Layout> {
    Layout::from_size_align(layout.size() + 1, layout.align()).ok()
}

// SAFETY: every block comes from dlmalloc or libc with the size and alignment that were asked for,
// and goes back only to the heap that it came from.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(whole) = with_heap_number(layout) else { return ptr::null_mut() };
        let number = self.current.load(Relaxed);
        let block = match self.heaps.get(usize::from(number)) {
            // SAFETY: the alignment of a `Layout` is a power of two.
            Some(heap) => unsafe { heap.lock().malloc(whole.size(), whole.align()) },
            // SAFETY: the size is at least 1.
            None => unsafe { System.alloc(whole) },
        };
        if !block.is_null() {
            // SAFETY: the block is one byte longer than `layout`.
            unsafe { block.add(layout.size()).write(number) };
        }
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let Some(whole) = with_heap_number(layout) else { return };
        // SAFETY: `alloc` wrote this byte, which is outside what the caller may change.
        let number = unsafe { block.add(layout.size()).read() };
        match self.heaps.get(usize::from(number)) {
            // A block of a heap that is no longer in use is leaked.
            Some(_) if number != self.current.load(Relaxed) => {}
            // SAFETY: the block came from this heap, with this layout.
            Some(heap) => unsafe { heap.lock().free(block, whole.size(), whole.align()) },
            // SAFETY: the block came from libc, with this layout.
            None => unsafe { System.dealloc(block, whole) },
        }
    }
}

/// dlmalloc's source of memory.
struct Pages;

// SAFETY: `alloc` returns fresh anonymous mappings, and only ranges that dlmalloc gives back are
// unmapped.
unsafe impl dlmalloc::Allocator for Pages {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address that the kernel chooses, disturbs no other.
        let start =
            unsafe { pages::mmap_anonymous(ptr::null_mut(), size, access, MapFlags::PRIVATE) };
        (start.map_or(ptr::null_mut(), <*mut _>::cast), size, 0)
    }

    /// dlmalloc remaps only in `realloc`, which `Allocator` does not call.
    fn remap(&self, _start: *mut u8, _size: usize, _new_size: usize, _may_move: bool) -> *mut u8 {
        ptr::null_mut()
    }

    fn free_part(&self, start: *mut u8, size: usize, size_to_keep: usize) -> bool {
        self.free(start.wrapping_add(size_to_keep), size - size_to_keep)
    }

    fn free(&self, start: *mut u8, size: usize) -> bool {
        // SAFETY: dlmalloc has finished with the range, which came from `alloc`.
        unsafe { pages::munmap(start.cast(), size) }.is_ok()
    }

    fn can_release_part(&self, _flags: u32) -> bool {
        true
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        rustix::param::page_size()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_never_waits_for_a_heap_that_was_locked_at_the_fork() {
        let allocator = Allocator::new();
        let layout = Layout::from_size_align(100, 64).unwrap();
        // SAFETY: the layout is not empty.
        let allocate = || unsafe { allocator.alloc(layout) };
        // SAFETY: each block is freed once, with the layout that it was allocated with.
        let free = |block| unsafe { allocator.dealloc(block, layout) };

        let mut block = allocate();
        for heap in &allocator.heaps {
            std::mem::forget(heap.lock());
            // At a real fork, the lock is held by another thread.
            rank::note_unlocked(rank::Level::Heap);
            allocator.start_next_heap();
            free(block);
            block = allocate();
            assert!(!block.is_null() && block.addr().is_multiple_of(64));
        }
        allocator.start_next_heap();
        assert_eq!(allocator.current.load(Relaxed), LIBC);
        free(block);
    }
}
