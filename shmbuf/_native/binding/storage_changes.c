#include "storage_changes.h"

#include "../replay/changes.h"
#include "../replay/updates.h"

static char *bytes_for(Storage *self, PyObject *array, size_t *size) {
    *size = PyArray_Check(array) ? (size_t)PyArray_SIZE((PyArrayObject *)array) : 0;
    char *data = vector_data(array, NPY_UINT8, (npy_intp)*size);
    if (!data || !self->storage.changed) {
        PyErr_SetString(PyExc_ValueError, "expected a vector of bytes, and a buffer with a store");
        return NULL;
    }
    return endpoint_is_open(&self->endpoint) ? data : NULL;
}

/* (everything, place, out) -> (the place to go on from or None, the bytes used). The first place
 * is (0, 0). */
PyObject *storage_take_changes(Storage *self, PyObject *args) {
    struct storage *storage = &self->storage;
    struct changes_pass pass;
    PyObject *out;
    int everything;
    size_t size, used;
    if (!PyArg_ParseTuple(args, "p(nn)O", &everything, &pass.cell, &pass.stop, &out)) {
        return NULL;
    }
    char *to = bytes_for(self, out, &size);
    if (!to) {
        return NULL;
    }
    pass.everything = everything;
    enum outcome outcome = NO_ROOM;
    if (pass.stop <= storage->block_count * storage->block_rows) {
        RUN_ENDPOINT(&self->endpoint, true, {
            updates_recover(storage); /* which marks an update that its dead maker could not */
            outcome = changes_take(storage, &pass, to, size, &used);
        });
    }
    return outcome == NO_ROOM ? PyErr_Format(PyExc_ValueError, "the output does not hold a row")
           : outcome == DONE  ? Py_BuildValue("On", Py_None, used)
                              : Py_BuildValue("(nn)n", pass.cell, pass.stop, used);
}

/* (changes) -> whether they made sense */
PyObject *storage_apply_changes(Storage *self, PyObject *changes) {
    size_t size;
    bool applied;
    const char *from = bytes_for(self, changes, &size);
    if (!from) {
        return NULL;
    }
    RUN_ENDPOINT(&self->endpoint, true, applied = changes_apply(&self->storage, from, size));
    return PyBool_FromLong(applied);
}
