#include "python.h"

void *new_items(size_t count, size_t item_bytes) {
    void *items = calloc(MAX(count, (size_t)1), item_bytes);
    return items ? items : PyErr_NoMemory();
}

void put_item(PyObject **list, size_t index, PyObject *item) {
    if (!item || PyList_SetItem(*list, (Py_ssize_t)index, item) < 0) {
        Py_CLEAR(*list);
    }
}

void free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

bool has_arguments(Py_ssize_t given, Py_ssize_t wanted) {
    if (given != wanted) {
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", wanted, given);
    }
    return given == wanted;
}

PyObject *raise_shmbuf_error(const char *name, const char *message) {
    PyObject *errors = PyImport_ImportModule("shmbuf.errors");
    PyObject *type = errors ? PyObject_GetAttrString(errors, name) : NULL;
    if (type) {
        PyErr_SetString(type, message);
    }
    Py_XDECREF(type);
    Py_XDECREF(errors);
    return NULL;
}

PyObject *raise_from(const char *system_call) {
    int number = errno;
    PyObject *error = PyObject_CallFunction(
        PyExc_OSError, "iN", number, PyUnicode_FromFormat("%s: %s", system_call, strerror(number)));
    if (error) {
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
        Py_DECREF(error);
    }
    return NULL;
}

void *vector_data(PyObject *object, int type, npy_intp length) {
    PyArrayObject *array = (PyArrayObject *)object;
    return PyArray_CheckExact(object) && has_type(array, type) && PyArray_NDIM(array) == 1 &&
                   PyArray_DIM(array, 0) == length && PyArray_ISCARRAY_RO(array)
               ? PyArray_DATA(array)
               : NULL;
}

const float *priority_data(PyObject *object, npy_intp length) {
    const float *priorities = vector_data(object, NPY_FLOAT32, length);
    for (npy_intp i = 0; priorities && i < length; i++) {
        if (!isfinite(priorities[i])) {
            return NULL;
        }
    }
    return priorities;
}
