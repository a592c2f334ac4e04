/* What a writer needs to take blocks, and to grow a pool. */
#pragma once

#include "../memory/limit_reader.h"
#include "storage.h"

struct grower {
    struct taker taker;
    struct store *store;
    size_t lane;
    struct limit_reader *limits; /* on this process, to which its pages are charged */
    /* The sum of the floors, plus 1, when it last found no unused block in the log. */
    uint64_t floors_searched;
};
