/* Loads the library by its unversioned name, and unloads it while its thread is running. */
#include <dat2/udat.h>

#include <dlfcn.h>
#include <stdio.h>

#define FIND(function) ((__typeof__(function) *)dlsym(library, #function))

int main(void)
{
    DAT_IA_HANDLE open = NULL;

    for (int round = 0; round < 20; round++) {
        void *library = dlopen("libdat2.so", RTLD_NOW);
        DAT_EVD_HANDLE async = NULL;

        if (!library || (open && FIND(dat_ia_close)(open, DAT_CLOSE_GRACEFUL_FLAG)) ||
            FIND(dat_ia_openv)("tcp-lo", 8, &async, &open, 2, 0, DAT_FALSE) || dlclose(library))
            return printf("round %d has failed\n", round), 1;
    }
    return 0;
}
