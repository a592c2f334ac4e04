#include "descriptors.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define MOST_SLOTS 1024
#define NO_SLOT MOST_SLOTS
#define SHARE_OF_LIMIT 4

struct slot {
    const struct log_directory *directory; /* NULL once it is to be closed by its last user */
    uint64_t segment;
    int number;
    unsigned users;
    bool open;
};

/* The mutex also guards each directory's hints. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct slot slots[MOST_SLOTS];
static size_t next_evicted;

static void lock(void) {
    pthread_mutex_lock(&mutex);
}

static void unlock(void) {
    pthread_mutex_unlock(&mutex);
}

static void retire(struct slot *slot) {
    slot->directory = NULL;
    if (slot->open && !slot->users) {
        close(slot->number);
        slot->open = false;
    }
}

static void close_in_child(void) {
    for (struct slot *slot = slots; slot < slots + MOST_SLOTS; slot++) {
        if (slot->open) {
            slot->users = 0;
            retire(slot);
        }
    }
    unlock();
}

__attribute__((constructor)) static void register_fork_handlers(void) {
    pthread_atfork(lock, unlock, close_in_child);
}

/* Those of that directory, or of all if it is NULL. */
void descriptors_forget(const struct log_directory *directory) {
    lock();
    for (struct slot *slot = slots; slot < slots + MOST_SLOTS; slot++) {
        if (slot->open && (!directory || slot->directory == directory)) {
            retire(slot);
        }
    }
    unlock();
}

/* Segments are deleted from the oldest on. */
static bool close_oldest_if_deleted(const struct log_directory *directory, size_t limit) {
    struct slot *oldest = NULL;
    struct stat status;
    for (struct slot *slot = slots; slot < slots + limit; slot++) {
        if (slot->directory == directory && (!oldest || slot->segment < oldest->segment)) {
            oldest = slot;
        }
    }
    bool deleted = oldest && fstat(oldest->number, &status) == 0 && !status.st_nlink;
    if (deleted) {
        retire(oldest);
    }
    return deleted;
}

static size_t free_slot(const struct log_directory *directory) {
    struct rlimit allowed = {0};
    getrlimit(RLIMIT_NOFILE, &allowed);
    size_t limit = MIN(allowed.rlim_cur / SHARE_OF_LIMIT, (rlim_t)MOST_SLOTS);
    while (close_oldest_if_deleted(directory, limit)) {
    }
    for (size_t index = 0; index < limit; index++) {
        if (!slots[index].open) {
            return index;
        }
    }
    for (size_t tries = 0; tries < limit; tries++) {
        size_t index = next_evicted++ % limit;
        if (!slots[index].users) {
            retire(&slots[index]);
            return index;
        }
    }
    return NO_SLOT;
}

static int open_rows(const struct log_directory *directory, uint64_t segment) {
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%s/%" PRIu64 ".rows", directory->path, segment) >= PATH_MAX) {
        errno = ENAMETOOLONG;
        return -1;
    }
    /* Without O_NONBLOCK, a pipe in the file's place would wait for a writer. */
    const int flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY;
    int number = TEMP_FAILURE_RETRY(open(path, flags));
    if (number < 0 && (errno == EMFILE || errno == ENFILE)) {
        descriptors_forget(NULL);
        number = TEMP_FAILURE_RETRY(open(path, flags));
    }
    if (number >= 0) {
        posix_fadvise(number, 0, 0, POSIX_FADV_RANDOM);
    }
    return number;
}

/* With the mutex held. */
static struct descriptor use_slot(struct log_directory *directory, uint64_t segment) {
    size_t index = directory->hints[segment % DESCRIPTOR_HINTS];
    struct slot *slot = &slots[index];
    if (slot->directory != directory || slot->segment != segment) {
        return (struct descriptor){-1, 0, NO_SLOT};
    }
    slot->users++;
    return (struct descriptor){slot->number, 0, index};
}

struct descriptor descriptor_borrow(struct log_directory *directory, uint64_t segment) {
    lock();
    struct descriptor kept = use_slot(directory, segment);
    unlock();
    if (kept.number >= 0) {
        return kept;
    }
    int number = open_rows(directory, segment);
    if (number < 0) {
        return (struct descriptor){-1, errno, NO_SLOT};
    }
    lock();
    kept = use_slot(directory, segment); /* another thread may have opened it too */
    size_t index = kept.number < 0 ? free_slot(directory) : NO_SLOT;
    if (index != NO_SLOT) {
        slots[index] = (struct slot){directory, segment, number, 1, true};
        directory->hints[segment % DESCRIPTOR_HINTS] = (uint16_t)index;
    }
    unlock();
    descriptor_give_back(kept);
    return (struct descriptor){number, 0, index};
}

void descriptor_give_back(struct descriptor descriptor) {
    if (descriptor.slot != NO_SLOT) {
        lock();
        struct slot *slot = &slots[descriptor.slot];
        if (!--slot->users && !slot->directory) {
            retire(slot);
        }
        unlock();
    } else if (descriptor.number >= 0) {
        close(descriptor.number);
    }
}
