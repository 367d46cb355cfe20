/* The program's own malloc, free, mmap and munmap.
 *
 * They count calls, and can act as an MPI library's registration cache does: take a lock, and
 * free and create LMRs, on whichever thread made the call. TEST_HOOKS=1 switches that on for every
 * test. The linker's --wrap tells the cache which PZs exist. */
#include "hooks.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void __libc_free(void *);
DAT_RETURN __real_dat_pz_create(DAT_IA_HANDLE, DAT_PZ_HANDLE *);
DAT_RETURN __real_dat_pz_free(DAT_PZ_HANDLE);
DAT_RETURN __real_dat_ia_close(DAT_IA_HANDLE, DAT_CLOSE_FLAGS);

enum { MAX_PZS = 4, MAX_STALE = 64 };

__thread long hook_calls;
bool cache_is_on;
_Atomic long cache_frees;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread bool holds_lock;
/* One LMR in each PZ, which every hook call replaces. */
static struct entry {
    DAT_IA_HANDLE ia;
    DAT_PZ_HANDLE pz;
    DAT_LMR_HANDLE lmr;
} entries[MAX_PZS];
/* LMRs of the test's own, which the next hook call frees. */
static DAT_LMR_HANDLE stale[MAX_STALE];
static int stale_count;

static void lock_cache(void)
{
    pthread_mutex_lock(&lock);
    holds_lock = true;
}

static void unlock_cache(void)
{
    holds_lock = false;
    pthread_mutex_unlock(&lock);
}

static void free_lmr(struct entry *entry)
{
    if (entry->lmr && dat_lmr_free(entry->lmr) == DAT_SUCCESS)
        cache_frees++;
    entry->lmr = NULL;
}

static void free_stale_lmrs(void)
{
    for (; stale_count > 0; cache_frees++)
        OK(dat_lmr_free(stale[--stale_count]));
}

static void on_hook(void)
{
    static char byte;
    int saved_errno = errno;

    if (holds_lock)
        return;
    hook_calls++;
    if (!cache_is_on)
        return;
    lock_cache();
    free_stale_lmrs();
    for (struct entry *entry = entries; entry < entries + MAX_PZS; entry++) {
        free_lmr(entry);
        /* Registering fails in the tests that limit locked memory, and leaves the handle null. */
        if (entry->pz)
            dat_lmr_create(entry->ia, DAT_MEM_TYPE_VIRTUAL, (DAT_REGION_DESCRIPTION){.for_va = &byte},
                           1, entry->pz, DAT_MEM_PRIV_LOCAL_READ_FLAG, DAT_VA_TYPE_VA, &entry->lmr,
                           &(DAT_LMR_CONTEXT){0}, NULL, NULL, NULL);
    }
    unlock_cache();
    errno = saved_errno;
}

void free_in_next_hook(DAT_LMR_HANDLE lmr)
{
    lock_cache();
    CHECK(stale_count < MAX_STALE);
    stale[stale_count++] = lmr;
    unlock_cache();
}

void *malloc(size_t size)
{
    on_hook();
    return __libc_malloc(size);
}

void *calloc(size_t count, size_t size)
{
    on_hook();
    return __libc_calloc(count, size);
}

void *realloc(void *block, size_t size)
{
    on_hook();
    return __libc_realloc(block, size);
}

void free(void *block)
{
    on_hook();
    __libc_free(block);
}

int munmap(void *start, size_t size)
{
    on_hook();
    return syscall(SYS_munmap, start, size);
}

/* Calls of mmap are only counted. A heap may never shrink, so munmap alone would miss the library's. */
void *mmap(void *start, size_t size, int protection, int flags, int descriptor, off_t offset)
{
    hook_calls += !holds_lock;
    return (void *)syscall(SYS_mmap, start, size, protection, flags, descriptor, offset);
}

void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

DAT_RETURN __wrap_dat_pz_create(DAT_IA_HANDLE ia, DAT_PZ_HANDLE *pz)
{
    DAT_RETURN code = __real_dat_pz_create(ia, pz);

    if (code != DAT_SUCCESS || !cache_is_on)
        return code;
    lock_cache();
    for (struct entry *entry = entries; entry < entries + MAX_PZS; entry++) {
        if (!entry->pz) {
            *entry = (struct entry){.ia = ia, .pz = *pz};
            break;
        }
    }
    unlock_cache();
    return code;
}

/* Frees the cache's LMRs in an IA or a PZ that is about to be freed. */
static void leave(DAT_HANDLE owner)
{
    if (!cache_is_on)
        return;
    lock_cache();
    free_stale_lmrs();
    for (struct entry *entry = entries; entry < entries + MAX_PZS; entry++) {
        if (entry->ia == owner || entry->pz == owner) {
            free_lmr(entry);
            *entry = (struct entry){0};
        }
    }
    unlock_cache();
}

DAT_RETURN __wrap_dat_pz_free(DAT_PZ_HANDLE pz)
{
    leave(pz);
    return __real_dat_pz_free(pz);
}

DAT_RETURN __wrap_dat_ia_close(DAT_IA_HANDLE ia, DAT_CLOSE_FLAGS flags)
{
    leave(ia);
    return __real_dat_ia_close(ia, flags);
}

/* A forked child has none of its parent's objects, nor the thread that may have held the lock. */
static void empty_cache(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    memset(entries, 0, sizeof entries);
    stale_count = 0;
}

__attribute__((constructor)) static void start_hooks(void)
{
    pthread_atfork(NULL, NULL, empty_cache);
    cache_is_on = getenv("TEST_HOOKS");
}
