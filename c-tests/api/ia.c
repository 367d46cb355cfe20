/* Interface adapters, and what holds for every handle. */
#include "fixture.h"

#include <signal.h>

TEST(ia_query_reports_and_checks)
{
    struct adapter *adapter = open_adapter();
    DAT_EVD_HANDLE async;

    OK(dat_ia_query(adapter->ia, &async, 0, NULL, 0, NULL));
    EQUAL(async, adapter->async);
    FAILS(dat_ia_query(adapter->ia, NULL, 1, NULL, 0, NULL), DAT_INVALID_PARAMETER,
          DAT_INVALID_ARG4);
    FAILS(dat_ia_query(adapter->ia, NULL, 0, NULL, 1, NULL), DAT_INVALID_PARAMETER,
          DAT_INVALID_ARG6);
    FAILS(dat_ia_query(adapter->ia, NULL, ~0ull, &adapter->attr, 0, NULL), DAT_INVALID_PARAMETER,
          DAT_INVALID_ARG3);
    EQUAL(adapter->attr.ia_address_ptr->sa_family, AF_INET);
    EQUAL(adapter->attr.extension_version, DAT_IB_EXTENSION_VERSION);
    CHECK(adapter->attr.max_mtu_size > 0 && adapter->attr.max_dto_per_ep > 0);
    CHECK(adapter->provider.max_private_data_size >= 56);
    EQUAL(strcmp(adapter->provider.provider_name, getenv("TEST_IA")), 0);
    EQUAL(strcmp(provider_value(&adapter->provider, "DAT_IB_RDMA_READ"), "TRUE"), 0);
    EQUAL(strcmp(provider_value(&adapter->provider, "DAT_IB_PORT_STATUS"), "ACTIVE"), 0);
    CHECK(atoi(provider_value(&adapter->provider, "DAT_IB_TRANSPORT_MTU")) >= 256);
}

OURS(ia_query_fills_every_field, "queries")
{
    struct adapter *adapter = open_adapter();
    DAT_PROVIDER_ATTR provider;

    memset(&provider, 0xAA, sizeof provider);
    OK(dat_ia_query(adapter->ia, NULL, 0, NULL, DAT_PROVIDER_FIELD_ALL, &provider));
    /* The query must overwrite every member. In this range each has four bytes, with no padding
     * between them. */
    for (void *member = &provider.provider_version_major; member <= (void *)&provider.ha_loadbalancing; member += 4)
        CHECK(*(uint32_t *)member != 0xAAAAAAAA);
    EQUAL(provider.srq_supported, DAT_TRUE);
    EQUAL(provider.is_thread_safe, DAT_TRUE);
    EQUAL(provider.lmr_sync_req, DAT_FALSE);
    EQUAL(strcmp(provider_value(&provider, "DAT_IB_DEVICE_NAME"), adapter->attr.adapter_name), 0);
    CHECK(adapter->attr.max_srqs > 0);
}

OURS(each_ia_has_its_own_named_attributes, "queries")
{
    struct adapter *first = open_adapter();
    struct adapter *second = open_named(need("TEST_SECOND_IA"));

    CHECK(strcmp(first->attr.adapter_name, second->attr.adapter_name) != 0);
    EQUAL(strcmp(provider_value(&first->provider, "DAT_IB_DEVICE_NAME"), first->attr.adapter_name), 0);
}

TEST(open_query_needs_no_ia)
{
    DAT_PROVIDER_ATTR provider = {0};
    DAT_HANDLE query;
    DAT_IA_ATTR attr;

    OK(dat_ib_open_query(need("TEST_IA"), &query, DAT_IA_FIELD_ALL, &attr, DAT_PROVIDER_FIELD_ALL,
                         &provider));
    CHECK(attr.max_eps > 0);
    EQUAL(strcmp(provider_value(&provider, "DAT_IB_RDMA_READ"), "TRUE"), 0);
    FAILS_WITH(dat_ia_close(query, DAT_CLOSE_ABRUPT_FLAG), DAT_INVALID_HANDLE);
    OK(dat_ib_close_query(query));
}

OURS(an_ia_works_beside_an_open_query, "sharing")
{
    struct side a, b;
    DAT_HANDLE query;

    OK(dat_ib_open_query(need("TEST_IA"), &query, DAT_IA_FIELD_ALL, &(DAT_IA_ATTR){0}, 0, NULL));
    connected_pair(&a, &b);
    OK(dat_ib_close_query(query));
    FAILS_WITH(dat_ib_close_query(query), DAT_INVALID_HANDLE);
}

TEST(graceful_close_waits_for_objects)
{
    struct adapter *adapter = open_adapter();
    DAT_IA_HANDLE ia = adapter->ia;

    FAILS(dat_ia_close(ia, 7), DAT_INVALID_PARAMETER, DAT_INVALID_ARG2);
    FAILS(dat_ia_close(ia, DAT_CLOSE_GRACEFUL_FLAG), DAT_INVALID_STATE,
          DAT_INVALID_STATE_IA_IN_USE);
    FAILS_WITH(dat_evd_free(adapter->async), DAT_INVALID_STATE);
    OK(dat_pz_free(adapter->pz));
    OK(dat_evd_free(adapter->requests));
    OK(dat_ia_close(ia, DAT_CLOSE_GRACEFUL_FLAG));
    adapter->ia = NULL;
    FAILS(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_IA);
}

OURS(graceful_close_counts_a_cno, "closing")
{
    DAT_EVD_HANDLE async = NULL;
    DAT_CNO_HANDLE cno;
    DAT_IA_HANDLE ia;

    OK(dat_ia_open(need("TEST_IA"), 8, &async, &ia));
    OK(dat_cno_create(ia, DAT_OS_WAIT_PROXY_AGENT_NULL, &cno));
    FAILS_WITH(dat_ia_close(ia, DAT_CLOSE_GRACEFUL_FLAG), DAT_INVALID_STATE);
    OK(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG));
}

OURS(an_srq_with_an_unset_watermark_resizes_and_goes_with_its_ia, "closing")
{
    struct adapter *adapter = open_adapter();
    DAT_SRQ_HANDLE srq;

    OK(dat_srq_create(adapter->ia, adapter->pz, &(DAT_SRQ_ATTR){4, 1, 0x7eadbeef}, &srq));
    OK(dat_srq_resize(srq, 2));
    FAILS_WITH(dat_ia_close(adapter->ia, DAT_CLOSE_GRACEFUL_FLAG), DAT_INVALID_STATE);
    close_adapter(adapter);
    FAILS_WITH(dat_srq_free(srq), DAT_INVALID_HANDLE);
}

OURS(abrupt_close_leaves_nothing, "closing")
{
    struct side a, b;
    struct waiter waiter;
    DAT_SRQ_HANDLE srq;

    close_adapter(open_adapter());
    int descriptors = entries_in("/proc/self/fd");
    connected_pair(&a, &b);
    struct side pending = new_side(a.adapter);
    OK(dat_srq_create(a.adapter->ia, a.adapter->pz, &(DAT_SRQ_ATTR){4, 1, 0}, &srq));
    OK(RECEIVE(b, 0, MESSAGE, 1));
    OK(connect_locally(&pending, listen_anywhere(a.adapter).qualifier, 0, NULL));
    DAT_CR_HANDLE cr = next_request(a.adapter);
    start_waiter(&waiter, a.sent);

    close_adapter(a.adapter);
    FAILS_WITH(finish_waiter(&waiter), DAT_ABORT);
    DAT_HANDLE gone[] = {a.ep, a.sent, a.memory.lmr, a.adapter->pz, a.adapter->async, srq, cr};
    for (int i = 0; i < COUNT(gone); i++)
        FAILS_WITH(dat_get_handle_type(gone[i], &(DAT_HANDLE_TYPE){0}), DAT_INVALID_HANDLE);
    EQUAL(entries_in("/proc/self/fd"), descriptors);
    /* qemu-user has a thread of its own. */
    UNTIL(entries_in("/proc/self/task") == (getenv("UNDER_QEMU") ? 2 : 1));
}

OURS(two_ias_share_an_async_evd, "sharing")
{
    struct adapter *first = open_adapter();
    DAT_EVD_HANDLE async = first->async;
    DAT_IA_HANDLE second;

    OK(dat_ia_open(need("TEST_IA"), 0, &async, &second));
    OK(dat_ia_query(second, &async, 0, NULL, 0, NULL));
    EQUAL(async, first->async);
    OK(dat_ia_close(second, DAT_CLOSE_ABRUPT_FLAG));
    EXPECT_EMPTY(first->async);
}

TEST(handles_know_their_type_and_context)
{
    struct adapter *adapter = open_adapter();
    struct side side = new_side(adapter);
    struct {
        DAT_HANDLE handle;
        DAT_HANDLE_TYPE type;
    } objects[] = {{adapter->ia, DAT_HANDLE_TYPE_IA},
                   {adapter->pz, DAT_HANDLE_TYPE_PZ},
                   {side.ep, DAT_HANDLE_TYPE_EP},
                   {side.sent, DAT_HANDLE_TYPE_EVD},
                   {side.memory.lmr, DAT_HANDLE_TYPE_LMR},
                   {listen_anywhere(adapter).psp, DAT_HANDLE_TYPE_PSP}};
    DAT_HANDLE_TYPE type;
    DAT_CONTEXT context;

    for (int i = 0; i < COUNT(objects); i++)
        OK(dat_set_consumer_context(objects[i].handle, COOKIE(100 + i)));
    for (int i = 0; i < COUNT(objects); i++) {
        OK(dat_get_handle_type(objects[i].handle, &type));
        OK(dat_get_consumer_context(objects[i].handle, &context));
        EQUAL(type, objects[i].type);
        EQUAL(context.as_64, 100 + i);
    }
    FAILS(dat_ep_free(NULL), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EP);
    FAILS(dat_ep_free(adapter->pz), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_EP);
    FAILS(dat_pz_free(side.ep), DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_PZ);
}

OURS(stale_and_made_up_handles_are_refused, "handles")
{
    struct adapter *adapter = open_adapter();
    DAT_EVD_HANDLE freed = new_evd(adapter, 4, DAT_EVD_SOFTWARE_FLAG);
    DAT_EVD_PARAM param;

    OK(dat_evd_free(freed));
    DAT_EVD_HANDLE successor = new_evd(adapter, 4, DAT_EVD_SOFTWARE_FLAG);
    DAT_HANDLE wrong[] = {freed, adapter->ia, &param, (void *)1, (void *)-1, (char *)successor + 1};
    for (int i = 0; i < COUNT(wrong); i++) {
        FAILS_WITH(dat_evd_query(wrong[i], DAT_EVD_FIELD_ALL, &param), DAT_INVALID_HANDLE);
        FAILS(dat_ep_post_send(wrong[i], 0, NULL, COOKIE(0), 0), DAT_INVALID_HANDLE,
              DAT_INVALID_HANDLE_EP);
    }
    OK(dat_evd_free(successor));
}

OURS(the_librarys_thread_takes_no_signal, "threads")
{
    sigset_t blocked;
    struct side a, b;

    open_adapter();
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    OK(pthread_sigmask(SIG_BLOCK, &blocked, NULL));
    OK(kill(getpid(), SIGUSR1));
    connected_pair(&a, &b);
    EQUAL(sigwaitinfo(&blocked, NULL), SIGUSR1);
}

OURS(a_closed_ia_leaves_nothing_in_anothers_evd, "sharing")
{
    struct side lender = new_bare_side(open_adapter());
    int descriptors = entries_in("/proc/self/fd");
    struct adapter *other = open_adapter();
    struct side a = new_bare_side(other), b = new_side(other);

    OK(dat_ep_create(other->ia, other->pz, lender.received, a.sent, a.connection, NULL, &a.ep));
    join(&a, &b);
    OK(RECEIVE(a, 0, 8, 1));
    OK(SEND(b, 0, 8, 1, 0));
    UNTIL(dat_evd_dequeue(lender.received, &(DAT_EVENT){0}) == DAT_SUCCESS);
    close_adapter(other);
    UNTIL(entries_in("/proc/self/fd") == descriptors);
}

TEST(ias_of_one_name_can_use_each_others_zones)
{
    struct adapter *owner = open_adapter(), *user = open_adapter();
    struct side a = new_bare_side(user), b = new_side(user);

    a.memory = new_buffer_in(user, owner->pz, MESSAGE, ALL_ACCESS);
    OK(dat_ep_create(user->ia, owner->pz, a.received, a.sent, a.connection, NULL, &a.ep));
    join(&a, &b);
    fill(b.memory.bytes, MESSAGE, 1);
    OK(WRITE(b, MESSAGE, REMOTE(a.memory, 0, MESSAGE), 1, 0));
    EXPECT_DTO(b.sent, 1, SUCCESS);
    CHECK(holds(a.memory.bytes, MESSAGE, 1));
    FAILS_WITH(dat_pz_free(owner->pz), DAT_INVALID_STATE);
    OK(dat_ep_free(a.ep));
    OK(dat_lmr_free(a.memory.lmr));
}

/* Connects two endpoints of one IA through a listener on another IA, and returns the listening
 * IA. */
static struct adapter *join_through_another_ia(struct side *a, struct side *b)
{
    struct adapter *listening = open_adapter();

    *a = new_side(open_adapter());
    *b = new_side(a->adapter);
    OK(connect_locally(a, listen_anywhere(listening).qualifier, 0, NULL));
    OK(dat_cr_accept(next_request(listening), b->ep, 0, NULL));
    EXPECT_CONNECTION(*a, ESTABLISHED);
    EXPECT_CONNECTION(*b, ESTABLISHED);
    return listening;
}

TEST(an_endpoint_of_one_ia_accepts_the_request_of_another)
{
    struct side a, b;

    join_through_another_ia(&a, &b);
    OK(RECEIVE(b, 0, MESSAGE, 1));
    OK(SEND(a, 0, MESSAGE, 1, 0));
    EXPECT_DTO(b.received, 1, SUCCESS);
    OK(dat_ep_free(b.ep));
}

OURS(a_connection_outlives_the_ia_of_its_listener, "sharing")
{
    struct side a, b;

    close_adapter(join_through_another_ia(&a, &b));
    OK(dat_ep_disconnect(a.ep, DAT_CLOSE_ABRUPT_FLAG));
    EXPECT_CONNECTION(b, DISCONNECTED);
}

OURS(the_zone_of_another_adapter_is_refused, "sharing")
{
    struct adapter *adapter = open_adapter();
    const char *other = getenv("TEST_SECOND_IA");

    if (!other || !*other)
        skip("it needs a second adapter");
    FAILS(dat_ep_create(adapter->ia, open_named(other)->pz, NULL, NULL, NULL, NULL, &(DAT_EP_HANDLE){0}),
          DAT_INVALID_HANDLE, DAT_INVALID_HANDLE_PZ);
}
