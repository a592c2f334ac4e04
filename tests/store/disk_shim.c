/* Preloaded into a test's process, this counts, records, fails or stalls each call that changes a
 * file under one directory, or kills the process there. disk_shim.py drives it. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum call { MARK, CREATE, WRITE, TRUNCATE, SYNC, RENAME, REMOVE, MKDIR };

#define PATH_BYTES 1024

struct shim {
    char root[PATH_BYTES]; /* empty while it is off */
    char suffix[32];       /* only files that end so can fail or stall */
    int32_t journal;       /* a descriptor, or 0 */
    int32_t calls, kill_at;
    int32_t failing, error, spared,
        failures; /* a bit for each kind; how many pass, and then fail */
    int32_t stalling, stalled;
    int32_t skips_syncs; /* for speed, where no real power can be lost */
} shim;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static _Thread_local char label[256];

/* Names this thread's next sync in the journal. */
void shim_label(const char *text) {
    snprintf(label, sizeof label, "%s", text);
}

struct change {
    enum call call;
    char path[PATH_BYTES];
    uint64_t number; /* an offset or a size */
    const void *data;
    size_t size;
};

static void record(const struct change *change) {
    if (shim.journal) {
        char thread[16] = "";
        pthread_getname_np(pthread_self(), thread, sizeof thread);
        uint64_t head[] = {change->call, !strcmp(thread, "shmbuf-flusher"), change->number,
                           strlen(change->path), change->size};
        struct iovec parts[] = {{head, sizeof head},
                                {(void *)change->path, head[3]},
                                {(void *)change->data, change->size}};
        syscall(SYS_writev, shim.journal, parts, 3);
    }
}

void shim_mark(const char *text) {
    pthread_mutex_lock(&mutex);
    record(&(struct change){MARK, .data = text, .size = strlen(text)});
    pthread_mutex_unlock(&mutex);
}

/* Ends the process while no thread is between making a change and recording it. */
void shim_exit(void) {
    pthread_mutex_lock(&mutex);
    _exit(0);
}

/* The journal's size while no record is half written. */
int32_t shim_journal_bytes(void) {
    pthread_mutex_lock(&mutex);
    int32_t size = lseek(shim.journal, 0, SEEK_END);
    pthread_mutex_unlock(&mutex);
    return size;
}

void shim_stall(int32_t kinds, const char *suffix) {
    pthread_mutex_lock(&mutex);
    snprintf(shim.suffix, sizeof shim.suffix, "%s", suffix);
    shim.stalling = kinds;
    shim.stalled = 0;
    pthread_mutex_unlock(&mutex);
}

/* The path of `name` in `folder`, or of the descriptor `folder` itself. True if it is watched. */
static bool find(char *path, int folder, const char *name) {
    if (!shim.root[0]) {
        return false;
    }
    ssize_t length = 0;
    if (!name || name[0] != '/') {
        char link[32];
        snprintf(link, sizeof link, "/proc/self/fd/%d", folder);
        if ((length = readlink(link, path, PATH_BYTES / 2)) < 0) {
            return false;
        }
    }
    snprintf(path + length, PATH_BYTES / 2, "%s%s", name && length ? "/" : "", name ? name : "");
    return !strncmp(path, shim.root, strlen(shim.root));
}

static bool is_chosen(int32_t kinds, const struct change *change) {
    size_t length = strlen(change->path), suffix = strlen(shim.suffix);
    return kinds >> change->call & 1 && length >= suffix &&
           !strcmp(change->path + length - suffix, shim.suffix);
}

/* A sync that fails loses what was not yet on the disk, and the next one succeeds, as on Linux.
 * The journal tells the model of that. */
static bool begin(struct change *change) {
    pthread_mutex_lock(&mutex);
    while (is_chosen(shim.stalling, change)) {
        shim.stalled = 1;
        pthread_mutex_unlock(&mutex);
        usleep(2000);
        pthread_mutex_lock(&mutex);
    }
    if (++shim.calls == shim.kill_at) {
        kill(getpid(), SIGKILL);
        pause();
    }
    if (!is_chosen(shim.failing, change) || shim.spared-- > 0 || shim.failures-- <= 0) {
        return true;
    }
    if (change->call == SYNC) {
        change->number = 1;
        record(change);
    }
    pthread_mutex_unlock(&mutex);
    errno = shim.error;
    return false;
}

static long end(struct change *change, long result) {
    int error = errno;
    if (result >= 0) {
        change->size = change->call == WRITE ? (size_t)result : change->size;
        record(change);
    }
    pthread_mutex_unlock(&mutex);
    errno = error;
    return result;
}

#define INTERCEPT(folder, name, call, ...)                                                         \
    do {                                                                                           \
        struct change change = {__VA_ARGS__};                                                      \
        if (!find(change.path, folder, name)) {                                                    \
            return call;                                                                           \
        }                                                                                          \
        return begin(&change) ? end(&change, call) : -1;                                           \
    } while (0)

static int open_at(int folder, const char *name, int flags, mode_t mode) {
    bool exists = !(flags & (O_CREAT | O_TRUNC)) || !faccessat(folder, name, F_OK, 0);
    if (exists && !(flags & O_TRUNC)) {
        return syscall(SYS_openat, folder, name, flags, mode);
    }
    INTERCEPT(folder, name, syscall(SYS_openat, folder, name, flags, mode),
              exists ? TRUNCATE : CREATE);
}

#define DEFINE_OPENAT(function)                                                                    \
    int function(int folder, const char *name, int flags, ...) {                                   \
        va_list rest;                                                                              \
        va_start(rest, flags);                                                                     \
        mode_t mode = va_arg(rest, mode_t);                                                        \
        va_end(rest);                                                                              \
        return open_at(folder, name, flags, mode);                                                 \
    }
DEFINE_OPENAT(openat)
DEFINE_OPENAT(openat64)

ssize_t write(int file, const void *data, size_t size) {
    INTERCEPT(file, NULL, syscall(SYS_write, file, data, size), WRITE,
              .number = shim.root[0] ? lseek(file, 0, SEEK_CUR) : 0, .data = data);
}

ssize_t pwrite64(int file, const void *data, size_t size, off64_t offset) {
    INTERCEPT(file, NULL, syscall(SYS_pwrite64, file, data, size, offset), WRITE, .number = offset,
              .data = data);
}

ssize_t pwrite(int file, const void *data, size_t size, off_t offset) {
    return pwrite64(file, data, size, offset);
}

int ftruncate64(int file, off64_t size) {
    INTERCEPT(file, NULL, syscall(SYS_ftruncate, file, size), TRUNCATE, .number = size);
}

int ftruncate(int file, off_t size) {
    return ftruncate64(file, size);
}

int fsync(int file) {
    INTERCEPT(file, NULL, shim.skips_syncs ? 0 : syscall(SYS_fsync, file), SYNC, .data = label,
              .size = strlen(label));
}

int fdatasync(int file) {
    return fsync(file);
}

/* Both names are in one directory. */
int renameat(int folder, const char *old, int same_folder, const char *new) {
    INTERCEPT(folder, old, syscall(SYS_renameat2, folder, old, same_folder, new, 0), RENAME,
              .data = new, .size = strlen(new));
}

int unlinkat(int folder, const char *name, int flags) {
    if (faccessat(folder, name, F_OK, AT_SYMLINK_NOFOLLOW)) {
        return syscall(SYS_unlinkat, folder, name, flags);
    }
    INTERCEPT(folder, name, syscall(SYS_unlinkat, folder, name, flags), REMOVE);
}

int rmdir(const char *path) {
    return unlinkat(AT_FDCWD, path, AT_REMOVEDIR);
}

int mkdirat(int folder, const char *name, mode_t mode) {
    INTERCEPT(folder, name, syscall(SYS_mkdirat, folder, name, mode), MKDIR);
}

int mkdir(const char *path, mode_t mode) {
    return mkdirat(AT_FDCWD, path, mode);
}
