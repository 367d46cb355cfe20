/* Preloaded into Intel MPI 2018. On a host with two RDMA devices it calls strtok with no string to
 * continue, on stock too, and today's glibc crashes on that. */
#include <string.h>

char *strtok(char *string, const char *delimiters)
{
    static char *rest;
    return string || rest ? strtok_r(string, delimiters, &rest) : NULL;
}
