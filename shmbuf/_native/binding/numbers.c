#include "numbers.h"

#include <float.h>

enum number number_of(int type) {
    switch (type) {
    case NPY_BOOL:
        return NUMBER_BOOL;
    case NPY_INT8:
        return NUMBER_INT8;
    case NPY_UINT8:
        return NUMBER_UINT8;
    case NPY_INT16:
        return NUMBER_INT16;
    case NPY_UINT16:
        return NUMBER_UINT16;
    case NPY_INT32:
        return NUMBER_INT32;
    case NPY_UINT32:
        return NUMBER_UINT32;
    case NPY_LONG:
    case NPY_LONGLONG:
        return NUMBER_INT64;
    case NPY_ULONG:
    case NPY_ULONGLONG:
        return NUMBER_UINT64;
    case NPY_FLOAT16:
        return NUMBER_FLOAT16;
    case NPY_FLOAT32:
        return NUMBER_FLOAT32;
    case NPY_FLOAT64:
        return NUMBER_FLOAT64;
    default:
        return NUMBER_OTHER;
    }
}

bool is_per_row(PyArrayObject *array, npy_intp rows, ptrdiff_t *stride) {
    int dimensions = PyArray_NDIM(array);
    *stride = dimensions ? PyArray_STRIDE(array, 0) : 0;
    return !dimensions || (PyArray_DIM(array, 0) == rows &&
                           (dimensions == 1 || (dimensions == 2 && PyArray_DIM(array, 1) == 1)));
}

static inline bool set_magnitude(float *to, double value) {
    *to = (float)MIN(fabs(value), FLT_MAX);
    return fabs(value) <= DBL_MAX;
}

bool read_magnitudes(PyObject *value, npy_intp count, float *to) {
    union scalar scalar;
    enum number number = read_scalar(value, &scalar);
    const char *data = (const char *)&scalar;
    ptrdiff_t stride = 0;
    PyArrayObject *array = (PyArrayObject *)value;
    if (number == NUMBER_INT64) {
        scalar.real = (double)scalar.whole;
    } else if (PyArray_CheckExact(value) && is_per_row(array, count, &stride)) {
        data = PyArray_DATA(array);
        number = number_of(PyArray_TYPE(array));
        if (number != NUMBER_BOOL && number != NUMBER_OTHER &&
            (number < NUMBER_FLOAT32 || !PyArray_ISBEHAVED_RO(array))) {
            PyObject *wide = PyArray_FromArray(array, PyArray_DescrFromType(NPY_FLOAT64),
                                               NPY_ARRAY_ALIGNED | NPY_ARRAY_FORCECAST);
            bool read = wide && read_magnitudes(wide, count, to);
            Py_XDECREF(wide);
            return read;
        }
    }
    bool finite = number != NUMBER_BOOL && number != NUMBER_OTHER;
    for (npy_intp i = 0; finite && i < count; i++, data += stride) {
        finite = set_magnitude(to + i, number == NUMBER_FLOAT32 ? *(const float *)data
                                                                : *(const double *)data);
    }
    return finite;
}

PyObject *py_magnitudes(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    npy_intp rows = has_arguments(count, 2) ? PyLong_AsSsize_t(args[1]) : -1;
    PyObject *result = PyErr_Occurred() ? NULL : PyArray_SimpleNew(1, &rows, NPY_FLOAT32);
    if (!result || read_magnitudes(args[0], rows, PyArray_DATA((PyArrayObject *)result))) {
        return result;
    }
    Py_DECREF(result);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}
