/* What each multipath test starts from. */
#include "rails.h"

void before_test(void)
{
    /* Where a chunk goes must not depend on timing, and a rail is to return soon from each fault. */
    setenv("DATRAIL_SCHEDULING", "equal", 1);
    setenv("DATRAIL_DEMOTION_LIMIT", "300", 1);
    prepare_hosts();
}
