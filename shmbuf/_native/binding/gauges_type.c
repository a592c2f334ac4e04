#include "gauges_type.h"

#include "../watch/gauge_table.h"

typedef struct {
    PyObject ob_base;
    struct gauges *gauges;
    bool is_adding;
} Gauges;

PyTypeObject *gauges_type;

struct gauges *gauges_of(PyObject *object) {
    return ((Gauges *)object)->gauges;
}

static PyObject *new_gauges(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Gauges *self = PyArg_ParseTuple(args, "") ? (Gauges *)PyType_GenericAlloc(type, 0) : NULL;
    if (self && !(self->gauges = gauges_new())) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    return (PyObject *)self;
}

static void dealloc_gauges(Gauges *self) {
    if (self->gauges) {
        gauges_free(self->gauges);
    }
    free_instance((PyObject *)self);
}

static bool is_below(unsigned value, unsigned count) {
    if (value >= count) {
        PyErr_SetString(PyExc_ValueError, "no such meter or term");
    }
    return value < count;
}

static bool succeeded(bool done) {
    if (!done && errno == E2BIG) {
        raise_shmbuf_error("ShmbufError", "there are too many cgroups or NUMA nodes here to watch; "
                                          "leave out min_capacity for a buffer of a fixed size");
    } else if (!done) {
        raise_from(errno == ENOMEM ? "malloc" : "open");
    }
    return done;
}

static bool add_figure(struct gauge_table *table, PyObject *figure) {
    unsigned term;
    PyObject *path;
    const char *key;
    if (!PyArg_Parse(figure, "(IO&s)", &term, PyUnicode_FSConverter, &path, &key)) {
        return false;
    }
    bool done = is_below(term, TERM_COUNT) &&
                succeeded(gauge_table_add_figure(table, term, PyBytes_AsString(path), key));
    Py_DECREF(path);
    return done;
}

static bool add_gauge(struct gauge_table *table, PyObject *gauge) {
    const char *name;
    unsigned long long limit, withheld;
    unsigned meter;
    int is_mount, is_stated;
    PyObject *figures;
    if (!PyArg_Parse(gauge, "(sKKIppO!)", &name, &limit, &withheld, &meter, &is_mount, &is_stated,
                     &PyTuple_Type, &figures) ||
        !is_below(meter, METER_COUNT)) {
        return false;
    }
    struct gauge_settings settings = {name, limit, withheld, meter, is_mount, is_stated};
    bool done = succeeded(gauge_table_add(table, &settings));
    for (Py_ssize_t i = 0; done && i < PyTuple_Size(figures); i++) {
        done = add_figure(table, PyTuple_GetItem(figures, i));
    }
    return done;
}

static PyObject *configure(Gauges *self, PyObject *args) {
    PyObject *directory, *list;
    unsigned long long fixed_bytes = 0;
    if (!PyArg_ParseTuple(args, "O&O!|K", PyUnicode_FSConverter, &directory, &PyList_Type, &list,
                          &fixed_bytes)) {
        return NULL;
    }
    struct gauge_table *table = gauge_table_new(PyBytes_AsString(directory), fixed_bytes);
    bool done = succeeded(table);
    Py_DECREF(directory);
    if (!done) {
        return NULL;
    }
    for (Py_ssize_t i = 0; done && i < PyList_Size(list); i++) {
        done = add_gauge(table, PyList_GetItem(list, i));
    }
    if (done && succeeded(gauges_replace_table(self->gauges, table))) {
        return Py_NewRef(Py_None);
    }
    gauge_table_free(table);
    return NULL;
}

static PyObject *add_processes(Gauges *self, PyObject *list) {
    Py_ssize_t count = PyList_Size(list);
    pid_t *pids = count < 0 ? NULL : calloc((size_t)count + 1, sizeof *pids);
    if (!pids) {
        return count < 0 ? NULL : PyErr_NoMemory();
    }
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        PyArg_Parse(PyList_GetItem(list, i), "i", &pids[i]);
    }
    if (!PyErr_Occurred() && !self->is_adding) {
        self->is_adding = true;
        PyThreadState *thread = PyEval_SaveThread();
        bool done = gauges_add_processes(self->gauges, pids, (size_t)count);
        PyEval_RestoreThread(thread);
        self->is_adding = false;
        if (!done) {
            raise_from("pthread_create");
        }
    }
    free(pids);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *read_levels(Gauges *self, PyObject *argument) {
    uint64_t elastic_bytes = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred()) {
        return NULL;
    }
    struct level levels[MOST_GAUGES];
    PyThreadState *thread = PyEval_SaveThread();
    size_t count = gauges_read(self->gauges, elastic_bytes, levels);
    PyEval_RestoreThread(thread);
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        const struct level *level = &levels[i];
        PyObject *item =
            Py_BuildValue("sKKOO", level->name, (unsigned long long)level->limit,
                          (unsigned long long)level->headroom, level->is_mount ? Py_True : Py_False,
                          level->is_stated ? Py_True : Py_False);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) < 0) {
            Py_CLEAR(list);
        }
    }
    return list;
}

static PyMethodDef methods[] = {
    METHOD("configure", configure, METH_VARARGS),
    METHOD("add_processes", add_processes, METH_O),
    METHOD("read", read_levels, METH_O),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, new_gauges}, {Py_tp_dealloc, dealloc_gauges}, {Py_tp_methods, methods}, {0}};

PyType_Spec gauges_spec = {"shmbuf._native.Gauges", sizeof(Gauges), 0, Py_TPFLAGS_DEFAULT, slots};
