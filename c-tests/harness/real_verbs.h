/* For code that stands in for a function of libibverbs, and passes the call on to a library
 * that is preloaded, or else to libibverbs. */
#ifndef REAL_VERBS_H
#define REAL_VERBS_H

#include <dlfcn.h>
#include <infiniband/verbs.h>

#define REAL(function)                                                                             \
    ({                                                                                             \
        static __typeof__(function) *_Atomic real_;                                                \
        if (!real_)                                                                                \
            real_ = dlsym(RTLD_NEXT, #function);                                                   \
        if (!real_)                                                                                \
            real_ = dlvsym(dlopen("libibverbs.so.1", RTLD_NOW), #function, "IBVERBS_1.1");         \
        real_;                                                                                     \
    })

#endif
