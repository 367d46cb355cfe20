/* The hooks on malloc, free, mmap and munmap in hooks.c. */
#ifndef HOOKS_H
#define HOOKS_H

#include "fixture.h"

/* How often this thread has entered a hook. */
extern __thread long hook_calls;
/* Whether each hook call frees and creates LMRs. Set it before the adapter is opened. */
extern bool cache_is_on;
/* How many LMRs the hooks have freed. */
extern _Atomic long cache_frees;

void free_in_next_hook(DAT_LMR_HANDLE lmr);

#endif
