#include "storage_opening.h"

#include "checklist.h"
#include "storage_updates.h"

#include "../disk/disk_read.h"
#include "../replay/compressed.h"

#define PEER_COUNT 1024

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

bool storage_parse(Storage *self, PyObject *args, PyObject *keywords) {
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
