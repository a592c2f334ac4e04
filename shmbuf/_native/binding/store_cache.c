#include "store_cache.h"

#include "../replay/cache.h"

static bool has_stored_lane(Store *self, size_t lane) {
    if (!self->store.cached || lane >= self->store.lane_count) {
        PyErr_SetString(PyExc_IndexError, "no such lane has a store");
        return false;
    }
    return endpoint_is_open(&self->endpoint);
}

/* (lane, position, flags, first priorities or None, locations): see `cache_enter`. */
PyObject *store_enter(Store *self, PyObject *args) {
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
                 outcome = cache_enter(&self->store, self->store.ticket, &rows));
    return outcome == DONE ? Py_NewRef(Py_None) : raise_damaged_lane();
}

static PyObject *move_floor(Store *self, PyObject *args,
                            void (*move)(const struct store *, size_t, uint64_t)) {
    size_t lane;
    unsigned long long position;
    if (!PyArg_ParseTuple(args, "nK", &lane, &position) || !has_stored_lane(self, lane)) {
        return NULL;
    }
    move(&self->store, lane, position);
    return Py_NewRef(Py_None);
}

/* (lane, position) */
PyObject *store_drop_below(Store *self, PyObject *args) {
    return move_floor(self, args, cache_drop_below);
}

/* (lane, position) */
PyObject *store_evict_below(Store *self, PyObject *args) {
    return move_floor(self, args, cache_evict_below);
}

/* (lane) -> the first and the end of the rows that the flusher may write now */
PyObject *store_unwritten(Store *self, PyObject *args) {
    size_t lane;
    if (!PyArg_ParseTuple(args, "n", &lane) || !has_stored_lane(self, lane)) {
        return NULL;
    }
    struct span span = cache_unwritten(&self->store, lane);
    return Py_BuildValue("KK", span.oldest, span.end);
}
