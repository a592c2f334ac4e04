#include "harness.h"

#include "copy.h"
#include "pack.h"
#include "random.h"
#include "scan.h"
#include "storage.h"
#include "stream.h"
#include "tree.h"

#include <math.h>
#include <sys/mman.h>
#include <unistd.h>

#define ROOM 8192

static uint64_t chance = 1;

static size_t below(size_t bound) {
    return random_below(&chance, bound);
}

static char *noise(size_t size) {
    char *bytes = scratch(size);
    for (size_t i = 0; i < size; i++) {
        bytes[i] = (char)below(256);
    }
    return bytes;
}

/* Whole buffers are compared, so a byte written between or beyond the rows shows too. */
void copies_match_plain_loops(void) {
    char *from = noise(ROOM), *got = scratch(ROOM), *wanted = scratch(ROOM);
    for (size_t size = 0; size <= 300; size++) {
        for (ptrdiff_t direction = -1; direction <= 2; direction++) {
            size_t count = below(9), lead = below(64), offset = below(16);
            size_t to_stride = size + below(5);
            ptrdiff_t from_stride = direction * (ptrdiff_t)(size + below(5));
            const char *first = from + (direction < 0 ? ROOM / 2 : 0) + below(64), *rows[8];
            for (size_t i = 0; i < count; i++) {
                rows[i] = direction == 2 ? from + below(ROOM / 2) + offset
                                         : first + (ptrdiff_t)i * from_stride;
                for (size_t b = 0; b < size; b++) {
                    wanted[lead + i * to_stride + b] = rows[i][b + (direction == 2) * offset];
                }
            }
            if (direction == 2) {
                copy_gathered(got + lead, (ptrdiff_t)to_stride, rows, offset, size, count);
            } else {
                copy_strided(got + lead, (ptrdiff_t)to_stride, first, from_stride, size, count);
            }
            CHECK(memcmp(got, wanted, ROOM) == 0);
        }
    }
}

void streams_match_plain_loops(void) {
    char *from = noise(ROOM), *got = scratch(ROOM), *wanted = scratch(ROOM);
    for (size_t trial = 0; trial < 2048; trial++) {
        size_t at = trial % CACHE_LINE, longest = trial < 1024 ? 70 : 700;
        struct stream stream;
        stream_open(&stream, got + at);
        for (size_t pieces = below(10); pieces; pieces--) {
            const char *piece = from + below(ROOM / 2);
            size_t size = below(longest);
            stream_write(&stream, piece, size);
            for (size_t b = 0; b < size; b++) {
                wanted[at++] = piece[b];
            }
        }
        stream_close(&stream);
        CHECK(memcmp(got, wanted, ROOM) == 0);
    }
}

#define FENCED_BYTES ((size_t)1 << 20)
#define MOST_COLUMNS 6

/* Noise between two pages that cannot be read. Sanitizers do not see into masked loads. */
static char *fenced_noise(void) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *all = mmap(NULL, FENCED_BYTES + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(all != MAP_FAILED && mprotect(all + page, FENCED_BYTES, PROT_READ | PROT_WRITE) == 0);
    return memcpy(all + page, noise(FENCED_BYTES), FENCED_BYTES);
}

/* Each source starts or ends at a fence, and runs forwards, backwards or on the spot. */
static struct source source_in(const char *fenced, size_t size, size_t rows) {
    ptrdiff_t stride = ((ptrdiff_t)below(3) - 1) * (ptrdiff_t)(size + below(2) * size / 8);
    size_t reach = (rows - 1) * (size_t)labs(stride);
    const char *lowest = below(2) ? fenced : fenced + FENCED_BYTES - reach - size;
    return (struct source){lowest + (stride < 0 ? reach : 0), stride};
}

void packed_rows_match_plain_loops(void) {
    static const size_t longest[] = {4, 70, 200, 900, 9000};
    char *from = fenced_noise(), *around = noise(FENCED_BYTES / 2);
    char *got = scratch(FENCED_BYTES / 2), *wanted = scratch(FENCED_BYTES / 2);
    for (size_t trial = 0; trial < COUNT_OF(longest) * CACHE_LINE; trial++) {
        struct column columns[MOST_COLUMNS];
        struct source sources[MOST_COLUMNS];
        struct storage storage = {.columns = columns, .column_count = 1 + below(MOST_COLUMNS)};
        for (size_t i = 0, turn = below(MOST_COLUMNS); i < storage.column_count; i++) {
            struct column *column = &columns[(i + turn) % storage.column_count];
            *column = (struct column){.size = 1 + below(longest[trial % COUNT_OF(longest)]),
                                      .offset = storage.row_bytes,
                                      .in_row = !i || below(5)};
            storage.row_bytes += column->in_row ? column->size : 0;
        }
        storage.row_bytes += below(2) * below(8);
        /* Most trials have enough rows to be streamed. */
        size_t count = 1 + (below(8) ? 300000 : below(20000)) / storage.row_bytes;
        size_t first = below(3), lead = trial % CACHE_LINE;
        memcpy(wanted, around, FENCED_BYTES / 2);
        memset(wanted + lead, 0, count * storage.row_bytes);
        memcpy(got, wanted, FENCED_BYTES / 2);
        for (size_t c = 0; c < storage.column_count; c++) {
            sources[c] = columns[c].in_row ? source_in(from, columns[c].size, first + count)
                                           : (struct source){0};
            for (size_t i = 0; columns[c].in_row && i < count; i++) {
                memcpy(wanted + lead + i * storage.row_bytes + columns[c].offset,
                       sources[c].data + (ptrdiff_t)(first + i) * sources[c].stride,
                       columns[c].size);
            }
        }
        struct packing packing;
        struct placement *placements = malloc(storage.column_count * sizeof *placements);
        size_t placed = 0;
        for (size_t c = 0; c < storage.column_count; c++) {
            if (columns[c].in_row) {
                placements[placed++] =
                    (struct placement){c, columns[c].offset, columns[c].size, NULL};
            }
        }
        packing_init(&packing, placements, placed, storage.row_bytes);
        struct casting castings[MOST_COLUMNS];
        for (size_t c = 0; c < storage.column_count; c++) {
            const struct cast *bytes = cast_between(NUMBER_UINT8, NUMBER_UINT8);
            castings[c] = (struct casting){below(2) ? bytes : NULL, 1, columns[c].size};
        }
        pack_rows(&packing, sources, below(8) ? NULL : castings, first, count, got + lead);
        packing_free(&packing);
        CHECK(memcmp(got, wanted, FENCED_BYTES / 2) == 0);
    }
    CHECK(munmap(from, FENCED_BYTES) == 0);
}

/* The reference judges by value, in the element's own type, and not by the kernel's bit test. */
#define JUDGE(name, type, is_good)                                                                 \
    static bool name(const char *element) {                                                        \
        type value;                                                                                \
        memcpy(&value, element, sizeof value);                                                     \
        return is_good;                                                                            \
    }
JUDGE(good_int8, int8_t, value >= -100 && value <= 100)
JUDGE(good_uint16, uint16_t, value <= 40000)
JUDGE(good_half, uint16_t, (value >> 10 & 31) != 31)
JUDGE(good_float, float, isfinite(value))
JUDGE(good_bounded_float, float, fabsf(value) <= 100)
JUDGE(good_double, double, isfinite(value))
JUDGE(good_int64, int64_t, value >= -5 && value <= 5)

static const struct element_type {
    bool (*is_good)(const char *);
    uint64_t width, bias, mask, limit;
} element_types[] = {
    {good_int8, 1, 100, 0xff, 200},
    {good_uint16, 2, 0, 0xffff, 40000},
    {good_half, 2, 0, 0x7fff, 0x7bff},
    {good_float, 4, 0, 0x7fffffff, 0x7f7fffff},
    {good_bounded_float, 4, 0, 0x7fffffff, 0x42c80000},
    {good_double, 8, 0, INT64_MAX, 0x7fefffffffffffff},
    {good_int64, 8, 5, UINT64_MAX, 10},
};

static void scan_once(const struct element_type *type, size_t count) {
    size_t width = type->width, lead = below(8), group = 1 + below(count), bad_groups = 0;
    char *record = calloc(lead + count * width, 1); /* exact, so that a sanitizer sees overruns */
    for (size_t planted = below(4); planted; planted--) {
        uint64_t edge = type->limit - type->bias + below(2), sign = UINT64_C(1) << (8 * width - 1);
        uint64_t bits[] = {edge, edge ^ sign, -edge, random_bits(&chance)};
        memcpy(record + lead + (below(2) ? below(count) : count - 1) * width, &bits[below(4)],
               width);
    }
    struct check run, field = {lead, count, group, width, type->bias, type->mask, type->limit, 7};
    struct checklist list = {.field_count = 1, .fields = &field, .runs = &run};
    struct finding found[4];
    checklist_merge(&list);
    size_t total = checklist_collect(&list, record, found, 0, COUNT_OF(found));
    for (size_t i = 0, last_group = SIZE_MAX; i < count; i++) {
        if (!type->is_good(record + lead + i * width) && i / group != last_group) {
            CHECK(bad_groups < total && found[bad_groups].element == i);
            CHECK(memcmp(&found[bad_groups++].bits, record + lead + i * width, width) == 0);
            last_group = i / group;
        }
    }
    CHECK(total == bad_groups && checklist_passes(&list, record) == !total);
    CHECK(checklist_passes_all(&list, record + lead, count * width, 1) == !total);
    free(record);
}

void scans_match_plain_loops(void) {
    for (size_t type = 0; type < COUNT_OF(element_types); type++) {
        for (size_t trial = 0; trial < 1800; trial++) {
            scan_once(&element_types[type], 1 + trial % 600);
        }
    }
}

/* Small whole numbers add up exactly in floats, so there is one right answer. */
void tree_matches_a_running_sum(void) {
    static const size_t sizes[] = {1, 15, 16, 17, 256, 257, 4097};
    for (const size_t *size = sizes; size < sizes + COUNT_OF(sizes); size++) {
        struct tree tree;
        size_t nodes = tree_init(&tree, scratch(2 * ROOM * sizeof(float)), *size);
        tree_init(&tree, scratch(nodes * sizeof(float)), *size);
        float *leaves = tree.levels[0], before = 0;
        for (size_t leaf = 0; leaf < *size; leaf++) {
            leaves[leaf] = (float)below(4);
        }
        tree_refresh_range(&tree, 0, *size);
        size_t changed[8];
        for (size_t i = 0; i < COUNT_OF(changed); i++) {
            leaves[changed[i] = below(*size)] = (float)(1 + below(9));
        }
        tree_refresh_each(&tree, changed, COUNT_OF(changed));
        for (size_t leaf = 0; leaf < *size; before += leaves[leaf++]) {
            double masses[] = {before, before + leaves[leaf] - 0.5f};
            size_t found[2];
            tree_find(&tree, masses, found, leaves[leaf] > 0 ? 2 : 0);
            CHECK(leaves[leaf] == 0 || (found[0] == leaf && found[1] == leaf));
        }
        CHECK(tree_total(&tree) == before);
        size_t last;
        tree_find(&tree, &(double){before}, &last, 1);
        CHECK(last < *size && leaves[last] > 0);
    }
}
