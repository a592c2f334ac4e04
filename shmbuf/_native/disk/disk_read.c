#include "disk_read.h"

#include "../replay/compressed.h"
#include "../replay/unwritten.h"
#include "descriptors.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define PIECE_BYTES ((size_t)256 << 10) /* as in budget/scratch.py */
#define KEYS_BYTES ((size_t)2 << 20)    /* likewise */
#define MOST_KEPT_BYTES ((size_t)4 << 20)
#define KEPT_LOADERS 16
#define PIECE_ITEMS 256
#define ADVISED_BYTES ((size_t)32 << 20)
/* The kernel cuts one piece of advice down to the device's readahead, and this is the default. */
#define ADVICE_BYTES ((size_t)128 << 10)
/* Retry limit. Each retry needs a row to have been written and evicted during one copy. */
#define MOST_ATTEMPTS 64
#define ERROR_BITS 12
#define READ_IF_CACHED 8L /* RWF_NOWAIT, which older headers lack */

/* A copy of the storage that finds rows in its scratch memory first. */
struct loader {
    struct storage storage;
    struct scratch scratch;
};

struct disk_files {
    struct storage *storage;
    struct storage copy; /* from before any thread could change it */
    struct log_directory directory;
    uint32_t salt;
    struct manifest_opening manifest;
    word bad_file; /* its segment, above its error */
    struct loader *_Atomic kept[KEPT_LOADERS];
};

bool disk_open(struct storage *storage, const char *directory, uint32_t salt,
               struct manifest_opening manifest) {
    struct disk_files *files = storage->files = calloc(1, sizeof *files);
    if (!files) {
        return false;
    }
    storage->readers.only_for_cache = true;
    files->storage = storage;
    files->copy = *storage;
    files->salt = salt;
    files->manifest = manifest;
    return (files->directory.path = strdup(directory));
}

static void loader_free(struct loader *loader) {
    if (loader) {
        scratch_free(&loader->scratch);
        free(loader);
    }
}

static struct loader *swap_kept(struct disk_files *files, size_t index, struct loader *loader) {
    return atomic_exchange_explicit(&files->kept[index], loader,
                                    memory_order_acq_rel); /* [loader] */
}

void disk_release(const struct storage *storage) {
    if (storage->files) {
        descriptors_forget(&storage->files->directory);
        for (size_t index = 0; index < KEPT_LOADERS; index++) {
            loader_free(swap_kept(storage->files, index, NULL));
        }
    }
}

void disk_close(struct storage *storage) {
    if (storage->files) {
        disk_release(storage);
        free(storage->files->directory.path);
        free(storage->files);
    }
}

struct bad_file disk_bad_file(const struct storage *storage) {
    uint64_t both = load_relaxed(&storage->files->bad_file);
    return (struct bad_file){storage->files->directory.path, both >> ERROR_BITS,
                             (int)(both % (1 << ERROR_BITS))};
}

static struct loader *loader_take(struct disk_files *files) {
    struct loader *loader = NULL;
    for (size_t index = 0; !loader && index < KEPT_LOADERS; index++) {
        loader = swap_kept(files, index, NULL);
    }
    if (!loader && (loader = malloc(sizeof *loader))) {
        const struct storage *storage = &files->copy;
        *loader = (struct loader){*storage,
                                  {storage->envs, storage->row_bytes, storage->final_bytes,
                                   .has_keys = storage->largest_compressed}};
        loader->storage.scratch = &loader->scratch;
    }
    if (loader) {
        scratch_clear(&loader->scratch);
    }
    return loader;
}

/* Fresh memory would cost a page fault for every 4 KiB. */
static void loader_put_aside(struct disk_files *files, struct loader *loader) {
    bool small =
        loader && loader->scratch.memory.room + loader->scratch.rows.room <= MOST_KEPT_BYTES;
    for (size_t index = 0; small && loader && index < KEPT_LOADERS; index++) {
        loader = swap_kept(files, index, loader);
    }
    loader_free(loader);
}

static uint64_t segment_of(const struct storage *storage, uint64_t location) {
    return location_segment(location, load_relaxed(&storage->control[NEWEST_SEGMENT]));
}

/* 0 if the row is gone. */
static uint64_t location_if_intact(const struct storage *storage, struct row row) {
    uint64_t location = location_of(storage, row);
    return row_is_intact(storage, row.lane, row.position) ? location : 0;
}

/* Returns the read's size. It is only advice, so failures are left for the read to find. */
static size_t advise(const struct storage *storage, const struct file_read *read) {
    if (read->size) {
        struct descriptor file =
            descriptor_borrow(&storage->files->directory, segment_of(storage, read->location));
        for (size_t done = 0; file.number >= 0 && done < read->size; done += ADVICE_BYTES) {
            posix_fadvise(file.number, (off_t)(location_offset(read->location) + done),
                          (off_t)MIN(read->size - done, ADVICE_BYTES), POSIX_FADV_WILLNEED);
        }
        descriptor_give_back(file);
    }
    return read->size;
}

/* Adds the steps that are on disk to the `pending` advice, and gives that wherever they do not
 * follow from it. Returns the bytes that it has given advice on. */
static size_t advise_steps(const struct storage *storage, struct steps steps,
                           struct file_read *pending) {
    size_t bytes = 0;
    for (struct row row = steps.first;
         steps.count-- && !row_is_cached(storage, row.lane, row.position);
         row = step_after(storage, row)) {
        uint64_t location = location_if_intact(storage, row);
        if (location && (pending->size >= PIECE_BYTES || !read_takes(pending, location))) {
            bytes += advise(storage, pending);
            *pending = (struct file_read){location, .size = location_bytes(location)};
        }
    }
    return bytes;
}

void disk_prefetch(const struct storage *storage, struct steps steps, struct effort *effort) {
    struct file_read pending = {0};
    if (!row_is_cached(storage, steps.first.lane, steps.first.position) &&
        effort_may_use_disk(effort)) {
        advise_steps(storage, steps, &pending);
        advise(storage, &pending);
    }
}

/* One call of `disk_read`, which has come to the items from `first` up to `end`. */
struct progress {
    struct storage *storage;
    const struct row_task *task;
    struct effort *effort;
    struct loader *loader;
    size_t first, end;
    bool on_disk;                      /* some of those items are */
    bool waits;                        /* a read has had to */
    size_t advised_end, advised_bytes; /* the items that the kernel was told of; those unread */
    size_t cached_count;
    struct row cached[PIECE_ITEMS]; /* each item's first row that is to come from the cache */
};

/* Each compressed value may need a key, whose size is not known until the value has been read. */
static bool is_full(const struct storage *storage, const struct scratch *scratch) {
    size_t rows;
    scratch_rows(scratch, &rows);
    return scratch->memory.size >= PIECE_BYTES ||
           (scratch->has_keys && rows * storage->plain_row_bytes >= KEYS_BYTES);
}

/* Takes the next items, and asks the scratch memory for their rows that are on disk. With `written`
 * those are all that the files have. False without memory. */
static bool choose_piece(struct progress *piece, bool written) {
    struct storage *storage = piece->storage;
    struct scratch *scratch = NULL;
    size_t most = MIN(piece->first + PIECE_ITEMS, piece->task->count);
    piece->cached_count = 0;
    for (piece->end = piece->first; piece->end < most && !(scratch && is_full(storage, scratch));
         piece->end++) {
        struct steps steps = piece->task->steps_of(piece->task->context, piece->end);
        struct lane *lane = &storage->lanes[steps.first.lane];
        uint64_t boundary = MAX(lane_oldest_cached(lane), written ? lane_written(lane) : 0);
        struct row row = steps.first;
        if (steps.count && row.position < boundary && !scratch) {
            if (!piece->loader && !(piece->loader = loader_take(storage->files))) {
                return false;
            }
            scratch_clear(scratch = &piece->loader->scratch);
        }
        for (; steps.count && row.position < boundary;
             steps.count--, row = step_after(storage, row)) {
            scratch_want_row(scratch, row.lane, row.position, location_if_intact(storage, row));
        }
        if (steps.count) {
            piece->cached[piece->cached_count++] = row;
        }
    }
    piece->on_disk = scratch;
    return !scratch || !scratch->out_of_memory;
}

static void advise_later_items(struct progress *piece) {
    const struct row_task *task = piece->task;
    struct file_read pending = {0};
    piece->advised_end = MAX(piece->advised_end, piece->end);
    while (piece->advised_end < task->count && piece->advised_bytes < ADVISED_BYTES &&
           effort_may_use_disk(piece->effort)) {
        struct steps steps = task->steps_of(task->context, piece->advised_end++);
        piece->advised_bytes += advise_steps(piece->storage, steps, &pending);
    }
    piece->advised_bytes += advise(piece->storage, &pending);
}

/* Unless it may `wait`, it gives up where the page cache lacks anything, and returns false. Linux
 * 5.9 and 5.10 can report that as the end of the file, so only a read that waits finds the end. */
static bool fill(const struct storage *storage, struct file_read *read, char *memory, bool wait) {
    struct descriptor file =
        descriptor_borrow(&storage->files->directory, segment_of(storage, read->location));
    for (read->error = file.error; !read->error && read->filled < read->size;) {
        struct iovec rest = {memory + read->start + read->filled, read->size - read->filled};
        off_t offset = (off_t)(location_offset(read->location) + read->filled);
        ssize_t got =
            wait ? pread(file.number, rest.iov_base, rest.iov_len, offset)
                 : syscall(SYS_preadv2, (long)file.number, &rest, 1L, offset, 0L, READ_IF_CACHED);
        read->filled += (size_t)MAX(got, 0);
        read->error = got < 0 && errno != EINTR ? errno : 0;
        if (!got) {
            break;
        }
    }
    descriptor_give_back(file);
    return wait || read->filled == read->size;
}

/* Fills and checks the reads that are new. The kernel may have been `told` of them. */
static bool fill_reads(struct progress *piece, bool told) {
    const struct storage *storage = piece->storage;
    struct scratch *scratch = &piece->loader->scratch;
    size_t count, next = scratch->checked_reads;
    struct file_read *reads = scratch_reads(scratch, &count);
    while (!told && next < count && effort_may_use_disk(piece->effort) &&
           fill(storage, &reads[next], scratch->memory.bytes, false)) {
        next++;
    }
    for (size_t i = next; !told && i < count && effort_may_use_disk(piece->effort); i++) {
        advise(storage, &reads[i]);
    }
    if ((piece->waits |= next < count)) {
        advise_later_items(piece);
    }
    for (; next < count && effort_may_use_disk(piece->effort); next++) {
        fill(storage, &reads[next], scratch->memory.bytes, true);
    }
    scratch_check(scratch, storage->files->salt, load_relaxed(&storage->control[NEWEST_SEGMENT]));
    return next == count;
}

static enum outcome bad_file(const struct storage *storage, const struct file_read *read) {
    size_t overshoot = read->size >> LOCATION_DIGIT_BITS;
    int error = read->error                             ? read->error
                : read->filled + overshoot < read->size ? FILE_IS_SHORT
                                                        : FILE_IS_DAMAGED;
    store_relaxed(&storage->files->bad_file,
                  segment_of(storage, read->location) << ERROR_BITS | (uint64_t)error);
    descriptors_forget(&storage->files->directory); /* the file may be replaced by a good copy */
    return BAD_FILE;
}

/* Finds each row's bytes in the scratch memory. A segment is deleted only once its rows have aged
 * out, so if a row that is still held has none, its file is damaged. */
static enum outcome place_rows(const struct storage *storage, const struct scratch *scratch) {
    size_t count;
    struct loaded_row *rows = scratch_rows(scratch, &count);
    for (size_t i = 0; i < count; i++) {
        const struct file_read *failed =
            rows[i].group == NO_GROUP ? NULL : scratch_place(scratch, &rows[i]);
        if (!rows[i].bytes && row_is_held(storage, rows[i].lane, rows[i].position)) {
            return failed ? bad_file(storage, failed) : CORRUPT;
        }
    }
    return DONE;
}

static void want_key(struct scratch *scratch, struct loaded_row *row, const struct column *column) {
    scratch_place(scratch, row);
    const char *record = column->in_row ? row->bytes : row->final;
    uint64_t offset = record ? reference_in(record, column) & REFERENCE_OFFSET_MASK : 0;
    struct entry_head head;
    const char *entry = record ? scratch_entry(scratch, row, offset, sizeof head) : NULL;
    if (entry) {
        memcpy(&head, entry, sizeof head);
        scratch_want_key(scratch, row, offset - head.key_distance);
    }
}

static void want_keys(const struct storage *storage, struct scratch *scratch) {
    size_t count;
    struct loaded_row *rows = scratch_rows(scratch, &count);
    for (size_t i = 0; i < count; i++) {
        for (size_t c = 0; rows[i].group != NO_GROUP && c < storage->column_count; c++) {
            if (storage->columns[c].compressed && !scratch->out_of_memory) {
                want_key(scratch, &rows[i], &storage->columns[c]);
            }
        }
    }
}

static enum outcome load_piece(struct progress *piece) {
    struct scratch *scratch = &piece->loader->scratch;

    piece->advised_bytes =
        piece->end < piece->advised_end
            ? piece->advised_bytes - MIN(piece->advised_bytes, scratch->memory.size)
            : 0;
    CRASH_POINT("disk.located");
    if (!fill_reads(piece, piece->end <= piece->advised_end)) {
        return piece->effort->failure;
    }
    CRASH_POINT("disk.read");
    if (scratch->has_keys) {
        want_keys(piece->storage, scratch);
        if (scratch->out_of_memory) {
            return NO_MEMORY;
        }
        if (!fill_reads(piece, false)) {
            return piece->effort->failure;
        }
    }
    return place_rows(piece->storage, scratch);
}

static bool cache_has_the_rest(const struct progress *piece) {
    bool all = true;
    for (const struct row *row = piece->cached; row < piece->cached + piece->cached_count; row++) {
        all &= row_is_cached(piece->storage, row->lane, row->position);
    }
    return all;
}

static enum outcome run_piece(void *context) {
    const struct progress *piece = context;
    if (!cache_has_the_rest(piece)) {
        return OVERTAKEN;
    }
    CRASH_POINT("disk.using");
    return piece->task->run(piece->task->context,
                            piece->on_disk ? &piece->loader->storage : piece->storage, piece->first,
                            piece->end);
}

static enum outcome read_piece(struct progress *piece) {
    for (int attempts = 0; attempts < MOST_ATTEMPTS; attempts++) {
        enum outcome outcome = !choose_piece(piece, attempts) ? NO_MEMORY
                               : piece->on_disk               ? load_piece(piece)
                                                              : DONE;
        if (outcome != DONE) {
            return piece->effort->failure = outcome;
        }
        outcome = readers_run_counted(&piece->storage->readers, run_piece, piece);
        if (cache_has_the_rest(piece)) {
            return outcome;
        }
    }
    return piece->effort->failure = CORRUPT;
}

/* Ask after reading. An arena's owner holds the store. Without one, another run may have resumed
 * it, and written other rows to the same places. Those pass every check. */
static bool files_are_still_ours(const struct storage *storage) {
    struct disk_files *files = storage->files;
    int error =
        cache_has_owner(storage) ? 0 : manifest_check(files->directory.path, &files->manifest);
    if (error) {
        store_relaxed(&files->bad_file, (uint64_t)error);
    }
    return !error;
}

enum outcome disk_read(const struct storage *storage, const struct row_task *task,
                       struct effort *effort) {
    if (!storage->cached) {
        return task->run(task->context, (struct storage *)storage, 0, task->count);
    }
    struct progress piece; /* its array is too large to clear */
    memset(&piece, 0, offsetof(struct progress, cached));
    piece.storage = storage->files->storage;
    piece.task = task;
    piece.effort = effort;
    enum outcome outcome = effort->failure;
    for (; outcome == DONE && piece.first < task->count; piece.first = piece.end) {
        outcome = read_piece(&piece);
    }
    if (piece.loader && !files_are_still_ours(storage)) {
        outcome = effort->failure = BAD_FILE;
    }
    loader_put_aside(storage->files, piece.loader);
    return outcome;
}
