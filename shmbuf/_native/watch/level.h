/* What a gauge reads. */
#pragma once

#include "../shared.h"

#define MOST_GAUGES 32
#define GAUGE_NAME_BYTES 24

/* One limit as it is now. */
struct level {
    uint64_t limit, headroom;
    bool is_mount;  /* its filling up kills nobody */
    bool is_stated; /* by the owner's user, so other peers do not know of it */
    char name[GAUGE_NAME_BYTES];
};
