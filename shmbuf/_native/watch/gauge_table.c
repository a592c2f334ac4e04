#include "gauge_table.h"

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

/* Enough for 50 levels of cgroups, or 64 NUMA nodes. Most of them have no limit. */
#define MOST_ENTRIES 128
#define MOST_FIGURES 1024
#define MOST_FILES 256
#define KEY_BYTES 32
#define TEXT_BYTES 8192
#define UNREAD UINT64_MAX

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

struct gauge {
    struct gauge_settings settings;
    char name[GAUGE_NAME_BYTES];
    size_t first_figure, end_figure;
    word last_limit;
};

struct gauge_table {
    int directory;
    uint64_t fixed_bytes;
    word job_headroom;
    size_t gauge_count, figure_count, file_count;
    struct gauge gauges[MOST_ENTRIES];
    struct file files[MOST_FILES];
    struct figure figures[MOST_FIGURES];
};

enum file_state { FILE_NOT_YET, FILE_READ, FILE_GONE };

/* What one read has seen so far. It is on the stack, so readers need no lock. */
struct pass {
    struct gauge_table *table;
    uint64_t arena_bytes;
    struct job_heaps *job;
    struct process_size job_size; /* 0 until it is needed */
    uint8_t files[MOST_FILES];
    uint64_t figures[MOST_FIGURES];
};

/* Any other file that does not open is tried again at each read, and leaves no room meanwhile. */
static bool lacks_descriptors(int descriptor) {
    return descriptor < 0 && (errno == EMFILE || errno == ENFILE);
}

struct gauge_table *gauge_table_new(const char *directory, uint64_t fixed_bytes) {
    struct gauge_table *table = malloc(sizeof *table);
    if (!table || lacks_descriptors(table->directory = open(directory, O_PATH | O_CLOEXEC))) {
        free(table);
        return NULL;
    }
    table->fixed_bytes = fixed_bytes;
    atomic_init(&table->job_headroom, 0);
    table->gauge_count = table->figure_count = table->file_count = 0;
    return table;
}

void gauge_table_free(struct gauge_table *table) {
    for (size_t i = 0; i < table->file_count; i++) {
        if (table->files[i].descriptor >= 0) {
            close(table->files[i].descriptor);
        }
        free(table->files[i].path);
    }
    if (table->directory >= 0) {
        close(table->directory);
    }
    free(table);
}

static bool too_big(void) {
    errno = E2BIG;
    return false;
}

bool gauge_table_add(struct gauge_table *table, const struct gauge_settings *settings) {
    if (table->gauge_count == MOST_ENTRIES) {
        return too_big();
    }
    struct gauge *gauge = &table->gauges[table->gauge_count++];
    *gauge = (struct gauge){*settings, "", table->figure_count, table->figure_count, 0};
    snprintf(gauge->name, sizeof gauge->name, "%s", settings->name);
    gauge->settings.name = gauge->name;
    return true;
}

bool gauge_table_add_figure(struct gauge_table *table, enum term term, const char *path,
                            const char *key) {
    size_t file = 0;
    while (file < table->file_count && strcmp(table->files[file].path, path) != 0) {
        file++;
    }
    if (file == MOST_FILES || table->figure_count == MOST_FIGURES || strlen(key) >= KEY_BYTES) {
        return too_big();
    }
    if (file == table->file_count) {
        char *copy = strdup(path);
        if (!copy) {
            return false;
        }
        /* An open arena could not be freed. */
        int descriptor =
            term >= TERM_ARENA_FILE ? -1 : open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
        table->files[table->file_count++] = (struct file){copy, descriptor, term, 0};
        if (term < TERM_ARENA_FILE && lacks_descriptors(descriptor)) {
            return false;
        }
    }
    struct figure *figure = &table->figures[table->figure_count++];
    *figure = (struct figure){(uint16_t)file, (uint16_t)term, ""};
    strcpy(figure->key, key);
    table->gauges[table->gauge_count - 1].end_figure = table->figure_count;
    return true;
}

static void set_figures(struct pass *pass, size_t file, const char *key, uint64_t value) {
    for (size_t i = 0; i < pass->table->figure_count; i++) {
        const struct figure *figure = &pass->table->figures[i];
        if (figure->file == file && (!key || strcmp(figure->key, key) == 0)) {
            pass->figures[i] = value;
        }
    }
}

/* An arena that has lost its name may still be mapped, so its last size stands. */
static void load_arena_file(struct pass *pass, size_t index) {
    struct file *file = &pass->table->files[index];
    struct stat status;
    if (stat(file->path, &status) == 0) {
        store_relaxed(&file->last_bytes, times((uint64_t)status.st_blocks, 512));
    }
    set_figures(pass, index, NULL, load_relaxed(&file->last_bytes));
}

static void load_segments(struct pass *pass, size_t index) {
    set_figures(pass, index, NULL, 0);
    FILE *listing = fopen(pass->table->files[index].path, "re");
    if (!listing) {
        return;
    }
    char line[512], id[KEY_BYTES];
    uint64_t resident;
    while (fgets(line, sizeof line, listing)) {
        if (sscanf(line, "%*s %31s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %" SCNu64, id,
                   &resident) == 2) {
            set_figures(pass, index, id, MIN(resident, UNLIMITED));
        }
    }
    fclose(listing);
}

static void load_text(struct pass *pass, size_t index) {
    const struct gauge_table *table = pass->table;
    const struct file *file = &table->files[index];
    char text[TEXT_BYTES];
    if (!read_descriptor(file->descriptor, text, sizeof text)) {
        bool removed = errno == ENODEV; /* as only an empty cgroup can be */
        if (!read_path(file->path, text, sizeof text)) {
            pass->files[index] = removed ? FILE_GONE : FILE_READ;
            text[0] = '\0';
        }
    }
    for (size_t i = 0; i < table->figure_count; i++) {
        const char *key = table->figures[i].key;
        uint64_t *value = &pass->figures[i];
        if (table->figures[i].file == index &&
            !(*key ? parse_keyed(text, key, value) : parse_number(text, value))) {
            *value = UNREAD;
        }
    }
}

/* Reads a file, and with it every figure that any gauge takes from it. */
static void load(struct pass *pass, size_t index) {
    enum term term = pass->table->files[index].term;
    pass->files[index] = FILE_READ;
    if (term == TERM_ARENA_FILE) {
        load_arena_file(pass, index);
    } else if (term == TERM_SEGMENT) {
        load_segments(pass, index);
    } else {
        load_text(pass, index);
    }
}

/* Returns UNREAD if any figure of the term is, but for cache, which is safely taken as none. */
static uint64_t total(struct pass *pass, const struct gauge *gauge, enum term term) {
    uint64_t sum = 0;
    for (size_t i = gauge->first_figure; i < gauge->end_figure; i++) {
        const struct figure *figure = &pass->table->figures[i];
        if (figure->term != term) {
            continue;
        }
        if (pass->files[figure->file] == FILE_NOT_YET) {
            load(pass, figure->file);
        }
        if (term == TERM_LIMIT && pass->files[figure->file] == FILE_GONE) {
            return UNLIMITED;
        }
        if (pass->figures[i] != UNREAD) {
            sum = plus(sum, pass->figures[i]);
        } else if (term != TERM_RECLAIMABLE) {
            return UNREAD;
        }
    }
    return sum;
}

static uint64_t reclaimable(struct pass *pass, const struct gauge *gauge) {
    uint64_t cache = total(pass, gauge, TERM_RECLAIMABLE), slab = total(pass, gauge, TERM_SLAB);
    /* As kernel_cache in limit.py. */
    slab = slab >= UNLIMITED ? 0 : minus(slab, total(pass, gauge, TERM_SHARED) / 20) / 2;
    return cache >= UNLIMITED ? 0 : cache + slab;
}

static void read_mount(const struct gauge_table *table, struct level *level) {
    struct statfs status;
    if (fstatfs(table->directory, &status) != 0) {
        level->limit = UNREAD;
        return;
    }
    uint64_t unit = (uint64_t)(status.f_frsize ? status.f_frsize : status.f_bsize);
    level->limit = status.f_blocks ? times(status.f_blocks, unit) : UNLIMITED;
    level->headroom = MIN(level->limit, times(status.f_bavail, unit));
}

static uint64_t metered(struct pass *pass, const struct gauge *gauge) {
    enum meter meter = gauge->settings.meter;
    if (meter < METER_JOB_HELD) {
        return meter == METER_ARENA ? pass->arena_bytes : 0;
    }
    if (!pass->job) {
        return UNREAD;
    }
    if (!pass->job_size.resident) {
        pass->job_size = job_heaps_read(pass->job, load_relaxed(&pass->table->job_headroom));
    }
    if (meter == METER_JOB_RSS) {
        return pass->job_size.resident;
    }
    uint64_t arenas = plus(total(pass, gauge, TERM_ARENA_FILE), total(pass, gauge, TERM_SEGMENT));
    return plus(pass->job_size.heap, MAX(arenas, pass->arena_bytes));
}

static void read_figures(struct pass *pass, const struct gauge *gauge, struct level *level) {
    const struct gauge_settings *settings = &gauge->settings;
    level->limit = settings->stated_limit ? MIN(settings->stated_limit, UNLIMITED)
                                          : total(pass, gauge, TERM_LIMIT);
    if (level->limit < UNLIMITED) {
        uint64_t usage = plus(total(pass, gauge, TERM_USAGE), metered(pass, gauge));
        usage = minus(plus(usage, settings->withheld_bytes), reclaimable(pass, gauge));
        level->headroom = minus(level->limit, usage);
    }
}

/* Past MOST_GAUGES limits, the one with the most room makes way. */
static size_t keep(struct level levels[MOST_GAUGES], size_t count, const struct level *level) {
    if (count < MOST_GAUGES) {
        levels[count] = *level;
        return count + 1;
    }
    struct level *loosest = levels;
    for (size_t i = 1; i < count; i++) {
        loosest = levels[i].headroom > loosest->headroom ? &levels[i] : loosest;
    }
    if (level->headroom < loosest->headroom) {
        *loosest = *level;
    }
    return count;
}

size_t gauge_table_read(struct gauge_table *table, uint64_t elastic_bytes, struct job_heaps *job,
                        struct level levels[MOST_GAUGES]) {
    struct pass pass;
    pass.table = table;
    pass.arena_bytes = plus(table->fixed_bytes, elastic_bytes);
    pass.job = job;
    pass.job_size = (struct process_size){0, 0};
    uint64_t job_headroom = UNLIMITED;
    memset(pass.files, FILE_NOT_YET, sizeof pass.files);
    size_t count = 0;
    for (size_t i = 0; i < table->gauge_count; i++) {
        struct gauge *gauge = &table->gauges[i];
        struct level level = {.is_mount = gauge->settings.is_mount,
                              .is_stated = gauge->settings.is_stated};
        if (gauge->settings.meter == METER_MOUNT) {
            read_mount(table, &level);
        } else {
            read_figures(&pass, gauge, &level);
        }
        if (level.limit == UNLIMITED) {
            continue;
        }
        if (level.limit == UNREAD) {
            level.limit = load_relaxed(&gauge->last_limit);
        } else {
            store_relaxed(&gauge->last_limit, level.limit);
        }
        if (gauge->settings.meter == METER_JOB_HELD) {
            job_headroom = MIN(job_headroom, level.headroom);
        }
        memcpy(level.name, gauge->name, sizeof level.name);
        count = keep(levels, count, &level);
    }
    store_relaxed(&table->job_headroom, job_headroom);
    return count;
}
