/* When dat_registry_list_providers lists tcp-lo. */
#include "fixture.h"

static bool lists_loopback(void)
{
    DAT_PROVIDER_INFO adapters[64], *pointers[COUNT(adapters)];
    DAT_COUNT count;

    for (int i = 0; i < COUNT(adapters); i++)
        pointers[i] = &adapters[i];
    OK(dat_registry_list_providers(COUNT(adapters), &count, pointers));
    for (int i = 0; i < count; i++)
        if (strcmp(adapters[i].ia_name, "tcp-lo") == 0)
            return true;
    return false;
}

TEST(loopback_is_listed_beside_a_working_adapter_only_when_it_is_named)
{
    use_dat_conf("other u2.0 nonthreadsafe default libdatrail-tcp.so.2 dapl.2.0 \"lo 0\" \"\"\n");
    CHECK(!lists_loopback());
    setenv("DATRAIL_IA", "tcp-lo", 1);
    CHECK(lists_loopback());
}

TEST(loopback_is_listed_when_no_other_adapter_works)
{
    if (!getenv("IN_OWN_NETWORK") || access("/sys/class/infiniband", F_OK) == 0)
        skip("this host may have other adapters");
    use_dat_conf("other u2.0 nonthreadsafe default libdatrail-tcp.so.2 dapl.2.0 \"absent0 0\" \"\"\n");
    CHECK(lists_loopback());
}
