/* Words: atomic access from Python. Every access is a full fence, so Python code can take the
 * order of its statements, NumPy's copies among them, to be the order that peers see. */
#include "exports.h"

#include "../futex.h"
#include "mapping.h"

typedef struct {
    PyObject ob_base;
    PyObject *mapping;
    word *words;
    Py_ssize_t count;
} Words;

static PyObject *words_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    Mapping *mapping;
    Py_ssize_t offset, count;
    word *words;
    if (!PyArg_ParseTuple(args, "O!nn", mapping_type, &mapping, &offset, &count) ||
        !(words = mapping_at(mapping, (size_t)offset, (size_t)count, sizeof(word)))) {
        return NULL;
    }
    Words *self = (Words *)PyType_GenericAlloc(type, 0);
    if (self) {
        self->mapping = Py_NewRef((PyObject *)mapping);
        self->words = words;
        self->count = count;
    }
    return (PyObject *)self;
}

static void words_dealloc(Words *self) {
    Py_DECREF(self->mapping);
    free_instance((PyObject *)self);
}

static word *word_at(Words *self, Py_ssize_t index) {
    if (index < 0 || index >= self->count) {
        PyErr_SetString(PyExc_IndexError, "no such word");
        return NULL;
    }
    atomic_thread_fence(memory_order_seq_cst); /* [python] */
    return &self->words[index];
}

static PyObject *words_load(Words *self, Py_ssize_t index) {
    word *at = word_at(self, index);
    return at ? PyLong_FromUnsignedLongLong(atomic_load(at)) : NULL;
}

static int words_store(Words *self, Py_ssize_t index, PyObject *value) {
    uint64_t bits = PyLong_AsUnsignedLongLongMask(value);
    word *at = PyErr_Occurred() ? NULL : word_at(self, index);
    if (!at) {
        return -1;
    }
    atomic_store(at, bits);
    atomic_thread_fence(memory_order_seq_cst); /* [python] */
    return 0;
}

static PyObject *words_add(Words *self, PyObject *args) {
    Py_ssize_t index;
    unsigned long long amount;
    word *at = PyArg_ParseTuple(args, "nK", &index, &amount) ? word_at(self, index) : NULL;
    return at ? PyLong_FromUnsignedLongLong(atomic_fetch_add(at, amount)) : NULL;
}

static PyObject *words_compare_exchange(Words *self, PyObject *args) {
    Py_ssize_t index;
    unsigned long long old, new;
    word *at = PyArg_ParseTuple(args, "nKK", &index, &old, &new) ? word_at(self, index) : NULL;
    if (!at) {
        return NULL;
    }
    uint64_t expected = old;
    return PyBool_FromLong(atomic_compare_exchange_strong(at, &expected, new));
}

static PyObject *words_wait(Words *self, PyObject *args) {
    Py_ssize_t index;
    unsigned long long seen;
    double seconds;
    word *at = PyArg_ParseTuple(args, "nKd", &index, &seen, &seconds) ? word_at(self, index) : NULL;
    if (!at) {
        return NULL;
    }
    uint64_t waited, most_ns = seconds > 0 ? (uint64_t)(MIN(seconds, 1) * 1e9) : 0;
    RUN_WITHOUT_GIL(true, waited = signal_wait(at, seen, most_ns));
    return PyLong_FromUnsignedLongLong(waited);
}

static PyObject *words_notify(Words *self, PyObject *args) {
    Py_ssize_t index;
    word *at = PyArg_ParseTuple(args, "n", &index) ? word_at(self, index) : NULL;
    if (!at) {
        return NULL;
    }
    signal_notify(at);
    return Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    METHOD("add", words_add, METH_VARARGS),
    METHOD("compare_exchange", words_compare_exchange, METH_VARARGS),
    METHOD("wait", words_wait, METH_VARARGS),
    METHOD("notify", words_notify, METH_VARARGS),
    {0},
};

TYPE_SPEC(words_spec, "Words", Words, 0, {Py_tp_new, words_new}, {Py_tp_dealloc, words_dealloc},
          {Py_tp_methods, methods}, {Py_sq_item, words_load}, {Py_sq_ass_item, words_store});
