#include "limit_reader.h"

#include "job_heaps.h"
#include "kernel_files.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#define MOST_FIGURES 2048
#define MOST_FILES 384
#define KEY_BYTES 32
#define TEXT_BYTES 8192
#define PAGE_OVER_BUFFER_HEAD 40 /* 4,096 bytes over 104 */

struct file {
    char *path;
    int descriptor;
    enum term term;  /* of its first figure */
    word last_bytes; /* of an arena's file */
};

struct figure {
    uint16_t file, term;
    char key[KEY_BYTES];
};

struct limit {
    struct limit_source source;
    size_t first_figure, end_figure;
    word last_size;
};

struct limit_reader {
    int directory;
    struct job_heaps *job;
    uint64_t fixed_bytes, lag_bytes;
    word job_headroom;
    size_t limit_count, figure_count, file_count;
    struct limit limits[MOST_LIMITS];
    struct file files[MOST_FILES];
    struct figure figures[MOST_FIGURES];
};

enum file_state { FILE_NOT_YET, FILE_READ, FILE_GONE };

/* What one read has seen so far. It is on the stack, so readers need no lock. */
struct pass {
    struct limit_reader *reader;
    uint64_t arena_bytes;
    struct process_size job_size; /* 0 until it is needed */
    uint8_t files[MOST_FILES];
    uint64_t figures[MOST_FIGURES];
};

/* A file that fails to open for any other reason is tried again at each read. */
static bool lacks_descriptors(int descriptor) {
    return descriptor < 0 && (errno == EMFILE || errno == ENFILE);
}

struct limit_reader *limit_reader_new(const char *directory, struct job_heaps *job,
                                      uint64_t fixed_bytes, uint64_t lag_bytes) {
    struct limit_reader *reader = malloc(sizeof *reader);
    if (!reader || lacks_descriptors(reader->directory = open(directory, O_PATH | O_CLOEXEC))) {
        free(reader);
        return NULL;
    }
    reader->job = job;
    reader->fixed_bytes = fixed_bytes;
    reader->lag_bytes = lag_bytes;
    atomic_init(&reader->job_headroom, 0);
    reader->limit_count = reader->figure_count = reader->file_count = 0;
    return reader;
}

void limit_reader_close_files(struct limit_reader *reader) {
    for (size_t i = 0; i < reader->file_count; i++) {
        if (reader->files[i].descriptor >= 0) {
            close(reader->files[i].descriptor);
        }
        reader->files[i].descriptor = -1;
    }
}

void limit_reader_free(struct limit_reader *reader) {
    limit_reader_close_files(reader);
    for (size_t i = 0; i < reader->file_count; i++) {
        free(reader->files[i].path);
    }
    if (reader->directory >= 0) {
        close(reader->directory);
    }
    free(reader);
}

static bool too_big(void) {
    errno = E2BIG;
    return false;
}

bool limit_reader_add(struct limit_reader *reader, const struct limit_source *source) {
    if (reader->limit_count == MOST_LIMITS) {
        return too_big();
    }
    reader->limits[reader->limit_count++] =
        (struct limit){*source, reader->figure_count, reader->figure_count, UNKNOWN};
    return true;
}

bool limit_reader_add_figure(struct limit_reader *reader, enum term term, const char *path,
                             const char *key) {
    size_t file = 0;
    while (file < reader->file_count && strcmp(reader->files[file].path, path) != 0) {
        file++;
    }
    if (file == MOST_FILES || reader->figure_count == MOST_FIGURES || strlen(key) >= KEY_BYTES) {
        return too_big();
    }
    if (file == reader->file_count) {
        char *copy = strdup(path);
        if (!copy) {
            return false;
        }
        /* An arena's file is not kept open, since that would keep its memory from being freed. */
        int descriptor =
            term >= TERM_ARENA_FILE ? -1 : open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
        reader->files[reader->file_count++] = (struct file){copy, descriptor, term, 0};
        if (term < TERM_ARENA_FILE && lacks_descriptors(descriptor)) {
            return false;
        }
    }
    struct figure *figure = &reader->figures[reader->figure_count++];
    *figure = (struct figure){(uint16_t)file, (uint16_t)term, ""};
    strcpy(figure->key, key);
    reader->limits[reader->limit_count - 1].end_figure = reader->figure_count;
    return true;
}

static void set_figures(struct pass *pass, size_t file, const char *key, uint64_t value) {
    for (size_t i = 0; i < pass->reader->figure_count; i++) {
        const struct figure *figure = &pass->reader->figures[i];
        if (figure->file == file && (!key || strcmp(figure->key, key) == 0)) {
            pass->figures[i] = value;
        }
    }
}

/* An arena that has lost its name may still be mapped, so its last size stands. */
static void load_arena_file(struct pass *pass, size_t index) {
    struct file *file = &pass->reader->files[index];
    struct stat status;
    if (stat(file->path, &status) == 0) {
        store_relaxed(&file->last_bytes, times((uint64_t)status.st_blocks, 512));
    }
    set_figures(pass, index, NULL, load_relaxed(&file->last_bytes));
}

static void load_segments(struct pass *pass, size_t index) {
    set_figures(pass, index, NULL, 0);
    FILE *listing = fopen(pass->reader->files[index].path, "re");
    if (!listing) {
        return;
    }
    char line[512], id[KEY_BYTES];
    uint64_t resident, swapped;
    while (fgets(line, sizeof line, listing)) {
        if (sscanf(line,
                   "%*s %31s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %" SCNu64 " %" SCNu64,
                   id, &resident, &swapped) == 3) {
            set_figures(pass, index, id, plus(resident, swapped));
        }
    }
    fclose(listing);
}

static void load_text(struct pass *pass, size_t index) {
    const struct limit_reader *reader = pass->reader;
    const struct file *file = &reader->files[index];
    char text[TEXT_BYTES];
    if (!read_descriptor(file->descriptor, text, sizeof text)) {
        bool removed = errno == ENODEV; /* as only an empty cgroup can be */
        if (!read_path(file->path, text, sizeof text)) {
            pass->files[index] = removed ? FILE_GONE : FILE_READ;
            text[0] = '\0';
        }
    }
    for (size_t i = 0; i < reader->figure_count; i++) {
        const char *key = reader->figures[i].key;
        uint64_t *value = &pass->figures[i];
        if (reader->figures[i].file == index &&
            !(*key ? parse_keyed(text, key, value) : parse_number(text, value))) {
            *value = UNKNOWN;
        }
    }
}

/* Reads a file, and with it every figure that any limit takes from it. */
static void load(struct pass *pass, size_t index) {
    enum term term = pass->reader->files[index].term;
    pass->files[index] = FILE_READ;
    if (term == TERM_ARENA_FILE) {
        load_arena_file(pass, index);
    } else if (term == TERM_SEGMENT) {
        load_segments(pass, index);
    } else {
        load_text(pass, index);
    }
}

/* The limit and the usage are UNKNOWN if any of their figures is. Others count as none. */
static uint64_t total(struct pass *pass, const struct limit *limit, enum term term) {
    uint64_t sum = 0;
    for (size_t i = limit->first_figure; i < limit->end_figure; i++) {
        const struct figure *figure = &pass->reader->figures[i];
        if (figure->term != term) {
            continue;
        }
        if (pass->files[figure->file] == FILE_NOT_YET) {
            load(pass, figure->file);
        }
        if (term == TERM_LIMIT && pass->files[figure->file] == FILE_GONE) {
            return UNLIMITED;
        }
        if (pass->figures[i] != UNKNOWN) {
            sum = plus(sum, pass->figures[i]);
        } else if (term <= TERM_USAGE) {
            return UNKNOWN;
        }
    }
    return term <= TERM_USAGE || sum < UNLIMITED ? sum : 0;
}

/* Half of the kernel's dentries, inodes and buffer heads is headroom, as in MemAvailable. Those of
 * tmpfs files are pinned, and take up to a twentieth of the files' size. cgroup v1 does not tell
 * them from its other kernel memory, but written pages are known to have buffer heads. */
static uint64_t kernel_cache(struct pass *pass, const struct limit *limit, uint64_t dirty) {
    uint64_t slab = minus(total(pass, limit, TERM_SLAB), total(pass, limit, TERM_SHARED) / 20);
    uint64_t heads =
        dirty ? MIN(total(pass, limit, TERM_KERNEL), dirty / PAGE_OVER_BUFFER_HEAD) : 0;
    return (slab + heads) / 2;
}

static uint64_t job_usage(struct pass *pass, const struct limit *limit) {
    struct limit_reader *reader = pass->reader;
    if (!reader->job) {
        return UNKNOWN;
    }
    if (!pass->job_size.resident) {
        pass->job_size = job_heaps_read(reader->job, load_relaxed(&reader->job_headroom));
    }
    if (limit->source.usage == USAGE_JOB_RSS) {
        return pass->job_size.resident;
    }
    uint64_t arenas = plus(total(pass, limit, TERM_ARENA_FILE), total(pass, limit, TERM_SEGMENT));
    return plus(pass->job_size.heap, MAX(arenas, pass->arena_bytes));
}

/* Sets the level's limit and its usage with the cache, as far as they can be read. */
static void read_usage(struct pass *pass, const struct limit *limit, struct level *level) {
    enum usage usage = limit->source.usage;
    struct statfs status;
    if (usage != USAGE_MOUNT) {
        uint64_t stated = limit->source.stated_bytes;
        level->limit = stated == UNKNOWN ? total(pass, limit, TERM_LIMIT) : stated;
        if (level->limit < UNLIMITED) {
            level->used = usage == USAGE_FIGURES ? total(pass, limit, TERM_USAGE)
                          : usage == USAGE_ARENA ? pass->arena_bytes
                                                 : job_usage(pass, limit);
        }
    } else if (fstatfs(pass->reader->directory, &status) == 0) {
        uint64_t unit = (uint64_t)(status.f_frsize ? status.f_frsize : status.f_bsize);
        level->limit = status.f_blocks ? times(status.f_blocks, unit) : UNLIMITED;
        level->used = minus(level->limit, times(status.f_bavail, unit));
    }
}

static struct level read_level(struct pass *pass, struct limit *limit) {
    struct level level = {.source = limit->source, .limit = UNKNOWN, .used = UNKNOWN};
    read_usage(pass, limit, &level);
    if (level.limit == UNKNOWN) {
        level.limit = load_relaxed(&limit->last_size);
        level.headroom = level.limit == UNKNOWN ? (int64_t)UNLIMITED : 0;
        return level;
    }
    store_relaxed(&limit->last_size, level.limit < UNLIMITED ? level.limit : UNKNOWN);
    if (level.limit >= UNLIMITED || level.used >= UNLIMITED) {
        level.used = UNKNOWN;
        return level;
    }
    uint64_t cache = MIN(level.used, total(pass, limit, TERM_CACHE));
    int64_t extra = limit->source.extra_bytes;
    level.dirty = MIN(cache, total(pass, limit, TERM_DIRTY));
    level.used = minus(plus(level.used, (uint64_t)MAX(extra, 0)),
                       cache + kernel_cache(pass, limit, level.dirty) + (uint64_t)MAX(-extra, 0));
    level.headroom = (int64_t)level.limit - (int64_t)level.used;
    level.swapped = minus(total(pass, limit, TERM_SWAP), total(pass, limit, TERM_SWAP_FREE));
    level.lag = MIN(cache, pass->reader->lag_bytes);
    return level;
}

size_t limit_reader_read(struct limit_reader *reader, uint64_t grown_bytes,
                         struct level levels[MOST_LIMITS]) {
    struct pass pass;
    pass.reader = reader;
    pass.arena_bytes = plus(reader->fixed_bytes, grown_bytes);
    pass.job_size = (struct process_size){0, 0};
    memset(pass.files, FILE_NOT_YET, sizeof pass.files);
    int64_t job_headroom = (int64_t)UNLIMITED;
    size_t count = 0;
    for (size_t i = 0; i < reader->limit_count; i++) {
        struct level level = read_level(&pass, &reader->limits[i]);
        if (level.limit < UNLIMITED || level.limit == UNKNOWN) {
            levels[count++] = level;
            job_headroom =
                MIN(job_headroom, level.source.usage == USAGE_JOB ? level.headroom : INT64_MAX);
        }
    }
    store_relaxed(&reader->job_headroom, (uint64_t)MAX(job_headroom, 0));
    return count;
}
