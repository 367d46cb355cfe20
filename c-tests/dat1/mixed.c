/* A 1.2 source that also uses what only 2.0 has, which dat.pc allows. It opens the adapter named, which
 * must be the last that is listed. */
#include <dat/udat.h>

#include <dat2/dat_ib_extensions.h>
#include <dat2/datrail.h>
#include <string.h>

int main(int argc, char **argv)
{
    DAT_PROVIDER_INFO listed[64], *list[64], *last;
    DAT_EVD_HANDLE async = DAT_HANDLE_NULL;
    DAT_IA_HANDLE ia;
    DAT_CNO_HANDLE cno;
    DAT_IA_ATTR attr;
    DATRAIL_TRAFFIC traffic;
    DAT_COUNT count;
    DAT_FD descriptor;

    for (count = 0; count < 64; count++)
        list[count] = &listed[count];
    if (argc != 2 || dat_registry_list_providers(count, &count, list))
        return 1;
    last = &listed[count - 1];
    return strcmp(last->ia_name, argv[1]) != 0 ||
           dat_ia_openv(last->ia_name, 8, &async, &ia, last->dapl_version_major, last->dapl_version_minor, DAT_FALSE) ||
           dat_ia_query(ia, NULL, DAT_IA_ALL, &attr, 0, NULL) || attr.extension_version != DAT_IB_EXTENSION_VERSION ||
           dat_cno_fd_create(ia, &descriptor, &cno) || datrail_query_traffic(ia, &traffic) ||
           dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG);
}
