#include "checklist.h"

#include "../events.h"
#include "mapping.h"

PyTypeObject *checklist_type;

static bool parse_check(PyObject *row, struct check *check) {
    unsigned long long field, offset, count, group, width, bias, mask, limit;
    if (!PyArg_ParseTuple(row, "KKKKKKKK", &field, &offset, &count, &group, &width, &bias, &mask,
                          &limit)) {
        return false;
    }
    if (!group || width > 8 || __builtin_popcountll(width) != 1 || (offset | count | group) >> 57) {
        PyErr_SetString(PyExc_ValueError, "a check has an impossible size");
        return false;
    }
    *check = (struct check){offset, count, group, width, bias, mask, limit, field};
    return true;
}

static PyObject *checklist_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *rows;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &rows)) {
        return NULL;
    }
    Checklist *self = (Checklist *)PyType_GenericAlloc(type, 0);
    if (!self) {
        return NULL;
    }
    struct checklist *list = &self->list;
    list->field_count = (size_t)PyList_Size(rows);
    if (!(list->fields = calloc(2 * list->field_count + 1, sizeof(struct check)))) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    list->runs = list->fields + list->field_count;
    for (size_t i = 0; i < list->field_count; i++) {
        struct check *check = &list->fields[i];
        if (!parse_check(PyList_GetItem(rows, (Py_ssize_t)i), check)) {
            Py_DECREF(self);
            return NULL;
        }
        self->extent = MAX(self->extent, check->offset + check->count * check->width);
    }
    checklist_merge(list);
    return (PyObject *)self;
}

static void checklist_dealloc(Checklist *self) {
    free(self->list.fields);
    free_instance((PyObject *)self);
}

static PyObject *list_findings(const struct finding *found, size_t count) {
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        put_item(&list, i, Py_BuildValue("KKK", found[i].field, found[i].element, found[i].bits));
    }
    return list;
}

static PyObject *checklist_find(Checklist *self, PyObject *args) {
    Py_buffer record;
    unsigned int most;
    if (!PyArg_ParseTuple(args, "y*I", &record, &most)) {
        return NULL;
    }
    PyObject *result = NULL;
    struct finding *found = malloc(((size_t)most + 1) * sizeof *found);
    if (!found) {
        PyErr_NoMemory();
    } else if ((size_t)record.len < self->extent) {
        PyErr_SetString(PyExc_ValueError, "the record is shorter than its fields");
    } else {
        size_t total = 0;
        RUN_WITHOUT_GIL(self->extent >= GIL_FREE_BYTES,
                        total = checklist_passes(&self->list, record.buf)
                                    ? 0
                                    : checklist_collect(&self->list, record.buf, found, 0, most));
        result = list_findings(found, MIN(total, most));
    }
    free(found);
    PyBuffer_Release(&record);
    return result;
}

PyObject *py_read_event(PyObject *module, PyObject *args) {
    Mapping *mapping;
    Py_ssize_t offset;
    unsigned long long number;
    struct findings *log;
    struct event event;
    if (!PyArg_ParseTuple(args, "O!nK", mapping_type, &mapping, &offset, &number) ||
        !(log = mapping_at(mapping, (size_t)offset, 1, sizeof *log))) {
        return NULL;
    }
    if (!findings_read(log, number, &event)) {
        return Py_NewRef(Py_None);
    }
    return Py_BuildValue("KKKKKKK", event.buffer, event.writer, event.position, event.finding.field,
                         event.finding.element, event.finding.bits, event.time_ns);
}

static PyMethodDef methods[] = {METHOD("find", checklist_find, METH_VARARGS), {0}};

TYPE_SPEC(checklist_spec, "Checklist", Checklist, 0, {Py_tp_new, checklist_new},
          {Py_tp_dealloc, checklist_dealloc}, {Py_tp_methods, methods});
