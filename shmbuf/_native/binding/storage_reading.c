#include "storage_reading.h"

#include "storage_failures.h"

#include "../replay/raw_read.h"

/* The bytes that a row has of that part. */
static size_t bytes_of_part(const struct raw_rows *rows) {
    return rows->column              ? rows->column->size
           : rows->part == RAW_ROW   ? rows->storage->row_bytes
           : rows->part == RAW_FINAL ? rows->storage->final_bytes
                                     : 1;
}

/* (lane, positions, part, start, out) fills a row of `out` for each position with that part's bytes
 * from `start` on. The positions are an array, or the first of consecutive ones. The part is a
 * column's number, or else minus an `enum raw_part`. False if it must be called again. */
PyObject *storage_read_raw(Storage *self, PyObject *args) {
    const struct storage *storage = &self->storage;
    struct raw_rows rows = {.storage = storage};
    Py_ssize_t index, part;
    PyObject *positions;
    PyArrayObject *out;
    if (!PyArg_ParseTuple(args, "nOnnO!", &index, &positions, &part, &rows.start, &PyArray_Type,
                          &out) ||
        !lane_at(self, index)) {
        return NULL;
    }
    bool consecutive = PyLong_Check(positions);
    rows.lane = (size_t)index;
    rows.count = PyArray_NDIM(out) == 2 ? (size_t)PyArray_DIM(out, 0) : 0;
    rows.size = (size_t)PyArray_NBYTES(out) / MAX(rows.count, (size_t)1);
    rows.position = consecutive ? PyLong_AsUnsignedLongLongMask(positions) : 0;
    rows.positions = consecutive ? NULL : vector_data(positions, NPY_INT64, (npy_intp)rows.count);
    rows.column = (size_t)part < storage->column_count ? &storage->columns[part] : NULL;
    rows.part = rows.column ? RAW_VALUE : (enum raw_part) - part;
    rows.to = PyArray_DATA(out);
    size_t most = bytes_of_part(&rows);
    if (!(consecutive || rows.positions) || !PyArray_ISCARRAY(out) || PyArray_NDIM(out) != 2 ||
        (!rows.column && (part >= 0 || part < -RAW_FINAL)) || (rows.count && !rows.size) ||
        rows.start > most || rows.size > most - rows.start ||
        (rows.part == RAW_ROW && storage->updates && rows.count && rows.size != most)) {
        return PyErr_Format(PyExc_ValueError, "the output does not fit that part of a row");
    }
    enum outcome outcome;
    RUN_ENDPOINT(&self->endpoint,
                 (rows.part == RAW_ROW && storage->updates) ||
                     rows.count * storage->plain_row_bytes >= GIL_FREE_BYTES,
                 rows.effort = &call.effort;
                 outcome = raw_read_rows(&rows));
    return outcome == DONE || outcome == CONTENDED || outcome == UNFINISHED
               ? PyBool_FromLong(outcome == DONE)
               : raise_failure(self, outcome);
}

/* (lane, position, region, out): see `struct raw_cells`. `out` has an item for each row. */
PyObject *storage_read_cells(Storage *self, PyObject *args) {
    struct raw_cells cells = {.storage = &self->storage};
    Py_ssize_t index, offset, size;
    PyArrayObject *out;
    if (!PyArg_ParseTuple(args, "nK(nn)O!", &index, &cells.position, &offset, &size, &PyArray_Type,
                          &out) ||
        !lane_at(self, index) ||
        !(cells.array = mapping_at(self->endpoint.mapping, (size_t)offset, (size_t)size, 1))) {
        return NULL;
    }
    cells.lane = (size_t)index;
    cells.count = (size_t)PyArray_SIZE(out);
    cells.item_bytes = (size_t)PyArray_NBYTES(out) / MAX(cells.count, (size_t)1);
    cells.to = PyArray_DATA(out);
    if (!PyArray_ISCARRAY(out) ||
        cells.item_bytes > (size_t)size / (self->storage.block_count * self->storage.block_rows)) {
        return PyErr_Format(PyExc_ValueError, "the output does not fit the region");
    }
    enum outcome outcome;
    RUN_ENDPOINT(&self->endpoint, (size_t)PyArray_NBYTES(out) >= GIL_FREE_BYTES,
                 outcome = raw_read_cells(&cells));
    return outcome == DONE ? Py_NewRef(Py_None) : raise_damaged_lane();
}

static void free_capsule(PyObject *capsule) {
    free(PyCapsule_GetPointer(capsule, NULL));
}

/* An array that takes the bytes over, even if it cannot be made. */
static PyObject *array_owning(struct growing bytes) {
    npy_intp size = (npy_intp)bytes.size;
    if (!bytes.bytes) {
        return PyArray_SimpleNew(1, &size, NPY_UINT8);
    }
    PyObject *owner = PyCapsule_New(bytes.bytes, NULL, free_capsule);
    if (!owner) {
        free(bytes.bytes);
        return NULL;
    }
    PyObject *array = PyArray_SimpleNewFromData(1, &size, NPY_UINT8, bytes.bytes);
    if (!array) {
        Py_DECREF(owner);
    } else if (PyArray_SetBaseObject((PyArrayObject *)array, owner) != 0) {
        Py_CLEAR(array);
    }
    return array;
}

/* (lane, position, has_final, rows, finals) -> their log, or None if it must be called again. See
 * `raw_read_entries`. */
PyObject *storage_read_entries(Storage *self, PyObject *args) {
    const struct storage *storage = &self->storage;
    struct raw_records records = {.storage = storage};
    Py_ssize_t index;
    PyArrayObject *has_final, *rows, *finals;
    if (!PyArg_ParseTuple(args, "nKO!O!O!", &index, &records.position, &PyArray_Type, &has_final,
                          &PyArray_Type, &rows, &PyArray_Type, &finals) ||
        !lane_at(self, index)) {
        return NULL;
    }
    records.lane = (size_t)index;
    records.count = (size_t)PyArray_SIZE(has_final);
    records.has_final = vector_data((PyObject *)has_final, NPY_BOOL, (npy_intp)records.count);
    records.rows = PyArray_DATA(rows);
    records.finals = PyArray_DATA(finals);
    size_t final_count = 0;
    for (size_t i = 0; records.has_final && i < records.count; i++) {
        final_count += records.has_final[i];
    }
    if (!records.has_final || !PyArray_ISCARRAY(rows) || !PyArray_ISCARRAY(finals) ||
        (size_t)PyArray_NBYTES(rows) != records.count * storage->row_bytes ||
        (size_t)PyArray_NBYTES(finals) != final_count * storage->final_bytes ||
        (final_count && !storage->final_bytes)) {
        return PyErr_Format(PyExc_ValueError, "the copies do not agree with the rows");
    }
    struct growing log;
    enum outcome outcome;
    RUN_ENDPOINT(&self->endpoint, true, outcome = raw_read_entries(&records, &log, &call.effort));
    if (outcome == DONE) {
        return array_owning(log);
    }
    free(log.bytes);
    return outcome == UNFINISHED ? Py_NewRef(Py_None) : raise_failure(self, outcome);
}

/* (lane[, out]) -> (its end, its invalid rows ever, whether it has pending next values for `out`),
 * or None if it must be called again. */
PyObject *storage_read_newest(Storage *self, PyObject *args) {
    const struct storage *storage = &self->storage;
    Py_ssize_t index;
    PyArrayObject *out = NULL;
    if (!PyArg_ParseTuple(args, "n|O!", &index, &PyArray_Type, &out) || !lane_at(self, index)) {
        return NULL;
    }
    if (out && (!PyArray_ISCARRAY(out) ||
                (size_t)PyArray_NBYTES(out) != storage->envs * storage->plain_final_bytes)) {
        return PyErr_Format(PyExc_ValueError, "the output does not fit a step's next values");
    }
    uint64_t end, invalid;
    if (!lane_committed(&storage->lanes[index], &end, &invalid)) {
        return raise_damaged_lane();
    }
    enum outcome outcome =
        raw_read_pending(storage, (size_t)index, end, out ? PyArray_DATA(out) : NULL);
    return outcome == OVERTAKEN
               ? Py_NewRef(Py_None)
               : Py_BuildValue("KKO", end, invalid, outcome == DONE ? Py_True : Py_False);
}
