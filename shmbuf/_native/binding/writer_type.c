/* Writer: a process's hold on one lane. It takes rows in their common forms as they are. For
 * anything else it answers NEEDS_CONVERSION, and Python converts them or explains what is wrong. */
#include "store_type.h"

#include "../append.h"

#define COLUMNS_ON_STACK 32

typedef struct {
    PyObject ob_base;
    Store *owner;
    struct appender appender;
    pthread_mutex_t mutex;
    uint64_t due_ns;
} Writer;

/* Keeps a column's data alive while the GIL is released. */
struct holding {
    PyObject *array;
    union {
        float narrow;
        double wide;
        int64_t whole;
        bool truth;
    } scalar;
};

struct intake {
    Store *owner;
    bool single;
    npy_intp rows; /* -1 until the first array tells */
    struct source *sources;
    struct holding *holdings;
};

static bool take_python_scalar(PyObject *value, int type, struct holding *holding) {
    bool is_bool = PyBool_Check(value);
    if (is_bool && type == NPY_BOOL) {
        holding->scalar.truth = value == Py_True;
    } else if ((is_bool || PyFloat_CheckExact(value)) && type == NPY_FLOAT32) {
        holding->scalar.narrow = is_bool ? value == Py_True : (float)PyFloat_AsDouble(value);
    } else if (PyFloat_CheckExact(value) && type == NPY_FLOAT64) {
        holding->scalar.wide = PyFloat_AsDouble(value);
    } else if (PyLong_CheckExact(value) && (type == NPY_INT64 || type == NPY_FLOAT32)) {
        int overflow;
        int64_t whole = holding->scalar.whole = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (type == NPY_FLOAT32) {
            holding->scalar.narrow = (float)whole;
        }
        return !overflow;
    } else {
        return false;
    }
    return true;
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

static bool take_value(struct intake *intake, size_t index, PyObject *value) {
    const struct form *form = &intake->owner->forms[index];
    struct holding *holding = &intake->holdings[index];
    int type = form->dtype->type_num;
    if (PyArray_CheckExact(value)) {
        holding->array = Py_NewRef(value);
    } else if (!intake->single || form->dimensions) {
        return false;
    } else if (take_python_scalar(value, type, holding)) {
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
    bool same_type =
        PyArray_TYPE(array) == type || PyArray_EquivTypenums(PyArray_TYPE(array), type);
    if (!same_type || !PyArray_ISNOTSWAPPED(array) ||
        !rows_are_contiguous(array, form, intake->owner->store.columns[index].width)) {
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

static bool take_group(struct intake *intake, PyObject *nesting, PyObject *group) {
    Py_ssize_t count = PyTuple_Size(nesting);
    bool taken = PyDict_CheckExact(group) && PyDict_Size(group) == count;
    for (Py_ssize_t i = 0; taken && i < count; i++) {
        PyObject *pair = PyTuple_GetItem(nesting, i), *inner = PyTuple_GetItem(pair, 1);
        PyObject *value = Py_XNewRef(PyDict_GetItemWithError(group, PyTuple_GetItem(pair, 0)));
        taken =
            value && (PyLong_CheckExact(inner) ? take_value(intake, PyLong_AsSize_t(inner), value)
                                               : take_group(intake, inner, value));
        Py_XDECREF(value);
    }
    return taken;
}

static enum outcome append_locked(Writer *self, const struct addition *addition, bool locked) {
    if (!locked) {
        pthread_mutex_lock(&self->mutex);
    }
    enum outcome outcome = append_rows(&self->owner->store, &self->appender, addition);
    pthread_mutex_unlock(&self->mutex);
    return outcome;
}

static enum outcome add_taken(Writer *self, const struct intake *intake, PyObject *valid,
                              PyObject *priorities) {
    struct endpoint *endpoint = &self->owner->endpoint;
    const struct store *store = &self->owner->store;
    npy_intp rows = intake->single ? 1 : intake->rows;
    struct addition addition = {.count = (size_t)rows, .sources = intake->sources};
    if (addition.count % store->envs ||
        (valid != Py_None && !(addition.valid = vector_data(valid, NPY_BOOL, rows))) ||
        (priorities != Py_None &&
         !(store->first_priorities && (addition.priorities = priority_data(priorities, rows))))) {
        return NEEDS_CONVERSION;
    }
    if (endpoint->closed) {
        return NEEDS_UPKEEP;
    }
    enum outcome outcome;
    bool locked = addition.count * store->row_bytes < GIL_FREE_BYTES &&
                  pthread_mutex_trylock(&self->mutex) == 0;
    RUN_ENDPOINT(endpoint, !locked, outcome = append_locked(self, &addition, locked));
    return outcome;
}

/* (rows, valid, priorities, single, vetted) -> an outcome. */
static PyObject *writer_add(Writer *self, PyObject *const *args, Py_ssize_t count) {
    if (!has_arguments(count, 5)) {
        return NULL;
    }
    if (!endpoint_admits(&self->owner->endpoint, &self->due_ns, args[4] == Py_True)) {
        return PyLong_FromLong(NEEDS_UPKEEP);
    }
    size_t columns = self->owner->store.column_count;
    struct source few_sources[COLUMNS_ON_STACK];
    struct holding few_holdings[COLUMNS_ON_STACK];
    struct intake intake = {self->owner, args[3] == Py_True, -1, few_sources, few_holdings};
    if (columns > COLUMNS_ON_STACK) {
        if (!(intake.sources = malloc(columns * (sizeof *few_sources + sizeof *few_holdings)))) {
            return PyErr_NoMemory();
        }
        intake.holdings = (struct holding *)(intake.sources + columns);
    }
    for (size_t c = 0; c < columns; c++) {
        intake.holdings[c].array = NULL;
    }
    enum outcome outcome = take_group(&intake, self->owner->nesting, args[0])
                               ? add_taken(self, &intake, args[1], args[2])
                               : NEEDS_CONVERSION;
    for (size_t c = 0; c < columns; c++) {
        Py_XDECREF(intake.holdings[c].array);
    }
    if (intake.sources != few_sources) {
        free(intake.sources);
    }
    return outcome != DONE && PyErr_Occurred() ? NULL : PyLong_FromLong(outcome);
}

static PyObject *writer_cut(Writer *self, PyObject *unused) {
    if (!endpoint_is_open(&self->owner->endpoint)) {
        return NULL;
    }
    RUN_ENDPOINT(&self->owner->endpoint, true, {
        pthread_mutex_lock(&self->mutex);
        self->appender.cut = true;
        pthread_mutex_unlock(&self->mutex);
    });
    Py_RETURN_NONE;
}

static PyObject *writer_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Store *owner;
    size_t lane;
    if (!PyArg_ParseTuple(args, "O!n", store_type, &owner, &lane)) {
        return NULL;
    }
    if (lane >= owner->store.lane_count) {
        return PyErr_Format(PyExc_IndexError, "no such lane");
    }
    Writer *self = (Writer *)PyType_GenericAlloc(type, 0);
    if (!self) {
        return NULL;
    }
    self->owner = (Store *)Py_NewRef((PyObject *)owner);
    pthread_mutex_init(&self->mutex, NULL);
    if (!appender_init(&self->appender, &owner->store, lane)) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    return (PyObject *)self;
}

static void writer_dealloc(Writer *self) {
    appender_free(&self->appender);
    Py_DECREF(self->owner);
    free_instance((PyObject *)self);
}

static PyMethodDef methods[] = {
    METHOD("add", writer_add, METH_FASTCALL),
    METHOD("cut", writer_cut, METH_NOARGS),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, writer_new}, {Py_tp_dealloc, writer_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec writer_spec = {"shmbuf._native.Writer", sizeof(Writer), 0, Py_TPFLAGS_DEFAULT, slots};
