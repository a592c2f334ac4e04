/* Adder: the base of Replay that gives it `add` and `add_one`, since for a small row a Python frame
 * would cost more than the work. A call that the writer declines goes on, as it came, to Python. */
#include "exports.h"

#include "writer_type.h"

#include <structmember.h>

typedef struct {
    PyObject ob_base;
    PyObject *writer;          /* a Writer, once calls may go straight to it */
    struct id_range last;      /* Python sets it after an add that it has made itself */
    unsigned long long author; /* see `struct addition` */
} Adder;

PyTypeObject *adder_type;

/* Replay.add and Replay.add_one as they are written in Python, and what help() shows of them. */
static PyObject *in_python[2], *docs[2];

static PyObject *call_python(Adder *self, bool single, PyObject *const *args, Py_ssize_t count,
                             PyObject *keys) {
    PyObject *positional = PyTuple_New(count + 1), *result = NULL;
    PyObject *keywords = positional ? PyDict_New() : NULL;
    for (Py_ssize_t i = 0; keywords && i <= count; i++) {
        PyTuple_SetItem(positional, i, Py_NewRef(i ? args[i - 1] : (PyObject *)self));
    }
    for (Py_ssize_t i = 0; keywords && keys && i < PyTuple_Size(keys); i++) {
        if (PyDict_SetItem(keywords, PyTuple_GetItem(keys, i), args[count + i]) < 0) {
            Py_CLEAR(keywords);
        }
    }
    if (keywords) {
        result = PyObject_Call(in_python[single], positional, keywords);
    }
    Py_XDECREF(keywords);
    Py_XDECREF(positional);
    return result;
}

/* Negative or NaN for a timeout that Python must judge. */
static double plain_timeout(PyObject *value) {
    int overflow;
    return value == Py_None           ? INFINITY
           : PyFloat_Check(value)     ? PyFloat_AsDouble(value)
           : PyLong_CheckExact(value) ? (double)PyLong_AsLongLongAndOverflow(value, &overflow)
                                      : -1;
}

static PyObject *add(Adder *self, PyObject *const *args, Py_ssize_t count, PyObject *keys,
                     bool single) {
    PyObject *rows = count ? args[0] : NULL, *valid = Py_None, *priorities = Py_None;
    double timeout = INFINITY;
    bool straight = count <= 1 && self->writer && Py_IS_TYPE(self->writer, writer_type);
    for (Py_ssize_t i = 0; straight && keys && i < PyTuple_Size(keys); i++) {
        PyObject *key = PyTuple_GetItem(keys, i), *value = args[count + i];
        if (PyUnicode_CompareWithASCIIString(key, "valid") == 0) {
            straight = !single || value != Py_None;
            valid = value == Py_True ? Py_None : value;
        } else if (PyUnicode_CompareWithASCIIString(key, "priority") == 0) {
            priorities = value;
        } else if (PyUnicode_CompareWithASCIIString(key, "timeout") == 0) {
            straight = (timeout = plain_timeout(value)) >= 0;
        } else {
            straight = !rows && PyUnicode_CompareWithASCIIString(key, single ? "row" : "rows") == 0;
            rows = value;
        }
    }
    if (straight && rows) {
        PyObject *writer = Py_NewRef(self->writer);
        enum outcome outcome = writer_add_rows(writer, rows, valid, priorities, Py_None, single,
                                               false, self->author, timeout, &self->last);
        Py_DECREF(writer);
        if (outcome == DONE) {
            return Py_NewRef(Py_None);
        }
    }
    return PyErr_Occurred() ? NULL : call_python(self, single, args, count, keys);
}

static PyObject *adder_add(Adder *self, PyObject *const *args, Py_ssize_t count, PyObject *keys) {
    return add(self, args, count, keys, false);
}

static PyObject *adder_add_one(Adder *self, PyObject *const *args, Py_ssize_t count,
                               PyObject *keys) {
    return add(self, args, count, keys, true);
}

static void adder_dealloc(Adder *self) {
    Py_XDECREF(self->writer);
    free_instance((PyObject *)self);
}

static PyMethodDef methods[] = {
    METHOD("add", adder_add, METH_FASTCALL | METH_KEYWORDS),
    METHOD("add_one", adder_add_one, METH_FASTCALL | METH_KEYWORDS),
};

static const char *const signatures[] = {
    "add($self, rows, *, valid=None, priority=None, timeout=None)",
    "add_one($self, row, *, valid=True, priority=None, timeout=None)",
};

PyObject *py_with_fast_path(PyObject *module, PyObject *function) {
    PyObject *name = PyObject_GetAttrString(function, "__name__");
    PyObject *doc = name ? PyObject_GetAttrString(function, "__doc__") : NULL;
    bool single = doc && PyUnicode_CompareWithASCIIString(name, "add_one") == 0;
    /* These last as long as the process does. */
    in_python[single] = Py_NewRef(function);
    docs[single] = doc ? PyUnicode_FromFormat("%s\n--\n\n%S", signatures[single], doc) : NULL;
    methods[single].ml_doc = docs[single] ? PyUnicode_AsUTF8AndSize(docs[single], NULL) : NULL;
    Py_XDECREF(doc);
    Py_XDECREF(name);
    return methods[single].ml_doc ? PyDescr_NewMethod(adder_type, &methods[single]) : NULL;
}

static PyMemberDef members[] = {
    {"_writer", T_OBJECT, offsetof(Adder, writer), 0, NULL},
    {"_author", T_ULONGLONG, offsetof(Adder, author), 0, NULL},
    {"_first_id", T_LONGLONG, offsetof(Adder, last.first), 0, NULL},
    {"_id_step", T_LONGLONG, offsetof(Adder, last.step), 0, NULL},
    {"_id_count", T_LONGLONG, offsetof(Adder, last.count), 0, NULL},
    {0},
};

TYPE_SPEC(adder_spec, "Adder", Adder, Py_TPFLAGS_BASETYPE, {Py_tp_dealloc, adder_dealloc},
          {Py_tp_members, members});
