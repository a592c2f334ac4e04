/* Whether a store is still in the epoch that an arena belongs to. The manifest's JSON begins with
 * the epoch and the store's id, and a resume replaces it before it changes any segment. */
#pragma once

#include "../shared.h"

#define STORE_HAS_MOVED_ON 4094 /* in place of an errno */

/* See `manifest_opening` in format/extents.py. */
struct manifest_opening {
    char bytes[80];
    size_t size;
};

/* For the store that has that log. Returns 0, STORE_HAS_MOVED_ON or an errno. */
int manifest_check(const char *log_directory, const struct manifest_opening *opening);
