#include "log_files.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

/* Writeback begins each time this much has been appended, so that it overlaps the encoding. */
#define WRITEBACK_BYTES (UINT64_C(2) << 20)

struct name {
    char text[32];
};

static struct name name_of(uint64_t segment, const char *suffix) {
    struct name name;
    snprintf(name.text, sizeof name.text, "%" PRIu64 ".%s", segment, suffix);
    return name;
}

static int error_if(bool failed) {
    return failed ? errno : 0;
}

int write_at(int descriptor, const void *bytes, size_t size, uint64_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t count =
            pwrite(descriptor, (const char *)bytes + done, size - done, (off_t)(offset + done));
        if (count <= 0 && !(count < 0 && errno == EINTR)) {
            return count ? errno : ENOSPC;
        }
        done += (size_t)MAX(count, 0);
    }
    return 0;
}

static int remove_file(int folder, const char *name) {
    return error_if(unlinkat(folder, name, 0) != 0 && errno != ENOENT);
}

int create_file(int folder, const char *name, int *descriptor) {
    int flags = O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC;
    *descriptor = openat(folder, name, flags, 0600);
    if (*descriptor < 0 && errno == EEXIST && !remove_file(folder, name)) {
        *descriptor = openat(folder, name, flags, 0600);
    }
    return error_if(*descriptor < 0);
}

int sync_folder(int folder) {
    /* Some file systems have no sync for directories. */
    return error_if(fsync(folder) != 0 && errno != EINVAL);
}

static int open_file(struct log_files *files, const char *suffix, int *descriptor) {
    struct name name = name_of(files->end.segment, suffix);
    if (!files->end.index_bytes) {
        files->has_new_names = true;
        return create_file(files->folder, name.text, descriptor);
    }
    *descriptor = openat(files->folder, name.text, O_WRONLY | O_CLOEXEC | O_NONBLOCK);
    return error_if(*descriptor < 0);
}

static void close_segment(struct segment_files segment) {
    if (segment.rows >= 0) {
        close(segment.rows);
    }
    if (segment.index >= 0) {
        close(segment.index);
    }
}

int log_files_prepare(struct log_files *files, uint64_t segment_bytes) {
    if (files->end.rows_bytes >= segment_bytes) {
        files->end = (struct log_place){.segment = files->end.segment + 1};
    } else if (files->open_count) {
        return 0;
    }
    struct segment_files *opened = &files->open[files->open_count++];
    *opened = (struct segment_files){-1, -1};
    int error = open_file(files, "rows", &opened->rows);
    return error ? error : open_file(files, "index", &opened->index);
}

int log_files_append_rows(struct log_files *files, const char *bytes, size_t size) {
    int descriptor = files->open[files->open_count - 1].rows;
    uint64_t start = files->end.rows_bytes;
    int error = write_at(descriptor, bytes, size, start);
    files->end.rows_bytes += size;
    uint64_t from = start / WRITEBACK_BYTES, to = files->end.rows_bytes / WRITEBACK_BYTES;
    if (!error && to > from) {
        /* This only starts the writeback, so the later sync still reports any error. */
        sync_file_range(descriptor, (off_t)(from * WRITEBACK_BYTES),
                        (off_t)((to - from) * WRITEBACK_BYTES), SYNC_FILE_RANGE_WRITE);
    }
    return error;
}

int log_files_append_index(struct log_files *files, const char *bytes, size_t size) {
    uint64_t start = files->end.index_bytes;
    files->end.index_bytes += size;
    return write_at(files->open[files->open_count - 1].index, bytes, size, start);
}

/* Writes to a file that has been deleted or replaced succeed, and are lost. */
static int sync_file(int folder, struct name name, int descriptor) {
    struct stat named, own;
    if (fdatasync(descriptor) != 0 || fstatat(folder, name.text, &named, 0) != 0 ||
        fstat(descriptor, &own) != 0) {
        return errno;
    }
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
    return named.st_ino == own.st_ino ? 0 : ENOENT;
}

int log_files_sync(struct log_files *files) {
    /* With all writeback under way first, one commit of the journal serves all the files. */
    for (size_t i = 0; i < files->open_count; i++) {
        sync_file_range(files->open[i].rows, 0, 0, SYNC_FILE_RANGE_WRITE);
        sync_file_range(files->open[i].index, 0, 0, SYNC_FILE_RANGE_WRITE);
    }
    int error = 0;
    for (size_t i = 0; !error && i < files->open_count; i++) {
        uint64_t segment = files->end.segment + 1 - files->open_count + i;
        error = sync_file(files->folder, name_of(segment, "rows"), files->open[i].rows);
        if (!error) {
            error = sync_file(files->folder, name_of(segment, "index"), files->open[i].index);
        }
    }
    if (!error && files->has_new_names) {
        error = sync_folder(files->folder);
    }
    if (!error) {
        files->synced = files->end;
        log_files_close(files);
    }
    return error;
}

/* The sync of the next round makes it durable. Until then no head names what it removes. */
static int shorten(int folder, struct name name, uint64_t size) {
    int descriptor = openat(folder, name.text, O_WRONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) {
        return errno;
    }
    int error = error_if(ftruncate(descriptor, (off_t)size) != 0);
    close(descriptor);
    return error;
}

int log_files_rewind(struct log_files *files) {
    log_files_close(files);
    struct log_place synced = files->synced;
    int error = 0;
    for (uint64_t segment = synced.segment; !error && segment <= files->end.segment; segment++) {
        struct name rows = name_of(segment, "rows"), index = name_of(segment, "index");
        if (segment == synced.segment && synced.index_bytes) {
            error = shorten(files->folder, rows, synced.rows_bytes);
            error = error ? error : shorten(files->folder, index, synced.index_bytes);
        } else {
            error = remove_file(files->folder, rows.text);
            error = error ? error : remove_file(files->folder, index.text);
        }
    }
    if (!error) {
        files->end = synced;
    }
    return error;
}

void log_files_close(struct log_files *files) {
    while (files->open_count) {
        close_segment(files->open[--files->open_count]);
    }
    files->has_new_names = false;
}
