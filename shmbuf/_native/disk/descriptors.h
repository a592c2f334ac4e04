/* The process's descriptors of segments, shared by its buffers and its threads. It keeps at most a
 * quarter of those that it may have, and a forked child keeps none. Whoever deletes a segment also
 * empties it, so a descriptor that stays open holds no space. */
#pragma once

#include "../shared.h"

#define DESCRIPTOR_HINTS 1024

/* The directory of one buffer's log. */
struct log_directory {
    char *path;
    uint16_t hints[DESCRIPTOR_HINTS]; /* by a segment's number: where its descriptor last was */
};

struct descriptor {
    int number;  /* negative with an error */
    int error;   /* an errno */
    size_t slot; /* private */
};

/* The segment's N.rows, with the kernel's readahead off. Give it back even after an error. */
struct descriptor descriptor_borrow(struct log_directory *directory, uint64_t segment);
void descriptor_give_back(struct descriptor descriptor);

/* Later calls open the directory's files anew. Call it before the directory is freed. */
void descriptors_forget(const struct log_directory *directory);
