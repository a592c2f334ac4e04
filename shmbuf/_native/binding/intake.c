#include "intake.h"

#include <numpy/arrayscalars.h>

/* The commonest scalars, without the cost of making an array of each. */
static bool take_scalar(PyObject *value, int type, struct holding *holding) {
    double real;
    if (Py_IS_TYPE(value, &PyFloatArrType_Type)) {
        real = ((PyFloatScalarObject *)value)->obval;
    } else if (PyFloat_CheckExact(value) || Py_IS_TYPE(value, &PyDoubleArrType_Type)) {
        real = PyFloat_AsDouble(value);
    } else if (PyBool_Check(value) || Py_IS_TYPE(value, &PyBoolArrType_Type)) {
        real = holding->scalar.truth =
            PyBool_Check(value) ? value == Py_True : ((PyBoolScalarObject *)value)->obval;
        if (type == NPY_BOOL) {
            return true;
        }
    } else if (PyLong_CheckExact(value) || Py_IS_TYPE(value, &PyLongArrType_Type)) {
        int overflow = 0;
        holding->scalar.whole = PyLong_CheckExact(value)
                                    ? PyLong_AsLongLongAndOverflow(value, &overflow)
                                    : ((PyLongScalarObject *)value)->obval;
        if (overflow || type == NPY_INT64) {
            return !overflow;
        }
        real = (double)holding->scalar.whole;
    } else {
        return false;
    }
    if (type == NPY_FLOAT32) {
        holding->scalar.narrow = (float)real;
    } else {
        holding->scalar.wide = real;
    }
    return type == NPY_FLOAT32 || type == NPY_FLOAT64;
}

static bool has_shape(struct intake *intake, PyArrayObject *array, const struct form *form) {
    int leading = !intake->single;
    if (PyArray_NDIM(array) != form->dimensions + leading) {
        return false;
    }
    for (int axis = 0; axis < form->dimensions; axis++) {
        if (PyArray_DIM(array, axis + leading) != form->shape[axis]) {
            return false;
        }
    }
    if (leading && intake->rows < 0) {
        intake->rows = PyArray_DIM(array, 0);
    }
    return !leading || PyArray_DIM(array, 0) == intake->rows;
}

static bool rows_are_contiguous(PyArrayObject *array, const struct form *form, size_t width) {
    npy_intp stride = (npy_intp)width;
    for (int back = 1; back <= form->dimensions; back++) {
        int axis = PyArray_NDIM(array) - back;
        if (PyArray_DIM(array, axis) != 1 && PyArray_STRIDE(array, axis) != stride) {
            return false;
        }
        stride *= PyArray_DIM(array, axis);
    }
    return true;
}

static bool take_value(struct intake *intake, PyObject *value) {
    size_t index = intake->taken++;
    const struct form *form = &intake->owner->forms[index];
    struct holding *holding = &intake->holdings[index];
    int type = form->dtype->type_num;
    holding->array = NULL;
    if (PyArray_CheckExact(value)) {
        holding->array = Py_NewRef(value);
    } else if (!intake->single || form->dimensions) {
        return false;
    } else if (take_scalar(value, type, holding)) {
        intake->sources[index] = (struct source){(const char *)&holding->scalar, 0};
        return true;
    } else if (!PyArray_IsScalar(value, Generic) ||
               !(holding->array = PyArray_FromScalar(value, NULL))) {
        return false;
    }
    PyArrayObject *array = (PyArrayObject *)holding->array;
    if (!has_shape(intake, array, form)) {
        return false;
    }
    bool same_type = has_type(array, type);
    if (!same_type || !PyArray_ISNOTSWAPPED(array) ||
        !(PyArray_IS_C_CONTIGUOUS(array) ||
          rows_are_contiguous(array, form, intake->owner->store.columns[index].width))) {
        bool real = PyArray_ISBOOL(array) || PyArray_ISINTEGER(array) || PyArray_ISFLOAT(array);
        if (!same_type && !(real && PyTypeNum_ISFLOAT(type))) {
            return false;
        }
        Py_INCREF((PyObject *)form->dtype);
        holding->array =
            PyArray_FromArray(array, form->dtype, NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_FORCECAST);
        Py_DECREF((PyObject *)array);
        if (!(array = (PyArrayObject *)holding->array)) {
            return false;
        }
    }
    intake->sources[index] =
        (struct source){PyArray_DATA(array), intake->single ? 0 : PyArray_STRIDE(array, 0)};
    return true;
}

/* Returns the node after the group's last, or NULL. */
static const struct node *take_group(struct intake *intake, const struct node *group,
                                     PyObject *values) {
    if (!PyDict_CheckExact(values) || PyDict_Size(values) != group->members) {
        return NULL;
    }
    const struct node *node = group + 1;
    Py_ssize_t place = 0;
    for (Py_ssize_t i = 0; node && i < group->members; i++) {
        /* Most dicts have the very same keys in the order declared, which needs no lookup. */
        PyObject *key, *value;
        if (!PyDict_Next(values, &place, &key, &value) || key != node->key) {
            value = PyDict_GetItemWithError(values, node->key);
        }
        Py_XINCREF(value);
        if (value && node->members) {
            node = take_group(intake, node, value);
        } else {
            node = value && take_value(intake, value) ? node + 1 : NULL;
        }
        Py_XDECREF(value);
    }
    return node;
}

bool intake_open(struct intake *intake, Store *owner, PyObject *rows, bool single) {
    size_t columns = owner->store.column_count;
    intake->owner = owner;
    intake->single = single;
    intake->rows = single ? 1 : -1;
    intake->taken = 0;
    intake->sources = intake->few_sources;
    intake->holdings = intake->few_holdings;
    if (columns > COLUMNS_ON_STACK) {
        if (!(intake->sources =
                  malloc(columns * (sizeof(struct source) + sizeof(struct holding))))) {
            PyErr_NoMemory();
            return false;
        }
        intake->holdings = (struct holding *)(intake->sources + columns);
    }
    return take_group(intake, owner->nodes, rows);
}

void intake_close(struct intake *intake) {
    for (size_t c = 0; c < intake->taken; c++) {
        Py_XDECREF(intake->holdings[c].array);
    }
    if (intake->sources != intake->few_sources) {
        free(intake->sources);
    }
}
