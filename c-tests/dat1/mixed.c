/* A 1.2 source that also uses what only 2.0 has, which dat.pc allows. It opens the adapter named. */
#include <dat/udat.h>

#include <dat2/dat_ib_extensions.h>
#include <dat2/datrail.h>
#include <string.h>

int main(int argc, char **argv)
{
    DAT_PROVIDER_INFO first, *list[] = {&first};
    DAT_EVD_HANDLE async = DAT_HANDLE_NULL;
    DAT_IA_HANDLE ia;
    DAT_CNO_HANDLE cno;
    DAT_IA_ATTR attr;
    DATRAIL_TRAFFIC traffic;
    DAT_COUNT count;
    DAT_FD descriptor;

    return argc != 2 || dat_registry_list_providers(1, &count, list) || strcmp(first.ia_name, argv[1]) != 0 ||
           dat_ia_openv(first.ia_name, 8, &async, &ia, first.dapl_version_major, first.dapl_version_minor, DAT_FALSE) ||
           dat_ia_query(ia, NULL, DAT_IA_ALL, &attr, 0, NULL) || attr.extension_version != DAT_IB_EXTENSION_VERSION ||
           dat_cno_fd_create(ia, &descriptor, &cno) || datrail_query_traffic(ia, &traffic) ||
           dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG);
}
