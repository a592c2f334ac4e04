#include "gauge_table.h"

#include "kernel_files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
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
    size_t gauge_count, figure_count, file_count;
    struct gauge gauges[MOST_ENTRIES];
    struct file files[MOST_FILES];
    struct figure figures[MOST_FIGURES];
};

enum file_state { FILE_NOT_YET, FILE_READ, FILE_GONE };

/* What one read has seen so far. It is on the stack, so readers need no lock. */
struct pass {
    const struct gauge_table *table;
    uint8_t files[MOST_FILES];
    uint64_t figures[MOST_FIGURES];
};

struct gauge_table *gauge_table_new(const char *directory) {
    struct gauge_table *table = malloc(sizeof *table);
    if (table) {
        table->directory = open(directory, O_PATH | O_CLOEXEC);
        table->gauge_count = table->figure_count = table->file_count = 0;
    }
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
        if (!(table->files[file].path = strdup(path))) {
            return false;
        }
        table->files[table->file_count++].descriptor =
            open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    }
    struct figure *figure = &table->figures[table->figure_count++];
    *figure = (struct figure){(uint16_t)file, (uint16_t)term, ""};
    strcpy(figure->key, key);
    table->gauges[table->gauge_count - 1].end_figure = table->figure_count;
    return true;
}

/* Reads a file, and parses every figure that any gauge takes from it. */
static void load(struct pass *pass, size_t index) {
    const struct gauge_table *table = pass->table;
    const struct file *file = &table->files[index];
    char text[TEXT_BYTES];
    pass->files[index] = FILE_READ;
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

/* Returns UNREAD if any figure of the term is. */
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
        if (pass->figures[i] == UNREAD) {
            return UNREAD;
        }
        sum = plus(sum, pass->figures[i]);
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

static void read_figures(struct pass *pass, const struct gauge *gauge, uint64_t metered,
                         struct level *level) {
    const struct gauge_settings *settings = &gauge->settings;
    level->limit = settings->stated_limit ? MIN(settings->stated_limit, UNLIMITED)
                                          : total(pass, gauge, TERM_LIMIT);
    if (level->limit < UNLIMITED) {
        uint64_t usage = plus(total(pass, gauge, TERM_USAGE), metered);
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

size_t gauge_table_read(struct gauge_table *table, const uint64_t metered[METER_COUNT],
                        struct level levels[MOST_GAUGES]) {
    struct pass pass;
    pass.table = table;
    memset(pass.files, FILE_NOT_YET, sizeof pass.files);
    size_t count = 0;
    for (size_t i = 0; i < table->gauge_count; i++) {
        struct gauge *gauge = &table->gauges[i];
        struct level level = {.is_mount = gauge->settings.is_mount,
                              .is_stated = gauge->settings.is_stated};
        if (gauge->settings.meter == METER_MOUNT) {
            read_mount(table, &level);
        } else {
            read_figures(&pass, gauge, metered[gauge->settings.meter], &level);
        }
        if (level.limit == UNLIMITED) {
            continue;
        }
        if (level.limit == UNREAD) {
            level.limit = load_relaxed(&gauge->last_limit);
        } else {
            store_relaxed(&gauge->last_limit, level.limit);
        }
        memcpy(level.name, gauge->name, sizeof level.name);
        count = keep(levels, count, &level);
    }
    return count;
}
