/* Data that waits in a socket when its region is freed. */
#include "raw_peer.h"

#include <linux/sockios.h>
#include <semaphore.h>
#include <sys/ioctl.h>

static sem_t agent_has_started, agent_may_return;

static void blocking_agent(void *unused, DAT_EVD_HANDLE evd)
{
    (void)unused, (void)evd;
    OK(sem_post(&agent_has_started));
    OK(sem_wait(&agent_may_return));
}

/* Keeps the library's thread in a proxy agent, so that it reads no socket. */
static void block_the_reactor(struct adapter *adapter)
{
    DAT_CNO_HANDLE cno;
    DAT_EVD_HANDLE evd;

    OK(sem_init(&agent_has_started, 0, 0));
    OK(sem_init(&agent_may_return, 0, 0));
    OK(dat_cno_create(adapter->ia, (DAT_OS_WAIT_PROXY_AGENT){NULL, blocking_agent}, &cno));
    OK(dat_evd_create(adapter->ia, 1, cno, DAT_EVD_SOFTWARE_FLAG, &evd));
    OK(dat_evd_post_se(evd, &(DAT_EVENT){.event_number = DAT_SOFTWARE_EVENT}));
    OK(sem_wait(&agent_has_started));
}

static bool is_delivered(int socket)
{
    int unacknowledged;

    OK(ioctl(socket, SIOCOUTQ, &unacknowledged));
    return unacknowledged == 0;
}

TEST(data_that_has_arrived_is_stored_before_its_lmr_is_freed)
{
    /* More frames than the library reads from a socket in one go. */
    enum { WRITES = 20 };
    struct side side = new_side(open_adapter());
    int peer = raw_connect(&side);
    unsigned char payload[MESSAGE];

    OK(RECEIVE(side, WRITES * MESSAGE, MESSAGE, 1));
    block_the_reactor(side.adapter);
    for (int i = 0; i <= WRITES; i++) {
        fill(payload, MESSAGE, i);
        put_frame(peer, FRAME(.kind = i < WRITES ? WRITE_FRAME : SEND_FRAME, .sequence = i,
                              .length = MESSAGE, .key = side.memory.remote_key,
                              .address = (uintptr_t)side.memory.bytes + i * MESSAGE));
        put(peer, payload, MESSAGE);
    }
    UNTIL(is_delivered(peer));
    OK(dat_lmr_free(side.memory.lmr));
    OK(sem_post(&agent_may_return));
    for (int i = 0; i <= WRITES; i++)
        CHECK(holds(side.memory.bytes + i * MESSAGE, MESSAGE, i));
    EXPECT_DTO(side.received, 1, SUCCESS);
}
