#include "storage_updates.h"

#include "storage_failures.h"

#include "../replay/given_ids.h"
#include "../replay/priority.h"
#include "../replay/shared_leaves.h"
#include "../replay/updates.h"

static bool sizes_disagree(void) {
    PyErr_SetString(PyExc_ValueError, "the buffer's sizes do not agree");
    return false;
}

/* The options are (alpha, epsilon, samplers, the entries of a sampler's log). */
bool storage_open_priorities(Storage *self, Mapping *mapping, PyObject *regions,
                             PyObject *options) {
    struct storage *storage = &self->storage;
    size_t rows = storage->block_count * storage->block_rows, *samplers = &storage->sampler_count;
    if (!PyArg_ParseTuple(options, "ddnn", &storage->alpha, &storage->epsilon, samplers,
                          &storage->log_entries)) {
        return false;
    }
    if (!*samplers || *samplers > MOST_SAMPLERS || storage->log_entries <= MOST_LOGGED ||
        storage->log_entries & (storage->log_entries - 1)) {
        return sizes_disagree();
    }
    float *nodes = mapping_region(mapping, regions, "tree", rows, sizeof(float));
    if (!nodes) {
        return false;
    }
    storage->tree_nodes = tree_init(&storage->first_tree, nodes, rows);
    storage->tree = storage->first_tree;
    return mapping_region(mapping, regions, "tree", storage->tree_nodes,
                          *samplers * sizeof(float)) &&
           (storage->first_priorities =
                mapping_region(mapping, regions, "first_priorities", rows, sizeof(float))) &&
           (!leaves_are_shared(storage) ||
            ((storage->shared_leaves =
                  mapping_region(mapping, regions, "shared_leaves", rows, sizeof(word))) &&
             (storage->samplers = mapping_region(mapping, regions, "samplers", *samplers,
                                                 sizeof(struct sampler))) &&
             (storage->priority_logs =
                  mapping_region(mapping, regions, "priority_logs", storage->log_entries,
                                 *samplers * sizeof(word)))));
}

/* The options are (a cell's bytes, a journal's bytes, the journals, each column's offset or None).
 */
bool storage_open_updates(Storage *self, Mapping *mapping, PyObject *regions, PyObject *options) {
    struct storage *storage = &self->storage;
    PyObject *offsets;
    if (!PyArg_ParseTuple(options, "nnnO!", &storage->update_bytes, &storage->journal_bytes,
                          &storage->journal_count, &PyList_Type, &offsets)) {
        return false;
    }
    size_t room = storage->update_bytes - sizeof(struct update);
    if (room > storage->update_bytes ||
        (storage->update_bytes | storage->journal_bytes) % sizeof(word) ||
        storage->journal_bytes < sizeof(struct journal) + room || !storage->journal_count ||
        storage->journal_count > MOST_JOURNALS ||
        (size_t)PyList_Size(offsets) != storage->column_count) {
        return sizes_disagree();
    }
    for (size_t c = 0; c < storage->column_count; c++) {
        struct column *column = &storage->columns[c];
        PyObject *offset = PyList_GetItem(offsets, (Py_ssize_t)c);
        if ((column->mutable = offset != Py_None) &&
            ((column->update_offset = PyLong_AsSize_t(offset)) > room ||
             column->size > room - column->update_offset || column->compressed ||
             !column->in_row)) {
            return sizes_disagree();
        }
    }
    return (storage->updates = mapping_region(mapping, regions, "updates",
                                              storage->block_count * storage->block_rows,
                                              storage->update_bytes)) &&
           (storage->journals = mapping_region(mapping, regions, "journals", storage->journal_count,
                                               storage->journal_bytes));
}

static bool has(Storage *self, const void *region, const char *otherwise) {
    if (!region) {
        PyErr_SetString(PyExc_ValueError, otherwise);
    }
    return region && endpoint_is_open(&self->endpoint);
}

static bool has_priorities(Storage *self) {
    return has(self, self->storage.first_priorities, "the buffer has no priorities");
}

static bool has_updates(Storage *self) {
    return has(self, self->storage.updates, "the buffer has no mutable field");
}

PyObject *storage_become_sampler(Storage *self, PyObject *sampler) {
    struct storage *storage = &self->storage;
    size_t index = PyLong_AsSize_t(sampler);
    if (!has_priorities(self) || (index >= storage->sampler_count && !sizes_disagree())) {
        return NULL;
    }
    if (!storage->is_sampler && leaves_are_shared(storage) && !shared_leaves_join(storage, index)) {
        return PyErr_NoMemory();
    }
    storage->is_sampler = true;
    return Py_NewRef(Py_None);
}

/* The result of an update: its `late` ids, and those whose rows nobody can read. */
static PyObject *count_in_vain(Storage *self, const int64_t *ids, size_t count, size_t late) {
    enum outcome outcome = DONE;
    if (endpoint_is_usable(&self->endpoint)) { /* another thread may have closed it meanwhile */
        RUN_ENDPOINT(&self->endpoint, count > 2048,
                     outcome = ids_count_unreadable(&self->storage, ids, count, &late));
    }
    return outcome == DONE        ? PyLong_FromSize_t(MIN(late, count))
           : outcome == NO_MEMORY ? PyErr_NoMemory()
                                  : raise_damaged_lane();
}

/* (ids, priorities) -> how many came too late, -1 to be called again, or None if Python must check
 * the arguments and the handle. */
PyObject *storage_update_priorities(Storage *self, PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 2)) {
        return NULL;
    }
    npy_intp count = PyArray_Check(args[0]) ? PyArray_SIZE((PyArrayObject *)args[0]) : 0;
    const int64_t *ids = vector_data(args[0], NPY_INT64, count);
    const float *priorities = priority_data(args[1], count);
    int64_t signs = 0;
    for (npy_intp i = 0; ids && i < count; i++) {
        signs |= ids[i];
    }
    if (!ids || signs < 0 || !priorities || !self->storage.is_sampler ||
        !endpoint_is_usable(&self->endpoint)) {
        return Py_NewRef(Py_None);
    }
    size_t late;
    enum outcome outcome;
    RUN_ENDPOINT(&self->endpoint, count > 2048,
                 outcome = priority_update(&self->storage, ids, priorities, (size_t)count, &late,
                                           &call.effort));
    if (outcome == UNFINISHED) {
        return PyLong_FromLong(-1);
    }
    return outcome == DONE ? count_in_vain(self, ids, (size_t)count, late) : raise_damaged_lane();
}

static PyObject *write_hearing_signals(Storage *self, const int64_t *ids, size_t count,
                                       const char *const *values) {
    struct update_progress progress = {0};
    bool without_gil = count * (self->storage.update_bytes + CACHE_LINE) >= GIL_FREE_BYTES;
    for (enum outcome outcome;; without_gil = true) {
        RUN_ENDPOINT(
            &self->endpoint, without_gil,
            outcome = updates_write(&self->storage, ids, count, values, &progress, &call.effort));
        if (outcome != UNFINISHED) {
            return outcome == DONE      ? count_in_vain(self, ids, count, progress.late)
                   : outcome == STARVED ? Py_NewRef(Py_None)
                                        : raise_failure(self, outcome);
        }
        if (PyErr_CheckSignals() || !endpoint_is_open(&self->endpoint)) {
            return NULL;
        }
    }
}

/* (ids, an array or None for each column) -> how many came too late, or None if no journal is
 * free. */
PyObject *storage_update(Storage *self, PyObject *args) {
    struct storage *storage = &self->storage;
    PyObject *id_array, *arrays;
    if (!PyArg_ParseTuple(args, "O!O!", &PyArray_Type, &id_array, &PyTuple_Type, &arrays) ||
        !has_updates(self)) {
        return NULL;
    }
    size_t count = (size_t)PyArray_SIZE((PyArrayObject *)id_array);
    const int64_t *ids = vector_data(id_array, NPY_INT64, (npy_intp)count);
    const char **values = calloc(storage->column_count, sizeof *values);
    if (!values) {
        return PyErr_NoMemory();
    }
    bool fits = ids && (size_t)PyTuple_Size(arrays) == storage->column_count;
    for (size_t c = 0; fits && c < storage->column_count; c++) {
        PyObject *given = PyTuple_GetItem(arrays, (Py_ssize_t)c);
        PyArrayObject *array = (PyArrayObject *)given;
        if (given != Py_None) {
            fits = storage->columns[c].mutable && PyArray_Check(given) &&
                   PyArray_IS_C_CONTIGUOUS(array) &&
                   (size_t)PyArray_NBYTES(array) == count * storage->columns[c].size;
            values[c] = fits ? PyArray_DATA(array) : NULL;
        }
    }
    PyObject *result = NULL;
    if (fits || sizes_disagree()) {
        result = write_hearing_signals(self, ids, count, values);
    }
    free(values);
    return result;
}
