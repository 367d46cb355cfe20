/* A program in the spelling of DAT 1.2. It moves data between two endpoints of the adapter named. */
#include <dat/udat.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if DAT_VERSION_MAJOR != 1
#error "a source for both versions would choose the wrong one"
#endif

#define REQUIRE(condition) ((condition) ? (void)0 : (printf("line %d failed\n", __LINE__), exit(1)))
#define OK(call) REQUIRE(!(call))

static char memory[4][16] = {"from the past"};
static DAT_EVD_HANDLE transfers, connections;
static DAT_LMR_CONTEXT key;

static DAT_EVENT expect(DAT_EVD_HANDLE evd, DAT_EVENT_NUMBER number)
{
    DAT_EVENT event;
    DAT_COUNT more;

    OK(dat_evd_wait(evd, 60000000, 1, &event, &more));
    REQUIRE(event.event_number == number);
    return event;
}

static void expect_copy(int slot)
{
    OK(expect(transfers, DAT_DTO_COMPLETION_EVENT).event_data.dto_completion_event_data.status);
    REQUIRE(strcmp(memory[slot], memory[0]) == 0);
}

static struct dat_lmr_triplet local(int slot)
{
    DAT_LMR_TRIPLET triplet = {key, 0, (DAT_VADDR)(size_t)memory[slot], sizeof *memory};

    return triplet;
}

int main(int argc, char **argv)
{
    DAT_IA_HANDLE ia;
    DAT_EVD_HANDLE async = DAT_HANDLE_NULL, requests;
    DAT_PZ_HANDLE pz;
    DAT_LMR_HANDLE lmr;
    DAT_RMR_HANDLE rmr;
    DAT_EP_HANDLE active, passive;
    DAT_PSP_HANDLE psp;
    DAT_CONN_QUAL qualifier;
    DAT_IA_ATTR attr;
    DAT_REGION_DESCRIPTION region;
    DAT_DTO_COOKIE cookie = {0};
    DAT_RMR_TRIPLET remote;
    DAT_RMR_PARAM bound;

    REQUIRE(argc == 2);
    OK(dat_ia_open(argv[1], 8, &async, &ia));
    OK(dat_ia_query(ia, NULL, DAT_IA_ALL, &attr, 0, NULL));
    REQUIRE(attr.max_mtu_size >= sizeof memory);
    OK(dat_pz_create(ia, &pz));
    region.for_va = memory;
    OK(dat_lmr_create(ia, DAT_MEM_TYPE_VIRTUAL, region, sizeof memory, pz, DAT_MEM_PRIV_ALL_FLAG, &lmr,
                      &key, NULL, NULL, NULL));
    OK(dat_evd_create(ia, 8, DAT_HANDLE_NULL, DAT_EVD_DTO_FLAG | DAT_EVD_RMR_BIND_FLAG, &transfers));
    OK(dat_evd_create(ia, 8, DAT_HANDLE_NULL, DAT_EVD_CONNECTION_FLAG, &connections));
    OK(dat_evd_create(ia, 8, DAT_HANDLE_NULL, DAT_EVD_CR_FLAG, &requests));
    OK(dat_ep_create(ia, pz, transfers, transfers, connections, NULL, &active));
    OK(dat_ep_create(ia, pz, transfers, transfers, connections, NULL, &passive));
    OK(dat_psp_create_any(ia, &qualifier, requests, DAT_PSP_CONSUMER_FLAG, &psp));
    for (int accepts = 0; accepts < 2; accepts++) {
        OK(dat_ep_reset(active));
        OK(dat_ep_connect(active, attr.ia_address_ptr, qualifier, DAT_TIMEOUT_INFINITE, 0, NULL,
                          DAT_QOS_BEST_EFFORT, DAT_CONNECT_DEFAULT_FLAG));
        DAT_EVENT event = expect(requests, DAT_CONNECTION_REQUEST_EVENT);
        DAT_CR_HANDLE request = event.event_data.cr_arrival_event_data.cr_handle;
        OK(accepts ? dat_cr_accept(request, passive, 0, NULL) : dat_cr_reject(request));
        expect(connections, accepts ? DAT_CONNECTION_EVENT_ESTABLISHED : DAT_CONNECTION_EVENT_PEER_REJECTED);
    }
    expect(connections, DAT_CONNECTION_EVENT_ESTABLISHED);

    DAT_LMR_TRIPLET slots[] = {local(0), local(1), local(2), local(3)};
    OK(dat_ep_post_recv(passive, 1, &slots[1], cookie, DAT_COMPLETION_DEFAULT_FLAG));
    OK(dat_ep_post_send(active, 1, &slots[0], cookie, DAT_COMPLETION_SUPPRESS_FLAG));
    expect_copy(1);

    OK(dat_rmr_create(pz, &rmr));
    OK(dat_rmr_bind(rmr, &slots[2], DAT_MEM_PRIV_ALL_FLAG, passive, cookie, DAT_COMPLETION_DEFAULT_FLAG,
                    &remote.rmr_context));
    expect(transfers, DAT_RMR_BIND_COMPLETION_EVENT);
    OK(dat_rmr_query(rmr, DAT_RMR_FIELD_ALL, &bound));
    remote.pad = 0;
    remote.target_address = bound.lmr_triplet.virtual_address;
    remote.segment_length = bound.lmr_triplet.segment_length;
    OK(dat_ep_post_rdma_write(active, 1, &slots[0], cookie, &remote, DAT_COMPLETION_DEFAULT_FLAG));
    expect_copy(2);
    OK(dat_lmr_sync_rdma_write(ia, &slots[2], 1));
    OK(dat_ep_post_rdma_read(active, 1, &slots[3], cookie, &remote, DAT_COMPLETION_DEFAULT_FLAG));
    expect_copy(3);

    slots[0].segment_length += (DAT_VLEN)1 << 32;
    REQUIRE(DAT_GET_TYPE(dat_ep_post_send(active, 1, slots, cookie, 0)) == DAT_LENGTH_ERROR);
    OK(dat_ia_close(ia, DAT_CLOSE_ABRUPT_FLAG));
    return 0;
}
