/* Reading numbers from Python's and NumPy's objects: their types, scalars, and priorities. */
#pragma once

#include "python.h"

#include "../kernels/cast.h"

#include <numpy/arrayscalars.h>

/* The kernels' name for one of NumPy's type numbers. */
enum number number_of(int type);

union scalar {
    double real;
    float narrow;
    int64_t whole;
    uint8_t truth;
};

/* The commonest scalars, without the cost of making an array of each. */
static inline enum number read_scalar(PyObject *value, union scalar *scalar) {
    if (PyFloat_CheckExact(value) || Py_IS_TYPE(value, &PyDoubleArrType_Type)) {
        scalar->real = PyFloat_AsDouble(value);
        return NUMBER_FLOAT64;
    }
    if (Py_IS_TYPE(value, &PyFloatArrType_Type)) {
        scalar->narrow = ((PyFloatScalarObject *)value)->obval;
        return NUMBER_FLOAT32;
    }
    if (PyBool_Check(value) || Py_IS_TYPE(value, &PyBoolArrType_Type)) {
        scalar->truth =
            PyBool_Check(value) ? value == Py_True : ((PyBoolScalarObject *)value)->obval;
        return NUMBER_BOOL;
    }
    if (PyLong_CheckExact(value) || Py_IS_TYPE(value, &PyLongArrType_Type)) {
        int overflow = 0;
        scalar->whole = PyLong_CheckExact(value) ? PyLong_AsLongLongAndOverflow(value, &overflow)
                                                 : ((PyLongScalarObject *)value)->obval;
        return overflow ? NUMBER_OTHER : NUMBER_INT64;
    }
    return NUMBER_OTHER;
}

/* Whether the array has one value for each row, or one for all, and the bytes between them. */
bool is_per_row(PyArrayObject *array, npy_intp rows, ptrdiff_t *stride);

/* From a number or an exact array. False if it declines, or with an error set. */
bool read_magnitudes(PyObject *value, npy_intp count, float *to);

/* (array or scalar, count) -> a float32 vector of finite magnitudes, or None if it declines. */
PyObject *py_magnitudes(PyObject *module, PyObject *const *args, Py_ssize_t count);
