/* Storage: its lifetime, its counters, and the table of its methods. */
#include "exports.h"

#include "storage_cache.h"
#include "storage_changes.h"
#include "storage_opening.h"
#include "storage_reading.h"
#include "storage_sampling.h"
#include "storage_updates.h"

#include "../disk/disk_read.h"
#include "../replay/blocks.h"
#include "../replay/cache.h"
#include "../replay/elastic.h"
#include "../replay/row_scan.h"
#include "../replay/search.h"

PyTypeObject *storage_type;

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
    fence_acquire(); /* [claim], for copies that Python has made */
    if (!count_lane(&self->storage, (size_t)index, &counts)) {
        return raise_damaged_lane();
    }
    return Py_BuildValue(
        "KKKKKKKKK", counts.span.oldest, counts.span.end, counts.invalid_ever,
        load_relaxed(&lane->scanned_end), counts.invalid_ever - counts.invalid_gone,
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

/* A count is made again if a floor rose during it. It could otherwise lack both the rows that were
 * evicted and those that replaced them. Busy writers must not hold it up for ever, though. */
#define MOST_COUNTS 8

static uint64_t sum_of_floors(const struct storage *storage) {
    uint64_t sum = 0;
    for (size_t index = 0; index < storage->lane_count; index++) {
        sum += lane_floor_word(&storage->lanes[index].floor);
    }
    return sum;
}

static PyObject *storage_totals(Storage *self, PyObject *unused) {
    if (!endpoint_is_open(&self->endpoint)) {
        return NULL;
    }
    uint64_t held, added, floors_before, floors = sum_of_floors(&self->storage);
    int attempts = 0;
    do {
        held = added = 0;
        for (size_t index = 0; index < self->storage.lane_count; index++) {
            struct lane_counts counts;
            if (!count_lane(&self->storage, index, &counts)) {
                return raise_damaged_lane();
            }
            added += counts.span.end - counts.invalid_ever;
            held +=
                counts.span.end - counts.span.oldest - (counts.invalid_ever - counts.invalid_gone);
        }
        floors_before = floors;
        floors = sum_of_floors(&self->storage);
    } while (floors != floors_before && ++attempts < MOST_COUNTS);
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
