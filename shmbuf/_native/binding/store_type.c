/* Store: opening a replay buffer, and reading its counters. */
#include "exports.h"

#include "checklist.h"
#include "store_cache.h"
#include "store_changes.h"
#include "store_reading.h"
#include "store_sampling.h"
#include "store_updates.h"

#include "../disk/disk_read.h"
#include "../replay/append.h"
#include "../replay/cache.h"
#include "../replay/compressed.h"
#include "../replay/row_scan.h"
#include "../replay/search.h"

#define PEER_COUNT 1024

PyTypeObject *store_type;

static bool parse_column(Store *self, PyObject *row, size_t index) {
    struct column *column = &self->store.columns[index];
    struct form *form = &self->forms[index];
    PyObject *dtype, *shape;
    PyObject *value_checks;
    Py_ssize_t width, offset, source, stack;
    int role, in_row, is_float, checked, compressed, compared;
    unsigned check_bit;
    if (!PyArg_ParseTuple(row, "O!O!npnpinnpppOI", &PyArrayDescr_Type, &dtype, &PyTuple_Type,
                          &shape, &width, &is_float, &offset, &in_row, &role, &source, &stack,
                          &checked, &compressed, &compared, &value_checks, &check_bit) ||
        !form_parse(form, dtype, shape)) {
        return false;
    }
    form->stacked = stack > 0;
    *column = (struct column){.size = form->row_bytes,
                              .width = (size_t)width,
                              .offset = (size_t)offset,
                              .source = (size_t)source,
                              .frames = (size_t)MAX(stack, 1),
                              .role = (enum role)role,
                              .in_row = in_row,
                              .is_float = is_float,
                              .checked = checked,
                              .compressed = compressed,
                              .compared = compared,
                              .check_bit = check_bit % 16};
    self->store.most_frames = MAX(self->store.most_frames, column->frames);
    size_t room = in_row ? self->store.row_bytes : self->store.final_bytes;
    size_t stored = compressed ? sizeof(uint64_t) : column->size;
    struct store *store = &self->store;
    store->plain_row_bytes += in_row ? column->size : 0;
    store->plain_final_bytes += in_row ? 0 : column->size;
    store->compares |= compared;
    if (compressed) {
        store->largest_compressed = MAX(store->largest_compressed, column->size);
    }
    if (Py_IS_TYPE(value_checks, checklist_type) &&
        ((Checklist *)value_checks)->extent <= column->size) {
        column->value_checks = &((Checklist *)value_checks)->list;
    }
    if (stored > room || column->offset > room - stored ||
        column->source >= self->store.column_count) {
        PyErr_SetString(PyExc_ValueError, "a column lies outside its row");
    }
    return !PyErr_Occurred();
}

static bool parse_columns(Store *self, PyObject *rows) {
    size_t count = (size_t)PyList_Size(rows);
    if (!(self->store.columns = new_items(count, sizeof(struct column))) ||
        !(self->forms = new_items(count, sizeof(struct form)))) {
        return false;
    }
    self->store.column_count = count;
    for (size_t index = 0; index < count; index++) {
        if (!parse_column(self, PyList_GetItem(rows, (Py_ssize_t)index), index)) {
            return false;
        }
    }
    struct column *columns = self->store.columns;
    for (size_t index = 0, series = 0; index < count; index++) {
        columns[index].series = columns[index].compressed && columns[index].in_row ? series++ : 0;
    }
    for (struct column *column = columns; column < columns + count; column++) {
        column->series = column->in_row ? column->series : columns[column->source].series;
    }
    return true;
}

static bool parse_nesting(Store *self, PyObject *nesting) {
    self->nesting = Py_NewRef(nesting);
    return nodes_parse(&self->nodes, nesting, self->store.column_count);
}

#define FIND(member, name, count, size)                                                            \
    (store->member = mapping_region(mapping, regions, name, count, size))

static bool find_blocks(struct pool *pool, Mapping *mapping, PyObject *regions, const char *blocks,
                        const char *tables, const char *reserved) {
    char *memory = mapping_region(mapping, regions, tables, pool->tables.bytes, 1);
    if (memory) {
        tables_open(&pool->tables, memory);
    }
    return memory &&
           (pool->units = mapping_region(mapping, regions, blocks, pool->count, pool->stride)) &&
           (pool->reserved =
                mapping_region(mapping, regions, reserved, (pool->count + 63) / 64, sizeof(word)));
}

/* Call it once the updates are open. */
static bool find_store_regions(struct store *store, Mapping *mapping, PyObject *regions) {
    size_t rows = store->block_count * store->block_rows;
    return find_blocks(&store->cache_pool, mapping, regions, "cache_blocks", "cache_tables",
                       "reserved_cache_blocks") &&
           FIND(locations, "locations", rows, sizeof(word)) &&
           FIND(changed, "changed", (rows + 15) / 16, 1) &&
           (!store->updates || FIND(changed_updates, "changed_updates", rows, 1));
}

static bool find_regions(struct store *store, Mapping *mapping, PyObject *regions) {
    size_t cached_rows = store->row_pool->count * store->row_pool->unit_rows;
    size_t rows = store->block_count * store->block_rows, log_blocks = store->log_pool.count;
    bool once = store->final_bytes;
    return FIND(control, "control", CONTROL_WORD_COUNT, sizeof(word)) &&
           FIND(findings, "findings", 1, sizeof(struct findings)) &&
           FIND(lanes, "lanes", store->lane_count, sizeof(struct lane)) &&
           find_blocks(&store->block_pool, mapping, regions, "blocks", "tables",
                       "reserved_blocks") &&
           FIND(rows, "rows", cached_rows, store->row_bytes) && FIND(flags, "flags", rows, 1) &&
           FIND(verdicts, "verdicts", rows, 1) &&
           FIND(pending, "pending", 2 * store->lane_count * once, pending_bytes(store)) &&
           FIND(final_offsets, "final_offsets", cached_rows * once, sizeof(word)) &&
           FIND(log_blocks, "log_blocks", log_blocks, sizeof(struct log_block)) &&
           FIND(log_pool.reserved, "reserved_log_blocks", (log_blocks + 63) / 64, sizeof(word)) &&
           FIND(log, "log", log_blocks, store->log_block_bytes);
}

/* Lets the monitor wait for this peer's reads before it gives memory back. */
static bool count_reads(struct store *store, Mapping *mapping, PyObject *regions, bool in_file) {
    struct readers *readers = &store->readers;
    if (!FIND(readers.epoch, "read_epoch", 1, sizeof(word)) ||
        !FIND(readers.peers, "peers", PEER_COUNT, PEER_WORD_COUNT * sizeof(word))) {
        return false;
    }
    readers->peer_count = PEER_COUNT;
    for (size_t index = 0; store->ticket && !readers->own_reads && index < PEER_COUNT; index++) {
        word *peer = readers->peers + index * PEER_WORD_COUNT;
        readers->own_reads =
            load_relaxed(&peer[PEER_TICKET]) == store->ticket ? &peer[PEER_READS] : NULL;
    }
    readers->probe_descriptor = mapping->descriptor;
    readers->file = in_file ? mapping->base : NULL;
    readers->file_size = mapping->size;
    return true;
}

/* `options` is (whether it is elastic, its least bytes, its most bytes, whether the buffers are in
 * the file, whether to ask for huge pages). */
static bool open_memory(struct store *store, Mapping *mapping, PyObject *regions,
                        PyObject *options) {
    int elastic, in_file, huge_pages;
    if (!PyArg_ParseTuple(options, "pKKpp", &elastic, &store->least_bytes, &store->most_bytes,
                          &in_file, &huge_pages)) {
        return false;
    }
    size_t largest = store->largest_compressed ? 2 * entry_bytes(store->largest_compressed) : 0;
    largest = MAX(largest, store->final_bytes);
    if (largest && (!store->log_pool.count || store->log_block_bytes % LOG_ALIGNMENT ||
                    store->log_block_bytes < largest)) {
        PyErr_SetString(PyExc_ValueError, "the log's blocks do not hold its largest value");
        return false;
    }
    if (!(store->nothing = new_items(1, MAX(store->row_bytes, store->final_bytes)))) {
        return false;
    }
    store->elastic = elastic;
    store->tree.has_holes = store->first_tree.has_holes =
        store->cached ? store->block_pool.least_count < store->block_count : elastic;
    store->backing =
        (struct backing){mapping->base, in_file ? mapping->descriptor : -1, huge_pages};
    return !elastic || count_reads(store, mapping, regions, in_file);
}

/* `plain` is a Geometry of format/geometry.py. */
static bool parse_geometry(const struct store *store, const Mapping *mapping, PyObject *plain,
                           struct geometry *geometry) {
    if (!PyArg_Parse(plain, "(nnnnnnnn)", &geometry->lane_rows, &geometry->block_rows,
                     &geometry->blocks, &geometry->least_blocks, &geometry->log_block_bytes,
                     &geometry->log_blocks, &geometry->least_log_blocks, &geometry->page_bits)) {
        return false;
    }
    size_t block_rows = geometry->block_rows, blocks = geometry->blocks;
    if (!store->lane_count || !store->envs || !block_rows || block_rows % store->envs ||
        blocks < store->lane_count || blocks > UINT32_MAX || block_rows > mapping->size / blocks ||
        geometry->page_bits > 16 || geometry->lane_rows % store->envs) {
        PyErr_SetString(PyExc_ValueError, "the buffer's blocks do not suit it");
        return false;
    }
    return true;
}

/* `plain_cache` is a Cache of format/geometry.py, or None. */
static bool parse_pools(struct store *store, const Mapping *mapping, PyObject *plain,
                        PyObject *plain_cache, bool pooled) {
    struct geometry geometry, cache;
    bool cached = plain_cache != Py_None;
    if (!parse_geometry(store, mapping, plain, &geometry) ||
        (cached && !(PyArg_Parse(plain_cache, "(OK)", &plain, &store->unwritten_bytes) &&
                     parse_geometry(store, mapping, plain, &cache)))) {
        return false;
    }
    store_set_geometry(store, &geometry, cached ? &cache : NULL, pooled || cached);
    return true;
}

/* `files` is (the directory of its log, that log's salt, the opening of the store's manifest). */
static bool open_files(struct store *store, PyObject *files) {
    const char *directory, *opening;
    uint32_t salt;
    if (!PyArg_Parse(files, "(yIy)", &directory, &salt, &opening)) {
        return false;
    }
    struct manifest_opening manifest = {.size = strnlen(opening, sizeof manifest.bytes)};
    memcpy(manifest.bytes, opening, manifest.size);
    return disk_open(store, directory, salt, manifest) || PyErr_NoMemory();
}

static bool store_parse(Store *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"",
                            "",
                            "index",
                            "lanes",
                            "envs",
                            "geometry",
                            "cache",
                            "files",
                            "pooled",
                            "memory",
                            "row_bytes",
                            "final_bytes",
                            "columns",
                            "nesting",
                            "row_checks",
                            "final_checks",
                            "borrowed_checks",
                            "borrowed_checks_differ",
                            "episodic",
                            "pad_with_zeros",
                            "checks_continuity",
                            "priority",
                            "updates",
                            "ticket",
                            NULL};
    struct store *store = &self->store;
    Mapping *mapping;
    Checklist *row_checks, *final_checks, *borrowed_checks;
    PyObject *regions, *columns, *nesting, *priority, *memory, *updates;
    int pooled, checks_differ, episodic, pad_with_zeros, checks_continuity;
    PyObject *geometry, *cache, *files;
    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "O!O!KnnOOOpOnnO!O!O!O!O!ppppOOK", names, mapping_type, &mapping,
            &PyDict_Type, &regions, &store->buffer_index, &store->lane_count, &store->envs,
            &geometry, &cache, &files, &pooled, &memory, &store->row_bytes, &store->final_bytes,
            &PyList_Type, &columns, &PyTuple_Type, &nesting, checklist_type, &row_checks,
            checklist_type, &final_checks, checklist_type, &borrowed_checks, &checks_differ,
            &episodic, &pad_with_zeros, &checks_continuity, &priority, &updates, &store->ticket)) {
        return false;
    }
    if (!store->row_bytes || MAX(row_checks->extent, borrowed_checks->extent) > store->row_bytes ||
        final_checks->extent > store->final_bytes) {
        PyErr_SetString(PyExc_ValueError, "the buffer's sizes do not agree");
        return false;
    }
    if (!parse_pools(store, mapping, geometry, cache, pooled)) {
        return false;
    }
    store->episodic = episodic;
    store->pad_with_zeros = pad_with_zeros;
    store->checks_continuity = checks_continuity;
    store->row_checks = &row_checks->list;
    store->final_checks = &final_checks->list;
    store->borrowed_checks = &borrowed_checks->list;
    store->borrowed_checks_differ = checks_differ;
    if (!(store->leaf_cursors = new_items(store->lane_count, sizeof *store->leaf_cursors))) {
        return false;
    }
    if (!(self->checklists = PyTuple_Pack(4, row_checks, final_checks, borrowed_checks, columns)) ||
        !endpoint_open(&self->endpoint, mapping, regions) || !parse_columns(self, columns) ||
        !parse_nesting(self, nesting) || !find_regions(store, mapping, regions) ||
        (priority != Py_None && !store_open_priorities(self, mapping, regions, priority)) ||
        (updates != Py_None && !store_open_updates(self, mapping, regions, updates)) ||
        (store->cached && !find_store_regions(store, mapping, regions)) ||
        !open_memory(store, mapping, regions, memory)) {
        return false;
    }
    store_open_pools(store, mapping->descriptor);
    return !store->cached || open_files(store, files);
}

static PyObject *store_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Store *self = (Store *)PyType_GenericAlloc(type, 0);
    if (self) {
        pthread_mutex_init(&self->store.tree_mutex, NULL);
        if (!store_parse(self, args, keywords)) {
            Py_CLEAR(self);
        }
    }
    return (PyObject *)self;
}

static void drop_memory(Store *self) {
    Py_CLEAR(self->endpoint.mapping);
    search_forget(&self->store);
    disk_release(&self->store);
    for (size_t c = 0; c < self->store.column_count; c++) {
        for (int i = 0; i < 2; i++) {
            Py_CLEAR(self->forms[c].blocks[i]);
            Py_CLEAR(self->forms[c].arrays[i]);
        }
    }
}

static void store_dealloc(Store *self) {
    drop_memory(self);
    for (size_t c = 0; c < self->store.column_count; c++) {
        Py_XDECREF((PyObject *)self->forms[c].dtype);
    }
    Py_XDECREF(self->nesting);
    Py_XDECREF(self->checklists);
    disk_close(&self->store);
    free(self->nodes);
    free(self->forms);
    free(self->store.columns);
    free(self->store.leaf_cursors);
    free(self->store.followed);
    free((void *)self->store.nothing);
    free_instance((PyObject *)self);
}

static PyObject *store_close(Store *self, PyObject *forked) {
    endpoint_close(&self->endpoint, forked == Py_True);
    drop_memory(self);
    return Py_NewRef(Py_None);
}

static PyObject *store_lane(Store *self, PyObject *args) {
    Py_ssize_t index;
    struct lane_counts counts;
    struct lane *lane = PyArg_ParseTuple(args, "n", &index) ? lane_at(self, index) : NULL;
    if (!lane) {
        return NULL;
    }
    fence_acquire();                               /* [claim], for copies that Python has made */
    uint64_t synced = load_acquire(&lane->synced); /* [leaves] */
    if (!count_lane(&self->store, (size_t)index, &counts)) {
        return raise_damaged_lane();
    }
    return Py_BuildValue(
        "KKKKKKKKKK", counts.span.oldest, counts.span.end, counts.invalid_ever,
        load_relaxed(&lane->scanned_end), synced, counts.invalid_ever - counts.invalid_gone,
        (uint64_t)(counts.span.oldest && load_relaxed(&lane->early_floor) >= counts.span.oldest),
        load_relaxed(&lane->breaks), lane_oldest_cached(lane), lane_written(lane));
}

/* (lane, position) -> the age of that row's block */
static PyObject *store_age(Store *self, PyObject *args) {
    Py_ssize_t index;
    unsigned long long position;
    if (!PyArg_ParseTuple(args, "nK", &index, &position) || !lane_at(self, index)) {
        return NULL;
    }
    const struct store *store = &self->store;
    size_t block = block_of(store, locate(store, (size_t)index, position));
    return PyLong_FromUnsignedLongLong(store->private_blocks ? 0
                                                             : pool_age(&store->block_pool, block));
}

static PyObject *store_totals(Store *self, PyObject *unused) {
    uint64_t held = 0, added = 0;
    if (!endpoint_is_open(&self->endpoint)) {
        return NULL;
    }
    for (size_t index = 0; index < self->store.lane_count; index++) {
        struct lane_counts counts;
        if (!count_lane(&self->store, index, &counts)) {
            return raise_damaged_lane();
        }
        added += counts.span.end - counts.invalid_ever;
        held += counts.span.end - counts.span.oldest - (counts.invalid_ever - counts.invalid_gone);
    }
    return Py_BuildValue("KK", held, added);
}

/* () -> (bytes reserved, blocks of rows reserved) */
static PyObject *store_reserved(Store *self, PyObject *unused) {
    return endpoint_is_open(&self->endpoint) ? Py_BuildValue("Kn", elastic_bytes(&self->store),
                                                             elastic_units(self->store.row_pool))
                                             : NULL;
}

/* (lane, position, invalid rows before it): an unused lane goes on as if those had aged out. */
static PyObject *store_start_lane(Store *self, PyObject *args) {
    Py_ssize_t index;
    unsigned long long position, invalid;
    struct lane *lane =
        PyArg_ParseTuple(args, "nKK", &index, &position, &invalid) ? lane_at(self, index) : NULL;
    if (!lane) {
        return NULL;
    }
    lane_skip_to(&self->store, (size_t)index, position, invalid);
    return Py_NewRef(Py_None);
}

static PyObject *store_scan_ahead(Store *self, PyObject *args) {
    Py_ssize_t most_bytes;
    size_t scanned;
    enum outcome outcome;
    if (!PyArg_ParseTuple(args, "n", &most_bytes) || !endpoint_is_open(&self->endpoint)) {
        return NULL;
    }
    RUN_ENDPOINT(&self->endpoint, true,
                 outcome = scan_ahead(&self->store, (size_t)most_bytes, &scanned));
    return outcome == DONE ? PyLong_FromSize_t(scanned) : raise_damaged_lane();
}

static PyMethodDef methods[] = {
    METHOD("sample", store_sample, METH_FASTCALL),
    METHOD("fill", store_fill, METH_VARARGS),
    METHOD("fetch", store_fetch, METH_VARARGS),
    METHOD("become_sampler", store_become_sampler, METH_O),
    METHOD("choose_episodes", store_choose_episodes, METH_VARARGS),
    METHOD("count_jumps", store_count_jumps, METH_NOARGS),
    METHOD("lane", store_lane, METH_VARARGS),
    METHOD("age", store_age, METH_VARARGS),
    METHOD("read_raw", store_read_raw, METH_VARARGS),
    METHOD("read_cells", store_read_cells, METH_VARARGS),
    METHOD("read_newest", store_read_newest, METH_VARARGS),
    METHOD("read_entries", store_read_entries, METH_VARARGS),
    METHOD("totals", store_totals, METH_NOARGS),
    METHOD("reserved", store_reserved, METH_NOARGS),
    METHOD("start_lane", store_start_lane, METH_VARARGS),
    METHOD("enter", store_enter, METH_VARARGS),
    METHOD("drop_below", store_drop_below, METH_VARARGS),
    METHOD("evict_below", store_evict_below, METH_VARARGS),
    METHOD("unwritten", store_unwritten, METH_VARARGS),
    METHOD("scan_ahead", store_scan_ahead, METH_VARARGS),
    METHOD("update_priorities", store_update_priorities, METH_FASTCALL),
    METHOD("update", store_update, METH_VARARGS),
    METHOD("take_changes", store_take_changes, METH_VARARGS),
    METHOD("apply_changes", store_apply_changes, METH_O),
    METHOD("close", store_close, METH_O),
    {0},
};

TYPE_SPEC(store_spec, "Store", Store, 0, {Py_tp_new, store_new}, {Py_tp_dealloc, store_dealloc},
          {Py_tp_methods, methods});
