#include "ring_leaser_type.h"

#include "ring_type.h"

#include <structmember.h>

/* What a call needs to go straight to the native ring, which refuses when it must not. */
struct route {
    Ring *ring;
    PyObject *views;
};

typedef struct {
    PyObject ob_base;
    struct route writing, reading;
    unsigned long long writer_number;
    Py_ssize_t bad_streak; /* over calls, since one bad rollout before a timeout proves nothing */
} Leaser;

/* The keywords of both calls. A version that was not given is NULL. */
struct keywords {
    PyObject *version, *timeout;
};

static bool parse_keywords(const char *function, const char *version_name, PyObject *const *args,
                           Py_ssize_t count, PyObject *keys, struct keywords *given) {
    *given = (struct keywords){NULL, Py_None};
    if (count) {
        PyErr_Format(PyExc_TypeError,
                     "%s() takes no positional arguments; give %s= or timeout=", function,
                     version_name);
        return false;
    }
    for (Py_ssize_t i = 0; keys && i < PyTuple_Size(keys); i++) {
        PyObject *key = PyTuple_GetItem(keys, i);
        if (PyUnicode_CompareWithASCIIString(key, "timeout") == 0) {
            given->timeout = args[i];
        } else if (PyUnicode_CompareWithASCIIString(key, version_name) == 0) {
            given->version = args[i];
        } else {
            PyErr_Format(PyExc_TypeError, "%s() got an unexpected keyword argument %R", function,
                         key);
            return false;
        }
    }
    return true;
}

/* Returns false for anything but a plain integer of 63 bits, which Python then checks. */
static bool plain_version(PyObject *given, long long *version) {
    int overflow = 0;
    *version = 0;
    if (!given) {
        return true;
    }
    if (!PyLong_CheckExact(given) && !PyArray_IsScalar(given, Long)) {
        return false;
    }
    *version = PyLong_AsLongLongAndOverflow(given, &overflow);
    return !overflow && *version != LLONG_MIN;
}

/* The same for a timeout. Python is back within a second however long it is. */
static bool plain_seconds(PyObject *given, double *seconds) {
    int overflow = 0;
    *seconds = given == Py_None           ? 1
               : PyFloat_Check(given)     ? PyFloat_AsDouble(given)
               : PyLong_CheckExact(given) ? (double)PyLong_AsLongLongAndOverflow(given, &overflow)
                                          : -1;
    return *seconds >= 0;
}

/* Another thread may replace a route while a call waits, so the call holds its own references. */
static struct route route_copy(const struct route *route) {
    return (struct route){(Ring *)Py_XNewRef((PyObject *)route->ring), Py_XNewRef(route->views)};
}

static void route_drop(struct route route) {
    Py_XDECREF((PyObject *)route.ring);
    Py_XDECREF(route.views);
}

static void route_replace(struct route *route, struct route by) {
    struct route old = *route;
    *route = route_copy(&by);
    route_drop(old);
}

static PyObject *version_or_zero(PyObject *given) {
    return given ? Py_NewRef(given) : PyLong_FromLong(0);
}

static PyObject *leaser_write(Leaser *self, PyObject *const *args, Py_ssize_t count,
                              PyObject *keys) {
    struct keywords given;
    long long version;
    if (!parse_keywords("write", "version", args, count, keys, &given)) {
        return NULL;
    }
    if (self->writing.ring && plain_version(given.version, &version) && version >= 0) {
        struct route route = route_copy(&self->writing);
        struct request request = {(PyObject *)self, route.views, (uint64_t)version, 0};
        Lease *lease = ring_begin_write(route.ring, &request, self->writer_number, false);
        route_drop(route);
        if (lease || PyErr_Occurred()) {
            return (PyObject *)lease;
        }
    }
    return PyObject_CallMethod((PyObject *)self, "_write", "NO", version_or_zero(given.version),
                               given.timeout);
}

static PyObject *leaser_read(Leaser *self, PyObject *const *args, Py_ssize_t count,
                             PyObject *keys) {
    struct keywords given;
    long long version;
    double seconds;
    Lease *lease = NULL;
    if (!parse_keywords("read", "min_version", args, count, keys, &given)) {
        return NULL;
    }
    uint64_t started_ns = given.timeout == Py_None ? 0 : clock_ns();
    if (self->reading.ring && plain_version(given.version, &version) &&
        plain_seconds(given.timeout, &seconds)) {
        struct route route = route_copy(&self->reading);
        struct request request = {(PyObject *)self, route.views, (uint64_t)MAX(version, 0),
                                  seconds};
        lease = ring_begin_read(route.ring, &request);
        route_drop(route);
        if (lease && !lease->bad) {
            self->bad_streak = 0;
            return (PyObject *)lease;
        }
        if (PyErr_Occurred()) {
            return NULL;
        }
    }
    return PyObject_CallMethod(
        (PyObject *)self, "_read", "NNOd", lease ? (PyObject *)lease : Py_NewRef(Py_None),
        version_or_zero(given.version), given.timeout, (double)started_ns / 1e9);
}

static PyObject *leaser_route_writes(Leaser *self, PyObject *args) {
    struct route route;
    if (!PyArg_ParseTuple(args, "O!OK", ring_type, &route.ring, &route.views,
                          &self->writer_number)) {
        return NULL;
    }
    route_replace(&self->writing, route);
    return Py_NewRef(Py_None);
}

static PyObject *leaser_route_reads(Leaser *self, PyObject *args) {
    struct route route;
    if (!PyArg_ParseTuple(args, "O!O", ring_type, &route.ring, &route.views)) {
        return NULL;
    }
    route_replace(&self->reading, route);
    return Py_NewRef(Py_None);
}

static void leaser_dealloc(Leaser *self) {
    route_drop(self->writing);
    route_drop(self->reading);
    free_instance((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"write", (PyCFunction)(void (*)(void))leaser_write, METH_FASTCALL | METH_KEYWORDS,
     "write($self, *, version=0, timeout=None)\n--\n\n"
     "Leases a free slot, with old data in it. A clean exit from `with` publishes it."},
    {"read", (PyCFunction)(void (*)(void))leaser_read, METH_FASTCALL | METH_KEYWORDS,
     "read($self, *, min_version=0, timeout=None)\n--\n\n"
     "Leases the oldest rollout. Those with a version below min_version are dropped."},
    METHOD("_route_writes", leaser_route_writes, METH_VARARGS),
    METHOD("_route_reads", leaser_route_reads, METH_VARARGS),
    {0},
};

static PyMemberDef members[] = {
    {"_bad_streak", T_PYSSIZET, offsetof(Leaser, bad_streak), 0, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, leaser_dealloc}, {Py_tp_methods, methods}, {Py_tp_members, members}, {0}};

PyType_Spec leaser_spec = {"shmbuf._native.Leaser", sizeof(Leaser), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
