#include "process.h"

#include "kernel_files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PATH_BYTES 48
#define PF_FORKNOEXEC 0x40
/* Past this many ids, listing the processes is quicker than trying each id. */
#define MOST_IDS_TRIED 1024

int start_thread(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

int process_open(pid_t pid, const char *file) {
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, file);
    return open(path, O_RDONLY | O_CLOEXEC);
}

static bool read_file(pid_t pid, int descriptor, const char *file, char *text, size_t size) {
    if (descriptor >= 0) {
        return read_descriptor(descriptor, text, size);
    }
    char path[PATH_BYTES];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, file);
    bool done = read_path(path, text, size);
    errno = !done && errno == ENOENT ? ESRCH : errno;
    return done;
}

static uint64_t bytes_of(uint64_t pages) {
    return times(pages, (uint64_t)getpagesize());
}

/* Fields are numbered as in proc(5). The second is the name, which may hold anything. */
static long long field(const char *name_end, int number) {
    const char *at = name_end;
    for (int i = 2; at && i < number; i++) {
        at = strchr(at + 1, ' ');
    }
    return at ? strtoll(at, NULL, 10) : 0;
}

bool process_read_status(pid_t pid, int descriptor, struct process_status *status) {
    char text[2048];
    if (!read_file(pid, descriptor, "stat", text, sizeof text)) {
        return false;
    }
    const char *name_end = strrchr(text, ')');
    *status = (struct process_status){
        .parent = (pid_t)field(name_end, 4),
        .is_forked = field(name_end, 9) & PF_FORKNOEXEC,
        .fault_bytes = bytes_of((uint64_t)field(name_end, 10)),
        .is_thread = field(name_end, 38) == -1, /* it signals nobody when it ends */
    };
    return true;
}

bool process_read_size(pid_t pid, int descriptor, struct process_size *size) {
    char text[256];
    uint64_t resident, of_files;
    if (!read_file(pid, descriptor, "statm", text, sizeof text)) {
        return false;
    }
    if (sscanf(text, "%*s %" SCNu64 " %" SCNu64, &resident, &of_files) != 2) {
        errno = EIO;
        return false;
    }
    *size = (struct process_size){bytes_of(minus(resident, of_files)), bytes_of(resident)};
    return true;
}

bool process_read_excess(pid_t pid, uint64_t *excess, uint64_t *swap_excess) {
    char text[4096];
    uint64_t heap, share;
    bool done = read_file(pid, -1, "smaps_rollup", text, sizeof text) &&
                parse_keyed(text, "Anonymous", &heap) && parse_keyed(text, "Pss_Anon", &share);
    *excess = done ? minus(heap, share) : 0;
    bool swaps = done && parse_keyed(text, "Swap", &heap) && parse_keyed(text, "SwapPss", &share);
    *swap_excess = swaps ? minus(heap, share) : 0;
    return done;
}

static pid_t last_id(const struct newcomers *newcomers) {
    char text[128];
    int id = 0;
    if (read_descriptor(newcomers->loadavg, text, sizeof text)) {
        sscanf(text, "%*s %*s %*s %*s %9d", &id);
    }
    return id;
}

void newcomers_open(struct newcomers *newcomers) {
    newcomers->loadavg = open("/proc/loadavg", O_RDONLY | O_CLOEXEC);
    newcomers->seen_once = newcomers->seen_twice = last_id(newcomers);
}

static void visit_all(bool (*meet)(void *, pid_t), void *context) {
    DIR *listing = opendir("/proc");
    /* Once the ids have wrapped around, a child is listed before its parent. */
    for (bool news = listing; news;) {
        news = false;
        rewinddir(listing);
        for (const struct dirent *entry; (entry = readdir(listing));) {
            pid_t pid = atoi(entry->d_name);
            news |= pid > 0 && meet(context, pid);
        }
    }
    if (listing) {
        closedir(listing);
    }
}

void newcomers_visit(struct newcomers *newcomers, bool (*meet)(void *, pid_t), void *context) {
    /* Each id is tried twice, since it is given out before its process shows in /proc. */
    pid_t from = newcomers->seen_twice, to = last_id(newcomers);
    if (to < from || to < newcomers->seen_once || to - from > MOST_IDS_TRIED) {
        visit_all(meet, context);
    } else {
        for (pid_t pid = from + 1; pid <= to; pid++) {
            meet(context, pid);
        }
    }
    newcomers->seen_twice = newcomers->seen_once;
    newcomers->seen_once = to;
}
