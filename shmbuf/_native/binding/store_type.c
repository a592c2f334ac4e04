#include "store_type.h"

#include "checklist.h"
#include "store_continuity.h"
#include "store_elastic.h"
#include "store_sampling.h"
#include "store_updates.h"

#include "../replay/append.h"
#include "../replay/blocks.h"
#include "../replay/raw_read.h"
#include "../replay/row_scan.h"
#include "../replay/search.h"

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
                          &checked, &compressed, &compared, &value_checks, &check_bit)) {
        return false;
    }
    form->dtype = (PyArray_Descr *)Py_NewRef(dtype);
    form->dimensions = (int)MIN(PyTuple_Size(shape), MOST_DIMENSIONS);
    form->stacked = stack > 0;
    *column = (struct column){.size = (size_t)width,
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
    for (int axis = 0; axis < form->dimensions; axis++) {
        form->shape[axis] = PyLong_AsSsize_t(PyTuple_GetItem(shape, axis));
        column->size *= (size_t)form->shape[axis];
    }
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
    self->store.columns = calloc(count + 1, sizeof(struct column));
    self->forms = calloc(count + 1, sizeof(struct form));
    if (!self->store.columns || !self->forms) {
        PyErr_NoMemory();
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
    Py_ssize_t count = PyTuple_Size(nesting), expected = 1;
    size_t fields = 0;
    self->nesting = Py_NewRef(nesting);
    if (!(self->nodes = calloc((size_t)count + 1, sizeof(struct node)))) {
        PyErr_NoMemory();
        return false;
    }
    for (struct node *node = self->nodes; node < self->nodes + count && expected > 0; node++) {
        if (!PyArg_ParseTuple(PyTuple_GetItem(nesting, node - self->nodes), "Un", &node->key,
                              &node->members)) {
            return false;
        }
        expected += node->members - 1;
        fields += !node->members;
    }
    if (expected || fields != self->store.column_count) {
        PyErr_SetString(PyExc_ValueError, "the nesting does not agree with the columns");
    }
    return !PyErr_Occurred();
}

static bool find_regions(struct store *store, Mapping *mapping, PyObject *regions) {
#define FIND(member, name, count, size)                                                            \
    (store->member = mapping_region(mapping, regions, name, count, size))
    size_t rows = store->block_count * store->block_rows;
    size_t finals = (is_pooled(store) ? 1 : store->lane_count) * store->final_capacity;
    if (is_pooled(store) &&
        !(FIND(blocks, "blocks", store->block_count, sizeof(struct block)) &&
          FIND(tables, "tables", store->lane_count * store->table_entries, sizeof(uint32_t)))) {
        return false;
    }
    return FIND(control, "control", CONTROL_WORD_COUNT, sizeof(word)) &&
           FIND(findings, "findings", 1, sizeof(struct findings)) &&
           FIND(lanes, "lanes", store->lane_count, sizeof(struct lane)) &&
           FIND(rows, "rows", rows, store->row_bytes) && FIND(flags, "flags", rows, 1) &&
           FIND(verdicts, "verdicts", rows, 1) &&
           FIND(finals, "finals", finals, store->final_bytes) &&
           FIND(final_owners, "final_owners", finals,
                is_pooled(store) ? sizeof(struct unit) : sizeof(word)) &&
           FIND(final_slots, "final_slots", finals ? rows : 0, sizeof(uint32_t));
}

static bool store_parse(Store *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"",
                            "",
                            "index",
                            "lanes",
                            "envs",
                            "geometry",
                            "pooled",
                            "elastic",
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
    PyObject *regions, *columns, *nesting, *priority, *elastic, *updates;
    int pooled, checks_differ, episodic, pad_with_zeros, checks_continuity;
    struct geometry geometry;
    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "O!O!Knn(nnnnnnn)pOnnO!O!O!O!O!ppppOOK", names, mapping_type, &mapping,
            &PyDict_Type, &regions, &store->buffer_index, &store->lane_count, &store->envs,
            &geometry.block_rows, &geometry.blocks, &geometry.finals, &geometry.least_blocks,
            &geometry.log_block_bytes, &geometry.log_blocks, &geometry.least_log_blocks, &pooled,
            &elastic, &store->row_bytes, &store->final_bytes, &PyList_Type, &columns, &PyTuple_Type,
            &nesting, checklist_type, &row_checks, checklist_type, &final_checks, checklist_type,
            &borrowed_checks, &checks_differ, &episodic, &pad_with_zeros, &checks_continuity,
            &priority, &updates, &store->ticket)) {
        return false;
    }
    size_t block_rows = geometry.block_rows, blocks = geometry.blocks, finals = geometry.finals;
    bool has_circle_of_finals = store->final_bytes && !geometry.least_blocks;
    if (!store->lane_count || !store->envs || !block_rows || block_rows % store->envs ||
        blocks < store->lane_count || blocks > UINT32_MAX || block_rows > mapping->size / blocks ||
        !store->row_bytes || (has_circle_of_finals ? finals < store->lane_count : finals) ||
        (geometry.least_blocks && !pooled) ||
        MAX(row_checks->extent, borrowed_checks->extent) > store->row_bytes ||
        final_checks->extent > store->final_bytes) {
        PyErr_SetString(PyExc_ValueError, "the buffer's sizes do not agree");
        return false;
    }
    store_set_geometry(store, &geometry, pooled);
    store->episodic = episodic;
    store->pad_with_zeros = pad_with_zeros;
    store->checks_continuity = checks_continuity;
    store->row_checks = &row_checks->list;
    store->final_checks = &final_checks->list;
    store->borrowed_checks = &borrowed_checks->list;
    store->borrowed_checks_differ = checks_differ;
    if (!(store->leaf_cursors = calloc(store->lane_count, sizeof *store->leaf_cursors))) {
        PyErr_NoMemory();
        return false;
    }
    if (!(self->checklists = PyTuple_Pack(4, row_checks, final_checks, borrowed_checks, columns)) ||
        !endpoint_open(&self->endpoint, mapping, regions) || !parse_columns(self, columns) ||
        !parse_nesting(self, nesting) || !find_regions(store, mapping, regions) ||
        (priority != Py_None && !store_open_priorities(self, mapping, regions, priority)) ||
        (updates != Py_None && !store_open_updates(self, mapping, regions, updates)) ||
        (is_elastic(store) && !store_open_elastic(self, mapping, regions, elastic))) {
        return false;
    }
    store_open_pools(store, mapping->descriptor);
    return true;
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

static struct lane *lane_at(Store *self, Py_ssize_t index) {
    if (index < 0 || (size_t)index >= self->store.lane_count) {
        PyErr_SetString(PyExc_IndexError, "no such lane");
        return NULL;
    }
    return endpoint_is_open(&self->endpoint) ? &self->store.lanes[index] : NULL;
}

/* The rows that a lane would hold, had their finals not been reused. In a pool, only whether it
 * was a final that took its last rows. */
static uint64_t evicted_early(const struct store *store, struct lane *lane, struct span span) {
    uint64_t floor = MIN(load_relaxed(&lane->finals_floor), span.oldest);
    if (!store->final_bytes || is_pooled(store)) {
        return floor && floor == span.oldest;
    }
    /* Without the floor, as after a restore, all that no claim in flight can explain is counted. */
    floor = MAX(floor, span.oldest - MIN(span.oldest, most_piece_rows(store)));
    return floor - MIN(floor, oldest_after(span.end, store->lane_rows));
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
    if (self->store.shared_leaves) {
        synced = counts.span.end; /* `read_leaves` answers for every row */
    }
    return Py_BuildValue(
        "KKKKKKKK", counts.span.oldest, counts.span.end, counts.invalid_ever,
        load_relaxed(&lane->scanned_end), synced, counts.invalid_ever - counts.invalid_gone,
        evicted_early(&self->store, lane, counts.span), load_relaxed(&lane->breaks));
}

/* (lane, position) -> (cell, the contiguous rows before it, those from it on, its block's age) */
static PyObject *store_locate(Store *self, PyObject *args) {
    Py_ssize_t index;
    unsigned long long position;
    if (!PyArg_ParseTuple(args, "nK", &index, &position) || !lane_at(self, index)) {
        return NULL;
    }
    struct row row = locate(&self->store, (size_t)index, position);
    const struct store *store = &self->store;
    uint64_t age = is_pooled(store) ? pool_age(&store->block_pool, block_of(store, row)) : 0;
    return Py_BuildValue("nnnK", row.cell, row.offset, contiguous_rows(store, row), age);
}

/* (lane, positions, column, start, out) fills a row of `out` for each position with the column's
 * bytes from `start` on or, for column -1, with whether the row is bad, and for -2 with its flags.
 * False if it must be called again.
 */
static PyObject *store_read_raw(Store *self, PyObject *args) {
    Py_ssize_t index, number, start;
    PyArrayObject *positions, *out;
    if (!PyArg_ParseTuple(args, "nO!nnO!", &index, &PyArray_Type, &positions, &number, &start,
                          &PyArray_Type, &out) ||
        !lane_at(self, index)) {
        return NULL;
    }
    const struct store *store = &self->store;
    size_t count = (size_t)PyArray_SIZE(positions),
           size = (size_t)PyArray_NBYTES(out) / MAX(count, (size_t)1);
    const int64_t *at = vector_data((PyObject *)positions, NPY_INT64, (npy_intp)count);
    const struct column *column =
        (size_t)number < store->column_count ? &store->columns[number] : NULL;
    if (!at || !PyArray_ISCARRAY(out) || start < 0 || (count && !size) ||
        (size_t)start + size > (column ? column->size : 1)) {
        return PyErr_Format(PyExc_ValueError, "the output does not fit the column");
    }
    enum raw_part part = column ? RAW_VALUE : number == -1 ? RAW_IS_BAD : RAW_FLAGS;
    struct raw_rows rows = {store, (size_t)index,    at, count, part, column, (size_t)start,
                            size,  PyArray_DATA(out)};
    enum outcome outcome;
    RUN_ENDPOINT(&self->endpoint, count * store->plain_row_bytes >= GIL_FREE_BYTES,
                 outcome = raw_read_rows(&rows));
    return outcome == CORRUPT ? raise_damaged_lane() : PyBool_FromLong(outcome == DONE);
}

/* (lane, position, region, starts, sizes, skipped, out): see `struct raw_spans`. */
static PyObject *store_read_spans(Store *self, PyObject *args) {
    struct raw_spans spans = {.store = &self->store};
    Py_ssize_t index, offset;
    PyArrayObject *starts, *out;
    PyObject *sizes;
    if (!PyArg_ParseTuple(args, "nK(nn)O!OnO!", &index, &spans.position, &offset,
                          &spans.region_size, &PyArray_Type, &starts, &sizes, &spans.skipped,
                          &PyArray_Type, &out) ||
        !lane_at(self, index) ||
        !(spans.region =
              mapping_at(self->endpoint.mapping, (size_t)offset, spans.region_size, 1))) {
        return NULL;
    }
    npy_intp count = PyArray_SIZE(starts);
    if (!(spans.starts = vector_data((PyObject *)starts, NPY_INT64, count)) ||
        !(spans.sizes = vector_data(sizes, NPY_INT64, count)) || !PyArray_ISCARRAY(out)) {
        return PyErr_Format(PyExc_TypeError, "expected two vectors of int64, and a writable array");
    }
    spans.lane = (size_t)index;
    spans.count = (size_t)count;
    spans.size = (size_t)PyArray_NBYTES(out);
    spans.to = PyArray_DATA(out);
    return raw_read_spans(&spans) == DONE ? Py_NewRef(Py_None) : raise_damaged_lane();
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

static PyObject *store_restore_lane(Store *self, PyObject *args) {
    Py_ssize_t index;
    unsigned long long oldest, end, invalid_gone, invalid_ever, synced, next_final;
    struct lane *lane = PyArg_ParseTuple(args, "nKKKKKK", &index, &oldest, &end, &invalid_gone,
                                         &invalid_ever, &synced, &next_final)
                            ? lane_at(self, index)
                            : NULL;
    if (!lane) {
        return NULL;
    }
    if (is_pooled(&self->store)) {
        lane_raise_floor(lane, end); /* it has no block yet */
    } else {
        lane_claim(lane, oldest ? oldest + self->store.lane_rows : end, invalid_gone);
    }
    lane_commit(lane, end, invalid_ever);
    store_relaxed(&lane->scanned_end, oldest);
    store_relaxed(&lane->synced, synced);
    store_relaxed(&lane->next_final, next_final);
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
    METHOD("locate", store_locate, METH_VARARGS),
    METHOD("read_raw", store_read_raw, METH_VARARGS),
    METHOD("read_spans", store_read_spans, METH_VARARGS),
    METHOD("totals", store_totals, METH_NOARGS),
    METHOD("reserved", store_reserved, METH_NOARGS),
    METHOD("restore_lane", store_restore_lane, METH_VARARGS),
    METHOD("scan_ahead", store_scan_ahead, METH_VARARGS),
    METHOD("update_priorities", store_update_priorities, METH_FASTCALL),
    METHOD("read_leaves", store_read_leaves, METH_VARARGS),
    METHOD("update", store_update, METH_VARARGS),
    METHOD("apply_updates", store_apply_updates, METH_VARARGS),
    METHOD("close", store_close, METH_O),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, store_new}, {Py_tp_dealloc, store_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec store_spec = {"shmbuf._native.Store", sizeof(Store), 0, Py_TPFLAGS_DEFAULT, slots};
