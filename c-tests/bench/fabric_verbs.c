/* What instructions.c does, on libfabric's verbs provider, between two endpoints at TEST_SERVER's
 * address. It asks for what DAT gives: thread safety, and a completion for each operation. */
#include "counting.h"

#include <assert.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <stdlib.h>
#include <string.h>

#define OK(call) assert((call) == 0)

struct side {
    struct fid_ep *ep;
    struct fid_cq *cq;
};

static struct fid_domain *domain;
static struct fid_eq *eq;
static long failures;

static struct fi_info *find_provider(uint64_t flags)
{
    struct fi_info *hints = fi_allocinfo(), *found;

    hints->caps = FI_MSG | FI_RMA;
    hints->mode = FI_RX_CQ_DATA;
    hints->ep_attr->type = FI_EP_MSG;
    hints->fabric_attr->prov_name = strdup("verbs");
    hints->domain_attr->threading = FI_THREAD_SAFE;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
    OK(fi_getinfo(FI_VERSION(1, 9), getenv("TEST_SERVER"), "7471", flags, hints, &found));
    return found;
}

static struct side new_side(struct fi_info *info)
{
    struct side side;

    OK(fi_cq_open(domain, &(struct fi_cq_attr){.size = 1024, .format = FI_CQ_FORMAT_MSG}, &side.cq, NULL));
    OK(fi_endpoint(domain, info, &side.ep, NULL));
    OK(fi_ep_bind(side.ep, &eq->fid, 0));
    OK(fi_ep_bind(side.ep, &side.cq->fid, FI_TRANSMIT | FI_RECV));
    OK(fi_enable(side.ep));
    return side;
}

static struct fi_info *expect_event(uint32_t expected)
{
    struct fi_eq_cm_entry entry;
    uint32_t event;

    assert(fi_eq_sread(eq, &event, &entry, sizeof entry, -1, 0) > 0 && event == expected);
    return entry.info;
}

static inline __attribute__((always_inline)) void finish(struct fid_cq *cq, int count)
{
    struct fi_cq_msg_entry completion;
    ssize_t found;

    AWAIT_COMPLETIONS(count);
    for (int i = 0; i < count; i++) {
        POLL_UNTIL((found = fi_cq_read(cq, &completion, 1)) != -FI_EAGAIN);
        failures |= found != 1;
    }
}

int main(void)
{
    static uint64_t word;
    struct fi_info *passive = find_provider(FI_SOURCE), *active = find_provider(0);
    struct fid_fabric *fabric;
    struct fid_pep *listener;
    struct fid_mr *region;
    struct fi_cq_msg_entry completion;

    OK(fi_fabric(passive->fabric_attr, &fabric, NULL));
    OK(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &eq, NULL));
    OK(fi_domain(fabric, passive, &domain, NULL));
    OK(fi_passive_ep(fabric, passive, &listener, NULL));
    OK(fi_pep_bind(listener, &eq->fid, 0));
    OK(fi_listen(listener));
    struct side a = new_side(active);
    OK(fi_connect(a.ep, active->dest_addr, NULL, 0));
    struct side b = new_side(expect_event(FI_CONNREQ));
    OK(fi_accept(b.ep, NULL, 0));
    expect_event(FI_CONNECTED);
    expect_event(FI_CONNECTED);
    OK(fi_mr_reg(domain, &word, 8, FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE,
                 0, 0, 0, &region, NULL));
    void *descriptor = fi_mr_desc(region);
    uint64_t key = fi_mr_key(region);

#define RDMA(function) failures |= function(a.ep, &word, 8, descriptor, 0, (uintptr_t)&word, key, &word)
#define SENDS EACH_OPERATION failures |= fi_send(a.ep, &word, 8, descriptor, 0, &word)
#define RECEIVES EACH_OPERATION failures |= fi_recv(b.ep, &word, 8, descriptor, 0, &word)
#define DISCARD(cq) EACH_OPERATION while (fi_cq_read(cq, &completion, 1) == -FI_EAGAIN) {}

    COUNTED("write", EACH_OPERATION RDMA(fi_write); finish(a.cq, OPERATIONS));
    COUNTED("alone", EACH_OPERATION { RDMA(fi_write); finish(a.cq, 1); });
    COUNTED("read", EACH_OPERATION RDMA(fi_read); finish(a.cq, OPERATIONS));
    COUNTED("send", UNCOUNTED(RECEIVES); SENDS; finish(a.cq, OPERATIONS); UNCOUNTED(DISCARD(b.cq)));
    COUNTED("receive", RECEIVES; UNCOUNTED(SENDS; DISCARD(a.cq)); finish(b.cq, OPERATIONS));
    COUNTED("empty", EACH_OPERATION failures |= fi_cq_read(a.cq, &completion, 1) != -FI_EAGAIN);
    return failures != 0;
}
