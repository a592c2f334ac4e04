/* Reading rows wherever they are. With a store, only this looks at the cache's floor.
 *
 * Rows below that floor are read from disk into scratch memory, and checked. The caller then gets a
 * copy of the storage through which locate.h finds them there, and all others in the cache. So the
 * same code serves both, and a window may lie in both. If the floor has passed a row meanwhile, it
 * is read again from disk.
 *
 * Files are read a piece at a time, which stays in the processor's cache. At the first read that
 * would have to wait, the kernel is told of the others, so that the disk works on all at once. Only
 * the caller's own work counts as a read in flight, so the monitor never waits for the disk. */
#pragma once

#include "../effort.h"
#include "../replay/locate.h"
#include "manifest.h"

/* Consecutive steps of one env. They must be committed, and may be none. */
struct steps {
    struct row first;
    size_t count;
};

struct row_task {
    size_t count; /* of its items */
    struct steps (*steps_of)(void *context, size_t item);
    /* Works on some of the items. It may be abandoned, or see bytes that are being overwritten, and
     * is then called again. A row that has aged out may read as zeros: see `oldest_readable`. */
    enum outcome (*run)(void *context, struct storage *storage, size_t first, size_t end);
    void *context;
};

/* Runs all the items, in order. A failure to read, such as BAD_FILE, also stays in the effort.
 * Without a store it is just one call of `run`, so it too belongs inside `readers_run`. */
enum outcome disk_read(const struct storage *storage, const struct row_task *task,
                       struct effort *effort);

/* Asks the kernel for those that are on disk, since they will be read one by one. */
void disk_prefetch(const struct storage *storage, struct steps steps, struct effort *effort);

/* Lets a buffer with a store read its log, which lies in that directory. Call it last. */
bool disk_open(struct storage *storage, const char *directory, uint32_t salt,
               struct manifest_opening manifest);
void disk_close(struct storage *storage);

/* Gives up the descriptors and the scratch memory that it keeps between calls. */
void disk_release(const struct storage *storage);

/* Besides an errno and STORE_HAS_MOVED_ON. */
enum { FILE_IS_DAMAGED = 0, FILE_IS_SHORT = 4095 };

/* What the latest BAD_FILE was about. */
struct bad_file {
    const char *directory;
    uint64_t segment;
    int error;
};

struct bad_file disk_bad_file(const struct storage *storage);
