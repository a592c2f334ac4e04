/* Appending to a log's segments. Each function returns 0 or an error number.
 *
 * After a failed sync the kernel may have marked pages clean that never reached the disk, and a
 * second sync would report success. So after any error the caller must rewind, and write it all
 * again. */
#pragma once

#include "../shared.h"

#define MOST_UNSYNCED_SEGMENTS 8

/* A segment, and the bytes before this point in its two files. */
struct log_place {
    uint64_t segment, rows_bytes, index_bytes;
};

struct log_files {
    int folder;
    struct log_place end, synced;
    struct segment_files {
        int rows, index;
    } open[MOST_UNSYNCED_SEGMENTS]; /* the last is that of `end` */
    size_t open_count;
    bool has_new_names;
};

/* The log's files must end at that place. */
static inline struct log_files log_files_at(int folder, struct log_place end) {
    return (struct log_files){.folder = folder, .end = end, .synced = end};
}

/* Call it before each extent. It begins a new segment if this one has `segment_bytes`. */
int log_files_prepare(struct log_files *files, uint64_t segment_bytes);

static inline bool log_files_need_sync(const struct log_files *files) {
    return files->open_count == MOST_UNSYNCED_SEGMENTS;
}

int log_files_append_rows(struct log_files *files, const char *bytes, size_t size);
int log_files_append_index(struct log_files *files, const char *bytes, size_t size);

/* Makes all that was appended durable, and drops it from the page cache. */
int log_files_sync(struct log_files *files);

/* Removes all that was appended since the last sync. */
int log_files_rewind(struct log_files *files);
void log_files_close(struct log_files *files);

/* These serve the head too. */
int write_at(int descriptor, const void *bytes, size_t size, uint64_t offset);
int create_file(int folder, const char *name, int *descriptor);
int sync_folder(int folder);
