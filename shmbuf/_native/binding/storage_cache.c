#include "storage_cache.h"

#include "../replay/cache.h"

static bool has_stored_lane(Storage *self, size_t lane) {
    if (!self->storage.cached || lane >= self->storage.lane_count) {
        PyErr_SetString(PyExc_IndexError, "no such lane has a store");
        return false;
    }
    return endpoint_is_open(&self->endpoint);
}

/* (lane, position, flags, first priorities or None, locations): see `cache_enter`. */
PyObject *storage_enter(Storage *self, PyObject *args) {
    struct rows_on_disk rows = {0};
    PyArrayObject *flags;
    PyObject *priorities, *locations;
    if (!PyArg_ParseTuple(args, "nKO!OO", &rows.lane, &rows.position, &PyArray_Type, &flags,
                          &priorities, &locations) ||
        !has_stored_lane(self, rows.lane)) {
        return NULL;
    }
    npy_intp count = PyArray_SIZE(flags);
    rows.count = (size_t)count;
    if (!(rows.flags = vector_data((PyObject *)flags, NPY_UINT8, count)) ||
        !(rows.locations = vector_data(locations, NPY_UINT64, count)) ||
        (priorities != Py_None &&
         !(rows.first_priorities = vector_data(priorities, NPY_FLOAT32, count)))) {
        return PyErr_Format(PyExc_TypeError, "expected vectors of uint8, float32 and uint64");
    }
    enum outcome outcome;
    RUN_ENDPOINT(&self->endpoint, true,
                 outcome = cache_enter(&self->storage, self->storage.ticket, &rows));
    return outcome == DONE ? Py_NewRef(Py_None) : raise_damaged_lane();
}

static PyObject *move_floor(Storage *self, PyObject *args,
                            void (*move)(const struct storage *, size_t, uint64_t)) {
    size_t lane;
    unsigned long long position;
    if (!PyArg_ParseTuple(args, "nK", &lane, &position) || !has_stored_lane(self, lane)) {
        return NULL;
    }
    move(&self->storage, lane, position);
    return Py_NewRef(Py_None);
}

/* (lane, position) */
PyObject *storage_drop_below(Storage *self, PyObject *args) {
    return move_floor(self, args, cache_drop_below);
}

/* (lane, position) */
PyObject *storage_evict_below(Storage *self, PyObject *args) {
    return move_floor(self, args, cache_evict_below);
}

/* (lane) -> the first and the end of the rows that the flusher may write now */
PyObject *storage_unwritten(Storage *self, PyObject *args) {
    size_t lane;
    if (!PyArg_ParseTuple(args, "n", &lane) || !has_stored_lane(self, lane)) {
        return NULL;
    }
    struct span span = cache_unwritten(&self->storage, lane);
    return Py_BuildValue("KK", span.oldest, span.end);
}
