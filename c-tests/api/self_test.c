/* The self-test of a device's `rq_psn`. */
#include "fixture.h"
#include "real_verbs.h"

#include <stdatomic.h>

static atomic_bool holds_queries, is_query_held;

int ibv_query_qp(struct ibv_qp *queue_pair, struct ibv_qp_attr *attr, int mask, struct ibv_qp_init_attr *init_attr)
{
    is_query_held = holds_queries;
    UNTIL(!holds_queries);
    return REAL(ibv_query_qp)(queue_pair, attr, mask, init_attr);
}

static struct adapter *open_for_paths(void)
{
    if (is_on_tcp())
        skip("TCP needs no self-test");
    setenv("DATRAIL_MULTIPATH", "always", 1);
    struct adapter *adapter = open_adapter();
    if (!adapter->provider.supports_multipath)
        skip("the adapter has no multipath");
    return adapter;
}

/* The query waits for a self-test that is under way. */
static const char *verdict(struct adapter *adapter)
{
    OK(dat_ia_query(adapter->ia, NULL, 0, NULL, DAT_PROVIDER_FIELD_ALL, &adapter->provider));
    return provider_value(&adapter->provider, "DATRAIL_EXACT_FAILOVER");
}

static long error_counts(struct adapter *adapter)
{
    char command[500];

    snprintf(command, sizeof command,
             "cd /sys/class/infiniband/%s/ports/1/hw_counters && cat *_err *_request"
             " | awk '{sum += $1} END {if (NR > 5) print sum}'",
             adapter->attr.adapter_name);
    return number_from(command);
}

OURS(the_self_test_judges_the_device_and_raises_no_error_counter, "multipath")
{
    need("IN_LAB");
    struct side a = new_side(open_for_paths()), b = new_side(a.adapter);
    bool is_wrong = has_profile("irdma") || has_profile("hfi1") || has_profile("psn-ahead") || has_profile("clamped-mtu");
    long errors = error_counts(a.adapter);

    EQUAL(strcmp(verdict(a.adapter), "UNKNOWN"), 0);
    join(&a, &b);
    EQUAL(strcmp(verdict(a.adapter), is_wrong ? "FALSE" : "TRUE"), 0);
    EQUAL(error_counts(a.adapter), errors);
}

OURS(no_connection_waits_for_the_self_test, "multipath")
{
    struct side a = new_side(open_for_paths()), b = new_side(a.adapter);
    struct side c = new_side(a.adapter), d = new_side(a.adapter);

    holds_queries = true;
    join(&a, &b);
    UNTIL(is_query_held);
    join(&c, &d);
    OK(WRITE(c, 8, REMOTE(d.memory, 0, 8), 1, 0));
    EXPECT_DTO(c.sent, 1, SUCCESS);
    holds_queries = false;
}
