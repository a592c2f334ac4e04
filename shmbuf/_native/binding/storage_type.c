/* Store: opening a replay buffer, and reading its counters. */
#include "exports.h"

#include "checklist.h"
#include "storage_cache.h"
#include "storage_changes.h"
#include "storage_reading.h"
#include "storage_sampling.h"
#include "storage_updates.h"

#include "../disk/disk_read.h"
#include "../replay/append.h"
#include "../replay/cache.h"
#include "../replay/compressed.h"
#include "../replay/row_scan.h"
#include "../replay/search.h"

#define PEER_COUNT 1024

PyTypeObject *storage_type;

static bool parse_column(Storage *self, PyObject *row, size_t index) {
    struct column *column = &self->storage.columns[index];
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
    self->storage.most_frames = MAX(self->storage.most_frames, column->frames);
    size_t room = in_row ? self->storage.row_bytes : self->storage.final_bytes;
    size_t stored = compressed ? sizeof(uint64_t) : column->size;
    struct storage *storage = &self->storage;
    storage->plain_row_bytes += in_row ? column->size : 0;
    storage->plain_final_bytes += in_row ? 0 : column->size;
    storage->compares |= compared;
    if (compressed) {
        storage->largest_compressed = MAX(storage->largest_compressed, column->size);
    }
    if (Py_IS_TYPE(value_checks, checklist_type) &&
        ((Checklist *)value_checks)->extent <= column->size) {
        column->value_checks = &((Checklist *)value_checks)->list;
    }
    if (stored > room || column->offset > room - stored ||
        column->source >= self->storage.column_count) {
        PyErr_SetString(PyExc_ValueError, "a column lies outside its row");
    }
    return !PyErr_Occurred();
}

static bool parse_columns(Storage *self, PyObject *rows) {
    size_t count = (size_t)PyList_Size(rows);
    if (!(self->storage.columns = new_items(count, sizeof(struct column))) ||
        !(self->forms = new_items(count, sizeof(struct form)))) {
        return false;
    }
    self->storage.column_count = count;
    for (size_t index = 0; index < count; index++) {
        if (!parse_column(self, PyList_GetItem(rows, (Py_ssize_t)index), index)) {
            return false;
        }
    }
    struct column *columns = self->storage.columns;
    for (size_t index = 0, series = 0; index < count; index++) {
        columns[index].series = columns[index].compressed && columns[index].in_row ? series++ : 0;
    }
    for (struct column *column = columns; column < columns + count; column++) {
        column->series = column->in_row ? column->series : columns[column->source].series;
    }
    return true;
}

static bool parse_nesting(Storage *self, PyObject *nesting) {
    self->nesting = Py_NewRef(nesting);
    return nodes_parse(&self->nodes, nesting, self->storage.column_count);
}

#define FIND(member, name, count, size)                                                            \
    (storage->member = mapping_region(mapping, regions, name, count, size))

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
static bool find_store_regions(struct storage *storage, Mapping *mapping, PyObject *regions) {
    size_t rows = storage->block_count * storage->block_rows;
    return find_blocks(&storage->cache_pool, mapping, regions, "cache_blocks", "cache_tables",
                       "reserved_cache_blocks") &&
           FIND(locations, "locations", rows, sizeof(word)) &&
           FIND(changed, "changed", (rows + 15) / 16, 1) &&
           (!storage->updates || FIND(changed_updates, "changed_updates", rows, 1));
}

static bool find_regions(struct storage *storage, Mapping *mapping, PyObject *regions) {
    size_t cached_rows = storage->row_pool->count * storage->row_pool->unit_rows;
    size_t rows = storage->block_count * storage->block_rows, log_blocks = storage->log_pool.count;
    bool once = storage->final_bytes;
    return FIND(control, "control", CONTROL_WORD_COUNT, sizeof(word)) &&
           FIND(findings, "findings", 1, sizeof(struct findings)) &&
           FIND(lanes, "lanes", storage->lane_count, sizeof(struct lane)) &&
           find_blocks(&storage->block_pool, mapping, regions, "blocks", "tables",
                       "reserved_blocks") &&
           FIND(rows, "rows", cached_rows, storage->row_bytes) && FIND(flags, "flags", rows, 1) &&
           FIND(verdicts, "verdicts", rows, 1) &&
           FIND(pending, "pending", 2 * storage->lane_count * once, pending_bytes(storage)) &&
           FIND(final_offsets, "final_offsets", cached_rows * once, sizeof(word)) &&
           FIND(log_blocks, "log_blocks", log_blocks, sizeof(struct log_block)) &&
           FIND(log_pool.reserved, "reserved_log_blocks", (log_blocks + 63) / 64, sizeof(word)) &&
           FIND(log, "log", log_blocks, storage->log_block_bytes);
}

/* Lets the monitor wait for this peer's reads before it gives memory back. */
static bool count_reads(struct storage *storage, Mapping *mapping, PyObject *regions,
                        bool in_file) {
    struct readers *readers = &storage->readers;
    if (!FIND(readers.epoch, "read_epoch", 1, sizeof(word)) ||
        !FIND(readers.peers, "peers", PEER_COUNT, PEER_WORD_COUNT * sizeof(word))) {
        return false;
    }
    readers->peer_count = PEER_COUNT;
    for (size_t index = 0; storage->ticket && !readers->own_reads && index < PEER_COUNT; index++) {
        word *peer = readers->peers + index * PEER_WORD_COUNT;
        readers->own_reads =
            load_relaxed(&peer[PEER_TICKET]) == storage->ticket ? &peer[PEER_READS] : NULL;
    }
    readers->probe_descriptor = mapping->descriptor;
    readers->file = in_file ? mapping->base : NULL;
    readers->file_size = mapping->size;
    return true;
}

/* `options` is (whether it is elastic, its least bytes, its most bytes, whether the buffers are in
 * the file, whether to ask for huge pages). */
static bool open_memory(struct storage *storage, Mapping *mapping, PyObject *regions,
                        PyObject *options) {
    int elastic, in_file, huge_pages;
    if (!PyArg_ParseTuple(options, "pKKpp", &elastic, &storage->least_bytes, &storage->most_bytes,
                          &in_file, &huge_pages)) {
        return false;
    }
    size_t largest = storage->largest_compressed ? 2 * entry_bytes(storage->largest_compressed) : 0;
    largest = MAX(largest, storage->final_bytes);
    if (largest && (!storage->log_pool.count || storage->log_block_bytes % LOG_ALIGNMENT ||
                    storage->log_block_bytes < largest)) {
        PyErr_SetString(PyExc_ValueError, "the log's blocks do not hold its largest value");
        return false;
    }
    if (!(storage->nothing = new_items(1, MAX(storage->row_bytes, storage->final_bytes)))) {
        return false;
    }
    storage->elastic = elastic;
    storage->tree.has_holes = storage->first_tree.has_holes =
        storage->cached ? storage->block_pool.least_count < storage->block_count : elastic;
    storage->backing =
        (struct backing){mapping->base, in_file ? mapping->descriptor : -1, huge_pages};
    return !elastic || count_reads(storage, mapping, regions, in_file);
}

/* `plain` is a Geometry of format/geometry.py. */
static bool parse_geometry(const struct storage *storage, const Mapping *mapping, PyObject *plain,
                           struct geometry *geometry) {
    if (!PyArg_Parse(plain, "(nnnnnnnn)", &geometry->lane_rows, &geometry->block_rows,
                     &geometry->blocks, &geometry->least_blocks, &geometry->log_block_bytes,
                     &geometry->log_blocks, &geometry->least_log_blocks, &geometry->page_bits)) {
        return false;
    }
    size_t block_rows = geometry->block_rows, blocks = geometry->blocks;
    if (!storage->lane_count || !storage->envs || !block_rows || block_rows % storage->envs ||
        blocks < storage->lane_count || blocks > UINT32_MAX ||
        block_rows > mapping->size / blocks || geometry->page_bits > 16 ||
        geometry->lane_rows % storage->envs) {
        PyErr_SetString(PyExc_ValueError, "the buffer's blocks do not suit it");
        return false;
    }
    return true;
}

/* `plain_cache` is a Cache of format/geometry.py, or None. */
static bool parse_pools(struct storage *storage, const Mapping *mapping, PyObject *plain,
                        PyObject *plain_cache, bool pooled) {
    struct geometry geometry, cache;
    bool cached = plain_cache != Py_None;
    if (!parse_geometry(storage, mapping, plain, &geometry) ||
        (cached && !(PyArg_Parse(plain_cache, "(OK)", &plain, &storage->unwritten_bytes) &&
                     parse_geometry(storage, mapping, plain, &cache)))) {
        return false;
    }
    storage_set_geometry(storage, &geometry, cached ? &cache : NULL, pooled || cached);
    return true;
}

/* `files` is (the directory of its log, that log's salt, the opening of the store's manifest). */
static bool open_files(struct storage *storage, PyObject *files) {
    const char *directory, *opening;
    uint32_t salt;
    if (!PyArg_Parse(files, "(yIy)", &directory, &salt, &opening)) {
        return false;
    }
    struct manifest_opening manifest = {.size = strnlen(opening, sizeof manifest.bytes)};
    memcpy(manifest.bytes, opening, manifest.size);
    return disk_open(storage, directory, salt, manifest) || PyErr_NoMemory();
}

static bool storage_parse(Storage *self, PyObject *args, PyObject *keywords) {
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
    struct storage *storage = &self->storage;
    Mapping *mapping;
    Checklist *row_checks, *final_checks, *borrowed_checks;
    PyObject *regions, *columns, *nesting, *priority, *memory, *updates;
    int pooled, checks_differ, episodic, pad_with_zeros, checks_continuity;
    PyObject *geometry, *cache, *files;
    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "O!O!KnnOOOpOnnO!O!O!O!O!ppppOOK", names, mapping_type, &mapping,
            &PyDict_Type, &regions, &storage->buffer_index, &storage->lane_count, &storage->envs,
            &geometry, &cache, &files, &pooled, &memory, &storage->row_bytes, &storage->final_bytes,
            &PyList_Type, &columns, &PyTuple_Type, &nesting, checklist_type, &row_checks,
            checklist_type, &final_checks, checklist_type, &borrowed_checks, &checks_differ,
            &episodic, &pad_with_zeros, &checks_continuity, &priority, &updates,
            &storage->ticket)) {
        return false;
    }
    if (!storage->row_bytes ||
        MAX(row_checks->extent, borrowed_checks->extent) > storage->row_bytes ||
        final_checks->extent > storage->final_bytes) {
        PyErr_SetString(PyExc_ValueError, "the buffer's sizes do not agree");
        return false;
    }
    if (!parse_pools(storage, mapping, geometry, cache, pooled)) {
        return false;
    }
    storage->episodic = episodic;
    storage->pad_with_zeros = pad_with_zeros;
    storage->checks_continuity = checks_continuity;
    storage->row_checks = &row_checks->list;
    storage->final_checks = &final_checks->list;
    storage->borrowed_checks = &borrowed_checks->list;
    storage->borrowed_checks_differ = checks_differ;
    if (!(storage->leaf_cursors = new_items(storage->lane_count, sizeof *storage->leaf_cursors))) {
        return false;
    }
    if (!(self->checklists = PyTuple_Pack(4, row_checks, final_checks, borrowed_checks, columns)) ||
        !endpoint_open(&self->endpoint, mapping, regions) || !parse_columns(self, columns) ||
        !parse_nesting(self, nesting) || !find_regions(storage, mapping, regions) ||
        (priority != Py_None && !storage_open_priorities(self, mapping, regions, priority)) ||
        (updates != Py_None && !storage_open_updates(self, mapping, regions, updates)) ||
        (storage->cached && !find_store_regions(storage, mapping, regions)) ||
        !open_memory(storage, mapping, regions, memory)) {
        return false;
    }
    storage_open_pools(storage, mapping->descriptor);
    return !storage->cached || open_files(storage, files);
}

static PyObject *storage_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Storage *self = (Storage *)PyType_GenericAlloc(type, 0);
    if (self) {
        pthread_mutex_init(&self->storage.tree_mutex, NULL);
        if (!storage_parse(self, args, keywords)) {
            Py_CLEAR(self);
        }
    }
    return (PyObject *)self;
}

static void drop_memory(Storage *self) {
    Py_CLEAR(self->endpoint.mapping);
    search_forget(&self->storage);
    disk_release(&self->storage);
    for (size_t c = 0; c < self->storage.column_count; c++) {
        for (int i = 0; i < 2; i++) {
            Py_CLEAR(self->forms[c].blocks[i]);
            Py_CLEAR(self->forms[c].arrays[i]);
        }
    }
}

static void storage_dealloc(Storage *self) {
    drop_memory(self);
    for (size_t c = 0; c < self->storage.column_count; c++) {
        Py_XDECREF((PyObject *)self->forms[c].dtype);
    }
    Py_XDECREF(self->nesting);
    Py_XDECREF(self->checklists);
    disk_close(&self->storage);
    free(self->nodes);
    free(self->forms);
    free(self->storage.columns);
    free(self->storage.leaf_cursors);
    free(self->storage.followed);
    free((void *)self->storage.nothing);
    free_instance((PyObject *)self);
}

static PyObject *storage_close(Storage *self, PyObject *forked) {
    endpoint_close(&self->endpoint, forked == Py_True);
    drop_memory(self);
    return Py_NewRef(Py_None);
}

static PyObject *storage_lane(Storage *self, PyObject *args) {
    Py_ssize_t index;
    struct lane_counts counts;
    struct lane *lane = PyArg_ParseTuple(args, "n", &index) ? lane_at(self, index) : NULL;
    if (!lane) {
        return NULL;
    }
    fence_acquire();                               /* [claim], for copies that Python has made */
    uint64_t synced = load_acquire(&lane->synced); /* [leaves] */
    if (!count_lane(&self->storage, (size_t)index, &counts)) {
        return raise_damaged_lane();
    }
    return Py_BuildValue(
        "KKKKKKKKKK", counts.span.oldest, counts.span.end, counts.invalid_ever,
        load_relaxed(&lane->scanned_end), synced, counts.invalid_ever - counts.invalid_gone,
        (uint64_t)(counts.span.oldest && load_relaxed(&lane->early_floor) >= counts.span.oldest),
        load_relaxed(&lane->breaks), lane_oldest_cached(lane), lane_written(lane));
}

/* (lane, position) -> the age of that row's block */
static PyObject *storage_age(Storage *self, PyObject *args) {
    Py_ssize_t index;
    unsigned long long position;
    if (!PyArg_ParseTuple(args, "nK", &index, &position) || !lane_at(self, index)) {
        return NULL;
    }
    const struct storage *storage = &self->storage;
    size_t block = block_of(storage, locate(storage, (size_t)index, position));
    return PyLong_FromUnsignedLongLong(
        storage->private_blocks ? 0 : pool_age(&storage->block_pool, block));
}

static PyObject *storage_totals(Storage *self, PyObject *unused) {
    uint64_t held = 0, added = 0;
    if (!endpoint_is_open(&self->endpoint)) {
        return NULL;
    }
    for (size_t index = 0; index < self->storage.lane_count; index++) {
        struct lane_counts counts;
        if (!count_lane(&self->storage, index, &counts)) {
            return raise_damaged_lane();
        }
        added += counts.span.end - counts.invalid_ever;
        held += counts.span.end - counts.span.oldest - (counts.invalid_ever - counts.invalid_gone);
    }
    return Py_BuildValue("KK", held, added);
}

/* () -> (bytes reserved, blocks of rows reserved) */
static PyObject *storage_reserved(Storage *self, PyObject *unused) {
    return endpoint_is_open(&self->endpoint) ? Py_BuildValue("Kn", elastic_bytes(&self->storage),
                                                             elastic_units(self->storage.row_pool))
                                             : NULL;
}

/* (lane, position, invalid rows before it): an unused lane goes on as if those had aged out. */
static PyObject *storage_start_lane(Storage *self, PyObject *args) {
    Py_ssize_t index;
    unsigned long long position, invalid;
    struct lane *lane =
        PyArg_ParseTuple(args, "nKK", &index, &position, &invalid) ? lane_at(self, index) : NULL;
    if (!lane) {
        return NULL;
    }
    lane_skip_to(&self->storage, (size_t)index, position, invalid);
    return Py_NewRef(Py_None);
}

static PyObject *storage_scan_ahead(Storage *self, PyObject *args) {
    Py_ssize_t most_bytes;
    size_t scanned;
    enum outcome outcome;
    if (!PyArg_ParseTuple(args, "n", &most_bytes) || !endpoint_is_open(&self->endpoint)) {
        return NULL;
    }
    RUN_ENDPOINT(&self->endpoint, true,
                 outcome = scan_ahead(&self->storage, (size_t)most_bytes, &scanned));
    return outcome == DONE ? PyLong_FromSize_t(scanned) : raise_damaged_lane();
}

static PyMethodDef methods[] = {
    METHOD("sample", storage_sample, METH_FASTCALL),
    METHOD("fill", storage_fill, METH_VARARGS),
    METHOD("fetch", storage_fetch, METH_VARARGS),
    METHOD("become_sampler", storage_become_sampler, METH_O),
    METHOD("choose_episodes", storage_choose_episodes, METH_VARARGS),
    METHOD("count_jumps", storage_count_jumps, METH_NOARGS),
    METHOD("lane", storage_lane, METH_VARARGS),
    METHOD("age", storage_age, METH_VARARGS),
    METHOD("read_raw", storage_read_raw, METH_VARARGS),
    METHOD("read_cells", storage_read_cells, METH_VARARGS),
    METHOD("read_newest", storage_read_newest, METH_VARARGS),
    METHOD("read_entries", storage_read_entries, METH_VARARGS),
    METHOD("totals", storage_totals, METH_NOARGS),
    METHOD("reserved", storage_reserved, METH_NOARGS),
    METHOD("start_lane", storage_start_lane, METH_VARARGS),
    METHOD("enter", storage_enter, METH_VARARGS),
    METHOD("drop_below", storage_drop_below, METH_VARARGS),
    METHOD("evict_below", storage_evict_below, METH_VARARGS),
    METHOD("unwritten", storage_unwritten, METH_VARARGS),
    METHOD("scan_ahead", storage_scan_ahead, METH_VARARGS),
    METHOD("update_priorities", storage_update_priorities, METH_FASTCALL),
    METHOD("update", storage_update, METH_VARARGS),
    METHOD("take_changes", storage_take_changes, METH_VARARGS),
    METHOD("apply_changes", storage_apply_changes, METH_O),
    METHOD("close", storage_close, METH_O),
    {0},
};

TYPE_SPEC(storage_spec, "Storage", Storage, 0, {Py_tp_new, storage_new},
          {Py_tp_dealloc, storage_dealloc}, {Py_tp_methods, methods});
