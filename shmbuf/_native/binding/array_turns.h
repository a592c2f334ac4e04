/* Keeps this process from seeing a caller's arrays while one of its threads has half filled them.
 * Two threads that fill the same array take turns, and a fork waits until no array is half full. */
#pragma once

#include "python.h"

#include "../weights.h"

struct array_turn {
    const struct transfer *transfer; /* its arrays are in the order of their fields */
    struct array_turn *earlier;
};

/* Call it once, when the module is loaded. */
bool array_turns_install(void);

/* Waits for the earlier calls that fill any of the same arrays. It may release the GIL. */
void array_turn_take(struct array_turn *turn, const struct transfer *transfer);
void array_turn_end(struct array_turn *turn);

/* A fork waits between these two. Only the first needs the GIL: the forking thread will hold it. */
void forks_hold(void);
void forks_allow(void);
