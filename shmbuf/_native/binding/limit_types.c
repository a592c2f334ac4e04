#include "limit_types.h"

#include "../memory/cushion.h"
#include "../memory/job_heaps.h"

#include <stdio.h>

typedef struct {
    PyObject ob_base;
    struct job_heaps *job;
} HeapMeter;

typedef struct {
    PyObject ob_base;
    struct limit_reader *reader;
    PyObject *meter;
} LimitReader;

PyTypeObject *limit_reader_type, *heap_meter_type;

static PyObject *meter_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    HeapMeter *self = (HeapMeter *)PyType_GenericAlloc(type, 0);
    if (self && !(self->job = job_heaps_new())) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    return (PyObject *)self;
}

static void meter_dealloc(HeapMeter *self) {
    if (self->job) {
        job_heaps_free(self->job);
    }
    free_instance((PyObject *)self);
}

/* The caller frees the result. */
static struct process_heap *parse_pids(PyObject *list, size_t *count) {
    Py_ssize_t size = PyList_Size(list);
    struct process_heap *heaps = size < 0 ? NULL : new_items(*count = (size_t)size, sizeof *heaps);
    for (Py_ssize_t i = 0; heaps && i < size; i++) {
        if (!PyArg_Parse(PyList_GetItem(list, i), "i", &heaps[i].pid)) {
            free(heaps);
            return NULL;
        }
    }
    return heaps;
}

/* (pids) -> the heap of each, which is 0 if it cannot be read. They stay part of the job. */
static PyObject *meter_measure(HeapMeter *self, PyObject *list) {
    size_t count = 0;
    struct process_heap *heaps = parse_pids(list, &count);
    PyObject *sizes = heaps ? PyList_New((Py_ssize_t)count) : NULL;
    if (sizes) {
        RUN_WITHOUT_GIL(true, job_heaps_measure(self->job, heaps, count));
    }
    for (size_t i = 0; sizes && i < count; i++) {
        put_item(&sizes, i, PyLong_FromUnsignedLongLong(heaps[i].bytes));
    }
    free(heaps);
    return sizes;
}

/* (pids, walk) -> each one's heap and excess of swap, and then `struct heap_accuracy`. */
static PyObject *meter_follow(HeapMeter *self, PyObject *args) {
    PyObject *list;
    int walk;
    size_t count = 0;
    struct process_heap *heaps =
        PyArg_ParseTuple(args, "Op", &list, &walk) ? parse_pids(list, &count) : NULL;
    PyObject *sizes = heaps ? PyList_New((Py_ssize_t)count) : NULL;
    struct heap_accuracy accuracy = {0};
    if (sizes) {
        RUN_WITHOUT_GIL(true, accuracy = job_heaps_follow(self->job, heaps, count, walk));
    }
    for (size_t i = 0; sizes && i < count; i++) {
        put_item(&sizes, i, Py_BuildValue("KK", heaps[i].bytes, heaps[i].swap_excess));
    }
    free(heaps);
    return Py_BuildValue("NKnN", sizes, accuracy.missing_bytes, accuracy.unmeasured,
                         PyBool_FromLong(accuracy.overcounts));
}

struct limit_reader *limit_reader_of(PyObject *object) {
    return ((LimitReader *)object)->reader;
}

static bool is_below(unsigned value, unsigned count) {
    if (value >= count) {
        PyErr_SetString(PyExc_ValueError, "no such usage or term");
    }
    return value < count;
}

static bool succeeded(bool done) {
    if (!done && errno == E2BIG) {
        raise_shmbuf_error("ShmbufError", "there are too many cgroups or NUMA nodes here to read");
    } else if (!done) {
        raise_from(errno == ENOMEM ? "malloc" : "open");
    }
    return done;
}

static bool add_figure(struct limit_reader *reader, PyObject *figure) {
    unsigned term;
    const char *path, *key;
    return PyArg_Parse(figure, "(Iys)", &term, &path, &key) && is_below(term, TERM_COUNT) &&
           succeeded(limit_reader_add_figure(reader, term, path, key));
}

static bool add_source(struct limit_reader *reader, PyObject *item) {
    struct limit_source source = {0};
    const char *name;
    unsigned usage;
    int is_mount, is_stated;
    PyObject *figures;
    if (!PyArg_Parse(item, "(KsKLIppO!)", &source.id, &name, &source.stated_bytes,
                     &source.extra_bytes, &usage, &is_mount, &is_stated, &PyList_Type, &figures) ||
        !is_below(usage, USAGE_COUNT)) {
        return false;
    }
    snprintf(source.name, sizeof source.name, "%s", name);
    source.usage = usage;
    source.is_mount = is_mount;
    source.is_stated = is_stated;
    bool done = succeeded(limit_reader_add(reader, &source));
    for (Py_ssize_t i = 0; done && i < PyList_Size(figures); i++) {
        done = add_figure(reader, PyList_GetItem(figures, i));
    }
    return done;
}

/* (the mount's directory, sources, a HeapMeter or None, fixed bytes, lag bytes) */
static PyObject *reader_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    const char *directory;
    PyObject *sources, *meter;
    unsigned long long fixed_bytes, lag_bytes;
    if (!PyArg_ParseTuple(args, "yO!OKK", &directory, &PyList_Type, &sources, &meter, &fixed_bytes,
                          &lag_bytes)) {
        return NULL;
    }
    LimitReader *self = (LimitReader *)PyType_GenericAlloc(type, 0);
    if (!self) {
        return NULL;
    }
    self->meter = Py_NewRef(meter);
    struct job_heaps *job = Py_IS_TYPE(meter, heap_meter_type) ? ((HeapMeter *)meter)->job : NULL;
    self->reader = limit_reader_new(directory, job, fixed_bytes, lag_bytes);
    bool done = succeeded(self->reader);
    for (Py_ssize_t i = 0; done && i < PyList_Size(sources); i++) {
        done = add_source(self->reader, PyList_GetItem(sources, i));
    }
    if (!done) {
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void reader_dealloc(LimitReader *self) {
    if (self->reader) {
        limit_reader_free(self->reader);
    }
    Py_DECREF(self->meter);
    free_instance((PyObject *)self);
}

PyObject *level_list(const struct level *levels, size_t count) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        const struct level *level = &levels[i];
        put_item(&list, i,
                 Py_BuildValue("KLLK", level->source.id, level->limit, level->used, level->dirty));
    }
    return list;
}

static PyObject *reader_read(LimitReader *self, PyObject *argument) {
    uint64_t grown_bytes = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred()) {
        return NULL;
    }
    struct level levels[MOST_LIMITS];
    size_t count;
    RUN_WITHOUT_GIL(true, count = limit_reader_read(self->reader, grown_bytes, levels));
    return level_list(levels, count);
}

/* (a Cushion, the limit, whether it is a mount's) */
PyObject *py_cushion_bytes(PyObject *module, PyObject *args) {
    struct cushion_rule rule;
    unsigned long long limit;
    int is_mount;
    return PyArg_ParseTuple(args, "(Kdd)Kp", &rule.bytes, &rule.share, &rule.small_share, &limit,
                            &is_mount)
               ? PyLong_FromUnsignedLongLong(cushion_bytes(rule, limit, is_mount))
               : NULL;
}

static PyMethodDef meter_methods[] = {
    METHOD("measure", meter_measure, METH_O), METHOD("follow", meter_follow, METH_VARARGS), {0}};
static PyMethodDef reader_methods[] = {METHOD("read", reader_read, METH_O), {0}};

TYPE_SPEC(heap_meter_spec, "HeapMeter", HeapMeter, 0, {Py_tp_new, meter_new},
          {Py_tp_dealloc, meter_dealloc}, {Py_tp_methods, meter_methods});
TYPE_SPEC(limit_reader_spec, "LimitReader", LimitReader, 0, {Py_tp_new, reader_new},
          {Py_tp_dealloc, reader_dealloc}, {Py_tp_methods, reader_methods});
